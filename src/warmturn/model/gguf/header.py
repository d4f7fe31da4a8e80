"""Reads a GGUF file's metadata, and the table of its tensors.

The `gguf` package's reader is not used, because it needs the whole file on disk, and takes many
seconds over a large vocabulary.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from warmturn.errors import SetupError
from warmturn.sizes import format_size

Metadata = dict[str, Any]

# The format character in `struct` for each of GGUF's scalar types.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32
_MOST_HEADER_BYTES = 256 << 20  # The largest vocabularies take under 20 MiB.
_MOST_ITEMS = 1 << 22
_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class GgufFile:
    """A file or a shard, which may be on disk or still on the hub."""

    name: str
    size_bytes: int
    open: Callable[[], BinaryIO]


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor is. Its `shape` is in PyTorch's order, which is the reverse of the file's."""

    file: GgufFile
    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    offset: int  # From the start of the file.

    @property
    def row_bytes(self) -> int:
        weights, size_bytes = GGML_QUANT_SIZES[self.type]
        return int(self.shape[-1] // weights * size_bytes)


def read_header(file: GgufFile) -> tuple[Metadata, list[TensorInfo]]:
    """Raises `SetupError` for a file that is not GGUF, or is damaged or cut short."""
    try:
        with file.open() as stream:
            return _Parser(file, stream).parse()
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {file.name}: {error}") from error


class _Parser:
    """Reads the header's values in order. Every fault is a `ValueError`."""

    def __init__(self, file: GgufFile, stream: BinaryIO):
        self._file = file
        self._stream = stream
        self._position = 0

    def parse(self) -> tuple[Metadata, list[TensorInfo]]:
        if (magic := self._bytes(4)) != b"GGUF":
            is_pointer = magic == b"vers"
            raise ValueError("it is only a Git LFS pointer" if is_pointer else "it is not GGUF")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}, and only little-endian 2 and 3 are read")
        tensor_count = self._count()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(self._count())}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not (isinstance(alignment, int) and alignment > 0):
            raise ValueError(f"its general.alignment is {alignment!r}")
        start = self._position + -self._position % alignment
        tensors = [replace(each, offset=start + each.offset) for each in entries]
        ends = (each.offset + each.row_bytes * math.prod(each.shape[:-1]) for each in tensors)
        if (end := max(ends, default=0)) > self._file.size_bytes:
            missing = format_size(end - self._file.size_bytes)
            raise ValueError(f"it is truncated, and lacks its last {missing}; download it again")
        return metadata, tensors

    def _tensor_entry(self) -> TensorInfo:
        """Its offset counts from the end of the header."""
        name = self._string()
        if not 0 < (dimensions := self._number("I")) <= _MOST_DIMENSIONS:
            raise ValueError(f"the tensor {name!r} has {dimensions} dimensions")
        shape = tuple(self._number("Q") for _ in range(dimensions))[::-1]
        if (number := self._number("I")) not in GGML_QUANT_SIZES:
            raise ValueError(f"the tensor {name!r} has the unknown type {number}")
        kind = GGMLQuantizationType(number)
        if shape[-1] % GGML_QUANT_SIZES[kind][0] or not all(shape):
            raise ValueError(f"the tensor {name!r} is {shape}, which {kind.name} cannot hold")
        return TensorInfo(self._file, name, shape, kind, self._number("Q"))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._numbers(kind, 1)[0]
        item_kind = self._number("I")
        count = self._count()
        if item_kind == _STRING:
            return [self._string() for _ in range(count)]
        return self._numbers(item_kind, count)

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _SCALARS:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        layout = f"<{count}{_SCALARS[kind]}"
        return list(struct.unpack(layout, self._bytes(struct.calcsize(layout))))

    def _string(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _count(self) -> int:
        if (count := self._number("Q")) > _MOST_ITEMS:
            raise ValueError(f"its header is damaged: it claims a list of {count:,} items")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._bytes(4 if code == "I" else 8), "little")

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > min(self._file.size_bytes, _MOST_HEADER_BYTES):
            raise ValueError("it is truncated or damaged within its header; download it again")
        return self._stream.read(count)
