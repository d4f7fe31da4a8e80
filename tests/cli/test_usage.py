import socket
import subprocess

import pytest

from tests.support.server import COMMAND
from warmturn.sizes import parse_size


def refusal(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "command"),
        (["serve"], "model"),
        (["serve", ".", "--frobnicate"], "--frobnicate"),
        (["serve", ".", "--port", "http"], "--port"),
        (["serve", ".", "--device-cache", "lots"], "lots"),
        (["serve", ".", "--policy", "fifo"], "lru-interval"),
        (["serve", ".", "--threads", "0"], "--threads"),
        (["serve", ".", "--kv-offloading-backend", "nixl"], "native or lmcache"),
        (
            ["serve", ".", "--kv-offloading-backend=lmcache", "--remote-cache=redis://"],
            "lmcache://",
        ),
        (["serve", ".", "--kv-offloading-size", "1", "--host-cache", "1G"], "either"),
        (["serve", ".", "--disk-cache", "1G"], "--disk-dir"),
        (["serve", ".", "--remote-cache", "http://a"], "mooncake://"),
        (["serve", ".", "--port", "0", "--kv-events-config", '{"topik": ""}'], "topik"),
        (["cache", "ls", "./no/such/folder"], "not a folder"),
        (["serve", "./no/such/folder", "--port", "0"], "no/such/folder"),
    ],
)
def test_usage_error_is_one_line(arguments, named):
    assert named in refusal(*arguments)


def test_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal("serve", ".", "--port", str(taken.getsockname()[1]))


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("512MiB", 512 << 20), ("2GiB", 2 << 30), ("1.5G", 1_500_000_000), ("3 kb", 3000), ("77", 77)],
)
def test_sizes(text, size_bytes):
    assert parse_size(text) == size_bytes
