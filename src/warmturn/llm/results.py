"""What the Python API returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One whole reply."""

    text: str
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as in chat completions
    token_ids: list[int]
    logprobs: list[float]  # of each token in `token_ids`
    finish_reason: str
    prompt_token_ids: list[int]
    cached_tokens: int
    cache_report: dict[str, Any]

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to add to the conversation for its next turn."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        said = {name: part for name, part in parts.items() if part}
        return {"role": "assistant", "content": self.text} | said


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What a streamed reply has gained since the last `Delta`."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # Each comes whole, as soon as it is complete.
    token_ids: list[int]
    logprobs: list[float]
    cached_tokens: int
    cache_report: dict[str, Any]
    finish_reason: str | None = None  # Only the last has one.
    completion: Completion | None = None  # The last has the whole reply.
