"""Tiny checkpoints with random weights, made by the real transformers classes where it has them."""

import copy
import json
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from tests.support.kimi_k3 import KimiK3, KimiK3Config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB, EOS, WINDOW = 256 + len(SPECIAL), 2, 40
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
DELTA = {
    "model_type": "qwen3_5_text",
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 24,
}
ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
GROUPED = ROUTED | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
}
# With few index heads many scores are 0, and transformers breaks those ties in no fixed way.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 24}
INDEXED = LATENT | INDEXER | {"q_lora_rank": 32}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
QWEN3_MOE = {
    "head_dim": 24,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 64,
}
K3_DELTA = {
    "kda_layers": [1, 3],
    "full_attn_layers": [2],
    "num_heads": 2,
    "head_dim": 32,
    "short_conv_kernel_size": 4,
    "use_full_rank_gate": True,
    "gate_lower_bound": -0.1,  # so that it forgets slowly
}
FAMILIES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 24},
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": WINDOW,
        "layer_types": [SLIDING, FULL, SLIDING],
    },
    "qwen3_5": DELTA | {"layer_types": [LINEAR, FULL, LINEAR]},
    "granite": {
        "model_type": "granitemoehybrid",
        "layer_types": [LINEAR, FULL, LINEAR],
        "num_local_experts": 0,
        "shared_intermediate_size": 80,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_n_groups": 2,
        "mamba_chunk_size": 32,
        "position_embedding_type": "nope",
        **MULTIPLIERS,
    },
    "all_three": DELTA | {"layer_types": [LINEAR, SLIDING, FULL], "sliding_window": WINDOW},
    "qwen3_5_moe": DELTA
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "layer_types": [LINEAR, FULL, LINEAR]},
    "qwen3_next": DELTA
    | EXPERTS
    | {"model_type": "qwen3_next", "layer_types": [LINEAR, FULL, LINEAR]},
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "intermediate_size": 96,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": WINDOW,
        "layer_types": [SLIDING, FULL, SLIDING],
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 5,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": WINDOW,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 30.0,
    },
    "kimi_linear": {
        "model_type": "kimi_linear",
        "layer_types": [LINEAR, FULL, LINEAR],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        **LATENT,
        "linear_num_heads": 2,
        "linear_head_dim": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
    },
    "kimi_k3": {
        "model_type": "kimi_k3",
        "linear_attn_config": K3_DELTA,
        **LATENT,
        "q_lora_rank": 32,
        "mla_use_output_gate": True,
        "attn_res_block_size": 2,
        "hidden_act": "situ",
        "activation_situ_beta": 1.5,
        "activation_situ_linear_beta": 2.5,
        "first_k_dense_replace": 1,
        "num_experts": 6,
        "num_experts_per_token": 2,
        "num_shared_experts": 2,
        "moe_intermediate_size": 40,
        "moe_renormalize": True,
        "routed_scaling_factor": 1.5,
        "routed_expert_hidden_size": 32,
        "latent_moe_use_norm": True,
        "rms_norm_eps": 1e-5,
    },
    "qwen3_moe": {"model_type": "qwen3_moe", "norm_topk_prob": True, **QWEN3_MOE},
    "qwen3_vl": {"model_type": "qwen3_vl_text", "head_dim": 24},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "phi3": {
        "model_type": "phi3",
        "original_max_position_embeddings": 64,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
        },
    },
    "lfm2": {"model_type": "lfm2", "layer_types": ["conv", FULL, "conv"], "block_multiple_of": 32},
    "glm4_moe": {
        "model_type": "glm4_moe",
        "head_dim": 24,
        "attention_bias": True,
        "use_qk_norm": True,
        "routed_scaling_factor": 1.5,
        **ROUTED,
    },
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        "q_lora_rank": 32,
        "first_k_dense_replace": 1,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        **LATENT,
        **GROUPED,
    },
    "glm5": {
        "model_type": "glm_moe_dsa",
        "first_k_dense_replace": 1,
        "indexer_types": ["full", "shared", "full"],
        **INDEXED,
        **ROUTED,
    },
    "deepseek_v4": {
        "model_type": "deepseek_v4",
        "layer_types": [CSA, SLIDING, HCA],
        "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],
        "compress_rates": {CSA: 4, HCA: 24},
        "sliding_window": WINDOW,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "rope_parameters": YARN,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "swiglu_limit": 1.5,
        "intermediate_size": 40,  # which is another name for the experts' width
        **ROUTED,
        **INDEXER,
        "index_topk": 8,
    },
    "minimax_m2": {
        "model_type": "minimax_m2",
        "head_dim": 24,
        "rotary_dim": 12,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
    },
    "nemotron_h": {
        "model_type": "nemotron_h",
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*ME",
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 24,
        **ROUTED,
    },
    "granite_moe": {
        "model_type": "granitemoeshared",
        "num_local_experts": 6,
        "shared_intermediate_size": 24,
        **MULTIPLIERS,
    },
    "step3p7": {
        "model_type": "step3p5",
        "head_dim": 16,
        "layer_types": [SLIDING, FULL, SLIDING],
        "sliding_window": WINDOW,
        "num_sliding_attention_heads": 6,
        "rope_theta": [1e4, 5e6, 1e4],
        "partial_rotary_factors": [1.0, 0.5, 1.0],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "share_expert_dim": 24,
        "moe_router_scaling_factor": 3.0,
        "swiglu_limits": [0.0, 0.0, 0.7],
        "swiglu_limits_shared": [0.9, 0.0, 0.5],
        **ROUTED,
    },
}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
# The vision model of each multimodal wrapper, beside its sizes.
VISION = {
    "qwen3_vl": _QWEN_VISION,
    "qwen3_vl_moe": _QWEN_VISION,
    "step3p7": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28},
    "kimi_k25": {"num_hidden_layers": 1, "num_attention_heads": 2},
    "mistral3": {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2},
}
# These text models have no class of their own that makes logits.
_WRAPPERS = {"qwen3_vl_text": "qwen3_vl", "qwen3_vl_moe_text": "qwen3_vl_moe", "step3p5": "step3p7"}
# These store their weights and their state just as some other family does.
_IN_ONE_DTYPE = (
    *("qwen3_moe", "qwen3_vl", "mistral", "mixtral", "phi3", "lfm2", "glm4_moe", "minimax_m2"),
    *("nemotron_h", "granite_moe", "step3p7", "kimi_k3"),
)
WITH_RECURRENT = ("qwen3_5", "granite", "all_three", "qwen3_5_moe", "qwen3_next", "kimi_linear")
# For tests that take seconds for each family. The three that `make test` runs have between them
# every class of state, two kinds of recurrent layer, and experts.
_QUICK_FAMILIES = ("all_three", "granite", "gpt_oss")
FAMILIES_MOSTLY_SLOW = [
    pytest.param(name, marks=() if name in _QUICK_FAMILIES else pytest.mark.slow)
    for name in FAMILIES
]


