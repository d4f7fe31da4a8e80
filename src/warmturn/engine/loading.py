"""Start-up: from a model's name and the options to everything that the engine runs on."""

import logging
import time
from bisect import bisect_right
from dataclasses import dataclass

import torch

from warmturn.cache.policies.named import make_policy
from warmturn.chat.constraint import Constraints
from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine import machine
from warmturn.engine.admission import Limits, read_generation
from warmturn.engine.options import Options
from warmturn.engine.residency import Residency
from warmturn.errors import SetupError
from warmturn.kernels import reference
from warmturn.kernels.library import Library, libraries
from warmturn.kernels.memory import release_free_heap
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.ops import Program
from warmturn.kernels.step import Runner
from warmturn.model.config import ModelConfig, read_config
from warmturn.model.decoder import EMBEDDING, Recording, record
from warmturn.model.fingerprint import fingerprint
from warmturn.model.source import Source
from warmturn.model.weights import Weights
from warmturn.observe.feed import Feed
from warmturn.sizes import format_size, parse_size
from warmturn.storage.codec import Codec
from warmturn.storage.device import DeviceMemory
from warmturn.storage.folder import Folder
from warmturn.storage.lower import Context
from warmturn.storage.pool import Geometry, Pool
from warmturn.storage.transfer import Transfers, read_transfer_config
from warmturn.storage.workers import Mailbox
from warmturn.tiers.lower import Lower
from warmturn.tiers.opening import open_folder, open_tiers
from warmturn.tiers.peer import Peer
from warmturn.workload.trace import Server
from warmturn.workload.tracing import Tracer, check_writable

log = logging.getLogger(__name__)

_WORKING_BYTES = 512 << 20  # beside the weights and the pool: activations, requests, reading files
_DEFAULT_POOL_SHARE = 0.5  # of the memory that is left; the rest is for other programs
_LEAST_TOKENS = 2


@dataclass(frozen=True)
class Loaded:
    tokenizer: Tokenizer
    template: ChatTemplate
    limits: Limits
    memory: DeviceMemory
    residency: Residency
    runner: Runner
    numerics_id: str
    feed: Feed
    folder: Folder | None
    peer: Peer | None
    transfers: Transfers | None

    def close(self) -> None:
        self.runner.close()
        self.residency.lower.close()
        if self.residency.tracer:
            self.residency.tracer.close()
        if self.folder:
            self.folder.close()


def load(model: str, options: Options) -> Loaded:
    if options.trace_log is not None:
        check_writable(options.trace_log)
    folder = open_folder(options)
    try:
        return _load(model, options, folder)
    except BaseException:
        if folder:
            folder.close()
        raise


