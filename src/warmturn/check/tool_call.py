"""Tries one round of a tool loop through the model's chat template."""

from dataclasses import replace

from warmturn.check.driver import Driver, new_salt
from warmturn.check.report import Finding
from warmturn.dialogue import Dialogue, Form, Message, Tool
from warmturn.errors import RequestError
from warmturn.request import Output, Prompt, Request, Sampling

_NAME = "tool call"
_REPLY_TOKENS = 384  # Reasoning may take half of these.
_UNFORCED_TOKENS = 96
_CITIES = ("Paris", "Rome")
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": list(_CITIES)}},
    "required": ["city"],
}
_TOOLS = (Tool("get_weather", "Gives the weather in a city.", _PARAMETERS),)
_QUESTION = Message("user", "What is the weather in Paris? Use the tool.")
_RESULT = "Sunny and 21 degrees"


def check_tool_call(driver: Driver) -> Finding:
    """A forced call must be read, and must come back in the next prompt with its result. A sound
    model may choose not to call by itself, so that is only reported."""
    loaded = driver.loaded
    if not (loaded.template.override or loaded.tokenizer.pretrained.chat_template):
        return Finding(_NAME, "skipped", "the model has no chat template")
    dialogue = Dialogue((_QUESTION,), _TOOLS, {"enable_thinking": False})
    prompt = loaded.template.render(dialogue)
    if len(prompt.token_ids) + _REPLY_TOKENS > loaded.limits.context:
        return Finding(_NAME, "skipped", "the context is too short")
    if _TOOLS[0].name not in loaded.template.text(dialogue):
        return Finding(_NAME, "fault", "the prompt does not show the tool")
    salt = new_salt()
    form = Form(_TOOLS, must_call=True, one_call=True)
    forced = _reply(driver, prompt, form, _REPLY_TOKENS, salt)
    if [call.arguments for call in forced.calls] not in [[{"city": city}] for city in _CITIES]:
        written = loaded.tokenizer.decode(forced.token_ids)
        return Finding(_NAME, "fault", f"a forced call was not read: {written[-200:]!r}")
    if problem := _problem_in_history(driver, dialogue, forced):
        return Finding(_NAME, "fault", problem)
    unforced = _reply(driver, prompt, Form(_TOOLS), _UNFORCED_TOKENS, salt)
    whose = "the template's" if loaded.template.has_tools else "warmturn's"
    detail = (
        f"a forced call was read and rendered again, with {whose} prompt for tools; "
        f"unforced, the model made {'a' if unforced.calls else 'no'} call"
    )
    return Finding(_NAME, "ok", detail, {"unforced_calls": len(unforced.calls)})


def _reply(driver: Driver, prompt: Prompt, form: Form, max_tokens: int, salt: str) -> Output:
    sampling = Sampling(max_tokens=max_tokens, temperature=0)
    return driver.run(Request(prompt, sampling, salt, form=form)).output


def _problem_in_history(driver: Driver, dialogue: Dialogue, reply: Output) -> str | None:
    (call,) = reply.calls
    messages = (
        _QUESTION,
        Message("assistant", reply.text, reply.reasoning, (call,), origin=1),
        Message("tool", _RESULT, call_id=call.id, origin=2),
    )
    try:
        text = driver.loaded.template.text(replace(dialogue, messages=messages))
    except RequestError as error:
        return " ".join(str(error).split())
    after_question = text.partition(_QUESTION.content)[2]
    if call.name not in after_question or _RESULT not in after_question:
        return "the next prompt does not show the call and its result"
    return None
