"""Weights that change in a running engine, whose operator tells the connector nothing.

The mock engine fails any request that resumes from state of an earlier `weights_version`.
"""

import pytest
import torch

from tests.connector.mock_engine import Engine
from tests.connector.test_turns import adapter, each_way, records, text
from tests.support.stores import RedisStore
from warmturn.integrations.vllm.weights import WeightsWatcher


def replace_parameter(model):
    model.weight = torch.nn.Parameter(2 * model.weight)


CHANGES = {
    "loaded": lambda model: model.load_weights([]),
    "written in place": lambda model: model.weight.data.mul_(2),
    "given other memory": lambda model: setattr(model.weight, "data", 2 * model.weight),
    "replaced": replace_parameter,
    "one value": lambda model: model.weight.data[9, 9].fill_(3),
}


def change(engine, way):
    CHANGES[way](engine.model)
    engine.weights_version += 1


@each_way
@pytest.mark.parametrize("how", CHANGES)
def test_old_state_is_not_served_and_new_state_is(start, tmp_path, how, way):
    engine = start("all_three", host_cache="1MiB", disk_dir=tmp_path, ranks=2, **way)
    engine.ask(text(200))
    engine.reset()
    assert engine.ask(text(200)).report["reused"] == {"host": 192}
    change(engine, how)
    engine.reset()
    assert engine.ask(text(200)).report["computed"] == {"new": 200}
    engine.reset()
    assert engine.ask(text(200)).report["reused"] == {"host": 192}


@pytest.mark.parametrize("how", ["loaded", "written in place", "given other memory"])
def test_without_any_reset_new_state_reaches_no_other_server(start, how):
    (store := RedisStore()).start()
    try:
        start("full", remote_cache=store.url).ask(text(100))
        engine = start("full", remote_cache=store.url)
        running = engine.add(text(100, 1), 40)
        engine.step_until(lambda: running.num_output_tokens > 2)
        change(engine, how)
        assert not engine.ask(text(100)).report["reused"]
        engine.ask(text(100, 2))
        engine = start("full", remote_cache=store.url)
        prompts = [text(100), running.all_token_ids, text(100, 2)]
        reused = [engine.ask(prompt).report["reused"] for prompt in prompts]
        assert reused == [{"remote": 96}, {"remote": 96}, {}]
    finally:
        store.stop()


def test_what_was_stored_between_the_change_and_the_reset_goes_too(start, tmp_path):
    """It was copied out of vLLM's own cache, which still held state of the old weights."""
    engine = start("full", disk_dir=tmp_path)
    engine.ask(text(100))
    CHANGES["written in place"](engine.model)
    assert engine.ask(text(200)).report["reused"] == {"device": 96}
    assert len(records(tmp_path, "f")) == 12
    engine.weights_version += 1
    engine.reset()
    assert not engine.ask(text(200)).report["reused"]


@each_way
def test_hit_that_was_found_before_the_change_is_not_loaded(start, way):
    engine = start("full", host_cache="1MiB", **way)
    engine.ask(text(200))
    engine.reset()
    request = engine.add(text(200))
    engine.step_until(lambda: engine.scheduler._scheduler._requests[request.request_id].found)
    change(engine, "one value")
    engine.pool.reset_prefix_cache()
    engine.settle()
    assert not request.report["reused"]


def test_where_the_model_cannot_be_found_every_reset_counts(start, monkeypatch, caplog):
    monkeypatch.delattr(Engine, "get_model")
    engine = start("full", host_cache="1MiB")
    engine.ask(text(200))
    engine.weights_version += 1
    engine.reset()
    assert not engine.ask(text(200)).report["reused"]
    assert "cannot see the weights" in caplog.text


@pytest.mark.parametrize("how", ["its files change", "it is loaded in place"])
def test_adapter_that_is_reloaded_finds_none_of_its_old_state(start, tmp_path, how):
    engine, own = start("full", host_cache="1MiB"), adapter("a", str(tmp_path))
    engine.ask(text(100), **own)
    if how == "its files change":
        (tmp_path / "adapter_model.safetensors").write_bytes(b"tuned")
    else:
        engine.ask(text(10), **adapter("a", str(tmp_path), load_inplace=True))
    for expected in ({}, {"host": 96}):
        engine.reset()
        assert engine.ask(text(100), **own).report["reused"] == expected


def test_weights_that_vllm_only_moves_about_have_not_changed(device):
    """Offloaded layers take turns in one buffer, and experts are rearranged to balance load."""
    model, turns = torch.nn.Module(), torch.zeros(999, device=device)
    tensors = {
        "first": turns,
        "second": turns,
        "experts": turns.clone(),
        "empty": turns[:0].clone(),
    }
    tensors["norm"] = torch.ones(1001, dtype=torch.bfloat16, device=device)
    for name, tensor in tensors.items():
        model.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    watch = WeightsWatcher(model, moves_experts=True)
    turns += 1
    model.experts.data += 1
    watch.note_reset()
    assert not watch.have_changed()
    model.norm.data[300] = 2
    watch.note_reset()
    assert [watch.have_changed(), watch.have_changed()] == [True, False]
