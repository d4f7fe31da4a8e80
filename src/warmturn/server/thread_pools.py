"""Thread pools that parse and tokenise requests and compile their grammars, off the event loop.

Each pool is for one range of request body sizes. Keeping the sizes apart means that a huge
body delays only other huge bodies. Grammars have a pool of their own.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# The largest body in bytes, and its pool. A context of 200,000 tokens is about 1 MiB.
_BY_SIZE = [
    (64 << 10, ThreadPoolExecutor(4, "warmturn small bodies")),
    (512 << 10, ThreadPoolExecutor(2, "warmturn medium bodies")),
    (2 << 20, ThreadPoolExecutor(2, "warmturn large bodies")),
]
_HUGE = ThreadPoolExecutor(1, "warmturn huge bodies")
_GRAMMARS = ThreadPoolExecutor(2, "warmturn grammars")


async def for_body(size_bytes: int, work: Callable[[], T]) -> T:
    """Runs `work` in the pool for a request body of this size, and returns its result."""
    pool = next((pool for most_bytes, pool in _BY_SIZE if size_bytes <= most_bytes), _HUGE)
    return await asyncio.get_running_loop().run_in_executor(pool, work)


async def for_grammar(work: Callable[[], T]) -> T:
    """Runs `work`, which compiles a grammar, in the grammar pool. The body's size says little
    about that cost, since even a short schema can take a second to compile."""
    return await asyncio.get_running_loop().run_in_executor(_GRAMMARS, work)
