"""Assembles the cache manager, the offload manager and the kernels of a model or a drafter."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from warmturn.cache.events import Announce
from warmturn.cache.policies.named import make_policy
from warmturn.engine.budget import Budget, capacity, one_row_each
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.models import ModelSpec
from warmturn.engine.options import EngineOptions
from warmturn.engine.progress import logging_progress
from warmturn.engine.replay_trials import ReplayTrials
from warmturn.engine.rings import Rings
from warmturn.engine.self_test import run_self_test
from warmturn.engine.speculation.drafter import Drafter
from warmturn.engine.speculation.mtp import MtpHead
from warmturn.engine.weight_offload import WeightOffload
from warmturn.kernels.backend import KernelBackend
from warmturn.kernels.step import KernelRunner
from warmturn.offload.codec import RecordCodec
from warmturn.offload.folder import DiskFolder
from warmturn.offload.manager import OffloadManager
from warmturn.offload.opening import open_folder, open_tiers
from warmturn.offload.peer import PeerTier
from warmturn.offload.tier import TierContext
from warmturn.offload.workers import Mailbox
from warmturn.pool.memory import DeviceMemory
from warmturn.pool.pages import PagePool
from warmturn.sizes import format_size, parse_size
from warmturn.workload.tracing import Tracer

if TYPE_CHECKING:
    from warmturn.ranks.group import RankGroup

log = logging.getLogger(__name__)

DRAFTER_FOLDER = "warmturn-drafter"
_LEAST_DRAFTER_TIER_BYTES = 16 << 20


class ModelParts(NamedTuple):
    """The three things that the engine runs a model with."""

    cache: CacheManager
    offload: OffloadManager
    kernels: KernelRunner


@dataclass(frozen=True)
class Assembler:
    """Makes `ModelParts` from the options. `opened` closes all that it opens."""

    options: EngineOptions
    backend: KernelBackend
    opened: ExitStack
    ranks: "RankGroup | None" = None  # A drafter has none, and runs in rank 0 alone.
    mixed_tiers: set[str] = field(default_factory=set)  # A model shares this with its drafter.

    def open_folder(self) -> DiskFolder | None:
        if folder := open_folder(self.options):
            self.opened.callback(folder.close)
        return folder

    def assemble(
        self,
        model: ModelSpec,
        pool_bytes: int,
        context: int,
        folder: DiskFolder | None,
        announce: Announce = lambda *_: None,
        tracer: Tracer | None = None,
        drafts_for: KernelRunner | None = None,
    ) -> ModelParts:
        options = self.options
        backend = self.backend
        geometry = model.geometry
        blocks = pool_bytes // model.pool_geometry.block_bytes
        memory = self._make_memory(model, blocks)
        pool = PagePool(model.pool_geometry, blocks, memory)

        # The fingerprint reads all the weights, so it is taken only if records will need it.
        identity = b""
        if options.has_lower_tiers or options.has_peer_tier:
            with logging_progress("Hashing the weights"):
                identity = model.fingerprint
        codec = RecordCodec(geometry, memory, identity, backend.numerics_id, options.reuse_inexact)
        if folder:
            kv_dtype = model.kv_format.dtype
            folder.name_model(identity, model.source.name, kv_dtype, model.quantization)
        tier_context = TierContext(
            Mailbox(),
            time.monotonic,
            announce,
            title="Drafter's tier" if drafts_for else "Tier",
            numerics_id=backend.numerics_id,
            mixed_tiers=self.mixed_tiers,
        )
        tiers = open_tiers(
            options, folder, codec, tier_context, options.window_offload != "rebuild"
        )
        if options.has_peer_tier:
            tiers.append(PeerTier(tier_context))
        replay_tokens = model.recording.replay_tokens
        offload = OffloadManager(
            tiers, pool, codec, tier_context, replay_tokens, options.window_offload
        )
        self.opened.callback(offload.close)

        is_asynchronous = backend.is_asynchronous and not drafts_for
        room = capacity(model, options, context, bool(drafts_for), is_asynchronous)
        weights = WeightOffload(model, options)
        ranks = options.tensor_parallel_size
        with logging_progress(
            "Loading the weights",
            lambda: model.weights.share_read * ranks,
            lambda: backend.activity,
        ):
            if self.ranks:
                kernels = self.ranks.start(model.source, room)
            else:
                mapped = weights.mapped_weights()
                kernels = backend.start(weights.program(), memory.tensor, room, drafts_for, mapped)
        weights.describe(is_pinned=backend.free_bytes() is not None)
        self.opened.callback(kernels.close)
        if backend.self_test_tokens and not drafts_for:  # The model verifies a drafter's tokens.
            run_self_test(backend, kernels, memory, blocks, room, model.config.decoder.vocab_size)
        free_rings = list(reversed(range(room.rings)))
        trials = ReplayTrials(room.ring_slots + 1) if options.use_replayssm else None
        rings = Rings(kernels, free_rings, room.ring_slots, trials)
        cache = CacheManager(
            pool,
            make_policy(options.policy),
            offload,
            announce,
            enable_prefix_caching=options.enable_prefix_caching,
            is_exact=backend.is_exact,
            rings=rings if free_rings else None,
            tracer=tracer,
        )
        return ModelParts(cache, offload, kernels)

    def assemble_drafter(
        self, draft: ModelSpec, budget: Budget, context: int, beside: KernelRunner
    ) -> Drafter:
        share_bytes = int(budget.pool_bytes * budget.draft_pool_share)
        room = capacity(draft, self.options, context, is_drafter=True)
        pool_bytes = max(share_bytes, draft.geometry.request_bytes(room.context))
        head = draft.head
        name = "the model's MTP head" if isinstance(head, MtpHead) else draft.source.name
        log.info(
            "Drafter: %s, with its own pool of %s and any tiers below",
            name,
            format_size(pool_bytes),
        )
        options = _for_drafter(self.options, budget.draft_tier_share)
        own = replace(self, options=options, ranks=None)
        beside = self.ranks.own_kernels if self.ranks else beside
        parts = own.assemble(draft, pool_bytes, context, own.open_folder(), drafts_for=beside)
        second = None
        if head and head.second_program:
            memory = parts.offload.codec.memory
            assert isinstance(memory, DeviceMemory)
            room = one_row_each(room, options)
            second = self.backend.start(head.second_program, memory.tensor, room, parts.kernels)
            self.opened.callback(second.close)
        return Drafter(*parts, draft.config.decoder.vocab_size, head, second)

    def _make_memory(self, model: ModelSpec, blocks: int) -> DeviceMemory:
        geometry = model.geometry
        if self.ranks and model.sharding:
            return self.ranks.make_memory(model.sharding, geometry, blocks)
        block_memory = self.backend.make_blocks(blocks, geometry.block_bytes)
        return DeviceMemory(block_memory, geometry, model.kv_format)


def _for_drafter(options: EngineOptions, share: float) -> EngineOptions:
    """The options for a drafter, whose local tiers are a share of the model's."""

    def scaled(size_bytes: int) -> int:
        return max(int(size_bytes * share), min(size_bytes, _LEAST_DRAFTER_TIER_BYTES))

    host = options.host_cache
    disk = options.disk_dir
    return replace(
        options,
        host_cache=None if host is None else scaled(parse_size(host)),
        disk_dir=None if disk is None else Path(disk) / DRAFTER_FOLDER,
        disk_cache=None if disk is None else scaled(options.disk_bytes),
        window_offload="store",
        use_replayssm=False,
        tensor_parallel_size=1,
        layer_split=False,
        offload_backend="auto",  # A drafter runs at every token, so its weights stay in memory.
        cpu_offload_gb=0,
        offload_group_size=0,
        offload_num_in_group=1,
    )
