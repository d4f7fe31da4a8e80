"""Policies on a real trace, and the planner's speed. docs/benchmarks.md has the method."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GIB = 1 << 30
SIZES_GIB = {
    "qwen3.5-35b-a3b": (24, 48, 96),
    "gpt-oss-120b": (40, 80, 160),
    "llama-3.1-8b": (144, 288, 576),
}
POLICIES = ("lru", "lru-interval", "adaptive", "clairvoyant")


def plan(trace, config, sizes_gib, policies, *options):
    """Its runs, the seconds that it took, and its peak memory in bytes (Linux)."""
    command = [sys.executable, "-m", "warmturn", "plan", trace, "--model", config, "--json"]
    command += ["--device-cache", ",".join(f"{size}GiB" for size in sizes_gib)]
    command += ["--policy", ",".join(policies), "--window-offload", "store", *options]
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        runs = json.load(process.stdout)["runs"]
        peak_bytes = os.wait4(process.pid, 0)[2].ru_maxrss << 10
    return runs, time.perf_counter() - start, peak_bytes


def compare(arguments):
    print("| Model | GiB |", " | ".join(POLICIES), "| adaptive, below lru |\n" + "|---" * 7 + "|")
    for name, sizes in SIZES_GIB.items():
        config = arguments.configs / f"{name}.json"
        runs = plan(arguments.mix, config, sizes, POLICIES, "--warmup", 0.2)[0]
        for size in sizes:
            own = [run for run in runs if run["device_cache_bytes"] == size * GIB]
            shares = {run["policy"]: 100 * (1 - run["hit_rate"]) for run in own}
            cells = " | ".join(f"{shares[policy]:.1f}" for policy in POLICIES)
            gain = 1 - shares["adaptive"] / shares["lru"]
            print(f"| {name} | {size} | {cells} | {gain:.0%} |", flush=True)


def speed(arguments):
    name = next(iter(SIZES_GIB))
    config = arguments.configs / f"{name}.json"
    size = SIZES_GIB[name][1:2]
    _, once_s, peak_bytes = plan(arguments.mix, config, size, ["adaptive"])
    print(f"Once: {once_s:.1f} s, {peak_bytes >> 20} MiB", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_ten_times(arguments.mix, Path(folder))
        _, ten_s, peak_bytes = plan(folder, config, size, ["adaptive"])
    print(f"Ten times the requests: {ten_s / once_s:.1f} times as long, {peak_bytes >> 20} MiB")


def write_ten_times(mix, folder):
    """One copy after another."""
    paths = sorted(mix.glob("*.json"))
    span_s = max(r["t"] for path in paths for r in json.loads(path.read_bytes())["requests"])
    for path in paths:
        conversation = json.loads(path.read_bytes())
        for copy in range(10):
            (folder / f"{copy}-{path.name}").write_text(json.dumps(conversation, separators=",:"))
            for request in conversation["requests"]:
                request["t"] += span_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["compare", "speed"])
    parser.add_argument("mix", type=Path, help="a folder of WEKA files on one clock")
    parser.add_argument("configs", type=Path, help="a folder of NAME.json for each model")
    arguments = parser.parse_args()
    {"compare": compare, "speed": speed}[arguments.what](arguments)


if __name__ == "__main__":
    main()
