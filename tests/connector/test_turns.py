"""The whole connector in a mock engine, which checks every byte that a request resumes from."""

import json
import random
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace as Bag

import prometheus_client
import pytest

from tests.connector.conftest import MODELS
from tests.support.server import wait_for
from tests.support.stores import Gate, RedisStore
from warmturn.integrations.vllm.blocks import BlockFinder
from warmturn.integrations.vllm.scheduler import ConnectorScheduler
from warmturn.offload.folder import SUBFOLDER
from warmturn.workload.traces import read_trace

# Each way in which a failed load comes to no harm.
WAYS = {
    "told": {},
    "told_by_blocks_or_verified": {"version": "0.28.0"},
    "verified": {"failure_policy": "fail"},
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def tier(engine, name, rank=0):
    return next(each for each in engine.workers[rank]._worker.offload.tiers if each.name == name)


def records(folder, letter):
    found = (folder / SUBFOLDER).glob(f"*-{letter}*-*-*")
    return sorted(found, key=lambda file: int(file.name.split("-")[1][1:]))


def damage(file):
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))


@pytest.mark.parametrize("model", MODELS)
def test_turn_resumes_after_a_reset_and_after_a_restart(start, tmp_path, model):
    engine = start(model, host_cache="1MiB", disk_dir=tmp_path)
    first = engine.ask(text(200), 30)
    assert first.report["computed"] == {"new": 200}
    second = first.all_token_ids + text(20, 1)
    engine.reset()
    report = engine.ask(second).report
    reused = 192 if "recurrent" in model or model == "all_three" else 224
    assert report["reused"] == {"host": reused}
    lost = {"no_checkpoint": 224 - reused} if reused < 224 else {}
    assert report["computed"] == lost | {"partial_block": 5, "new": 21}
    again = start(model, disk_dir=tmp_path).ask(second)
    assert again.report["reused"] == {"disk": 224 if model == "all_three" else 240}


@each_way
@pytest.mark.parametrize("model", ["full", "window", "all_three"])
def test_only_what_the_device_lacks_is_loaded(start, model, way):
    engine, prompt = start(model, host_cache="1MiB", **way), text(300)
    engine.ask(prompt)
    engine.reset()
    engine.ask(prompt[:260])
    report = engine.ask(prompt).report
    assert report["reused"] == {"device": 256, "host": 32}
    assert report["moved_bytes"]["full"] == 32 * 8


def test_each_turn_writes_only_its_new_range_even_while_the_last_is_being_written(start, tmp_path):
    engine = start("full", disk_dir=tmp_path)
    gate, requests = Gate(tier(engine, "disk").backend, "write"), []
    for length in (100, 170, 170):
        requests.append(engine.add(text(length)))
        engine.step_until(lambda: requests[-1].reason)
    engine.step_until(lambda: len(engine.pool.free) == 199)  # the copies are done
    assert engine.scheduler.has_pending_push_work()
    gate.open()
    engine.settle()
    assert engine.metric("warmturn:stored_bytes") == 160 * 8
    assert engine.metric("warmturn:pending_stores") == 0


def test_blocks_are_held_until_their_copy_is_done(start):
    engine = start("recurrent", host_cache="1MiB")
    gate = Gate(engine.workers[0]._memory, "read")
    first, other = engine.add(text(100)), engine.add(text(900, 1))
    engine.step_until(lambda: first.reason and other.reason)
    assert gate.reached.wait(60)
    assert len(engine.pool.free) == 199 - (6 + 2) - (56 + 2)
    gate.open()
    engine.reset()
    assert engine.ask(text(100)).report["reused"] == {"host": 96}


def test_store_that_waits_only_for_its_copies_survives_a_shortage_of_blocks(start, monkeypatch):
    monkeypatch.setattr("warmturn.offload.codec.BATCH_BYTES", 1000)
    engine = start("full", blocks=90, host_cache="1MiB")
    worker, gate = engine.workers[0]._worker, Gate(engine.workers[0]._memory, "read")
    worker.offload._stores._context = replace(worker.offload._context, queue_bytes=2000)
    for seed in range(2):
        engine.add(text(900, seed))
    engine.step_until(lambda: gate.reached.is_set() and worker._is_hurried)
    assert not tier(engine, "host").faults["dropped"]
    gate.open()


@each_way
@pytest.mark.parametrize(("model", "letter"), [("full", "f"), *(("all_three", c) for c in "fwr")])
def test_damaged_record_gives_a_recompute(start, tmp_path, model, letter, way):
    engine = start(model, disk_dir=tmp_path, **way)
    engine.ask(text(200))
    engine.reset()
    damage(records(tmp_path, letter)[2 if letter != "r" else 0])
    report, sound = engine.ask(text(200)).report, 32 * (model == "full")
    assert report["reused"] == ({"disk": sound} if sound else {})
    assert report["computed"] == {"load_failed": 192 - sound, "partial_block": 8}
    assert engine.metric("warmturn:tier_faults", kind="damaged") == 1
    verifies = way.get("failure_policy") or (way and model != "full")
    assert engine.failed_loads == (0 if verifies else 1)
    engine.reset()
    assert engine.ask(text(200)).report["reused"] == {"disk": 192}


