"""The command against a real server, whose own counters check its figures."""

import json

import httpx
import pytest

from tests.support import models
from tests.support.server import serving
from warmturn.workload.agents import generate
from warmturn.workload.conversation import count_turns

KEY = {"authorization": "Bearer secret"}
SMALL = ("--conversations", 2, "--turns", 4, "--max-tokens", 6, "--api-key", "secret")


@pytest.fixture(scope="module")
def url(folder_of):
    with serving(folder_of("llama"), "--device", "cpu", "--api-key", "secret") as server:
        yield server.url


def salted(salt):
    return "--extra-body", json.dumps({"logit_bias": models.letters_only(), "cache_salt": salt})


def test_roomy_exact_cache_meets_the_ideal(url, figures):
    def computed():
        return httpx.get(f"{url}/cache", headers=KEY).json()["counters"]["prefill_tokens"]

    before = computed()
    found = figures(url, *SMALL, "--concurrency", 1, *salted("ideal"))
    assert found["turns"] == count_turns(*generate(2, 4, 0, 40))
    assert (found["model"], found["ideal_basis"]) == ("m", "token_ids")
    assert found["cross_turn_hit_rate"] == pytest.approx(1, abs=0.01)
    assert found["hit_rate"] == found["cached_tokens"] / found["prompt_tokens"] < 0.95
    assert found["prefill_over_ideal"] == pytest.approx(1, abs=0.05)
    assert found["prefill_tokens"] == sum(found["computed"].values())
    trial = len("<user\nHello>\n<assistant\n")
    assert found["prefill_tokens"] <= computed() - before
    assert computed() - before <= trial + found["prefill_tokens"] + (
        found["idle_prefill_tokens"] or 0
    )
    assert not found["started_warm"]


def test_second_run_is_told_that_the_cache_was_warm(url, bench):
    assert "already" not in bench(url, *SMALL, "--turns", 1, *salted("warm"))[1]
    assert "already" in bench(url, *SMALL, "--turns", 1, *salted("warm"))[1]


@pytest.mark.parametrize(
    ("options", "named"), [([], "401"), (["--api-key", "secret", "--model", "other"], "'other'")]
)
def test_wrong_key_or_model_is_one_line(options, named, url, bench):
    status, _, errors = bench(url, *options)
    assert status == 2
    (line,) = errors.splitlines()
    assert named in line
