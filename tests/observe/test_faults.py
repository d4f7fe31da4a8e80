"""No fault in explaining a turn fails its request, or stops the engine."""

import pytest

from tests.support.rig import Rig
from tests.support.talk import ask, assistant, user
from warmturn import LLM
from warmturn.engine.job import Job
from warmturn.observe import conversations
from warmturn.observe.comparison import Comparison, Outline


def test_template_option_that_cannot_be_printed(folder_of):
    with LLM(folder_of("llama"), device_cache="4MiB", threads=1) as llm:
        first = llm.chat([user("Hello.")], max_tokens=2)
        history = [user("Hello."), assistant(first.text), user("Again.")]
        second = llm.chat(history, chat_template_kwargs={"x": 10**5000}, max_tokens=2)
        assert second.cached_tokens >= len(first.prompt_token_ids)
        assert llm.chat(history, max_tokens=2).cached_tokens == len(second.prompt_token_ids) - 1


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Outline, "shares"),
        (Outline, "add_reply"),
        (conversations, "compare"),
        (Comparison, "with_excerpts"),
        (Comparison, "attribute"),
        (Job, "turn"),
        (Rig, "record"),
        (Rig, "token_gap"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_fault_in_any_part_costs_only_the_explanation(owner, name, make_rig, monkeypatch, caplog):
    rig = make_rig("llama")
    first = ask(rig, [user("Hello.")], max_tokens=3)
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    history = [user("Hello."), assistant("Hi."), user("Again.")]
    second = ask(rig, history, max_tokens=3, ignore_eos=True)
    assert (len(second.reply), second.output.finish_reason) == (3, "length")
    assert second.cached >= len(first.prompt)
    assert "ZeroDivisionError" in caplog.text
