"""Keeps a reply within its form, by naming the tokens that may come next."""

import copy
from collections.abc import Collection
from functools import cached_property
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmturn.chat.formats import Syntax
from warmturn.chat.grammar import grammar
from warmturn.chat.leniency import enforceable
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Form
from warmturn.errors import RequestError

Mask = NDArray[np.bool_]

# The first lets an object have all its properties optional; llguidance panics past the second.
_LIMITS = LLParserLimits(max_items_in_row=5000, max_grammar_size=60_000)


class Constraint:
    """The state of one sequence within its grammar, which says what tokens may come next."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, end_of_thought: list[int]):
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._end_of_thought = end_of_thought

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._matcher = self._matcher.deep_copy()
        return forked

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def allowed(self, stop_ids: Collection[int], ends_thought: bool) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if self._matcher.is_accepting():
            mask[list(stop_ids)] = True
        elif ends_thought and self._end_of_thought and mask[self._end_of_thought[0]]:
            mask[:] = False
            mask[self._end_of_thought[0]] = True
            self._end_of_thought = self._end_of_thought[1:]
        return mask

    def take(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the schema cannot be followed: {_cause(self._matcher)}")


class Constraints:
    """Compiles the grammars of forced tool calls and output formats, for one model."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax, vocab_size: int):
        self._tokenizer = tokenizer
        self._syntax = syntax
        self._vocab_size = vocab_size

    def compile(self, form: Form, thinking: bool | None) -> Constraint | None:
        if not form.is_forced:
            return None
        matcher = self._checked_matcher(form)
        if matcher.is_error():
            form = enforceable(form, self._error)
            matcher = self._checked_matcher(form)
        if matcher.is_error():
            param = "tools" if form.must_call else "response_format"
            message = f"the schema in {param} cannot be followed: {_cause(matcher)}"
            raise RequestError(message, param=param)
        if thinking is not False:
            matcher = self._matcher(form, thinking)
        thought = self._syntax.thought
        closer = self._tokenizer.encode(thought.closer, False) if thought else []
        return Constraint(matcher, self._vocab_size, closer)

    def _error(self, form: Form) -> str | None:
        matcher = self._checked_matcher(form)
        return _cause(matcher) if matcher.is_error() else None

    def _checked_matcher(self, form: Form) -> LLMatcher:
        """Computing the first mask finds a schema that nothing can satisfy."""
        matcher = self._matcher(form, False)
        matcher.compute_bitmask()
        return matcher

    def _matcher(self, form: Form, thinking: bool | None) -> LLMatcher:
        source = LLMatcher.grammar_from_lark(grammar(form, self._syntax, thinking))
        return LLMatcher(self._vocabulary, source, log_level=0, limits=_LIMITS)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """Markers are text to it, special or not. Its end of text lies past the model's tokens,
        as each request has its own."""
        tokenizer = self._tokenizer
        size = self._vocab_size
        hidden = tokenizer.special_ids - tokenizer.special_ids_in(self._syntax.markers(True))
        tokens = [tokenizer.token_bytes(token_id) for token_id in range(size)]
        hidden = {i for i, data in enumerate(tokens) if i in hidden or not data} | {size}
        by_bytes = {data: i for i, data in enumerate(tokens) if i not in hidden}

        def encode(data: bytes) -> list[int]:
            ids = tokenizer.encode(data.decode(errors="replace"), False)
            if hidden.isdisjoint(ids) and b"".join(map(tokenizer.token_bytes, ids)) == data:
                return ids
            return [by_bytes[bytes([byte])] for byte in data]  # as when it adds a leading space

        spelled = [b"<%d>" % i if i in hidden else tokens[i] for i in range(size + 1)]
        vars(encode).update(
            tokens=spelled, eos_token_id=size, bos_token_id=None, special_token_ids=list(hidden)
        )
        return LLTokenizer(TokenizerWrapper(encode))


def _cause(matcher: LLMatcher) -> str:
    cause = matcher.get_error().partition("\n")[0][:500]
    return "no text satisfies it" if cause.startswith("NoExtension") else cause
