"""The memory that is set aside for the records of past requests, and that they keep within it."""

import gc
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace as Bag

import numpy as np
import pytest

from tests.observe.site import turn
from tests.support.talk import ask, user
from warmturn import LLM
from warmturn.cache import prefix_cache
from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.returns import ReturnModel
from warmturn.dialogue import Dialogue, Message
from warmturn.engine import machine
from warmturn.engine.budget import BOOKKEEPING_MIB
from warmturn.engine.footprint import LAST_TURNS_BYTES
from warmturn.observe import conversations, feed, journal
from warmturn.observe.turn import Change
from warmturn.offload import tier
from warmturn.offload.workers import Mailbox
from warmturn.protocol.responses import store
from warmturn.request import Output, Prompt, Request, Sampling
from warmturn.workload import tracing

SCALE = 32  # each bound is divided by it, so that the record fills quickly
STATISTICS_MIB = 16  # of the share for what is evicted
LONGEST_SALT = 24_000  # characters of a tenant and its own salt, escaped as JSON


@contextmanager
def measured():
    """Gives the MiB that are allocated inside it, and are still in use at its end."""
    tracemalloc.start()
    try:
        yield (kept := Bag())
        gc.collect()
        kept.mib = tracemalloc.get_traced_memory()[0] / 2**20
    finally:
        tracemalloc.stop()


def text(number, length):
    return f"{number:😀>{length}}"


@pytest.mark.parametrize("disk", [False, True])
def test_default_pool_is_half_of_what_the_bookkeeping_leaves(
    disk, folder_of, monkeypatch, tmp_path, caplog
):
    set_aside_mib = 512 + 592 + 128 * disk
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: (set_aside_mib + 100) << 20)
    with LLM(folder_of("llama"), device="cpu", disk_dir=tmp_path if disk else None) as llm:
        assert 45 << 20 < llm.cache_status()["tiers"]["device"]["capacity_bytes"] < 50 << 20
    assert "may run out" not in caplog.text


def test_pool_that_leaves_too_little_for_the_bookkeeping_is_warned_of(
    folder_of, monkeypatch, caplog
):
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 600 << 20)
    LLM(folder_of("llama"), device="cpu", device_cache="64MiB").close()
    assert "may run out, by up to 56" in caplog.text


@pytest.mark.parametrize("length", [8, LONGEST_SALT])
def test_conversations_keep_within_their_share(length):
    known, ids = conversations.Conversations(conversations.REMEMBERED_IDS // SCALE), [1] * 20
    with measured() as kept:
        for number in range(2000):
            dialogue = Dialogue((Message("system", "Hi"), Message("user", str(number))))
            prompt, salt = Prompt(ids, dialogue=dialogue), str(number).zfill(length)
            request = Request(prompt, Sampling(), salt, conversation=text(number, 200))
            tip, *_ = known.begin(request, np.array(ids, np.int32))
            known.end(tip, np.array(ids, np.int32), Output(0, str(number)))
    assert kept.mib * SCALE < BOOKKEEPING_MIB["conversations"]


@pytest.mark.parametrize("length", [8, 1024])
def test_stored_responses_keep_within_their_share(length):
    responses = store.ResponseStore(store.CAPACITY_BYTES // SCALE)
    with measured() as kept:
        for number in range(4000):
            item = store.Encoded.of({"id": "😀" + str(number).zfill(10 * length), "role": "user"})
            response = {"id": f"resp_{number}", "output": [{"id": f"msg_{number}"}], "tools": []}
            responses.put(text(number, length), response, [item])
    assert kept.mib * SCALE < BOOKKEEPING_MIB["responses"]


@pytest.mark.parametrize("tokens", [32, 3200])
def test_events_keep_within_their_share(tokens):
    events = feed.Feed(feed.KEPT_KEYS // SCALE)
    events.with_tokens = True
    with measured() as kept:
        for number in range(200_000 // tokens):
            line = TokenKeys(np.arange(number + 1000, number + 1000 + tokens, dtype=np.int32), None)
            events.announce("device", line.pages(StateClass.FULL, 0, tokens), line)
    assert kept.mib * SCALE < BOOKKEEPING_MIB["events"]


def test_journal_keeps_within_its_share():
    turns = journal.Journal(journal.KEPT_TURNS // SCALE)
    with measured() as kept:
        for number in range(300):
            long = [text(number, LONGEST_SALT + index) for index in range(4)]
            change = Change(kind="message", role=long[0])
            turns.add(turn(request_id=long[1], name=long[2], salt=long[3], change=change))
    assert kept.mib * SCALE < BOOKKEEPING_MIB["journal"]


@pytest.mark.slow
def test_memory_of_evicted_tokens_keeps_within_its_share(make_rig, monkeypatch):
    """Prompts of two tokens, each with a salt of its own, cost the most for what they count."""
    monkeypatch.setattr(prefix_cache, "_REMEMBERED_IDS", prefix_cache._REMEMBERED_IDS // SCALE)
    monkeypatch.setattr("warmturn.cache.returns._MOST_OPEN", (1 << 14) // SCALE)
    rig = make_rig("llama", device_cache="128KiB")
    rig.loaded.feed._room = 0
    with measured() as kept:
        for number in range(1200):
            rig.run([5, 6], max_tokens=1, salt=str(number))
            rig.turns.clear()
            rig.steps.clear()
    assert kept.mib * SCALE < BOOKKEEPING_MIB["evicted"] - STATISTICS_MIB


def test_statistics_of_returns_keep_within_their_share():
    with measured() as kept:
        returns = ReturnModel()
        for number in range(10_000):
            wait = returns.open(("turn", "stop", number % 50, number // 50), now_s=number)
            returns.close(wait, number + 1, has_returned=True)
    assert kept.mib < STATISTICS_MIB


def test_names_in_a_remote_tier_keep_within_their_share(monkeypatch):
    monkeypatch.setattr(tier, "REMEMBERED_NAMES", tier.REMEMBERED_NAMES // SCALE)
    context = tier.TierContext(Mailbox(), float, print, make_workers=lambda *_: None)
    remote = tier.OffloadTier("remote", None, context)
    with measured() as kept:
        for number in range(100_000):
            remote.mark_present([f"f100000-{number:016x}-{number:032x}"])
    assert kept.mib * SCALE < BOOKKEEPING_MIB["remote_names"]


def test_trace_log_keeps_within_its_share(monkeypatch, tmp_path):
    monkeypatch.setattr(tracing, "_REMEMBERED_PAGES", tracing._REMEMBERED_PAGES // SCALE)
    tracer = tracing.Tracer(tmp_path / "trace.jsonl", None)
    with measured() as kept:
        for number in range(12):
            tracer.told(TokenKeys(np.full(32_000, number, np.int32), None), 0, return_in_s=1)
        tracer.close()
    assert kept.mib * SCALE < BOOKKEEPING_MIB["trace_log"]


def test_idle_plans_keep_within_their_share(make_rig, template_of):
    """A server that is never idle runs none of them. The template ignores this variable."""
    rig = make_rig("llama", chat_template=template_of("qwen3"))

    def begin(number, mib):
        variables = {"enable_thinking": False, "unused": {str(number).zfill(mib << 20): 1}}
        return ask(rig, [user(f"Task {number}")], "Done.", chat_template_kwargs=variables)

    with measured() as kept:
        for number in range(8):
            begin(number, 20)
    assert LAST_TURNS_BYTES >> 20 == BOOKKEEPING_MIB["idle_plans"] > kept.mib
    assert rig.engine.pending_idle_work == 3
    rig.rest()
    assert rig.counters["idle_prefill_tokens"]
