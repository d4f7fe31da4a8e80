"""Turns messages into token ids: a model's own, or an estimate that needs no tokenizer."""

import json
from contextlib import suppress
from os.path import commonprefix
from typing import Any, Protocol

import numpy as np

from warmturn.cache.checkpoint import Offers
from warmturn.cache.tree import Ids
from warmturn.dialogue import Call, Dialogue, Json, Message, Tool
from warmturn.errors import SetupError
from warmturn.workload import estimate, shapes


class MessageEncoder(Protocol):
    """A way to turn messages into token ids. Its `notes` tell the user what is estimated."""

    notes: tuple[str, ...]

    def prompt(self, dialogue: Dialogue) -> tuple[Ids, Offers]: ...

    def reply(self, message: Message) -> Ids:
        """What the model would generate, with the token that ends its turn."""


def encoder_for(tokenizer: str | None) -> MessageEncoder:
    return _EstimatingEncoder() if tokenizer is None else _TokenizerEncoder(tokenizer)


class _EstimatingEncoder:
    """An encoder that needs no tokenizer: it makes ids from the bytes of the text."""

    notes: tuple[str, ...] = (
        f"Tokens are estimated at {estimate.TOKEN_BYTES} bytes each; "
        "--tokenizer counts them exactly.",
    )

    def prompt(self, dialogue: Dialogue) -> tuple[Ids, Offers]:
        prompt = estimate.prompt(dialogue)
        return np.asarray(prompt.token_ids, np.int32), prompt.boundaries

    def reply(self, message: Message) -> Ids:
        return estimate.reply(message)


class _TokenizerEncoder:
    """An encoder that uses a model's chat template and tokenizer, as the server does."""

    notes: tuple[str, ...] = ()

    def __init__(self, name: str):
        # These import transformers, which takes seconds.
        from warmturn.chat.template import ChatTemplate
        from warmturn.chat.tokenizer import Tokenizer
        from warmturn.model.source import tokenizer_folder

        self._tokenizer = Tokenizer(tokenizer_folder(name))
        if not self._tokenizer.pretrained.chat_template:
            raise SetupError(f"--tokenizer {name} has no chat template")
        self._template = ChatTemplate(self._tokenizer)
        self._question = Message("user", "?")
        self._asked = list(self._template.render(Dialogue((self._question,))).token_ids)

    def prompt(self, dialogue: Dialogue) -> tuple[Ids, Offers]:
        prompt = self._template.render(dialogue)
        return np.array(prompt.token_ids, np.int32), prompt.boundaries

    def reply(self, message: Message) -> Ids:
        answered = Dialogue((self._question, message), add_generation_prompt=False)
        ids = list(self._template.render(answered).token_ids)
        ids = ids[len(commonprefix([self._asked, ids])) :]
        # The template may go on after the turn's last token, but the model would not.
        ends = [at for at, each in enumerate(ids, 1) if each in self._tokenizer.special_ids]
        return np.array(ids[: max(ends, default=None)], np.int32)


def read_message(given: Json, index: int) -> Message:
    """Converts a message that `shapes` has made. Images and files are left out."""
    calls = given.get("tool_calls") or []
    if "function_call" in given:
        calls = [given["function_call"]]
    if not isinstance(calls, list):
        raise ValueError(f'message {index} needs its "tool_calls" in a list')
    reasoning = given.get("reasoning_content") or given.get("reasoning")
    return Message(
        "tool" if given["role"] == "function" else given["role"],
        shapes.text_of(given),
        reasoning if isinstance(reasoning, str) else "",
        tuple(_call(each, f"a call in message {index}") for each in calls),
        str(given.get("tool_call_id", "")),
        index,
    )


def read_tool(given: Json) -> Tool:
    inner = _named(given, 'each of "tools"')
    return Tool(inner["name"], inner.get("description"), inner.get("parameters"))


def _call(given: Any, what: str) -> Call:
    inner = _named(given, what)
    arguments = inner.get("arguments") or inner.get("input") or {}
    parsed = arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            parsed = json.loads(arguments)
    parsed = parsed if isinstance(parsed, dict) else {"input": arguments}
    return Call(str(given.get("id") or ""), inner["name"], parsed)


def _named(given: Any, what: str) -> Json:
    """The part of a tool or a call that has its name, nested or not."""
    nested = [given.get("function"), given.get("custom")] if isinstance(given, dict) else []
    for each in [*nested, given]:
        if isinstance(each, dict) and isinstance(each.get("name"), str):
            return each
    raise ValueError(f'{what} needs a "name"')