def _load(model: str, options: Options, folder: Folder | None) -> Loaded:
    device, library = _choose_kernels(options)
    transfer_config = read_transfer_config(options.transfer_config)
    source = Source(model)
    config = read_config(source.folder)
    max_model_len = options.max_model_len or config.max_positions
    tokenizer = Tokenizer(source.folder, max_model_len)
    release_free_heap()  # parsing a large tokenizer leaves hundreds of MiB behind
    template = ChatTemplate(tokenizer, options.chat_template)
    eos = (config.eos_token_id, tokenizer.pretrained.eos_token_id)
    generation = read_generation(source.folder, *eos)
    if max_model_len > config.max_positions:
        raise SetupError(
            f"--max-model-len {max_model_len} is more than the model's {config.max_positions} "
            "(max_position_embeddings, or its YaRN extension)"
        )

    # A model that cannot fit is refused before its download, by the least that it could need.
    outline = Weights()
    least = _geometry(record(config.decoder, outline, config.tied, kv_element_bytes=2))
    _size_pool(options, device, least, 2 * outline.parameters, max_model_len)

    weights = Weights(files := source.weight_files())
    kv_dtype = _kv_dtype(options, weights)
    recording = record(config.decoder, weights, config.tied, kv_dtype.itemsize)
    weights.check()
    if (
        options.window_offload == "rebuild"
        and recording.layout.window
        and not recording.replay_tokens
    ):
        raise SetupError(
            "--window-offload rebuild is not possible for a model with recurrent layers"
        )
    geometry = _geometry(recording)
    blocks = _size_pool(options, device, geometry, weights.size_bytes, max_model_len)
    memory = DeviceMemory(blocks, geometry, kv_dtype, device)
    pool = Pool(geometry, blocks, memory)
    pool_tokens = bisect_right(range(1, 2**31), pool.capacity_bytes, key=geometry.request_bytes)
    vocab_size = config.decoder.vocab_size
    constraints = Constraints(tokenizer, template.syntax, vocab_size)
    limits = Limits(
        vocab_size,
        max_model_len,
        pool_tokens,
        pool.capacity_bytes,
        geometry,
        generation,
        constraints,
    )

    _describe(model, config, weights, limits, kv_dtype, options)
    numerics_id, feed = library.numerics_id if library else reference.NUMERICS_ID, Feed()
    dtype_name = str(kv_dtype).removeprefix("torch.")
    has_records = options.has_lower_tiers or options.role != "both"
    identity = fingerprint(source.folder, files, dtype_name) if has_records else b""
    codec = Codec(geometry, memory, identity, numerics_id)
    context = Context(Mailbox(), time.monotonic, feed.announce)
    lower = Lower(pool, codec, context, recording.replay_tokens, options.window_offload)
    open_tiers(lower, options, folder)
    peer, transfers = None, None
    if options.role != "both":
        lower.tiers.append(peer := Peer(context))
        transfers = Transfers(transfer_config, codec.largest_batch_bytes)
        log.info("Role: %s, with transfers at %s", options.role, transfers.name)
    runner = _start_runner(recording.program, memory, library, options)
    policy, caching = make_policy(options.policy), options.enable_prefix_caching
    residency = Residency(pool, policy, lower, caching, exact=library is not None)
    if options.trace_log is not None:
        residency.tracer = Tracer(options.trace_log, _server(geometry, kv_dtype, options))
    return Loaded(
        tokenizer,
        template,
        limits,
        memory,
        residency,
        runner,
        numerics_id,
        feed,
        folder,
        peer,
        transfers,
    )


def _choose_kernels(options: Options) -> tuple[torch.device, Library | None]:
    cuda = options.device == "cuda" or (
        options.device == "auto" and options.kernels != "native" and torch.cuda.is_available()
    )
    if cuda and options.kernels == "native":
        raise SetupError("--kernels native runs only on --device cpu")
    if cuda and not torch.cuda.is_available():
        raise SetupError("--device cuda was asked for, but PyTorch finds no CUDA device")
    if cuda or options.kernels == "reference":
        return torch.device("cuda" if cuda else "cpu"), None
    if libraries():
        return torch.device("cpu"), libraries()[0]
    missing = "the native kernels were not built; install a C compiler, then warmturn again"
    if options.kernels == "native":
        raise SetupError(missing)
    log.warning("Using the slower reference kernels: %s", missing)
    return torch.device("cpu"), None


def _kv_dtype(options: Options, weights: Weights) -> torch.dtype:
    if options.kv_cache_dtype == "auto":
        return torch.float32 if weights.dtype_of(EMBEDDING) == torch.float32 else torch.bfloat16
    return torch.float32 if options.kv_cache_dtype == "float32" else torch.bfloat16


def _geometry(recording: Recording) -> Geometry:
    return Geometry(
        recording.layout, recording.block_bytes, recording.recurrent_used, recording.head_dim
    )


