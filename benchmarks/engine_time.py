"""The time that the engine's thread spends in Python: in a step of decoding, and in a warm turn.

All leave out the call into the native kernels.
"""

import argparse
import json
import shutil
import statistics
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks import models
from warmturn.cache.checkpoint import Rank
from warmturn.engine.job import Job
from warmturn.engine.options import EngineOptions
from warmturn.engine.startup import load
from warmturn.request import Prompt, Request, Sampling

BATCH, HISTORY_TOKENS, TURN_TOKENS = 64, 128_000, 2000
rng = np.random.default_rng(0)


class Timed:
    """An engine, with a count of the time that its thread has spent outside the kernels."""

    def __init__(self, folder, runs_kernels=True, **options):
        options = EngineOptions(device="cpu", **options)
        self.loaded = load(str(folder), options)
        self.woken = threading.Event()
        self.engine, self.python_s = self.loaded.make_engine(wake=self.woken.set), 0.0
        # The system supplies the pool's memory on first use, which a running server has behind it.
        self.loaded.parts.offload.codec.memory.tensor.zero_()
        library = self.loaded.parts.kernels._c
        self._library, self._run_step = library, library.run_step

        def run_step(*arguments):
            self.python_s += time.thread_time()
            if runs_kernels:
                self._run_step(*arguments)
            self.python_s -= time.thread_time()

        library.run_step = run_step

    def call(self, function, *arguments):
        self.python_s -= time.thread_time()
        result = function(*arguments)
        self.python_s += time.thread_time()
        return result

    def step(self):
        """Then waits for a worker if there was nothing to run, as the engine's loop does."""
        self.woken.clear()
        if not self.call(self.engine.step):
            self.woken.wait(self.engine.poll_timeout_s)

    def add(self, prompt, listener=lambda output: None, **sampling):
        request = Request(prompt, Sampling(ignore_eos=True, **sampling), conversation="chat")
        self.call(self.engine.add, Job(self.loaded.limits.accept(request), listener))

    def close(self):
        self._library.run_step = self._run_step
        self.loaded.close()


def decode_step_s(folder, steps=96):
    """The mean, so that steps in which pages fill count too."""
    timed = Timed(folder, device_cache="2GiB")
    for _ in range(BATCH):
        prompt = Prompt(rng.integers(1000, 40000, rng.integers(4, 36)).tolist())
        timed.add(prompt, max_tokens=2 * steps, temperature=0)
    for _ in range(8):
        timed.engine.step()
    timed.python_s = 0
    for _ in range(steps):
        timed.call(timed.engine.step)
    timed.close()
    return timed.python_s / steps


def warm_turn_s(folder, **options):
    """From its arrival to the end of a reply of one token. The kernels are not run at all."""
    timed, history, boundaries, times = Timed(folder, False, **options), [], {}, []
    lengths = [TURN_TOKENS] * (HISTORY_TOKENS // TURN_TOKENS) + [50] * 20
    for length in lengths:
        boundaries = dict.fromkeys([*boundaries, len(history) + 3], Rank.MESSAGE)
        history += rng.integers(1000, 40000, length).tolist()
        boundaries[len(history) - 3] = Rank.LAST_MESSAGE
        timed.python_s = 0
        prompt = Prompt(history[:], boundaries, generation_tokens=3)
        timed.add(
            prompt, lambda out, h=history: h.extend(out.token_ids), max_tokens=1, temperature=0
        )
        while not timed.engine.is_idle:
            timed.step()
        timed.call(timed.loaded.parts.offload.flush)
        times.append(timed.python_s)
    timed.close()
    return statistics.median(times[-20:])


def loaded_turn_s(folder):
    """The same for a history that only the host tier has, and the longest of the turn's steps."""
    timed = Timed(folder, False, device_cache="4GiB", host_cache="4GiB")
    timed.loaded.parts.offload.note_prefill = lambda *_: None  # or it would seem to cost nothing
    history, totals, longest = rng.integers(1000, 40000, HISTORY_TOKENS).tolist(), [], []
    for _ in range(6):
        history.extend(rng.integers(1000, 40000, 50).tolist())
        timed.python_s, marks = 0, [0]
        timed.add(Prompt(history[:]), lambda out: history.extend(out.token_ids), max_tokens=1)
        while not timed.engine.is_idle:
            marks.append(timed.python_s)
            timed.step()
        totals.append(timed.python_s)
        longest.append(max(np.diff([*marks, timed.python_s])))
        timed.loaded.parts.offload.flush()
        timed.engine.reset_cache()
    timed.close()
    return statistics.median(totals[1:]), statistics.median(longest[1:])


def with_long_context(folder, work):
    copy = work / f"{folder.name}-long"
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    config = json.loads((copy / "config.json").read_text()) | {"max_position_embeddings": 1 << 18}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    work = parser.parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    step_s = decode_step_s(models.prepare("smollm2", work))
    print(f"A step of {BATCH} sequences, SmolLM2-135M: {step_s * 1e3:.2f} ms")
    for name, folder in (("full attention", "smollm2"), ("recurrent hybrid", "bench-tiny")):
        folder = with_long_context(models.prepare(folder, work), work)
        for tiers, options in (("no lower tier", {}), ("a host tier", {"host_cache": "4GiB"})):
            turn_s = warm_turn_s(folder, device_cache="4GiB", **options)
            print(
                f"A warm turn at {HISTORY_TOKENS:,} tokens, {name}, {tiers}: {turn_s * 1e3:.2f} ms"
            )
        turn_s, step_s = loaded_turn_s(folder)
        print(
            f"The same turn, loaded from the host tier: {turn_s * 1e3:.2f} ms, "
            f"and {step_s * 1e3:.2f} ms in its longest step"
        )


if __name__ == "__main__":
    main()
