"""gpt-oss's replies, on its published template."""

import json
import re
from os.path import commonprefix

import anthropic
import jsonschema
import pytest

from tests.chat.test_calls import ARGUMENTS, BOUNDED, OPENING, PLACE, calls
from tests.server.test_clients import CLAUDE_TOOL, FLAT_TOOL, chat, either_way, message, respond
from tests.support.rig import Rig
from tests.support.scripted import save_talker, serving_scripted
from tests.support.talk import TOOLS, ask, assistant, result, returned, send, user
from warmturn import RequestError
from warmturn.chat.tokenizer import Tokenizer
from warmturn.protocol.completions.bodies import ConversationBody
from warmturn.protocol.messages.body import MessagesBody

MARKERS = [f"<|{name}|>" for name in ("start", "channel", "message", "end", "constrain")]
STOPS = ["<|call|>", "<|return|>"]
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Let me look.{NEXT}"
JSON = '{"city": "Köln", "days": 2}'
HEADERS = [
    " to=functions.weather<|channel|>commentary json<|message|>",  # as the template writes it
    "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.weather<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.weather json<|message|>",
    " to=functions.weather<|channel|>commentary <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.weather<|message|>",
    "<|channel|>analysis to=functions.weather code<|message|>",
]
AS_RENDERED, CALL = (f"{header}{JSON}<|call|>" for header in HEADERS[:2])
ANSWER = f"{FINAL}Sunny.<|return|>"
cut_up = pytest.mark.parametrize(
    "pieces",
    [lambda text: [text], lambda text: re.findall(r"<\|(?:call|return)\|>|.", text, re.DOTALL)],
    ids=["tokens", "characters"],
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_talker(tmp_path_factory.mktemp("harmony"), MARKERS + STOPS)
    stop_ids = Tokenizer(folder).encode("".join(STOPS))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return folder


@pytest.fixture(scope="module")
def rig(folder, template_of):
    rig = Rig(folder, chat_template=template_of("gptoss"))
    yield rig
    rig.close()


def rendered(rig, messages, **fields):
    return rig.loaded.template.text(ConversationBody(messages=messages, **fields).dialogue())


def parts(ticket):
    return ticket.output.reasoning, ticket.output.text, calls(ticket)


def following(text, known):
    return text[text.index(known) + len(known) :]


def schema(given):
    return {"type": "json_schema", "json_schema": {"schema": given}}


@cut_up
@pytest.mark.parametrize("thought", ["", THOUGHT], ids=["at once", "after reasoning"])
@pytest.mark.parametrize("header", HEADERS)
def test_call_is_read_however_it_is_addressed(rig, pieces, thought, header):
    ticket = ask(rig, OPENING, pieces(f"{thought}{header}{JSON}<|call|>Unsaid"), tools=TOOLS)
    assert parts(ticket) == ("Hm." if thought else "", "", [("weather", ARGUMENTS)])
    assert ticket.output.finish_reason == "stop"


@cut_up
@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        (THOUGHT + ANSWER, "Hm.", "Sunny."),
        (THOUGHT + PREAMBLE + THOUGHT + ANSWER, "Hm.\n\nHm.", "Let me look.\n\nSunny."),
        (f"{FINAL}  a <| b to=c <|end\n<", "", "  a <| b to=c <|end\n<"),
        (f"{FINAL}Sunny.<|end|>", "", "Sunny."),
        (f"{ANALYSIS}Hm.{ANSWER}", "Hm.", "Sunny."),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", "Hm.", "{}"),
        (f"{THOUGHT}<|channel|>final Sunny.", "Hm.", "Sunny."),
        (" to be brief", "", " to be brief"),
    ],
)
def test_channels_part_reasoning_from_text(rig, pieces, reply, reasoning, text):
    assert parts(ask(rig, OPENING, pieces(reply), tools=TOOLS)) == (reasoning, text, [])


