"""The router in front of servers of another make."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.router.other import Other
from tests.router.talking import chat, go_on, replicas, words
from tests.support.server import COMMAND, routing, running, wait_for
from tests.support.talk import TOOLS, system, user
from warmturn.router.response_parser import ResponseParser
from warmturn.workload.traces import read_trace

EVENT = b'data: {"id": "one", "choices": [{"delta": {"content": "Yes"}}]}\n\n'
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def shared_router(tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace") / "log"
    with routing("--trace-log", trace, "--explain-text", "--max-queued-requests", 3) as router:
        router.trace = trace
        yield router


@pytest.fixture
def router(shared_router):
    """`add()` gives it a new server."""
    router, added = shared_router, []

    def add():
        added.append(other := Other())
        assert router.post("/replicas", url=other.url).status_code == 200
        return other

    router.add = add
    yield router
    for other in added:
        router.post("/replicas/remove", url=other.url)
        other.close()
    wait_for(lambda: not replicas(router))


def findings(router, response):
    (turn,) = httpx.get(f"{router.url}/explain/{response.data['id']}").json()["turns"]
    assert sum(turn["tokens"].values()) == response.data["usage"]["prompt_tokens"]
    return {each["reason"]: each for each in turn["findings"]}


def test_bytes_and_headers_pass_untouched(router):
    other = router.add()
    data = b'{ "messages":[{"role":"user","content":[%s]}], "best_of":2,"odd":1.50}'
    data %= json.dumps(IMAGE).encode()
    headers = {"authorization": "Bearer theirs", "x-odd": "1", "x-warmturn-prefill": "http://a"}
    for path in ("/v1/chat/completions?a=%2F", "/v1/embeddings"):
        response = httpx.post(router.url + path, content=data, headers=headers)
        assert (response.headers["x-own"], response.headers["x-warmturn-replica"]) == (
            "kept",
            other.url,
        )
        seen_path, seen, body = other.received[-1]
        assert (seen_path, body) == (path, data)
        assert [seen[name] for name in headers] == ["Bearer theirs", "1", None]
    assert httpx.post(f"{router.url}/v1/%2E%2E/sleep", json={}).status_code == 404
    assert len(other.received) == 2


def test_it_remembers_where_it_sent_what_images_and_all(router):
    for _ in range(3):
        router.add()
    pictures = [IMAGE | {"image_url": {"url": f"data:,{number}"}} for number in range(6)]
    histories = [[user([picture, {"type": "text", "text": words(800)}])] for picture in pictures]
    homes = [chat(router, each).replica for each in histories]
    assert len(set(homes)) == 3
    assert [chat(router, go_on(each)).replica for each in histories[::-1]] == homes[::-1]


def test_misses_of_an_unmodified_server_are_explained_and_marked_as_inferred(
    router, tmp_path, folder_of
):
    other, messages = (
        router.add(),
        [system(words(2000) + " It is 9:00. " + words(2000)), user("Hi")],
    )
    assert list(findings(router, chat(router, messages, tools=TOOLS))) == ["new"]
    messages = go_on(messages)
    assert findings(router, chat(router, messages, tools=TOOLS)).keys() <= {"new", "partial_block"}

    other.prompts, messages = [""], go_on(messages)
    evicted = findings(router, chat(router, messages, tools=TOOLS))["evicted"]
    assert (evicted["title"], evicted["inferred"]) == ("Evicted (inferred)", True)
    assert evicted["tokens"] == pytest.approx(len(other.prompts[-1]) / 4, rel=0.08)

    messages = go_on([system(messages[0]["content"].replace("9:00", "9:01")), *messages[1:]])
    changed = findings(router, chat(router, messages, tools=TOOLS))["system_changed"]
    assert changed["tokens"] == pytest.approx(560, rel=0.15)
    assert ("9:00" in changed["excerpts"]["was"], "9:01" in changed["excerpts"]["now"]) == (
        True,
        True,
    )
    assert "tool_order_changed" in findings(
        router, chat(router, go_on(messages), tools=TOOLS[::-1])
    )

    said = subprocess.check_output([*COMMAND, "explain", "--url", router.url], text=True)
    assert "Evicted (inferred)" in said
    wait_for(lambda: len(read_trace(router.trace).entries) >= 5)
    plan = [*COMMAND, "plan", router.trace, "--model", folder_of("llama"), "--device-cache", "1GiB"]
    assert (
        json.loads(subprocess.check_output([*plan, "--json"]))["runs"][0]["reused"]["device"] > 2000
    )


def test_next_turn_is_sent_on_before_it_is_rendered(folder_of, tmp_path):
    """Rendering is held up until the response has come."""
    program = f"""
import pathlib, time
from warmturn.chat.template import ChatTemplate
from warmturn.cli import main
text = ChatTemplate.text
def held(*given):
    while pathlib.Path({str(hold := tmp_path / "hold")!r}).exists():
        time.sleep(0.01)
    return text(*given)
