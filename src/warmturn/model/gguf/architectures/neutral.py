"""The keys that change a model's result, with the values at which they change nothing.

Any other value is refused, unless the architecture's function has read the key.
"""

NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "decision.block_count": (0,),
    "decision.type": (),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),  # These mean unset and softmax.
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "hidden_activation": (),
    "logit_scale": (0, 1),
    "realtime_delay_tokens": (0,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "ssm.norm_epsilon": (),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}
