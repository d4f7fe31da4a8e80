"""Chooses tokens from logits. It sees one row at a time, so the batch cannot affect it."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from warmturn.cache.tree import Ids
from warmturn.kernels.step import Bytes, Floats, Ints, LogitDeltas, RowSampling
from warmturn.request import Sampling, TokenScore

_GREEDY_BELOW = 1e-5


def score(logits: Floats, log_total: np.float32, token_id: int, top: int) -> TokenScore:
    """The log-probability of a token, and of the `top` likeliest ones."""
    best = [(int(i), float(logits[i] - log_total)) for i in _largest(logits, top)]
    return TokenScore(token_id, float(logits[token_id] - log_total), best)


class Sampler:
    """One sequence's sampling parameters, with the state that they need.

    `sample` changes nothing, and only `append` moves it on. So a token may be sampled ahead, after
    a draft, and then thrown away without changing what a seed gives.
    """

    def __init__(
        self,
        sampling: Sampling,
        choice: int,
        prompt: Ids,
        stop_ids: frozenset[int],
        suppressed_ids: Sequence[int] = (),
    ):
        self.generated = 0
        self._sampling = sampling
        self._stop_ids = tuple(stop_ids)
        self._suppressed_ids = tuple(suppressed_ids)
        self._seed = None if sampling.seed is None else [int(sampling.seed) % 2**64, choice]
        self._draws: list[float] = []  # The random numbers of the next tokens.
        self._counts: Counter[int] = Counter()
        self._penalises_repeats = (sampling.repetition_penalty or 1.0) != 1.0
        self._prompt_ids = np.unique(prompt) if self._penalises_repeats else prompt[:0]
        self._prompt_set: Bytes | None = None  # The same ids, once a device has needed them.
        self.has_penalties = bool(
            sampling.presence_penalty or sampling.frequency_penalty or self._penalises_repeats
        )
        self._adjusts = self.has_penalties or bool(sampling.logit_bias)
        self._is_greedy = (sampling.temperature or 0.0) < _GREEDY_BELOW

    def sample(
        self,
        logits: Floats,
        allowed: NDArray[np.bool_] | None = None,
        ahead: Sequence[int] = (),
        best: int | None = None,
    ) -> int:
        """Chooses the token that follows those appended so far, and then those `ahead`.

        `best` is the index of the largest logit, if the kernels have found it.
        """
        original = logits
        if self._adjusts:
            logits = self._adjusted(logits, ahead)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        if self._suppressed_ids:
            logits = _without(logits, self._suppressed_ids)
        if self.generated + len(ahead) < self._sampling.min_tokens:
            logits = _without(logits, self._stop_ids)
        if self._is_greedy:
            return best if best is not None and logits is original else int(logits.argmax())
        return self._draw(logits, self._uniform(len(ahead)))

    def describe(
        self, vocab_size: int, allowed: NDArray[np.bool_] | None = None, ahead: Sequence[int] = ()
    ) -> RowSampling:
        """Tells a device how to choose the token that `sample` would. Without penalties, only the
        number of the tokens `ahead` matters."""
        s = self._sampling
        row = RowSampling(s.logprobs or 0)
        if self.has_penalties:
            penalties = self._penalties(ahead)
            if s.presence_penalty or s.frequency_penalty:
                row.penalties = penalties
            if s.repetition_penalty and self._penalises_repeats:
                if self._prompt_set is None:
                    self._prompt_set = token_set(self._prompt_ids, vocab_size)
                row.repeated = self._prompt_set | token_set(penalties.token_ids, vocab_size)
                row.repetition_penalty = s.repetition_penalty
        if s.logit_bias:
            row.biases = self._biases
        if allowed is not None:
            row.allowed = np.packbits(allowed, bitorder="little")
        if self._suppressed_ids:
            row.allowed = _set_without(row.allowed, self._suppressed_ids, vocab_size)
        if self.generated + len(ahead) < s.min_tokens:
            row.allowed = _set_without(row.allowed, self._stop_ids, vocab_size)
        if s.temperature and not self._is_greedy:
            row.temperature = s.temperature
            row.top_k = s.top_k if s.top_k and 0 < s.top_k < vocab_size else 0
            row.top_p = 1.0 if s.top_p is None else s.top_p
            row.min_p = s.min_p or 0.0
            row.uniform = self._uniform(len(ahead))
        return row

    def append(self, token_id: int) -> None:
        """Notes that a token which it sampled has become part of the sequence."""
        self.generated += 1
        if self._adjusts:
            self._counts[token_id] += 1
        del self._draws[:1]

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)

    @cached_property
    def _biases(self) -> LogitDeltas:
        bias = self._sampling.logit_bias
        return LogitDeltas(np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32))

    def _uniform(self, ahead: int) -> float:
        while len(self._draws) <= ahead:
            self._draws.append(self._random.random())
        return self._draws[ahead]

    def _penalties(self, ahead: Sequence[int]) -> LogitDeltas:
        """The presence and frequency penalties of each token that has been generated."""
        s = self._sampling
        counts = self._counts + Counter(ahead) if ahead else self._counts
        times = np.fromiter(counts.values(), np.float32)
        amounts = (s.presence_penalty or 0) + (s.frequency_penalty or 0) * times
        return LogitDeltas(np.fromiter(counts, np.int32), -amounts.astype(np.float32))

    def _adjusted(self, logits: Floats, ahead: Sequence[int]) -> Floats:
        """Applies the penalties and the logit bias."""
        s = self._sampling
        logits = logits.copy()
        generated, penalties = self._penalties(ahead)
        if s.repetition_penalty and self._penalises_repeats:
            seen = np.concatenate([self._prompt_ids, generated])
            values = logits[seen]
            penalty = s.repetition_penalty
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        logits[generated] += penalties
        logits[self._biases.token_ids] += self._biases.amounts
        return logits

    def _draw(self, logits: Floats, uniform: float) -> int:
        """Applies top-k, top-p and min-p, in the order that transformers does."""
        s = self._sampling
        ids = _largest(logits, s.top_k) if s.top_k and 0 < s.top_k < len(logits) else None
        weights = (logits if ids is None else logits[ids]) - logits.max()
        weights = np.exp(weights / np.float32(s.temperature))
        floor = s.min_p or 0.0
        if s.top_p is not None and s.top_p < 1:
            floor = max(floor, _nucleus_floor(weights, s.top_p))
        if floor:
            kept = np.flatnonzero(weights >= floor)
            ids = kept if ids is None else ids[kept]
            weights = weights[kept]
        index = _pick(weights, uniform)
        return index if ids is None else int(ids[index])


def token_set(token_ids: Ints, vocab_size: int) -> Bytes:
    """Those tokens, as a set for `RowSampling`."""
    is_member = np.zeros(vocab_size, np.bool_)
    is_member[token_ids] = True
    return np.packbits(is_member, bitorder="little")


@lru_cache(maxsize=16)
def _all_but(token_ids: tuple[int, ...], vocab_size: int) -> Bytes:
    return token_set(np.delete(np.arange(vocab_size, dtype=np.int32), token_ids), vocab_size)


def _set_without(
    allowed: Bytes | None, banned_ids: tuple[int, ...], vocab_size: int
) -> Bytes | None:
    """Does for a set of tokens what `_without` does for logits."""
    if not banned_ids:
        return allowed
    rest = _all_but(banned_ids, vocab_size)
    rest = rest if allowed is None else rest & allowed
    return rest if rest.any() else allowed


def _without(logits: Floats, banned_ids: tuple[int, ...]) -> Floats:
    """A ban that would leave no token gives way. So a grammar comes before `suppress_tokens`, and
    both before `min_tokens`."""
    if not banned_ids:
        return logits
    rest = logits.copy()
    rest[list(banned_ids)] = -np.inf
    return rest if rest.max() > -np.inf else logits


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the largest values, best first, and the lower index first among equals."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _nucleus_floor(weights: Floats, share: float) -> float:
    """The least weight in the smallest set of the heaviest that holds `share` of the total."""
    total = float(weights.sum(dtype=np.float64))
    # Those below this cannot together make up what is left out, so they need no sorting.
    heavy = np.sort(weights[weights >= min(1.0, (1 - share) * total / len(weights))])[::-1]
    last = np.searchsorted(heavy.cumsum(dtype=np.float64), share * total)
    return float(heavy[min(int(last), len(heavy) - 1)])


def _pick(weights: Floats, uniform: float) -> int:
    cumulative = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(cumulative, uniform * cumulative[-1], side="right"))
