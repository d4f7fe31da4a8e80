"""Keys and values in the pool's tensor, as the reference kernels write and read them."""

import torch
from torch import Tensor

from warmturn.cache.kv_format import KvFormat
from warmturn.kernels.step import PAGE_TOKENS

KV_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
_LARGEST_CODE = {torch.int8: 127, torch.float8_e4m3fn: 448}
_LEAST_SCALE = 2.0**-100  # as in csrc/kv.h

Places = tuple[Tensor, Tensor, Tensor]  # Blocks, pieces of those blocks, and tokens of a page.


def quantise_kv(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns codes, and a bfloat16 scale for each run of the last dimension."""
    largest = x.abs().amax(-1, keepdim=True)
    scales = (largest / _LARGEST_CODE[dtype]).clamp(min=_LEAST_SCALE).bfloat16()
    codes = x / scales.float()
    return (codes if dtype.is_floating_point else codes.round()).to(dtype), scales


class KvPieces:
    """A view of the pool as pieces. A piece is one head's keys, or its values, for one page."""

    def __init__(self, pool: Tensor, kv_format: KvFormat, head_dim: int, are_keys: bool):
        self.piece_bytes = PAGE_TOKENS * kv_format.size_bytes(head_dim)
        self.per_block = pool.shape[1] * pool.itemsize // self.piece_bytes
        self._dtype = pool.dtype
        # Codes are moved as plain bytes, because PyTorch cannot index fp8 on every device.
        pieces = pool.view(torch.uint8) if kv_format.values_per_scale else pool
        pieces = pieces.unflatten(1, (self.per_block, -1))
        codes = pieces[..., : PAGE_TOKENS * head_dim]
        # Both are [block, piece, token, dimension or copy of the scale].
        self._codes = (
            codes.unflatten(2, (head_dim, PAGE_TOKENS)).mT
            if are_keys
            else codes.unflatten(2, (PAGE_TOKENS, head_dim))
        )
        self._scales = None
        if kv_format.values_per_scale:
            scales = pieces[..., PAGE_TOKENS * head_dim :].view(torch.bfloat16)
            self._scales = scales.unflatten(2, (-1, PAGE_TOKENS)).mT

    def write(self, places: Places, x: Tensor) -> None:
        """Rounds and stores x, which is [token, head, dimension]."""
        if self._scales is None:
            self._codes[places] = x.to(self._dtype)
            return
        codes, scales = quantise_kv(x, self._dtype)
        self._codes[places] = codes.view(torch.uint8)
        self._scales[places] = scales

    def copy(self, sources: Places, targets: Places) -> None:
        """Copies what is stored, without rounding it again."""
        self._codes[targets] = self._codes[sources]
        if self._scales is not None:
            self._scales[targets] = self._scales[sources]

    def read(self, places: Places) -> Tensor:
        """Returns float32, as [token, head, dimension]."""
        x: Tensor = self._codes[places].view(self._dtype).float()
        return x if self._scales is None else x * self._scales[places][..., :1].float()
