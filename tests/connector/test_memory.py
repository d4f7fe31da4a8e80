"""Pages out of vLLM's tensors and back. `--device cuda` runs the accelerator's copies on a GPU."""

import numpy as np
import pytest
import torch

from tests.connector import mock_modules as mock
from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.errors import SetupError
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.integrations.vllm.memory import AcceleratorMemory, BlockMemory, open_memory

BLOCKS, LAYERS = 6, ("layer 0a", "layer 0b")
# Each makes both layers' [block, 2, 16] out of the same 6 * 2 * 32 elements.
ARRANGEMENTS = {
    "layer_first": lambda flat: flat.view(2, BLOCKS, 2, 16),
    "block_first": lambda flat: flat.view(BLOCKS, 2, 2, 16).transpose(0, 1),
    "keys_apart_from_values": lambda flat: flat.view(2, 2, BLOCKS, 16).transpose(1, 2),
    "layers_inside_heads": lambda flat: flat.view(BLOCKS, 2, 2, 16).permute(2, 0, 1, 3),
    "transposed": lambda flat: flat.view(2, BLOCKS, 16, 2).transpose(2, 3),
    "smaller_kernel_blocks": lambda flat: flat.view(2, 2 * BLOCKS, 16),
}


def address(groups, state_class):
    return TokenKeys(np.arange(16), None, groups.paging).address(state_class, 16)


@pytest.mark.parametrize("kind", [open_memory, AcceleratorMemory])
@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_page_goes_whole_from_one_block_to_another_and_touches_no_other(kind, arrange, device):
    layers = arrange(torch.arange(BLOCKS * 64, dtype=torch.int16, device=device))
    groups = CacheGroups(mock.cache_config(mock.full()))
    memory = kind(groups, dict(zip(LAYERS, layers, strict=True)), BLOCKS)
    expected = layers.reshape(2, BLOCKS, 32).clone()
    expected[:, 4] = expected[:, 1]
    payload = memory.buffer(memory.page_bytes(StateClass.FULL))
    memory.fence()
    memory.read(np.array([1]), address(groups, StateClass.FULL), payload)
    memory.write(
        np.array([4]), address(groups, StateClass.FULL), np.frombuffer(bytes(payload), "B")
    )
    assert len(payload) == 2 * 64
    assert torch.equal(layers.reshape(2, BLOCKS, 32), expected)


@pytest.mark.parametrize("lane_bytes", [24, 100, 1 << 20])
def test_accelerator_copies_allocate_nothing_and_pin_no_record(lane_bytes, device, monkeypatch):
    """A lane may be smaller than a page, or than one layer's part of it."""
    monkeypatch.setattr("warmturn.integrations.vllm.memory.LANE_BYTES", lane_bytes)
    layers = torch.arange(BLOCKS * 64, dtype=torch.int16, device=device).view(2, BLOCKS, 2, 16)
    groups = CacheGroups(mock.cache_config(mock.full()))
    memory = AcceleratorMemory(groups, dict(zip(LAYERS, layers, strict=True)), BLOCKS)
    with torch.profiler.profile(profile_memory=True) as profile:
        payload = memory.buffer(memory.page_bytes(StateClass.FULL))
        memory.read(np.array([1]), address(groups, StateClass.FULL), payload)
        memory.write(np.array([4]), address(groups, StateClass.FULL), payload)
    assert not [e.name for e in profile.events() if e.cpu_memory_usage or e.device_memory_usage]
    assert payload.flags.owndata
    assert payload.tobytes() == layers[:, 1].cpu().numpy().tobytes()
    assert torch.equal(layers[:, 4], layers[:, 1])


def test_what_pads_recurrent_state_stays_out_of_its_record():
    """It is left over from other requests."""
    groups, layers = (
        CacheGroups(mock.cache_config(mock.recurrent())),
        torch.ones(2, BLOCKS, 64).byte(),
    )
    layers[:, :, 38:] = 9
    memory = BlockMemory(groups, dict(zip(LAYERS, layers, strict=True)), BLOCKS)
    payload = memory.buffer(memory.layout.recurrent_bytes)
    memory.read(np.array([2]), address(groups, StateClass.RECURRENT), payload)
    assert payload.tolist() == [1] * 2 * 38


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(2, BLOCKS, 8), "not a tensor that begins with its blocks"),
        ([torch.zeros(BLOCKS, 16)], "not a tensor that begins with its blocks"),
        (torch.zeros(BLOCKS, 8), "part of its page outside its tensor"),
    ],
)
def test_cache_that_it_cannot_cut_into_pages_is_refused(tensor, message):
    with pytest.raises(SetupError, match=f"layer 0a .*{message}"):
        BlockMemory(
            CacheGroups(mock.cache_config(mock.full())), dict.fromkeys(LAYERS, tensor), BLOCKS
        )
