"""Replicas that die, stop, or come back with another model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.router.other import Other
from tests.router.talking import SMALL, chat, go_on, replicas, words
from tests.support import models
from tests.support.server import routing, serving, wait_for
from tests.support.talk import user


def states(router):
    return [each["state"] for each in replicas(router).values()]


@pytest.mark.parametrize("breaks", [1, 8])
def test_requests_go_elsewhere_when_their_replica_breaks_them_and_refuses_the_next(breaks):
    """It is the request, and not the health check, that finds the port closed."""
    with (
        Other() as victim,
        Other() as spare,
        ThreadPoolExecutor(breaks) as threads,
        routing("--replica", victim.url) as router,
    ):
        chat(router, messages := [user(words(20_000))])
        router.post("/replicas", url=spare.url)
        dead = threading.Event()
        victim.behave = lambda _: dead.wait(60)
        sent = [threads.submit(chat, router, go_on(messages)) for _ in range(breaks)]
        wait_for(lambda: len(victim.received) + len(spare.received) == 1 + breaks)
        assert len(victim.received) > 1
        victim.close()
        dead.set()
        assert {each.result().replica for each in sent} == {spare.url}


def test_replica_that_is_shutting_down_finishes_what_it_has():
    with (
        Other() as stopping,
        Other() as spare,
        ThreadPoolExecutor(1) as threads,
        routing("--replica", stopping.url, "--replica", spare.url) as router,
    ):
        done = threading.Event()
        stopping.behave = lambda handler: (done.wait(60), handler.answer({"done": True}))
        sent = threads.submit(router.post, "/v1/embeddings")
        wait_for(lambda: stopping.received)
        stopping.close()
        stopping.pages = None  # so that a connection which was kept open closes too
        wait_for(lambda: states(router) == ["down", "up"])
        done.set()
        assert sent.result().json() == {"done": True}


def test_stream_that_breaks_inside_an_event_ends_with_one_that_can_be_read():
    created = {"type": "response.created", "response": {"id": "resp_1", "output": []}}
    said = f'data: {json.dumps(created)}\n\nevent: more\ndata: {{"type'.encode()
    with Other() as other, routing("--replica", other.url) as router:
        other.behave = lambda handler: (handler.begin_stream(), handler.chunk(said))
        text = router.post("/v1/responses", input="?", stream=True).text
    *_, last = (json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: "))
    assert (last["type"], last["response"]["id"]) == ("response.failed", "resp_1")


def test_server_of_another_make_gets_no_traffic_while_its_model_has_another_folder():
    new = {"name": "a", "root": "/other"}
    with (
        Other().serve_model("a", root="/x") as first,
        Other().serve_model("a", root="/y") as second,
        routing("--replica", first.url, "--replica", second.url) as router,
    ):
        assert states(router) == ["up", "up"]
        first.serve_model(**new)
        wait_for(lambda: states(router) == ["down", "up"])
        assert {chat(router, [user(words(300))]).replica for _ in range(6)} == {second.url}
        second.serve_model(**new)
        wait_for(lambda: states(router) == ["up", "up"])


def test_model_with_a_new_name_takes_the_first_ones_place_once_every_replica_has_it(tmp_path):
    def names():
        return [each["model"] for each in replicas(router).values() if each["state"] == "up"]

    trace = tmp_path / "trace"
    with (
        Other().serve_model("a") as first,
        Other().serve_model("a") as second,
        routing("--replica", first.url, "--replica", second.url, "--trace-log", trace) as router,
    ):
        first.serve_model("b")
        wait_for(lambda: names() == ["b", "a"])
        assert {chat(router, [user(words(300))]).replica for _ in range(4)} == {second.url}
        second.serve_model("b")
        wait_for(lambda: names() == ["b", "b"])
        used = {chat(router, [user(words(300))]).replica for _ in range(4)}
        assert used == {first.url, second.url}
        wait_for(lambda: trace.read_text().count('"request"') == 8)


def test_replica_that_restarts_with_other_weights_is_left_out_until_all_have(
    folder_of, talker, tmp_path
):
    tuned = models.make_model("llama")
    next(tuned.parameters()).data[0] += 1
    tuned = models.save(tuned.bfloat16(), tmp_path / "tuned")
    with ExitStack() as stack:

        def restart(server, folder):
            server.process.kill()
            server.process.wait()
            port = httpx.URL(server.url).port
            return stack.enter_context(serving(folder, *SMALL, "--port", port))

        def fault():
            return replicas(router)[first.url]["fault"] or ""

        first, second = (stack.enter_context(serving(folder_of("llama"), *SMALL)) for _ in "ab")
        router = stack.enter_context(routing("--replica", first.url, "--replica", second.url))
        assert states(router) == ["up", "up"]
        first = restart(first, tuned)
        wait_for(lambda: "weights" in fault())
        assert {chat(router, [user(words(100))]).replica for _ in range(6)} == {second.url}

        second.process.kill()
        wait_for(lambda: states(router) == ["down", "down"])
        assert router.post("/v1/completions", prompt="?").status_code == 503

        first, second = restart(first, talker), restart(second, talker)
        wait_for(lambda: states(router) == ["up", "up"])
        before = sum(each["prompt_tokens"] for each in replicas(router).values())
        told = chat(router, [user("The tokenizer is another. " * 9)]).data["usage"]["prompt_tokens"]
        assert sum(each["prompt_tokens"] for each in replicas(router).values()) - before == told
