"""Records in Mooncake Store, which spreads them over the memory that its clients lend."""

import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from mooncake.store import MooncakeDistributedStore

from warmturn.kernels.step import Bytes
from warmturn.offload.confinement import listening_only_at
from warmturn.sizes import parse_size

_DEFAULTS = {
    "segment": "1GiB",
    "metadata": "P2PHANDSHAKE",
    "protocol": "tcp",
    "devices": "",
    "local": "",
}
_MASTER_PORT = 50051
_NOT_FOUND = -704
_TIMEOUT_S = 2.0


def connect(url: str, prefix: str, largest_batch_bytes: int) -> "MooncakeBackend":
    return MooncakeBackend(url, prefix, largest_batch_bytes)


class MooncakeBackend:
    """A client of Mooncake Store. It joins the store when it is first used."""

    def __init__(self, url: str, prefix: str, most_bytes: int):
        """`most_bytes` is the most that one call moves."""
        parts = urlsplit(url)
        self._prefix = prefix
        self._options = _DEFAULTS | dict(parse_qsl(parts.query))
        if unknown := self._options.keys() - _DEFAULTS.keys():
            raise ValueError(f"it has no option {min(unknown)!r}")
        self._segment_bytes = parse_size(self._options["segment"])
        self._master = parts.hostname or "127.0.0.1", parts.port or _MASTER_PORT
        self._buffer = np.empty(most_bytes, np.uint8)  # registered, for reads
        self._store: Any = None
        self._connecting = threading.Lock()
        self._reading = threading.Lock()

    def has(self, names: Sequence[str]) -> list[bool]:
        found = self._connected().batch_is_exist([self._prefix + name for name in names])
        if min(found) < 0:
            raise ConnectionError(f"the master did not answer (error {min(found)})")
        return list(map(bool, found))

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        store = self._connected()
        keys = [self._prefix + name for name in sizes]
        starts = np.cumsum([0, *sizes.values()])[:-1].tolist()
        with self._reading:
            places = [self._buffer.ctypes.data + start for start in starts]
            counts = store.batch_get_into(keys, places, list(sizes.values()))
            for start, count in zip(starts, counts, strict=True):
                if count < 0 and count != _NOT_FOUND:
                    raise OSError(f"a get failed (error {count})")
                yield self._buffer[start : start + count] if count >= 0 else None

    def write(self, records: Mapping[str, Bytes]) -> None:
        keys = [self._prefix + name for name in records]
        if code := self._connected().put_batch(keys, [record.data for record in records.values()]):
            raise OSError(f"a put failed (error {code})")

    def delete(self, names: Sequence[str]) -> None:
        """By force, as a record that has just been read is under a lease."""
        self._connected().batch_remove([self._prefix + name for name in names], True)

    def _connected(self) -> Any:
        with self._connecting:
            if self._store is None:
                self._store = self._connect()
            return self._store

    def _connect(self) -> Any:
        options = self._options
        try:  # Mooncake itself would keep trying for a long time
            with socket.create_connection(self._master, _TIMEOUT_S) as probe:
                local = options["local"] or probe.getsockname()[0]
        except OSError as error:
            raise ConnectionError(f"cannot reach the master: {error}") from None
        if options["protocol"] == "tcp":
            os.environ.setdefault("MC_FORCE_TCP", "1")
        # Peers are told of `local`, or through a metadata server of what this variable names.
        own = local.partition(":")[0]
        advertised = os.environ.setdefault("MC_TCP_BIND_ADDRESS", own)
        store = MooncakeDistributedStore()
        master = "{}:{}".format(*self._master)
        sizes = (self._segment_bytes, 2 * len(self._buffer))
        transport = (options["protocol"], options["devices"])
        with listening_only_at(own if options["metadata"] == "P2PHANDSHAKE" else advertised):
            code = store.setup(local, options["metadata"], *sizes, *transport, master)
        if code := code or store.register_buffer(self._buffer.ctypes.data, len(self._buffer)):
            store.close()
            raise ConnectionError(f"cannot join the store (error {code})")
        return store
