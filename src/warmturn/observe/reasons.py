"""Why tokens were computed, in plain words, and what to do about it.

A reason is a cause of the cache report, made finer where the remedies differ.
"""

from dataclasses import dataclass
from typing import Literal

from warmturn.observe.turn import TurnRecord

Group = Literal["needed", "changed", "missed"]
"""No cache could have had the tokens; the prompt changed under them; or the cache lost them."""

_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Reason:
    """The words for one reason why tokens were computed, and its remedy."""

    cause: str
    group: Group
    title: str
    what: str  # a format of `message`, `edit`, `removal` and `token`
    remedy: str | None = None
    least_tokens: int = 0  # that a turn must lose for the remedy to be worth giving


_REASONS = {
    "new": Reason(
        "new", "needed", "New tokens", "as far as the server knows, this part of the prompt is new"
    ),
    "unseen_history": Reason(
        "new",
        "needed",
        "Earlier turns not known",
        "this history was not in the cache, and the server cannot tell whether it changed, because "
        "it knows no earlier turn of the conversation, as after a restart",
        "if the server restarted, check that it has a --disk-dir or a --remote-cache, and that the "
        "system prompt and the tools are still the same",
    ),
    "last_token": Reason(
        "last_token",
        "needed",
        "Last token",
        "the whole prompt was cached, but its last token must run again to start the reply",
    ),
    "prompt_logprobs": Reason(
        "prompt_logprobs",
        "needed",
        "Prompt scored",
        "the prompt was cached, but echo with logprobs needs the logits of every token",
        "leave out echo unless the prompt's own log-probabilities are needed",
    ),
    "blend_recomputed": Reason(
        "blend_recomputed",
        "needed",
        "Recomputed by CacheBlend",
        "these tokens of cached parts changed most in their new place, and cache_blend asked for "
        "that share to be recomputed",
    ),
    "system_changed": Reason(
        "diverged",
        "changed",
        "System prompt changed",
        "{message} {edit} at token {token:,}",
        "move what changes, such as a time or an id, to the end of the conversation",
    ),
    "reply_changed": Reason(
        "diverged",
        "changed",
        "Earlier reply changed",
        "{message} {edit} at token {token:,}",
        "send replies back unchanged, with their reasoning and their tool calls",
    ),
    "message_changed": Reason(
        "diverged",
        "changed",
        "Message changed",
        "{message} {edit} at token {token:,}",
        "move what changes to the end; if you must trim old messages, trim many at a time",
    ),
    "removal_changed": Reason(
        "diverged",
        "changed",
        "Message removed",
        "{removal}, so the prompt differs from token {token:,}",
        "keep each message once it is sent; if you must trim old messages, trim many at a time",
    ),
    "tools_changed": Reason(
        "diverged",
        "changed",
        "Tools changed",
        "the tools changed, so the prompt differs from token {token:,}",
        "send the same tools on every turn, and steer the model with tool_choice",
    ),
    "tool_order_changed": Reason(
        "diverged",
        "changed",
        "Tools reordered",
        "the same tools came in another order, so the prompt differs from token {token:,}",
        "sort the tools by name",
    ),
    "options_changed": Reason(
        "diverged",
        "changed",
        "Template options changed",
        "the chat template's options changed, so the prompt differs from token {token:,}",
        "keep chat_template_kwargs and the reasoning effort the same throughout a conversation",
    ),
    "template_changed": Reason(
        "diverged",
        "changed",
        "Template rewrote history",
        "the chat template rendered {message} differently this time, from token {token:,}",
        "serve with a --chat-template that keeps earlier reasoning and prints no date",
    ),
    "prompt_changed": Reason(
        "diverged",
        "changed",
        "Prompt changed",
        "the prompt differs from an earlier one from token {token:,}",
        "move what changes to the end",
    ),
    "rewritten": Reason(
        "new",
        "changed",
        "Last reply came back different",
        "this prompt has the last reply as other tokens than the model wrote, because the client, "
        "the chat template or the tokenizer changed it",
        "send replies and their reasoning back unchanged, and serve with a --chat-template that "
        "keeps reasoning",
    ),
    "evicted": Reason(
        "evicted",
        "missed",
        "Evicted",
        "these tokens were computed before, but the cache no longer had them",
        "add a --host-cache or a --disk-dir, raise the tiers' sizes, or send cache_hints",
    ),
    "load_failed": Reason(
        "load_failed",
        "missed",
        "Load failed",
        "this history was stored, but it came back damaged, late or not at all",
        "look for the tier's fault in the server's log, and run warmturn cache verify",
    ),
    "cheaper_than_loading": Reason(
        "cheaper_than_loading",
        "missed",
        "Cheaper than loading",
        "this history was stored, but loading it was expected to be slower than recomputing",
        "add a --host-cache, or move the tier to a faster disk or link",
    ),
    "other_numerics": Reason(
        "other_numerics",
        "missed",
        "Stored by other kernels",
        "this history was stored by other kernels, whose results differ in their last bits",
        "if output need not be bit-identical to a cold run's, serve with --reuse-inexact",
    ),
    "no_room_to_blend": Reason(
        "no_room_to_blend",
        "missed",
        "No room to blend",
        "the KV cache had no room for a content part beside the prompt, so the part was computed "
        "in place",
        "raise --device-cache, or send fewer requests at once",
    ),
    "no_checkpoint": Reason(
        "no_checkpoint",
        "missed",
        "No checkpoint",
        "the full-attention KV of these tokens was cached, but not the sliding-window or recurrent "
        "state that the model also needs to resume there",
        "put a cache_control breakpoint where prompts begin to differ, or raise --device-cache if "
        "it is full",
        least_tokens=64,  # it is usual for prompts to share a template's first few
    ),
}

