"""DeepSeek V4: sliding windows beside a compressed history, several residual streams, and experts.
The first layers choose their experts by the token's id."""

import re
from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, ExpertScore
from warmturn.model import fields
from warmturn.model.compressed import CompressedAttention
from warmturn.model.decoder import Decoder, Hidden, Names
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.indexer import Scoring
from warmturn.model.mtp import StreamFusion, with_head
from warmturn.model.parts import Block, Mlp, RMSNorm
from warmturn.model.residual import HyperConnections
from warmturn.model.rope import read_rope
from warmturn.model.settings import Settings
from warmturn.model.stored import Stored, Tensors

_SCORES = {"sqrtsoftplus": ExpertScore.SQRT_SOFTPLUS, "sigmoid": ExpertScore.SIGMOID}
# These substitutions are made in order, and turn DeepSeek's names into those of transformers.
_RENAMED = {
    r"^embed\.": "embed_tokens.",
    r"^head\.": "lm_head.",
    r"(^|\.)hc_head_": r"\1hc_head.hc_",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.self_attn\.indexer\.(compressor\.)?": ".self_attn.compressor.indexer.",
    r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
    r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
    r"\.q_norm\.": ".q_a_norm.",
    r"(?<!\d)\.norm\.": ".kv_norm.",  # but not an MTP layer's last norm
    r"\.ape$": ".position_bias",
    r"\.attn_sink$": ".sinks",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"_proj\.scale$": "_proj.weight_scale_inv",
}


def deepseek_v4(config: PreTrainedConfig) -> Decoder:
    norm = RMSNorm(fields.number(config, "rms_norm_eps"))
    residual = HyperConnections(
        fields.size(config, "hidden_size"),
        fields.size(config, "hc_mult"),
        fields.size(config, "hc_sinkhorn_iters"),
        fields.number(config, "hc_eps"),
        norm.eps,
    )
    mixers = _mixers(config, norm)
    mlps = _experts(config)
    decoder = Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, **mixers),
        fields.by_layer(config, "mlp_layer_types", **mlps),
        norm,
        residual=residual,
        hidden=Hidden.ALL_STREAMS,
    )
    if not config.num_nextn_predict_layers:
        return decoder
    return with_head(
        decoder,
        StreamFusion(norm, "mtp.0", residual.streams),
        Names("mtp.{}", "mtp.0.norm"),
        [(mixers["sliding_attention"], mlps["moe"])],
        replace(residual, last_mix="mtp.0.hc_head.hc_"),
    )


def sglang_settings(raw: Settings) -> Settings:
    """SGLang's FP8 copies were published with a `model_type` of their own. Some of their configs
    leave out `routed_scaling_factor`. V4's two sizes differ in it, and transformers would assume
    that of V4 Flash."""
    if "routed_scaling_factor" not in raw:
        raise SetupError(
            "the config lacks routed_scaling_factor; copy it from the config.json of the model "
            "that DeepSeek published"
        )
    return raw | {"model_type": "deepseek_v4"}


def tensors(stored: Tensors) -> Tensors:
    """Renames the tensors as transformers does, and turns the tables of each token's experts into
    floats. What is under `mtp.` is left out if it is some other kind of drafter."""
    found: Tensors = {}
    for name, tensor in stored.items():
        if name.startswith("mtp.") and "mtp.0.enorm.weight" not in stored:
            continue
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        if name in found:
            raise SetupError(f"the weights hold both {found[name].key} and {tensor.key}")
        is_table = name.endswith(".tid2eid") and tensor.dtype in ("I32", "I64")
        found[name] = _as_floats(tensor) if is_table else tensor
    return found


def _as_floats(table: Stored) -> Stored:
    return replace(table, dtype="F32", fetch=lambda index: table.read(*index).float())


def _mixers(config: PreTrainedConfig, norm: RMSNorm) -> dict[str, CompressedAttention]:
    """The mixer of each type of layer."""
    fields.require(config, "attention_bias", False)
    fields.require(config, "num_key_value_heads", 1)
    head_dim = fields.size(config, "head_dim")
    rope, compressed_rope = (
        replace(read_rope(config, head_dim, kind, partial=True), interleaved=True)
        for kind in ("main", "compress")
    )
    sliding = CompressedAttention(
        heads=fields.size(config, "num_attention_heads"),
        head_dim=head_dim,
        query_rank=fields.size(config, "q_lora_rank"),
        out_groups=fields.size(config, "o_groups"),
        out_rank=fields.size(config, "o_lora_rank"),
        window=fields.size(config, "sliding_window", least=2),
        rope=rope,
        norm=norm,
    )
    scoring = Scoring(
        fields.size(config, "index_n_heads"),
        fields.size(config, "index_head_dim"),
        fields.size(config, "index_topk"),
    )
    scorings = {"compressed_sparse_attention": scoring, "heavily_compressed_attention": None}
    compressed = {
        kind: replace(sliding, rope=compressed_rope, rate=_rate(config, kind), scoring=each)
        for kind, each in scorings.items()
        if kind in config.layer_types
    }
    return {"sliding_attention": sliding} | compressed


def _rate(config: PreTrainedConfig, kind: str) -> int:
    rate = config.compress_rates.get(kind)
    if not isinstance(rate, int) or rate < 2:
        raise SetupError(f"the config's compress_rates must give {kind} a whole number, 2 or more")
    return rate


def _experts(config: PreTrainedConfig) -> dict[str, Block]:
    """The MLP of each type of layer."""
    fields.require(config, "hidden_act", "silu", "swish")
    fields.require(config, "mlp_bias", False)
    fields.require(config, "scoring_func", *_SCORES)
    fields.require(config, "topk_method", "noaux_tc")
    # Transformers ignores these fields, so there is nothing to test other values against.
    fields.require(config, "norm_topk_prob", True)
    for field in ("n_shared_experts", "n_group", "topk_group"):
        fields.require(config, field, 1)
    router = ExpertRouter(
        fields.size(config, "num_experts_per_tok"),
        score=_SCORES[config.scoring_func],
        scale=fields.number(config, "routed_scaling_factor"),
    )
    width = fields.size(config, "moe_intermediate_size")
    limit = fields.number(config, "swiglu_limit")
    experts = partial(
        Experts,
        fields.size(config, "n_routed_experts"),
        width,
        gate=partial(ops.Gate, activation=Activation.CLAMPED_SILU, limit=limit),
        shared=Mlp(width, Activation.CLAMPED_SILU, name="mlp.shared_experts", limit=limit),
    )
    hashing = replace(router, table="mlp.gate.tid2eid", vocab_size=config.vocab_size)
    return {
        "moe": experts(replace(router, bias="mlp.gate.e_score_correction_bias")),
        "hash_moe": experts(hashing),
    }
