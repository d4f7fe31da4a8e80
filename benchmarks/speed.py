"""Prefill and decode over HTTP, beside llama-server. docs/benchmarks.md gives the method."""

import argparse
import itertools
import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks import machine, models, servers
from warmturn.engine.machine import usable_cores
from warmturn.kernels import ops
from warmturn.model.config import read_config
from warmturn.model.decoder import record
from warmturn.model.weights import Weights

SHORT, MEDIUM, LONG, GENERATED, BATCH = 16, 512, 4096, 128, 8
FORMATS = ("bf16", "f16", "f32")
CELLS = {  # tokens in a step, how many of them are outputs, their mean depth
    "Prefill, 512 tokens": (MEDIUM, 1, MEDIUM / 2),
    "Prefill, 4,096 tokens": (LONG, 1, LONG / 2),
    "Decode, batch 1": (1, 1, SHORT + GENERATED / 2),
    "Decode, batch 1, depth 4,096": (1, 1, LONG + GENERATED / 2),
    "Decode, 8 at once": (BATCH, BATCH, SHORT + GENERATED / 2),
}
PREFILL, LONG_PREFILL, DECODE, DEEP_DECODE, BATCH_DECODE = CELLS


def measure(server, cells, rng):
    """Tokens per second in each of the cells. Every prompt is new, so no cache helps."""
    rates = {}
    with httpx.Client() as client, ThreadPoolExecutor(BATCH) as pool:

        def run(length, tokens):
            return servers.stream(client, server, rng.choices(range(1000, 40000), k=length), tokens)

        run(SHORT, 4)  # brings the weights back from wherever an idle spell left them
        if PREFILL in cells:
            sent, first, _ = run(MEDIUM, 1)
            rates[PREFILL] = MEDIUM / (first - sent)
        if DECODE in cells:
            _, first, last = run(SHORT, GENERATED)
            rates[DECODE] = (GENERATED - 1) / (last - first)
        if BATCH_DECODE in cells:
            _, firsts, lasts = zip(
                *pool.map(run, [SHORT] * BATCH, [GENERATED] * BATCH), strict=True
            )
            rates[BATCH_DECODE] = BATCH * (GENERATED - 1) / (max(lasts) - min(firsts))
        if {LONG_PREFILL, DEEP_DECODE} & set(cells):
            sent, first, last = run(LONG, GENERATED)
            rates[LONG_PREFILL] = LONG / (first - sent)
            rates[DEEP_DECODE] = (GENERATED - 1) / (last - first)
    return rates


def ceiling(folder, cell, limits):
    """The tokens per second that the tighter of the machine's limits allows, and its name."""
    tokens, outputs, depth = CELLS[cell]
    config, weights = read_config(folder), Weights()
    recording = record(config.decoder, weights, config.tied, kv_dtype="bfloat16")
    work = 0
    for op in recording.program.ops:
        if isinstance(op, ops.Matmul):
            work += (
                op.weight.rows * op.weight.columns * (outputs if op.x.buffer.per_output else tokens)
            )
        elif isinstance(op, ops.Attention):
            work += 2 * op.q.width * depth * tokens
        elif isinstance(op, ops.Scan):
            work += 3 * op.state.rows * op.v.width * tokens
    layout = recording.layout
    read = 2 * weights.parameters + outputs * (
        layout.full_bytes_per_token * depth + layout.recurrent_bytes
    )
    return min(
        (tokens * limits.bandwidth / read, "bandwidth"),
        (tokens * limits.floats / work, "multiply-adds"),
    )


def peer_commands(tree, name, folder, work, threads):
    """llama-server in each float format, with and without flash attention."""
    commands = {}
    for kind, flash in itertools.product(FORMATS, ("on", "off")):
        gguf = models.gguf(tree, name, folder, work, kind)
        commands[f"{kind}, flash attention {flash}"] = [
            *(tree / "build/bin/llama-server", "-m", gguf, "-t", threads, "-tb", threads),
            *("-fa", flash, "-np", BATCH, "-c", BATCH * (LONG + 2 * GENERATED)),
            *(
                "--cache-ram",
                0,
                "--ctx-checkpoints",
                0,
            ),  # neither can help here, and both cost time
        ]
    return commands


def compare(name, arguments):
    work, threads, rng = arguments.work, arguments.threads, random.Random(0)
    folder = models.prepare(name, work)
    commands = peer_commands(arguments.llama_cpp, name, folder, work, threads)
    trials = {}
    for setting, command in commands.items():
        with servers.started(command, work / "llama-server.log") as server:
            trials[setting] = measure(server, CELLS, rng)
        print(name, setting, *(f"{trials[setting][cell]:.0f}" for cell in CELLS), file=sys.stderr)
    best = {cell: max(trials, key=lambda setting: trials[setting][cell]) for cell in CELLS}

    ours, theirs, limits = [], [], []
    with ExitStack() as stack:
        command = servers.warmturn(folder, "--kernels", "native", "--threads", threads)
        server = stack.enter_context(servers.started(command, work / "warmturn.log"))
        peers = {
            setting: stack.enter_context(servers.started(commands[setting], work / f"peer-{i}.log"))
            for i, setting in enumerate(sorted(set(best.values())))
        }
        for _ in range(arguments.rounds):  # in turns, so that a slow spell hits both
            limits.append(machine.measure(work, threads))
            ours.append(measure(server, CELLS, rng))
            theirs.append({})
            for setting, peer in peers.items():
                cells = [cell for cell in CELLS if best[cell] == setting]
                rates = measure(peer, cells, rng)
                theirs[-1] |= {cell: rates[cell] for cell in cells}

    limits = machine.highest(limits)
    print(f"\n{name}: {threads} threads, {limits}\n")
    print("| Cell | warmturn | llama.cpp | Its best setting | Ratio (range) | Share of limit |")
    print("|---|---|---|---|---|---|")
    for cell in CELLS:
        mine, peer = ([rates[cell] for rates in side] for side in (ours, theirs))
        ratios = [a / b for a, b in zip(mine, peer, strict=True)]
        rate = statistics.median(mine)
        limit, bound = ceiling(folder, cell, limits)
        print(
            f"| {cell} | {rate:,.0f} | {statistics.median(peer):,.0f} | {best[cell]} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {rate / limit:.0%} of {bound} |",
            flush=True,
        )


def parser_beside_peer(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source tree, built")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    return parser


def main():
    parser = parser_beside_peer(__doc__)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        compare(name, arguments)


if __name__ == "__main__":
    main()
