"""Dtypes, tensor parallelism, vLLM's block and the replay, on shapes that are easy to multiply."""

import pytest

from warmturn.cache.layout import Layout
from warmturn.errors import SetupError

BASE = {"num_hidden_layers": 4, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 10}
LLAMA = BASE | {"model_type": "llama"}
WINDOWED = BASE | {"model_type": "gpt_oss", "sliding_window": 100}
DELTA = BASE | {
    "model_type": "qwen3_5_text",
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "mamba_ssm_dtype": "float32",
}
DELTA_CONV, DELTA_SSM = (2 * 8 * 32 + 16 * 64) * 3, 16 * 64 * 32
MAMBA = BASE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*",
    "mamba_num_heads": 8,
    "mamba_head_dim": 4,
    "ssm_state_size": 10,
    "n_groups": 2,
}
LATENT = BASE | {"model_type": "deepseek_v3", "kv_lora_rank": 40, "qk_rope_head_dim": 10}
INDEXED = LATENT | {"model_type": "glm_moe_dsa", "index_head_dim": 5}
KIMI = LATENT | {
    "model_type": "kimi_linear",
    "linear_attn_config": {
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4],
        "num_heads": 4,
        "head_dim": 32,
    },
}
V4 = BASE | {"model_type": "deepseek_v4", "num_key_value_heads": 1, "head_dim": 64}


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        *[("auto", 2), ("bfloat16", 2), ("float16", 2), ("float32", 4)],
        *[("fp8", 1), ("fp8_e4m3", 1), ("fp8_e5m2", 1)],
    ],
)
def test_the_dtype_scales_kv_and_leaves_recurrent_state_alone(dtype, width, size):
    assert size(WINDOWED, dtype).layout == Layout(160 * width, 160 * width, 100)
    recurrent_bytes = 3 * (2 * DELTA_CONV + 4 * DELTA_SSM)
    assert size(DELTA, dtype).layout == Layout(80 * width, recurrent_bytes=recurrent_bytes)


def test_ssm_state_takes_the_dtype_that_the_config_names(size):
    layout = size(DELTA | {"mamba_ssm_dtype": "float16"}).layout
    assert layout.recurrent_bytes == 3 * 2 * (DELTA_CONV + DELTA_SSM)


@pytest.mark.parametrize(("ranks", "copies"), [(1, 1), (2, 1), (4, 1), (8, 2), (24, 6)])
def test_kv_heads_are_copied_once_ranks_outnumber_them(ranks, copies, size):
    sizing = size(WINDOWED, tensor_parallel_size=ranks)
    assert sizing.layout == Layout(320 * copies, 320 * copies, 100)
    assert len(sizing.notes) == (copies > 1)


@pytest.mark.parametrize(("fields", "values"), [(LATENT, 50), (INDEXED, 55)])
def test_latents_and_indexer_keys_are_on_every_rank(fields, values, size):
    assert size(fields, tensor_parallel_size=3).layout == Layout(3 * 4 * 2 * values)


def test_all_of_deepseek_v4s_state_is_on_every_rank(size):
    one, four = (size(V4, tensor_parallel_size=ranks).layout for ranks in (1, 4))
    sizes = (one.full_bytes_per_token, one.window_bytes_per_token, one.recurrent_bytes)
    assert four == Layout(4 * sizes[0], 4 * sizes[1], 128, 4 * sizes[2])


@pytest.mark.parametrize("fields", [DELTA, MAMBA, KIMI])
def test_recurrent_state_is_sharded(fields, size):
    one, two = (size(fields, tensor_parallel_size=ranks).layout for ranks in (1, 2))
    assert one.recurrent_bytes == two.recurrent_bytes > 0


def test_a_lone_mamba_group_is_on_every_rank(size):
    layout = size(MAMBA | {"n_groups": 1}, tensor_parallel_size=4).layout
    assert layout.recurrent_bytes == 2 * 3 * (32 + 4 * 2 * 10) + 4 * 32 * 10


@pytest.mark.parametrize(
    ("fields", "ranks", "named"),
    [
        (LLAMA, 5, "num_attention_heads=24"),
        (LLAMA, 3, "num_key_value_heads=4"),
        (LLAMA, 6, "num_key_value_heads=4"),
        (LATENT, 16, "num_attention_heads=24"),
        (DELTA, 12, "linear_num_key_heads=8"),
        (MAMBA, 4, "n_groups=2"),
        (KIMI, 8, "num_heads=4"),
        (V4, 12, "o_groups=8"),
    ],
)
def test_a_size_that_cannot_be_sharded_is_refused(fields, ranks, named, size):
    with pytest.raises(SetupError, match=f"size of {ranks} cannot shard {named}"):
        size(fields, tensor_parallel_size=ranks)


