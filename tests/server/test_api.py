import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx
import numpy as np
import openai
import psutil
import pytest

from tests.support import models
from tests.support.rig import tokens
from tests.support.server import serving, wait_for

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {"logit_bias": models.letters_only(), "temperature": 0}
ENDLESS = {"prompt": "x", "max_tokens": 200_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = models.make_model("all_three", max_position_embeddings=200_000)
    return models.save(model.bfloat16(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--device", "cpu", "--device-cache", "128MiB") as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def test_start_up_log(server):
    log = server.log.read_text()
    assert (
        "full 256 bytes/token; window 256 bytes/token over 40 tokens; recurrent 10,496 bytes" in log
    )
    assert "Pool: 128.0 MiB, which holds 524," in log


def test_models(client):
    assert [model.id for model in client.models.list()] == ["m"]
    assert client.models.retrieve("m").max_model_len == 200_000


@pytest.mark.parametrize("include_usage", [False, True])
def test_chat_stream_equals_the_whole_reply(client, include_usage):
    request = {"model": "m", "messages": HELLO, "n": 3, "seed": 7, "max_completion_tokens": 60}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"return_token_ids": True}}
    whole = client.chat.completions.create(**request)
    options = {"include_usage": include_usage}
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options=options))
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [i for part in parts[1:] for i in part.token_ids] == choice.token_ids
        assert [e for part in parts[1:] for e in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert (chunks[-1].choices == []) == include_usage
    assert chunks[-1].usage.completion_tokens == sum(
        len(choice.token_ids) for choice in whole.choices
    )
    assert chunks[-1].cache_report["computed"] == {"last_token": 1}


def test_text_is_the_decoding_of_the_tokens(server):
    body = {
        "prompt": "x",
        "max_tokens": 300,
        "seed": 1,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    (choice,) = server.post("/v1/completions", **body, skip_special_tokens=False).json()["choices"]
    assert choice["text"] == server.post("/detokenize", tokens=choice["token_ids"]).json()["prompt"]
    assert any(127 < ord(character) < 0xFFFD for character in choice["text"])


def test_log_probabilities_keep_full_precision(client):
    reply = client.completions.create(model="m", prompt=tokens(9), logprobs=3, **LETTERS)
    logprobs = reply.choices[0].logprobs
    assert "".join(logprobs.tokens) == reply.choices[0].text
    assert logprobs.text_offset == list(range(16))
    assert all(float(np.float32(value)) == value < 0 for value in logprobs.token_logprobs)
    assert all(len(top) in (3, 4) for top in logprobs.top_logprobs)


def test_echo_scores_the_prompt(client):
    first = client.completions.create(model="m", prompt="abc", logprobs=0, **LETTERS).choices[0]
    request = {"prompt": "abc" + first.text, "echo": True, "logprobs": 0, "max_tokens": 0}
    echoed = client.completions.create(model="m", **request).choices[0]
    assert echoed.text == request["prompt"]
    assert echoed.logprobs.token_logprobs[0] is None
    assert echoed.logprobs.token_logprobs[3:] == first.logprobs.token_logprobs


def test_several_prompts(client):
    reply = client.completions.create(model="m", prompt=["one", "three"], n=2, **LETTERS)
    alone = [client.completions.create(model="m", prompt=p, **LETTERS) for p in ("one", "three")]
    assert [c.text for c in reply.choices] == [each.choices[0].text for each in alone for _ in "12"]
    report = reply.cache_report
    assert sum(report["reused"].values()) + sum(report["computed"].values()) == 8


def test_stop_string_and_stop_token(server):
    def complete(**options):
        body = {"prompt": "stop", "max_tokens": 30, "return_token_ids": True, **LETTERS}
        return server.post(
            "/v1/completions", **body | {"temperature": 1, "seed": 0}, **options
        ).json()["choices"][0]

    free = complete()
    text, ids = free["text"], free["token_ids"]
    assert free["finish_reason"] == "length"
    stopped = complete(stop=["never", text[10:13]])
    assert (stopped["text"], stopped["finish_reason"]) == (text[: text.index(text[10:13])], "stop")
    assert complete(stop_token_ids=[ids[5]])["text"] == text[: ids.index(ids[5])]


def test_concurrent_clients_get_what_they_would_alone(server):
    def complete(index, salt):
        body = {"prompt": tokens(150) + tokens(9, index), "seed": index, "logprobs": 2}
        return server.post("/v1/completions", **body, cache_salt=salt).json()["choices"]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(complete, range(8), ["shared"] * 8))
    assert together == [complete(index, f"alone {index}") for index in range(8)]


def test_tokenize(server, client):
    ids = server.post("/tokenize", prompt="héllo").json()["tokens"]
    assert server.post("/detokenize", tokens=ids).json() == {"prompt": "héllo"}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    reply = client.chat.completions.create(model="m", messages=HELLO, max_tokens=1)
    assert server.post("/tokenize", messages=parts).json()["count"] == reply.usage.prompt_tokens


def test_cache_status_and_reset(server):
    server.post("/v1/completions", prompt=tokens(100))
    device = server.status()["tiers"]["device"]
    assert (
        0 == device["pinned_bytes"] < device["used_bytes"] <= device["capacity_bytes"] == 128 << 20
    )
    assert server.post("/reset_prefix_cache").status_code == 200
    assert (
        server.status()["tiers"]["device"]["used_bytes"] == server.status()["pending_stores"] == 0
    )


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_hangs_up_frees_its_pages(server, stream):
    host, port = server.url.removeprefix("http://").split(":")
    connection = HTTPConnection(host, int(port))
    connection.request("POST", "/v1/completions", json.dumps(ENDLESS | {"stream": stream, "n": 2}))
    wait_for(lambda: server.status()["running"] == 2)
    assert server.post("/reset_prefix_cache").status_code == 409
    connection.close()
    wait_for(lambda: server.status()["tiers"]["device"]["pinned_bytes"] == 0)
    # Had they run to their end, they would have filled most of the pool.
    assert server.status()["tiers"]["device"]["used_bytes"] < 64 << 20


def test_idle_server_has_no_thread_awake(server):
    server.post("/v1/completions", prompt="x")
    threads = [psutil.Process(thread.id) for thread in psutil.Process(server.process.pid).threads()]
    assert wait_for(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("completions", {}, 400, "prompt"),
        ("completions", {"prompt": ""}, 400, "empty"),
        ("completions", {"prompt": []}, 400, "empty"),
        ("completions", {"prompt": [models.VOCAB]}, 400, "vocabulary"),
        ("completions", {"prompt": [-1]}, 400, "vocabulary"),
        ("completions", {"prompt": [10**30]}, 400, "token ids"),
        ("completions", {"prompt": [1.5]}, 400, "prompt"),
        ("completions", {"prompt": [5] * 200_000}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "x", "model": "other"}, 404, "model_not_found"),
        ("completions", {"prompt": "x", "temperature": float("nan")}, 400, "temperature"),
        ("completions", {"prompt": "x", "max_tokens": -1}, 400, "max_tokens"),
        ("completions", {"prompt": "x", "n": 0}, 400, "n must"),
        ("completions", {"prompt": "x", "stop": [""]}, 400, "stop"),
        ("completions", {"prompt": "x", "logit_bias": {"9999": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "x", "cache_salt": ""}, 400, "cache_salt"),
        ("completions", {"prompt": "x", "suffix": "y", "stream": True}, 400, "suffix"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"content": "x"}]}, 400, "role"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "image_url",
        ),
        ("chat/completions", {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools"),
        (
            "chat/completions",
            {"messages": HELLO, "response_format": {"type": "regex"}},
            400,
            "response_format",
        ),
        (
            "chat/completions",
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
            400,
            "chat_template",
        ),
        ("nowhere", {}, 404, "no route /v1/nowhere"),
    ],
)
def test_errors_have_openais_shape(server, path, body, status, named):
    response = httpx.post(f"{server.url}/v1/{path}", content=json.dumps(body), timeout=120)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert named in response.text


def test_key_timeout_and_interrupt_with_options_from_the_environment(folder):
    options = {"API_KEY": "sesame", "MAX_NUM_SEQS": "1", "QUEUE_TIMEOUT": "0.05", "DEVICE": "cpu"}
    options |= {"KV_CACHE_MEMORY_BYTES": "64MiB", "NO_ENABLE_PREFIX_CACHING": "1"}
    environment = os.environ | {f"WARMTURN_{name}": value for name, value in options.items()}
    with serving(folder, env=environment) as server:
        assert "Pool: 64.0 MiB" in server.log.read_text()
        assert "prefix caching off" in server.log.read_text()
        assert server.post("/reset_prefix_cache").status_code == 401
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        create = server.client("sesame").completions.create
        with create(model="m", prompt="x", stream=True, extra_body=ENDLESS) as running:
            next(running)
            with pytest.raises(openai.InternalServerError, match="queue-timeout"):
                create(model="m", prompt="y")
            with pytest.raises(openai.APIError, match="queue-timeout"):
                list(create(model="m", prompt="y", stream=True))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(120) in (0, 130)
