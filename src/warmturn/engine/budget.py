"""Divides the free memory among the weights, the KV cache, a drafter and the bookkeeping."""

from dataclasses import dataclass, replace
from functools import partial

from warmturn.cache.layout import StateClass
from warmturn.engine import machine
from warmturn.engine.models import ModelSpec
from warmturn.engine.options import EngineOptions
from warmturn.engine.rings import REPLAY_SLOTS
from warmturn.engine.speculation.head import MOST_GAP_TOKENS
from warmturn.engine.weight_offload import WeightOffload
from warmturn.errors import DeviceError, SetupError
from warmturn.kernels.backend import KernelBackend
from warmturn.kernels.ops import Matrix
from warmturn.kernels.step import Capacity
from warmturn.sizes import format_size, parse_size

_WORKING_BYTES = 512 << 20  # beside the weights and the pool: activations, requests, reading files
# What each record of past requests can grow to. Each has a bound of its own, and drops its oldest.
BOOKKEEPING_MIB = {
    "responses": 256,
    "conversations": 64,
    "idle_plans": 64,
    "events": 48,
    "journal": 32,
    "evicted": 128,  # for each tier but the remote one, with its policy's statistics
    "remote_names": 256,
    "trace_log": 72,
}
_LEAST_TOKENS = 2
_DRAFTER_SLACK = 1.25  # The drafter's pool evicts by itself, and should not be the first to fill.


@dataclass(frozen=True)
class Budget:
    """The sizes that `divide_memory` has chosen."""

    pool_bytes: int
    draft_pool_share: float  # A drafter's pool is this share of one rank's, on top of it.
    draft_tier_share: float  # Its tiers are this share of the model's, which are for all ranks.
    ring_bytes: int
    short_bytes: int  # Memory would be short by this much once the bookkeeping has filled.


def capacity(
    model: ModelSpec,
    options: EngineOptions,
    context: int,
    is_drafter: bool = False,
    is_asynchronous: bool = False,
) -> Capacity:
    """The largest step that the kernels must be able to run."""
    rows = options.step_tokens
    sequences = options.max_num_seqs
    longest = options.speculation.longest_draft if options.speculation else 0
    run_ahead_slots = 1 if is_asynchronous else 0  # Running ahead is like a draft of one token.
    replay_slots = REPLAY_SLOTS if options.use_replayssm and not is_drafter else 0
    slots = max(longest, run_ahead_slots) + replay_slots
    draft_rows = model.head.draft_rows if model.head else 1
    if model.taps and not model.recording.layout.recurrent_bytes:
        rows += min(rows, sequences) + MOST_GAP_TOKENS  # These are for a head's rereads.
    outputs = max(sequences, min(rows, sequences * (draft_rows if is_drafter else 1 + longest)))
    has_rings = slots and model.recording.layout.recurrent_bytes
    geometry = model.pool_geometry
    return Capacity(
        rows,
        outputs,
        rings=sequences if has_rings else 0,
        ring_slots=max(1, slots),
        context=context + draft_rows - 1,
        window=geometry.layout.window or 0,
        full_blocks=geometry.page_blocks(StateClass.FULL),
        window_blocks=geometry.page_blocks(StateClass.WINDOW),
        recurrent_blocks=geometry.recurrent_blocks,
    )


def one_row_each(room: Capacity, options: EngineOptions) -> Capacity:
    """The capacity for a head's second program, which has one row for each sequence."""
    return replace(room, rows=options.max_num_seqs, outputs=options.max_num_seqs, rings=0)


def bookkeeping_bytes(options: EngineOptions, has_drafter: bool = False) -> int:
    """The host memory that records of past requests take once they are all full."""
    models = 1 + has_drafter
    copies = {
        "evicted": models * (1 + bool(options.host_cache) + bool(options.disk_dir)),
        "remote_names": models * bool(options.remote_cache),
        "trace_log": int(options.trace_log is not None),
    }
    return sum(mib * copies.get(name, 1) for name, mib in BOOKKEEPING_MIB.items()) << 20


