"""Models that llama.cpp's own converter has written, and its published vocabularies."""

import json
import subprocess
import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support import llama_cpp_convert, models
from tests.support.gguf_files import dequantised, write_llama
from tests.support.models import FULL, SLIDING
from tests.support.rig import tokens
from warmturn.chat.tokenizer import Tokenizer
from warmturn.errors import SetupError
from warmturn.model.checkpoint import open_source
from warmturn.model.gguf.architectures import ARCHITECTURES
from warmturn.model.gguf.header import GgufFile, read_header
from warmturn.model.gguf.tokenizer import tokenizer_files

ORIGINAL = {"rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
FUSED = ("--fuse-qkv", "--fuse-gate-up-exps")
# A matrix is quantised only if its rows are whole blocks of 32.
WIDE = {"moe_intermediate_size": 32, "intermediate_size": 96}
LATENT = WIDE | {"kv_lora_rank": 32, "qk_nope_head_dim": 32}
DELTA = {"mtp_num_hidden_layers": 1, "linear_num_value_heads": 6, "partial_rotary_factor": 0.5}
STEP = {
    "layer_types": [FULL, SLIDING, SLIDING],
    "rope_theta": [5e6, 2e4, 2e4],
    "partial_rotary_factors": [0.5, 1.0, 1.0],
}


def transposed_experts(name, tensor):
    """As Qwen3-VL was published."""
    return name, tensor.mT.contiguous() if ".mlp.experts." in name else tensor


def dense_first_layer(name, tensor):
    """As Kimi Linear was published. Transformers saves its dense MLP under the experts' name."""
    return name.replace(".0.block_sparse_moe.", ".0.mlp."), tensor


class Case(NamedTuple):
    """A family of `models` with changes to its config, and how `llama_cpp_convert` converts it."""

    architecture: str
    family: str
    changes: dict | None = None
    published: dict | None = None
    options: tuple[str, ...] = ()
    publish_tensor: Callable | None = None


CASES = {
    "llama": Case("llama", "llama"),
    "llama with biases and its rope, fused": Case(
        "llama",
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
        options=FUSED,
    ),
    "smollm3": Case("smollm3", "llama", {"model_type": "smollm3", "num_hidden_layers": 4}),
    "qwen2": Case("qwen2", "qwen2"),
    "qwen3 with yarn": Case(
        "qwen3", "qwen3", {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}}
    ),
    "qwen3_moe": Case("qwen3moe", "qwen3_moe"),
    "mixtral": Case("llama", "mixtral", {"sliding_window": None}),
    "qwen3_vl": Case("qwen3vl", "qwen3_vl"),
    "qwen3_vl_moe": Case(
        "qwen3vlmoe",
        "qwen3_moe",
        {"model_type": "qwen3_vl_moe_text"},
        publish_tensor=transposed_experts,
    ),
    "qwen3_5": Case("qwen35", "qwen3_5", DELTA),
    "qwen3_5_moe": Case("qwen35moe", "qwen3_5_moe", DELTA | WIDE),
    "qwen3_5_moe, fused": Case("qwen35moe", "qwen3_5_moe", DELTA | WIDE, options=FUSED),
    "qwen3_next": Case("qwen3next", "qwen3_next", DELTA),
    "gpt_oss": Case("gpt-oss", "gpt_oss"),
    "gemma3": Case(
        "gemma3",
        "gemma3",
        {
            "num_hidden_layers": 6,
            "layer_types": None,
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                SLIDING: {"rope_type": "default", "rope_theta": 2e4},
            },
        },
    ),
    "gemma3 with the 62 layers of 27B": Case(
        "gemma3",
        "gemma3",
        {"num_hidden_layers": 62, "layer_types": None, "query_pre_attn_scalar": 16},
    ),
    "gemma4": Case("gemma4", "gemma4"),
    "gemma4 with experts": Case(
        "gemma4",
        "gemma4",
        {
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            **WIDE,
        },
    ),
    "glm4_moe": Case("glm4moe", "glm4_moe", WIDE, {"num_nextn_predict_layers": 1}),
    "deepseek_v3": Case(
        "deepseek2",
        "deepseek_v3",
        LATENT | {"rope_parameters": models.YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
        {"scoring_func": "sigmoid"},
    ),
    "glm4_moe_lite": Case(
        "deepseek2",
        "deepseek_v3",
        {"model_type": "glm4_moe_lite", "rope_parameters": None, "q_lora_rank": None},
    ),
    "kimi_linear": Case(
        "kimi-linear",
        "kimi_linear",
        LATENT | {"linear_num_heads": 4},
        {
            "linear_attn_config": {
                "full_attn_layers": [2],
                "short_conv_kernel_size": 4,
                "head_dim": 32,
            },
            "num_shared_experts": 1,
            "first_k_dense_replace": 1,
            "moe_router_activation_func": "sigmoid",
        },
        publish_tensor=dense_first_layer,
    ),
    "ministral3": Case(
        "mistral3",
        "llama",
        {
            "model_type": "ministral3",
            "head_dim": 16,
            "rope_parameters": models.YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.8, "llama_4_scaling_beta": 0.3},
        },
    ),
    "mistral3": Case("mistral3", "mistral", {"wrapper": "mistral3", "sliding_window": None}),
    "phi3 with longrope": Case("phi3", "phi3"),
    "phi3 with a window": Case("phi3", "llama", {"model_type": "phi3", "sliding_window": 40}),
    "granite": Case("granite", "llama", {"model_type": "granite", **models.MULTIPLIERS}),
    "granite_moe": Case("granitemoe", "granite_moe", {"intermediate_size": 32}),
    "granite_hybrid": Case(
        "granitehybrid", "granite", published={"layer_types": ["mamba", "attention", "mamba"]}
    ),
    "granite_hybrid with experts": Case(
        "granitehybrid",
        "granite",
        {"num_local_experts": 4},
        {"layer_types": ["mamba", "attention", "mamba"]},
    ),
    "granite_hybrid with only attention": Case(
        "granite",
        "granite",
        {"layer_types": [FULL] * 3, "position_embedding_type": "rope"},
        {"layer_types": ["attention"] * 3, "num_experts_per_tok": 0},
    ),
    "nemotron_h": Case(
        "nemotron_h",
        "nemotron_h",
        {"hybrid_override_pattern": "M-*M-", "head_dim": 24},
        {"hybrid_override_pattern": "M-*M-", "num_experts_per_tok": None},
    ),
    "nemotron_h with experts": Case(
        "nemotron_h_moe",
        "nemotron_h",
        {"hybrid_override_pattern": "ME*ME", "routed_scaling_factor": 2.5, **models.GROUPED},
    ),
    "lfm2": Case("lfm2", "lfm2"),
    "lfm2_moe": Case(
        "lfm2moe",
        "lfm2",
        {"model_type": "lfm2_moe", "num_dense_layers": 1, "num_experts": 6, **WIDE},
    ),
    "minimax_m2": Case("minimax-m2", "minimax_m2"),
    "step3p7": Case(
        "step35",
        "step3p7",
        STEP | {"rope_scaling": LLAMA3 | {"rope_theta": 5e6}},
        STEP
        | {
            "num_attention_groups": 2,
            "attention_other_setting": {"num_attention_heads": 6},
            "moe_num_experts": 6,
            "moe_top_k": 2,
            "moe_layers_enum": "1,2",
            "norm_expert_weight": True,
        },
    ),
}


