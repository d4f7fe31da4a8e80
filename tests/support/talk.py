"""Chat completions, sent to a rig."""

import json
from dataclasses import replace

from tests.support.scripted import script
from warmturn.protocol.completions.bodies import ChatBody

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
}
CLOCK = {
    "name": "clock",
    "description": "The time.",
    "parameters": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def result(text="Sunny."):
    return {"role": "tool", "content": text, "tool_call_id": "1"}


def returned(ticket, reasoning=True, serialise=json.dumps):
    """The reply, as a client sends it back."""
    output = ticket.output
    calls = [
        {"id": "1", "function": {"name": call.name, "arguments": serialise(call.arguments)}}
        for call in output.calls
    ]
    thought = output.reasoning if reasoning else None
    return assistant(output.text) | {"tool_calls": calls, "reasoning_content": thought}


def send(rig, messages, say=None, name=None, salt=None, hint=None, body=ChatBody, **fields):
    fields = {"messages": messages, "temperature": 0, "max_tokens": 400} | fields
    loaded = rig.loaded
    (request,) = body.parse(json.dumps(fields).encode()).requests(loaded.tokenizer, loaded.template)
    ticket = rig.add(replace(request, conversation=name, cache_salt=salt, hint=hint))
    if say is not None:
        script(ticket.job.choices[0], loaded.tokenizer, say)
    return ticket


def ask(rig, *arguments, **fields):
    """The ticket has `prefilled`: the tokens of its prompt that the kernels ran."""
    rig.computed()
    ticket = send(rig, *arguments, **fields)
    rig.drain()
    assert ticket.error is None
    ticket.prefilled = rig.computed() - (len(ticket.reply) - 1)
    assert ticket.prefilled == sum(ticket.report["computed"].values())
    return ticket
