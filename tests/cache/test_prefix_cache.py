"""The core as a planner or a connector drives it: 64-token block ids, and no tensors."""

import random
import subprocess
import sys

import numpy as np
import pytest

from tests.support.simulated_model import check_index, spans_of
from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.cache.layout import Layout
from warmturn.cache.policies.named import POLICIES
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.report import causes
from warmturn.cache.store import CountingStore
from warmturn.cache.tree import path_to

BLOCK = 64
FULL = Layout(1, tokens_per_id=BLOCK)
WINDOW = Layout(1, window_bytes_per_token=2, window=128, tokens_per_id=BLOCK)
RECURRENT = Layout(1, recurrent_bytes=10 * BLOCK, tokens_per_id=BLOCK)
ALL_THREE = Layout(1, 2, 200, 10 * BLOCK, BLOCK)


def make_cache(layout, policy="adaptive", remembered_ids=1 << 20, *, blocks):
    store = CountingStore(layout, blocks * BLOCK)
    return PrefixCache(layout, store, POLICIES[policy](), remembered_ids)


def serve(cache, blocks, offers=None, salt=None, pause_s=1.0, stop="stop"):
    ids = np.array(blocks, np.int32)
    now_s = cache.forecast.now_s + pause_s
    turn = cache.begin(ids, salt, len(ids) - 1, now_s)
    match = cache.lookup(ids, salt)
    reused, forks = match.resume * BLOCK, match.forks()
    computed = causes(match.resume, len(ids) + 1, 0, 0, match.held, match.known)
    computed["new"] -= 1
    offers = dict.fromkeys(forks, Rank.FORK) | (offers or {}) | {len(ids): Rank.END}
    lease, _ = cache.acquire(match, salt, turn)
    cache.commit(lease, ids, {at: rank for at, rank in offers.items() if at > lease.position})
    cache.release(lease)
    cache.end(turn, ids, salt, Ending(stop), now_s)
    return reused, {cause: count * BLOCK for cause, count in computed.items() if count}


def blocks(first, count):
    return list(range(first, first + count))


def checkpoints(cache):
    return sorted(node.end for node, held in cache.state.nodes.items() if held.checkpoint)


def test_block_ids_hit_at_checkpoints_and_say_why_they_miss():
    cache = make_cache(RECURRENT, blocks=1000)
    assert serve(cache, blocks(0, 10)) == (0, {"new": 640})
    assert serve(cache, blocks(0, 15)) == (640, {"new": 320})
    assert serve(cache, blocks(100, 35)) == (0, {"new": 35 * BLOCK})
    assert serve(cache, blocks(0, 16)) == (960, {"new": 64})
    assert serve(cache, blocks(0, 17)) == (1024, {"new": 64})
    fork = [*blocks(0, 12), 999]
    assert serve(cache, fork) == (640, {"no_checkpoint": 128, "new": 64})


@pytest.mark.parametrize("size", [70, 400])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("layout", [FULL, WINDOW, RECURRENT, ALL_THREE])
def test_bytes_add_up(layout, policy, size):
    rng = random.Random(0)
    cache, seen = make_cache(layout, policy, remembered_ids=2000, blocks=size), [[]]
    for _ in range(400):
        base = rng.choice(seen[-20:])
        seen.append(base[: rng.randint(0, 90)] + rng.choices(range(4), k=rng.randint(1, 12)))
        serve(cache, seen[-1], {rng.randint(1, len(seen[-1])): rng.choice(list(Rank))})
        check_index(cache, [])
        spans = [span for state in cache.state.nodes.values() for span in spans_of(state)]
        used = sum(layout.size_bytes(span.state_class, span.end - span.start) for span in spans)
        assert 0 <= cache.store.free_bytes == size * BLOCK - used


def test_full_kv_is_trimmed_from_the_end_of_the_oldest_conversation():
    cache = make_cache(FULL, "lru", blocks=25)
    for first in (0, 100, 0, 200):
        serve(cache, blocks(first, 10))
    assert serve(cache, blocks(0, 10)) == (640, {})
    assert serve(cache, blocks(100, 10)) == (320, {"evicted": 320})


def test_windows_left_behind_go_before_any_checkpoint():
    cache = make_cache(WINDOW, blocks=40)
    serve(cache, blocks(0, 10))
    assert cache.lookup(np.array(blocks(0, 5), np.int32)).resume == 5
    serve(cache, blocks(100, 15))
    assert cache.lookup(np.array(blocks(0, 5), np.int32)).resume == 0
    assert serve(cache, blocks(0, 10)) == (640, {})


