"""The socket and the process around the routes."""

import gc
import logging
import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from warmturn.errors import SetupError

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 5
_KEEP_ALIVE_S = 300  # longer than clients keep theirs, so that they are the ones to close


def bind(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a port in use is refused at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host}:{port}: {error}") from error
    return listener


def run(app: FastAPI, listener: socket.socket, grace_s: int = _SHUTDOWN_GRACE_S) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # another server took the port while the model loaded
        raise SetupError(f"cannot listen on {host}:{port}: {error}") from error
    config = uvicorn.Config(
        app,
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=grace_s,
    )
    gc.freeze()  # a full collection would stall a step to walk all of torch's objects
    log.info("Ready on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    # uvicorn raises the signal again once it has stopped, which must leave time to flush stores.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.Server(config).run([listener])
