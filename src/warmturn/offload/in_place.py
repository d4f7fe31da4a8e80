"""Reads records that are in memory straight into their pages, which saves a copy."""

from collections.abc import Callable

import numpy as np

from warmturn.kernels.step import Bytes
from warmturn.offload import record
from warmturn.offload.record import HEADER_BYTES

# A record is copied in slices of up to this size. Each is hashed at once, while it is still in the
# processor's cache.
SLICE_BYTES = 1 << 20

# Copies a record's bytes from an offset on into buffers, and never waits for I/O. It returns None
# if it could not. Otherwise it returns the bytes to hash: the source or the buffers, whichever the
# copy has left in the processor's cache.
Fill = Callable[[list[Bytes], int], list[Bytes] | None]


class InPlaceRecord:
    """A record whose header is in a buffer of its own, and whose payload is in a page's pieces."""

    def __init__(self, pieces: list[Bytes]):
        self.header = np.empty(HEADER_BYTES, np.uint8)
        self.payload_bytes = sum(map(len, pieces))
        self.checksum = b""  # Of what `read` has copied.
        self._slices = _sliced(self.header, pieces, self.payload_bytes)

    def read(self, fill: Fill) -> bool:
        """Copies the record and takes its checksum. Returns whether all of it was there."""
        state = record.hasher()
        skipped_bytes = record.UNHASHED_BYTES
        for offset, buffers in self._slices.items():
            if not (cached := fill(buffers, offset)):
                return False
            for each in cached:
                state.update(each.data[skipped_bytes:])
                skipped_bytes = 0
        self.checksum = state.digest()
        return True


def _sliced(header: Bytes, pieces: list[Bytes], payload_bytes: int) -> dict[int, list[Bytes]]:
    """The buffers of each slice, by its offset in the record. The header goes with the first."""
    if payload_bytes <= SLICE_BYTES:
        return {0: [header, *pieces]}
    slices = {0: [header]}
    done_bytes = 0
    for piece in pieces:
        start = 0
        while start < len(piece):
            number, used_bytes = divmod(done_bytes, SLICE_BYTES)
            part = piece[start : start + SLICE_BYTES - used_bytes]
            offset = HEADER_BYTES + number * SLICE_BYTES if number else 0
            slices.setdefault(offset, []).append(part)
            start += len(part)
            done_bytes += len(part)
    return slices
