"""Tiny checkpoints with random weights, made by the real transformers classes."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB, EOS, WINDOW = 256 + len(SPECIAL), 2, 40
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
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
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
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
        "num_key_value_heads": 4,
        "kv_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 20,
        "linear_num_heads": 2,
        "linear_head_dim": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
    },
}
WITH_RECURRENT = ("qwen3_5", "granite", "all_three", "qwen3_5_moe", "qwen3_next", "kimi_linear")
# For tests that take seconds for each family. The three that `make test` runs have between them
# every class of state, two kinds of recurrent layer, and experts.
_QUICK_FAMILIES = ("all_three", "granite", "gpt_oss")
FAMILIES_MOSTLY_SLOW = [
    pytest.param(name, marks=() if name in _QUICK_FAMILIES else pytest.mark.slow)
    for name in FAMILIES
]


def make_config(family, **overrides):
    return AutoConfig.for_model(**(COMMON | FAMILIES[family] | overrides))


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
            if name.endswith(("layer_scalar", "e_score_correction_bias")):
                buffer.add_(0.2 * torch.randn(buffer.shape, generator=generator))
    return model.eval()


def make_model(family, **overrides):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for the vectors that start random, such as attention sinks
        return randomise(AutoModelForCausalLM.from_config(make_config(family, **overrides)))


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
