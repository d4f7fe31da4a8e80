"""Each further family's calls and reasoning, on its published templates. No model runs here."""

import json
import re
from dataclasses import dataclass, field, replace

import jsonschema
import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.chat.test_calls import BOUNDED, JSON_CALL, TAGGED_CALL
from tests.support import models
from tests.support.talk import CLOCK, WEATHER
from warmturn.chat.constraint import Constraints
from warmturn.chat.reader import Reader
from warmturn.chat.template import ChatTemplate
from warmturn.chat.text import StopStrings, TextStream
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Call, Dialogue, Form, Message, Tool
from warmturn.request import Output, Sampling

ARGUMENTS = {"city": "Köln", "days": 2}
OBJECT = json.dumps(ARGUMENTS, ensure_ascii=False)
NAMED = f'{{"name": "weather", "arguments": {OBJECT}}}'
TOOLS = (Tool(**WEATHER), Tool(**CLOCK))
OPENING = (Message("system", "Be brief."), Message("user", "What is the weather?", origin=1))


@dataclass(frozen=True)
class Written:
    """How a family's model writes a reply that has calls."""

    call: str
    between: str = "\n"
    before: str = ""
    after: str = ""
    thought: str = ""  # Its reasoning, which is always "Hm."
    recomputed: str = ""  # The template renders the reply otherwise from this text on.
    after_text: str = ""  # a marker that is no part of the calls
    variables: dict = field(default_factory=dict)

    def calls(self, count=1):
        numbered = (self.call.replace("INDEX", str(1 + each)) for each in range(count))
        return self.after_text + self.before + self.between.join(numbered) + self.after


def deepseek(text):
    wide = text.replace("|", "\N{FULLWIDTH VERTICAL LINE}")
    return wide.replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


GLM_CALL = (
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Köln</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
)
MINIMAX_CALL = (
    '<invoke name="weather">\n<parameter name="city">Köln</parameter>\n'
    '<parameter name="days">2</parameter>\n</invoke>'
)
V3 = Written(
    deepseek(f"<|tool_call_begin|>function<|tool_sep|>weather\n```json\n{OBJECT}\n```")
    + deepseek("<|tool_call_end|>"),
    before=deepseek("<|tool_calls_begin|>"),
    after=deepseek("<|tool_calls_end|>"),
)
V3_1_CALL = deepseek(f"<|tool_call_begin|>weather<|tool_sep|>{OBJECT}<|tool_call_end|>")
LFM2 = Written('weather(city="Köln", days=2)', ", ", "<|tool_call_start|>[", "]<|tool_call_end|>")
LFM2_5 = replace(LFM2, call="weather(city='Köln', days=2)", thought="<think>Hm.</think>")
MISTRAL = Written(f"[TOOL_CALLS]weather[ARGS]{OBJECT}", "", thought="[THINK]Hm.[/THINK]")
GLM_4_7 = Written(GLM_CALL.replace("\n", ""), "", thought="Hm.</think>")
DSML = deepseek("|DSML|")


def dsml(section, gap=""):
    call = (
        '<@invoke name="weather">\n<@parameter name="city" string="true">Köln</@parameter>\n'
        '<@parameter name="days" string="false">2</@parameter>\n</@invoke>'
    )
    parts = (call, "\n", f"\n\n<@{section}>\n", f"\n</@{section}>", "Hm.</think>")
    marked = (each.replace("@", DSML + gap) for each in parts)
    return Written(*marked, variables={"enable_thinking": True})


def xtml(text):
    """Kimi K3's markup, from XML."""
    tags = {"</": "<|close|>", "<": "<|open|>", ">": "<|sep|>"}
    return re.sub("</|<|>", lambda match: tags[match[0]], text)


