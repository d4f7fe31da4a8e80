"""The log's line for each request, request ids, and what a server says while it starts."""

import json
import logging
import re
import socket
import subprocess
import threading
from contextlib import suppress
from importlib.metadata import version

import httpx
import pytest

from tests.support.server import COMMAND, serving, wait_for
from warmturn.engine import progress
from warmturn.server import listener, loading
from warmturn.server.errors import error_response
from warmturn.server.loading import answering_503

SECRET = "the launch code is swordfish"
HELLO = [{"role": "user", "content": SECRET}]


@pytest.fixture(scope="module")
def text(folder_of):
    with serving(folder_of("llama"), "--served-model-name", "other") as server:
        yield server


@pytest.fixture(scope="module")
def structured(folder_of):
    options = ["--log-format", "json", "--log-level", "DEBUG", "--served-model-name", "*"]
    with serving(folder_of("llama"), *options, "--metrics-key", "scraper") as server:
        yield server


def line_with(server, word):
    def found():
        return [line for line in server.log.read_text().splitlines() if word in line]

    (line,) = wait_for(found)
    return line


def post(server, name, path="/v1/chat/completions", **body):
    body = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True} | body
    return httpx.post(server.url + path, json=body, headers={"x-request-id": name}, timeout=120)


def test_first_line_has_the_version_and_the_dashboard(text):
    first = text.log.read_text().splitlines()[0]
    assert f"warmturn {version('warmturn')}" in first
    assert httpx.get(first.split()[-1]).headers["content-type"].startswith("text/html")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_line_has_the_ids_the_tokens_and_the_times(structured, path, stream):
    name = f"mine{path}{stream}"
    first = post(structured, "first", cache_salt=name).json()["usage"]["prompt_tokens"]
    response = post(structured, name, path, stream=stream, cache_salt=name)
    line = json.loads(line_with(structured, name))
    assert response.headers["x-request-id"] == line["client_request_id"] == name
    assert response.headers["request-id"] == line["id"]
    assert line["id"] in response.text
    assert (line["level"], line["path"], line["status"]) == ("info", path, 200)
    assert (line["prompt_tokens"], line["output_tokens"]) == (first, 3)
    assert (line["reused"], line["computed"]) == ({"device": first - 1}, {"last_token": 1})
    assert line["queue_ms"] <= line["first_token_ms"] <= line["total_ms"]


def test_text_line_has_the_cause_of_a_miss(text):
    reply = text.post("/v1/chat/completions", messages=HELLO, max_tokens=1, cache_salt="cold")
    assert reply.headers["x-request-id"] == reply.json()["id"]
    tokens = reply.json()["usage"]["prompt_tokens"]
    line = line_with(text, reply.json()["id"])
    assert re.match(r"\S+ \S+ INFO +POST /v1/chat/completions 200 id=chatcmpl", line)
    assert f" reused=0 computed=new:{tokens} " in line


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"messages": HELLO, "tool_choice": SECRET}, 400, "unsupported_parameter"),
        ({"model": SECRET}, 404, "model_not_found"),
        ({"path": "/v1/embeddings"}, 404, "not_found"),
    ],
)
def test_error_is_logged_without_its_text(text, body, status, code):
    assert post(text, f"bad-{code}", **body).headers["x-request-id"] == f"bad-{code}"
    assert re.search(f"WARNING .* {status} .* error={code}", line_with(text, f"bad-{code}"))
    assert "swordfish" not in text.log.read_text()


def test_refusal_by_a_guard_is_logged_with_an_id(text):
    response = httpx.get(f"{text.url}/v1/models", headers={"origin": "https://elsewhere.example"})
    assert " 403 " in line_with(text, response.headers["x-request-id"])


def test_clients_text_cannot_forge_a_line_or_a_field(text):
    name = 'é" status=200 x'.encode()
    response = httpx.get(f"{text.url}/a%0Aforged%1B[2J?key=hidden", headers={"x-request-id": name})
    assert (b"x-request-id", name) in response.headers.raw
    line = line_with(text, "forged")
    assert r'GET "/a\nforged\u001b[2J" 404' in line
    assert r'client_request_id="\u00e9\" status=200 x"' in line
    assert "hidden" not in line


