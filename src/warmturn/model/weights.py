"""Safetensors files, read a few rows at a time and checked against what the model expects."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels.ops import Matrix, Vector

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_NOT_TEXT = re.compile(r"(visual|vision_tower|multi_modal_projector|mtp)\.|.*rotary_emb\.inv_freq$")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_READ_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Rows:
    """Some rows of a stored matrix; by default all of them."""

    name: str
    shape: tuple[int, int]
    start: int = 0
    count: int | None = None

    @property
    def span(self) -> range:
        return range(self.start, self.shape[0] if self.count is None else self.start + self.count)


@dataclass(frozen=True)
class _Stored:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """Hands out weights by name, without the `model.` prefix. Nothing is read until it is used.

    With no files it only notes what is asked for, which sizes a model before its download.
    """

    def __init__(self, files: Sequence[Path] = ()):
        self._expected: dict[str, tuple[int, ...]] = {}
        self._stored: dict[str, _Stored] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 - it is not a dict
                        tensor = file.get_slice(key)
                        stored = _Stored(path, key, tuple(tensor.get_shape()), tensor.get_dtype())
                        self._stored[_PREFIX.sub("", key)] = stored
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read {path}: {error}") from error

    def matrix(self, *parts: Rows) -> Matrix:
        """The parts, one below another."""
        self._expected.update({part.name: part.shape for part in parts})

        def read() -> Iterator[Tensor]:
            alike = len({self._stored[part.name].dtype for part in parts}) == 1
            for part in parts:
                for rows in self._read_rows(part.name, part.span):
                    yield rows if alike else rows.float()

        return Matrix(sum(len(part.span) for part in parts), parts[0].shape[1], read)

    def vector(self, name: str, *shape: int) -> Vector:
        self._expected[name] = shape
        return Vector(lambda: torch.cat(list(self._read_rows(name, range(shape[0])))).float())

    def drop_if_copy(self, name: str, original: str) -> bool:
        """Whether `name` is absent or only repeats `original`, in which case it is not loaded."""
        if name in self._stored and original in self._stored:
            shape = self._stored[name].shape
            ours, theirs = (self._read_rows(n, range(shape[0])) for n in (name, original))
            if shape == self._stored[original].shape and all(map(torch.equal, ours, theirs)):
                del self._stored[name]
        return name not in self._stored

    def check(self) -> None:
        """Refuses a weight that is missing, misshapen, quantised or left over."""
        for name, shape in self._expected.items():
            stored = self._stored.get(name)
            if stored is None:
                raise SetupError(f"the weights lack {name}")
            if stored.dtype not in _DTYPES:
                raise SetupError(
                    f"{stored.key} is {stored.dtype}; quantised weights are not served"
                )
            if stored.shape != shape:
                raise SetupError(f"{stored.key} is {stored.shape}, but the config implies {shape}")
        for name, stored in self._stored.items():
            if name not in self._expected and not _NOT_TEXT.match(name):
                raise SetupError(
                    f"the weights hold {stored.key}, which the config does not explain"
                )

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self._expected.values()))

    @property
    def size_bytes(self) -> int:
        used = (self._stored[name] for name in self._expected)
        return sum(math.prod(stored.shape) * _DTYPES[stored.dtype].itemsize for stored in used)

    def dtype_of(self, name: str) -> torch.dtype | None:
        return _DTYPES.get(self._stored[name].dtype) if name in self._stored else None

    def _read_rows(self, name: str, rows: range) -> Iterator[Tensor]:
        stored = self._stored[name]
        step = max(1, _READ_ELEMENTS // math.prod(stored.shape[1:]))
        for start in rows[::step]:
            # Opened anew each time: a file that stays mapped keeps all that was read in memory.
            with safe_open(stored.path, "pt") as file:
                yield file.get_slice(stored.key)[start : min(start + step, rows.stop)]
