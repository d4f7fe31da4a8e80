"""LMCache as the remote store. `make test-lmcache` runs the cases that need its real server."""

import json
import socket

import httpx
import numpy as np
import pytest

from tests.offload import test_remote
from tests.offload.test_server import complete
from tests.support.rig import tokens
from tests.support.server import serving, wait_for
from tests.support.stores import PASSWORD, LMCacheStore
from warmturn import SetupError
from warmturn.offload.backends import remote
from warmturn.offload.backends.remote import lmcache

real = pytest.mark.opt_in
RECORD = np.random.default_rng(0).integers(256, size=(1 << 20) + 5, dtype=np.uint8)


@pytest.fixture
def start(request, tmp_path):
    """Starts a server of the test's own, with more options."""
    stores = []

    def start(*options):
        stores.append(LMCacheStore(request.config.getoption("--lmcache"), tmp_path, *options))
        stores[-1].start()
        return stores[-1]

    yield start
    for each in stores:
        each.stop()


@pytest.fixture(scope="module")
def shared_store(request, tmp_path_factory):
    store = LMCacheStore(request.config.getoption("--lmcache"), tmp_path_factory.mktemp("lmcache"))
    store.start()
    yield store
    store.stop()


@pytest.fixture
def store(shared_store):
    ask(shared_store, "POST", "/cache/clear", json={"force": True})
    return shared_store


def ask(store, method, path, **options):
    url, headers = f"http://127.0.0.1:{store.port}{path}", {"Authorization": f"Bearer {PASSWORD}"}
    return httpx.request(method, url, headers=headers, **options).raise_for_status().json()


def l1(store):
    return ask(store, "GET", "/status")["storage_manager"]["l1_manager"]


def backend_of(url, record_bytes=RECORD.size):
    backend = lmcache.LMCacheBackend(url, "test:")
    backend.learn_sizes(lambda name: record_bytes)
    return backend


@pytest.mark.parametrize("rest", [":port", "/0", "?http_port=", "?http_port=70000", "?esame=1"])
def test_malformed_url_is_refused(rest):
    with pytest.raises(SetupError, match="malformed"):
        remote.connect(f"lmcache://127.0.0.1{rest}", "", 0)


@pytest.mark.parametrize(("listens", "cause"), [(False, "cannot reach"), (True, "did not answer")])
def test_port_that_refuses_or_is_silent_is_unreachable(listens, cause, monkeypatch):
    monkeypatch.setattr(lmcache, "TIMEOUT_S", 0.1 if listens else 60)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        port = held.getsockname()[1]
        with pytest.raises(ConnectionError, match=cause):
            backend_of(f"lmcache://127.0.0.1:{port}?http_port={port}").has(["probe"])


def test_a_name_tells_the_size_of_its_record(make_rig):
    rig = make_rig("all_three", host_cache="64MiB")
    rig.run(tokens(100))
    names = list(rig.tier("host").present)
    assert {name[0] for name in names} == set("fwr")
    for name, record in zip(
        names, rig.tier("host").backend.read(dict.fromkeys(names)), strict=True
    ):
        for key in (name, f"{name}-other-numerics"):
            assert rig.offload.codec.named_bytes(key) == len(record)


@real
@pytest.mark.parametrize("family", ["llama", "gemma3", "all_three"])
def test_second_server_resumes_as_with_redis(store, family, make_rig, assert_cold):
    check = test_remote.test_second_server_resumes_what_only_the_first_has_seen
    check(store, family, make_rig, assert_cold)
    status = ask(store, "GET", "/status")
    assert status["active_sessions"] + status["active_prefetch_jobs"] == 0
    assert l1(store)["read_locked_count"] == 0


@real
@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_server_fails_and_returns(store, fault, make_rig, assert_cold, caplog, monkeypatch):
    check = test_remote.test_remote_that_fails_and_returns
    check(store, fault, make_rig, assert_cold, caplog, monkeypatch)


@real
def test_server_is_not_there_at_the_start(store, make_rig):
    test_remote.test_remote_that_is_not_there_at_the_start(store, make_rig)


@real
def test_damaged_record_is_replaced(store, make_rig, assert_cold):
    test_remote.test_damaged_record_is_replaced(store, make_rig, assert_cold)


