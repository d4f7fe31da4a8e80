"""The device cache that a server needs before it accepts a request."""

from collections.abc import Iterable
from dataclasses import replace

from warmturn.kernels.step import PAGE_TOKENS
from warmturn.plan.setup import Setup
from warmturn.plan.units import round_size_up
from warmturn.pool.pages import Geometry
from warmturn.workload.trace import TraceEntry


def request_bytes(setup: Setup, entry: TraceEntry) -> int:
    """The smallest pool in which the server runs this request to the end of its reply."""
    return _pool_bytes(setup, _tokens(entry))


def least_device_bytes(setup: Setup, entries: Iterable[TraceEntry]) -> int:
    """The smallest pool that runs all these requests, rounded up to a size that prints in full."""
    return round_size_up(_pool_bytes(setup, max(map(_tokens, entries))))


def _tokens(entry: TraceEntry) -> int:
    return entry.prompt_tokens + max(1, entry.output_tokens)


def _pool_bytes(setup: Setup, tokens: int) -> int:
    layout = setup.layout
    server = setup.server
    tokens = min(tokens, setup.context_tokens or tokens)
    tokens += -tokens % setup.block_tokens
    geometry = Geometry(replace(layout, tokens_per_id=1), setup.block_bytes, ())
    pages_bytes = geometry.request_bytes(tokens)
    if server:
        return pages_bytes + server.recurrent_blocks * server.block_bytes
    # The server keeps conv state in float32 and pads to whole blocks, which a config does not show.
    # A page is some whole number of blocks.
    page_bytes = PAGE_TOKENS * layout.full_bytes_per_token or 1
    return pages_bytes + -(-2 * layout.recurrent_bytes // page_bytes) * page_bytes
