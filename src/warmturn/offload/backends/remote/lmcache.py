"""Records in LMCache's server, which evicts them, and passes them on to its L2 adapters.

LMCache stores a tensor for each chunk of a model's tokens, and all of a model's tensors have one
shape. So each size of record is a model to it, and a record is the one chunk of a prompt whose
token ids are a hash of the record's name. Other engines can share the server, but not the records.
"""

import http.client
import json
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
from blake3 import blake3
from msgspec import msgpack

from warmturn.kernels.step import Bytes
from warmturn.offload.backends.lmcache_rpc import Call, Connection

TIMEOUT_S = 2.0
_SLOWEST_BYTES_PER_S = 2 << 20  # ZeroMQ shows no progress within a message, so size adds time.
_PORT = 5555
_HTTP_PORT = 8080
_ALIGNMENT_BYTES = 4096  # LMCache allocates multiples of this, and direct I/O needs them.
_REFRESH_S = 600  # By default the server forgets a model after an hour's silence.
_LOOKUP_WAIT_S = 0.02  # A wait holds one of the server's threads, of which it may have only one.
_L2_AT_ONCE = 16  # A lookup copies what it finds from L2 to L1, and locks it there.
_MOST_L2_MISSES = 64
_DELETE_PAUSES_S = (0, 0.1, 0.5)  # A record cannot be deleted while it is being read.
_KV_RANK = 1 << 24 | 1 << 8  # LMCache's code for the only rank of one.
_FIRST_HASH = blake3(bytes(12)).digest()  # LMCache's chain of chunk hashes starts from this.


def connect(url: str, prefix: str, largest_batch_bytes: int) -> "LMCacheBackend":
    return LMCacheBackend(url, prefix)


@dataclass(frozen=True)
class _Chunk:
    """A record as LMCache knows it, during one of our calls."""

    model: str
    instance_id: int
    record_bytes: int
    tokens: bytes  # Four bytes for each.
    request_id: str

    @property
    def shape(self) -> list[int]:
        return [1, 1, _padded(self.record_bytes)]

    @property
    def digest(self) -> bytes:
        """With `owner`, this is the key that the server derives from `key`."""
        return blake3(_FIRST_HASH + self.tokens).digest()

    @property
    def owner(self) -> dict[str, Any]:
        return {"model_name": self.model, "kv_rank": _KV_RANK}

    @property
    def key(self) -> dict[str, Any]:
        return {
            "model_name": self.model,
            "world_size": 1,
            "worker_id": 0,
            "token_bytes": self.tokens,
            "start": 0,
            "end": len(self.tokens) // 4,
            "request_id": self.request_id,
            "num_kv_readers": 1,
        }


class _Client:
    """A connection, and what has been agreed on it."""

    def __init__(self, host: str, port: int):
        self.connection = Connection(host, port)
        self.chunk_tokens = 0
        self.registered_s: dict[str, float] = {}  # by model

    def call(self, calls: Iterable[Call], moved_bytes: int = 0) -> list[Any]:
        return self.connection.call(list(calls), TIMEOUT_S + moved_bytes / _SLOWEST_BYTES_PER_S)


