"""A working set of twice the pool, with and without holding cold requests back.

docs/benchmarks.md has the method.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from random import Random

from benchmarks import models, servers
from warmturn.plan.sizing import read_sizing

AT_ONCE, REPLY_TOKENS = 12, 4
_VOCABULARY = "add call case check class code copy data date error field file find fix form group"
WORDS = _VOCABULARY.split()
SETTINGS = {
    "lru": ("--policy", "lru"),
    "adaptive, no holding": ("--max-hold-back", 0),
    "adaptive": (),
}


def write_conversations(path, arguments):
    """Each has a long task of its own, and then short tool results. Returns the mean prompt."""
    rng, lines = Random(0), []

    def text(words):
        return " ".join(rng.choices(WORDS, k=words))

    for _ in range(arguments.conversations):
        messages = [{"role": "user", "content": text(arguments.task_words)}]
        for _ in range(arguments.turns - 1):
            messages.append({"role": "assistant", "content": text(REPLY_TOKENS)})
            messages.append({"role": "tool", "content": text(20), "tool_call_id": "0"})
        lines.append(json.dumps(messages))
    path.write_text("\n".join(lines))
    return arguments.task_words + 30 + (arguments.turns - 1) * (REPLY_TOKENS + 30) // 2


def measure(folder, file, pool_bytes, options, arguments):
    command = servers.warmturn(folder, "--device-cache", pool_bytes, "--no-idle-prefill", *options)
    with servers.started(command, arguments.work / "thrashing.log") as server:
        command = [
            *(sys.executable, "-m", "warmturn", "bench", file, "--url", server.url, "--json"),
            *("--concurrency", AT_ONCE, "--max-tokens", REPLY_TOKENS),
            *("--pause-scale", arguments.pause_scale, "--extra-body", '{"ignore_eos": true}'),
        ]
        done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"the run failed\n{done.stdout}")
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--model", choices=models.NAMES, default="smollm2")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--conversations", type=int, default=AT_ONCE)
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--task-words", type=int, default=700)
    parser.add_argument("--pause-scale", type=float, default=0.25)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    folder, file = models.prepare(arguments.model, arguments.work), arguments.work / "tasks.jsonl"
    layout, tokens = read_sizing(str(folder)).layout, write_conversations(file, arguments)
    pool_bytes = AT_ONCE * (tokens * layout.full_bytes_per_token + layout.recurrent_bytes) // 2
    print(
        "| Server | Turns/s | Over the first | Prefill tokens | First token p50, p90, worst (s) |"
    )
    print("|---|---|---|---|---|")
    first = None
    for label in arguments.settings:
        run = measure(folder, file, pool_bytes, SETTINGS[label], arguments)
        first, waits = first or run["turns_per_s"], run["ttft_s"]
        print(
            f"| {label} | {run['turns_per_s']:.2f} | {run['turns_per_s'] / first:.2f} | "
            f"{run['prefill_tokens']:,} | {waits['p50']:.2f}, {waits['p90']:.1f}, "
            f"{waits['max']:.1f} |",
            flush=True,
        )
    mean = run["prompt_tokens"] / run["turns"]
    working_bytes = AT_ONCE * (mean * layout.full_bytes_per_token + layout.recurrent_bytes)
    print(f"\nThe working set is {working_bytes / pool_bytes:.2f} times the pool.")


if __name__ == "__main__":
    main()
