"""Message boundaries, on the published templates that the trl package carries."""

from os.path import commonprefix

import pytest

from tests.support import models
from warmturn import RequestError
from warmturn.cache.checkpoint import Rank
from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.model.source import Source
from warmturn.protocol.completions.bodies import ConversationBody

MARKUP = [
    "<start_of_turn>",
    "<end_of_turn>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
ROLES = ["system", "user", "assistant", "user", "assistant", "user"]
MESSAGES = [{"role": role, "content": f"Text {role} {i}."} for i, role in enumerate(ROLES)]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = Tokenizer(Source(models.SMOLLM2).folder)
    tokenizer.pretrained.add_tokens([*MARKUP, "<think>", "</think>"], special_tokens=True)
    return tokenizer


def renderer(template):
    return lambda messages, **fields: template.render(
        ConversationBody(messages=messages, **fields).dialogue()
    )


@pytest.fixture
def published(tokenizer, template_of):
    return lambda name: renderer(ChatTemplate(tokenizer, template_of(name)))


def departure(a, b):
    return len(commonprefix([list(a.token_ids), list(b.token_ids)]))


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen2_5", "qwen3", "qwen3_5_think", "gemma3", "llama3_1"]
)
def test_forks_depart_at_an_offered_boundary(name, published):
    render = published(name)
    prompt = render(MESSAGES)
    for index in range(1, len(MESSAGES)):
        edited = [
            *MESSAGES[:index],
            {"role": ROLES[index], "content": "Other"},
            *MESSAGES[index + 1 :],
        ]
        assert prompt.boundaries[departure(prompt, render(edited))] == (
            Rank.FORK if index == 1 else Rank.MESSAGE
        )
    regenerate = render(MESSAGES[:4])
    assert min(departure(prompt, regenerate), len(regenerate.token_ids) - 1) in prompt.boundaries
    last_message = len(render(MESSAGES, add_generation_prompt=False).token_ids)
    assert prompt.boundaries[last_message] == Rank.LAST_MESSAGE


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink"])
def test_where_a_template_rewrites_the_turn_ranks_first(name, published):
    render = published(name)
    prompt = render(MESSAGES[:4])
    at = departure(prompt, render(MESSAGES))
    assert at < len(prompt.token_ids)
    assert prompt.boundaries[at] == Rank.END


def test_prompt_is_what_transformers_renders_whatever_the_text_holds(tokenizer):
    messages = [
        {
            "role": "user",
            "content": "\ue0007\ue001 {{ x }} <|im_ \u2bfe\u2bfd1\n",
            "name": "\ue0009\ue001",
        }
    ]
    expected = tokenizer.pretrained.apply_chat_template(messages, add_generation_prompt=True)
    assert renderer(ChatTemplate(tokenizer))(messages).token_ids == expected["input_ids"]


def test_templates_refusal_reaches_the_client(published):
    with pytest.raises(RequestError, match="Unexpected message role"):
        published("qwen3_5_think")([*MESSAGES[:2], {"role": "critic", "content": "No."}])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "gemma3"])
def test_developer_is_system_where_the_template_has_no_such_role(name, published):
    render = published(name)
    assert render([MESSAGES[0] | {"role": "developer"}, MESSAGES[1]]) == render(MESSAGES[:2])


def test_message_that_the_template_would_drop_is_refused(published):
    with pytest.raises(RequestError, match=r"drop messages\[1\].*'User'"):
        published("qwen3")([MESSAGES[0], MESSAGES[1] | {"role": "User"}])


def test_template_in_a_processors_file(tmp_path):
    models.save_tokenizer(tmp_path, template=None)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    assert len(renderer(ChatTemplate(Tokenizer(tmp_path)))(MESSAGES[:1]).token_ids) == len(
        "Text system 0."
    )


def test_huge_prompt_is_refused_without_tokenising_it_whole(monkeypatch, folder_of):
    monkeypatch.setattr("warmturn.chat.tokenizer._LONG_CHARACTERS", 100)
    tokenizer = Tokenizer(folder_of("llama"), max_tokens=500)
    assert len(tokenizer.encode("x" * 500)) == 500
    with pytest.raises(RequestError, match="about 900 tokens"):
        tokenizer.encode("x" * 900)