@each_way
def test_hit_is_where_every_rank_can_resume(start, tmp_path, way):
    settings = {"disk_dir": tmp_path, "disk_cache": "2MiB", "ranks": 2, **way}
    engine = start("recurrent", **settings)
    for length in (100, 200, 300):
        engine.ask(text(length))
    assert engine.metric("warmturn:capacity_bytes") == 2 << 20
    assert tier(engine, "disk").index.capacity_bytes == 1 << 20
    engine.close()
    records(tmp_path / "rank-0", "r")[2].unlink()
    records(tmp_path / "rank-1", "r")[1].unlink()
    report = start("recurrent", **settings).ask(text(300)).report
    assert report["reused"] == {"disk": 96}
    assert report["moved_bytes"]["full"] == 2 * 96 * 8


@pytest.mark.parametrize("version", ["0.32.0", "0.36.0"])
def test_record_that_goes_between_lookup_and_load_gives_a_recompute(start, version):
    engine = start("window", version, host_cache="1MiB")
    engine.ask(text(200))
    engine.reset()
    request = engine.add(text(200))
    engine.step_until(lambda: engine.scheduler._scheduler._requests[request.request_id].found)
    tier(engine, "host").present.clear()
    engine.settle()
    assert (engine.failed_loads, request.report["computed"]["load_failed"]) == (1, 192)


@each_way
def test_slow_load_holds_up_no_step_and_is_given_up(start, tmp_path, monkeypatch, way):
    monkeypatch.setattr("warmturn.offload.manager._TIMEOUT_S", 0.2)
    engine = start("window", disk_dir=tmp_path, **way)
    engine.ask(text(200), 2)
    engine.reset()
    is_staged = engine.workers[0]._why_verify
    gate = Gate(tier(engine, "disk").backend, "read" if is_staged else "opened")
    slow = engine.add(text(200))
    engine.step_until(gate.reached.is_set)
    other = engine.add(text(100, 1), 5)
    engine.step_until(lambda: other.reason and slow.reason)
    gate.open()
    assert slow.report["computed"]["load_failed"] == 192
    engine.reset()
    assert engine.metric("warmturn:tier_faults", kind="late") == 1
    assert engine.ask(text(200)).report["reused"] == {"disk": 192}


def test_cancelled_load_gives_its_blocks_back_and_never_lands(start, tmp_path):
    engine = start("full", disk_dir=tmp_path)
    engine.ask(text(200))
    engine.reset()
    gate, request = Gate(tier(engine, "disk").backend, "opened"), engine.add(text(200))
    engine.step_until(gate.reached.is_set)
    engine.finish(request)
    engine.settle()
    before = engine.memories[0].copy()
    gate.open()
    mailbox = engine.workers[0]._worker.offload._context.mailbox
    done = []
    for _ in range(2):  # one for each reader, after its own task
        tier(engine, "disk").readers.submit(partial(mailbox.post, partial(done.append, 1)))
    engine.step_until(lambda: len(done) == 2)
    assert (engine.memories[0] == before).all()


def test_slow_tier_is_passed_over_when_recomputing_is_faster(start, tmp_path, monkeypatch):
    engine = start("full", disk_dir=tmp_path)
    engine.ask(text(200), 3)
    engine.reset()
    monkeypatch.setattr("warmturn.offload.cost.ALLOWANCE_S", 0.05)
    disk = tier(engine, "disk")
    disk.read_speed.note(1, 100, disk._context.clock())
    assert engine.ask(text(200)).report["computed"]["cheaper_than_loading"] == 192


def test_report_tells_evicted_tokens_from_new_ones(start):
    engine = start("full", host_cache="4KiB")
    for seed in range(4):
        engine.ask(text(200, seed))
        assert engine.metric("warmturn:used_bytes", **{"class": "full"}) <= 4096
    engine.reset()
    report = engine.ask(text(200) + text(50, 9)).report
    assert report["computed"] == {"evicted": 192, "partial_block": 8, "new": 50}


@pytest.mark.parametrize("model", ["window", "recurrent"])
def test_fork_gets_a_checkpoint_once_it_has_been_seen(start, model):
    engine, reports = start(model, host_cache="1MiB"), []
    for seed in (1, 2, 3):
        reports.append(engine.ask(text(100) + text(150, seed)).report)
        engine.reset()
    assert reports[1]["computed"]["no_checkpoint"] == 96
    assert reports[2]["reused"] == {"host": 96}


