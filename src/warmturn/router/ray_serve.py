"""The replicas and the router as a Ray Serve application. Ray places, restarts and scales them."""

import asyncio
import fcntl
import hashlib
import math
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

import aiohttp
import ray
from fastapi import FastAPI
from ray import serve

from warmturn import logs
from warmturn.errors import SetupError
from warmturn.router.address import ReplicaAddress
from warmturn.router.app import create_app
from warmturn.router.options import RouterOptions
from warmturn.router.registry import DISCOVER_S, REPLACE_S
from warmturn.router.router import RequestRouter
from warmturn.router.watcher import CHECK_S, TIMEOUT_S
from warmturn.server import listener

_STOP_S = 50  # beyond the drain, for a server to hand its histories on and flush its stores
# The longest that the router takes to stop sending requests to a replica that Ray has removed.
_ROUTER_NOTICE_S = DISCOVER_S + REPLACE_S + CHECK_S
_HEAD = "node:__internal_head__"  # Only the head node has this resource.
_QUIET = {"enable_access_log": False}
# The server ends when its input does, so it cannot outlive an actor that is killed.
_SERVER = """
import os, signal, sys, threading
from warmturn.cli import main
end = lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM))
threading.Thread(target=end, daemon=True).start()
main()
"""

_running: list[dict[str, Any]] = []  # In the router's process, each running replica's metadata.


@dataclass(frozen=True)
class ReplicaSpec:
    """How many replicas Ray runs, and with what options and resources."""

    arguments: Sequence[str]  # of `warmturn serve`
    least: int
    most: int
    target_requests: int  # on each, above which Ray adds one
    downscale_delay_s: float
    cpus: float
    gpus: float
    disk_dir: str | None
    is_local: bool
    shutdown_timeout_s: float
    variables: Mapping[str, str] = field(repr=False)


class ServerActor:
    """A Ray actor that runs one `warmturn serve` process, which the router reaches directly."""

    async def __init__(self, spec: ReplicaSpec):  # type: ignore[misc]  # Ray Serve awaits it.
        host = "127.0.0.1" if spec.is_local else ray.util.get_node_ip_address()
        with listener.bind(host, 0) as socket:
            port = socket.getsockname()[1]
        command = [sys.executable, "-c", _SERVER, "serve", *spec.arguments]
        # `__del__` drains it while it still answers the router, so none of that is left to it.
        command += ["--host", host, "--port", str(port), "--shutdown-timeout", "0"]
        self._drain_s = spec.shutdown_timeout_s
        if spec.disk_dir:
            folder, self._claim = claim_folder(Path(spec.disk_dir).expanduser())
            command += ["--disk-dir", str(folder)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **spec.variables},
            text=True,
            errors="replace",
        )
        self._last_line = deque([""], maxlen=1)
        self._copier = threading.Thread(target=self._copy_log, daemon=True)
        self._copier.start()
        self._key = spec.variables["WARMTURN_API_KEY"]
        self._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._target = spec.target_requests
        await self._wait_until_ready()

    def _copy_log(self) -> None:
        for line in self._process.stderr or ():
            sys.stderr.write(line)
            self._last_line.append(line)

    async def _wait_until_ready(self) -> None:
        """Asks `/health`, since the log's level and format are the user's to choose."""
        while self._process.poll() is None:
            with suppress(aiohttp.ClientError, OSError):
                await self.check_health()
                return
            await asyncio.sleep(CHECK_S)
        await asyncio.to_thread(self._copier.join)
        cause = self._last_line[0].removeprefix("warmturn: ").strip()
        raise SetupError(f"on {ray.util.get_node_ip_address()}: {cause}")

    async def record_replica_metadata(self) -> dict[str, str]:
        return {"url": self._url, "key_digest": _digest(self._key)}

    async def check_health(self) -> None:
        await self._get("/health")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"busy": await self._requests() / self._target}

    async def _requests(self) -> int:
        status = await self._get("/cache")
        return int(status["running"] + status["waiting"])

    async def _get(self, path: str) -> Any:
        async with (
            asyncio.timeout(TIMEOUT_S),
            aiohttp.request("GET", self._url + path, headers={"x-api-key": self._key}) as response,
        ):
            if response.status != 200:  # aiohttp's own error holds the key, and Ray would log it.
                raise ConnectionError(f"{path} answered {response.status}")
            return await response.json()

    async def __del__(self) -> None:
        if not hasattr(self, "_process") or self._process.poll() is not None:
            return
        with suppress(aiohttp.ClientError, OSError):
            until_s = time.monotonic() + self._drain_s
            await asyncio.sleep(min(_ROUTER_NOTICE_S, self._drain_s))
            while time.monotonic() < until_s:
                with suppress(TimeoutError):  # It answers between steps, and one can be long.
                    if not await self._requests():
                        break
                await asyncio.sleep(0.2)
        self._process.terminate()
        await asyncio.to_thread(self._process.wait)


