"""The options that every command which listens has."""

import math
from typing import Annotated

from typer import BadParameter, Option

SHUTDOWN_TIMEOUT_S = 30


def _finite(seconds: float) -> float:
    if not math.isfinite(seconds):
        raise BadParameter(f"{seconds} is not a number of seconds")
    return seconds


AllowedHosts = Annotated[
    list[str] | None,
    Option(help="A name that clients may reach it by, *.NAME or *; once for each."),
]
AllowedOrigins = Annotated[
    list[str] | None,
    Option(help="The origin of web pages that may call it, or *; once for each."),
]
MetricsKey = Annotated[str | None, Option(help="A key that reads /metrics, and nothing else.")]
ShutdownTimeout = Annotated[
    float,
    Option(min=0, callback=_finite, help="Seconds that running requests get after SIGTERM."),
]