def image(identifier, offset):
    return {"mm_features": [Bag(identifier=identifier, mm_position=Bag(offset=offset, length=1))]}


def adapter(name, path, **more):
    return {"lora_request": Bag(lora_name=name, lora_int_id=1, lora_path=path, **more)}


def test_salts_adapters_and_media_are_part_of_the_key(start, tmp_path):
    engine = start("full", disk_dir=tmp_path)
    cases = [
        ({}, 0),
        ({"cache_salt": "a"}, 0),
        ({"cache_salt": "b"}, 0),
        (adapter("a", "org/a"), 0),
        (adapter("b", "org/b"), 0),
        (image("cat", 47), 32),
        (image("dog", 47), 32),
    ]
    for is_first in (True, False):
        for fields, shared in cases:
            engine.reset()
            reused = engine.ask(text(100), **fields).report["reused"].get("disk", 0)
            assert reused == (shared if is_first else 96)


def test_adapter_is_not_trusted_to_be_the_same_after_a_restart(start, tmp_path):
    for _ in range(2):
        assert (
            not start("full", disk_dir=tmp_path)
            .ask(text(100), **adapter("a", "a"))
            .report["reused"]
        )


@pytest.mark.parametrize(
    "fields",
    [{"prompt_embeds": object()}, {"resumable": True}, adapter("a", "a", load_inplace=True)],
    ids=["embeddings", "streamed", "reloaded"],
)
def test_request_that_its_ids_do_not_describe_is_left_alone(start, fields):
    engine = start("full", host_cache="1MiB")
    assert engine.ask(text(100), **fields).report is None
    assert engine.metric("warmturn:stored_bytes") == 0


@pytest.mark.parametrize("name", ["skip_reading_prefix_cache", "skip_reading_external_kv"])
def test_scored_prompt_loads_nothing(start, name):
    engine = start("full", host_cache="1MiB")
    engine.ask(text(100))
    engine.reset()
    scored = engine.ask(text(100), **{name: True})
    assert scored.report["computed"] == {"prompt_logprobs": 100}


def test_external_reset_empties_the_tiers(start, tmp_path):
    engine = start("recurrent", host_cache="1MiB", disk_dir=tmp_path)
    request = engine.add(text(100))
    engine.step_until(lambda: request.reason)
    assert engine.scheduler.reset_cache()
    engine.reset()
    assert not records(tmp_path, "")
    assert engine.ask(text(100)).report["computed"] == {"new": 100}


def test_state_crosses_no_external_reset_since_the_weights_may_have_changed(start):
    (store := RedisStore()).start()
    try:
        start("full", remote_cache=store.url).ask(text(100))
        engine = start("full", remote_cache=store.url)
        waiting = [engine.add(text(100, seed)) for seed in (0, 1)]
        assert engine.scheduler.reset_cache()
        engine.reset()
        for request in (*waiting, engine.ask(text(100)), engine.ask(text(100, 2))):
            assert not request.report["reused"]
        engine = start("full", remote_cache=store.url)
        hits = [bool(engine.ask(text(100, seed)).report["reused"]) for seed in range(3)]
        assert hits == [True, False, False]
    finally:
        store.stop()


def test_short_prompts_do_not_starve_a_long_one_of_room_to_verify(start):
    engine, later = start("full", host_cache="1MiB", failure_policy="fail"), []
    engine.add(text(40))
    long = engine.add(text(900, 1))
    while not long.num_computed_tokens:
        later.append(engine.add(text(40, 2 + len(later))))
        engine.step()
        assert not any(each.reason for each in later)
    engine.settle()


@each_way
def test_another_server_resumes_from_redis_and_goes_on_without_it(start, way):
    (store := RedisStore()).start()
    try:
        start("all_three", remote_cache=store.url, ranks=2, **way).ask(text(200))
        engine = start("all_three", remote_cache=store.url, ranks=2, **way)
        assert engine.ask(text(200)).report["reused"] == {"remote": 192}
        engine.reset()
    finally:
        store.stop()
    assert engine.ask(text(200)).report["reused"] == {}
    assert engine.metric("warmturn:tier_up") == 0


def converse(engine, rng, turns, folder=None):
    """Eight at once, with forks, cancels and damage. Returns the reports."""
    system, done = text(70), []
    latest = [engine.add(system + text(90, seed)) for seed in range(8)]
    while len(done) < turns:
        engine.step()
        index = rng.randrange(8)
        if (request := latest[index]).reason:
            done.append(request)
            history = request.all_token_ids
            if len(history) > 400 or rng.random() < 0.15:
                history = history[: rng.randrange(60, 200)]
            prompt = history + text(rng.randrange(1, 60), rng.random())
            latest[index] = engine.add(prompt, rng.randrange(1, 60))
            if folder and rng.random() < 0.2 and (files := list(folder.glob("*/*/*[0-9]"))):
                with suppress(FileNotFoundError), rng.choice(files).open("r+b") as file:
                    file.write(b"damage")
        elif rng.random() < 0.04:
            engine.finish(request)
    engine.settle()
    return [request for request in done if request.report]


