"""The mended interpreter rounds as a GPU does. Every other test of the kernels rests on that."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.interpreter import interpret
from warmturn.kernels.gpu.kv import _to_e4m3
from warmturn.kernels.gpu.weights import from_e4m3

pytestmark = pytest.mark.skipif(
    not triton.knobs.runtime.interpret, reason="needs TRITON_INTERPRET=1"
)


@triton.jit
def apply(out, x, WHAT: tl.constexpr, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    values = tl.load(x + index)
    if WHAT == "square":
        values = values * values
    elif WHAT == "square less one":
        values = tl.fma(values, values, tl.full((COUNT,), -1.0, tl.float32))
    elif WHAT == "mask":
        values = tl.load(x + index, index < 1)
    elif WHAT == "count up to":
        for each in range(tl.load(x).to(tl.int32)):
            values += each % tl.constexpr(4)
    elif WHAT == "to fp8":
        values = _to_e4m3(values)
    elif WHAT == "from fp8":
        values = from_e4m3(values)
    tl.store(out + index, values)


def applied(what, x, dtype=torch.float32):
    out = torch.empty_like(x, dtype=dtype)
    interpret(Launch(apply, (1,), {"out": out, "x": x, "WHAT": what, "COUNT": len(x)}))
    return out


@triton.jit
def dot(out, a, b, ROWS: tl.constexpr):
    rows = tl.arange(0, ROWS)[:, None]
    inner = tl.arange(0, 256)
    columns = tl.arange(0, 16)[None, :]
    left = tl.load(a + rows * 256 + inner[None, :])
    tl.store(out + rows * 16 + columns, tl.dot(left, tl.load(b + inner[:, None] * 16 + columns)))


def test_cast_to_bfloat16_rounds_to_the_nearest_even():
    x = torch.randn(1024)
    x[:4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1e-39, torch.inf])
    assert applied("copy", x, torch.bfloat16).equal(x.bfloat16())
    assert applied("copy", x.bfloat16()).equal(x.bfloat16().float())


def test_arithmetic_on_the_bits_of_bfloat16_is_refused():
    with pytest.raises(Exception, match="cannot compute in bfloat16"):
        applied("square", torch.ones(4, dtype=torch.bfloat16))


def test_fma_rounds_once():
    assert applied("square less one", torch.tensor([1 + 2**-13])).item() == 2**-12 + 2**-26


def test_lane_that_is_masked_off_is_not_zero():
    assert applied("mask", torch.ones(2)).isnan().tolist() == [False, True]


def test_loop_takes_a_bound_from_memory():
    assert applied("count up to", torch.tensor([6.0])).item() == 6 + (0 + 1 + 2 + 3 + 0 + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dot_is_right_and_does_not_depend_on_its_shape(dtype):
    a, b = torch.randn(128, 256).to(dtype), torch.randn(256, 16).to(dtype)
    results = [torch.empty(rows, 16) for rows in (128, 16, 1)]
    for out in results:
        interpret(Launch(dot, (1,), {"out": out, "a": a, "b": b, "ROWS": len(out)}))
    torch.testing.assert_close(results[0], a.float() @ b.float(), atol=1e-4, rtol=0)
    assert all(each.equal(results[0][: len(each)]) for each in results)


def test_fp8_by_its_bits_is_pytorchs():
    codes = torch.arange(-128, 128, dtype=torch.int8)
    codes[codes & 127 == 127] = 0  # NaN, which nothing is quantised to
    levels = codes.view(torch.float8_e4m3fn).float()
    assert applied("from fp8", codes).equal(levels)
    ordered = levels.sort().values
    x = torch.cat([levels, (ordered + ordered.roll(1)) / 2, levels * 1.003, torch.randn(256)])
    assert applied("to fp8", x, torch.int8).equal(x.to(torch.float8_e4m3fn).view(torch.int8))
