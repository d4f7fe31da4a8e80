"""Engines lend histories to one another, spill them and adopt them. `tests/router/test_peers.py`
has the same over HTTP."""

import numpy as np
import pytest

from tests.support import heads
from tests.support.rig import tokens
from warmturn.cache.keys import TokenKeys
from warmturn.cache.sharing import Lot, after_taking, price

FAMILIES = ["llama", "gemma3", "granite", "all_three", "deepseek_v4"]


@pytest.fixture
def replica(make_rig):
    def replica(family, histories=None, **options):
        """Its pool has room for about that many histories of 300 tokens."""
        if histories:
            size_bytes = make_rig(family).pool.geometry.request_bytes(340)
            options["device_cache"] = int(histories * size_bytes)
        rig = make_rig(family, kernels="native", peer_cache=True, **options)
        rig.peers = rig.engine.peer_cache
        return rig

    return replica


def records_of(export):
    return {name: record for batch in export.batches() for name, record in batch.items()}


def borrow(borrower, lender, prompt, salt=None):
    """Offers the borrower what the lender has, and returns the loan."""
    ids = np.array(prompt[:-1], np.int32)
    parts = borrower.loaded.all_parts
    held = [each.cache.prefix_cache.lookup(ids, salt).held for each in parts]
    loan = lender.peers.lend(TokenKeys(ids, salt), held)
    for each, export in zip(parts, loan.exports, strict=True):
        each.offload.peer.offer_in_memory(records_of(export))
    lender.peers.release(loan.exports)
    if loan.last_turn:
        borrower.peers.import_turn(ids, salt, loan.last_turn)
    return loan


def link(source, target):
    """Lets the source spill to the target. Returns whether each spill was taken."""
    taken = []

    def post(url, history, export):
        target.peers.adopt(history, records_of(export), taken.append)
        source.peers.release([export])
        while target.engine.scheduler.background.tasks:
            target.offload.wait(0.01)
            target.step()

    source.peers.send_spill = post
    source.peers.exchange_rooms({"target": target.peers.exchange_rooms({})})
    return taken


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_borrowed_history_gives_the_bits_of_a_cold_run(family, tier, replica, make_rig):
    lender = replica(
        family, **{"host_cache": "16MiB", "window_offload": "store"} if tier == "host" else {}
    )
    borrower = replica(family)
    prompt = lender.run(tokens(150)).history + tokens(9)
    if tier == "host":
        lender.engine.reset_cache()
        lender.run(prompt[:70], max_tokens=1)  # So the loan has pages from both.
    borrow(borrower, lender, prompt)
    ticket = borrower.run(prompt)
    assert ticket.report["reused"] == {"peer": 157}
    assert ticket.report["exact"]
    assert ticket.output.scores == make_rig(family, kernels="native").run(prompt).output.scores


def test_a_loan_leaves_out_what_the_borrower_has(replica):
    lender, borrower = replica("llama"), replica("llama")
    prompt = lender.run(tokens(150)).history + tokens(9)
    borrower.run(prompt[:70], max_tokens=1)
    loan = borrow(borrower, lender, prompt)
    assert min(address.start for address in loan.exports[0].copied) == 64
    assert borrower.run(prompt).report["reused"] == {"device": 70, "peer": 87}


def test_nothing_is_lent_across_salts(replica):
    lender, borrower = replica("all_three"), replica("all_three")
    prompt = lender.run(tokens(150), salt="a").history + tokens(9)
    assert not borrow(borrower, lender, prompt, "b").exports[0].size_bytes
    borrow(borrower, lender, prompt, "a")
    assert borrower.run(prompt, salt="b").cached == 0


def test_a_conversation_that_moves_is_given_up_but_a_shared_prefix_is_only_copied(replica):
    lender, borrower = replica("llama"), replica("llama")
    history = lender.run(tokens(150)).history
    assert not borrow(borrower, lender, history[:100] + tokens(9)).last_turn
    assert lender.peers.histories()
    assert borrow(borrower, lender, history + tokens(9)).last_turn
    assert not lender.peers.histories()
    ticket = borrower.run(history + tokens(9))
    assert ticket.job.choices[0].sequence.turn.habit.returns == 1


