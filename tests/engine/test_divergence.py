"""What the report says when a conversation's prompt changes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.rig import Rig, tokens
from tests.support.talk import TOOLS, ask, assistant, result, returned, system, user
from warmturn.cache.report import Divergence, Report
from warmturn.observe.comparison import Comparison
from warmturn.observe.conversations import Conversations
from warmturn.request import Prompt, Request, Sampling

RULES = "Follow the rules. " * 20
HISTORY = [system(f"It is 10:15. {RULES}")]
HISTORY += [(assistant if i % 2 else user)(f"Message number {i}. " * 3) for i in range(5)]


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_nothink", "gemma3", "llama3_1"])
def shared(request, talker, template_of):
    rig = Rig(talker, chat_template=template_of(request.param))
    yield rig
    rig.close()


@pytest.fixture
def rig(shared):
    shared.engine.reset_cache()
    shared.turns.clear()
    return shared


def next_turn(rig, edit=lambda messages: messages, name=None, then=None, **options):
    first = ask(rig, HISTORY, "Fine.", tools=TOOLS, name=name, **options)
    messages = edit([*HISTORY, returned(first), user("Something new. " * 30)])
    second = ask(rig, messages, "", **{"tools": TOOLS, "name": name} | options | (then or {}))
    return first, second, rig.turns[-1]


def replaced(index, message):
    return lambda messages: [*messages[:index], *message, *messages[index + 1 :]]


@pytest.mark.parametrize("name", [None, "named"])
def test_timestamp_in_the_system_prompt(rig, name):
    first, second, turn = next_turn(rig, replaced(0, [system(f"It is 10:16. {RULES}")]), name)
    token = second.report["diverged_at"]["token"]
    assert second.report["diverged_at"]["message"] == 0
    assert first.prompt[:token] == second.prompt[:token]
    assert first.prompt[token] != second.prompt[token]
    assert second.report["computed"]["diverged"] == pytest.approx(len(first.history) - token, abs=6)
    assert second.report["computed"]["new"] > 90
    assert (turn.change.kind, turn.change.role) == ("message", "system")
    assert "10:15" in turn.change.excerpts[0]
    assert "10:16" in turn.change.excerpts[1]
    assert turn.conversation == rig.turns[0].conversation


@pytest.mark.parametrize(("tools", "kind"), [(TOOLS[::-1], "tool_order"), (TOOLS[1:], "tools")])
def test_tools_change(rig, tools, kind):
    _, second, turn = next_turn(rig, then={"tools": tools})
    assert second.report["computed"]["diverged"] > 50
    assert second.report["diverged_at"]["message"] in (0, 1)  # Llama has them in the second
    assert turn.change.kind == kind


@pytest.mark.parametrize("index", [1, 2, 3, 5])
def test_edited_message(rig, index):
    _, second, turn = next_turn(rig, replaced(index, [HISTORY[index] | {"content": "Other."}]))
    assert second.report["diverged_at"]["message"] == index
    assert (turn.change.kind, turn.change.role) == ("message", HISTORY[index]["role"])


def test_oldest_messages_trimmed(rig):
    _, second, turn = next_turn(rig, lambda messages: [messages[0], *messages[3:]])
    assert (second.report["diverged_at"]["message"], turn.change.kind) == (1, "removal")


def test_passing_note_that_is_dropped(rig):
    first = ask(rig, [*HISTORY, system("It is noon.")], RULES, name="named")
    second = ask(rig, [*HISTORY, returned(first), user("More.")], "", name="named")
    assert second.report["computed"]["diverged"] > len(first.reply)
    assert rig.turns[-1].change.kind == "removal"


def test_message_said_again_is_new(rig):
    def edit(messages):
        return [system("Other."), *messages[1:], assistant("Yes."), HISTORY[1]]

    assert next_turn(rig, edit)[1].report["computed"]["new"] > 90


def test_conversation_is_known_by_the_servers_own_reply(rig):
    first = ask(rig, [user("It is 10:15.")], RULES)
    second = ask(rig, [user("It is 10:16."), returned(first), user("More.")], "")
    assert second.report["diverged_at"]["message"] == 0


def test_same_greeting_to_two_applications(rig):
    for prompt in (RULES, "You translate."):
        ask(rig, [system(prompt), user("Hi")], "")
    assert [turn.conversation for turn in rig.turns] == [
        rig.turns[0].conversation + i for i in (0, 1)
    ]


@pytest.mark.parametrize(
    "edit",
    [
        lambda messages: messages,
        lambda messages: messages[:-2],
        lambda messages: messages[:4],
        replaced(6, [assistant("Another reply.")]),
        lambda messages: [messages[0], user("A different conversation.")],
    ],
    ids=["next turn", "regenerate", "rewind", "another reply", "another conversation"],
)
def test_what_is_no_divergence(rig, edit):
    _, second, _ = next_turn(rig, edit)
    assert second.report["diverged_at"] is None
    assert "diverged" not in second.report["computed"]


def test_only_a_name_ties_together_prompts_that_share_no_message(rig):
    def rewritten(messages):
        return [system("Other."), user("A summary.")]

    assert next_turn(rig, rewritten, "named")[1].report["diverged_at"]["message"] == 0
    assert next_turn(rig, rewritten, salt="unnamed")[1].report["diverged_at"] is None


def test_request_for_a_title_under_the_same_name_is_no_divergence(rig):
    ask(rig, [system("Give a title."), user("Title this:"), HISTORY[1]], "A title.", name="named")
    next_turn(rig, name="named")
    assert [turn.change for turn in rig.turns] == [None] * 3


@pytest.mark.parametrize("name", [None, "named"])
def test_nothing_is_recognised_across_salts(rig, name):
    _, second, turn = next_turn(rig, replaced(0, [system("Other.")]), name, then={"salt": "other"})
    assert second.report["computed"] == {"new": len(second.prompt)}
    assert turn.conversation != rig.turns[0].conversation


def test_template_that_rewrites_history_is_named(make_rig, talker, template_of):
    rig, history = make_rig(talker, chat_template=template_of("qwen3")), [user("Weather?")]
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    for reply, following in [(call, result()), ("Noon.", user("Thanks.")), ("", None)]:
        ticket = ask(rig, history, f"<think>\nHm.\n</think>\n\n{reply}", tools=TOOLS)
        history += [returned(ticket), following]
    assert ticket.report["diverged_at"]["message"] == 1
    assert [turn.change and turn.change.kind for turn in rig.turns] == [None, None, "template"]


def test_named_prompt_without_messages(rig):
    request = Request(Prompt(tokens(50)), Sampling(max_tokens=1), conversation="named")
    for prompt in (tokens(50), [*tokens(50)[:20], 2, *tokens(60)]):
        ticket = rig.add(replace(request, prompt=Prompt(prompt)))
        rig.drain()
    assert ticket.report["diverged_at"] == {"token": 20, "message": None}


def test_memory_of_conversations_is_bounded():
    conversations, ids = Conversations(remembered_ids=10_000), np.zeros(100, np.int32)
    for index in range(100):
        conversations.begin(Request(Prompt(ids), Sampling(), conversation=str(index)), ids)
    known = [bool(conversations.named(None, str(index))) for index in range(100)]
    assert known == sorted(known)
    assert 0 < sum(known) < 10
    assert len(conversations._index) == sum(known)


def test_second_run_of_a_task_is_compared_with_its_own_last_turn(make_rig):
    """The first run has more of its messages, but under another system prompt."""
    rig = make_rig("llama")
    for mode in ("Plain.", "Thinking."):
        history, reports = [system(f"{mode} {RULES}"), user("Do the task.")], []
        for step in range(3):
            reports.append(ask(rig, history, "Done.").report)
            history += [assistant("Done."), user(f"Step {step}. " * 9)]
    assert [(list(each["computed"]), each["diverged_at"]) for each in reports[1:]] == [
        (["new"], None)
    ] * 2


@pytest.mark.parametrize(("cached", "expected"), [(20, 30), (34, 34), (300, None)])
def test_divergence_never_lies_before_what_was_reused(cached, expected):
    comparison = Comparison(at=Divergence(token=30, message=0), history_end=450)
    report = comparison.attribute(Report({"device": cached}, {"new": 500 - cached}), 500)
    assert (report.diverged_at and report.diverged_at.token) == expected
