"""Claude Code, Codex and OpenCode, set up as docs/guides/agents.md says, with a scripted model."""

import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.scripted import serving_scripted
from tests.support.server import wait_for

pytestmark = pytest.mark.opt_in

GUIDE = (Path(__file__).parents[2] / "docs/guides/agents.md").read_text()
TASK, FOLLOW_UP = "Print the product of 6 and 7.", "Thank you, and goodbye."
SHELL = "expr 6000 + 42"


@pytest.fixture(scope="module", params=["qwen3_5_think", "qwen3"])
def server(request, talker, template_of):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("the agents reach outside unless only loopback is there: use make test-agents")
    with serving_scripted(talker, template_of(request.param), "--api-key", "KEY") as server:
        server.tagged = request.param != "qwen3"
        yield server


def setting(server, heading, language):
    """The first such block in that section of the guide."""
    block = re.search(rf"## {heading}\n.*?```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]
    return block.replace("http://127.0.0.1:8000", server.url).replace("MODEL_NAME", "m")


def claude_code(server, home):
    exports = dict(re.findall(r"(\w+)=(\S+)", setting(server, "Claude Code", "sh")))
    allowed = ["--allowedTools", "Bash(expr:*)"]
    turns = ["claude", "-p", TASK, *allowed], ["claude", "-p", FOLLOW_UP, "--continue", *allowed]
    return exports, turns, ("Bash", {"command": SHELL, "description": "Add"})


def codex(server, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(setting(server, "Codex", "toml"))
    start = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    turns = [*start, TASK], [*start, "resume", "--last", FOLLOW_UP]
    return {"WARMTURN_API_KEY": "KEY"}, turns, ("exec_command", {"cmd": SHELL})


def opencode(server, home):
    (home / "project/opencode.json").write_text(setting(server, "OpenCode", "json"))
    fetches = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    offline = {f"OPENCODE_DISABLE_{each}": "1" for each in fetches} | {"npm_config_offline": "true"}
    turns = ["opencode", "run", TASK], ["opencode", "run", "--continue", FOLLOW_UP]
    return offline, turns, ("bash", {"command": SHELL, "description": "Add"})


def rules(server, name, arguments):
    opening, written = "<think>\n", json.dumps({"name": name, "arguments": arguments})
    if server.tagged:
        tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        opening, written = "", f"<function={name}>\n{tags}</function>"
    replies = {
        r"\A(?!.*<tools>)": "A title",
        FOLLOW_UP: "Farewell.",
        "<tool_response>.*6042": "The shell has spoken.",
        "": f"<tool_call>\n{written}\n</tool_call>",
    }
    return {when: f"{opening}Let me see.\n</think>\n\n{say}" for when, say in replies.items()}


@pytest.mark.parametrize("agent", [claude_code, codex, opencode])
def test_tool_loop_and_second_turn(server, agent, tmp_path):
    def get(path):
        return httpx.get(server.url + path, headers={"x-api-key": "KEY"}, timeout=120).json()

    project = tmp_path / "project"
    project.mkdir()
    variables, turns, call = agent(server, tmp_path)
    assert shutil.which(turns[0][0])
    server.follow(rules(server, *call))
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
    for command, said in zip(turns, ["The shell has spoken.", "Farewell."], strict=True):
        options = {"cwd": project, "env": environment, "stdin": subprocess.DEVNULL, "timeout": 300}
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert said in done.stdout, done.stdout + done.stderr
        wait_for(lambda: not get("/cache")["pending_idle_work"])

    row = get("/dashboard/data")["rows"][0]
    assert row["name"]
    ended = [get(f"/explain/{bar['request_id']}")["turns"][0] for bar in row["bars"]]
    first, *later = (turn for turn in ended if turn["prompt_tokens"] > 3000)
    assert not any(turn["cache_report"]["diverged_at"] for turn in ended)
    assert len(later) == 2
    for turn in later:
        assert turn["cache_report"]["computed"].keys() == {"new"}
        assert turn["cache_report"]["reused"]["device"] >= first["prompt_tokens"] - 2
