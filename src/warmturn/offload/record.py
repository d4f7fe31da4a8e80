"""The record: one page or one recurrent state, behind a header. See docs/reference/records.md."""

import struct
from dataclasses import dataclass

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
    sizes = (address.end, len(record) - HEADER_BYTES)
    names = (address.state_class.encode(), numerics_id.encode())
    _FIELDS.pack_into(record.data, _SEAL.size, fingerprint, address.digest, *sizes, *names)
    _SEAL.pack_into(record.data, 0, _MAGIC, VERSION, _checksum(record))


def parse(record: Bytes, *rest: Bytes) -> Header:
    """Checks a record's checksum and returns its header. The record may go on in `rest`."""
    if len(record) < HEADER_BYTES:
        raise BadRecordError("it is truncated")
    magic, version, checksum = _SEAL.unpack_from(record.data)
    if magic != _MAGIC:
        raise BadRecordError("it is not a record")
    if version != VERSION:
        raise BadRecordError(f"its format is version {version}, and this release reads {VERSION}")
    fingerprint, digest, end, size_bytes, *names = _FIELDS.unpack_from(record.data, _SEAL.size)
    if size_bytes != len(record) - HEADER_BYTES + sum(map(len, rest)):
        raise BadRecordError("it is truncated, or too long")
    if checksum != _checksum(record, *rest):
        raise BadRecordError("its checksum is wrong")
    try:
        state_class, numerics_id = (name.rstrip(b"\0").decode("ascii") for name in names)
        return Header(fingerprint, digest, end, size_bytes, StateClass(state_class), numerics_id)
    except ValueError as error:
        raise BadRecordError("its header is malformed") from error


def check(
    record: Bytes, address: RecordAddress, fingerprint: bytes, payload_bytes: int, *rest: Bytes
) -> Header:
    """Like `parse`, but also checks that it is the record of that address and model."""
    header = parse(record, *rest)
    if header.fingerprint != fingerprint:
        raise BadRecordError("it is of other weights")
    wanted = (address.digest, address.end, address.state_class, payload_bytes)
    if (header.digest, header.end, header.state_class, header.payload_bytes) != wanted:
        raise BadRecordError("it is another record")
    return header


def _checksum(record: Bytes, *rest: Bytes) -> bytes:
    state = xxh3_128()
    for piece in (record[_SEAL.size :], *rest):
        state.update(piece.data)
    return state.digest()
