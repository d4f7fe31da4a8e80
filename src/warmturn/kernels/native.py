"""Runs a program on the C kernels, with one call for each step. With several ranks, there is a call
from each exchange to the next."""

import ctypes
from ctypes import Structure, addressof, byref, c_float, c_int64, c_void_p
from dataclasses import astuple, fields
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from warmturn.errors import SetupError
from warmturn.kernels.coding import GROUP
from warmturn.kernels.library import Library
from warmturn.kernels.mapped import MappedWeights
from warmturn.kernels.memory import Slabs
from warmturn.kernels.ops import (
    Buffer,
    Matmul,
    Matrix,
    Op,
    Part,
    Program,
    ReadAhead,
    Tiles,
    Vector,
    View,
)
from warmturn.kernels.packing import pack
from warmturn.kernels.step import Capacity, Chunk, Floats, Logits

_WIDEST_PANEL = 32
_KV_FORMATS = {"float32": 0, "bfloat16": 1, "int8": 16, "fp8": 17}  # as in csrc/vec.h
_INPUT_GROUP_BYTES = 2 * 84  # the most `input_bytes` of csrc/activations.h, for two terms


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
    """The `step` of csrc/step.h."""

    _fields_ = [
        (name, c_int64)
        for name in (
            *("rows", "outputs", "chunk_count", "chunks", "tokens", "output_rows", "snapshots"),
            *("pool", "block_bytes", "kv_format", "values_per_scale"),
            *("team", "scratch", "codes", "ring_slots", "reader"),
        )
    ]


