"""vLLM's cache groups, as classes of state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warmturn.cache.keys import Paging, RecordAddress, TokenKeys
from warmturn.cache.layout import Layout, StateClass
from warmturn.errors import SetupError
from warmturn.kernels.step import Ints

FULL, WINDOW, RECURRENT = StateClass

Tables = list[Ints]
"""For each group, a request's blocks in order, as in vLLM."""
NO_BLOCK = 0  # vLLM's null block

# A subclass may keep its state otherwise, so these are exact names. Up to 0.34 a group's kind is
# that of its spec, and from 0.35 that of its manager too.
_KINDS = {
    "FullAttentionSpec": FULL,
    "MLAAttentionSpec": FULL,
    "SlidingWindowSpec": WINDOW,
    "MambaSpec": RECURRENT,
    "AttentionSpec in FullAttentionManager": FULL,
    "MLAAttentionSpec in FullAttentionManager": FULL,
    "AttentionSpec in SlidingWindowManager": WINDOW,
    "MambaSpec in MambaManager": RECURRENT,
}


@dataclass(frozen=True)
class CacheGroup:
    """One of vLLM's KV cache groups: layers that share a block table."""

    number: int
    state_class: StateClass
    block_tokens: int
    window: int | None
    specs: dict[str, Any]  # by layer
    resumes_anywhere: bool  # vLLM can start a prefill from its state at any token.

    def span(self, start: int, end: int) -> range:
        """The indices in a block table of the blocks that hold those tokens."""
        first = start // self.block_tokens
        last = -(-end // self.block_tokens)
        return range(last - 1 if self.state_class is RECURRENT else first, last)


class CacheGroups:
    """All of a model's KV cache groups. One record holds all the groups of one state class."""

    def __init__(self, cache_config: Any, checkpoint_alignment: int | None = None):
        """With `checkpoint_alignment`, recurrent state can also be had inside a block, at multiples
        of that many tokens."""
        self.all = [_read(*each) for each in enumerate(cache_config.kv_cache_groups)]
        if not self.all:
            raise SetupError("this model keeps no state, so there is nothing to cache")
        self.by_class = {
            c: [each for each in self.all if each.state_class is c] for c in StateClass
        }
        windows = {(group.window, group.block_tokens) for group in self.by_class[WINDOW]}
        if len(windows) > 1:
            raise SetupError(
                f"sliding windows must agree in their size and their block's, not {sorted(windows)}"
            )
        page = math.lcm(*(group.block_tokens for group in self.all))
        window, window_page = windows.pop() if windows else (None, page)
        can_split = self.by_class[RECURRENT] and all(
            group.resumes_anywhere and group.block_tokens == page for group in self.all
        )
        self.paging = Paging(page, window_page, (can_split and checkpoint_alignment) or page)
        self.window = window
        # This says only which classes there are, since only a worker knows their sizes.
        layout = Layout(1, 0, window, len(self.by_class[RECURRENT]))
        self.has_checkpoints = layout.has_checkpoints
        self.tail_start = layout.tail_start

    def floor(self, position: int) -> int:
        """Rounds down to a position at which a block of every group ends."""
        return position - position % self.paging.full

    def floor_to_hit(self, position: int) -> int:
        """Rounds down to a position at which a hit can end."""
        return position - position % self.paging.grain

    def checkpoint(self, keys: TokenKeys, position: int) -> list[RecordAddress]:
        """The records that are needed, beside full KV, to resume at a position."""
        tail = keys.pages(WINDOW, self.tail_start(position), position)
        return [*tail, keys.address(RECURRENT, position)] if self.by_class[RECURRENT] else tail

    def page(self, tables: Tables, address: RecordAddress) -> Ints:
        """The blocks that hold one record."""
        return self.blocks(tables, address.state_class, address.start, address.end)

    def blocks(self, tables: Tables, state_class: StateClass, start: int, end: int) -> Ints:
        """The blocks that hold one class of state for those tokens."""
        spans = [(g, g.span(start, end)) for g in self.by_class[state_class]]
        page = _joined([tables[group.number][span.start : span.stop] for group, span in spans])
        if len(page) != sum(len(span) for _, span in spans) or NO_BLOCK in page:
            raise RuntimeError(f"vLLM has no block for the {state_class} state at {end}")
        return page

    def columns(self, state_class: StateClass) -> list[CacheGroup]:
        """The group of each block of a page."""
        tokens = self.paging.tokens(state_class)
        return [group for group in self.by_class[state_class] for _ in group.span(0, tokens)]


def _joined(parts: Sequence[Ints]) -> Ints:
    return np.concatenate(parts) if parts else np.empty(0, np.int32)


def _read(number: int, group: Any) -> CacheGroup:
    if manager := getattr(group, "manager_config", None):
        specs = group.kv_cache_specs
        rules = manager.params
        owner = group
        kinds = {f"{type(s).__name__} in {manager.manager_cls.__name__}" for s in specs.values()}
    else:
        spec = group.kv_cache_spec
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
        rules = next(iter(specs.values()), spec)
        owner = rules
        kinds = {type(each).__name__ for each in (rules, *specs.values())}
    name = f"cache group {number} ({', '.join(sorted(kinds))})"
    classes = {_KINDS.get(kind) for kind in kinds}
    state_class = classes.pop() if len(classes) == 1 else None
    if not state_class:
        raise SetupError(f"{name} is of a kind that warmturn does not know")
    is_plain = (
        getattr(owner, "prefix_cacheable", True)
        and getattr(group, "enable_kv_transfer", True)
        and not getattr(group, "host_resident", False)
        and not getattr(rules, "non_causal", False)
    )
    if not is_plain:
        raise SetupError(f"{name} holds state that cannot be reused from a prefix")
    window = None
    if state_class is WINDOW:
        window = rules.sliding_window + getattr(rules, "extra_retained_tokens", 0)
    resumes_anywhere = (
        state_class is not WINDOW
        and getattr(rules, "prefill_chunk_alignment", 1) == 1
        and all(getattr(each, "tokens_per_state", 1) <= 1 for each in specs.values())
    )
    return CacheGroup(number, state_class, owner.block_size, window, specs, resumes_anywhere)
