"""Safetensors files, read a few rows at a time."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels.coding import GROUP, Codes, from_mxfp4

_RENAMED = {
    r"\b_orig_mod\.": "",  # which torch.compile adds, as DistributedDataParallel does `module`
    r"^(module\.|model\.|language_model\.|backbone\.)+": "",
    r"^blocks\.": "layers.",  # as transformers saves Kimi K2.5
    r"^embeddings\.": "embed_tokens.",
    r"^(norm_f|embedding_norm)\.": "norm.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.self_attn\.([qk])_layernorm\.": r".self_attn.\1_norm.",
    r"\.moe\.(gate|up|down)_proj\.weight": r".mlp.experts.\1_proj",
    r"\.moe\.router_bias$": ".mlp.gate.e_score_correction_bias",
    r"\.share_expert\.": ".mlp.shared_experts.",
    r"\.(block_sparse_moe|feed_forward|moe)\.": ".mlp.",
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"\.mlp\.router\.layer\.": ".mlp.router.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
_READ_ELEMENTS = 1 << 23
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file, which is read only when asked for."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, *index: int | slice) -> Tensor:
        # Opened anew each time: a file that stays mapped keeps all that was read in memory.
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_slice(self.key)[index or slice(None)]
            return tensor

    def pieces(self) -> Iterator[Tensor]:
        return map(self.read, _slices(range(self.shape[0]), math.prod(self.shape[1:])))

    def equals(self, other: "Stored") -> bool:
        if not self.shape or self.shape != other.shape:
            return False
        return all(map(torch.equal, self.pieces(), other.pieces()))


def list_tensors(files: Sequence[Path]) -> dict[str, Stored]:
    """By their names without the prefixes, and with one name for what families call variously."""
    found: dict[str, Stored] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 - it is not a dict
                    name, tensor = key, file.get_slice(key)
                    for old, new in _RENAMED.items():
                        name = re.sub(old, new, name)
                    stored = Stored(path, key, tuple(tensor.get_shape()), tensor.get_dtype())
                    if (first := found.setdefault(name, stored)) is not stored:
                        _check_repeat(first, stored)
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read {path}: {_diagnosis(path) or error}") from error
    return found


def _check_repeat(first: Stored, second: Stored) -> None:
    if not first.equals(second):
        raise SetupError(
            f"{first.path.name} and {second.path.name} hold different values of {second.key}"
        )


def _diagnosis(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return "it is only a Git LFS pointer; run `git lfs pull`"
    return None


Form = Literal["plain", "transposed", "mxfp4"]


@dataclass(frozen=True)
class Rows:
    """Some rows of a stored matrix; by default all of them."""

    name: str
    shape: tuple[int, int]  # outputs and inputs
    start: int = 0
    count: int | None = None
    step: int = 1
    expert: int = 0
    stacked: int = 0  # how many experts the tensor has, if it has a dimension for them
    form: Form = "plain"

    @property
    def span(self) -> range:
        return range(self.shape[0])[self.start :: self.step][: self.count]

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        stack = (self.stacked,) if self.stacked else ()
        if self.form == "mxfp4":
            groups = (*stack, self.shape[0], self.shape[1] // GROUP)
            return {f"{self.name}_blocks": (*groups, GROUP // 2), f"{self.name}_scales": groups}
        return {self.name: stack + (self.shape[::-1] if self.form == "transposed" else self.shape)}

    def read(self, stored: dict[str, Stored]) -> Iterator[Tensor | Codes]:
        tensors, stack = [stored[n] for n in self.tensors], (self.expert,) if self.stacked else ()
        for rows in _slices(self.span, self.shape[1]):
            if self.form == "transposed":
                yield tensors[0].read(*stack, slice(None), rows).T
            elif self.form == "mxfp4":
                yield from_mxfp4(*(each.read(*stack, rows) for each in tensors))
            else:
                yield tensors[0].read(*stack, rows)


def _slices(rows: range, row_elements: int) -> Iterator[slice]:
    count = max(1, _READ_ELEMENTS // row_elements)
    for at in range(0, len(rows), count):
        yield slice(rows[at], rows[at : at + count][-1] + 1, rows.step)
