"""Reads the user's lines, and keeps the conversation."""

import asyncio
import secrets
import sys
from contextlib import suppress

from warmturn.cli.terminal_chat.client import ChatClient
from warmturn.cli.terminal_chat.display import ChatDisplay
from warmturn.dialogue import Json, well_formed
from warmturn.errors import SetupError

_PROMPT = "> "
_HELP = """\
/system TEXT  Change the system prompt, and see what that costs the next turn.
/retry        Send the last message again.
/new          Start another conversation.
/exit         Leave, as Ctrl-D does. Ctrl-C stops a reply."""


class ChatSession:
    """A chat in which each line of standard input is a message or a command.

    At a terminal, a turn that fails or is stopped is left out of the history and the chat goes on.
    With piped input it ends the command.
    """

    def __init__(self, client: ChatClient, model: str | None, system_prompt: str | None):
        self._client = client
        self._display = ChatDisplay()
        self._is_interactive = sys.stdin.isatty()
        self._models = asyncio.run(client.models())
        self._model = model or self._models[0]
        self._system_prompt = system_prompt
        self._start_conversation()

    def run(self) -> None:
        """Chats until the input ends."""
        if self._is_interactive:
            self._greet()
        while (line := self._read()) not in (None, "/exit", "/quit"):
            try:
                if line:
                    self._handle_line(line)
            except (SetupError, KeyboardInterrupt) as error:
                if not self._is_interactive:
                    raise
                cause = f"Failed: {error}" if isinstance(error, SetupError) else "Stopped."
                self._display.line(f"{cause}\nThat turn is left out, unless you /retry.\n", "red")

    def _greet(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` editing and history.
        self._display.line(f"Chatting with {self._model}. /help lists the commands.", "bold")
        if others := [name for name in self._models if name != self._model]:
            self._display.line(f"--model can also be {', '.join(others)}.", "dim")
        self._display.line("Send two messages: the second finds the first in the cache.\n", "dim")

    def _read(self) -> str | None:
        """Returns the next line, or None at the end. Piped lines are echoed."""
        if not self._is_interactive:
            data = sys.stdin.buffer.readline()
            if line := data.decode(sys.stdin.encoding, "replace").strip():
                self._display.line(_PROMPT + line, "bold")
            return line if data else None
        try:
            return input(_PROMPT).strip()
        except (EOFError, KeyboardInterrupt):
            self._display.line()
            return None

    def _handle_line(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command == "/system":
            self._system_prompt = rest.strip()
            self._display.line(f"The system prompt is {'changed' if rest else 'gone'}.\n", "dim")
        elif line == "/new":
            self._start_conversation()
            self._display.line("This is a new conversation.\n", "dim")
        elif line == "/retry" and self._last_sent:
            self._send(self._last_sent)
        elif line == "/retry":
            self._display.line("Nothing has been sent yet.\n", "dim")
        elif line.startswith("/") and line[1:].isalpha():
            self._display.line(_HELP + "\n", "dim")
        else:
            self._send([*self._history, {"role": "user", "content": well_formed(line)}])

    def _start_conversation(self) -> None:
        self._name = f"chat-{secrets.token_hex(4)}"
        self._history: list[Json] = []
        self._last_sent: list[Json] = []  # even if its turn failed

    def _send(self, history: list[Json]) -> None:
        self._last_sent = history
        system = {"role": "system", "content": well_formed(self._system_prompt or "")}
        messages = [system, *history] if self._system_prompt else history
        reply = self._client.reply(self._model, self._name, messages, self._display.piece)
        turn = asyncio.run(reply)
        self._history = [*history, turn.message]
        self._display.report(turn)
