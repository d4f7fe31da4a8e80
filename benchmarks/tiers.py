"""What the lower tiers save and cost, on SmolLM2. docs/benchmarks.md has the method."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import redis

from benchmarks import models, servers, talks
from warmturn.offload.codec import BATCH_BYTES
from warmturn.offload.folder import SUBFOLDER

HISTORY_TOKENS, ROUNDS, READERS, RECORDS = 8000, 7, 2, 100_000
rng = np.random.default_rng(0)


def tokens(count):
    return rng.integers(1000, 40000, count).tolist()


@contextmanager
def serving(work, *options):
    command = servers.warmturn(models.prepare("smollm2", work), *options)
    with (
        servers.started(command, work / "server.log") as server,
        httpx.Client(base_url=server.url, timeout=None) as client,
    ):
        client.ready_s = server.ready_s
        yield client


@contextmanager
def redis_server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        time.sleep(0.5)
        try:
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()


def turn(client, prompt, max_tokens=1):
    """The seconds that it took, and the response."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    reply = client.post(
        "/v1/completions", json=body | {"return_token_ids": True}
    ).raise_for_status()
    return time.perf_counter() - start, reply.json()


def settle(client):
    while client.get("/cache").json()["pending_stores"]:
        time.sleep(0.01)


def reload(client, prompt, tier):
    """The seconds to the first token, and the bytes loaded in a second."""
    settle(client)
    client.post("/reset_prefix_cache").raise_for_status()
    took_s, reply = turn(client, prompt)
    report = reply["cache_report"]
    if report["reused"] != {tier: len(prompt) - 1}:
        sys.exit(f"it did not resume from {tier}: {report}")
    return took_s, sum(report["moved_bytes"].values()) / report["load_ms"] * 1000


def raw_speed(read, items, size_bytes):
    """With as many threads as a load has, and batches of the same size."""
    step = max(1, BATCH_BYTES * len(items) // size_bytes)
    with ThreadPoolExecutor(READERS) as pool:
        start = time.perf_counter()
        list(pool.map(read, [items[at : at + step] for at in range(0, len(items), step)]))
        return size_bytes / (time.perf_counter() - start)


def leave_page_cache(files):
    os.sync()
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class History:
    """A long prompt, computed once and stored on disk, and the table of the speeds of its loads."""

    def __init__(self, work):
        self.prompt = tokens(HISTORY_TOKENS)
        self.disk = ("--disk-dir", work / "loads")
        with serving(work, *self.disk) as client:
            self.cold_s = turn(client, self.prompt)[0]
        files = sorted((work / "loads" / SUBFOLDER).glob("*"), key=lambda f: f.stat().st_mtime)
        self.files = [file for file in files if f"-f{HISTORY_TOKENS - 1}-" not in file.name]
        sizes = [file.stat().st_size for file in self.files]
        self.size_bytes = sum(sizes)
        self.places = np.split(np.ones(self.size_bytes, np.uint8), np.cumsum(sizes)[:-1])
        print(f"Recomputing {HISTORY_TOKENS:,} tokens takes {self.cold_s:.1f} s.\n")
        print("| From | First token | Times faster | Load, GB/s | Raw read, GB/s | Share |")
        print("|---" * 6 + "|")

    def compare_files(self, label, client, before=lambda: None):
        def read(batch):
            for file, place in batch:
                with file.open("rb", buffering=0) as opened:
                    opened.readinto(place)

        items = list(zip(self.files, self.places, strict=True))
        self.compare(label, client, "disk", read, items, before)

    def compare_copies(self, client):
        def copy(batch):
            for pair in batch:
                np.copyto(*pair)

        self.compare("Host", client, "host", copy, [(place, place.copy()) for place in self.places])

    def compare(self, label, client, tier, read, items, before=lambda: None):
        pairs = []
        for _ in range(ROUNDS):
            before()
            ours = reload(client, self.prompt, tier)
            settle(client)
            before()
            pairs.append((*ours, raw_speed(read, items, self.size_bytes)))
        took_s, speed, raw = map(median, zip(*pairs, strict=True))
        share = median(ours / theirs for _, ours, theirs in pairs)
        print(
            f"| {label} | {took_s * 1000:.0f} ms | {self.cold_s / took_s:.0f} "
            f"| {speed / 1e9:.2f} | {raw / 1e9:.2f} | {share:.0%} |",
            flush=True,
        )


def loads_from_memory(work, history=None):
    """The page cache and the host tier. The host tier is filled from the disk."""
    history = history or History(work)
    with serving(work, *history.disk) as client:
        turn(client, history.prompt)
        history.compare_files("Disk, in the page cache", client)
    with serving(work, *history.disk, "--host-cache", "1GiB") as client:
        turn(client, history.prompt)
        history.compare_copies(client)


def loads(work):
    history = History(work)
    with serving(work, *history.disk) as client:
        history.compare_files("Disk", client, lambda: leave_page_cache(history.files))
    loads_from_memory(work, history)
    with redis_server() as url, serving(work, "--remote-cache", url) as client:
        turn(client, history.prompt)
        settle(client)
        store = redis.Redis.from_url(url, socket_read_size=1 << 20)
        keys = [key for key in store.scan_iter() if f"-f{HISTORY_TOKENS - 1}-" not in key.decode()]
        history.compare("Redis", client, "remote", lambda batch: len(store.mget(batch)), keys)
        slow_tier(client, store)


def slow_tier(client, store):
    """A reply's gaps between tokens, while other requests wait for a store that is paused."""

    def gaps(is_paused):
        body = {"prompt": tokens(16), "max_tokens": 200, "ignore_eos": True, "stream": True}
        with (
            ThreadPoolExecutor(1) as pool,
            client.stream("POST", "/v1/completions", json=body) as reply,
        ):
            times = []
            for _ in filter(None, reply.iter_lines()):
                times.append(time.perf_counter())
                if is_paused and len(times) % 70 == 1:
                    store.client_pause(500)
                    pool.submit(give_up_on, tokens(2000))
        return [later - earlier for earlier, later in pairwise(times)]

    def give_up_on(prompt):  # before it can begin to prefill, which would slow any step
        client.post("/v1/completions", json={"prompt": prompt}, timeout=0.4)

    runs = [[gap for _ in range(3) for gap in gaps(is_paused)] for is_paused in (False, True)]
    usual, paused = (np.percentile(run, [50, 99]) for run in runs)
    print(
        f"\nWith Redis taking 500 ms, gaps between tokens are {paused[0] / usual[0]:.2f} times "
        f"as long at the median, and {paused[1] / usual[1]:.2f} at p99."
    )


def storing(work):
    def decode_s(client, seed):
        def converse(lane):
            own, history = np.random.default_rng([seed, lane]), []
            for _ in range(4):
                history += own.integers(1000, 40000, 8).tolist()
                history += turn(client, history, 40 + 7 * lane)[1]["choices"][0]["token_ids"]

        start = time.perf_counter()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(converse, range(4)))
        settle(client)
        return time.perf_counter() - start

    tiers = ("--host-cache", "1GiB", "--disk-dir", work / "storing")
    with serving(work) as plain, serving(work, *tiers) as stores:
        ratios = [decode_s(stores, seed) / decode_s(plain, seed) for seed in range(ROUNDS + 2)]
    print(
        f"Storing to host and disk makes decoding {median(ratios):.3f} times as long "
        f"({min(ratios):.3f} to {max(ratios):.3f})."
    )


