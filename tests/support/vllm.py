"""A real vLLM on loopback, with the connector. Its Python is named by `--vllm`."""

import os
import re
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import vllm_server
from tests.support.namespace import require_isolation
from tests.support.server import wait_for
from tests.support.stores import free_port

VARIABLES = vllm_server.variables(threads=2) | {"VLLM_SERVER_DEV_MODE": "1"}  # for resets


@dataclass
class Answer:
    tokens: list[int]
    logprobs: list[float]
    cached: int
    report: dict


@dataclass
class Vllm:
    url: str
    log: Path

    @property
    def release(self):
        version = httpx.get(f"{self.url}/version").json()["version"]
        return tuple(map(int, re.findall(r"\d+", version)[:2]))

    def body(self, prompt, tokens, **fields):
        greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        return {"prompt": prompt, "max_tokens": tokens, **greedy, **fields}

    def ask(self, prompt, tokens=8, **fields):
        body = self.body(prompt, tokens, **fields)
        response = httpx.post(f"{self.url}/v1/completions", json=body, timeout=300)
        assert response.status_code == 200, response.text + self.log.read_text()[-6000:]
        reply = response.json()
        choice, details = reply["choices"][0], reply["usage"]["prompt_tokens_details"] or {}
        return Answer(
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            details.get("cached_tokens", 0),
            (reply.get("kv_transfer_params") or {}).get("cache_report"),
        )

    def metric(self, name, **labels):
        text, totals = httpx.get(f"{self.url}/metrics", timeout=60).text, Counter()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if labels.items() <= sample.labels.items():
                    totals[sample.name] += sample.value
        return totals.get(name)

    def reset(self, external=False):
        """vLLM refuses while any block is pinned, so this also shows that none has leaked."""
        url = f"{self.url}/reset_prefix_cache?reset_external={external}"
        wait_for(lambda: httpx.post(url, timeout=60).json()["success"])
        wait_for(lambda: not self.metric("warmturn:pending_stores"))


@contextmanager
def serving(command, log, **variables):
    require_isolation("vLLM")
    port = free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | VARIABLES | variables
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process,
    ):
        server, children = Vllm(f"http://127.0.0.1:{port}", log), []

        def is_ready():
            assert process.poll() is None, log.read_text()[-8000:]
            with suppress(httpx.TransportError):
                return httpx.get(f"{server.url}/health").status_code == 200
            return False

        try:
            wait_for(is_ready, timeout_s=600, pause_s=0.5)
            children = psutil.Process(process.pid).children(recursive=True)
            yield server
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()
            for child in psutil.wait_procs(children, timeout=30)[1]:
                child.kill()
