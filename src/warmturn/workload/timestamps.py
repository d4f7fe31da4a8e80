"""Finds the time of a logged request or message, as loggers write it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

_STARTS = (
    *("timestamp", "@timestamp", "ts", "t", "start_time", "startTime"),
    *("created_at", "createdAt", "created", "time"),
)
_ENDS = ("end_time", "endTime")
_LATEST_S = 1e10  # a larger number is in milliseconds, microseconds or nanoseconds
_UNIX_TIME_S = 1e9  # September 2001


def start_s(holder: Mapping[str, Any]) -> float | None:
    """When it was sent, in seconds. Raises ValueError."""
    return _find(holder, _STARTS)


def end_s(holder: Mapping[str, Any]) -> float | None:
    """When its reply ended, in seconds. Raises ValueError."""
    return _find(holder, _ENDS)


def _find(holder: Mapping[str, Any], names: Sequence[str]) -> float | None:
    for name in names:
        if holder.get(name) in (None, ""):
            continue
        time_s = _seconds(name, holder[name])
        if name != "time" or time_s >= _UNIX_TIME_S:  # a small `time` is as often a duration
            return time_s
    return None


def _seconds(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        for per_s in (1, 1e3, 1e6, 1e9):
            if 0 <= (time_s := float(value) / per_s) <= _LATEST_S:
                return time_s
    with suppress(AttributeError, ValueError):
        moment = datetime.fromisoformat(value.strip().upper().removesuffix(" UTC"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(
        f'"{name}" is {value!r:.60}, which is not a time; '
        "give Unix time, or ISO 8601 such as 2026-01-31T09:30:00Z"
    )
