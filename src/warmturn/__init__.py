"""warmturn's public Python API is the names in `__all__`. Every other module is internal."""

from typing import TYPE_CHECKING

from warmturn.errors import RequestError, SetupError, WarmturnError

if TYPE_CHECKING:
    from warmturn.llm import LLM, AsyncLLM, Completion, Delta

    __version__: str

__all__ = [
    "LLM",
    "AsyncLLM",
    "Completion",
    "Delta",
    "RequestError",
    "SetupError",
    "WarmturnError",
    "__version__",
]


def __getattr__(name: str) -> object:
    """Imports torch only when the runtime is asked for."""
    if name == "__version__":
        from importlib.metadata import version

        return version("warmturn")
    if name in __all__:
        from warmturn import llm

        return getattr(llm, name)
    raise AttributeError(f"module 'warmturn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
