"""What is stored and loaded, in bytes and tokens."""

from dataclasses import replace

import pytest

from tests.support.rig import tokens
from tests.support.server import wait_for
from tests.support.stores import Gate
from tests.support.talk import ask, returned, system, user
from warmturn.cache.checkpoint import Rank
from warmturn.cache.layout import StateClass
from warmturn.request import Prompt

KINDS = ["llama", "gemma3", "qwen3_5", "granite", "all_three"]
FULL, WINDOW, RECURRENT = StateClass


def stored_tokens(rig, tier, state_class):
    return rig.tier(tier).stored_bytes[state_class] / rig.pool.geometry.layout.size_bytes(
        state_class, 1
    )


def checkpoint_bytes(rig):
    return rig.pool.geometry.recurrent_blocks * rig.pool.geometry.block_bytes


def push_out(rig):
    assert rig.engine.reset_cache()


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_conversation_pushed_out_of_the_pool_resumes(family, tier, make_rig, tmp_path, assert_cold):
    where = {"host_cache": "24MiB"} if tier == "host" else {"disk_dir": tmp_path}
    least_bytes = make_rig(family).pool.geometry.request_bytes(400)
    rig = make_rig(family, device_cache=least_bytes, **where)
    first = rig.run(tokens(300))
    rig.run(tokens(390), salt="other")
    rig.computed()
    second = rig.run(first.history + tokens(20), max_tokens=1)
    assert rig.computed() == 21
    assert second.cached == 307
    assert second.report["reused"][tier] > 250
    layout, moved = rig.pool.geometry.layout, second.report["moved_bytes"]
    assert moved["full"] == pytest.approx(
        layout.size_bytes(FULL, second.report["reused"][tier]), abs=layout.size_bytes(FULL, 31)
    )
    assert layout.size_bytes(WINDOW, 39) <= moved["window"] <= layout.size_bytes(WINDOW, 39 + 31)
    assert moved["recurrent"] == checkpoint_bytes(rig)
    assert second.report["load_ms"] > 0
    assert_cold(rig, second)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("length", [95, 96, 97])
def test_next_turn_regenerate_and_fork_hit_after_a_restart(family, length, on_disk, assert_cold):
    rig = on_disk(family)
    first = rig.run(Prompt(tokens(length), {50: Rank.FORK}), max_tokens=33)
    second = rig.run(first.history + tokens(150))
    for prompt, expected in [
        (second.history + tokens(5), len(second.history) - 1),
        (second.prompt, len(second.prompt) - 1),
        (first.prompt, length - 1),
        (first.history + tokens(70), len(first.history) - 1),
        (first.prompt[:50] + tokens(90), 50),
    ]:
        rig = on_disk(family)
        ticket = rig.run(prompt)
        assert ticket.report["reused"]["disk"] in (expected, expected + 1)  # a page may end there
        assert_cold(rig, ticket)


def test_chat_whose_template_rewrites_the_reply_hits_after_a_restart(on_disk, talker, template_of):
    def restart():
        return on_disk(talker, chat_template=template_of("qwen3_5_nothink"))

    rig, opening = restart(), [system("Be brief. " * 40), user("Hello. " * 40)]
    first = ask(rig, opening, "Hello to you. " * 20)
    rig.rest()
    assert ask(restart(), [*opening, returned(first), user("More.")], "").prefilled < 16
    assert ask(restart(), opening, "").prefilled < 16
    assert ask(restart(), [opening[0], user("Other.")], "").prefilled < 16


def test_recurrent_fork_far_past_a_checkpoint_finds_it(on_disk):
    rig = on_disk("qwen3_5")
    first = rig.run(tokens(100))
    second = rig.run(first.history + tokens(900))
    ticket = on_disk("qwen3_5").run(second.prompt[:800] + tokens(9))
    assert (ticket.cached, ticket.report["computed"]) == (107, {"no_checkpoint": 693, "new": 9})
    assert ticket.report["moved_bytes"]["full"] == rig.pool.geometry.layout.size_bytes(FULL, 128)


