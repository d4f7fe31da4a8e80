"""Which builds of the native kernels are refused."""

import shutil
from importlib.util import find_spec

import pytest

from setup import SOURCES
from warmturn import SetupError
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