def test_reasoning_and_text_are_not_held(rig):
    ticket, heard = send(rig, OPENING, f"{ANALYSIS}One two{NEXT}{FINAL}Three four", tools=TOOLS), []
    ticket.job.listener = lambda output: heard.append((output.reasoning, output.text))
    rig.drain()
    assert list(filter(any, heard)) == [("One", ""), (" two", ""), ("", "Three"), ("", " four")]


def test_reasoning_can_stay_in_the_text(rig):
    ticket = ask(rig, OPENING, THOUGHT + ANSWER, separate_reasoning=False)
    assert parts(ticket) == ("", "Hm.\n\nSunny.", [])


def test_argument_may_hold_markers(rig):
    ticket = ask(rig, OPENING, CALL.replace("Köln", NEXT + FINAL), tools=TOOLS)
    assert parts(ticket) == ("", "", [("weather", ARGUMENTS | {"city": NEXT + FINAL})])


def test_calls_that_do_not_stop_the_reply(rig):
    reply = HEADERS[1] + JSON + NEXT + CALL
    assert parts(ask(rig, OPENING, reply, tools=TOOLS)) == ("", "", [("weather", ARGUMENTS)] * 2)
    assert len(calls(ask(rig, OPENING, reply, tools=TOOLS, parallel_tool_calls=False))) == 1


ONLY_CLOCK = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}


@pytest.mark.parametrize(
    ("arguments", "choice"),
    [
        (JSON[:-1], "auto"),
        ('{"a": NaN}', "auto"),
        ("[]", "auto"),
        (JSON, "none"),
        (JSON, ONLY_CLOCK),
    ],
)
def test_call_that_is_malformed_or_not_allowed_is_text(rig, arguments, choice):
    reply = THOUGHT + PREAMBLE + CALL.replace(JSON, arguments)
    ticket = ask(rig, OPENING, reply, tools=TOOLS, tool_choice=choice)
    assert parts(ticket) == ("Hm.", f"Let me look.\n\nto=functions.weather json {arguments}", [])


def test_reply_that_is_cut_off_anywhere_shows_no_marker(rig):
    whole, texts = ask(rig, OPENING, THOUGHT + CALL, tools=TOOLS), set()
    for limit in range(1, len(whole.reply) - 1):
        output = ask(rig, OPENING, THOUGHT + CALL, tools=TOOLS, max_tokens=limit).output
        assert (output.calls, output.finish_reason) == ([], "length")
        assert "Hm.".startswith(output.reasoning)
        texts.add(" ".join(output.text.split()))
    assert all(f"to=functions.weather json {JSON}".startswith(text) for text in texts)
    assert f"to=functions.weather json {JSON}".startswith(max(texts, key=len) + "}")


def test_reply_that_comes_back_is_rendered_as_it_was_written(rig):
    reply = THOUGHT + PREAMBLE + AS_RENDERED
    first = ask(rig, OPENING, reply, tools=TOOLS, salt="loop")
    second = ask(rig, [*OPENING, returned(first), result()], "", tools=TOOLS, salt="loop")
    assert parts(first) == ("Hm.", "Let me look.", [("weather", ARGUMENTS)])
    assert second.cached == len(first.history) - 1


@pytest.mark.parametrize("sends_reasoning", [True, False])
@pytest.mark.parametrize("effort", [None, "none"])
def test_idle_prefill_leaves_only_the_new_message(rig, sends_reasoning, effort):
    history, tokenizer = list(OPENING), rig.loaded.tokenizer
    options = {"tools": TOOLS, "reasoning_effort": effort, "salt": f"{sends_reasoning}{effort}"}
    turns = [(CALL, result()), (PREAMBLE + CALL, result("a\nb")), (ANSWER, user("Thanks."))]
    for turn, (reply, after) in enumerate([*turns, (ANSWER, None)]):
        ticket = ask(rig, history, THOUGHT + reply, **options)
        text = tokenizer.decode(ticket.prompt)
        new = text[max(text.rfind("<|start|>functions"), text.rfind("<|start|>user")) :]
        assert not turn or ticket.prefilled == len(tokenizer.encode(new))
        history += [returned(ticket, sends_reasoning), after]
        rig.rest()


