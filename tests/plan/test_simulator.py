"""Small replays, worked out by hand."""

from dataclasses import replace

import pytest

from tests.support.agents import BLOCK, FULL, RECURRENT, WINDOW, agents, entry, replay
from warmturn.cache.layout import StateClass
from warmturn.plan.setup import Speeds

SPEEDS = Speeds(prefill_tokens_per_s=BLOCK * 10 + 1, decode_tokens_per_s=1)  # 1 s, and 10 s


def pushed_out():
    return [entry(0, range(20)), entry(1, range(100, 130)), entry(2, range(22))]


def test_load_moves_each_class_once():
    run = replay(pushed_out(), RECURRENT, "lru", 40, host=1000)
    assert +run.reused == {"host": 20 * BLOCK}
    assert +run.loaded_bytes == {
        ("host", StateClass.FULL): 20 * BLOCK,
        ("host", StateClass.RECURRENT): 10 * BLOCK,
    }
    assert +run.stored_bytes == {
        ("host", StateClass.FULL): 52 * BLOCK,
        ("host", StateClass.RECURRENT): 30 * BLOCK,
    }


def test_slow_tier_is_passed_over():
    speeds = Speeds(bytes_per_s={"host": 100, "disk": 1})
    run = replay(pushed_out(), RECURRENT, "lru", 40, host=1000, speeds=speeds)
    assert (run.reused.total(), run.computed["cheaper_than_loading"]) == (0, 20 * BLOCK)


@pytest.mark.parametrize(("mode", "rebuilt", "stored"), [("store", 0, 6), ("rebuild", 254, 0)])
def test_window_is_stored_or_rebuilt(mode, rebuilt, stored):
    run = replay(pushed_out(), WINDOW, "lru", 32, disk=1000, window_offload=mode, replay_tokens=254)
    assert (run.reused["disk"], run.rebuilt_tokens) == (20 * BLOCK, rebuilt)
    assert run.stored_bytes["disk", StateClass.WINDOW] == stored * BLOCK


def test_checkpoints_fall_on_blocks():
    run = replay([entry(0, range(20)), entry(1, range(22))], RECURRENT, "lru", 99, block_tokens=512)
    assert (run.reused.total(), run.computed["no_checkpoint"]) == (16 * BLOCK, 4 * BLOCK)


def test_checkpoint_is_not_wasted_on_a_partial_block():
    first = replace(entry(0, [1, 2, 3]), prompt_tokens=2 * BLOCK + 9)
    assert replay([first, entry(1, [1, 2, 4, 5])], RECURRENT, "lru", 99).reused.total() == 2 * BLOCK


@pytest.mark.parametrize(("blocks", "waits_s"), [(100, [1, 2]), (15, [1, 12])])
def test_closed_loop_pins_memory(blocks, waits_s):
    entries = [entry(0, range(10)), entry(0, range(100, 110))]
    run = replay(entries, FULL, "lru", blocks, is_closed_loop=True, speeds=SPEEDS)
    assert run.first_token_s == pytest.approx(waits_s)


def test_parent_waits_for_its_sub_agents():
    parent = entry(0, range(10))
    subs = [entry(0, range(start, start + 10), after=(parent,)) for start in (100, 200)]
    last = entry(0, range(300, 310), after=(parent, *subs), pause_s=5)
    run = replay([parent, *subs, last], FULL, "lru", 100, is_closed_loop=True, speeds=SPEEDS)
    assert run.span_s == pytest.approx(11 + 12 + 5 + 11)


@pytest.mark.parametrize("policy", ["adaptive", "lru-interval", "clairvoyant"])
@pytest.mark.parametrize("layout", [FULL, WINDOW, RECURRENT])
@pytest.mark.parametrize("is_closed_loop", [False, True])
def test_every_token_is_accounted_for(policy, layout, is_closed_loop):
    entries = agents(span_s=400)
    setup = {"is_closed_loop": is_closed_loop, "replay_tokens": layout.window and 254}
    run = replay(entries, layout, policy, 130, host=500, disk=3000, **setup)
    assert run.requests == len(entries)
    assert run.reused.total() + run.computed.total() == run.prompt_tokens
    assert min(run.computed.values()) >= 0
    assert all(run.reused[tier] for tier in ("device", "host", "disk"))


@pytest.mark.parametrize("layout", [FULL, WINDOW, RECURRENT])
@pytest.mark.parametrize(("block_tokens", "blocks"), [(512, 16), (1100, 17), (4096, 0)])
def test_state_is_found_only_at_blocks(layout, block_tokens, blocks):
    entries = [entry(0, range(20)), entry(1, range(22))]
    run = replay(entries, layout, "lru", 99, block_tokens=block_tokens)
    assert run.reused.total() == blocks * BLOCK
