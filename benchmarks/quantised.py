"""Quantised weights beside llama.cpp's. docs/benchmarks.md has the method."""

import random
from statistics import median

import httpx
import numpy as np

from benchmarks import models, servers
from benchmarks.divergence import Baseline, logprobs
from benchmarks.speed import parser_beside_peer
from warmturn.engine.machine import usable_cores
from warmturn.engine.models import spec_from_config
from warmturn.engine.options import EngineOptions
from warmturn.model.config import read_config
from warmturn.model.source import Source

PEERS = {"int8": "Q8_0", "int4": "Q4_K_M", "bfloat16": "bf16"}
PROMPT, GENERATED = 512, 65


def measure(server, rng):
    """Tokens a second, in prefill and in decode."""
    with httpx.Client() as client:

        def run(length, tokens):
            return servers.stream(client, server, rng.choices(range(1000, 40000), k=length), tokens)

        (_, first, last), (sent, answered, _) = run(16, GENERATED), run(PROMPT, 1)
    return PROMPT / (answered - sent), (GENERATED - 1) / (last - first)


def speeds(arguments, ours, gguf):
    """The cells for prefill and decode. `ours` is a command, and llama.cpp serves `gguf`."""
    work, threads, rng = arguments.work, usable_cores(), random.Random(0)
    peer = [arguments.llama_cpp / "build/bin/llama-server", "-m", gguf]
    peer += ["-t", threads, "-tb", threads, "-np", 1, "-c", 2 * PROMPT, "--cache-ram", 0, "-fa"]
    with (
        servers.started(ours, work / "warmturn.log") as server,
        servers.started([*peer, "on"], work / "peer-on.log") as flash,
        servers.started([*peer, "off"], work / "peer-off.log") as plain,
    ):
        rounds = range(arguments.rounds)
        rates = np.array([[measure(s, rng) for s in (server, flash, plain)] for _ in rounds])
    cells = []
    for mine, *settings in rates.T:
        theirs = max(settings, key=median)
        cells.append(f"{median(mine):,.0f}, {median(theirs):,.0f} | {median(mine / theirs):.2f}")
    return " | ".join(cells)


def speed(arguments, name, ours):
    folder = models.prepare(name, arguments.work)
    command = servers.warmturn(folder, *["--quantization", ours] * (ours != "bfloat16"))
    gguf = models.quantised_gguf(arguments.llama_cpp, name, arguments.work, PEERS[ours])
    print(f"| {name} | {ours}, {PEERS[ours]} | {speeds(arguments, command, gguf)} |", flush=True)


def size_bytes(folder, quantization):
    options = EngineOptions(quantization=quantization)
    return spec_from_config(Source(str(folder)), read_config(folder), options).weights.size_bytes


def divergence(arguments, name):
    work, tree = arguments.work, arguments.llama_cpp
    folder = models.prepare(name, work)
    baseline = Baseline(tree, models.gguf(tree, name, folder, work, "f32"), arguments.chunks)
    exact = np.concatenate(list(logprobs(folder, None, baseline.chunks)))
    for ours in ("int8", "int4"):
        path = models.quantised_gguf(tree, name, work, PEERS[ours])
        rounded = np.concatenate(list(logprobs(folder, ours, baseline.chunks)))
        mine = (np.exp(exact) * (exact - rounded)).sum(1).mean()
        theirs = baseline.of_peer(tree, path)
        print(
            f"| {name} | {ours}, {PEERS[ours]} | {mine:.4f}, {theirs:.4f} | {mine / theirs:.2f} "
            f"| {size_bytes(folder, ours) / 1e6:,.0f}, {path.stat().st_size / 1e6:,.0f} |",
            flush=True,
        )


def main():
    parser = parser_beside_peer(__doc__)
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens, for divergence")
    parser.add_argument("--rounds", type=int, default=5, help="of timing")
    parser.add_argument("--trained", nargs="*", default=["smollm2", "smollm2-1.7b"])
    parser.add_argument("--models", nargs="*", default=["smollm2", "bench-1b"], help="to time")
    parser.add_argument("--weights", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    print("| Model | Weights | KL divergence | Ratio | MB |\n" + "|---" * 5 + "|")
    for name in arguments.trained:
        divergence(arguments, name)
    print("\n| Model | Weights | Prefill | Ratio | Decode | Ratio |\n" + "|---" * 6 + "|")
    for name in arguments.models:
        for ours in arguments.weights:
            speed(arguments, name, ours)


if __name__ == "__main__":
    main()
