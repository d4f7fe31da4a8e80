"""Idle prefill in a pool that is short of room. Qwen3's template drops an empty think block."""

import math

import pytest

from tests.support.talk import ask, returned, user
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.request import Hint

REPLY = "The quick brown fox jumps over the lazy dog. " * 3
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
FAMILIES, POLICIES = ["llama", "gemma3", "all_three"], ["adaptive", "lru"]
NEXT_TURN = 60  # bytes, which are tokens here, of the next message and its markup, at most


@pytest.fixture
def rig_for(make_rig, template_of, monkeypatch):
    """Its pool holds about that many of the conversations below."""
    monkeypatch.setattr("warmturn.offload.cost.ALLOWANCE_S", 30.0)

    def rig_for(family, conversations, **options):
        options |= {"chat_template": template_of("qwen3"), "window_offload": "store"}
        geometry = make_rig(family).pool.geometry
        size_bytes = geometry.request_bytes(2200) + 2 * geometry.layout.checkpoint_bytes
        return make_rig(family, device_cache=int(conversations * size_bytes), **options)

    return rig_for


def begin(rig, name, pause_s=1, **fields):
    """Returns the messages of its next turn."""
    messages, rig.now_s = [user(name * 2000)], rig.now_s + pause_s
    first = ask(rig, messages, REPLY, name=name, **OFF, **fields)
    return [*messages, returned(first), user("And now?")]


def go_on(rig, messages, **fields):
    return ask(rig, messages, max_tokens=2, logprobs=True, **OFF, **fields)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_redoes_only_the_replies_of_warm_conversations(family, policy, rig_for):
    rig, without = (rig_for(family, 2.8, policy=policy, idle_prefill=on) for on in (True, False))
    for each in (rig, without):
        chats = [begin(each, name) for name in "abcd"]
        each.rest()
    assert len(REPLY) < rig.counters["idle_prefill_tokens"] < 4 * (len(REPLY) + PAGE_TOKENS)
    for messages in chats[:1:-1]:
        warmed, plain = (go_on(each, messages) for each in (rig, without))
        assert warmed.prefilled < NEXT_TURN + PAGE_TOKENS < plain.prefilled < 2000
        assert warmed.output.scores == plain.output.scores


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_resumes_from_a_lower_tier(family, tier, rig_for, tmp_path):
    options = {"host_cache": "64MiB"} if tier == "host" else {"disk_dir": tmp_path}
    rig = rig_for(family, 1.5, **options)
    messages = begin(rig, "a")
    ask(rig, [user("b" * 3000)], "", name="b", hint=Hint(math.inf), **OFF)
    rig.rest()
    assert rig.tier(tier).loaded_bytes.total()
    assert len(REPLY) < rig.counters["idle_prefill_tokens"] < len(REPLY) + PAGE_TOKENS
    warmed = go_on(rig, messages)
    assert warmed.prefilled < NEXT_TURN
    assert warmed.output.scores == go_on(rig, messages, salt="cold").output.scores


@pytest.mark.parametrize("policy", POLICIES)
def test_it_loads_nothing_over_warmer_conversations(policy, rig_for):
    rig = rig_for("llama", 2.2, policy=policy, host_cache="64MiB")
    chats = [begin(rig, name, pause_s=30) for name in "abcd"]
    rig.rest()
    assert not rig.tier("host").loaded_bytes.total()
    assert [list(go_on(rig, each).report["reused"]) for each in chats[:1:-1]] == [["device"]] * 2


@pytest.mark.parametrize(("other", "is_whole"), [(None, True), (Hint(1), False)])
def test_longer_rewrite_takes_only_room_that_is_worth_less(other, is_whole, make_rig, folder_of):
    """This template pads each earlier reply. The other chat is long idle, or due back at once."""
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '.' * 600 if m.role == 'assistant' }}{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    size_bytes = make_rig("llama").pool.geometry.request_bytes(4500)
    rig = make_rig("llama", chat_template=template, device_cache=size_bytes)
    ask(rig, first := [user("b" * 2000)], max_tokens=1, name="b")
    rig.engine._idle_prefiller.clear(rig.now_s)
    messages = begin(rig, "a", pause_s=300)
    if other:
        rig.engine.hint(None, "b", other)
    rig.now_s += 2
    rig.rest()
    assert (rig.counters["idle_prefill_tokens"] > 600 + len(REPLY)) == is_whole
    assert (go_on(rig, first).cached < 2000) == is_whole
    assert go_on(rig, messages).cached > 2100


def test_damaged_record_costs_no_recompute_in_idle_time(rig_for, tmp_path):
    rig = rig_for("llama", 1.5, disk_dir=tmp_path)
    messages = begin(rig, "a")
    ask(rig, [user("b" * 3200)], "", name="b", hint=Hint(math.inf), **OFF)
    for file in tmp_path.glob("*/*-f1024-*"):
        file.write_bytes(b"damaged")
    rig.rest()
    assert (rig.tier("disk").faults["damaged"], rig.counters["idle_prefill_tokens"]) == (1, 0)
    assert go_on(rig, messages).output.scores == go_on(rig, messages, salt="cold").output.scores


def test_request_that_arrives_during_its_load_takes_the_room(rig_for):
    rig = rig_for("llama", 1.5, host_cache="64MiB")
    messages = begin(rig, "a")
    ask(rig, [user("b" * 3000)], "", name="b", hint=Hint(math.inf), **OFF)
    readers, held = rig.tier("host").readers, []
    readers.submit = held.append
    while not held:
        rig.engine.step()
    assert (rig.engine.step(), rig.engine.poll_timeout_s) == (False, 0.1)
    del readers.submit
    ask(rig, [user("c" * 3000)], "", name="c", hint=Hint(math.inf), **OFF)
    for task in held:
        task()
    rig.rest()
    warmed = go_on(rig, messages)
    assert warmed.prefilled < NEXT_TURN
    assert warmed.output.scores == go_on(rig, messages, salt="cold").output.scores
