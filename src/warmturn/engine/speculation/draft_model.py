"""Drafts with a smaller model, one token after another."""

import numpy as np

from warmturn.engine.sequence import Sequence
from warmturn.engine.speculation.cached_proposer import CachedProposer
from warmturn.engine.speculation.draft_cache import DraftStep, Twin
from warmturn.engine.speculation.proposer import Drafts
from warmturn.kernels.step import Chunk


class DraftModelProposer(CachedProposer):
    """Runs the drafter once for each token of the longest draft, and takes its likeliest."""

    def propose(self, lengths: dict[Sequence, int], token_cost: float) -> Drafts:
        cache = self._cache
        wanted = cache.wanted(lengths)
        step = [(twin, cache.chunk(twin, room)) for twin, room in cache.schedule(wanted).items()]
        drafts: dict[Twin, list[int]] = {}
        while step:
            best = cache.run(step).best
            asked = [(twin, chunk) for twin, chunk in step if chunk.outputs]
            step = []
            rows = []
            for row, (twin, last) in enumerate(asked):
                token_id = self._token_id(best[row])
                drafts.setdefault(twin, []).append(token_id)
                if len(drafts[twin]) < wanted[twin]:
                    tokens = np.array([token_id], np.int32)
                    step.append((twin, Chunk(tokens, last.end, 1, last.tables, {})))
                    rows.append(row)
            self._feed_back(step, rows)
        return {twin.target: tokens for twin, tokens in drafts.items()}

    def _token_id(self, index: int) -> int:
        """The token that one of the drafter's logits stands for."""
        return index

    def _feed_back(self, step: DraftStep, rows: list[int]) -> None:
        """Completes the next step, whose chunks go on from those output rows of the last."""
