"""A seeded fleet of small engines, whose histories move while requests run, fork and abort."""

import math
import random
from collections import Counter
from functools import partial

import msgspec
import numpy as np
import pytest

from tests.support.asynchronous import make_asynchronous
from tests.support.rig import tokens
from warmturn.cache.keys import TokenKeys
from warmturn.request import Hint, Prompt, Request, Sampling
from warmturn.server.peers.messages import LastTurn, Lent, OwnRoom, Spill

LONGEST = 260


def sent(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


def records_of(export):
    return {name: record for batch in export.batches() for name, record in batch.items()}


class Fleet:
    def __init__(self, make_rig, family, seed):
        self.random = r = random.Random(seed)
        self.cold = make_rig(family, kernels="native", enable_prefix_caching=False)
        size_bytes = self.cold.pool.geometry.request_bytes(LONGEST + 20)
        self.rigs = [
            make_rig(
                family,
                kernels="native",
                peer_cache=True,
                device_cache=int(histories * size_bytes),
                max_num_batched_tokens=r.choice([40, 200]),
                **{"host_cache": 3 * size_bytes} if histories == 2 and seed % 2 else {},
            )
            for histories in (1.3, 2, r.choice([3, 8]))
        ]
        self.spills, self.loans, self.tickets, self.seen = [], [], [], Counter()
        for rig in self.rigs:
            rig.peers = rig.engine.peer_cache
            rig.peers.send_spill = partial(self.send_spill, rig)

    def send_spill(self, *spill):
        self.spills.append(spill)
        self.seen["spills"] += 1

    def run(self, steps):
        r = self.random
        for step in range(steps):
            if step % 5 == 0:
                self.exchange_rooms()
            if r.random() < 0.35 and sum(len(rig.engine.jobs) for rig in self.rigs) < 6:
                self.arrive()
            rig = r.choice(self.rigs)
            if r.random() < 0.04 and (
                live := [t for t, *_ in self.tickets if t.job in rig.engine.jobs]
            ):
                rig.engine.cancel(r.choice(live).job)
            if r.random() < 0.01:
                rig.engine.reset_cache()
            if r.random() < 0.02:
                for history in rig.peers.histories():
                    if export := rig.peers.export(history):
                        self.spills.append((rig, str(r.randrange(3)), history, export))
            self.step()
        while self.spills or self.loans or not all(map(is_at_rest, self.rigs)):
            self.step()

    def exchange_rooms(self):
        rooms = [sent(OwnRoom(rig.peers.exchange_rooms({}), None, [])).room for rig in self.rigs]
        for own, rig in enumerate(self.rigs):
            rig.peers.exchange_rooms({str(i): room for i, room in enumerate(rooms) if i != own})

    def arrive(self):
        """A next turn, a fork or a new conversation, which may borrow from where the last ran."""
        r = self.random
        base, salt, lender = [], r.choice([None, "a"]), None
        if self.tickets and r.random() < 0.7:
            earlier, own_salt, lender = r.choice(self.tickets[-8:])
            base = earlier.history[: r.choice([LONGEST, LONGEST, r.randrange(LONGEST)])]
            salt = r.choice([own_salt] * 5 + [salt])
        prompt = (base + tokens(r.choice([2, 20, 130]), r.randrange(1 << 30)))[:LONGEST]
        rig = r.choice([*self.rigs, self.rigs[0]])
        withdraw = None
        if lender and lender is not rig:
            ids = np.array(prompt[:-1], np.int32)
            held = rig.cache.prefix_cache.lookup(ids, salt).held
            loan = lender.peers.lend(TokenKeys(ids, salt), [held])
            records = records_of(loan.exports[0])
            lender.peers.release(loan.exports)
            if loan.last_turn:
                last_turn = sent(Lent(0, LastTurn.of(loan.last_turn))).last_turn
                rig.peers.import_turn(ids, salt, last_turn.summary(ids))
            withdraw = rig.offload.peer.offer_in_memory(records)
        sampling = Sampling(
            max_tokens=r.choice([1, 4, 20]), temperature=0, ignore_eos=True, logprobs=3
        )
        hint = r.choice([None, None, None, Hint(0.5), Hint(30), Hint(1e5), Hint(math.inf)])
        ticket = rig.add(Request(Prompt(prompt), sampling, salt, hint=hint))
        self.tickets.append((ticket, salt, rig))
        self.loans += [(rig, ticket, withdraw)] if withdraw else []

    def step(self):
        r = self.random
        pause_s = r.choice([0.01, 0.3])
        for rig in self.rigs:
            rig.now_s += pause_s
            if not rig.engine.step() and not is_at_rest(rig):
                rig.offload.wait(0.005)
        for loan in self.loans[:]:
            rig, ticket, withdraw = loan
            if ticket.outputs or ticket.job not in rig.engine.jobs:
                withdraw()
                self.loans.remove(loan)
        while self.spills and r.random() < 0.6:
            source, url, history, export = self.spills.pop(0)
            history = sent(Spill.of(history, export)).history(LONGEST + 20)
            self.rigs[int(url)].peers.adopt(
                history, records_of(export), lambda taken: self.seen.update(adopted=taken)
            )
            source.peers.release([export])

    def check(self):
        for ticket, _, _ in self.tickets:
            assert ticket.error is None
            if ticket.reply:
                cold = self.cold.run(ticket.prompt, max_tokens=len(ticket.reply))
                assert ticket.output.scores == cold.output.scores
                self.seen.update(ticket.report["reused"])
        for rig in self.rigs:
            rig.settle()
            assert rig.engine.reset_cache()
            assert rig.pool.free_bytes == rig.pool.capacity_bytes
            assert rig.peers._outgoing.free_bytes == rig.loaded.peer_bytes
            assert not rig.offload.peer.present
            assert not rig.offload.peer.faults["damaged"]
            self.seen += rig.counters


def is_at_rest(rig):
    return rig.engine.is_idle and not rig.engine.scheduler.background.tasks


@pytest.mark.parametrize(
    ("family", "seed", "runs_ahead"),
    [("llama", 0, False), ("gemma3", 1, False), ("granite", 2, True), ("all_three", 3, True)],
)
def test_every_output_is_that_of_a_cold_run_and_nothing_leaks(
    family, seed, runs_ahead, make_rig, monkeypatch
):
    if runs_ahead:
        make_asynchronous(monkeypatch, has_rings=True)
    fleet = Fleet(make_rig, family, seed)
    fleet.run(250)
    fleet.check()
    assert all(fleet.seen[each] for each in ("peer", "adopted", "spills"))
