"""Where a server's resident memory levels off under tiny requests.

docs/benchmarks.md has the method.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from random import Random

import psutil

from benchmarks import models, servers
from warmturn.engine.budget import bookkeeping_bytes
from warmturn.engine.options import EngineOptions

AT_ONCE, POOL_MIB, ROWS = 8, 16, 12
WARM_UP = 800  # requests, which fill the pool
LEVEL_MIB = 8  # the most that memory may rise over the last quarter of the requests


def send(server, numbers):
    """Each is a stored response that begins a conversation, with a name and a salt of its own."""
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        for number in numbers:
            name = Random(number).randbytes(16).hex()
            body = {"input": f"Task {number}", "instructions": "Be brief.", "max_output_tokens": 1}
            body |= {"prompt_cache_key": name, "cache_salt": name}
            connection.request("POST", "/v1/responses", json.dumps(body).encode())
            response = connection.getresponse()
            data = response.read()
            if response.status != 200:
                sys.exit(f"request {number} failed: {data[:500]}")


def resident_mib_after(server, numbers):
    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(partial(send, server), (numbers[i::AT_ONCE] for i in range(AT_ONCE))))
    return psutil.Process(server.pid).memory_info().rss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--requests", type=int, default=84_000)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    folder, step = models.prepare("bench-tiny", arguments.work), arguments.requests // ROWS
    command = servers.warmturn(folder, "--device-cache", f"{POOL_MIB}MiB", "--threads", 1)
    with servers.started(command, arguments.work / "memory.log") as server:
        sizes_mib = [resident_mib_after(server, range(-WARM_UP, 0))]
        print(f"| Requests | Resident (MiB) |\n|---|---|\n| 0 | {sizes_mib[0]:.0f} |", flush=True)
        for start in range(0, ROWS * step, step):
            sizes_mib.append(resident_mib_after(server, range(start + 1, start + step + 1)))
            print(f"| {start + step:,} | {sizes_mib[-1]:.0f} |", flush=True)
    rise_mib, last_mib = max(sizes_mib) - sizes_mib[0], sizes_mib[-1] - sizes_mib[-1 - ROWS // 4]
    budget_mib = bookkeeping_bytes(EngineOptions()) / 2**20
    print(f"\nIt rose by {rise_mib:.0f} MiB, of which {last_mib:.0f} in the last quarter.")
    print(f"The budget sets {budget_mib:.0f} MiB aside.")
    if last_mib > LEVEL_MIB or rise_mib > budget_mib:
        sys.exit("memory has not levelled off within the budget")


if __name__ == "__main__":
    main()
