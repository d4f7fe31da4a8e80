"""The tensors of a checkpoint, which are read a few rows at a time."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels.coding import Codes, Coding

# These substitutions are made in order, and give each tensor the name that the families ask for.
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
    r"\.transformer\.shared_head\.": ".shared_head.",  # Step's MTP layers
    r"\.share_expert\.": ".mlp.shared_experts.",
    r"\.(block_sparse_moe|feed_forward|moe)\.": ".mlp.",
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"\.mlp\.router\.layer\.": ".mlp.router.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
FLOAT_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_DTYPES = FLOAT_DTYPES | {
    **dict.fromkeys(("U8", "F8_E8M0"), torch.uint8),
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_READ_ELEMENTS = 1 << 23
_LFS_POINTER = b"version https://git-lfs"


Index = tuple[int | slice, ...]
Tensors = dict[str, "Stored"]


@dataclass(frozen=True)
class Stored:
    """A tensor of a checkpoint, which is read only when asked for.

    A quantised matrix has a `coding`, and its `shape` is that of the weights that it stands for.
    `fetch` takes an index of the leading dimensions, and gives `Codes` for such a matrix's rows.
    """

    path: Path
    key: str  # Its name in the file.
    shape: tuple[int, ...]
    dtype: str
    fetch: Callable[[Index], Tensor | Codes]
    coding: Coding | None = None
    is_reordered: bool = False  # Its `Codes` have an `order`.
    transposed: "Callable[[], Stored] | None" = None  # Gives its transpose, if its format can.

    def read(self, *index: int | slice) -> Tensor:
        """Reads all of it or a part, and decodes it if it is quantised."""
        if self.coding and len(self.shape) > 2 and not index:
            return torch.stack([self.read(each, slice(None)) for each in range(self.shape[0])])
        found = self.fetch(index or (slice(None),) * bool(self.shape))
        return found.decode()[:, : self.shape[-1]] if isinstance(found, Codes) else found

    def pieces(self) -> Iterator[Tensor]:
        """Reads all of it, a few rows at a time."""
        return map(self.read, _slices(range(self.shape[0]), math.prod(self.shape[1:])))

    def equals(self, other: "Stored") -> bool:
        if not self.shape or self.shape != other.shape:
            return False
        return all(map(torch.equal, self.pieces(), other.pieces()))


def _fetch(path: Path, offset: int, dtype: str, shape: tuple[int, ...], index: Index) -> Tensor:
    """Maps just this tensor, since a file that stays mapped keeps all that was read in memory."""
    if dtype not in _DTYPES:
        raise SetupError(f"{path} has a tensor of the type {dtype}, which is not served")
    size_bytes = math.prod(shape) * _DTYPES[dtype].itemsize
    data = torch.from_numpy(np.memmap(path, np.uint8, "c", offset, (size_bytes,)))
    return data.view(_DTYPES[dtype]).view(shape)[index]


def list_tensors(files: Sequence[Path]) -> Tensors:
    """Lists the tensors of safetensors files, under the names that `_RENAMED` gives them."""
    found: Tensors = {}
    for path in files:
        for stored in _read_header(path):
            name = stored.key
            for old, new in _RENAMED.items():
                name = re.sub(old, new, name)
            if (first := found.setdefault(name, stored)) is not stored:
                _check_repeat(first, stored)
    return found


def _read_header(path: Path) -> Iterator[Stored]:
    """The library checks the file, but does not give offsets. To open the file with it for each
    read would parse the whole header each time, which is slow with thousands of experts."""
    try:
        with safe_open(path, "np"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read {path}: {_diagnosis(path) or error}") from error
    for key in sorted(header.keys() - {"__metadata__"}):
        entry = header[key]
        shape = tuple(entry["shape"])
        fetch = partial(_fetch, path, start + entry["data_offsets"][0], entry["dtype"], shape)
        yield Stored(path, key, shape, entry["dtype"], fetch)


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


Form = Literal["plain", "transposed"]


@dataclass(frozen=True)
class Rows:
    """Some rows of a stored matrix; by default all of them."""

    name: str
    shape: tuple[int, int]  # outputs and inputs
    start: int = 0
    count: int | None = None
    step: int = 1
    expert: int = 0  # which matrix of a stack
    stacked: int = 0  # how many experts the tensor has, if it has a dimension for them
    form: Form = "plain"  # "transposed" if it is stored as [input, output]

    @property
    def span(self) -> range:
        return range(self.shape[0])[self.start :: self.step][: self.count]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        stack = (self.stacked,) if self.stacked else ()
        return stack + (self.shape[::-1] if self.form == "transposed" else self.shape)

    def read(self, stored: Stored) -> Iterator[Tensor | Codes]:
        stack = (self.expert,) if self.stacked else ()
        for rows in _slices(self.span, self.shape[1]):
            if self.form == "transposed":
                yield stored.read(*stack, slice(None), rows).T
            else:
                yield stored.fetch((*stack, rows))


def _slices(rows: range, row_elements: int) -> Iterator[slice]:
    count = max(1, _READ_ELEMENTS // row_elements)
    for at in range(0, len(rows), count):
        yield slice(rows[at], rows[at : at + count][-1] + 1, rows.step)