ChatTemplate.text = held
main()
"""
    others = [Other(), Other()]
    options = ["--model", folder_of("llama"), *(f"--replica={each.url}" for each in others)]
    with running([sys.executable, "-c", program, "route", "--port", 0, *options]) as router:
        home = chat(router, messages := [user(words(500))]).replica
        hold.touch()
        response = chat(router, go_on(messages))
        hold.unlink()
        assert response.replica == home
        assert "new" in findings(router, response)
    for other in others:
        other.close()


def test_server_that_gives_no_count_is_not_said_to_have_missed():
    (other := Other()).reports, messages = False, [user(words(2000))]
    with routing("--replica", other.url + "/v1") as router:
        chat(router, messages)
        assert findings(router, chat(router, go_on(messages))).keys() == {"unreported", "new"}
    other.close()


def test_stream_is_not_buffered_and_a_hang_up_reaches_the_server(router):
    other, hung_up = router.add(), threading.Event()

    def behave(handler):
        if json.loads(other.received[-1][2])["stream"]:
            handler.begin_stream()
            handler.chunk(EVENT)
        assert not handler.connection.recv(1)
        hung_up.set()

    other.behave, url = behave, f"{router.url}/v1/chat/completions"
    with httpx.stream("POST", url, json={"messages": [user("?")], "stream": True}) as response:
        assert next(response.iter_raw()) == EVENT
    assert hung_up.wait(60)
    hung_up.clear()
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(url, json={"messages": [user("?")], "stream": False}, timeout=1)
    assert hung_up.wait(60)
    wait_for(lambda: not replicas(router)[other.url]["in_flight"])


FAULTS = {
    "closes": lambda handler: None,
    "closes_after_its_headers": lambda handler: handler.begin_stream(),
    "is_full": lambda handler: handler.answer({}, 429),
    "hangs": lambda handler: (setattr(handler.server, "health", 503), handler.connection.recv(1)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_request_is_tried_elsewhere_before_its_first_byte(router, fault):
    others = {each.url: each for each in (router.add(), router.add())}
    home = others[chat(router, messages := [user(words(2000))]).replica]
    home.behave = FAULTS[fault]
    assert chat(router, go_on(messages)).replica != home.url
    assert len(home.received) > 1


def test_busy_holder_of_a_response_is_not_taken_to_have_lost_it(router):
    holder = router.add()
    holder.behave = lambda handler: handler.answer({"id": "resp_1", "output": []})
    assert router.post("/v1/responses", input="Hello").status_code == 200
    holder.behave = lambda handler: handler.answer({}, 429)
    router.add().behave = lambda handler: handler.answer({}, 404)
    assert router.post("/v1/responses", input="?", previous_response_id="resp_1").status_code == 429


def test_what_a_server_was_sent_is_forgotten_when_it_comes_back(router):
    other = router.add()
    chat(router, [user(words(500))])
    wait_for(lambda: replicas(router)[other.url]["index_keys"])
    for other.health, state in ((503, "down"), (200, "up")):
        wait_for(lambda state=state: replicas(router)[other.url]["state"] == state)
    assert not replicas(router)[other.url]["index_keys"]


def test_wrong_path_or_its_own_url_serves_nobody(router):
    wrong = f"{router.add().url}/wrong"
    for url in (wrong, router.url):
        router.post("/replicas", url=url)
    assert "path" in replicas(router)[wrong]["fault"]
    for _ in range(4):
        chat(router, [user(words(500))])
    for url in (wrong, router.url):
        router.post("/replicas/remove", url=url)


def test_request_that_breaks_every_server_is_given_up(router):
    others = [router.add() for _ in range(4)]
    for other in others:
        other.behave = FAULTS["closes"]
    assert (
        router.post("/v1/messages", messages=[user("?")]).json()["error"]["type"]
        == "overloaded_error"
    )
    assert sum(len(other.received) for other in others) == 3


def test_stream_that_breaks_off_ends_in_an_error_and_is_not_sent_again(router):
    others = [router.add(), router.add()]
    for other in others:
        other.behave = lambda handler: (handler.begin_stream(), handler.chunk(EVENT))
    stream = router.client().chat.completions.create(model="m", messages=[user("?")], stream=True)
    assert next(stream).choices[0].delta.content == "Yes"
    with pytest.raises(openai.APIError, match="broke off"):
        next(stream)
    assert sum(len(other.received) for other in others) == 1


def test_draining_replica_finishes_what_it_has_and_the_queue_has_a_limit(router):
    old, release = router.add(), threading.Event()
    old.behave = lambda handler: (release.wait(60), handler.answer({"done": True}))
    with ThreadPoolExecutor(3) as threads:
        held = [threads.submit(chat, router, [user("?")]) for _ in range(3)]
        wait_for(lambda: len(old.received) == 3)
        full = router.post("/v1/completions", prompt="?")
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        assert (
            router.post("/replicas/remove", url=old.url).json()["replicas"][0]["state"]
            == "draining"
        )
        assert httpx.get(f"{router.url}/health").status_code == 503
        new = router.add()
        release.set()
        assert [each.result().data for each in held] == [{"done": True}] * 3
    assert chat(router, [user("?")]).replica == new.url
    wait_for(lambda: list(replicas(router)) == [new.url])


def test_it_has_the_servers_limits(router):
    other, url = router.add(), f"{router.url}/v1/chat/completions"
    bodies = [b"[" * 100, json.dumps({"messages": [{}] * 10_001}), b"{", b" " * (33 << 20)]
    codes = [httpx.post(url, content=body).json()["error"]["code"] for body in bodies]
    assert codes == ["limit_exceeded", "limit_exceeded", "invalid_value", "request_too_large"]
    assert not other.received


def test_keys():
    other = Other()
    with routing("--replica", other.url, "--api-key", "user", "--replica-key", "inner") as router:
        for path in ("/v1/chat/completions", "/v1/anything", "/reset_prefix_cache"):
            assert router.post(path).status_code == 401
        assert httpx.get(f"{router.url}/metrics").status_code == 401
        chat(router, [user("?")], key := {"x-api-key": "user"})
        ((_, seen, _),) = other.received
        assert (seen["authorization"], seen["x-api-key"]) == ("Bearer inner", None)
        adding = httpx.post(f"{router.url}/replicas", json={"url": other.url}, headers=key)
        assert "needs --admin-key" in adding.text
    other.close()


def test_replicas_follow_a_name(tmp_path):
    """The name is looked up in a file, and all its addresses are on loopback."""
    program = f"""
