"""Real stores on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.namespace import require_isolation
from tests.support.server import wait_for

PASSWORD = "opens/esame"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Store:
    environment = None

    def __init__(self):
        self.port, self.process = free_port(), None

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, env=self.environment, **quiet)
        wait_for(self._listens)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def freeze(self, frozen=True):
        os.kill(self.process.pid, signal.SIGSTOP if frozen else signal.SIGCONT)

    def _listens(self):
        assert self.process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


class RedisStore(Store):
    def __init__(self):
        super().__init__()
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not program:
            pytest.skip("neither Valkey nor Redis is installed")
        self.command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.command += ["--requirepass", PASSWORD]
        self.url = f"redis://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.port}"


class RedisClusterStore:
    """Three primaries. The URL names the first."""

    def __init__(self, folder):
        self.nodes = [RedisStore() for _ in range(3)]
        self.url = self.nodes[0].url
        redis = pytest.importorskip("redis")
        self.clients = [redis.Redis.from_url(node.url) for node in self.nodes]
        buses = [free_port() for _ in self.nodes]
        for node, bus in zip(self.nodes, buses, strict=True):
            node.command += ["--cluster-enabled", "yes", "--cluster-port", str(bus)]
            node.command += ["--dir", folder, "--cluster-config-file", f"{node.port}.conf"]
            node.start()
        for index, (first, last) in enumerate([(0, 5460), (5461, 10922), (10923, 16383)]):
            self.tell(index, "ADDSLOTSRANGE", first, last)
            self.tell(index, "SET-CONFIG-EPOCH", index + 1)
        for index in range(3):
            self.tell(index, "MEET", "127.0.0.1", self.nodes[index - 1].port, buses[index - 1])
        self.wait_until_ok()

    def tell(self, index, *words):
        return self.clients[index].execute_command("CLUSTER", *words)

    def wait_until_ok(self):
        wait_for(lambda: all("cluster_state:ok" in str(self.tell(i, "INFO")) for i in range(3)))

    def close(self):
        for node, client in zip(self.nodes, self.clients, strict=True):
            client.close()
            node.stop()


class MooncakeStore(Store):
    def __init__(self):
        super().__init__()
        require_isolation("Mooncake")
        # The program itself: its console script would leave it running when killed.
        program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
        program.chmod(0o755)
        self.command = [program, "--rpc_address=127.0.0.1", f"--rpc_port={self.port}"]
        self.command += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
        self.url = f"mooncake://127.0.0.1:{self.port}?segment=64MiB"


class LMCacheStore(Store):
    """`lmcache server`, from the folder of packages that the option `--lmcache` names."""

    def __init__(self, packages, home, *options):
        super().__init__()
        if not packages:
            pytest.skip("it needs --lmcache, which `make test-lmcache` gives")
        require_isolation("LMCache")
        rpc_port = free_port()  # `port` is that of HTTP, which is the later to open
        self.command = [sys.executable, "-m", "lmcache.cli.main", "server", "--host", "127.0.0.1"]
        self.command += ["--port", str(rpc_port), "--http-port", str(self.port)]
        self.command += ["--l1-size-gb", "0.0625", "--eviction-policy", "LRU"]
        self.command += ["--supported-transfer-mode", "auto", *options]
        (key_file := home / "key").write_text(PASSWORD)
        self.command += ["--api-key-file", str(key_file)]
        self.environment = os.environ | {
            "PYTHONPATH": str(Path(packages).resolve()),
            "HOME": str(home),
            "LMCACHE_TRACK_USAGE": "false",
            "DO_NOT_TRACK": "1",
        }
        address = f"127.0.0.1:{rpc_port}?http_port={self.port}"
        self.url = f"lmcache://:{PASSWORD.replace('/', '%2F')}@{address}"


class Gate:
    """Holds up one method of a back end until it is opened."""

    def __init__(self, backend, method):
        self.reached, self._opened, inner = (
            threading.Event(),
            threading.Event(),
            getattr(backend, method),
        )

        def gated(*arguments):
            self.reached.set()
            self._opened.wait()
            return inner(*arguments)

        setattr(backend, method, gated)

    def open(self):
        self._opened.set()
