"""Tool calls and reasoning on the published templates."""

import json
import re

import jsonschema
import pytest

from tests.support.rig import Rig
from tests.support.scripted import save_talker
from tests.support.talk import TOOLS, ask, assistant, result, returned, send, system, user
from warmturn import RequestError
from warmturn.chat.schemas import typed

JSON_CALL = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln", "days": 2}}\n</tool_call>'
)
TAGGED_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Köln<|"|>,days:2}<tool_call|>'
KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
    '<|tool_call_argument_begin|>{"city": "Köln", "days": 2}'
    "<|tool_call_end|><|tool_calls_section_end|>"
)
# For each template: a call, how reasoning comes before it, and what comes between two.
WRITTEN = {
    "qwen3": (JSON_CALL, "<think>\nHm.\n</think>\n\n", "\n"),
    "qwen3_5_think": (TAGGED_CALL, "Hm.\n</think>\n\n", "\n"),
    "qwen3_5_nothink": (TAGGED_CALL, "", "\n"),
    "gemma3": (JSON_CALL, "", "\n"),
    "gemma4": (GEMMA_CALL, "<|channel>thought\nHm.\n<channel|>", ""),
    "llama3_1": ('{"name": "weather", "parameters": {"city": "Köln", "days": 2}}', "", None),
    "llama3_2": ('{"name": "weather", "parameters": {"city": "Köln", "days": 2}}', "", None),
    "granite": (JSON_CALL, "", "\n"),
    "kimi": (KIMI_CALL, "", ""),
    "kimi_k2": (KIMI_CALL, "", ""),
    "smollm2": (JSON_CALL, "", "\n"),
}
ARGUMENTS = {"city": "Köln", "days": 2}
OPENING = [system("Be brief."), user("What is the weather?")]
PLACE = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
BOUNDED = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "place": {"$ref": "#/$defs/place"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "either": {"anyOf": [{"type": "null"}, {"type": "boolean"}]},
    },
    "required": ["unit", "code", "days", "place", "either"],
    "additionalProperties": False,
    "$defs": {"place": PLACE | {"additionalProperties": False}},
}


@pytest.fixture(scope="module")
def kimi_talker(tmp_path_factory):
    roles = [f"<|im_{name}|>" for name in ("system", "user", "assistant", "middle")]
    return save_talker(tmp_path_factory.mktemp("kimi"), roles + re.findall("<.*?>", KIMI_CALL))


@pytest.fixture(scope="module", params=WRITTEN)
def rig(request, template_of):
    folder = request.getfixturevalue("kimi_talker" if "kimi" in request.param else "talker")
    rig = Rig(folder, chat_template=template_of(request.param))
    rig.call, rig.thought, rig.between = WRITTEN[request.param]
    yield rig
    rig.close()


def calls(ticket):
    return [(call.name, call.arguments) for call in ticket.output.calls]


@pytest.mark.parametrize("pieces", [lambda text: [text], list], ids=["tokens", "characters"])
def test_call_is_read_however_it_is_cut_up(rig, pieces):
    ticket = ask(rig, OPENING, pieces(rig.thought + rig.call), tools=TOOLS)
    assert calls(ticket) == [("weather", ARGUMENTS)]
    assert (ticket.output.text, ticket.output.finish_reason) == ("", "stop")
    assert ticket.output.reasoning == ("Hm." if rig.thought else "")


def test_tool_loop_recomputes_nothing_even_if_arguments_are_serialised_anew(rig):
    def compact(arguments):
        return json.dumps(arguments, separators=(",", ":"), ensure_ascii=True)

    first = ask(rig, OPENING, rig.thought + rig.call, tools=TOOLS, salt="loop")
    history = [*OPENING, returned(first, serialise=compact), result()]
    rig.rest()  # this vocabulary splits Llama's blank line otherwise once a reply follows it
    second, decode = ask(rig, history, "", tools=TOOLS, salt="loop"), rig.loaded.tokenizer.decode
    assert decode(second.prompt).startswith(decode(first.history[:-1]))
    assert "Sunny." in decode(second.prompt[-second.prefilled :])
    assert "days" not in decode(second.prompt[-second.prefilled :])