def test_a_heads_state_is_lent_too(replica, tmp_path):
    config = {"model": str(heads.save_head(tmp_path, "eagle3")), "adaptive": False}
    lender, borrower, cold = (
        heads.watched(replica("all_three", speculative_config=config)) for _ in range(3)
    )
    prompt = lender.run(tokens(150)).history + tokens(9)
    borrow(borrower, lender, prompt)
    assert heads.drafted(borrower, prompt)[1] == heads.drafted(cold, prompt)[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_full_replica_spills_what_it_would_have_evicted(family, replica, make_rig):
    full, spare = replica(family, histories=3), replica(family)
    taken = link(full, spare)
    prompts = [full.run(tokens(300, seed), salt="s").history + tokens(9) for seed in range(7)]
    assert taken
    assert all(taken)
    cold = make_rig(family, kernels="native")
    for prompt in prompts:
        ids = np.array(prompt, np.int32)
        holder = max((full, spare), key=lambda rig: rig.cache.prefix_cache.lookup(ids, "s").resume)
        ticket = holder.run(prompt, salt="s")
        assert ticket.cached >= 299
        assert ticket.output.scores == cold.run(prompt).output.scores
    full.settle()
    spare.settle()


def test_a_history_moves_with_the_checkpoints_that_a_rewind_needs(replica, make_rig):
    source, target = replica("all_three"), replica("all_three")
    turns = [source.run(tokens(100))]
    for seed in range(2):
        turns.append(source.run(turns[-1].history + tokens(100, seed + 1)))
    edited = turns[0].history + tokens(30)
    expected = source.cache.prefix_cache.lookup(np.array(edited, np.int32)).resume
    assert expected >= 100
    link(source, target)
    (history,) = source.peers.histories()
    source.peers.send("target", history)
    assert list(target.peers.adopted) == [history.key]
    ticket = target.run(edited)
    assert ticket.cached == expected
    cold = make_rig("all_three", kernels="native")
    assert ticket.output.scores == cold.run(edited).output.scores


def test_a_turn_that_comes_while_its_history_is_being_spilled_loads_it(replica, make_rig):
    full = replica("all_three", histories=3)
    spills = []
    full.peers.send_spill = lambda url, history, export: spills.append((history, export))
    full.peers.exchange_rooms({"target": [Lot(0.0, 1 << 30)]})
    for seed in range(5):
        full.run(tokens(300, seed))
    ticket = full.run([*spills[0][0].ids.tolist(), *tokens(9)])
    assert ticket.report["reused"]["peer"]
    assert ticket.cached == len(spills[0][0].ids)
    cold = make_rig("all_three", kernels="native")
    assert ticket.output.scores == cold.run(ticket.prompt).output.scores
    full.peers.release([export for _, export in spills])
    assert not full.offload.peer.present


def two_turns(source, *others):
    """Returns a history of the source's. The others have only its first turn."""
    for rig in (*others, source):
        first = rig.run(tokens(100))
    source.run(first.history + tokens(100, 1))
    (history,) = source.peers.histories()
    assert history.resume_points[0] <= len(first.history)
    return history


def test_a_history_that_does_not_load_is_not_taken_for_its_earlier_checkpoints(replica):
    source, target = replica("all_three"), replica("all_three")
    history = two_turns(source, target)
    records = records_of(source.peers.export(history))
    for record in records.values():
        record[-1] ^= 1
    taken = []
    target.peers.adopt(history, records, taken.append)
    while not taken:
        target.offload.wait(0.01)
        target.step()
    assert taken == [False]
    assert not target.peers.adopted


def test_a_history_that_has_lost_its_last_turn_is_not_exported(replica):
    source = replica("all_three")
    history = two_turns(source)
    source.engine.reset_cache()
    source.run(tokens(100))
    assert source.peers.export(history) is None


@pytest.mark.parametrize("why", ["dear", "stale", "own tier"])
def test_nothing_is_spilled_without_a_reason(why, replica):
    full = replica("llama", histories=3, **{"host_cache": "16MiB"} if why == "own tier" else {})
    taken = link(full, replica("llama"))
    if why == "dear":
        full.peers.exchange_rooms({"target": [Lot(1e9, 1 << 30)]})
    if why == "stale":
        full.now_s += 10
    for seed in range(6):
        full.run(tokens(300, seed))
    assert not taken


def test_a_peer_that_has_filled_up_since_refuses_a_spill(replica):
    source, target = replica("llama"), replica("llama", histories=2)
    source.run(tokens(300))
    source.now_s = target.now_s = 5000  # So the source's history is worth less than a new one.
    for seed in (1, 2):
        target.run(tokens(300, seed))
    (history,) = source.peers.histories()
    taken = []
    target.peers.adopt(history, records_of(source.peers.export(history)), taken.append)
    assert taken == [False]


def test_the_price_of_room():
    room = [Lot(0, 10), Lot(2, 10), Lot(5, 10)]
    assert [price(room, size) for size in (10, 20, 25, 31)] == [0, 1, 1.8, float("inf")]
    assert after_taking(room, 15) == [Lot(2, 5), Lot(5, 10)]
