"""Starts servers on loopback, and times requests to them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx

_OUTPUT = ("text", "token_ids", "finish_reason")  # a keep-alive has none of these
_ISOLATED = "BENCHMARK_ISOLATED"


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_s: float


@contextmanager
def started(command, log_path, variables=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | (variables or {})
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


def stream(client, server, prompt, tokens):
    """When the request was sent, when its first token came, and when its last did."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    sent, first, usage = time.perf_counter(), None, None
    with client.stream("POST", f"{server.url}/v1/completions", json=body, timeout=None) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                now, event = time.perf_counter(), json.loads(line.removeprefix("data: "))
                usage = event.get("usage") or usage
                if any(choice.get(key) for choice in event["choices"] for key in _OUTPUT):
                    first, last = first or now, now
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens) or cached > 1:
        sys.exit(f"{server.url} did other work than was asked for: {usage}")
    return sent, first, last