@each_way
@pytest.mark.parametrize("model", MODELS)
def test_conversations_under_pressure_stay_right(start, tmp_path, model, way):
    sizes = {"host_cache": "40KiB", "disk_dir": tmp_path / "disk", "disk_cache": "2MiB"}
    blocks = {"only_window": 30, "only_recurrent": 16}.get(model, 70)
    engine = start(model, blocks=blocks, ranks=2, **sizes, **way)
    done = converse(engine, random.Random(0), 100, tmp_path / "disk")
    for request in done:
        parts = (*request.report["reused"].values(), *request.report["computed"].values())
        assert (sum(parts), min(parts) > 0) == (request.num_prompt_tokens, True)
    assert sum(bool(each.report["reused"].keys() - {"device"}) for each in done) > 10


def test_planted_bug_blocks_that_are_not_pinned(start, monkeypatch):
    monkeypatch.setattr(BlockFinder, "pin", lambda self, tables: [])
    engine = start("recurrent", blocks=90, host_cache="1MiB")
    gate = Gate(engine.workers[0]._memory, "read")
    for prompt in (text(100), text(900, 1), text(900, 2)):
        request = engine.add(prompt)
        engine.step_until(partial(getattr, request, "reason"))
    gate.open()
    engine.reset()
    with pytest.raises(AssertionError, match="wrong state"):
        engine.ask(text(100))


def test_planted_bug_store_beside_the_step_that_computes_it(start, monkeypatch):
    step = ConnectorScheduler.step
    monkeypatch.setattr(
        ConnectorScheduler, "step", lambda *given: step(*given) + step(given[0], {}, False)
    )
    engine = start("full", host_cache="1MiB")
    compute, host = engine._compute, tier(engine, "host")

    def slowly(request, count):
        wait_for(lambda: host.present or not engine.scheduler._scheduler._pinned)
        compute(request, count)

    # Its last block ends with its last step, as the mock stops short of the last token otherwise.
    engine._compute, engine.grain = slowly, 1000
    engine.ask(text(17))
    engine.reset()
    with pytest.raises(AssertionError, match="wrong state"):
        engine.ask(text(17))


def test_metrics_reach_prometheus_as_rises(start):
    engine, registry = (
        start("full", host_cache="1MiB", ranks=2),
        prometheus_client.CollectorRegistry(),
    )
    makers = [
        partial(c, registry=registry) for c in (prometheus_client.Gauge, prometheus_client.Counter)
    ]
    metrics = engine.scheduler.build_prom_metrics(None, makers, ["engine"], {0: ["0"]})
    for _ in range(3):
        engine.ask(text(100))
        engine.reset()
    stats = engine.scheduler.build_kv_connector_stats(
        json.loads(json.dumps({"changes": engine.changes}))
    )
    metrics.observe(stats.data)

    def value(name, **labels):
        return registry.get_sample_value(f"warmturn:{name}", {"engine": "0", **labels})

    assert value("reused_tokens_total", tier="host") == 192
    assert value("computed_tokens_total", cause="evicted") == 0
    assert value("stored_bytes_total", tier="host", **{"class": "full"}) == 2 * 96 * 8
    assert value("capacity_bytes", tier="host") == 1 << 20
    assert value("cross_turn_hit_rate") == 1
    assert stats.aggregate(stats).reduce() == {
        "new": 200,
        "partial_block": 16,
        "tokens_from_host": 384,
    }


def test_trace_log_has_conversations_and_no_tokens(start, tmp_path):
    engine = start("recurrent", host_cache="1MiB", trace_log=tmp_path / "log")
    histories = [text(100) + text(100, seed) for seed in (1, 2)]
    for turn in range(3):
        histories = [engine.ask(each + text(9, turn), 20).all_token_ids for each in histories]
    engine.close()
    entries = read_trace(tmp_path / "log").entries
    assert [each.conversation for each in entries] == [0, 1] * 3
    assert [each.prompt_tokens for each in entries[::2]] == [209, 238, 267]
    assert entries[0].all_ids.tolist() == entries[2].all_ids[:228].tolist()
    assert entries[0].all_ids[:100].tolist() != text(100)


def test_trace_log_tells_images_apart(start, tmp_path):
    engine = start("full", host_cache="1MiB", trace_log=tmp_path / "log")
    for name in ("cat", "dog"):
        engine.ask(text(100), **image(name, 47))
    engine.close()
    cat, dog = (each.all_ids for each in read_trace(tmp_path / "log").entries)
    assert (cat == dog).argmin() == 47
