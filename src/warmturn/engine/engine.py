"""The engine: each step schedules a batch, runs it, and hands out what it produced.

It is not thread-safe; `loop.py` runs it on a thread of its own.
"""

import logging
import math
import time
from collections.abc import Callable, Reversible
from functools import partial
from itertools import islice
from typing import Any

from warmturn.cache.report import handed_over
from warmturn.engine.audit import Auditor
from warmturn.engine.background import Idle
from warmturn.engine.choice import Choice
from warmturn.engine.conversations import LONGEST_PAUSE_S, ConversationTracker
from warmturn.engine.idle_prefill import LastTurn, warming_chores
from warmturn.engine.job import Job
from warmturn.engine.options import EngineOptions
from warmturn.engine.pacing import GrammarPacer
from warmturn.engine.scheduler import Batch, Scheduler
from warmturn.engine.sequence import Sequence
from warmturn.engine.speculation.speculator import Speculator
from warmturn.engine.startup import LoadedModel
from warmturn.errors import RequestError
from warmturn.kernels.step import Floats, Ints
from warmturn.observe.conversations import Tip
from warmturn.observe.faults import explaining
from warmturn.observe.turn import Observer, Outcome
from warmturn.request import Hint

log = logging.getLogger(__name__)

PROGRESS_INTERVAL_S = 5.0
_WATCH_S = 0.1


