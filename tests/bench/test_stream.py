import asyncio
import json
import time

import pytest

from warmturn.bench.stream import TurnError, read_reply


def event(delta, **choice):
    body = {"choices": [{"index": 0, "delta": delta, "finish_reason": None} | choice]}
    return f"data: {json.dumps(body, ensure_ascii=False)}\n\n".encode()


END = event({}, finish_reason="stop")
NOT_OUTPUT = [
    event({"role": "assistant", "content": ""}),
    event({"role": "assistant", "content": None, "tool_calls": []}),
    event({}),
    event({"content": ""}, token_ids=[]),
    b": ping\n\n",
    b'data: {"choices": []}\n\n',
]


def read(chunks, before_each=lambda index: None):
    async def arriving():
        for index, chunk in enumerate(chunks):
            before_each(index)
            yield chunk

    return asyncio.run(read_reply(arriving(), sent_at=0))


@pytest.mark.parametrize(
    "output",
    [
        event({"content": " "}),
        event({"reasoning_content": "So"}),
        event({"reasoning": "So"}),
        event({"tool_calls": [{"index": 0, "function": {"name": "look"}}]}),
        event({"content": ""}, token_ids=[7]),
        END,
    ],
)
def test_first_token_is_the_first_event_with_output(output, monkeypatch):
    def count_chunks(index):
        monkeypatch.setattr(time, "perf_counter", lambda: index)

    reply = read([*NOT_OUTPUT, output, event({"content": "x"}), END], count_chunks)
    assert reply.first_token_at == len(NOT_OUTPUT)


def test_text_survives_any_split_and_any_line_end():
    text = "é\u2028\x85🙂"
    data = (event({"content": text}) + END + b"data:[DONE]\n\n").replace(b"\n", b"\r\n")
    assert read([bytes([byte]) for byte in data]).text == text


@pytest.mark.parametrize(
    ("last", "named"),
    [
        (b'data: {"error": {"message": "out of\\nroom"}}\n\n', "out of room"),
        (b"data: [DONE]\n\n", "no finish reason"),
        (b"data: <html>\n\n", "not a chat completion"),
        (b'data: {"choices": [7]}\n\n', "not a chat completion"),
    ],
)
def test_unfinished_stream_is_a_failure(last, named):
    with pytest.raises(TurnError, match=named):
        read([event({"content": "Half"}), last])
