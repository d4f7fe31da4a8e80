"""Ways in which a history goes cold in other engines. Tokens are counted at the kernels."""

import json

import pytest

from tests.support.talk import TOOLS, ask, assistant, result, returned, send, system, user
from warmturn.engine.scheduler import BACKGROUND_STEP_TOKENS
from warmturn.protocol.messages.body import MessagesBody

LONG = "The quick brown fox jumps over the lazy dog. " * 12
OPENING = [system(LONG), user("What is the weather?")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 2, "city": "Oslo"}}\n</tool_call>'
THOUGHT = f"<think>\n{LONG.strip()}\n</think>\n\n"
CLOSING = 3  # a reply's last token, which was never run, and the two of the markup after it


@pytest.fixture
def rig_with(make_rig, talker, template_of):
    return lambda name, **options: make_rig(talker, chat_template=template_of(name), **options)


def unseen(rig, ticket):
    """How many tokens follow the last reply in the prompt."""
    text = rig.loaded.tokenizer.decode(ticket.prompt)
    replies_end = text.rindex("<|im_start|>user")
    return len(rig.loaded.tokenizer.encode(text[replies_end:]))


def is_cold_run(rig, ticket):
    cold = rig.run(ticket.prompt, salt="cold", max_tokens=len(ticket.reply), logprobs=3)
    pairs = zip(cold.output.scores, ticket.output.scores[:1], strict=False)
    return all(
        dict(a.top) == pytest.approx(dict(b.top), abs=0 if ticket.report["exact"] else 0.1)
        for a, b in pairs
    )


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("qwen3", THOUGHT + LONG),
        ("qwen3", "<think>\n\n</think>\n\n" + LONG),
        ("qwen3_5_think", THOUGHT.removeprefix("<think>\n") + LONG),
        ("qwen3_5_nothink", LONG),
    ],
    ids=["reasoning", "empty block", "opened by the template", "written by the template"],
)
@pytest.mark.parametrize("pause", [True, False])
def test_template_drops_reasoning(rig_with, template, reply, pause):
    rig = rig_with(template)
    first = ask(rig, OPENING, reply)
    if pause:
        rig.rest()
    second = ask(
        rig, [*OPENING, returned(first), user("And now?")], "", logprobs=True, top_logprobs=3
    )
    answer = len(rig.loaded.tokenizer.encode(LONG))
    assert 0 <= second.prefilled - unseen(rig, second) <= (0 if pause else answer + CLOSING)
    assert second.report["computed"].keys() == {"new"}
    assert (rig.counters["idle_prefill_tokens"] >= answer) == pause
    assert (rig.turns[-1].rewritten_tokens >= answer - 1) != pause
    assert is_cold_run(rig, second)


@pytest.mark.parametrize("sends_reasoning", [True, False])
def test_template_drops_a_whole_tool_loops_reasoning(rig_with, sends_reasoning):
    rig, history = rig_with("qwen3"), list(OPENING)
    for turn, (reply, following) in enumerate(
        [(CALL, result(LONG)), (CALL, result(LONG)), ("Sunny.", user("Thanks.")), ("", None)]
    ):
        ticket = ask(rig, history, THOUGHT + reply, tools=TOOLS)
        assert not turn or ticket.prefilled <= unseen(rig, ticket) + CLOSING
        history += [returned(ticket, sends_reasoning), following]
        rig.rest()


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (list(LONG[:150]), {}),
        (CALL.replace(", ", ",").replace(": ", ":"), {"tools": TOOLS}),
        ("The answer is unbelievable, I say.", {"stop": ["vable, I"]}),
    ],
    ids=["tokenised otherwise", "arguments spaced otherwise", "stopped inside a token"],
)
@pytest.mark.parametrize("pause", [True, False])
def test_reply_comes_back_as_other_tokens(rig_with, reply, options, pause):
    rig = rig_with("qwen2_5")
    first = ask(rig, OPENING, reply, **options)
    if pause:
        rig.rest()
    following = result() if first.output.calls else user("Go on.")
    second = ask(rig, [*OPENING, returned(first), following], "", **options)
    assert second.prompt[: len(first.history) - 1] != first.history[:-1]
    assert second.cached >= len(first.prompt)
    assert (second.prefilled == unseen(rig, second)) == pause
    if "stop" in options:
        assert first.output.text == "The answer is unbelie"
        assert second.prefilled - unseen(rig, second) <= 3 + CLOSING


def test_arguments_in_another_order_cost_only_the_reply(rig_with):
    rig = rig_with("qwen2_5")
    first = ask(rig, OPENING, CALL, tools=TOOLS)
    back = returned(first, serialise=lambda arguments: json.dumps(arguments, sort_keys=True))
    assert ask(rig, [*OPENING, back, result()], "", tools=TOOLS).cached >= len(first.prompt)


