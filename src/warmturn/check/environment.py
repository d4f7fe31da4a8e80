"""Describes the model, the options, the versions and the hardware, and leaves out secrets."""

import platform
import re
from contextlib import suppress
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import psutil

from warmturn.engine import machine
from warmturn.engine.options import EngineOptions
from warmturn.engine.startup import LoadedModel
from warmturn.sizes import format_size

_PACKAGES = ("warmturn", "torch", "transformers", "tokenizers", "llguidance")
_WITHHELD = ("chat_template",)  # It may hold a private prompt.


def describe_environment(
    loaded: LoadedModel, options: EngineOptions, changed: dict[str, object]
) -> dict[str, str]:
    """`options` are as they were given. `changed` has those that the check has set itself, which
    are not listed."""
    spec = loaded.spec
    weights = spec.weights
    folder = spec.source.folder
    commit = f" at {folder.name[:12]}" if folder.parent.name == "snapshots" else ""
    versions = [f"{name} {version(name)}" for name in _PACKAGES]
    return {
        "model": f"{spec.source.name}{commit} ({spec.config.model_type}), "
        f"{weights.parameters / 1e6:,.0f}M parameters in {format_size(weights.size_bytes)}",
        "options": _options(options, changed),
        "kernels": f"{loaded.numerics_id}, threads: {loaded.backend.threads}",
        "hardware": _hardware(loaded.backend.hardware),
        "versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
    }


def _options(options: EngineOptions, changed: dict[str, object]) -> str:
    words = []
    for field in fields(options):
        value = getattr(options, field.name)
        if value == field.default or field.name in changed:
            continue
        words.append("--" + field.name.replace("_", "-"))
        if field.name in _WITHHELD or not field.repr:
            words.append("(withheld)")
        elif value is not True:
            words += str(value).split()
    return " ".join(words) or "the defaults"


def _hardware(accelerator: str | None) -> str:
    parts = [
        _processor(),
        f"{machine.usable_cores()} usable cores",
        f"{format_size(psutil.virtual_memory().total)} of memory",
        accelerator,
        f"{platform.system()} on {platform.machine()}",
    ]
    return ", ".join(filter(None, parts))


def _processor() -> str:
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return " ".join(named[1].split())
    return platform.processor()
