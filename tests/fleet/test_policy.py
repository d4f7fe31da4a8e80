"""The choice of a replica, by itself."""

from collections import Counter
from os.path import commonprefix

import pytest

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
