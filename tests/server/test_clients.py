"""The real clients complete tool loops against a running server."""

import asyncio
import json

import agents
import anthropic
import httpx
import openai
import pytest
from pydantic import BaseModel

from tests.support.server import wait_for
from tests.support.talk import TOOLS, WEATHER, system, user

QUESTION = user("What is the weather in Oslo?")
FLAT_TOOL = {"type": "function", **WEATHER}
CLAUDE_TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
CLAUDE = {"model": "m", "max_tokens": 200, "thinking": {"type": "enabled", "budget_tokens": 1024}}
IMAGE = "data:image/png;base64,AAAA"
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def call(name="weather", key="city", value="Oslo"):
    tags = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
    return f"I need a tool.\n</think>\n\nLet me look.\n\n<tool_call>\n{tags}\n</tool_call>"


ANSWER = "It has come.\n</think>\n\nIt is sunny."
LOOP = {"<tool_response>": ANSWER, "": call()}


@pytest.fixture
def client(qwen):
    qwen.follow(LOOP)
    with qwen.client() as client:
        yield client


@pytest.fixture
def claude(qwen):
    qwen.follow(LOOP)
    with anthropic.Anthropic(base_url=qwen.url, api_key="unused", max_retries=0) as client:
        yield client


def chat(client, stream, **request):
    if not stream:
        return client.chat.completions.create(model="m", **request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="m", stream=True, **request):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def message(claude, stream, **request):
    if not stream:
        return claude.messages.create(**CLAUDE | request)
    with claude.messages.stream(**CLAUDE | request) as events:
        return events.get_final_message()


