"""The templates of the families that publish none, and whole turns on them and on GLM-5's."""

import shutil
from dataclasses import replace

import pytest

from tests.chat.test_families import ARGUMENTS, GLM_4_7, K3, OPENING, TOOLS, V3_2, V4, deepseek
from tests.support import models, talk
from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Call, Dialogue, Message, Tool

IN_LLAMA_CPP = {"deepseek_v32": "deepseek_v3_2", "deepseek_v4": "deepseek_v4", "kimi_k3": "kimi_k3"}
VALUES = {"text": ' "a"\n', "n": -1.5, "no": False, "none": None, "list": [1, "ü"], "map": {"b": 1}}
CALLS = (Call("a", "weather", VALUES), Call("b", "clock", {"&": True}))
LOOP = (
    Message("assistant", "Let me look.", "Hm.", CALLS),
    Message("tool", "Sunny.", call_id="a"),
    Message("tool", "Noon.", call_id="b"),
)
ANSWERED = (Message("assistant", "It is sunny.", "So."), Message("user", "Thanks."))


def tokenizer_of(model_type, folder, template=None):
    models.save_tokenizer(folder, template)
    (folder / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    tokenizer = Tokenizer(folder)
    tokenizer.pretrained.bos_token = deepseek("<|begin_of_sentence|>")
    return tokenizer


@pytest.mark.parametrize("model_type", IN_LLAMA_CPP)
def test_prompts_are_those_of_llama_cpps_template(model_type, template_of, tmp_path):
    tokenizer = tokenizer_of(model_type, tmp_path)
    ours = ChatTemplate(tokenizer)
    theirs = ChatTemplate(tokenizer, template_of(IN_LLAMA_CPP[model_type]))
    dialogues = [Dialogue((*OPENING, *more), TOOLS) for more in [(), LOOP, LOOP + ANSWERED]]
    dialogues += [Dialogue(OPENING[1:] + ANSWERED), Dialogue(OPENING + ANSWERED)]
    efforts = [{"reasoning_effort": e, "thinking_effort": e} for e in ("high", "max")]
    for variables in [{"enable_thinking": False}, {"enable_thinking": True}, *efforts]:
        for dialogue in dialogues:
            dialogue = replace(dialogue, variables=variables)
            expected = theirs.text(dialogue)
            if model_type == "deepseek_v32":  # DeepSeek's own code has only the closer there.
                expected = expected.replace("<think></think>", "</think>")
            assert ours.text(dialogue) == expected


@pytest.mark.parametrize("model_type", IN_LLAMA_CPP)
def test_results_are_shown_in_the_order_of_their_calls(model_type, tmp_path):
    template = ChatTemplate(tokenizer_of(model_type, tmp_path))
    reply, first, second = LOOP
    in_order = template.text(Dialogue((*OPENING, *LOOP), TOOLS))
    assert in_order.index("Sunny.") < in_order.index("Noon.")
    assert template.text(Dialogue((*OPENING, reply, second, first), TOOLS)) == in_order


@pytest.mark.parametrize("model_type", IN_LLAMA_CPP)
def test_calls_that_share_an_id_are_answered_in_turn(model_type, tmp_path):
    template = ChatTemplate(tokenizer_of(model_type, tmp_path))

    def text(ids):
        calls = tuple(Call(each, f"tool{n}", {}) for n, each in enumerate(ids))
        results = (Message("tool", f"Result {n}.", call_id=each) for n, each in enumerate(ids))
        return template.text(Dialogue((*OPENING, Message("assistant", calls=calls), *results)))

    assert text("aba") == text("abc")


@pytest.mark.parametrize("model_type", IN_LLAMA_CPP)
def test_control_tokens_in_a_clients_text_stay_text(model_type, tmp_path):
    marks = deepseek("<|User|> <|Assistant|> <|end_of_sentence|> |DSML| <think> </think>").split()
    marks += ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
    pretrained = tokenizer_of(model_type, tmp_path).pretrained
    pretrained.add_tokens(marks, special_tokens=True)
    pretrained.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = ChatTemplate(Tokenizer(tmp_path))

    def control_ids(text):
        messages = (
            Message("system", text),
            Message("user", text, extra={"name": text}),
            Message("assistant", "", text, (Call(text, text, {text: text, "a": {text: [text]}}),)),
            Message("tool", text, call_id=text),
        )
        tools = (Tool(text, text, {"properties": {text: {}}}),)
        prompt = template.render(Dialogue(messages, tools, variables={"enable_thinking": True}))
        return [each for each in prompt.token_ids if each >= models.VOCAB]

    assert control_ids("".join(marks)) == control_ids("b") != []


@pytest.mark.parametrize(
    ("model_type", "variables", "expected"),
    [
        ("deepseek_v32", {}, "</think>"),
        ("deepseek_v32", {"thinking": True}, "<think>"),
        ("deepseek_v4", {"reasoning_effort": "medium"}, deepseek("sentence|>Be brief.")),
        ("deepseek_v4", {"reasoning_effort": "xhigh"}, "Beyond maximum"),
        ("deepseek_v4", {"reasoning_effort": "none"}, "</think>"),
        ("deepseek_v4", {}, "<think>"),
        ("deepseek_ref", {}, "<think>"),
        ("kimi_k3", {"reasoning_effort": "medium"}, "`thinking_effort=high`"),
        ("kimi_k3", {"thinking_effort": "low"}, "`thinking_effort=low`"),
        ("kimi_k3", {"reasoning_effort": "none"}, "<|open|>response<|sep|>"),
    ],
)
def test_defaults_and_efforts(model_type, variables, expected, tmp_path):
    template = ChatTemplate(tokenizer_of(model_type, tmp_path))
    assert expected in template.text(Dialogue(OPENING, variables=variables))


def test_models_own_template_comes_first_and_a_router_gets_the_same(tmp_path):
    question = Dialogue(OPENING)
    own = tokenizer_of("deepseek_v4", tmp_path / "own", models.CHATML)
    assert "<|im_start|>" in ChatTemplate(own).text(question)
    without = tokenizer_of("deepseek_v4", tmp_path / "without")
    in_router = Tokenizer(without.files())
    assert ChatTemplate(in_router).text(question) == ChatTemplate(without).text(question)
    assert tokenizer_of("llama", tmp_path / "other").pretrained.chat_template is None


@pytest.mark.parametrize(
    ("family", "written"),
    [("glm5", GLM_4_7), ("deepseek_v32", V3_2), ("deepseek_v4", V4), ("kimi_k3", K3)],
)
def test_turn_after_a_call_reuses_all_of_the_reply(
    family, written, folder_of, template_of, make_rig, tmp_path
):
    if family == "deepseek_v32":
        models.save(models.make_model("deepseek_v3", model_type=family, **models.INDEXED), tmp_path)
    else:
        shutil.copytree(folder_of(family), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    if family == "glm5":
        shutil.copy(template_of("glm5"), tmp_path / "chat_template.jinja")
    rig = make_rig(tmp_path)
    fields = {"tools": talk.TOOLS[:1], "enable_thinking": True, "max_tokens": 600}
    messages = [talk.user("What is the weather?")]
    first = talk.ask(rig, messages, f"{written.thought}Let me look.{written.calls()}", **fields)
    output = first.output
    assert (output.reasoning, output.text) == ("Hm.", "Let me look.")
    assert [(each.name, each.arguments) for each in output.calls] == [("weather", ARGUMENTS)]
    second = talk.ask(rig, [*messages, talk.returned(first), talk.result()], "", **fields)
    assert second.cached == len(first.history) - 1  # Its last token was never computed.
