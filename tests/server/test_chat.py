"""The `openai` client holds a chat with a real server, and none of its history is recomputed."""

import json

import jsonschema
import pytest

from tests.support import models
from tests.support.server import serving
from tests.support.talk import TOOLS, WEATHER, result, user

QUESTIONS = ["What is the capital of France?", "And of Italy?", "And of Japan?", "Thank you!"]


def converse(server, **options):
    client, messages, computed, replies = server.client(), [], 0, []
    for turn, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": question})
        request = {
            "model": "m",
            "messages": messages,
            "max_tokens": 24,
            "temperature": 0,
            **options,
        }
        if turn % 2:
            chunks = list(client.chat.completions.create(**request, stream=True))
            last, text = chunks[-1], "".join(chunk.choices[0].delta.content for chunk in chunks)
        else:
            last = client.chat.completions.create(**request)
            text = last.choices[0].message.content
        assert last.usage.prompt_tokens_details.cached_tokens == computed
        assert last.cache_report["computed"] == {"new": last.usage.prompt_tokens - computed}
        computed = last.usage.total_tokens - 1
        messages.append({"role": "assistant", "content": text})
        replies.append(text)
    return replies


@pytest.fixture(scope="module")
def smollm2():
    with serving(models.SMOLLM2, "--device", "cpu") as server:
        yield server


def test_smollm2(smollm2):
    replies, log = converse(smollm2), smollm2.log.read_text()
    assert "Paris" in replies[0]
    assert "Rome" in replies[1]
    assert "Kernels: native" in log
    assert "full 23,040 bytes/token" in log


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_smollm2_completes_a_tool_loop_when_it_must_call(smollm2, choice):
    create, messages = (
        smollm2.client().chat.completions.create,
        [user("What is the weather in Oslo?")],
    )
    request = {"model": "m", "tools": TOOLS[:1], "temperature": 0, "max_tokens": 80}
    first = create(messages=messages, tool_choice=choice, **request)
    said = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls"
    for call in said.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])
    assert "Oslo" in said.tool_calls[0].function.arguments
    second = create(messages=[*messages, said, result()], **request)
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "granite"])
def test_hybrid(family, folder_of, device):
    with serving(folder_of(family), "--device", device) as server:
        assert all(converse(server, logit_bias=models.letters_only()))
