"""One choice of a request: it turns its sequence's logits into output, and says when to stop."""

import math
from dataclasses import dataclass

import numpy as np

from warmturn.cache.ending import Ending, Stop
from warmturn.cache.report import Report
from warmturn.cache.tree import Ids
from warmturn.chat.constraint import Constraint
from warmturn.chat.formats import Syntax
from warmturn.chat.reader import Reader
from warmturn.chat.text import StopStrings, TextStream
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine.sampler import Sampler, score
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import Floats
from warmturn.request import Output, Request, TokenScore


@dataclass(frozen=True)
class AcceptedRequest:
    """A request that has been checked, with the model's defaults filled in."""

    request: Request
    prompt: Ids
    max_tokens: int
    stop_ids: frozenset[int]
    suppressed_ids: list[int]
    constraint: Constraint | None = None  # that each choice forks
    dialogue_bytes: int = 0  # of memory, measured off the engine's thread
    failed_until: int = 0  # a prefill worker was to have computed that much
    prefill_report: Report | None = None  # a prefill worker's, of all but the prompt's last token


class Choice:
    def __init__(self, accepted: AcceptedRequest, index: int, tokenizer: Tokenizer, syntax: Syntax):
        request, prompt = accepted.request, accepted.prompt
        self._accepted, self._index, self._sampling = accepted, index, request.sampling
        self._sampler = Sampler(
            request.sampling, index, prompt, accepted.stop_ids, accepted.suppressed_ids
        )
        form, thinking = request.form, request.prompt.thinking
        markers = syntax.markers(bool(form.tools)) if form else ""
        self._text = TextStream(tokenizer, request.sampling, request.prompt.token_ids, markers)
        self._stops = StopStrings(request.sampling)
        self._reader = Reader(syntax, form, thinking, self._stops) if form and markers else None
        self._constraint = accepted.constraint and accepted.constraint.fork()
        self.reply = Output(index)  # so far
        self.last_token_s: float | None = None
        self._prompt_scores: list[TokenScore] = []
        self.sequence = Sequence(
            prompt,
            len(prompt) + accepted.max_tokens,
            request.cache_salt,
            request.prompt.boundaries,
            request.score_prompt,
        )
        self.sequence.failed_until = accepted.failed_until

    @property
    def ending(self) -> Ending:
        reply = self.reply
        stop: Stop = "tool" if reply.calls else reply.finish_reason or "abort"
        return Ending(stop, bool(reply.text), len(reply.token_ids))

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

        output = Output(self._index, prompt_scores=self._prompt_scores, report=sequence.report)
        self._prompt_scores = []
        stops = self._accepted.max_tokens and self._generate(output, logits[-1], log_totals[-1])
        if stops or sequence.length == sequence.max_length:
            output.text += self._text.flush()
            output.finish_reason = "stop" if stops else "length"
        self._read(output)
        self.reply.extend(output)
        return output

    def _read(self, output: Output) -> None:
        """Finds any reasoning, calls and stop string in the output's text."""
        stops = self._stops
        stops.are_active = self._sampler.generated >= self._sampling.min_tokens
        stops.may_have_begun = False
        if self._reader:
            self._reader.read(output)
        else:
            output.text = stops.filter(output.text) + (
                stops.flush() if output.finish_reason else ""
            )
        self.sequence.may_end_here = stops.may_have_begun and not output.finish_reason
        if stops.found:
            output.stop_string, output.finish_reason = stops.found, "stop"

    def _generate(self, output: Output, logits: Floats, log_total: np.float32) -> bool:
        """Adds a token to the output, and returns whether that ends the reply."""
        accepted, sampling, allowed = self._accepted, self._sampling, None
        if self._constraint:
            # Reasoning must leave room for the answer that has been demanded.
            late = 2 * self._sampler.generated >= accepted.max_tokens
            thinking = bool(self._reader and self._reader.is_thinking)
            allowed = self._constraint.allowed(accepted.stop_ids, ends_thought=late and thinking)
        token_id = self._sampler.sample(logits, allowed)
        self.sequence.append(token_id)
        output.token_ids.append(token_id)
        if sampling.logprobs is not None:
            output.scores.append(score(logits, log_total, token_id, sampling.logprobs))
        if token_id in accepted.stop_ids:
            if sampling.include_stop_str_in_output:
                output.text = self._text.push(token_id)
            return True
        output.text = self._text.push(token_id)
        if self._constraint:
            self._constraint.take(token_id)
        return bool(self._constraint and self._constraint.is_complete)
