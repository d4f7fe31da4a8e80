"""Replicas that share a key lend, spill and hand on their histories, behind a real router."""

import asyncio
import math
import signal
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import msgspec
import numpy as np
import pytest

from tests.router.talking import SMALL, cached, chat, go_on, replicas, words
from tests.support.server import routing, running, serving, wait_for
from tests.support.talk import user
from warmturn.cache.keys import TokenKeys
from warmturn.router.affinity import AffinityTable
from warmturn.router.policy import AffinityPolicy, Bid, RoutingQuery, with_loans
from warmturn.router.router import RequestRouter
from warmturn.server.peers.messages import Lent

KEY = "operator"
ADMIN = {"authorization": f"Bearer {KEY}"}
OPTIONS = (*SMALL, "--admin-key", KEY, "--no-idle-prefill")
SCORED = {"logprobs": True, "top_logprobs": 2}


def status(server):
    return httpx.get(f"{server.url}/cache", headers=ADMIN, timeout=60).json()


def lent_by(url, key=KEY):
    return {"x-warmturn-lender": f"400 {url}", "x-warmturn-key": key}


@pytest.fixture(scope="module")
def folder(folder_of):
    return folder_of("all_three")


@pytest.fixture(scope="module")
def pair(folder):
    with serving(folder, *OPTIONS) as first, serving(folder, *OPTIONS) as second:
        yield first, second


def routing_with_a_slow_recorder(*options):
    program = """
import time
from warmturn.cli import main
from warmturn.router.recorder import TurnRecorder
process = TurnRecorder._process
TurnRecorder._process = lambda *given: time.sleep(2) or process(*given)
main()
"""
    command = [sys.executable, "-c", program, "route", "--port", "0", *options]
    return running(command, is_healthy=False)


@contextmanager
def routed(*servers, start=routing):
    named = [part for server in servers for part in ("--replica", server.url)]
    with start(*named, "--admin-key", KEY) as router:
        wait_for(lambda: all(each["peers"] for each in replicas(router, **ADMIN).values()))
        yield router


def cold_choice(server, messages):
    return chat(server, messages, cache_salt=words(20), **SCORED).data["choices"]


def test_a_replica_borrows_a_history_and_gives_the_output_of_a_cold_run(pair):
    lender, borrower = pair
    chat(lender, messages := [user(words(500))])
    response = chat(borrower, later := go_on(messages), lent_by(lender.url), **SCORED)
    report = response.data["cache_report"]
    assert report["reused"]["peer"] > 500
    assert report["exact"]
    assert response.data["choices"] == cold_choice(lender, later)
    wait_for(lambda: not status(borrower)["pending_stores"])


def test_a_lender_that_fails_costs_a_recompute(pair):
    lender, borrower = pair
    before = status(borrower)["tiers"]["peer"]["faults"]["unreachable"]
    response = chat(borrower, [user(words(500))], lent_by(f"{lender.url}/nowhere"))
    assert response.data["cache_report"]["computed"]["load_failed"] > 350
    assert status(borrower)["tiers"]["peer"]["faults"]["unreachable"] == before + 1


def test_a_lender_with_other_weights_is_refused(pair, folder_of):
    with serving(folder_of("llama"), *OPTIONS) as other:
        chat(other, messages := [user(words(500))])
        response = chat(pair[1], go_on(messages), lent_by(other.url))
    assert cached(response) < 20
    assert response.data["cache_report"]["computed"]["load_failed"] > 350


def test_only_the_operator_reaches_histories(pair):
    lender, borrower = pair
    for route in ("rooms", "lend", "adopt", "hand_on"):
        assert lender.post(f"/peers/{route}").status_code == 401
    body = {"messages": [user("Hello.")], "max_tokens": 1}
    url = f"{borrower.url}/v1/chat/completions"
    assert httpx.post(url, json=body, headers=lent_by(lender.url, "guess")).status_code == 401


@pytest.mark.parametrize(
    "options", [(), ("--api-key", KEY), ("--admin-key", KEY, "--no-peer-cache")]
)
def test_a_server_shares_nothing_without_an_admin_key_or_if_told_not_to(options, folder):
    with serving(folder, *SMALL, *options) as server:
        assert httpx.post(f"{server.url}/peers/hand_on", headers=ADMIN).status_code == 404


