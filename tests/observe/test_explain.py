import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from fastapi import Response

from tests.observe.site import timestamped, turn
from tests.support.server import COMMAND
from warmturn.cli import app
from warmturn.errors import SetupError

HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b31m\r\n[bold]x[/nope]\u202e\ud800"
SPELLED_OUT = r"\x1b[2J\x1b]0;title\x07\x9b31m\r\n[bold]x[/nope]\u202e\ud800"


@pytest.fixture
def explain(site, capsys):
    def explain(*arguments, url=site.url):
        app(["explain", "--url", url, *arguments], standalone_mode=False)
        return capsys.readouterr().out

    return explain


def test_one_request_gets_its_cause_its_cost_and_the_remedy(site, explain):
    site.record(
        timestamped(request_id="a/b?c", name="bot", queue_s=0, first_token_s=4.2, total_s=5), turn()
    )
    head, *rest = explain("a/b?c").splitlines()
    assert head.startswith('a/b?c: conversation 1 "bot", ended at ')
    assert rest == [
        "9,826 prompt tokens, 14 reused from device, 9,812 computed",
        "Queued for 0 ms, first token after 4.2 s, 5 tokens in 5.0 s",
        "",
        "System prompt changed",
        "  message 0 (system) changed at token 14; 9,812 tokens recomputed; "
        "move what changes, such as a time or an id, to the end of the conversation",
    ]


def test_each_prompt_of_a_request_is_explained(site, explain):
    site.record(turn(0, {"new": 7}, request_id="r"), turn(0, {"evicted": 1}, request_id="r"))
    text = explain("r")
    assert "is new; 7 tokens computed\n" in text
    assert "; 1 token recomputed; add a --host-cache" in text


def test_queue_is_blamed_only_when_it_was_most_of_the_wait(site, explain):
    site.record(
        turn(request_id="queued", queue_s=8.0, first_token_s=9.0, total_s=60.0),
        turn(request_id="prefill", queue_s=2.0, first_token_s=9.0, total_s=60.0),
        turn(request_id="dropped", report=None, outcome="abort", queue_s=30.0, total_s=30.0),
    )
    blamed = [name for name in ("queued", "prefill", "dropped") if "behind other" in explain(name)]
    assert blamed == ["queued", "dropped"]
    assert "never started" in explain("dropped")


def test_without_an_id_the_costliest_causes_come_first(site, explain):
    assert explain() == "No request has ended yet.\n"
    site.record(turn())
    assert explain().splitlines()[1:] == [
        "Cross-turn hit rate: none yet, as the server knows of nothing it could have reused",
        "Hit rate: 0% of all prompt tokens",
        "No misses were found. The server can compare only the prompts sent since it started.",
    ]
    site.record(
        turn(99_999, {"evicted": 1}), timestamped(700, request_id="worst"), timestamped(600)
    )
    lines = explain().splitlines()
    assert lines[1].startswith("Cross-turn hit rate: 99.9% ")  # not rounded up to all
    assert lines.pop(2) == "Hit rate: 98.7% of all prompt tokens"
    assert lines[3] == "1. System prompt changed: 1,300 tokens in 2 turns"
    assert "worst" in lines[4]
    assert "; 700 tokens recomputed; " in lines[5]
    assert lines[7] == "2. Evicted: 1 token in 1 turn"


def test_json_is_the_routes_own(site, explain):
    site.record(timestamped(request_id="r", name=HOSTILE))
    for arguments, path in [([], "/explain"), (["r"], "/explain/r")]:
        text = explain("--json", *arguments, url=f"{site.url}/v1/")
        assert json.loads(text) == site.get(path).json()
        assert text.replace("\n", "").isprintable()


def test_client_text_cannot_drive_the_terminal(site, explain):
    site.record(timestamped(excerpts=(HOSTILE, "né 中"), request_id="r", name=HOSTILE))
    for text, places in [(explain("r"), 2), (explain("--last"), 2), (explain(), 1)]:
        assert text.count(SPELLED_OUT) == places
        assert "now: né 中\n" in text
    site.fault = HOSTILE[:-1]
    site.app.get("/broken/explain")(site.read_status)
    with pytest.raises(SetupError) as refusal:
        explain(url=f"{site.url}/broken")
    assert str(refusal.value).endswith("answered 503: " + SPELLED_OUT.removesuffix(r"\ud800"))


