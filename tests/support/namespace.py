"""Mooncake, Ray and vLLM listen on every interface, so they run where there is only loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

_OPTIONS = "-q -rs -m opt_in --tb=short --show-capture=no"  # A failure must fit in the message.


def require_isolation(program):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip(f"{program} listens on every interface, so it needs a network namespace")


def ray_environment(home):
    """Without these, Ray looks for the metadata of clouds."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return os.environ | quiet | {"HOME": str(home)}


def rerun_isolated(file, module):
    """Runs the file's `opt_in` tests in a network namespace of their own."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c"]
    if (
        not find_spec(module)
        or subprocess.run([*unshare, "ip link"], capture_output=True).returncode
    ):
        pytest.skip(f"{module} is not installed, or no network namespace can be made")
    command = f"ip link set lo up && {sys.executable} -m pytest {_OPTIONS} {file}"
    done = subprocess.run([*unshare, command], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout[-5000:]
    assert "skipped" not in done.stdout


def hosts_that_answer(pid):
    """For each port that the process listens on, the loopback addresses that reach it."""

    def reaching(port):
        hosts = set()
        for host in ("127.0.0.1", "127.0.0.2", "::1"):
            with suppress(OSError), socket.create_connection((host, port), 2):
                hosts.add(host)
        return hosts

    own = [each for each in psutil.net_connections("tcp") if each.pid == pid]
    ports = [each.laddr.port for each in own if each.status == psutil.CONN_LISTEN]
    with ThreadPoolExecutor(64) as threads:
        return list(threads.map(reaching, ports))
