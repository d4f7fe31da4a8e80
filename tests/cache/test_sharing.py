"""What a replica chooses to spill, and how much work the choice takes."""

from types import SimpleNamespace

import numpy as np
import pytest

from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.cache.layout import Layout
from warmturn.cache.policies.adaptive import Adaptive
from warmturn.cache.policies.hinted import Hinted, Protection
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.sharing import Lot, SharedCache
from warmturn.cache.store import CountingStore

TOKENS = 50


class Replica:
    """It is full of that many histories, and its peer has room for any."""

    def __init__(self, histories):
        layout = Layout(1)
        self.policy = Hinted(Adaptive(), 0)
        self.cache = PrefixCache(layout, CountingStore(layout, histories * TOKENS), self.policy)
        self.sent = []
        self.rooms = {"peer": [Lot(0.0, 1 << 30)]}
        self.shared = SharedCache(
            self.cache, SimpleNamespace(rooms=self.rooms.copy, send=self.send)
        )
        self.shared.note_salt(None)
        self.now_s = 0.0
        for number in range(histories):
            self.run(number)

    def send(self, peer, history):
        self.sent.append(int(history.ids[0]))
        return True

    def run(self, number, tokens=TOKENS):
        cache = self.cache
        ids = np.full(tokens, number, np.int32)
        self.now_s += 0.01
        turn = cache.begin(ids, None, tokens, self.now_s)
        lease, _ = cache.acquire(cache.lookup(ids), None, turn)
        cache.commit(lease, ids, {tokens: Rank.END})
        cache.release(lease)
        cache.end(turn, ids, None, Ending("stop"), self.now_s)

    def finish(self, number):
        self.policy.retire(self.cache.checkpoints(ids_of(number), None))


def ids_of(number):
    return np.full(TOKENS, number, np.int32)


def test_a_finished_conversation_is_evicted_and_nothing_is_spilled_for_it():
    replica = Replica(4)
    replica.finish(2)
    replica.run(4)
    assert not replica.sent
    assert not replica.cache.lookup(ids_of(2)).resume


def test_a_finished_conversation_is_not_handed_on_and_its_room_is_free():
    replica = Replica(4)
    replica.finish(2)
    assert {each.ids[0] for each in replica.shared.histories(replica.now_s)} == {0, 1, 3}
    assert sum(lot.size_bytes for lot in replica.shared.room(1) if not lot.worth) == TOKENS


def test_a_history_that_a_hint_protects_is_not_spilled():
    """It would be the only one to fit, and would be lost if the peer then refused it."""
    replica = Replica(4)
    cache = replica.cache
    replica.rooms["peer"] = [Lot(0.0, 10)]
    replica.finish(3)
    replica.run(4, tokens=10)
    replica.policy.protect("hint", Protection(cache.checkpoints(ids_of(4), None), 60, 0))
    replica.run(5, tokens=2 * TOKENS)
    assert not replica.sent
    assert cache.lookup(ids_of(4)).resume == 10


def test_a_branch_that_was_left_is_still_waited_for_as_one_after_a_move():
    source, target = Replica(4), Replica(4)
    source.run(9)
    source.cache.begin(np.append(ids_of(9)[:30], ids_of(8)), None, 80, source.now_s)
    left = source.cache.tree.match(ids_of(9), None)[0].turn
    moved = target.shared.import_turn(ids_of(9), None, source.cache.forecast.describe(left), 100)
    assert moved.habit.wait.traits == left.habit.wait.traits
    assert moved.habit.wait.traits[0].startswith("left")
    assert moved.young_until_s == pytest.approx(110)


def test_the_work_of_a_spill_or_a_price_does_not_grow_with_the_cache(monkeypatch):
    def weighed(histories):
        replica = Replica(histories)
        replica.run(histories)  # The policy weighs all that is new to it.
        forecast = replica.cache.forecast
        turns = []
        rate = forecast.rate
        monkeypatch.setattr(forecast, "rate", lambda turn: turns.append(turn) or rate(turn))
        replica.shared.room(replica.now_s)
        replica.now_s -= 0.01
        replica.run(histories + 1)
        assert len(replica.sent) == 2
        return len(turns)

    assert weighed(3000) < 1.1 * weighed(500)