def framed(*frames):
    encoded = map(msgspec.msgpack.encode, frames)
    return b"".join(len(each).to_bytes(8, "little") + each for each in encoded)


def test_a_malformed_or_damaged_spill_changes_no_answer(pair):
    source, target = pair
    ids = np.random.default_rng(0).integers(3, 200, 90, np.int32)
    source.post("/v1/completions", prompt=ids.tolist(), max_tokens=1)
    fingerprint = httpx.get(f"{source.url}/identity", headers=ADMIN).json()["fingerprint"]
    order = {"fingerprints": [fingerprint], "held": [0], "ids": ids.tobytes(), "salt": None}
    body = httpx.post(
        f"{source.url}/peers/lend", content=msgspec.msgpack.encode(order), headers=ADMIN
    ).content
    length = int.from_bytes(body[:8], "little")
    lent = msgspec.msgpack.decode(body[8 : 8 + length])
    records = body[8 + length :]
    spill = lent | {"fingerprint": fingerprint, "ids": ids.tobytes(), "salt": None}
    spill |= {"resume_points": [90], "cached_bytes": 1, "max_price": 1.0}

    def adopt(content):
        return httpx.post(f"{target.url}/peers/adopt", content=content, headers=ADMIN)

    for content in (
        b"",
        b"\xff" * 20,
        framed(spill)[:-5],
        framed(spill | {"resume_points": [91]}) + records,
        framed(spill | {"resume_points": [90, 40]}) + records,
        framed(spill | {"resume_points": list(range(1, 91))}) + records,
        framed(spill | {"last_turn": lent["last_turn"] | {"wait_kind": "any"}}) + records,
        framed(spill | {"fingerprint": "00"}) + records,
        framed(spill | {"size_bytes": 10}) + records,
        framed(spill | {"max_price": math.nan}) + records,
        framed(spill | {"last_turn": lent["last_turn"] | {"age_s": math.nan}}) + records,
        framed(spill | {"last_turn": lent["last_turn"] | {"habit": [1, *[1e308] * 5]}}) + records,
        framed(spill | {"last_turn": lent["last_turn"] | {"end": 91}}) + records,
    ):
        assert adopt(content).status_code == 400
    assert adopt(framed(spill) + records[:-4] + b"junk").json() is False
    assert status(target)["tiers"]["peer"]["faults"]["damaged"] == 1
    assert adopt(framed(spill) + records).json() is True


@pytest.mark.parametrize("absurd", [math.nan, math.inf, -math.inf, 1e300, 1 << 63, -1 << 63])
def test_the_schema_refuses_an_absurd_number_anywhere_in_a_last_turn(absurd):
    def decode(turn):
        frame = msgspec.msgpack.encode({"size_bytes": 1, "last_turn": turn})
        return msgspec.msgpack.decode(frame, type=Lent)

    usual = {"start": 80, "prompt": 86, "end": 90, "is_request": True, "has_returned": False}
    usual |= {"ending": ["tool", True, 4], "habit": [3, 1.5, 2.0, 0.5, 2.3, -0.7]}
    usual |= {"wait_kind": "left 2", "age_s": 2.0, "young_for_s": 0.0, "due_in_s": [-1.0, 7.0]}
    assert decode(usual).last_turn.summary(np.zeros(90)).habit.lateness == -0.7
    for name, value in usual.items():
        places = range(len(value)) if isinstance(value, list) else ()
        for wrong in [[*value[:at], absurd, *value[at + 1 :]] for at in places] or [absurd]:
            with pytest.raises(msgspec.ValidationError, match=name):
                decode(usual | {name: wrong})


def test_a_history_is_lent_however_far_off_its_hint_is(pair):
    lender, borrower = pair
    chat(lender, messages := [user(words(500))], cache_hints={"return_in_s": 1.7e308})
    assert cached(chat(borrower, go_on(messages), lent_by(lender.url))) > 500


