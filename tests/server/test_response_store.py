"""What the store of responses keeps, what it charges, and whose responses make room."""

import json
import random
import tracemalloc

import pytest

from warmturn.errors import RequestError
from warmturn.protocol.responses.body import ResponsesBody
from warmturn.protocol.responses.store import Encoded, ResponseStore
from warmturn.server.access import Access


def turn(store, name, given, salt=None, **fields):
    """Stores a response as the server does, and returns the texts that the model saw."""
    body = ResponsesBody.of({"input": given, "cache_salt": salt, **fields})
    body.recall(store)
    output = [{"id": f"msg_{name}", "role": "assistant", "content": f"Reply {name}"}]
    body.remember({"id": name, "output": output, "instructions": fields.get("instructions")})
    return [message.content for message in body.dialogue().messages]


def has(store, name, salt=None):
    try:
        return store.response(salt, name)["id"] == name
    except RequestError:
        return False


def test_chain_is_charged_for_its_history_and_instructions_once():
    store, instructions = ResponseStore(), "i" * 40_000
    turn(store, "0", "x" * 40_000, instructions=instructions)
    for number in range(1, 100):
        earlier = {"previous_response_id": str(number - 1), "instructions": instructions}
        seen = turn(store, str(number), f"Turn {number}", **earlier)
    assert seen[:4] == [instructions, "x" * 40_000, "Reply 0", "Turn 1"]
    assert len(seen) == 200
    assert store.used_bytes < 80_000 + 100 * 3600
    assert store.response(None, "7")["instructions"] == instructions


def test_history_that_the_client_sends_again_is_charged_once():
    store, items = ResponseStore(), [{"role": "user", "content": "x" * 40_000}]
    for number in range(50):
        items.append({"role": "user", "content": f"Turn {number}"})
        turn(store, str(number), items)
    assert store.used_bytes < 40_000 + 50 * 3600


def test_chain_outlives_its_first_response_and_leaves_nothing_behind():
    store = ResponseStore()
    turn(store, "a", "One")
    turn(store, "b", "Two", previous_response_id="a")
    store.delete(None, "a")
    seen = turn(store, "c", "Three", previous_response_id="b")
    assert seen == ["One", "Reply a", "Two", "Reply b", "Three"]
    for name in "cb":
        store.delete(None, name)
    assert store.used_bytes == 0


def test_least_recently_used_response_makes_room():
    store = ResponseStore(capacity_bytes=23_000)
    for name in "abcdef":
        turn(store, name, name * 2000)
        store.response(None, "a")
    assert [name for name in "abcdef" if has(store, name)] == ["a", "d", "e", "f"]
    with pytest.raises(RequestError, match="no longer") as raised:
        turn(store, "g", "?", previous_response_id="b")
    assert raised.value.code == "previous_response_not_found"


def test_tenant_evicts_only_its_own_however_many_salts_it_uses():
    store = ResponseStore(1 << 20, Access(tenant_header="X-Tenant").tenant_of)
    turn(store, "kept", "x" * 200_000, quiet := json.dumps(["quiet", None]))
    for number in range(300):
        turn(store, str(number), "x" * 10_000, busy := json.dumps(["busy", str(number)]))
    assert has(store, "kept", quiet)
    assert has(store, "299", busy)
    assert store.used_bytes <= 1 << 20


def test_many_small_tenants_that_have_left_do_not_keep_out_a_new_one():
    store = ResponseStore(1 << 20)
    for number in range(1000):
        turn(store, str(number), "?", str(number))
    turn(store, "new", "x" * 50_000, "new")
    assert has(store, "new", "new")


def test_item_is_found_within_its_salt_until_no_response_has_it():
    store = ResponseStore()
    for name in "ab":
        turn(store, name, [{"id": "own", "role": "user", "content": name}], "salt")
    assert store.item("salt", "msg_a")["content"] == "Reply a"
    assert store.item("salt", "own") == {"id": "own", "role": "user", "content": "b"}
    store.delete("salt", "b")
    assert store.item("salt", "own")["content"] == "a"
    for salt, item_id in ((None, "own"), ("salt", "msg_b")):
        with pytest.raises(RequestError, match=item_id) as raised:
            store.item(salt, item_id)
        assert raised.value.code == "not_found"


def test_memory_held_is_within_the_capacity():
    store, chance = ResponseStore(4 << 20), random.Random(0)
    tracemalloc.start()
    try:
        for number in range(3000):
            item = {"id": f"in_{number}", "odd": [{}] * chance.randrange(20)}
            response = {"id": f"resp_{number}", "output": [{"id": f"out_{number}"}]}
            store.put(str(number), response, [Encoded.of(item)])
        assert tracemalloc.get_traced_memory()[0] < 4 << 20
    finally:
        tracemalloc.stop()
