"""A blend among other requests: what is reused, what is kept apart, and what happens under load."""

import json

import pytest

from tests.support.blending import ask, chat, document, request
from tests.support.heads import save_head
from tests.support.rig import tokens
from warmturn.errors import RequestError
from warmturn.workload.traces import read_trace

FIRST, SECOND = chat([0, 1, 2]), chat([2, 0, 1])
PART_TOKENS = 3 * 61  # A part's first and last words are computed in place.
RECOMPUTED = 28
BLENDED = PART_TOKENS - RECOMPUTED
PAGE_BYTES = 12288


@pytest.fixture
def expected(make_rig):
    """The scores of the second request, when it is a server's first."""
    return ask(make_rig("llama"), SECOND).output.scores


def untimed(rig):
    """Once a tiny model's prefill has been timed, it would rather recompute than load."""
    rig.offload.note_prefill = lambda *_: None
    return rig


def record_writes(rig):
    """Returns a list that gets the number of tokens and of layers in each step of a blend."""
    writes = []
    write_kv = rig.kernels.write_kv

    def recorded(chunks, layers):
        writes.append((sum(len(chunk.tokens) for chunk in chunks), layers))
        write_kv(chunks, layers)

    rig.kernels.write_kv = recorded
    return writes


def test_reordered_parts_are_reused_and_the_report_says_so(make_rig):
    rig = make_rig("llama")
    first = ask(rig, FIRST)
    assert first.report["computed"] == {"new": len(first.prompt)}
    assert not first.report["exact"]
    writes = record_writes(rig)
    rig.computed()
    second = ask(rig, SECOND, max_tokens=1)
    assert second.report["reused"]["blended"] == BLENDED
    assert second.report["computed"]["blend_recomputed"] == RECOMPUTED
    assert not second.report["exact"]
    through_all_layers = sum(count for count, layers in writes if layers == 3) + rig.computed()
    assert through_all_layers == len(second.prompt) - second.cached


def test_blended_state_reaches_no_other_request_from_any_tier(make_rig, tmp_path):
    rig = make_rig("llama", host_cache="8MiB", disk_dir=tmp_path, audit=1.0)
    ask(rig, FIRST)
    blended = ask(rig, SECOND, max_tokens=40)
    rig.rest()
    assert rig.counters["audits"] == 0
    for forgets_device in (False, True):
        if forgets_device:
            assert rig.engine.reset_cache()
        history = rig.run(blended.history)
        assert history.report["exact"]
        assert history.output.scores == rig.run(blended.history, salt="cold").output.scores
        assert history.cached < 16
        assert rig.engine.reset_cache(every_tier=True)
        rig.settle()
        ask(rig, SECOND, max_tokens=40)


def test_parts_are_not_shared_across_salts(make_rig):
    rig = make_rig("llama")
    ask(rig, FIRST, salt="a")
    assert [ask(rig, SECOND, salt=salt).cached for salt in ("b", None)] == [0, 0]
    assert ask(rig, SECOND, salt="a").report["reused"]["blended"] == BLENDED


def test_an_exact_prefix_is_taken_first_and_its_parts_are_cached_in_idle_time(make_rig):
    rig = make_rig("llama")
    plain = ask(rig, FIRST, False)
    hit = ask(rig, FIRST)
    assert (hit.report["reused"], hit.report["exact"]) == ({"device": len(hit.prompt) - 1}, True)
    assert hit.output.scores == plain.output.scores
    rig.rest()
    partly = ask(rig, chat([0, 2, 1]))
    assert partly.report["reused"]["device"] > 70
    assert partly.report["reused"]["blended"] == 122 - 19
    assert ask(rig, SECOND).report["reused"]["blended"] == BLENDED


def test_a_system_prompt_is_an_exact_prefix(make_rig):
    rig = make_rig("llama")
    system = [{"role": "system", "content": document(9)}]
    ask(rig, system + FIRST)
    reused = ask(rig, system + SECOND).report["reused"]
    assert reused["device"] > len(document(9))
    assert reused["blended"] == BLENDED


