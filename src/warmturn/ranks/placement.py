"""Lays each rank's share of the state out in its own pool.

A rank's page holds only what its ops use: its KV heads, its recurrent heads, and whatever all heads
have in common, such as a latent. With `--layer-split`, KV that several ranks read is kept by just
one. The others' pages end in a scratch area, into which each layer's is broadcast in its turn.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from warmturn.cache.kv_format import KvFormat
from warmturn.cache.layout import StateClass
from warmturn.kernels import ops
from warmturn.kernels.ops import Exchange, Op, Part, Tiles
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.pool.pages import Geometry
from warmturn.ranks.exchanges import Broadcast, Receive
from warmturn.ranks.splitting import attention_bytes

FULL, WINDOW, RECURRENT = StateClass

Section = list[list[Op | Exchange]]  # One layer's ops, for each rank.


class Extent(NamedTuple):
    """Some bytes of a page, by where a single rank would have them and where this rank does."""

    whole_offset: int
    own_offset: int
    size_bytes: int


Extents = dict[StateClass, list[Extent]]


class Placed(NamedTuple):
    """What `place_state` gives. The tuples have an entry for each rank."""

    ops: tuple[list[Op | Exchange], ...]
    geometry: Geometry
    extents: tuple[Extents, ...]
    ring_floats: int


class _Kv(NamedTuple):
    """The KV that one op uses, as it lies in a single rank's page. `window` is 0 for full KV."""

    window: int
    offset: int
    size_bytes: int

    @property
    def state_class(self) -> StateClass:
        return WINDOW if self.window else FULL


