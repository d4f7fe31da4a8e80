"""What the formats share: finding a layer's tensors, and spreading its scales over blocks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.errors import SetupError
from warmturn.kernels.coding import GROUP, LARGEST_BLOCK
from warmturn.model.settings import Settings
from warmturn.model.stored import Stored, Tensors

# Many of these checkpoints are made for 16-bit activations, so the kernels round each to two bytes.
ACTIVATION_TERMS = 2
_SCALE_COLUMNS = 8  # A float32 scale takes the room of this many codes of 4 bits.


def require(scheme: Settings, field: str, *allowed: object) -> None:
    """Refuses the field unless it is absent, null or one of the allowed values."""
    value = scheme.get(field)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise SetupError(f"the quantization_config's {field}={value!r} is not supported")


def take(layer: Tensors, name: str, beside: Stored, dtypes: Iterable[str]) -> Stored:
    """Pops a tensor that the matrix `beside` needs. It must be there, in one of those dtypes."""
    if not (found := layer.pop(name, None)):
        raise SetupError(f"the weights lack the {name} of {beside.key}")
    if found.dtype not in dtypes:
        raise SetupError(f"{found.key} is {found.dtype}, which is not served")
    return found


def check_shape(stored: Stored, *shapes: tuple[int, ...]) -> None:
    if stored.shape not in shapes:
        raise SetupError(f"{stored.key} is {stored.shape}, but its matrix implies {shapes[0]}")


def block_for(stored: Stored, columns: int, columns_per_scale: int) -> int:
    """Chooses a matrix's `Coding.block`, the most columns that share a scale in the kernels.

    A stored scale that covers more is repeated. Where one covers a whole row, the row is padded to
    whichever block takes the fewest bytes.
    """
    if columns_per_scale >= columns:
        blocks = [LARGEST_BLOCK >> halvings for halvings in range(4)]
        return min(blocks, key=lambda block: -(-columns // block) * (block + _SCALE_COLUMNS))
    block = math.gcd(LARGEST_BLOCK, columns + -columns % GROUP, columns_per_scale)
    if block < GROUP:
        raise SetupError(
            f"{stored.key} has a scale for every {columns_per_scale} columns, "
            f"but only multiples of {GROUP} are served"
        )
    return block


def by_block(values: Tensor, columns: int, columns_per_scale: int, block: int) -> Tensor:
    """Turns [row, stored scale] into [row, block]."""
    return values[:, torch.arange(0, columns, block) // columns_per_scale]


def padded(codes: Tensor, block: int) -> Tensor:
    """Gives the codes as signed bytes, with zeros after each row to fill its last block."""
    return F.pad(codes.view(torch.int8), (0, -codes.shape[1] % block))


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Splits the last dimension into unsigned fields of 4 or 8 bits, the lowest first."""
    as_bytes = packed.flatten().contiguous().view(torch.uint8).view(*packed.shape[:-1], -1)
    return as_bytes if bits == 8 else torch.stack([as_bytes & 15, as_bytes >> 4], -1).flatten(-2)


def without_nan(stored: Stored, values: Tensor) -> Tensor:
    """Gives FP8 values as bytes. It refuses a NaN, which the kernels would take for a number."""
    codes = values.view(torch.int8)
    if (codes & 127).max() == 127:
        raise SetupError(f"{stored.key} holds NaN, so the checkpoint is damaged")
    return codes


def from_e8m0(exponents: Tensor) -> Tensor:
    """Turns each byte `e` into 2 ** (e - 127) in bfloat16. 255, which is NaN, becomes infinity."""
    bits = exponents.view(torch.uint8).to(torch.int16) << 7
    return torch.where(bits == 0, 0x40, bits).view(torch.bfloat16)