def test_text_and_several_calls(rig):
    if rig.between is None:
        pytest.skip("its reply is one call or none")
    reply = f"{rig.thought}Let me look.\n\n{rig.call}{rig.between}{rig.call}"
    ticket = ask(rig, OPENING, reply, tools=TOOLS)
    assert (ticket.output.text, calls(ticket)) == ("Let me look.", [("weather", ARGUMENTS)] * 2)
    assert len(calls(ask(rig, OPENING, reply, tools=TOOLS, parallel_tool_calls=False))) == 1


@pytest.mark.parametrize(("rig", "third"), [("kimi", 2), ("kimi_k2", 0)], indirect=["rig"])
def test_kimi_sees_ids_as_it_writes_them_and_clients_get_unique_ones(rig, third):
    clock = "<|tool_call_begin|>functions.clock:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    reply = KIMI_CALL.replace("<|tool_call_end|>", "<|tool_call_end|>" + clock)
    history, ids = list(OPENING), []
    for _ in range(2):
        ticket = ask(rig, history, reply, tools=TOOLS)
        assert (ticket.output.text, calls(ticket)) == ("", [("weather", ARGUMENTS), ("clock", {})])
        ids += [call.id for call in ticket.output.calls]
        history += [returned(ticket), result(), result()]  # all with the same id
    assert len(set(ids)) == 4
    prompt = rig.loaded.tokenizer.decode(ask(rig, history, "", tools=TOOLS).prompt)
    assert reply in prompt
    first, second = ["weather:0", "clock:1"], [f"weather:{third}", f"clock:{third + 1}"]
    assert re.findall(r"functions\.(\w+:\d)", prompt) == 2 * first + 2 * second


def test_argument_may_hold_the_closing_marker(rig):
    city = f"a {rig.loaded.template.syntax.calls.closer} b"
    ticket = ask(rig, OPENING, rig.thought + rig.call.replace("Köln", city), tools=TOOLS)
    assert calls(ticket) == [("weather", ARGUMENTS | {"city": city})]


def test_cut_off_call_is_text(rig):
    whole = ask(rig, OPENING, rig.thought + rig.call, tools=TOOLS)
    for short in range(2 + bool(rig.loaded.template.syntax.calls.section[1]), 12):
        limit = len(whole.reply) - short
        output = ask(rig, OPENING, rig.thought + rig.call, tools=TOOLS, max_tokens=limit).output
        assert (output.calls, output.finish_reason) == ([], "length")
        assert output.text
        assert rig.call.startswith(output.text)


