"""What is known of a turn once it is over, from which a policy can tell when the next will come."""

from typing import Literal, NamedTuple

Stop = Literal["tool", "stop", "length", "abort", "unknown"]


class Ending(NamedTuple):
    """How a reply ended. A tool call, for example, means that the next turn is coming soon."""

    stop: Stop = "unknown"
    has_text: bool = False  # beside its reasoning and its calls
    reply_tokens: int = 0
