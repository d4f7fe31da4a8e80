"""Whether and how hard a model is to reason, in any of the ways that clients say it."""

from dataclasses import replace

from warmturn.dialogue import Json, Message
from warmturn.protocol.body import JsonObject, RequestBody
from warmturn.protocol.unsupported import refuse_unsupported


class Thinking(JsonObject):
    """Anthropic's `thinking` field, which DeepSeek's and GLM's chat APIs have too."""

    type: str


class Reasoning(JsonObject):
    """The `reasoning` field of OpenAI's Responses, which OpenRouter's chat API has too."""

    effort: str | None = None
    enabled: bool | None = None
    context: str | None = None


class TemplatedBody(RequestBody):
    """A body whose messages are rendered by the chat template."""

    chat_template_kwargs: Json | None = None
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning: Reasoning | None = None
    reasoning_effort: str | None = None

    def _variables(self, effort: str | None = None, thinks_unasked: bool = True) -> Json:
        """The chat template's variables. `effort` is for an API that has its own field for it."""
        reasoning = self.reasoning or Reasoning()
        unsupported = {"experimental": ({},), "max_tokens": (), "exclude": (False,)}
        refuse_unsupported(reasoning.model_extra, unsupported, "reasoning.")
        effort = effort or self.reasoning_effort or reasoning.effort
        typed = self.thinking and self.thinking.type != "disabled"
        said = (self.enable_thinking, typed, reasoning.enabled)
        unsaid = None if effort or thinks_unasked else False
        thinks = next((each for each in said if each is not None), unsaid)
        given = {"enable_thinking": thinks, "reasoning_effort": None if thinks is False else effort}
        variables = {name: value for name, value in given.items() if value is not None}
        return variables | (self.chat_template_kwargs or {})


def without_old_reasoning(messages: tuple[Message, ...], turns: int) -> tuple[Message, ...]:
    """Removes the reasoning from all but the last `turns` assistant turns. A turn runs from one
    user message to the next. With 0, only the reasoning after the last user message is kept."""
    starts = [i for i, each in enumerate(messages) if each.role == "user"]
    if turns:
        ends = [*starts[1:], len(messages)]
        starts = [s for s, e in zip(starts, ends, strict=False) if e > s + 1]
    kept_from = starts[-max(turns, 1) :][0] if starts else 0
    return (*(replace(each, reasoning="") for each in messages[:kept_from]), *messages[kept_from:])
