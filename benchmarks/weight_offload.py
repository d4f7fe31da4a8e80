"""A mixture of experts twice the size of a memory cap. docs/benchmarks.md has the method."""

import argparse
import ctypes
import json
import mmap
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

GENERATED = 9
MODES = {
    "resident": {},
    "uva": {"offload_backend": "uva", "cpu_offload_gb": 1000},
    "prefetch": {"offload_backend": "prefetch", "cpu_offload_gb": 1000},
}


@contextmanager
def memory_cap(name, size_bytes):
    """A new control group within this process's own, which counts the page cache too. With version
    2 of cgroups, the memory controller must have been delegated to that group."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in groups:
        folder = Path(f"/sys/fs/cgroup/memory{groups['memory']}") / name
        limit = "memory.limit_in_bytes"
    else:
        folder = Path(f"/sys/fs/cgroup{groups['']}") / name
        limit = "memory.max"
    folder.mkdir()
    try:
        (folder / limit).write_text(str(size_bytes))
        yield folder
    finally:
        folder.rmdir()


def drop_from_page_cache(cache):
    """Linux drops a file's pages only if no process has them in its page tables."""
    for path in cache.glob("*/*.weights"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def unmap_pages(cache):
    """Takes this process's mapped weights out of its page tables."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(cache) in line:
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            size = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


def work(folder, cache, mode):
    """Loads the model, and answers each line of input with the measurements of a cold request."""
    from warmturn import LLM

    start = time.perf_counter()
    with LLM(folder, device_cache="32MiB", weight_cache_dir=cache, **MODES[mode]) as llm:
        print(time.perf_counter() - start, flush=True)
        for prompt in map(json.loads, sys.stdin):
            drop_from_page_cache(cache)
            start = time.perf_counter()
            llm.complete(prompt, max_tokens=1)
            prefilled = time.perf_counter()
            reply = llm.complete(prompt, max_tokens=GENERATED, temperature=0, ignore_eos=True)
            rates = len(prompt) / (prefilled - start), GENERATED / (time.perf_counter() - prefilled)
            time.sleep(0.5)  # for any reading ahead to end
            unmap_pages(cache)
            print(json.dumps([*rates, reply.logprobs]), flush=True)


@contextmanager
def worker(folder, cache, mode, cap_bytes):
    with ExitStack() as opened:
        join = None
        if cap_bytes:
            group = opened.enter_context(memory_cap(f"warmturn-{os.getpid()}-{mode}", cap_bytes))

            def join():
                (group / "cgroup.procs").write_text(str(os.getpid()))

        command = [sys.executable, "-m", __spec__.name, "--worker", folder, cache, mode]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        yield opened.enter_context(subprocess.Popen(command, preexec_fn=join, **pipes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument(
        "--prompts", type=int, nargs="+", default=[16, 64, 512], help="their lengths"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-resident", action="store_true", help="which is slow to load")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        folder, cache, mode = arguments.worker
        return work(folder, Path(cache), mode)
    import numpy as np

    from benchmarks import models

    arguments.work.mkdir(parents=True, exist_ok=True)
    folder = models.prepare("bench-moe", arguments.work)
    cache = arguments.work.resolve() / "packed"
    cap_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors")) // 2
    print(f"The cap is {cap_bytes / 1e6:,.0f} MB.")
    rng = np.random.default_rng(0)
    with ExitStack() as opened:
        workers = {}
        for mode in list(MODES)[arguments.no_resident :]:
            drop_from_page_cache(cache)
            own_cap_bytes = 0 if mode == "resident" else cap_bytes
            workers[mode] = opened.enter_context(worker(folder, cache, mode, own_cap_bytes))
            print(f"{mode} started in {float(workers[mode].stdout.readline()):.1f} s", flush=True)
        print("\n| Prompt | Weights | Prefill | Ratio (range) | Decode |\n" + "|---" * 5 + "|")
        for length in arguments.prompts:
            rates = {mode: [] for mode in workers}
            for _ in range(arguments.rounds):
                prompt = rng.integers(1000, 40000, length).tolist()
                replies = []
                for mode, process in workers.items():
                    print(prompt, file=process.stdin, flush=True)
                    *own, logprobs = json.loads(process.stdout.readline())
                    rates[mode].append(own)
                    replies.append(logprobs)
                if any(each != replies[0] for each in replies):
                    sys.exit("the log-probabilities differ")
            for mode, own in rates.items():
                prefill, decode = np.array(own).T
                ratios = prefill / np.array(rates["uva"])[:, 0]
                print(
                    f"| {length} | {mode} | {median(prefill):.0f} | {median(ratios):.2f} "
                    f"({min(ratios):.2f} to {max(ratios):.2f}) | {median(decode):.1f} |",
                    flush=True,
                )
    return None


if __name__ == "__main__":
    main()
