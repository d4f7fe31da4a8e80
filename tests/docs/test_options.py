"""The reference of options has each command's options and defaults, and no others."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from warmturn.cli import app
from warmturn.offload.options import DEFAULT_DISK_CACHE

PAGE = (Path(__file__).parents[2] / "docs/reference/options.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE))
# The command line leaves this unset, so that the server can tell whether it was given.
LATE_DEFAULTS = {
    (f"warmturn {command}", "--disk-cache"): DEFAULT_DISK_CACHE for command in ("serve", "check")
}


def commands(name, command):
    if not hasattr(command, "commands"):
        yield name, command
        return
    for word, each in command.commands.items():
        yield from commands(f"{name} {word}", each)


COMMANDS = dict(commands("warmturn", get_command(app)))


def documented(name):
    """Each row's names and default. A default in words, and not in backticks, stands for none."""
    rows = re.findall(r"^\| (`--.*?) \| (.*?) \|", SECTIONS[name], re.MULTILINE)
    own = [
        (re.findall("`(.*?)`", names), default.strip("`") if default.startswith("`") else None)
        for names, default in rows
    ]
    return sorted(own + shared_with_serve(name))


def shared_with_serve(name):
    """The rows of `warmturn serve` that a section refers to instead of repeating them."""
    if "takes every option of [`warmturn serve`]" in " ".join(SECTIONS[name].split()):
        return documented("warmturn serve")
    sentence = re.search(r"These options work as in .*?: (.*?)\.", " ".join(SECTIONS[name].split()))
    if not sentence:
        return []
    rows = {row[0][0]: row for row in documented("warmturn serve")}
    return [rows[option] for option in re.findall("`(.*?)`", sentence[1])]


def declared(name):
    rows = []
    for option in COMMANDS[name].params:
        if option.param_type_name == "option" and not option.hidden:
            default = LATE_DEFAULTS.get((name, option.opts[0]), option.default)
            is_unset = default is None or default is False or default == ""
            rows.append((option.opts, None if is_unset else str(default).removesuffix(".0")))
    return sorted(rows)


def test_each_command_has_a_section():
    assert SECTIONS.keys() == COMMANDS.keys()


@pytest.mark.parametrize("name", COMMANDS)
def test_names_and_defaults_are_those_of_the_code(name):
    assert documented(name) == declared(name)
