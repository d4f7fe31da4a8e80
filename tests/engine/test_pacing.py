"""A slow grammar holds up its own request, and no other. Its slowness is on the rig's clock."""

from itertools import count

import pytest

from tests.support.rig import tokens
from warmturn.chat.constraint import Constraint
from warmturn.dialogue import Form
from warmturn.engine.pacing import BURST_S
from warmturn.errors import RequestError
from warmturn.request import Prompt, Request, Sampling

MASK_S = 0.125
LIST = {"type": "array", "items": {"type": "integer"}, "minItems": 50}


def slow_down(rig, monkeypatch):
    allowed = Constraint.allowed

    def slowly(*given, **more):
        rig.now_s += MASK_S
        return allowed(*given, **more)

    monkeypatch.setattr(Constraint, "allowed", slowly)


def forced(rig, n, max_tokens=12):
    sampling = Sampling(n=n, max_tokens=max_tokens, seed=1, logprobs=1)
    return rig.add(Request(Prompt(tokens(60)), sampling, form=Form(schema=LIST)))


def test_other_streams_wait_for_one_slow_mask_at_most(make_rig, monkeypatch):
    rig = make_rig("llama")
    slow_down(rig, monkeypatch)
    plain, slow = rig.submit(tokens(10), 200), forced(rig, 32)
    gaps_s = []
    while not plain.output.finish_reason:
        before_s = rig.now_s
        rig.step()
        gaps_s.append(rig.now_s - before_s)
        rig.now_s += 0.01  # the model's own time
    assert max(gaps_s) <= BURST_S + MASK_S
    assert 1 < sum(gaps_s) < 2.5  # about as much as the model has had
    rig.drain()
    assert [len(each.token_ids) for each in slow.outputs.values()] == [12] * 32


@pytest.mark.parametrize("way", ["plain", "draft_model", "replayssm"])
def test_waiting_changes_no_output_even_across_a_preemption(make_rig, folder_of, monkeypatch, way):
    quick = make_rig("all_three", kernels="native")
    expected = forced(quick, 6, 50)
    quick.drain()
    drafter = {"model": str(folder_of("all_three")), "adaptive": False}
    options = {"draft_model": {"speculative_config": drafter}, "replayssm": {"use_replayssm": True}}
    pool_bytes = 2 * quick.pool.geometry.request_bytes(110)
    rig = make_rig("all_three", kernels="native", device_cache=pool_bytes, **options.get(way, {}))
    slow_down(rig, monkeypatch)
    slow = forced(rig, 6, 50)
    rig.drain()
    assert rig.counters["preemptions"]
    for index, output in expected.outputs.items():
        assert slow.outputs[index].scores == output.scores


@pytest.mark.parametrize("after_masks", [0, 5])
@pytest.mark.parametrize("drafts", [False, True])
def test_any_fault_in_a_grammar_fails_only_its_own_request(
    drafts, after_masks, make_rig, folder_of, monkeypatch
):
    drafter = {"model": str(folder_of("llama")), "adaptive": False}
    rig = make_rig("llama", speculative_config=drafter if drafts else None)
    allowed, calls = Constraint.allowed, count()

    def faulty(*given, **more):
        if next(calls) >= after_masks:
            raise ValueError("a fault in the library")
        return allowed(*given, **more)

    monkeypatch.setattr(Constraint, "allowed", faulty)
    plain, failed = rig.submit(tokens(10), 30), forced(rig, 2)
    rig.drain()
    assert (failed.error.code, len(plain.reply)) == ("internal_error", 30)


def test_the_engine_does_not_sleep_when_a_failed_grammar_has_made_way(make_rig, monkeypatch):
    def refuse(*given):
        raise RequestError("the schema cannot be followed")

    rig = make_rig("llama", max_num_seqs=1)
    monkeypatch.setattr(Constraint, "allowed", refuse)
    failed, plain = forced(rig, 1), rig.submit(tokens(10))
    while rig.engine.step():
        pass
    assert failed.error
    assert plain.output.finish_reason
