"""Every kind of pool memory gives the same payloads, and a GPU's copies keep their order."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.delaying import DelayingDevice, in_order
from warmturn.cache.keys import RecordAddress
from warmturn.cache.kv_format import KvFormat
from warmturn.cache.layout import Heads, Layout, StateClass
from warmturn.kernels.blocks import HostBlocks, HostCopy, TorchBlocks
from warmturn.kernels.gpu import blocks as gpu_blocks
from warmturn.kernels.gpu.backend import open_device
from warmturn.kernels.gpu.blocks import GpuBlocks
from warmturn.pool.memory import DeviceMemory
from warmturn.pool.pages import Geometry

FULL, WINDOW, RECURRENT = StateClass
COUNT = 24
DIM = 24  # Blocks are then not a power of two of bytes.
BLOCK_BYTES = 64
ORDERS = [{}, {"eager": "compute"}, {"eager": "side"}, *({"seed": seed} for seed in range(3))]


def ints(*numbers):
    return np.array(numbers, np.int32)


def exercise(make_blocks, kv_format, is_latent):
    """Returns the payloads of a batch of every kind of page, and the pool after all its moves."""
    token_bytes = (1 if is_latent else 2) * kv_format.size_bytes(DIM)
    block_bytes = 32 * token_bytes
    layout = Layout(2 * token_bytes, 2 * token_bytes, 40, 3 * block_bytes)
    used = (block_bytes, 100, block_bytes - 4)
    geometry = Geometry(layout, block_bytes, used, Heads(DIM, DIM, is_latent))
    memory = DeviceMemory(make_blocks(COUNT, block_bytes), geometry, kv_format)
    tensor = memory.blocks.tensor
    tensor.copy_(torch.from_numpy(np.random.default_rng(0).integers(0, 256, tensor.shape, "u1")))
    sources = [ints(7, 2), ints(0, 5, 3), ints(9, 1), ints(4, 6)]
    ends = [(FULL, 32), (RECURRENT, 40), (FULL, 33), (WINDOW, 63)]
    addresses = [RecordAddress("", state_class, end, b"", b"") for state_class, end in ends]
    sizes = [64 * token_bytes, 3 * block_bytes, 2 * token_bytes, 62 * token_bytes]
    payloads = list(map(memory.buffer, sizes))
    memory.read_batch(list(zip(sources, addresses, payloads, strict=True)), memory.fence())
    for payload in payloads:
        payload.flags.writeable = False  # As a remote store's may be.
    targets = [COUNT - 1 - page for page in sources]
    memory.write_batch(list(zip(targets, addresses, payloads, strict=True)), memory.fence())
    memory.copy(ints(8, 0), ints(11, 10))
    memory.zero(ints(3, 12))
    memory.copy_tokens(ints(11, 3), ints(2, 13), 5)
    return [each.tobytes() for each in payloads], tensor.cpu().numpy().tobytes()


@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_payloads_and_pages_are_those_of_a_cpu(dtype, is_latent, device, monkeypatch):
    monkeypatch.setattr(gpu_blocks, "_MOST_BLOCKS", 4)  # So that buffers cut pages.
    monkeypatch.setattr(gpu_blocks, "_TILE_WORDS", 256)
    kv_format = KvFormat.for_heads(dtype, [DIM])
    gpu = open_device(device)
    expected = exercise(HostBlocks, kv_format, is_latent)
    assert exercise(lambda *size: GpuBlocks(*size, gpu), kv_format, is_latent) == expected
    plain = exercise(lambda *size: TorchBlocks(*size, gpu.torch_device), kv_format, is_latent)
    assert plain == expected


def test_threads_share_the_buffers(device):
    blocks = GpuBlocks(COUNT, BLOCK_BYTES, open_device(device))

    def round_trip(number):
        page = ints(number, COUNT - 1 - number)
        sent = np.full((2, BLOCK_BYTES), number, np.uint8)
        back = np.empty_like(sent)
        blocks.scatter([HostCopy(page, sent)], blocks.fence())
        blocks.gather([HostCopy(page, back)], blocks.fence())
        return (back == number).all()

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(round_trip, range(COUNT // 2)))


def test_large_pinned_memory_is_not_rounded_up_and_kernels_read_it(device):
    gpu = open_device(device)
    pinned = gpu.pinned((16 << 20) + BLOCK_BYTES).view(-1, BLOCK_BYTES)
    assert pinned.untyped_storage().nbytes() == pinned.nbytes
    pinned[-1] = 7
    target = torch.zeros((2, BLOCK_BYTES), dtype=torch.uint8, device=gpu.torch_device)
    gpu.compute.launch(gpu_blocks._move(1, pinned[-1:], None, target, None))
    gpu.compute.copy(target[1:], pinned[-1:])
    gpu.compute.record().synchronize()
    assert (target == 7).all()


def test_a_batch_is_one_launch_and_one_copy_through_fixed_memory():
    device = DelayingDevice()
    blocks = GpuBlocks(COUNT, BLOCK_BYTES, device)
    pinned_bytes = device.pinned_bytes
    copies = [HostCopy(ints(n, n + 8), np.zeros((2, BLOCK_BYTES), np.uint8)) for n in range(8)]
    for move, expected in [
        (lambda: blocks.gather(copies, blocks.fence()), (1, 1)),
        (lambda: blocks.scatter(copies, blocks.fence()), (1, 1)),
        (lambda: blocks.copy(ints(0, 1, 2), ints(5, 4, 3)), (1, 0)),
        (lambda: blocks.zero(ints(0, 1, 2)), (1, 0)),
    ]:
        device.launches = device.copies = 0
        move()
        assert (device.launches, device.copies) == expected
    assert device.pinned_bytes == pinned_bytes


def test_a_large_pool_keeps_to_the_stated_staging_memory():
    device = DelayingDevice()
    GpuBlocks(8192, 4096, device)
    assert gpu_blocks.DEVICE_BYTES < device.pinned_bytes <= gpu_blocks.PINNED_BYTES


def test_a_batch_does_not_wait_for_steps_after_its_fence():
    device = DelayingDevice()
    blocks = GpuBlocks(COUNT, BLOCK_BYTES, device)
    ran = []
    in_order(device, lambda: ran.append("before"))
    fence = blocks.fence()
    in_order(device, lambda: ran.append("after"))
    blocks.gather([HostCopy(ints(0), np.empty((1, BLOCK_BYTES), np.uint8))], fence)
    assert ran == ["before"]


def life_of_some_pages(device, left_out=None):
    """Steps write blocks, which are shared, stored, freed and loaded. Returns the first byte of
    what was stored, and of what a last step reads."""
    blocks = GpuBlocks(COUNT, BLOCK_BYTES, device)
    device.left_out = left_out
    pool = blocks.tensor.fill_(0xFF)
    stored = np.empty((3, BLOCK_BYTES), np.uint8)
    seen = []
    in_order(device, lambda: pool[:3].copy_(torch.tensor([[10], [11], [12]])))
    for number in range(3):  # These are more than the queue has room for.
        blocks.copy(ints(number), ints(3 + number))
    blocks.zero(ints(0))
    blocks.gather([HostCopy(ints(3, 4, 5), stored)], blocks.fence())
    in_order(device, lambda: pool[6:9].fill_(99))  # A step that runs ahead writes to freed blocks.
    blocks.scatter([HostCopy(ints(8, 7, 6), stored)], blocks.fence())
    in_order(device, lambda: seen.extend(pool[[0, 6, 7, 8], 0].tolist()))
    device.compute.record().force()
    return stored[:, 0].tolist(), seen


def test_copies_hold_in_any_order_and_need_every_wait(monkeypatch):
    monkeypatch.setattr(gpu_blocks, "_QUEUED_LAUNCHES", 2)
    expected = ([10, 11, 12], [0, 12, 11, 10])
    for order in ORDERS:
        device = DelayingDevice(**order)
        assert life_of_some_pages(device) == expected, order
    assert len(device.sites) == 4
    for site in device.sites:
        assert life_of_some_pages(DelayingDevice(), left_out=site) != expected, site
