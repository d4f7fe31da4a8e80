"""What the forecast expects before it has had time to learn."""

import numpy as np
import pytest

from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.cache.layout import Layout
from warmturn.cache.policies.adaptive import Adaptive
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.store import CountingStore

SYSTEM = list(range(100))


@pytest.fixture
def cache():
    layout = Layout(1, recurrent_bytes=100)
    return PrefixCache(layout, CountingStore(layout, 1 << 20), Adaptive())


def ids_of(*parts):
    return np.concatenate(parts).astype(np.int32)


def compute(cache, turn, ids, offers, now_s):
    lease, _ = cache.acquire(cache.lookup(ids), None, turn)
    cache.commit(lease, ids, {at: rank for at, rank in offers.items() if at > lease.position})
    cache.release(lease)
    cache.end(turn, ids, None, Ending("stop"), now_s)


def test_a_reply_that_has_just_been_dropped_is_expected_later_than_an_idle_conversation(cache):
    turns = []
    for own in (1000, 2000):
        prompt = ids_of(range(own, own + 50))
        turns.append(cache.begin(prompt, None, 50, 0))
        compute(cache, turns[-1], ids_of(prompt, [1] * 10), {60: Rank.END}, 0)
    cache.begin(ids_of(range(1000, 1050), [2] * 20), None, 70, 3)
    dropped, idle = (cache.forecast.rate(turn)[0] for turn in turns)
    assert dropped < idle


def test_it_learns_that_both_replies_to_one_prompt_are_continued(cache):
    """As in the rollouts of reinforcement learning."""

    def run(prompt, reply, now_s):
        turn = cache.begin(prompt, None, len(prompt), now_s)
        compute(cache, turn, ids_of(prompt, reply), {}, now_s)
        return turn

    for group in range(60):
        prompt = ids_of([1000 + group] * 50)
        first, _ = (run(prompt, [reply] * 10, 10 * group) for reply in (1, 2))
        rate = cache.forecast.rate(first)[0]
        for reply in (1, 2):
            run(ids_of(prompt, [reply] * 10, [3] * 5), [4], 10 * group + 3)
    assert rate > 0.1


@pytest.mark.parametrize(("conversations", "is_wanted"), [(2, False), (8, True)])
def test_a_system_prompt_is_wanted_by_conversations_that_began_at_once(
    cache, conversations, is_wanted
):
    """They part a few tokens after it, and the first comes back when its checkpoint is gone."""
    prompts = [ids_of(SYSTEM, [7] * 3, [own] * 20) for own in range(conversations)]
    turns = [cache.begin(prompt, None, len(prompt), 0) for prompt in prompts]
    for turn, prompt in zip(turns, prompts, strict=True):
        compute(cache, turn, prompt, {len(SYSTEM): Rank.FORK}, 0)
    later = ids_of(prompts[0], [9] * 5)
    cache.acquire(cache.lookup(later), None, cache.begin(later, None, len(later), 5))
    fork = cache.tree.match(ids_of(SYSTEM), None)[0].fork
    assert fork.wait.since_s == (5 if is_wanted else 0)
