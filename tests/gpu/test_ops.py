"""Each op of the Triton kernels agrees with the reference, and with itself in any step."""

from dataclasses import fields, replace
from typing import get_args

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tests.support import heads, models
from tests.support.gpu import (
    CODINGS,
    Attending,
    OpRunner,
    check_attention_over_spans,
    check_product_in_each_tile,
    plain_step,
    program_of,
    random_codes,
)
from tests.support.rig import Rig, tokens
from warmturn.cache.checkpoint import Rank
from warmturn.engine.budget import capacity
from warmturn.kernels import ops
from warmturn.kernels.coding import Scaling
from warmturn.kernels.gpu.backend import open_device
from warmturn.kernels.gpu.context import lower_op
from warmturn.request import Prompt

# Between them, these families have every op with every choice of its flags.
FAMILIES = [
    *("all_three", "gemma4", "gpt_oss", "kimi_linear", "deepseek_v3", "nemotron_h", "lfm2"),
    *("step3p7", "qwen3_5_moe", "granite_moe", "kimi_k3", "deepseek_v4", "glm5"),
]
CASES = [(family, "float32") for family in FAMILIES]
CASES += [("all_three", "bfloat16"), ("gemma4", "int8"), ("kimi_linear", "fp8")]
DRAFTING = "deepseek_v4"  # It also has a drafter's head, and so copies its hidden states out.


def drafting_options(family, folder):
    head = {"model": str(heads.save_head(folder, "eagle3"))}
    return {"speculative_config": head} if family == DRAFTING else {}


def views_of(op):
    return [each for each in vars(op).values() if isinstance(each, ops.View)]


def kind_of(op):
    """Ops of one kind differ only in their weights, and in where their operands are."""
    described = [type(op)]
    for field in fields(op):
        value = getattr(op, field.name)
        if isinstance(value, ops.View):
            described.append(value.width)
        elif field.name != "offset":
            described.append(value if isinstance(value, int | float | None) else type(value))
    return tuple(described)


@pytest.mark.parametrize(("family", "kv_cache_dtype"), CASES)
def test_each_op_agrees_with_the_reference(family, kv_cache_dtype, folder_of, device, tmp_path):
    """Each op starts from the reference's own inputs and state. The steps have two prompts, a
    checkpoint in mid-chunk, and a decode beside a prefill. All free blocks hold NaN."""
    options = {"kv_cache_dtype": kv_cache_dtype, "device_cache": "2MiB", "max_num_seqs": 2}
    options |= drafting_options(family, tmp_path)
    rig = Rig(folder_of(family), kernels="reference", max_num_batched_tokens=36, **options)
    reference = rig.kernels
    spec = rig.loaded.spec
    program = spec.recording.program
    pool = rig.memory.tensor
    ours = OpRunner(program, pool, capacity(spec, rig.loaded.options, 64), open_device(device))
    tolerance = 1e-4 if kv_cache_dtype == "float32" else 0.02
    apply = reference._apply
    compared = set()

    def apply_to_both(op):
        if op is program.ops[0]:
            ours.begin(reference._chunks)
            compared.clear()
        if kind_of(op) in compared:
            apply(op)
            return
        compared.add(kind_of(op))
        if isinstance(op, ops.Matmul | ops.Combine) and op.routes:
            experts = reference[op.routes][:, 0].long()
            counts = experts.bincount(minlength=len(ours.context.expert_starts) - 1)
            ours.context.expert_starts[1:] = counts.cumsum(0)
        if isinstance(op, ops.TopK):
            reference[op.out].zero_()  # It leaves some columns as they were.
        for view in views_of(op):
            ours[view].copy_(reference[view])
            reference[view].copy_(ours[view])  # which may have been rounded to bfloat16
        ours.pool.view(torch.uint8).copy_(pool.view(torch.uint8))
        apply(op)
        ours.run(op)
        for view in views_of(op):
            expected = reference[view]
            largest = float(expected.abs().max()) if len(expected) else 0
            found = ours[view].float().cpu()
            torch.testing.assert_close(
                found, expected, atol=tolerance * largest, rtol=0, msg=lambda text: f"{op}: {text}"
            )
        if isinstance(op, ops.Scan | ops.Compress):
            states = (each.cpu().view(torch.float32) for each in (ours.pool, pool))
            torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4, equal_nan=True)
        else:
            assert ours.pool.cpu().view(torch.uint8).equal(pool.view(torch.uint8)), op

    reference._apply = apply_to_both
    tickets = [
        rig.submit(Prompt(tokens(count), {9: Rank.MESSAGE}), max_tokens=most)
        for count, most in [(models.WINDOW + 6, 1), (11, 2)]
    ]
    rig.drain()
    rig.close()
    assert [len(each.reply) for each in tickets] == [1, 2]
    assert len(compared) > 8


