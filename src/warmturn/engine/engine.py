"""The engine: each step schedules a batch, runs it, and hands out the tokens that it gives.

It is not thread-safe. `loop.py` runs it on a thread of its own.
"""

import logging
import math
import time
from collections.abc import Callable, Reversible
from dataclasses import replace
from itertools import islice
from typing import Any

from warmturn.cache.report import handed_over
from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine.audit import Auditor
from warmturn.engine.blend.blender import Blender
from warmturn.engine.blend.blending import BlendContext, BlendKernels
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.choice import Choice
from warmturn.engine.conversations import LONGEST_PAUSE_S, ConversationTracker
from warmturn.engine.idle_prefill import IdlePrefiller, LastTurn
from warmturn.engine.job import Job
from warmturn.engine.limits import Limits
from warmturn.engine.model_runner import ModelRunner, RunnerOutput, SamplingInput
from warmturn.engine.options import EngineOptions
from warmturn.engine.pacing import GrammarPacer
from warmturn.engine.peer_cache import PeerCache
from warmturn.engine.prefetch import Prefetcher
from warmturn.engine.progress import ProgressLog
from warmturn.engine.run_ahead import RunAhead
from warmturn.engine.scheduler import Batch, Scheduler
from warmturn.engine.sequence import Priority, Sequence
from warmturn.engine.speculation.assembly import make_speculator
from warmturn.engine.speculation.drafter import Drafter
from warmturn.engine.speculation.proposer import Drafts
from warmturn.engine.speculation.speculator import with_draft
from warmturn.errors import RequestError
from warmturn.kernels.step import Chunk
from warmturn.observe.comparison import Comparison
from warmturn.observe.conversations import Tip
from warmturn.observe.faults import explaining, log_fault
from warmturn.observe.turn import Observer, Outcome
from warmturn.offload.manager import OffloadManager
from warmturn.request import Hint, Output

log = logging.getLogger(__name__)

_POLL_S = 0.1
_LONGEST_SLEEP_S = 3600


