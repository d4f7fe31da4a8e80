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


def test_closed_loop_prices_a_token_by_its_position():
    first = entry(0, range(10))
    entries = [first, entry(0, range(20), after=(first,))]
    speeds = replace(SPEEDS, prefill_doubling_tokens=10 * BLOCK)
    run = replay(entries, FULL, "lru", 100, is_closed_loop=True, speeds=speeds)
    assert run.first_token_s == pytest.approx([1.5, 2.5], abs=0.01)


@pytest.mark.parametrize(
    ("policy", "limit_s", "decode_s", "held_s"),
    [("adaptive", None, 99, 30), ("adaptive", None, 9, 8), ("lru", None, 99, 0), ("lru", 5, 99, 5)],
)
def test_cold_request_is_held_back_while_the_cache_thrashes(policy, limit_s, decode_s, held_s):
    """Two histories push each other out. A new and a warm request come as one decodes."""
    entries = [entry(20 * at, each) for at, each in enumerate([range(100), range(1000, 1190)] * 2)]
    entries.append(replace(entry(80, range(100)), output_tokens=decode_s))
    entries += [entry(81, range(2000, 2080)), replace(entry(82, range(101)), output_tokens=1)]
    speeds = Speeds(prefill_tokens_per_s=1e9, decode_tokens_per_s=1)
    setup = {"is_closed_loop": True, "speeds": speeds, "max_hold_back_s": limit_s}
    run = replay(entries, FULL, policy, 200, **setup)
    assert sorted(run.first_token_s) == pytest.approx([0] * 6 + [held_s], abs=0.01)
    assert run.held_back_requests == (held_s > 0)


@pytest.mark.parametrize(("limit_s", "warm_s"), [(None, 0.5), (30, 1.5)])
def test_warm_request_waits_for_one_overdue_prefill_and_not_for_all(limit_s, warm_s):
    entries = [entry(20 * at, each) for at, each in enumerate([range(100), range(1000, 1190)] * 2)]
    entries.append(replace(entry(80, range(100)), output_tokens=99))
    entries += [entry(85, range(start, start + 40)) for start in (2000, 3000)]
    entries.append(entry(115.5, range(100)))
    speeds = Speeds(prefill_tokens_per_s=40 * BLOCK, decode_tokens_per_s=1)
    setup = {"is_closed_loop": True, "speeds": speeds, "max_hold_back_s": limit_s}
    run = replay(entries, FULL, "adaptive", 200, **setup)
    assert sorted(run.first_token_s[5:]) == pytest.approx([warm_s, 31, 32], abs=0.01)


@pytest.mark.parametrize("layout", [FULL, WINDOW, RECURRENT])
def test_history_is_prefetched_before_its_conversation_returns(layout):
    """Six conversations take regular turns on a device that holds three."""
    entries = [
        entry(60 * turn + 10 * lane, range(100 + turn), str(lane))
        for turn in range(20)
        for lane in range(6)
    ]
    speeds = Speeds(1000, 1000, {"host": 100 * BLOCK})  # A load takes a second.
    run = replay(
        entries, layout, "adaptive", 450, 9000, is_closed_loop=True, speeds=speeds, warmup=0.5
    )
    recorded = replay(entries, layout, "adaptive", 450, 9000, speeds=speeds, warmup=0.5)
    assert run.reused["host"] < recorded.reused["host"] / 2 < run.prefetched_tokens
    assert run.loaded_bytes["host", StateClass.FULL] > run.prefetched_tokens / 2


@pytest.mark.parametrize("layout", [FULL, WINDOW, RECURRENT])
def test_request_leaves_a_checkpoint_at_its_end_whatever_was_evicted_as_it_ran(layout):
    dead = [entry(20 * at, range(50), str(at)) for at in range(8)]
    entries = [*dead, entry(1000, range(100)), entry(1005, range(50), "beside")]
    run = replay(
        [*entries, entry(1020, range(101))],
        layout,
        "adaptive",
        300,
        is_closed_loop=True,
        speeds=Speeds(1e9, 1),
    )
    assert run.reused.total() == 100 * BLOCK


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