def claim_folder(parent: Path) -> tuple[Path, TextIO]:
    """Returns a folder that no other replica has, and the open file whose lock reserves it.

    One that an earlier replica left comes first. Ray's ranks would not do as names, since it gives
    them out across nodes, and changes those of running replicas.
    """
    left = sorted(each for each in parent.glob("replica-*") if each.is_dir())
    folders = chain(left, (parent / f"replica-{number}" for number in count()))
    parent.mkdir(0o700, parents=True, exist_ok=True)
    while True:
        folder = next(folders)
        folder.mkdir(0o700, exist_ok=True)
        claim = (folder / "claim").open("a")
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return folder, claim
        except BlockingIOError:
            claim.close()


def note_running(replicas: list[dict[str, Any]]) -> None:
    _running[:] = replicas


def _addresses(key: str) -> list[ReplicaAddress]:
    """The running replicas that have this key. That leaves out those of an earlier `warmturn
    cluster`, which Ray may still be replacing."""
    own = [each for each in list(_running) if each.get("key_digest") == _digest(key)]
    return [ReplicaAddress.parse(each["url"]) for each in own]


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def replicas_needed(context: Any) -> tuple[float, dict[str, Any]]:
    """The autoscaling policy. Requests bypass Ray's handles, so it goes by the replicas' own
    counts."""
    busy = (context.aggregated_metrics or {}).get("busy")
    return math.ceil(sum(busy.values())) if busy else context.target_num_replicas, {}


def application(
    spec: ReplicaSpec, options: RouterOptions, log_level: logs.Level, log_format: logs.Format
) -> Any:
    """Makes the application. The last two arguments are for the router's log."""
    scale: dict[str, Any] = {"num_replicas": spec.least}
    if spec.most > spec.least:
        autoscaling = {
            "min_replicas": spec.least,
            "max_replicas": spec.most,
            "downscale_delay_s": spec.downscale_delay_s,
            "policy": {"policy_function": replicas_needed},
        }
        scale = {"autoscaling_config": autoscaling}
    servers = serve.deployment(
        name="replica",
        ray_actor_options={"num_cpus": spec.cpus, "num_gpus": spec.gpus},
        request_router_config={
            "request_router_class": "warmturn.router.ray_discovery:ReplicaListener"
        },
        health_check_period_s=2,
        graceful_shutdown_timeout_s=spec.shutdown_timeout_s + _STOP_S,
        logging_config=_QUIET,
        **scale,
    )(ServerActor)

    def build() -> FastAPI:
        logs.configure(log_level, log_format)
        router = RequestRouter(options)
        handle = serve.get_deployment_handle("replica")

        async def discover() -> list[ReplicaAddress]:
            if not handle.is_initialized:
                handle.options()  # From its first use on, its `ReplicaListener` hears from Ray.
            while not (addresses := _addresses(spec.variables["WARMTURN_API_KEY"])):
                await asyncio.sleep(CHECK_S)
            return addresses

        return create_app(router, lambda: router.replicas.follow("Ray", discover))

    ingress = serve.deployment(
        name="router",
        # Ray cannot go on without its head, so there the router is no further point of failure.
        ray_actor_options={"num_cpus": 0, "resources": {_HEAD: 0.001}},
        max_ongoing_requests=2 * options.max_queued_requests,
        graceful_shutdown_timeout_s=spec.shutdown_timeout_s + _STOP_S,
        logging_config=_QUIET,
    )(serve.ingress(build)())
    return ingress.bind(servers.bind(spec))
