"""Starts servers on loopback, and times requests to them."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_s: float


@contextmanager
def started(command, log_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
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


def warmturn(model, *options):
    return [sys.executable, "-m", "warmturn", "serve", model, "--device", "cpu", *options]


def stream(client, server, prompt, tokens):
    """When the request was sent, when its first token came, and when its last did."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    sent, first, events = time.perf_counter(), None, []
    with client.stream("POST", f"{server.url}/v1/completions", json=body, timeout=None) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                last = time.perf_counter()
                first = first or last
                events.append(line)
    usage = json.loads(events[-1].removeprefix("data: "))["usage"]
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens) or cached > 1:
        sys.exit(f"{server.url} did other work than was asked for: {usage}")
    return sent, first, last