CAUSES = tuple(dict.fromkeys(reason.cause for reason in _REASONS.values()))

_REASONS |= {  # that no server of warmturn's gives by itself
    "other_replica": Reason(
        "other_replica",
        "missed",
        "Other replica",
        "another replica had this history, but the router chose this one to balance the load",
        "give the replicas a shared --remote-cache",
    ),
    "partial_block": Reason(
        "partial_block", "needed", "Partial block", "the server caches only whole blocks"
    ),
    "unreported": Reason(
        "unreported",
        "missed",
        "Not reported",
        "this history had been sent before, but the server did not say how much it reused",
        "start vLLM with --enable-prompt-tokens-details, and ask streams to include_usage",
    ),
}


def reason(name: str) -> Reason:
    """A cause that has no words of its own goes by its name."""
    return _REASONS.get(name) or Reason(name, "missed", name, f"the cache reported {name}")


def tokens_by_reason(turn: TurnRecord) -> dict[str, int]:
    """Sums to the turn's computed tokens."""
    tokens = dict(turn.report.computed) if turn.report else {}
    if diverged := tokens.pop("diverged", 0):
        tokens[_change(turn)] = diverged
    for name, most in ("rewritten", turn.rewritten_tokens), ("unseen_history", turn.unseen_tokens):
        if part := min(most, tokens.get("new", 0)):
            tokens |= {"new": tokens["new"] - part, name: part}
    return {name: count for name, count in tokens.items() if count}


def what_happened(name: str, turn: TurnRecord) -> str:
    """One reason's words, filled in for one turn."""
    at = turn.report.diverged_at if turn.report else None
    index = at.message if at else None
    role = turn.change.role if turn.change else None
    message = "a message" if index is None else f"message {index}"
    if role in _ROLES:  # any other is the client's own text
        message += f" ({role})"
    return reason(name).what.format(
        message=message,
        edit="was added" if turn.change and turn.change.is_added else "changed",
        removal=_removal(index, role),
        token=at.token if at else 0,
    )


def _removal(index: int | None, role: str | None) -> str:
    if index == 0:
        return f"the {'system prompt' if role else 'start of the conversation'} was removed"
    what = "a system message was" if role else "one or more messages were"
    return f"{what} removed" + ("" if index is None else f" after message {index - 1}")


def _change(turn: TurnRecord) -> str:
    kind, role = (turn.change.kind, turn.change.role) if turn.change else ("prompt", None)
    if kind == "message" and role in ("system", "developer"):
        return "system_changed"
    if kind == "message" and role == "assistant":
        return "reply_changed"
    return f"{kind}_changed"
