"""The choice of a replica, by itself."""

import math
from collections import Counter
from os.path import commonprefix

import numpy as np
import pytest

from tests.router.talking import lone_replica
from warmturn.cache.keys import TokenKeys
from warmturn.router.affinity import AffinityTable
from warmturn.router.policy import SLACK_TOKENS, AffinityPolicy, Bid, RoutingQuery
from warmturn.router.replica import InFlightRequest


class Fleet:
    """Each replica keeps every prompt that it gets. A character is a token, and takes a second."""

    def __init__(self, count):
        self.held, self.policy = [[""] for _ in range(count)], AffinityPolicy()

    def send(self, prompt, waits_s=None):
        bids = [
            Bid(n, 1, (waits_s or {}).get(n, 0), max(len(commonprefix([prompt, h])) for h in held))
            for n, held in enumerate(self.held)
        ]
        chosen = self.policy.choose(
            RoutingQuery(len(prompt), len(prompt), lambda at: prompt[:at]), bids
        )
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
        assert AffinityPolicy().choose(RoutingQuery(3100, 3100, int), bids).replica == chosen


@pytest.mark.parametrize("settled", [1, 31, 32, 64, 70])
def test_a_home_is_found_once_and_only_by_what_goes_on_from_it(settled):
    homes, ids = AffinityTable(), np.arange(100, dtype=np.int32)
    homes.put(TokenKeys(ids[:80], None), settled, "home")
    homes.put(TokenKeys(ids[:0], None), 0, "of an empty prompt")
    changed = np.where(ids == settled - 1, 999, ids)
    for other in (
        TokenKeys(changed, None),
        TokenKeys(ids, "salt"),
        TokenKeys(ids[: settled - 1], None),
    ):
        assert homes.take(other) == (None, 0)
    assert [homes.take(TokenKeys(ids, None)) for _ in range(2)] == [("home", settled), (None, 0)]


def test_turn_does_not_leave_one_long_queue_for_another():
    bids = [Bid("other", 1, wait_s=4000), Bid("home", 1, wait_s=9000, resume=1000)]
    assert AffinityPolicy().choose(RoutingQuery(1100, 1100, int), bids).replica == "home"


def test_turn_does_not_leave_a_short_queue_for_a_replica_that_seems_faster():
    bids = [Bid("other", 1, resume=1000), Bid("home", 8, 8 * 200, resume=1050, history=1050)]
    assert AffinityPolicy().choose(RoutingQuery(1100, 1100, int), bids).replica == "home"


def test_slow_load_loses_to_a_shorter_history_on_the_device():
    bids = [Bid("disk", 0.001, resume=9000, load_s=8), Bid("device", 0.001, resume=5000)]
    assert AffinityPolicy().choose(RoutingQuery(10_000, 10_000, int), bids).replica == "device"


@pytest.mark.parametrize(("share", "copies"), [(1, 8), (0.5, 4), (0.125, 1)])
def test_prefix_gets_its_share_of_the_replicas(share, copies):
    fleet, homes = Fleet(8), set()
    for number in range(120):
        is_hot = number % round(1 / share) == round(1 / share) - 1
        replica = fleet.send("s" * 5000 * is_hot + own(number))
        homes |= {replica} if is_hot else set()
    assert copies <= len(homes) <= copies + 1


@pytest.mark.parametrize(
    ("speeds", "first_done"), [((1, 1, 1), 6), ((4, 3, 1), None), ((2, 7, 1), 8)]
)
def test_burst_of_branches_spreads_while_their_prefix_is_being_copied(speeds, first_done):
    fleet, policy = {lone_replica(): token_s for token_s in speeds}, AffinityPolicy()
    for number in range(12):
        if number == first_done:
            for in_flight in next(iter(fleet)).requests:
                in_flight.prefilled_s = 0
        keys = TokenKeys(np.array([7] * 2048 + [100 + number] * 40, np.int32), None)
        bids = [replica.bid(keys, token_s, 0) for replica, token_s in fleet.items()]
        bid = policy.choose(RoutingQuery(2088, 2088, keys.digest), bids)
        bid.replica.begin(InFlightRequest(keys, 2088, 2088 - bid.resume, 0, math.inf, bid.resume))
    assert [len(replica.requests) for replica in fleet] == [4, 4, 4]


def test_only_what_is_being_computed_of_a_shared_start_is_left_out_of_the_queue():
    replica, ids = lone_replica(), np.arange(4000, dtype=np.int32)
    replica.begin(InFlightRequest(TokenKeys(ids, None), 4000, 4000 - 1024, 0, 10, resume=1024))
    for shared, queue_s in ((0, 2976), (1024, 2976), (2048, 1952)):
        keys = TokenKeys(np.where(ids < shared, ids, 9999), None)
        bid = replica.bid(keys, 1, 0)
        assert (bid.wait_s, bid.queue_s) == (2976, queue_s)
    assert replica.bid(keys, 1, 10).queue_s == 0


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
