"""The simulation and the bit-identity property must catch the bugs that are planted here."""

import random

import pytest

from tests.support import trees
from tests.support.simulation import Simulation
from warmturn.cache.layout import Layout
from warmturn.engine.cache_manager import CacheManager
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.offload.load import Reads
from warmturn.pool.blocks import StaleHandleError
from warmturn.pool.pages import PagePool


def free_a_page_that_is_referenced(monkeypatch):
    split = PagePool.split

    def split_without_counting(pool, span, at):
        upper, lower = split(pool, span, at)
        if at % PAGE_TOKENS:
            pool._release(span.state_class, lower.table[:1])
        return upper, lower

    monkeypatch.setattr(PagePool, "split", split_without_counting)


def file_a_checkpoint_one_token_off(monkeypatch):
    make_chunk = CacheManager.chunk

    def snapshot_early(*arguments):
        chunk = make_chunk(*arguments)
        early = {at - 1 for at in chunk.snapshots} - {chunk.position, *chunk.snapshots}
        chunk.snapshots = {at - (at - 1 in early): page for at, page in chunk.snapshots.items()}
        return chunk

    monkeypatch.setattr(CacheManager, "chunk", snapshot_early)


def keep_a_window_one_token_short(monkeypatch):
    def tail_start(layout, position):
        return max(0, position - layout.window + 2) if layout.window else position

    monkeypatch.setattr(Layout, "tail_start", tail_start)


BUGS = [
    free_a_page_that_is_referenced,
    file_a_checkpoint_one_token_off,
    keep_a_window_one_token_short,
]


def let_a_cancelled_load_land(monkeypatch):
    def with_pages_in_hand(reads, codec, plan, page_of, clock):
        """As a reader has them that is in the middle of a batch."""
        pages = {each: page_of(each).copy() for some in plan.sources.values() for each in some}
        start(reads, codec, plan, pages.__getitem__, clock)

    start = Reads.__init__
    monkeypatch.setattr(Reads, "__init__", with_pages_in_hand)
    monkeypatch.setattr(Reads, "abandon", lambda load: None)


def skip_the_checksum(monkeypatch):
    monkeypatch.setattr("warmturn.offload.record._checksum", lambda *_: bytes(16))


@pytest.mark.parametrize("plant", [*BUGS, let_a_cancelled_load_land, skip_the_checksum])
def test_simulation_catches(plant, monkeypatch):
    def simulate():
        for seed in range(200):
            Simulation(seed).run()

    plant(monkeypatch)
    with pytest.raises((AssertionError, StaleHandleError)):
        simulate()


@pytest.mark.parametrize("plant", BUGS)
def test_bit_identity_catches(plant, monkeypatch, make_rig):
    cold = make_rig("all_three", kernels="native", enable_prefix_caching=False)

    def compare():
        for rng in map(random.Random, range(40)):
            options = trees.random_options(rng, cold.pool.geometry)
            with monkeypatch.context() as patch:
                plant(patch)
                sent = trees.grow_tree(make_rig("all_three", kernels="native", **options), rng)
            trees.assert_same_as_cold(sent, cold)

    with pytest.raises((AssertionError, StaleHandleError)):
        compare()
