"""The self-test passes exact kernels, and names each fault that is planted in them."""

import logging
from dataclasses import replace

import numpy as np
import pytest

from tests.support.asynchronous import AsyncNativeRunner, make_asynchronous
from tests.support.rig import tokens
from warmturn.errors import DeviceError
from warmturn.kernels.builtin import NativeBackend
from warmturn.kernels.native import NativeRunner


@pytest.fixture
def start(make_rig, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(NativeBackend, "self_test_tokens", 300)
    return lambda family="all_three", **options: make_rig(family, kernels="native", **options)


@pytest.fixture
def plant(monkeypatch):
    """Takes a function of the true `run` and the chunks, which then stands in for `run`."""
    run = NativeRunner.run

    def plant(fault):
        monkeypatch.setattr(NativeRunner, "run", lambda r, c: fault(lambda c: run(r, c), c))
        monkeypatch.setattr(NativeBackend, "run_without_graphs", lambda _, r, c: run(r, c))

    return plant


def last_bit_is_wrong(when):
    def fault(run, chunks):
        logits = run(chunks)
        if when(chunks):
            logits.values[-1, :1].view(np.int32)[:] ^= 1
        return logits

    return fault


@pytest.mark.parametrize("family", ["all_three", "llama", "gpt_oss", "granite"])
def test_exact_kernels_pass_and_serve_as_if_it_had_not_run(family, start, monkeypatch, caplog):
    tested = start(family)
    assert "Self-test: passed on 300 tokens" in caplog.text
    assert tested.pool.free_bytes == tested.pool.capacity_bytes
    monkeypatch.setattr(NativeBackend, "self_test_tokens", 0)
    assert tested.run(tokens(70)).output.scores == start(family).run(tokens(70)).output.scores


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_num_batched_tokens": 1}, "passed on 300 tokens"),
        ({"max_num_batched_tokens": 5}, "passed on 300 tokens"),
        ({"max_num_seqs": 1}, "passed on 300 tokens"),
        ({"max_model_len": 20}, "passed on 20 tokens"),
        ({"device_cache": "256KiB"}, "passed on"),
        ({"max_model_len": 4}, "not run"),
    ],
)
def test_it_keeps_within_the_options(options, said, start, caplog):
    start(**options)
    assert f"Self-test: {said}" in caplog.text


def test_every_graph_is_replayed_and_decodes_have_several_spans(start, plant):
    steps = []
    plant(lambda run, chunks: steps.append(chunks) or run(chunks))
    start(max_num_batched_tokens=4096, max_model_len=4096)
    rows = [sum(len(chunk.tokens) for chunk in step) for step in steps]
    assert {(each - 1).bit_length() for each in rows} == set(range(13))
    assert min(step[0].position for step in steps if len(step[0].tokens) == 1) > 256


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("a graph replay", last_bit_is_wrong(lambda chunks: True)),
        ("a prefill in chunks", last_bit_is_wrong(lambda chunks: len(chunks[0].tokens) == 1)),
        ("a hit", lambda run, chunks: run([replace(each, snapshots={}) for each in chunks])),
        ("a batch", last_bit_is_wrong(lambda chunks: len(chunks) > 1)),
    ],
)
def test_planted_fault_is_named(case, fault, start, plant):
    plant(fault)
    with pytest.raises(DeviceError, match=f"the logits of {case} differ"):
        start()


def test_ring_that_loses_a_token_is_named(start, plant, caplog):
    start(use_replayssm=True)
    assert "Self-test: passed" in caplog.text

    def forgetting(chunk):
        ring = chunk.ring and replace(chunk.ring, stored_at=chunk.position)
        return replace(chunk, ring=ring)

    plant(lambda run, chunks: run(list(map(forgetting, chunks))))
    with pytest.raises(DeviceError, match="the logits of a decode with a ring differ"):
        start(use_replayssm=True)


def test_kv_of_the_cold_run_does_not_hide_a_case_that_writes_none(start, plant):
    plant(lambda run, chunks: run([replace(each, replays=True) for each in chunks]))
    with pytest.raises(DeviceError, match="a graph replay"):
        start("llama")


def test_sampler_on_the_device_is_tested_too(start, monkeypatch, caplog):
    make_asynchronous(monkeypatch)
    start()
    assert "Self-test: passed" in caplog.text
    monkeypatch.setattr(AsyncNativeRunner, "logits", lambda runner, row: -runner._values[row])
    with pytest.raises(DeviceError, match="the sampler chose another token"):
        start()


def test_logits_that_agree_but_are_not_finite_fail(start, monkeypatch):
    run = NativeRunner.run

    def spoiled(runner, chunks):
        logits = run(runner, chunks)
        logits.values[:] = np.nan
        return logits

    monkeypatch.setattr(NativeRunner, "run", spoiled)
    with pytest.raises(DeviceError, match="not finite"):
        start()
