"""Keeps a fault in explaining from failing a request."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def explaining() -> Iterator[None]:
    """Logs any error within, and goes on after the block. It must change no state of the cache."""
    try:
        yield
    except Exception:
        log_fault()


def log_fault() -> None:
    """Logs the exception in hand, for code that runs too often to afford `explaining`."""
    log.exception("A turn could not be explained")
