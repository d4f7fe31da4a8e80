"""Renders messages with the chat template, and finds the boundaries between them."""

import inspect
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from warmturn.cache.checkpoint import Rank, add_offer
from warmturn.chat.tokenizer import Tokenizer
from warmturn.errors import RequestError, SetupError
from warmturn.request import Prompt

Message = Mapping[str, Any]

_MARK = "\ue000{}\ue001"  # stands in for a message's content; both are private-use characters
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_SYSTEM_ROLES = ("system", "developer")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None = None):
        """`override` is a template, or the path of one."""
        self._tokenizer = tokenizer
        self._template = _read(override) if override is not None else None
        self._reserved = set(inspect.signature(tokenizer.pretrained.apply_chat_template).parameters)
        self._reserved.add("messages")
        if self._template is not None:
            try:
                self._render([{"role": "user", "content": "?"}], {}, True)
            except RequestError as error:
                if isinstance(error.__cause__, TemplateSyntaxError):
                    raise SetupError(f"--chat-template is not valid: {error.__cause__}") from error

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> Prompt:
        variables = variables or {}
        if clash := self._reserved & variables.keys():
            message = f"chat_template_kwargs cannot set {min(clash)}"
            raise RequestError(message, param="chat_template_kwargs")
        messages = [_plain(message, index) for index, message in enumerate(messages)]
        text = self._render(messages, variables, add_generation_prompt, continue_final_message)
        ids, ends = self._tokenizer.encode_with_ends(text, add_special_tokens=False)
        boundaries: dict[int, Rank] = {}
        try:
            for position, rank in self._boundaries(messages, variables, text, ids, ends):
                add_offer(boundaries, position, rank)
        except RequestError:
            pass  # it refused a probe; a missing boundary costs only time
        return Prompt(ids, boundaries)

    def _render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool = False,
    ) -> str:
        if not (self._template or self._tokenizer.pretrained.chat_template):
            raise RequestError("the model has no chat template; give one with --chat-template")
        try:
            text = self._tokenizer.pretrained.apply_chat_template(
                [dict(message) for message in messages],
                chat_template=self._template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            message = f"the chat template refused the messages: {error}"
            raise RequestError(message, param="messages") from error
        return str(text)

    def _boundaries(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        text: str,
        ids: list[int],
        ends: list[int],
    ) -> Iterator[tuple[int, Rank]]:
        """The token positions at which another prompt with the same first messages would depart.

        A second rendering, with a mark for each content, shows the markup between the contents.
        """
        question = [{"role": "user", "content": _MARK.format(0)}]
        asked = self._render(question, variables, True)
        generation = asked[len(commonprefix([asked, self._render(question, variables, False)])) :]
        generation_ids = self._tokenizer.encode(generation, add_special_tokens=False)

        marked = [{**m, "content": _MARK.format(i)} for i, m in enumerate(messages)]
        pieces = _MARKS.split(self._render(marked, variables, False))
        cursor = 0
        after_system = next(
            (i for i, m in enumerate(messages) if m["role"] not in _SYSTEM_ROLES), 0
        )
        for markup, index in zip(pieces[:-1:2], map(int, pieces[1::2]), strict=True):
            found = text.find(markup, cursor)
            if found < 0 or index >= len(messages):
                continue
            cursor = found + len(markup)
            first, content = bisect_right(ends, found), bisect_right(ends, cursor)
            yield content, Rank.FORK if index == after_system > 0 else Rank.MESSAGE
            openers = [at for at in range(first, content) if ids[at : at + 1] == generation_ids[:1]]
            if openers and index:
                # Another role departs after the opening token, and a regenerate where the
                # generation prompt does.
                start, header = openers[-1], generation_ids[:-1]
                yield start + 1, Rank.MESSAGE
                shared = commonprefix([header, ids[start : start + len(header)]])
                yield start + len(shared), Rank.MESSAGE
            if text.startswith(body := messages[index]["content"].strip(), cursor):
                cursor += len(body)

        if generation and text.endswith(generation):
            start = len(text) - len(generation)
            yield bisect_right(ends, start), Rank.LAST_MESSAGE
            # Where the template will rewrite this turn, the next prompt departs there and
            # not at the end of the reply.
            later = [{"role": "assistant", "content": "."}, {"role": "user", "content": "."}]
            kept = commonprefix([asked, self._render(question + later, variables, False)])
            if len(kept) < len(asked):
                yield bisect_right(ends, len(text) - len(asked) + len(kept)), Rank.END


def _plain(message: Message, index: int) -> Message:
    """The message with its content as one string."""
    where = f"messages[{index}]"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", param=where)
    content = message.get("content")
    if isinstance(content, list):
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            if kind != "text" or not isinstance(part.get("text"), str):
                raise RequestError(
                    f"{where} has a part of type {kind}; only text is served", param=where
                )
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str | None):
        raise RequestError(f"{where}.content must be text or a list of text parts", param=where)
    return {key: value for key, value in message.items() if value is not None} | {
        "content": content or ""
    }


def _read(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read --chat-template: {error}") from error