def test_excerpts_need_the_salt(site, explain):
    site.record(timestamped(excerpts=("at 77:00", "at 77:01"), salt="sél "))
    assert "77:01" not in explain()
    assert "    was: at 77:00\n    now: at 77:01\n" in explain("--cache-salt", "sél ")


def test_terminal_gets_wrapped_lines_with_whole_flags(site, explain, monkeypatch):
    site.record(turn(0, {"no_checkpoint": 900}))
    piped = explain()
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    wrapped = explain()
    assert max(map(len, wrapped.splitlines())) <= 40 < max(map(len, piped.splitlines()))
    assert wrapped.split() == piped.split()


def test_key(site, explain, monkeypatch):
    site.key = "right"
    with pytest.raises(SetupError, match="needs a key: give its --admin-key"):
        explain()
    with pytest.raises(SetupError, match="refused the key"):
        explain("--api-key", "wrong")
    with pytest.raises(SetupError, match="must be printable"):
        explain("--api-key", "right\n")
    assert "No request" in explain("--admin-key", "right")
    monkeypatch.setenv("WARMTURN_API_KEY", "for clients")
    monkeypatch.setenv("WARMTURN_ADMIN_KEY", "right")
    assert "No request" in explain()


def test_unknown_id(explain):
    with pytest.raises(SetupError, match="no request 'nope' is among the last 4,096"):
        explain("nope")


def test_unreachable_server(explain):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(SetupError, match=f"cannot reach {url}"):
            explain(url=url)


@pytest.mark.parametrize("url", ["", "127.0.0.1", "http://", "http://[", "http://127.0.0.1:port"])
def test_malformed_url(explain, url):
    with pytest.raises(SetupError, match="--url must look like"):
        explain(url=url)


def test_some_other_server(site, explain):
    site.app.get("/html/explain")(lambda: Response("<html>"))
    site.app.get("/json/explain")(lambda: {"status": "ok"})
    for prefix in ("html", "json", "nothing"):
        with pytest.raises(SetupError, match="a warmturn server"):
            explain("--json", url=f"{site.url}/{prefix}")


def test_command_needs_neither_torch_nor_a_unicode_terminal(site):
    site.record(turn(request_id="r", name="中"))
    command = [sys.executable, "-X", "importtime", "-m", "warmturn", "explain", "r"]
    variables = os.environ | {"WARMTURN_URL": site.url, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert r'"\u4e2d"' in done.stdout
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert imported & {"aiohttp", "torch", "transformers"} == {"aiohttp"}


def test_recent_turns_are_listed_searched_and_taken_last(site, explain):
    assert explain("--list") == explain("--last") == "No request has ended yet.\n"
    site.record(turn(request_id="a", name="Bot"), timestamped(request_id="b", name=HOSTILE))
    site.record(turn({"disk": 7}, request_id="c", client_request_id="own", outcome="abort"))
    assert [line.split("  ", 1)[1] for line in explain("--list", "-n", "2").splitlines()] == [
        f'b  conversation 1 "{SPELLED_OUT}": 9,826 prompt tokens, 14 reused from device, '
        "9,812 computed; System prompt changed",
        "c (X-Request-Id own)  conversation 1: 17 prompt tokens, 7 reused from disk, 10 computed; "
        "was cancelled",
    ]
    assert explain("--last") == explain("c") == explain("own")
    assert explain("--last", "--search", "bot") == explain("a")
    assert explain("--search", "nobody") == "No turn matches.\n"
    with pytest.raises(SetupError, match="give only one"):
        explain("a", "--last")


def test_one_of_a_routers_models(site, explain):
    site.record(turn(90, model="a"), turn(0, model="b"))
    assert "Hit rate: 90% " in explain("--model", "a")
    with pytest.raises(SetupError, match="'c' is not among the models"):
        explain("--model", "c")


def test_following_prints_each_turn_once_and_outlasts_the_server(site):
    site.record(turn(request_id="a", ended_at=5))
    command = [*COMMAND, "explain", "--follow", "--json", "--url", site.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["request_id"] == "a"
            site.stop()
            assert b"waiting for" in process.stderr.readline()
            site.record(turn(request_id="b", ended_at=5), turn(request_id="c", ended_at=4))
            site.start()
            assert [json.loads(process.stdout.readline())["request_id"] for _ in "bc"] == ["b", "c"]
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode) == ((b"", b""), 0)
