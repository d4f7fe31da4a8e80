import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.rig import tokens
from warmturn import LLM, RequestError


@pytest.fixture
def llm(folder_of):
    with LLM(folder_of("all_three"), device="cpu", device_cache="8MiB") as llm:
        yield llm


def test_documented_example_prints_what_the_page_says(capsys):
    page = (Path(__file__).parents[1] / "docs/reference/python.md").read_text()
    program, printed = re.search(
        r"```python\n(from warmturn.*?)```\s*```text\n(.*?)```", page, re.S
    ).groups()
    exec(program, {})
    assert capsys.readouterr().out == printed


def test_calls_from_threads_get_what_they_would_alone(llm):
    def complete(seed, salt=None):
        return llm.complete(tokens(50, seed), seed=seed, max_tokens=20, cache_salt=salt)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(complete, range(4))) == [complete(seed, "cold") for seed in range(4)]
    assert complete(0).cached_tokens == 49
    assert llm.reset_prefix_cache()
    assert complete(0).cached_tokens == 0


def test_none_means_the_default(llm):
    unset = dict.fromkeys(["min_tokens", "presence_penalty", "stop", "logit_bias"])
    options = {"max_tokens": 9, "seed": 0, "frequency_penalty": 0.5}
    assert llm.complete("x", **options, **unset).token_ids == llm.complete("x", **options).token_ids


def test_closed_engine_frees_its_memory_and_refuses(llm):
    memory = weakref.ref(llm._loop.loaded.parts.offload.codec.memory.tensor)
    llm.close()
    assert memory() is None
    with pytest.raises(RequestError, match="closed"):
        llm.complete("x")


def test_fault_in_a_step_fails_requests_and_does_not_hang_them(llm):
    llm._loop.loaded.parts.kernels.run = lambda chunks: 1 / 0
    for _ in range(2):
        with pytest.raises(RequestError, match="ZeroDivisionError"):
            llm.complete("x")
