"""The router beside round-robin and smg, and what it adds. docs/benchmarks.md has the method."""

import argparse
import json
import secrets
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from statistics import mean, median

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import agents, models, policies, servers, talks

REPLICAS, AT_ONCE, TURNS = 3, 24, 8
SMG = [(0.3, 64, 1.5), (0.7, 2, 1.2), (0.8, 4, 1.5), (0.9, 8, 1.5)]  # match, and both spill gates
HISTORY_TOKENS, TIMED_TURNS, PAUSE_S = 30_000, 40, 0.2
FLEETS = {8: (6, 12, 24), 64: (3, 6)}  # GiB on each replica
KEY = secrets.token_hex()  # With it, the replicas behind our router share their histories.


def route(urls, *options):
    named = chain.from_iterable(("--replica", url) for url in urls)
    return [sys.executable, "-m", "warmturn", "route", *named, *options]


def replica(folder, *options):
    always = ["--threads", 1, "--chat-template", agents.template(), "--no-idle-prefill"]
    return servers.warmturn(folder, *always, "--served-model-name", "m", *options)


def routers(smg):
    yield "warmturn route", lambda urls: route(urls, "--admin-key", KEY)
    yield "Without sharing", route
    yield "Round-robin", lambda urls: route(urls, "--routing", "round-robin")
    command = [smg, "-m", "smg.launch_router", "--prometheus-host", "127.0.0.1"]
    command += ["--policy", "cache_aware", "--disable-tokenizer-autoload"]
    for match, spill, ratio in SMG:
        tuning = ["--cache-threshold", match, "--balance-abs-threshold", spill]
        tuning += ["--balance-rel-threshold", ratio, "--worker-urls"]
        yield f"smg, {match}, {spill}, {ratio}", lambda urls, t=tuning: [*command, *t, *urls]


def counted(server, name):
    response = httpx.get(f"{server.url}/metrics", headers={"x-api-key": KEY})
    families = text_string_to_metric_families(response.text)
    return int(sum(s.value for family in families for s in family.samples if s.name == name))


def live(arguments):
    folder, work = models.prepare("bench-delta", arguments.work), arguments.work
    print("| Router | Prefill tokens | Over the ideal | Busiest | TTFT p50, p90 (s) | MB moved |")
    print("|---" * 6 + "|")
    chosen = [
        each for each in routers(arguments.smg) if each[0].startswith(tuple(arguments.routers))
    ]
    for label, command in chosen * arguments.rounds:
        with ExitStack() as stack:
            key = ("--admin-key", KEY) if label == "warmturn route" else ()
            each = replica(folder, "--device-cache", arguments.pool, *key)
            logs = [work / f"replica-{number}.log" for number in range(REPLICAS)]
            fleet = [stack.enter_context(servers.started(each, log)) for log in logs]
            urls = [server.url for server in fleet]
            router = stack.enter_context(servers.started(command(urls), work / "router.log"))
            time.sleep(5)  # smg finds its workers after it has begun to answer
            options = ["--concurrency", AT_ONCE, "--conversations", AT_ONCE, "--turns", TURNS]
            options += ["--max-tokens", 16, "--extra-body", '{"ignore_eos": true}', "--model", "m"]
            run = talks.play(arguments.file, router.url, *options)
            tokens = sum(counted(server, "warmturn:prefill_tokens_total") for server in fleet)
            moved = [f"warmturn:peer_{way}_bytes_total" for way in ("lent", "spilled")]
            moved_bytes = sum(counted(server, name) for server in fleet for name in moved)
            loads = [counted(server, "vllm:prompt_tokens_total") for server in fleet]
        print(f"{label}, by cause: {run['computed']}", file=sys.stderr)
        print(
            f"| {label} | {tokens:,} | {tokens / run['ideal_prefill_tokens']:.2f} "
            f"| {max(loads) / mean(loads):.2f} "
            f"| {run['ttft_s']['p50']:.2f}, {run['ttft_s']['p90']:.2f} "
            f"| {moved_bytes / 1e6:,.0f} |",
            flush=True,
        )


