"""Estimates how much more a token costs to prefill the deeper it lies, by counting multiply-adds.

Every token pays for the active weights, and also attends to all the tokens before it. Windows and
recurrent layers cost the same at any depth. Of sparse attention, only the indexer's cost grows.
"""

from warmturn.errors import SetupError
from warmturn.plan.sizing import stack
from warmturn.plan.sizing.config import ConfigFields
from warmturn.plan.sizing.families import FamilySizing
from warmturn.plan.sizing.mixers import LayerSize

_CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k")
_SHARED_WIDTHS = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("shared_intermediate_size", "share_expert_dim"),
)


def doubling_tokens(family: FamilySizing, config: ConfigFields) -> int | None:
    """The position at which a token's attention costs as much as its weights.

    Returns None if the cost does not grow, or if the config does not give the weights' shapes.
    """
    try:
        layers = stack.read_layers(family, config, ranks=1)
        widths = sum(_mixer_width(config, layer) for layer in layers)
        if "mlp" in family.mixers:  # Its MLPs are layers of their own, and have no gate.
            widths += 2 * _mlp_width(config) * layers.count(LayerSize())
        else:
            widths += 3 * _mlp_width(config) * len(layers)
        per_position = sum(_per_position(config, layer) for layer in layers if layer.full)
        weights = widths * config.size("hidden_size")
    except SetupError:
        return None
    return max(1, round(weights / per_position)) if per_position else None


def _mlp_width(config: ConfigFields) -> int:
    """The inner width that one token runs through, over all the experts that it uses."""
    if not config.get(*_CHOSEN_EXPERTS):
        return config.size("intermediate_size")
    expert = config.size("moe_intermediate_size", "intermediate_size")
    shared = 0
    if config.has(*_SHARED_WIDTHS):
        shared = config.size(*_SHARED_WIDTHS, least=0)
    elif config.has("n_shared_experts", "num_shared_experts"):
        shared = expert * config.size("n_shared_experts", "num_shared_experts", least=0)
    elif config.get("enable_moe_block"):  # The experts run beside a dense MLP.
        shared = config.size("intermediate_size")
    return expert * config.size(*_CHOSEN_EXPERTS) + shared


def _mixer_width(config: ConfigFields, layer: LayerSize) -> int:
    """The widths of all that the layer projects its input to, or its output from."""
    if not (kv_width := layer.full + layer.window):
        return layer.projected
    if not config.has("q_lora_rank"):
        return kv_width + _heads_width(config, layer)
    # Half of that width is the output's. The queries go through a narrow latent.
    rank = config.size("q_lora_rank")
    half = _heads_width(config, layer) // 2
    hidden = config.size("hidden_size")
    output = half
    if config.has("o_lora_rank"):  # So does each group of the output.
        output_rank = config.size("o_lora_rank")
        output = half * output_rank // hidden + output_rank * config.size("o_groups")
    return kv_width + rank + half * rank // hidden + output


def _heads_width(config: ConfigFields, layer: LayerSize) -> int:
    """The width of a token's queries and of its attention's output, together."""
    if config.has("kv_lora_rank"):
        names = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        per_head = sum(config.size(name, least=0) for name in names)
    else:
        per_head = 2 * (layer.head_dim or config.size("head_dim"))
    return config.size("num_attention_heads") * per_head


def _per_position(config: ConfigFields, layer: LayerSize) -> float:
    """The multiply-adds that each earlier token adds to a token's cost in this layer."""
    if not layer.full_parts:
        return _heads_width(config, layer)
    # A compressed layer keeps one entry for several tokens, and so a share of one for each.
    if layer.full_parts == 1:
        return layer.window and _heads_width(config, layer) * layer.full / layer.window
    index_dim = config.size("index_head_dim")
    share = layer.full / (layer.window + index_dim) if layer.window else 1
    return config.size("index_n_heads") * index_dim * share