class Engine:
    def __init__(
        self,
        loaded: LoadedModel,
        options: EngineOptions,
        clock: Callable[[], float] = time.monotonic,
        observer: Observer | None = None,
        keeps_text: bool = False,
    ):
        self.loaded, self._options, self.clock, self._observer = loaded, options, clock, observer
        residency, self._lower = loaded.residency, loaded.residency.lower
        self.scheduler = Scheduler(residency, options)
        counters, self.prefetcher = self.scheduler.counters, self.scheduler.prefetcher
        counters.update(idle_prefill_tokens=0)
        rows, self._speculator = options.max_num_batched_tokens, None
        if config := options.speculation:
            self._speculator = Speculator(config, loaded, rows, counters, clock)
        if shadows := self._speculator.shadows if self._speculator else None:
            self.scheduler.escort = shadows.escort
        self.idle = Idle(residency, loaded.runner, counters, rows, clock, shadows)
        self._auditor = Auditor(residency, self.idle, counters, options.audit)
        self._history = ConversationTracker(
            loaded.residencies, loaded.tokenizer if keeps_text else None
        )
        self._pacer = GrammarPacer(clock)
        self._live: dict[Sequence, tuple[Job, Choice]] = {}
        self._passed_over: set[Sequence] = set()  # those that the last step could have run
        self._progress: dict[Sequence, tuple[float, int]] = {}  # when and where it was last logged

    @property
    def jobs(self) -> set[Job]:
        return {job for job, _ in self._live.values()}

    @property
    def is_idle(self) -> bool:
        return not self._live

    @property
    def patience_s(self) -> float | None:
        """How long it can be left alone. A lower tier that hangs or is down sends no word."""
        is_down = any(each.lower.is_down for each in self.loaded.residencies)
        if self._live or is_down or self.prefetcher.is_busy or self.idle.is_held:
            return _WATCH_S
        next_s = self.prefetcher.next_s
        return None if next_s is None else min(max(0.0, next_s - self.clock()), 3600)

    def add(self, job: Job) -> None:
        accepted, now_s = job.accepted, self.clock()
        self.idle.pause()
        job.visit = self._history.begin(accepted.request, accepted.prompt, now_s)
        if job.visit.comparison.goes_on:
            self.idle.cancel(job.visit.earlier)
            self.prefetcher.forget(job.visit.earlier)
        if accepted.prefill_report:
            cache, salt = self.loaded.residency.cache, accepted.request.cache_salt
            job.found_tokens = cache.lookup(accepted.prompt[:-1], salt).resume
        for index in range(accepted.request.sampling.n):
            choice = Choice(accepted, index, self.loaded.tokenizer, self.loaded.template.syntax)
            choice.sequence.conversation = job.visit.tip.conversation.number
            job.choices.append(choice)
            self._live[choice.sequence] = job, choice
            self.scheduler.add(choice.sequence, now_s)
            if self._speculator:
                self._speculator.add(choice.sequence)

    def cancel(self, job: Job, error: RequestError | None = None) -> None:
        live = [choice.sequence for choice in job.choices if choice.sequence in self._live]
        for sequence in live:
            self._remove(sequence)
        if live:
            self._end(job, "error" if error and error.code != "queue_timeout" else "abort")
            if error:
                job.listener(error)

    def step(self) -> bool:
        """False if all requests are waiting for lower tiers."""
        started_s = self.clock()
        # Time that no step has had, such as a pause of the collector, turns nobody away.
        overdue = [each for each in self.scheduler.overdue(started_s) if each in self._passed_over]
        self._passed_over = set(self._live)
        for job in {self._live[sequence][0] for sequence in overdue}:
            if job.started_s is None:
                limit = f"--queue-timeout, {self._options.queue_timeout} s"
                self.cancel(
                    job, RequestError(f"the request waited more than {limit}", code="queue_timeout")
                )
        batch = self.scheduler.schedule(started_s)
        if not batch:
            is_waiting = self._pacer.is_waiting
            self._deliver_deferred(is_alone=True)
            return is_waiting
        for sequence, _ in batch:
            if not sequence.furthest:
                self._start(sequence, started_s)
        extended = self._speculator.extend(batch) if self._speculator else batch
        logits, log_totals = self._run(batch, extended)
        self.scheduler.advance(batch)
        if self._speculator:
            self._speculator.has_run(extended)
        self._log_progress(batch, started_s)
        row = 0
        for (sequence, chunk), (_, ran) in zip(batch, extended, strict=True):
            start, end, row = row, row + chunk.outputs, row + ran.outputs
            if chunk.outputs and sequence in self._live:
                own = sequence, logits[start:end], log_totals[start:end]
                if self._pacer.defers(self._live[sequence][0], *own):
                    continue  # and any draft goes unused
                self._deliver(*own)
            if row > end:
                self._accept(sequence, ran.tokens[1:], logits[end:row], log_totals[end:row])
        self._deliver_deferred(is_alone=False)
        return True

    def rest(self) -> bool:
        """Call instead of `step` while it is idle. False if there is nothing to do for now."""
        self.scheduler.poll(self.clock())
        if self.loaded.drafter:
            self.loaded.drafter.residency.lower.poll()
        return not self.prefetcher.is_busy and self.idle.step()

    def flush(self, error: RequestError) -> None:
        """Ends all work, and gives its state some time to reach the lower tiers."""
        self.idle.pause()
        for job in self.jobs:
            self.cancel(job, error)
        self.prefetcher.clear()
        for residency in self.loaded.residencies:
            residency.lower.flush()

    def hint(self, salt: str | None, name: str, hint: Hint) -> bool:
        """Returns whether a conversation of that name is known."""
        tips = self._history.named(salt, name)
        for tip in tips if hint.return_in_s > LONGEST_PAUSE_S else tips[-1:]:
            self._apply(tip, hint)
        return bool(tips)

    def reset_cache(self, every_tier: bool = False) -> bool:
        """Does nothing while requests are running, whose state would come straight back."""
        if self.scheduler.running:
            return False
        self.idle.clear()
        self.prefetcher.clear()
        self._history.clear()
        self.scheduler.escort([], self.clock())  # the shadow of one that was pre-empted may be left
        for residency in self.loaded.residencies:
            residency.cache.clear()
            if every_tier:
                residency.lower.clear()
        if tracer := self.loaded.residency.tracer:
            tracer.reset(self.clock())
        self._lower.context.announce("device", None, None)
        return True

    def status(self) -> dict[str, Any]:
        status = {
            "tiers": self.loaded.residency.status(),
            "pending_stores": sum(each.lower.pending for each in self.loaded.residencies),
            "pending_idle_work": len(self.idle),
            "running": len(self.scheduler.running),
            "waiting": len(self.scheduler.waiting),
            "max_num_seqs": self._options.max_num_seqs,
            "queued_tokens": self.scheduler.queued_tokens(),
            "prefill_s_per_token": self._lower.planner.prefill.seconds(1, self.clock()),
            "counters": dict(self.scheduler.counters),
            "numerics_id": self.loaded.numerics_id,
            "reuse_inexact": self._options.reuse_inexact,
        }
        if self._speculator:
            tiers = self.loaded.drafter.residency.status() if self.loaded.drafter else {}
            status["speculation"] = {"saved_s": self._speculator.gain.saved_s, "tiers": tiers}
        return status

    def holdings(self, most: int | None) -> dict[str, list[str]]:
        """The names of what each tier has told of, or the latest of them."""
        tiers: dict[str, Reversible[str]] = {"device": self.loaded.residency.labels.counts}
        tiers |= {t.name: t.present for t in self._lower.tiers if t is not self._lower.peer}
        return {tier: list(islice(reversed(names), most)) for tier, names in tiers.items()}

    def _start(self, sequence: Sequence, now_s: float) -> None:
        """The request's report is that of whichever choice starts first, since the others resume
        from its work. The first choice carries it to the client."""
        (job, choice), report = self._live[sequence], sequence.report
        assert report
        if job.started_s is None:
            job.started_s = now_s
            with explaining():
                if prefill := job.accepted.prefill_report:
                    report = handed_over(report, prefill, job.found_tokens)
                report = job.visit.comparison.attribute(report, sequence.prompt_length)
            job.report = report
        if choice is job.choices[0]:
            sequence.report = job.report

    def _run(self, batch: Batch, extended: Batch) -> tuple[Floats, Floats]:
        if rings := self.loaded.residency.rings:
            for (sequence, chunk), (_, ran) in zip(batch, extended, strict=True):
                assert sequence.running
                rings.lend(sequence.running, ran, chunk.end)
        chunks = [chunk for _, chunk in extended]
        with self._lower.timing(sum(len(c.tokens) for c in chunks if c.outputs < len(c.tokens))):
            return self.loaded.runner.run(chunks)

    def _accept(self, sequence: Sequence, draft: Ints, logits: Floats, log_totals: Floats) -> None:
        """A drafted token that the sequence has just chosen is computed already. So all goes on
        as in plain steps, until one differs or needs a checkpoint before it."""
        assert self._speculator
        for row, token_id in enumerate(draft):
            if (
                sequence not in self._live
                or sequence.may_end_here
                or sequence.tokens[-1] != token_id
            ):
                return
            self.scheduler.move_on(sequence, 1)
            self._speculator.accept(sequence)
            self._deliver(sequence, logits[row : row + 1], log_totals[row : row + 1])

    def _deliver_deferred(self, is_alone: bool) -> None:
        for deferred in self._pacer.due(is_alone):
            self._deliver(*deferred)

    def _deliver(self, sequence: Sequence, logits: Floats, log_totals: Floats) -> None:
        job, choice = self._live[sequence]
        if self._speculator:
            self._speculator.annotate(sequence)
        if sequence.computed == sequence.prompt_length and choice is job.choices[0]:
            self._auditor.consider(job.accepted.request, sequence, logits[-1])
        try:
            with self._pacer.timing(job):
                output = choice.accept(logits, log_totals)
        except RequestError as error:
            self.cancel(job, error)
            return
        except Exception as error:  # a choice touches no shared state, so the others can go on
            log.exception("A request has failed")
            self.cancel(job, RequestError(f"the request failed: {error}", code="internal_error"))
            return
        if not output:
            return
        now_s = self.clock()
        if job.first_token_s is None:
            job.first_token_s = now_s
        if self._observer and choice.last_token_s is not None:
            with explaining():
                self._observer.token_gap(now_s - choice.last_token_s)
        choice.last_token_s = now_s
        if output.finish_reason:  # first, so that the next turn finds its history
            self._remove(sequence)
            if all(each.reply.finish_reason for each in job.choices):
                self._end(job, output.finish_reason)
        job.listener(output)

    def _end(self, job: Job, outcome: Outcome) -> None:
        request, tip, first = job.accepted.request, job.visit.tip, job.choices[0]
        line, dialogue = first.sequence.tokens.copy(), request.prompt.dialogue
        self._history.end(tip, request, line, first.reply)
        replied = outcome in ("stop", "length") and dialogue and dialogue.add_generation_prompt
        if replied and self._options.prefills_when_idle:

            def supersede(after: int) -> None:
                self._history.supersede(tip, after, self.clock())

            turn, foresee = LastTurn.of(request, first.reply, line), self._history.foresee
            make = partial(warming_chores, self.loaded, turn, supersede, partial(foresee, tip))
            self.idle.plan(tip, make, turn.size_bytes(job.accepted.dialogue_bytes))
        self.prefetcher.watch(tip, first.sequence, self.clock())
        if request.hint:
            self._apply(tip, request.hint)
        if self._observer:
            with explaining():
                self._observer.record(job.turn(outcome, self.clock()))

    def _apply(self, tip: Tip, hint: Hint) -> None:
        if hint.return_in_s > LONGEST_PAUSE_S:
            self.idle.cancel(tip)
        self._history.hint(tip, hint, self.clock())
        self.prefetcher.revise(tip, self.clock())
        if hint.return_in_s == math.inf:
            self.prefetcher.forget(tip)

    def _remove(self, sequence: Sequence) -> None:
        ending, now_s = self._live[sequence][1].ending, self.clock()
        self.scheduler.remove(sequence, ending, now_s)
        if self._speculator:
            self._speculator.end(sequence, ending, now_s)
        self._progress.pop(sequence, None)
        self._pacer.forget(sequence)
        self._passed_over.discard(sequence)
        del self._live[sequence]

    def _log_progress(self, batch: Batch, started_s: float) -> None:
        for sequence, chunk in batch:
            if sequence.remaining:
                since_s, since = self._progress.setdefault(sequence, (started_s, chunk.position))
                now_s, done = self.clock(), sequence.computed
                if now_s - since_s >= PROGRESS_INTERVAL_S:
                    speed = (done - since) / (now_s - since_s)
                    log.info(
                        f"Prefill: {done:,} of {sequence.length:,} tokens, {speed:,.0f} tokens/s"
                    )
                    self._progress[sequence] = now_s, done
