import itertools
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

ROLES = ("user", "assistant")
ONE_BY_ONE = ("--concurrency", 1, "--conversations", 3, "--turns", 5)


@pytest.fixture
def recording(tmp_path):
    """Two conversations of three turns."""
    lines = [
        [{"role": role, "content": f"{name} {role} {i}"} for i in range(3) for role in ROLES]
        for name in ("Ann", "Bob")
    ]
    (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "runs.jsonl"


@pytest.fixture
def tokenizing(mock):
    """With llama-server's routes."""
    mock.routes["/apply-template"] = lambda body: {"prompt": mock.render(body)}
    mock.routes["/tokenize"] = lambda body: {"tokens": list(body.get("content", "").encode())}
    return mock


def test_ideal_from_the_servers_tokenizer(tokenizing, figures, recording):
    found = figures(tokenizing.url, recording, "--concurrency", 1)
    assert found["ideal_basis"] == "tokenizer"
    assert found["ideal_prefill_tokens"] == found["prefill_tokens"] == sum(tokenizing.computed[1:])
    assert found["cross_turn_hit_rate"] == 1
    assert found["idle_prefill_tokens"] is None


def test_ideal_from_lengths_is_near_and_is_called_an_estimate(mock, figures, bench):
    found = figures(mock.url, *ONE_BY_ONE)
    assert found["ideal_basis"] == "lengths"
    assert found["ideal_prefill_tokens"] == pytest.approx(sum(mock.computed[1:]), rel=0.05)
    assert "an estimate" in bench(mock.url, *ONE_BY_ONE)[1]


def test_tokenizer_that_disagrees_with_the_usage_is_not_believed(mock, figures, recording):
    mock.routes["/tokenize"] = lambda body: {"tokens": [1, 2, 3]}
    assert figures(mock.url, recording)["ideal_basis"] == "lengths"


def test_unreported_hits_are_unknown(mock, figures, bench, recording):
    mock.report = lambda cached: None
    found = figures(mock.url, recording)
    assert found["cross_turn_hit_rate"] is found["prefill_tokens"] is found["cached_tokens"] is None
    assert "unknown" in bench(mock.url, recording)[1]


def test_hits_left_out_only_when_zero_are_known(tokenizing, figures, recording):
    tokenizing.report = lambda cached: (
        {"cached_tokens": cached // 32 * 32} if cached >= 32 else None
    )
    found = figures(tokenizing.url, recording, "--concurrency", 1)
    assert 0 < found["cross_turn_hit_rate"] < 1 < found["prefill_over_ideal"]


def test_request_on_a_connection_that_the_server_closed_is_sent_again(mock, figures, recording):
    mock.hangs_up = itertools.cycle([True, False]).__next__
    found = figures(mock.url, recording, "--concurrency", 1)
    assert (found["turns"], found["failed_turns"]) == (6, 0)


def test_server_that_hangs_up_twice_fails_the_turn(mock, figures, recording):
    mock.hangs_up = lambda: bool(mock.bodies)
    assert figures(mock.url, recording, status=1)["failed_turns"] == 2


def test_servers_own_work_is_counted(tokenizing, figures, recording):
    def cache(_):
        count = len(tokenizing.bodies)
        return {
            "counters": {"idle_prefill_tokens": 10 * count, "recomputed_after_preemption": count}
        }

    events, report = tokenizing.events, {"cache_report": {"rebuilt_tokens": 100}}
    tokenizing.events = lambda body: [*events(body), report]
    tokenizing.routes["/cache"] = cache
    found = figures(tokenizing.url, recording, "--concurrency", 1)
    assert found["idle_prefill_tokens"] == 60
    assert found["prefill_tokens"] == found["ideal_prefill_tokens"] + 6 + 600


def test_strict_server_gets_only_standard_fields_and_those_asked_for(mock, figures, recording):
    mock.refuse = lambda body: "return_token_ids" in body and "unknown field"
    extra = '{"max_tokens": null, "max_completion_tokens": 5}'
    assert figures(mock.url + "/v1/", recording, "--extra-body", extra)["turns"] == 6
    standard = {"model", "messages", "temperature", "stream", "stream_options"}
    assert mock.bodies[-1].keys() == standard | {"max_completion_tokens"}
    assert mock.bodies[-1]["model"] == "first"


def test_conversations_run_at_once(mock, figures, recording):
    both = threading.Barrier(2, timeout=60)
    mock.refuse = lambda body: len(body["messages"]) > 1 and both.wait() < 0
    assert figures(mock.url, recording, "--concurrency", 2)["turns"] == 6


def test_each_conversation_of_each_run_has_its_own_id(mock, figures, recording):
    figures(mock.url, recording)
    figures(mock.url, recording)
    del mock.by_conversation[None]  # the trial requests
    openings = [[turn[0]["content"] for turn in each] for each in mock.by_conversation.values()]
    assert sorted(openings) == [["Ann user 0"] * 3] * 2 + [["Bob user 0"] * 3] * 2


def test_failure_is_counted_and_shown_and_ends_its_conversation(mock, figures, bench, recording):
    mock.refuse = lambda body: body["messages"][-1]["content"] == "Ann user 1" and "too [/long]"
    found = figures(mock.url, recording, status=1)
    assert (found["turns"], found["failed_turns"], found["unsent_turns"]) == (4, 1, 1)
    assert found["errors"] == {"HTTP 400: too [/long]": 1}
    _, table, progress = bench(mock.url, recording)
    assert "HTTP 400: too [/long]" in table
    assert "5 of 6 turns, 1 failed" in progress


def test_every_turn_failing_still_gives_a_table(mock, bench, recording):
    mock.refuse = lambda body: bool(mock.bodies) and "busy"
    status, table, _ = bench(mock.url, recording)
    assert status == 1
    assert "0 done, 2 failed, 4 not sent" in table


def test_silent_server_times_out(mock, bench):
    ended = threading.Event()
    mock.events = lambda body: [] if ended.wait() else None
    status, _, errors = bench(mock.url, "--timeout", 0.05)
    ended.set()
    assert status == 2
    assert "no whole reply within 0.05 s" in errors


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ([], "cannot reach"),
        (["--url", "localhost:8000"], "--url"),
        (["--url", "http://127.0.0.1:99999"], "--url"),
        (["--concurrency", "0"], "--concurrency"),
        (["--pause-scale", "nan"], "--pause-scale"),
        (["--timeout", "0"], "--timeout"),
        (["--api-key", "clé"], "--api-key"),
        (["--extra-body", "{a: 1}"], "--extra-body"),
        (["--extra-body", "[]"], "--extra-body"),
        (["--extra-body", '{"stream": false}'], "stream"),
        (["no/such/file"], "no/such/file"),
    ],
)
def test_usage_error_is_one_line(options, named, bench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, output, errors = bench(f"http://127.0.0.1:{closed.getsockname()[1]}", *options)
    assert (status, output) == (2, "")
    (line,) = errors.splitlines()
    assert named in line


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_proxy_in_the_environment_is_used_unless_the_host_is_exempt(
    mock, bench, monkeypatch, variable
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv(variable, mock.url.removeprefix("http://"))
        mock.routes[f"{url}/v1/models"] = lambda _: {"data": []}  # A proxy is sent the whole URL.
        assert "lists no model" in bench(url)[2]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert f"cannot reach {url}: Connection refused\n" in bench(url)[2]


def test_key_is_sent_and_a_password_in_the_url_takes_its_place(mock, bench):
    bench(mock.url, *ONE_BY_ONE, "--api-key", "key")
    assert set(mock.credentials) == {"Bearer key"}
    mock.credentials.clear()
    bench(mock.url.replace("//", "//a:b@"), *ONE_BY_ONE, "--api-key", "key")
    assert set(mock.credentials) == {"Basic YTpi"}


def test_it_never_loads_torch(mock):
    command = [sys.executable, "-X", "importtime", "-m", "warmturn", "bench", "--url", mock.url]
    options = ["--conversations", "1", "--turns", "1", "--pause-scale", "0"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "aiohttp" in imported
    assert "torch" not in imported
