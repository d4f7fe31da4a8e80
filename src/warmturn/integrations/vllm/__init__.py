"""warmturn's lower tiers inside vLLM. docs/guides/vllm.md is its manual.

Only `connector` and `prometheus` import vLLM. The rest take its objects as they come.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmturn.integrations.vllm.connector import WarmturnConnector

__all__ = ["WarmturnConnector"]


def __getattr__(name: str) -> object:
    if name == "WarmturnConnector":
        from warmturn.integrations.vllm import connector

        return connector.WarmturnConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
