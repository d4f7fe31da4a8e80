"""Windows that are replayed and not stored. The model has two sliding layers."""

import pytest

from tests.support.models import WINDOW
from tests.support.rig import tokens
from warmturn import SetupError

REPLAY = 2 * (WINDOW - 1)


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_only_full_kv_is_stored_and_the_window_is_replayed(on_disk, kernels, assert_cold):
    options = {"window_offload": "rebuild", "kernels": kernels, "max_num_batched_tokens": 50}
    first = on_disk("gemma3", **options).run(tokens(400))
    assert {file.name.split("-")[1][0] for file in on_disk.folder.iterdir()} == {"f"}
    rig = on_disk("gemma3", **options)
    second = rig.run(first.history + tokens(9), max_tokens=1)
    assert rig.computed() == REPLAY + 10
    assert (second.cached, second.report["rebuilt_tokens"]) == (407, REPLAY)
    assert (rig.counters["rebuilt_tokens"], rig.counters["prefill_tokens"]) == (REPLAY, 10)
    assert_cold(rig, second)


def test_a_shorter_replay_would_be_wrong(on_disk, assert_cold):
    options = {"window_offload": "rebuild", "kernels": "native"}
    first = on_disk("gemma3", **options).run(tokens(400))
    rig = on_disk("gemma3", **options)
    rig.offload.replay_tokens -= 2
    with pytest.raises(AssertionError):
        assert_cold(rig, rig.run(first.history))


@pytest.mark.parametrize("mode", ["auto", "rebuild", "store"])
def test_lost_tail_costs_at_most_the_replay(on_disk, mode, assert_cold):
    first = on_disk("gemma3").run(tokens(400))
    for file in on_disk.folder.glob("*-w*"):
        file.unlink()
    rig = on_disk("gemma3", window_offload=mode)
    second = rig.run(first.history, max_tokens=1)
    assert rig.computed() == (408 if mode == "store" else REPLAY + 1)
    assert_cold(rig, second)


def test_damaged_tail_costs_only_the_replay(on_disk):
    first = on_disk("gemma3").run(tokens(400))
    for file in on_disk.folder.glob("*-w*"):
        file.write_bytes(b"")
    assert on_disk("gemma3").run(first.history).report["rebuilt_tokens"] == REPLAY


def test_tail_lost_on_the_device_is_rebuilt_without_any_tier(make_rig, assert_cold):
    rig = make_rig("gemma3", device_cache="200KiB")
    first = rig.run(tokens(500))
    fork = rig.run(first.prompt[:250] + tokens(9))
    assert (fork.report["reused"], fork.report["rebuilt_tokens"]) == ({"device": 250}, REPLAY)
    assert_cold(rig, fork)


def test_forks_inside_the_replayed_range_are_exact(on_disk, assert_cold):
    first = on_disk("gemma3", window_offload="rebuild").run(tokens(400))
    rig = on_disk("gemma3")
    rig.run(first.history)
    for at in [*range(407 - REPLAY - 3, 412, 5), 406, 407]:
        fork = rig.run(first.history[:at] + tokens(3, at), max_tokens=2)
        assert at - fork.cached + fork.report.get("rebuilt_tokens", 0) <= REPLAY
        assert_cold(rig, fork)


@pytest.mark.parametrize("is_mended", [True, False])
def test_rebuilt_tail_that_shares_a_page_with_an_earlier_window(on_disk, is_mended, monkeypatch):
    """The tail of 400 begins at 361, in the page where that of 370 is joined to it."""
    if not is_mended:
        monkeypatch.setattr("warmturn.pool.pages.PagePool._mend", lambda *_: None)
    options = {"window_offload": "rebuild", "kernels": "native"}
    first = on_disk("gemma3", **options).run(tokens(400), max_tokens=1)
    rig = on_disk("gemma3", **options)
    rig.run(first.history, max_tokens=1)
    rig.run([*first.prompt[:361], 1], max_tokens=1)
    fork = rig.run([*first.prompt[:370], 1])
    assert (fork.cached, fork.report.get("rebuilt_tokens")) == (370, None)
    assert (fork.output.scores == rig.run(fork.prompt, salt="cold").output.scores) == is_mended


def test_auto_follows_the_measured_speeds(on_disk):
    rig = on_disk("gemma3")
    first, now_s = rig.run(tokens(400)), rig.offload._context.clock()
    assert rig.tier("disk").stored_bytes["window"]
    rig.engine.reset_cache()
    assert "rebuilt_tokens" not in rig.run(first.history).report
    rig.tier("disk").write_speed.note(1, 1000, now_s)
    rig.tier("disk").stored_bytes.clear()
    rig.run(tokens(401))
    assert rig.tier("disk").stored_bytes.keys() == {"full"}


def test_recurrent_model_cannot_rebuild(on_disk):
    with pytest.raises(SetupError, match="recurrent"):
        on_disk("all_three", window_offload="rebuild")
