"""Weights in pinned memory give the bits of resident ones, however the streams are delayed."""

from functools import cache

import pytest

from tests.support.delaying import DelayingDevice, stand_in
from tests.support.rig import Rig, tokens
from warmturn.engine.models import spec_from_config
from warmturn.engine.options import EngineOptions
from warmturn.engine.weight_offload import WeightOffload
from warmturn.kernels.gpu import device_weights
from warmturn.model.config import read_config
from warmturn.model.source import Source

SMALL = {"kernels": "triton", "max_num_batched_tokens": 4, "max_num_seqs": 1, "max_model_len": 64}
UVA = {"cpu_offload_gb": 1}
PREFETCH = {"offload_group_size": 1}  # The third of three layers takes the first one's buffer.


def scores(rig):
    return rig.run(tokens(3), max_tokens=2).output.scores


@pytest.fixture(scope="module")
def resident_scores(folder_of, device):
    @cache
    def resident_scores(family, **options):
        rig = Rig(folder_of(family), device=device, **SMALL, **options)
        try:
            return scores(rig)
        finally:
            rig.close()

    return resident_scores


@pytest.mark.parametrize("offload", [UVA, PREFETCH | {"offload_prefetch_step": 9}])
def test_offloaded_experts_give_the_resident_bits(offload, make_rig, resident_scores):
    rig = make_rig("gpt_oss", quantization="int4", **SMALL, **offload)
    assert scores(rig) == resident_scores("gpt_oss", quantization="int4")


@pytest.mark.parametrize("order", [{}, {"eager": "side"}, {"seed": 3}])
def test_prefetch_holds_in_any_order(order, make_rig, resident_scores, monkeypatch):
    expected = resident_scores("llama")
    stand_in(monkeypatch, DelayingDevice(**order))
    assert scores(make_rig("llama", **SMALL, **PREFETCH)) == expected


def test_leaving_out_any_wait_is_caught(make_rig, resident_scores, monkeypatch):
    expected = resident_scores("llama")[:1]

    def is_right(left_out, **order):
        device = stand_in(monkeypatch, DelayingDevice(**order))
        device.left_out = left_out
        rig = make_rig("llama", **SMALL, **PREFETCH)
        ticket = rig.submit(tokens(3), max_tokens=1)
        rig.drain()
        return ticket.output.scores == expected

    device = stand_in(monkeypatch, DelayingDevice())
    make_rig("llama", **SMALL, **PREFETCH)
    sites = [each for each in device.sites if each.startswith(device_weights.__name__)]
    assert len(sites) == 2
    for site in sites:
        assert not (is_right(site, eager="compute") and is_right(site, eager="side")), site


@pytest.mark.parametrize(("offload", "buffers"), [(UVA, 0), (PREFETCH, 2)])
def test_each_memory_holds_what_the_budget_expects(
    offload, buffers, make_rig, folder_of, monkeypatch
):
    device = stand_in(monkeypatch, DelayingDevice())
    matrices = make_rig("llama", **SMALL, **offload).kernels.weights.matrices
    folder = folder_of("llama")
    options = EngineOptions(**offload)
    model = spec_from_config(Source(str(folder)), read_config(folder), options)
    plan = WeightOffload(model, options)

    def packed_bytes(matrix):
        return 2 * matrix.rows * (matrix.columns + -matrix.columns % 64)

    def held_bytes(is_pinned):
        tensors = (each.tensors["data"] for each in matrices.values())
        storages = (t.untyped_storage() for t in tensors if device.is_pinned(t) == is_pinned)
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    offloaded_bytes = plan.pinned_bytes(packed_bytes)
    resident_bytes = sum(map(packed_bytes, matrices)) - offloaded_bytes
    assert plan.buffer_bytes(packed_bytes) == buffers * offloaded_bytes // 3
    assert held_bytes(is_pinned=False) == resident_bytes + plan.buffer_bytes(packed_bytes)
    assert held_bytes(is_pinned=True) == (0 if buffers else offloaded_bytes)
