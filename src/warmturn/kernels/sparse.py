"""The state of sparse attention, as the reference kernels write and read it."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.cache.kv_format import SCALE_BYTES
from warmturn.kernels.kv import quantise_kv
from warmturn.kernels.ops import Part
from warmturn.kernels.step import PAGE_TOKENS


class PartView:
    """Reads and writes one `Part` of a sequence's pages. `table` is [page, block]."""

    def __init__(self, pool: Tensor, part: Part, table: Tensor):
        self._bytes = pool.view(torch.uint8)
        self._dtype = pool.dtype
        self._part = part
        self._table = table

    def store(self, position: int, latest: Tensor) -> None:
        """Stores the slices of the tokens from `position` on. `latest` has a row for each token,
        which is the entry that its slice is cut from."""
        part = self._part
        positions = self._range(position, position + len(latest))
        padded = F.pad(latest, (0, part.rate * part.width - part.entry_width))
        slices = padded.unflatten(1, (part.rate, part.width))
        values = slices[positions - position, (positions + 1) % part.rate]
        if self._dtype.itemsize == 1:
            values, scales = quantise_kv(values, self._dtype)
            self._bytes[self._scale_places(positions)] = scales.view(torch.uint8)
        self._bytes[self._value_places(positions)] = values.to(self._dtype).view(torch.uint8)

    def seen(self, position: int, end: int, latest: Tensor | None) -> Iterator[Tensor]:
        """For each token from `position` up to `end`, the entries that it sees."""
        part = self._part
        first = max(0, position + 1 - part.window) if part.window else 0
        stored = end if latest is None else max(0, end // part.rate - 1)
        entries = self._entries(first, stored)
        for row, at in enumerate(range(position + 1, end + 1)):
            count = at // part.rate
            if latest is not None and count:
                yield torch.cat([entries[: count - 1], latest[row : row + 1]])
            else:
                oldest = max(0, at - part.window if part.window else 0, min(part.first, at - 1))
                yield entries[oldest - first : count - first]

    def _entries(self, first: int, end: int) -> Tensor:
        """The entries from `first` up to `end`, in float32. All their slices must be stored."""
        part = self._part
        positions = self._range(first * part.rate, end * part.rate) + part.rate - 1
        values = self._bytes[self._value_places(positions)].view(self._dtype).float()
        if self._dtype.itemsize == 1:
            values *= self._bytes[self._scale_places(positions)].view(torch.bfloat16).float()
        return values.view(end - first, part.rate * part.width)[:, : part.entry_width]

    def _value_places(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._places(positions, self._part.offset, self._part.width * self._dtype.itemsize)

    def _scale_places(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        offset = self._part.offset + PAGE_TOKENS * self._part.width
        return self._places(positions, offset, SCALE_BYTES)

    def _places(self, positions: Tensor, offset: int, token_bytes: int) -> tuple[Tensor, Tensor]:
        """Indexes the pool's bytes, for an array that begins `offset` bytes into each page and has
        `token_bytes` for each token. Returns blocks and offsets in them, both as [token, byte]."""
        pages = positions[:, None] // PAGE_TOKENS
        places = (
            offset + positions[:, None] % PAGE_TOKENS * token_bytes + self._range(0, token_bytes)
        )
        block_bytes = self._bytes.shape[1]
        return self._table[pages, places // block_bytes], places % block_bytes

    def _range(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self._bytes.device)


def pool_token(state: Tensor, values: Tensor, gates: Tensor) -> Tensor:
    """The state of `ops.Compress` after one more token."""
    width = state.shape[1]
    # The open group comes first in the state, and last in a token's columns.
    values, gates = (each.view(-1, width).flip(0) for each in (values, gates))
    top, mass, total = state[1:].unflatten(0, (-1, 3)).unbind(1)
    top = torch.where(mass == 0, gates, top)
    new_top = torch.maximum(top, gates)
    kept = (top - new_top).exp()
    weights = (gates - new_top).exp()
    sums = torch.stack([new_top, mass * kept + weights, total * kept + weights * values], dim=1)
    return torch.cat([state[:1], sums.flatten(0, 1)])


def end_group(state: Tensor) -> Tensor:
    """The state of `ops.Compress` once its open group is whole."""
    _, mass, total = state[1:4]
    return torch.cat([(total / mass)[None], state[4:], torch.zeros_like(state[1:4])])