def test_a_miss_after_a_blend_is_not_blamed_on_a_change(make_rig):
    rig = make_rig("llama")
    reply = [{"role": "assistant", "content": "Another reply."}, {"role": "user", "content": "So?"}]
    ask(rig, FIRST)
    ask(rig, FIRST + reply, False)
    assert rig.turns[-1].conversation == rig.turns[0].conversation
    assert rig.turns[-1].rewritten_tokens == 0


def test_the_end_of_the_last_part_is_computed_in_place(make_rig):
    rig = make_rig("llama")
    question = document(9, words=12)
    ask(rig, chat([0, 1, 2], question=question), 0)
    rig.rest()
    assert (
        ask(rig, chat([2, 0, 1], question=question), 0).report["reused"]["blended"] == PART_TOKENS
    )


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_parts_come_back_from_a_lower_tier(make_rig, tmp_path, expected, tier):
    options = {"host_cache": "8MiB"} if tier == "host" else {"disk_dir": tmp_path}
    rig = untimed(make_rig("llama", **options))
    ask(rig, FIRST)
    assert rig.engine.reset_cache()
    if tier == "disk":
        rig.close()
        rig = untimed(make_rig("llama", **options))
    ticket = ask(rig, SECOND)
    assert ticket.report["reused"]["blended"] == BLENDED
    assert ticket.report["moved_bytes"]["full"] > 0
    assert ticket.output.scores == expected


def test_a_damaged_part_is_computed_again(make_rig, tmp_path, expected):
    rig = make_rig("llama", disk_dir=tmp_path)
    ask(rig, FIRST)
    rig.close()
    for path in tmp_path.rglob("*f32-*"):
        data = bytearray(path.read_bytes())
        data[-100] ^= 1
        path.write_bytes(data)
    rig = untimed(make_rig("llama", disk_dir=tmp_path))
    ticket = ask(rig, SECOND)
    assert ticket.report["computed"]["load_failed"] > 0
    assert ticket.output.scores == expected


def test_choices_share_one_blend(make_rig, expected):
    for max_num_seqs, blends in (8, 1), (2, 2):
        rig = make_rig("llama", max_num_seqs=max_num_seqs)
        writes = record_writes(rig)
        ticket = ask(rig, SECOND, n=3)
        assert [each.scores for each in ticket.outputs.values()] == [expected] * 3
        assert [layers for _, layers in writes].count(2) == blends


def test_a_long_blend_keeps_to_the_step_budget_and_holds_up_nobody(make_rig, expected):
    rig = make_rig("llama", max_num_batched_tokens=32)
    writes = record_writes(rig)
    decoding = rig.submit([5, 6, 7], max_tokens=500)
    long = rig.add(request(rig, chat([7, 8], words=100)))
    short = rig.add(request(rig, SECOND))
    steps = 0
    while not short.output.finish_reason:
        writes.clear()
        rig.step()
        steps += 1
        assert sum(count for count, _ in writes) <= 32
    assert len(decoding.reply) == steps
    assert not long.reply
    assert short.output.scores == expected


def test_requests_that_arrive_together_compute_each_part_once(make_rig, expected):
    rig = make_rig("llama", max_num_batched_tokens=32)
    tickets = [rig.add(request(rig, each)) for each in (SECOND, chat([2, 1, 0]))]
    rig.drain()
    assert sum(each.report["reused"].get("blended", 0) for each in tickets) > 0.75 * PART_TOKENS
    assert tickets[0].output.scores == expected


def test_it_can_be_cancelled_at_any_step(make_rig, expected):
    rig = make_rig("llama", host_cache="8MiB", max_num_batched_tokens=64)
    cold = ask(rig, SECOND, False, "cold").output.scores
    for steps in range(20):
        ticket = rig.add(request(rig, SECOND, salt=str(steps), n=2))
        rig.step(steps)
        rig.engine.cancel(ticket.job)
        rig.drain()  # This checks that no page stays pinned.
        assert ask(rig, SECOND, salt=str(steps)).output.scores == expected
        assert ask(rig, SECOND, False, str(steps)).output.scores == cold
    assert ticket.reply


def test_a_blend_that_is_preempted_at_any_step_gives_the_same_reply(make_rig, expected):
    rig = make_rig("llama", max_num_batched_tokens=64)
    for steps in range(1, 18):
        ticket = rig.add(request(rig, SECOND, salt=str(steps)))
        rig.step(steps)
        sequence = ticket.job.choices[0].sequence
        rig.cache.free(sequence)
        rig.engine.scheduler._requeue(sequence)
        had_replied = bool(ticket.reply)
        rig.drain()
        assert ticket.output.scores == expected
    assert had_replied


