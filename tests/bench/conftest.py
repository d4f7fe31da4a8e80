import json
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os.path import commonprefix

import pytest

from warmturn.cli import main

REPLY = "Understood."


def render(body):
    return "".join(f"<{m['role']}>{m['content']}</>" for m in body["messages"]) + "<assistant>"


class Mock(ThreadingHTTPServer):
    """Another maker's server. A byte is a token, and its cache is infinite and exact."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.held, self.computed = [], [b""], []
        self.credentials = []
        self.by_conversation = defaultdict(list)
        self.routes = {"/v1/models": lambda _: {"data": [{"id": "first"}, {"id": "second"}]}}
        self.refuse = lambda body: None
        self.hangs_up = lambda: False
        self.report = lambda cached: {"cached_tokens": cached}

    def handle_error(self, *where):
        if not isinstance(sys.exception(), ConnectionError):  # a client that timed out has left
            super().handle_error(*where)

    def events(self, body):
        prompt = render(body).encode()
        cached = max(len(commonprefix([prompt[:-1], each])) for each in self.held)
        self.held.append(prompt + REPLY[:-1].encode())
        self.bodies.append(body)
        self.computed.append(len(prompt) - cached)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(REPLY)}
        yield {"choices": [{"delta": {"content": REPLY}, "finish_reason": "stop"}]}
        yield {"choices": [], "usage": usage | {"prompt_tokens_details": self.report(cached)}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        mock = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        mock.credentials.append(self.headers["authorization"])
        if self.path in mock.routes:
            self.answer(200, json.dumps(mock.routes[self.path](body)))
        elif self.path != "/v1/chat/completions":
            self.answer(404, "Not here")
        elif mock.hangs_up():
            self.close_connection = True
        elif message := mock.refuse(body):
            self.answer(400, json.dumps({"error": {"message": message}}))
        else:
            mock.by_conversation[self.headers["x-session-affinity"]].append(body["messages"])
            self.answer(200, "".join(f"data: {json.dumps(e)}\n\n" for e in mock.events(body)))

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.render = render
        yield server
        server.shutdown()


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command with no pauses, and gives its status, its output and its errors."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("WARMTURN_PAUSE_SCALE", "0")
    monkeypatch.setenv("WARMTURN_SYSTEM_WORDS", "40")
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)

    def bench(url, *options):
        monkeypatch.setattr(sys, "argv", ["warmturn", "bench", "--url", url, *map(str, options)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return bench


@pytest.fixture
def figures(bench):
    def figures(url, *options, status=0):
        code, output, errors = bench(url, "--json", *options)
        assert code == status, errors
        return json.loads(output)

    return figures