def _server(geometry: Geometry, kv_dtype: torch.dtype, options: Options) -> Server:
    layout = geometry.layout
    return Server(
        layout.full_bytes_per_token,
        layout.window_bytes_per_token,
        layout.window,
        layout.recurrent_bytes,
        geometry.recurrent_blocks,
        geometry.block_bytes,
        "float32" if kv_dtype == torch.float32 else "bfloat16",
        options.max_num_batched_tokens,
    )


def _size_pool(
    options: Options, device: torch.device, geometry: Geometry, weight_bytes: int, context: int
) -> int:
    """The number of blocks."""
    cuda = device.type == "cuda"
    free_bytes = torch.cuda.mem_get_info(device)[0] if cuda else machine.free_memory_bytes()
    host_bytes = parse_size(options.host_cache) if options.host_cache else 0
    if host_bytes > (host_free_bytes := machine.free_memory_bytes()):
        raise SetupError(
            f"--host-cache is {format_size(host_bytes)}, but {format_size(host_free_bytes)} is free"
        )
    free_bytes -= 0 if cuda else host_bytes
    left_bytes = free_bytes - weight_bytes - _WORKING_BYTES
    least_bytes = geometry.request_bytes(_LEAST_TOKENS)
    if options.device_cache is None:
        one_context = min(left_bytes, geometry.request_bytes(context))
        pool_bytes = max(int(left_bytes * _DEFAULT_POOL_SHARE), one_context, least_bytes)
    else:
        pool_bytes = parse_size(options.device_cache)
    if pool_bytes < least_bytes:
        raise SetupError(
            f"--device-cache {format_size(pool_bytes)} cannot hold one request of this model, "
            f"which needs at least {format_size(least_bytes)} ({least_bytes} bytes)"
        )
    if pool_bytes > left_bytes:
        raise SetupError(
            f"the model does not fit in memory: it needs {format_size(weight_bytes)} of weights, "
            f"a --device-cache of {format_size(pool_bytes)} and {format_size(_WORKING_BYTES)} to "
            f"work in, but {format_size(free_bytes)} is free"
        )
    return pool_bytes // geometry.block_bytes


def _start_runner(
    program: Program, memory: DeviceMemory, library: Library | None, options: Options
) -> Runner:
    if library is None:
        if options.threads:
            torch.set_num_threads(options.threads)
        log.info(
            "Kernels: reference (PyTorch on %s); a hit is close to a cold run, not bit-identical",
            memory.tensor.device.type,
        )
        return reference.ReferenceRunner(program, memory.tensor)
    threads = options.threads or machine.usable_cores()
    log.info("Kernels: native (%s), threads: %d", library.instruction_set, threads)
    return NativeRunner(
        program,
        memory.tensor,
        max_rows=options.max_num_batched_tokens,
        max_outputs=options.max_num_seqs,
        library=library,
        threads=threads,
    )


def _describe(
    model: str,
    config: ModelConfig,
    weights: Weights,
    limits: Limits,
    kv_dtype: torch.dtype,
    options: Options,
) -> None:
    layout = limits.geometry.layout
    stored, kv = (str(d).removeprefix("torch.") for d in (weights.dtype_of(EMBEDDING), kv_dtype))
    log.info(
        f"Model: %s ({config.model_type}), {weights.parameters / 1e6:,.0f}M parameters, "
        f"{format_size(weights.size_bytes)} in {stored}",
        model,
    )
    log.info(
        f"State: full {layout.full_bytes_per_token:,} bytes/token; "
        f"window {layout.window_bytes_per_token:,} bytes/token"
        + (f" over {layout.window:,} tokens" if layout.window else "")
        + f"; recurrent {layout.recurrent_bytes:,} bytes; KV in {kv}"
    )
    tokens = f"{limits.pool_tokens:,}" if layout.full_bytes_per_token else "any number of"
    caching = f"policy {options.policy}" if options.enable_prefix_caching else "prefix caching off"
    log.info(
        f"Pool: {format_size(limits.pool_bytes)}, which holds {tokens} tokens; "
        f"context {limits.context:,} tokens; {caching}"
    )
