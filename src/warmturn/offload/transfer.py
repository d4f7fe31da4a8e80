"""Moves records between two servers with Mooncake's Transfer Engine.

They go from a slot of the sender's to a slot of the receiver's. Slots are never freed and are only
ever copied out of, so a transfer that lands late can fail a checksum and do nothing else.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Literal

import msgspec
import numpy as np

from warmturn.errors import SetupError
from warmturn.kernels.step import Bytes
from warmturn.offload.confinement import listening_only_at

SLOTS = 4
_TIMEOUT_S = "5"  # the least that Mooncake takes


class TransferConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The value of `--transfer-config`."""

    host: str | None = None
    protocol: Literal["tcp", "rdma"] = "tcp"
    devices: str = ""


def read_transfer_config(given: str | None) -> TransferConfig:
    """Parses the option's JSON, and raises `SetupError` if it is not valid."""
    try:
        return msgspec.json.decode(given or "{}", type=TransferConfig)
    except msgspec.DecodeError as error:
        raise SetupError(f"--transfer-config: {error}") from error


class Transfers:
    """Moves records between a prefill worker and a decoder, with Mooncake's Transfer Engine."""

    def __init__(self, config: TransferConfig, slot_bytes: int):
        try:
            host = socket.gethostbyname(config.host or socket.gethostname())
        except (OSError, UnicodeError) as error:
            raise SetupError(f"--transfer-config needs a host that peers reach: {error}") from error
        os.environ.setdefault("MC_TRANSFER_TIMEOUT", _TIMEOUT_S)
        if config.protocol == "tcp":
            os.environ.setdefault("MC_FORCE_TCP", "1")
        os.environ.setdefault("MC_TCP_BIND_ADDRESS", host)
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise SetupError(f"--role needs the extra [mooncake]: {error}") from error
        self._engine = TransferEngine()
        self._memory = np.empty((SLOTS, slot_bytes), np.uint8)
        with listening_only_at(host):
            code = self._engine.initialize(host, "P2PHANDSHAKE", config.protocol, config.devices)
        if code := code or self._engine.register_memory(
            self._memory.ctypes.data, self._memory.size
        ):
            raise SetupError(f"the Transfer Engine did not start over {config.protocol} ({code})")
        self.name = f"{host}:{self._engine.get_rpc_port()}"
        self.slot_bytes = slot_bytes
        self._free: SimpleQueue[Bytes] = SimpleQueue()
        for slot in self._memory:
            self._free.put(slot)

    @contextmanager
    def slot(self) -> Iterator[Bytes]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)

    def send(self, records: Sequence[Bytes], peer: str, address: int) -> None:
        size_bytes = sum(map(len, records))
        if size_bytes > self.slot_bytes:
            raise OSError("more was asked for than a slot holds")
        with self.slot() as slot:
            np.concatenate(records, out=slot[:size_bytes])
            if code := self._engine.transfer_sync_write(
                peer, slot.ctypes.data, address, size_bytes
            ):
                raise OSError(f"the transfer failed (error {code})")