def test_malformed_call_is_text(rig):
    broken = {rig.call.replace(*pair) for pair in [("}", ""), (":", ""), ("2}", "NaN}")]}
    broken |= {rig.call.replace(f'"{key}"', '"args"') for key in ("arguments", "parameters")}
    broken |= {rig.call.replace(tag, tag[:-1]) for tag in ("=weather>", "=city>")}
    for text in broken - {rig.call}:
        output = ask(rig, OPENING, rig.thought + text, tools=TOOLS).output
        assert (output.text, output.calls, output.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize("tools", [TOOLS, None])
@pytest.mark.parametrize("text", ["Plain <think> and <tool text.\n", '{"name": "Ann"}'])
def test_other_text_is_left_as_it_is(rig, tools, text):
    output = ask(rig, OPENING, rig.thought + text, tools=tools).output
    assert (output.text, output.calls) == (text, [])


def test_tool_choice_none_keeps_the_prompt_and_reads_no_call(rig):
    free, none = (ask(rig, OPENING, rig.call, tools=TOOLS, tool_choice=c) for c in ("auto", "none"))
    assert (none.prompt, calls(none)) == (free.prompt, [])


def test_history_as_agents_send_it_only_ever_grows(rig):
    call = {"id": "1", "function": {"name": "clock", "arguments": "{}"}}
    turns = [
        [system("One."), system("Two.") | {"role": "developer"}, user("Go."), user("Now.")],
        [system("Three.")],
        [assistant("Both.") | {"tool_calls": [call, call]}, result("Noon."), result("Midday.")],
        [system("Four.") | {"role": "developer"}],
        [assistant("Done."), system("Five."), user("Thanks.")],
    ]
    history, texts = [], []
    for turn in turns:
        history += turn
        ticket = ask(rig, history, "", tools=TOOLS, add_generation_prompt=False)
        texts.append(
            rig.loaded.tokenizer.decode(ticket.prompt).replace("<think>\n\n</think>\n\n", "")
        )
    words = [
        "One.\n\nTwo.",
        "Go.",
        "Now.",
        "Three.",
        "Noon.",
        "Midday.",
        "Four.",
        "Five.",
        "Thanks.",
    ]
    places = [texts[-1].index(word) for word in words]
    assert places == sorted(places)
    assert "Both." in texts[-1]
    for text, last in zip(texts, ["Now.", "Three.", "Midday.", "Four."], strict=False):
        assert texts[-1].startswith(text[: text.index(last)])


@pytest.mark.parametrize("seed", range(3))
def test_random_weights_make_valid_calls_when_they_must(rig, seed):
    tools = [{"type": "function", "function": {"name": n, "parameters": BOUNDED}} for n in "ab"]
    options = {"tools": tools, "temperature": 1, "seed": seed, "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "b"}}
    output = ask(rig, OPENING, tool_choice=named if seed else "required", **options).output
    (call,) = output.calls
    jsonschema.validate(call.arguments, BOUNDED)
    assert (output.text, output.finish_reason) == ("", "stop")
    assert call.name in ("b" if seed else "ab")


@pytest.mark.parametrize(
    "root",
    [{"$ref": "#/$defs/b"}, {"allOf": [{"$ref": "#/$defs/b"}]}, {"anyOf": [{"$ref": "#/$defs/b"}]}],
)
def test_forced_call_follows_a_schema_that_is_not_a_plain_object(rig, root):
    schema = root | {"$defs": BOUNDED["$defs"] | {"b": BOUNDED}}
    tools = [{"type": "function", "function": {"name": "a", "parameters": schema}}]
    (call,) = ask(
        rig, OPENING, tools=tools, tool_choice="required", parallel_tool_calls=False
    ).output.calls
    jsonschema.validate(call.arguments, schema)


def test_schema_beside_tools_allows_the_answer_and_calls(rig):
    wanted = {"type": "json_schema", "json_schema": {"schema": PLACE}}
    for reply in ('{"x": true}', rig.call):
        if "<|" not in reply:  # Gemma 4's calls are forced as plain JSON
            output = ask(
                rig, OPENING, rig.thought + reply, tools=TOOLS, response_format=wanted
            ).output
            assert (output.text, len(output.calls)) == (
                ("", 1) if reply == rig.call else (reply, 0)
            )


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ('"a\\nb"', {"type": "string", "minLength": 1}, '"a\\nb"'),
        ("5", {"type": "string"}, "5"),
        ("12345678901234567890", {"type": "number"}, 12345678901234567890),
        ("None", {"type": ["string", "null"], "enum": ["None", "a"]}, "None"),
        ("True", {"anyOf": [{"type": "boolean"}, {"type": "null"}]}, True),
        ("[1]", {}, [1]),
        ("many", {"type": "integer"}, "many"),
    ],
)
def test_type_of_an_argument_between_tags(text, schema, value):
    assert typed(text, schema, is_forced=False) == value


def test_call_of_a_tool_that_is_not_allowed_is_text(rig):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    output = ask(rig, OPENING, rig.thought + rig.call, tools=TOOLS, tool_choice=allowed).output
    assert (output.text, output.calls) == (rig.call, [])


def test_reasoning_can_stay_in_the_text(rig):
    reply = rig.thought + "  Indented."
    assert ask(rig, OPENING, reply).output.text == "  Indented."
    assert ask(rig, OPENING, reply, separate_reasoning=False).output.text == reply


def test_random_weights_follow_a_schema(rig):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": BOUNDED}}
    ticket = send(rig, OPENING, response_format=wanted, temperature=1, seed=0, n=3)
    rig.drain()
    answers = [json.loads(output.text) for output in ticket.outputs.values()]
    for answer in answers:
        jsonschema.validate(answer, BOUNDED)
    assert len({json.dumps(answer) for answer in answers}) == 3


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": 5}, "type"),
        ({"$ref": "#"}, "no text"),
        ({"properties": dict.fromkeys(map(str, range(1001)), True)}, "1,001 properties"),
    ],
)
def test_schema_that_cannot_be_enforced_is_refused(rig, schema, named):
    with pytest.raises(RequestError, match=named):
        send(
            rig, OPENING, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
        )
