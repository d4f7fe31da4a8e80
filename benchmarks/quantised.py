"""Quantised weights beside llama.cpp's. docs/benchmarks.md has the method."""

import random
import re
import subprocess
import sys
from contextlib import closing
from pydoc_data.topics import topics
from statistics import median

import httpx
import numpy as np

from benchmarks import models, servers
from benchmarks.speed import parser_beside_peer
from warmturn.engine.machine import usable_cores
from warmturn.engine.models import spec_from_config
from warmturn.engine.options import EngineOptions
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.sequence import Sequence
from warmturn.engine.startup import load
from warmturn.model.config import read_config
from warmturn.model.source import Source

PEERS = {"int8": "Q8_0", "int4": "Q4_K_M", "bfloat16": "bf16"}
PROMPT, GENERATED = 512, 65


def peer_file(tree, name, folder, work, kind):
    whole, path = models.gguf(tree, name, folder, work, "bf16"), work / f"{name}-{kind}.gguf"
    if not path.exists():
        tool = tree / "build/bin/llama-quantize"
        subprocess.run([tool, whole, path, kind], check=True, capture_output=True)
    return path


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
    gguf = peer_file(arguments.llama_cpp, name, folder, arguments.work, PEERS[ours])
    print(f"| {name} | {ours}, {PEERS[ours]} | {speeds(arguments, command, gguf)} |", flush=True)


def logprobs(folder, quantization, chunks, **more):
    """The rows that llama-perplexity counts: those of each chunk's second half but its last."""
    options = EngineOptions(device="cpu", quantization=quantization, max_num_seqs=PROMPT, **more)
    with closing(load(str(folder), options)) as loaded:
        cache, offload, kernels = loaded.parts
        scheduler = Scheduler(cache, offload, options)
        for ids in chunks:
            scheduler.add(sequence := Sequence(ids, PROMPT, score_prompt=True), 0)
            scheduler.admit(0)
            batch = scheduler.schedule(0)
            logits = kernels.run([chunk for _, chunk in batch])
            scheduler.advance(batch)
            scheduler.remove(sequence, None, 0)
            yield (logits.values - logits.log_totals[:, None])[PROMPT // 2 : PROMPT - 1]


def size_bytes(folder, quantization):
    options = EngineOptions(quantization=quantization)
    return spec_from_config(Source(str(folder)), read_config(folder), options).weights.size_bytes


class Baseline:
    """Each side's float model, from which it measures the KL divergence of a quantised one."""

    def __init__(self, arguments, ours, gguf):
        self._arguments = arguments
        self._text, self._logits = arguments.work / "text.txt", arguments.work / "logits"
        self._text.write_text(" ".join(topics["types"].split() + topics["compound"].split()))
        self._perplexity(gguf)
        # A mark of 8 bytes and three sizes come before the tokens.
        ids = np.fromfile(self._logits, np.int32, arguments.chunks * PROMPT, offset=20)
        self._chunks = ids.reshape(-1, PROMPT)
        self._exact = np.concatenate(list(logprobs(ours, None, self._chunks)))

    def ours(self, model, quantization=None):
        rounded = np.concatenate(list(logprobs(model, quantization, self._chunks)))
        return (np.exp(self._exact) * (self._exact - rounded)).sum(1).mean()

    def theirs(self, gguf):
        output = self._perplexity(gguf, "--kl-divergence")
        if not (found := re.search(r"Mean +KLD: +([0-9.]+)", output)):
            sys.exit("llama-perplexity gave no divergence")
        return float(found[1])

    def _perplexity(self, gguf, *options):
        command = [self._arguments.llama_cpp / "build/bin/llama-perplexity", "-m", gguf]
        command += ["-f", self._text, "-c", PROMPT, "--chunks", self._arguments.chunks]
        command += ["--kl-divergence-base", self._logits, *options]
        return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)


def divergence(arguments, name):
    work, tree = arguments.work, arguments.llama_cpp
    folder = models.prepare(name, work)
    baseline = Baseline(arguments, folder, models.gguf(tree, name, folder, work, "f32"))
    for ours in ("int8", "int4"):
        path = peer_file(tree, name, folder, work, PEERS[ours])
        mine, theirs = baseline.ours(folder, ours), baseline.theirs(path)
        print(
            f"| {name} | {ours}, {PEERS[ours]} | {mine:.4f}, {theirs:.4f} | {mine / theirs:.2f} "
            f"| {size_bytes(folder, ours) / 1e6:,.0f}, {path.stat().st_size / 1e6:,.0f} |",
            flush=True,
        )


def with_sizes(parser, chunks, rounds):
    parser.add_argument("--chunks", type=int, default=chunks, help="of 512 tokens, for divergence")
    parser.add_argument("--rounds", type=int, default=rounds, help="of timing")
    return parser


def main():
    parser = with_sizes(parser_beside_peer(__doc__), chunks=8, rounds=5)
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
