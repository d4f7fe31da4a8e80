"""What the router makes of a real engine's events, against where that engine then resumes."""

import asyncio
import random
from dataclasses import asdict

import numpy as np
import pytest

from tests.router.talking import lone_replica
from tests.support.rig import tokens
from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.router.index import CacheIndex, IndexKey
from warmturn.router.warmturn_events import apply_event, apply_snapshot


def snapshot_of(rig):
    replica, loaded = lone_replica(), rig.loaded
    given = {
        "layout": asdict(loaded.limits.geometry.layout),
        "tiers": rig.engine.record_names(None),
    }
    given["replay_tokens"] = loaded.parts.offload.replay_tokens
    asyncio.run(apply_snapshot(replica, given))
    return replica


def predicted(replica, rig, prompt):
    status = rig.engine.status()
    replica.update_status(status | {"prefill_s_per_token": 1.0}, set())
    return replica.bid(TokenKeys(np.array(prompt, np.int32), None), None, 0).resume


@pytest.mark.parametrize("host_cache", [None, "500KiB"])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "all_three"])
def test_resume_point_is_foreseen_under_pressure(make_rig, family, host_cache):
    sizes = {"device_cache": "500KiB", "host_cache": host_cache}
    rig, rng = make_rig(family, window_offload="store", **sizes), random.Random(0)
    replica, feed, start = snapshot_of(rig), rig.loaded.feed, 0
    histories, errors, misses = [tokens(100) + tokens(80, seed) for seed in range(1, 13)], [], 0
    for step in range(80):
        index = rng.randrange(12)
        history = histories[index][: rng.choice([400, 400, rng.randrange(100, 400)])]
        prompt = history + tokens(20, 100 + step)
        foreseen = predicted(replica, rig, prompt)
        assert predicted(snapshot_of(rig), rig, prompt) == foreseen
        ticket = rig.run(prompt)
        errors.append(foreseen - ticket.cached)
        misses += step > 30 and ticket.cached < len(history) - 2 * KEY_TOKENS
        histories[index] = ticket.history
        while events := feed.read(start, 1000)[1]:
            start += len(events)
            for event in events:
                apply_event(replica, event.to_json())
    assert misses > 3
    # Events tell of whole pages, and a window's may be there only in part.
    assert sum(abs(error) >= KEY_TOKENS for error in errors) <= 8 * (family == "gemma3")


def test_index_keeps_to_its_bound_and_forgets_the_ends_of_old_chains_first():
    index, prompts = (
        CacheIndex(25),
        [TokenKeys(np.full(10 * KEY_TOKENS + 5, n, np.int32), None) for n in range(3)],
    )
    for keys in prompts:
        ends = [*range(KEY_TOKENS, len(keys.ids), KEY_TOKENS), len(keys.ids)]
        index.add(StateClass.FULL, "device", [IndexKey.at(keys, end) for end in ends])
        index.touch(prompts[0])
    held = [[digest in index.masks for digest in keys.chain()] for keys in prompts]
    assert held == [[True] * 10, [True] * 4 + [False] * 6, [True] * 10]
    assert (len(index.masks), len(index.ends)) == (25, 1)
