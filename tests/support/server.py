"""A real `warmturn` process on loopback."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

from tests.support.forking import Forked

COMMAND = [sys.executable, "-m", "warmturn"]


def wait_for(condition, timeout_s=120, pause_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause_s)
    return result


@dataclass
class Server:
    url: str
    log: Path
    process: subprocess.Popen | Forked

    def client(self, api_key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def post(self, path, **body):
        return httpx.post(self.url + path, json=body, timeout=120)

    def status(self):
        return httpx.get(f"{self.url}/cache", timeout=120).json()


def serving(model, *options, command=None, module="warmturn.cli", **popen):
    """A server that is forked from a warm process, and runs `module`'s `main`.

    With a `command` or any option of `Popen`, it is a new interpreter. That takes seconds longer,
    and is for tests of how a process starts or ends: pass `command=COMMAND`.
    """
    arguments = ["serve", model, "--port", "0", "--served-model-name", "m", *options]
    if command or popen:
        return running([*(command or COMMAND), *arguments], **popen)
    return _watching(lambda file: Forked(module, list(map(str, arguments)), Path(file.name)))


def routing(*options, **popen):
    return running([*COMMAND, "route", "--port", "0", *options], is_healthy=False, **popen)


def running(command, is_healthy=True, **popen):
    def start(file):
        return subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **popen)

    return _watching(start, is_healthy)


@contextmanager
def _watching(start, is_healthy=True):
    with tempfile.NamedTemporaryFile() as file, start(file) as process:
        log = Path(file.name)

        def ready():
            assert process.poll() is None, log.read_text()
            return re.search(r'Ready on ([^\s"]+)["\n]', log.read_text())

        try:
            server = Server(wait_for(ready, timeout_s=600)[1], log, process)
            status = httpx.get(f"{server.url}/health", timeout=120).status_code
            assert status == 200 or not is_healthy
            yield server
        finally:
            process.terminate()
        assert "Traceback" not in log.read_text()