class Stopwatch:
    """Stands before a server, and times how long that has each POST."""

    def __init__(self, url):
        self._port, self._listener = (
            int(url.rpartition(":")[2]),
            socket.create_server(("127.0.0.1", 0)),
        )
        self.url, self._timed = f"http://127.0.0.1:{self._listener.getsockname()[1]}", None
        self.asked_s = self.answered_s = 0.0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
            for pair in (ends, ends[::-1]):
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError), sink:
            while data := source.recv(1 << 20):
                if data.startswith(b"POST "):
                    self.asked_s, self._timed = time.perf_counter(), sink
                elif source is self._timed:
                    self.answered_s = time.perf_counter()
                elif sink is self._timed and data.startswith(b"GET "):
                    self._timed = None
                sink.sendall(data)


def delay(arguments):
    folder, work = models.prepare("bench-tiny", arguments.work), arguments.work
    lines = [json.loads(line)["messages"] for line in arguments.file.read_text().splitlines()]
    messages = [lines[0][0], *(each for line in lines for each in line[1:])]
    ends = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    with ExitStack() as stack:
        started = (servers.started(replica(folder), work / f"replica-{n}.log") for n in range(2))
        server, other = map(stack.enter_context, started)
        watch, client = Stopwatch(server.url), stack.enter_context(httpx.Client(timeout=None))
        router = stack.enter_context(
            servers.started(route([watch.url, other.url]), work / "router.log")
        )

        def outside_s(url, end):
            body = json.dumps({"messages": messages[:end], "max_tokens": 1}).encode()
            time.sleep(PAUSE_S)
            start_s = time.perf_counter()
            client.post(f"{url}/v1/chat/completions", content=body).raise_for_status()
            return time.perf_counter() - start_s - (watch.answered_s - watch.asked_s)

        def length(end):
            return client.post(f"{server.url}/tokenize", json={"messages": messages[:end]}).json()[
                "count"
            ]

        middle = next(at for at, end in enumerate(ends) if length(end) >= HISTORY_TOKENS)
        timed = ends[middle - TIMED_TURNS // 2 - 1 : middle + TIMED_TURNS // 2]
        outside_s(watch.url, timed[0])  # so that it has the history
        time.sleep(1)
        added = [outside_s(router.url, end) - outside_s(watch.url, end) for end in timed]
    print(
        f"To a turn of about {HISTORY_TOKENS:,} tokens in {ends[middle]} messages the router adds "
        f"{1000 * median(added[1:]):.1f} ms at the median, "
        f"and {1000 * added[0]:.0f} ms at first sight."
    )


def simulated(arguments):
    def plan(count, size_gib, *options):
        given = ("--warmup", 0.2, "--replicas", count, *options)
        return policies.plan(arguments.mix, arguments.config, [size_gib], ["adaptive"], *given)[0][
            0
        ]

    print("| Replicas | GiB each | Apart | Sharing | One pool | Over one pool | GB/s | Busiest |")
    print("|---" * 8 + "|")
    for count, sizes in FLEETS.items():
        for size in sizes:
            runs = (
                plan(count, size, "--no-peer-cache"),
                plan(count, size),
                plan(1, count * size),
            )
            apart, ours, pooled = (100 * (1 - run["hit_rate"]) for run in runs)
            print(
                f"| {count} | {size} | {apart:.1f} | {ours:.1f} | {pooled:.1f} "
                f"| {ours / pooled:.2f} | {runs[1]['peer_bytes_per_s'] / 1e9:.2f} "
                f"| {runs[1]['busiest_over_mean']:.2f} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parts, needs = (
        parser.add_subparsers(required=True),
        {
            live: {
                "file": "recorded conversations",
                "smg": "the Python of an environment that has it",
            },
            delay: {"file": "recorded conversations"},
            simulated: {
                "mix": "a folder of WEKA files on one clock",
                "config": "a model's config.json",
            },
        },
    )
    for part, paths in needs.items():
        (own := parts.add_parser(part.__name__)).set_defaults(part=part)
        for name, meaning in paths.items():
            own.add_argument(name, type=Path, help=meaning)
    own = parts.choices["live"]
    own.add_argument("--routers", nargs="+", default=[""], help="the starts of their names")
    own.add_argument("--pool", default="128MiB", help="the KV cache of each replica")
    own.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    arguments.part(arguments)


if __name__ == "__main__":
    main()
