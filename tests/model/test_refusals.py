import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.rig import tokens
from warmturn import LLM, SetupError
from warmturn.model import hub as hub_module

LONGROPE = {
    "short_factor": [1.0] * 7,
    "long_factor": [2.0] * 7,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def copy_of(folder_of, tmp_path):
    def copy_of(family, file="config.json", **fields):
        path = shutil.copytree(folder_of(family), tmp_path / "model") / file
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
        return path.parent

    return copy_of


@pytest.fixture
def hub(monkeypatch):
    """Serves a folder in place of the hub, and lists the files that were asked for."""

    def hub(folder):
        asked = []
        monkeypatch.setattr(
            hub_module,
            "snapshot_download",
            lambda _, allow_patterns, **__: asked.extend(allow_patterns) or folder,
        )
        monkeypatch.setattr(hub_module, "hf_hub_download", lambda _, name, **__: folder / name)
        names = [each.name for each in folder.iterdir()]
        monkeypatch.setattr(hub_module.Repository, "list_files", lambda _: names)
        return asked

    return hub


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("llama", {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("llama", {"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "GEMV"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits=3"),
        ("llama", {"quantization_config": {"quant_algo": "INT4_AWQ"}}, "INT4_AWQ"),
        ("llama", {"quantization_config": "int4"}, "not valid"),
        ("llama", {"quantization": {"bits": 4}}, "quantization"),
        ("llama", {"architectures": ["BitnetForCausalLM"]}, "Bitnet"),
        ("llama", {"rope_parameters": {"rope_theta": 1e4, "attn_factor": 2}}, "attn_factor"),
        ("llama", {"rope_parameters": {"rope_theta": None}}, "not valid"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("llama", {"dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "longrope", **LONGROPE}}, "longrope"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3_5", {"model_type": "qwen2_moe"}, "qwen2_moe"),
        ("qwen3_next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3_next", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": 5}}, "gate_lower_bound"),
        ("kimi_linear", {"linear_attn_config": {"use_short_conv": False}}, "use_short_conv"),
        ("kimi_linear", {"attn_res_block_size": 0}, "attn_res_block_size"),
        ("kimi_linear", {"hidden_act": "situ", "activation_situ_beta": -1}, "situ_beta"),
        ("kimi_k3", {"text_config": {"model_type": "llama"}}, "text_config"),
        ("deepseek_v4", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v4", {"hc_mult": 17}, "hc_mult=17"),
        ("deepseek_v4", {"o_groups": 3}, "o_groups=3"),
        ("deepseek_v4", {"compress_rates": {}}, "compress_rates"),
        ("deepseek_v4", {"rope_scaling": {"type": "yarn", "factor": 2}}, "under compress or main"),
        (
            "deepseek_v3",
            {"model_type": "deepseek_v32", "architectures": None, "index_topk_freq": 4},
            "index_topk_freq=4",
        ),
        ("glm5", {"indexer_types": ["shared", "full", "full"]}, "no indexer to share"),
        ("glm5", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("glm5", {"index_n_heads": 200}, "index_n_heads=200"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("all_three", {"sliding_window": None}, "sliding_window"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size"),
        ("mixtral", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 5}, "n_group=5"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group=1"),
        ("minimax_m2", {"attn_type_list": [0, 1, 1]}, "attn_type_list"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("step3p7", {"text_config": {"rope_theta": [1e4, 1e5]}}, "rope_theta"),
        ("granite", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("llama", {"file": "generation_config.json", "suppress_tokens": [999]}, "suppress_tokens"),
        ("llama", {"file": "generation_config.json", "top_p": 7}, "top_p"),
        ("llama", {"vocab_size": 10**12}, "does not fit in memory"),
    ],
)
def test_refused_by_name_before_weights_are_downloaded(family, fields, named, copy_of, hub):
    asked = hub(copy_of(family, **fields))
    with pytest.raises(SetupError, match=named):
        LLM("some/model")
    assert "config.json" in asked
    assert not [name for name in asked if name.endswith(".safetensors")]


def test_adapter_on_the_hub_is_fetched_so_that_it_can_be_refused(copy_of, hub):
    asked = hub(copy_of("llama"))
    LLM("some/model", device_cache="1MiB").close()
    assert "adapter_config.json" in asked


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        ("model.norm.weight", None, "lack norm.weight"),
        ("model.norm.weight", torch.ones(3), r"model.norm.weight is \(3,\)"),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "I8"),
        ("model.layers.0.self_attn.sinks", torch.ones(4), "sinks"),
    ],
)
def test_weights_that_do_not_match_the_config(name, tensor, named, copy_of):
    path = copy_of("llama") / "model.safetensors"
    stored = load_file(path) | {name: tensor}
    save_file({key: value.clone() for key, value in stored.items() if value is not None}, path)
    with pytest.raises(SetupError, match=named):
        LLM(path.parent)


@pytest.mark.parametrize("damage", ["missing", "truncated"])
@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_damaged_file(file, damage, copy_of):
    path = copy_of("llama") / file
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(SetupError, match=path.stem):
        LLM(path.parent)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"device_cache": "1KiB"}, "needs at least"),
        ({"device_cache": "900TiB"}, "does not fit in memory"),
        ({"quantization": "awq"}, "int8 or int4"),
        ({"max_model_len": 5000}, "max_position_embeddings"),
        ({"kernels": "native", "device": "cuda"}, "only on --device cpu"),
        ({"chat_template": "{% if"}, "chat-template"),
        ({"chat_template": "no-such-file.jinja"}, "chat-template"),
    ],
)
def test_option_that_cannot_be_met(options, named, folder_of):
    with pytest.raises(SetupError, match=named):
        LLM(folder_of("llama"), **options)


def test_yarn_extends_the_context(copy_of, make_rig):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    rig = make_rig(copy_of("qwen3", rope_parameters=yarn | {"rope_theta": 1e4}))
    assert rig.loaded.limits.context == 16384


def test_generation_config_gives_defaults_and_ends_of_text(copy_of, make_rig):
    greedy = make_rig("qwen2").run(tokens(9), max_tokens=6).reply
    fields = {"eos_token_id": [1000, greedy[3]], "do_sample": True, "temperature": 5.0, "top_k": 1}
    rig = make_rig(copy_of("qwen2", "generation_config.json", **fields))
    ticket = rig.run(tokens(9), max_tokens=6, temperature=None, ignore_eos=False)
    assert ticket.reply == greedy[: greedy.index(greedy[3]) + 1]
    assert ticket.output.finish_reason == "stop"
