"""vLLM with the connector and without. docs/benchmarks.md has the method."""

import argparse
import json
import math
import re
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

from benchmarks import agents, models, servers, talks, vllm_server
from warmturn.engine.machine import usable_cores

CONTEXT, REPLY_TOKENS, ROUNDS = 1024, 16, 9
BLOCKS = {"smollm2": 32, "bench-window": 32, "bench-delta": 640}  # the smallest that each can have
HEADER = """\
| Model | Recomputed tokens: without, with | Times fewer | Ideal | Ends sooner, times \
| Time of first turns | Preempted in those: without, with |
|---|---|---|---|---|---|---|"""
ROOMY_HEADER = "| Model | Time with nothing reused |\n|---|---|"
rng = np.random.default_rng(0)


def play(server, file, *options):
    options += ("--concurrency", talks.COUNT, "--pause-scale", 0, "--max-tokens", REPLY_TOKENS)
    return talks.play(file, server.url, *options, "--extra-body", json.dumps({"ignore_eos": True}))


def slowdown(plain, connected, work):
    """The two take turns at going first. The first round warms them up."""
    ratios = []
    for number in range(1 + ROUNDS):
        file, order = talks.write(work / "first.jsonl", rng, True), -1 if number % 2 else 1
        runs = {server: play(server, file, "--turns", 1) for server in [plain, connected][::order]}
        if any(run["prefill_tokens"] < run["prompt_tokens"] for run in runs.values()):
            sys.exit("something was reused")
        ratios.append(runs[connected]["duration_s"] / runs[plain]["duration_s"])
    low, middle, high = np.percentile(ratios[1:], [25, 50, 75])
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def preemptions(server):
    """No reply counts what a preempted request reuses, or computes a second time."""
    text = httpx.get(f"{server.url}/metrics").text
    return int(float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", text, re.MULTILINE)[1]))


def talk_bytes(folder, block):
    """Of one conversation's state at its end, in vLLM's whole blocks."""
    layout = models.layout(folder)
    block_bytes = layout.full_bytes_per_token * block
    blocks = math.ceil(talks.TOKENS / block) + math.ceil(layout.recurrent_bytes / block_bytes)
    return blocks * block_bytes + layout.window_bytes_per_token * (layout.window or 0)


@contextmanager
def both(name, folder, arguments, work, share):
    """vLLM without the connector and with it. Its KV cache holds that share of the working set."""
    cache_bytes = int(share * talks.COUNT * talk_bytes(folder, BLOCKS[name]))
    options = ["--chat-template", agents.template(), "--dtype", "bfloat16"]
    options += ["--block-size", BLOCKS[name], "--prefix-cache-retention-interval", "None"]
    options += ["--max-model-len", CONTEXT, "--max-num-batched-tokens", 512]
    options += ["--kv-cache-memory-bytes", cache_bytes]
    tiers = vllm_server.connector(host_cache="1GiB", disk_dir=work / "disk")

    def started(label, *more):
        command = vllm_server.command(arguments.vllm, folder, *options, *more)
        log = arguments.work / f"{name}-{label}.log"
        return servers.started(command, log, vllm_server.variables(usable_cores()))

    with started("plain") as plain, started("connected", *tiers) as connected:
        yield plain, connected


def compare(name, folder, arguments, work):
    with both(name, folder, arguments, work, share=0.25) as (plain, connected):
        cost = slowdown(plain, connected, work)
        preempted = f"{preemptions(plain)}, {preemptions(connected)}"
        file = talks.write(work / "talks.jsonl", rng, True)
        without, with_it = play(plain, file), play(connected, file)
    agents.check_equal_work({"without": without, "with": with_it})
    before, after = without["prefill_tokens"], with_it["prefill_tokens"]
    print(
        f"| {name} | {before:,}, {after:,} | {before / after:.1f} "
        f"| {with_it['ideal_prefill_tokens']:,} "
        f"| {without['duration_s'] / with_it['duration_s']:.1f} | {cost} | {preempted} |",
        flush=True,
    )


def compare_with_room(name, folder, arguments, work):
    with both(name, folder, arguments, work, share=2) as (plain, connected):
        cost = slowdown(plain, connected, work)
        if preemptions(plain) or preemptions(connected):
            sys.exit("a request was preempted")
    print(f"| {name} | {cost} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the Python of an environment that has it")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--models", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument(
        "--roomy", action="store_true", help="only the cost, with a KV cache that never runs short"
    )
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    folders = {name: models.prepare(name, arguments.work) for name in arguments.models}
    servers.isolate()
    header, measure = (ROOMY_HEADER, compare_with_room) if arguments.roomy else (HEADER, compare)
    print(header)
    for name, folder in folders.items():
        with tempfile.TemporaryDirectory(dir=arguments.work) as work:
            measure(name, folder, arguments, Path(work))


if __name__ == "__main__":
    main()
