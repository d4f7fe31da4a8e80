"""Integers of 4 or 8 bits with a scale, and perhaps a zero point, for each group of columns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels.coding import GROUP, Codes, Coding, Scaling
from warmturn.model.formats import scales
from warmturn.model.stored import FLOAT_DTYPES, Index, Stored, Tensors

Reader = Callable[[slice], Tensor]  # It reads some rows of outputs.


def take_qweight(layer: Tensors) -> tuple[Stored, Stored, Stored]:
    """Removes a layer's codes, zero points and scales, which GPTQ and AWQ name alike."""
    packed = scales.take(layer, "qweight", layer["qweight"], ["I32"])
    zeros = scales.take(layer, "qzeros", packed, ["I32"])
    return packed, zeros, scales.take(layer, "scales", packed, FLOAT_DTYPES)


@dataclass(frozen=True)
class IntegerMatrix:
    """An integer matrix, as its format's functions read it.

    A weight is scale * (code - zero point). Codes and zero points are unsigned, and without zero
    points the middle code stands for zero.
    """

    name: str
    shape: tuple[int, int]
    bits: int
    group_size: int
    read_codes: Reader  # [row, column]
    read_scales: Reader  # [row, group]
    read_zero_points: Reader | None
    group_indexes: Stored | None = None  # Each column's group (`g_idx`), if that is stored.

    def stored(self, packed: Stored, scale_dtype: torch.dtype) -> Stored:
        """Gives the matrix as one tensor. `packed` is the one in the file that has the codes."""
        columns = self.shape[1]
        block = scales.block_for(packed, columns, self.group_size)
        middle = 1 << self.bits - 1
        order = self._order(packed)
        coding = Coding(
            self.name,
            self.bits,
            zero=middle if self.bits < 8 else 0,
            block=block,
            scale_dtype=scale_dtype,
            scaling=Scaling.ZERO_POINT if self.read_zero_points else Scaling.PLAIN,
            terms=scales.ACTIVATION_TERMS,
        )

        def fetch(index: Index) -> Codes:
            (rows,) = index
            assert isinstance(rows, slice)
            codes = self.read_codes(rows)[:, :columns]
            codes = codes ^ middle if self.bits == 8 else codes  # A byte is held signed.
            numbers = [self.read_scales(rows)]
            if self.read_zero_points:
                numbers.append((self.read_zero_points(rows).int() - middle).to(scale_dtype))
            blocks = [scales.by_block(each, columns, self.group_size, block) for each in numbers]
            codes = codes if order is None else codes[:, order]
            return Codes(coding, scales.padded(codes, block), torch.stack(blocks, -1), order=order)

        return Stored(
            packed.path, packed.key, self.shape, self.name, fetch, coding, order is not None
        )

    def _order(self, packed: Stored) -> Tensor | None:
        """The columns sorted by their groups, or None if they are so already."""
        if self.group_indexes is None:
            return None
        scales.check_shape(self.group_indexes, self.shape[1:])
        groups = self.group_indexes.read().long()
        in_runs = torch.arange(self.shape[1]) // self.group_size
        if torch.equal(groups, in_runs):
            return None
        order = groups.argsort(stable=True)
        if not torch.equal(groups[order], in_runs) or self.shape[1] % GROUP:
            raise SetupError(f"the groups of {packed.key} are not all of {self.group_size} columns")
        return order.int()
