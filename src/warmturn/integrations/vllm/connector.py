"""The class that vLLM loads. It passes each call to a `ConnectorScheduler` or a
`ConnectorWorker`."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank

from warmturn.integrations.vllm.fingerprint import describe_model, describe_pages, make_fingerprint
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.integrations.vllm.memory import open_memory
from warmturn.integrations.vllm.messages import Command, LoadResult, WorkerReply
from warmturn.integrations.vllm.options import (
    ConnectorOptions,
    check_config,
    check_layout,
    check_version,
    checkpoint_alignment,
    starting,
    why_verify_first,
)
from warmturn.integrations.vllm.prometheus import ConnectorPromMetrics, ConnectorStats
from warmturn.integrations.vllm.scheduler import ConnectorScheduler
from warmturn.integrations.vllm.snapshots import SnapshotMemory
from warmturn.integrations.vllm.weights import WeightsWatcher, find_model
from warmturn.integrations.vllm.worker import ConnectorWorker
from warmturn.offload.codec import RecordCodec
from warmturn.offload.opening import open_folder
from warmturn.offload.tier import TierContext
from warmturn.offload.workers import Mailbox
from warmturn.workload.tracing import Tracer, check_writable

log = logging.getLogger(__name__)

NUMERICS_ID = "vllm"
# Before 0.30 a failed load is told by its blocks, which vLLM can make sense of only in one group.
_TAKES_FAILED_REQUESTS = hasattr(base, "KVConnectorTransferResults")


@dataclass
class _CommandBatch(base.KVConnectorMetadata):
    """What the scheduler sends to every worker with one step."""

    commands: list[Command]


@dataclass
class _ReplyBatch(base.KVConnectorWorkerMetadata):
    """What the workers send back with one step."""

    replies: list[tuple[int, WorkerReply]]  # each with its rank

    def aggregate(self, other: Self) -> "_ReplyBatch":
        return _ReplyBatch(self.replies + other.replies)


class WarmturnConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """A vLLM KV connector that offloads all three classes of state to warmturn's tiers. vLLM makes
    one in its scheduler and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any):
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        transfer = vllm_config.kv_transfer_config
        parallel = vllm_config.parallel_config
        self._ranks = parallel.tensor_parallel_size
        self._replica = parallel.data_parallel_index
        with starting():
            check_version(vllm.__version__)
            self._options = ConnectorOptions.read(transfer.kv_connector_extra_config)
            check_config(vllm_config, self._options)
            self._groups = CacheGroups(
                kv_cache_config,
                checkpoint_alignment(vllm.__version__, vllm_config, kv_cache_config),
            )
        self._why_verify = why_verify_first(
            transfer.kv_load_failure_policy, len(self._groups.all), _TAKES_FAILED_REQUESTS
        )
        self._scheduler: ConnectorScheduler
        self._worker: ConnectorWorker
        self._active_part: ConnectorScheduler | ConnectorWorker | None = None
        self._replies: list[WorkerReply] = []

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return False

    def shutdown(self) -> None:
        part = self._active_part
        self._active_part = None
        if part:
            part.close()

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        tracer = None
        groups = self._groups
        if path := self._options.trace_log:
            path += f".{self._replica}" if self._replica else ""
            with starting():
                check_writable(path)
            tracer = Tracer(path, None)
        kinds = ", ".join(group.state_class for group in groups.all)
        log.info("warmturn: groups of %s state; hits every %d tokens", kinds, groups.paging.full)
        if groups.paging.grain < groups.paging.full:
            log.info("warmturn: hits also inside the last block of an earlier prompt")
        if self._why_verify:
            log.warning("warmturn reads records before it claims a hit: %s", self._why_verify)
        self._scheduler = ConnectorScheduler(
            groups, gpu_block_pool, self._ranks, bool(self._why_verify), tracer
        )
        self._active_part = self._scheduler
        _watch_resets(gpu_block_pool, self._scheduler.note_reset)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Loads are always asynchronous: vLLM reads recurrent state before a synchronous one."""
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _CommandBatch:
        has_preempted = bool(scheduler_output.preempted_req_ids)
        blocks = getattr(scheduler_output, "kv_connector_block_state", None)
        return _CommandBatch(
            self._scheduler.step(scheduler_output.num_scheduled_tokens, has_preempted, blocks)
        )

    def update_connector_output(self, connector_output: Any) -> None:
        if batch := connector_output.kv_connector_worker_meta:
            self._scheduler.take_replies(batch.replies)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        """A request that came with parameters is another connector's to answer."""
        report = self._scheduler.finish(request, block_ids)
        if not report or request.kv_transfer_params:
            return False, None
        return False, {"cache_report": report.to_json()}

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.needs_blocks()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work

    def reset_cache(self) -> bool:
        self._scheduler.clear()
        return True

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        changes = (
            isinstance(self._active_part, ConnectorScheduler) and self._active_part.metric_changes()
        )
        return ConnectorStats({"changes": changes}) if changes else None

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        groups = self._groups
        self._rank = get_tensor_model_parallel_rank()
        options = self._options.of_rank(self._rank, self._ranks, self._replica)
        with starting():
            check_layout(config.cache_config)
            folder = open_folder(options)
            self._memory = open_memory(groups, kv_caches, self._kv_cache_config.num_blocks)
            fingerprint = bytes(16)
            if options.is_lasting:
                backends = [each.full_cls_name() for each in get_current_attn_backends(config)]
                model = describe_model(config, options.weights_id)
                pages = describe_pages(config, groups, kv_caches, backends)
                fingerprint = make_fingerprint(
                    vllm.__version__, model, pages, self._rank, self._ranks
                )
            if folder:
                folder.name_model(fingerprint, config.model_config.model)
            snapshots = SnapshotMemory(self._memory)
            codec = RecordCodec(
                self._memory,
                snapshots,
                fingerprint,
                NUMERICS_ID,
                paging=groups.paging,
                cuts_pages=False,  # Only vLLM's kernels know where in a block a token lies.
            )
            context = TierContext(Mailbox(), time.monotonic, lambda *_: None)
            if (running := find_model()) is None:
                log.warning("warmturn cannot see the weights, so every reset will empty its tiers")
            weights = WeightsWatcher(running, getattr(config.parallel_config, "enable_eplb", False))
            self._worker = ConnectorWorker(
                groups,
                codec,
                snapshots,
                context,
                options,
                folder,
                bool(self._why_verify),
                weights,
                self._memory.side_stream,
            )
        self._active_part = self._worker
        self._worker.start()

    def bind_connector_metadata(self, connector_metadata: _CommandBatch) -> None:
        """Starts the step's commands. Once their snapshots are taken, they touch no state that
        the step changes, so they run beside it."""
        super().bind_connector_metadata(connector_metadata)
        if connector_metadata.commands:
            self._memory.fence()
            self._worker.submit(connector_metadata.commands)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Does nothing, since `bind_connector_metadata` has started the loads."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, since a request runs only once all of its layers are loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Does nothing. vLLM never calls it for a recurrent layer, so stores go by whole steps."""

    def wait_for_save(self) -> None:
        """Does nothing, since a store's blocks stay pinned until they are copied."""

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Collects the worker's replies. After a step, vLLM calls this before the methods below."""
        self._replies = self._worker.replies()
        return None, {each.request_id for each in self._replies if isinstance(each, LoadResult)}

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        results.failed_recving |= {each.request_id for each in self._failures()}
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        if _TAKES_FAILED_REQUESTS:
            return set()
        return {block for each in self._failures() for block in each.failed_blocks}

    def build_connector_worker_meta(self) -> _ReplyBatch | None:
        return (
            _ReplyBatch([(self._rank, each) for each in self._replies]) if self._replies else None
        )

    def _failures(self) -> list[LoadResult]:
        return [
            each for each in self._replies if isinstance(each, LoadResult) and each.failed_blocks
        ]

    # In an API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **options: Any) -> ConnectorPromMetrics:
        return ConnectorPromMetrics(*arguments, **options)


def _watch_resets(pool: Any, listener: Callable[[], None]) -> None:
    """Calls `listener` after each reset of the prefix cache. vLLM itself tells a connector only of
    those that the operator has marked as external."""

    def reset_prefix_cache() -> bool:
        if is_done := type(pool).reset_prefix_cache(pool):
            listener()
        return bool(is_done)

    pool.reset_prefix_cache = reset_prefix_cache


def _log_as_vllm_does() -> None:
    ours = logging.getLogger("warmturn")
    theirs = logging.getLogger("vllm")
    if not ours.handlers and theirs.handlers:
        ours.handlers = list(theirs.handlers)
        ours.propagate = False
        ours.setLevel(theirs.getEffectiveLevel())
