"""Calls LMCache's server over ZeroMQ, for `remote/lmcache.py`, in the protocol of 0.5.7.

LMCache's own client would bring its pins of numpy and others, and several CUDA packages.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import zmq
from msgspec import msgpack

Call = tuple[Any, ...]  # The operation's name, and then its arguments.

_CALLS_IN_FLIGHT = 128  # The server serves its clients' calls in turn, so others wait behind these.
_ERROR = "__lmcache_rpc_error__"


class Connection:
    """One thread's connection. It is never mended, so its owner knows when the server may have
    restarted. After any exception it must be closed, as replies may still be on their way."""

    def __init__(self, host: str, port: int):
        self._address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, -1)
        self._socket.setsockopt(zmq.IPV6, ":" in host)
        self._ends = self._socket.get_monitor_socket(zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED)
        self._poller = zmq.Poller()
        for each in (self._socket, self._ends):
            self._poller.register(each, zmq.POLLIN)
        self.close = weakref.finalize(self, _close, self._socket, self._ends)
        self.close.atexit = False  # Its thread may be using it then.
        self._socket.connect(f"tcp://{self._address}")

    @property
    def is_lost(self) -> bool:
        return bool(self._ends.poll(0))

    def call(self, calls: Sequence[Call], timeout_s: float) -> list[Any]:
        """Returns each call's reply. The server may run them in any order, and sends no reply to a
        call that fails there. `timeout_s` is the longest wait for the next reply."""
        replies: dict[int, Any] = {}
        sent = 0
        while len(replies) < len(calls):
            try:
                while sent < min(len(calls), len(replies) + _CALLS_IN_FLIGHT):
                    frames = list(map(msgpack.encode, (sent, *calls[sent])))
                    self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
                    sent += 1
            except zmq.Again:
                raise ConnectionError(f"cannot reach LMCache at {self._address}") from None
            index, reply = self._receive(timeout_s)
            replies[index] = reply
        return [replies[index] for index in range(len(calls))]

    def _receive(self, timeout_s: float) -> tuple[int, Any]:
        ready = dict(self._poller.poll(round(1000 * timeout_s)))
        if self._ends in ready:
            raise ConnectionError(f"cannot reach LMCache at {self._address}")
        if not ready:
            raise ConnectionError(
                f"LMCache at {self._address} did not answer; if it is up, see that it is "
                "release 0.5.7 with --transport zmq"
            )
        index, operation, *reply = map(msgpack.decode, self._socket.recv_multipart())
        if operation == _ERROR:
            raise ConnectionError(
                f"LMCache refused {reply[0]['operation']}: "
                "start it with --supported-transfer-mode auto"
            )
        return index, reply[0] if reply else None


def _close(socket: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]") -> None:
    """In another order, ZeroMQ's thread could wait for ever to report an event."""
    socket.disable_monitor()
    monitor.close(0)
    socket.close()
