"""The runtime without HTTP."""

from warmturn.llm.asynchronous import AsyncLLM
from warmturn.llm.blocking import LLM
from warmturn.llm.results import Completion, Delta

__all__ = ["LLM", "AsyncLLM", "Completion", "Delta"]
