"""A model's weights: handed out by name, quantised if asked, and checked against its config."""

import math
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels.coding import INT8, MXFP4, Codes, Coding, encode
from warmturn.kernels.ops import Matrix, Vector
from warmturn.model.stored import Rows, list_tensors

_NOT_TEXT = re.compile(
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector|mtp"
    r"|mm_projector|vision_model|vit_large_projector)\.|.*rotary_emb\.inv_freq$"
)
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Precision(Enum):
    """How far a matrix may be quantised."""

    ANY = auto()
    BYTES = auto()  # for those that lose the most in four bits
    STORED = auto()


class Weights:
    """A checkpoint's tensors, each of which is read when it is used. With no files it only notes
    what is asked for, which sizes a model before its download."""

    def __init__(self, files: Sequence[Path] = (), coding: Coding | None = None):
        self._stored = list_tensors(files)
        self._coding = coding
        self._expected: dict[str, tuple[int, ...]] = {}
        self._packed: set[str] = set()  # those of them that hold MXFP4
        self._matrices: dict[tuple[Rows, ...], Matrix] = {}
        self.parameters = self.size_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def matrix(
        self, *parts: Rows, experts: int = 1, precision: Precision = Precision.ANY
    ) -> Matrix:
        """The parts, one below another."""
        if parts in self._matrices:
            return self._matrices[parts]
        names = {name: shape for part in parts for name, shape in part.tensors.items()}
        self._expected |= names
        codings = {Precision.ANY: self._coding, Precision.BYTES: self._coding and INT8}
        coding, dtypes = codings.get(precision), {self.dtype_of(n) or torch.bfloat16 for n in names}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if parts[0].form == "mxfp4":
            coding = MXFP4
            self._packed.update(names)

        def read() -> Iterator[Tensor | Codes]:
            for part in parts:
                for rows in part.read(self._stored):
                    if isinstance(rows, Codes):
                        yield rows
                    else:
                        yield encode(rows, coding) if coding else rows.to(dtype)

        rows, columns = sum(len(part.span) for part in parts), parts[0].shape[1]
        self._count(rows * columns, coding.bits / 8 if coding else dtype.itemsize)
        self._matrices[parts] = Matrix(rows // experts, columns, read, experts)
        return self._matrices[parts]

    def vector(self, name: str, *shape: int) -> Vector:
        if name not in self._expected:
            self._count(math.prod(shape), 4)
        self._expected[name] = shape
        return Vector(lambda: self._stored[name].read().to(torch.float32, copy=True))

    def ignore(self, *prefixes: str) -> None:
        self._stored = {n: each for n, each in self._stored.items() if not n.startswith(prefixes)}

    def stand_in(self, name: str, original: str) -> None:
        """Takes `name` for the `original` that it is tied to, if only `name` was saved."""
        if original not in self._stored and name in self._stored:
            self._stored[original] = self._stored.pop(name)

    def drop_if_copy(self, name: str, original: str) -> bool:
        """Whether `name` is absent or only repeats `original`, in which case it is not loaded."""
        ours, theirs = self._stored.get(name), self._stored.get(original)
        if not (ours and theirs and ours.shape == theirs.shape):
            return not ours
        if is_copy := ours.equals(theirs):
            del self._stored[name]
        return is_copy

    def check(self) -> None:
        """Refuses a weight that is missing, misshapen, quantised or left over."""
        extra = [
            stored.key
            for name, stored in self._stored.items()
            if name not in self._expected and not _NOT_TEXT.match(name)
        ]
        unexplained = f"hold {extra[0]}, which the config does not explain" if extra else ""
        for name, shape in self._expected.items():
            stored = self._stored.get(name)
            if stored is None:
                raise SetupError(f"the weights lack {name}{unexplained and ', and '}{unexplained}")
            if stored.dtype not in (["U8"] if name in self._packed else _DTYPES):
                raise SetupError(f"{stored.key} is {stored.dtype}, which is not served")
            if stored.shape != shape:
                raise SetupError(f"{stored.key} is {stored.shape}, but the config implies {shape}")
        if unexplained:
            raise SetupError(f"the weights {unexplained}")

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._stored[name].shape if name in self._stored else None

    def dtype_of(self, name: str) -> torch.dtype | None:
        return _DTYPES.get(self._stored[name].dtype) if name in self._stored else None

    def _count(self, parameters: int, bytes_each: float) -> None:
        self.parameters += parameters
        self.size_bytes += int(parameters * bytes_each)
