"""The draft length follows what is measured, here on a clock that charges for each row."""

import numpy as np
import pytest

from tests.support.heads import save_head
from tests.support.rig import tokens
from tests.support.talk import send, user
from warmturn.engine.speculation.ngram import look_up


def charge(rig, runner, step_s, row_s):
    run = runner.run

    def charged(chunks):
        rig.now_s += step_s + row_s * sum(len(chunk.tokens) for chunk in chunks)
        return run(chunks)

    runner.run = charged


@pytest.fixture
def timed(make_rig, folder_of):
    def timed(draft, draft_s, **config):
        config |= {"model": str(folder_of(draft)), "num_speculative_tokens": 4}
        rig = make_rig("llama", speculative_config=config)
        charge(rig, rig.loaded.parts.kernels, 1, 0.05)
        charge(rig, rig.loaded.drafter.kernels, draft_s, 0)
        ledger = rig.run(tokens(10), max_tokens=401).report["speculation"]
        plain_s = 401 + 410 * 0.05
        return ledger, plain_s - rig.now_s, rig.engine.status()["speculation"]["saved_s"]

    return timed


def test_a_good_drafter_gets_its_full_length(timed):
    ledger, saved_s, reported_s = timed("llama", 0.05)
    assert ledger["accepted"] > 300
    assert reported_s == pytest.approx(saved_s)


@pytest.mark.parametrize(("draft", "draft_s"), [("qwen2", 0.05), ("llama", 2)])
def test_drafts_that_are_wrong_or_dear_all_but_stop(draft, draft_s, timed):
    ledger, saved_s, reported_s = timed(draft, draft_s)
    assert 0 < ledger["drafted"] < 60
    assert reported_s == pytest.approx(saved_s)


def test_a_fixed_length_stays_and_the_ledger_shows_the_loss(timed):
    ledger, saved_s, reported_s = timed("qwen2", 0.05, adaptive=False)
    assert ledger["drafted"] > 1500
    assert reported_s == pytest.approx(saved_s)
    assert saved_s < -100


def test_one_slow_step_does_not_stop_dspark_for_good(make_rig, tmp_path):
    """Its first draft seems to cost more than any confidence could repay."""
    rig = make_rig("llama", speculative_config={"model": str(save_head(tmp_path, "dspark"))})
    charge(rig, rig.kernels, 1, 0.05)
    ticket = rig.submit(tokens(10), max_tokens=150)
    rig.step(2)
    run = rig.kernels.run
    charge(rig, rig.kernels, 8, 0)
    rig.step()
    rig.kernels.run = run
    first = rig.counters["drafted_tokens"]
    rig.drain()
    assert 0 < first < ticket.report["speculation"]["drafted"]


def test_what_the_drafter_does_in_idle_time_is_no_loss(make_rig, folder_of, template_of):
    config = {"model": str(folder_of("llama"))}
    rig = make_rig("llama", speculative_config=config, chat_template=template_of("qwen3"))
    charge(rig, rig.loaded.drafter.kernels, 1, 0)
    send(rig, [user("Hello.")], "Hello to you.", chat_template_kwargs={"enable_thinking": False})
    rig.drain()
    before_s, saved_s = rig.now_s, rig.engine.status()["speculation"]["saved_s"]
    rig.rest()
    assert rig.now_s > before_s
    assert rig.engine.status()["speculation"]["saved_s"] == saved_s


@pytest.mark.parametrize(
    ("ids", "guess", "length"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2], [3, 4, 5], 2),  # the longest match
        ([1, 2, 3, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6], 2),  # the latest
        ([1, 2, 1, 2, 1, 2, 1, 2], [1, 2, 1], 4),
        ([2, 3, 1, 2], [], 0),
        ([2, 2], [], 0),
        ([2], [], 0),
    ],
)
def test_ngram_lookup(ids, guess, length):
    found = look_up(np.array(ids, np.int32), 2, 4, 3)
    assert (found[0].tolist(), found[1]) == (guess, length)
