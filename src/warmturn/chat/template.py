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
from warmturn.chat.effort import fit_effort
from warmturn.chat.escaping import Escaper
from warmturn.chat.fitting import RESULT_TAGS, fit, for_template
from warmturn.chat.harmony.fitting import EMPTY_ANALYSIS
from warmturn.chat.harmony.markup import CALL, HARMONY
from warmturn.chat.parts import find_parts
from warmturn.chat.tokenizer import Tokenizer
from warmturn.chat.traits import probe
from warmturn.dialogue import SYSTEM_ROLES, Dialogue, Json, Message, Tool
from warmturn.errors import RequestError, SetupError
from warmturn.request import Blend, Prompt

MAX_BREAKPOINTS = 4


class ChatTemplate:
    """A model's chat template. It is probed once, so that dialogues can be fitted to what it
    takes."""

    def __init__(self, tokenizer: Tokenizer, override: str | None = None):
        """`override` is a template, or the path of one."""
        self._tokenizer = tokenizer
        self.override = None if override is None else read_template(os.fspath(override))
        own = tokenizer.pretrained.chat_template or ""  # there may be several, by name
        self._source = self.override or ("".join(own.values()) if isinstance(own, dict) else own)
        self._reserved = set(inspect.signature(tokenizer.pretrained.apply_chat_template).parameters)
        self._reserved.add("messages")
        self._check_usable()
        self._traits = probe(self._source, self._run)
        self.syntax = self._traits.syntax
        self.has_tools = self._traits.lists_tools
        self._is_harmony = self.syntax is HARMONY
        markup = self._source + self.syntax.markers(True) + "".join(RESULT_TAGS)
        self._escaper = Escaper(tokenizer.control_tokens(markup), self.syntax.reply_markers)
        # Early copies of gpt-oss do not list the end of a call among their ends of text.
        self.stop_ids = list(tokenizer.special_ids_in(CALL)) if self._is_harmony else []

    def text(self, dialogue: Dialogue) -> str:
        """Renders a dialogue as text, in the form that `Tokenizer.encode_prompt` takes."""
        return self._apply(dialogue, *self._fit(dialogue))

    def render(
        self, dialogue: Dialogue, encode: Callable[[str], tuple[list[int], list[int]]] | None = None
    ) -> Prompt:
        """Renders and tokenises a dialogue, and finds the message boundaries that are worth a
        checkpoint. `encode` stands in for the tokenizer's `encode_prompt`."""
        messages, tools = self._fit(dialogue)
        text = self._apply(dialogue, messages, tools)
        contents = [self._escaper.unescape(message.content).strip() for message in messages]
        prompt = Rendered(
            messages, contents, text, *(encode or self._tokenizer.encode_prompt)(text)
        )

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
            shown = markups is None or index in markups or contents[index] in text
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

    def blend(self, dialogue: Dialogue, share: float) -> Blend:
        """Finds the content parts of the prompt that `render` makes of a dialogue."""
        escaper = self._escaper
        messages = dialogue.messages
        # A system prompt does not move, so it is better cached as an exact prefix. So are the
        # tools, which many templates list after it. Without those, several parts may be documents.
        has_system = messages and messages[0].role in SYSTEM_ROLES
        if has_system and (dialogue.tools or not messages[0].part_starts):
            messages = messages[1:]
        contents = (
            escaper.unescape(escaper.escape_message(Message(message.role, part)).content)
            for message in messages
            for part in message.parts
        )
        return find_parts(share, contents, self.text(dialogue), self._tokenizer)

    def _fit(self, dialogue: Dialogue) -> tuple[list[Message], list[Json]]:
        if clash := self._reserved & dialogue.variables.keys():
            message = f"chat_template_kwargs cannot set {min(clash)}"
            raise RequestError(message, param="chat_template_kwargs")
        for each in dialogue.messages:  # before any work that grows with it
            self._tokenizer.refuse_if_too_long(each.content)
        return fit(dialogue, self._traits, self._escaper)

    def _check_usable(self) -> None:
        name = "the model's chat template" if self.override is None else "--chat-template"
        try:
            self._run([Message("user", "?")], [], {})
        except RequestError as error:
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise SetupError(f"{name} is not valid: {error.__cause__}") from error
        # Jinja would leave such a token out of every prompt, and say nothing.
        named = self._tokenizer.pretrained.special_tokens_map
        if not self._tokenizer.has_config:
            for token in ("bos_token", "eos_token"):
                if token in self._source and token not in named:
                    raise SetupError(f"{name} uses {token}, but there is no tokenizer_config.json")

    def _thinking(self, dialogue: Dialogue, text: str) -> bool | None:
        """Whether the reply begins inside its reasoning, or None if that is up to the model."""
        if self._is_harmony:  # the model writes the header of each message
            return False if dialogue.continue_final_message else None
        thought = self.syntax.thought
        ending = text[-64:].rstrip()
        if thought and ending.endswith(thought.opener):
            return True
        if (frame := self.syntax.frame) and ending.endswith(frame.opener):
            return False
        over = not thought or dialogue.continue_final_message or ending.endswith(thought.closer)
        return False if over else None

    def _breakpoints(self, dialogue: Dialogue, text: str) -> Iterator[tuple[int, Rank]]:
        """Yields the offsets in `text` of the client's cache breakpoints. Each is found by
        rendering a dialogue that differs there."""
        messages = dialogue.messages
        tools = dialogue.tools
        mark = MARK.format("")
        marks = [(index, at) for index, each in enumerate(messages) for at in each.breakpoints]
        for index, at in marks[-MAX_BREAKPOINTS:]:
            content = messages[index].content
            before = content[:at].rstrip()
            marked = replace(messages[index], content=before + mark + content[len(before) :])
            other = replace(dialogue, messages=(*messages[:index], marked, *messages[index + 1 :]))
            # Agents move the last one on with every turn, and it would outlast its use as a fork.
            moves = (index, at) == (len(messages) - 1, len(content))
            offset = self._apply(other, *self._fit(other)).find(mark)
            yield offset, Rank.MESSAGE if moves else Rank.FORK
        ends = [index + 1 for index, tool in enumerate(tools) if tool.breakpoint]
        for end in ends[::-1][: max(0, MAX_BREAKPOINTS - len(marks))]:
            other = replace(dialogue, tools=(*tools[:end], Tool(mark)))
            yield (
                len(commonprefix([text, self._apply(other, *self._fit(other))])),
                Rank.FORK,
            )

    def _apply(self, options: Dialogue, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        """Renders fitted messages and tools, with the rest of a dialogue's options."""
        variables = fit_effort(self._escaper.escape(options.variables), self._traits.efforts)
        if self._traits.has_thinking_switch and "enable_thinking" in variables:
            variables.setdefault("thinking", variables["enable_thinking"])
        opens = options.add_generation_prompt
        continues = options.continue_final_message
        text = self._escaper.unescape(self._run(messages, tools, variables, opens, continues))
        skips_analysis = self._is_harmony and opens and variables.get("enable_thinking") is False
        return text + EMPTY_ANALYSIS if skips_analysis else text

    def _run(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json],
        variables: Json,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """Runs the Jinja template itself."""
        if not self._source:
            raise RequestError("the model has no chat template; give one with --chat-template")
        try:
            return str(
                self._tokenizer.pretrained.apply_chat_template(
                    [for_template(message) for message in messages],
                    tools=list(tools) or None,
                    chat_template=self.override,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    tokenize=False,
                    **variables,
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            message = f"the chat template refused the messages: {str(error)[:1000]}"
            raise RequestError(message, param="messages") from error


def read_template(template: str) -> str:
    """The text of a template that is given as itself, or as the path of its file."""
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read --chat-template: {error}") from error
