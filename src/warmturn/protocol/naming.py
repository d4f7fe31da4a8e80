"""The names that clients give their conversations."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress

from warmturn.protocol.body import RequestBody

_LONGEST = 200


def conversation_name(body: RequestBody, headers: Mapping[str, str]) -> str | None:
    """The most specific name that the request has. An agent's sub-agents share its session, for
    example, but not its thread."""
    extra = body.model_extra or {}
    claude = (headers.get(f"x-claude-code-{kind}-id") for kind in ("session", "agent"))
    names = (
        "/".join(filter(None, claude)),
        headers.get("thread-id"),
        extra.get("session_id"),
        *map(headers.get, ("x-session-affinity", "x-session-id")),
        extra.get("prompt_cache_key"),
        *map(headers.get, ("session-id", "session_id")),
        _in_metadata(extra),
    )
    name = next((str(name) for name in names if name not in (None, "")), None)
    if name and len(name) > _LONGEST:
        return f"{name[: _LONGEST - 33]}…{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return name


def _in_metadata(extra: dict[str, object]) -> str | None:
    """Finds Claude Code's session in the body, for when a gateway has dropped its headers."""
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        return ascii(json.loads(extra["metadata"]["user_id"])["session_id"]).strip("'")  # type: ignore[index]
    return None
