import logging
from itertools import pairwise

import pytest
import torch

from tests.support.models import VOCAB
from tests.support.rig import tokens
from warmturn import RequestError
from warmturn.cache.layout import StateClass
from warmturn.kernels.step import PAGE_TOKENS


@pytest.mark.parametrize("interval", [0, 3])
def test_decoding_gets_its_steps_during_a_long_prefill(interval, make_rig):
    rig = make_rig("llama", max_num_batched_tokens=33, prefill_decode_interval=interval)
    decoding = rig.submit(tokens(5), max_tokens=200)
    rig.step(5)
    rig.steps.clear()
    rig.submit(tokens(320, seed=1), max_tokens=1)
    rig.step(50)
    prefills = [index for index, step in enumerate(rig.steps) if len(step) == 2]
    assert [b - a for a, b in pairwise(prefills)] == [interval + 1] * 9
    assert len(decoding.reply) == 55
    assert max(sum(length for _, length in step) for step in rig.steps) == 33


def test_short_prompt_does_not_wait_for_a_long_one_nor_starve_it(make_rig):
    rig = make_rig("llama", max_num_batched_tokens=64)
    long = rig.submit(tokens(640), max_tokens=1)
    shorts = [rig.submit([3 + index, *tokens(29)], max_tokens=1) for index in range(40)]
    rig.step()
    assert shorts[0].reply
    rig.step(19)
    assert long.reply
    assert not shorts[-1].reply


def test_no_more_than_max_num_seqs_run_at_once(make_rig):
    rig = make_rig("llama", max_num_seqs=3)
    tickets = [rig.submit(tokens(9, seed)) for seed in range(7)]
    rig.drain()
    assert max(map(len, rig.steps)) == 3
    assert all(len(ticket.reply) == 8 for ticket in tickets)


@pytest.mark.parametrize("family", ["llama", "gemma3", "all_three"])
def test_full_pool_queues_clamps_and_refuses(family, make_rig):
    geometry = make_rig(family).pool.geometry
    rig = make_rig(family, device_cache=geometry.request_bytes(320))
    tickets = [rig.submit(tokens(300, seed), max_tokens=1000) for seed in range(3)]
    rig.drain()
    assert [(len(each.reply), each.output.finish_reason) for each in tickets] == [
        (20, "length")
    ] * 3
    assert len(rig.run(tickets[-1].history[:-1], max_tokens=None).reply) == 1
    with pytest.raises(RequestError, match=f"{geometry.request_bytes(501)} bytes") as refusal:
        rig.submit(tokens(500))
    assert refusal.value.code == "context_length_exceeded"


def test_max_model_len_clamps_and_refuses(make_rig):
    rig = make_rig("llama", max_model_len=50)
    assert len(rig.run(tokens(45), max_tokens=100).reply) == 5
    with pytest.raises(RequestError, match=r"is 50 tokens.* needs 51"):
        rig.submit(tokens(50))


def test_request_that_cannot_start_evicts_nothing(make_rig):
    rig = make_rig("llama", device_cache=make_rig("llama").pool.geometry.request_bytes(400))
    rig.run(tokens(60))
    rig.submit(tokens(250))
    blocked = rig.submit(tokens(300))
    rig.step(3)
    rig.engine.cancel(blocked.job)
    assert rig.run(tokens(60)).cached == 59


def test_running_request_pins_one_window(make_rig):
    rig = make_rig("gemma3", max_num_batched_tokens=50)
    geometry, ticket = rig.pool.geometry, rig.submit(tokens(500), max_tokens=200)
    while rig.step() or not rig.engine.is_idle:
        window = ticket.job.choices[0].sequence.allocation.state.tables[StateClass.WINDOW]
        assert len(window.used) <= geometry.layout.window // PAGE_TOKENS + 2


def test_queue_timeout_aborts_only_what_has_not_started(make_rig):
    rig = make_rig("llama", max_num_seqs=2, queue_timeout=10, max_num_batched_tokens=16)
    running = rig.submit(tokens(200))
    rig.step()
    follower = rig.submit(tokens(200))
    other, late = rig.submit(tokens(9), max_tokens=30), rig.submit(tokens(10))
    rig.step()
    rig.now_s = 11
    rig.drain()
    assert [ticket.error for ticket in (running, follower, other)] == [None] * 3
    assert late.error.code == "queue_timeout"


def test_queue_timeout_counts_once_a_shared_prefix_is_there(make_rig):
    rig = make_rig("llama", max_num_seqs=2, queue_timeout=10)
    tickets = [rig.submit([*tokens(3), 3 + index], max_tokens=30) for index in range(4)]
    rig.step(3)
    rig.now_s = 11
    rig.drain()
    assert [bool(ticket.error) for ticket in tickets] == [False, False, True, True]


def test_queue_timeout_spares_a_request_with_a_choice_under_way(make_rig):
    rig = make_rig("llama", max_num_seqs=2, queue_timeout=10)
    ticket = rig.submit(tokens(9), n=3)
    rig.step(3)
    rig.now_s = 11
    rig.drain()
    assert [len(output.token_ids) for output in ticket.outputs.values()] == [8] * 3


def test_short_prompt_does_not_wait_long_for_a_prefix_that_it_shares(make_rig):
    rig = make_rig("all_three", max_num_batched_tokens=64)
    rig.submit(tokens(1000))
    rig.submit(tokens(1500))
    short = rig.submit(tokens(1500)[:3] + tokens(10), max_tokens=1)
    rig.step(2)
    assert short.cached == 3


def test_min_tokens_that_no_token_could_meet_is_refused(make_rig):
    with pytest.raises(RequestError, match="min_tokens"):
        make_rig("llama").submit(tokens(3), min_tokens=2, stop_token_ids=range(VOCAB))


def test_long_prefill_logs_its_progress(make_rig, caplog):
    rig = make_rig("llama", max_num_batched_tokens=100)
    rig.submit(tokens(1000))
    caplog.clear()
    with caplog.at_level(logging.INFO):
        rig.step()
        rig.now_s = 10
        rig.step()
    assert caplog.messages == ["Prefill: 200 of 1,000 tokens, 20 tokens/s"]


def test_logits_that_are_not_finite_fail_only_their_request(make_rig):
    rig = make_rig("llama")
    broken, healthy = rig.submit(tokens(9)), rig.submit(tokens(10))
    rig.step()
    pages = broken.job.choices[0].sequence.allocation.state.tables[StateClass.FULL].used
    rig.memory.tensor[pages.ravel().tolist()] = torch.nan
    rig.drain()
    assert "not finite" in str(broken.error)
    assert len(healthy.reply) == 8


def test_request_is_offered_a_step_before_it_can_time_out(make_rig):
    rig = make_rig("llama", queue_timeout=1)
    ticket = rig.submit(tokens(10))
    rig.now_s += 5
    rig.drain()
    assert (ticket.error, len(ticket.reply)) == (None, 8)
