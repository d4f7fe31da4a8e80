"""Looks over the `WARMTURN_` environment variables before a command reads them."""

import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

PREFIX = "WARMTURN"

# Kubernetes gives every pod these for each service whose name is `warmturn`, or begins with it.
_SERVICE_LINK = re.compile(
    r"WARMTURN(_\w+)?_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP)(_\w+)?)"
)
_SERVICE_PORT = re.compile(r"WARMTURN(_\w+)?_PORT")


def drop_service_links() -> None:
    """Removes Kubernetes' variables. One of them, `WARMTURN_PORT=tcp://...`, is also an option."""
    for name, value in list(os.environ.items()):
        is_url = value.startswith(("tcp://", "udp://"))
        if _SERVICE_LINK.fullmatch(name) or (_SERVICE_PORT.fullmatch(name) and is_url):
            del os.environ[name]


def ignored_variables(root: Any) -> Iterator[str]:
    """A warning for each variable that no command under the Typer command `root` reads, and for
    each key that is empty."""
    known = set(_variables(root))
    for name in sorted(os.environ):
        if name.upper().startswith(f"{PREFIX}_") and name not in known:
            close = get_close_matches(_short(name).upper(), map(_short, known), 1, 0.7)
            hint = f"; did you mean {PREFIX}_{close[0]}?" if close else ""
            yield f"{name} is not an option, and is ignored{hint}"
        elif name in known and name.endswith("_KEY") and not os.environ[name]:
            yield f"{name} is empty, and is ignored"


def _short(name: str) -> str:
    return name[len(PREFIX) + 1 :]


def _variables(root: Any) -> Iterator[str]:
    for command in root.commands.values():
        for parameter in command.params:
            named = parameter.envvar or []
            yield from [named] if isinstance(named, str) else named
            if getattr(parameter, "allow_from_autoenv", False):
                yield f"{PREFIX}_{parameter.name.upper()}"
