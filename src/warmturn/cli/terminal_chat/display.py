"""Prints replies and their cache reports. A server's text is never obeyed by the terminal."""

import re
import sys
from collections.abc import Iterator

from rich.console import Console

from warmturn.cli.terminal_chat.client import ChatTurn

# Control codes other than tabs and line ends, and overrides of the text's direction.
_CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ORDINARY_CAUSES = {"new", "last_token"}


class ChatDisplay:
    """Writes to standard output, with styles only on a terminal."""

    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._is_mid_line = False
        self._is_reasoning = False

    def piece(self, reasoning: str, text: str) -> None:
        """Prints more of a reply. Its reasoning is dim, and has a paragraph of its own."""
        if reasoning:
            self._write(reasoning if self._is_reasoning else f"(thinking) {reasoning}", "dim")
            self._is_reasoning = True
        if text:
            if self._is_reasoning:
                self.line()
            self._write(text)

    def line(self, text: str = "", style: str | None = None) -> None:
        """Ends any reply, and prints a line."""
        self._write("\n" * self._is_mid_line + text + "\n", style)
        self._is_reasoning = False

    def report(self, turn: ChatTurn) -> None:
        """Prints what a turn reused, and why it computed the rest."""
        self.line(f"[{'; '.join(_findings(turn))}]", "green" if turn.cached_tokens else "yellow")
        if (turn.cache_report or {}).get("computed", {}).keys() - _ORDINARY_CAUSES:
            self.line(f"`warmturn explain {turn.id}` says why tokens were recomputed.", "dim")
        if turn.finish_reason == "length":
            self.line("The reply was cut off by --max-tokens or by the context's length.", "dim")
        self.line()

    def _write(self, text: str, style: str | None = None) -> None:
        text = _CONTROL_CODES.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
        encoding = sys.stdout.encoding
        self._console.out(text.encode(encoding, "replace").decode(encoding), style=style, end="")
        self._is_mid_line = not text.endswith("\n")


def _findings(turn: ChatTurn) -> Iterator[str]:
    report = turn.cache_report or {}
    if turn.prompt_tokens and turn.cached_tokens is not None:
        tiers = [f"{count:,} from {tier}" for tier, count in report.get("reused", {}).items()]
        load = [f"loaded in {report['load_ms']:,.0f} ms"] if report.get("load_ms") else []
        where = f" ({', '.join(tiers + load)})" if tiers else ""
        yield f"reused {turn.cached_tokens:,} of {turn.prompt_tokens:,} prompt tokens{where}"
    else:
        yield "the server does not report cached tokens"
    if computed := report.get("computed"):
        yield "computed " + ", ".join(f"{count:,} {cause}" for cause, count in computed.items())
    if turn.first_token_s is not None:
        yield f"first token in {turn.first_token_s * 1000:,.0f} ms"
