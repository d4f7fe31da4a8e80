"""A report claims no reuse of work that was done for its own request."""

from dataclasses import replace

import pytest

from tests.support.rig import Ticket, tokens
from tests.support.server import wait_for
from tests.support.stores import Gate, RedisStore
from warmturn.cache.report import Report
from warmturn.engine.job import Job
from warmturn.request import Prompt, Request, Sampling


@pytest.fixture
def store():
    store = RedisStore()
    store.start()
    yield store
    store.stop()


@pytest.mark.parametrize("family", ["llama", "all_three"])
def test_cold_request_whose_second_choice_starts_first_has_no_hit(family, store, make_rig):
    """Each choice asks the remote tier, and the answers may come in any order."""
    rig = make_rig(family, remote_cache=store.url)
    backend = rig.tier("remote").backend
    has, gate = backend.has, Gate(backend, "has")
    ticket = rig.submit(tokens(200), n=2)
    first, second = (choice.sequence for choice in ticket.job.choices)
    rig.engine.scheduler.waiting.remove(second)
    rig.step()
    assert gate.reached.wait(60)
    backend.has = has
    rig.engine.scheduler.waiting.append(second)
    wait_for(lambda: rig.step() or second.furthest)
    assert not first.furthest
    gate.open()
    rig.drain()
    assert (ticket.report["reused"], ticket.report["computed"]) == ({}, {"new": 200})
    assert rig.turns[-1].report.cached_tokens == 0


@pytest.mark.parametrize(
    ("here", "prefill", "reused", "computed"),
    [
        (0, Report({}, {"new": 199}), {}, {"new": 200}),
        (0, Report({"disk": 199}, {}), {"host": 199}, {"new": 1}),
        (
            0,
            Report({"device": 64}, {"evicted": 36, "new": 99}),
            {"host": 64},
            {"evicted": 36, "new": 100},
        ),
        (96, Report({}, {"evicted": 100, "new": 99}), {"device": 96}, {"evicted": 4, "new": 100}),
    ],
)
def test_what_a_prefill_worker_has_just_computed_is_not_reused(
    here, prefill, reused, computed, make_rig, monkeypatch
):
    """The host tier stands in for the worker."""
    monkeypatch.setattr("warmturn.offload.cost.ALLOWANCE_S", 30.0)
    rig, prompt = make_rig("llama", host_cache="8MiB"), tokens(200)
    rig.run(prompt[:-1], max_tokens=0)
    rig.engine.reset_cache()
    if here:
        rig.run(prompt[:here], max_tokens=0)
    accepted = rig.loaded.limits.accept(Request(Prompt(prompt), Sampling(max_tokens=1, n=2)))
    ticket = Ticket(prompt)
    rig.engine.add(Job(replace(accepted, prefill_report=prefill), ticket.hear))
    rig.drain()
    assert (ticket.report["reused"], ticket.report["computed"]) == (reused, computed)
