"""Against a real Redis Cluster of three nodes, which is named by the plain URL of one of them."""

import numpy as np
import pytest
from redis.crc import key_slot

from tests.support.rig import tokens
from tests.support.server import wait_for
from tests.support.stores import RedisClusterStore
from warmturn.offload.backends.remote import redis

RECORDS = {f"name {i}": np.full(100 + i, i, np.uint8) for i in range(60)}


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    cluster = RedisClusterStore(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.wait_until_ok()
    for client in shared_cluster.clients:
        client.flushall()
    return shared_cluster


def assert_holds(backend, records):
    assert backend.has([*records, "absent"]) == [True] * len(records) + [False]
    *found, absent = backend.read(dict.fromkeys([*records, "absent"], 0))
    assert [each.tobytes() for each in found] == [each.tobytes() for each in records.values()]
    assert absent is None


def test_any_node_names_the_cluster_whichever_call_comes_first(cluster):
    writer, reader, deleter = (redis.RedisBackend(node.url, "test:") for node in cluster.nodes)
    writer.write(RECORDS)
    assert all(client.dbsize() for client in cluster.clients)
    assert_holds(reader, RECORDS)
    deleter.delete(list(RECORDS))
    assert not any(client.dbsize() for client in cluster.clients)


def test_slot_that_moves(cluster):
    records = {f"{{b}}{name}": record for name, record in RECORDS.items()}  # all in one slot
    backend, slot = redis.RedisBackend(cluster.url, ""), key_slot(b"b")
    backend.write(RECORDS | records)
    source, target = (cluster.tell(index, "MYID") for index in (0, 1))
    cluster.tell(1, "SETSLOT", slot, "IMPORTING", source)
    cluster.tell(0, "SETSLOT", slot, "MIGRATING", target)

    def migrate(count):
        keys = cluster.tell(0, "GETKEYSINSLOT", slot, count)
        password = cluster.clients[0].get_connection_kwargs()["password"]
        cluster.clients[0].migrate("127.0.0.1", cluster.nodes[1].port, keys, 0, 9000, auth=password)

    migrate(30)
    records["{b}new"] = np.ones(9, np.uint8)
    backend.write({"{b}new": records["{b}new"]})
    assert [cluster.tell(index, "COUNTKEYSINSLOT", slot) for index in (0, 1)] == [30, 31]
    assert_holds(backend, RECORDS | records)
    migrate(30)
    for index in (1, 0, 2):
        cluster.tell(index, "SETSLOT", slot, "NODE", target)
    assert_holds(backend, RECORDS | records)
    cluster.clients[0].config_resetstat()
    assert_holds(backend, records)
    assert "errorstat_MOVED" not in cluster.clients[0].info("errorstats")


def test_second_server_resumes_all_three_classes(cluster, make_rig, assert_cold):
    one, two = (make_rig("all_three", remote_cache=node.url) for node in cluster.nodes[:2])
    second = two.run(one.run(tokens(300)).history + tokens(100))
    assert second.report["reused"] == {"remote": 307}
    assert not two.tier("remote").faults.total()
    assert_cold(two, second)


def test_node_that_hangs_costs_one_timeout_and_fails_every_probe(cluster, monkeypatch):
    monkeypatch.setattr(redis, "TIMEOUT_S", 0.5)
    backend, hung = redis.RedisBackend(cluster.url, ""), cluster.nodes[2]
    backend.write(RECORDS)
    cluster.clients[2].config_resetstat()
    hung.freeze()
    try:
        for names in (list(RECORDS), ["b"]):  # The second is on a node that works.
            with pytest.raises(ConnectionError, match="Timeout"):
                backend.has(names)
    finally:
        hung.freeze(False)
    assert_holds(backend, RECORDS)
    assert cluster.clients[2].info("stats")["total_connections_received"] <= 2


def test_named_node_that_dies_and_returns(cluster, make_rig, assert_cold, caplog):
    caplog.set_level("INFO")
    rig = make_rig("all_three", remote_cache=cluster.url)
    first = rig.run(tokens(300))
    rig.engine.reset_cache()
    cluster.nodes[0].stop()
    second = rig.submit(first.history)
    rig.drain(settles=False)
    cluster.nodes[0].start()
    assert second.report["computed"] == {"load_failed": 307, "new": 1}
    assert rig.tier("remote").faults["unreachable"]
    cluster.wait_until_ok()
    wait_for(lambda: rig.engine.step() or not rig.offload.is_any_tier_down)
    assert_cold(rig, second)
    third = rig.run(second.history + tokens(50))
    assert make_rig("all_three", remote_cache=cluster.url).run(third.history).cached == 373
    assert "esame" not in caplog.text + str(rig.engine.status())


def test_node_that_takes_over_from_the_named_one_is_found(tmp_path):
    cluster = RedisClusterStore(tmp_path)
    try:
        backend = redis.RedisBackend(cluster.url, "")
        backend.write(RECORDS)
        lost = cluster.tell(0, "MYID")
        cluster.nodes[0].stop()
        with pytest.raises(ConnectionError):
            backend.has(list(RECORDS))
        for index in (1, 2):
            cluster.tell(index, "FORGET", lost)
        with pytest.raises(ConnectionError, match="slots have no node"):
            backend.has(list(RECORDS))
        cluster.tell(1, "ADDSLOTSRANGE", 0, 5460)
        wait_for(lambda: all("state:ok" in str(cluster.tell(index, "INFO")) for index in (1, 2)))
        wait_for(lambda: "assigned:16384" in str(cluster.tell(2, "INFO")))
        backend.write(RECORDS)
        assert_holds(backend, RECORDS)
    finally:
        cluster.close()
