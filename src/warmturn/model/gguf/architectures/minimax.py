"""MiniMax-M2."""

from warmturn.model.gguf.architectures.common import SIGMOID, Conversion
from warmturn.model.settings import Settings


def minimax_m2(model: Conversion) -> Settings:
    model.require("expert_gating_func", SIGMOID)
    config = model.config(
        "minimax_m2",
        intermediate_size=model.inner_width("ffn_down_exps"),
        num_local_experts=model.get("expert_count"),
        num_experts_per_tok=model.get("expert_used_count"),
        **model.partial_rope(),
    )
    model.rename({"exp_probs_b.bias": "mlp.e_score_correction_bias"})
    return config
