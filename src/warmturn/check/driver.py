"""Steps an engine on the calling thread, so that a check decides what shares a batch."""

import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmturn.cache.report import Report
from warmturn.engine.job import Job
from warmturn.engine.startup import LoadedModel
from warmturn.errors import RequestError
from warmturn.request import Output, Request


def new_salt() -> str:
    """A `cache_salt` that no request has had, which makes the next one a cold run."""
    return uuid.uuid4().hex


@dataclass
class Run:
    """One request's whole output, and the seconds that it took from its arrival."""

    arrived_s: float
    output: Output = field(default_factory=lambda: Output(0))
    first_token_s: float = 0.0
    total_s: float = 0.0
    error: RequestError | None = None

    @property
    def report(self) -> Report:
        assert self.output.report
        return self.output.report

    def listen(self, event: Output | RequestError) -> None:
        if isinstance(event, RequestError):
            self.error = event
            return
        self.output.extend(event)
        self.total_s = time.monotonic() - self.arrived_s
        self.first_token_s = self.first_token_s or self.total_s


class Driver:
    """An engine that runs requests to their end when it is asked, and is idle otherwise."""

    def __init__(self, loaded: LoadedModel):
        self.loaded = loaded
        self._woken = threading.Event()
        self._engine = loaded.make_engine(wake=self._woken.set)

    def run(self, request: Request) -> Run:
        return self.run_together([request])[0]

    def run_together(self, requests: Sequence[Request]) -> list[Run]:
        """Queues all the requests before the first step. Raises the error of any that fails."""
        engine = self._engine
        if not engine.is_idle:
            raise RuntimeError("the engine stopped in an earlier check")
        accepted = [self.loaded.limits.accept(request) for request in requests]
        runs = [Run(time.monotonic()) for _ in requests]
        for each, run in zip(accepted, runs, strict=True):
            engine.add(Job(each, run.listen, run.arrived_s))
        while not engine.is_idle:
            self._woken.clear()
            if not engine.step():
                self._woken.wait(engine.poll_timeout_s)
        for run in runs:
            if run.error:
                raise run.error
        return runs

    def offload_everything(self) -> None:
        """Waits for the pending stores, and then empties the device's cache."""
        self._wait_for_stores()
        self._engine.reset_cache()

    def close(self) -> None:
        self._wait_for_stores()  # The disk tier's folder is about to be removed.
        self._engine.close()

    def _wait_for_stores(self) -> None:
        for parts in self.loaded.all_parts:
            parts.offload.flush()
