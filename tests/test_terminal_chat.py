import os
import pty
import re
import subprocess

import pytest

from tests.support.scripted import serving_scripted
from tests.support.server import COMMAND


@pytest.fixture(scope="module")
def server(talker, template_of):
    with serving_scripted(talker, template_of("qwen3"), "--api-key", "KEY") as server:
        yield server


def command(server, *options):
    return [*COMMAND, "chat", "--url", server.url, "--api-key", "KEY", *options]


def piped(server, lines, *options):
    return subprocess.run(command(server, *options), input=lines, capture_output=True, text=True)


def test_piped_chat_shows_a_hit_and_then_a_miss(server):
    server.say("Hello [bold]there\x1b[2J.")
    done = piped(server, "One\n\nTwo\n/system Be brief.\nThree\n", "--system-prompt", "Be kind.")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("> One\nHello [bold]there\\x1b[2J.\n[reused 0 of ")
    first, second, third = re.findall(r"\[reused (\d+) of (\d+) prompt tokens(.*)\]", done.stdout)
    assert int(second[0]) >= int(first[1])
    assert f"({second[0]} from device)" in second[2]
    assert "diverged" in third[2]
    assert done.stdout.count("warmturn explain chatcmpl-") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--api-key", "wrong"], "refused the key"), (["--model", "other"], "answered 404")],
)
def test_piped_chat_ends_at_a_failure(server, options, words):
    done = piped(server, "One\nTwo\n", *options)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Two" not in done.stdout


def test_chat_at_a_terminal_goes_on_after_a_failure(server):
    ours, theirs = pty.openpty()
    os.write(ours, b"One\n/retry\n/help\n/exit\n")
    arguments = command(server, "--temperature", "1000")
    done = subprocess.run(arguments, stdin=theirs, capture_output=True, text=True, timeout=120)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == 0
    assert re.search(r"Chatting with m(.*Failed: .*temperature){2}.*/new", done.stdout, re.DOTALL)
