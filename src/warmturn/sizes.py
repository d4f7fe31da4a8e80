"""Byte counts as people write them."""

import re
from fractions import Fraction

from warmturn.errors import SetupError

_PREFIXES = "KMGT"
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE | re.ASCII)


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
