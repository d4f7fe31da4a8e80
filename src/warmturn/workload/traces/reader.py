"""What the reader of a format is given, and the checks that readers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from warmturn.workload.recorded import ReadAs

_T = TypeVar("_T")

Tokens = Annotated[int, Meta(ge=0, le=10**8)]
BlockSize = Annotated[int, Meta(ge=1, le=10**6)]
Seconds = Annotated[float, Meta(ge=0, le=10**10)]  # which allows Unix time
Milliseconds = Annotated[float, Meta(ge=0, le=10**13)]


@dataclass(frozen=True)
class ReaderOptions:
    """The options that the reader of every format is given."""

    tokenizer: str | None
    seed: int
    read_as: ReadAs
    progress: Callable[[int], None]  # hears how many more requests were read


def shaped(value: Any, shape: type[_T], path: str = "$") -> _T:
    """Checks a JSON value, found at `path`, against a struct. Numbers may be in quotes."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, within = str(error).partition(" - at `$")
        where = f"{path}{within.rstrip('`')}".removeprefix("$").removeprefix(".")
        raise ValueError(f"{where}: {problem}" if where else problem) from error


def same_block_size(block_size: int, before: int | None) -> int:
    if before not in (None, block_size):
        raise ValueError(
            f"its blocks are of {block_size} tokens, but those before it are of {before}; "
            "one trace has one block size"
        )
    return block_size
