"""Against real stores. Mooncake's cases run in a network namespace, by way of the last test."""

import os

import pytest
import redis

from tests.support.namespace import hosts_that_answer, rerun_isolated
from tests.support.rig import tokens
from tests.support.server import wait_for
from tests.support.stores import PASSWORD, Gate, MooncakeStore, RedisStore
from warmturn import SetupError
from warmturn.cache.layout import StateClass


@pytest.fixture(params=[RedisStore, pytest.param(MooncakeStore, marks=pytest.mark.opt_in)])
def store(request):
    store = request.param()
    store.start()
    yield store
    store.stop()


@pytest.fixture
def only_redis():
    store = RedisStore()
    store.start()
    with redis.Redis.from_url(store.url) as store.client:
        yield store
    store.stop()


def wait_until_up(rig):
    wait_for(lambda: rig.engine.step() or not rig.offload.is_any_tier_down)


@pytest.mark.parametrize("family", ["llama", "gemma3", "all_three"])
def test_second_server_resumes_what_only_the_first_has_seen(store, family, make_rig, assert_cold):
    one, two = (make_rig(family, remote_cache=store.url) for _ in range(2))
    first = one.run(tokens(300))
    second = two.run(first.history + tokens(100))
    assert second.report["reused"] == {"remote": 307}
    assert two.tier("remote").stored_bytes["full"] <= two.pool.geometry.layout.size_bytes(
        StateClass.FULL, 108 + 3 * 31
    )
    third = one.run(second.history)
    assert third.report["reused"] == {"device": 307, "remote": 108}
    assert_cold(two, second)
    assert_cold(one, third)


@pytest.mark.opt_in
@pytest.mark.parametrize("store", [MooncakeStore], indirect=True)
def test_mooncakes_client_answers_only_at_its_own_address(store, make_rig):
    rig = make_rig("llama", remote_cache=store.url)
    rig.run(tokens(100))
    assert rig.tier("remote").stored_bytes["full"]
    assert set(map(frozenset, hosts_that_answer(os.getpid()))) == {frozenset(["127.0.0.1"])}


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_remote_that_fails_and_returns(store, fault, make_rig, assert_cold, caplog, monkeypatch):
    monkeypatch.setattr("warmturn.offload.manager._TIMEOUT_S", 0.3)
    rig = make_rig("all_three", remote_cache=store.url)
    first = rig.run(tokens(300))
    rig.engine.reset_cache()
    store.stop() if fault == "dies" else store.freeze()
    second = rig.submit(first.history)
    rig.drain(settles=False)
    assert second.report["computed"] == {"load_failed": 307, "new": 1}
    faults = rig.tier("remote").faults
    assert faults["unreachable"] + faults["late"]
    assert "Tier remote" in caplog.text
    monkeypatch.undo()
    store.start() if fault == "dies" else store.freeze(False)
    wait_until_up(rig)
    assert_cold(rig, second)

    def is_shared_again():
        """Mooncake's client takes a while to lend its memory to a new master."""
        latest = rig.run(second.history + tokens(50))
        return (
            other.engine.reset_cache()
            and other.run(latest.history).cached == len(latest.history) - 1
        )

    other = make_rig("all_three", remote_cache=store.url)
    wait_for(is_shared_again)
    assert "esame" not in caplog.text


def test_remote_that_is_not_there_at_the_start(store, make_rig):
    store.stop()
    rig = make_rig("llama", remote_cache=store.url)
    assert not rig.engine.status()["tiers"]["remote"]["up"]
    first = rig.run(tokens(100))
    store.start()
    wait_until_up(rig)
    second = rig.run(first.history)
    assert make_rig("llama", remote_cache=store.url).run(second.history).cached == 115


def test_damaged_record_is_replaced(store, make_rig, assert_cold):
    one, two = (make_rig("llama", remote_cache=store.url) for _ in range(2))
    first, remote = one.run(tokens(300)), one.tier("remote")
    name = next(name for name in remote.present if name.startswith("f160"))
    (record,) = (each.copy() for each in remote.backend.read({name: 1 << 20}))
    record[-1] ^= 1
    remote.backend.delete([name])
    remote.backend.write({name: record})
    second = two.run(first.history)
    assert (second.cached, two.tier("remote").faults["damaged"]) == (128, 1)
    assert_cold(two, second)
    assert make_rig("llama", remote_cache=store.url).run(second.history).cached == 315


def test_others_decode_while_a_lookup_waits(only_redis, make_rig):
    rig = make_rig("llama", remote_cache=only_redis.url)
    other = rig.submit(tokens(9), max_tokens=100)
    wait_for(lambda: rig.step() or other.reply)
    gate, waiting = Gate(rig.tier("remote").backend, "has"), rig.submit(tokens(100))
    rig.step(50)
    assert (len(other.reply), waiting.reply) == (51, [])
    gate.open()
    rig.drain()
    assert len(waiting.reply) == 8


def test_what_the_remote_evicts_is_stored_again(only_redis, make_rig):
    rig = make_rig("all_three", remote_cache=only_redis.url)
    first = rig.run(tokens(300))
    only_redis.client.flushall()
    second = rig.run(first.history)
    assert make_rig("all_three", remote_cache=only_redis.url).run(second.history).cached == 315


def test_reset_reaches_stores_under_way_and_a_remote_that_is_down(only_redis, make_rig):
    rig = make_rig("llama", remote_cache=only_redis.url)
    rig.run(tokens(300))
    gate = Gate(rig.tier("remote").backend, "write")
    rig.submit(tokens(200))
    rig.drain(settles=False)
    assert gate.reached.wait(60)
    rig.tier("remote").is_down = True
    rig.engine.reset_cache(every_tier=True)
    gate.open()
    wait_until_up(rig)
    rig.settle()
    assert only_redis.client.dbsize() == 0


def test_remote_that_is_full(only_redis, make_rig, caplog):
    only_redis.client.config_set("maxmemory", 1)
    rig = make_rig("llama", remote_cache=only_redis.url)
    rig.run(tokens(300))
    assert rig.tier("remote").faults["write"]
    assert "maxmemory" in caplog.text


@pytest.mark.parametrize(
    "form",
    ["redis://:wrong-esame@{}", "redis://{}?password=wrong@esame", f"redis://:{PASSWORD}@{{}}"],
)
def test_password_reaches_no_log_and_no_error(only_redis, make_rig, caplog, form):
    caplog.set_level("INFO")
    try:
        rig = make_rig("llama", remote_cache=form.format(f"127.0.0.1:{only_redis.port}"))
        shown = str(rig.engine.status())
        assert rig.offload.is_any_tier_down
    except SetupError as error:
        shown = str(error)
    assert "esame" not in shown + caplog.text
    assert "opens" not in shown + caplog.text


@pytest.mark.slow
def test_mooncake_in_a_network_namespace():
    rerun_isolated(__file__, "mooncake")
