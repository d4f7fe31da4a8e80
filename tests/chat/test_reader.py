"""What models really write, slips and all, and how it streams."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmturn.chat import formats
from warmturn.chat.harmony.markup import HARMONY
from warmturn.chat.reader import Reader
from warmturn.chat.text import StopStrings
from warmturn.dialogue import Form, Tool
from warmturn.request import Output, Sampling

THINK, CHANNEL = formats.THOUGHT_FORMATS[:2]
JSON, TAGGED = formats.Syntax(formats.JSON_IN_TAGS, THINK), formats.Syntax(formats.TAGGED, THINK)
GEMMA, KIMI = formats.Syntax(formats.GEMMA, CHANNEL), formats.Syntax(formats.KIMI, THINK)
LLAMA = formats.Syntax(formats.BARE_JSON, None)
PROPERTIES = {"a": {"type": "string"}, "n": {"type": "integer"}, "any": {"description": "Any."}}
FORM = Form((Tool("f", parameters={"properties": PROPERTIES}), Tool("g")))
Q = '<|"|>'
F, G = ("f", {"a": "x"}), ("g", {})
CALLS = {
    JSON: '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>',
    TAGGED: "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>",
    GEMMA: f"<|tool_call>call:f{{a:{Q}x{Q}}}<tool_call|>",
    KIMI: "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
    '<|tool_call_argument_begin|>{"a": "x"}<|tool_call_end|><|tool_calls_section_end|>',
    LLAMA: '{"name": "f", "parameters": {"a": "x"}}',
    HARMONY: '<|channel|>commentary to=functions.f json<|message|>{"a": "x"}',
}
EVERY_SYNTAX = pytest.mark.parametrize(
    "syntax", CALLS, ids=["json", "tagged", "gemma", "kimi", "llama", "harmony"]
)
THINKERS = pytest.mark.parametrize("syntax", [JSON, TAGGED, GEMMA, KIMI], ids=list("jtgk"))


def outputs(syntax, pieces, form=FORM, finish="stop", **sampling):
    stops = StopStrings(Sampling(**sampling))
    reader = Reader(syntax, form, None, stops)
    for output in [*(Output(0, piece) for piece in pieces), Output(0, finish_reason=finish)]:
        reader.read(output)
        yield output
        if stops.found:
            return


def read(syntax, text, **options):
    """The reasoning, the text and the calls, which are the same however the reply is cut up."""
    found = []
    for pieces in ([text], list(text)):
        whole = Output(0)
        for output in outputs(syntax, pieces, **options):
            whole.extend(output)
        for delta in whole.call_deltas:
            if call := whole.completed_by(delta):
                assert (delta.name, json.loads(delta.arguments)) == (call.name, call.arguments)
            else:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(delta.arguments)
        assert {call.id for call in whole.calls} <= {delta.id for delta in whole.call_deltas}
        found.append((whole.reasoning, whole.text, [(c.name, c.arguments) for c in whole.calls]))
    assert found[0] == found[1]
    return found[0]


def tags(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("syntax", "reply", "calls"),
    [
        (JSON, tags('{"name": "f", "arguments": {"a": "x\ny\tz"}}'), [("f", {"a": "x\ny\tz"})]),
        (JSON, tags(r'{"name": "f", "arguments": {"a": "\d\'\u"}}'), [("f", {"a": r"\d'\u"})]),
        (JSON, tags(r'{"name":"f","arguments":{"a":"\ud83d\ude00\ud83d"}}'), [("f", {"a": "😀�"})]),
        (JSON, tags("{'name': 'f', 'arguments': {'any': [True,],}}"), [("f", {"any": [True]})]),
        (JSON, CALLS[JSON].replace('"x"', '"""x = "y"\n"""'), [("f", {"a": 'x = "y"\n'})]),
        (JSON, CALLS[JSON].replace('"x"', "'''it's\\n'''"), [("f", {"a": "it's\n"})]),
        (JSON, tags('{"arguments": {"a": "x"}, "name": "f"}'), [F]),
        (JSON, tags(r'{"name": "f", "arguments": "{\"a\": \"x\"}"}'), [F]),
        (JSON, tags('{"type": "function", "function": {"name": "g", "arguments": null}}'), [G]),
        (JSON, tags('{"name": "f", "arguments": {"a": "x"}'), [F]),
        (JSON, tags('{"name": "f", "arguments": {"a": "x"}}}'), [F]),
        (JSON, tags('[{"name": "f", "parameters": {"a": "x"}}, {"name": "g"}]'), [F, G]),
        (JSON, tags('{"name": "unknown"}'), [("unknown", {})]),
        (JSON, CALLS[JSON].removesuffix("</tool_call>") * 2, [F, F]),
        (JSON, CALLS[JSON] + "\n</tool_call>\n</think>\n", [F]),
        (JSON, "<tool_call>\n" + CALLS[JSON], [F]),
        (JSON, tags('```json\n{"name": "f", "arguments": {"a": "x"}}\n```'), [F]),
        (JSON, tags('{{"name": "f", "arguments": {"a": "x"}}}'), [F]),
        (JSON, tags('{"id": 0, "name": "g", "arguments": {}, "index": 0}'), [G]),
        (TAGGED, CALLS[JSON], [F]),
        (TAGGED, "<tool_call>\n" + CALLS[TAGGED], [F]),
        (TAGGED, CALLS[TAGGED].replace("</parameter>\n</function>\n", ""), [F]),
        (TAGGED, CALLS[TAGGED].removesuffix("</function>\n</tool_call>"), [F]),
        (
            TAGGED,
            CALLS[TAGGED].replace("x", "Use <parameter=n>.\n</tool_call>"),
            [("f", {"a": "Use <parameter=n>.\n</tool_call>"})],
        ),
        (TAGGED, CALLS[TAGGED].removeprefix("<tool_call>\n"), [F]),
        (TAGGED, "<function=g></function>\n<function=f><parameter=a>x</function>", [G, F]),
        (TAGGED, CALLS[TAGGED].replace("</parameter>\n", ""), [F]),
        (TAGGED, CALLS[TAGGED].replace("</function>\n", ""), [F]),
        (TAGGED, CALLS[TAGGED] + "\n</function>\n</tool_call>", [F]),
        (TAGGED, tags("<function=g>\n</function>\n<function=g>\n</function>"), [G, G]),
        (
            TAGGED,
            tags("<function=f>\n<parameter=a>\nx\n<parameter=n>\n2\n</parameter>\n</function>"),
            [("f", {"a": "x", "n": 2})],
        ),
        (
            TAGGED,
            CALLS[TAGGED].replace("x", "</parameter>.\n<parameter=b>\n</function>.\n"),
            [("f", {"a": "</parameter>.\n<parameter=b>\n</function>.\n"})],
        ),
        (
            GEMMA,
            f"<|tool_call>call:g{{-n:5,Content-Type:{Q}a\\n{Q},b c:{{$x:[None]}}}}<tool_call|>",
            [("g", {"-n": 5, "Content-Type": "a\\n", "b c": {"$x": [None]}})],
        ),
        (GEMMA, f"<|tool_call>:f{{{Q}a{Q}: x}}<tool_call|><tool_call|>", [F]),
        (GEMMA, "<|tool_call>call:g<tool_call|>", [G]),
        (
            GEMMA,
            f"<|tool_call>call:g{{page[size]:5,xml:lang:{Q}en{Q},at:12:30}}<tool_call|>",
            [("g", {"page[size]": 5, "xml:lang": "en", "at": "12:30"})],
        ),
        (LLAMA, f"{CALLS[LLAMA]} ; {CALLS[LLAMA]}", [F, F]),
        (KIMI, "<|tool_call_begin|>g:1<|tool_call_argument_begin|><|tool_call_end|>", [G]),
        (LLAMA, f'\n{CALLS[LLAMA]}; {{"name": "g", "arguments": {{}}}};', [F, G]),
        (LLAMA, '{"type": "function", "name": "f", "parameters": {"a": "x"}}}', [F]),
        (HARMONY, CALLS[HARMONY].replace("x", "x\n"), [("f", {"a": "x\n"})]),
    ],
)
def test_slips_that_leave_no_doubt_are_read(syntax, reply, calls):
    assert read(syntax, reply) == ("", "", calls)


@pytest.mark.parametrize(
    ("syntax", "reply"),
    [
        (JSON, tags('{"name": "f", "arguments": {"a": "say "}" now"}}')),
        (JSON, tags('{"name": "f", "a": "x"}')),
        (JSON, tags('{"name": "f", "arguments": {"n": 1e999}}')),
        (JSON, tags('{"name": "f", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}")),
        (JSON, "Write `<tool_call>`, and then `</tool_call>` or `</think>` after it."),
        (TAGGED, "#include <function=unknown> and </function> in a line."),
        (JSON, tags('{"name": "f", "id": "42"}')),
        (JSON, "End it so:\n```\n</think>\n</tool_call>\n```"),
        (TAGGED, '<function name="a">\n  <body/>\n</function>\nThat is the XML.'),
        (LLAMA, '{"name": "f"} {"name": "unknown", "parameters": {}} f() { return; }'),
    ],
    ids=range(10),
)
def test_what_is_in_doubt_stays_text(syntax, reply):
    assert read(syntax, reply) == ("", reply, [])


def test_call_quoted_in_a_call_that_is_cut_off_is_not_made():
    reply = "<tool_call>\n<function=f>\n<parameter=a>\nSo: <function=g></function> and"
    assert read(TAGGED, reply, finish="length") == ("", reply, [])


@pytest.mark.parametrize(
    ("text", "value"),
    [("5", 5), ("true", True), ("None", None), ("[1]", [1]), ("5 days", "5 days"), ('"a"', '"a"')],
)
@pytest.mark.parametrize("key", ["any", "unlisted"])
def test_argument_without_a_type_has_its_json_type(key, text, value):
    reply = tags(f"<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>")
    assert read(TAGGED, reply)[2] == [("f", {key: value})]


@pytest.mark.parametrize("reference", ["#/properties/b", "#/properties/c/anyOf/0"])
def test_argument_has_the_type_of_another_that_it_refers_to(reference):
    properties = {"a": {"$ref": reference}, "b": {"type": "string"}}
    properties["c"] = {"anyOf": [{"type": "string"}]}
    form = Form((Tool("f", parameters={"properties": properties}),))
    assert read(TAGGED, CALLS[TAGGED].replace("x", "123"), form=form)[2] == [("f", {"a": "123"})]


@THINKERS
@pytest.mark.parametrize("closes", [False, True])
def test_call_with_which_reasoning_ends_is_made_once(syntax, closes):
    opener, closer, call = syntax.thought.opener, syntax.thought.closer, CALLS[syntax]
    reply = f"{opener}\nHm.\n{call}\n" + closer * closes
    assert read(syntax, reply) == ("Hm.", "", [F])
    if closes:
        assert read(syntax, reply + call) == ("Hm.", "", [F])
        doubled = reply.replace(closer, syntax.calls.closer + closer)
        assert read(syntax, doubled + "Wait.") == ("Hm.", "Wait.", [F])
        assert read(syntax, reply + "Wait." + call.replace("x", "y")) == (
            ("Hm.", "Wait.", [F, ("f", {"a": "y"})])
        )


@THINKERS
def test_call_that_is_only_drafted_counts_if_the_reply_has_nothing_else(syntax):
    thought = f"I could write {CALLS[syntax]} or not."
    reply = syntax.thought.opener + thought + syntax.thought.closer
    assert read(syntax, reply + "No need.") == (thought, "No need.", [])
    assert read(syntax, reply + CALLS[syntax].replace("x", "y"))[2] == [("f", {"a": "y"})]
    assert read(syntax, reply) == (thought, "", [F])
    assert read(syntax, reply, finish="length")[2] == []


def test_unfinished_call_in_reasoning_does_not_take_the_answer_with_it():
    thought = 'It begins <tool_call>{"name": "f'
    assert read(JSON, f"<think>{thought}</think>Done.") == (thought, "Done.", [])


def test_stray_markers_of_reasoning_are_dropped():
    assert read(JSON, "<think>Hm.</think>\n</think>\n\nDone.\n</think>") == ("Hm.", "Done.", [])
    reply = "Done.<|channel>thought\nHm.<channel|><channel|>"
    assert read(GEMMA, reply) == ("Hm.", "Done.", [])


@EVERY_SYNTAX
def test_name_and_arguments_stream_as_they_come(syntax):
    reply = CALLS[syntax].replace("x", "one two three four", 1)
    seen = [o.call_deltas for o in outputs(syntax, reply[: reply.index("four")], finish=None)]
    deltas = [delta for each in seen for delta in each]
    assert (deltas[0].name, deltas[0].is_first) == ("f", True)
    assert "".join(delta.arguments for delta in deltas) == '{"a": "one two three '


@EVERY_SYNTAX
def test_stop_string_ends_only_the_text(syntax):
    thought = "<|channel|>analysis<|message|>Hm, x.<|end|><|start|>assistant"
    if syntax is not HARMONY:
        thought = f"{syntax.thought.opener}Hm, x.{syntax.thought.closer}" if syntax.thought else ""
    reply = thought + CALLS[syntax]
    assert read(syntax, reply, stop="x") == read(syntax, reply)
    text = "<|channel|>final<|message|>A x b" if syntax is HARMONY else "A x b"
    assert read(syntax, thought + text, stop="x") == ("Hm, x." if thought else "", "A ", [])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=150)
@given(st.dictionaries(st.text(), VALUES, max_size=3), st.booleans(), st.sampled_from([None, 1]))
def test_any_json_is_read_as_json_reads_it(arguments, is_ascii, indent):
    text = json.dumps({"name": "g", "arguments": arguments}, ensure_ascii=is_ascii, indent=indent)
    assert read(JSON, tags(text)) == ("", "", [("g", arguments)])
    streamed = [d.arguments for o in outputs(JSON, tags(text)) for d in o.call_deltas]
    assert "".join(streamed) == json.dumps(arguments, ensure_ascii=False)


@EVERY_SYNTAX
@settings(max_examples=150)
@given(data=st.data())
def test_mangled_replies_read_alike_however_they_are_cut_up(syntax, data):
    call = CALLS[syntax]
    parts = st.builds(lambda a, b: call[a:b], *[st.integers(0, len(call))] * 2)
    markers = st.sampled_from([call, "<think>", "</think>", "<channel|>", "\n", "word", "\\"])
    reply = "".join(data.draw(st.lists(parts | markers, max_size=6)))
    _, text, _ = read(syntax, reply)
    assert len(text) <= len(reply) + 2
