"""A seeded simulation of the real scheduler, with requests, background work and a drafter."""

import random
from collections import Counter

import numpy as np

from tests.support.simulated_model import JUNK, LONGEST, SimulatedModel, hashes
from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.engine.background import BackgroundTask
from warmturn.engine.options import EngineOptions
from warmturn.engine.prefetch import LEAD_S, Prefetcher
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.sequence import Priority, Sequence
from warmturn.engine.speculation.draft_cache import DraftCache
from warmturn.engine.speculation.draft_model import DraftModelProposer
from warmturn.engine.speculation.drafter import Drafter
from warmturn.engine.speculation.proposer import Proposer
from warmturn.kernels.step import PAGE_TOKENS, Logits


class Simulation:
    def __init__(self, seed):
        self.random = r = random.Random(seed)
        self.model = model = SimulatedModel(r)
        self.options = options = EngineOptions(
            max_num_seqs=r.choice([1, 3, 8]),
            max_num_batched_tokens=r.choice([7, 32, 100]),
            prefill_decode_interval=r.choice([0, 2]),
        )
        self.scheduler = scheduler = Scheduler(model.cache, model.offload, options)
        self.background, self.counters = scheduler.background, scheduler.counters
        self.prefetcher = Prefetcher(self.background, model.cache, self.counters)
        self.drafter = SimulatedModel(r, can_rebuild=False) if seed % 3 == 0 else None
        self.models, self.proposer = [model], Proposer()
        if self.drafter:
            self.models.append(self.drafter)
            drafter = Drafter(self.drafter.cache, self.drafter.offload, _DraftKernels(self), 3)
            self.draft_cache = DraftCache(drafter, 3, options.step_tokens, self.counters)
            self.proposer = DraftModelProposer(self.draft_cache)
        self.seen, self.reused, self.causes = [], Counter(), Counter()

    @property
    def now_s(self):
        return self.model.below.now_s

    @property
    def twins(self):
        return [twin.sequence for twin in self.draft_cache.twins.values()] if self.drafter else []

    def run(self, steps=170):
        """Requests stop coming for a while, so that background work gets its turn."""
        r, scheduler = self.random, self.scheduler
        for step in range(steps):
            live, is_lull = scheduler.running + scheduler.waiting, step % 85 >= 65
            if r.random() < (0.3 if len(live) < 6 and not is_lull else 0):
                self._arrive()
            if live and r.random() < (0.6 if is_lull else 0.04):
                self._remove(r.choice(live), Ending("abort"))
            if r.random() < 0.1 and len(self.background.tasks) < 3:
                self._add_background_task()
            if self.background.tasks and r.random() < 0.01:
                self.background.end(r.choice(self.background.tasks), self.now_s, False)
            for model in self.models:
                if model.offload.tiers and r.random() < 0.15:  # so that there is much to load
                    model.evict(r.choice([0.5, 0.9, 1]))
            self._step()
            active = [self.background.active.sequence] if self.background.active else []
            self.model.check(scheduler.running + active)
            if self.drafter:
                self.drafter.check(self.twins)
        for _ in range(20_000):
            if not scheduler.running + scheduler.waiting + self.background.tasks:
                break
            self._step()
        assert not scheduler.running + scheduler.waiting + self.background.tasks, "it is stuck"
        self.proposer.attach([], self.now_s)
        for model in self.models:
            model.check_emptied()

    def _prompt(self):
        """A next turn, a regenerate, a fork or a new conversation, of ids that often collide."""
        r = self.random
        base = r.choice(self.seen[-8:]).tokens.tolist() if self.seen and r.random() < 0.85 else []
        base = base[: r.choice([len(base), r.randint(0, len(base))])]
        added = r.choices(range(3), k=r.choice([0, 1, 5, 40, 90]))
        prompt = np.array((base + added)[: LONGEST - 1] or [0], np.int32)
        boundaries = {
            r.randint(1, len(prompt)): r.choice(list(Rank)) for _ in range(r.randint(0, 3))
        }
        return prompt, r.choice([None, None, None, "a"]), boundaries

    def _arrive(self):
        r, (prompt, salt, boundaries) = self.random, self._prompt()
        length = min(LONGEST, len(prompt) + r.choice([1, 2, 12, 70]))
        self.seen.append(Sequence(prompt, length, salt, boundaries, score_prompt=r.random() < 0.05))
        self.scheduler.add(self.seen[-1], self.now_s)
        assert not (self.background.active and self.background.active.computes)

    def _add_background_task(self):
        priority = self.random.choice([Priority.IDLE_PREFILL] * 3 + [Priority.AUDIT])
        prompt, salt, boundaries = self._prompt()
        boundaries[len(prompt)] = Rank.LAST_MESSAGE
        sequence = Sequence.background(priority, prompt, salt, boundaries)

        def on_end(is_complete, logits):
            assert sequence.allocation is None
            assert not (is_complete and sequence.remaining)
            self.counters[f"complete {priority.name}"] += is_complete

        self.background.add(BackgroundTask(sequence, on_end, good_resume=len(prompt) // 2))

    def _remove(self, sequence, ending):
        self.scheduler.remove(sequence, ending, self.now_s)
        self.proposer.remove(sequence, ending, self.now_s)

    def _work(self):
        for model in self.models:
            model.below.work()

    def _step(self):
        self._work()
        self.prefetcher.poll(self.now_s)
        self.scheduler.admit(self.now_s)
        self.proposer.attach(self.scheduler.admitted, self.now_s)
        batch = self.scheduler.schedule(self.now_s)
        self._work()  # as while the kernels run
        assert sum(chunk.outputs for _, chunk in batch) <= self.options.max_num_seqs
        if self.scheduler.running + self.scheduler.waiting:
            assert all(sequence.priority is Priority.REQUEST for sequence, _ in batch)
        decoding = [sequence for sequence, _ in batch if sequence.is_decoding]
        self.proposer.propose({each: self._draft_length(each) for each in decoding}, 0)
        for sequence, chunk in batch:
            own = sequence.allocation
            expected = hashes(own.lease.root, sequence.tokens)
            if chunk.replays:
                self.model.replay(expected, chunk, own.resumed_at - own.replay_tokens)
            else:
                self.model.compute(expected, chunk)
        self.scheduler.advance(batch)
        self.proposer.follow(batch, decoding)
        for sequence, _ in batch:
            if not sequence.remaining and sequence.priority is Priority.REQUEST:
                self._append_token(sequence)
            elif not sequence.remaining:
                self.proposer.remove(sequence, None, self.now_s)
                self.background.end(self.background.active, self.now_s, is_complete=True)

    def _draft_length(self, sequence):
        """To take back recurrent state takes the kernels' rings, which are not simulated."""
        if not self.drafter or self.drafter.layout.recurrent_bytes:
            return 0
        return min(self.random.choice([0, 1, 4]), sequence.max_length - sequence.length - 1)

    def _append_token(self, sequence):
        sequence.append(self.random.choice([0, 0, 0, 1]))
        sequence.may_end_here = self.random.random() < 0.05
        if sequence.length < sequence.max_length:
            return
        self._remove(sequence, Ending("stop"))
        due_s = self.now_s + LEAD_S + self.random.uniform(0.05, 1)
        sequence.turn.due_s = due_s, due_s + 5
        self.prefetcher.watch(sequence, sequence, sequence.tokens, self.now_s)
        report = sequence.report
        assert report.cached_tokens + sum(report.computed.values()) == sequence.prompt_length
        assert min(report.computed.values()) >= 0
        self.reused.update(report.reused)
        self.causes.update(report.computed)


class _DraftKernels:
    """Checks and writes the drafter's state. Its guesses are junk, which must never be kept."""

    def __init__(self, simulation):
        self.simulation = simulation

    def run(self, chunks):
        simulation, drafter = self.simulation, self.simulation.drafter
        for chunk in chunks:
            own = next(
                each
                for each in simulation.twins
                if each.allocation and each.allocation.state.page_tables is chunk.tables
            )
            if chunk.position == own.computed and chunk.end <= own.length:
                drafter.compute(hashes(own.allocation.lease.root, own.tokens), chunk)
                continue
            simulation.counters["guesses"] += 1
            for table in (chunk.tables.full, chunk.tables.window):
                page, slot = divmod(chunk.position, PAGE_TOKENS)
                drafter.memory[table[page], slot] = JUNK
        rows = sum(chunk.outputs for chunk in chunks)
        return Logits(np.zeros((rows, 3)), np.zeros(rows), np.zeros(rows, np.int32))
