"""Adds drafts to the steps of sequences that decode, and keeps the ledger."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from warmturn.cache.ending import Ending
from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Sequence
from warmturn.engine.speculation.config import Speculation
from warmturn.engine.speculation.draft_length import AcceptanceRates, DraftCosts
from warmturn.engine.speculation.draft_model import Shadows
from warmturn.engine.speculation.ngram import look_up
from warmturn.engine.startup import LoadedModel

_REPORTED = {
    "drafted": "drafted_tokens",
    "accepted": "accepted_tokens",
    "draft_prefill_tokens": "draft_prefill_tokens",
}


@dataclass
class _Track:
    odds: AcceptanceRates
    ledger: Counter[str] = field(default_factory=Counter)
    guess: list[int] = field(default_factory=list)  # its last, whether or not it was drafted
    guessed_at: int = 0
    grade: int = 0


class Speculator:
    def __init__(
        self,
        config: Speculation,
        loaded: LoadedModel,
        most_rows: int,
        counters: Counter[str],
        clock: Callable[[], float],
    ):
        self._config, self._residency, self._most_rows = config, loaded.residency, most_rows
        self._counters, self._clock = counters, clock
        model = loaded.runner, loaded.limits.vocab_size, most_rows
        self.shadows = Shadows(loaded.drafter, *model, self._count) if loaded.drafter else None
        self.gain, self._odds = DraftCosts(), AcceptanceRates()
        self._tracks: dict[Sequence, _Track] = {}
        self._drafted: dict[Sequence, int] = {}  # for each that decodes in this step
        self._extended_s = self._drafting_s = 0.0
        counters.update(dict.fromkeys(["drafts", *_REPORTED.values(), "draft_moved_bytes"], 0))

    def add(self, sequence: Sequence) -> None:
        self._tracks[sequence] = _Track(AcceptanceRates(self._odds))

    def extend(self, batch: Batch) -> Batch:
        """The same batch, with drafts at the ends of its chunks."""
        started_s = self._clock()
        decoding = [sequence for sequence, _ in batch if sequence.is_decoding]
        rows, lengths = self._most_rows - sum(len(chunk.tokens) for _, chunk in batch), {}
        for sequence in decoding:
            wanted = min(self._wanted(sequence, len(decoding)), rows)
            lengths[sequence] = wanted and self._residency.stretch(sequence, wanted)
            rows -= lengths[sequence]
        for sequence, guess in self.shadows.draft(lengths).items() if self.shadows else ():
            self._tracks[sequence].guess = guess
        extended, self._drafted = [], dict.fromkeys(decoding, 0)
        for sequence, chunk in batch:
            if draft := self._tracks[sequence].guess[: lengths.get(sequence, 0)]:
                tokens = np.array([*chunk.tokens, *draft], np.int32)
                chunk = replace(chunk, tokens=tokens, outputs=len(tokens))
                self._drafted[sequence] = len(draft)
                self._count(sequence, "drafts", 1)
                self._count(sequence, "drafted_tokens", len(draft))
            extended.append((sequence, chunk))
        self._extended_s = self._clock()
        self._drafting_s = self._extended_s - started_s
        return extended

    def has_run(self, extended: Batch) -> None:
        """Call when the batch has run and advanced."""
        is_pure = len(self._drafted) == len(extended)
        model_s = self._clock() - self._extended_s if is_pure else None
        self.gain.note_step(self._drafted.values(), self._drafting_s, model_s)
        if self.shadows:
            with self._charged():
                self.shadows.follow(extended, later=self._drafted)

    def accept(self, sequence: Sequence) -> None:
        self._count(sequence, "accepted_tokens", 1)
        self.gain.note_accepted()

    def annotate(self, sequence: Sequence) -> None:
        """Brings its report up to date."""
        ledger, report = self._tracks[sequence].ledger, sequence.report
        assert report
        moved_bytes = report.moved_bytes
        if moved_bytes or ledger["draft_moved_bytes"]:
            moved_bytes = {**moved_bytes, "draft": ledger["draft_moved_bytes"]}
        speculation = {name: ledger[counter] for name, counter in _REPORTED.items()}
        sequence.report = replace(report, moved_bytes=moved_bytes, speculation=speculation)

    def end(self, sequence: Sequence, ending: Ending | None, now_s: float) -> None:
        if self.shadows:
            with self._charged():
                self.shadows.end(sequence, ending, now_s)
        del self._tracks[sequence]

    def _wanted(self, sequence: Sequence, batch_size: int) -> int:
        track, config = self._tracks[sequence], self._config
        came = sequence.tokens[track.guessed_at :][: len(track.guess)].tolist()
        for grade, (guessed, token_id) in enumerate(
            zip(track.guess, came, strict=False), track.grade
        ):
            track.odds.note(grade, guessed == token_id)
            if guessed != token_id:
                break
        most = min(config.longest_draft, sequence.max_length - sequence.length - 1)
        is_first, track.guess, track.guessed_at = not track.guessed_at, [], sequence.length
        if not self.shadows:
            guess, track.grade = look_up(sequence.tokens, *config.lookup, most)
            track.guess, most = guess.tolist(), len(guess)
        if not config.adaptive:
            return 0 if is_first else most  # it takes a plain step to know what is saved
        return self.gain.length(track.odds, track.grade, most, batch_size)

    def _count(self, sequence: Sequence, counter: str, amount: int) -> None:
        self._counters[counter] += amount
        if track := self._tracks.get(sequence):  # idle work has none
            track.ledger[counter] += amount

    @contextmanager
    def _charged(self) -> Iterator[None]:
        started_s = self._clock()
        yield
        self.gain.saved_s -= self._clock() - started_s
