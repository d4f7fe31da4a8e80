"""Turns, stores, evictions and loads give a cold run's bits, however the streams are delayed."""

from unittest.mock import Mock

import pytest

from tests.support.delaying import DelayingDevice, in_order, stand_in
from tests.support.rig import Rig, tokens
from warmturn.kernels.gpu.blocks import GpuBlocks

SMALL = {"kernels": "triton", "max_num_batched_tokens": 64, "max_num_seqs": 2, "max_model_len": 64}
FIRST = tokens(34)  # A whole page, and the start of another.
SECOND = [*FIRST, 5, 6]
THIRD = [*SECOND, 7]


@pytest.fixture(scope="module")
def cold_scores(folder_of, device):
    """Those of each turn, with no cache and no offload."""
    rig = Rig(folder_of("all_three"), device=device, enable_prefix_caching=False, **SMALL)
    turns = [rig.run(prompt, max_tokens=1) for prompt in (FIRST, SECOND, THIRD)]
    rig.close()
    return scores(turns)


def converse(rig):
    """The second turn shares a page with the first. Both are stored and evicted before the third,
    which is loaded into the pages that they have left."""
    turns = [rig.run(FIRST, max_tokens=1), rig.run(SECOND, max_tokens=1)]
    assert rig.engine.reset_cache()
    blocks = rig.memory.blocks  # A step that is still queued may write to any free page.
    in_order(blocks.device, lambda: blocks.tensor.fill_(0xFF))
    turns.append(rig.submit(THIRD, max_tokens=1))
    rig.drain()
    return turns


def scores(turns):
    return [each.output.scores for each in turns]


@pytest.mark.parametrize(
    ("order", "tier"), [({}, "host"), ({"eager": "side"}, "disk"), ({"seed": 0}, "host")]
)
def test_state_and_weights_move_in_any_order(
    order, tier, cold_scores, make_rig, monkeypatch, tmp_path
):
    stand_in(monkeypatch, DelayingDevice(**order))
    where = {"host_cache": "8MiB"} if tier == "host" else {"disk_dir": tmp_path}
    rig = make_rig("all_three", offload_group_size=1, **SMALL, **where)
    loads = Mock(wraps=rig.memory.blocks.scatter)
    rig.memory.blocks.scatter = loads
    turns = converse(rig)
    assert loads.call_count == 1  # All five records are one batch.
    assert [each.report["reused"] for each in turns] == [{}, {"device": 34}, {tier: 36}]
    assert rig.pool.copied_bytes.total()
    assert scores(turns) == cold_scores


def test_a_load_that_overtakes_the_compute_stream_is_caught(cold_scores, make_rig, monkeypatch):
    start = stand_in(monkeypatch, DelayingDevice()).compute.record()
    scatter = GpuBlocks.scatter
    rig = make_rig("all_three", host_cache="8MiB", **SMALL)
    monkeypatch.setattr(GpuBlocks, "scatter", lambda self, copies, _: scatter(self, copies, start))
    *computed, loaded = scores(converse(rig))
    assert computed == cold_scores[:2]
    assert loaded != cold_scores[2]
