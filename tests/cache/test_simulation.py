import pytest

from tests.support.simulation import Simulation


@pytest.mark.parametrize("first_seed", range(0, 200, 20))
def test_invariants_hold_after_every_step(first_seed):
    reused = preemptions = 0
    for seed in range(first_seed, first_seed + 20):
        print("seed", seed)
        simulation = Simulation(seed)
        simulation.run()
        reused += simulation.reused
        preemptions += simulation.scheduler.counters["preemptions"]
    assert reused
    assert preemptions
