"""Speculative decoding: adds a proposer's drafts to each step, at the lengths that pay."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from warmturn.cache.ending import Ending
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Priority, Sequence
from warmturn.engine.speculation.config import SpeculativeConfig
from warmturn.engine.speculation.draft_length import AcceptanceRates, DraftCosts
from warmturn.engine.speculation.proposer import Drafts, Proposer
from warmturn.kernels.step import Chunk

_REPORTED = {  # The counters behind the fields of a cache report's `speculation`.
    "drafted": "drafted_tokens",
    "accepted": "accepted_tokens",
    "draft_prefill_tokens": "draft_prefill_tokens",
}


@dataclass
class _LastGuess:
    """A sequence's last guess, which teaches its acceptance rates even if it was not drafted."""

    rates: AcceptanceRates
    tokens: list[int] = field(default_factory=list)
    position: int = 0
    grade: int = 0


class Speculator:
    """Chooses each draft's length, gets it from the proposer, and counts what it saved."""

    def __init__(
        self,
        config: SpeculativeConfig,
        proposer: Proposer,
        costs: DraftCosts,
        cache: CacheManager,
        step_tokens: int,
        counters: Counter[str],
        clock: Callable[[], float],
    ):
        self.costs = costs
        self._config = config
        self._proposer = proposer
        self._cache = cache
        self._step_tokens = step_tokens
        self._counters = counters
        self._clock = clock
        self._overall_rates = AcceptanceRates()
        self._guesses: dict[Sequence, _LastGuess] = {}
        self._blocks = 0  # The drafts that were made at once in this step.
        self._drafting_s = 0.0  # In this step.
        self._drafted_at_s = 0.0
        names = ["drafts", *_REPORTED.values(), "draft_moved_bytes", "head_rebuild_tokens"]
        counters.update(dict.fromkeys(names, 0))

    def attach(self, admitted: Iterable[Sequence], now_s: float) -> None:
        self._proposer.attach(admitted, now_s)

    def propose(self, batch: Batch) -> Drafts:
        """Returns a draft, which may be empty, for each sequence of the batch that decodes."""
        started_s = self._clock()
        decoding = [sequence for sequence, _ in batch if sequence.is_decoding]
        spare_tokens = self._step_tokens - sum(len(chunk.tokens) for _, chunk in batch)
        lengths = {}
        for sequence in decoding:
            wanted = min(self._wanted_length(sequence, len(decoding)), spare_tokens)
            lengths[sequence] = wanted and self._cache.allocate_lookahead(sequence, wanted)
            spare_tokens -= lengths[sequence]
        token_cost = self.costs.token_cost(len(decoding)) if self._config.adaptive else 0
        proposed = self._proposer.propose(lengths, token_cost)
        self._blocks = len(proposed) if self._proposer.drafts_at_once else 0
        for sequence, tokens in proposed.items():
            last = self._guesses[sequence]
            last.tokens = tokens
            if not tokens:  # It took its time, and then had too little confidence.
                last.rates.note(last.grade, False)
        drafts = {each: self._guesses[each].tokens[: lengths[each]] for each in decoding}
        for sequence, draft in drafts.items():
            self._count(sequence, "drafts", bool(draft))
            self._count(sequence, "drafted_tokens", len(draft))
        self._drafted_at_s = self._clock()
        self._drafting_s = self._drafted_at_s - started_s
        return drafts

    def rereads(self, batch: Batch) -> Batch:
        """The chunks that must run after those of the batch, in the same step."""
        return self._proposer.rereads(batch)

    def after_step(self, batch: Batch, drafts: Drafts) -> None:
        """Call when the batch, with its drafts and its rereads, has run and has been advanced."""
        only_decodes = len(drafts) == len(batch)
        model_s = self._clock() - self._drafted_at_s if only_decodes else None
        lengths = list(map(len, drafts.values()))
        self.costs.note_step(lengths, self._blocks, self._drafting_s, model_s)
        with self._charged(batch[0][0]):
            self._proposer.follow(batch, can_wait=drafts)

    def note_accepted(self, sequence: Sequence) -> None:
        self._count(sequence, "accepted_tokens", 1)
        self.costs.note_accepted()

    def update_report(self, sequence: Sequence) -> None:
        counts = sequence.draft_counts
        report = sequence.report
        assert report
        moved_bytes = report.moved_bytes
        if moved_bytes or counts["draft_moved_bytes"]:
            moved_bytes = {**moved_bytes, "draft": counts["draft_moved_bytes"]}
        speculation = {name: counts[counter] for name, counter in _REPORTED.items()}
        sequence.report = replace(report, moved_bytes=moved_bytes, speculation=speculation)

    def remove(self, sequence: Sequence, ending: Ending | None, now_s: float) -> None:
        with self._charged(sequence):
            self._proposer.remove(sequence, ending, now_s)
        self._guesses.pop(sequence, None)

    def _wanted_length(self, sequence: Sequence, batch_size: int) -> int:
        """Scores the sequence's last guess against what came, and then chooses a length."""
        if is_first := sequence not in self._guesses:
            self._guesses[sequence] = _LastGuess(AcceptanceRates(self._overall_rates))
        last = self._guesses[sequence]
        came = sequence.tokens[last.position :][: len(last.tokens)].tolist()
        for grade, (guessed, token_id) in enumerate(
            zip(last.tokens, came, strict=False), last.grade
        ):
            last.rates.note(grade, guessed == token_id)
            if guessed != token_id:
                break
        most = min(self._config.longest_draft, sequence.max_length - sequence.length - 1)
        outlook = self._proposer.outlook(sequence, most)
        last.tokens = outlook.guess or []
        last.position = sequence.length
        last.grade = outlook.grade
        self.costs.draftable_tokens += outlook.longest > 0
        if not self._config.adaptive:
            # It takes a plain step to know what is saved.
            return 0 if is_first else outlook.longest
        length = self.costs.length(last.rates, outlook.grade, outlook.longest, batch_size)
        return outlook.longest if length and self._proposer.chooses_length else length

    def _count(self, sequence: Sequence, counter: str, amount: int) -> None:
        self._counters[counter] += amount
        sequence.draft_counts[counter] += amount

    @contextmanager
    def _charged(self, sequence: Sequence) -> Iterator[None]:
        """Takes the time spent within it off the time saved, unless it was idle time anyway."""
        started_s = self._clock()
        yield
        if sequence.priority is Priority.REQUEST:
            self.costs.saved_s -= self._clock() - started_s


def with_draft(chunk: Chunk, draft: list[int] | None) -> Chunk:
    """The chunk of a decoding sequence, followed by its draft."""
    if not draft:
        return chunk
    tokens = np.array([*chunk.tokens, *draft], np.int32)
    return replace(chunk, tokens=tokens, outputs=len(tokens))