def test_forks_depart_at_an_offered_boundary(rig):
    def render(messages):
        return rig.loaded.template.render(
            ConversationBody(messages=messages, tools=TOOLS).dialogue()
        )

    call = returned(ask(rig, OPENING, THOUGHT + CALL, tools=TOOLS))
    history = [*OPENING, assistant("Where?"), user("Köln."), call, result()]
    prompt = render(history)
    for index in (1, 2, 3, 5):
        other = render([*history[:index], history[index] | {"content": "Other"}])
        departure = len(commonprefix([prompt.token_ids, other.token_ids]))
        assert departure in prompt.boundaries
    for index in (2, 4):
        assert len(render(history[:index]).token_ids) - 1 in prompt.boundaries


def test_each_result_follows_its_own_call(rig):
    made = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "abc"]
    results = [result(name.upper()) | {"tool_call_id": name} for name in "ba"]
    history = [*OPENING, assistant("Three.") | {"tool_calls": made}, *results, user("Stop.")]
    text = following(rendered(rig, history), "weather?")
    said = re.findall(r'Three|to=functions\.\w|functions\.\w to=|"\w"|Stop', text)
    assert " ".join(said) == (
        'Three to=functions.b functions.b to= "B" to=functions.a functions.a to= "A" '
        "to=functions.c Stop"
    )


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_comes_back_by_any_name(rig, field):
    call = {"tool_calls": [{"function": {"name": "clock"}}], field: "Hm."}
    assert THOUGHT + PREAMBLE in rendered(rig, [*OPENING, assistant("Let me look.") | call])