class Engine:
    """Serves requests with one model.

    `wake` may be called from any thread, when there is a reason to call `step` again. With
    `keeps_text`, the explanations that `observer` gets include the text around each change.
    """

    def __init__(
        self,
        cache: CacheManager,
        offload: OffloadManager,
        runner: ModelRunner,
        *,
        options: EngineOptions,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        limits: Limits,
        drafter: Drafter | None = None,
        blend_kernels: BlendKernels | None = None,
        ranks_status: Callable[[], dict[str, Any]] | None = None,
        peer_bytes: int = 0,
        clock: Callable[[], float] = time.monotonic,
        wake: Callable[[], object] = lambda: None,
        observer: Observer | None = None,
        keeps_text: bool = False,
    ):
        self.clock = clock
        self.scheduler = Scheduler(cache, offload, options)
        self._cache = cache
        self._offload = offload
        self._runner = runner
        self._options = options
        self._tokenizer = tokenizer
        self._syntax = template.syntax
        self._drafter = drafter
        self._ranks_status = ranks_status
        self._observer = observer
        self._all_caches = [cache, drafter.cache] if drafter else [cache]
        self._all_offloads = [offload, drafter.offload] if drafter else [offload]
        for each in self._all_offloads:
            each.wake_with(wake)

        queue = self.scheduler.background
        counters = self.scheduler.counters
        retentions = [each.retention for each in self._all_caches]
        self._conversations = ConversationTracker(retentions, tokenizer if keeps_text else None)
        self._prefetcher = Prefetcher(queue, cache, counters)
        self._idle_prefiller = IdlePrefiller(queue, self._conversations, template, limits, wake)
        self._auditor = Auditor(options.audit, queue, cache, offload, limits, counters)
        self._speculator = make_speculator(
            options, drafter, self.scheduler, cache, offload, runner, limits.vocab_size, clock
        )
        self._blender = None
        if blend_kernels:
            context = BlendContext(
                cache, offload, blend_kernels, options.step_tokens, counters, clock
            )
            self._blender = Blender(context, queue if options.prefills_when_idle else None)
        self.peer_cache = None
        if options.peer_cache:
            parts = list(zip(self._all_caches, self._all_offloads, strict=True))
            spills = not options.has_lower_tiers  # Those already have what the device evicts.
            self.peer_cache = PeerCache(parts, queue, counters, clock, peer_bytes, spills)
        self._run_ahead = None
        if runner.is_asynchronous and not self._speculator:  # A draft needs the last token.
            self._run_ahead = RunAhead(
                runner, cache, self.scheduler, lambda each: self._live[each][1].input_ahead
            )
        self._pacer = GrammarPacer(clock)
        self._live: dict[Sequence, tuple[Job, Choice]] = {}
        self._progress = ProgressLog(clock, lambda each: self._live[each][0].accepted.request.id)
        self._passed_over: set[Sequence] = set()  # The last step could have started these.
        self._was_idle = True  # The last step had nothing to run.

    def add(self, job: Job) -> None:
        """Queues a request, as one sequence for each of its `n` choices."""
        accepted = job.accepted
        now_s = self.clock()
        if self.peer_cache:
            self.peer_cache.note_request(accepted.request.cache_salt)
        job.arrival = self._conversations.begin(accepted.request, accepted.prompt, now_s)
        if (earlier := job.arrival.earlier) and job.arrival.comparison.goes_on:
            self._idle_prefiller.cancel(earlier, now_s)
            self._prefetcher.forget(earlier, now_s)
        for index in range(accepted.request.sampling.n):
            choice = Choice(accepted, index, self._tokenizer, self._syntax)
            choice.sequence.conversation = job.arrival.tip.conversation.number
            job.choices.append(choice)
            self._live[choice.sequence] = job, choice
            self.scheduler.add(choice.sequence, now_s)
            if choice.sequence.awaits_mask:
                self._pacer.add(job, choice)
        if self._blender and (blend := accepted.request.blend):
            self._blender.add([choice.sequence for choice in job.choices], blend)
        job.arrival.tip.is_blended = job.choices[0].sequence.is_blending
        if job.arrival.tip.is_blended or (earlier and earlier.is_blended):
            # A blend is no prefix of anything, so where the two prompts differ explains nothing.
            job.arrival = replace(job.arrival, comparison=Comparison())
        if accepted.prefill_report:
            job.found_tokens = self._cache.match_on_device(job.choices[0].sequence).resume

    def cancel(self, job: Job, error: RequestError | None = None) -> None:
        """Ends a request early. Its listener hears `error`, if there is one."""
        live = [choice for choice in job.choices if choice.sequence in self._live]
        for choice in live:
            self._remove(choice)
        if live:
            self._end(job, "error" if error and error.code != "queue_timeout" else "abort")
            if error:
                job.listener(error)

    def step(self) -> bool:
        """Runs one batch. Returns False if there is nothing to do until `wake` is called, or
        `poll_timeout_s` has passed."""
        now_s, live_before = self.clock(), len(self._live)
        self._admit(now_s)
        has_blended = self._blend(now_s)
        batch = self._schedule(now_s)
        self._was_idle = not (batch or has_blended)
        self._cache.begin_step([sequence for sequence, _ in batch], now_s)
        if not batch:  # A request that has just failed may have made way for other work.
            return has_blended or self._pacer.has_work or len(self._live) < live_before
        drafts = self._speculator.propose(batch) if self._speculator else {}
        outputs = self._run(batch, drafts)
        if not self._live:
            self._end_background_task(batch[0][0], outputs[0])
            return True
        self._progress.note(batch, now_s)
        for (sequence, chunk), output in zip(batch, outputs, strict=True):
            if chunk.outputs and sequence in self._live:
                self._take_output(sequence, output)
        return True

    @property
    def jobs(self) -> set[Job]:
        return {job for job, _ in self._live.values()}

    @property
    def is_idle(self) -> bool:
        """Whether there are no requests. There may still be background work."""
        return not self._live

    @property
    def pending_idle_work(self) -> int:
        queued = sum(map(self.scheduler.background.count, (Priority.HEAD_REBUILD, Priority.AUDIT)))
        parts = self._blender.pending_idle_work if self._blender else 0
        return len(self._idle_prefiller) + queued + parts

    @property
    def poll_timeout_s(self) -> float | None:
        """Seconds until `step` must be called again, since a hung tier posts no result."""
        is_any_tier_down = any(each.is_any_tier_down for each in self._all_offloads)
        if self._live or self.scheduler.background.tasks or is_any_tier_down:
            return _POLL_S
        due_s = self._prefetcher.next_due_s
        return None if due_s is None else min(max(0.0, due_s - self.clock()), _LONGEST_SLEEP_S)

    def hint(self, salt: str | None, name: str, hint: Hint) -> bool:
        """Takes a client's word on when it will be back. Returns whether its name is known."""
        tips = self._conversations.named(salt, name)
        for tip in tips if hint.return_in_s > LONGEST_PAUSE_S else tips[-1:]:
            self._apply_hint(tip, hint)
        return bool(tips)

    def reset_cache(self, every_tier: bool = False) -> bool:
        """Empties the cache, unless requests are running, whose state would come straight back."""
        if self.scheduler.running:
            return False
        now_s = self.clock()
        self._drop_background_work(now_s)
        self._conversations.clear()
        for offload in self._all_offloads if every_tier else ():
            offload.clear()
        for cache in self._all_caches:
            cache.reset(now_s)
        return True

    def shut_down(self, error: RequestError) -> None:
        """Ends every request, and gives their state some time to reach the lower tiers."""
        for job in self.jobs:
            self.cancel(job, error)
        self._drop_background_work(self.clock())
        for offload in self._all_offloads:
            offload.flush()

    def close(self) -> None:
        self._idle_prefiller.close()

    def status(self) -> dict[str, Any]:
        """The body of `GET /cache`."""
        status = {
            "tiers": self._cache.status(),
            "pending_stores": sum(each.pending_writes for each in self._all_offloads),
            "pending_idle_work": self.pending_idle_work,
            "running": len(self.scheduler.running),
            "waiting": len(self.scheduler.waiting),
            "max_num_seqs": self._options.max_num_seqs,
            "queued_tokens": self.scheduler.queued_tokens(),
            "prefill_s_per_token": self._offload.prefill_s_per_token,
            "counters": dict(self.scheduler.counters),
            "numerics_id": self._offload.numerics_id,
            "reuse_inexact": self._options.reuse_inexact,
        }
        if self._speculator:
            tiers = self._drafter.cache.status() if self._drafter else {}
            status["speculation"] = {"saved_s": self._speculator.costs.saved_s, "tiers": tiers}
        if self._ranks_status:
            status["ranks"] = self._ranks_status()
        return status

    def record_names(self, most: int | None) -> dict[str, list[str]]:
        """The names of the latest records in each tier, for a router's snapshot."""
        tiers: dict[str, Reversible[str]] = {"device": self._cache.record_names()}
        tiers |= self._offload.record_names()
        return {tier: list(islice(reversed(names), most)) for tier, names in tiers.items()}

    # The parts of a step.

    def _admit(self, now_s: float) -> None:
        if self._options.queue_timeout is not None:
            self._time_out_requests(now_s, self._options.queue_timeout)
        self._prefetcher.poll(now_s)
        if not self._live:
            self._idle_prefiller.poll()
        if self._blender:
            self._blender.release_preempted()
        self.scheduler.admit(now_s)

    def _blend(self, now_s: float) -> bool:
        """Does one step's work of CacheBlend, which takes turns with the scheduler's batches."""
        if not self._blender:
            return False
        self._blender.attach(self.scheduler.running)
        sequence = None if self.scheduler.defers_prefill else self._blender.step()
        if sequence:
            self.scheduler.note_blend()
            job = self._live[sequence][0]
            job.started_s = now_s if job.started_s is None else job.started_s
        return sequence is not None

    def _schedule(self, now_s: float) -> Batch:
        for job, error in self._pacer.compute_masks(self._was_idle).items():
            self._fail(job, error)
        if self._speculator:
            self._speculator.attach(self.scheduler.admitted, now_s)
        batch = self.scheduler.schedule(now_s)
        for sequence, _ in batch:
            if not sequence.has_started and sequence in self._live:
                self._start(sequence, now_s)
        return batch

    def _time_out_requests(self, now_s: float, timeout_s: float) -> None:
        """Only a request that a step has passed over is turned away. So a pause of the whole
        thread, as for the garbage collector, turns nobody away."""
        overdue = [
            each for each in self.scheduler.overdue(now_s, timeout_s) if each in self._passed_over
        ]
        self._passed_over = set(self._live)
        message = f"the request waited more than --queue-timeout, {timeout_s} s"
        for job in {self._live[sequence][0] for sequence in overdue}:
            if job.started_s is None:
                self.cancel(job, RequestError(message, code="queue_timeout"))

    def _start(self, sequence: Sequence, now_s: float) -> None:
        """Gives the request the cache report of whichever choice starts first, since the others
        resume from that one's work. The first choice carries the report to the client."""
        job, choice = self._live[sequence]
        report = sequence.report
        assert report
        if job.report is None:
            job.started_s = now_s if job.started_s is None else job.started_s
            with explaining():
                if prefill := job.accepted.prefill_report:
                    report = handed_over(report, prefill, job.found_tokens)
                report = job.arrival.comparison.attribute(report, sequence.prompt_length)
            job.report = report
        if choice is job.choices[0]:
            sequence.report = job.report

    def _run(self, batch: Batch, drafts: Drafts) -> list[RunnerOutput]:
        """Computes the batch, or as much of it as the last step did not submit ahead."""
        ahead = self._run_ahead
        rest = ahead.claim(batch) if ahead else batch
        drafted = [(s, with_draft(chunk, drafts.get(s))) for s, chunk in rest] if drafts else rest
        if rest:
            inputs = [self._sampling_input(s, chunk, drafts.get(s) or []) for s, chunk in rest]
            rereads = self._speculator.rereads(rest) if self._speculator else []
            drafted = [*drafted, *rereads]
            self._submit(drafted, inputs + [SamplingInput() for _ in rereads], drafts)
        self.scheduler.advance(batch)
        if self._speculator:
            self._runner.wait()
            self._speculator.after_step(drafted, drafts)
        return ahead.collect(batch) if ahead else self._runner.collect()[: len(batch)]

    def _submit(self, batch: Batch, inputs: list[SamplingInput], drafts: Drafts) -> None:
        for sequence, chunk in batch if self._cache.has_rings else ():
            self._cache.lend_ring(sequence, chunk, chunk.end - len(drafts.get(sequence, ())))
        chunks = [chunk for _, chunk in batch]
        started_s = time.monotonic()
        self._runner.submit(chunks, inputs)
        prefill_tokens = sum([len(c.tokens) for c in chunks if c.outputs < len(c.tokens)])
        if prefill_tokens and self._live:  # Background steps are too small to be timed.
            self._runner.wait()
            self._offload.note_prefill(prefill_tokens, time.monotonic() - started_s)

    def _sampling_input(self, sequence: Sequence, chunk: Chunk, draft: list[int]) -> SamplingInput:
        if not (chunk.outputs and self._live):
            return SamplingInput(keeps_logits=True)  # Only an audit has any.
        job, choice = self._live[sequence]
        if draft and job.accepted.constraint:
            self._pacer.compute_draft_masks(job, choice, draft)
        given = choice.sampling_input(chunk, draft)
        if sequence.length == sequence.prompt_length == chunk.end and choice is job.choices[0]:
            given.keeps_logits = self._auditor.wants_logits(sequence)
        return given

    def _take_output(self, sequence: Sequence, sampled: RunnerOutput) -> None:
        """Appends a sequence's new tokens one by one, exactly as plain decoding would."""
        job, choice = self._live[sequence]
        if sampled.logits is not None:
            self._auditor.consider(job.accepted.request.id, sequence, sampled.logits)
        if sampled.error:
            self._fail(job, sampled.error)
            return
        if sampled.prompt_scores:
            choice.add_prompt_scores(sampled.prompt_scores)
        if sequence.computed < sequence.length:
            return
        for index, token_id in enumerate(sampled.token_ids or [None]):
            if index:  # The token before this one was drafted, so it has been computed already.
                assert self._speculator
                if sequence not in self._live or sequence.may_end_here or choice.must_end_reasoning:
                    break
                self.scheduler.advance_by(sequence, 1)
                self._speculator.note_accepted(sequence)
            if self._speculator:
                self._speculator.update_report(sequence)
            try:
                output = choice.append(token_id, sampled.scores[index] if sampled.scores else None)
            except Exception as error:  # A choice touches no shared state, so the others go on.
                self._fail(job, error)
                return
            self._deliver(job, choice, output)
        if sequence.awaits_mask and sequence in self._live:
            self._pacer.add(job, choice)

    def _deliver(self, job: Job, choice: Choice, output: Output) -> None:
        now_s = self.clock()
        if job.first_token_s is None:
            job.first_token_s = now_s
        if self._observer and choice.last_token_s is not None:
            try:
                self._observer.token_gap(now_s - choice.last_token_s)
            except Exception:
                log_fault()
        choice.last_token_s = now_s
        if output.finish_reason:  # This comes first, so that the next turn finds its history.
            self._remove(choice)
            if all(each.reply.finish_reason for each in job.choices):
                self._end(job, output.finish_reason)
        job.listener(output)

    def _end_background_task(self, sequence: Sequence, output: RunnerOutput) -> None:
        """Ends the task that has just had a step, if that was its last."""
        queue = self.scheduler.background
        now_s = self.clock()
        if queue.active and not sequence.remaining:
            if self._speculator:
                self._speculator.remove(sequence, None, now_s)
            queue.end(queue.active, now_s, is_complete=True, logits=output.logits)

    # The end of a request.

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("A request has failed", exc_info=error)
            error = RequestError(f"the request failed: {error}", code="internal_error")
        self.cancel(job, error)

    def _remove(self, choice: Choice) -> None:
        sequence = choice.sequence
        now_s = self.clock()
        if self._blender:
            self._blender.remove(sequence)
        self.scheduler.remove(sequence, choice.ending, now_s)
        if self._speculator:
            self._speculator.remove(sequence, choice.ending, now_s)
        self._progress.remove(sequence)
        self._pacer.remove(choice)
        self._passed_over.discard(sequence)
        del self._live[sequence]

    def _end(self, job: Job, outcome: Outcome) -> None:
        """Prepares for the conversation's next turn, and records this one. A `tip` stands for the
        latest turn of one branch of a conversation."""
        request = job.accepted.request
        tip = job.arrival.tip
        first = job.choices[0]
        history = first.sequence.tokens.copy()
        dialogue = request.prompt.dialogue
        now_s = self.clock()
        self._conversations.end(tip, request, history, first.reply)
        has_replied = outcome in ("stop", "length") and dialogue and dialogue.add_generation_prompt
        if has_replied and self._options.prefills_when_idle:
            turn = LastTurn.of(request, first.reply, history, job.accepted.dialogue_bytes)
            self._idle_prefiller.add(tip, turn, now_s)
        if self._options.has_lower_tiers:
            self._prefetcher.watch(tip, first.sequence, history, now_s)
        if request.hint:
            self._apply_hint(tip, request.hint)
        if self._observer:
            with explaining():
                self._observer.record(job.turn(outcome, self.clock()))

    def _apply_hint(self, tip: Tip, hint: Hint) -> None:
        now_s = self.clock()
        if hint.return_in_s > LONGEST_PAUSE_S:
            self._idle_prefiller.cancel(tip, now_s)
        self._conversations.apply_hint(tip, hint, now_s)
        self._prefetcher.reschedule(tip, now_s)
        if hint.return_in_s == math.inf:
            self._prefetcher.forget(tip, now_s)

    def _drop_background_work(self, now_s: float) -> None:
        self._idle_prefiller.clear(now_s)
        self._prefetcher.clear(now_s)
        self.scheduler.background.clear(now_s)
        if self._speculator:
            self._speculator.attach([], now_s)  # This ends the drafter's side of paused sequences.
