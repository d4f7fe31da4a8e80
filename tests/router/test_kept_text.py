"""Nothing that a client writes outlives its request at its own length, in a server or a router."""

import json
import signal
import sys
from itertools import count

import httpx
import pytest

from tests.router.other import Other
from tests.router.talking import SMALL, chat
from tests.support.server import routing, running, serving, wait_for
from tests.support.talk import user

# A command that writes to a file, on SIGUSR1, how many bytes it has in use since the first.
MEASURED = """
import gc, pathlib, signal, sys, tracemalloc
from warmturn.cli import main
path = pathlib.Path(sys.argv.pop(1))
def tell(*_):
    tracemalloc.start()
    gc.collect()
    path.write_text(str(tracemalloc.get_traced_memory()[0]))
signal.signal(signal.SIGUSR1, tell)
main()
"""
LONG, ROUNDS = 1 << 20, 2
NUMBERS = count()


def long(length=LONG):
    return str(next(NUMBERS)).rjust(length, "x")


def in_use_bytes(process, path):
    path.write_text("")
    process.send_signal(signal.SIGUSR1)
    return int(wait_for(path.read_text))


def send_long_text_everywhere(url, in_prompts=False):
    """Returns the statuses. Each request has new text in one place. A router keeps prompts, up to
    its --index-size, even if they are too long for the replica."""
    base = {"messages": [user("Hi")], "input": "Hi", "prompt": "Hi", "store": False}
    base |= {"max_tokens": 1, "cache_hints": {"return_in_s": 60}}
    names = ("cache_salt", "session_id", "prompt_cache_key", "user", "model", "request_id")
    statuses = set()
    with httpx.Client(base_url=f"{url}/v1", timeout=120) as client:
        for route in ("chat/completions", "completions", "messages", "responses", "cache_hints"):
            for fields in (
                *({name: long()} for name in (*names, "previous_response_id")),
                {"metadata": {"user_id": json.dumps({"session_id": long()})}},
                {"messages": [user("Hi") | {"name": long()}]},
                *[{"messages": [{"role": long(), "content": "?"}]}] * in_prompts,
                *[{"tools": [{"name": long()}]}] * in_prompts,
                {"chat_template_kwargs": {long(): long()}},
            ):
                statuses.add(client.post(route, json=base | fields).status_code)
        for name in ("x-session-id", "x-claude-code-agent-id", "x-cache-salt", "x-request-id"):
            headers = {name: long(60_000)}
            statuses.add(client.post("chat/completions", json=base, headers=headers).status_code)
        statuses.add(client.get("models/", headers={"host": long()}).status_code)
    return statuses


@pytest.mark.slow
def test_long_names_are_refused_or_forgotten(folder_of, tmp_path):
    paths = tmp_path / "server", tmp_path / "router"
    commands = [[sys.executable, "-c", MEASURED, path] for path in paths]

    def keeping(name):
        return "--explain-text", "--trace-log", tmp_path / f"{name}.jsonl"

    options = (*SMALL, "--allowed-hosts", "*", *keeping("server"))
    with serving(folder_of("llama"), *options, command=commands[0]) as server:
        route = ["route", "--port", "0", "--replica", server.url, "--allowed-hosts", "*"]
        with running([*commands[1], *route, *keeping("router")]) as router:

            def sizes_bytes(rounds):
                for _ in range(rounds):
                    assert send_long_text_everywhere(router.url) >= {200, 400, 404, 413}
                    assert send_long_text_everywhere(server.url, True) >= {200, 400, 404, 413}
                chat(router, [user("The last body may still be held.")])
                httpx.get(f"{router.url}/explain", timeout=120)  # which waits for the recorder
                wait_for(lambda: not server.status()["pending_idle_work"])
                return list(map(in_use_bytes, (server.process, router.process), paths))

            sizes_bytes(1)  # after which the count begins, with all modules imported
            server_bytes, router_bytes = sizes_bytes(ROUNDS)
    # Any one field that was kept would take more.
    assert server_bytes < ROUNDS * LONG
    assert router_bytes < ROUNDS * LONG
    assert max((tmp_path / f"{each.name}.jsonl").stat().st_size for each in paths) < LONG


@pytest.mark.parametrize("length", [10, 10_000])
def test_router_bounds_the_ids_and_labels_that_a_replica_echoes(length):
    with Other() as other, routing("--replica", other.url) as router:

        def echo(handler):
            body = other.complete(json.loads(other.received[-1][2]))
            report = {"reused": {}, "computed": {long(length): 1}}
            handler.answer(body | {"id": long(100_000), "cache_report": report})

        other.behave = echo
        for number in range(100):
            chat(router, [user(f"Task {number}")])
        explained = httpx.get(f"{router.url}/explain", timeout=120)
        metrics = httpx.get(f"{router.url}/metrics", timeout=120).text
    assert "x" * 201 not in explained.text
    assert metrics.count('cause="x') == (63 if length == 10 else 0)  # and "new"
