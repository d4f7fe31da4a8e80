import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import heads, mtp


@pytest.fixture(scope="session")
def drafter_of(folder_of, tmp_path_factory):
    """A config whose draft model is a blurred copy: it is often right, and often wrong."""

    @cache
    def drafter_of(family):
        folder = shutil.copytree(folder_of(family), tmp_path_factory.mktemp("drafter") / family)
        stored, generator = (
            load_file(folder / "model.safetensors"),
            torch.Generator().manual_seed(1),
        )
        for name, weight in stored.items():
            blur = 1 + 0.08 * torch.randn(weight.shape, generator=generator)
            stored[name] = (weight * blur).to(weight.dtype)
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        return {"model": str(folder), "num_speculative_tokens": 4, "adaptive": False}

    return drafter_of


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    """The folder of a family's model with an MTP head, and both in PyTorch."""

    @cache
    def with_head(family="qwen3_5"):
        folder = tmp_path_factory.mktemp("mtp")
        return folder, *mtp.save_with_head(folder, family)

    return with_head


@pytest.fixture(scope="session")
def head_of(tmp_path_factory):
    """The config of a method's head, which suits any of the tiny models."""

    @cache
    def head_of(method):
        folder = heads.save_head(tmp_path_factory.mktemp(method), method)
        return {"model": str(folder), "adaptive": False}

    return head_of
