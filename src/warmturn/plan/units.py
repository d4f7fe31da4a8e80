"""Sizes, counts and times, short enough for a table."""

from warmturn.sizes import format_size, parse_size

_TIME_UNITS = ((2 * 86400, 86400, "days"), (2 * 3600, 3600, "h"), (120, 60, "min"), (1, 1, "s"))


def size_text(size_bytes: int, digits: int = 4) -> str:
    unit = format_size(size_bytes).split()[1]
    return f"{_rounded(size_bytes / parse_size(f'1{unit}'), digits)} {unit}"


def round_size(size_bytes: int) -> int:
    """Within 0.5%, a size that is printed in full, and so can be given back as an option."""
    return parse_size(size_text(size_bytes, digits=3))


def round_size_up(size_bytes: int) -> int:
    """Like `round_size`, but never below the size given."""
    tried_bytes = size_bytes
    while (rounded_bytes := round_size(tried_bytes)) < size_bytes:
        tried_bytes += size_bytes // 1000 + 1
    return rounded_bytes


def count_text(count: float) -> str:
    count = float(f"{count:.3g}")
    power = sum(count >= 1000**power for power in range(1, 5))
    return _rounded(count / 1000**power) + ("", "k", "M", "B", "T")[power]


def time_text(time_s: float) -> str:
    for least_s, unit_s, unit in _TIME_UNITS:
        if time_s >= least_s:
            return f"{_rounded(time_s / unit_s)} {unit}"
    return f"{round(time_s * 1000)} ms"


def _rounded(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):.15g}"
