"""Each family's MTP head, with random weights, drafts what its oracle does and changes no bit."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support import models, mtp, trees
from tests.support.gguf_files import write_llama
from tests.support.heads import drafted, watched
from tests.support.quantisers import FORMATS
from tests.support.rig import tokens
from warmturn.engine.speculation.config import read_speculation
from warmturn.errors import SetupError

MTP = {"method": "mtp", "adaptive": False}
FAMILIES = [family for family in mtp.DESIGNS if not family.startswith("qwen3_5")]
# Their heads have a latent, an indexer, streams, and a window.
KINDS = ["deepseek_v3", "glm5", "deepseek_v4", "step3p7"]


@pytest.fixture
def make_rig(make_rig):
    return lambda model, **options: watched(make_rig(model, **options))


def assert_first_draft_matches(rig, model, head, length, count=3):
    ticket, found = drafted(rig, tokens(length), max_tokens=count + 3)
    expected = np.array(mtp.draft_logits(model, head, ticket.history[: length + 2], count))
    assert np.abs(found[:count] - expected).max() < 1e-3
    assert expected.std() > 0.1
    return ticket


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "kernels"),
    [(family, "native") for family in FAMILIES] + [(family, "reference") for family in KINDS],
)
def test_draft_logits_match_the_oracle(family, kernels, make_rig, with_head):
    """Position 0 would be in the short prompt's window and top-k. The long one outgrows both."""
    folder, model, head = with_head(family)
    rig = make_rig(folder, kernels=kernels, max_num_batched_tokens=50, speculative_config=MTP)
    for length in (1, 70):
        assert_first_draft_matches(rig, model, head, length)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_draft_logits_on_triton_match_the_oracle(family, make_rig, tmp_path):
    pytest.importorskip("triton")
    shape = {"num_hidden_layers": 1, "index_topk": 4, "first_k_dense_replace": 0}
    if family == "deepseek_v4":
        shape |= {"layer_types": [models.CSA], "mlp_layer_types": ["moe"]}
    model, head = mtp.save_with_head(tmp_path, family, **shape)
    config = MTP | {"num_speculative_tokens": 2}
    sizes = {"max_num_seqs": 2, "max_model_len": 64}
    rig = make_rig(tmp_path, kernels="triton", speculative_config=config, **sizes)
    assert_first_draft_matches(rig, model, head, 5, count=2)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_draft_logits_match_transformers_own_head(family, make_rig, with_head):
    """Transformers reads the head from the very same file."""
    folder = with_head(family)[0]
    ticket, found = drafted(make_rig(folder, speculative_config=MTP), tokens(40), max_tokens=6)
    model = models.load(folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\."]  # where it looks for one
    head = MtpModel.from_pretrained(model)
    ids = torch.tensor([ticket.history[:42]])
    with torch.no_grad():
        hidden = model.model(ids[:, :-1]).last_hidden_state
        for row in found[:3]:
            positions = torch.arange(1, ids.shape[1])[None]
            last = head.forward_layer(0, hidden, positions, None, input_ids=ids[:, 1:])[:, -1:]
            logits = head.shared_head(last)
            assert np.abs(logits.numpy() - row).max() < 1e-3
            hidden = torch.cat([hidden, last], dim=1)
            ids = torch.cat([ids, logits.argmax(-1)], dim=1)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_head_in_fp8_drafts_as_its_decoded_weights_do(family, make_rig, with_head, tmp_path):
    quantise, scheme = FORMATS["fp8"]
    scale_name = "scale" if family == "deepseek_v4" else "weight_scale_inv"
    folders = [shutil.copytree(with_head(family)[0], tmp_path / name) for name in "ab"]
    decoded = load_file(folders[0] / "model.safetensors")
    stored = dict(decoded)
    for name, weight in list(decoded.items()):
        is_in_head = name.startswith(("mtp.", "model.layers.3."))
        fits_blocks = weight.ndim == 2 and weight.shape[0] % 16 == weight.shape[1] % 64 == 0
        if is_in_head and fits_blocks and name.endswith(("_proj.weight", "wq_a.weight")):
            tensors, decoded[name] = quantise(weight)
            stored[name] = tensors["weight"]
            stored[name.removesuffix("weight") + scale_name] = tensors["weight_scale_inv"]
    for folder, tensors in zip(folders, (stored, decoded), strict=True):
        own = {name: each.contiguous().clone() for name, each in tensors.items()}
        save_file(own, folder / "model.safetensors")
    edit_config(folders[0], quantization_config=scheme)
    rigs = [make_rig(folder, speculative_config=MTP) for folder in folders]
    found, expected = (np.array(drafted(rig, tokens(30), max_tokens=6)[1]) for rig in rigs)
    assert "FP8" in rigs[0].loaded.spec.weights.bytes_by_form
    assert np.abs(found - expected).max() < 1e-3
    assert "FP8" not in make_rig(folders[0]).loaded.spec.weights.bytes_by_form


@pytest.mark.parametrize("family", [*KINDS, "kimi_k3", "nemotron_h"])
def test_output_is_that_of_plain_decoding(family, make_rig, with_head):
    """The plain server also shows that the checkpoint loads without its head."""
    folder, options = with_head(family)[0], {"kernels": "native", "kv_cache_dtype": "bfloat16"}
    rig = make_rig(folder, speculative_config=MTP, max_num_batched_tokens=40, **options)
    sent = trees.grow_tree(rig, random.Random(0), 8, replies=(4, 12))
    trees.assert_same_as_cold(sent, make_rig(folder, enable_prefix_caching=False, **options))
    assert rig.counters["drafted_tokens"]


@pytest.mark.parametrize("family", ["glm5", "step3p7"])
def test_drafts_after_a_fork_are_those_of_a_cold_run(family, make_rig, with_head):
    options = {"kernels": "native", "speculative_config": MTP}
    rig = make_rig(with_head(family)[0], **options)
    cold = make_rig(with_head(family)[0], enable_prefix_caching=False, **options)
    history = rig.run(tokens(60), max_tokens=12).history
    for position in (70, 65, 64, 63, 33):
        prompt = [*history[:position], 1, *tokens(4)]
        ticket, drafts = drafted(rig, prompt, max_tokens=6)
        assert ticket.cached == position
        assert drafts == drafted(cold, prompt, max_tokens=6)[1]


@pytest.mark.parametrize("family", ["glm5", "deepseek_v4", "step3p7"])
def test_drafts_after_a_restart_are_those_of_a_cold_run(family, make_rig, with_head, tmp_path):
    folder, options = with_head(family)[0], {"kernels": "native", "speculative_config": MTP}
    tiers = {"disk_dir": tmp_path, "window_offload": "store"}
    first = make_rig(folder, **options, **tiers)
    prompt = first.run(tokens(150), max_tokens=10).history + tokens(9)
    first.close()
    ticket, drafts = drafted(make_rig(folder, **options, **tiers), prompt)
    assert ticket.report["reused"] == {"disk": 159}
    assert ticket.report["moved_bytes"]["draft"]
    assert drafts == drafted(make_rig(folder, **options), prompt)[1]


@pytest.mark.slow
def test_two_ranks_give_the_drafts_of_one(make_rig, with_head):
    """Rank 0 must gather all four streams."""
    folder, options = with_head("deepseek_v4")[0], {"kernels": "native", "speculative_config": MTP}
    rigs = (make_rig(folder, tensor_parallel_size=size, **options) for size in (1, 2))
    one, two = (drafted(rig, tokens(50), max_tokens=6)[1] for rig in rigs)
    assert one == two


@pytest.mark.parametrize("name", ["deepseek_mtp", "glm4_moe_mtp", "step3p5_mtp", "kimi_k3_mtp"])
def test_vllms_names_for_the_method_are_accepted(name):
    assert read_speculation({"method": name}).method == "mtp"


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("deepseek_v3", r"saved without its MTP head.*layers\.3\."),
        ("deepseek_v4", r"saved without its MTP head.*mtp\.0\."),
        ("nemotron_h", "nemotron_h does not have"),
        ("minimax_m2", "minimax_m2 does not have"),
    ],
)
def test_a_checkpoint_without_a_head_is_refused(family, cause, make_rig):
    with pytest.raises(SetupError, match=cause):
        make_rig(family, speculative_config=MTP)


def test_a_gguf_file_is_refused(make_rig, tmp_path):
    write_llama(tmp_path / "model.gguf", lambda name: "F32")
    with pytest.raises(SetupError, match="not read from GGUF"):
        make_rig(tmp_path / "model.gguf", speculative_config=MTP)
