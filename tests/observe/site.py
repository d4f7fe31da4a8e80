"""The inspection routes on loopback without an engine, and turns to feed them."""

import base64
import socket
import threading
import time
from itertools import count

import httpx
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

from warmturn.cache.report import Divergence, Report
from warmturn.errors import RequestError
from warmturn.observe.journal import Viewer
from warmturn.observe.monitor import Monitor
from warmturn.observe.turn import Change, TurnRecord
from warmturn.server import inspection, scraping
from warmturn.server.access import Access

MIB = 1 << 20
_numbers = count()


def turn(reused=0, computed=None, at=None, **fields):
    reused = reused if isinstance(reused, dict) else {"device": reused}
    report = Report(reused, computed or {"new": 10}, diverged_at=at and Divergence(*at))
    defaults = {
        "request_id": f"chatcmpl-{next(_numbers)}",
        "conversation": 1,
        "name": None,
        "salt": None,
        "ended_at": time.time(),
        "outcome": "stop",
        "prompt_tokens": report.cached_tokens + sum(report.computed.values()),
        "output_tokens": 5,
        "report": report,
    }
    return TurnRecord(**defaults | fields)


def timestamped(tokens=9812, excerpts=None, **fields):
    """A turn whose system prompt has changed."""
    change = Change(kind="message", role="system", excerpts=excerpts)
    return turn(14, {"diverged": tokens}, at=(14, 0), change=change, **fields)


class Site:
    def __init__(self):
        self.monitor, self.key, self.fault = Monitor("m"), None, None
        device = {
            "capacity_bytes": 100 * MIB,
            "used_bytes": 60 * MIB,
            "pinned_bytes": 25 * MIB,
            "used_bytes_by_class": {"full": 30 * MIB, "window": 10 * MIB, "recurrent": 20 * MIB},
            "moved_bytes_by_class": {"full": 0, "window": 0, "recurrent": 7 * MIB},
        }
        counters = {"prefill_tokens": 52, "preemptions": 4, "idle_prefill_tokens": 9}
        counters |= {"rebuilt_tokens": 0, "prefetched_tokens": 0, "held_back_requests": 0}
        self.status = {
            "tiers": {"device": device},
            "running": 2,
            "waiting": 3,
            "counters": counters,
        }
        self.app = FastAPI(dependencies=[Depends(self._authorise)])
        self.app.include_router(
            inspection.routes(
                self.monitor.journal, lambda: [self.monitor.model_name], self.read_status, _Access()
            )
        )
        render = self.monitor.render_metrics
        self.app.include_router(scraping.routes(render, self.read_status, _Access()))
        self.app.add_exception_handler(RequestError, _error)
        self._port = 0

    def start(self):
        """On the same port as before, if any."""
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, ws="none"))
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()

    def stop(self, wait=True):
        self._server.should_exit = True
        if wait:
            self._thread.join()

    def record(self, *turns):
        for each in turns:
            self.monitor.record(each)

    def get(self, path, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return httpx.get(self.url + path, headers=headers, timeout=60)

    async def read_status(self):
        if self.fault:
            raise RequestError(self.fault, code="unavailable")
        return self.status

    def _authorise(self, request: Request):
        basic = base64.b64encode(f"me:{self.key}".encode()).decode()
        given = request.headers.get("authorization")
        if self.key and given not in (f"Bearer {self.key}", f"Basic {basic}"):
            raise HTTPException(401, headers={"www-authenticate": "Basic"})


class _Access(Access):
    """Salts are the headers' own values, so that a test can write them into its turns."""

    def viewer(self, request):
        if tenant := request.headers.get("x-tenant"):
            return Viewer(tenant, confined=True)
        return super().viewer(request)


def _error(request, error):
    body = {"error": {"message": str(error), "code": error.code}}
    return JSONResponse(body, 404 if error.code == "not_found" else 503)
