"""Logs of request bodies, and conversations in other shapes than OpenAI's."""

import json
from datetime import UTC, datetime, timedelta, timezone

import pytest

from tests.support import models
from tests.support.traces import awaited, lines
from warmturn.errors import SetupError
from warmturn.protocol.messages.body import MessagesBody
from warmturn.workload import estimate, recorded

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOL = {"name": "read", "description": "Reads a file.", "parameters": SCHEMA}
SYSTEM, START_S = "Be brief. " * 20, 1_769_851_800


def call(n):
    return f"c{n}", json.dumps({"path": f"f{n}"})


def chat(task, steps):
    """A request after so many calls of a tool. The three that follow are the same request."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    for n, (name, arguments) in enumerate(map(call, range(steps))):
        asked = {"id": name, "function": {"name": "read", "arguments": arguments}}
        messages.append({"role": "assistant", "content": "Reading.", "tool_calls": [asked]})
        messages.append({"role": "tool", "tool_call_id": name, "content": f"{task}{n} " * 50})
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def anthropic(task, steps):
    """As Claude Code sends it: with a line that differs each time, and a moving breakpoint."""
    marked = {"cache_control": {"type": "ephemeral"}}
    first = task if steps else [{"type": "text", "text": task, **marked}]
    messages = [{"role": "user", "content": first}]
    for n, (name, arguments) in enumerate(map(call, range(steps))):
        use = {"type": "tool_use", "id": name, "name": "read", "input": json.loads(arguments)}
        text = [{"type": "text", "text": f"{task}{n} " * 50}]
        result = {"type": "tool_result", "tool_use_id": name, "content": text}
        said = [{"type": "text", "text": "Reading."}, use]
        messages.append({"role": "assistant", "content": said})
        messages.append(
            {"role": "user", "content": [result | marked if n == steps - 1 else result]}
        )
    system = [f"x-anthropic-billing-header: cch={task}{steps}", SYSTEM]
    return {
        "system": [{"type": "text", "text": each} for each in system],
        "messages": messages,
        "tools": [{"name": "read", "description": "Reads a file.", "input_schema": SCHEMA}],
    }


def responses(task, steps):
    items = [{"role": "user", "content": [{"type": "input_text", "text": task}]}]
    for n, (name, arguments) in enumerate(map(call, range(steps))):
        items += [
            {"role": "assistant", "content": [{"type": "output_text", "text": "Reading."}]},
            {"type": "function_call", "call_id": name, "name": "read", "arguments": arguments},
            {"type": "function_call_output", "call_id": name, "output": f"{task}{n} " * 50},
        ]
    tools = [{"type": "function", **TOOL}, {"type": "web_search"}]
    return {"model": "m", "instructions": SYSTEM, "input": items, "tools": tools}


def log(body=chat):
    """Two conversations of four requests take turns."""
    return [body(task, steps) for steps in range(4) for task in "ab"]


def rows(trace):
    """What was sent and answered, whenever that was."""
    return sorted((e.conversation, e.prompt_tokens, e.ids.tolist()) for e in trace.entries)


WRAPPERS = {
    "bare": lambda body: body,
    "with options": lambda body: body | {"model": "m", "max_tokens": 9},
    "OpenAI batch": lambda body: {"custom_id": "1", "url": "/v1/chat/completions", "body": body},
    "Anthropic batch": lambda body: {"custom_id": "1", "params": body},
    "proxy": lambda body: {"request": {"body": json.dumps(body)}, "response": {"error": {}}},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("body", [chat, anthropic, responses])
def test_each_line_of_a_log_is_one_request_of_the_conversation_that_it_repeats(body, wrapper, read):
    trace = read(*map(WRAPPERS[wrapper], log(body)))
    assert (trace.format, len(trace.entries)) == ("request log", 8)
    assert rows(trace) == rows(read(chat("a", 3), chat("b", 3)))
    assert [entry.conversation for entry in trace.entries] == [0, 1] * 4
    assert awaited(trace) == [[], [], [0], [1], [2], [3], [4], [5]]


def test_anthropic_transcript_counts_what_the_server_would_render(read):
    body = anthropic("a", 3)
    body["messages"][1]["content"].insert(0, {"type": "thinking", "thinking": "Hm. " * 30})
    body["messages"][2]["content"].append({"type": "text", "text": "Go on."})
    *earlier, last = read(body).entries
    served = estimate.prompt(MessagesBody.of(body).dialogue())
    assert (len(earlier), last.ids.tolist()) == (3, list(served.token_ids))


@pytest.mark.parametrize("body", [chat, anthropic, responses])
def test_bench_sends_each_logged_request_once_as_a_chat(body, tmp_path):
    (tmp_path / "log").write_bytes(lines(*log(body)))
    for conversation, task in zip(recorded.read(tmp_path / "log", 2, None, 0), "ab", strict=True):
        history = []
        for steps, turn in enumerate(conversation.turns):
            expected, prompt = chat(task, steps), turn.prompt(history)
            assert [each["role"] for each in prompt] == [m["role"] for m in expected["messages"]]
            assert task in json.dumps(prompt[-1]["content"])
            assert list(turn.tools) == expected["tools"]
            history = [*prompt, {"role": "assistant", "content": "The server's own reply."}]
        assert steps == 3


def test_log_is_known_when_its_client_rewrites_the_system_prompt_and_old_results(read):
    bodies = log()
    for number, body in enumerate(bodies):
        body["messages"][0]["content"] += f"It is 9:0{number}."
        for message in body["messages"][2:-4]:
            message["content"] = "[cleared]"
    assert awaited(read(*bodies)) == [[], [], [0], [1], [2], [3], [4], [5]]


@pytest.mark.parametrize("key", ["url", "path"])
def test_route_and_time_are_found_beside_a_body_that_is_wrapped_twice(key, read):
    records = [
        {"request": {"timestamp": START_S + 60 * number, key: route, "body": body}}
        for number, body in enumerate(log(anthropic))
        for route in ("/v1/messages/count_tokens?beta=true", "/v1/messages")
    ]
    times_s = [entry.time_s for entry in read(*records).entries]
    assert [each - times_s[0] for each in times_s] == list(range(0, 480, 60))


def test_log_is_known_when_its_replies_come_back_without_their_reasoning(read):
    reply = {"role": "assistant", "content": "Reading.", "reasoning_content": "Hm."}
    bodies = [body | {"messages": [*body["messages"], reply]} for body in log()]
    assert len(read(*bodies).entries) == 8


def test_requests_without_a_body_are_passed_over(read):
    lines = [line for body in log() for line in ({"url": "/v1/models"}, {"body": body})]
    assert len(read(*lines).entries) == 8


def test_document_that_is_made_of_text_blocks_is_counted(read):
    text = {"type": "text", "text": "word " * 400}
    document = {"type": "document", "source": {"type": "content", "content": [text]}}
    given, plain = ({"messages": [{"role": "user", "content": [p]}]} for p in (document, text))
    assert rows(read(given)) == rows(read(plain))


def test_log_is_known_when_each_line_ends_with_its_reply(read):
    bodies = [body | {"messages": body["messages"][:-1]} for body in log()[2:]]
    assert [entry.output_tokens > 0 for entry in read(*bodies).entries] == [True] * 6


def test_examples_in_a_request_are_not_requests(read):
    bodies = [chat(task, 3) for task in "ab"]
    assert len(read(*bodies).entries) == 8
    assert len(read(*bodies, read_as="requests").entries) == 2
    bodies = [body | {"max_tokens": 9} for body in bodies]
    assert len(read(*bodies).entries) == 2
    assert len(read(*bodies, read_as="conversations").entries) == 8


def test_regenerates_and_forks_go_on_from_their_own_history(read):
    fork = chat("a", 1)
    fork["messages"][-1]["content"] = "Another result."
    trace = read(chat("a", 0), chat("a", 1), chat("a", 1), fork, chat("a", 2))
    assert awaited(trace) == [[], [0], [0], [0], [2]]
    assert [bool(entry.output_tokens) for entry in trace.entries] == [1, 0, 1, 0, 0]


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": {"role": "assistant", "content": "Done at last."}}]},
        {"body": {"role": "assistant", "content": [{"type": "text", "text": "Done at last."}]}},
        {"output": [{"type": "message", "role": "assistant", "content": "Done at last."}]},
    ],
)
def test_logged_response_is_the_reply(response, read):
    (entry,) = read({"request": chat("a", 2), "response": response}).entries
    assert entry.ids[entry.prompt_ids :].tobytes().startswith(b"Done at last.")


def test_previous_response_id_brings_its_history(read):
    whole = responses("a", 1)
    first = {"request": responses("a", 0), "response": {"id": "r", "output": whole["input"][1:3]}}
    second = {"request": whole | {"input": whole["input"][3:], "previous_response_id": "r"}}
    assert rows(read(first, second)) == rows(read(chat("a", 1)))
    with pytest.raises(SetupError, match="line 1: its history is in the response 'r'"):
        read(second)


def iso(time_s, zone=UTC):
    return datetime.fromtimestamp(time_s, zone).isoformat()


STAMPS = {
    "seconds": lambda s: {"timestamp": s},
    "from the start": lambda s: {"t": s - START_S},
    "milliseconds in quotes": lambda s: {"ts": str(s * 1000)},
    "nanoseconds": lambda s: {"time": s * 10**9},
    "ISO": lambda s: {"created_at": iso(s).replace("+00:00", ".000000000Z")},
    "no zone": lambda s: {"startTime": iso(s).replace("T", " ").removesuffix("+00:00")},
    "many zones": lambda s: {"timestamp": iso(s, timezone(timedelta(hours=s % 11)))},
}


@pytest.mark.parametrize("stamp", STAMPS)
def test_log_keeps_its_times_in_whatever_order_its_lines_are(stamp, read):
    offsets_s = [0, 7, 60, 61, 4000, 4001, 4002, 9000]
    timed = [body | STAMPS[stamp](START_S + s) for body, s in zip(log(), offsets_s, strict=True)]
    trace = read(*timed[::-1])
    entries = trace.entries
    assert [entry.time_s - entries[0].time_s for entry in entries] == pytest.approx(offsets_s)
    assert awaited(trace) == [[], [], [0], [1], [2], [3], [4], [5]]
    assert entries[2].pause_s == pytest.approx(60 - entries[0].output_tokens / 50)
    assert not any("no time" in note for note in trace.notes)


@pytest.mark.parametrize("body", [chat, anthropic])
def test_transcript_keeps_the_times_of_its_messages(body, read, tmp_path):
    record = body("a", 2)
    for message, at_s in zip(record["messages"][-5:], [0, 4, 30, 35, 3635], strict=True):
        message["timestamp"] = iso(START_S + at_s)
    entries = read(record).entries
    assert [(e.time_s - START_S, e.duration_s, e.pause_s) for e in entries] == [
        (0, 4, 0),
        (30, 5, 26),
        (3635, None, 3600),
    ]
    (conversation,) = recorded.read(tmp_path / "trace", None, None, 0)
    assert [turn.pause_s for turn in conversation.turns[1:]] == [26, 300]


def test_duration_is_not_taken_for_a_time_and_an_ambiguous_date_is_refused(read):
    assert rows(trace := read(*(body | {"time": 9 - n} for n, body in enumerate(log()))))
    assert awaited(trace)[-1] == [5]
    with pytest.raises(SetupError, match=r"line 1: \"timestamp\" is '01/02/2026'.*ISO 8601"):
        read(chat("a", 0) | {"timestamp": "01/02/2026"})


def test_line_without_a_time_stays_in_its_place(read):
    timed = [body | {"timestamp": START_S + 100 * n} for n, body in enumerate(log())]
    del timed[1]["timestamp"]
    trace = read(*timed)
    assert [entry.time_s - START_S for entry in trace.entries[:3]] == [0, 0, 200]
    assert any(note.startswith("1 of 8 requests have no time") for note in trace.notes)


def test_sharegpt_is_read_as_the_same_messages(read):
    said = [("human", "a")]
    for n in range(2):
        said += [("function_call", json.dumps({"name": "read", "arguments": {"path": f"f{n}"}}))]
        said += [("observation", f"a{n} " * 50)]
    record = {"system": SYSTEM, "tools": json.dumps([TOOL])}
    record["conversations"] = [{"from": speaker, "value": text} for speaker, text in said]
    empty = [{"conversations": []}, {"conversations": [{"from": "gpt", "value": "Hello."}]}]
    trace = read(json.dumps([*empty, record], indent=2).encode())
    expected = chat("a", 2)
    for message in expected["messages"][2::2]:
        message["content"] = None
    assert rows(trace) == rows(read(expected))
    assert "Records that ask for no reply are passed over: 2." in trace.notes


def test_batch_has_salts_completions_and_routes_that_cache_nothing(read):
    trace = read(
        {"url": "/v1/embeddings", "body": {"model": "e", "input": "x"}},
        {"url": "/v1/completions", "body": {"model": "m", "prompt": "word" * 100}},
        {"url": "/v1/chat/completions", "body": chat("a", 0) | {"cache_salt": "s", "model": "n"}},
    )
    assert [entry.salt for entry in trace.entries] == [None, "s"]
    assert trace.entries[0].prompt_tokens == 105
    assert any("2 models" in note for note in trace.notes)


def test_no_text_is_lost_in_silence(read):
    text, image = "word" * 1000, {"type": "image", "source": {"type": "base64", "data": "A" * 9999}}
    parts = [
        {"type": "document", "source": {"type": "text", "data": text}},
        {"type": "tool-result", "result": text},
        {"toolResult": {"content": [{"text": text}]}},
        image,
    ]
    trace = read({"messages": [{"role": "user", "content": parts}]})
    assert 3000 < trace.entries[0].prompt_tokens < 3050
    assert any(note.startswith("Images and files are not counted; 1 ") for note in trace.notes)


def test_half_of_a_surrogate_pair_is_replaced(read, tmp_path):
    models.save_tokenizer(tmp_path)
    halved, replaced = (
        read([{"role": "user", "content": text}], tokenizer=str(tmp_path))
        for text in ("a\ud83d", "a\ufffd")
    )
    assert rows(halved) == rows(replaced)


@pytest.mark.parametrize(
    "junk", [None, 7, True, "x", [], [[]], [7], {}, {"type": []}, [{"type": {}}]]
)
@pytest.mark.parametrize("body", [chat, anthropic, responses])
def test_junk_in_any_field_is_read_or_refused_by_line(body, junk, read):
    def spoilt(value):
        yield junk
        keys = (
            value
            if isinstance(value, dict)
            else range(len(value))
            if isinstance(value, list)
            else ()
        )
        for key in keys:
            for each in spoilt(value[key]):
                (copy := value.copy())[key] = each
                yield copy

    refusals = []
    response = {"id": "r", "output": responses("a", 1)["input"][1:3]}
    for value in spoilt({"request": body("a", 1), "response": response, "timestamp": 1}):
        try:
            read(chat("a", 0), value)
        except SetupError as error:
            refusals.append(str(error))
    assert refusals
    assert all("line 2" in each for each in refusals)
