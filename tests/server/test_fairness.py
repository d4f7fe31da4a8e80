"""One client cannot stall the others, or fill the memory."""

import asyncio
import json
import threading

import httpx
import pytest

from tests.support.server import serving, wait_for
from warmturn import cli
from warmturn.protocol import limits
from warmturn.server import thread_pools


def main():
    """The command, with limits that a test reaches quickly."""
    limits.UNREAD_BYTES, limits.ALL_UNREAD_BYTES, limits.LOGPROBS = 1 << 20, 1 << 20, 10_000
    cli.main()


@pytest.fixture(scope="module")
def server(talker):
    options = ("--device", "cpu", "--threads", "1", "--device-cache", "256MiB")
    with serving(talker, *options, module="tests.server.test_fairness") as server:
        yield server


def is_idle(server):
    return not (server.status()["running"] or server.status()["waiting"])


def test_stream_whose_reader_stalls_is_ended_with_an_error(server):
    body = {"prompt": "Hi", "n": 32, "logprobs": 20, "max_tokens": None, "ignore_eos": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body | {"stream": True}) as sent:
        lines = sent.iter_lines()
        next(lines)
        wait_for(lambda: is_idle(server))
        *_, last, end = filter(None, lines)
    assert "too far behind" in json.loads(last[6:])["error"]["message"]
    assert end == "data: [DONE]"


def test_whole_response_has_a_limit_on_its_logprobs(server):
    body = {"prompt": "Hi", "n": 4, "logprobs": 20, "ignore_eos": True}
    choices = server.post("/v1/completions", **body, max_tokens=100).json()["choices"]
    assert [len(each["logprobs"]["tokens"]) for each in choices] == [100] * 4
    refused = server.post("/v1/completions", **body, max_tokens=None)
    assert refused.json()["error"]["code"] == "limit_exceeded"
    wait_for(lambda: is_idle(server))


def test_new_request_does_not_queue_behind_all_the_prompts_of_another(server):
    prompts = [[10 + number] * 3000 for number in range(128)]
    body = {"prompt": prompts, "max_tokens": 1, "stream": True}
    before = server.status()["counters"]["prefill_tokens"]
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120):
        wait_for(lambda: server.status()["running"])
        assert server.post("/v1/completions", prompt="Hi", max_tokens=1).status_code == 200
        assert server.status()["counters"]["prefill_tokens"] - before < 32 * 3000
    wait_for(lambda: is_idle(server))
    whole = server.post("/v1/completions", prompt=prompts[:4], max_tokens=1).json()
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]


def test_small_body_is_read_while_huge_ones_and_grammars_take_all_their_threads():
    async def scenario():
        release = threading.Event()
        held = [
            asyncio.create_task(thread_pools.for_body(5 << 20, release.wait)) for _ in range(40)
        ]
        held += [asyncio.create_task(thread_pools.for_grammar(release.wait)) for _ in range(40)]
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(60):
                return [
                    await thread_pools.for_body(size, lambda: "read") for size in (100, 1 << 20)
                ]
        finally:
            release.set()
            await asyncio.gather(*held)

    assert asyncio.run(scenario()) == ["read", "read"]
