"""Which back end is chosen, among the built-in ones and plug-ins."""

import os
import re
import subprocess
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

from tests.support.rig import tokens
from tests.support.server import serving
from warmturn import SetupError
from warmturn.engine import backend_choice
from warmturn.engine.backend_choice import choose_kernels
from warmturn.engine.options import EngineOptions

PAGE = (Path(__file__).parents[2] / "docs/reference/kernel-plugins.md").read_text()
EXAMPLE = dict(re.findall(r"```(toml|python)\n(.*?)```", PAGE, re.DOTALL))


def choose(**options):
    return choose_kernels(EngineOptions(**options))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a distribution as pip would. Its module has the name of its entry point in it."""
    modules = []

    def install(name, source=EXAMPLE["python"]):
        modules.append(module := f"plugin_{name}_{len(modules)}")
        (tmp_path / f"{module}.py").write_text(source)
        (info := tmp_path / f"{module}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[warmturn.kernels]\n{name}={module}:AcmeBackend")
        monkeypatch.syspath_prepend(tmp_path)
        return module

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.slow
def test_documented_plug_in_installs_and_serves(folder_of, tmp_path, install):
    install("broken", "raise ImportError('no driver')")
    (source := tmp_path / "source").mkdir()
    (source / "pyproject.toml").write_text(EXAMPLE["toml"])
    (source / "warmturn_acme.py").write_text(EXAMPLE["python"])
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    paths = [tmp_path / "site", tmp_path, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    with serving(folder_of("all_three"), "--device", "npu", env=environment) as server:
        _, again = (server.post("/v1/completions", prompt=tokens(40)).json() for _ in range(2))
        log = server.log.read_text()
    assert again["system_fingerprint"] == "acme-1"
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 39
    assert "Kernels: acme-1 on npu; a hit is close to a cold run, not bit-identical" in log
    assert re.search("Ignoring a plug-in: the broken kernels cannot be imported.*no driver", log)


@pytest.mark.parametrize("options", [{"kernels": "acme"}, {"device": "npu"}])
def test_plug_in_is_chosen_by_its_name_or_its_device(options, install):
    install("acme")
    backend = choose(**options)
    assert (backend.numerics_id, backend.device_name) == ("acme-1", "npu")


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"kernels": "native"}])
def test_plug_in_that_is_not_asked_for_is_not_imported(options, install):
    install("broken", "raise SystemExit")
    install("native", "raise SystemExit")
    assert choose(**options).is_exact


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ("import no_driver", {}, "acme kernels cannot be imported.*no_driver"),
        ("AcmeBackend = print", {}, "must be a subclass of KernelBackend"),
        ("AcmeBackend.devices = ()", {}, "with devices"),
        ("del AcmeBackend.numerics_id", {}, "cannot start on npu.*numerics_id"),
        ("AcmeBackend.numerics_id = 'a' * 33", {}, "1 to 32 letters"),
        ("AcmeBackend.numerics_id = '../a'", {}, "1 to 32 letters"),
        ("AcmeBackend.numerics_id = 'mixed'", {}, "1 to 32 letters"),
        ("AcmeBackend.numerics_id = 1", {}, "1 to 32 letters"),
        ("", {"device": "cpu"}, "--kernels acme runs only on --device npu"),
        ("", {"cpu_offload_gb": 1}, "weight offload needs"),
        ("", {"kernels": "acne"}, "one of auto, acme, native, reference, triton, not 'acne'"),
        ("", {"kernels": "auto", "device": "tpu"}, "one of auto, cpu, cuda, npu, not 'tpu'"),
    ],
)
def test_what_is_wrong_with_a_plug_in_or_its_options_is_said(change, options, message, install):
    install("acme", EXAMPLE["python"] + change)
    with pytest.raises(SetupError, match=message):
        choose(**{"kernels": "acme"} | options)


def test_two_plug_ins_of_one_name_are_refused(install):
    modules = [install("acme"), install("acme")]
    with pytest.raises(SetupError, match=".* and ".join(modules)):
        choose(kernels="acme")


def test_metadata_that_is_older_than_the_code_asks_for_an_install(tmp_path, monkeypatch):
    monkeypatch.setattr(backend_choice, "distribution", lambda _: PathDistribution(tmp_path))
    with pytest.raises(SetupError, match=r"older than this code.*pip install -e"):
        choose()