@pytest.mark.parametrize(
    ("fields", "dtype", "ranks", "tokens"),
    [
        (WINDOWED, "auto", 1, 64),
        (INDEXED, "fp8", 2, 64),
        (V4, "auto", 1, 256),
        (DELTA, "auto", 1, 896),  # 140,288 bytes of state, over 160 a token, are 877 tokens
        (DELTA, "fp8", 1, 1792),
        (DELTA, "auto", 4, 896),
        (DELTA, "auto", 8, 448),  # the state halves again, but the one KV head cannot
        (DELTA | {"mamba_ssm_dtype": None}, "auto", 1, 512),  # 74,752 bytes
        (DELTA | {"layer_types": ["linear_attention"] * 4}, "auto", 1, 64),
        (KIMI, "auto", 1, 256),  # 187 tokens, rounded to 128s
    ],
)
def test_vllms_block_holds_one_layers_recurrent_state(fields, dtype, ranks, tokens, size):
    assert size(fields, dtype, ranks).vllm_block_tokens == tokens


def test_a_note_says_when_vllm_would_keep_smaller_state(size):
    assert size(DELTA).notes == ()
    (note,) = size(DELTA | {"mamba_ssm_dtype": None}).notes
    assert "16 bits" in note


def test_windows_are_rebuilt_only_where_that_is_exact(size):
    types = ["linear_attention", "sliding_attention"] * 2
    assert size(WINDOWED).replay_tokens == 2 * 99
    assert size(LLAMA).replay_tokens is None
    assert size(V4).replay_tokens is None
    assert size(DELTA | {"layer_types": types, "sliding_window": 9}).replay_tokens is None


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        (None, 1000),
        ({"rope_type": "llama3", "factor": 8}, 1000),
        ({"type": "yarn", "factor": 4.0}, 4000),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 500}, 2000),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 100}, 1000),
    ],
)
def test_yarn_extends_the_context(rope, positions, size):
    fields = LLAMA | {"max_position_embeddings": 1000, "rope_scaling": rope}
    assert size(fields).max_positions == positions


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "rwkv"}, "model_type='rwkv' cannot be sized"),
        (BASE, "has no model_type"),
        ({"model_type": "mistral3", "text_config": {"model_type": "jamba"}}, "'jamba'"),
        ({"model_type": "llama"}, "has no num_hidden_layers"),
        (LLAMA | {"head_dim": None}, "has no hidden_size"),
        (LLAMA | {"num_hidden_layers": "4.5"}, "num_hidden_layers=4.5 must be a whole number"),
        (LLAMA | {"num_key_value_heads": 5}, "num_key_value_heads=5 must divide"),
        (LLAMA | {"sliding_window": 8}, "sliding_window=8 is not supported in llama"),
        (LLAMA | {"attention_chunk_size": 8}, "attention_chunk_size"),
        (LLAMA | {"is_causal": False}, "is_causal"),
        (LATENT | {"index_topk": 8}, "index_topk"),
        (KIMI | {"dsa_config": {"index_head_dim": 8}}, "dsa_config"),
        (KIMI | {"num_hidden_layers": 5}, "must name each layer once"),
        (WINDOWED | {"sliding_window": None}, "has no sliding_window"),
        (WINDOWED | {"layer_types": ["chunked_attention"] * 4}, "type 'chunked_attention'"),
        (WINDOWED | {"layer_types": ["full_attention"] * 3}, "3 layer_types for 4 layers"),
        (BASE | {"model_type": "qwen3", "layer_types": ["sliding_attention"] * 4}, "use_sliding"),
        (BASE | {"model_type": "gemma4", "use_bidirectional_attention": "all"}, "bidirectional"),
        (BASE | {"model_type": "gemma4", "per_layer_config": {"1": {"skip": 1}}}, "'skip'"),
        (BASE | {"model_type": "gemma4", "per_layer_config": {"4": {}}}, "no layer with '4'"),
        (MAMBA | {"hybrid_override_pattern": "MX"}, "unknown entry 'X'"),
        (MAMBA | {"hybrid_override_pattern": "E-"}, "no layer keeps any state"),
        (MAMBA | {"mamba_ssm_cache_dtype": "int8"}, "mamba_ssm_cache_dtype='int8'"),
        (V4 | {"compress_ratios": [0, 4, 16, 4]}, "unknown entry 16"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(fields, named, size):
    with pytest.raises(SetupError, match=named):
        size(fields)


def test_bad_options_are_refused(size):
    with pytest.raises(SetupError, match="'int4' is not one of auto, bfloat16"):
        size(LLAMA, "int4")
    with pytest.raises(SetupError, match="1 or more, not 0"):
        size(LLAMA, tensor_parallel_size=0)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("kimi_k25", LATENT | {"model_type": "kimi_k2"}),
        ("qwen3_5", DELTA | {"model_type": None}),
    ],
)
def test_a_multimodal_config_is_sized_by_its_text_model(outer, inner, size):
    wrapped = size({"model_type": outer, "text_config": inner, "num_hidden_layers": 99})
    assert wrapped.model_type == outer
    assert wrapped.layout == size(inner | {"model_type": inner["model_type"] or outer}).layout


def test_kimi_k3_differs_from_its_text_model_only_in_wider_conv_state(size):
    wrapped, alone = size({"model_type": "kimi_k3", "text_config": KIMI}), size(KIMI)
    assert wrapped.layout.full_bytes_per_token == alone.layout.full_bytes_per_token
    assert wrapped.layout.recurrent_bytes > alone.layout.recurrent_bytes
    assert wrapped.vllm_block_tokens == alone.vllm_block_tokens