def test_every_op_has_kernels_and_is_compared(folder_of, tmp_path):
    rigs = [
        Rig(folder_of(family), kernels="reference", **drafting_options(family, tmp_path))
        for family in FAMILIES
    ]
    found = {type(op) for rig in rigs for op in rig.loaded.spec.recording.program.ops}
    assert set(get_args(ops.Op)) - found == {ops.PositionScale, ops.ReadAhead}
    assert set(get_args(ops.Op)) <= set(lower_op.registry)


def test_position_scale(device):
    x = ops.Buffer("x", 24).view
    found = plain_step(program_of([ops.PositionScale(x, 0.3, 4)], x), device, torch.ones(6, 24), 5)
    expected = 1 + 0.3 * torch.tensor([2.0, 2, 2, 3, 3, 3]).log()
    torch.testing.assert_close(found, expected[:, None].expand(6, 24))


@pytest.mark.parametrize("name", [*CODINGS, "awq reordered"])
def test_packed_weights_decode_to_the_same_bits_and_multiply(name, device):
    torch.manual_seed(0)
    rows, columns = 70, 288
    codes = random_codes(CODINGS[name.removesuffix(" reordered")], rows, columns, "order" in name)
    weights = codes.decode()[:, :columns]
    matrix = ops.Matrix(
        rows, columns, lambda: (codes[each] for each in torch.arange(rows).split(50))
    )
    x = ops.Buffer("x", columns).view
    ids = np.array([69, 0, 33], np.int32)
    inputs = torch.randn(3, columns).bfloat16().float()
    embedding = program_of([ops.Embed(x, matrix, 1.0)], x)
    assert plain_step(embedding, device, inputs, token_ids=ids).equal(weights[ids])
    product = program_of([ops.Matmul(x.like("y", rows), x, matrix)], x, "bfloat16")
    expected = inputs @ weights.bfloat16().float().T
    found = plain_step(product, device, inputs)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def test_every_scaling_is_among_the_codings():
    assert {each.scaling for each in CODINGS.values()} == set(Scaling)


@pytest.mark.parametrize("coding", [None, "Q4_K"])
def test_product_gives_a_row_the_same_bits_in_each_size_of_tile(coding, device):
    check_product_in_each_tile(device, coding)


def test_row_that_is_not_finite_chooses_real_experts_and_spoils_no_other(device):
    x = ops.Buffer("x", 12).view
    sent = replace(x.buffer, name="sent", copies=3).view
    routes = sent.like("routes", 3)
    route = ops.Route(sent, routes, x, x, None, None, ops.ExpertScore.SIGMOID, True, 1.0, 4, 2)
    program = program_of([route, ops.Combine(x.like("y"), sent, routes, 1.0, False)], x)
    inputs = torch.randn(4, 12)
    inputs[1] = torch.nan
    found = plain_step(program, device, inputs)
    torch.testing.assert_close(found, inputs, equal_nan=True)  # Each row's weights add up to 1.


ATTENTIONS = {
    "grouped": {"heads": 6, "kv_heads": 2, "dim": 16},
    "window with sinks": {"heads": 2, "window": 270, "sinks": True, "dtype": "int8"},
    "wide latent": {"dim": 264, "latent": True, "dtype": "fp8"},
    "hidden first token": {"first": 1, "dtype": "float32"},
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_gives_the_same_bits_whether_or_not_its_spans_are_shared_out(name, device):
    check_attention_over_spans(Attending(device, **ATTENTIONS[name]))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("flags", [{}, {"latent": True}, {"dtype": "int8"}, {"dtype": "fp8"}])
def test_value_that_is_not_finite_spoils_no_earlier_token(flags, bad, device):
    """Their state is cached, and a prompt that parts from this one before the token may use it."""
    attending = Attending(device, **flags)
    sound = attending.run((0, 6))
    op = attending.op
    attending.x[4, (op.v or op.k).start] = bad
    found = attending.run((0, 6))
    assert found[:4].equal(sound[:4])
    assert not found[4:].isfinite().all(1).any()
