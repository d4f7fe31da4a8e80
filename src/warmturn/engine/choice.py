"""One choice of a request: it turns its sequence's logits into output, and says when to stop."""

import math
from dataclasses import dataclass

from warmturn.cache.tree import Ids
from warmturn.chat.text import TextStream
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine.sampler import Sampler, score
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import Floats
from warmturn.request import FinishReason, Output, Request, TokenScore


@dataclass(frozen=True)
class Accepted:
    """A request that has been checked, with the model's defaults filled in."""

    request: Request
    prompt: Ids
    max_tokens: int
    stop_ids: frozenset[int]


class Choice:
    def __init__(self, accepted: Accepted, index: int, tokenizer: Tokenizer):
        request, prompt = accepted.request, accepted.prompt
        self._accepted, self._index, self._sampling = accepted, index, request.sampling
        self._sampler = Sampler(request.sampling, index, prompt, accepted.stop_ids)
        self._text = TextStream(tokenizer, request.sampling, request.prompt.token_ids)
        self._prompt_scores: list[TokenScore] = []
        self.sequence = Sequence(
            prompt,
            len(prompt) + accepted.max_tokens,
            request.cache_salt,
            request.prompt.boundaries,
            request.score_prompt,
        )

    def accept(self, logits: Floats, log_totals: Floats) -> Output | None:
        """Takes the logits of the last tokens that its sequence has computed."""
        sequence, top = self.sequence, self._sampling.logprobs
        if not all(map(math.isfinite, log_totals)):
            raise FloatingPointError("the model's logits are not finite")
        following = sequence.tokens[sequence.computed - len(logits) + 1 : sequence.computed + 1]
        for row, token_id in enumerate(following.tolist()):
            self._prompt_scores.append(score(logits[row], log_totals[row], token_id, top or 0))
        if sequence.remaining:
            return None

        output = Output(self._index, prompt_scores=self._prompt_scores)
        self._prompt_scores = []
        if self._accepted.max_tokens:
            token_id = self._sampler.sample(logits[-1])
            sequence.append(token_id)
            output.token_ids.append(token_id)
            if top is not None:
                output.scores.append(score(logits[-1], log_totals[-1], token_id, top))
            if token_id in self._accepted.stop_ids:
                if self._sampling.include_stop_str_in_output:
                    output.text = self._text.push(token_id)
                return self._finish(output, "stop")
            may_stop = self._sampler.generated >= self._sampling.min_tokens
            output.text = self._text.push(token_id, may_stop)
            sequence.may_end_here = self._text.stop_may_begin
        if self._text.stopped or sequence.length == sequence.max_length:
            return self._finish(output, "length")
        return output

    def _finish(self, output: Output, reason: FinishReason) -> Output:
        output.text += self._text.flush()
        output.finish_reason = "stop" if self._text.stopped else reason
        output.report = self.sequence.report
        return output
