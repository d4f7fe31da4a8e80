"""The router in front of real warmturn replicas."""

import asyncio
import json
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import httpx
import numpy as np
import pytest

from tests.router.talking import SMALL, cached, chat, go_on, replicas, wait_until_known, words
from tests.support.rig import tokens
from tests.support.server import COMMAND, routing, serving, wait_for
from tests.support.stores import RedisStore
from tests.support.talk import CLOCK, TOOLS, WEATHER, system, user
from warmturn.cache.keys import TokenKeys
from warmturn.router.address import ReplicaAddress
from warmturn.router.options import RouterOptions
from warmturn.router.router import RequestRouter
from warmturn.workload.traces import read_trace


def named(servers):
    return [part for server in servers for part in ("--replica", server.url)]


@pytest.fixture(scope="module")
def servers(talker, template_of):
    options = ("--chat-template", template_of("qwen3"), "--no-idle-prefill")
    with ExitStack() as stack:
        yield [stack.enter_context(serving(talker, *SMALL, *options)) for _ in range(3)]


@pytest.fixture(scope="module")
def router(servers, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace") / "log"
    with routing(*named(servers), "--trace-log", trace) as router:
        router.trace = trace
        yield router


@pytest.mark.parametrize("at_once", [1, 12])
def test_conversations_with_one_system_prompt_spread_and_each_stays(servers, at_once):
    shared = system(words(3000))

    def converse(number):
        messages, homes = [shared, user(f"{number}: {words(30)}")], set()
        for turn in range(4):
            response = chat(router, messages)
            homes.add(response.replica)
            assert not turn or response.data["cache_report"]["computed"].keys() <= {
                "new",
                "no_checkpoint",
            }
            assert not turn or response.data["usage"]["prompt_tokens"] - cached(response) < 50
            messages = go_on(messages)
        (home,) = homes
        return home

    with routing(*named(servers)) as router, ThreadPoolExecutor(at_once) as threads:
        counts = Counter(threads.map(converse, range(12)))
    assert len(counts) == 3
    assert max(counts.values()) <= 6


def test_state_that_it_did_not_place_is_found_by_events_and_by_a_snapshot(servers, router):
    prompts = [[user(words(600))] for _ in servers]
    for server, prompt in zip(servers, prompts, strict=True):
        wait_until_known(router, server.url, lambda s=server, p=prompt: chat(s, p))
    with routing(*named(servers)) as later:
        for server, prompt in zip(servers, prompts, strict=True):
            assert {chat(each, go_on(prompt)).replica for each in (router, later)} == {server.url}


def test_replica_with_more_full_kv_but_no_checkpoint_is_passed_over(servers, router):
    first, second = (words(length) for length in (300, 500))
    history = [user(first), {"role": "assistant", "content": "Yes."}]
    asked = [*history, user(second)]
    text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in asked)
    # As plain text that goes on, it has no boundary to leave a checkpoint at.
    without, with_one = servers[:2]
    wait_until_known(
        router, without.url, lambda: without.post("/v1/completions", prompt=text + "1 2 3")
    )
    wait_until_known(router, with_one.url, lambda: chat(with_one, history[:1]))
    response = chat(router, asked)
    assert response.replica == with_one.url
    report = chat(without, asked).data["cache_report"]
    assert report["computed"]["no_checkpoint"] > 2 * cached(response) > 0
    assert sum(report["reused"].values()) < 32


def test_it_tokenises_as_the_server_does_on_all_three_apis(servers, router):
    """It finds a checkpoint only if every token before it is the same."""
    call = {"name": "weather", "arguments": '{"city":"Köln"}'}

    def bodies(text):
        yield (
            "/v1/chat/completions",
            {
                "tools": TOOLS,
                "messages": [
                    user(text),
                    {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
                    {"role": "tool", "tool_call_id": "c", "content": words(1500, 1)},
                ],
            },
        )
        use = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Köln"}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": words(1500, 2)}
        yield (
            "/v1/messages",
            {
                "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}],
                "tools": [
                    {"name": t["name"], "input_schema": t["parameters"]} for t in (WEATHER, CLOCK)
                ],
                "messages": [user("?"), {"role": "assistant", "content": [use]}, user([result])],
            },
        )
        yield (
            "/v1/responses",
            {
                "instructions": text + "!",
                "tools": [{"type": "function", **each} for each in (WEATHER, CLOCK)],
                "input": [
                    user("?"),
                    {"type": "function_call", "call_id": "c", **call},
                    {"type": "function_call_output", "call_id": "c", "output": words(1500, 3)},
                ],
            },
        )

    for server in servers:
        for path, body in bodies(words(40)):
            body |= {"max_tokens": 2, "cache_salt": words(9)}
            send = lambda s=server, p=path, b=body: s.post(p, **b)  # noqa: E731
            told = wait_until_known(router, server.url, send).json()["cache_report"]
            before = replicas(router)[server.url]["prompt_tokens"]
            assert router.post(path, **body).headers["x-warmturn-replica"] == server.url
            counted = replicas(router)[server.url]["prompt_tokens"] - before
            assert counted == sum(told["computed"].values())


