"""Records in Redis or Valkey, which evicts them by its own `maxmemory-policy`."""

import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from warmturn.kernels.step import Bytes

TIMEOUT_S = 2.0  # of silence
_SEND_BYTES = 128 << 10


def connect(url: str, prefix: str, largest_batch_bytes: int) -> "RedisBackend":
    try:
        return RedisBackend(url, prefix)
    except TypeError as error:  # The client takes the URL's options as keyword arguments.
        raise ValueError("the URL has an unknown option") from error


class RedisBackend:
    """A record is one string value, under the prefix and its name."""

    def __init__(self, url: str, prefix: str):
        self._prefix = prefix
        self._client: Any = redis.Redis.from_url(
            url,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            socket_read_size=1 << 20,
            retry=Retry(NoBackoff(), 0),
        )
        pool = self._client.connection_pool
        pool.connection_class = _sending_in_pieces(pool.connection_class)  # with TLS or without
        pool.make_connection()  # refuses unknown options; does not connect

    def has(self, names: Sequence[str]) -> list[bool]:
        """Asking counts as a use."""
        keys = self._keys(names)
        with _faults():
            if (found := self._client.touch(*keys)) in (0, len(keys)):
                return [bool(found)] * len(keys)
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.exists(key)
            return list(map(bool, pipeline.execute()))

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        with _faults():
            values = self._client.mget(self._keys(list(sizes)))
        return (None if value is None else np.frombuffer(value, np.uint8) for value in values)

    def write(self, records: Mapping[str, Bytes]) -> None:
        with _faults():
            pipeline = self._client.pipeline(transaction=False)
            for name, record in records.items():
                pipeline.set(self._prefix + name, record.data)
            pipeline.execute()

    def delete(self, names: Sequence[str]) -> None:
        with _faults():
            self._client.unlink(*self._keys(names))

    def _keys(self, names: Sequence[str]) -> list[str]:
        return [self._prefix + name for name in names]


def _sending_in_pieces(base: type) -> type:
    """A connection whose timeout is for silence. A socket's own covers the whole of a `sendall`,
    so a large record would fail on a link that is only slow."""

    class Connection(base):  # type: ignore[misc]
        def _connect(self) -> socket.socket:
            connected: socket.socket = super()._connect()
            # Or megabytes could still be in the system's buffer when the wait for a reply begins.
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _SEND_BYTES)
            return connected

        def send_packed_command(self, command: Iterable[bytes], check_health: bool = True) -> None:
            pieces = (
                memoryview(part)[start : start + _SEND_BYTES]
                for part in command
                for start in range(0, len(part), _SEND_BYTES)
            )
            super().send_packed_command(pieces, check_health)

    return Connection


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except (redis.ConnectionError, redis.TimeoutError) as error:
        raise ConnectionError(str(error)) from None
    except redis.RedisError as error:  # a pipeline's message quotes the command, and then the cause
        raise OSError(str(error).rpartition("caused error: ")[2][:200]) from None