import pathlib, socket
lookup = socket.getaddrinfo
def in_file(host, *given, **more):
    file = pathlib.Path({str(tmp_path / "hosts")!r})
    hosts = file.read_text().split() if host == "pods" else [host]
    return [found for each in hosts for found in lookup(each, *given, **more)]
socket.getaddrinfo = in_file
from warmturn.cli import main
main()
"""
    first = Other()
    try:
        second = Other("127.0.0.2", first.server_port)
    except OSError:
        pytest.skip("loopback has only one address")
    (tmp_path / "hosts").write_text("127.0.0.1")
    name = f"dns+http://pods:{first.server_port}"
    with running(
        [sys.executable, "-c", program, "route", "--port", 0, "--replica", name]
    ) as router:
        assert chat(router, [user("?")]).replica == first.url
        (tmp_path / "hosts").write_text("127.0.0.2")
        wait_for(
            lambda: {url: r["state"] for url, r in replicas(router).items()} == {second.url: "up"}
        )
        (tmp_path / "hosts").unlink()
        wait_for(lambda: "Cannot find the replicas" in router.log.read_text())
        assert chat(router, [user("?")]).replica == second.url
    for other in (first, second):
        other.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--replica", "host:8000"], "must be http://HOST:PORT"),
        (["--replica", "http://a:b@host"], "give --replica-key"),
        (["--replica", "http://host:port"], "malformed"),
        (["--replica", "http://host?event=1"], "?events=PORT"),
        (["--replica", "http://host?events=tcp://*:5557"], "?events=PORT"),
        (["--replica", "http://host?events=5557"], "need --model"),
        (["--prefill", "http://host"], "needs a --decode"),
        (["--api-key", "key"], "give a --replica"),
    ],
)
def test_usage_error_is_one_line(options, message):
    done = subprocess.run(
        [*COMMAND, "route", "--port", "0", *options], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*COMMAND, "route", "--port", str(taken.getsockname()[1])]
        assert "cannot listen" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (
            [
                {
                    "type": "message_start",
                    "message": {
                        "id": "a",
                        "usage": {"input_tokens": 5, "cache_read_input_tokens": 90},
                    },
                },
                {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hi"}},
                {
                    "type": "message_delta",
                    "delta": {"stop_reason": "tool_use"},
                    "usage": {"output_tokens": 7},
                },
            ],
            ("a", 95, 90, 7, "tool", True),
        ),
        (
            [
                {"type": "response.output_text.delta", "delta": "Hi"},
                {
                    "type": "response.incomplete",
                    "response": {
                        "id": "a",
                        "object": "response",
                        "status": "incomplete",
                        "output": [],
                        "usage": {
                            "input_tokens": 9,
                            "input_tokens_details": {"cached_tokens": 0},
                            "output_tokens": 2,
                        },
                    },
                },
            ],
            ("a", 9, 0, 2, "length", False),
        ),
        (
            [
                [],
                {"usage": 1},
                {"choices": [{"text": "é", "finish_reason": "stop"}], "timings": {"cache_n": 3}},
            ],
            (None, None, 3, 0, "stop", True),
        ),
    ],
    ids=["anthropic", "responses", "llama_server"],
)
def test_stream_is_read_however_it_is_cut(events, expected):
    parser = ResponseParser()
    for byte in "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in events).encode():
        parser.feed(bytes([byte]))
    counts = parser.prompt_tokens, parser.cached_tokens, parser.output_tokens
    assert (parser.id, *counts, parser.stop, parser.has_text) == expected