def respond(client, stream, **request):
    if not stream:
        return client.responses.create(model="m", **request)
    with client.responses.stream(model="m", **request) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    response = seen[-1].response
    deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text
    done = [event.item.id for event in seen if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    return response


@either_way
def test_openai_chat(client, stream):
    first = chat(client, stream, messages=[QUESTION], tools=TOOLS)
    said = first.choices[0].message
    (made,) = said.tool_calls
    assert (said.reasoning_content, said.content) == ("I need a tool.", "Let me look.")
    assert (made.function.name, json.loads(made.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert first.choices[0].finish_reason == "tool_calls"
    answer = {"role": "tool", "tool_call_id": made.id, "content": "Sunny"}
    second = chat(client, stream, messages=[QUESTION, said.model_dump(), answer], tools=TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (
        "It is sunny.",
        "stop",
    )
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


@either_way
def test_anthropic(claude, stream):
    request = {
        "system": "Be brief.",
        "tools": [CLAUDE_TOOL, {"type": "web_search_20250305", "name": "web"}],
    }
    first = message(claude, stream, messages=[QUESTION], **request)
    thinking, text, use = first.content
    assert (thinking.thinking, text.text) == ("I need a tool.", "Let me look.")
    assert (use.name, use.input, first.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")
    answer = user([{"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}])
    request["messages"] = [QUESTION, {"role": "assistant", "content": first.content}, answer]
    second = message(claude, stream, **request)
    usage = second.usage
    assert (second.content[1].text, second.stop_reason) == ("It is sunny.", "end_turn")
    assert usage.cache_read_input_tokens == first.usage.input_tokens + first.usage.output_tokens - 1
    counted = claude.messages.count_tokens(model="m", thinking=CLAUDE["thinking"], **request)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


@either_way
@pytest.mark.parametrize("by_id", [False, True])
def test_responses(client, stream, by_id):
    request = {"instructions": "Be brief.", "tools": [FLAT_TOOL, {"type": "web_search"}]}
    first = respond(client, stream, input=[QUESTION], **request)
    openai.types.responses.Response.model_validate(first.model_dump(warnings=False))
    reasoning, _, made = first.output
    assert (reasoning.content[0].text, first.output_text) == ("I need a tool.", "Let me look.")
    assert (made.name, json.loads(made.arguments)) == ("weather", {"city": "Oslo"})
    assert first.usage.output_tokens_details.reasoning_tokens == 7
    items = [{"type": "function_call_output", "call_id": made.call_id, "output": "Sunny"}]
    past = {"input": [QUESTION, *first.output, *items]}
    second = respond(
        client,
        stream,
        **request | ({"input": items, "previous_response_id": first.id} if by_id else past),
    )
    assert (second.output_text, second.status) == ("It is sunny.", "completed")
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


@either_way
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(qwen, stream, api):
    qwen.follow(LOOP)
    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "Sunny"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{qwen.url}/v1", api_key="unused") as client:
            agent = agents.Agent(
                "a", instructions="Be brief.", model=api("m", client), tools=[weather]
            )
            if not stream:
                return await agents.Runner.run(agent, QUESTION["content"])
            result = agents.Runner.run_streamed(agent, QUESTION["content"])
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    first, second = (response.usage for response in result.raw_responses)
    assert (cities, result.final_output) == (["Oslo"], "It is sunny.")
    assert second.input_tokens_details.cached_tokens >= first.input_tokens - 2


def test_the_three_apis_make_one_prompt(client, claude):
    first = client.chat.completions.create(
        model="m", messages=[system("S"), QUESTION], tools=TOOLS[:1]
    )
    tool = CLAUDE_TOOL | {"description": WEATHER["description"]}
    others = (
        message(claude, False, system="S", messages=[QUESTION], tools=[tool]),
        respond(client, False, instructions="S", input=QUESTION["content"], tools=[FLAT_TOOL]),
    )
    for other in others:
        assert other.cache_report["reused"] == {"device": first.usage.prompt_tokens - 1}


@either_way
def test_cut_off_call_is_text_in_every_api(client, claude, stream):
    choice = chat(client, stream, messages=[QUESTION], tools=TOOLS, max_tokens=22).choices[0]
    text = choice.message.content
    begun = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
    assert (choice.finish_reason, begun) == ("length", [("weather", "{")] if stream else [])
    assert text.startswith("Let me look.\n\n<tool_call>\n<function")
    said = message(claude, stream, messages=[QUESTION], tools=[CLAUDE_TOOL], max_tokens=22)
    texts = [block.text for block in said.content if block.type == "text"]
    assert ("".join(texts), said.stop_reason) == (text, "max_tokens")
    response = respond(client, stream, input="Hi", tools=[FLAT_TOOL], max_output_tokens=22)
    assert (response.output_text, response.incomplete_details.reason) == (text, "max_output_tokens")
    statuses = [item.status for item in response.output if item.type == "function_call"]
    assert statuses == (["incomplete"] if stream else [])


@either_way
def test_custom_namespace_and_searched_tools(qwen, client, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /PATCH.*/"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "sky", "description": "", "tools": [FLAT_TOOL]},
        {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    ]
    history, made = [QUESTION], []
    found = {
        "type": "function",
        "name": "hidden",
        "parameters": {"properties": {"n": {"type": "integer"}}},
    }
    for reply, answer in [
        (
            call("patch", "input", 'PATCH "a"\nb'),
            {"type": "custom_tool_call_output", "output": "Done"},
        ),
        (call("sky.weather"), {"type": "function_call_output", "output": "Sunny"}),
        (call("tool_search", "query", "q"), {"type": "tool_search_output", "tools": [found]}),
        (call("hidden", "n", "5"), {"type": "function_call_output", "output": "Done"}),
    ]:
        qwen.follow({"start: /PATCH": reply})
        response = respond(client, stream, input=history, tools=tools)
        assert response.cache_report["computed"].keys() == {"new"}
        made.append(response.output[-1])
        history += [*response.output, answer | {"call_id": made[-1].call_id}]
    assert (made[0].type, made[0].name, made[0].input) == (
        "custom_tool_call",
        "patch",
        'PATCH "a"\nb',
    )
    assert (made[1].namespace, made[1].name) == ("sky", "weather")
    assert (made[2].type, made[2].arguments) == ("tool_search_call", {"query": "q"})
    assert made[3].arguments == '{"n": 5}'


def test_deferred_tool_is_described_where_it_is_found(qwen, claude):
    hidden = {"name": "hidden", "description": "SECRET", "input_schema": {}, "defer_loading": True}
    first = message(claude, False, messages=[QUESTION], tools=[CLAUDE_TOOL])
    reference = [{"type": "tool_reference", "tool_name": "hidden"}]
    answer = user([{"type": "tool_result", "tool_use_id": "1", "content": reference}])
    qwen.follow({"<tool_response>.*SECRET": ANSWER})
    history = [QUESTION, {"role": "assistant", "content": first.content}, answer]
    second = message(claude, False, messages=history, tools=[CLAUDE_TOOL, hidden])
    assert second.content[1].text == "It is sunny."
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens


def test_images_are_placeholders_in_tool_results_and_refused_from_users(qwen, client, claude):
    qwen.follow({"An image was left out": ANSWER})
    parts = {
        "chat": {"type": "image_url", "image_url": {"url": IMAGE}},
        "messages": {"type": "image", "source": {"type": "url", "url": IMAGE}},
        "responses": {"type": "input_image", "image_url": IMAGE},
    }
    result = {"role": "tool", "tool_call_id": "1", "content": [parts["chat"]]}
    assert (
        chat(client, False, messages=[QUESTION, result]).choices[0].message.content
        == "It is sunny."
    )
    result = user([{"type": "tool_result", "tool_use_id": "1", "content": [parts["messages"]]}])
    assert message(claude, False, messages=[QUESTION, result]).content[1].text == "It is sunny."
    result = {"type": "function_call_output", "call_id": "1", "output": [parts["responses"]]}
    assert respond(client, False, input=[QUESTION, result]).output_text == "It is sunny."
    with pytest.raises(anthropic.BadRequestError, match="image part"):
        message(claude, False, messages=[user([parts["messages"]])])
    with pytest.raises(openai.BadRequestError, match="input_image part"):
        respond(client, False, input=[user([parts["responses"]])])
    with pytest.raises(openai.BadRequestError, match="input_audio part"):
        chat(client, False, messages=[user([{"type": "input_audio", "input_audio": {}}])])


@either_way
def test_full_context_in_each_apis_words(client, claude, stream):
    long = [user("word " * 9000)]
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 90\d\d tokens > 8191 maximum"
    ):
        message(claude, stream, messages=long)
    for send in (
        lambda: chat(client, stream, messages=long),
        lambda: respond(client, stream, input=long),
    ):
        with pytest.raises(
            openai.BadRequestError, match="maximum context length is 8192"
        ) as caught:
            send()
        assert caught.value.code == "context_length_exceeded"


@either_way
def test_anthropic_stop_sequence_and_prefill_without_thinking(qwen, claude, stream):
    qwen.follow({r"</think>\n\nOne,$": " two, three"})
    history = [QUESTION, {"role": "assistant", "content": "One,"}]
    said = message(
        claude, stream, messages=history, stop_sequences=[", t"], thinking=anthropic.omit
    )
    assert [block.text for block in said.content] == [" two"]
    assert (said.stop_reason, said.stop_sequence) == ("stop_sequence", ", t")


def test_structured_output_in_every_api(qwen, client, claude):
    class Verdict(BaseModel):
        sunny: bool

    qwen.follow({})
    parsed = [
        client.chat.completions.parse(
            model="m", messages=[QUESTION], response_format=Verdict, max_tokens=40
        )
        .choices[0]
        .message.parsed,
        client.responses.parse(
            model="m", input="Hi", text_format=Verdict, max_output_tokens=40
        ).output_parsed,
        claude.messages.parse(
            model="m", messages=[QUESTION], output_format=Verdict, max_tokens=40
        ).parsed_output,
    ]
    assert all(isinstance(each, Verdict) for each in parsed)


def test_stored_responses(client):
    first = client.responses.create(model="m", input="Hi")
    assert client.responses.retrieve(first.id) == first
    unstored = client.responses.create(model="m", input="Hi", store=False)
    for request in (
        {"previous_response_id": unstored.id},
        {"previous_response_id": first.id, "extra_body": {"cache_salt": "other"}},
    ):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            client.responses.create(model="m", input="Hi", **request)
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_idle_prefill_shows_in_the_next_turn_and_in_the_metrics(qwen, client):
    qwen.say("Hm.\n</think>\n\n" + "It is sunny. " * 20)
    said = chat(client, False, messages=[QUESTION]).choices[0].message
    wait_for(lambda: not qwen.status()["pending_idle_work"])
    second = chat(client, False, messages=[QUESTION, said, user("Sure?")])
    assert second.cache_report["computed"]["new"] < 16
    line = next(
        each
        for each in httpx.get(f"{qwen.url}/metrics").text.splitlines()
        if each.startswith("warmturn:idle_prefill")
    )
    assert float(line.split()[-1]) >= 80


@pytest.mark.parametrize(
    ("headers", "fields", "name"),
    [
        ({}, {"prompt_cache_key": "a"}, "a"),
        ({}, {"session_id": 7}, "7"),
        ({"X-Session-Affinity": "c"}, {"prompt_cache_key": "shared"}, "c"),
        ({"thread-id": "d", "session-id": "parent"}, {"prompt_cache_key": "parent"}, "d"),
        ({"X-Claude-Code-Session-Id": "e", "x-claude-code-agent-id": "f"}, {}, "e/f"),
        ({}, {"metadata": {"user_id": '{"session_id": "g"}'}}, "g"),
    ],
)
def test_names_of_a_conversation(qwen, client, headers, fields, name):
    def hint():
        return qwen.post("/v1/cache_hints", session_id=name, cache_hints={"return_in_s": 5}).json()

    assert hint() == {"known": False}
    reply = chat(client, False, messages=[QUESTION], extra_headers=headers, extra_body=fields)
    assert httpx.get(f"{qwen.url}/explain/{reply.id}").json()["turns"][0]["name"] == name
    assert hint() == {"known": True}
