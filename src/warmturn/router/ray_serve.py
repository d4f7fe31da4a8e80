"""The replicas and the router as a Ray Serve application. Ray places, restarts and scales them."""

import asyncio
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
from pathlib import Path
from typing import Any

import aiohttp
import ray
from fastapi import FastAPI
from ray import serve

from warmturn import logs
from warmturn.errors import SetupError
from warmturn.router.address import ReplicaAddress
from warmturn.router.app import create_app
from warmturn.router.options import RouterOptions
from warmturn.router.registry import DISCOVER_S
from warmturn.router.router import RequestRouter
from warmturn.router.watcher import CHECK_S, TIMEOUT_S
from warmturn.server import listener

_STOP_S = 50  # beyond the drain, for a server to hand its histories on and flush its stores
_QUIET = {"enable_access_log": False}
# The server ends when its input does, so it cannot outlive an actor that is killed.
_SERVER = """
import os, signal, sys, threading
from warmturn.cli import main
end = lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM))
threading.Thread(target=end, daemon=True).start()
main()
"""


@dataclass(frozen=True)
class ReplicaSpec:
    """How many replicas Ray runs, and with what options and resources."""

    arguments: Sequence[str]  # of `warmturn serve`
    least: int
    most: int
    target_requests: int  # on each, above which Ray adds one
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
        if spec.disk_dir:  # one that is restarted has the rank of the one that it replaces
            folder = f"replica-{serve.get_replica_context().rank.rank}"
            command += ["--disk-dir", str(Path(spec.disk_dir) / folder)]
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
        self._headers = {"x-api-key": spec.variables["WARMTURN_API_KEY"]}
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
        raise SetupError(self._last_line[0].removeprefix("warmturn: ").strip())

    async def url(self) -> str:
        return self._url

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
            aiohttp.request("GET", self._url + path, headers=self._headers) as response,
        ):
            if response.status != 200:  # aiohttp's own error holds the key, and Ray would log it.
                raise ConnectionError(f"{path} answered {response.status}")
            return await response.json()

    async def __del__(self) -> None:
        with suppress(aiohttp.ClientError, OSError, AttributeError):
            until_s = time.monotonic() + self._drain_s
            await asyncio.sleep(DISCOVER_S)  # until the router has missed it
            while time.monotonic() < until_s and await self._requests():
                await asyncio.sleep(0.2)
        self._process.terminate()
        await asyncio.to_thread(self._process.wait)


def replicas_needed(context: Any) -> tuple[float, dict[str, Any]]:
    """The autoscaling policy. Requests bypass Ray's handles, so it goes by the replicas' own
    counts."""
    busy = (context.aggregated_metrics or {}).get("busy")
    return math.ceil(sum(busy.values())) if busy else context.target_num_replicas, {}


def application(
    spec: ReplicaSpec, options: RouterOptions, log_level: logs.Level, log_format: logs.Format
) -> Any:
    """Makes the application. The last two arguments are for the router's log."""
    count: dict[str, Any] = {"num_replicas": spec.least}
    if spec.most > spec.least:
        bounds = {"min_replicas": spec.least, "max_replicas": spec.most}
        count = {"autoscaling_config": bounds | {"policy": {"policy_function": replicas_needed}}}
    servers = serve.deployment(
        name="replica",
        ray_actor_options={"num_cpus": spec.cpus, "num_gpus": spec.gpus},
        health_check_period_s=2,
        graceful_shutdown_timeout_s=spec.shutdown_timeout_s + _STOP_S,
        logging_config=_QUIET,
        **count,
    )(ServerActor)

    def build() -> FastAPI:
        logs.configure(log_level, log_format)
        router = RequestRouter(options)
        handle = serve.get_deployment_handle("replica")

        async def discover() -> list[ReplicaAddress]:
            asked = handle.broadcast("url")
            urls = await asked.results_async(timeout_s=TIMEOUT_S, return_exceptions=True)
            return [ReplicaAddress.parse(url) for url in urls if isinstance(url, str)]

        return create_app(router, lambda: router.replicas.follow("Ray", discover))

    ingress = serve.deployment(
        name="router",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * options.max_queued_requests,
        graceful_shutdown_timeout_s=spec.shutdown_timeout_s + _STOP_S,
        logging_config=_QUIET,
    )(serve.ingress(build)())
    return ingress.bind(servers.bind(spec))
