"""The record of one request that has ended, and who hears of it."""

from dataclasses import dataclass
from typing import Literal, Protocol

from warmturn.cache.report import Report

Outcome = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, kw_only=True)
class Change:
    """What made a prompt depart from an earlier one, at its report's `diverged_at`."""

    kind: Literal[
        "message",  # the client changed or inserted one
        "removal",  # of a message
        "tools",
        "tool_order",  # the same tools, listed in another order
        "options",  # of the template, such as `enable_thinking`
        "template",  # it renders the same messages otherwise, as when it drops reasoning
        "prompt",  # one without messages
    ]
    role: str | None = None  # of the message; of a removed one, only if that was "system"
    is_added: bool = False  # the message was inserted, and not edited
    is_guess: bool = False  # the earlier prompt may have been someone else's
    excerpts: tuple[str, str] | None = None  # the text around it then and now, if that is kept


@dataclass(frozen=True, kw_only=True)
class TurnRecord:
    """What is known of one prompt's turn once it has ended."""

    request_id: str  # the response's `id`; each prompt of one body has a turn with the same id
    client_request_id: str | None = None  # the client's own, from `X-Request-Id`
    conversation: int  # numbered by the server, and never shared between salts
    name: str | None  # that the client gave the conversation
    is_name_hidden: bool = False  # from a viewer who has another salt
    salt: str | None  # a secret: never shown
    model: str | None = None  # this and the next are set only by a router
    replica: str | None = None
    ended_at: float  # Unix time
    outcome: Outcome
    prompt_tokens: int
    output_tokens: int
    report: Report | None  # None if it never started
    change: Change | None = None
    rewritten_tokens: int = 0  # `new` ones that are the last reply, which came back different
    unseen_tokens: int = 0  # `new` ones that are history, of which the server knows no turn
    queue_s: float | None = None  # which a router does not know
    first_token_s: float | None = None  # this and the next are from its arrival at the engine
    total_s: float = 0.0


class Observer(Protocol):
    """Is told of turns and tokens on the engine's thread, so it must be quick."""

    def record(self, turn: TurnRecord) -> None:
        """Called before the client hears the end of its reply."""

    def token_gap(self, gap_s: float) -> None:
        """The time between two tokens of one reply."""
