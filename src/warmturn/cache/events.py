"""What has come into each tier and gone from it, by class of state."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass

Announce = Callable[[str, list[RecordAddress] | None, TokenKeys | None], None]
"""Takes a tier's name and addresses. If the records came, it also takes the keys of their tokens,
and if they went, None. With no addresses, the tier has been cleared."""


@dataclass(frozen=True)
class Event:
    """Records that were stored in a tier or removed from it, or the clearing of that tier."""

    kind: Literal["stored", "removed", "cleared"]
    tier: str
    addresses: list[RecordAddress]  # of one class; if they came, each follows the one before
    token_ids: Sequence[int] | None = None

    def to_json(self) -> dict[str, Any]:
        head = {"type": self.kind, "tier": self.tier}
        if not self.addresses:
            return head
        first = self.addresses[0]
        parent = (
            {"parent": first.parent.hex() if first.start else None} if self.kind == "stored" else {}
        )
        return (
            head
            | parent
            | {
                "class": first.state_class.value,
                "keys": [address.digest.hex() for address in self.addresses],
                "positions": [address.end for address in self.addresses],
            }
        )


def events_of(
    tier: str, addresses: list[RecordAddress] | None, keys: TokenKeys | None, with_tokens: bool
) -> Iterator[Event]:
    """Yields the events for one announcement. The tokens of a salted prompt are never told."""
    if addresses is None:
        yield Event("cleared", tier, [])
        return
    for state_class in StateClass:
        own = [address for address in addresses if address.state_class is state_class]
        if keys is None:
            yield from [Event("removed", tier, own)] if own else ()
            continue
        for run in _runs(own):
            ids = keys.ids[run[0].start : run[-1].end]
            told = with_tokens and keys.salt is None
            # A list would take nine times the memory, for as long as the event is kept.
            yield Event("stored", tier, run, array("i", ids.tolist()) if told else None)


def _runs(addresses: list[RecordAddress]) -> list[list[RecordAddress]]:
    """Whole pages of KV in a row are one run. Anything else is one by itself."""
    by_end = sorted(addresses, key=attrgetter("end"))
    if not by_end or by_end[0].state_class is StateClass.RECURRENT:
        return [[address] for address in by_end]
    runs: list[list[RecordAddress]] = []
    partial_pages = []
    for address in by_end:
        if address.end % address.page_tokens:
            partial_pages.append([address])
        elif runs and address.parent == runs[-1][-1].digest:
            runs[-1].append(address)
        else:
            runs.append([address])
    return runs + partial_pages
