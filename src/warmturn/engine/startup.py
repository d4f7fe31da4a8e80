"""Start-up: from a model's name and the options to everything that the engine runs on."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import msgspec

from warmturn.chat.constraint import Constraints
from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine import machine
from warmturn.engine.assembly import Assembler, ModelParts
from warmturn.engine.backend_choice import choose_kernels
from warmturn.engine.blend.support import blend_kernels, blend_refusal
from warmturn.engine.budget import divide_memory
from warmturn.engine.engine import Engine
from warmturn.engine.limits import Limits, read_generation
from warmturn.engine.model_runner import ModelRunner
from warmturn.engine.models import ModelSpec, read_models, read_sharding, spec_from_config
from warmturn.engine.options import EngineOptions
from warmturn.engine.speculation.drafter import Drafter
from warmturn.engine.speculation.methods import complete
from warmturn.errors import DeviceError, SetupError
from warmturn.kernels.backend import KernelBackend
from warmturn.kernels.memory import release_free_heap
from warmturn.model.checkpoint import open_source
from warmturn.model.config import read_config
from warmturn.model.fingerprint import fingerprint
from warmturn.observe.feed import Feed
from warmturn.offload.transfer import Transfers, read_transfer_config
from warmturn.sizes import format_size
from warmturn.workload.trace import ServerGeometry
from warmturn.workload.tracing import Tracer, check_writable

if TYPE_CHECKING:
    from warmturn.ranks.group import RankGroup

log = logging.getLogger(__name__)

_LONGEST_ERROR = 400  # A compiler's message can have a whole kernel in it.


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to serve. Only the engine's thread may use its `parts`."""

    options: EngineOptions
    spec: ModelSpec
    tokenizer: Tokenizer
    template: ChatTemplate
    limits: Limits
    parts: ModelParts
    drafter: Drafter | None
    backend: KernelBackend
    feed: Feed
    transfers: Transfers | None
    ranks: "RankGroup | None"
    weights_digest: Callable[[], bytes]  # It reads the config and all the weights.
    _opened: ExitStack

    @property
    def numerics_id(self) -> str:
        return self.backend.numerics_id

    @property
    def all_parts(self) -> list[ModelParts | Drafter]:
        """Those of the model, and then those of any drafter."""
        return [self.parts, self.drafter] if self.drafter else [self.parts]

    @cached_property
    def peer_bytes(self) -> int:
        """The host memory that histories may take on their way to peers, and again from them."""
        return min(2 * self.limits.pool_bytes, machine.free_memory_bytes() // 8)

    def make_engine(self, **more: Any) -> Engine:
        """`more` are further arguments of `Engine`."""
        can_blend = not self.limits.blend_refusal
        return Engine(
            self.parts.cache,
            self.parts.offload,
            ModelRunner(self.parts.kernels),
            options=self.options,
            tokenizer=self.tokenizer,
            template=self.template,
            limits=self.limits,
            drafter=self.drafter,
            peer_bytes=self.peer_bytes,
            blend_kernels=blend_kernels(self.spec, self.parts) if can_blend else None,
            ranks_status=self.ranks.status if self.ranks else None,
            **more,
        )

    def close(self) -> None:
        self._opened.close()


def load(name: str, options: EngineOptions) -> LoadedModel:
    """Loads a model from its id or its folder. Raises `SetupError` if it cannot be served."""
    if options.trace_log is not None:
        check_writable(options.trace_log)
    kernels = choose_kernels(options)
    if speculation := options.speculation:
        options = replace(options, speculative_config=msgspec.to_builtins(complete(speculation)))
    try:
        return _load_or_close(name, options, kernels)
    except DeviceError as error:
        if (options.device, options.kernels) != ("auto", "auto") or kernels.device_name == "cpu":
            raise
        log.warning("Using the CPU, and not %s: %s", kernels.device_name, str(error))
    # The error is gone by now, and with it the frames that held the device's tensors.
    with suppress(Exception):  # After a bad launch, a GPU fails every call.
        kernels.release()
    return _load_or_close(name, options, choose_kernels(replace(options, device="cpu")))


def _load_or_close(name: str, options: EngineOptions, kernels: KernelBackend) -> LoadedModel:
    step_tokens = options.max_num_batched_tokens or kernels.step_tokens
    opened = ExitStack()
    try:
        return _load(name, replace(options, max_num_batched_tokens=step_tokens), kernels, opened)
    finally:
        # Only a failed load leaves anything to close, and an error here must not hide that failure.
        with suppress(Exception):
            opened.close()


@contextmanager
def _blaming_device(kernels: KernelBackend) -> Iterator[None]:
    """An accelerator's compiler, driver and allocator each raise errors of their own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SetupError) or kernels.device_name == "cpu":
            raise
        log.debug("The kernels failed", exc_info=True)
        detail = shorten(f"{type(error).__name__}: {error}", _LONGEST_ERROR)
        raise DeviceError(f"the kernels failed on {kernels.device_name}: {detail}") from error


def _load(
    name: str, options: EngineOptions, kernels: KernelBackend, opened: ExitStack
) -> LoadedModel:
    ranks = _start_ranks(options, kernels, opened)
    assembler = Assembler(options, kernels, opened, ranks)
    folder = assembler.open_folder()
    transfer_config = read_transfer_config(options.transfer_config)
    source = open_source(name, options.revision)
    config = read_config(source.folder, options.max_model_len)
    max_model_len = options.max_model_len or config.max_positions
    tokenizer = Tokenizer(source.folder, max_model_len)
    template = ChatTemplate(tokenizer, options.chat_template)
    eos = (config.eos_token_id, tokenizer.pretrained.eos_token_id, template.stop_ids)
    generation = read_generation(source.folder, config.decoder.vocab_size, *eos)
    if max_model_len > config.max_positions:
        raise SetupError(
            f"--max-model-len {max_model_len} is more than the model's {config.max_positions} "
            "(max_position_embeddings, or its YaRN extension)"
        )
    release_free_heap()  # parsing a large tokenizer leaves hundreds of MiB behind
    # A model that cannot fit is refused before its download.
    unread = spec_from_config(source, config, options)
    with _blaming_device(kernels):
        divide_memory(unread, None, options, kernels, max_model_len)
    model, draft = read_models(source, config, tokenizer, options)
    geometry = model.pool_geometry
    vocab_size = config.decoder.vocab_size
    can_rebuild = model.recording.replay_tokens or not geometry.layout.window
    if options.window_offload == "rebuild" and not can_rebuild:
        raise SetupError(
            "--window-offload rebuild is not possible for a model with recurrent layers"
        )

    with _blaming_device(kernels):
        budget = divide_memory(model, draft, options, kernels, max_model_len)
    pool_bytes = budget.pool_bytes - budget.pool_bytes % geometry.block_bytes
    pool_tokens = bisect_right(range(1, 2**31), pool_bytes, key=geometry.request_bytes)
    constraints = Constraints(tokenizer, template.syntax, vocab_size)
    limits = Limits(
        vocab_size, max_model_len, pool_tokens, pool_bytes, geometry, generation, constraints
    )
    _describe(model, limits, options)
    if budget.short_bytes:
        log.warning(
            "Memory may run out, by up to %s, once the records of past requests have filled: "
            "give a smaller --device-cache",
            format_size(budget.short_bytes),
        )
    if not template.has_tools:
        log.info("Tools: the chat template has no known format, so they go in the system prompt")
    feed = Feed()
    tracer = None
    drafter = None
    transfers = None
    if options.trace_log is not None:
        tracer = Tracer(options.trace_log, _server(model, options))
        opened.callback(tracer.close)
    with _blaming_device(kernels):
        parts = assembler.assemble(model, pool_bytes, limits.context, folder, feed.announce, tracer)
    limits = replace(limits, blend_refusal=blend_refusal(model, options, parts.kernels))
    release_free_heap()  # Unpacking quantised weights leaves much of it too.
    caveat = "" if kernels.is_exact else "; a hit is close to a cold run, not bit-identical"
    log.info("Kernels: %s%s", kernels.description, caveat)
    if budget.ring_bytes:
        log.info("Rings: up to %s, in proportion to --max-num-seqs", format_size(budget.ring_bytes))
    elif options.use_replayssm:
        log.warning("--use-replayssm does nothing for a model without recurrent layers")
    if draft:
        with _blaming_device(kernels):
            drafter = assembler.assemble_drafter(draft, budget, limits.context, parts.kernels)
    if options.role != "both":
        codecs = [each.offload.codec for each in (parts, drafter) if each]
        transfers = Transfers(transfer_config, max(each.largest_batch_bytes for each in codecs))
        log.info("Role: %s, with transfers at %s", options.role, transfers.name)
    served = (parts, drafter, kernels, feed, transfers, ranks)
    weights_digest = partial(fingerprint, source.folder, model.files, "")
    return LoadedModel(
        options, model, tokenizer, template, limits, *served, weights_digest, opened.pop_all()
    )


def _start_ranks(
    options: EngineOptions, kernels: KernelBackend, opened: ExitStack
) -> "RankGroup | None":
    size = options.tensor_parallel_size
    if size == 1:
        return None
    from warmturn.ranks.group import RankGroup

    read = partial(read_sharding, options=options)
    ranks = RankGroup(kernels, size, options.distributed_timeout_seconds, read)
    opened.callback(ranks.close)
    return ranks


def _server(model: ModelSpec, options: EngineOptions) -> ServerGeometry:
    geometry = model.geometry
    layout = model.geometry.layout
    return ServerGeometry(
        layout.full_bytes_per_token,
        layout.window_bytes_per_token,
        layout.window,
        layout.recurrent_bytes,
        geometry.recurrent_blocks,
        geometry.block_bytes,
        model.kv_format.dtype,
        options.step_tokens,
    )


def _describe(model: ModelSpec, limits: Limits, options: EngineOptions) -> None:
    layout = model.geometry.layout
    weights = model.weights
    stored = model.quantization or weights.bytes_by_form.most_common(1)[0][0]
    log.info(
        f"Model: %s ({model.config.model_type}), {weights.parameters / 1e6:,.0f}M parameters, "
        f"{format_size(weights.size_bytes)} in {stored}",
        model.source.name,
    )
    log.info(
        f"State: full {layout.full_bytes_per_token:,} bytes/token; "
        f"window {layout.window_bytes_per_token:,} bytes/token"
        + (f" over {layout.window:,} tokens" if layout.window else "")
        + f"; recurrent {layout.recurrent_bytes:,} bytes; KV in {model.kv_format.dtype}"
    )
    if model.recording.heads.is_latent and model.kv_format.dtype == "int8":
        log.warning(
            "In int8, this model's latent shares one scale with a part of the key that may be far "
            "larger, which can spoil replies. Compare the loss from `warmturn check` with and "
            "without --kv-cache-dtype, or use fp8"
        )
    tokens = f"{limits.pool_tokens:,}" if layout.full_bytes_per_token else "any number of"
    caching = f"policy {options.policy}" if options.enable_prefix_caching else "prefix caching off"
    where = " on each rank" if model.sharding else ""
    log.info(
        f"Pool: {format_size(limits.pool_bytes)}{where}, which holds {tokens} tokens; "
        f"context {limits.context:,} tokens; {caching}"
    )
