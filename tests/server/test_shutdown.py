"""SIGTERM: running replies may finish, and the rest end with their API's error."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support.server import routing, serving, wait_for
from tests.support.stores import free_port
from tests.support.talk import user

SMALL = ("--device", "cpu", "--threads", "1", "--device-cache", "256MiB")
ENDLESS = {"ignore_eos": True, "max_tokens": 60_000}
BODIES = {
    "chat/completions": ENDLESS | {"messages": [user("Hi")]},
    "completions": ENDLESS | {"prompt": "Hi"},
    "messages": ENDLESS | {"messages": [user("Hi")]},
    "responses": ENDLESS | {"input": "Hi"},
}

# Runs the command, and keeps the process for three seconds after Python has been finalised.
LINGERING = """
import ctypes
from warmturn.cli import main
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.sleep, ctypes.c_void_p(3), None)  # C calls sleep(3) at exit.
main()
"""

# Runs the command, which gets a SIGTERM just as it begins to close its engine.
SIGNALLED_WHILE_CLOSING = """
import signal
from warmturn.cli import main
from warmturn.engine.loop import EngineLoop
close = EngineLoop.close
EngineLoop.close = lambda self: (signal.raise_signal(signal.SIGTERM), close(self), print("Closed"))
main()
"""


@pytest.fixture
def start(talker):
    """Gives the server, and what is in front: that or a router. The options are the latter's."""
    with ExitStack() as stack:

        def start(front, *options):
            if front == "server":
                return [stack.enter_context(serving(talker, *SMALL, *options))] * 2
            server = stack.enter_context(serving(talker, *SMALL))
            return server, stack.enter_context(routing("--replica", server.url, *options))

        yield start


def ask(front, path, body):
    return httpx.post(f"{front.url}/v1/{path}", json=body, timeout=120)


def is_closed(server):
    try:
        httpx.get(f"{server.url}/health")
    except httpx.TransportError:
        return True
    return False


@pytest.mark.parametrize("front", ["server", "router"])
def test_replies_that_outlast_the_timeout_end_with_their_apis_error(start, front):
    server, front = start(front, "--shutdown-timeout", "0.3")
    address = httpx.URL(front.url)
    with ThreadPoolExecutor(8) as threads, socket.socket() as half_sent:
        half_sent.connect((address.host, address.port))
        half_sent.sendall(b"POST /v1/messages HTTP/1.1\r\ncontent-length: 9\r\n\r\n{")
        replies = {
            (path, stream): threads.submit(ask, front, path, body | {"stream": stream})
            for path, body in BODIES.items()
            for stream in (False, True)
        }
        wait_for(lambda: server.status()["running"] == 8)
        front.process.terminate()
        assert half_sent.recv(100).startswith(b"HTTP/1.1 503")
    for (path, stream), reply in replies.items():
        response = reply.result()
        assert response.status_code == (200 if stream else 503)
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
        last = [json.loads(line) for line in lines][-1] if stream else response.json()
        if (path, stream) == ("responses", True):
            assert last["type"] == "response.failed"
            last = last["response"]
        assert last["error"]["message"] == "the server is shutting down"
        assert (last["error"].get("type") == "overloaded_error") == (path == "messages")
    assert front.process.wait(60) == 0
    assert "ERROR" not in front.log.read_text()


@pytest.mark.parametrize("front", ["server", "router"])
def test_running_reply_finishes_while_new_ones_are_refused(start, front):
    server, front = start(front)
    with ThreadPoolExecutor(1) as threads:
        body = BODIES["completions"] | {"max_tokens": 1500}
        reply = threads.submit(ask, front, "completions", body)
        wait_for(lambda: server.status()["running"])
        front.process.terminate()
        wait_for(lambda: is_closed(front))
    assert reply.result().json()["usage"]["completion_tokens"] == 1500
    assert front.process.wait(60) == 0


def test_second_interrupt_ends_the_wait_even_for_a_client_that_does_not_read(start):
    server, _ = start("server", "--shutdown-timeout", "3600")
    body = BODIES["completions"] | {"stream": True, "n": 32, "logprobs": 20}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body):
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: is_closed(server))
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)


@pytest.mark.slow
def test_thread_that_wakes_after_python_has_ended_does_not_crash_it(folder_of, tmp_path):
    """The thread that answers 503 has a timer that is due two seconds after the model loads."""
    live, replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    events = {"enable_kv_cache_events": True, "endpoint": live, "replay_endpoint": replay}
    options = [*SMALL, "--disk-dir", tmp_path, "--kv-events-config", json.dumps(events)]
    with serving(folder_of("llama"), *options, command=[sys.executable, "-c", LINGERING]) as server:
        server.process.terminate()
        assert server.process.wait(120) == 0


@pytest.mark.slow
def test_second_sigterm_lets_the_engine_close(folder_of):
    command = [sys.executable, "-c", SIGNALLED_WHILE_CLOSING]
    with serving(folder_of("llama"), *SMALL, command=command) as server:
        server.process.terminate()
        assert server.process.wait(120) == 0
        assert "Closed" in server.log.read_text()


def test_signal_is_not_lost_in_an_import_that_swallows_exceptions(tmp_path):
    (tmp_path / "swallowing.py").write_text(
        "import contextlib, signal\n"
        "with contextlib.suppress(BaseException): signal.raise_signal(signal.SIGTERM)\n"
    )
    program = (
        "import time; from warmturn.server.listener import exit_on_sigterm; exit_on_sigterm(); "
        "import swallowing; time.sleep(60); raise SystemExit('it went on')"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


def test_server_whose_engine_has_failed_answers_and_exits_for_its_supervisor(talker):
    with serving(talker, *SMALL, module="tests.support.failing") as server:
        assert ask(server, "completions", {"prompt": "Hi"}).status_code == 500
        assert server.process.wait(120) == 1
        assert "RuntimeError: planted" in server.log.read_text()
        server.log.write_text("")  # That traceback is the only one that a test may leave.
