"""Nemotron-H: each layer is only one of Mamba-2, attention without positions, an MLP or experts."""

import math
from functools import partial

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation, Gate
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder, Names, Norms
from warmturn.model.experts import ExpertLatent, Experts
from warmturn.model.families import deepseek
from warmturn.model.mamba import Mamba2
from warmturn.model.mtp import Fusion, with_head
from warmturn.model.parts import Block, Mlp, RMSNorm

_NAME = "mixer"  # of a layer's one block, whatever its kind
_LARGEST_FLOAT32 = 3.4e38


def nemotron_h(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "mlp_hidden_act", "relu2")
    fields.require(config, "mlp_bias", False)
    fields.require(config, "attention_bias", False)
    fields.require(config, "sliding_window")
    heads, kv_heads, head_dim = fields.heads(config)
    fields.require(config, "attention_head_dim", head_dim)
    kinds = config.layer_types
    full = AttentionLayer(heads, kv_heads, head_dim, head_dim**-0.5, rope=None, name=_NAME)
    mixers: dict[str, Block] = {"linear_attention": _mamba(config), "full_attention": full}
    mlps: dict[str, Block] = {"mlp": _mlp(config, "intermediate_size", _NAME)}
    if "moe" in kinds:
        mlps["moe"] = _experts(config)
    decoder = Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, **(dict.fromkeys(mlps) | mixers)),  # An MLP's layer has no mixer.
        tuple(mlps.get(kind) for kind in kinds),
        RMSNorm(config.layer_norm_epsilon),
        mixer_norms=Norms("norm"),
        mlp_norms=Norms("norm"),
    )
    head_kinds = config.mtp_layers_block_type if config.num_nextn_predict_layers else []
    if "full_attention" not in head_kinds or not {*head_kinds} <= {"full_attention", *mlps}:
        return decoder
    layers = [(None, mlps[kind]) if kind in mlps else (full, None) for kind in head_kinds]
    names = Names("mtp.layers.{}", f"mtp.layers.{len(layers) - 1}.final_layernorm")
    return with_head(decoder, Fusion(decoder.norm, "mtp.layers.0"), names, layers)


def _mamba(config: PreTrainedConfig) -> Mamba2:
    fields.require(config, "mamba_hidden_act", "silu", "swish")
    low, high = config.time_step_limit
    return Mamba2(
        heads=fields.size(config, "mamba_num_heads"),
        head_dim=fields.size(config, "mamba_head_dim"),
        groups=fields.size(config, "n_groups"),
        state_dim=fields.size(config, "ssm_state_size"),
        conv_taps=fields.size(config, "conv_kernel", least=2),
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
        eps=config.layer_norm_epsilon,
        dt_limits=(low, high if high < _LARGEST_FLOAT32 else math.inf),
        name=_NAME,
    )


def _mlp(config: PreTrainedConfig, width_field: str, name: str) -> Mlp:
    width = fields.size(config, width_field)
    # With no gate matrix, the input gates itself: relu(x) * x is the squared ReLU.
    return Mlp(width, Activation.RELU, name=name, inputs=("up_proj",), gated=False)


def _experts(config: PreTrainedConfig) -> Experts:
    fields.require(config, "n_shared_experts", 1)
    latent = None
    if width := fields.optional_size(config, "moe_latent_size"):
        latent = ExpertLatent(width, f"{_NAME}.fc1_latent_proj", f"{_NAME}.fc2_latent_proj")
    return Experts(
        fields.size(config, "n_routed_experts"),
        fields.size(config, "moe_intermediate_size"),
        deepseek.router(config, f"{_NAME}.gate"),
        gate=partial(Gate, activation=Activation.RELU),
        shared=_mlp(config, "moe_shared_expert_intermediate_size", f"{_NAME}.shared_experts"),
        name=f"{_NAME}.experts",
        gated=False,
        latent=latent,
    )
