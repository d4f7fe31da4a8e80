"""Products with integer codes: sums at their largest, and rows that do not depend on each other."""

import pytest
import torch

from tests.support.products import COLUMNS, products, random_product
from warmturn.kernels.coding import Codes, Scaling
from warmturn.kernels.library import libraries
from warmturn.model.gguf.blocks import BLOCK_TYPES

pytestmark = pytest.mark.parametrize("library", libraries(), ids=lambda each: each.instruction_set)
# All, none, and each half of every four columns, since a lane may sum its halves apart.
PATTERNS = torch.tensor([[1, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1]])
PATTERNS = PATTERNS.repeat(1, COLUMNS // 4)


def with_unit_scales(kind, codes):
    coding = BLOCK_TYPES[kind].coding
    blocks = COLUMNS // coding.block
    scales = torch.ones(4, blocks, 1 + (coding.scaling is Scaling.MINIMUM), dtype=torch.float16)
    factors = None
    if coding.scaling is Scaling.FACTORS:
        factors = torch.ones(4, blocks, coding.block // coding.group, dtype=torch.int8)
    return Codes(coding, codes.to(torch.int8), scales, factors)


@pytest.mark.parametrize("kind", ["Q3_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K"])
def test_extreme_codes_times_extreme_activations(kind, library):
    codes = with_unit_scales(kind, PATTERNS * (2 ** BLOCK_TYPES[kind].coding.bits - 1))
    inputs = PATTERNS * 254.0 - 127
    assert torch.equal(products(library, codes, inputs), inputs @ codes.decode().T)


@pytest.mark.parametrize("kind", ["Q8_0", "IQ4_NL"])
def test_extreme_signed_codes_do_not_overflow(kind, library):
    """An overflow is off by 2^16 steps of the activations, and their rounding by far less."""
    codes = with_unit_scales(kind, PATTERNS * 255 - 128 if kind == "Q8_0" else PATTERNS * 15)
    # These four share a sum of 16 bits, and are all but the last rounded up.
    rounded_up = torch.tensor([63.51, 63.51, 63.51, 63.51, 63.51, 62.47, 63.51, 62.47])
    alone = torch.eye(8)[0] * 253
    inputs = torch.stack([rounded_up, alone, torch.full((8,), 63.75)]).repeat(1, COLUMNS // 8)
    inputs = torch.cat([inputs * sign for sign in PATTERNS * 2 - 1])
    errors = products(library, codes, inputs) - inputs @ codes.decode().T
    assert (errors.abs() <= inputs.abs() @ codes.decode().abs().T / 100).all()


@pytest.mark.parametrize("terms", [1, 2])
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(kind, terms, library):
    codes, inputs = random_product(kind, terms)
    together = products(library, codes, inputs)
    apart = products(library, codes, *inputs.split([1, 2, 3, 4, 5, 7, 25, 49, 11]), threads=3)
    assert torch.equal(together, apart)
    exact = inputs @ codes.decode().T
    assert (together - exact).norm() < exact.norm() * (0.007 if terms == 1 else 0.0001)