def test_previous_response_reaches_its_holder_even_through_another_router(servers, router):
    client = router.client()
    for _ in range(3):
        raw = client.responses.with_raw_response.create(input=words(9), max_output_tokens=2)
        with client.responses.stream(
            input="?", previous_response_id=raw.parse().id, max_output_tokens=2, model="m"
        ) as stream:
            latest = list(stream)[-1].response.id
        assert client.responses.retrieve(latest).id == latest
    with routing(*named(servers[::-1])) as other:
        response = other.post("/v1/responses", input="?", previous_response_id=latest, max_tokens=1)
        assert response.headers["x-warmturn-replica"] == raw.headers["x-warmturn-replica"]
        missing = other.post("/v1/responses", input="?", previous_response_id="resp_none")
        assert missing.json()["error"]["code"] == "previous_response_not_found"
    client.responses.delete(latest)
    assert httpx.get(f"{router.url}/v1/responses/{latest}").status_code == 404


def test_clients_stream_through_it_and_other_routes_pass(router):
    client = anthropic.Anthropic(base_url=router.url, api_key="unused")
    asked = {"model": "m", "messages": [user("Hello")]}
    with client.messages.stream(max_tokens=3, **asked) as stream:
        usage = stream.get_final_message().usage
    assert (
        client.messages.count_tokens(**asked).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )
    assert router.client().models.list().data[0].id == "m"
    assert router.post("/tokenize", prompt="Hello").json()["count"] == 1
    chat(router, [user("Hello")], session_id="named")
    hint = router.post("/v1/cache_hints", session_id="named", cache_hints={"finished": True})
    assert hint.json() == {"known": True}
    refused = router.post("/v1/chat/completions", messages=[user("?")], temperature=-1)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "temperature")


def test_hang_up_cancels_the_request_and_a_queue_sends_a_short_history_elsewhere(servers, router):
    home = chat(router, messages := [user(words(100))]).replica
    (busy,) = (server for server in servers if server.url == home)
    with ExitStack() as stack:
        for _ in range(4):
            body = {"prompt": [7] * 60_000, "stream": True, "cache_salt": words(9)}
            stack.enter_context(httpx.stream("POST", f"{home}/v1/completions", json=body))
        wait_for(lambda: replicas(router)[home]["queued_tokens"] > 100_000)
        response = chat(router, go_on(messages))
    assert response.replica != home
    (turn,) = httpx.get(f"{router.url}/explain/{response.data['id']}").json()["turns"]
    assert "other_replica" in turn["cache_report"]["computed"]
    wait_for(lambda: not (busy.status()["running"] or busy.status()["waiting"]))

    body = {"prompt": "Hello", "stream": True, "ignore_eos": True, "max_tokens": None}
    with httpx.stream("POST", f"{router.url}/v1/completions", json=body) as response:
        (chosen,) = (each for each in servers if each.url == response.headers["x-warmturn-replica"])
        first = json.loads(next(response.iter_lines()).removeprefix("data: "))
    explained = lambda: httpx.get(f"{chosen.url}/explain/{first['id']}").json().get("turns")  # noqa: E731
    assert wait_for(explained)[0]["outcome"] == "abort"


def test_its_own_explanations_metrics_and_trace(router):
    messages = [system(words(400) + " It is 9:00. " + words(400)), user(words(50))]
    chat(router, messages)
    messages = go_on([system(messages[0]["content"].replace("9:00", "9:01")), messages[1]])
    request_id = chat(router, messages).data["id"]
    said = subprocess.check_output(
        [*COMMAND, "explain", request_id, "--url", router.url], text=True
    )
    assert "System prompt changed\n" in said
    metrics = httpx.get(f"{router.url}/metrics").text
    assert metrics.count("\nwarmturn:replica_requests_total{") == 3
    assert (
        httpx.get(f"{router.url}/dashboard/data").json()["status"]["tiers"]["device"][
            "capacity_bytes"
        ]
        > 150 << 20
    )
    wait_for(lambda: router.trace.read_text().count("\n") >= 2)
    assert read_trace(router.trace).format == "warmturn log"


