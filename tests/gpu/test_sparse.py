"""The ops of sparse attention agree with the reference, and with themselves in any step."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from tests.support.gpu_sparse import attending, check_choice, check_ring, choosing, compressing
from warmturn.kernels import ops
from warmturn.kernels.gpu import lowering, topk
from warmturn.kernels.gpu.buffers import buffer_shapes
from warmturn.kernels.step import Capacity

CHOICES = {
    "from one range": {"entries": 70, "top_k": 24, "dtype": "float32"},
    "from several ranges": {"entries": 150, "top_k": 5},
    "with a last range of fewer than k": {"entries": 83, "top_k": 5, "dtype": "fp8"},
    "of groups with padded slices": {"entries": 40, "top_k": 7, "rate": 5, "dtype": "int8"},
    "with wide keys": {"entries": 20, "top_k": 3, "rate": 4, "dim": 136, "heads": 17},
    "over several tiles": {"entries": 2200, "top_k": 1500},
}


@pytest.mark.parametrize("name", CHOICES)
def test_choice_is_the_references_with_ties_to_the_earlier(name, device):
    check_choice(choosing(device, **CHOICES[name]))


def test_token_that_sees_no_more_than_k_entries_takes_them_all(device):
    sequence = choosing(device, 8, top_k=2, rate=2, rows=6)
    chunk = sequence.chunk(0, 6)
    found = sequence.run(chunk)
    assert found.nan_to_num(-1)[:5].tolist() == [[-1, -1], [0, -1], [0, -1], [0, 1], [0, 1]]
    assert found[5].equal(sequence.by_reference(chunk)[5])


def test_score_that_is_nan_wins_as_in_the_reference(device):
    sequence = choosing(device, 30, top_k=3)
    sequence.x[[4, 17], 0] = torch.nan
    sequence.store_history(30)
    found = sequence.run(sequence.chunk(29, 30, replays=True))
    assert {4, 17} < set(found[0].tolist())
    assert found.equal(sequence.by_reference(sequence.chunk(29, 30)))


def test_rows_take_turns_in_scratch_memory_that_is_bounded(device, monkeypatch):
    monkeypatch.setattr(lowering, "_SCRATCH_BYTES", 4)
    sequence = choosing(device, 50, top_k=5)
    context = sequence.runner.context
    assert len(context.scratch) == topk.row_words(sequence.program.ops[-1], context.bucket)
    check_choice(sequence)


def test_numbers_of_entries_are_never_rounded_to_16_bits(make_rig):
    rig = make_rig("glm5", kernels="reference", kv_cache_dtype="bfloat16")
    program = rig.loaded.spec.recording.program
    shapes = buffer_shapes(program, Capacity(1, 1))
    assert torch.bfloat16 in {each.dtype for each in shapes.values()}
    assert {shapes[op.out.buffer].dtype for op in program.ops if isinstance(op, ops.TopK)} == {
        torch.float32
    }


def test_replay_stores_its_window_and_leaves_full_kv_alone(device):
    sequence = attending(device, 8, rate=2, window=4)
    sequence.store_history(16)
    sequence.x += 1
    chunk = sequence.chunk(14, 16, replays=True)
    before = sequence.pool.view(torch.uint8).clone()
    sequence.run(chunk)
    sequence.by_reference(chunk)
    assert sequence.has_the_references_pool()
    changed = (sequence.pool.view(torch.uint8) != before).any(1).nonzero().flatten().tolist()
    assert changed
    assert set(changed) <= set(sequence.tables.window.flat)


ATTENTIONS = {
    "chosen latents": {"entries": 300, "top_k": 270, "dim": 72, "values": 64, "dtype": "fp8"},
    "chosen groups": {"entries": 30, "rate": 4, "top_k": 9, "window": 40, "dtype": "int8"},
    "all groups": {"entries": 260, "rate": 5, "window": 3},
    "only a window": {"entries": 270, "rate": 0, "window": 260, "dim": 264, "dtype": "float32"},
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_gives_the_same_bits_whether_or_not_its_spans_are_shared_out(name, device):
    sequence = attending(device, **ATTENTIONS[name])
    end = len(sequence.x)
    sequence.store_history(end - 2)
    chunk = sequence.chunk(end - 2, end)
    shared_out = sequence.run(chunk)
    tolerance = 1e-5 if "float32" in ATTENTIONS[name].values() else 0.02
    torch.testing.assert_close(shared_out, sequence.by_reference(chunk), atol=tolerance, rtol=0)
    assert sequence.has_the_references_pool()
    sequence.runner.context = replace(
        sequence.runner.context, scratch=sequence.runner.context.scratch[:1]
    )
    first = sequence.chunk(0, 1)
    beside = sequence.run(first, sequence.chunk(end - 1, end))
    assert beside[1].equal(shared_out[1])
    torch.testing.assert_close(beside[:1], sequence.by_reference(first), atol=tolerance, rtol=0)


def test_any_split_of_the_heads_gives_the_same_bits(device):
    def last_token(heads):
        sequence = attending(device, 12, rate=4, top_k=9, window=5, heads=heads)
        sequence.store_history(47)
        return sequence.run(sequence.chunk(47, 48))

    ranks = [last_token(heads) for heads in [(0, 5), (5, 6), (6, 20)]]
    assert torch.cat(ranks, dim=1).equal(last_token((0, 20)))


@pytest.mark.parametrize(("rate", "groups"), [(4, 2), (19, 1)])
def test_compressor_gives_the_same_bits_in_any_chunks_and_from_a_snapshot(rate, groups, device):
    """The long chunk has later segments, and skips ahead to its snapshot and to its end."""
    end, saved_at = 110, 83
    sequence = compressing(device, end, rate, groups)
    snapshot = sequence.spare_states[0]
    chunk = sequence.chunk(0, end, {saved_at: snapshot})
    whole = sequence.run(chunk)
    torch.testing.assert_close(whole, sequence.by_reference(chunk), atol=1e-5, rtol=0)
    pools = (each.cpu() for each in (sequence.runner.pool, sequence.pool))
    torch.testing.assert_close(*pools, atol=1e-4, rtol=0, equal_nan=True)
    state = sequence.state()

    resumed = replace(sequence.tables, recurrent=snapshot)
    found = sequence.run(sequence.chunk(saved_at, end, tables=resumed), sequence.chunk(0, 49))
    assert found.equal(torch.cat([whole[saved_at:], whole[:49]]))
    assert sequence.state(snapshot).equal(state)
    assert sequence.run(sequence.chunk(49, 61)).equal(whole[49:61])


@pytest.mark.parametrize(("rate", "groups"), [(4, 2), (3, 1)])
def test_compressor_takes_tokens_back_and_applies_its_notes(rate, groups, device):
    check_ring(compressing(device, 12, rate, groups))
