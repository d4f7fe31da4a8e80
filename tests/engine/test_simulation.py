from collections import Counter

import pytest

from tests.support.simulation import Simulation


@pytest.mark.parametrize("first_seed", range(0, 200, 20))
def test_invariants_hold_after_every_step(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 20):
        print("seed", seed)
        simulation = Simulation(seed)
        simulation.run()
        seen += simulation.reused + simulation.causes + simulation.counters
    assert all(seen[each] for each in ("device", "preemptions", "prefetched_tokens"))
    assert all(seen[f"complete {each}"] for each in ("IDLE_PREFILL", "AUDIT"))
    assert all(seen[each] for each in ("draft_prefill_tokens", "draft_moved_bytes", "guesses"))
    assert seen["host"] + seen["remote"]
