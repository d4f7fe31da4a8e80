import pytest

from tests.support.rig import tokens
from warmturn.cache.layout import StateClass

HISTORY = tokens(100)


def corrupt(rig, state_class, value):
    """Overwrites a page that the history's last checkpoint needs."""
    held = rig.cache.prefix_cache.state.nodes
    last = held[max(held, key=lambda node: node.end)]
    span = {"full": last.full, "window": last.window, "recurrent": last.checkpoint.recurrent}
    rig.memory.tensor[span[state_class].table[-1].tolist()] = value


def audited(rig):
    rig.rest()
    return rig.counters["audits"], rig.counters["audit_mismatches"]


def test_sound_hits_pass_and_leave_nothing_behind(make_rig):
    rig = make_rig("all_three", audit=1)
    first = rig.run(HISTORY)
    assert audited(rig) == (0, 0)
    second = rig.run(first.history + tokens(9))
    free_bytes = rig.pool.free_bytes
    rig.engine.step()
    rig.run(tokens(1), max_tokens=0, salt="interrupts")
    assert audited(rig) == (1, 0)
    assert rig.counters["audit_tokens"] == len(second.prompt)
    assert rig.run(second.history + tokens(9)).cached == len(second.history) - 1
    assert rig.pool.free_bytes > free_bytes - 8 * rig.pool.geometry.request_bytes(1)


@pytest.mark.parametrize("state_class", StateClass)
def test_corrupt_page_is_found_logged_and_dropped(make_rig, state_class, caplog):
    rig = make_rig("all_three", audit=1)
    bystander = rig.run(HISTORY[:50], salt="other")
    prompt = rig.run(HISTORY).history + tokens(9)
    corrupt(rig, state_class, 3.0)
    wrong = rig.run(prompt)
    assert audited(rig) == (1, 1)
    assert "differed from a cold run" in caplog.text
    again = rig.run(prompt)
    assert again.report["computed"] == {"evicted": len(prompt)}
    assert wrong.output.scores != again.output.scores == rig.run(prompt, salt="cold").output.scores
    assert rig.run(bystander.history, salt="other").cached


def test_hit_that_gives_no_finite_logits_is_always_audited(make_rig):
    rig = make_rig("all_three", audit=1e-12)
    prompt = rig.run(HISTORY).history
    corrupt(rig, "full", float("nan"))
    failed = rig.submit(prompt)
    rig.drain()
    assert failed.error.code == "internal_error"
    assert audited(rig) == (1, 1)
    rig.run(prompt)


def test_only_the_share_asked_for_is_audited(make_rig):
    rig = make_rig("llama", audit=0.5)
    for _ in range(101):
        rig.run(HISTORY[:5], max_tokens=1)
        rig.rest()
    assert 15 < rig.counters["audits"] < 85


def test_hit_too_big_to_copy_is_skipped(make_rig):
    rig = make_rig("llama", audit=1, device_cache="72KiB")
    rig.run(rig.run(HISTORY).history)
    assert audited(rig) == (0, 0)
    assert rig.counters["audits_skipped"] == 1
