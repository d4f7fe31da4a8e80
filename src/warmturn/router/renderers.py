"""Renders prompts to token ids: exactly with the replicas' tokenizer, or else by an estimate."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from warmturn.cache.tree import Ids
from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.chat.tokenizer_files import Files, with_only_template
from warmturn.dialogue import Dialogue, Message
from warmturn.errors import RequestError
from warmturn.request import Prompt
from warmturn.router.tokenizer_cache import TokenizerCache
from warmturn.workload import estimate

_LONGEST_CHARACTERS = 1 << 23
_REMEMBERED_OPTIONS = 64


class EstimatingRenderer:
    """Stands in for a tokenizer that the router lacks. A few bytes of text make one token."""

    def chat(self, dialogue: Dialogue, salt: str | None) -> tuple[Ids, int]:
        """Returns the token ids, and how many of them are the generation prompt."""
        prompt = estimate.prompt(dialogue)
        return np.asarray(prompt.token_ids, np.int32), prompt.generation_tokens

    def text(self, text: str, add_special_tokens: bool, salt: str | None) -> Ids:
        return estimate.text(text)

    def prompt(self, dialogue: Dialogue, salt: str | None) -> Prompt:
        """Like `chat`, but also finds the positions of the messages, which takes longer."""
        return estimate.prompt(dialogue)

    def decode(self, ids: Ids) -> str:
        return ids.tobytes().decode(errors="ignore").replace("\0", "")


class ExactRenderer:
    """Renders with the replicas' own tokenizer and chat template."""

    def __init__(self, source: Path | Files, template: str | None, size_bytes: int):
        tokenizer = Tokenizer(source)
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, template)
        self._cache = TokenizerCache(tokenizer.encode_prompt, size_bytes)
        plain = tokenizer.encode("a", False)
        framed = tokenizer.encode("a")
        at = framed.index(plain[0]) if plain else len(framed)
        self._frame = [np.array(ids, np.int32) for ids in (framed[:at], framed[at + len(plain) :])]
        self._openings: dict[str, int] = {}  # by the template's options

    @classmethod
    def of_replica(cls, body: Mapping[str, Any], template: str | None, size_bytes: int) -> Self:
        """Makes one from a response of `/tokenizer`."""
        files = dict(body["files"])
        if body["chat_template"] is not None:
            files = with_only_template(files, body["chat_template"])
        return cls(files, template, size_bytes)

    def chat(self, dialogue: Dialogue, salt: str | None) -> tuple[Ids, int]:
        return self.text(self._template.text(dialogue), False, salt), self._opening(dialogue)

    def text(self, text: str, add_special_tokens: bool, salt: str | None) -> Ids:
        if len(text) > _LONGEST_CHARACTERS:
            raise RequestError("the prompt is longer than any model's context")
        ids = self._cache.ids(text, salt)
        (before, after) = self._frame
        return np.concatenate([before, ids, after]) if add_special_tokens else ids

    def prompt(self, dialogue: Dialogue, salt: str | None) -> Prompt:
        return self._template.render(dialogue, lambda text: self._cache.with_ends(text, salt))

    def decode(self, ids: Ids) -> str:
        return self._tokenizer.decode(ids.tolist())

    def _opening(self, dialogue: Dialogue) -> int:
        """Counts the tokens of the generation prompt."""
        if not dialogue.add_generation_prompt:
            return 0
        if (tokens := self._openings.get(key := repr(dialogue.variables))) is None:
            question = replace(dialogue, messages=(Message("user", "?"),), tools=())
            tokens = self._template.render(question).generation_tokens
            if len(self._openings) < _REMEMBERED_OPTIONS and len(key) < 1000:
                self._openings[key] = tokens
        return tokens
