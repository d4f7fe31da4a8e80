"""The ops of residual streams, on rows that are wider than one of the Triton kernels' tiles."""

import pytest
import torch

pytest.importorskip("triton")

from tests.support.gpu import plain_step, program_of
from warmturn.kernels import ops

STREAMS, WIDTH = 3, 1100


def run_whole_and_in_part(device, program_ops, given):
    """Returns random inputs and their result, after checking that rows get the same bits alone."""
    inputs = torch.randn(5, given.width, generator=torch.Generator().manual_seed(0))
    program = program_of(program_ops, given)
    whole = plain_step(program, device, inputs)
    assert plain_step(program, device, inputs[3:]).equal(whole[3:])
    return inputs, whole


def test_mix_may_overwrite_its_streams(device):
    given = ops.Buffer("given", (STREAMS + 1) * (WIDTH + STREAMS)).view
    x, weights = given.split((STREAMS + 1) * WIDTH, (STREAMS + 1) * STREAMS)
    (out,) = x.split(STREAMS * WIDTH)
    inputs, found = run_whole_and_in_part(device, [ops.Mix(out, x, weights, WIDTH)], given)
    streams, factors = inputs.split([x.width, weights.width], 1)
    expected = factors.unflatten(1, (STREAMS, -1)) @ streams.unflatten(1, (-1, WIDTH))
    torch.testing.assert_close(found, expected.flatten(1))


def test_stream_softmax(device):
    given = ops.Buffer("given", STREAMS * WIDTH).view
    query = torch.linspace(-0.1, 0.1, WIDTH)
    op = ops.StreamSoftmax(given.like("weights", STREAMS), given, ops.Vector(lambda: query), 0.1)
    inputs, found = run_whole_and_in_part(device, [op], given)
    normed = torch.nn.functional.rms_norm(inputs.unflatten(1, (STREAMS, -1)), [WIDTH], eps=0.1)
    torch.testing.assert_close(found, (normed @ query).softmax(1))


def test_hyper_weights_mix_the_old_streams_doubly_stochastically(device):
    given = ops.Buffer("given", STREAMS * (STREAMS + 2)).view
    ones = ops.Vector(lambda: torch.ones(given.width))
    op = ops.HyperWeights(given.like("weights"), given, ones, ones, STREAMS, 50, 1e-6)
    _, found = run_whole_and_in_part(device, [op], given)
    mixing = found[:, STREAMS:].unflatten(1, (STREAMS, -1))[..., :-1]
    assert mixing.std() > 0.1
    for axis in (1, 2):
        torch.testing.assert_close(mixing.sum(axis), torch.ones(5, STREAMS), atol=1e-4, rtol=0)
