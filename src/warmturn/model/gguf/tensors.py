"""A GGUF file's tensors as `Stored`, and the views that undo llama.cpp's rearrangements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels.coding import Codes
from warmturn.model.gguf.blocks import BLOCK_TYPES
from warmturn.model.gguf.header import TensorInfo
from warmturn.model.stored import FLOAT_DTYPES, Index, Stored

# The output head's input has outliers, and only a few rows of a step reach it. So its activations
# get a second byte, unless its weights' own error is much the larger.
_HEADS = ("output.weight", "token_embd.weight")


def as_stored(info: TensorInfo) -> Stored:
    """Raises `SetupError` for a type that is not served."""
    kind = info.type.name
    block_type = BLOCK_TYPES.get(kind)
    if not (block_type or kind in FLOAT_DTYPES):
        raise SetupError(
            f"{info.file.name} has {info.name} in the type {kind}, which is not served; "
            f"these types are: {', '.join([*FLOAT_DTYPES, *BLOCK_TYPES])}"
        )
    if block_type and block_type.coding.bits == 8 and info.name in _HEADS:
        block_type = block_type._replace(coding=replace(block_type.coding, terms=2))

    def fetch(index: Index) -> Tensor | Codes:
        leading = index[: len(info.shape) - 1]
        rows = _row_numbers(info.shape[:-1], leading)
        data = _read_rows(info, rows.flatten())
        if not block_type:
            values = data.view(FLOAT_DTYPES[kind]).view(*rows.shape, -1)
            return values[(..., *index[len(leading) :])]
        codes = block_type.read(data)
        if rows.ndim == 1 and index == leading:
            return codes
        return codes.decode().view(*rows.shape, -1)[(..., *index[len(leading) :])]

    coding = block_type.coding if block_type else None
    return Stored(Path(info.file.name), info.name, info.shape, kind, fetch, coding)


def _row_numbers(shape: tuple[int, ...], index: Index) -> Tensor:
    """The numbers of the rows that `index` picks, without listing those of a whole stack."""
    rows = torch.zeros((), dtype=torch.int64)
    for axis, size in enumerate(shape):
        within = torch.arange(size)[index[axis : axis + 1]]
        rows = (rows * size).view(rows.shape + (1,) * within.ndim) + within
    return rows


def _read_rows(info: TensorInfo, rows: Tensor) -> Tensor:
    """Reads the span that holds those rows, which ascend. Returns them as [row, byte]."""
    first = int(rows[0])
    data = torch.empty(int(rows[-1]) + 1 - first, info.row_bytes, dtype=torch.uint8)
    with info.file.open() as stream:
        stream.seek(info.offset + first * info.row_bytes)
        if stream.readinto(data.numpy().data.cast("B")) != data.numel():  # type: ignore[attr-defined]
            raise SetupError(f"{info.file.name} was truncated while it was being read")
    return data if len(data) == len(rows) else data[rows - first]


def with_rows(stored: Stored, order: Tensor) -> Stored:
    """Row `i` of the result is row `order[i]` of a matrix, or that element of a vector."""

    def fetch(index: Index) -> Tensor | Codes:
        wanted = order[index[0]]
        first = int(wanted.min())
        span = stored.fetch((slice(first, int(wanted.max()) + 1),))
        return span[wanted - first]

    if int(order.max()) >= stored.shape[0]:
        raise SetupError(f"{stored.key} is {stored.shape}, which the metadata does not explain")
    return replace(stored, shape=(len(order), *stored.shape[1:]), fetch=fetch)


def split_rows(stored: Stored, *counts: int) -> list[Stored]:
    """The matrices or vectors that were joined, one below another, to make this one."""
    if min(counts) < 1 or sum(counts) != stored.shape[0]:
        raise SetupError(f"{stored.key} is {stored.shape}, which the metadata does not explain")
    return [with_rows(stored, rows) for rows in torch.arange(sum(counts)).split(list(counts))]


def with_columns(stored: Stored, order: Tensor) -> Stored:
    """Reorders columns. Quantised ones stay in their blocks, and their inputs move instead."""
    places = order.argsort().int()

    def fetch(index: Index) -> Tensor | Codes:
        rows = stored.fetch(index)
        return replace(rows, order=places) if isinstance(rows, Codes) else rows[:, order]

    if len(order) != stored.shape[-1]:
        raise SetupError(f"{stored.key} is {stored.shape}, which the metadata does not explain")
    return replace(stored, fetch=fetch, is_reordered=bool(stored.coding))


def computed(
    function: Callable[..., Tensor], *sources: Stored, shape: Sequence[int] | None = None
) -> Stored:
    """A small tensor that is worked out from whole others, in float32."""
    own_shape = tuple(shape or sources[0].shape)

    def fetch(index: Index) -> Tensor:
        values = function(*(each.read().float() for each in sources))
        if values.numel() != math.prod(own_shape):
            key = sources[0].key
            raise SetupError(f"{key} is {sources[0].shape}, which the metadata does not explain")
        return values.reshape(own_shape)[index]

    return Stored(sources[0].path, sources[0].key, own_shape, "F32", fetch)


def reshaped(stored: Stored, *shape: int) -> Stored:
    """A small tensor, with the dimensions of one that the conversion dropped or added."""
    return computed(lambda values: values, stored, shape=shape)


def decoded(stored: Stored) -> Stored:
    """A small quantised tensor as floats, which can be read by columns too."""
    if not stored.coding:
        return stored
    return replace(stored, dtype="F32", coding=None, fetch=lambda index: stored.read(*index))


def of_expert(stack: Stored, expert: int) -> Stored:
    """One matrix of a stack."""
    return replace(stack, shape=stack.shape[1:], fetch=lambda index: stack.fetch((expert, *index)))
