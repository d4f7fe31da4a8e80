"""Qwen3.5 and Qwen3-Next. Both are read in Qwen3.5's layout, which is nearer to the file's."""

import torch

from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.gguf.tensors import split_rows, with_columns, with_rows
from warmturn.model.settings import Settings

_DELTA_NAMES = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_NAMES = {
    **{theirs: f"linear_attn.{ours}" for theirs, ours in _DELTA_NAMES.items()},
    **{f"ffn_{each}_shexp": f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}


def qwen3_5(model: Conversion) -> Settings:
    """Newer files join some of a DeltaNet layer's inputs, one matrix below the other."""
    config = _config(model)
    heads = config["linear_num_value_heads"]
    values = model.get("ssm.inner_size")
    for joined, first, second, rows in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate", values),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads),
    ):
        for name, stored in model.named(f".{joined}.weight"):
            parts = split_rows(model.tensors.pop(name), stored.shape[0] - rows, rows)
            names = (name.replace(joined, first), name.replace(joined, second))
            model.tensors.update(zip(names, parts, strict=True))
    _rename(model)
    if heads != config["linear_num_key_heads"]:
        _regroup_value_heads(model, config)
    return config


def qwen3_next(model: Conversion) -> Settings:
    """Its joined inputs have each key head's rows together. Only older files have `ssm_in`."""
    config = _config(model)
    key_heads = config["linear_num_key_heads"]
    keys = config["linear_key_head_dim"]
    heads = config["linear_num_value_heads"] // key_heads
    values = heads * config["linear_value_head_dim"]
    for joined, first, second, counts in (
        ("ssm_in", "attn_qkv", "attn_gate", [keys, keys, values, values]),
        ("ssm_ba", "ssm_beta", "ssm_alpha", [heads, heads]),
    ):
        for name, stored in model.named(f".{joined}.weight"):
            by_head = torch.arange(stored.shape[0]).view(key_heads, -1)
            *leading, last = (rows.flatten() for rows in by_head.split(counts, 1))
            del model.tensors[name]
            model.tensors[name.replace(joined, first)] = with_rows(stored, torch.cat(leading))
            model.tensors[name.replace(joined, second)] = with_rows(stored, last)
    _rename(model)
    return config


def _config(model: Conversion) -> Settings:
    interval = model.get("full_attention_interval", 4)
    usual = [(layer + 1) % interval > 0 for layer in range(model.layers)]
    is_recurrent = model.by_layer("attention.recurrent_layers", usual)
    heads = model.get("ssm.time_step_rank")
    fields = model.partial_rope() | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent],
        "attention_bias": model.has_qkv_bias,
        "linear_conv_kernel_dim": model.get("ssm.conv_kernel"),
        "linear_num_key_heads": model.get("ssm.group_count"),
        "linear_key_head_dim": model.get("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": model.get("ssm.inner_size") // heads,
    }
    if model.architecture == "qwen35":
        return model.config("qwen3_5_text", **fields)
    return model.config(
        "qwen3_5_moe_text",
        intermediate_size=None,
        num_experts=model.get("expert_count"),
        num_experts_per_tok=model.get("expert_used_count"),
        moe_intermediate_size=model.inner_width("ffn_down_exps"),
        shared_expert_intermediate_size=model.inner_width("ffn_down_shexp"),
        norm_topk_prob=model.get("expert_weights_norm", True),
        **fields,
    )


def _rename(model: Conversion) -> None:
    model.split_qkv(gated=True)
    # A DeltaNet layer's own norm is the only one that does not add 1.
    model.unshift_norms(
        *(f"{each}_norm.weight" for each in ("attn", "attention", "_q", "_k", "output"))
    )
    model.rename(_NAMES)
    model.restore_decay_rates()
    model.reshape((-1, 1, model.get("ssm.conv_kernel")), "conv1d.weight")
    model.reshape((1, -1), "shared_expert_gate.weight")


def _regroup_value_heads(model: Conversion, config: Settings) -> None:
    """The file has the first value head of every key head, then the second of each, and so on."""
    key_heads = config["linear_num_key_heads"]
    dim = config["linear_value_head_dim"]
    heads = torch.arange(config["linear_num_value_heads"]).view(-1, key_heads).T.flatten()
    values = (heads[:, None] * dim + torch.arange(dim)).flatten()
    queries_and_keys = 2 * key_heads * config["linear_key_head_dim"]
    qkv = torch.cat([torch.arange(queries_and_keys), queries_and_keys + values])
    for order, endings in (
        (heads, ("in_proj_b.weight", "in_proj_a.weight", "A_log", "dt_bias")),
        (values, ("in_proj_z.weight",)),
        (qkv, ("in_proj_qkv.weight", "conv1d.weight")),
    ):
        for name, stored in model.named(*endings):
            model.tensors[name] = with_rows(stored, order)
    for name, stored in model.named("linear_attn.out_proj.weight"):
        model.tensors[name] = with_columns(stored, values)
