"""Recomputes a sample of hits from nothing, and compares the logits at the end of the prompt."""

import logging
import random
import uuid
from collections import Counter
from functools import partial

import numpy as np

from warmturn.engine.background import BackgroundQueue, BackgroundTask
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.limits import Limits
from warmturn.engine.sequence import Priority, Sequence
from warmturn.kernels.step import Floats
from warmturn.offload.manager import OffloadManager

log = logging.getLogger(__name__)

_MOST_PENDING = 16
_TOLERANCE = 0.1  # Of a logit, on kernels that are not exact.
_POOL_SHARE = 0.5  # The cold copy may take at most this much of the KV cache.


class Auditor:
    """Queues an audit for a `share` of the hits. After a mismatch it drops the state in doubt."""

    def __init__(
        self,
        share: float,
        queue: BackgroundQueue,
        cache: CacheManager,
        offload: OffloadManager,
        limits: Limits,
        counters: Counter[str],
    ):
        self._share = share
        self._queue = queue
        self._cache = cache
        self._offload = offload
        self._limits = limits
        self._counters = counters
        counters.update(audits=0, audit_mismatches=0, audits_skipped=0)

    def wants_logits(self, sequence: Sequence) -> bool:
        """A blend is not audited, since it is meant to differ from a cold run."""
        is_hit = sequence.report and sequence.report.cached_tokens
        return bool(self._share and is_hit and not sequence.is_blending)

    def consider(self, request_id: str, hit: Sequence, logits: Floats) -> None:
        """Takes the logits of a hit's last prompt token. Any that are not finite force an audit."""
        if random.random() >= self._share and np.isfinite(logits).all():
            return
        need_bytes = self._limits.geometry.request_bytes(hit.prompt_length)
        is_too_big = need_bytes > self._limits.pool_bytes * _POOL_SHARE
        if is_too_big or self._queue.count(Priority.AUDIT) >= _MOST_PENDING:
            self._counters["audits_skipped"] += 1
            return
        prompt = hit.slice(0, hit.prompt_length)
        cold = Sequence.background(Priority.AUDIT, prompt, uuid.uuid4().hex, {})
        self._queue.add(BackgroundTask(cold, partial(self._compare, request_id, hit, cold, logits)))

    def _compare(
        self,
        request_id: str,
        hit: Sequence,
        cold: Sequence,
        served: Floats,
        is_complete: bool,
        recomputed: Floats | None,
    ) -> None:
        self._cache.drop(cold.tokens, cold.salt)
        if recomputed is None:
            self._counters["audits_skipped"] += 1
            return
        self._counters["audits"] += 1
        tolerance = 0 if hit.report and hit.report.exact else _TOLERANCE
        if np.allclose(served, recomputed, rtol=0, atol=tolerance, equal_nan=True):
            return
        self._counters["audit_mismatches"] += 1
        # The fault may lie in any page, and will have been offloaded under a sound checksum.
        self._cache.drop(cold.tokens, hit.salt)
        self._offload.clear()
        log.error(
            "Audit: request %s differed from a cold run; the state that it used was dropped",
            request_id or "of the Python API",
        )
