"""One model behind the router: its replicas, and all that the router keeps apart for it."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warmturn.observe.journal import Journal
from warmturn.observe.metrics import Metrics
from warmturn.router.affinity import AffinityTable
from warmturn.router.identity import ReplicaIdentity
from warmturn.router.index import KEY_BYTES
from warmturn.router.options import RouterOptions
from warmturn.router.policy import RoutingPolicy, make_routing
from warmturn.router.prompts import PromptReader
from warmturn.router.recorder import TurnRecorder
from warmturn.router.replica import Replica
from warmturn.workload.tracing import Tracer


class RoutedModel:
    """A model's replicas, tokenizer, routing policies, metrics and trace.

    `journal` and `numbers`, which numbers conversations, are shared by all of a router's models.
    """

    def __init__(
        self,
        options: RouterOptions,
        reader: PromptReader,
        journal: Journal,
        numbers: Iterator[int],
    ):
        self.identity = ReplicaIdentity()  # That of the replica which first served it.
        self.replicas: list[Replica] = []  # With those that are down, and no prefill workers.
        self.reader = reader
        self._unnamed = options.model or "router"
        self.metrics = Metrics()
        most_keys = options.table_bytes // KEY_BYTES
        self.recorder = TurnRecorder(
            journal, self.metrics, numbers, options.explain_text, most_keys
        )
        self.serving: RoutingPolicy[Replica] = make_routing(options.routing)
        self.prefilling: RoutingPolicy[Replica] = make_routing(options.routing)
        self.affinity = AffinityTable[list[str]]()  # The URL of each assigned replica.
        self.retries = 0
        self.running = 0

    @property
    def name(self) -> str:
        """Its main name, or a stand-in until a replica has given one."""
        return self.identity.names[0] if self.identity.names else self._unnamed

    @property
    def names(self) -> list[str]:
        """Every name that one of its replicas lists, with the main one first."""
        listed = [name for each in self.replicas for name in each.identity.names]
        return list(dict.fromkeys([*self.identity.names[:1], *listed]))

    @property
    def is_served(self) -> bool:
        """Whether it has a replica that is not being removed. One that is down counts."""
        return any(not each.is_draining for each in self.replicas)

    def difference(self, replica: Replica) -> str | None:
        """Says why a replica with this name serves another model, or returns None. Digests must
        match. Folders may differ between machines, but one replica's must not change."""
        own = replica.identity
        if own.root not in (None, replica.first_root, self.identity.root):
            return f"it has restarted with the model in {own.root!r}"
        digests = {own.model_digest, self.identity.model_digest} - {None}
        if len(digests) > 1:
            return "its weights, tokenizer or chat template are not those of the other replicas"
        return None

    def trace_beside(self, first_path: str) -> None:
        """Gives it a trace log of its own, which is named after the first model's and itself."""
        safe = re.sub(r"[^A-Za-z0-9_.-]", "_", self.name)[-80:]
        if safe != self.name:  # Two names must not share a file.
            safe += "-" + hashlib.sha256(ascii(self.name).encode()).hexdigest()[:8]
        path = Path(first_path)
        self.recorder.tracer = Tracer(path.with_name(f"{path.stem}.{safe}{path.suffix}"), None)

    def status(self) -> dict[str, Any]:
        """Its part of `/cache`, but for the tiers."""
        counters = Counter(retries=self.retries, unexplained_turns=self.recorder.skipped)
        return {
            "name": self.name,
            "names": self.names,
            "running": self.running,
            "waiting": 0,
            "counters": counters,
        }
