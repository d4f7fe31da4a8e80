"""Refusals, the queue, and streams that have nothing to say yet."""

import json
from contextlib import ExitStack, contextmanager
from itertools import islice

import httpx
import pytest

from tests.support.server import wait_for
from tests.support.talk import TOOLS, user
from warmturn.protocol import limits

HELLO = {"messages": [user("Hello")], "max_tokens": 2}
BODIES = {
    "chat/completions": HELLO,
    "completions": {"prompt": "Hello", "max_tokens": 2},
    "messages": HELLO,
    "responses": {"input": "Hello", "max_output_tokens": 2},
}
BIG_SCHEMA = {"type": "object", "description": "x" * limits.SCHEMA_BYTES}
BIG_TOOL = {"type": "function", "name": "f", "parameters": BIG_SCHEMA}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@contextmanager
def streaming(server, path, body):
    with httpx.stream(
        "POST", f"{server.url}/v1/{path}", json=body | {"stream": True}, timeout=120
    ) as response:
        assert response.status_code == 200
        yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


@contextmanager
def occupied(server):
    """Its one place is taken for as long as this lasts."""
    body = {"prompt": "x", "max_tokens": None, "ignore_eos": True}
    with streaming(server, "completions", body) as events:
        next(event for event in events if event["choices"][0]["text"])
        yield
    wait_for(lambda: not server.status()["running"] + server.status()["waiting"])


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        (lambda: {"x": "x" * limits.BODY_BYTES}, 413, "too large"),
        (lambda: {"x": nested(limits.DEPTH)}, 400, "depth"),
        (lambda: {"x": [{}] * limits.FIELDS}, 400, "fields"),
        (lambda: {"x": [0] * (limits.VALUES + 1)}, 400, "values"),
        (lambda: {"stop": ["a"] * 65}, 400, "stop strings"),
        (lambda: {"stop": ["a" * 1025]}, 400, "characters"),
        (lambda: {"tools": TOOLS * 513}, 400, "1,026 tools"),
        (lambda: {"n": 129}, 400, "n "),
        (
            lambda: {"metadata": {"a": [float("inf")]}},
            400,
            "metadata has a number that is not finite",
        ),
        (lambda: {"stop_token_ids": [10**6]}, 400, "vocabulary"),
        (lambda: {"cache_hints": {"return_in_s": -1}}, 400, "cache_hints.return_in_s"),
        (lambda: {"cache_hints": {"done": True}}, 400, "cache_hints.done"),
    ],
)
def test_limits_of_every_api(qwen_server, path, fields, status, named):
    data = json.dumps(BODIES[path] | fields())
    response = httpx.post(f"{qwen_server.url}/v1/{path}", content=data, timeout=120)
    assert response.status_code == status
    assert named in response.json()["error"]["message"]
    assert ("type" in response.json()) == (path == "messages")


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("completions", {"prompt": ["x"] * 129}, "prompts"),
        ("chat/completions", {"messages": [user("x")] * 10_001}, "10,001 messages"),
        ("responses", {"tools": [BIG_TOOL]}, "bytes in a schema"),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": BIG_SCHEMA}}},
            "bytes in a schema",
        ),
        ("responses", {"tools": [{"type": "function", "name": "a b"}]}, "'a b'"),
        ("responses", {"input": [{"type": "compaction_trigger"}]}, "compaction_trigger"),
        ("responses", {"input": [{"type": "function_call", "arguments": "[" * 980}]}, "depth"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("responses", {"background": True}, "background"),
        ("responses", {"input": []}, "input"),
        ("chat/completions", {"tool_choice": "required"}, "no tools"),
        ("chat/completions", {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "'x'"),
        (
            "messages",
            {"messages": [user([{"type": "text", "text": 5}])]},
            "messages[0].content[0].text",
        ),
    ],
)
def test_other_refusals(qwen_server, path, fields, named):
    response = qwen_server.post(f"/v1/{path}", **BODIES[path] | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_what_only_looks_like_structure_passes():
    body = {"text": '\\"[{' * 1000 + "\\", "deep": nested(limits.DEPTH - 1)}
    assert limits.load(json.dumps(body).encode()) == body


def test_body_without_a_length_is_cut_off(qwen_server):
    chunks = (b" " * (1 << 20) for _ in range(40))
    assert httpx.post(f"{qwen_server.url}/v1/messages", content=chunks).status_code == 413


def test_full_queue_refuses_and_those_in_it_are_served(qwen):
    with ExitStack() as stack:
        with occupied(qwen), ExitStack() as waiting:
            queued = [waiting.enter_context(streaming(qwen, "messages", HELLO)) for _ in range(2)]
            for path, body in BODIES.items():
                refused = qwen.post(f"/v1/{path}", **body, stream=True)
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            stack.push(waiting.pop_all())
        assert [list(events)[-1]["type"] for events in queued] == ["message_stop"] * 2
    assert qwen.post("/v1/messages", **HELLO).status_code == 200


@pytest.mark.parametrize("path", BODIES)
def test_queued_stream_sends_events(qwen, path):
    with occupied(qwen), streaming(qwen, path, BODIES[path]) as events:
        *_, last = islice(events, 5)
        assert qwen.status()["waiting"] == 1
    if "choices" in last:
        assert last["choices"][0]["finish_reason"] is None
    else:
        assert last["type"] in ("ping", "response.in_progress")


@pytest.mark.parametrize(
    ("path", "alive"), [("messages", "ping"), ("responses", "response.in_progress")]
)
def test_stream_sends_events_while_it_holds_an_argument_whose_type_is_unknown(qwen, path, alive):
    value = json.dumps([1] * 1000)
    qwen.say(
        f"</think>Look.<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )
    body = BODIES[path] | {"max_tokens": 4000, "max_output_tokens": 4000, "tools": [{"name": "f"}]}
    with streaming(qwen, path, body) as events:
        events = list(events)
    texts = [json.dumps(event) for event in events]
    spoke = next(index for index, text in enumerate(texts) if "Look" in text)
    called = next(index for index, text in enumerate(texts) if value in text)
    assert alive in [event["type"] for event in events[spoke:called]]


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\uDE00\ud83d\ud83d\ude00\ude00", "\ufffd\ufffd😀\ufffd"),
        (r"\\ud83d \\\ud83d \\ud83d\ude00", "\\ud83d \\\ufffd \\ud83d\ufffd"),
    ],
)
def test_half_of_a_surrogate_pair_is_read_as_the_replacement_character(sent, read):
    assert limits.load(f'{{"{sent}": "{sent}"}}'.encode()) == {read: read}


@pytest.mark.parametrize("path", BODIES)
def test_text_that_was_cut_inside_a_character_is_served(qwen_server, path):
    def prompt_usage(text):
        data = json.dumps(BODIES[path]).replace("Hello", text)
        response = httpx.post(f"{qwen_server.url}/v1/{path}", content=data, timeout=120)
        assert response.status_code == 200
        report = response.json()["cache_report"]
        return sum(report["reused"].values()) + sum(report["computed"].values())

    assert prompt_usage(r"Hello \ud83d") == prompt_usage(r"Hello \ufffd")


def test_history_that_is_past_the_context_is_truncated_on_request(qwen_server):
    items = [user(f"Turn {number}. " * 100) for number in range(40)]
    body = {"input": items, "max_output_tokens": 2}
    refused = qwen_server.post("/v1/responses", **body)
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    served = qwen_server.post("/v1/responses", **body, truncation="auto")
    assert 2048 < served.json()["usage"]["input_tokens"] < 8192
