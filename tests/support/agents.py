"""Made-up agents in blocks of 64 tokens, and replays of them without the command line."""

from random import Random

import numpy as np

from warmturn.cache.ending import Ending
from warmturn.cache.layout import Layout
from warmturn.plan.setup import Case, Setup
from warmturn.plan.simulator import Simulator
from warmturn.workload.trace import Trace, TraceEntry

BLOCK = 64
FULL = Layout(1, tokens_per_id=BLOCK)
WINDOW = Layout(1, window_bytes_per_token=1, window=128, tokens_per_id=BLOCK)
RECURRENT = Layout(1, recurrent_bytes=10 * BLOCK, tokens_per_id=BLOCK)


def entry(time_s, blocks, salt=None, stop="unknown", **others):
    ids = np.array(blocks, np.int32)
    return TraceEntry(
        time_s, ids, len(ids), len(ids) * BLOCK + 1, 10, salt, ending=Ending(stop), **others
    )


def agents(seed=0, lanes=16, span_s=3000, pauses_s=(("tool", 5), ("stop", 150))):
    """Histories of 100 blocks and more, which now and then rewind or end. One pause in five is of
    the second kind."""
    rng, entries = Random(seed), []
    for lane in range(lanes):
        time_s, blocks = rng.uniform(0, 10), []
        while time_s < span_s:
            if not blocks or rng.random() < 0.04:
                blocks = rng.sample(range(1 << 30), 100)
            blocks = blocks[: len(blocks) - (rng.random() < 0.05)] + rng.sample(range(1 << 30), 2)
            stop, pause_s = pauses_s[rng.random() < 0.2]
            entries.append(entry(time_s, blocks, str(lane), stop))
            time_s += pause_s * rng.lognormvariate(0, 0.5)
    return sorted(entries, key=lambda each: each.time_s)


def replay(entries, layout, policy, blocks, host=0, disk=0, events=None, **setup):
    simulator = Simulator(
        Trace("made up", BLOCK, entries, events=events or {}), Setup(layout, **setup)
    )
    return simulator.run(Case(policy, (blocks * BLOCK, host * BLOCK, disk * BLOCK)))


def lost(run):
    return run.computed["evicted"] + run.computed["no_checkpoint"]
