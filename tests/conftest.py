import gc
import os
import random
import signal
import ssl
from collections import Counter
from functools import cache
from importlib import import_module
from importlib.metadata import distribution
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

# OpenMP reads this when torch is imported. Its threads would spin on the other worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Triton reads this when it is imported. Only `make test-gpu` turns it off, and lets a GPU be seen.
if os.environ.setdefault("TRITON_INTERPRET", "1") != "0":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from hypothesis import HealthCheck, settings
from packaging.version import Version

from tests.support import models, scripted
from tests.support.rig import Rig

IN_LLAMA_CPP = {
    "deepseek_v3_2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek_v4": "deepseek-ai-DeepSeek-V4-Flash-0731",
    "granite": "ibm-granite-granite-4.0",
    "granite3_3": "ibm-granite-granite-3.3-2B-Instruct",
    "kimi_k2": "moonshotai-Kimi-K2",
    "kimi_k3": "Kimi-K3",
    "minimax_m2": "MiniMax-M2",
    "ministral3": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistral_nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistral_small3_2": "Mistral-Small-3.2-24B-Instruct-2506",
    "nemotron_nano2": "NVIDIA-Nemotron-Nano-v2",
    "step3_5": "StepFun3.5-Flash",
}

# A shell's background job ignores SIGINT, and so would each command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Triton has no build for macOS, and an old torch brings one that is too old.
if not (find_spec("triton") and Version(import_module("triton").__version__) >= Version("3.6")):
    collect_ignore = ["gpu"]

torch.set_num_threads(1)  # the models are tiny, and the kernels under test need the cores
# Each `httpx.get` makes a client, and each client would spend 50 ms reading the same certificates.
ssl.create_default_context = cache(ssl.create_default_context)
# Property-based tests draw the same examples in every run, and none fails for being slow.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the parity and cache tests run")
    parser.addoption("--llama-cpp", help="a source tree of llama.cpp, for its converter and data")
    parser.addoption(
        "--configs", help="a folder of published config files, to compile GPU kernels for"
    )
    parser.addoption("--lmcache", help="a folder with LMCache, and the packages that it needs")
    parser.addoption("--speculators", help="a folder with speculators and its transformers")
    parser.addoption("--vllm", help="the Python of an environment that has vLLM")


def pytest_configure(config):
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            "--device cuda needs TRITON_INTERPRET=0, and a GPU that torch finds"
        )


def pytest_itemcollected(item):
    if "device" in item.fixturenames:
        item.add_marker("takes_device")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Starts the longest files first, so that no worker is left alone with one at the end. Those
    are the files with slow tests, and after them the ones with the most tests."""
    counts = Counter(item.path for item in items)
    with_slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in with_slow, -counts[item.path], item.path))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """Seeds the global generators, so that a test draws the same whichever tests ran before it."""
    random.seed(item.nodeid)
    torch.default_generator.manual_seed(random.getrandbits(32))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have made


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a family's tiny model. The families between them have each dtype."""
    dtypes = {"qwen2": torch.float32, "qwen3": torch.float16}

    @cache
    def folder_of(family, **overrides):
        model = models.make_model(family, **overrides).to(dtypes.get(family, torch.bfloat16))
        return models.save(model, tmp_path_factory.mktemp(family))

    return folder_of


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """The folder of a tiny model with all three classes of state, and a real vocabulary."""
    return scripted.save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def template_of(request):
    """The path of a chat template. All but `kimi` and the built-in ones are published."""

    def template_of(name):
        if name == "kimi":
            return str(Path(__file__).parent / "support/kimi.jinja")
        if name.startswith("built-in "):
            return str(files("warmturn.chat") / f"templates/{name.split()[1]}.jinja")
        if name not in IN_LLAMA_CPP:
            return str(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))
        if not (tree := request.config.getoption("--llama-cpp")):
            pytest.skip("trl lacks this template: give --llama-cpp")
        return f"{tree}/models/templates/{IN_LLAMA_CPP[name]}.jinja"

    return template_of


@pytest.fixture
def make_rig(folder_of, device):
    """Takes a family or a folder, and options."""
    rigs = []

    def make_rig(model, **options):
        folder = folder_of(model) if isinstance(model, str) else model
        where = "cpu" if options.get("kernels") == "native" else device
        rigs.append(Rig(folder, device=where, **options))
        return rigs[-1]

    yield make_rig
    for rig in rigs:
        rig.close()
