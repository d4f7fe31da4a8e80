"""The record: one page or one recurrent state, behind a header. See docs/reference/records.md."""

import struct
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from xxhash import xxh3_128

from warmturn.cache.keys import RecordAddress
from warmturn.cache.layout import StateClass
from warmturn.kernels.step import Bytes

VERSION = 1
MIXED = "mixed"  # The numerics id of state that was computed on top of other kernels' state.
_MAGIC = b"WARMTURN"
_SEAL = struct.Struct("<8sQ16s")  # the magic, the version, and the checksum of all that follows
_FIELDS = struct.Struct("<16s16sQQ16s32s")
HEADER_BYTES = _SEAL.size + _FIELDS.size
UNHASHED_BYTES = _SEAL.size  # The checksum is what `hasher` makes of all the bytes after these.
hasher = xxh3_128


class BadRecordError(ValueError):
    """The bytes are not the whole of the record that was asked for."""


@dataclass(frozen=True)
class Header:
    """The fields that say which state a record holds, and what computed it."""

    fingerprint: bytes
    digest: bytes
    end: int
    payload_bytes: int
    state_class: StateClass
    numerics_id: str


def seal(record: Bytes, address: RecordAddress, fingerprint: bytes, numerics_id: str) -> None:
    """Writes the header of a record whose payload is in place."""
    fields = _fields(address, fingerprint, numerics_id, len(record) - HEADER_BYTES)
    record.data[_SEAL.size : HEADER_BYTES] = fields
    _SEAL.pack_into(record.data, 0, _MAGIC, VERSION, _checksum(record))


class Received(Protocol):
    """A record that is not in one piece, and whose checksum was taken as it came."""

    header: Bytes
    payload_bytes: int
    checksum: bytes


def is_as_sealed(
    record: Received, address: RecordAddress, fingerprint: bytes, numerics_id: str
) -> bool:
    """Whether its header is exactly what `seal` writes. This is a fast path for `check`."""
    fields = _fields(address, fingerprint, numerics_id, record.payload_bytes)
    return record.header.tobytes() == _SEAL.pack(_MAGIC, VERSION, record.checksum) + fields


def parse(record: Bytes) -> Header:
    """Checks a record's checksum and returns its header."""
    return _parse(record, len(record) - HEADER_BYTES, _checksum(record))


def check(
    record: Bytes | Received, address: RecordAddress, fingerprint: bytes, payload_bytes: int
) -> Header:
    """Like `parse`, but also checks that it is the record of that address and model."""
    if isinstance(record, np.ndarray):
        header = parse(record)
    else:
        header = _parse(record.header, record.payload_bytes, record.checksum)
    if header.fingerprint != fingerprint:
        raise BadRecordError("it is of other weights")
    wanted = (address.digest, address.end, address.state_class, payload_bytes)
    if (header.digest, header.end, header.state_class, header.payload_bytes) != wanted:
        raise BadRecordError("it is another record")
    return header


def _parse(record: Bytes, found_bytes: int, found_checksum: bytes) -> Header:
    """Reads only the header, and compares it with the payload's size and the checksum."""
    if len(record) < HEADER_BYTES:
        raise BadRecordError("it is truncated")
    magic, version, checksum = _SEAL.unpack_from(record.data)
    if magic != _MAGIC:
        raise BadRecordError("it is not a record")
    if version != VERSION:
        raise BadRecordError(f"its format is version {version}, and this release reads {VERSION}")
    fingerprint, digest, end, size_bytes, *names = _FIELDS.unpack_from(record.data, _SEAL.size)
    if size_bytes != found_bytes:
        raise BadRecordError("it is truncated, or too long")
    if checksum != found_checksum:
        raise BadRecordError("its checksum is wrong")
    try:
        state_class, numerics_id = (name.rstrip(b"\0").decode("ascii") for name in names)
        return Header(fingerprint, digest, end, size_bytes, StateClass(state_class), numerics_id)
    except ValueError as error:
        raise BadRecordError("its header is malformed") from error


def _fields(address: RecordAddress, fingerprint: bytes, numerics_id: str, size_bytes: int) -> bytes:
    names = (address.state_class.encode(), numerics_id.encode())
    return _FIELDS.pack(fingerprint, address.digest, address.end, size_bytes, *names)


def _checksum(record: Bytes) -> bytes:
    state = hasher()
    state.update(record[UNHASHED_BYTES:].data)
    return state.digest()
