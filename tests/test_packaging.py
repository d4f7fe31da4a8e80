"""Installs the package outside the checkout, in each way that a user would, and serves."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.server import serving

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository of the files that a commit would hold."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *arguments)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture
def log_of_serving(folder_of, tmp_path):
    def log_of_serving(requirement, **variables):
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"]
        run(*pip, "--target", tmp_path / "site", requirement, env=os.environ | variables)
        elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
        where = [sys.executable, "-c", "import warmturn; print(warmturn.__file__)"]
        assert str(tmp_path) in subprocess.check_output(where, text=True, **elsewhere)
        with serving(folder_of("all_three"), "--device", "cpu", **elsewhere) as server:
            reply = server.post("/v1/completions", prompt="Hello", ignore_eos=True).json()
            assert reply["usage"]["completion_tokens"] == 16
            return server.log.read_text()

    return log_of_serving


@pytest.fixture
def compiler_without_avx(tmp_path):
    """It builds only the baseline kernels, which saves minutes. The wheel has all the others."""
    path = tmp_path / "cc"
    compiler = sysconfig.get_config_var("CC")  # Under another name, ccache would not know it.
    path.write_text(f'#!/bin/sh\ncase "$*" in *-mavx*) exit 1;; esac\nexec {compiler} "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_wheel_serves_on_the_native_kernels(built, log_of_serving):
    assert "-cp311-abi3-" in built["wheel"].name  # It installs on every later Python too.
    assert "Kernels: native" in log_of_serving(built["wheel"])


def test_wheel_has_the_templates_and_pages(built, repository):
    """It was built from the sdist, which therefore has them too."""
    source = repository / "src"
    files = [*source.rglob("*.jinja"), *source.rglob("*.html")]
    with zipfile.ZipFile(built["wheel"]) as wheel:
        assert set(wheel.namelist()) >= {each.relative_to(source).as_posix() for each in files}
    assert files


def test_sdist_serves_on_the_native_kernels(built, log_of_serving, compiler_without_avx):
    assert "Kernels: native" in log_of_serving(built["sdist"], CC=compiler_without_avx)


def test_git_url_serves_on_the_native_kernels(repository, log_of_serving, compiler_without_avx):
    log = log_of_serving(f"git+{repository.as_uri()}", CC=compiler_without_avx)
    assert "Kernels: native" in log


def test_without_a_compiler_it_serves_on_the_reference_kernels_and_says_so(built, log_of_serving):
    log = log_of_serving(built["sdist"], CC="no-such-compiler")
    assert "Kernels: reference" in log
    assert "install a C compiler" in log
