"""The hashing for a long lookup is done beside the steps, and not in one."""

import threading
from collections import Counter

import pytest

from tests.support.rig import tokens
from warmturn.cache.keys import TokenKeys


@pytest.fixture
def hashes(monkeypatch):
    """Counts them by whether they are on the engine's thread. Any other waits for `may_go`."""
    counts, inner = Counter(), TokenKeys._hash
    counts.may_go = threading.Event()

    def counted(*arguments):
        is_engine = threading.current_thread() is threading.main_thread()
        counts["engine" if is_engine else "worker"] += 1
        assert is_engine or counts.may_go.wait(60)
        return inner(*arguments)

    monkeypatch.setattr(TokenKeys, "_hash", counted)
    counts.may_go.set()
    yield counts
    counts.may_go.set()


def test_others_decode_while_a_long_history_is_hashed(make_rig, folder_of, hashes):
    rig = make_rig(folder_of("llama", max_position_embeddings=8192), host_cache="24MiB")
    first = rig.run(tokens(4500))
    expected = rig.run(first.history)
    rig.engine.reset_cache()
    hashes.may_go.clear()
    second, other = rig.submit(first.history), rig.submit(tokens(5), salt="other")
    rig.step(8)
    assert (len(other.reply), second.reply) == (8, [])
    hashes.clear()
    hashes.may_go.set()
    rig.drain()
    assert second.report["reused"] == {"host": 4507}
    assert second.output.scores == expected.output.scores
    assert hashes["worker"] > 4500 // 32 > hashes["engine"]


def test_a_checkpoint_far_back_is_searched_for_by_a_worker(make_rig, hashes):
    rig = make_rig("qwen3_5", host_cache="24MiB")
    first = rig.run(tokens(100))
    long = rig.run(first.history + tokens(900))
    rig.engine.reset_cache()
    hashes.clear()
    edited = rig.run(long.history[:900] + tokens(9))
    assert edited.report["reused"] == {"host": 107}
    assert hashes["worker"] > 700 > 3 * hashes["engine"]


def test_a_short_lookup_is_answered_at_once(make_rig, hashes):
    rig = make_rig("llama", host_cache="24MiB")
    ticket = rig.submit(tokens(100))
    rig.step()
    assert (len(ticket.reply), hashes["worker"]) == (1, 0)


def test_a_request_goes_on_without_a_worker_that_is_stuck(make_rig, hashes, monkeypatch):
    monkeypatch.setattr("warmturn.offload.manager.MOST_NAMES_IN_A_STEP", 1)
    monkeypatch.setattr("warmturn.offload.manager._TIMEOUT_S", 0.01)
    rig = make_rig("llama", host_cache="24MiB")
    hashes.may_go.clear()
    assert len(rig.run(tokens(100)).reply) == 8
