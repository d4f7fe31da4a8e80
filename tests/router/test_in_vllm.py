"""The router in front of two plain vLLM replicas: `make test-vllm`."""

from contextlib import ExitStack

import httpx
import pytest

from benchmarks import vllm_server
from tests.router.talking import cached, chat, go_on, replicas, wait_until_known, words
from tests.support import models, vllm
from tests.support.server import routing, wait_for
from tests.support.stores import free_port
from tests.support.talk import user

pytestmark = pytest.mark.opt_in

MODELS = {"granite": {"hidden_size": 128}, "gemma3": {"sliding_window": 128}}


@pytest.mark.parametrize("family", MODELS)
def test_turns_go_where_vllms_events_say_that_their_history_is(request, tmp_path, family):
    if not (python := request.config.getoption("--vllm")):
        pytest.skip("give --vllm, the Python of an environment that has it")
    folder = models.save(models.make_model(family, **MODELS[family]), tmp_path / "model")
    options = ["--block-size", 64, "--max-num-batched-tokens", 64, "--dtype", "float32"]
    options += ["--kv-cache-memory-bytes", 32 << 20, "--max-model-len", 1024]
    with ExitStack() as stack:
        servers, named = [], []
        for number in range(2):
            live, replay = free_port(), free_port()
            config = f'"endpoint": "tcp://*:{live}", "replay_endpoint": "tcp://*:{replay}"'
            events = ("--kv-events-config", f'{{"enable_kv_cache_events": true, {config}}}')
            command = vllm_server.command(python, folder, *options, *events)
            servers.append(stack.enter_context(vllm.serving(command, tmp_path / f"{number}.log")))
            named += ["--replica", f"{servers[-1].url}?events={live}&replay={replay}"]
        earlier = [[user(words(500))] for _ in range(4)]
        for number, messages in enumerate(earlier):
            chat(servers[number // 2], messages, cache_salt="salt")
        router = stack.enter_context(routing(*named, "--model", folder))
        wait_for(lambda: all(each["index_keys"] for each in replicas(router).values()))
        for number, messages in enumerate(earlier):
            response = chat(router, go_on(messages), cache_salt="salt")
            assert (response.replica, cached(response) >= 448) == (servers[number // 2].url, True)

        first = chat(router, messages := [user(words(500))])
        home, other = sorted(servers, key=lambda each: each.url != first.replica)
        wait_until_known(
            router, other.url, lambda: chat(other, [user(messages[0]["content"][:300])])
        )
        home.reset()
        chat(home, [user("a")])  # vLLM sends its events only after a step
        wait_for(lambda: not replicas(router)[home.url]["index_keys"])
        response = chat(router, go_on(messages))
        assert (response.replica, cached(response)) == (other.url, 256)
        (turn,) = httpx.get(f"{router.url}/explain/{response.data['id']}").json()["turns"]
        assert turn["findings"][0]["title"] == "Evicted (inferred)"