def test_what_the_template_would_raise_at_is_fitted(rig):
    days = {"properties": {"days": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [{"type": "function", "function": {"name": "plain", "parameters": days}}]
    raw = assistant(THOUGHT + FINAL + "Sunny.") | {"reasoning_content": ANALYSIS}
    text = rendered(rig, [*OPENING, raw, result("Stray.")], tools=tools)
    assert "days?: number, // default: 1" in text
    assert f"{FINAL}Hm. Sunny.<|end|><|start|>user<|message|><tool_response>\nStray." in text


@pytest.mark.parametrize(
    ("effort", "level"), [(None, "medium"), ("minimal", "low"), ("high", "high"), ("max", "high")]
)
def test_effort(rig, effort, level):
    text = rendered(rig, OPENING[1:], reasoning_effort=effort)
    assert f"Reasoning: {level}\n" in text
    assert text.endswith(f"weather?{NEXT}")
    fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
    assert rig.loaded.template.text(MessagesBody(messages=OPENING[1:], **fields).dialogue()) == text


def test_reasoning_off_is_an_empty_analysis(rig):
    text = rendered(rig, OPENING[1:], reasoning_effort="none")
    assert "Reasoning: low\n" in text
    assert text.endswith(f"weather?{NEXT}{ANALYSIS}{NEXT}")
    assert rig.loaded.template.text(MessagesBody(messages=OPENING[1:]).dialogue()) == text


def test_last_message_is_continued(rig):
    history = [*OPENING, assistant("I want")]
    ticket = ask(rig, history, " to=go<|return|>", continue_final_message=True)
    assert rig.loaded.tokenizer.decode(ticket.prompt).endswith(f"{FINAL}I want")
    assert parts(ticket) == ("", " to=go", [])
    forced = {"tools": TOOLS, "tool_choice": "required", "continue_final_message": True}
    assert parts(ask(rig, history, NEXT + CALL, **forced)) == ("", "", [("weather", ARGUMENTS)])


@pytest.mark.parametrize("seed", range(3))
def test_random_weights_make_a_valid_call_when_they_must(rig, seed):
    tools = [{"type": "function", "function": {"name": n, "parameters": BOUNDED}} for n in "ab"]
    choice = {"type": "function", "function": {"name": "b"}} if seed else "required"
    ticket = ask(rig, OPENING, tools=tools, tool_choice=choice, temperature=1, seed=seed)
    (call,) = ticket.output.calls
    jsonschema.validate(call.arguments, BOUNDED)
    assert (ticket.output.text, ticket.output.finish_reason) == ("", "stop")
    assert call.name in ("b" if seed else "ab")


def test_reasoning_is_closed_for_an_answer_even_if_the_model_would_write_markers(rig):
    encode = rig.loaded.tokenizer.encode
    bias = dict.fromkeys(encode("<|channel|><|message|><|call|><|return|>"), 100)
    bias |= dict.fromkeys(encode("analysis"), 50)
    wanted = schema(PLACE | {"additionalProperties": False})
    ticket = ask(rig, OPENING, response_format=wanted, logit_bias=bias, max_tokens=60)
    shape = f"{re.escape(ANALYSIS)}(analysis){{27}}{re.escape(NEXT + FINAL)}{{.*}}"
    assert re.fullmatch(shape, rig.loaded.tokenizer.decode(ticket.reply))
    jsonschema.validate(json.loads(ticket.output.text), PLACE)


@pytest.mark.parametrize("header", HEADERS[:4])
def test_schema_beside_tools_allows_a_call(rig, header):
    ticket = ask(rig, OPENING, THOUGHT + header + JSON, tools=TOOLS, response_format=schema(PLACE))
    assert parts(ticket) == ("Hm.", "", [("weather", ARGUMENTS)])


def test_markers_in_a_string_of_the_answer_are_kept(rig):
    answer = json.dumps({"a": NEXT + ANALYSIS})
    wanted = {"type": "json_object"}
    ticket = ask(rig, OPENING, THOUGHT + FINAL + answer, tools=TOOLS, response_format=wanted)
    assert parts(ticket) == ("Hm.", answer, [])


def test_schema_that_nothing_satisfies_is_refused(rig):
    with pytest.raises(RequestError, match="no text"):
        send(rig, OPENING, response_format=schema({"$ref": "#"}))


@pytest.fixture(scope="module")
def server(folder, template_of):
    with serving_scripted(folder, template_of("gptoss"), "--max-model-len", "2048") as server:
        came_back = re.escape(THOUGHT + PREAMBLE + AS_RENDERED)
        server.follow({came_back: THOUGHT + ANSWER, "": THOUGHT + PREAMBLE + CALL})
        yield server


@either_way
def test_chat_completes_a_tool_loop(server, stream):
    with server.client() as client:
        first = chat(client, stream, messages=OPENING, tools=TOOLS).choices[0]
        said = first.message
        second = chat(client, stream, messages=[*OPENING, said.model_dump(), result()], tools=TOOLS)
    assert (said.reasoning_content, said.content) == ("Hm.", "Let me look.")
    assert (said.tool_calls[0].function.arguments, first.finish_reason) == (JSON, "tool_calls")
    assert second.choices[0].message.content == "Sunny."


@either_way
def test_messages_completes_a_tool_loop(server, stream):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as claude:
        first = message(claude, stream, messages=OPENING[1:], tools=[CLAUDE_TOOL])
        thinking, text, use = first.content
        answer = user([{"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}])
        history = [OPENING[1], assistant(first.content), answer]
        second = message(claude, stream, messages=history, tools=[CLAUDE_TOOL])
    assert (thinking.thinking, text.text, use.input) == ("Hm.", "Let me look.", ARGUMENTS)
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert second.content[1].text == "Sunny."


@either_way
def test_responses_completes_a_tool_loop(server, stream):
    with server.client() as client:
        first = respond(client, stream, input=OPENING, tools=[FLAT_TOOL])
        reasoning, _, made = first.output
        answer = {"type": "function_call_output", "call_id": made.call_id, "output": "Sunny"}
        second = respond(client, stream, input=[*OPENING, *first.output, answer], tools=[FLAT_TOOL])
    assert (reasoning.content[0].text, first.output_text) == ("Hm.", "Let me look.")
    assert (made.name, made.arguments, second.output_text) == ("weather", JSON, "Sunny.")
    assert first.usage.output_tokens_details.reasoning_tokens == 5
