"""Gives a model, or its drafter, a pool, lower tiers and kernels."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from warmturn.cache.policies.named import make_policy
from warmturn.engine.budget import Budget, capacity
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.kernel_backend import KernelBackend
from warmturn.engine.models import ModelSpec
from warmturn.engine.options import EngineOptions
from warmturn.engine.rings import Rings
from warmturn.engine.speculation.draft_model import Drafter
from warmturn.kernels.step import KernelRunner
from warmturn.observe.feed import Feed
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

log = logging.getLogger(__name__)

DRAFTER_FOLDER = "warmturn-drafter"
_LEAST_DRAFTER_TIER_BYTES = 16 << 20


class Started(NamedTuple):
    memory: DeviceMemory
    residency: CacheManager
    runner: KernelRunner


@dataclass(frozen=True)
class Starter:
    options: EngineOptions
    kernels: KernelBackend
    opened: ExitStack  # which closes all that it opens
    mixed_tiers: set[str] = field(default_factory=set)

    def open_folder(self) -> DiskFolder | None:
        if folder := open_folder(self.options):
            self.opened.callback(folder.close)
        return folder

    def start(
        self,
        model: ModelSpec,
        pool_bytes: int,
        folder: DiskFolder | None,
        feed: Feed | None,
        drafts_for: KernelRunner | None = None,
    ) -> Started:
        options, kernels, geometry = self.options, self.kernels, model.geometry
        blocks = pool_bytes // geometry.block_bytes
        memory = DeviceMemory(blocks, geometry, model.kv_dtype, kernels.device)
        pool = PagePool(geometry, blocks, memory)
        identity = model.fingerprint if options.has_lower_tiers or options.role != "both" else b""
        codec = RecordCodec(geometry, memory, identity, kernels.numerics_id, options.reuse_inexact)
        announce = feed.announce if feed else lambda *_: None
        context = TierContext(
            Mailbox(),
            time.monotonic,
            announce,
            numerics_id=kernels.numerics_id,
            mixed_tiers=self.mixed_tiers,
        )
        if drafts_for:
            context = replace(context, title="Drafter's tier")
        lower = OffloadManager(
            pool, codec, context, model.recording.replay_tokens, options.window_offload
        )
        self.opened.callback(lower.close)
        open_tiers(lower, options, folder)
        if options.role != "both":
            lower.tiers.append(PeerTier(context))
        room = capacity(model, options, is_drafter=bool(drafts_for))
        runner = kernels.start(model.recording.program, memory.tensor, room, drafts_for)
        self.opened.callback(runner.close)
        policy, caching = make_policy(options.policy), options.enable_prefix_caching
        residency = CacheManager(pool, policy, lower, caching, exact=kernels.library is not None)
        if numbers := list(reversed(range(room.rings))):
            residency.rings = Rings(runner, numbers, room.ring_slots, options.use_replayssm)
        return Started(memory, residency, runner)

    def start_drafter(
        self, draft: ModelSpec, budget: Budget, context: int, beside: KernelRunner
    ) -> Drafter:
        share_bytes = int(budget.pool_bytes * budget.draft_share)
        pool_bytes = max(share_bytes, draft.geometry.request_bytes(context))
        name = "the model's MTP head" if draft.head_of else draft.source.name
        log.info(
            "Drafter: %s, with its own pool of %s and any tiers below",
            name,
            format_size(pool_bytes),
        )
        own = replace(self, options=_for_drafter(self.options, budget.draft_share))
        _, residency, runner = own.start(draft, pool_bytes, own.open_folder(), None, beside)
        given, vocab_size = draft.recording.program.given, draft.config.decoder.vocab_size
        return Drafter(residency, runner, vocab_size, given.width if given else 0)


def _for_drafter(options: EngineOptions, share: float) -> EngineOptions:
    def scaled(size_bytes: int) -> int:
        return max(int(size_bytes * share), min(size_bytes, _LEAST_DRAFTER_TIER_BYTES))

    host, disk = options.host_cache, options.disk_dir
    return replace(
        options,
        host_cache=None if host is None else scaled(parse_size(host)),
        disk_dir=None if disk is None else Path(disk) / DRAFTER_FOLDER,
        disk_cache=None if disk is None else scaled(options.disk_bytes),
        window_offload="store",
        use_replayssm=False,
    )
