"""Hits that end inside a block, in the mock engine. Its blocks have 16 tokens."""

import random
from types import SimpleNamespace as Bag

import pytest

from tests.connector import mock_modules as mock
from tests.connector.conftest import MODELS
from tests.connector.test_turns import converse, damage, records, text
from tests.support.stores import Gate
from warmturn.integrations.vllm.snapshots import SnapshotMemory

# Each way to come by the state, with where a hit ends after a prompt of 203 tokens.
SOURCES = {
    "snapshot": ({"device": "cpu"}, 203),
    "match_unit": ({"match_unit": 8, "version": "0.36.0"}, 200),
}
each_source = pytest.mark.parametrize(("source", "end"), SOURCES.values(), ids=SOURCES)
each_policy = pytest.mark.parametrize("failure_policy", ["recompute", "fail"])


@each_source
@each_policy
@pytest.mark.parametrize("model", ["recurrent", "only_recurrent"])
def test_next_turn_resumes_where_the_prompt_ended_even_after_a_restart(
    start, tmp_path, model, source, end, failure_policy
):
    settings = {"disk_dir": tmp_path, "failure_policy": failure_policy, "ranks": 2, **source}
    engine = start(model, **settings)
    engine.ask(text(203), 3)
    report = engine.ask(text(203) + text(20, 1)).report
    assert report["reused"] == {"device": 192, "disk": end - 192}
    again = start(model, **settings).ask(text(203) + text(20, 2))
    assert again.report["reused"] == {"disk": end}


@each_source
def test_prompt_that_departs_earlier_resumes_at_the_block_boundary(start, source, end):
    engine = start("recurrent", host_cache="1MiB", **source)
    engine.ask(text(203))
    engine.reset()
    report = engine.ask(text(end - 1) + text(20, 1)).report
    assert report["reused"] == {"host": 192}
    assert report["computed"] == {"partial_block": end - 1 - 192, "new": 20}


@each_source
@each_policy
def test_checkpoint_takes_its_kv_from_a_page_that_goes_on_past_it(
    start, tmp_path, source, end, failure_policy
):
    engine = start("recurrent", disk_dir=tmp_path, failure_policy=failure_policy, **source)
    for length in (203, 230):
        engine.ask(text(length))
    engine.close()
    (partial,) = [file for file in records(tmp_path, "f") if f"-f{end}-" in file.name]
    partial.unlink()
    engine = start("recurrent", disk_dir=tmp_path, failure_policy=failure_policy, **source)
    assert engine.ask(text(212)).report["reused"] == {"disk": end}


def test_checkpoint_at_a_block_boundary_is_found_far_back(start, monkeypatch):
    monkeypatch.setattr("warmturn.offload.lookup._FAR_POSITIONS", 100)
    engine = start("recurrent", host_cache="1MiB", device="cpu")
    for length in (97, 600):
        engine.ask(text(length))
    engine.reset()
    assert engine.ask(text(500)).report["reused"] == {"host": 96}


@each_source
@pytest.mark.parametrize("letter", "fr")
def test_damaged_record_inside_a_block_gives_a_hit_before_it(start, tmp_path, source, end, letter):
    policy = "fail" if "match_unit" in source else "recompute"  # 0.36 allows no second load.
    engine = start("recurrent", disk_dir=tmp_path, failure_policy=policy, **source)
    engine.ask(text(203))
    engine.reset()
    damage(records(tmp_path, letter)[-1])
    report = engine.ask(text(203) + text(20, 1)).report
    assert (report["reused"], report["computed"]["load_failed"]) == ({"disk": 192}, end - 192)


def test_short_prompt_gets_a_checkpoint_only_once_its_conversation_has_come_back(start):
    engine = start("recurrent", host_cache="1MiB", device="cpu")
    first = engine.ask(text(3))
    assert engine.metric("warmturn:stored_bytes") == 0
    second = engine.ask(first.all_token_ids + text(2, 1))
    assert engine.ask(second.all_token_ids).report["reused"] == {"host": 6}


@pytest.mark.parametrize(("length", "end"), [(205, 208), (206, 206)])
def test_reply_gets_a_checkpoint_only_if_that_saves_enough_over_the_prompts(start, length, end):
    engine = start("recurrent", host_cache="1MiB", device="cpu")
    engine.keeps_every_block = True
    first = engine.ask(text(length), 8)
    engine.reset()
    assert engine.ask(first.all_token_ids + text(20, 1)).report["reused"] == {"host": end}


def speculate(config):
    config.speculative_config = Bag(method="ngram", model=None)


@pytest.mark.parametrize(
    ("recurrent", "settings"),
    [
        ({}, {"device": "cuda"}),
        ({}, {"version": "0.28.0"}),
        ({}, {"version": "0.35.0", "match_unit": 8}),
        ({}, {"change": speculate}),
        ({"prefill_chunk_alignment": 8}, {}),
        ({"tokens_per_state": 4}, {}),
    ],
    ids=["accelerator", "old", "old_match_unit", "speculation", "aligned_chunks", "compressed"],
)
def test_hits_stay_on_block_boundaries_where_a_snapshot_is_unsafe_or_slow(
    start, monkeypatch, recurrent, settings
):
    vars(spec := mock.recurrent()).update(recurrent)
    monkeypatch.setitem(MODELS, "recurrent", (spec, mock.full()))
    engine = start("recurrent", host_cache="1MiB", **{"device": "cpu"} | settings)
    engine.ask(text(203))
    engine.reset()
    assert engine.ask(text(203) + text(20, 1)).report["reused"] == {"host": 192}


@pytest.mark.parametrize("has_bug", [False, True])
def test_snapshot_is_of_the_prompts_end_however_late_it_is_stored(start, monkeypatch, has_bug):
    """The planted bug reads the blocks in which the request has gone on running."""
    if has_bug:
        blocks = {}
        monkeypatch.setattr(SnapshotMemory, "take", lambda _, *given: blocks.update([given]))
        monkeypatch.setattr(SnapshotMemory, "page", lambda _, store: blocks[store])
    engine = start("recurrent", host_cache="1MiB", device="cpu")
    gate, request = Gate(engine.workers[0]._memory, "read"), engine.add(text(203), 4)
    engine.step_until(lambda: request.reason)
    gate.open()
    engine.reset()
    assert not engine.workers[0]._worker._snapshots._payloads
    if has_bug:
        with pytest.raises(AssertionError, match="wrong state"):
            engine.ask(text(203) + text(20, 1))
    else:
        assert engine.ask(text(203) + text(20, 1)).report["reused"] == {"host": 203}


@each_source
@each_policy
def test_conversations_under_pressure_stay_right(start, tmp_path, source, end, failure_policy):
    sizes = {"host_cache": "40KiB", "disk_dir": tmp_path / "disk", "disk_cache": "2MiB"}
    engine = start(
        "recurrent", blocks=70, ranks=2, failure_policy=failure_policy, **sizes, **source
    )
    done = converse(engine, random.Random(0), 100, tmp_path / "disk")
    for request in done:
        parts = (*request.report["reused"].values(), *request.report["computed"].values())
        assert (sum(parts), min(parts) > 0) == (request.num_prompt_tokens, True)
    assert sum(bool(sum(each.report["reused"].values()) % 16) for each in done) > 10