@pytest.mark.parametrize("family", ["llama", "all_three"])
def test_eight_at_once_store_and_load_their_prefix_once(family, on_disk):
    def eight(rig, seed):
        tickets = [rig.submit(tokens(640) + tokens(5, seed + i), max_tokens=1) for i in range(8)]
        rig.drain()
        return tickets

    rig = on_disk(family)
    eight(rig, 0)
    assert 640 < stored_tokens(rig, "disk", FULL) <= 640 + 8 * (4 + 5)
    rig = on_disk(family)
    assert [ticket.cached for ticket in eight(rig, 100)] == [640] * 8
    assert rig.tier("disk").loaded_bytes[FULL] == rig.pool.geometry.layout.size_bytes(FULL, 640)


def test_turn_writes_only_its_new_range_and_its_checkpoints(on_disk):
    rig, history = on_disk("all_three"), tokens(900)
    for turn in range(5):
        rig.tier("disk").stored_bytes.clear()
        history = rig.run(history + tokens(100, turn)).history
        if turn:  # the ends of its prompt and of its reply each have a partial page
            assert stored_tokens(rig, "disk", FULL) <= 108 + 3 * 31
            assert stored_tokens(rig, "disk", WINDOW) <= 47 + 3 * 31
            assert rig.tier("disk").stored_bytes[RECURRENT] == 2 * checkpoint_bytes(rig)


def test_store_survives_the_eviction_of_its_source(on_disk, assert_cold):
    rig = on_disk("all_three")
    gate = Gate(rig.memory, "read")
    first = rig.submit(tokens(300))
    rig.drain(settles=False)
    push_out(rig)  # freed pages are poisoned
    assert rig.engine.status()["pending_stores"]
    gate.open()
    second = rig.run(first.history + tokens(9))  # it waits for the store
    assert second.report["reused"] == {"disk": 307}
    assert_cold(rig, second)


def test_tier_that_is_behind_has_a_bounded_queue_and_starves_no_request(make_rig):
    rig = make_rig("llama", device_cache="400KiB", host_cache="24MiB")
    rig.offload._stores._context = replace(rig.offload._context, queue_bytes=300_000)
    gate, host = Gate(rig.tier("host").backend, "write"), rig.tier("host")
    for seed in range(10):
        ticket = rig.submit(tokens(300, seed))
        rig.drain(settles=False)
        assert len(ticket.reply) == 8
        assert host.queued_bytes <= 300_000
    assert host.faults["dropped"]
    gate.open()
    rig.settle()


@pytest.mark.parametrize("rewritten", [False, True])
def test_superseded_checkpoints_are_thinned(on_disk, rewritten):
    rig, history = on_disk("qwen3_5", disk_cache="2MiB"), [user("Begin.")]
    waiting = rig.run(tokens(200))
    for _ in range(100):
        said = returned(ask(rig, history, "Yes.", name="long"))
        history += [said | {"content": "No."} if rewritten else said, user("?")]
    files = list(on_disk.folder.iterdir())
    assert sum(file.stat().st_size for file in files) <= 2 << 20
    assert sum("-r" in file.name for file in files) < 30
    rig = on_disk("qwen3_5", disk_cache="2MiB")
    assert rig.run(waiting.history).cached == 207
    assert ask(rig, history, "").prefilled < 40


def test_system_prompt_in_constant_use_outlasts_the_chats_that_use_it(on_disk):
    def chat(rig, index):
        return ask(rig, [system("Be brief. " * 35), user(f"{index} " * 9)], "Yes.").cached

    rig = on_disk("all_three", device_cache="1MiB", disk_cache="1MiB")
    assert min([chat(rig, index) for index in range(40)][1:]) > 350
    assert chat(on_disk("all_three", disk_cache="1MiB"), 99) > 350


def test_others_decode_while_a_load_waits(on_disk, assert_cold):
    first = on_disk("all_three").run(tokens(300))
    rig = on_disk("all_three")
    gate, other = Gate(rig.tier("disk").backend, "read"), rig.submit(tokens(9), max_tokens=100)
    second = rig.submit(first.history + tokens(9))
    rig.step(50)
    assert (len(other.reply), second.reply) == (50, [])
    gate.open()
    rig.drain()
    assert second.cached == 307
    assert_cold(rig, second)


