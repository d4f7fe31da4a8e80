"""A prompt's tokens: the replicas' own if the router has their tokenizer, or else an estimate."""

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
    def chat(self, dialogue: Dialogue, salt: str | None) -> tuple[Ids, int]:
        """With how many of them only open the reply."""
        prompt = estimate.prompt(dialogue)
        return np.asarray(prompt.token_ids, np.int32), prompt.generation_tokens

    def text(self, text: str, add_special_tokens: bool, salt: str | None) -> Ids:
        return estimate.text(text)

    def prompt(self, dialogue: Dialogue, salt: str | None) -> Prompt:
        """With the places of its messages, which take longer to find."""
        return estimate.prompt(dialogue)

    def decode(self, ids: Ids) -> str:
        return ids.tobytes().decode(errors="ignore").replace("\0", "")


class ExactRenderer:
    def __init__(self, source: Path | Files, template: str | None, size_bytes: int):
        self._tokenizer = tokenizer = Tokenizer(source)
        self._template = ChatTemplate(tokenizer, template)
        self._pieces = TokenizerCache(tokenizer.encode_prompt, size_bytes)
        plain, framed = tokenizer.encode("a", False), tokenizer.encode("a")
        at = framed.index(plain[0]) if plain else len(framed)
        self._frame = [np.array(ids, np.int32) for ids in (framed[:at], framed[at + len(plain) :])]
        self._openings: dict[str, int] = {}  # by the template's options

    @classmethod
    def of_replica(cls, body: Mapping[str, Any], template: str | None, size_bytes: int) -> Self:
        """Takes what its `/tokenizer` gave."""
        files = dict(body["files"])
        if body["chat_template"] is not None:
            files = with_only_template(files, body["chat_template"])
        return cls(files, template, size_bytes)

    def chat(self, dialogue: Dialogue, salt: str | None) -> tuple[Ids, int]:
        return self.text(self._template.text(dialogue), False, salt), self._opening(dialogue)

    def text(self, text: str, add_special_tokens: bool, salt: str | None) -> Ids:
        if len(text) > _LONGEST_CHARACTERS:
            raise RequestError("the prompt is longer than any model's context")
        ids, (before, after) = self._pieces.ids(text, salt), self._frame
        return np.concatenate([before, ids, after]) if add_special_tokens else ids

    def prompt(self, dialogue: Dialogue, salt: str | None) -> Prompt:
        return self._template.render(dialogue, lambda text: self._pieces.with_ends(text, salt))

    def decode(self, ids: Ids) -> str:
        return self._tokenizer.decode(ids.tolist())

    def _opening(self, dialogue: Dialogue) -> int:
        if not dialogue.add_generation_prompt:
            return 0
        if (tokens := self._openings.get(key := repr(dialogue.variables))) is None:
            question = replace(dialogue, messages=(Message("user", "?"),), tools=())
            tokens = self._template.render(question).generation_tokens
            if len(self._openings) < _REMEMBERED_OPTIONS and len(key) < 1000:
                self._openings[key] = tokens
        return tokens
