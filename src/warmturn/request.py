"""The one request that every API is translated to, and the output that it yields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np

from warmturn.cache.checkpoint import Offers
from warmturn.cache.report import Report
from warmturn.cache.tree import Ids
from warmturn.dialogue import Call, Dialogue, Form
from warmturn.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20

FinishReason = Literal["stop", "length"]

# The type and the closed range of each numeric option.
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, MAX_CHOICES),
    "max_tokens": (Integral, 0, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 100),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, math.inf),
    "min_p": (Real, 0, 1),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to generate. An option left as None takes the model's default."""

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to list beside each token's own

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Takes None for any option to mean its default."""
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            if getattr(self, name) is not None:
                _check_number(name, getattr(self, name), *bounds)
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, Real, -100, 100)
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise RequestError("each stop string must be text, and not empty", param="stop")


def _check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "a whole number" if kind is Integral else "a number"
        span = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise RequestError(f"{name} must be {noun} {span}, not {value!r}", param=name)


def token_array(ids: Sequence[int], vocab_size: int, param: str) -> Ids:
    """The ids as an array, once each is known to be in the vocabulary."""
    array = np.asarray(ids)
    if array.size and (array.ndim != 1 or array.dtype.kind not in "iu"):
        raise RequestError(f"{param} must be token ids from 0 to {vocab_size - 1}", param=param)
    outside = array[(array < 0) | (array >= vocab_size)]
    if outside.size:
        message = f"token id {outside[0]} in {param} is outside the vocabulary of {vocab_size}"
        raise RequestError(message, param=param)
    return array.astype(np.int32)


@dataclass(frozen=True)
class Extent:
    """Where a message lies among a prompt's tokens."""

    origin: int
    start: int  # of its header
    content: range


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, and where its messages lie among them."""

    token_ids: Sequence[int]
    boundaries: Offers = field(default_factory=dict)  # between messages
    extents: Sequence[Extent] = ()
    generation_tokens: int = 0  # at its end, which open the reply
    thinking: bool | None = (
        False  # whether the reply begins as reasoning; None if the model decides
    )
    dialogue: Dialogue | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Hint:
    """A client's word on when its conversation will be back."""

    return_in_s: float  # infinite if the conversation is finished


@dataclass(frozen=True)
class ContentPart:
    """A text part of a message, whose KV CacheBlend can reuse at any position."""

    positions: range  # of its tokens in the prompt
    lead: tuple[int, ...]  # the tokens that stand before those when it is computed by itself


@dataclass(frozen=True)
class Blend:
    """What a request with `cache_blend` asks for."""

    share: float  # of the parts' tokens, which are recomputed
    parts: tuple[ContentPart, ...]  # in order
    end: int  # from this position on, every token is computed in place


@dataclass(frozen=True)
class Request:
    """One prompt, with how to generate from it and how to cache it."""

    prompt: Prompt
    sampling: Sampling
    cache_salt: str | None = None
    score_prompt: bool = False  # give the prompt's own log-probabilities too
    form: Form | None = None  # without one, the reply is not read for reasoning or calls
    id: str = ""
    client_request_id: str | None = None  # from `X-Request-Id`
    conversation: str | None = None  # the client's name for it
    hint: Hint | None = None
    blend: Blend | None = None


@dataclass(frozen=True, slots=True)
class TokenScore:
    """A token's log-probability under the model, before any sampling option is applied."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first


@dataclass(frozen=True, slots=True)
class CallDelta:
    """More of a tool call. If the call turns out malformed or is cut off, its arguments never
    become valid JSON, and it never appears among an output's `calls`."""

    index: int  # among the calls that the reply has begun
    id: str
    name: str
    arguments: str
    is_first: bool


@dataclass(slots=True)
class Output:
    """What one choice has gained since its last output."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)  # from its second token on
    finish_reason: FinishReason | None = None
    report: Report | None = None
    reasoning: str = ""
    reasoning_tokens: int = 0
    call_deltas: list[CallDelta] = field(default_factory=list)  # at most one for each call
    calls: list[Call] = field(default_factory=list)  # that those have completed
    stop_string: str | None = None  # it comes with the finish reason

    def completed_by(self, delta: CallDelta) -> Call | None:
        return next((call for call in self.calls if call.id == delta.id), None)

    def add_call_delta(self, delta: CallDelta) -> None:
        if self.call_deltas and self.call_deltas[-1].index == delta.index:
            last = self.call_deltas.pop()
            delta = replace(last, arguments=last.arguments + delta.arguments)
        self.call_deltas.append(delta)

    def extend(self, more: "Output") -> None:
        self.text += more.text
        self.token_ids += more.token_ids
        self.scores += more.scores
        self.prompt_scores += more.prompt_scores
        self.reasoning += more.reasoning
        self.reasoning_tokens += more.reasoning_tokens
        for delta in more.call_deltas:
            self.add_call_delta(delta)
        self.calls += more.calls
        self.finish_reason, self.stop_string = more.finish_reason, more.stop_string
        self.report = more.report