def test_blends_that_outgrow_the_pool_all_finish(make_rig):
    rig = make_rig("llama", device_cache=20 * PAGE_BYTES, host_cache="8MiB")
    orders = [0, 1, 2], [2, 0, 1], [3, 2, 4]
    tickets = [rig.add(request(rig, chat(each), max_tokens=120)) for each in orders]
    rig.drain()
    assert rig.counters["preemptions"]
    assert [len(each.reply) for each in tickets] == [120] * 3


def test_without_room_for_a_part_it_is_computed_in_place(make_rig):
    rig = make_rig("llama", device_cache=9 * PAGE_BYTES)
    ticket = ask(rig, SECOND)
    assert ticket.report["computed"]["no_room_to_blend"] == PART_TOKENS
    assert ticket.report["exact"]
    assert ticket.output.scores == ask(rig, SECOND, False, "cold").output.scores


def test_decoding_keeps_its_interval_between_the_steps_of_a_blend(make_rig):
    rig = make_rig("llama", max_num_batched_tokens=32, prefill_decode_interval=3)
    rig.submit([5, 6, 7], max_tokens=500)
    rig.step(2)
    writes = record_writes(rig)
    rig.add(request(rig, chat([7], words=200)))
    plain = rig.submit(tokens(40))
    rig.step(32)
    assert 0 < len(writes) <= 8
    assert plain.reply  # The blend does not take every turn to prefill.


def test_a_request_is_admitted_once_a_part_has_made_room(make_rig):
    rig = make_rig("llama", device_cache=20 * PAGE_BYTES, max_num_batched_tokens=32)
    blend = rig.add(request(rig, SECOND, max_tokens=16))
    rig.step()
    plain = rig.submit(tokens(330))
    rig.step()
    assert rig.engine.scheduler.waiting
    while not blend.reply:
        rig.step()
    assert plain.job.started_s is not None


def test_the_planner_reads_a_log_with_blends(make_rig, tmp_path):
    rig = make_rig("llama", trace_log=tmp_path / "log.jsonl")
    ask(rig, FIRST)
    ask(rig, SECOND)
    rig.close()
    assert len(read_trace(tmp_path / "log.jsonl").entries) == 2 * (1 + 3)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_does_not_change_a_blended_reply(make_rig, folder_of, method):
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {"model": str(folder_of("llama"))} if method == "draft_model" else {}
    rig = make_rig("llama", speculative_config=json.dumps(config))
    expected = ask(make_rig("llama"), SECOND, max_tokens=30).output.scores
    assert ask(rig, SECOND, max_tokens=30).output.scores == expected


def test_a_head_keeps_no_state_for_blends_or_their_parts(make_rig, tmp_path, expected):
    head = {"model": str(save_head(tmp_path, "eagle3")), "adaptive": False}
    rig = make_rig("llama", speculative_config=head)
    assert ask(rig, SECOND).output.scores == expected
    assert ask(rig, chat([3, 4]), 1).report["speculation"]["drafted"]
    before = rig.counters["draft_prefill_tokens"]
    rig.rest()
    assert ask(rig, chat([4, 3]), 0).report["reused"]["blended"] == 122
    assert rig.counters["draft_prefill_tokens"] - before < 61


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("granite", {}, r"\(granitemoehybrid\) has recurrent state"),
        ("gemma3", {}, r"\(gemma3_text\) has sliding-window attention"),
        ("glm5", {}, r"\(glm_moe_dsa\) has sparse attention"),
        ("llama", {"enable_prefix_caching": False}, "prefix caching is off"),
        pytest.param(
            "llama", {"tensor_parallel_size": 2}, "--tensor-parallel-size", marks=pytest.mark.slow
        ),
    ],
)
def test_what_cannot_blend_refuses_by_name(make_rig, family, options, cause):
    rig = make_rig(family, **options)
    for share in (True, 1):
        with pytest.raises(RequestError, match=f"cache_blend is not supported here: .*{cause}"):
            ask(rig, FIRST, share)
    assert ask(rig, FIRST, False).reply
