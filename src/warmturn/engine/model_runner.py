"""Runs a batch on the kernels and samples from its logits. Only an audit gets the logits."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from warmturn.chat.constraint import Mask
from warmturn.engine.sampler import Sampler, score
from warmturn.kernels.step import (
    AsyncRunner,
    Chunk,
    Floats,
    KernelRunner,
    Logits,
    RowSampling,
    Samples,
)
from warmturn.request import TokenScore


@dataclass(slots=True)
class SamplingInput:
    """What to do with the logits of one chunk.

    Its first rows score the prompt's own tokens. The next row gives a new token, if there is a
    sampler. Each row after that follows a drafted token, and is sampled only if that was right.
    """

    sampler: Sampler | None = None
    top_logprobs: int | None = None  # How many alternatives to list. None means no scores at all.
    prompt_targets: Sequence[int] = ()  # The token that follows each of the first rows.
    draft: Sequence[int] = ()
    masks: Sequence[Mask] | None = None  # From a grammar. Sampling stops where they run out.
    keeps_logits: bool = False  # Of the row before any draft, for an audit.
    in_flight: Sequence[int] = ()  # One placeholder for each token still being sampled.


@dataclass(slots=True)
class RunnerOutput:
    """The tokens of one chunk. All but the last are drafted tokens that proved right."""

    token_ids: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)  # For each token, if they were wanted.
    prompt_scores: list[TokenScore] = field(default_factory=list)
    logits: Floats | None = None
    error: Exception | None = None  # It concerns this chunk alone.


class _Submitted(NamedTuple):
    """A batch in flight. `get_rows` waits for its results."""

    chunks: list[Chunk]
    inputs: list[SamplingInput]
    get_rows: Callable[[], "_Rows"]


class ModelRunner:
    """Takes a batch with its sampling parameters, and returns tokens and log-probabilities.

    An `AsyncRunner` samples on its device, and `submit` returns at once. Other kernels finish
    within `submit`, and `collect` samples on the host.
    """

    def __init__(self, kernels: KernelRunner):
        self.kernels = kernels
        self._device = kernels if isinstance(kernels, AsyncRunner) else None
        self.is_asynchronous = self._device is not None  # Two batches may then be in flight.
        self._submitted = deque[_Submitted]()

    def submit(self, chunks: list[Chunk], inputs: list[SamplingInput]) -> None:
        if device := self._device:
            described = [
                row
                for chunk, given in zip(chunks, inputs, strict=True)
                for row in _describe(chunk.outputs, given, device.vocab_size)
            ]
            samples = device.submit(chunks, described)
            self._submitted.append(
                _Submitted(chunks, inputs, cache(lambda: _DeviceRows(samples(), device)))
            )
        else:
            logits = self.kernels.run(chunks)
            self._submitted.append(_Submitted(chunks, inputs, lambda: _HostRows(logits)))

    def wait(self) -> None:
        """Blocks until the kernels have run the last batch that was submitted."""
        if self._device:
            self._submitted[-1].get_rows()

    def collect(self) -> list[RunnerOutput]:
        """Returns an output for each chunk of the oldest batch that has not been collected."""
        chunks, inputs, get_rows = self._submitted.popleft()
        rows = get_rows()
        outputs = []
        first_row = 0
        for chunk, given in zip(chunks, inputs, strict=True):
            output = RunnerOutput()
            outputs.append(output)
            if chunk.outputs:
                try:
                    rows.read(first_row, first_row + chunk.outputs, given, output)
                except Exception as error:  # Sampling touches no shared state.
                    output.error = error
                first_row += chunk.outputs
        return outputs

    def hidden_states(self) -> Floats:
        """The hidden states that a drafter's head takes, for each token of the last batch."""
        return self.kernels.hidden()


def _describe(outputs: int, given: SamplingInput, vocab_size: int) -> list[RowSampling]:
    """A chunk's rows. Each row after a drafted token is sampled as if the draft were right."""
    sampler = given.sampler
    masks = given.masks
    if sampler and outputs == 1:
        return [sampler.describe(vocab_size, masks[0] if masks else None, given.in_flight)]
    top = given.top_logprobs or 0
    rows = [RowSampling(top, token_id) for token_id in given.prompt_targets]
    if sampler and outputs:
        for index, mask in enumerate(masks or [None] * (len(given.draft) + 1)):
            rows.append(sampler.describe(vocab_size, mask, given.draft[:index]))
    return (rows + [RowSampling()] * outputs)[:outputs]


class _Rows(ABC):
    """The results of one step, from which each chunk reads its own rows."""

    def __init__(self, log_totals: Floats):
        self._is_finite = list(map(math.isfinite, log_totals.tolist()))

    def read(self, start: int, end: int, given: SamplingInput, output: RunnerOutput) -> None:
        row = end - len(given.draft) - 1
        top = given.top_logprobs
        if given.keeps_logits:
            output.logits = self._logits(row)
        if not all(self._is_finite[start : row + 1]):
            raise FloatingPointError("the model's logits are not finite")
        for at, token_id in enumerate(given.prompt_targets, start):
            output.prompt_scores.append(self._score(at, token_id, top or 0))
        tokens = output.token_ids
        masks = given.masks
        while given.sampler:
            mask = masks[len(tokens)] if masks else None
            if mask is not None and not mask.any():
                raise ValueError("its grammar allows no token")
            tokens.append(self._token(row, given.sampler, mask, tokens))
            if top is not None:
                output.scores.append(self._score(row, tokens[-1], top))
            row += 1
            is_right = row < end and tokens[-1] == given.draft[len(tokens) - 1]
            if not (is_right and self._is_finite[row]) or (masks and len(tokens) == len(masks)):
                return

    @abstractmethod
    def _logits(self, row: int) -> Floats: ...

    @abstractmethod
    def _token(self, row: int, sampler: Sampler, mask: Mask | None, ahead: list[int]) -> int: ...

    @abstractmethod
    def _score(self, row: int, token_id: int, top: int) -> TokenScore: ...


class _HostRows(_Rows):
    """Logits, each row of which is sampled only if it is read."""

    def __init__(self, logits: Logits):
        super().__init__(logits.log_totals)
        self._values = logits.values
        self._log_totals = logits.log_totals
        self._best: list[int] = logits.best.tolist()

    def _logits(self, row: int) -> Floats:
        return np.array(self._values[row])

    def _token(self, row: int, sampler: Sampler, mask: Mask | None, ahead: list[int]) -> int:
        return sampler.sample(self._values[row], mask, ahead, self._best[row])

    def _score(self, row: int, token_id: int, top: int) -> TokenScore:
        return score(self._values[row], self._log_totals[row], token_id, top)


class _DeviceRows(_Rows):
    """What a device has sampled."""

    def __init__(self, samples: Samples, device: AsyncRunner):
        super().__init__(samples.log_totals)
        self._samples = samples
        self._tokens: list[int] = samples.tokens.tolist()
        self._device = device

    def _logits(self, row: int) -> Floats:
        return self._device.logits(row)

    def _token(self, row: int, sampler: Sampler, mask: Mask | None, ahead: list[int]) -> int:
        return self._tokens[row]

    def _score(self, row: int, token_id: int, top: int) -> TokenScore:
        samples = self._samples
        top = min(top, self._device.vocab_size)
        token_ids = samples.alternative_ids[row, :top].tolist()
        logprobs = samples.alternative_logprobs[row, :top].tolist()
        alternatives = list(zip(token_ids, logprobs, strict=True))
        return TokenScore(token_id, float(samples.logprobs[row]), alternatives)
