"""Threads for the work that comes before the engine: parsing, tokenising and compiling grammars.

Work of each size has its own, so that a client with huge bodies holds up only other huge bodies.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_BY_SIZE = [  # the largest body of each lane. A context of 200,000 tokens is about 1 MiB
    (64 << 10, ThreadPoolExecutor(4, "warmturn small bodies")),
    (512 << 10, ThreadPoolExecutor(2, "warmturn medium bodies")),
    (2 << 20, ThreadPoolExecutor(2, "warmturn large bodies")),
]
_HUGE = ThreadPoolExecutor(1, "warmturn huge bodies")
_GRAMMARS = ThreadPoolExecutor(2, "warmturn grammars")


async def for_body(size_bytes: int, work: Callable[[], T]) -> T:
    lane = next((lane for most_bytes, lane in _BY_SIZE if size_bytes <= most_bytes), _HUGE)
    return await asyncio.get_running_loop().run_in_executor(lane, work)


async def for_grammar(work: Callable[[], T]) -> T:
    """A short schema can take a second to compile."""
    return await asyncio.get_running_loop().run_in_executor(_GRAMMARS, work)
