"""A server of another make, with a cache of characters in blocks. Four characters are a token."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os.path import commonprefix

BLOCK = 16


class Other(ThreadingHTTPServer):
    def __init__(self, host="127.0.0.1", port=0):
        super().__init__((host, port), Handler)
        self.url = "http://{}:{}".format(*self.server_address)
        self.prompts, self.received, self.health = [""], [], 200
        self.reports, self.behave = True, None
        self.pages = {}  # that it answers a GET with, by path
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def serve_model(self, name, **card):
        self.pages["/v1/models"] = {"data": [{"id": name, **card}]}
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass

    def complete(self, body):
        prompt = json.dumps([body.get("tools"), *body.get("messages", ())])[:-1]
        shared = max(len(commonprefix([prompt, each])) for each in self.prompts)
        self.prompts.append(prompt)
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": 1}
        if self.reports:
            usage["prompt_tokens_details"] = {"cached_tokens": shared // 4 // BLOCK * BLOCK}
        choice = {"message": {"content": "Yes."}, "finish_reason": "stop"}
        return {
            "id": f"{self.server_port}-{len(self.received)}",
            "choices": [choice],
            "usage": usage,
        }


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path in self.server.pages:
            self.answer(self.server.pages[self.path])
            return
        self.answer({}, self.server.health if self.path == "/health" else 404)

    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.append((self.path, self.headers, data))
        with suppress(OSError):
            if self.server.behave:
                self.close_connection = True
                self.server.behave(self)
            else:
                self.answer(self.server.complete(json.loads(data)))

    def answer(self, body, status=200):
        self.send_response(status)
        self.send_header("content-length", len(data := json.dumps(body).encode()))
        self.send_header("x-own", "kept")
        self.end_headers()
        self.wfile.write(data)

    def begin_stream(self):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *arguments):
        pass
