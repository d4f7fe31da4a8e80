"""Turns the tokens of one of a request's `n` choices into its output, and says when it stops."""

from dataclasses import dataclass

from warmturn.cache.ending import Ending, Stop
from warmturn.cache.report import Report
from warmturn.cache.tree import Ids
from warmturn.chat.constraint import Constraint, Mask
from warmturn.chat.formats import Syntax
from warmturn.chat.reader import Reader
from warmturn.chat.text import StopStrings, TextStream
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine.model_runner import SamplingInput
from warmturn.engine.sampler import Sampler
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import Chunk
from warmturn.request import Output, Request, TokenScore


@dataclass(frozen=True)
class AcceptedRequest:
    """A request that has been checked, with the model's defaults filled in."""

    request: Request
    prompt: Ids
    max_tokens: int
    stop_ids: frozenset[int]
    suppressed_ids: list[int]
    constraint: Constraint | None = None  # Its grammar. Each choice takes a copy.
    dialogue_bytes: int = 0  # The memory of its messages, measured off the engine's thread.
    failed_until: int = 0  # A prefill worker should have computed this many tokens, but did not.
    prefill_report: Report | None = None  # A prefill worker's, for all but the prompt's last token.


class Choice:
    """One sequence with its sampler, its grammar, its detokenizer and its parser of tool calls."""

    def __init__(self, accepted: AcceptedRequest, index: int, tokenizer: Tokenizer, syntax: Syntax):
        request = accepted.request
        prompt = accepted.prompt
        sampling = request.sampling
        form = request.form
        markers = syntax.markers(bool(form.tools)) if form else ""
        self.sequence = Sequence(
            prompt,
            len(prompt) + accepted.max_tokens,
            request.cache_salt,
            request.prompt.boundaries,
            request.score_prompt,
        )
        self.sequence.load.failed_until = accepted.failed_until
        self.sequence.awaits_mask = bool(accepted.constraint and accepted.max_tokens)
        self.reply = Output(index)  # All of its outputs so far.
        self.last_token_s: float | None = None
        self._accepted = accepted
        self._sampling = sampling
        self._sampler = Sampler(sampling, index, prompt, accepted.stop_ids, accepted.suppressed_ids)
        self._plain_input = SamplingInput(self._sampler, sampling.logprobs)
        # How to sample while the last token is still on the device, unless a grammar or a penalty
        # needs that token.
        self.input_ahead = None
        if not (accepted.constraint or self._sampler.has_penalties):
            self.input_ahead = SamplingInput(self._sampler, sampling.logprobs, in_flight=[0])
        self._text = TextStream(tokenizer, sampling, request.prompt.token_ids, markers)
        self._stops = StopStrings(sampling)
        self._reader = None
        if form and markers:
            self._reader = Reader(syntax, form, request.prompt.thinking, self._stops)
        self._constraint = accepted.constraint and accepted.constraint.fork()
        self._masks: list[Mask] = []  # For its next token, and then for those after a draft.
        self._prompt_scores: list[TokenScore] = []

    @property
    def ending(self) -> Ending:
        reply = self.reply
        stop: Stop = "tool" if reply.calls else reply.finish_reason or "abort"
        return Ending(stop, bool(reply.text), len(reply.token_ids))

    @property
    def must_end_reasoning(self) -> bool:
        """Whether it is still reasoning, with half its tokens gone and a constrained answer due."""
        is_late = 2 * self._sampler.generated >= self._accepted.max_tokens
        return bool(self._constraint and is_late and self._reader and self._reader.is_thinking)

    def compute_mask(self) -> None:
        """Asks its grammar which tokens may come next. Raises `RequestError` if that fails."""
        assert self._constraint
        self._masks = [self._constraint.allowed(self._accepted.stop_ids, self.must_end_reasoning)]
        self.sequence.awaits_mask = False

    def compute_draft_masks(self, draft: list[int]) -> None:
        """Adds the mask that follows each drafted token, for as long as the grammar allows them."""
        assert self._constraint
        ahead = self._constraint.fork()
        stop_ids = self._accepted.stop_ids
        del self._masks[1:]
        try:
            for token_id in draft:
                if token_id in stop_ids or not self._masks[-1][token_id]:
                    return
                ahead.take(token_id)
                if ahead.is_complete:
                    return
                self._masks.append(ahead.allowed(stop_ids, ends_thought=False))
        except Exception:
            return  # If the reply does go that way, `compute_mask` will report it.

    def sampling_input(self, chunk: Chunk, draft: list[int]) -> SamplingInput:
        """Says what the model runner is to do with the logits of a chunk, before any draft."""
        sequence = self.sequence
        if sequence.is_decoding and not (draft or self._masks):
            return self._plain_input
        end = chunk.position + len(chunk.tokens)
        samples = end == sequence.length and self._accepted.max_tokens > 0
        return SamplingInput(
            self._sampler if samples else None,
            self._sampling.logprobs,
            sequence.slice(end - chunk.outputs + 1, min(end + 1, sequence.length)).tolist(),
            draft,
            self._masks,
        )

    def add_prompt_scores(self, scores: list[TokenScore]) -> None:
        self._prompt_scores += scores

    def append(self, token_id: int | None, score: TokenScore | None = None) -> Output:
        """Adds a sampled token, and returns the output that it makes. The token is None if the
        request asked for none."""
        sequence = self.sequence
        output = Output(self.reply.index, report=sequence.report)
        if self._prompt_scores:
            output.prompt_scores = self._prompt_scores
            self._prompt_scores = []
        if score:
            output.scores.append(score)
        stops = token_id is not None and self._add_token(output, token_id)
        if stops or sequence.length == sequence.max_length:
            output.text += self._text.flush()
            output.finish_reason = "stop" if stops else "length"
        if self._reader or self._sampling.stop:
            self._parse(output)
        self.reply.extend(output)
        return output

    def _add_token(self, output: Output, token_id: int) -> bool:
        """Returns whether the token ends the reply."""
        self.sequence.append(token_id)
        self._sampler.append(token_id)
        output.token_ids.append(token_id)
        is_stop = token_id in self._accepted.stop_ids
        if not is_stop or self._sampling.include_stop_str_in_output:
            output.text = self._text.push(token_id)
        if is_stop or not self._constraint:
            return is_stop
        self._constraint.take(token_id)
        self.sequence.awaits_mask = True
        return self._constraint.is_complete

    def _parse(self, output: Output) -> None:
        """Finds any reasoning, tool calls and stop string in the output's text."""
        stops = self._stops
        stops.are_active = self._sampler.generated >= self._sampling.min_tokens
        stops.may_have_begun = False
        if self._reader:
            self._reader.read(output)
        else:
            output.text = stops.filter(output.text)
            output.text += stops.flush() if output.finish_reason else ""
        self.sequence.may_end_here = stops.may_have_begun and not output.finish_reason
        if stops.found:
            output.stop_string = stops.found
            output.finish_reason = "stop"
