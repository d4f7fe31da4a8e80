"""A rank that dies or hangs stops everything, is named, and leaves no process behind."""

import ipaddress
import signal
import threading
import time
from unittest.mock import Mock

import httpx
import psutil
import pytest

from tests.support.forking import ForkedRank
from tests.support.rig import tokens
from tests.support.server import serving, wait_for
from warmturn import LLM
from warmturn.check.run import run_checks
from warmturn.engine.options import EngineOptions
from warmturn.errors import RankError, RequestError, SetupError
from warmturn.ranks import processes
from warmturn.ranks.rank import Rank

SMALL = {"device": "cpu", "device_cache": "8MiB"}
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


def workers_of(status):
    return [psutil.Process(pid) for pid in status["ranks"]["pids"][1:]]


def assert_all_end(workers):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(has_ended, workers)), timeout_s=30)


def plant(monkeypatch, number, method, fault):
    """Replaces a method of `Rank` in one worker. The result is a list of those that start."""
    started = []

    def start(own, channels):
        started.append(ForkedRank(own, channels, (method, fault) if own == number else None))
        return started[-1]

    monkeypatch.setattr(processes, "start_process", start)
    return started


@pytest.mark.parametrize(
    ("fault", "words"),
    [(signal.SIGKILL, "rank 2 has died, of signal 9"), (signal.SIGSTOP, "rank 2 has hung")],
)
def test_requests_end_with_an_error_that_names_the_rank(fault, words, folder_of):
    options = {"tensor_parallel_size": 4, "layer_split": True, "distributed_timeout_seconds": 3}
    with LLM(folder_of("llama"), **SMALL, **options) as llm:
        workers = workers_of(llm.cache_status())
        stream = llm.stream("a", max_tokens=4000, ignore_eos=True)
        next(stream)
        workers[1].send_signal(fault)
        with pytest.raises(RequestError, match=words):
            list(stream)
        assert_all_end(workers)
        with pytest.raises(RequestError, match=words):
            llm.complete("a")


@pytest.mark.parametrize(
    ("method", "fault", "words"),
    [
        ("run", "hang", "rank 1 has hung"),
        ("run", "raise", "rank 1 failed: MemoryError"),
        ("read_pages", "hang", "rank 1 has hung"),
    ],
)
def test_rank_whose_process_lives_on_is_named_too(method, fault, words, make_rig, monkeypatch):
    plant(monkeypatch, 1, method, fault)
    options = {"tensor_parallel_size": 3, "distributed_timeout_seconds": 2, "host_cache": "1MiB"}
    rig = make_rig("llama", kernels="native", **options)
    workers = workers_of(rig.engine.status())
    with pytest.raises(RankError, match=words):  # A store that fails is no error by itself.
        [rig.run(tokens(40), max_tokens=1) for _ in range(2)]
    assert_all_end(workers)


@pytest.mark.parametrize(
    ("fault", "limit_s", "words"),
    [("raise", 60, "rank 1 failed: MemoryError"), ("hang", 2, "rank 1 has hung")],
)
def test_rank_that_cannot_load_stops_the_start(fault, limit_s, words, make_rig, monkeypatch):
    started = plant(monkeypatch, 1, "load", fault)
    monkeypatch.setattr(processes, "_LOADING_TIMEOUT_S", limit_s)
    with pytest.raises(SetupError, match=words):
        make_rig("llama", kernels="native", tensor_parallel_size=3, distributed_timeout_seconds=2)
    assert [each.poll() is None for each in started] == [False, False]


def test_requests_end_even_if_it_is_rank_0_that_hangs(folder_of, monkeypatch):
    """A pause between steps, however long, is no hang."""
    options = {"tensor_parallel_size": 2, "distributed_timeout_seconds": 2}
    test_has_ended = threading.Event()
    with LLM(folder_of("llama"), **SMALL, **options) as llm:
        workers = workers_of(llm.cache_status())
        llm.complete("a", max_tokens=1)
        time.sleep(2.5)
        llm.complete("a", max_tokens=1)
        monkeypatch.setattr(Rank, "run", lambda *_: test_has_ended.wait())
        for _ in range(2):
            with pytest.raises(RequestError, match="rank 0 has hung"):
                llm.complete("a")
        assert_all_end(workers)
    test_has_ended.set()


def test_pages_that_were_left_unread_are_never_taken_for_others(make_rig, monkeypatch):
    rig = make_rig("llama", kernels="native", tensor_parallel_size=2, host_cache="1MiB")
    workers = workers_of(rig.engine.status())
    monkeypatch.setattr(processes.Workers, "_receive", Mock(side_effect=MemoryError))
    with pytest.raises(RankError, match="rank 0 failed: MemoryError"):
        [rig.run(tokens(40), max_tokens=1) for _ in range(2)]
    assert_all_end(workers)


def test_check_passes(folder_of):
    options = EngineOptions(**SMALL, tensor_parallel_size=2, layer_split=True)
    report = run_checks(str(folder_of("glm5")), options)
    statuses = {each.name: each.status for each in report.findings}
    assert not report.faults
    assert [statuses[name] for name in ("hit", "fork", "restore", "batch")] == ["ok"] * 4


@pytest.mark.slow
def test_server_listens_on_loopback_and_stops_when_an_idle_rank_dies(folder_of):
    options = ("--device", "cpu", "--device-cache", "8MiB", "-tp", "2", "--layer-split")
    with serving(folder_of("glm5"), *options) as server:
        assert server.post("/v1/completions", prompt="a", max_tokens=2).status_code == 200
        status = server.status()
        metrics = httpx.get(f"{server.url}/metrics").text
        sent = f'kind="layer_split",model_name="m"}} {status["ranks"]["layer_split_bytes"]}.0'
        assert f"warmturn:rank_sent_bytes_total{{{sent}" in metrics
        (worker,) = workers_of(status)
        sockets = worker.net_connections() + psutil.Process(server.process.pid).net_connections()
        assert worker.net_connections()
        assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)
        worker.terminate()
        assert server.process.wait(60) == 1
        assert "The engine has stopped: rank 1 has died, of signal 15" in server.log.read_text()


@pytest.mark.slow
def test_workers_end_when_rank_0_is_killed(folder_of):
    options = ("--device", "cpu", "--device-cache", "8MiB", "--tensor-parallel-size", "2")
    with serving(folder_of("llama"), *options) as server:
        workers = workers_of(server.status())
        with httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS | {"stream": True}):
            server.process.kill()
            assert_all_end(workers)
