"""`warmturn cluster`, on a real Ray."""

import asyncio
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import httpx
import psutil
import pytest

from tests.router.talking import cached, chat, go_on, replicas, words
from tests.support import models
from tests.support.namespace import ray_environment, require_isolation, rerun_isolated
from tests.support.server import COMMAND, Server, wait_for
from tests.support.stores import free_port
from tests.support.talk import user

KEY = {"authorization": "Bearer key"}


@pytest.mark.slow
def test_in_a_network_namespace():
    rerun_isolated(__file__, "ray")


def environment(home):
    require_isolation("Ray")
    return ray_environment(home)


@contextmanager
def cluster(home, model, *options, serve=()):
    port, log = free_port(), home / "log"
    command = [*COMMAND, "cluster", model, "--port", port, "--api-key", "key", *options]
    command += ["--shutdown-timeout", 1]
    command += ["--", "--device", "cpu", "--device-cache", "64MiB", "--log-level", "warning"]
    command = list(map(str, [*command, *serve]))
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment(home)) as process,
    ):
        server = Server(f"http://127.0.0.1:{port}", log, process)

        def is_ready():
            assert process.poll() is None, log.read_text()[-5000:]
            return re.search(f"Ready on {server.url}", log.read_text()) and up(server)

        try:
            wait_for(is_ready, timeout_s=600, pause_s=0.5)
            yield server
        finally:
            children = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
    left = psutil.wait_procs(children, timeout=60)[1]
    assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]


def up(server):
    return [url for url, each in replicas(server, **KEY).items() if each["state"] == "up"]


def listener_of(url):
    port = int(url.rpartition(":")[2])
    (pid,) = {
        c.pid for c in psutil.net_connections() if c.laddr.port == port and not c.raddr and c.pid
    }
    return psutil.Process(pid)


@pytest.mark.opt_in
def test_it_goes_on_when_a_replica_is_killed_and_ray_replaces_that(folder_of, tmp_path):
    """Each replica has two ranks."""
    disk = ("--disk-dir", tmp_path / "disk")
    with cluster(tmp_path, folder_of("all_three"), *disk, serve=["-tp", 2]) as server:
        wait_for(lambda: len(up(server)) == 2)
        histories = [[user(words(500))] for _ in range(4)]
        homes = [chat(server, each, KEY).replica for each in histories]
        assert set(homes) == set(up(server))
        assert httpx.get(f"{homes[0]}/v1/models", headers=KEY).status_code == 401
        histories = list(map(go_on, histories))
        responses = [chat(server, each, KEY) for each in histories]
        assert [(each.replica, cached(each) > 500) for each in responses] == [
            (h, True) for h in homes
        ]

        victim = listener_of(homes[0])
        (other_rank,) = victim.children()
        victim.parent().kill()  # the actor, whose server must end with it
        assert not psutil.wait_procs([victim, other_rank], timeout=60)[1]
        for history, home in zip(histories, homes, strict=True):
            response = chat(server, go_on(history), KEY)
            assert response.replica != homes[0]
            assert cached(response) > 500 or home == homes[0]
        wait_for(lambda: len(up(server)) == 2, timeout_s=300)
        (new,) = set(up(server)) - set(homes)
        assert replicas(server, **KEY)[new]["index_keys"]  # from the dead one's disk

        body = {"prompt": "Hello", "stream": True, "max_tokens": 3}
        streamed = httpx.post(f"{server.url}/v1/completions", json=body, headers=KEY)
        assert streamed.text.endswith("data: [DONE]\n\n")
        wait_for(lambda: re.search("POST /v1/completions 200 .* replica=", server.log.read_text()))


@pytest.mark.opt_in
def test_existing_cluster_scales_it_up_under_load_and_outlasts_it(tmp_path):
    endless = models.save(
        models.make_model("llama", max_position_embeddings=1 << 15), tmp_path / "m"
    )
    port, ray = free_port(), Path(sys.executable).with_name("ray")
    head = [ray, "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}"]
    head += ["--num-cpus=2", "--include-dashboard=false", "--disable-usage-stats"]
    subprocess.run([ray, "get-auth-token", "--generate"], env=environment(tmp_path), check=True)
    with subprocess.Popen(head, stdout=subprocess.PIPE, env=environment(tmp_path)) as process:
        try:
            assert any(
                b"Ray runtime started" in line or b"--block" in line for line in process.stdout
            )
            options = ["--address", f"127.0.0.1:{port}", "--replicas", 1, "--max-replicas", 2]
            with cluster(tmp_path, endless, *options, "--target-requests", 2) as server:
                body = {
                    "prompt": "?",
                    "ignore_eos": True,
                    "max_tokens": None,
                    "n": 32,
                    "stream": True,
                }
                with httpx.stream("POST", f"{server.url}/v1/completions", json=body, headers=KEY):
                    wait_for(lambda: len(up(server)) == 2, timeout_s=300, pause_s=1)
                wait_for(lambda: not any(r["in_flight"] for r in replicas(server, **KEY).values()))
                servers = list(map(listener_of, up(server)))
            assert not psutil.wait_procs(servers, timeout=60)[1]
            assert process.poll() is None
        finally:
            process.terminate()


@pytest.mark.opt_in
def test_it_ends_cleanly_while_it_is_starting(folder_of, tmp_path):
    command = [*COMMAND, "cluster", folder_of("llama"), "--port", str(free_port())]
    options = {"env": environment(tmp_path), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        assert any("Started Serve" in line for line in process.stderr)
        process.terminate()
        process.communicate(timeout=300)
    assert process.returncode == 0


@pytest.mark.opt_in
def test_a_replica_takes_a_folder_that_was_left_before_it_makes_one(tmp_path):
    from warmturn.router.ray_serve import claim_folder

    (tmp_path / "replica-3").mkdir()
    (first, first_claim), (second, second_claim) = (claim_folder(tmp_path) for _ in range(2))
    assert (first.name, second.name) == ("replica-3", "replica-0")
    first_claim.close()
    third, third_claim = claim_folder(tmp_path)
    with second_claim, third_claim:
        assert third == first


@pytest.mark.opt_in
def test_a_replica_that_is_slow_to_answer_is_still_drained(monkeypatch):
    """A server tells of its requests only between two steps, and one can be long."""
    from warmturn.router import ray_serve

    monkeypatch.setattr(ray_serve, "_ROUTER_NOTICE_S", 0)
    requests = AsyncMock(side_effect=[TimeoutError, 1, 0])
    process = Mock(**{"poll.return_value": None})
    actor = SimpleNamespace(_process=process, _drain_s=600, _requests=requests)
    asyncio.run(ray_serve.ServerActor.__del__(actor))
    assert (requests.await_count, process.terminate.call_count) == (3, 1)


@pytest.mark.parametrize(
    ("option", "named"),
    [("--port=1", "cannot be given"), ("--odd", "--odd"), ("-tp=2", "needs --gpus 2")],
)
def test_options_of_the_replicas_are_checked_before_ray_starts(option, named):
    done = subprocess.run(
        [*COMMAND, "cluster", "m", "--gpus=1", "--", option], capture_output=True, text=True
    )
    assert (done.returncode, named in done.stderr, done.stderr.count("\n")) == (2, True, 1)
