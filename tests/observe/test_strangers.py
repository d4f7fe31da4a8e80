"""Unnamed conversations that begin alike are kept apart."""

import pytest

from tests.support.talk import ask, assistant, system, user
from warmturn.engine.retention import Retention

RULES = "Follow the rules. " * 20


@pytest.fixture
def rig(make_rig, talker):
    return make_rig(talker)


def numbers(rig):
    return [turn.conversation - rig.turns[0].conversation for turn in rig.turns]


@pytest.mark.parametrize(
    "prompts",
    [("You are a pirate.", "You are a doctor."), (f"{RULES} Bob", f"{RULES} Eve"), (RULES, RULES)],
    ids=["short", "long", "same"],
)
def test_two_users_say_hi_and_get_the_same_reply(rig, prompts):
    openings = [[system(prompt), user("Hi")] for prompt in prompts]
    for messages in openings:
        ask(rig, messages, "Hello!")
    for messages, question in zip(openings[::-1], ["Why?", "How so?"], strict=True):
        ask(rig, [*messages, assistant("Hello!"), user(question)], "")
    assert numbers(rig) == [0, 1, 1, 0]
    assert [turn.change for turn in rig.turns] == [None] * 4


def test_clock_in_a_first_turn_is_a_guess_and_in_a_longer_history_is_not(rig):
    history = [user("Hi")]
    for minute in range(3):
        ask(rig, [system(f"It is 10:0{minute}. {RULES}"), *history], f"Reply {minute}.")
        history += [assistant(f"Reply {minute}."), user(f"Question {minute}.")]
    ask(rig, [system(f"It is 11:00. {RULES}"), user("Hi")], "")
    assert numbers(rig) == [0, 0, 0, 1]
    assert [turn.change.is_guess for turn in rig.turns[1:]] == [True, False, True]


def test_wrong_guess_retires_none_of_the_other_users_history(rig, monkeypatch):
    opening = [system(RULES), user("Hi")]
    ask(rig, opening, "Hello, Alice.")
    retired = []
    monkeypatch.setattr(Retention, "retire", lambda *arguments, **_: retired.append(arguments))
    monkeypatch.setattr(Retention, "unprotect", lambda *arguments: retired.append(arguments))
    ask(rig, [*opening, assistant("Hello, Bob."), user("Why?")], "")
    assert not retired
    ask(rig, [*opening, assistant("Hello, Alice."), user("How?")], "")
    assert retired  # once its owner has gone on
    assert rig.turns[-1].change is None
