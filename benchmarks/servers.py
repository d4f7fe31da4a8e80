"""Starts servers on loopback, and times requests to them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx

_OUTPUT = ("text", "token_ids", "finish_reason")  # a keep-alive has none of these
_STOP_TIMEOUT_S = 40
_ISOLATED = "BENCHMARK_ISOLATED"


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_s: float


@dataclass(frozen=True)
class Reply:
    """When a request was sent and its first and last tokens came, and the server's counts."""

    sent: float
    first: float
    last: float
    prompt_tokens: int
    computed_tokens: int
    reply_tokens: int


@contextmanager
def started(command, log_path, variables=None, folder=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | (variables or {}), cwd=folder
        ) as process,
        httpx.Client() as client,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get(f"{url}/health").status_code == 200:
                        break
                time.sleep(0.05)
            else:
                sys.exit(f"{command[0]} did not start; see {log_path}")
            yield Server(url, process.pid, time.perf_counter() - start)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)
            process.kill()


def isolate():
    """Starts this program again, in a network namespace that has only loopback.

    vLLM listens on every interface and looks up outside addresses, whatever its `--host`.
    """
    if _ISOLATED not in os.environ:
        unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
        if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
            sys.exit("vLLM is run only in a network namespace, and none can be made here")
        os.environ |= {_ISOLATED: "1", "HF_HUB_OFFLINE": "1"}
        os.execvp("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("the network namespace has interfaces other than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def warmturn(model, *options):
    return [sys.executable, "-m", "warmturn", "serve", model, "--device", "cpu", *options]


def complete(client, server, prompt, tokens, **fields):
    """Streams exactly that many tokens, greedily unless `fields` differ. Returns each choice."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    body |= fields
    sent, times, counts = time.perf_counter(), defaultdict(list), defaultdict(dict)
    with client.stream("POST", f"{server.url}/v1/completions", json=body, timeout=None) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                now, event = time.perf_counter(), json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise httpx.HTTPError(f"{server.url} failed: {event['error']}")
                choice = event["choices"][0] if event["choices"] else {"index": 0}
                counts[choice["index"]] |= (event.get("usage") or {}) | (event.get("timings") or {})
                if any(choice.get(key) for key in _OUTPUT):
                    times[choice["index"]].append(now)
    return [_reply(sent, times[index], counts[index]) for index in sorted(times)]


def _reply(sent, times, counts):
    prompt = counts["prompt_tokens"]
    cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    # ik_llama.cpp reports no cached tokens, but its timings count the computed ones.
    computed = counts.get("prompt_n", prompt - cached)
    return Reply(sent, times[0], times[-1], prompt, computed, counts["completion_tokens"])


def stream(client, server, prompt, tokens):
    """When a new prompt was sent, when its first token came, and when its last did."""
    (reply,) = complete(client, server, prompt, tokens)
    is_whole = (reply.prompt_tokens, reply.reply_tokens) == (len(prompt), tokens)
    if not is_whole or reply.computed_tokens < len(prompt) - 1:
        sys.exit(f"{server.url} did other work than was asked for: {reply}")
    return reply.sent, reply.first, reply.last
