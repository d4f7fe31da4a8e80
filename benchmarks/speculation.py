"""Decoding with drafts, and with ReplaySSM. docs/benchmarks.md has the method."""

import argparse
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx

from benchmarks import models, servers

ROUNDS, REPLY_TOKENS = 7, 128
FIRST_TRIALS_TOKENS = 200  # By then a server has found whether ReplaySSM pays at a size of batch.
STORY = (
    "The ferry left the island at six, before the bakery had opened. Marta stood at the rail with "
    "a crate of seedlings and watched the lighthouse shrink behind the wake. She had promised her "
    "brother that the garden would be planted by Sunday, but the forecast spoke of frost, and the "
    "road from the harbour was still closed for repairs. By the time the mainland came into view "
    "she had decided to borrow a bicycle and carry the plants up the hill in three trips."
)
CODE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, quantity, price = line.strip().split(",")
            if int(quantity) > 0:
                orders.append({"name": name, "total": int(quantity) * float(price)})
    orders.sort(key=lambda order: order["total"], reverse=True)
    return orders"""
QUESTIONS = (
    "Why is the sky blue?",
    "Suggest a weekend trip for someone who dislikes crowds.",
    "Write a short story about a robot that learns to cook.",
    "How should I prepare for a job interview?",
)
TASKS = {  # the temperature and the prompts
    "Copy a paragraph": (0, [f"Repeat the following text exactly.\n\n{STORY}"]),
    "Edit a function": (
        0,
        [f"Rename this function to read_orders.\n\n```python\n{CODE}\n```"],
    ),
    "Open chat": (0.8, QUESTIONS),
}


@contextmanager
def pair(folder, work, *options):
    """A server without the options, and one with."""
    with (
        servers.started(servers.warmturn(folder), work / "without.log") as without,
        servers.started(servers.warmturn(folder, *options), work / "with.log") as with_them,
    ):
        yield without, with_them


def in_turns(both, measure, rounds=ROUNDS):
    """`measure` gives tokens a second. Returns the table's cells."""
    rates = {server: [] for server in both}
    for number in range(rounds):
        for server in both[:: -1 if number % 2 else 1]:
            rates[server].append(measure(server, number))
    without, with_them = rates.values()
    ratios = [b / a for a, b in zip(without, with_them, strict=True)]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{median(without):,.0f} | {median(with_them):,.0f} | {spread}"


def chat(server, prompt, temperature, seed):
    """The reply, its last event, and the time from its first token to its last."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": REPLY_TOKENS}
    body |= {"temperature": temperature, "seed": seed, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    text, first_s = "", None
    with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                first_s = first_s or (text and time.perf_counter())
    return text, event, time.perf_counter() - first_s


def ngram(work):
    table(work, "smollm2", {"method": "ngram"}, ROUNDS)


def draft_model(work):
    config = {"model": models.TRAINED["smollm2"], "quantization": "int8"}
    table(work, "smollm2-1.7b", config, rounds=3)


def table(work, model, config, rounds):
    print("| Task | Plain | Drafting | Ratio (range) | Tokens from drafts | Drafts accepted |")
    print("|---" * 6 + "|")
    options = "--speculative-config", json.dumps(config)
    with pair(models.prepare(model, work), work, *options) as both:
        for name, task in TASKS.items():
            print(f"| {name} | {compare(both, rounds, *task)} |", flush=True)


def compare(both, rounds, temperature, prompts):
    replies, ledgers = {}, []

    def measure(server, seed):
        texts, events, took_s = zip(
            *(chat(server, p, temperature, seed) for p in prompts), strict=True
        )
        if replies.setdefault(seed, texts) != texts:
            sys.exit("the replies differ")
        counts = [event["usage"]["completion_tokens"] - 1 for event in events]
        for count, event in zip(counts, events, strict=True):
            if ledger := event["cache_report"].get("speculation"):
                ledgers.append((count, ledger["drafted"], ledger["accepted"]))
        return sum(counts) / sum(took_s)

    cells = in_turns(both, measure, rounds)
    tokens, drafted, accepted = map(sum, zip(*ledgers, strict=True))
    return f"{cells} | {accepted / tokens:.0%} | {accepted / max(1, drafted):.0%}"


def replay(work):
    print("| Model | Batch | Plain | `--use-replayssm` | Ratio (range) |\n" + "|---" * 5 + "|")
    for name in ("bench-delta", "bench-state"):
        with pair(models.prepare(name, work), work, "--use-replayssm") as both:
            for batch in (1, 32):
                decode(both[1], batch, FIRST_TRIALS_TOKENS)
                decode(both[0], batch, 2)
                cells = in_turns(both, lambda server, _, n=batch: decode(server, n, 64), rounds=5)
                print(f"| {name} | {batch} | {cells} |", flush=True)


def decode(server, batch, tokens):
    """The tokens a second of that many replies at once."""
    prompts = [random.choices(range(1000, 40000), k=8) for _ in range(batch)]
    with httpx.Client() as client, ThreadPoolExecutor(batch) as threads:
        times = threads.map(lambda prompt: servers.stream(client, server, prompt, tokens), prompts)
        _, firsts, lasts = zip(*times, strict=True)
    return batch * (tokens - 1) / (max(lasts) - min(firsts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"ngram": ngram, "draft_model": draft_model, "replay": replay}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        parts[name](arguments.work)


if __name__ == "__main__":
    main()