@pytest.mark.parametrize("merged", [False, True])
def test_billing_line_is_dropped(rig_with, merged):
    rig, history = rig_with("smollm2"), [user("Hello.")]
    for turn in range(2):
        texts = [f"x-anthropic-billing-header: cc_version=2.1; cch={turn}a{turn};", LONG]
        blocks = "\n".join(texts) if merged else [{"type": "text", "text": t} for t in texts]
        ticket = ask(rig, history, "Hi.", system=blocks, body=MessagesBody)
        history += [assistant("Hi."), user("Again.")]
    assert ticket.prefilled <= unseen(rig, ticket) + CLOSING
    assert "billing" not in rig.loaded.tokenizer.decode(ticket.prompt)


@pytest.mark.parametrize("heard", [0, 10, 30], ids=["none", "some", "all"])
def test_interrupt_steer_and_continue(rig_with, heard):
    rig = rig_with("smollm2")
    first = send(rig, OPENING, LONG)
    while len(first.reply) < 30:
        rig.step()
    rig.engine.cancel(first.job)
    partial = [assistant(rig.loaded.tokenizer.decode(first.reply[:heard]))] if heard else []
    steered = [*OPENING, *partial, user("No, in Oslo.")]
    second = ask(rig, steered, "Rain.")
    assert second.prefilled <= unseen(rig, second) + heard % 30 + CLOSING
    third = ask(rig, [*steered, returned(second), user("Go on.")], "")
    assert third.prefilled <= unseen(rig, third) + CLOSING
    assert [turn.outcome for turn in rig.turns] == ["abort", "stop", "stop"]
    assert {turn.conversation for turn in rig.turns} == {1}


@pytest.mark.parametrize("forks", [True, False])
def test_sub_agent_between_two_turns_of_its_parent(rig_with, forks):
    rig = rig_with("qwen2_5", device_cache="1MiB")
    first = ask(rig, OPENING, CALL, tools=TOOLS)
    child = [*OPENING, returned(first)] if forks else [system("You search.")]
    for turn in range(4):
        child.append(user(f"Step {turn}. {LONG}"))
        child.append(returned(ask(rig, child, "Done.", tools=TOOLS)))
    second = ask(rig, [*OPENING, returned(first), result()], "", tools=TOOLS)
    assert second.prefilled <= unseen(rig, second) + CLOSING
    assert all(turn.change is None for turn in rig.turns)


def test_next_turn_sent_as_the_last_token_is_heard(rig_with):
    rig, later = rig_with("smollm2"), []
    first = send(rig, OPENING, "Sunny.")

    def hear(output):
        first.hear(output)
        if output.finish_reason:
            later.append(send(rig, [*OPENING, returned(first), user("Sure?")], ""))

    first.job.listener = hear
    rig.drain()
    assert later[0].cached == len(first.history) - 1
    assert rig.computed() == len(later[0].prompt)


def test_idle_work_yields_at_once_and_goes_on_afterwards(rig_with):
    rig = rig_with("qwen3")
    first = ask(rig, OPENING, THOUGHT + LONG)
    while not rig.counters["idle_prefill_tokens"]:
        rig.engine.step()
    assert rig.computed() == BACKGROUND_STEP_TOKENS
    other = send(rig, [user("Hello.")], "", hint=None)
    assert rig.pool.pinned_bytes == 0
    rig.drain()
    assert rig.computed() == len(other.prompt) - other.cached
    rig.rest()
    second = ask(rig, [*OPENING, returned(first), user("And now?")], "")
    assert rig.counters["idle_prefill_tokens"] == second.cached - len(first.prompt)
    assert second.prefilled == unseen(rig, second)


def test_idle_work_ends_when_its_turn_arrives_and_can_be_turned_off(rig_with):
    rig = rig_with("qwen3")
    first = ask(rig, OPENING, THOUGHT + LONG)
    send(rig, [*OPENING, returned(first), user("And now?")], "")
    assert rig.engine.pending_idle_work == 0
    rig = rig_with("qwen3", idle_prefill=False)
    ask(rig, OPENING, THOUGHT + LONG)
    assert rig.engine.pending_idle_work == 0


@pytest.mark.parametrize("where", ["system", "message", "tool"])
@pytest.mark.parametrize("marked", [True, False])
def test_breakpoint_places_a_checkpoint(rig_with, where, marked):
    rig, mark = rig_with("qwen2_5"), {"cache_control": {"type": "ephemeral"}} if marked else {}

    def request(ending):
        blocks = [{"type": "text", "text": LONG + "End"} | mark, {"type": "text", "text": ending}]
        tools = [{"name": "a", "description": LONG, "input_schema": {}} | mark, {"name": ending}]
        given = {"system": {"system": blocks}, "tool": {"tools": tools}}.get(where, {})
        return ask(
            rig, [user(blocks if where == "message" else "Hi")], "", body=MessagesBody, **given
        )

    request("one")
    assert (request("two").report["computed"].get("no_checkpoint", 0) <= 1) == marked