def in_dtypes(usual, *others, mostly_slow=False):
    """Every family in the usual dtype, and those that could differ in the others too."""
    return [
        pytest.param(name, dtype, marks=family.marks if mostly_slow else ())
        for name, family in zip(FAMILIES, FAMILIES_MOSTLY_SLOW, strict=True)
        for dtype in (usual, *(() if name in _IN_ONE_DTYPE else others))
    ]


def make_config(family, wrapper=None, **overrides):
    settings = copy.deepcopy(COMMON | FAMILIES[family] | overrides)
    if settings["model_type"] == KimiK3Config.model_type:
        return KimiK3Config(**settings)
    if wrapper := wrapper or _WRAPPERS.get(settings["model_type"]):
        vision = {"hidden_size": 16, "intermediate_size": 16} | VISION[wrapper]
        return AutoConfig.for_model(
            wrapper, text_config=settings, vision_config=vision, tie_word_embeddings=False
        )
    return AutoConfig.for_model(**settings)


def _auto_class(config):
    if config.model_type == KimiK3Config.model_type:
        return KimiK3
    return AutoModelForImageTextToText if config.model_type in VISION else AutoModelForCausalLM


def load(folder, kind=None):
    """The oracle: the folder's model, as transformers reads it into float32."""
    if json.loads(Path(folder, "config.json").read_text())["model_type"] == KimiK3Config.model_type:
        return KimiK3.from_pretrained(folder)
    kind = kind or _auto_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32)


def randomise(model):
    """Every weight matters, and recurrent layers forget slowly, so that wrong state shows."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-7, 0, weight.numel()).view_as(weight))
            elif name.endswith("dt_bias"):
                weight.fill_(-2)
            elif weight.ndim == 1:
                weight.add_(0.2 * noise)
            else:
                weight.copy_(noise * weight.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
                buffer.add_(0.2 * torch.randn(buffer.shape, generator=generator))
            elif name.endswith("tid2eid"):
                buffer.random_(model.config.n_routed_experts, generator=generator)
    return model.eval()


def make_model(family, **overrides):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for the vectors that start random, such as attention sinks
        config = make_config(family, **overrides)
        return randomise(_auto_class(config).from_config(config))


def save_tokenizer(folder, template=CHATML):
    """One token for each byte."""
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIAL[EOS])
    fast.chat_template = template
    fast.save_pretrained(folder)


def letters_only():
    """A logit bias under which a reply comes back from text as the same tokens."""
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    return {pieces.index(letter): 100 for letter in "abcdefghijklmnopqrstuvwxyz"}


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def oracle_logprobs(model, ids):
    """Each token's log-probability after those before it, from transformers in float32."""
    inputs, config, mask = torch.tensor([ids]), model.config, None
    if config.model_type == "qwen3_5_text" and SLIDING in config.layer_types:
        # transformers has the layers for this stack, but builds no mask for it.
        age = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
        seen = (age >= 0)[None, None]
        mask = {FULL: seen, SLIDING: seen & (age < config.sliding_window), LINEAR: None}
    with torch.no_grad():
        logits = model(inputs, attention_mask=mask, use_cache=False).logits[0]
    return logits[:-1].log_softmax(-1)[torch.arange(len(ids) - 1), inputs[0, 1:]].numpy()
