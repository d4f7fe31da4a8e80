"""Renders messages with the chat template."""

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from warmturn.cache.checkpoint import Rank, add_offer
from warmturn.chat.boundaries import Message, Rendered, find_boundaries, markup_before
from warmturn.chat.tokenizer import Tokenizer
from warmturn.errors import RequestError, SetupError
from warmturn.request import Prompt


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None = None):
        """`override` is a template, or the path of one."""
        self._tokenizer = tokenizer
        self._template = None if override is None else _read(os.fspath(override))
        self._source = str(self._template or tokenizer.pretrained.chat_template or "")
        self._reserved = set(inspect.signature(tokenizer.pretrained.apply_chat_template).parameters)
        self._reserved.add("messages")
        if self._template is not None:
            try:
                self._render({}, [{"role": "user", "content": "?"}], True)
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
        render = partial(self._render, variables)
        messages = [self._plain(message, index) for index, message in enumerate(messages)]
        text = render(messages, add_generation_prompt, continue_final_message)
        prompt = Rendered(messages, text, *self._tokenizer.encode_with_ends(text, False))

        markups: dict[int, str] = {}
        boundaries: dict[int, Rank] = {}
        with suppress(RequestError):  # it refused a probe; a missing boundary costs only time
            markups = markup_before(messages, render)
            for position, rank in find_boundaries(prompt, markups, render, self._tokenizer):
                add_offer(boundaries, position, rank)
        for index, each in enumerate(messages):
            # Templates pass over roles that they do not know. Some trim old replies on purpose.
            shown = index in markups or each["content"].strip() in text
            if markups and not shown and each["role"] != "assistant":
                where = f"messages[{index}]"
                message = f"the chat template would drop {where}, whose role is {each['role']!r}"
                raise RequestError(message, param=where)
        return Prompt(prompt.ids, boundaries)

    def _render(
        self,
        variables: Mapping[str, Any],
        messages: Sequence[Message],
        add_generation_prompt: bool,
        continue_final_message: bool = False,
    ) -> str:
        if not self._source:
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

    def _plain(self, message: Message, index: int) -> Message:
        """The message with its content as one string, and no null fields."""
        where = f"messages[{index}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"{where} must be an object with a role", param=where)
        plain = {key: value for key, value in message.items() if value is not None}
        plain["content"] = _text(plain.get("content", ""), where)
        if plain["role"] == "developer" and "developer" not in self._source:
            plain["role"] = "system"
        return plain


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where}.content must be text or a list of text parts", param=where)
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise RequestError(f"{where} has a {kind} part; only text is served", param=where)
    return "\n".join(part["text"] for part in content)


def _read(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read --chat-template: {error}") from error