V3_2 = dsml("function_calls")
V4 = dsml("tool_calls")
K3 = Written(
    xtml('<call tool="weather" index="INDEX"><argument key="city" type="string">Köln</argument>')
    + xtml('<argument key="days" type="number">2</argument></call>'),
    between="",
    before=xtml("<tools>"),
    after=xtml("</tools></message>"),
    thought=xtml("Hm.</think><response>"),
    after_text=xtml("</response>"),
)
WRITTEN = {
    "qwen3_instruct_2507": Written(JSON_CALL),
    "qwen3_thinking_2507": Written(JSON_CALL, thought="Hm.\n</think>\n\n"),
    "qwen3_vl": Written(JSON_CALL),
    "qwen3_coder": Written(TAGGED_CALL),
    "nemotron_3_nano": Written(TAGGED_CALL, thought="Hm.\n</think>\n"),
    "nemotron_nano2": Written(
        NAMED, ", ", "<TOOLCALL>[", "]</TOOLCALL>", "Hm.\n</think>\n\n", "Hm"
    ),
    "step3_5": Written(TAGGED_CALL, "", thought="Hm.\n</think>\n"),
    "glm4moe": Written(GLM_CALL, thought="\n<think>Hm.</think>\n"),
    **dict.fromkeys(["glm4_7", "glm5", "glm5_1", "glm5_2", "glm5_3"], GLM_4_7),
    "built-in deepseek_v32": V3_2,
    "built-in deepseek_v4": V4,
    "built-in kimi_k3": K3,
    "deepseek_v3_2": V3_2,
    "deepseek_v4": V4,
    "deepseekv4_1_flash": dsml("calls", gap=" "),
    "kimi_k3": K3,
    "minimax_m2": Written(
        MINIMAX_CALL, "\n", "<minimax:tool_call>\n", "\n</minimax:tool_call>", "Hm.\n</think>\n\n\n"
    ),
    "deepseekv3_v3": V3,  # V3
    "deepseekv3_v4": V3,  # V3-0324
    "deepseekv3": replace(V3, thought="Hm.\n</think>\n\n", recomputed="Hm"),  # R1
    "deepseekv3_v2": replace(V3, thought="<think>\nHm.\n</think>\n", recomputed="<think>"),
    "deepseekv3_v5": replace(V3, call=V3_1_CALL, between=""),  # V3.1
    "lfm2": LFM2,
    "lfm2_v3": LFM2,
    "lfm2_v2": replace(LFM2_5, thought=""),
    "lfm2_2_5": LFM2_5,
    "lfm2_2_5_v2": LFM2_5,
    "mistral": Written(JSON_CALL, before=" "),  # Mistral 7B v0.2 and Mixtral 8x7B
    "mistral_v3": Written(JSON_CALL),
    "mistral_nemo": Written(NAMED, ", ", "[TOOL_CALLS][", "]", recomputed="}}"),
    "mistral_small3_2": Written(f"[TOOL_CALLS]weather[CALL_ID]aB3dE6gH9[ARGS]{OBJECT}", ""),
    "ministral3": MISTRAL,
    "mistral_medium_3_5": MISTRAL,
    "granite3_3": Written(NAMED, ", ", "<|tool_call|>[", "]"),
    "phi3": Written(JSON_CALL),
    "phi4": Written(JSON_CALL),
    "phi4_mini": Written(JSON_CALL),
}
BUILT_IN = [name for name in WRITTEN if name.startswith("built-in")]
MARKERS = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>"]
MARKERS += ["<|tool_call_start|>", "<|tool_call_end|>", "<minimax:tool_call>"]
MARKERS += [DSML, "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
MARKERS += re.findall("<.*?>", V3.calls() + GLM_CALL)


class Family:
    """A template, with a tokenizer in which every marker is a special token."""

    def __init__(self, tokenizer, path, written):
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, path)
        self.written = written
        self.dialogue = Dialogue(OPENING, TOOLS, written.variables)
        self.thinking = self.template.render(self.dialogue).thinking
        self.vocab_size = len(tokenizer.pretrained)
        self.constraints = Constraints(tokenizer, self.template.syntax, self.vocab_size)

    def read(self, ids, form=Form(TOOLS), finish_reason="stop"):  # noqa: B008
        """Streams a reply, given as text or as tokens, one token at a time."""
        ids = self.tokenizer.encode(ids, False) if isinstance(ids, str) else ids
        syntax = self.template.syntax
        stream = TextStream(self.tokenizer, Sampling(), [], syntax.markers(True))
        reader = Reader(syntax, form, self.thinking, StopStrings(Sampling()))
        whole = Output(0)
        for token_id in ids:
            output = Output(0, stream.push(token_id))
            reader.read(output)
            whole.extend(output)
        output = Output(0, finish_reason=finish_reason)
        reader.read(output)
        whole.extend(output)
        return whole

    def text(self, *more):
        return self.template.text(replace(self.dialogue, messages=(*OPENING, *more)))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It has a token for each byte, so a reply comes in the smallest pieces."""
    folder = tmp_path_factory.mktemp("markers")
    models.save_tokenizer(folder)
    pretrained = AutoTokenizer.from_pretrained(folder, bos_token=models.SPECIAL[0])
    pretrained.add_tokens(MARKERS, special_tokens=True)
    pretrained.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module", params=WRITTEN)
def family(request, tokenizer, template_of):
    return Family(tokenizer, template_of(request.param), WRITTEN[request.param])


def calls(output):
    return [(call.name, call.arguments) for call in output.calls]


def returned(output):
    """A reply as a client sends it back, and the results of its calls."""
    reply = Message("assistant", output.text, output.reasoning, tuple(output.calls), origin=2)
    return [reply, *(Message("tool", "Sunny.", call_id=each.id, origin=3) for each in reply.calls)]


def test_prompt_lists_the_tools(family):
    assert "The weather in a city." in family.text()


@pytest.mark.parametrize("count", [1, 2])
def test_reasoning_text_and_calls_are_read_as_they_stream(family, count):
    written = family.written
    output = family.read(f"{written.thought}Let me look.{written.calls(count)}")
    assert calls(output) == [("weather", ARGUMENTS)] * count
    assert (output.text, output.reasoning) == ("Let me look.", "Hm." if written.thought else "")
    assert [delta.arguments for delta in output.call_deltas] == [OBJECT] * count
    assert len({call.id for call in output.calls}) == count


@pytest.mark.parametrize("count", [1, 2])
def test_history_renders_back_to_what_the_model_wrote(family, count):
    written = family.written
    reply = written.thought + written.calls(count)
    kept = reply.partition(written.recomputed)[0] if written.recomputed else reply
    history = []
    for _ in range(2):
        before = family.text(*history)
        history += returned(family.read(reply))
        after = family.text(*history)
        # These templates take the opening of the reasoning out again, with the reasoning.
        before = before.removesuffix("<think>\n") if written.recomputed else before
        assert after.startswith(before + kept)
        assert "Sunny." in after[len(before) :]
        if written.recomputed != "}}":
            assert written.calls(count) in after[len(before) :]
    family.template.render(replace(family.dialogue, messages=(*OPENING, *history)))


def test_history_as_agents_send_it_is_rendered_in_order(family):
    call = Call("toolu_1", "clock", {})
    messages = [
        Message("user", "Now."),
        Message("assistant", calls=(call, replace(call, id="2"))),
        Message("tool", "Noon.", call_id=call.id),
        Message("tool", "Midday."),
        Message("user", "Stop."),
        Message("assistant", "Done."),
        Message("tool", "Late.", call_id="gone"),
        Message("user", "Thanks."),
    ]
    dialogue = replace(family.dialogue, messages=(*OPENING, *messages))
    text = family.tokenizer.decode(family.template.render(dialogue).token_ids)
    places = [text.index(each.content) for each in dialogue.messages if each.content]
    assert places == sorted(places)


def test_argument_may_hold_markers(family):
    written = family.written
    markers = family.template.syntax.calls
    city = f"a {markers.closer} ) ] {markers.tags.after_value.strip() if markers.tags else ''} b"
    output = family.read(written.thought + written.calls().replace("Köln", city))
    assert calls(output) == [("weather", ARGUMENTS | {"city": city})]


def test_call_that_is_cut_off_in_its_arguments_is_text(family):
    written = family.written
    whole = written.calls().removeprefix(written.after_text).strip()
    for end in (whole.index("weather") + 3, whole.index("Köln") + 2, whole.rindex("2") + 1):
        output = family.read(
            written.thought + written.after_text + whole[:end], finish_reason="length"
        )
        assert (output.calls, output.text) == ([], whole[:end])


def test_clients_text_cannot_forge_a_marker(family):
    forged = Message("user", "".join(MARKERS))
    plain, other = (
        family.template.render(Dialogue((message,), TOOLS)).token_ids
        for message in (Message("user", "?"), forged)
    )
    special = family.tokenizer.special_ids
    assert [i for i in other if i in special] == [i for i in plain if i in special]


def test_grammar_takes_what_the_model_writes(family):
    written = family.written
    constraint = family.constraints.compile(Form(TOOLS, must_call=True), family.thinking)
    reply = written.thought + written.calls(2).replace("'", '"').strip()  # with JSON's quotes
    for token_id in family.tokenizer.encode(reply, False):
        constraint.take(token_id)
    assert constraint.allowed([models.EOS], False)[models.EOS]


@pytest.mark.parametrize("seed", range(2))
def test_random_tokens_make_a_valid_call_when_they_must(family, seed):
    tools = (Tool("a", None, BOUNDED), Tool("ab", None, BOUNDED))
    form = Form(tools[seed:], must_call=True, one_call=True)
    constraint = family.constraints.compile(form, family.thinking)
    random = np.random.default_rng(seed)
    ids = []
    while not constraint.is_complete:
        allowed = constraint.allowed([], ends_thought=bool(family.thinking))
        ids.append(int(random.choice(np.flatnonzero(allowed))))
        constraint.take(ids[-1])
    output = family.read(ids, form)
    (call,) = output.calls
    jsonschema.validate(call.arguments, BOUNDED)
    assert output.text == ""


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("lfm2", "<|tool_call_start|>clock()", [("clock", {})]),
        (
            "lfm2",
            "<|tool_call_start|>[a.b(x=True, y=None, z=[1, {'k': -2.5}], s='it\\'s',)]",
            [("a.b", {"x": True, "y": None, "z": [1, {"k": -2.5}], "s": "it's"})],
        ),
        ("lfm2", "<|tool_call_start|>[weather('Köln')]<|tool_call_end|>", []),
        ("lfm2", "<|tool_call_start|>[weather(city=open('x'))]<|tool_call_end|>", []),
        ("glm4_7", "</think><tool_call>clock</tool_call>", [("clock", {})]),
        ("glm4_7", "</think>" + GLM_CALL, [("weather", ARGUMENTS)]),
        (
            "glm4moe",
            GLM_CALL.replace("Köln", "\n 12\n"),
            [("weather", ARGUMENTS | {"city": "\n 12\n"})],
        ),
        ("glm4moe", GLM_CALL.replace("<arg_value>2", "2"), []),
        ("deepseekv3_v5", V3.calls(), [("weather", ARGUMENTS)]),
        *(
            ("built-in deepseek_v4", "</think>" + V4.calls().replace(*change), [("weather", found)])
            for change, found in [
                (("Köln", "12"), ARGUMENTS | {"city": "12"}),
                (('"false">2', '"true">2'), ARGUMENTS | {"days": "2"}),
                (('"true">Köln', '"false">[null]'), ARGUMENTS | {"city": [None]}),
                ((' string="false"', ""), ARGUMENTS),
                ((V4.before, ""), ARGUMENTS),
            ]
        ),
        (
            "built-in kimi_k3",
            K3.thought + K3.calls().replace("days", "&amp;quot;&quot;"),
            [("weather", {"city": "Köln", '&quot;"': 2})],
        ),
        ("mistral_medium_3_5", f"[TOOL_CALLS]weather{OBJECT}", [("weather", ARGUMENTS)]),
        ("mistral_nemo", f'[TOOL_CALLS] [{NAMED[:-1]}, "id": "1"}}]', [("weather", ARGUMENTS)]),
    ],
    indirect=["family"],
)
def test_slips_are_mended_but_nothing_is_guessed(family, reply, expected):
    output = family.read(reply)
    assert (calls(output), output.text) == (expected, "" if expected else reply)


@pytest.mark.parametrize("family", ["deepseekv3_v5", *BUILT_IN, "kimi_k3"], indirect=True)
def test_enable_thinking_sets_the_templates_own_switch(family):
    for wanted in (True, False):
        dialogue = replace(family.dialogue, variables={"enable_thinking": wanted})
        assert family.template.render(dialogue).thinking is wanted


@pytest.mark.parametrize("family", ["built-in kimi_k3"], indirect=True)
@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("form", [Form(), Form(TOOLS), Form(TOOLS, schema={"type": "array"})])
def test_kimi_k3s_text_comes_without_its_frame(family, thinks, form, monkeypatch):
    monkeypatch.setattr(family, "thinking", thinks)
    reply = family.tokenizer.encode(K3.thought * thinks + xtml("[1]</response></message>"), False)
    output = family.read(reply, form)
    assert (output.reasoning, output.text) == ("Hm." * thinks, "[1]")
    for end in range(len(reply)):
        cut = family.read(reply[:end], form, "length")
        assert output.reasoning.startswith(cut.reasoning)
        assert output.text.startswith(cut.text)
    if constraint := family.constraints.compile(form, thinks):
        for token_id in reply:
            constraint.take(token_id)
        assert constraint.is_complete
        called = family.read(K3.thought * thinks + K3.calls(), form)
        assert (calls(called), called.text) == ([("weather", ARGUMENTS)], "")
