"""Which kernels are chosen, and which builds of them are refused."""

import shutil
from importlib.util import find_spec

import pytest
import torch

from setup import SOURCES
from warmturn import SetupError
from warmturn.engine.kernel_backend import choose_kernels
from warmturn.engine.options import EngineOptions
from warmturn.kernels.library import open_library


@pytest.fixture
def built(tmp_path):
    return tmp_path / shutil.copy(find_spec("warmturn.kernels._baseline").origin, tmp_path)


@pytest.mark.parametrize("changed", ["vec.h", "attention.c"])
def test_build_of_other_sources_than_the_checkouts_is_refused(changed, built):
    sources = shutil.copytree(SOURCES, built.with_name("csrc"))
    assert open_library(built).scratch_floats(1)
    with (sources / changed).open("a") as file:
        file.write("// A change.\n")
    with pytest.raises(SetupError, match=r"_baseline.* is stale.*pip install"):
        open_library(built)


def test_installed_build_needs_no_sources(built):
    assert open_library(built).scratch_floats(1)


def test_file_that_is_no_library_is_named(tmp_path):
    (path := tmp_path / "_baseline.abi3.so").write_bytes(b"cut short")
    with pytest.raises(SetupError, match=r"cannot be loaded.*_baseline"):
        open_library(path)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_device_auto_takes_the_cpu_beside_a_gpu_and_says_so(kernels, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    chosen = choose_kernels(EngineOptions(kernels=kernels))
    assert (chosen.device.type, bool(chosen.library)) == ("cpu", kernels == "auto")
    assert "Using the CPU although there is a CUDA device" in caplog.text
    assert choose_kernels(EngineOptions(device="cuda")).numerics_id == "reference-cuda"
