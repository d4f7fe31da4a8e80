import asyncio
import re
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel

from tests.support.rig import tokens
from tests.support.scripted import script, serving_scripted
from warmturn import LLM, AsyncLLM, RequestError, SetupError
from warmturn.engine.choice import Choice
from warmturn.request import Hint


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


def test_list_of_prompts_gives_what_each_would_alone(llm):
    prompts = ["x", tokens(30, 1), np.array(tokens(9, 2)), tuple(tokens(9, 3))]
    options = {"max_tokens": 6, "seed": 1}
    together = llm.complete(prompts, session_id=list("abcd"), **options)
    assert together == [llm.complete(each, cache_salt="cold", **options) for each in prompts]
    assert llm.complete(prompts[:1], **options)[0].token_ids == together[0].token_ids


def test_stream_adds_up_to_the_whole_reply(llm):
    *_, last = deltas = list(llm.stream("x", seed=0, max_tokens=9, ignore_eos=True))
    whole = llm.complete("x", seed=0, max_tokens=9, ignore_eos=True, cache_salt="cold")
    assert [delta.finish_reason for delta in deltas] == [None] * 8 + ["length"]
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [each for delta in deltas for each in delta.logprobs] == whole.logprobs
    assert last.completion == whole


@pytest.fixture
def endless(monkeypatch):
    """No reply ends until it is cancelled, or fills a context at 50 tokens a second."""
    append = Choice.append
    monkeypatch.setattr(Choice, "append", lambda *given: time.sleep(0.02) or append(*given))
    return {"ignore_eos": True}


def test_leaving_a_stream_cancels_its_request(llm, endless):
    for _ in llm.stream("x", **endless):
        assert llm.cache_status()["running"] == 1
        break
    assert llm.cache_status()["running"] == 0


def test_async_calls_match_blocking_ones_and_can_be_cancelled(folder_of, llm, endless):
    expected = [llm.complete(tokens(20, seed), seed=seed, max_tokens=3) for seed in range(3)]

    async def until_running(llm, count):
        async with asyncio.timeout(20):
            while (await llm.cache_status())["running"] != count:
                await asyncio.sleep(0.005)

    async def use():
        async with AsyncLLM(folder_of("all_three"), device="cpu", device_cache="8MiB") as llm:
            calls = (llm.complete(tokens(20, seed), seed=seed, max_tokens=3) for seed in range(3))
            assert await asyncio.gather(*calls) == expected
            task = asyncio.create_task(llm.complete(["x", "y"], **endless))
            await until_running(llm, 2)
            task.cancel()
            await asyncio.wait([task])
            assert (await llm.cache_status())["running"] == 0
            async for _ in llm.stream("x", **endless):
                break
            await until_running(llm, 0)
            assert await llm.reset_prefix_cache()
        with pytest.raises(RequestError, match="closed"):
            await llm.complete("x")

    asyncio.run(use())


def test_mistakes_are_named_in_the_users_words(llm):
    messages = [{"role": "user", "content": "x"}]
    mistakes = {
        "temprature is not an option of this call; did you mean temperature?": lambda: llm.chat(
            messages, temprature=0
        ),
        "tools is an option of a chat": lambda: llm.complete("x", tools=[]),
        "call `stream` instead": lambda: llm.chat(messages, stream=True),
        "a stream takes one prompt": lambda: llm.stream([messages, messages]),
        "session_id lists 1 names": lambda: llm.complete(["x", "y"], session_id=["a"]),
        "each prompt must be": lambda: llm.complete([["x"]]),
        "tools[0]: Input should be an object": lambda: llm.chat(messages, tools=[print]),
        "messages[0]: Input should be an object": lambda: llm.chat(["x"]),
        "the prompt is empty": lambda: llm.complete(["x", []]),
    }
    for words, call in mistakes.items():
        with pytest.raises(RequestError, match=re.escape(words)):
            call()
    with pytest.raises(SetupError, match=r"devise_cache is not an option.*mean device_cache"):
        LLM("unread", devise_cache="1MiB")


def test_chat_gives_what_http_does(talker, template_of, monkeypatch):
    class Answer(BaseModel):
        is_sunny: bool

    said = "<think>\nLook.\n</think>\n\n"
    said += '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    messages = [{"role": "user", "content": "Go."}]
    with serving_scripted(talker, template_of("qwen3")) as server:
        server.say(said)
        response = server.post("/v1/chat/completions", messages=messages, tools=tools).json()
    expected = response["choices"][0]["message"]
    start = Choice.__init__

    def start_scripted(choice, accepted, index, tokenizer, syntax):
        start(choice, accepted, index, tokenizer, syntax)
        if not accepted.constraint:
            script(choice, tokenizer, said)

    monkeypatch.setattr(Choice, "__init__", start_scripted)
    with LLM(talker, device="cpu", device_cache="8MiB", chat_template=template_of("qwen3")) as llm:
        reply = llm.chat(messages, tools=tools, session_id="mine")
        (call,) = reply.tool_calls
        assert call == expected["tool_calls"][0] | {"id": call["id"]}
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        assert reply.reasoning == expected["reasoning_content"]
        assert reply.cache_report == response["cache_report"]
        assert llm._loop.call(lambda engine: engine.hint(None, "mine", Hint(1))).result()

        result = {"role": "tool", "tool_call_id": call["id"], "content": "2"}
        deltas = list(llm.stream([*messages, reply.message, result], tools=tools))
        assert deltas[0].cached_tokens >= len(reply.prompt_token_ids + reply.token_ids) - 1
        assert "".join(delta.reasoning for delta in deltas) == reply.reasoning
        calls = [each for delta in deltas for each in delta.tool_calls]
        assert calls == deltas[-1].completion.tool_calls != []

        assert llm.chat(messages, separate_reasoning=False).text.startswith("<think>\nLook.")
        answers = llm.chat(
            [messages] * 2, response_format=Answer, reasoning_effort="none", seed=0, max_tokens=40
        )
        assert len(answers) == 2
        assert all("is_sunny" in answer.text for answer in answers)


def test_program_that_ends_with_a_stream_open_prints_no_error(folder_of):
    program = (
        "import sys, warmturn\n"
        "llm = warmturn.LLM(sys.argv[1], device='cpu', device_cache='8MiB')\n"
        "stream = llm.stream('a', max_tokens=2000, ignore_eos=True)\n"
        "next(stream)"
    )
    command = [sys.executable, "-c", program, folder_of("llama")]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Error" not in ended.stderr


def test_import_is_light_and_knows_its_version():
    program = "import sys, warmturn; print(warmturn.__version__, 'pydantic' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == [version("warmturn"), "False"]
