"""Records in Redis or Valkey, which evicts them by its own `maxmemory-policy`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from warmturn.storage.record import Bytes

TIMEOUT_S = 2.0  # of silence


class Redis:
    def __init__(self, url: str, prefix: str):
        self._prefix = prefix
        self._client: Any = redis.Redis.from_url(
            url,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            socket_read_size=1 << 20,
            retry=Retry(NoBackoff(), 0),
        )
        self._client.connection_pool.make_connection()  # refuses unknown options; does not connect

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


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except (redis.ConnectionError, redis.TimeoutError) as error:
        raise ConnectionError(str(error)) from None
    except redis.RedisError as error:  # a pipeline's message quotes the command, and then the cause
        raise OSError(str(error).rpartition("caused error: ")[2][:200]) from None
