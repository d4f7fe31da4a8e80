"""Sizes and counts as people write them."""

import re
from contextlib import suppress
from fractions import Fraction

from warmturn.errors import SetupError

_PREFIXES = "KMGT"
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE | re.ASCII)
_COUNT = re.compile(r"\s*(\d{1,18}(?:\.\d{1,18})?)([kmgKMG])\s*", re.ASCII)


def parse_count(count: int | str) -> int:
    """Reads a whole number. As in vLLM, `4k` is 4,000 and `4K` is 4,096, and so for m and g."""
    with suppress(ValueError):
        return int(count)
    if match := _COUNT.fullmatch(str(count)):
        number, suffix = match.groups()
        power = _PREFIXES.index(suffix.upper()) + 1
        exact = Fraction(number) * (1024 if suffix.isupper() else 1000) ** power
        if exact.denominator == 1:
            return int(exact)
    raise SetupError(f"{count!r} is not a whole number; write it like 4096, 4k or 4K")


def parse_size(size: int | str) -> int:
    """Reads `512MiB` (powers of 1,024), `1.5G` (powers of 1,000) or a plain number of bytes."""
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise SetupError(f"{size!r} is not a size; write it like 512MiB, 1.5G or 1048576")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def format_size(size_bytes: int) -> str:
    power = min((max(size_bytes, 1).bit_length() - 1) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size_bytes} B"
    return f"{size_bytes / 1024**power:.1f} {_PREFIXES[power - 1]}iB"
