"""What the router and the replicas say to each other about histories.

A body that carries state is a run of MessagePack frames, each after its length in eight bytes. The
first is a `Lent` or a `Spill`. Each later one maps the names of some records to their bytes.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from itertools import pairwise
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from warmturn.cache.ending import Ending, Stop
from warmturn.cache.forecast import HabitFields, TurnSummary
from warmturn.cache.sharing import MOST_RESUME_POINTS, History, Room
from warmturn.cache.tree import Ids
from warmturn.kernels.step import Bytes
from warmturn.offload.export import Export
from warmturn.server.disagg.messages import PREFIXES

T = TypeVar("T")

LENDER_HEADER = "x-warmturn-lender"  # The tokens that the lender should have, a space, and its URL.
TIMEOUT_S = 5.0  # A replica gives up on a peer after a silence of this length.
_LENGTH_BYTES = 8
_LONGEST_S = 1e10  # three centuries

# The engine trusts what it is given. NaN is within no bounds, so these refuse that too.
_Count = Annotated[int, Meta(ge=0, le=1 << 48)]
_Log = Annotated[float, Meta(ge=0, le=64)]  # of seconds or tokens
_Lateness = Annotated[float, Meta(ge=-1024, le=1024)]
_Duration = Annotated[float, Meta(ge=0, le=_LONGEST_S)]
_Offset = Annotated[float, Meta(ge=-_LONGEST_S, le=_LONGEST_S)]


class Rooms(Struct):
    """The body of `/peers/rooms`: the room of the replicas that take this one's state, by URL."""

    rooms: dict[str, Room]


class OwnRoom(Struct):
    """The response of `/peers/rooms`."""

    room: Room
    s_per_byte: float | None  # of its recent loans
    adopted: list[bytes]  # The `History.key` of each that it has lately taken from a peer.


class LoanRequest(Struct):
    """The body of `/peers/lend`. The lists are for the model, and then for any drafter."""

    fingerprints: list[str]
    held: list[_Count]  # The borrower has full KV up to here.
    ids: bytes
    salt: bytes | None


class LastTurn(Struct):
    """A `TurnSummary`, with bounds on its numbers."""

    start: _Count
    prompt: _Count
    end: _Count
    is_request: bool
    ending: tuple[Stop, bool, _Count]
    habit: tuple[_Count, _Log, _Log, _Log, _Log, _Lateness]
    wait_kind: Annotated[str, Meta(pattern=r"\A(turn|ahead|left [0-9]{1,2})\Z")]
    age_s: _Duration
    young_for_s: _Duration
    due_in_s: tuple[_Offset, _Offset] | None
    has_returned: bool

    @classmethod
    def of(cls, turn: TurnSummary) -> "LastTurn":
        """A client's hint can name any time, so that is brought within the bounds."""
        due_in_s = turn.due_in_s and tuple(min(each, _LONGEST_S) for each in turn.due_in_s)
        fields: dict[str, Any] = vars(turn) | {"due_in_s": due_in_s}
        return cls(**fields)

    def summary(self, ids: Ids) -> TurnSummary:
        if not 0 < self.end <= len(ids):
            raise ValueError("a history's last turn does not fit its tokens")
        fields = msgspec.structs.asdict(self)
        fields.update(ending=Ending(*self.ending), habit=HabitFields(*self.habit))
        return TurnSummary(**fields)


class Lent(Struct):
    """The first frame of the response of `/peers/lend`."""

    size_bytes: _Count  # of all the records
    last_turn: LastTurn | None


class Spill(Struct):
    """The first frame of the body of `/peers/adopt`. The last fields are those of `History`."""

    size_bytes: _Count  # of all the records
    fingerprint: str
    ids: bytes
    salt: bytes | None
    resume_points: tuple[_Count, ...]
    last_turn: LastTurn
    cached_bytes: _Count
    max_price: Annotated[float, Meta(ge=0, le=1e18)]

    @classmethod
    def of(cls, history: History, export: Export) -> "Spill":
        return cls(
            export.size_bytes,
            export.codec.fingerprint.hex(),
            history.ids.tobytes(),
            write_salt(history.salt),
            history.resume_points,
            LastTurn.of(history.last_turn),
            history.size_bytes,
            history.max_price,
        )

    def history(self, most_tokens: int) -> History:
        ids = read_ids(self.ids, most_tokens)
        points = self.resume_points
        is_rising = all(earlier < later for earlier, later in pairwise((0, *points)))
        if not (0 < len(points) <= MOST_RESUME_POINTS and is_rising and points[-1] == len(ids)):
            raise ValueError("a history's resume points do not fit its tokens")
        last_turn = self.last_turn.summary(ids)
        salt = read_salt(self.salt)
        return History(ids, salt, points, last_turn, self.cached_bytes, self.max_price)


def write_salt(salt: str | None) -> bytes | None:
    """A salt from a header may have any bytes, which a MessagePack string cannot hold."""
    return None if salt is None else salt.encode(errors="surrogatepass")


def read_salt(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="surrogatepass")


def read_ids(data: bytes, most_tokens: int) -> Ids:
    ids = np.frombuffer(data, np.int32)
    if not 0 < len(ids) <= most_tokens:
        raise ValueError(f"a history must have from 1 to {most_tokens:,} tokens")
    return ids


async def write_frames(first: Struct, exports: list[Export]) -> AsyncIterator[bytes]:
    """`exports` are the model's and then any drafter's. A worker thread reads and encodes them."""

    def frames() -> Iterator[bytes]:
        yield msgspec.msgpack.encode(first)
        for prefix, export in zip(PREFIXES, exports, strict=False):
            for batch in export.batches():
                yield msgspec.msgpack.encode({prefix + n: each.data for n, each in batch.items()})

    remaining = frames()
    while frame := await asyncio.to_thread(next, remaining, b""):
        yield len(frame).to_bytes(_LENGTH_BYTES, "little")
        yield frame


class FrameReader:
    """Reads a body's frames. It raises `ValueError` if they are malformed or too long."""

    def __init__(self, chunks: AsyncIterable[bytes], longest_bytes: int):
        self._chunks = aiter(chunks)
        self._longest_bytes = longest_bytes
        self._rest = memoryview(b"")

    async def first(self, kind: type[T]) -> T:
        return msgspec.msgpack.decode(await self._frame(), type=kind)

    async def records(self, size_bytes: int) -> dict[str, Bytes]:
        """Reads to the end, which may come before `size_bytes` of records, but not after."""
        records = {}
        while frame := await self._frame():
            for name, data in msgspec.msgpack.decode(frame, type=dict[str, memoryview]).items():
                records[name] = np.frombuffer(data, np.uint8)
                size_bytes -= max(len(data), len(name))
            if size_bytes < 0:
                raise ValueError("it has more records than it announced")
        return records

    async def _frame(self) -> bytes:
        """Returns nothing at the end of the body."""
        length = int.from_bytes(await self._read(_LENGTH_BYTES), "little")
        if length > self._longest_bytes:
            raise ValueError(f"a frame of {length:,} bytes is too long")
        return await self._read(length)

    async def _read(self, count: int) -> bytes:
        """Returns less if the body ends."""
        pieces = []
        while count:
            if not self._rest:
                async with asyncio.timeout(TIMEOUT_S):
                    chunk = await anext(self._chunks, None)
                if chunk is None:
                    break
                self._rest = memoryview(chunk)
            pieces.append(self._rest[:count])
            self._rest = self._rest[count:]
            count -= len(pieces[-1])
        return b"".join(pieces)