class NativeRunner:
    """Compiles a program to C structs, and runs each step in one call without the GIL."""

    def __init__(
        self,
        program: Program,
        pool: torch.Tensor,  # [block, element], in the dtype of KV
        capacity: Capacity,
        *,
        library: Library,
        threads: int,
        beside: Self
        | None = None,  # whose threads and weights it shares, and which must outlive it
        mapped: MappedWeights | None = None,
    ):
        self._c = library.functions
        self._has_own_team = beside is None
        for name in ("start_team", "start_reader", "scratch_floats", "packed_rows", "packed_bytes"):
            getattr(self._c, name).restype = c_int64
        self._rounds_inputs = pool.dtype != torch.float32 and hasattr(self._c, "has_pairs")
        max_rows, max_outputs = capacity.rows, capacity.outputs
        self._max_rows = {False: max_rows, True: max_outputs}
        self._slabs = Slabs()
        self._kept: list[object] = [pool]  # everything that the C side points into
        self._buffers: dict[Buffer, Floats] = {}
        self._weights: dict[Matrix | Vector, Structure | int] = beside._weights if beside else {}
        if mapped:
            memory, matrices = mapped.load(self._c, self._rounds_inputs)
            self._kept.append(memory)
            self._weights.update(matrices.items())
        self._exchange = program.exchange
        self._ops_for_kv = program.ops_for_kv
        self.most_chunks = max_rows
        segments = program.segments()
        self._program = np.array([self._compile(op) for run, _ in segments for op in run], np.int64)
        self._logits, self._hidden = self._array(program.logits), self._array(program.hidden)
        self._summaries = self._array(program.summary)
        self._given = self._array(program.given) if program.given else None
        self._ring_bytes = 4 * _padded(program.ring_floats * capacity.ring_slots)
        self._rings = self._allocate(capacity.rings * self._ring_bytes).ctypes.data
        inputs = (op.x for op in program.ops if isinstance(op, Matmul))
        groups = max(len(self._array(x)) * -(-x.width // GROUP) for x in inputs)

        self._chunks = np.zeros((max_rows, 14), np.int64)
        self._tokens = np.zeros(max_rows, np.int32)
        self._output_rows = np.zeros(max_outputs, np.int32)
        self._snapshots = np.zeros(max_rows, np.int64)
        self._step: _Step = _Step(
            chunks=self._chunks.ctypes.data,
            tokens=self._tokens.ctypes.data,
            output_rows=self._output_rows.ctypes.data,
            snapshots=self._snapshots.ctypes.data,
            pool=pool.data_ptr(),
            block_bytes=pool.stride(0) * pool.element_size(),
            kv_format=_KV_FORMATS[program.kv_format.dtype],
            values_per_scale=program.kv_format.values_per_scale,
            scratch=self._allocate(4 * self._c.scratch_floats(c_int64(threads))).ctypes.data,
            codes=self._allocate(groups * _INPUT_GROUP_BYTES).ctypes.data,
            ring_slots=capacity.ring_slots,
            team=beside._step.team if beside else self._c.start_team(c_int64(threads)),
        )
        if not self._step.team:
            raise SetupError(f"cannot start {threads} threads; lower --threads")
        if any(isinstance(op, ReadAhead) for op in program.ops):
            self._step.reader = self._c.start_reader()
        self._segments = []  # The arguments of each call, and the exchange after it.
        rest = self._program
        for run, exchange in segments:
            arguments = (c_void_p(rest.ctypes.data), c_int64(len(run)), byref(self._step))
            self._segments.append((arguments, exchange))
            rest = rest[len(run) :]

    def run(self, chunks: list[Chunk]) -> Logits:
        self._describe(chunks)
        for arguments, exchange in self._segments:
            self._c.run_step(*arguments)
            if exchange and self._exchange and self._step.rows:
                self._exchange(exchange, self._step_rows(exchange.x) if exchange.x else None)
        outputs = self._step.outputs
        log_totals, best = self._summaries[:outputs].T
        return Logits(self._logits[:outputs], log_totals, best.astype(np.int32))

    def write_kv(self, chunks: list[Chunk], layers: int) -> None:
        self._describe(chunks)
        length = c_int64(len(self._ops_for_kv(layers)))
        self._c.run_step(c_void_p(self._program.ctypes.data), length, byref(self._step))

    def flush(self, chunk: Chunk) -> None:
        self.run([chunk])

    def hidden(self) -> Floats:
        return self._hidden

    def close(self) -> None:
        if self._step.reader:
            self._c.stop_reader(c_void_p(self._step.reader))
            self._step.reader = 0
        if self._has_own_team and self._step.team:
            self._c.stop_team(c_void_p(self._step.team))
            self._step.team = 0

    def _describe(self, chunks: list[Chunk]) -> None:
        """Fills in the step that the C side reads."""
        row = 0
        described: list[int] = []  # The chunks, as csrc/step.h lays them out.
        output_rows: list[int] = []
        self._snapshots.fill(0)
        for chunk in chunks:
            count, position = len(chunk.tokens), chunk.position
            described += (row, count, position, *chunk.tables.for_c)
            described += (chunk.replays, chunk.writes_window, chunk.anchor)
            if ring := chunk.ring:
                address = self._rings + ring.number * self._ring_bytes
                described += (address, ring.stored_at, ring.store_at)
            else:
                described += (0, position, position + count)
            for at, blocks in chunk.snapshots.items():
                self._snapshots[row + at - position - 1] = blocks.ctypes.data
            if self._given is not None:
                self._given[row : row + count] = chunk.given
            row += count
            output_rows += range(row - chunk.outputs, row)
        outputs = len(output_rows)
        self._chunks.reshape(-1)[: len(described)] = described
        self._output_rows[:outputs] = output_rows
        np.concatenate([chunk.tokens for chunk in chunks], out=self._tokens[:row])
        self._step.rows = row
        self._step.outputs = outputs
        self._step.chunk_count = len(chunks)

    def _allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        memory = self._slabs.take(size_bytes)
        self._kept.append(memory)
        return memory

    def _compile(self, op: Op) -> tuple[int | None, int]:
        """The address of the op's function, and of its struct."""
        values = [(field.type, getattr(op, field.name)) for field in fields(op)]
        struct = _struct(*(self._encode(kind, value) for kind, value in values))
        self._kept.append(struct)
        function = getattr(self._c, f"op_{type(op).__name__.lower()}")
        return ctypes.cast(function, c_void_p).value, addressof(struct)

    def _encode(
        self, kind: Any, value: View | Matrix | Vector | Tiles | Part | float | None
    ) -> Structure | float:
        match value:
            case None:
                members = {View | None: 5, Part | None: len(fields(Part))}  # of their structs
                return _struct(*[0] * members[kind]) if kind in members else 0
            case Part():
                return _struct(*astuple(value))
            case View(buffer, start, width):
                memory = self._buffer(buffer)
                address = memory.ctypes.data + 4 * start
                return _struct(
                    address, memory.shape[1], width, int(buffer.per_output), buffer.copies
                )
            case Matrix() | Vector():
                if value not in self._weights:
                    self._weights[value] = (
                        pack(self._c, value, self._allocate, self._rounds_inputs)
                        if isinstance(value, Matrix)
                        else self._vector(value)
                    )
                return self._weights[value]
            case Tiles(offsets, rows, columns, ring_offset, note_floats):
                table = self._allocate(8 * len(offsets)).view(np.int64)
                table[:] = offsets
                return _struct(
                    table.ctypes.data, len(offsets), rows, columns, ring_offset, note_floats
                )
            case _:
                return float(value) if kind is float else int(value)

    def _step_rows(self, view: View) -> torch.Tensor:
        rows = self._step.outputs if view.buffer.per_output else self._step.rows
        return torch.from_numpy(self._array(view)[: rows * view.buffer.copies])

    def _array(self, view: View) -> Floats:
        return self._buffer(view.buffer)[:, view.start : view.start + view.width]

    def _buffer(self, buffer: Buffer) -> Floats:
        if buffer not in self._buffers:
            # An odd number of cache lines, so that a tile's rows fall in different cache sets.
            stride = _padded(buffer.width) + 16
            memory = self._allocate(4 * stride * self._max_rows[buffer.per_output] * buffer.copies)
            self._buffers[buffer] = memory.view(np.float32).reshape(-1, stride)
        return self._buffers[buffer]

    def _vector(self, vector: Vector) -> int:
        values = vector.read().flatten().numpy()
        memory = self._allocate(4 * _padded(len(values))).view(np.float32)
        memory[: len(values)] = values
        return memory.ctypes.data