@pytest.fixture(scope="module")
def tree(request):
    if not (found := request.config.getoption("--llama-cpp")):
        pytest.skip("this needs llama.cpp's source: give --llama-cpp")
    return Path(found)


@pytest.fixture(scope="module")
def converted(request, tree, tmp_path_factory):
    """The folder of each selected case, with its f32.gguf and its q8_0.gguf."""
    chosen = [getattr(item, "callspec", None) for item in request.session.items]
    names = {spec.params["gguf_case"] for spec in chosen if spec and "gguf_case" in spec.params}
    folders = {}
    for name in sorted(names):
        case = CASES[name]
        model = models.make_model(case.family, **(case.changes or {}))
        folders[name] = models.save(model, tmp_path_factory.mktemp(case.family))
        conversion = {"published": case.published, "options": case.options}
        (folders[name] / "conversion.json").write_text(json.dumps(conversion))
        if case.publish_tensor:
            file = folders[name] / "model.safetensors"
            tensors = dict(case.publish_tensor(*item) for item in load_file(file).items())
            save_file({key: each.clone() for key, each in tensors.items()}, file, {"format": "pt"})
    command = [sys.executable, llama_cpp_convert.__file__, tree, *folders.values()]
    subprocess.run(command, check=True, capture_output=True)
    return folders


def scores(rig):
    ticket = rig.run(tokens(150), max_tokens=0, score_prompt=True)
    return np.array([score.logprob for score in ticket.output.prompt_scores])


def metadata_of(path):
    return read_header(GgufFile(path.name, path.stat().st_size, lambda: path.open("rb")))[0]


