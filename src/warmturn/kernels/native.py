"""Runs a program on the C kernels, with one call for each step."""

import ctypes
from ctypes import Structure, addressof, byref, c_float, c_int64, c_void_p
from dataclasses import fields
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmturn.errors import SetupError
from warmturn.kernels.library import Library
from warmturn.kernels.memory import Slabs
from warmturn.kernels.ops import Buffer, Matrix, Op, Program, Tiles, Vector, View
from warmturn.kernels.step import Chunk, Floats

_WIDEST_PANEL = 32
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in csrc/vec.h


@cache
def _struct_type(*types: Any) -> type[Structure]:
    members = [(f"_{index}", kind) for index, kind in enumerate(types)]
    return type("Struct", (Structure,), {"_fields_": members})


def _struct(*values: Any) -> Structure:
    """A C struct of these values. An int becomes an int64, which also holds a pointer."""
    plain: dict[type, Any] = {int: c_int64, float: c_float}
    return _struct_type(*(plain.get(type(value), type(value)) for value in values))(*values)


def _padded(width: int) -> int:
    return width + -width % _WIDEST_PANEL


class _Step(Structure):
    _fields_ = [
        (name, c_int64)
        for name in (
            *("rows", "outputs", "chunk_count", "chunks", "tokens", "output_rows", "snapshots"),
            *("pool", "block_bytes", "kv_format", "team", "scratch"),
        )
    ]


class NativeRunner:
    def __init__(
        self,
        program: Program,
        pool: torch.Tensor,  # [block, element], in the dtype of KV
        *,
        max_rows: int,
        max_outputs: int,
        library: Library,
        threads: int,
    ):
        self._c = library.functions
        self._max_rows = {False: max_rows, True: max_outputs}
        self._slabs = Slabs()
        self._kept: list[object] = [pool]  # everything that the C side points into
        self._buffers: dict[Buffer, Floats] = {}
        self._weights: dict[Matrix | Vector, Structure | int] = {}
        self._program = np.array([self._compile(op) for op in program.ops], np.int64)
        self._logits = self._buffers[program.logits.buffer][:, : program.logits.width]
        self._log_totals = self._buffers[program.log_total.buffer][:, 0]

        self._chunks = np.zeros((max_rows, 7), np.int64)
        self._tokens = np.zeros(max_rows, np.int32)
        self._output_rows = np.zeros(max_outputs, np.int32)
        self._snapshots = np.zeros(max_rows, np.int64)
        self._c.start_team.restype = self._c.scratch_floats.restype = c_int64
        self._step = _Step(
            chunks=self._chunks.ctypes.data,
            tokens=self._tokens.ctypes.data,
            output_rows=self._output_rows.ctypes.data,
            snapshots=self._snapshots.ctypes.data,
            pool=pool.data_ptr(),
            block_bytes=pool.stride(0) * pool.element_size(),
            kv_format=_FORMATS[pool.dtype],
            scratch=self._allocate(4 * self._c.scratch_floats(c_int64(threads))).ctypes.data,
            team=self._c.start_team(c_int64(threads)),
        )
        if not self._step.team:
            raise SetupError(f"cannot start {threads} threads; lower --threads")
        self._arguments = (
            c_void_p(self._program.ctypes.data),
            c_int64(len(self._program)),
            byref(self._step),
        )

    def run(self, chunks: list[Chunk]) -> tuple[Floats, Floats]:
        row = outputs = 0
        self._snapshots.fill(0)
        for index, chunk in enumerate(chunks):
            end = row + len(chunk.tokens)
            tables = (table.ctypes.data for table in (chunk.full, chunk.window, chunk.recurrent))
            self._chunks[index] = (row, end - row, chunk.position, *tables, chunk.replays)
            self._tokens[row:end] = chunk.tokens
            for position, blocks in chunk.snapshots.items():
                self._snapshots[row + position - chunk.position - 1] = blocks.ctypes.data
            for output_row in range(end - chunk.outputs, end):
                self._output_rows[outputs] = output_row
                outputs += 1
            row = end
        self._step.rows, self._step.outputs, self._step.chunk_count = row, outputs, len(chunks)
        self._c.run_step(*self._arguments)
        return self._logits[:outputs], self._log_totals[:outputs]

    def close(self) -> None:
        if self._step.team:
            self._c.stop_team(c_void_p(self._step.team))
            self._step.team = 0

    def _allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        memory = self._slabs.take(size_bytes)
        self._kept.append(memory)
        return memory

    def _compile(self, op: Op) -> tuple[int | None, int]:
        """The address of the op's function, and of its struct."""
        values = [(field.type, getattr(op, field.name)) for field in fields(op)]
        struct = _struct(*(float(v) if kind is float else self._encode(v) for kind, v in values))
        self._kept.append(struct)
        function = getattr(self._c, f"op_{type(op).__name__.lower()}")
        return ctypes.cast(function, c_void_p).value, addressof(struct)

    def _encode(self, value: View | Matrix | Vector | Tiles | int | None) -> Structure | int:
        match value:
            case View(buffer, start, width):
                memory = self._buffer(buffer)
                address = memory.ctypes.data + 4 * start
                return _struct(address, memory.shape[1], width, int(buffer.per_output))
            case Matrix() | Vector():
                if value not in self._weights:
                    packed = (
                        self._matrix(value) if isinstance(value, Matrix) else self._vector(value)
                    )
                    self._weights[value] = packed
                return self._weights[value]
            case Tiles(offsets, rows, columns):
                table = self._allocate(8 * len(offsets)).view(np.int64)
                table[:] = offsets
                return _struct(table.ctypes.data, len(offsets), rows, columns)
            case _:
                return int(value or 0)

    def _buffer(self, buffer: Buffer) -> Floats:
        if buffer not in self._buffers:
            # An odd number of cache lines, so that a tile's rows fall in different cache sets.
            stride = _padded(buffer.width) + 16
            memory = self._allocate(4 * stride * self._max_rows[buffer.per_output])
            self._buffers[buffer] = memory.view(np.float32).reshape(-1, stride)
        return self._buffers[buffer]

    def _vector(self, vector: Vector) -> int:
        values = vector.read().flatten().numpy()
        memory = self._allocate(4 * _padded(len(values))).view(np.float32)
        memory[: len(values)] = values
        return memory.ctypes.data

    def _matrix(self, matrix: Matrix) -> Structure:
        parts = matrix.read()
        first = next(parts)
        memory = self._allocate(_padded(matrix.rows) * matrix.columns * first.element_size())
        packed = _struct(memory.ctypes.data, matrix.rows, matrix.columns, _FORMATS[first.dtype])
        row = 0
        for part in map(torch.Tensor.contiguous, chain([first], parts)):
            source = c_void_p(part.data_ptr())
            self._c.pack_rows(byref(packed), source, c_int64(row), c_int64(len(part)))
            row += len(part)
        return packed
