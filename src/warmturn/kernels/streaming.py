"""Copies host memory. With AVX2, it does not bring the target into the processor's cache."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import addressof, c_char, c_int64, c_void_p
from functools import cache

from warmturn.errors import SetupError
from warmturn.kernels.library import libraries
from warmturn.kernels.step import Bytes


def stream_into(pieces: Sequence[Bytes], source: Bytes) -> None:
    """Fills contiguous pieces, none of which is empty, with the bytes of `source` in order."""
    if sum(map(len, pieces)) != len(source) or not source.flags.c_contiguous:
        raise ValueError("the source does not match the pieces")
    if native := _native():
        table = array("q")
        for piece in pieces:
            table.extend((addressof(c_char.from_buffer(piece.data)), len(piece)))
        native(table.buffer_info()[0], len(pieces), source.ctypes.data)
        return
    end = 0
    for piece in pieces:
        piece[:] = source[end : end + len(piece)]
        end += len(piece)


@cache
def _native() -> Callable[[int, int, int], None] | None:
    """The function of csrc/streaming.c, unless the package runs without the native kernels."""
    with suppress(SetupError):
        if found := libraries():
            function = found[0].functions["stream_into"]
            function.argtypes = (c_void_p, c_int64, c_void_p)
            function.restype = None
            return function
    return None