def rewritten(path, to, keys, tensors):
    """Writes a float32 file again, with changes to its architecture's keys and to its tensors.
    None removes one. A quantised tensor is given as its bytes and its type."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(to, architecture)
    for key, field in reader.fields.items():
        value = keys.get(key.removeprefix(f"{architecture}."), field.contents())
        if value not in (None, []) and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, value, *field.types[:2])
    for name, tensor in ({each.name: each.data for each in reader.tensors} | tensors).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return to


def test_every_architecture_has_a_case():
    assert {case.architecture for case in CASES.values()} == ARCHITECTURES.keys()


@pytest.mark.parametrize("gguf_case", CASES)
def test_a_converted_model_matches_its_original(gguf_case, converted, make_rig):
    folder = converted[gguf_case]
    for error in folder.glob("*.error"):
        pytest.fail(error.read_text())
    assert metadata_of(folder / "f32.gguf")["general.architecture"] == CASES[gguf_case].architecture
    oracle = models.load(folder)
    original = models.oracle_logprobs(oracle, tokens(150))
    assert abs(scores(make_rig(folder / "f32.gguf")) - original).max() < 1e-3
    # Quantised rows and columns are rearranged in another way than floats are.
    quantised, options = folder / "q8_0.gguf", {"kv_cache_dtype": "float32"}
    expected = scores(make_rig(dequantised(quantised, folder / "decoded.gguf"), **options))
    assert abs(scores(make_rig(quantised, kernels="reference", **options)) - expected).max() < 1e-3
    # The native kernels round activations to a byte, which costs about what it does for weights.
    rounding = np.median(abs(expected - original))
    assert np.median(abs(scores(make_rig(quantised, **options)) - expected)) < 3 * rounding


@pytest.mark.parametrize("gguf_case", ["deepseek_v3"])
def test_an_older_file_has_the_latent_expansion_whole(gguf_case, converted, make_rig):
    folder = converted[gguf_case]
    original = load_file(folder / "model.safetensors")
    tensors = {}
    for layer in range(3):
        whole = original[f"model.layers.{layer}.self_attn.kv_b_proj.weight"].numpy()
        own = {"attn_kv_b": whole, "attn_k_b": None, "attn_v_b": None}
        tensors |= {f"blk.{layer}.{name}.weight": each for name, each in own.items()}
    sizes = {"head_count_kv": 4, "key_length": 40, "value_length": 20}
    sizes |= {"key_length_mla": None, "value_length_mla": None}
    keys = {f"attention.{key}": value for key, value in sizes.items()}
    older = rewritten(folder / "f32.gguf", folder / "older.gguf", keys, tensors)
    assert abs(scores(make_rig(older)) - scores(make_rig(folder / "f32.gguf"))).max() < 1e-3


@pytest.mark.parametrize("gguf_case", ["qwen3_next"])
def test_an_older_file_has_the_inputs_of_deltanet_joined(gguf_case, converted, make_rig):
    folder = converted[gguf_case]
    original = load_file(folder / "model.safetensors")
    tensors = {}
    for layer in (0, 2):
        joined = original[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"].numpy()
        own = {"ssm_in": joined, "attn_qkv": None, "attn_gate": None}
        tensors |= {f"blk.{layer}.{name}.weight": each for name, each in own.items()}
    keys = {"attention.recurrent_layers": None, "full_attention_interval": 2}
    older = rewritten(folder / "f32.gguf", folder / "older.gguf", keys, tensors)
    assert abs(scores(make_rig(older)) - scores(make_rig(folder / "f32.gguf"))).max() < 1e-3


@pytest.mark.parametrize("gguf_case", ["gpt_oss"])
def test_gpt_oss_is_served_as_published_with_experts_in_mxfp4(gguf_case, converted, make_rig):
    folder = converted[gguf_case]
    mxfp4 = gguf.GGMLQuantizationType.MXFP4
    experts = {
        tensor.name: (gguf.quantize(tensor.data, mxfp4), mxfp4)
        for tensor in gguf.GGUFReader(folder / "f32.gguf").tensors
        if tensor.name.endswith("_exps.weight")
    }
    decoded = {name: gguf.dequantize(*each) for name, each in experts.items()}
    expected = scores(make_rig(rewritten(folder / "f32.gguf", folder / "floats.gguf", {}, decoded)))
    keys = {"rope.scaling.yarn_truncate": None}
    packed = rewritten(folder / "f32.gguf", folder / "mxfp4.gguf", keys, experts)
    options = {"kv_cache_dtype": "float32"}
    assert abs(scores(make_rig(packed, kernels="reference", **options)) - expected).max() < 1e-3
    assert np.median(abs(scores(make_rig(packed, **options)) - expected)) < 0.05


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.scale", 0.5),
        ("llama.attention.sliding_window", 64),
        ("llama.rope.dimension_count", 32),
        ("llama.rope.scaling.attn_factor", 1.2),
        ("prism.hadamard.version", 1),
    ],
)
def test_a_key_that_would_change_the_result_is_refused_by_name(key, value, tmp_path):
    path = write_llama(tmp_path / "model.gguf", lambda name: "F32", {key: value})
    with pytest.raises(SetupError, match=key):
        open_source(str(path))


@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "refact"]
)
def test_a_published_vocabulary_gives_the_ids_of_its_original_tokenizer(name, tree):
    """llama.cpp keeps what each original gave for some hard texts."""
    path = tree / f"models/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(tokenizer_files(metadata_of(path)))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().split("\n")
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=False):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # Transformers' tokenizer composes accents, and these ids are without that.
        ids = list(map(int, line.split()))
        assert tokenizer.encode(text, False) == ids
        assert tokenizer.decode(ids) == text