def working_set(work):
    def bench(*options):
        with serving(work, *options) as client:
            pace = ("--concurrency", talks.COUNT, "--max-tokens", 4, "--pause-scale", 0)
            return talks.play(file, client.base_url, *pace)

    file, token_bytes = talks.write(work / "talks.jsonl", rng), 23_040
    pool = ("--device-cache", talks.COUNT * talks.TOKENS * token_bytes // 4)
    without, with_disk = bench(*pool), bench(*pool, "--disk-dir", work / "working-set")
    print("Computed with a disk:", with_disk["computed"], file=sys.stderr)
    rates = [f"{run['cross_turn_hit_rate']:.1%}" for run in (with_disk, without)]
    print(
        f"With a working set of four pools, the hit rate is {rates[0]} with a disk and "
        f"{rates[1]} without, and it ends "
        f"{without['duration_s'] / with_disk['duration_s']:.1f} times sooner."
    )


def start_up(work):
    """The records are empty files with real names: starting up reads none."""
    with serving(work, "--disk-dir", work / "many") as client:
        turn(client, tokens(9))
    folder = work / "many" / SUBFOLDER
    model, digest = next(folder.iterdir()).name[:16], "0" * 32
    for index in range(RECORDS):
        parent, digest = digest, rng.bytes(16).hex()
        (folder / f"{model}-f{32 * (index % 100 + 1)}-{parent[:16]}-{digest}").touch()

    def ready_s(name):
        start = time.perf_counter()
        with serving(work, "--disk-dir", work / name) as client:
            turn(client, [5])
            settle(client)
            return client.ready_s, time.perf_counter() - start

    ready, stocked = np.median(
        [np.subtract(ready_s("many"), ready_s("none")) for _ in range(3)], axis=0
    )
    print(
        f"With {RECORDS:,} records it is ready {ready:.2f} s later than with none, "
        f"and has taken stock of them {stocked:.2f} s later."
    )


def main():
    usual = (loads, storing, working_set, start_up)
    parts = {each.__name__: each for each in (*usual, loads_from_memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("build/benchmarks"), help="on the disk to measure"
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=[f.__name__ for f in usual])
    arguments = parser.parse_args()
    if "loads" in arguments.parts and not shutil.which("redis-server"):
        parser.error("loads needs redis-server")
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.work) as work:
            parts[name](Path(work))


if __name__ == "__main__":
    main()
