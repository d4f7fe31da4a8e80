"""State that other kernels stored. The reference kernels stand for another release or processor."""

import pytest

from tests.support.namespace import rerun_isolated
from tests.support.rig import tokens
from tests.support.stores import MooncakeStore, RedisStore

FAMILIES = ["llama", "gemma3", "all_three"]
THEIRS, OURS = {"kernels": "reference"}, {"kernels": "native"}


@pytest.fixture
def store(request):
    store = request.param()
    store.start()
    yield store
    store.stop()


def faults(rig):
    return sum(tier.faults.total() for tier in rig.offload.tiers)


@pytest.mark.parametrize("family", FAMILIES)
def test_on_disk_it_is_recomputed_and_replaced(family, on_disk, assert_cold):
    first = on_disk(family, **THEIRS).run(tokens(200))
    rig = on_disk(family, **OURS)
    second = rig.run(first.history + tokens(50))
    assert (second.report["reused"], second.report["exact"]) == ({}, True)
    assert second.report["computed"] == {"other_numerics": 207, "new": 51}
    assert faults(rig) == 0
    assert_cold(rig, second)
    rig = on_disk(family, **OURS)
    third = rig.run(second.history)
    assert (third.report["reused"], third.report["exact"]) == ({"disk": 265}, True)
    assert_cold(rig, third)


@pytest.mark.parametrize("where", ["disk", "remote"])
def test_checkpoint_that_was_never_loaded_is_stored_as_ours_too(where, on_disk, make_rig, request):
    """The repeat loads only the checkpoint before the last token, and leaves one at its end."""
    start, options = on_disk, {}
    if where == "remote":
        store = RedisStore()
        store.start()
        request.addfinalizer(store.stop)
        start, options = make_rig, {"remote_cache": store.url}
    reply = {"max_tokens": 40, "logit_bias": {50: 100}}
    first = start("all_three", **THEIRS, **options).run(tokens(200), **reply)
    repeat = start("all_three", **OURS, **options).run(first.prompt, **reply)
    assert (repeat.cached, repeat.history) == (0, first.history)
    assert start("all_three", **OURS, **options).run(repeat.history).cached == 239


@pytest.mark.parametrize(
    ("store", "family"),
    [
        *((RedisStore, family) for family in FAMILIES),
        pytest.param(MooncakeStore, "all_three", marks=pytest.mark.opt_in),
    ],
    indirect=["store"],
)
def test_in_a_remote_each_keeps_its_own(store, family, make_rig, assert_cold):
    theirs, ours, ours_too = (
        make_rig(family, remote_cache=store.url, **kernels) for kernels in (THEIRS, OURS, OURS)
    )
    first = theirs.run(tokens(200))
    both = [ours.submit(first.history + tokens(50, seed)) for seed in range(2)]
    ours.drain()
    assert {"other_numerics": 207, "new": 51} in [each.report["computed"] for each in both]
    assert not any("load_failed" in each.report["computed"] for each in both)
    third = ours_too.run(both[0].history)
    assert (third.report["reused"], third.report["exact"]) == ({"remote": 265}, True)
    assert_cold(ours_too, third)
    theirs.engine.reset_cache()
    assert theirs.run(first.history).report["reused"] == {"remote": 207}
    assert faults(theirs) + faults(ours) + faults(ours_too) == 0


def test_state_built_on_inexact_state_is_not_taken_for_exact(on_disk, assert_cold):
    first = on_disk("llama", **THEIRS).run(tokens(100))
    second = on_disk("llama", **OURS, reuse_inexact=True).run(first.history + tokens(100))
    assert (second.cached, second.report["exact"]) == (107, False)
    on_disk("llama", **OURS).run(first.history)  # which leaves only the later pages inexact
    rig = on_disk("llama", **OURS)
    third = rig.run(second.history)
    assert third.report["computed"] == {"other_numerics": 215 - third.cached, "new": 1}
    assert 0 < third.cached <= 115
    assert_cold(rig, third)


def test_reset_deletes_what_was_refused(on_disk):
    first = on_disk("llama", **THEIRS).run(tokens(128), max_tokens=1)
    rig = on_disk("llama", **OURS)
    rig.run(first.history)
    rig.engine.reset_cache(every_tier=True)
    rig.settle()
    assert not list(on_disk.folder.iterdir())


def test_drafter_loads_none_of_it(on_disk, folder_of):
    drafting = {"speculative_config": {"model": str(folder_of("llama")), "adaptive": False}}
    first = on_disk("llama", **THEIRS, **drafting).run(tokens(200))
    second = on_disk("llama", **OURS, **drafting).run(first.history)
    assert second.report["speculation"]["draft_prefill_tokens"] == len(first.history)
    third = on_disk("llama", **OURS, **drafting).run(second.history)
    assert third.report["speculation"]["draft_prefill_tokens"] < 32


@pytest.mark.slow
def test_mooncake_in_a_network_namespace():
    rerun_isolated(__file__, "mooncake")
