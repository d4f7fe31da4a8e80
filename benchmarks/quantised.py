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
PROMPT, GENERATED, CHUNKS, ROUNDS = 512, 65, 8, 5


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


def speed(arguments, name, ours):
    work, threads, rng, tree = arguments.work, usable_cores(), random.Random(0), arguments.llama_cpp
    folder, options = models.prepare(name, work), ["--quantization", ours] * (ours != "bfloat16")
    peer = [tree / "build/bin/llama-server", "-m", peer_file(tree, name, folder, work, PEERS[ours])]
    peer += ["-t", threads, "-tb", threads, "-np", 1, "-c", 2 * PROMPT, "--cache-ram", 0, "-fa"]
    with (
        servers.started(servers.warmturn(folder, *options), work / "warmturn.log") as server,
        servers.started([*peer, "on"], work / "peer-on.log") as flash,
        servers.started([*peer, "off"], work / "peer-off.log") as plain,
    ):
        rates = np.array([[measure(s, rng) for s in (server, flash, plain)] for _ in range(ROUNDS)])
    cells = []
    for mine, *settings in rates.T:
        theirs = max(settings, key=median)
        cells.append(f"{median(mine):,.0f}, {median(theirs):,.0f} | {median(mine / theirs):.2f}")
    print(f"| {name} | {ours}, {PEERS[ours]} | {' | '.join(cells)} |", flush=True)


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


def divergence(arguments, name):
    work, tree = arguments.work, arguments.llama_cpp
    folder, text, base = models.prepare(name, work), work / "text.txt", work / "logits"
    text.write_text(" ".join(topics["types"].split() + topics["compound"].split()))

    def perplexity(path, *options):
        command = [tree / "build/bin/llama-perplexity", "-m", path, "-f", text, "-c", PROMPT]
        command += ["--chunks", CHUNKS, "--kl-divergence-base", base, *options]
        return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)

    perplexity(models.gguf(tree, name, folder, work, "f32"))
    # A mark of 8 bytes and three sizes come before the tokens.
    chunks = np.fromfile(base, np.int32, CHUNKS * PROMPT, offset=20).reshape(CHUNKS, PROMPT)
    exact = np.concatenate(list(logprobs(folder, None, chunks)))
    for ours in ("int8", "int4"):
        path = peer_file(tree, name, folder, work, PEERS[ours])
        if not (found := re.search(r"Mean +KLD: +([0-9.]+)", perplexity(path, "--kl-divergence"))):
            sys.exit("llama-perplexity gave no divergence")
        rounded, theirs = np.concatenate(list(logprobs(folder, ours, chunks))), float(found[1])
        mine = (np.exp(exact) * (exact - rounded)).sum(1).mean()
        print(
            f"| {name} | {ours}, {PEERS[ours]} | {mine:.4f}, {theirs:.4f} | {mine / theirs:.2f} "
            f"| {size_bytes(folder, ours) / 1e6:,.0f}, {path.stat().st_size / 1e6:,.0f} |",
            flush=True,
        )


def main():
    parser = parser_beside_peer(__doc__)
    parser.add_argument("--trained", nargs="*", default=models.TRAINED, help="for divergence")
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
