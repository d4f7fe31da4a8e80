"""Follows docs/getting-started.md, and compares what each step prints with the page."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.server import COMMAND, serving

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/getting-started.md").read_text()
PROGRAMS = {"python": [sys.executable], "warmturn": COMMAND}


def serve_arguments(make_command):
    """The model and the options that a `make serve` passes to `warmturn serve`."""
    dry_run = [*shlex.split(make_command), "--dry-run", "--old-file=.venv/installed"]
    # Without this, the ARGS of an enclosing `make test` would reach the inner make.
    environment = {"PATH": os.environ["PATH"]}
    printed = subprocess.check_output(dry_run, cwd=ROOT, env=environment, text=True)
    return shlex.split(re.search(r"warmturn serve (.*)", printed)[1])


def without_ids(text):
    """The page wraps lines as a terminal does, and a response's id is random."""
    return re.sub(r"chatcmpl-\w+", "ID", text).split()


@pytest.mark.slow
def test_each_step_prints_what_the_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    steps = re.findall(r"```sh\n([^`]*)```\n(?:```text\n([^`]*)```)?", PAGE)
    compared = 0
    with ExitStack() as running:
        for command, expected in steps:
            if command.startswith("make serve"):
                running.close()
                server = running.enter_context(serving(*serve_arguments(command)))
                Path("agent.py").write_text(agent.replace("http://127.0.0.1:8000", server.url))
                monkeypatch.setenv("WARMTURN_URL", server.url)
            elif expected:
                program, *arguments = shlex.split(command)
                printed = subprocess.check_output([*PROGRAMS[program], *arguments], text=True)
                assert without_ids(printed) == without_ids(expected), command
                compared += 1
    assert compared == PAGE.count("```text") > 0
