"""The dtypes of KV, and how many bytes each takes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

VALUE_BYTES = {"bfloat16": 2, "float32": 4, "int8": 1, "fp8": 1}
SCALE_BYTES = 2  # A scale is a bfloat16.


@dataclass(frozen=True)
class KvFormat:
    """How a model's keys and values are stored.

    With `int8` and `fp8`, each head's key or value has one scale for each token. In a model whose
    heads differ in size, a larger head repeats its scale once for each `values_per_scale` values.
    Bytes then stay in proportion to values, so that all layers can share blocks of one size.
    """

    dtype: str
    values_per_scale: int = 0  # It is 0 if there are no scales.

    @classmethod
    def for_heads(cls, dtype: str, head_dims: Iterable[int]) -> Self:
        """The format for a model whose KV heads have these sizes."""
        return cls(dtype, math.gcd(*head_dims) if VALUE_BYTES[dtype] == 1 else 0)

    @property
    def value_bytes(self) -> int:
        return VALUE_BYTES[self.dtype]

    @property
    def is_quantised(self) -> bool:
        return self.value_bytes == 1

    def slice_bytes(self, width: int) -> int:
        """The bytes that one token has in a `Part` of that width, with any scale."""
        return width * self.value_bytes + SCALE_BYTES * self.is_quantised

    def scales(self, values: int) -> int:
        """How many scales are stored with that many values, which must be whole heads."""
        return values // self.values_per_scale if self.values_per_scale else 0

    def size_bytes(self, values: int) -> int:
        """The bytes of that many values, with their scales."""
        return values * self.value_bytes + self.scales(values) * SCALE_BYTES
