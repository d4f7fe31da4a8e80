"""Real processes: signals, events, metrics and `warmturn cache`."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import msgspec
import numpy as np
import pytest
import zmq

from tests.support.rig import tokens
from tests.support.server import COMMAND, serving, wait_for
from tests.support.stores import Gate, free_port
from warmturn import LLM
from warmturn.cache.keys import TokenKeys
from warmturn.observe.feed import Feed


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    return server.post("/v1/completions", **body, return_token_ids=True, **fields).json()


def cache(*arguments):
    return subprocess.run([*COMMAND, "cache", *map(str, arguments)], capture_output=True, text=True)


def test_kill_9_in_the_midst_of_writes_and_then_sigterm(folder_of, tmp_path):
    model, options = folder_of("all_three"), ("--device", "cpu", "--disk-dir", tmp_path)
    prompts = [tokens(3000, seed) for seed in range(8)]

    def send(prompt):
        with suppress(httpx.TransportError):
            complete(server, prompt)

    with serving(model, *options) as server, ThreadPoolExecutor(8) as pool:
        pool.map(send, prompts)
        while len(list(tmp_path.glob("*/*"))) < 150:
            assert server.process.poll() is None
        server.process.kill()
    assert cache("verify", tmp_path).returncode == 0

    with serving(model, *options, command=COMMAND) as server:
        replies = [complete(server, prompt) for prompt in prompts]
        assert any(reply["cache_report"]["reused"].get("disk") for reply in replies)
        assert [r["choices"] for r in replies] == [
            complete(server, p, cache_salt="cold")["choices"] for p in prompts
        ]
        assert "in use by another" in cache("prune", tmp_path).stderr
        last = tokens(3500)
        history = last + complete(server, last)["choices"][0]["token_ids"]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0
    with LLM(model, device="cpu", disk_dir=tmp_path) as llm:
        assert llm.complete(history, max_tokens=1).cache_report["reused"] == {"disk": 3507}


def test_closing_waits_for_a_slow_store(folder_of, tmp_path, monkeypatch):
    with LLM(folder_of("llama"), device="cpu", disk_dir=tmp_path) as llm:
        lower = llm._loop.loaded.parts.offload
        gate, flush = Gate(lower.tiers[0].backend, "write"), lower.flush
        monkeypatch.setattr(lower, "flush", lambda: (gate.open(), flush()))
        llm.complete(tokens(3000), max_tokens=1)
        assert not list(tmp_path.glob("*/*"))
    assert list(tmp_path.glob("*/*-f3000-*"))


def test_ls_verify_and_prune(on_disk):
    on_disk("llama").run(tokens(100))
    first = (rig := on_disk("all_three")).run(tokens(300))
    rig.close()
    folder = on_disk.folder.parent
    latest, earlier = json.loads(cache("ls", folder, "--json").stdout)
    assert latest["records"] + earlier["records"] == len(list(on_disk.folder.iterdir()))
    assert (latest["bytes_by_class"]["recurrent"] > 0, earlier["bytes_by_class"]["recurrent"]) == (
        True,
        0,
    )
    assert latest["model"] in cache("ls", folder).stdout

    damaged = next(on_disk.folder.glob("*-r299-*"))
    damaged.write_bytes(next(on_disk.folder.glob("*-r307-*")).read_bytes())
    (notes := on_disk.folder / "notes").write_text("mine")
    verified = cache("verify", folder)
    assert (verified.returncode, f"{damaged.name}: it is another record" in verified.stdout) == (
        1,
        True,
    )
    assert (
        f"{earlier['records'] + 1} files deleted"
        in cache("prune", folder, "--model", earlier["model"]).stdout
    )
    assert cache("verify", folder).returncode == 0
    rig = on_disk("all_three")
    assert rig.run(first.history).cached == 307
    rig.close()
    cache("prune", folder, "--max-size", "0")
    assert list(on_disk.folder.iterdir()) == [notes]


@pytest.fixture(scope="module")
def server(folder_of):
    live, replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    config = {
        "enable_kv_cache_events": True,
        "endpoint": live,
        "replay_endpoint": replay,
        "topic": "kv",
    }
    options = (
        "--kv-offloading-size",
        "0.125",
        "--kv-offloading-backend",
        "native",
        "--device",
        "cpu",
    )
    with serving(
        folder_of("all_three"), *options, "--kv-events-config", json.dumps(config)
    ) as server:
        server.live, server.replay = live, replay
        yield server


def settled(server):
    return wait_for(lambda: (status := server.status())["pending_stores"] == 0 and status)


def test_report_status_and_metrics_name_the_tier(server):
    complete(server, tokens(200))
    assert settled(server)["tiers"]["host"]["capacity_bytes"] == 128 << 20
    server.post("/reset_prefix_cache")
    report = complete(server, tokens(200))["cache_report"]
    assert report["reused"] == {"host": 199}
    assert settled(server)["tiers"]["host"]["loaded_bytes_by_class"] == report["moved_bytes"]
    metrics = httpx.get(f"{server.url}/metrics").text
    assert 'warmturn:reused_tokens_total{model_name="m",tier="host"} 199.0' in metrics
    loaded = report["moved_bytes"]["full"]
    assert f'loaded_bytes_total{{class="full",model_name="m",tier="host"}} {loaded}' in metrics
    server.post("/reset_prefix_cache?reset_external=true")
    assert settled(server)["tiers"]["host"]["used_bytes"] == 0


def test_events_tell_where_a_prompt_can_resume(server):
    def read(start):
        return httpx.get(f"{server.url}/cache/events", params={"start": start}).json()

    def held(events):
        keys = set()
        for e in events:
            own = {
                (e["tier"], e["class"], *pair)
                for pair in zip(e.get("keys", ()), e.get("positions", ()), strict=True)
            }
            keys = keys | own if e["type"] == "stored" else keys - own
        return keys

    start, prompt = read(0)["next"], tokens(100)
    complete(server, prompt)
    settled(server)
    line, page = TokenKeys(np.array(prompt, np.int32), None), read(start)
    for tier in ("device", "host"):
        wanted = [("full", 32), ("full", 96), ("window", 96), ("recurrent", 99)]
        assert {(tier, kind, line.digest(at).hex(), at) for kind, at in wanted} <= held(
            page["events"]
        )
    assert [event["seq"] for event in page["events"]] == list(range(start, page["next"]))
    assert "token" not in json.dumps(page)
    server.post("/reset_prefix_cache")
    assert {key[0] for key in held(read(start)["events"])} == {"host"}


def test_reader_that_fell_too_far_behind_is_told():
    feed = Feed(kept_keys=10)
    for _ in range(30):
        feed.announce("device", None, None)
    assert [(first, len(events)) for first, events in (feed.read(0, 99), feed.read(25, 99))] == [
        (20, 10),
        (25, 5),
    ]


def test_zmq_events_and_their_replay(server):
    with (
        zmq.Context() as context,
        context.socket(zmq.SUB) as live,
        context.socket(zmq.DEALER) as asker,
    ):
        live.rcvtimeo = asker.rcvtimeo = 60_000
        live.subscribe(b"kv")
        live.connect(server.live)
        wait_for(lambda: server.post("/reset_prefix_cache") and live.poll(50))
        complete(server, tokens(70))
        complete(server, tokens(71), cache_salt="secret")
        settled(server)
        end, heard = httpx.get(f"{server.url}/cache/events").json()["next"], {}
        while end - 1 not in heard:
            _, number, payload = live.recv_multipart()
            heard[int.from_bytes(number, "big")] = msgspec.msgpack.decode(payload)[1]
        asker.connect(server.replay)
        asker.send_multipart([b"", min(heard).to_bytes(8, "big")])
        replayed = {}
        while (frames := asker.recv_multipart())[2] != b"\xff" * 8:
            replayed[int.from_bytes(frames[2], "big")] = msgspec.msgpack.decode(frames[3])[1]
    assert replayed == heard
    stored = [
        event for batch in heard.values() for event in batch if event["type"] == "BlockStored"
    ]
    kinds = {(event["medium"], event["kv_cache_spec_kind"]) for event in stored}
    assert kinds == {
        (m, k) for m in ("GPU", "CPU") for k in ("full_attention", "sliding_window", "mamba")
    }
    plain, salted = (e for e in stored if (e["medium"], e["group_idx"]) == ("CPU", 0))
    assert (plain["token_ids"], len(plain["block_hashes"]), salted["token_ids"]) == (
        tokens(70)[:64],
        2,
        [],
    )
