"""What the tests of more than one server share."""

import random
import string
from pathlib import Path

import httpx

from tests.support.forking import Forked
from tests.support.server import _watching, wait_for
from warmturn.router.address import ReplicaAddress
from warmturn.router.index import CacheIndex
from warmturn.router.replica import Replica

SMALL = ("--device", "cpu", "--threads", "1", "--device-cache", "64MiB")


def serving_as(name, model, *options):
    """A small server whose model has that name and no other."""
    arguments = ["serve", str(model), "--port", "0", "--served-model-name", name, *SMALL, *options]
    return _watching(lambda file: Forked("warmturn.cli", arguments, Path(file.name)))


def words(length, seed=None):
    """Without a seed, each call gives other words."""
    generator = random if seed is None else random.Random(seed)
    return "".join(generator.choices(string.ascii_lowercase + "   ", k=length))


def chat(server, messages, headers=None, **fields):
    """The response, with its body as `data` and its replica as `replica`."""
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, "ignore_eos": True} | fields
    url = f"{server.url}/v1/chat/completions"
    response = httpx.post(url, json=body, headers=headers, timeout=120)
    assert response.status_code == 200, response.text
    response.data, response.replica = response.json(), response.headers.get("x-warmturn-replica")
    return response


def cached(response):
    return response.data["usage"]["prompt_tokens_details"]["cached_tokens"]


def go_on(messages, length=20):
    return [
        *messages,
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": words(length)},
    ]


def replicas(router, **headers):
    listed = httpx.get(f"{router.url}/replicas", headers=headers, timeout=120).json()["replicas"]
    return {each["url"]: each for each in listed}


def wait_until_known(router, url, send):
    """Sends something past the router, and waits until that has heard of it."""
    before = replicas(router)[url]["index_keys"]
    result = send()
    wait_for(lambda: replicas(router)[url]["index_keys"] != before)
    return result


def lone_replica(url="http://replica", most_keys=1 << 20):
    return Replica(
        ReplicaAddress.parse(url),
        CacheIndex(most_keys),
        CacheIndex(most_keys),
        CacheIndex(most_keys),
        "both",
    )
