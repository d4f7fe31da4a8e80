"""Records in Redis or Valkey, or a cluster of either. Its `maxmemory-policy` evicts them."""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from warmturn.kernels.step import Bytes
from warmturn.offload.backends.redis_cluster import Cluster, Command, Node, is_from_cluster

TIMEOUT_S = 2.0  # of silence
_PORT = 6379
_SEND_BYTES = 128 << 10


def connect(url: str, prefix: str, largest_batch_bytes: int) -> "RedisBackend":
    try:
        return RedisBackend(url, prefix)
    except TypeError as error:  # The client takes the URL's options as keyword arguments.
        raise ValueError("the URL has an unknown option") from error


class RedisBackend:
    """A record is one string value, under the prefix and its name.

    The server is taken to stand alone until one of its errors shows it to be a node of a cluster.
    """

    def __init__(self, url: str, prefix: str):
        self._url = url
        self._prefix = prefix
        self._client = _make_client(url)
        self._cluster: Cluster | None = None

    def has(self, names: Sequence[str]) -> list[bool]:
        """Asking counts as a use."""
        keys = self._keys(names)

        def at_once() -> list[Any]:
            if (found := self._client.touch(*keys)) in (0, len(keys)):
                return [found] * len(keys)
            return self._pipelined(("EXISTS", key) for key in keys)

        return list(map(bool, self._run(at_once, (("TOUCH", key) for key in keys))))

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        keys = self._keys(list(sizes))
        values = self._run(lambda: self._client.mget(keys), (("GET", key) for key in keys))
        return (None if value is None else np.frombuffer(value, np.uint8) for value in values)

    def write(self, records: Mapping[str, Bytes]) -> None:
        commands = [("SET", self._prefix + name, record.data) for name, record in records.items()]
        self._run(lambda: self._pipelined(commands), commands)

    def delete(self, names: Sequence[str]) -> None:
        keys = self._keys(names)
        self._run(lambda: self._client.unlink(*keys), (("UNLINK", key) for key in keys))

    def _keys(self, names: Sequence[str]) -> list[str]:
        return [self._prefix + name for name in names]

    def _run(self, alone: Callable[[], Any], in_cluster: Iterable[Command]) -> Any:
        """A cluster needs a command for each key, since the keys are in different slots."""
        try:
            if self._cluster is None:
                try:
                    return alone()
                except redis.ResponseError as error:
                    if not is_from_cluster(error):
                        raise
                self._cluster = self._open_cluster()
            return self._cluster.run(list(in_cluster))
        except (redis.ConnectionError, redis.TimeoutError) as error:
            raise ConnectionError(str(error)) from None
        except redis.RedisError as error:
            raise OSError(str(error)[:200]) from None

    def _pipelined(self, commands: Iterable[Command]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        # The pipeline's own error would quote the command, with the whole record.
        replies: list[Any] = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, redis.RedisError):
                raise reply
        return replies

    def _open_cluster(self) -> Cluster:
        """Each node is reached with the URL's password and options."""
        parts = urlsplit(self._url)
        user = "".join(parts.netloc.rpartition("@")[:2])

        def make_client(node: Node) -> Any:
            host, port = node
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            return _make_client(parts._replace(netloc=user + address).geturl())

        return Cluster((parts.hostname or "localhost", parts.port or _PORT), make_client)


def _make_client(url: str) -> Any:
    client = redis.Redis.from_url(
        url,
        socket_timeout=TIMEOUT_S,
        socket_connect_timeout=TIMEOUT_S,
        socket_read_size=1 << 20,
        retry=Retry(NoBackoff(), 0),
    )
    pool: Any = client.connection_pool
    pool.connection_class = _sending_in_pieces(pool.connection_class)  # with TLS or without
    pool.make_connection()  # refuses unknown options; does not connect
    return client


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