@pytest.mark.parametrize(("stream", "status"), [(False, 499), (True, 200)])
def test_client_that_hangs_up_is_logged(structured, stream, status):
    body = {"prompt": "a", "max_tokens": 1000, "n": 16, "ignore_eos": True, "stream": stream}
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nx-request-id: gone{stream}\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(structured.url).port)) as connection:
        connection.sendall(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
        wait_for(lambda: structured.status()["running"], pause_s=0)
    line = json.loads(line_with(structured, f"gone{stream}"))
    assert (line["status"], line["error"], line["level"]) == (status, "cancelled", "info")


def test_polls_are_logged_only_at_debug(text, structured):
    for server in (text, structured):
        assert httpx.head(f"{server.url}/health", headers={"x-request-id": "probe"}).is_success
        post(server, "after-it")
        line_with(server, "after-it")
    assert "probe" not in text.log.read_text()
    assert json.loads(line_with(structured, "probe"))["level"] == "debug"


def test_every_line_of_a_json_log_is_json(structured):
    lines = structured.log.read_text().splitlines()
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in lines)


def test_model_answers_to_each_of_its_names(text, structured):
    assert [each.id for each in text.client().models.list()] == ["m", "other"]
    assert post(text, "a", model="other").json()["model"] == "m"
    assert "--served-model-name '*'" in post(text, "a", model="gpt-4o").json()["error"]["message"]
    assert post(structured, "a", model="gpt-4o").json()["model"] == "m"
    assert [each.id for each in structured.client().models.list()] == ["m"]
    assert structured.client().models.retrieve("gpt-4o").id == "gpt-4o"


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("POST", "/v1/embeddings", 404, "does not serve embeddings"),
        ("POST", "/v1/audio/speech", 404, "does not serve audio"),
        ("POST", "/api/chat", 404, "Ollama"),
        ("POST", "/chat/completions", 404, "the route is /v1/chat/completions"),
        ("POST", "/v1/v1/messages", 404, "the route is /v1/messages"),
        ("GET", "/v1/chat/completions", 405, "use POST"),
    ],
)
def test_route_that_is_not_served_says_so(text, method, path, status, words):
    response = httpx.request(method, text.url + path)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_health_is_503_from_the_first_line_until_the_server_is_ready(folder_of):
    command = [*COMMAND, "serve", folder_of("llama"), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[-1].removesuffix("/dashboard")
            statuses = []
            while 200 not in statuses:  # No connection may fail as one server takes over.
                statuses.append(httpx.head(f"{url}/health", timeout=120).status_code)
            assert set(statuses[:-1]) == {503}
        finally:
            process.terminate()


def test_every_route_answers_503_while_the_model_loads():
    with listener.bind("127.0.0.1", 0) as bound:
        port = bound.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        with answering_503(bound):
            assert httpx.head(f"{url}/health").status_code == 503
            assert "loading" in httpx.get(f"{url}/health").json()["error"]["message"]
            response = httpx.post(f"{url}/v1/messages", content=bytes(8 << 20))
            assert (response.status_code, response.json()["type"]) == (503, "error")
            assert response.headers["retry-after"]
        with socket.create_connection(("127.0.0.1", port)) as client:  # It is the next server's.
            bound.settimeout(60)
            with bound.accept()[0] as accepted:
                assert accepted.getpeername() == client.getsockname()


def test_request_that_began_during_the_load_gets_its_503_afterwards():
    with listener.bind("127.0.0.1", 0) as bound, socket.socket() as client:
        client.settimeout(120)
        with answering_503(bound):
            client.connect(bound.getsockname())
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n"
                b"Expect: 100-continue\r\n\r\n"
            )
            assert client.recv(100).startswith(b"HTTP/1.1 100")
        client.sendall(b"{}")
        assert client.recv(100).startswith(b"HTTP/1.1 503")


def test_connection_accepted_just_as_the_load_ends_gets_its_503(monkeypatch):
    is_held, may_go_on = threading.Event(), threading.Event()

    def hold_the_event_loop(*arguments):
        is_held.set()
        may_go_on.wait(120)
        return error_response(*arguments)

    monkeypatch.setattr(loading, "error_response", hold_the_event_loop)
    with listener.bind("127.0.0.1", 0) as bound, socket.socket() as first, socket.socket() as last:
        # A failed load leaves the block without waiting for the loop. Once it is let go, the loop
        # learns of the new connection and of the load's end in the same iteration.
        with suppress(MemoryError), answering_503(bound):
            for client in (first, last):
                client.settimeout(120)
                client.connect(bound.getsockname())
                client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert is_held.wait(120)
            raise MemoryError
        may_go_on.set()
        assert last.recv(100).startswith(b"HTTP/1.1 503")


def test_slow_step_logs_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "INTERVAL_S", 0.01)
    with caplog.at_level(logging.INFO), progress.logging_progress("Loading", lambda: 0.25):
        wait_for(lambda: caplog.messages)
    assert caplog.messages[0].startswith("Loading: 25% after")
