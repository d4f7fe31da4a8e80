"""DeepSeek V3, and Kimi K2 and GLM-4 MoE Lite, which share its design: latent attention with
rope, and experts that are chosen in groups. DeepSeek V3.2 and GLM-5 add an indexer to it."""

import math
from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.kernels.ops import Activation, ExpertScore
from warmturn.model import fields
from warmturn.model.decoder import Decoder
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.indexer import Indexer, Scoring
from warmturn.model.latent import LatentAttention
from warmturn.model.mtp import AnyAttention, with_next_layer
from warmturn.model.parts import Mlp, RMSNorm
from warmturn.model.rope import read_rope
from warmturn.model.settings import Settings


def deepseek_v3(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "model_type", "deepseek_v3")  # a wrapper may hold any text model
    mixers = fields.by_layer(config, full_attention=_latent_attention(config))
    return decoder(config, mixers, config.first_k_dense_replace or 0)


def glm4_moe_lite(config: PreTrainedConfig) -> Decoder:
    dense_layers = _dense_layers(config)
    fields.require(config, "first_k_dense_replace", dense_layers)
    mixers = fields.by_layer(config, full_attention=_latent_attention(config))
    return decoder(config, mixers, dense_layers)


def deepseek_v32(config: PreTrainedConfig) -> Decoder:
    # With other values of these fields, vLLM's layers share an indexer, but transformers' do not.
    fields.require(config, "index_topk_freq", 1)
    fields.require(config, "index_topk_pattern")
    return _with_indexers(config, is_index_interleaved=False)


def glm_moe_dsa(config: PreTrainedConfig) -> Decoder:
    return _with_indexers(config, is_index_interleaved=True)


def kimi_k2_settings(raw: Settings) -> Settings:
    """Transformers knows Kimi K2 only as DeepSeek V3."""
    return raw | {"model_type": "deepseek_v3"}


def router(config: PreTrainedConfig, name: str = "mlp.gate") -> ExpertRouter:
    """DeepSeek's router, which other families took up."""
    fields.require(config, "scoring_func", "sigmoid")
    fields.require(config, "topk_method", "noaux_tc")
    return ExpertRouter(
        fields.size(config, "num_experts_per_tok"),
        name,
        bias=f"{name}.e_score_correction_bias",
        score=ExpertScore.SIGMOID,
        normalise=bool(config.norm_topk_prob),
        scale=fields.number(config, "routed_scaling_factor"),
        groups=fields.size(config, "n_group"),
        chosen_groups=fields.size(config, "topk_group"),
    )


def decoder(
    config: PreTrainedConfig, mixers: tuple[AnyAttention, ...], dense_layers: int
) -> Decoder:
    """A stack of those mixers, with experts in all but its first `dense_layers`. Its MTP head has
    experts too, and a mixer like the first, which shares no other's indexer."""
    fields.require(config, "hidden_act", "silu", "swish")
    fields.require(config, "moe_layer_freq", 1)
    fields.require(config, "sliding_window")  # With no allowed values, it must be unset.
    width = fields.size(config, "moe_intermediate_size")
    shared_width = width * fields.size(config, "n_shared_experts")
    shared = Mlp(shared_width, Activation.SILU, name="mlp.shared_experts")
    experts = Experts(fields.size(config, "n_routed_experts"), width, router(config), shared=shared)
    dense = Mlp(config.intermediate_size, Activation.SILU)
    stack = Decoder(
        config.vocab_size,
        config.hidden_size,
        mixers,
        tuple(dense if layer < dense_layers else experts for layer in range(len(mixers))),
        RMSNorm(config.rms_norm_eps),
        unused_layers=fields.mtp_layers(config),
    )
    return with_next_layer(stack, mixers[0], experts)


def _dense_layers(config: PreTrainedConfig) -> int:
    is_dense = fields.by_layer(config, "mlp_layer_types", dense=True, sparse=False)
    dense_layers = sum(is_dense)
    if not all(is_dense[:dense_layers]):
        raise SetupError("the config's mlp_layer_types must have its dense layers first")
    return dense_layers


def _with_indexers(config: PreTrainedConfig, is_index_interleaved: bool) -> Decoder:
    fields.require(config, "rope_interleave", True)
    fields.require(config, "indexer_rope_interleave", is_index_interleaved)
    fields.require(config, "mlp_bias", False)
    fields.size(config, "q_lora_rank")  # The indexer's queries are made from that latent too.
    fields.by_layer(config, indexed_attention=None)
    attention = _latent_attention(config)
    assert attention.rope
    scoring = Scoring(
        fields.size(config, "index_n_heads"),
        fields.size(config, "index_head_dim", least=attention.shared_dim),
        fields.size(config, "index_topk"),
    )
    rope = replace(attention.rope, interleaved=is_index_interleaved)
    own, shared = (
        replace(attention, indexer=Indexer(scoring, rope, is_shared)) for is_shared in (False, True)
    )
    mixers = (own,) * config.num_hidden_layers
    if getattr(config, "indexer_types", None):
        mixers = fields.by_layer(config, "indexer_types", full=own, shared=shared)
    if mixers[0] is shared:
        raise SetupError("the first of the config's indexer_types has no indexer to share")
    return decoder(config, mixers, _dense_layers(config))


def _latent_attention(config: PreTrainedConfig) -> LatentAttention:
    fields.require(config, "attention_bias", False)
    fields.require(config, "num_key_value_heads", config.num_attention_heads)
    rope_dim = fields.size(config, "qk_rope_head_dim")
    fields.require(config, "head_dim", rope_dim)
    is_interleaved = bool(getattr(config, "rope_interleave", True))
    return LatentAttention(
        heads=fields.size(config, "num_attention_heads"),
        rank=fields.size(config, "kv_lora_rank"),
        key_dim=fields.size(config, "qk_nope_head_dim"),
        shared_dim=rope_dim,
        value_dim=fields.size(config, "v_head_dim"),
        query_rank=fields.optional_size(config, "q_lora_rank"),
        rope=replace(read_rope(config, rope_dim), interleaved=is_interleaved),
        scale_factor=_yarn_scale(config.rope_parameters),
    )


def _yarn_scale(parameters: Settings) -> float:
    """With `mscale_all_dim`, YaRN sharpens the whole score, and not only its rotary part."""
    strength = parameters.get("mscale_all_dim")
    if not strength or parameters.get("rope_type", "default") == "default":
        return 1.0
    return float(1 + 0.1 * strength * math.log(max(parameters["factor"], 1))) ** 2
