"""Renders a dialogue with the chat template."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

from jinja2 import TemplateSyntaxError

from warmturn.cache.checkpoint import Rank
from warmturn.chat.boundaries import MARK, Rendered, find_boundaries, markup_before
from warmturn.chat.fitting import fit, for_template, probe
from warmturn.chat.harmony.fitting import fit_effort
from warmturn.chat.harmony.markup import CALL, HARMONY
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Dialogue, Json, Message, Tool
from warmturn.errors import RequestError, SetupError
from warmturn.request import Prompt

MAX_BREAKPOINTS = 4


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None = None):
        """`override` is a template, or the path of one."""
        self._tokenizer = tokenizer
        self.override = None if override is None else _read(os.fspath(override))
        self._source = str(self.override or tokenizer.pretrained.chat_template or "")
        self._reserved = set(inspect.signature(tokenizer.pretrained.apply_chat_template).parameters)
        self._reserved.add("messages")
        self._is_harmony = False  # until the probe finds otherwise
        plain = Dialogue(())
        if self.override is not None:
            try:
                self._apply(plain, [Message("user", "?")], [])
            except RequestError as error:
                if isinstance(error.__cause__, TemplateSyntaxError):
                    raise SetupError(f"--chat-template is not valid: {error.__cause__}") from error
        self._traits = probe(self._source, lambda *given: self._apply(plain, *given))
        self.syntax, self.has_tools = self._traits.syntax, self._traits.tools
        self._is_harmony = self.syntax is HARMONY
        # Early copies of gpt-oss do not list the end of a call among their ends of text.
        self.stop_ids = list(tokenizer.special_ids_in(CALL)) if self._is_harmony else []

    def text(self, dialogue: Dialogue) -> str:
        return self._apply(dialogue, *self._fit(dialogue))

    def render(
        self, dialogue: Dialogue, encode: Callable[[str], tuple[list[int], list[int]]] | None = None
    ) -> Prompt:
        """`encode` stands in for the tokenizer's `encode_with_ends`."""
        messages, tools = self._fit(dialogue)
        text = self._apply(dialogue, messages, tools)
        encoded = encode(text) if encode else self._tokenizer.encode_with_ends(text, False)
        prompt = Rendered(messages, text, *encoded)

        def render(probed: Sequence[Message], opens: bool, listed: Sequence[Json] = ()) -> str:
            options = replace(dialogue, add_generation_prompt=opens, continue_final_message=False)
            return self._apply(options, probed, listed)

        markups: dict[int, str] | None = None
        with suppress(RequestError):  # it refused a probe; a missing boundary costs only time
            markups = markup_before(messages, lambda probed, opens: render(probed, opens, tools))
            find_boundaries(prompt, markups, render, self._tokenizer)
            for offset, rank in self._breakpoints(dialogue, text):
                prompt.offer(prompt.position(offset), rank)
        for index, each in enumerate(messages):
            # Templates pass over roles that they do not know. Some trim old replies on purpose.
            shown = markups is None or index in markups or each.content.strip() in text
            if not shown and each.role != "assistant":
                where = f"messages[{each.origin}]"
                message = f"the chat template would drop {where}, whose role is {each.role!r}"
                raise RequestError(message, param=where)
        return Prompt(
            prompt.ids,
            prompt.boundaries,
            prompt.extents,
            prompt.generation_tokens,
            self._thinking(dialogue, text),
            dialogue,
        )

    def _fit(self, dialogue: Dialogue) -> tuple[list[Message], list[Json]]:
        if clash := self._reserved & dialogue.variables.keys():
            message = f"chat_template_kwargs cannot set {min(clash)}"
            raise RequestError(message, param="chat_template_kwargs")
        return fit(dialogue, self._traits)

    def _thinking(self, dialogue: Dialogue, text: str) -> bool | None:
        if self._is_harmony:  # the model writes the header of each message
            return False if dialogue.continue_final_message else None
        thought, ending = self.syntax.thought, text[-64:].rstrip()
        if thought and ending.endswith(thought.opener):
            return True
        over = not thought or dialogue.continue_final_message or ending.endswith(thought.closer)
        return False if over else None

    def _breakpoints(self, dialogue: Dialogue, text: str) -> Iterator[tuple[int, Rank]]:
        """Offsets in the text, each found by rendering a dialogue that departs there."""
        messages, tools, mark = dialogue.messages, dialogue.tools, MARK.format("")
        marks = [(index, at) for index, each in enumerate(messages) for at in each.breakpoints]
        for index, at in marks[-MAX_BREAKPOINTS:]:
            content = messages[index].content
            before = content[:at].rstrip()
            marked = replace(messages[index], content=before + mark + content[len(before) :])
            other = replace(dialogue, messages=(*messages[:index], marked, *messages[index + 1 :]))
            # Agents move the last one on with every turn, and it would outlast its use as a fork.
            moves = (index, at) == (len(messages) - 1, len(content))
            offset = self._apply(other, *fit(other, self._traits)).find(mark)
            yield offset, Rank.MESSAGE if moves else Rank.FORK
        ends = [index + 1 for index, tool in enumerate(tools) if tool.breakpoint]
        for end in ends[::-1][: max(0, MAX_BREAKPOINTS - len(marks))]:
            other = replace(dialogue, tools=(*tools[:end], Tool(mark)))
            yield (
                len(commonprefix([text, self._apply(other, *fit(other, self._traits))])),
                Rank.FORK,
            )

    def _apply(self, options: Dialogue, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        if not self._source:
            raise RequestError("the model has no chat template; give one with --chat-template")
        variables, opening = options.variables, ""
        if self._is_harmony:
            variables, opening = fit_effort(variables)
        try:
            text = self._tokenizer.pretrained.apply_chat_template(
                [for_template(message) for message in messages],
                tools=list(tools) or None,
                chat_template=self.override,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            message = f"the chat template refused the messages: {error}"
            raise RequestError(message, param="messages") from error
        return str(text) + (opening if options.add_generation_prompt else "")


def _read(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read --chat-template: {error}") from error
