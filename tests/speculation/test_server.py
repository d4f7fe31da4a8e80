"""Speculation as a user meets it."""

import json

import httpx
import pytest

from tests.support import models
from tests.support.server import serving, wait_for
from warmturn import LLM, SetupError

TEXT = (
    "The harbour master counted eleven boats at dawn, and by noon only four were left at the quay."
)
COPY = [{"role": "user", "content": f"Repeat this sentence exactly: {TEXT}"}]
SCHEMA = {
    "type": "object",
    "properties": {"sentence": {"type": "string"}, "boats": {"type": "integer"}},
    "required": ["sentence", "boats"],
}


@pytest.fixture(scope="module")
def plain():
    with serving(models.SMOLLM2, "--device", "cpu", "--device-cache", "64MiB") as server:
        yield server


@pytest.fixture(scope="module", params=["ngram", "draft_model"])
def server(request):
    config = {"method": request.param, "num_speculative_tokens": 4, "adaptive": False}
    if request.param == "draft_model":
        config |= {"model": models.SMOLLM2, "quantization": "int8"}
    options = (
        "--device",
        "cpu",
        "--device-cache",
        "64MiB",
        "--speculative-config",
        json.dumps(config),
    )
    with serving(models.SMOLLM2, *options) as server:
        yield server


def chat(server, messages=COPY, **fields):
    fields = {"max_tokens": 40, "temperature": 0, "logprobs": True} | fields
    return server.client().chat.completions.create(model="m", messages=messages, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5, "seed": 3, "n": 2},
        {"stop": ["by noon"]},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
    ],
)
def test_replies_are_those_of_plain_decoding(fields, server, plain):
    reply = chat(server, **fields)
    assert reply.choices == chat(plain, **fields).choices
    ledger = reply.cache_report["speculation"]
    assert 0 < ledger["accepted"] <= ledger["drafted"]


def test_the_ledger_is_in_the_metrics(server):
    chat(server)
    counters, lines = (
        server.status()["counters"],
        httpx.get(f"{server.url}/metrics").text.splitlines(),
    )
    found = {line.partition("{")[0]: line.rpartition(" ")[2] for line in lines}
    assert float(found["vllm:spec_decode_num_draft_tokens_total"]) == counters["drafted_tokens"] > 0
    assert float(found["vllm:spec_decode_num_accepted_tokens_total"]) == counters["accepted_tokens"]
    assert float(found["warmturn:speculation_saved_seconds"]) != 0
    assert {
        "warmturn:draft_prefill_tokens_total",
        "warmturn:draft_moved_bytes_total",
    } <= found.keys()


def test_the_drafter_follows_idle_prefill(server):
    """A reply that ends at a stop string comes back without it, and is prepared so."""
    wait_for(lambda: not server.status()["pending_idle_work"])
    own = {"extra_body": {"cache_salt": "idle"}}
    before = server.status()["counters"]["idle_prefill_tokens"]
    text = chat(server, stop=["by noon"], **own).choices[0].message.content
    wait_for(lambda: not server.status()["pending_idle_work"])
    assert server.status()["counters"]["idle_prefill_tokens"] > before
    more = [{"role": "assistant", "content": text}, {"role": "user", "content": "Again."}]
    report = chat(server, COPY + more, **own).cache_report
    assert report["speculation"]["draft_prefill_tokens"] in (0, sum(report["computed"].values()))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("{", "not valid"),
        ("[]", "object"),
        ({}, "method"),
        ({"method": "eagle"}, "eagle"),
        ({"method": "ngram", "disable_logprobs": True}, "disable_logprobs"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "prompt_lookup_min"),
        ({"method": "mtp", "prompt_lookup_max": 4}, "only for the method ngram"),
        ({"method": "mtp", "model": "ngram"}, "not for the method mtp"),
        ({"method": "draft_model"}, "needs a model"),
        ({"model": models.SMOLLM2}, "another vocabulary"),
        ({"method": "mtp"}, "lack mtp"),
    ],
)
def test_refusals(config, named, folder_of):
    with pytest.raises(SetupError, match=named):
        LLM(folder_of("qwen3_5"), speculative_config=config)


def test_a_family_without_a_head_is_refused(folder_of):
    with pytest.raises(SetupError, match="llama does not have"):
        LLM(folder_of("llama"), speculative_config={"method": "mtp"})
