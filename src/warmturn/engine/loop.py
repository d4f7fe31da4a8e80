"""Runs the engine on its own thread, and takes calls from any other."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.engine import Engine
from warmturn.engine.job import Job, Listener
from warmturn.engine.options import EngineOptions
from warmturn.engine.peer_cache import PeerCache
from warmturn.engine.startup import load
from warmturn.errors import FirstRankHungError, RankError, RequestError
from warmturn.observe.turn import Observer

log = logging.getLogger(__name__)

T = TypeVar("T")


class EngineLoop:
    """Loads a model, and steps its engine on a thread until `close`."""

    def __init__(
        self,
        model: str,
        options: EngineOptions,
        observer: Observer | None = None,
        keeps_text: bool = False,
    ):
        self.loaded = load(model, options)
        self.options = options
        self.error: RequestError | None = None  # Why it has stopped.
        self._inbox: SimpleQueue[tuple[Callable[[Engine], Any], Future[Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()  # Nothing enters the inbox after `error` is set.
        self._has_hung = False
        self._engine = self.loaded.make_engine(
            wake=lambda: self.call(lambda _: None), observer=observer, keeps_text=keeps_text
        )
        self._thread = threading.Thread(target=self._run, name="warmturn engine", daemon=True)
        self._thread.start()
        if ranks := self.loaded.ranks:
            ranks.on_failure(self._stop)

    @property
    def peer_cache(self) -> PeerCache:
        """It needs the option `peer_cache`. Call its methods only through `call` or `ask`."""
        assert self._engine.peer_cache
        return self._engine.peer_cache

    def submit(
        self, accepted: AcceptedRequest, listener: Listener, arrived_s: float | None = None
    ) -> Job:
        """Adds a request to the engine. Its listener is called on the engine's thread."""
        job = Job(accepted, listener, arrived_s or self._engine.clock())

        def pass_on_failure(added: Future[None]) -> None:
            if isinstance(error := added.exception(), RequestError):
                listener(error)

        self.call(lambda engine: engine.add(job)).add_done_callback(pass_on_failure)
        return job

    def cancel(self, job: Job) -> None:
        if not self.error:  # A stream may be dropped as Python exits, when no future can be made.
            self.call(lambda engine: engine.cancel(job))

    def call(self, function: Callable[[Engine], T]) -> Future[T]:
        """Runs `function` between two steps."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # so that the caller cannot cancel it
        with self._lock:
            if self.error:
                future.set_exception(self.error)
            else:
                self._inbox.put((function, future))
        return future

    async def ask(self, function: Callable[[Engine], T]) -> T:
        return await asyncio.wrap_future(self.call(function))

    def close(self) -> None:
        self._inbox.put(None)
        while self._thread.is_alive() and not self._has_hung:
            self._thread.join(1)

    def _stop(self, failure: RankError) -> None:
        """Stops the engine even if it is idle, and ends its requests even if its thread hangs."""

        def fail(_: Engine) -> None:
            raise failure

        self.call(fail)
        if isinstance(failure, FirstRankHungError):
            self._has_hung = True
            self._end_requests(self._report(failure))

    def _report(self, failure: RankError) -> RequestError:
        if not self.error:
            log.error("The engine has stopped: %s", str(failure))
        return RequestError(f"the engine has stopped: {failure}", code="internal_error")

    def _end_requests(self, error: RequestError) -> None:
        with self._lock:
            if self.error:
                return
            self.error = error
        with suppress(Empty):
            while True:
                if entry := self._inbox.get_nowait():
                    entry[1].set_exception(error)
        self._inbox.put(None)  # So that a thread that had hung ends if it wakes.
        for job in self._engine.jobs:
            job.listener(error)

    def _run(self) -> None:
        error = RequestError("the engine has been closed", code="unavailable")
        future = None
        try:
            while True:
                if self._inbox.empty() and self._engine.step():
                    continue
                try:
                    entry = self._inbox.get(timeout=self._engine.poll_timeout_s)
                except Empty:
                    continue
                if entry:
                    function, future = entry
                    future.set_result(function(self._engine))
                else:
                    self._engine.shut_down(error)
                    break
        except RankError as failure:
            error = self._report(failure)
        except Exception as cause:
            # Its state can no longer be trusted, and a wrong answer is worse than none.
            log.exception("The engine has stopped")
            error = RequestError(f"the engine has stopped: {cause!r}", code="internal_error")
        self._end_requests(error)
        if future and not future.done():
            future.set_exception(error)
        self._engine.close()
        self.loaded.close()