def test_a_drained_replica_hands_its_histories_on(pair):
    leaving, staying = pair
    with routed(*pair) as router:
        chat(leaving, messages := [user(words(500))])
        removal = httpx.post(
            f"{router.url}/replicas/remove", json={"url": leaving.url}, headers=ADMIN
        )
        assert removal.status_code == 200
        wait_for(lambda: leaving.url not in replicas(router, **ADMIN))
        response = chat(router, later := go_on(messages), lent_by("http://ignored"), **SCORED)
    assert (response.replica, cached(response) > 500) == (staying.url, True)
    assert response.data["choices"] == cold_choice(staying, later)


def tell_of_room(server, *urls):
    rooms = {"rooms": {url: [[0, 1 << 30]] for url in urls}}
    httpx.post(f"{server.url}/peers/rooms", json=rooms, headers=ADMIN).raise_for_status()


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def hand_on(server, *urls):
    """Returns how many histories those peers take. It tries them in order."""
    tell_of_room(server, *urls)
    return httpx.post(f"{server.url}/peers/hand_on", headers=ADMIN, timeout=60).json()["histories"]


def test_adoptions_wait_once_for_the_recorder_and_only_if_they_have_no_home():
    prompts = [TokenKeys(np.full(64, token, np.int32), None) for token in range(3)]
    affinity, waits = AffinityTable(), []
    affinity.put(prompts[0], 64, ["old"])

    async def catch_up():
        waits.append(affinity.take(prompts[0]))  # Its next turn arrives during the wait.
        for prompt in prompts[1:]:
            affinity.put(prompt, 64, ["old"])

    model = SimpleNamespace(affinity=affinity, recorder=SimpleNamespace(catch_up=catch_up))
    router = SimpleNamespace(replicas=[], models=SimpleNamespace(for_replica=lambda _: model))
    replica = SimpleNamespace(url="new", counts=Counter())
    keys = [prompt.digest(64) for prompt in prompts]
    asyncio.run(RequestRouter._note_adoptions(router, replica, keys))
    assert waits == [(["new"], 64)]
    assert [affinity.take(prompt) for prompt in prompts[1:]] == [(["new"], 64)] * 2
    assert replica.counts["adoptions"] == 3


def test_a_turn_goes_to_the_replica_that_adopted_its_history_even_if_that_is_gone(pair):
    """That replica's forecast is waiting for it, and would otherwise take it to have ended. The
    router hears of the adoption before it has recorded the turn, as it can under load."""

    def total(name):
        return sum(each[name] for each in replicas(router, **ADMIN).values())

    def reset():
        httpx.post(f"{router.url}/reset_prefix_cache", headers=ADMIN).raise_for_status()
        wait_for(lambda: not total("index_keys"))

    with routed(*pair, start=routing_with_a_slow_recorder) as router:
        reset()
        earlier = total("adoptions")
        first = chat(router, messages := [user(words(500))])
        old, new = pair if first.replica == pair[0].url else pair[::-1]
        assert hand_on(old, new.url) == 1
        wait_for(lambda: total("adoptions") > earlier)
        reset()
        second = chat(router, go_on(messages))
    assert (second.replica, cached(second)) == (new.url, 0)


def test_a_peer_that_is_dead_or_hangs_keeps_no_history_from_the_others(pair, folder):
    with (
        serving(folder, *OPTIONS) as leaving,
        socket.socket() as dead,
        socket.create_server(("127.0.0.1", 0)) as hung,
    ):
        dead.bind(("127.0.0.1", 0))
        chat(leaving, [user(words(100))])
        assert hand_on(leaving, url_of(dead), url_of(hung), pair[0].url) == 1


def test_a_hand_on_that_has_begun_outlasts_a_shutdown(pair, folder):
    """Ray stops a replica while the router is draining it. The first peer holds the hand-on up."""
    with (
        serving(folder, *OPTIONS, "--shutdown-timeout", 0) as leaving,
        socket.create_server(("127.0.0.1", 0)) as slow,
        ThreadPoolExecutor() as threads,
    ):
        chat(leaving, messages := [user(words(500))])
        tell_of_room(leaving, url_of(slow), pair[0].url)
        asked = threads.submit(httpx.post, f"{leaving.url}/peers/hand_on", headers=ADMIN)
        with slow.accept()[0]:
            leaving.process.terminate()
            assert asked.result().status_code == 503
        leaving.process.wait()
    assert cached(chat(pair[0], go_on(messages))) > 500


