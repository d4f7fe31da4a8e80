"""Runs a batch on the kernels and samples from its logits. Only an audit gets the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmturn.chat.constraint import Mask
from warmturn.engine.sampler import Sampler, score
from warmturn.kernels.step import Chunk, Floats, KernelRunner, Logits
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


@dataclass(slots=True)
class RunnerOutput:
    """The tokens of one chunk. All but the last are drafted tokens that proved right."""

    token_ids: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)  # For each token, if they were wanted.
    prompt_scores: list[TokenScore] = field(default_factory=list)
    logits: Floats | None = None
    error: Exception | None = None  # It concerns this chunk alone.


class ModelRunner:
    """Takes a batch with its sampling parameters, and returns tokens and log-probabilities.

    `submit` and `collect` are apart so that the engine can do its bookkeeping in between. Today's
    kernels finish within `submit`.
    """

    def __init__(self, kernels: KernelRunner):
        self.kernels = kernels
        self._submitted: tuple[list[Chunk], list[SamplingInput], Logits] | None = None

    def submit(self, chunks: list[Chunk], inputs: list[SamplingInput]) -> None:
        self._submitted = chunks, inputs, self.kernels.run(chunks)

    def collect(self) -> list[RunnerOutput]:
        """Returns an output for each chunk of the batch that was last submitted."""
        assert self._submitted
        chunks, inputs, logits = self._submitted
        self._submitted = None
        rows = _Rows(logits)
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
        """The model's last hidden state for each token of the batch, which an MTP head takes."""
        return self.kernels.hidden()


class _Rows:
    """The logits of one step, from which each chunk reads its own rows."""

    def __init__(self, logits: Logits):
        self._values = logits.values
        self._log_totals = logits.log_totals
        self._best: list[int] = logits.best.tolist()
        self._is_finite = list(map(math.isfinite, logits.log_totals.tolist()))

    def read(self, start: int, end: int, given: SamplingInput, output: RunnerOutput) -> None:
        row = end - len(given.draft) - 1
        top = given.top_logprobs
        if given.keeps_logits:
            output.logits = self._values[row].copy()
        if not all(self._is_finite[start : row + 1]):
            raise FloatingPointError("the model's logits are not finite")
        for at, token_id in enumerate(given.prompt_targets, start):
            output.prompt_scores.append(self._score(at, token_id, top or 0))
        tokens = output.token_ids
        masks = given.masks
        while given.sampler:
            mask = masks[len(tokens)] if masks else None
            tokens.append(given.sampler.sample(self._values[row], mask, tokens, self._best[row]))
            if top is not None:
                output.scores.append(self._score(row, tokens[-1], top))
            row += 1
            is_right = row < end and tokens[-1] == given.draft[len(tokens) - 1]
            if not (is_right and self._is_finite[row]) or (masks and len(tokens) == len(masks)):
                return

    def _score(self, row: int, token_id: int, top: int) -> TokenScore:
        return score(self._values[row], self._log_totals[row], token_id, top)
