"""Redis behind a link that is slow, but never silent."""

import socket
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from tests.support.stores import RedisStore
from warmturn.offload.backends.remote import redis

PIECE_BYTES, PAUSE_S = 64 << 10, 0.004  # at most 16 MB/s


def relay(source, target):
    with suppress(OSError):
        while piece := source.recv(PIECE_BYTES):
            target.sendall(piece)
            time.sleep(PAUSE_S)


@pytest.fixture
def slow_store():
    """Its `url` is that of a relay for one connection."""
    store = RedisStore()
    store.start()
    listener, opened = socket.create_server(("127.0.0.1", 0)), []
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, PIECE_BYTES)
    store.url = store.url.replace(f":{store.port}", f":{listener.getsockname()[1]}")

    def accept():
        opened.extend([listener.accept()[0], socket.create_connection(("127.0.0.1", store.port))])
        for ends in (opened, opened[::-1]):
            threading.Thread(target=relay, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    yield store
    store.stop()
    for each in (listener, *opened):
        each.close()


@pytest.fixture
def backend(slow_store, monkeypatch):
    monkeypatch.setattr(redis, "TIMEOUT_S", 1.0)
    return redis.RedisBackend(slow_store.url, "test:")


RECORD = np.random.default_rng(0).integers(256, size=20 << 20, dtype=np.uint8)


def test_record_that_takes_longer_than_the_timeout_goes_and_comes_back(backend):
    backend.write({"large": RECORD})
    (found,) = backend.read({"large": len(RECORD)})
    assert np.array_equal(found, RECORD)


def test_store_that_stops_taking_a_record_is_unreachable(slow_store, backend):
    assert backend.has(["large"]) == [False]
    slow_store.freeze()
    with pytest.raises(ConnectionError, match="Timeout"):
        backend.write({"large": RECORD})
