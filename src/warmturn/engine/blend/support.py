"""Which servers can blend, and what they blend with."""

from warmturn.engine.assembly import ModelParts
from warmturn.engine.blend.blending import BlendKernels
from warmturn.engine.models import ModelSpec
from warmturn.engine.options import EngineOptions
from warmturn.kernels.moving import KvMover, keys_can_move
from warmturn.kernels.step import KernelRunner, KvWriter
from warmturn.pool.memory import DeviceMemory


def blend_refusal(model: ModelSpec, options: EngineOptions, kernels: KernelRunner) -> str | None:
    """Why this server cannot serve `cache_blend`, or None if it can."""
    layout = model.geometry.layout
    name = f"this model ({model.config.model_type})"
    if layout.recurrent_bytes:
        return f"{name} has recurrent state, which cannot be moved to another position"
    if model.recording.heads.full_parts:
        return f"{name} has sparse attention"
    if layout.window:
        return f"{name} has sliding-window attention, of whose KV only the last window is cached"
    if not keys_can_move(model.recording.program):
        return f"{name} changes its keys after their rotary embedding, so they cannot be moved"
    if not options.enable_prefix_caching:
        return "prefix caching is off"
    if options.tensor_parallel_size > 1:
        return "--tensor-parallel-size is more than 1"
    if not isinstance(kernels, KvWriter):
        return "this plug-in's kernels have no write_kv"
    return None


def blend_kernels(model: ModelSpec, parts: ModelParts) -> BlendKernels:
    """Call it only if there is no refusal."""
    memory = parts.offload.codec.memory
    assert isinstance(parts.kernels, KvWriter)
    assert isinstance(memory, DeviceMemory)
    return BlendKernels(parts.kernels, KvMover(model.recording.program, memory.tensor), memory)
