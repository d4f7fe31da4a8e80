"""The delaying device is as strict as a GPU, or the tests that use it would prove nothing."""

import numpy as np
import pytest
import torch

from tests.support.delaying import DelayingDevice


def test_work_runs_only_when_an_event_needs_it():
    device = DelayingDevice()
    side = device.new_stream()
    first, second, third = torch.ones(4), torch.zeros(4), torch.zeros(4)
    device.compute.copy(second, first)
    side.wait(device.compute.record())
    side.copy(third, second)
    done = side.record()
    assert not second.any()
    done.synchronize()
    assert third.all()


def test_a_copy_refuses_pageable_memory():
    device = DelayingDevice()
    target = torch.zeros(4, dtype=torch.uint8)
    pinned = device.pinned(4)
    pinned.numpy()[:] = 1
    device.compute.copy(target, pinned)
    with pytest.raises(ValueError, match="pageable"):
        device.compute.copy(target, torch.from_numpy(np.ones(4, np.uint8)))


@pytest.mark.parametrize("order", [{}, {"eager": "compute"}, {"eager": "side"}, {"seed": 1}])
def test_a_graph_keeps_the_order_of_its_forks_and_joins(order):
    device = DelayingDevice(**order)
    side = device.new_stream()
    log = []

    def enqueue(stream, joins=True):
        stream.enqueue(lambda: log.append("before"))
        side.wait(stream.record())
        side.enqueue(lambda: log.append("forked"))
        if joins:
            stream.wait(side.record())
        stream.enqueue(lambda: log.append("after"))

    graph = device.capture(enqueue)
    device.compute.replay(graph)
    device.compute.replay(graph)
    device.compute.record().synchronize()
    assert log == ["before", "forked", "after"] * 2
    with pytest.raises(RuntimeError, match="never joined"):
        device.capture(lambda stream: enqueue(stream, joins=False))
