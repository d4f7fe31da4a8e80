"""What the runtime costs beside its kernels: bookkeeping, lookups, memory and start-up."""

import argparse
import statistics
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np

from benchmarks import models, servers
from warmturn.cache.checkpoint import SPACING_TOKENS, Rank
from warmturn.cache.ending import Ending
from warmturn.cache.layout import Layout
from warmturn.cache.policies.named import POLICIES
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.store import CountingStore
from warmturn.engine.job import Job
from warmturn.engine.options import EngineOptions
from warmturn.engine.startup import load
from warmturn.request import Prompt, Request, Sampling

POOL_BYTES = 128 << 20  # small enough that most steps must evict
rng = np.random.default_rng(0)


def bookkeeping_share(folder, conversations):
    """The scheduler, cache and pool's share of the time, in multi-turn chats that fill the pool."""
    options = EngineOptions(device="cpu", device_cache=POOL_BYTES)
    loaded = load(str(folder), options)
    engine, spent = loaded.make_engine(), Counter()

    def timed(function):
        def wrapper(*arguments):
            outer = not spent["depth"]
            spent["depth"] += 1
            start = time.perf_counter()
            result = function(*arguments)
            spent["depth"] -= 1
            spent["seconds"] += outer * (time.perf_counter() - start)
            return result

        return wrapper

    for name in ("admit", "schedule", "advance", "remove"):
        setattr(engine.scheduler, name, timed(getattr(engine.scheduler, name)))
    seconds = {"prefill": Counter(), "decode": Counter()}
    for _ in range(16 // conversations):
        histories = [[] for _ in range(conversations)]
        for _ in range(3):
            for history in histories:
                history += rng.integers(1000, 40000, 120).tolist()
                request = Request(
                    Prompt(history), Sampling(max_tokens=48, temperature=0, ignore_eos=True)
                )
                job = Job(loaded.limits.accept(request), lambda o, h=history: h.extend(o.token_ids))
                engine.add(job)
            while not engine.is_idle:
                prefilled, spent["seconds"] = engine.scheduler.counters["prefill_tokens"], 0
                start = time.perf_counter()
                engine.step()
                kind = (
                    "decode"
                    if prefilled == engine.scheduler.counters["prefill_tokens"]
                    else "prefill"
                )
                seconds[kind].update(step=time.perf_counter() - start, cache=spent["seconds"])
    loaded.close()
    return {kind: each["cache"] / each["step"] for kind, each in seconds.items()}


def lookup_s(layout, tokens=200_000, turn_tokens=400):
    """A hit on a conversation of many turns, each with the checkpoints that a chat leaves."""
    cache = PrefixCache(layout, CountingStore(layout, 1 << 60), POLICIES["adaptive"]())
    ids = rng.integers(0, 100_000, tokens, np.int32)
    for start in range(0, tokens, turn_tokens):
        prompt, end = start + turn_tokens // 2, start + turn_tokens
        offers = {at: Rank.SPACING for at in range(start + 1, end) if at % SPACING_TOKENS == 0}
        offers |= dict.fromkeys((start + 3, start + 5, prompt - 3, prompt), Rank.MESSAGE)
        offers |= {prompt - 4: Rank.LAST_MESSAGE, prompt - 1: Rank.REGENERATE, end: Rank.END}
        turn = cache.begin(ids[:prompt], None, prompt - 4, start)
        lease, _ = cache.acquire(cache.lookup(ids[:prompt]), None, turn)
        cache.commit(lease, ids[:end], offers)
        cache.release(lease)
        cache.end(turn, ids[:end], None, Ending("stop"), start)
    times = []
    for _ in range(100):
        start = time.perf_counter()
        match = cache.lookup(ids)
        times.append(time.perf_counter() - start)
    assert match.resume == tokens
    return statistics.median(times)


def serve(model, work):
    """Seconds until ready, and the peak resident bytes (Linux) once the pool has been filled."""
    command = servers.warmturn(model, "--device-cache", POOL_BYTES)
    with servers.started(command, work / "warmturn.log") as server, httpx.Client() as client:
        for _ in range(3):
            servers.stream(client, server, rng.integers(1000, 40000, 4096).tolist(), 8)
        status = Path(f"/proc/{server.pid}/status").read_text()
        return server.ready_s, int(status.split("VmHWM:")[1].split()[0]) << 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    work = parser.parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    layouts = {"window": Layout(1, 1, window=1024), "recurrent": Layout(1, recurrent_bytes=1)}
    for name, layout in layouts.items():
        print(f"Lookup of 200,000 tokens, {name} model: {lookup_s(layout) * 1e3:.2f} ms")
    for name in models.NAMES:
        folder = models.prepare(name, work)
        for conversations in (1, 8):
            shares = bookkeeping_share(folder, conversations)
            print(
                f"{name}, {conversations} at once: bookkeeping is {shares['decode']:.1%} of decode "
                f"steps and {shares['prefill']:.1%} of prefill steps"
            )
        ready_s, peak_bytes = serve(models.TRAINED.get(name, folder), work)
        stored_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        extra = (peak_bytes - stored_bytes - POOL_BYTES) >> 20
        print(f"{name}: ready in {ready_s:.1f} s; peak memory is weights + pool + {extra} MiB")


if __name__ == "__main__":
    main()