@real
def test_salts_stay_apart_and_a_reset_deletes(store, make_rig):
    one, two = (make_rig("all_three", remote_cache=store.url) for _ in range(2))
    first = one.run(tokens(300), salt="ours")
    assert [two.run(first.history, salt=each).cached for each in ("x", None, "ours")] == [0, 0, 307]
    assert l1(store)["total_object_count"]
    for rig in (one, two):
        rig.engine.reset_cache(every_tier=True)
        rig.settle()
        assert not rig.tier("remote").faults.total()
    assert l1(store)["total_object_count"] == 0


@real
def test_what_is_evicted_is_stored_again(store, make_rig, assert_cold):
    rig = make_rig("all_three", remote_cache=store.url)
    first = rig.run(tokens(300))
    ours, filler = list(rig.tier("remote").present), backend_of(store.url)
    for index in range(54):  # past 80% of its 64 MiB, where it evicts what was used longest ago
        filler.write({str(index): RECORD})
    wait_for(lambda: l1(store)["total_object_count"] < 54 + len(ours))
    assert not all(rig.tier("remote").backend.has(ours))
    second = rig.run(first.history)
    other = make_rig("all_three", remote_cache=store.url)
    third = other.run(second.history)
    assert third.cached == 315
    assert_cold(other, third)


@real
def test_record_that_finds_no_room_is_a_fault_of_the_write(store):
    large = np.zeros(65 << 20, np.uint8)
    with pytest.raises(OSError, match="full") as caught:
        backend_of(store.url, large.size).write({"large": large})
    assert not isinstance(caught.value, ConnectionError)


@real
def test_without_http_only_deleting_fails(store):
    backend = backend_of(store.url.replace("opens", "wrong"))
    backend.write({"one": RECORD})
    assert backend.has(["one", "two"]) == [True, False]
    with pytest.raises(OSError, match=r"HTTP port \d+: status 401$") as caught:
        backend.delete(["one"])
    assert not isinstance(caught.value, ConnectionError)
    found, absent = backend.read({"one": RECORD.size, "two": RECORD.size})
    assert np.array_equal(found, RECORD)
    assert absent is None


@real
def test_l2_keeps_all_three_classes_while_lmcache_restarts(start, tmp_path, make_rig, assert_cold):
    adapter = json.dumps({"type": "fs", "base_path": str(tmp_path / "l2")})
    store = start("--l2-adapter", adapter, "--chunk-size", "64", "--max-workers", "4")
    one = make_rig("all_three", remote_cache=store.url)
    first = one.run(tokens(1000))
    stored = len(one.tier("remote").present)
    wait_for(lambda: len(list((tmp_path / "l2").rglob("*.data"))) == stored)
    store.stop()
    store.start()
    one.engine.reset_cache()  # Its connections are to the server that has gone.
    for rig in (make_rig("all_three", remote_cache=store.url), one):
        second = rig.run(first.history)
        assert second.report["reused"] == {"remote": 1007}
        assert not rig.tier("remote").faults.total()
    one.engine.reset_cache(every_tier=True)
    one.settle()
    assert not list((tmp_path / "l2").rglob("*.data"))
    assert_cold(one, second)


@real
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--supported-transfer-mode lmcache_driven", "--supported-transfer-mode auto"),
        ("--shm-name warmturn-test --l1-size-gb 0.01", "drop its --shm-name"),
    ],
)
def test_log_says_which_of_lmcaches_options_to_change(start, options, advice, make_rig, caplog):
    store = start(*options.split())
    assert make_rig("llama", remote_cache=store.url).offload.is_any_tier_down
    assert advice in caplog.text
    store.process.terminate()  # so that it removes its shared memory
    store.process.wait()


@real
def test_vllms_option_finds_the_default_address_and_survives_a_restart(start, folder_of):
    start("--port", "5555")
    options = ("--kv-offloading-backend", "lmcache", "--kv-offloading-size", "1", "--device", "cpu")
    replies = []
    for _ in range(2):
        with serving(folder_of("all_three"), *options) as server:
            replies.append(complete(server, tokens(200)))
            wait_for(lambda: server.status()["pending_stores"] == 0)
            assert "host" not in server.status()["tiers"]
    assert replies[1]["cache_report"]["reused"] == {"remote": 199}
    assert replies[1]["choices"] == replies[0]["choices"]