def divide_memory(
    model: ModelSpec,
    drafter: ModelSpec | None,
    options: EngineOptions,
    backend: KernelBackend,
    context: int,
) -> Budget:
    """Sizes the KV cache, or raises `SetupError` if the model does not fit. With several ranks, all
    of the device's sizes are those of one."""
    geometry = model.pool_geometry
    room = capacity(model, options, context, is_asynchronous=backend.is_asynchronous)
    device_free_bytes = backend.free_bytes()
    offload = WeightOffload(model, options)
    resident_bytes = _weight_bytes(model, backend)
    pinned_bytes = 0
    if device_free_bytes is None:
        resident_bytes -= offload.size_bytes
    else:
        matrix_bytes = partial(backend.matrix_bytes, model.recording.program)
        pinned_bytes = offload.pinned_bytes(matrix_bytes)
        resident_bytes += offload.buffer_bytes(matrix_bytes) - pinned_bytes
    own_working_bytes = _WORKING_BYTES + backend.runner_bytes(model.program, room)
    weight_bytes = resident_bytes
    working_bytes = own_working_bytes
    ring_bytes = _ring_bytes(model, room)
    share = tier_share = 0.0
    if drafter:
        room = capacity(drafter, options, context, is_drafter=True)
        weight_bytes += _drafter_bytes(drafter, model, backend)
        working_bytes += backend.runner_bytes(drafter.recording.program, room)
        if second := drafter.head and drafter.head.second_program:
            working_bytes += backend.runner_bytes(second, one_row_each(room, options))
        ring_bytes += _ring_bytes(drafter, room)
        draft_bytes = drafter.geometry.request_bytes(context)
        share = draft_bytes / geometry.request_bytes(context) * _DRAFTER_SLACK
        tier_share = draft_bytes / model.geometry.request_bytes(context) * _DRAFTER_SLACK

    own_host_bytes = parse_size(options.host_cache) if options.host_cache else 0
    host_bytes = int(own_host_bytes * (1 + tier_share))
    if host_bytes > (host_free_bytes := machine.free_memory_bytes()):
        more = f" (with {tier_share:.0%} more for the drafter)" if drafter else ""
        raise SetupError(
            f"--host-cache{more} is {format_size(host_bytes)}, "
            f"but {format_size(host_free_bytes)} is free"
        )
    host_left_bytes = host_free_bytes - host_bytes
    if pinned_bytes > host_left_bytes:
        raise DeviceError(
            f"{format_size(pinned_bytes)} of offloaded weights must be in host memory, "
            f"but {format_size(host_left_bytes)} is free"
        )
    # So that speculation shortens no hit, the default is taken from what is left without it.
    ranks = options.tensor_parallel_size
    if device_free_bytes is None:
        free_bytes = host_left_bytes // ranks
        spare_bytes = (host_free_bytes - own_host_bytes - bookkeeping_bytes(options)) // ranks
    else:
        free_bytes = device_free_bytes
        spare_bytes = device_free_bytes
        host_left_bytes -= pinned_bytes
    spare_bytes -= resident_bytes + own_working_bytes

    left_bytes = int((free_bytes - weight_bytes - working_bytes - ring_bytes) / (1 + share))
    least_bytes = geometry.request_bytes(_LEAST_TOKENS)
    if options.device_cache is None:
        wanted_bytes = max(int(spare_bytes * backend.pool_share), geometry.request_bytes(context))
        pool_bytes = max(min(left_bytes, wanted_bytes), least_bytes)
    else:
        pool_bytes = parse_size(options.device_cache)
    if pool_bytes < least_bytes:
        raise SetupError(
            f"--device-cache {format_size(pool_bytes)} cannot hold one request of this model, "
            f"which needs at least {format_size(least_bytes)} ({least_bytes} bytes)"
        )
    if pool_bytes > left_bytes:
        where = "memory" if device_free_bytes is None else "the device's memory"
        more = f" (with {share:.0%} more for the drafter)" if drafter else ""
        more += f", {format_size(ring_bytes)} of rings for --max-num-seqs" if ring_bytes else ""
        elsewhere = "on disk" if device_free_bytes is None else "in host memory"
        can_offload = backend.offloads_weights and pool_bytes <= weight_bytes and ranks == 1
        who = "it" if ranks == 1 else f"each of its {ranks} ranks"
        raise DeviceError(
            f"the model does not fit in {where}: {who} needs {format_size(weight_bytes)} of "
            f"weights, a --device-cache of {format_size(pool_bytes)}{more} and "
            f"{format_size(working_bytes)} to work in, but {format_size(free_bytes)} is free"
            + (f"; --cpu-offload-gb leaves weights {elsewhere}" if can_offload else "")
        )
    if device_free_bytes is None:
        host_left_bytes = int((left_bytes - pool_bytes) * (1 + share)) * ranks
    short_bytes = max(0, bookkeeping_bytes(options, bool(drafter)) - host_left_bytes)
    return Budget(pool_bytes, share, tier_share, ring_bytes, short_bytes)


def _weight_bytes(model: ModelSpec, backend: KernelBackend) -> int:
    """The size of the weights, with the matrices as this rank's back end packs its share."""
    program = model.program
    stored_bytes = sum(each.size_bytes for each in model.recording.program.operands(Matrix))
    packed_bytes = sum(backend.matrix_bytes(program, each) for each in program.operands(Matrix))
    return model.weights.size_bytes - stored_bytes + packed_bytes


def _drafter_bytes(drafter: ModelSpec, model: ModelSpec, backend: KernelBackend) -> int:
    """An MTP head's own weights count among the model's. A head may also use the model's embedding
    and output matrix, and needs whole copies of those if they are sharded."""
    own_bytes = 0 if drafter.weights is model.weights else _weight_bytes(drafter, backend)
    sharded = {*model.recording.program.operands(Matrix)} - {*model.program.operands(Matrix)}
    copied = sharded.intersection(drafter.program.operands(Matrix))
    return own_bytes + sum(backend.matrix_bytes(drafter.program, each) for each in copied)


def _ring_bytes(model: ModelSpec, capacity: Capacity) -> int:
    return 4 * model.program.ring_floats * capacity.ring_slots * capacity.rings
