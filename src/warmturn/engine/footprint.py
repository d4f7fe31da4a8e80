"""Measures the memory that a client's messages take, so that keeping them can be bounded."""

import sys
from dataclasses import is_dataclass

LAST_TURNS_BYTES = 64 << 20  # The most that the turns kept for idle prefill may take.


def footprint_bytes(value: object, enough_bytes: int) -> int:
    """Measures a dataclass or a JSON value with all that it holds, but stops at `enough_bytes`."""
    total_bytes = 0
    pending = [value]
    while pending and total_bytes <= enough_bytes:
        each = pending.pop()
        total_bytes += sys.getsizeof(each)
        if isinstance(each, str):
            continue
        if isinstance(each, dict):
            pending += (*each, *each.values())
        elif isinstance(each, list | tuple):
            pending += each
        elif is_dataclass(each):
            pending += getattr(each, "__dict__", {}).values()
    return total_bytes
