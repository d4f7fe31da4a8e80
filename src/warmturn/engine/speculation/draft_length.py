"""What a draft is likely to gain, from how guesses have fared and what steps have taken."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

GRADES = 12
STALE_STEPS = 64  # A cost is measured again after this many steps, even if that loses time.
_FIRST_RATE = 0.7
_PRIOR_TRIES = 2
_TRIAL_TOKENS = 256  # `saved_s` says little until this many tokens could have been drafted.
_IDLE_PRICE = 0.1  # A second of idle time is taken to be worth this much of a request's.


class AcceptanceRates:
    """The chance that a drafted token is right if those before it were, for each grade.

    A token's grade is its place in the draft, plus the length of any match that it came from.
    """

    def __init__(self, prior: Self | None = None):
        """A sequence's own rates forget quickly, and start from `prior`, which is everyone's."""
        self._prior = prior
        self._kept = 0.9 if prior else 0.99
        self._hits = [0.0] * GRADES
        self._tries = [0.0] * GRADES

    def __getitem__(self, grade: int) -> float:
        grade = min(grade, GRADES - 1)
        prior = self._prior[grade] if self._prior else _FIRST_RATE
        return (self._hits[grade] + _PRIOR_TRIES * prior) / (self._tries[grade] + _PRIOR_TRIES)

    def note(self, grade: int, was_right: bool) -> None:
        grade = min(grade, GRADES - 1)
        self._hits[grade] = self._kept * self._hits[grade] + was_right
        self._tries[grade] = self._kept * self._tries[grade] + 1
        if self._prior:
            self._prior.note(grade, was_right)

    def best_length(self, grade: int, most: int, cost: float, fixed_cost: float) -> int:
        """The draft length that gives the most tokens for the time. A draft takes `fixed_cost`, and
        `cost` for each of its tokens, as shares of a plain token's time."""
        chance = 1.0
        tokens = 1.0
        best_rate = 1.0
        best = 0
        for length in range(1, most + 1):
            chance *= self[grade + length - 1]
            tokens += chance
            if (rate := tokens / (1 + fixed_cost + cost * length)) > best_rate:
                best = length
                best_rate = rate
        return best


@dataclass
class _StepCosts:
    """The measured cost of a step in which a given number of sequences decode and none prefills."""

    plain_s: float  # a step without drafts
    token_s: float = 0.0  # to draft and check one more token
    block_s: float = 0.0  # to make one draft, for a proposer that makes it at once
    since_plain: int = 0  # steps
    since_drafts: int = 0

    @property
    def tries_more(self) -> bool:
        """Whether the next step should draft more than seems best, to measure that again."""
        return self.since_drafts >= STALE_STEPS or self.since_plain == STALE_STEPS // 2

    def note(self, drafted: int, blocks: int, drafting_s: float, model_s: float) -> None:
        """Learns from a step with `drafted` tokens, in which `blocks` drafts were made at once."""
        if blocks:
            self.block_s = _towards(self.block_s, drafting_s / blocks, self.plain_s / 20)
            drafting_s = 0
        if drafted:
            each_s = max(0.0, drafting_s + model_s - self.plain_s) / drafted
            self.token_s = _towards(self.token_s, each_s, self.plain_s / 20)
        if drafted or blocks:
            self.since_plain += 1
            self.since_drafts = 0
        else:
            self.plain_s = _towards(self.plain_s, model_s, 0)
            self.since_plain = 0
            self.since_drafts += 1


class DraftCosts:
    """Measures what steps cost with drafts and without, and from that chooses a draft's length."""

    def __init__(self) -> None:
        self.saved_s = 0.0  # what accepted tokens would have taken, less all that drafts took
        self.draftable_tokens = 0  # decoded while the proposer was able to draft
        self._costs: dict[int, _StepCosts] = {}  # by the number of sequences
        self._token_worth_s = 0.0  # in the last step

    def length(self, rates: AcceptanceRates, grade: int, most: int, sequences: int) -> int:
        """Chooses a draft's length. Now and then that is 0, or one more than seems best, so that
        no measurement goes stale."""
        costs = self._costs.get(sequences)
        if not costs or costs.since_plain >= STALE_STEPS:
            return 0
        per_s = sequences / costs.plain_s if costs.plain_s else 0
        best = rates.best_length(grade, most, costs.token_s * per_s, costs.block_s * per_s)
        return min(most, best + costs.tries_more)

    def token_cost(self, sequences: int) -> float:
        """The time that one more drafted token takes, as a share of a plain token's. It is 0
        when it should be measured again, since a proposer that heeds it might never draft."""
        costs = self._costs.get(sequences)
        if not (costs and costs.plain_s) or costs.tries_more:
            return 0
        return costs.token_s * sequences / costs.plain_s

    def rebuild_pays(self, undrafted_tokens: int, rebuild_s: float) -> bool:
        """Whether to spend that much idle time on a history that has gone without drafts for so
        many tokens. It is expected to be used for as many again."""
        if self.draftable_tokens < _TRIAL_TOKENS:
            return True
        gain_s = undrafted_tokens * self.saved_s / self.draftable_tokens
        return gain_s > _IDLE_PRICE * rebuild_s

    def note_step(
        self, drafts: Collection[int], blocks: int, drafting_s: float, model_s: float | None
    ) -> None:
        """Takes each decoding sequence's draft length, and how many of those drafts were made at
        once. `model_s` is None if others prefilled."""
        sequences = len(drafts)
        drafted = sum(drafts)
        if model_s is not None and not drafted:
            self._costs.setdefault(sequences, _StepCosts(model_s))
        self._charge(sequences, drafted, drafting_s, model_s)
        if model_s is not None and (costs := self._costs.get(sequences)):
            costs.note(drafted, blocks, drafting_s, model_s)

    def note_accepted(self) -> None:
        self.saved_s += self._token_worth_s
        self.draftable_tokens += 1

    def _charge(
        self, sequences: int, drafted: int, drafting_s: float, model_s: float | None
    ) -> None:
        """Takes the time to make a step's drafts, and to check them, off the time saved."""
        self.saved_s -= drafting_s
        # Fewer sequences take no longer, so this errs towards less saved.
        if costs := self._costs.get(max((n for n in self._costs if n <= sequences), default=0)):
            self._token_worth_s = costs.plain_s / sequences
            if drafted:
                self.saved_s -= (
                    drafted * costs.token_s if model_s is None else model_s - costs.plain_s
                )


def _towards(mean_s: float, sample_s: float, slack_s: float) -> float:
    """Moves a mean towards a sample, which is capped so that one slow step matters little."""
    return mean_s + (min(sample_s, 2 * mean_s + slack_s) - mean_s) / 4 if mean_s else sample_s
