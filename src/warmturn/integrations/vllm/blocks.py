"""Finds a request's state among vLLM's blocks, and pins it there while it is copied."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from warmturn.cache.checkpoint import Rank, add_offer
from warmturn.cache.layout import StateClass
from warmturn.integrations.vllm.groups import NO_BLOCK, CacheGroup, CacheGroups, Tables

FULL, WINDOW, RECURRENT = StateClass


class BlockFinder:
    """Looks state up in vLLM's block pool. It takes the blocks that vLLM's own prefix cache would
    serve, so it need not know when a recurrent layer's block holds which position."""

    def __init__(self, pool: Any, groups: CacheGroups):
        self._pool = pool
        self._groups = groups

    def find(
        self, request: Any, wanted: dict[int, Rank], own: Sequence[Sequence[int]] | None = None
    ) -> tuple[dict[int, Rank], Tables]:
        """Finds the furthest resume point up to each wanted position, and the blocks that hold
        them. vLLM may leave a window out of its cache, so that is also looked for in the request's
        `own` tables."""
        groups = self._groups
        top = self._groups.floor(max(wanted))
        tables = [np.full(top // group.block_tokens, NO_BLOCK, np.int32) for group in groups.all]

        def gather(group: CacheGroup, span: range) -> int:
            """Puts the group's blocks in `tables` up to the first gap, and returns their number."""
            table = own[group.number] if own and group.state_class is WINDOW else ()
            found = []
            for index in span:
                block = table[index] if index < len(table) else NO_BLOCK
                if (block := block or self._cached(request, group, index)) == NO_BLOCK:
                    break
                found.append(block)
            tables[group.number][span.start : span.start + len(found)] = found
            return len(found)

        def can_resume(position: int) -> bool:
            start = groups.tail_start(position)
            spans = (
                (g, g.span(start, position))
                for g in groups.by_class[RECURRENT] + groups.by_class[WINDOW]
            )
            return all(gather(group, span) == len(span) for group, span in spans)

        for group in groups.by_class[FULL]:
            top = min(top, gather(group, group.span(0, top)) * group.block_tokens)
        offers: dict[int, Rank] = {}
        for end, rank in wanted.items():
            positions = range(groups.floor(min(end, top)), 0, -groups.paging.full)
            if position := next(filter(can_resume, positions), 0):
                add_offer(offers, position, rank)
        return offers, tables

    def find_inside_block(
        self, request_id: str, step_blocks: Any, prompt_end: int | None
    ) -> tuple[int, Tables, bool] | None:
        """Finds a checkpoint inside a block, after this step. It is the state that vLLM has set
        aside at a match unit, or else the live state at the prompt's end. Returns its position, its
        blocks, and whether it is live, and so needs a snapshot.

        `step_blocks` is the step's `KVConnectorBlockState`. `prompt_end` is where the prompt ends,
        if the step ends there too and the state there is wanted.
        """
        groups = self._groups
        set_aside: dict[int, dict[int, int]] = defaultdict(dict)  # by position, and then by group
        for group, block, position in step_blocks.boundary_state_offloads.get(request_id, ()):
            if groups.floor(position) < position == groups.floor_to_hit(position):
                set_aside[position][group] = block
        recurrent_groups = len(groups.by_class[RECURRENT])
        complete = [at for at, blocks in set_aside.items() if len(blocks) == recurrent_groups]
        if complete:
            position = max(complete)
        elif prompt_end and groups.paging.grain == 1 and groups.floor(prompt_end) < prompt_end:
            position = prompt_end
        else:
            return None
        tables = []
        for group, own in zip(groups.all, step_blocks.get_block_ids(request_id), strict=True):
            span = group.span(0, position)
            table = np.full(span.stop, NO_BLOCK, np.int32)
            if complete and group.state_class is RECURRENT:
                table[span.start :] = set_aside[position][group.number]
            else:
                table[span.start :] = own[span.start : span.stop]
            tables.append(table)
        return position, tables, not complete

    def pin(self, tables: Tables) -> list[Any]:
        """Pins the blocks, and returns them in the order in which vLLM should evict them: last
        first."""
        ends = {
            block: (index + 1) * group.block_tokens
            for group, table in zip(self._groups.all, tables, strict=True)
            for index, block in enumerate(table.tolist())
            if block != NO_BLOCK
        }
        pinned = [self._pool.blocks[block] for block in sorted(ends, key=ends.__getitem__)[::-1]]
        self._pool.touch(pinned)
        return pinned

    def unpin(self, pinned: list[Any]) -> None:
        self._pool.free_blocks(pinned)

    def _cached(self, request: Any, group: CacheGroup, index: int) -> int:
        hashes = (index + 1) * group.block_tokens // self._pool.hash_block_size
        if hashes > len(request.block_hashes):
            return NO_BLOCK
        found = self._pool.get_cached_block(request.block_hashes[hashes - 1], [group.number])
        return int(found[0].block_id) if found else NO_BLOCK
