"""warmturn's public Python API is the names in `__all__`. Every other module is internal."""

from typing import TYPE_CHECKING

from warmturn.errors import RequestError, SetupError, WarmturnError

if TYPE_CHECKING:
    from warmturn.llm import LLM, Completion

__all__ = ["LLM", "Completion", "RequestError", "SetupError", "WarmturnError"]


def __getattr__(name: str) -> object:
    """Imports torch only when the runtime is asked for."""
    if name in ("LLM", "Completion"):
        from warmturn import llm

        return getattr(llm, name)
    raise AttributeError(f"module 'warmturn' has no attribute {name!r}")