def test_dead_replicas_conversations_resume_elsewhere_from_a_shared_remote(folder_of):
    (store := RedisStore()).start()
    with ExitStack() as stack:
        stack.callback(store.stop)
        options = (folder_of("all_three"), *SMALL, "--remote-cache", store.url)
        pair = {s.url: s for s in (stack.enter_context(serving(*options)) for _ in range(2))}
        router = stack.enter_context(routing(*named(pair.values())))
        first = chat(router, messages := [user(words(1000))])
        dead = pair.pop(first.replica)
        wait_for(lambda: not dead.status()["pending_stores"])
        dead.process.kill()
        dead.process.wait()
        second = chat(router, go_on(messages))
        assert second.replica in pair
        assert second.data["cache_report"]["reused"]["remote"] > 1000
        assert replicas(router)[dead.url]["state"] == "down"

        again = stack.enter_context(serving(*options[:-2], "--port", dead.url.rpartition(":")[2]))
        chat(again, messages := [user(words(1000))])
        wait_for(lambda: replicas(router)[again.url]["state"] == "up")
        wait_for(lambda: replicas(router)[again.url]["index_keys"])
        assert chat(router, go_on(messages)).replica == again.url


def test_replica_bids_with_only_the_remote_state_that_it_would_load(folder_of):
    kinds = {
        "writer": (),
        "alike": (),
        "other numerics": ("--kernels", "reference"),
        "inexact": ("--kernels", "reference", "--reuse-inexact"),
        "other dtype": ("--kv-cache-dtype", "float32", "--reuse-inexact"),
    }

    async def bids(servers, keys):
        router = RequestRouter(RouterOptions())
        router.start()
        try:
            for server in servers.values():
                router.replicas.add(ReplicaAddress.parse(server.url))
            await router.replicas.have_been_tried()
            found = {name: router.replicas.get(each.url) for name, each in servers.items()}
            return {name: each.bid(keys, 1.0, 0).resume for name, each in found.items()}
        finally:
            await router.close()

    (store := RedisStore()).start()
    with ExitStack() as stack:
        stack.callback(store.stop)
        options = (folder_of("llama"), *SMALL, "--remote-cache", store.url)
        servers = {
            name: stack.enter_context(serving(*options, *own)) for name, own in kinds.items()
        }
        servers["writer"].post("/v1/completions", prompt=(prompt := tokens(640)), max_tokens=1)
        wait_for(lambda: not servers["writer"].status()["pending_stores"])
        keys = TokenKeys(np.array([*prompt, 5], np.int32), None)
        resumes = asyncio.run(bids(servers, keys))
    assert resumes == dict.fromkeys(kinds, 640) | {"other numerics": 0, "other dtype": 0}


def test_gap_in_the_events_is_mended_by_a_snapshot(folder_of):
    program = "from warmturn.observe.feed import Feed; Feed.__init__.__defaults__ = (50,)\n"
    command = [sys.executable, "-c", program + "from warmturn.cli import main; main()"]
    with (
        serving(folder_of("qwen3_5"), *SMALL, command=command) as server,
        routing("--replica", server.url) as router,
    ):
        router.process.send_signal(signal.SIGSTOP)
        for _ in range(5):
            chat(server, [user(words(1000))])
        wait_for(lambda: not server.status()["pending_idle_work"])
        router.process.send_signal(signal.SIGCONT)
        names = httpx.get(f"{server.url}/cache/snapshot").json()["tiers"]["device"]
        digests = {name.rpartition("-")[2] for name in names}
        wait_for(lambda: replicas(router)[server.url]["index_keys"] == len(digests) > 150)
        assert replicas(router)[server.url]["resyncs"]


def test_replica_that_would_not_keep_tenants_apart_is_not_used(servers, folder_of):
    keys = ("--api-key", "user", "--admin-key", "admin", "--tenant-header", "X-Tenant")
    with (
        serving(folder_of("llama"), *SMALL, *keys) as guarded,
        routing(*named([servers[0], guarded]), *keys) as router,
    ):
        listed = replicas(router, authorization="Bearer admin")
        assert "--tenant-header" in listed[servers[0].url]["fault"]
        assert listed[guarded.url]["known_by"] == "events"
        messages = [user(words(200))]
        sent = [chat(router, messages, {"x-api-key": "user", "x-tenant": each}) for each in "aba"]
        assert [bool(cached(each)) for each in sent] == [False, False, True]


def test_router_never_loads_torch(talker):
    program = f"""
import sys
from warmturn.router import app, options, router
made = router.RequestRouter(options.RouterOptions(model={str(talker)!r}))
assert made.models.for_request(None).reader.is_exact
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
