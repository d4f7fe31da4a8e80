"""`--use-replayssm` is taken only at the sizes of batch where it has been found to pay."""

import random

import pytest

from warmturn.engine.replay_trials import ReplayTrials


class Decoding:
    """Steps of about a second. With ReplaySSM, those late in a cycle cost more."""

    def __init__(self, delay_steps=0):
        self.trials, self.now_s, self.random = ReplayTrials(5), 0.0, random.Random(0)
        self.queued_s, self.notes = [1.0] * delay_steps, 0

    def lazy_share(self, sequences, ratio, steps=3000):
        chosen = []
        for _ in range(steps):
            chosen.append(self.trials.is_lazy(sequences, self.now_s))
            cost_s = ratio * (0.8 + self.notes / 10) if chosen[-1] else 1.0
            self.notes = (self.notes + 1) % 5 if chosen[-1] else 0
            self.queued_s.append(cost_s * self.random.uniform(0.98, 1.02))
            self.now_s += self.queued_s.pop(0)
        return sum(chosen) / steps


@pytest.mark.parametrize("delay_steps", [0, 2])
def test_each_size_of_batch_gets_the_faster_way(delay_steps):
    decoding = Decoding(delay_steps)
    assert decoding.lazy_share(1, 1.03) < 0.05
    assert decoding.lazy_share(32, 0.97) > 0.95
    assert decoding.lazy_share(1, 1.03) <= 0.02
    assert decoding.lazy_share(33, 0.97) > 0.97


def test_it_is_given_up_once_it_stops_paying():
    decoding = Decoding()
    decoding.lazy_share(8, 0.9)
    decoding.lazy_share(8, 1.1, steps=1100)
    assert decoding.lazy_share(8, 1.1) <= 0.02


def test_a_trial_that_is_interrupted_is_not_counted():
    decoding = Decoding()
    for _ in range(200):
        decoding.lazy_share(8, 0.5, steps=7)
        decoding.trials.interrupt()
    assert decoding.lazy_share(8, 0.5, steps=400) < 0.05


def test_trials_that_were_interrupted_are_made_up_for_at_once():
    decoding = Decoding()
    for _ in range(30):
        decoding.lazy_share(8, 0.5, steps=7)
        decoding.trials.interrupt()
    decoding.lazy_share(8, 0.5, steps=200)
    assert decoding.lazy_share(8, 0.5, steps=400) > 0.95
