"""The choice of a replica, by itself."""

from collections import Counter
from os.path import commonprefix

import numpy as np
import pytest

from warmturn.cache.homes import Homes
from warmturn.cache.keys import Line
from warmturn.routing import SLACK_TOKENS, Affinity, Ask, Bid


class Fleet:
    """Each replica keeps every prompt that it gets. A character is a token, and takes a second."""

    def __init__(self, count):
        self.held, self.policy = [[""] for _ in range(count)], Affinity()

    def send(self, prompt, waits_s=None):
        bids = [
            Bid(n, 1, (waits_s or {}).get(n, 0), max(len(commonprefix([prompt, h])) for h in held))
            for n, held in enumerate(self.held)
        ]
        chosen = self.policy.choose(Ask(len(prompt), len(prompt), lambda at: prompt[:at]), bids)
        self.held[chosen.replica].append(prompt)
        return chosen.replica


def own(number, length=100):
    return chr(0x100 + number) * length


def test_turn_leaves_its_history_only_for_a_queue_that_is_longer_than_the_move():
    for wait_s, stays in ((2000 + SLACK_TOKENS - 1, True), (2000 + SLACK_TOKENS + 1, False)):
        fleet = Fleet(2)
        home = fleet.send(own(0, 1000))
        assert (fleet.send(own(0, 1100), {home: wait_s}) == home) == stays


@pytest.mark.parametrize("kept", [0, 1000])
def test_turn_whose_history_was_evicted_goes_back_unless_the_queue_is_far_longer(kept):
    for wait_s, chosen in ((3000 - kept + SLACK_TOKENS - 1, "home"), (3600 - kept, "other")):
        bids = [Bid("other", 1, resume=kept), Bid("home", 1, wait_s, kept, history=3000)]
        assert Affinity().choose(Ask(3100, 3100, int), bids).replica == chosen


@pytest.mark.parametrize("settled", [1, 31, 32, 64, 70])
def test_a_home_is_found_once_and_only_by_what_goes_on_from_it(settled):
    homes, ids = Homes(), np.arange(100, dtype=np.int32)
    homes.put(Line(ids[:80], None), settled, "home")
    homes.put(Line(ids[:0], None), 0, "of an empty prompt")
    changed = np.where(ids == settled - 1, 999, ids)
    for other in (Line(changed, None), Line(ids, "salt"), Line(ids[: settled - 1], None)):
        assert homes.take(other) == (None, 0)
    assert [homes.take(Line(ids, None)) for _ in range(2)] == [("home", settled), (None, 0)]


def test_turn_does_not_leave_one_long_queue_for_another():
    bids = [Bid("other", 1, wait_s=4000), Bid("home", 1, wait_s=9000, resume=1000)]
    assert Affinity().choose(Ask(1100, 1100, int), bids).replica == "home"


def test_slow_load_loses_to_a_shorter_history_on_the_device():
    bids = [Bid("disk", 0.001, resume=9000, load_s=8), Bid("device", 0.001, resume=5000)]
    assert Affinity().choose(Ask(10_000, 10_000, int), bids).replica == "device"


@pytest.mark.parametrize(("share", "copies"), [(1, 8), (0.5, 4), (0.125, 1)])
def test_prefix_gets_its_share_of_the_replicas(share, copies):
    fleet, homes = Fleet(8), set()
    for number in range(120):
        is_hot = number % round(1 / share) == round(1 / share) - 1
        replica = fleet.send("s" * 5000 * is_hot + own(number))
        homes |= {replica} if is_hot else set()
    assert copies <= len(homes) <= copies + 1


@pytest.mark.parametrize("shared", [0, 3000])
def test_a_few_tokens_in_common_draw_no_conversation(shared):
    fleet = Fleet(3)
    prompts = ["s" * shared + f"It is 10:{n // 10:02}:{n:02}" + own(n, 500) for n in range(60)]
    assert max(Counter(map(fleet.send, prompts)).values()) <= 1.15 * 20


def test_one_busy_conversation_is_not_taken_for_a_hot_prefix():
    fleet = Fleet(3)
    prompts = [own(0, 1000 + 10 * (turn // 5)) for turn in range(50)]  # with regenerates
    assert len({fleet.send(prompt) for prompt in prompts}) == 1


def test_cold_traffic_is_even_and_keeps_away_from_a_queue():
    fleet = Fleet(4)
    counts = Counter(fleet.send(own(number)) for number in range(100))
    assert max(counts.values()) <= 1.15 * 25
    assert 0 not in {fleet.send(own(number), {0: 5000}) for number in range(100, 130)}