@pytest.mark.parametrize("held_up_in", ["opened", "read"])
def test_load_that_lands_after_a_cancel_touches_nothing(on_disk, held_up_in):
    first = on_disk("all_three").run(tokens(300))
    rig = on_disk("all_three")
    gate, second = Gate(rig.tier("disk").backend, held_up_in), rig.submit(first.history)
    rig.step()
    assert gate.reached.wait(60)
    rig.engine.cancel(second.job)
    assert rig.pool.free_bytes == rig.pool.capacity_bytes
    gate.open()
    rig.offload.wait(60)
    assert (rig.memory.blocks.tensor == 0xFF).all()


@pytest.mark.parametrize("missing", ["-r307", "-w288"])
def test_full_kv_is_not_used_past_what_other_state_can_serve(on_disk, missing, assert_cold):
    first = on_disk("all_three").run(Prompt(tokens(300), {100: Rank.FORK}))
    for file in on_disk.folder.glob(f"*{missing}-*"):
        file.unlink()
    rig = on_disk("all_three")
    second = rig.run(first.history + tokens(9))
    resume = 299 if missing == "-r307" else 100
    assert (second.cached, second.report["computed"]) == (
        resume,
        {"no_checkpoint": 307 - resume, "new": 10},
    )
    assert_cold(rig, second)


def test_each_token_is_credited_to_the_nearest_tier_that_had_it(on_disk):
    first = on_disk("llama").run(tokens(300))
    rig = on_disk("llama", host_cache="24MiB")
    rig.run(first.prompt[:200], max_tokens=1)
    push_out(rig)
    rig.run(first.prompt[:70], max_tokens=1)
    assert rig.run(first.history).report["reused"] == {"device": 70, "host": 122, "disk": 115}


def test_slow_tier_is_passed_over(on_disk):
    rig = on_disk("llama")
    first = rig.run(tokens(300))
    push_out(rig)
    rig.tier("disk").read_speed.note(1, 100, rig.offload._context.clock())
    assert rig.run(first.history).report["computed"] == {"cheaper_than_loading": 307, "new": 1}


def test_long_step_is_not_taken_for_a_slow_load(on_disk, monkeypatch):
    first, now_s = on_disk("llama").run(tokens(300)), [0.0]
    rig = on_disk("llama")
    monkeypatch.setattr(rig.offload, "_clock", lambda: now_s[0])
    second = rig.submit(first.history)
    rig.step()
    wait_for(lambda: rig.offload._context.mailbox._posted.qsize())
    now_s[0] = 100.0
    rig.drain()
    assert (second.cached, "load_ms" in second.report) == (307, False)


def test_salts_and_resets(on_disk):
    rig = on_disk("llama")
    first = rig.run(tokens(100), salt="a")
    rig = on_disk("llama")
    assert not any(rig.run(first.history, salt=salt).cached for salt in (None, "b"))
    assert rig.engine.reset_cache(every_tier=True)
    rig.settle()
    assert not list(on_disk.folder.iterdir())
    assert not rig.run(first.history, salt="a").cached


def test_audit_clears_what_a_corrupt_page_has_left_on_disk(on_disk, assert_cold):
    rig = on_disk("llama", audit=1)
    first = rig.run(tokens(100))
    rig.memory.tensor[
        next(iter(rig.cache.prefix_cache.state.nodes.values())).full.table[0].tolist()
    ] = 3.0
    wrong = rig.run(first.history + tokens(100))
    rig.rest()
    again = rig.run(wrong.prompt)
    assert (rig.counters["audit_mismatches"], again.cached) == (1, 0)
    assert_cold(rig, again)


def test_store_that_cannot_be_staged_costs_only_itself(on_disk, monkeypatch):
    rig = on_disk("llama")
    with monkeypatch.context() as patch:
        patch.setattr(rig.memory, "buffer", lambda size_bytes: bytearray(1 << 60))
        rig.run(tokens(100))
    assert rig.tier("disk").faults["write"]
    first = rig.run(tokens(200))
    push_out(rig)
    assert rig.run(first.history).report["reused"] == {"disk": 207}