def test_a_second_interrupt_ends_the_hand_on(pair, folder):
    """Left alone, it would pass over the peer that hangs, and the other would take the history."""
    with serving(folder, *OPTIONS) as leaving, socket.create_server(("127.0.0.1", 0)) as hung:
        chat(leaving, messages := [user(words(500))])
        tell_of_room(leaving, url_of(hung), pair[0].url)
        leaving.process.send_signal(signal.SIGINT)
        with hung.accept()[0]:
            leaving.process.send_signal(signal.SIGINT)
            leaving.process.wait()
    assert cached(chat(pair[0], go_on(messages))) < 20


def test_a_salt_that_is_not_utf_8_moves_like_any_other(pair, folder):
    salted = {"x-cache-salt": b"caf\xe9"}
    with serving(folder, *OPTIONS) as source:
        chat(source, lent := [user(words(500))], salted)
        assert cached(chat(pair[0], go_on(lent), salted | lent_by(source.url))) > 500
        chat(source, handed := [user(words(500))], salted)
        assert hand_on(source, pair[0].url)
    assert cached(chat(pair[0], go_on(handed), salted)) > 500


def test_a_full_replica_spills_and_hands_on_as_it_stops_and_the_router_follows(pair, folder):
    spare = pair[0]
    with ExitStack() as stack:
        small = stack.enter_context(serving(folder, *OPTIONS, "--device-cache", "700KiB"))
        router = stack.enter_context(routed(spare, small))
        conversations = [[user(words(500))] for _ in range(6)]
        for messages in conversations:
            chat(small, messages)
        assert status(small)["counters"]["peer_spilled_bytes"]
        small.process.send_signal(signal.SIGTERM)
        small.process.wait()
        assert "Peers have taken" in small.log.read_text()
        for messages in conversations:
            assert cached(chat(router, go_on(messages))) > 500


def test_the_router_has_a_replica_borrow_from_the_holder(pair):
    """Round-robin sends each turn to the other replica."""
    named = [part for server in pair for part in ("--replica", server.url)]
    with routing(*named, "--admin-key", KEY, "--routing", "round-robin") as router:
        for server in pair:  # A server weighs a loan against its measured speed of prefill.
            chat(server, [user(words(1500))])

        def borrows():
            """The router may not have heard of the first turn's state yet, or may find so small a
            model quicker to recompute."""
            first = chat(router, messages := [user(words(2500))])
            second = chat(router, go_on(messages))
            assert first.replica != second.replica
            return second.data["cache_report"]["reused"].get("peer", 0) > 2400

        wait_for(borrows)


def choice(home_wait_s, transfer_s):
    bids = [Bid("home", 1e-3, home_wait_s, 9000, history=9000), Bid("other", 1e-3)]
    query = RoutingQuery(10_000, 9990, lambda tokens: tokens)
    chosen = AffinityPolicy().choose(query, with_loans(bids, lambda *_: transfer_s))
    return chosen.replica, chosen.loan and chosen.loan.lender


def test_a_move_is_weighed_against_the_queue_and_a_recompute():
    assert choice(home_wait_s=0.5, transfer_s=0.5) == ("home", None)
    assert choice(home_wait_s=5, transfer_s=0.5) == ("other", "home")
    assert choice(home_wait_s=5, transfer_s=None) == ("home", None)
    assert choice(home_wait_s=50, transfer_s=20) == ("other", None)


def test_a_conversation_follows_its_history_to_where_it_was_spilled():
    bids = [Bid("old", 1e-3, history=9000), Bid("new", 1e-3, 0.1, 8990), Bid("idle", 1e-3)]
    policy = AffinityPolicy()
    for turn in range(5):
        query = RoutingQuery(
            10_000, 9990, lambda tokens, turn=turn: tokens * (tokens < 9000 or turn)
        )
        assert policy.choose(query, bids).replica == "new"
