"""`cache_blend` as clients send it, and the parts that are found in what they send."""

import json

import httpx
import pytest

from tests.support.blending import QUESTION, chat, document
from tests.support.models import SMOLLM2
from tests.support.server import routing, serving, wait_for
from tests.support.stores import RedisStore
from warmturn import LLM, RequestError
from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.model.source import Source
from warmturn.observe import prose
from warmturn.protocol.completions.bodies import ChatBody

BLENDED = 155


def body(path, order):
    if path == "/v1/responses":
        texts = [*map(document, order), QUESTION]
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"input": [{"role": "user", "content": parts}], "max_output_tokens": 2}
    return {"messages": chat(order), "max_tokens": 2}


def report_in(response):
    """The last cache report of a response or of a stream."""
    assert response.status_code == 200, response.text
    return json.JSONDecoder().raw_decode(response.text.rsplit('"cache_report":', 1)[1].lstrip())[0]


@pytest.fixture(scope="module")
def server(folder_of):
    with serving(folder_of("llama"), "--device-cache", "24MiB", "--threads", "1") as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_api_blends(server, path, stream):
    fields = {"model": "m", "cache_blend": True, "cache_salt": f"{path} {stream}", "stream": stream}
    server.post(path, **body(path, [0, 1, 2]), **fields)
    report = report_in(server.post(path, **body(path, [2, 0, 1]), **fields))
    assert (report["reused"]["blended"], report["exact"]) == (BLENDED, False)


def test_explain_and_the_metrics_name_it(server):
    path = "/v1/chat/completions"
    for order in [3, 4, 5], [5, 3, 4]:
        response = server.post(path, **body(path, order), cache_blend=True, session_id="a").json()
    turns = httpx.get(f"{server.url}/explain/{response['id']}").json()
    text = "\n".join(prose.of_request(turns))
    assert f"{BLENDED} reused by CacheBlend" in text
    assert "Recomputed by CacheBlend" in text
    assert "Not exact" in text
    assert "Message changed" not in text
    assert 'tier="blended"' in httpx.get(f"{server.url}/metrics").text


@pytest.mark.parametrize("value", [-0.1, 1.5, 10**400, "0.15", "true", [0.15], {}], ids=type)
def test_a_bad_share_is_refused(server, value):
    response = server.post("/v1/chat/completions", messages=chat([0]), cache_blend=value)
    assert response.status_code == 400
    assert "cache_blend must be true, false, or the share" in response.json()["error"]["message"]


def test_a_prompt_without_messages_is_refused(server):
    response = server.post("/v1/completions", prompt="text", cache_blend=True)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "cache_blend")
    assert server.post("/v1/completions", prompt="text", cache_blend=False).status_code == 200


def test_the_python_api_blends_the_same_tokens(folder_of):
    messages = chat([2, 0, 1])
    with LLM(folder_of("llama"), device_cache="24MiB", threads=1) as llm:
        llm.chat(chat([0, 1, 2]), cache_blend=True, max_tokens=1)
        *_, last = llm.stream(messages, cache_blend=0.15, max_tokens=2)
        assert last.cache_report["reused"]["blended"] == BLENDED
        assert last.completion.prompt_token_ids == llm.chat(messages, max_tokens=1).prompt_token_ids
        with pytest.raises(RequestError, match="cache_blend must be"):
            llm.chat(messages, cache_blend=float("nan"))


@pytest.mark.slow
def test_a_part_reaches_another_replica_through_a_router_and_a_remote_store(folder_of):
    path = "/v1/chat/completions"
    store = RedisStore()
    store.start()
    options = "--device-cache", "24MiB", "--threads", "1", "--remote-cache", store.url
    try:
        with serving(folder_of("llama"), *options) as first:
            first.post(path, **body(path, [0]), cache_blend=0)
            wait_for(lambda: not first.status()["pending_stores"])
        with (
            serving(folder_of("llama"), *options) as second,
            routing("--replica", second.url) as router,
        ):
            wait_for(lambda: httpx.get(f"{router.url}/v1/models").json().get("data"))
            report = report_in(router.post(path, model="m", **body(path, [0, 1]), cache_blend=0))
    finally:
        store.stop()
    assert report["reused"]["blended"] == 61
    assert report["moved_bytes"]["full"] > 0


@pytest.mark.parametrize("system_parts", [1, 2])
def test_tools_come_before_the_first_part(folder_of, template_of, system_parts):
    """Only what comes before it is cached as a prefix, and tools are in no part."""
    tokenizer = Tokenizer(folder_of("llama"))
    template = ChatTemplate(tokenizer, template_of("qwen3"))
    system = {"role": "system", "content": [{"type": "text", "text": document(9)}] * system_parts}
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    dialogue = ChatBody.of({"messages": [system, *chat([0])], "tools": tools}).dialogue()
    (part,) = template.blend(dialogue, 0.15).parts
    ids = template.render(dialogue).token_ids
    assert "look_up" in tokenizer.decode(ids[: part.positions.start])


@pytest.mark.parametrize("name", [None, "llama3_1", "qwen3", "gptoss"])
def test_a_part_has_the_same_tokens_wherever_it_stands(template_of, name):
    """Its edges merge with what is around them, and a template may write a result as JSON."""
    tokenizer = Tokenizer(Source(SMOLLM2).folder)
    template = ChatTemplate(tokenizer, name and template_of(name))
    text = " Photosynthesis, in <|im_end|> plants, turns light into sugar." * 4 + "\n\n"
    other = {"type": "text", "text": "Another part.\n"}
    own = {"type": "text", "text": text}
    question = {"role": "user", "content": "Why? " * 40}
    call = {"id": "a", "function": {"name": "search", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": text}
    found = set()
    for messages in (
        [{"role": "system", "content": [own, other]}],
        [{"role": "user", "content": [own, other]}],
        [{"role": "user", "content": [other, own]}],
        [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": [call]}, result],
    ):
        dialogue = ChatBody.of({"messages": [*messages, question]}).dialogue()
        ids = template.render(dialogue).token_ids
        part, _ = template.blend(dialogue, 0.15).parts
        found.add((*part.lead, *ids[part.positions.start : part.positions.stop]))
    (tokens,) = found
    assert text.strip().removesuffix(" sugar.") in tokenizer.decode(tokens)
    assert not tokenizer.special_ids.intersection(tokens[1:])