def place_state(
    sections: list[Section], whole: Geometry, kv_format: KvFormat, layer_split: bool
) -> Placed:
    """Moves the state of each rank's ops from its place in a `whole` page to one in its own."""
    size = len(sections[0])
    readers: defaultdict[_Kv, dict[int, None]] = defaultdict(dict)
    used: list[dict[_Kv, None]] = [{} for _ in sections]
    for section, found in zip(sections, used, strict=True):
        for rank, own in enumerate(section):
            for _, kv in chain.from_iterable(_kv_of(op, kv_format) for op in own):
                readers[kv][rank] = None
                found[kv] = None
    owners = _choose_owners(readers) if layer_split else {}
    layouts = [_RankLayout(rank, kv_format, owners) for rank in range(size)]
    for kv, ranks in readers.items():
        for rank in [owners[kv]] if kv in owners else ranks:
            layouts[rank].keep(kv)
    with_kv: Section = [[] for _ in layouts]
    for section, found in zip(sections, used, strict=True):
        for rank, own in enumerate(section):
            with_kv[rank] += layouts[rank].with_kv(own, [kv for kv in found if kv in owners])
    page_bytes = {each: max(one.page_bytes[each] for one in layouts) for each in (FULL, WINDOW)}
    block_bytes = _block_bytes(with_kv[0], page_bytes, whole.block_bytes, size, kv_format)
    placed = tuple(
        [one.with_tiles(op, block_bytes) for op in own]
        for one, own in zip(layouts, with_kv, strict=True)
    )
    recurrent_blocks = -(-max(one.page_bytes[RECURRENT] for one in layouts) // block_bytes)
    layout = replace(
        whole.layout,
        full_bytes_per_token=page_bytes[FULL] // PAGE_TOKENS,
        window_bytes_per_token=page_bytes[WINDOW] // PAGE_TOKENS,
        recurrent_bytes=recurrent_blocks * block_bytes,
    )
    geometry = Geometry(layout, block_bytes, (block_bytes,) * recurrent_blocks)
    extents = tuple(one.extents for one in layouts)
    return Placed(placed, geometry, extents, max(one.ring_floats for one in layouts))


@dataclass
class _RankLayout:
    """Where one rank has its state, as that is decided: first the KV that it keeps, then any
    scratch area, and the recurrent state once the size of a block is known."""

    rank: int
    kv_format: KvFormat
    owners: dict[_Kv, int]

    def __post_init__(self) -> None:
        self.page_bytes = Counter[StateClass]()
        self.extents: Extents = {each: [] for each in StateClass}
        self.ring_floats = 0
        self._kept_bytes = Counter[StateClass]()
        self._offsets: dict[_Kv, int] = {}

    def keep(self, kv: _Kv) -> None:
        self._offsets[kv] = self._take(kv.state_class, kv.offset, kv.size_bytes)
        self._kept_bytes[kv.state_class] += kv.size_bytes

    def with_kv(self, own: list[Op | Exchange], sent: list[_Kv]) -> list[Op | Exchange]:
        """A layer's ops, on this rank's pages. The layer begins to broadcast the KV in `sent` at
        once, and waits for each only where it is first used. It travels while an indexer runs."""
        offsets = self._offsets | self._scratch_offsets(own)
        pending = {
            kv: Broadcast(None, self.owners[kv], kv.window, offsets.get(kv), kv.size_bytes)
            for kv in sent
        }
        placed: list[Op | Exchange] = list(pending.values())
        for op in own:
            changes: dict[str, Any] = {}
            for name, kv in _kv_of(op, self.kv_format):
                placed += [Receive(None, pending.pop(kv))] if kv in pending else []
                value = getattr(op, name)
                is_part = isinstance(value, Part)
                changes[name] = replace(value, offset=offsets[kv]) if is_part else offsets[kv]
            placed.append(replace(op, **changes) if changes else op)
        return placed + [Receive(None, each) for each in pending.values()]

    def with_tiles(self, op: Op | Exchange, block_bytes: int) -> Op | Exchange:
        changes: dict[str, Any] = {
            name: self._place_tiles(value, block_bytes)
            for name, value in vars(op).items()
            if isinstance(value, Tiles)
        }
        return replace(op, **changes) if changes else op

    def _scratch_offsets(self, own: list[Op | Exchange]) -> dict[_Kv, int]:
        """Where a layer has the KV that other ranks keep. Each takes the place of any that the
        layer has done with, as a latent does that of the indexer's keys."""
        uses = [
            (index, kv)
            for index, op in enumerate(own)
            for _, kv in _kv_of(op, self.kv_format)
            if kv not in self._offsets
        ]
        last_use = {kv: index for index, kv in uses}
        offsets: dict[_Kv, int] = {}
        for index, kv in uses:
            if kv not in offsets:
                state_class = kv.state_class
                live = [e for e in offsets if e.state_class is state_class and last_use[e] >= index]
                ends = (offsets[each] + each.size_bytes for each in live)
                offsets[kv] = max(ends, default=self._kept_bytes[state_class])
                self.page_bytes |= Counter({state_class: offsets[kv] + kv.size_bytes})
        return offsets

    def _place_tiles(self, tiles: Tiles, block_bytes: int) -> Tiles:
        tile_bytes = _tile_bytes(tiles)
        offsets = []
        for whole_offset in tiles.offsets:
            if (room := -self.page_bytes[RECURRENT] % block_bytes) < tile_bytes:
                self.page_bytes[RECURRENT] += room
            offsets.append(self._take(RECURRENT, whole_offset, tile_bytes))
        placed = replace(tiles, offsets=tuple(offsets), ring_offset=self.ring_floats)
        self.ring_floats += len(offsets) * tiles.note_floats
        return placed

    def _take(self, state_class: StateClass, whole_offset: int, size_bytes: int) -> int:
        """Adds bytes to the end of a page, and returns their offset."""
        offset = self.page_bytes[state_class]
        self.page_bytes[state_class] += size_bytes
        extents = self.extents[state_class]
        last = extents[-1] if extents else None
        if last and whole_offset - last.whole_offset == offset - last.own_offset == last.size_bytes:
            extents[-1] = last._replace(size_bytes=last.size_bytes + size_bytes)
        else:
            extents.append(Extent(whole_offset, offset, size_bytes))
        return offset


def _kv_of(op: Op | Exchange, kv_format: KvFormat) -> Iterator[tuple[str, _Kv]]:
    """The KV that an op uses, with the field that says where it is."""
    if isinstance(op, ops.Attention):
        yield "offset", _Kv(op.window, op.offset, attention_bytes(op, kv_format))
    for name, part in vars(op).items():
        if isinstance(part, Part):
            size_bytes = PAGE_TOKENS * kv_format.slice_bytes(part.width)
            yield name, _Kv(part.window, part.offset, size_bytes)


def _choose_owners(readers: dict[_Kv, dict[int, None]]) -> dict[_Kv, int]:
    """Gives the KV that several ranks read to one of them: the largest first, each to the rank that
    has the least so far. Layers of one size therefore go round the ranks in turn."""
    owners = {}
    kept_bytes = Counter[tuple[StateClass, int]]()
    for kv in sorted(readers, key=lambda each: (len(readers[each]) > 1, -each.size_bytes)):
        _, rank = min((kept_bytes[kv.state_class, each], each) for each in readers[kv])
        kept_bytes[kv.state_class, rank] += kv.size_bytes
        if len(readers[kv]) > 1:
            owners[kv] = rank
    return owners


def _tile_bytes(tiles: Tiles) -> int:
    return 4 * tiles.rows * tiles.columns


def _block_bytes(
    own: list[Op | Exchange],
    page_bytes: dict[StateClass, int],
    whole_bytes: int,
    size: int,
    kv_format: KvFormat,
) -> int:
    """The size of block that wastes least of a page, from a single rank's down to a fraction of it.
    Neither a tile nor one head's keys may cross from block to block."""
    heads = {op.head_dim for op in own if isinstance(op, ops.Attention)}
    step = PAGE_TOKENS * math.lcm(*map(kv_format.size_bytes, heads))
    tiles = (value for op in own for value in vars(op).values() if isinstance(value, Tiles))
    least = max(whole_bytes // (2 * size), *map(_tile_bytes, tiles), 1)
    sizes = range(whole_bytes, least - 1, -step)
    return min(sizes, key=lambda each: (-page_bytes[FULL] % each, -page_bytes[WINDOW] % each))
