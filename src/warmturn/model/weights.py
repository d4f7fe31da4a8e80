"""A model's weights: handed out by name, quantised if asked, and checked against its config."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels.coding import INT8, Codes, Coding, encode
from warmturn.kernels.ops import Matrix, Vector
from warmturn.model.stored import FLOAT_DTYPES, Rows, Stored, Tensors

_NOT_TEXT = re.compile(
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector|mtp"
    r"|mm_projector|vision_model|vit_large_projector)\.|.*rotary_emb\.inv_freq$"
)


class Precision(Enum):
    """How far `--quantization` may quantise a matrix."""

    ANY = auto()
    BYTES = auto()  # No further than int8, for the matrices that lose the most in four bits.
    STORED = auto()  # Not at all: it stays as the checkpoint has it.


class Weights:
    """A checkpoint's tensors, each of which is read when it is used. `coding` is that of
    `--quantization`, and leaves alone whatever is quantised already.

    With no tensors it only notes what is asked for, which sizes a model before its download. Its
    matrices are then taken to be stored as `assumed`, or else in bfloat16.
    """

    def __init__(
        self,
        tensors: Tensors | None = None,
        coding: Coding | None = None,
        assumed: Coding | None = None,
    ):
        self._assumed = None if tensors else assumed
        self._stored = dict(tensors or {})
        self._coding = coding
        self._expected: dict[str, tuple[int, ...]] = {}
        self._ignored: tuple[str, ...] = ()
        self._matrices: dict[tuple[Rows, ...], Matrix] = {}
        self.parameters = 0
        self._parameters_read = 0
        self.bytes_by_form = Counter[str]()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    @property
    def size_bytes(self) -> int:
        return self.bytes_by_form.total()

    @property
    def share_read(self) -> float:
        """How much of the model has been read so far, from 0 to 1."""
        return self._parameters_read / self.parameters

    def matrix(
        self, *parts: Rows, experts: int = 1, precision: Precision = Precision.ANY
    ) -> Matrix:
        """One matrix of those parts, one below another. Each expert has the same number of them.

        Neighbouring parts that are stored in different forms become separate `pieces` of it.
        """
        if parts in self._matrices:
            return self._matrices[parts]
        parts = tuple(map(self._as_stored, given := parts))
        self._expected |= {part.name: part.stored_shape for part in parts}
        each = len(parts) // experts
        runs = groupby(range(each), key=lambda index: self._form(parts[index::each]))
        pieces = []
        for _, indexes in runs:
            run = list(indexes)
            own = [parts[expert * each + index] for expert in range(experts) for index in run]
            pieces.append(self._matrix_of_one_form(own, experts, precision))
        self._matrices[given] = pieces[0] if len(pieces) == 1 else _stacked(pieces)
        return self._matrices[given]

    def vector(self, name: str, *shape: int) -> Vector:
        if name not in self._expected:
            self._count(math.prod(shape), torch.float32)
        self._expected[name] = shape
        return Vector(lambda: self._stored[name].read().to(torch.float32, copy=True))

    def stored(self, name: str) -> Stored | None:
        return self._stored.get(name)

    def borrow(self, name: str, matrix: Matrix) -> None:
        """Hands out another model's matrix under that name, in place of any stored one."""
        self._stored.pop(name, None)
        self._matrices[(Rows(name, (matrix.rows, matrix.columns)),)] = matrix

    def ignore(self, *prefixes: str) -> None:
        """Lets the tensors whose names begin so go unused, which `check` would otherwise refuse."""
        self._ignored += prefixes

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
        """Refuses a weight that is missing, misshapen, of an unknown type or left over."""
        extra = [
            stored.key
            for name, stored in self._stored.items()
            if not (name in self._expected or name.startswith(self._ignored))
            and not (_NOT_TEXT.match(name) or self._is_idle_bias(name))
        ]
        unexplained = f"hold {extra[0]}, which the config does not explain" if extra else ""
        for name, shape in self._expected.items():
            stored = self._stored.get(name)
            if stored is None:
                raise SetupError(f"the weights lack {name}{unexplained and ', and '}{unexplained}")
            if not (stored.coding or stored.dtype in FLOAT_DTYPES):
                raise SetupError(f"{stored.key} is {stored.dtype}, which is not served")
            if stored.shape != shape:
                raise SetupError(f"{stored.key} is {stored.shape}, but the config implies {shape}")
        if unexplained:
            raise SetupError(f"the weights {unexplained}")

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._stored[name].shape if name in self._stored else None

    def dtype_of(self, name: str) -> torch.dtype | None:
        return FLOAT_DTYPES.get(self._stored[name].dtype) if name in self._stored else None

    def _is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ saves a bias of zeros beside each matrix that has none."""
        matrix = self._stored.get(name.removesuffix("bias") + "weight")
        is_beside_codes = name.endswith(".bias") and matrix and matrix.coding
        return bool(is_beside_codes) and not self._stored[name].read().any()

    def _as_stored(self, part: Rows) -> Rows:
        """A quantised matrix is read as [output, input], even where the family expects a plain one
        to be stored transposed."""
        stored = self._stored.get(part.name)
        if not (stored and stored.coding and part.form == "transposed"):
            return part
        if stored.transposed:
            self._stored[part.name] = stored.transposed()
        return replace(part, form="plain")

    def _form(self, by_expert: tuple[Rows, ...]) -> tuple[Coding | None, str | None]:
        """What neighbouring parts must have in common to be multiplied as one matrix."""
        stored = [self._stored[part.name] for part in by_expert if part.name in self._stored]
        for other in stored:
            if (other.coding, other.is_reordered) != (stored[0].coding, stored[0].is_reordered):
                raise SetupError(
                    f"{stored[0].key} and {other.key} are stored in different formats, "
                    "but a layer's experts must all be in one"
                )
        if not stored:
            return None, None
        return stored[0].coding, stored[0].key if stored[0].is_reordered else None

    def _matrix_of_one_form(self, parts: list[Rows], experts: int, precision: Precision) -> Matrix:
        dtypes = {self.dtype_of(part.name) or torch.bfloat16 for part in parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        asked = {Precision.ANY: self._coding, Precision.BYTES: self._coding and INT8}.get(precision)
        coding = self._form((parts[0],))[0] or self._assumed or asked
        rows = sum(len(part.span) for part in parts) // experts
        columns = parts[0].shape[1]

        def read(wanted: range) -> Iterator[Tensor | Codes]:
            for part in _within(parts, rows, wanted):
                for some in part.read(self._stored[part.name]):
                    if isinstance(some, Codes):
                        yield some
                    else:
                        yield encode(some, coding) if coding else some.to(dtype)
                self._parameters_read += len(part.span) * columns

        def cut(wanted: range) -> Matrix:
            return Matrix(
                len(wanted), columns, partial(read, wanted), experts, form=coding or dtype
            )

        self._count(experts * rows * columns, coding or dtype)
        return replace(cut(range(rows)), cut=cut)

    def _count(self, parameters: int, form: Coding | torch.dtype) -> None:
        self.parameters += parameters
        if isinstance(form, Coding):
            self.bytes_by_form[form.name] += int(parameters * form.bits_per_weight / 8)
        else:
            self.bytes_by_form[str(form).removeprefix("torch.")] += parameters * form.itemsize


def _within(parts: list[Rows], expert_rows: int, wanted: range) -> Iterator[Rows]:
    """Narrows a matrix's parts to the `wanted` rows of each expert, dropping any left empty."""
    at = 0
    for part in parts:
        if span := part.span[max(0, wanted.start - at) : max(0, wanted.stop - at)]:
            yield replace(part, start=span.start, count=len(span))
        at = (at + len(part.span)) % expert_rows


def _stacked(pieces: list[Matrix]) -> Matrix:
    """One matrix of pieces that differ in their forms."""

    def read() -> Iterator[Tensor]:
        assert pieces[0].experts == 1
        return (rows.float() for piece in pieces for rows in piece.floats())

    rows = sum(piece.rows for piece in pieces)
    return Matrix(rows, pieces[0].columns, read, pieces[0].experts, tuple(pieces))
