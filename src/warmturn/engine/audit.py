"""Recomputes a sample of hits from nothing, and compares the logits at the end of the prompt."""

import logging
import random
import uuid
from collections import Counter
from functools import partial

import numpy as np

from warmturn.engine.background import Chore, Idle
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import Floats
from warmturn.request import Request

log = logging.getLogger(__name__)

MOST_PENDING = 16
TOLERANCE = 0.1  # of a logit, on kernels that are not exact
_POOL_SHARE = 0.5  # that the copy may take


class Auditor:
    def __init__(self, residency: CacheManager, idle: Idle, counters: Counter[str], share: float):
        self._residency, self._idle, self._counters, self._share = residency, idle, counters, share
        counters.update(audits=0, audit_mismatches=0, audits_skipped=0, audit_tokens=0)

    def consider(self, request: Request, hit: Sequence, logits: Floats) -> None:
        """Takes the logits of the prompt's last token. Those that are not finite always count."""
        if not (self._share and hit.report and hit.report.cached_tokens):
            return
        if random.random() >= self._share and np.isfinite(logits).all():
            return
        pool, ids = self._residency.pool, hit.tokens[: hit.prompt_length]
        too_big = pool.geometry.request_bytes(len(ids)) > pool.capacity_bytes * _POOL_SHARE
        if too_big or self._idle.postponed >= MOST_PENDING:
            self._counters["audits_skipped"] += 1
            return
        cold = Sequence.unasked(ids, uuid.uuid4().hex, {}, with_logits=True)
        compare = partial(self._compare, request.id, hit, cold, logits.copy())
        self._idle.postpone(Chore(cold, "audit_tokens", compare, offloads=False))

    def _compare(
        self, request_id: str, hit: Sequence, cold: Sequence, served: Floats, rows: Floats | None
    ) -> None:
        cache = self._residency.cache
        cache.drop(cold.tokens, cold.salt)
        if rows is None:
            self._counters["audits_skipped"] += 1
            return
        self._counters["audits"] += 1
        tolerance = 0 if hit.report and hit.report.exact else TOLERANCE
        if not np.allclose(served, rows[-1], rtol=0, atol=tolerance, equal_nan=True):
            self._counters["audit_mismatches"] += 1
            cache.drop(
                cold.tokens, hit.salt
            )  # the fault may lie in any page, and all that follow it
            self._residency.lower.clear()  # where it would have gone under a sound checksum
            log.error(
                "Audit: request %s differed from a cold run; the state that it used was dropped",
                request_id or "of the Python API",
            )
