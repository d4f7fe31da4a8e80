"""Prefill on one server and decoding on another, over Mooncake's Transfer Engine."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace as Bag

import httpx
import pytest

from tests.router.other import Other
from tests.router.talking import SMALL, chat, go_on, replicas, serving_as, words
from tests.support.heads import save_head
from tests.support.mtp import save_with_head
from tests.support.namespace import hosts_that_answer, require_isolation, rerun_isolated
from tests.support.server import routing, serving, wait_for
from tests.support.talk import user

isolated = pytest.mark.opt_in

# A prefill worker whose transfers each do what the file that `PLAN` names says.
WORKER = """
import os, pathlib, time
from warmturn.cli import main
from warmturn.offload.transfer import Transfers
send, plan = Transfers.send, pathlib.Path(os.environ["PLAN"])
def sending(self, records, *where):
    if plan.read_text() == "die":
        send(self, records[: len(records) // 2], *where)
        os._exit(9)
    if plan.read_text() == "damage":
        records = [*records[:-1], records[-1] ^ 1]
    if plan.read_text() == "wait":
        plan.write_text("waiting")
        while plan.read_text() != "go":
            time.sleep(0.01)
        send(self, records, *where)
        return plan.write_text("landed")
    send(self, records, *where)
Transfers.send = sending
main()
"""


@pytest.mark.slow
def test_in_a_network_namespace():
    rerun_isolated(__file__, "mooncake")


@contextmanager
def fleet(folder, plan, *options, both=()):
    require_isolation("Mooncake")
    plan.write_text("")
    worker = {"command": [sys.executable, "-c", WORKER], "env": os.environ | {"PLAN": str(plan)}}
    with ExitStack() as stack:
        prefill = stack.enter_context(serving(folder, *SMALL, "--role", "prefill", *both, **worker))
        decode = stack.enter_context(serving(folder, *SMALL, "--role", "decode", *both, *options))
        alone = stack.enter_context(serving(folder, *SMALL, "--no-enable-prefix-caching"))
        router = stack.enter_context(routing("--prefill", prefill.url, "--decode", decode.url))
        yield Bag(prefill=prefill, decode=decode, alone=alone, router=router, plan=plan)


@pytest.fixture(scope="module", params=["llama", "gemma3", "granite", "all_three"])
def each(request, folder_of, tmp_path_factory):
    with fleet(folder_of(request.param), tmp_path_factory.mktemp("plan") / "plan") as servers:
        yield servers


@pytest.fixture
def fragile(folder_of, tmp_path):
    """The decoder's pool holds little more than one request."""
    with fleet(folder_of("all_three"), tmp_path / "plan", "--device-cache", "500KiB") as servers:
        yield servers


def report_of(servers, messages, **fields):
    """Once its output has been found to be bit for bit that of one server."""
    fields |= {"logprobs": True, "max_tokens": 12}
    data = chat(servers.router, messages, **fields).data
    assert data["choices"] == chat(servers.alone, messages, **fields).data["choices"]
    assert data["cache_report"]["exact"]
    return Bag(length=data["usage"]["prompt_tokens"], **data["cache_report"])


def wait_until_idle(server):
    def is_idle():
        status = server.status()
        return not (status["running"] or status["tiers"]["device"]["pinned_bytes"])

    wait_for(is_idle)


@isolated
def test_decoder_computes_only_the_last_token_and_is_sent_only_what_it_lacks(each):
    before = each.decode.status()["counters"]["prefill_tokens"]
    first = report_of(each, messages := [user(words(1000))], cache_salt="tenant")
    assert (first.reused, first.computed) == ({}, {"new": first.length})
    second = report_of(each, go_on(messages, 100), cache_salt="tenant")
    assert second.reused["device"] >= first.length - 32
    assert sum(second.computed.values()) == second.length - sum(second.reused.values()) >= 100
    assert 0 < second.moved_bytes["full"] < first.moved_bytes["full"] / 5
    assert not hasattr(report_of(each, messages, cache_salt="tenant"), "moved_bytes")
    assert each.decode.status()["counters"]["prefill_tokens"] - before == 3
    assert each.decode.post("/reset_prefix_cache").json()["success"]
    third = report_of(each, go_on(messages, 50), cache_salt="tenant")
    assert first.length - 32 <= third.reused["peer"] <= third.length - 50


@isolated
def test_sides_may_have_different_numbers_of_ranks(folder_of, tmp_path):
    split = ["-tp", "2", "--layer-split"]
    with fleet(folder_of("deepseek_v4"), tmp_path / "plan", "-tp", "3", both=split) as servers:
        report = report_of(servers, [user(words(300))])
        assert report.moved_bytes["full"] > 0
        assert servers.decode.status()["counters"]["prefill_tokens"] == 1
        assert len(servers.decode.status()["ranks"]["pids"]) == 3


@isolated
@pytest.mark.parametrize("method", ["mtp", "draft_model", "eagle3"])
def test_the_drafters_state_is_handed_over_too(method, folder_of, tmp_path):
    config = {"method": method, "adaptive": False}
    if method == "eagle3":
        folder = folder_of("gemma3")
        config["model"] = str(save_head(tmp_path / "head", method))
    else:
        save_with_head(folder := tmp_path / "model")
        config["model"] = None if method == "mtp" else str(folder)
    with fleet(
        folder, tmp_path / "plan", both=["--speculative-config", json.dumps(config)]
    ) as servers:
        first = report_of(servers, messages := [user(words(1000))])
        second = report_of(servers, go_on(messages, 100))
        assert 0 < second.moved_bytes["draft"] < first.moved_bytes["draft"]
        for ledger in (first.speculation, second.speculation):
            assert ledger["draft_prefill_tokens"] == 1
            assert ledger["drafted"] > 0
            assert ledger["accepted"] == ledger["drafted"] or method != "draft_model"


@isolated
def test_many_at_once_with_choices_and_streams(each):
    shared = words(300)
    prompts = [[user(shared + words(length))] for length in (1, 12, 13, 14, 100, 100, 700, 900)]
    before = each.decode.status()["counters"]["prefill_tokens"]
    with ThreadPoolExecutor(8) as threads:
        reports = list(threads.map(lambda messages: report_of(each, messages, n=2), prompts))
    assert not any("load_failed" in report.computed for report in reports)
    assert each.decode.status()["counters"]["prefill_tokens"] - before == 2 * 8
    body = {"prompt": [words(50), "a"], "stream": True, "max_tokens": 2}
    last = json.loads(each.router.post("/v1/completions", **body).text.split("data: ")[-2])
    assert last["cache_report"]["moved_bytes"]["full"]
    assert last["cache_report"]["computed"]["new"] >= 48
    for server in (each.prefill, each.decode):
        wait_until_idle(server)
    wait_for(lambda: not each.prefill.status()["tiers"]["peer"]["used_bytes"])


@isolated
def test_decoder_recomputes_after_damage_a_hang_and_a_death_in_mid_transfer(fragile):
    fragile.plan.write_text("damage")
    assert report_of(fragile, [user(words(1000))]).computed["load_failed"] > 1000
    assert fragile.decode.status()["tiers"]["peer"]["faults"]["damaged"] == 1

    fragile.prefill.process.send_signal(signal.SIGSTOP)
    assert report_of(fragile, [user(words(1000))]).computed["load_failed"] > 1000
    fragile.prefill.process.send_signal(signal.SIGCONT)
    wait_for(lambda: replicas(fragile.router)[fragile.prefill.url]["state"] == "up")

    fragile.plan.write_text("die")
    assert report_of(fragile, [user(words(1000))]).computed["load_failed"] > 1000
    assert fragile.prefill.process.wait() == 9
    wait_for(lambda: replicas(fragile.router)[fragile.prefill.url]["state"] == "down")
    assert report_of(fragile, [user(words(1000))]).computed["new"] > 1000


@isolated
def test_transfer_that_lands_after_a_cancel_overwrites_nothing(fragile):
    fragile.plan.write_text("wait")
    body = {"messages": [user(words(1000))], "stream": True}
    with httpx.stream("POST", f"{fragile.router.url}/v1/chat/completions", json=body):
        wait_for(lambda: fragile.plan.read_text() == "waiting")
        assert fragile.decode.status()["tiers"]["device"]["pinned_bytes"] > 250_000
    wait_until_idle(fragile.decode)
    report_of(fragile, messages := [user(words(1000))])  # in the pages that the other had
    fragile.plan.write_text("go")
    wait_for(lambda: fragile.plan.read_text() == "landed")
    wait_for(lambda: not fragile.prefill.status()["tiers"]["peer"]["used_bytes"])
    assert report_of(fragile, go_on(messages)).reused["device"] > 980


@isolated
def test_worker_with_other_weights_is_not_believed_and_only_the_operator_names_one(folder_of):
    require_isolation("Mooncake")
    keys = ("--api-key", "user", "--admin-key", "admin")
    with (
        serving(folder_of("qwen3"), *SMALL, *keys, "--role", "prefill") as prefill,
        serving(folder_of("llama"), *SMALL, *keys, "--role", "decode") as decode,
        routing("--replica", prefill.url, "--replica", decode.url, *keys) as router,
    ):
        response = chat(router, [user(words(100))], key := {"x-api-key": "user"})
        assert response.data["cache_report"]["computed"].keys() == {"new"}
        assert f"does not use worker {prefill.url}" in router.log.read_text()
        named = key | {"x-warmturn-prefill": prefill.url, "x-warmturn-key": "admin"}
        response = chat(decode, [user(words(100))], named)
        assert response.data["cache_report"]["computed"]["load_failed"] > 100
        assert "other weights" in Path(decode.log).read_text()
        headers, url = key | {"x-warmturn-prefill": prefill.url}, f"{decode.url}/v1/completions"
        assert httpx.post(url, json={"prompt": "?"}, headers=headers).status_code == 401
        assert httpx.post(f"{prefill.url}/handover", json={}, headers=key).status_code == 401


@isolated
def test_decoder_refuses_what_a_worker_with_other_numerics_sends(folder_of):
    require_isolation("Mooncake")
    folder = folder_of("all_three")
    with (
        serving(folder, *SMALL, "--role", "prefill", "--kernels", "reference") as prefill,
        serving(folder, *SMALL, "--role", "decode") as decode,
        serving(folder, *SMALL, "--no-enable-prefix-caching") as alone,
    ):
        messages, fields = [user(words(100))], {"logprobs": True, "max_tokens": 4}
        key = httpx.get(f"{decode.url}/identity").json()["handover_key"]
        named = {"x-warmturn-prefill": prefill.url, "x-warmturn-key": key}
        data = chat(decode, messages, named, **fields).data
        assert data["choices"] == chat(alone, messages, **fields).data["choices"]
        length = data["usage"]["prompt_tokens"]
        assert data["cache_report"]["computed"] == {"other_numerics": length - 1, "new": 1}
        with routing("--prefill", prefill.url, "--decode", decode.url) as router:
            assert chat(router, [user(words(100))]).data["cache_report"]["computed"].keys() == {
                "new"
            }


@isolated
def test_router_pairs_each_decoder_with_the_workers_whose_state_it_takes(folder_of):
    require_isolation("Mooncake")
    folder, theirs = folder_of("llama"), ("--kernels", "reference")
    with ExitStack() as stack:

        def start(role, *options):
            return stack.enter_context(serving(folder, *SMALL, "--role", role, *options))

        def working(decoder):
            """The workers that are given any of eight cold prompts."""
            before = [each.status()["counters"]["prefill_tokens"] for each in workers]
            named = [part for each in workers for part in ("--prefill", each.url)]
            with routing(*named, "--decode", decoder.url, "--routing", "round-robin") as router:
                for _ in range(8):
                    report = chat(router, [user(words(100))]).data["cache_report"]
                    assert report["computed"].keys() == {"new"}
            after = [each.status()["counters"]["prefill_tokens"] for each in workers]
            return [now > was for was, now in zip(before, after, strict=True)]

        others = theirs, ("--kv-cache-dtype", "float32")
        workers = [start("prefill", *options) for options in ((), *others)]
        assert working(start("decode")) == [True, False, False]
        assert working(start("decode", *theirs)) == [False, True, False]
        assert working(start("decode", "--reuse-inexact")) == [True, True, False]


@isolated
def test_transfer_engine_answers_only_at_the_servers_host(folder_of):
    require_isolation("Mooncake")
    folder = folder_of("llama")
    with (
        serving(folder, *SMALL, "--role", "prefill") as prefill,
        serving(folder, *SMALL, "--role", "decode", "--host", "127.0.0.2") as decode,
        routing("--prefill", prefill.url, "--decode", decode.url) as router,
    ):
        assert chat(router, [user(words(100))]).data["cache_report"]["moved_bytes"]["full"]
        for server, host in ((prefill, "127.0.0.1"), (decode, "127.0.0.2")):
            assert hosts_that_answer(server.process.pid) == [{host}] * 3  # with the HTTP port


@isolated
def test_servers_without_a_key_talk_only_to_peers_that_their_router_names(folder_of):
    require_isolation("Mooncake")
    with (
        Other() as stranger,
        serving(folder_of("llama"), *SMALL, "--role", "prefill") as prefill,
        serving(folder_of("llama"), *SMALL, "--role", "decode") as decode,
    ):
        for key in ({}, {"x-warmturn-key": ""}):
            named = {"x-warmturn-prefill": stranger.url} | key
            sent = httpx.post(f"{decode.url}/v1/completions", json={"prompt": "Hi"}, headers=named)
            assert sent.status_code == 401
        assert not stranger.received

        proxied = {"x-forwarded-for": "a client of a proxy"}
        assert httpx.get(f"{decode.url}/identity").json()["handover_key"]
        assert not httpx.get(f"{decode.url}/identity", headers=proxied).json()["handover_key"]
        assert httpx.post(f"{prefill.url}/handover", json={}, headers=proxied).status_code == 401
        push = {"names": ["a"], "address": 0}
        assert prefill.post("/handover/push", peer="no address", **push).status_code == 401
        here = stranger.url.removeprefix("http://")
        assert prefill.post("/handover/push", peer=here, **push).status_code == 404


@isolated
def test_models_with_the_same_weights_do_not_share_prefill_workers(folder_of):
    require_isolation("Mooncake")
    with ExitStack() as stack:
        servers = {
            (name, role): stack.enter_context(serving_as(name, folder_of("llama"), "--role", role))
            for name, role in [("a", "decode"), ("b", "decode"), ("b", "prefill")]
        }
        given = [part for (_, role), each in servers.items() for part in (f"--{role}", each.url)]
        router = stack.enter_context(routing(*given))
        assert [each["model"] for each in replicas(router).values()] == ["b", "a", "b"]
        for name, sent in [("a", 0), ("b", 1)]:
            chat(router, [user(words(300))], model=name)
            assert replicas(router)[servers["b", "prefill"].url]["requests"] == sent
