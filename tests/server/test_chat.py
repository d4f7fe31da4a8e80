"""The `openai` client holds a chat with a real server, and none of its history is recomputed."""

import pytest

from tests.support import models
from tests.support.server import serving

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


def test_smollm2():
    with serving(models.SMOLLM2, "--device", "cpu") as server:
        replies = converse(server)
        log = server.log.read_text()
    assert "Paris" in replies[0]
    assert "Rome" in replies[1]
    assert "Kernels: native" in log
    assert "full 23,040 bytes/token" in log


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "granite"])
def test_hybrid(family, folder_of, device):
    with serving(folder_of(family), "--device", device) as server:
        assert all(converse(server, logit_bias=models.letters_only()))
