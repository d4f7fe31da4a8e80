"""`--quantization`"""

import random
import re
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import models, trees
from tests.support.rig import tokens
from warmturn.engine.models import spec_from_config
from warmturn.engine.options import EngineOptions
from warmturn.kernels import builtin
from warmturn.kernels.coding import CODINGS, encode
from warmturn.kernels.library import libraries
from warmturn.model import weights
from warmturn.model.config import read_config
from warmturn.model.source import Source

PROMPT = tokens(150)
pytestmark = pytest.mark.parametrize("quantization", ["int8", "int4"])


def logprobs(rig):
    ticket = rig.run(PROMPT, max_tokens=0, score_prompt=True)
    return np.array([score.logprob for score in ticket.output.prompt_scores])


def test_codes_stay_near_their_weights(quantization):
    rows = torch.randn(64, 1000, generator=torch.Generator().manual_seed(0))
    rows[0], rows[1] = 0, rows[1] * 1e-20
    decoded = encode(rows, CODINGS[quantization]).decode()[:, :1000]
    errors = (decoded - rows).double().norm(dim=1)[1:] / rows.double().norm(dim=1)[1:]
    assert errors.max() < {"int8": 0.007, "int4": 0.085}[quantization]
    assert not decoded[0].any()


def test_the_codes_that_stored_state_depends_on(quantization, folder_of):
    """If either figure changes, the scheme needs a new name."""
    coding, folder = CODINGS[quantization], folder_of("all_three")
    rows = (torch.arange(4096) ** 2 % 1009 - 500).view(4, -1) / 512
    sized = spec_from_config(
        Source(str(folder)), read_config(folder), EngineOptions(quantization=quantization)
    )
    found = zlib.crc32(encode(rows, coding).decode().numpy()), sized.weights.size_bytes
    assert found == {"int8": (882744273, 195256), "int4z": (2860583073, 155576)}[coding.scheme]


def test_an_outlier_does_not_inflate_its_neighbours(quantization):
    rows = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    rows[:, 7] = torch.tensor([2000, -2000])
    errors = (encode(rows, CODINGS[quantization]).decode() - rows).abs()
    assert (errors <= rows.abs()).all()
    assert (errors[:, 7] < 20).all()


def test_reference_kernels_match_transformers_with_the_same_weights(
    quantization, folder_of, make_rig
):
    """The other matrices keep a byte for each weight."""
    oracle = AutoModelForCausalLM.from_pretrained(folder_of("qwen2"), dtype=torch.float32)
    exact = models.oracle_logprobs(oracle, PROMPT)
    for name, weight in oracle.named_parameters():
        if weight.ndim == 2:
            coding = CODINGS[
                quantization if re.search("o_proj|gate_proj|up_proj", name) else "int8"
            ]
            weight.data = encode(weight.data, coding).decode()[:, : weight.shape[1]]
    found = logprobs(make_rig("qwen2", quantization=quantization, kernels="reference"))
    assert (
        abs(found - models.oracle_logprobs(oracle, PROMPT)).max() < 1e-3 < abs(found - exact).max()
    )


def test_a_wide_model_has_fewer_bits_a_weight(quantization, make_rig, tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 2048, "head_dim": 16, "num_hidden_layers": 1}
    folder = models.save(models.make_model("llama", **shape).bfloat16(), tmp_path)
    options = EngineOptions(quantization=quantization)
    sized = spec_from_config(Source(str(folder)), read_config(folder), options).weights
    assert 8 * sized.size_bytes / sized.parameters < {"int8": 8.6, "int4": 4.8}[quantization]
    native, reference = (
        logprobs(make_rig(folder, quantization=quantization, kernels=k))
        for k in ("native", "reference")
    )
    assert np.median(abs(native - reference)) < 0.03


@pytest.mark.parametrize(
    ("family", "terms"), [("qwen2", 1), *((each, 2) for each in models.FAMILIES)]
)
def test_native_kernels_match_the_reference(family, terms, quantization, make_rig, monkeypatch):
    """They also round activations. With two bytes for each, too little is lost to hide a fault."""
    monkeypatch.setitem(CODINGS, quantization, replace(CODINGS[quantization], terms=terms))
    monkeypatch.setattr(weights, "INT8", replace(weights.INT8, terms=terms))
    options = {"quantization": quantization, "kv_cache_dtype": "float32"}
    native, reference = (
        logprobs(make_rig(family, kernels=k, **options)) for k in ("native", "reference")
    )
    assert np.median(abs(native - reference)) < (0.03 if terms == 1 else 1e-3)


@pytest.mark.parametrize("library", libraries(), ids=lambda library: library.instruction_set)
def test_each_build_that_this_processor_runs(library, quantization, make_rig, monkeypatch):
    monkeypatch.setattr(builtin, "libraries", lambda: [library])
    native, in_pieces, reference = (
        logprobs(
            make_rig("qwen2", quantization=quantization, kernels=k, max_num_batched_tokens=rows)
        )
        for k, rows in (("native", 512), ("native", 1), ("reference", 512))
    )
    assert np.median(abs(native - reference)) < 0.03
    assert (native == in_pieces).all()


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "kimi_linear"])
def test_random_trees_match_lone_cold_runs(family, quantization, make_rig):
    shared = {"kernels": "native", "quantization": quantization}
    cold = make_rig(family, enable_prefix_caching=False, **shared)
    for rng in map(random.Random, range(4)):
        rig = make_rig(family, **shared, **trees.random_options(rng, cold.pool.geometry))
        trees.assert_same_as_cold(trees.grow_tree(rig, rng), cold)


def test_state_is_shared_only_with_the_same_quantisation(quantization, make_rig, tmp_path):
    def cached(kind):
        rig = make_rig("llama", quantization=kind, disk_dir=tmp_path)
        ticket = rig.run(tokens(100))
        rig.close()
        return ticket.cached

    others = [kind for kind in (None, *CODINGS) if kind != quantization]
    assert [cached(kind) for kind in (*others, quantization, quantization)] == [0, 0, 0, 99]