def test_stale_kv_goes_before_another_conversations_checkpoint():
    cache = make_cache(RECURRENT, "lru", blocks=60)
    for first, count in ((0, 20), (100, 10), (200, 10), (300, 10)):
        serve(cache, blocks(first, count))
    assert checkpoints(cache) == [10, 10, 10]


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ("lru", [150, 200]),
        ("lru-interval", [50, 128, 150, 200]),
        ("adaptive", [8, 20, 50, 128, 150, 200]),
    ],
)
def test_placement(policy, kept):
    cache = make_cache(RECURRENT, policy, blocks=1000)
    offers = {8: Rank.SPACING, 20: Rank.MESSAGE, 50: Rank.FORK, 128: Rank.SPACING}
    serve(cache, blocks(0, 200), offers | {150: Rank.LAST_MESSAGE})
    assert checkpoints(cache) == kept


def test_adaptive_keeps_each_conversations_end_where_dense_equals_lose_them():
    def recomputed(policy):
        cache, lost = make_cache(RECURRENT, policy, blocks=4 * (12 + 15)), 0
        for length in range(4, 13, 2):
            for first in (0, 100, 200, 300):
                computed = serve(cache, blocks(first, length), {length - 1: Rank.FORK})[1]
                lost = max(lost, sum(computed.values()) - computed["new"])
        return lost

    # With room for one checkpoint each, the one before the end serves both for a block's work.
    assert recomputed("adaptive") <= BLOCK
    assert recomputed("lru-interval") >= 4 * BLOCK


def test_busy_conversation_does_not_push_out_an_idle_one():
    cache = make_cache(RECURRENT, blocks=50 + 80 + 3 * 10)
    serve(cache, blocks(1000, 50))
    for length in range(2, 81, 2):
        serve(cache, blocks(0, length), {length - 1: Rank.LAST_MESSAGE})
    assert serve(cache, blocks(1000, 50)) == (50 * BLOCK, {})


def test_shortcuts_never_change_a_match(monkeypatch):
    def reports(shortcut_nodes):
        monkeypatch.setattr("warmturn.cache.tree._SHORTCUT_NODES", shortcut_nodes)
        rng, cache, seen = (
            random.Random(0),
            make_cache(ALL_THREE, remembered_ids=3000, blocks=400),
            [[]],
        )
        for _ in range(600):
            seen.append(rng.choice(seen[-30:])[: rng.randint(0, 200)] + rng.choices(range(3), k=9))
            yield serve(cache, seen[-1], {len(seen[-1]) - 4: Rank.MESSAGE})
        assert any(node.shortcut for node in cache.tree) == (shortcut_nodes == 2)

    assert list(reports(2)) == list(reports(10**6))


def test_fork_point_is_remembered_after_eviction():
    cache = make_cache(RECURRENT, blocks=50)
    for last in (100, 200):
        serve(cache, [*blocks(0, 8), last])
    serve(cache, blocks(1000, 40))
    assert serve(cache, [*blocks(0, 8), 100]) == (0, {"evicted": 9 * BLOCK})
    assert 8 in checkpoints(cache)


def test_memory_of_what_was_dropped_is_bounded():
    cache = make_cache(FULL, remembered_ids=1000, blocks=20)
    for index in range(500):
        serve(cache, blocks(0, 10), salt=str(index))
    assert len(list(cache.tree)) < 20
    assert serve(cache, blocks(0, 10), salt="496")[1] == {"evicted": 640}
    assert serve(cache, blocks(0, 10), salt="0")[1] == {"new": 640}


def test_a_run_stays_one_node_however_it_was_filed():
    cache, ids = make_cache(FULL, blocks=1000), np.arange(500, dtype=np.int32)
    lease, _ = cache.acquire(cache.lookup(ids), None, cache.begin(ids, None, 499, 0.0))
    for end in range(1, 501):
        cache.commit(lease, ids[:end], {})
    assert len(path_to(cache.lookup(ids).last)) == 1


def test_bookkeeping_chat_and_command_line_load_no_torch(folder_of):
    program = f"""
import sys, pathlib
import warmturn.cli, warmturn.engine.scheduler, warmturn.protocol.completions.replies
from warmturn.dialogue import Dialogue, Message
from warmturn.chat import template, tokenizer
folder = pathlib.Path({str(folder_of("llama"))!r})
dialogue = Dialogue((Message("user"),))
assert template.ChatTemplate(tokenizer.Tokenizer(folder)).render(dialogue).token_ids
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
