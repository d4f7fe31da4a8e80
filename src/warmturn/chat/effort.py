"""Turns the reasoning effort that a client asks for into what a template knows."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmturn.dialogue import Json

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def probe_efforts(source: str, accepts: Callable[[str], bool]) -> tuple[str, ...]:
    """The levels that a template takes. If it names several, it knows only those."""
    if "reasoning_effort" not in source:
        return ()
    accepted = tuple(filter(accepts, EFFORTS))
    named = tuple(level for level in accepted if re.search(f"[\"']{level}[\"']", source))
    return named if len(named) > 1 else accepted


def fit_effort(variables: Mapping[str, Any], levels: Sequence[str]) -> Json:
    """An effort turns reasoning on or off, unless `enable_thinking` says which. Of two levels that
    are as near, the higher is taken. A word that is no level is the template's to judge."""
    is_off = variables.get("enable_thinking") is False
    effort = variables.get("reasoning_effort") or ("none" if is_off else None)
    if effort not in EFFORTS:
        return dict(variables)
    wanted = EFFORTS.index(effort)
    candidates = [level for level in reversed(levels) if level != "none" or effort == "none"]
    nearest = min(candidates, key=lambda level: abs(EFFORTS.index(level) - wanted), default=effort)
    return {"enable_thinking": effort != "none", **variables, "reasoning_effort": nearest}