class LMCacheBackend:
    """A client of `lmcache server`. Records move over ZeroMQ, but only HTTP can delete them."""

    def __init__(self, url: str, prefix: str):
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        self._http_port = int(options.pop("http_port", _HTTP_PORT))
        if options or parts.path.strip("/") or parts.fragment or not 0 < self._http_port < 1 << 16:
            raise ValueError("it has a path, an unknown option, or a port out of range")
        self._host = parts.hostname or "127.0.0.1"
        self._port = parts.port or _PORT
        self._api_key = unquote(parts.password or "")
        self._prefix = prefix.replace(":", "-")  # L2 adapters make file names of it.
        self._local = threading.local()
        self._may_have_l2 = True
        self._status_s = -math.inf  # When the server was last asked for that.

    def learn_sizes(self, record_bytes: Callable[[str], int]) -> None:
        self._record_bytes = record_bytes

    def has(self, names: Sequence[str]) -> list[bool]:
        """Asking counts as a use. L1 answers for many records at once, but L2 only for one at a
        time. So L2 is left alone after some misses, as callers put the most useful names first."""
        client = self._client()
        with self._closed_on_fault(client):
            found = _are_in_l1(client, self._chunks(client, names))
        absent = [index for index, is_there in enumerate(found) if not is_there]
        misses = 0
        for start in range(0, len(absent) if self._may_have_l2 else 0, _L2_AT_ONCE):
            some = absent[start : start + _L2_AT_ONCE]
            with self._session([names[index] for index in some]) as (client, chunks):
                hits = _look_up_and_lock(client, chunks)
                client.call(("free_lookup_locks", c.key, 1, ()) for c in compress(chunks, hits))
            for index in compress(some, hits):
                found[index] = True
            if (misses := misses + hits.count(False)) >= _MOST_L2_MISSES:
                break
        return found

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        with self._session(list(sizes)) as (client, chunks):
            found = list(compress(chunks, _look_up_and_lock(client, chunks)))
            calls = (("prepare_retrieve", each.key, each.instance_id) for each in found)
            size_bytes = sum(each.record_bytes for each in found)
            replies = dict(zip(found, client.call(calls, size_bytes), strict=True))
            client.call(("commit_retrieve", each.key, each.instance_id) for each in found)
        return (_unpacked(each, replies.get(each)) for each in chunks)

    def write(self, records: Mapping[str, Bytes]) -> None:
        with self._session(list(records)) as (client, chunks):
            client.call(("prepare_store", each.key, each.instance_id, ()) for each in chunks)
            calls = (
                ("commit_store", each.key, each.instance_id, _packed(each, record))
                for each, record in zip(chunks, records.values(), strict=True)
            )
            client.call(calls, sum(each.record_bytes for each in chunks))
        if not all(self.has(list(records))):  # It reports success even when it had no room.
            raise OSError("LMCache lost a write: it is full, or its hash is not blake3")

    def delete(self, names: Sequence[str]) -> None:
        for pause_s in _DELETE_PAUSES_S:
            time.sleep(pause_s)
            chunks = self._chunks(self._client(), names)
            keys = [{"chunk_hash_hex": each.digest.hex()} | each.owner for each in chunks]
            adapters = self._http("GET", "/config/adapters")["adapters"]
            places = [{"tier": "l2", "adapter": each["type_name"]} for each in adapters]
            for place in ({"tier": "l1"}, *places):
                self._http("DELETE", "/cache/objects", {"keys": keys} | place)
            if not (names := list(compress(names, self.has(names)))):
                return
        raise OSError("LMCache did not delete records that were in use")

    @contextmanager
    def _session(self, names: Sequence[str]) -> Iterator[tuple[_Client, list[_Chunk]]]:
        """Registers the records' models first, and makes the server forget the requests after."""
        client = self._client()
        with self._closed_on_fault(client):
            chunks = self._chunks(client, names)
            _register(client, chunks)
            yield client, chunks
            client.call(("end_session", each.request_id) for each in chunks)

    def _client(self) -> _Client:
        client: _Client | None = getattr(self._local, "client", None)
        if client and client.connection.is_lost:
            self._close(client)
            client = None
        if client is None:
            self._local.client = client = _Client(self._host, self._port)
            with self._closed_on_fault(client):
                (client.chunk_tokens,) = client.call([("get_chunk_size",)])
                _register(client, self._chunks(client, [""]))  # to find out now if it is refused
        if time.monotonic() - self._status_s > _REFRESH_S:
            self._status_s = time.monotonic()
            self._may_have_l2 = True
            with suppress(OSError, LookupError, TypeError):
                status = self._http("GET", "/status", timeout_s=TIMEOUT_S / 2)
                self._may_have_l2 = status["storage_manager"]["num_l2_adapters"] > 0
        return client

    def _close(self, client: _Client) -> None:
        """The next server to answer may be set up differently."""
        self._local.client = None
        self._status_s = -math.inf
        client.connection.close()

    @contextmanager
    def _closed_on_fault(self, client: _Client) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._close(client)
            raise

    def _chunks(self, client: _Client, names: Sequence[str]) -> list[_Chunk]:
        call_id = uuid.uuid4().hex
        chunks = []
        for index, name in enumerate(names):
            size_bytes = self._record_bytes(name)
            model = f"{self._prefix}{_padded(size_bytes)}"
            # All servers share a model's registration, so none is left behind when one stops.
            instance_id = int.from_bytes(blake3(model.encode()).digest(7))
            tokens = blake3(name.encode()).digest(4 * client.chunk_tokens)
            chunks.append(_Chunk(model, instance_id, size_bytes, tokens, f"{call_id}-{index}"))
        return chunks

    def _http(self, method: str, path: str, body: object = None, timeout_s: float = 10) -> Any:
        """A fault here is no `ConnectionError`, since all but deleting may still work."""
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        connection = http.client.HTTPConnection(self._host, self._http_port, timeout_s)
        try:
            with closing(connection):
                connection.request(method, path, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                if response.status == http.client.OK:
                    return json.load(response)
                cause = f"status {response.status}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = str(error)
        raise OSError(f"cannot delete through LMCache's HTTP port {self._http_port}: {cause}")


def _register(client: _Client, chunks: list[_Chunk]) -> None:
    now_s = time.monotonic()
    for chunk in chunks:
        if now_s - client.registered_s.get(chunk.model, -math.inf) < _REFRESH_S:
            continue
        layers, slots, width = chunk.shape
        layout = {
            "instance_id": chunk.instance_id,
            "model_name": chunk.model,
            "world_size": 1,
            "block_size": client.chunk_tokens,
            "num_layers": layers,
            "num_physical_slots": slots,
            "hidden_dim_size": width,
            "dtype_str": "uint8",
            "use_mla": True,  # which means one plane, and not one each for keys and values
        }
        (reply,) = client.call([("register_kv_cache_engine_driven_context", layout)])
        if reply["shm_name"]:
            raise ConnectionError("LMCache gives data only in shared memory: drop its --shm-name")
        client.registered_s[chunk.model] = now_s


def _look_up_and_lock(client: _Client, chunks: list[_Chunk]) -> list[bool]:
    """A chunk that is found stays locked until it is retrieved or freed."""
    client.call(("lookup", each.key, 1) for each in chunks)
    found: dict[str, bool] = {}
    deadline_s = time.monotonic() + TIMEOUT_S
    while waiting := [each.request_id for each in chunks if each.request_id not in found]:
        if time.monotonic() > deadline_s:
            raise ConnectionError("LMCache's L2 did not answer a lookup")
        first, *rest = waiting
        calls = [("wait_prefetch_status", first, _LOOKUP_WAIT_S)]
        counts = client.call([*calls, *(("query_prefetch_status", each) for each in rest)])
        for request_id, count in zip(waiting, counts, strict=True):
            if count is not None:
                found[request_id] = bool(count)
                deadline_s = time.monotonic() + TIMEOUT_S
    return [found[each.request_id] for each in chunks]


def _are_in_l1(client: _Client, chunks: list[_Chunk]) -> list[bool]:
    """Uses the calls by which LMCache's servers look into each other's L1."""
    keys = [{"identity": {"chunk_hash": each.digest} | each.owner} for each in chunks]
    layouts = {0: {"shapes": [[1]], "dtypes": ["uint8"]}}  # It needs one, which only L2 would use.
    (task,) = client.call([("p2p_lookup_and_lock", keys, layouts)])
    (places,) = client.call([("p2p_query_lookup_results", task)])
    found = [each["offset"] >= 0 for each in places]
    if any(found):
        client.call([("p2p_unlock_objects", list(compress(keys, found)))])
    return found


def _padded(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _packed(chunk: _Chunk, record: Bytes) -> bytes:
    data = b"".join([record.data, bytes(chunk.shape[-1] - len(record))])
    tensor = {"dtype": "uint8", "shape": chunk.shape, "data": data}
    return msgpack.encode({"version": 1, "tensors": [tensor]})


def _unpacked(chunk: _Chunk, reply: Any) -> Bytes | None:
    if not (reply and reply["success"]):
        return None
    (tensor,) = msgpack.decode(reply["data"])["tensors"]
    return np.frombuffer(tensor["data"], np.uint8)[: chunk.record_bytes]
