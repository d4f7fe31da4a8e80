"""What a replica says that it is, and which model it serves."""

from dataclasses import dataclass, field
from typing import Self

from warmturn.dialogue import Json


@dataclass(frozen=True, kw_only=True)
class ReplicaIdentity:
    """A replica's software, model and numerics. A field that it has not reported is None or empty,
    and agrees with any value."""

    software: str | None = None  # such as warmturn, vllm or sglang
    names: tuple[str, ...] = ()  # The model names that it lists, with the main one first.
    any_name: bool = False  # Whether it also answers to any other.
    root: str | None = None  # where vLLM and SGLang loaded the model from
    # Only warmturn reports the rest.
    epoch: str | None = None  # It is new at each start.
    model_digest: str | None = None  # It covers the weights, tokenizer and chat template.
    fingerprint: str | None = None  # It covers the weights, quantisation and KV dtype.
    numerics_id: str | None = None
    reuse_inexact: bool = False
    peer_cache: bool = False
    handover_key: str | None = field(default=None, repr=False)  # To name a worker or a lender.

    @classmethod
    def of_warmturn(cls, body: Json, operator_key: str | None) -> Self:
        """Reads a response of `/identity`."""
        return cls(
            software="warmturn",
            names=tuple(body.get("names") or [body["model"]]),
            any_name=body.get("any_name") is True,
            epoch=body["epoch"],
            model_digest=body["model_digest"],
            fingerprint=body["fingerprint"] or None,
            numerics_id=body["numerics_id"],
            reuse_inexact=body["reuse_inexact"],
            peer_cache=body["peer_cache"],
            handover_key=operator_key if body["has_key"] else body["handover_key"],
        )

    @classmethod
    def of_models(cls, body: Json) -> Self:
        """Reads a response of `/v1/models`, in which any adapters come after the model itself."""
        listed = body["data"] if isinstance(body.get("data"), list) else []
        if not (cards := [each for each in listed if isinstance(each, dict) and each.get("id")]):
            return cls()
        software, root = (cards[0].get(name) for name in ("owned_by", "root"))
        return cls(
            software=str(software).lower() if software else None,
            names=tuple(str(card["id"]) for card in cards),
            any_name=cards[0].get("any_name") is True,
            root=str(root) if root else None,
        )

    def is_named_like(self, other: "ReplicaIdentity") -> bool:
        """Whether the two claim to serve one model. Different models may share a further name, such
        as `default` or an adapter's, so that counts only if their weights or folders agree."""
        is_same = self.model_digest and self.model_digest == other.model_digest
        if self.any_name and other.any_name and is_same:
            return True  # With only '*', each is named after the folder that it has the model in.
        shared = set(self.names).intersection(other.names)
        if not shared or shared & {self.names[0], other.names[0]}:
            return bool(shared)
        return (self.model_digest, self.root) == (other.model_digest, other.root)

    def answers_to(self, name: str) -> bool:
        """Whether it may serve a request that has this model name."""
        return self.any_name or not self.names or name in self.names

    @property
    def state_kind(self) -> tuple[str | None, str | None]:
        """Servers of one kind write the same records for the same prompt."""
        return self.fingerprint, self.numerics_id

    def takes_state_from(self, other: "ReplicaIdentity") -> bool:
        """Whether it would load the other's records, from a hand-over or from a remote tier."""
        is_exact = self.numerics_id == other.numerics_id
        return self.fingerprint == other.fingerprint and (is_exact or self.reuse_inexact)
