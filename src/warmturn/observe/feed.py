"""Recent cache events, numbered, for readers on any thread."""

import threading
import uuid
from collections import deque
from itertools import islice

from warmturn.cache.events import Event, events_of
from warmturn.cache.keys import RecordAddress, TokenKeys

KEPT_KEYS = 100_000
PAGE_EVENTS = 1000  # the most in one answer


class Feed:
    """A bounded, numbered log of cache events. It is thread-safe."""

    def __init__(self, kept_keys: int = KEPT_KEYS):
        self.epoch = uuid.uuid4().hex  # numbers begin again with each
        self.with_tokens = False
        self._events: deque[Event] = deque()
        self.next = 0
        self._room = kept_keys
        self._changed = threading.Condition()

    def announce(
        self, tier: str, addresses: list[RecordAddress] | None, keys: TokenKeys | None
    ) -> None:
        with self._changed:
            for event in events_of(tier, addresses, keys, self.with_tokens):
                self._events.append(event)
                self.next = self.next + 1
                self._room = self._room - len(event.addresses) - 1
            while self._room < 0 and len(self._events) > 1:
                self._room += len(self._events.popleft().addresses) + 1
            self._changed.notify_all()

    def read(self, start: int, most: int, wait_s: float | None = 0) -> tuple[int, list[Event]]:
        """Returns the number of the first event, and the events from `start` on. That number is not
        `start` if the event with that number is not kept."""
        with self._changed:
            self._changed.wait_for(lambda: self.next != start, wait_s)
            oldest = self.next - len(self._events)
            start = start if oldest <= start <= self.next else oldest
            return start, list(islice(self._events, start - oldest, start - oldest + most))
