"""Puts what a parser finds in a reply into the outputs that go to the client."""

import json
import re
import uuid

from warmturn.chat.scanner import MalformedError
from warmturn.chat.text import StopStrings
from warmturn.dialogue import Call, Form, Tool
from warmturn.request import CallDelta, Output

SHORT_ID = re.compile("[0-9A-Za-z]{9}")  # The only kind that Mistral's templates take.


class OutputWriter:
    """Fills the current output. Stop strings apply to the text, and not to reasoning or calls.

    The APIs stream one block at a time. So text and reasoning that follow the beginning of a call
    are held, and come with the last output.
    """

    def __init__(self, form: Form, stops: StopStrings):
        self.form = form
        self.stops = stops
        self.output = Output(0)
        self.calls: list[Call] = []  # that are complete
        self.has_text = False
        self._calls_begun = 0
        self._held = Output(0)

    def text(self, text: str) -> None:
        self.has_text |= bool(text.strip())
        self._destination.text += self.stops.filter(text)

    def reasoning(self, text: str) -> None:
        self._destination.reasoning += text

    def call_delta(self, call_id: str, name: str, arguments: str, is_first: bool) -> None:
        if self._takes_calls:
            self._calls_begun += is_first
            delta = CallDelta(self._calls_begun - 1, call_id, name, arguments, is_first)
            self.output.add_call_delta(delta)

    def end_call(self, call: Call) -> None:
        """Follows the deltas that gave all of it."""
        if self._takes_calls:
            self.calls.append(call)
            self.output.calls.append(call)

    def whole_call(self, call: Call) -> None:
        self.call_delta(call.id, call.name, call.arguments_text, is_first=True)
        self.end_call(call)

    def finish(self) -> None:
        self.output.text += self._held.text + self.stops.flush()
        self.output.reasoning += self._held.reasoning

    @property
    def _destination(self) -> Output:
        return self._held if self._calls_begun else self.output

    @property
    def _takes_calls(self) -> bool:
        return not (self.stops.found or (self.form.one_call and self.calls))


class CallBuilder:
    """Takes calls from a format's parser, one after another. Given a writer, it streams them."""

    def __init__(self, form: Form, writer: OutputWriter | None = None):
        self.form = form
        self.calls: list[Call] = []
        self.name = ""  # of the call under way, once it is known
        self._writer = writer
        self._id = _new_id()
        self._pieces = ["{"]

    def begin(self, name: object, has_markers: bool = True) -> Tool:
        """Starts a call and returns its tool. An unknown name is passed on, so that the client can
        answer with an error. Raises `MalformedError` instead if the call has no tags around it, or
        if `tool_choice` excludes the name."""
        tool = next((tool for tool in self.form.tools if tool.name == name), None)
        is_allowed = tool or (has_markers and not self.form.exclusive)
        if self.name or not (is_allowed and name and isinstance(name, str)):
            raise MalformedError
        self.name = name
        if self._writer:
            self._writer.call_delta(self._id, name, "".join(self._pieces), is_first=True)
        return tool or Tool(name)

    def keep_id(self, own_id: str) -> None:
        """Ends the next call's id with the one that the model wrote, so that it comes back in the
        history. The rest stays random, since a model may repeat its ids."""
        if SHORT_ID.fullmatch(own_id):
            self._id = self._id[: -len(own_id)] + own_id

    def write(self, members: str) -> None:
        """Takes more of the arguments, as JSON without the outer braces."""
        self._pieces.append(members)
        if self._writer and self.name and members:
            self._writer.call_delta(self._id, self.name, members, is_first=False)

    def end(self) -> None:
        """Completes the call. The closing brace is streamed only now, so a client cannot mistake
        partial arguments for valid JSON and run them."""
        self.write("}")
        call = Call(self._id, self.name, json.loads("".join(self._pieces)))
        self.calls.append(call)
        if self._writer:
            self._writer.end_call(call)
        self.name = ""
        self._id = _new_id()
        self._pieces = ["{"]


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
