"""Recent responses and their items, for `previous_response_id` and `item_reference`.

They are kept in memory as JSON, and apart by salt. A conversation's items are a path in a prefix
tree, so a history that many responses share is kept, and charged, once.
"""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from warmturn.dialogue import Json
from warmturn.errors import RequestError

CAPACITY_BYTES = 256 << 20
_SHARES = 16  # a tenant with more than one of so many shares gives up its own responses first
_ENTRY_BYTES = 1000  # of a node or a response, beside its JSON and its ids
_REPEATED = ("instructions", "tools")  # long fields that each response of a conversation echoes

Salt = str | None


class Encoded(NamedTuple):
    """A JSON object as it is stored, with its `id` if it has one."""

    id: str | None
    data: bytes

    @classmethod
    def of(cls, value: Json) -> Self:
        given = value.get("id")
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return cls(given if isinstance(given, str) else None, text.encode(errors="surrogatepass"))

    def decode(self) -> Json:
        return dict(json.loads(self.data))


@dataclass(eq=False, slots=True)
class _ItemNode:
    """One item in the prefix tree of conversations."""

    parent: "_ItemNode | None"
    value: Encoded
    references: int = 0  # from its children, and from responses


class _StoredResponse(NamedTuple):
    """A response, whose long fields and items are shared with others through the tree."""

    rest: Encoded
    repeated: list[_ItemNode | None]
    last_item: _ItemNode | None


@dataclass(eq=False)
class _Tenant:
    """One tenant's responses, least recently used first, and the memory that they take."""

    used_bytes: int = 0
    responses: OrderedDict[tuple[Salt, str], _StoredResponse] = field(default_factory=OrderedDict)


class ResponseStore:
    """A bounded store of responses. It is thread-safe.

    When it is full, the tenant that holds the most gives up its least recently used response. If no
    tenant holds more than a share, the least recently used of all goes.
    """

    def __init__(
        self, capacity_bytes: int = CAPACITY_BYTES, tenant_of: Callable[[Salt], Salt] = lambda s: s
    ):
        self._capacity_bytes = capacity_bytes
        self._tenant_of = tenant_of
        self._lock = threading.Lock()
        self.used_bytes = 0
        self._tenants: dict[Salt, _Tenant] = {}
        self._over_share: set[_Tenant] = set()
        self._recent: OrderedDict[tuple[Salt, str], _Tenant] = OrderedDict()
        self._nodes: dict[tuple[Salt, _ItemNode | None, bytes], _ItemNode] = {}
        self._by_id: dict[tuple[Salt, str], dict[_ItemNode, None]] = {}  # the latest last

    def put(self, salt: Salt, response: Json, inputs: Sequence[Encoded]) -> None:
        """Stores a response. `inputs` are all the items before its output, earlier responses'
        too."""
        key = (salt, str(response["id"]))
        items = [*inputs, *map(Encoded.of, response["output"])]
        rest = Encoded.of({k: v for k, v in response.items() if k not in _REPEATED})
        repeated = [Encoded.of({k: response[k]}) for k in _REPEATED if k in response]
        with self._lock:
            if key in self._recent:
                self._remove(key)
            tenant = self._tenants.setdefault(self._tenant_of(salt), _Tenant())
            paths = [self._retain(tenant, salt, [each]) for each in repeated]
            tenant.responses[key] = _StoredResponse(rest, paths, self._retain(tenant, salt, items))
            self._recent[key] = tenant
            self._charge(tenant, _size_bytes(salt, rest))
            while self.used_bytes > self._capacity_bytes:
                largest = max(self._over_share, key=lambda each: each.used_bytes, default=None)
                self._remove(next(iter(largest.responses if largest else self._recent)))

    def response(self, salt: Salt, response_id: str) -> Json:
        with self._lock:
            stored = self._use(salt, response_id, None)
        parts = [stored.rest, *(node.value for node in stored.repeated if node)]
        return {name: value for part in parts for name, value in part.decode().items()}

    def history(self, salt: Salt, response_id: str) -> list[Encoded]:
        """The items of a response's conversation, to the end of its output."""
        with self._lock:
            node = self._use(salt, response_id, "previous_response_id").last_item
        items = []
        while node:
            items.append(node.value)
            node = node.parent
        return items[::-1]

    def item(self, salt: Salt, item_id: str) -> Json:
        """An input or output item of any stored response. Of several with one id, the latest."""
        with self._lock:
            node = next(reversed(self._by_id.get((salt, item_id), {})), None)
        if not node:
            message = f"the item {item_id[:200]!r} is not stored, or no longer"
            raise RequestError(message, code="not_found", param="input")
        return node.value.decode()

    def delete(self, salt: Salt, response_id: str) -> None:
        with self._lock:
            self._use(salt, response_id, None)
            self._remove((salt, response_id))

    def _use(self, salt: Salt, response_id: str, param: str | None) -> _StoredResponse:
        key = salt, response_id
        if not (tenant := self._recent.get(key)):
            message = f"the response {response_id[:200]!r} is not stored, or no longer"
            code = "previous_response_not_found" if param else "not_found"
            raise RequestError(message, code=code, param=param)
        self._recent.move_to_end(key)
        tenant.responses.move_to_end(key)
        return tenant.responses[key]

    def _remove(self, key: tuple[Salt, str]) -> None:
        salt = key[0]
        tenant = self._recent.pop(key)
        stored = tenant.responses.pop(key)
        for node in (*stored.repeated, stored.last_item):
            self._release(tenant, salt, node)
        self._charge(tenant, -_size_bytes(salt, stored.rest))
        if not tenant.responses:
            del self._tenants[self._tenant_of(salt)]

    def _retain(self, tenant: _Tenant, salt: Salt, values: Iterable[Encoded]) -> _ItemNode | None:
        """Adds what the tree lacks of this path, and returns its end."""
        node = None
        for value in values:
            parent = node
            node = self._nodes.get((salt, node, value.data))
            if not node:
                node = _ItemNode(parent, value)
                self._nodes[salt, parent, value.data] = node
                self._charge(tenant, _size_bytes(salt, value))
                if parent:
                    parent.references += 1
            if value.id is not None:
                same_id = self._by_id.setdefault((salt, value.id), {})
                same_id[node] = same_id.pop(node, None)
        if node:
            node.references += 1
        return node

    def _release(self, tenant: _Tenant, salt: Salt, node: _ItemNode | None) -> None:
        while node:
            node.references -= 1
            if node.references:
                return
            del self._nodes[salt, node.parent, node.value.data]
            self._charge(tenant, -_size_bytes(salt, node.value))
            if node.value.id is not None:
                del self._by_id[salt, node.value.id][node]
                if not self._by_id[salt, node.value.id]:
                    del self._by_id[salt, node.value.id]
            node = node.parent

    def _charge(self, tenant: _Tenant, size_bytes: int) -> None:
        self.used_bytes += size_bytes
        tenant.used_bytes += size_bytes
        if tenant.used_bytes > self._capacity_bytes // _SHARES:
            self._over_share.add(tenant)
        else:
            self._over_share.discard(tenant)


def _size_bytes(salt: Salt, value: Encoded) -> int:
    return _ENTRY_BYTES + len(value.data) + _text_bytes(value.id) + _text_bytes(salt)


def _text_bytes(text: str | None) -> int:
    """One wide character makes Python keep each in up to four bytes."""
    return len(text) * (1 if text.isascii() else 4) if text else 0
