"""Each layer's type, as `transformers` derives it where a config does not list them."""

from collections.abc import Callable

from warmturn.errors import SetupError
from warmturn.plan.sizing.config import ConfigFields

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
CONV = "conv"
INDEXED = "indexed_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
SHARED = "shared_attention"  # our name for a layer that reads an earlier layer's KV
_OLD_NAMES = {"mamba": LINEAR, "attention": FULL, "deepseek_sparse_attention": INDEXED}

Pattern = Callable[[ConfigFields], list[str]]


def all_full(config: ConfigFields) -> list[str]:
    return _listed_or(config, lambda _: FULL)


def all_indexed(config: ConfigFields) -> list[str]:
    return _listed_or(config, lambda _: INDEXED)


def mistral(config: ConfigFields) -> list[str]:
    return _listed_or(config, lambda _: SLIDING if config.has("sliding_window") else FULL)


def phi3(config: ConfigFields) -> list[str]:
    """A window that is longer than the context never slides."""
    names = ("sliding_window", "max_position_embeddings")
    if all(map(config.has, names)) and config.size(names[0]) > config.size(names[1]):
        return all_full(config)
    return mistral(config)


def lfm2(config: ConfigFields) -> list[str]:
    if not config.has("full_attn_idxs"):
        return all_full(config)
    return _listed_or(config, lambda i: FULL if i in config.each("full_attn_idxs", int) else CONV)


def alternating(config: ConfigFields) -> list[str]:
    return _full_every(config, 2, SLIDING)


def gemma3(config: ConfigFields) -> list[str]:
    return _full_every(config, config.size("sliding_window_pattern"), SLIDING)


def gemma4(config: ConfigFields) -> list[str]:
    types = [*_full_every(config, 6, SLIDING)[:-1], FULL]
    shared = config.size("num_kv_shared_layers", least=0, most=len(types) - 1)
    return types[: len(types) - shared] + [SHARED] * shared


def qwen2(config: ConfigFields) -> list[str]:
    return _qwen(config, lambda i: i >= config.size("max_window_layers", least=0))


def qwen2_moe(config: ConfigFields) -> list[str]:
    return _qwen(config, lambda i: i % 2 == 0 and i < config.size("max_window_layers", least=0))


def qwen3_moe(config: ConfigFields) -> list[str]:
    return _qwen(config, lambda _: True)


def smollm3(config: ConfigFields) -> list[str]:
    """Only a layer without rotary embeddings can slide. A 0 in `no_rope_layers` marks one."""
    if not config.has("no_rope_layers"):
        return _qwen(config, lambda i: (i + 1) % config.size("no_rope_layer_interval") == 0)
    has_rope = config.each("no_rope_layers", int)[: config.layer_count()]
    _check_count(config, "no_rope_layers", len(has_rope))
    return _qwen(config, lambda i: not has_rope[i])


def qwen3_next(config: ConfigFields) -> list[str]:
    return _full_every(config, config.size("full_attention_interval"), LINEAR)


def granite_hybrid(config: ConfigFields) -> list[str]:
    listed = config.get("layers_block_type", "layer_types")
    return _listed_or(config | {"layer_types": listed}, lambda _: LINEAR)


def nemotron_h(config: ConfigFields) -> list[str]:
    """The pattern sets the number of layers too."""
    if not (types := config.get("layers_block_type", "layer_types")):
        letters = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}
        return config.decode("hybrid_override_pattern", letters)
    return _listed(config | {"layer_types": types})


def step(config: ConfigFields) -> list[str]:
    """The list may go on into the drafter's layers."""
    if config.has("layer_types") and config.has("num_nextn_predict_layers"):
        types = _listed(config)
        count = config.layer_count()
        if len(types) == count + config.size("num_nextn_predict_layers", least=0):
            return types[:count]
    return all_full(config)


def kimi_linear(config: ConfigFields) -> list[str]:
    stated = config.section("linear_attn_config")
    if not stated.has("full_attn_layers", "kda_layers"):
        return _listed_or(config, lambda i: FULL if i and i % 4 == 0 else LINEAR)
    full = stated.each("full_attn_layers", int)
    linear = stated.each("kda_layers", int)
    if sorted(full + linear) != list(range(1, config.layer_count() + 1)):
        raise SetupError("the config's full_attn_layers and kda_layers must name each layer once")
    return _listed_or(config, lambda i: FULL if i + 1 in full else LINEAR)


def glm_dsa(config: ConfigFields) -> list[str]:
    """A layer that takes an earlier indexer's choice keeps only its latent."""
    meanings = {"full": True, "F": True, "shared": False, "S": False}
    name = "indexer_types" if config.has("indexer_types") else "index_topk_pattern"
    types = all_indexed(config)
    if config.has(name):
        has_indexer = config.decode(name, meanings)
        _check_count(config, name, len(has_indexer))
    else:
        period = max(config.size("index_topk_freq", least=0), 1)
        offset = config.size("index_skip_topk_offset", least=0)
        has_indexer = [max(i - offset + 1, 0) % period == 0 for i in range(len(types))]
    return [
        FULL if kind == INDEXED and not own else kind
        for kind, own in zip(types, has_indexer, strict=True)
    ]


def deepseek_v4(config: ConfigFields) -> list[str]:
    """Either list may go on into the drafter's layers."""
    if config.has("layer_types"):
        name = "layer_types"
        types = _listed(config)
    elif config.has(name := "compress_ratios"):
        types = config.decode(name, {0: SLIDING, 4: SPARSE, 128: HEAVY})
    else:
        return _listed_or(config, lambda i: SPARSE if i > 2 and i % 2 else HEAVY)
    types = types[: config.layer_count()]
    _check_count(config, name, len(types))
    return types


def _qwen(config: ConfigFields, slides: Callable[[int], bool]) -> list[str]:
    enabled = config.flag("use_sliding_window") and config.has("sliding_window")
    types = _listed_or(config, lambda i: SLIDING if enabled and slides(i) else FULL)
    if SLIDING in types and not enabled:
        raise SetupError(f"{SLIDING} layers need use_sliding_window and a sliding_window")
    return types


def _full_every(config: ConfigFields, period: int, other: str) -> list[str]:
    return _listed_or(config, lambda i: other if (i + 1) % period else FULL)


def _listed_or(config: ConfigFields, type_of: Callable[[int], str]) -> list[str]:
    if not config.has("layer_types"):
        return [type_of(i) for i in range(config.layer_count())]
    types = _listed(config)
    _check_count(config, "layer_types", len(types))
    return types


def _listed(config: ConfigFields) -> list[str]:
    return [_OLD_NAMES.get(kind, kind) for kind in config.each("layer_types", str)]


def _check_count(config: ConfigFields, name: str, count: int) -> None:
    if count != config.layer_count():
        raise SetupError(f"the config has {count} {name} for {config.layer_count()} layers")
