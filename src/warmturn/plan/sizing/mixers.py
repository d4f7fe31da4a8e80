"""What each kind of layer keeps on one tensor-parallel rank, sharded as vLLM shards it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from warmturn.errors import SetupError
from warmturn.plan.sizing.config import ConfigFields

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

_COPIED = "{} is copied to more than one rank, and every copy is counted."
_INDEXER = "Indexer keys count as full KV, at the KV dtype. vLLM packs them in 8 bits, with scales."
_POOLING = "A compressor's open group counts as recurrent state, as warmturn serve keeps it."


@dataclass(frozen=True)
class LayerSize:
    """The state of one layer, in values. `full` and `window` are for one token."""

    full: int = 0
    window: int = 0
    window_tokens: int | None = None
    head_dim: int = 0  # the values of KV that one scale covers, if they are quantised
    full_parts: int = 0  # Sparse attention keeps parts instead of heads, with one scale for each.
    window_parts: int = 0
    conv: int = 0  # recent inputs
    pooling: int = 0  # a compressor's state, which is always in float32
    ssm: int = 0
    projected: int = 0  # the widths of a recurrent layer's projections, in and out
    ssm_dtype: str | None = None  # None if the model leaves it to the engine
    vllm_multiple_tokens: int = 1  # that this layer's kernels need a block to be a multiple of
    notes: tuple[str, ...] = ()

    def recurrent_bytes(self, default_ssm_dtype: str, conv_dtype: str) -> int:
        return (
            self.conv * DTYPE_BYTES[conv_dtype]
            + self.ssm * DTYPE_BYTES[self.ssm_dtype or default_ssm_dtype]
            + self.pooling * DTYPE_BYTES["float32"]
        )


Mixer = Callable[[ConfigFields, int], LayerSize]  # the int is the number of ranks


def stateless(config: ConfigFields, ranks: int) -> LayerSize:
    return LayerSize()


def attention(config: ConfigFields, ranks: int) -> LayerSize:
    _split(config, ranks, "num_attention_heads")
    heads = config.size("num_attention_heads")
    name = "num_key_value_heads" if config.has("num_key_value_heads") else "num_attention_heads"
    kv_heads = config.size(name)
    if heads % kv_heads:
        raise config.error(name, f"must divide num_attention_heads={heads}")
    if config.has("head_dim"):
        head_dim = config.size("head_dim")
    else:
        head_dim = config.size("hidden_size", least=heads) // heads
    if ranks % kv_heads == 0:
        notes = _copied("Each KV head", ranks // kv_heads)
        return LayerSize(full=2 * head_dim, head_dim=head_dim, notes=notes)
    return LayerSize(full=2 * head_dim * _split(config, ranks, name), head_dim=head_dim)


def sliding(config: ConfigFields, ranks: int) -> LayerSize:
    layer = attention(config, ranks)
    window_tokens = config.size("sliding_window", least=2)
    return replace(layer, full=0, window=layer.full, window_tokens=window_tokens)


def gemma4_global(config: ConfigFields, ranks: int) -> LayerSize:
    """K and V may share their weights, but differ in norm and rope, so both are kept."""
    if not config.has("per_layer_config"):
        config |= {"head_dim": config.size("global_head_dim")}
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            config |= {"num_key_value_heads": config.size("num_global_key_value_heads")}
    return attention(config, ranks)


def step_attention(config: ConfigFields, ranks: int) -> LayerSize:
    return attention(_step_heads(config), ranks)


def step_sliding(config: ConfigFields, ranks: int) -> LayerSize:
    """These layers may have more query heads than the others."""
    config = _step_heads(config)
    other = config.section("attention_other_setting")
    other.require("num_attention_groups", config.get("num_key_value_heads"))
    other.require("head_dim", config.get("head_dim"))
    heads = config.get("num_sliding_attention_heads") or other.get("num_attention_heads")
    return sliding(config | {"num_attention_heads": heads} if heads else config, ranks)


def latent(config: ConfigFields, ranks: int) -> LayerSize:
    """One latent and one rotary key serve all heads, so no rank can do with a part of them."""
    _split(config, ranks, "num_attention_heads")
    values = config.size("kv_lora_rank") + config.size("qk_rope_head_dim", least=0)
    return LayerSize(full=values, head_dim=values, notes=_copied("The latent KV", ranks))


def sparse_latent(config: ConfigFields, ranks: int) -> LayerSize:
    """Sparse attention reads few tokens, but any of them may be chosen, so all are kept."""
    return replace(latent(config, ranks), head_dim=0, full_parts=1)


def indexed(config: ConfigFields, ranks: int) -> LayerSize:
    layer = sparse_latent(config, ranks)
    full = layer.full + config.size("index_head_dim")
    return replace(layer, full=full, full_parts=2, notes=(*layer.notes, _INDEXER))


def latent_window(config: ConfigFields, ranks: int) -> LayerSize:
    """Every layer of DeepSeek V4 has this window, in which one vector is both K and V."""
    _split(config, ranks, "num_attention_heads")
    _split(config, ranks, "o_groups")
    config.require("num_key_value_heads", 1)
    return LayerSize(
        window=config.size("head_dim"),
        window_tokens=config.size("sliding_window", least=2),
        window_parts=1,
        vllm_multiple_tokens=256,
        notes=_copied("The latent KV", ranks),
    )


def heavily_compressed(config: ConfigFields, ranks: int) -> LayerSize:
    rate = _compress_rate(config, "compress_rate_hca", "heavily_compressed_attention")
    return _compressed(latent_window(config, ranks), [config.size("head_dim")], rate, groups=1)


def compressed_sparse(config: ConfigFields, ranks: int) -> LayerSize:
    """Adds indexer keys. Groups overlap, so two are open at a time."""
    rate = _compress_rate(config, "compress_rate_csa", "compressed_sparse_attention")
    widths = [config.size("head_dim"), config.size("index_head_dim")]
    layer = _compressed(latent_window(config, ranks), widths, rate, groups=2)
    return replace(layer, notes=(*layer.notes, _INDEXER))


def gated_delta(config: ConfigFields, ranks: int) -> LayerSize:
    key_dim = config.size("linear_key_head_dim")
    keys = _split(config, ranks, "linear_num_key_heads") * key_dim
    values = _split(config, ranks, "linear_num_value_heads") * config.size("linear_value_head_dim")
    return LayerSize(
        conv=(2 * keys + values) * (config.size("linear_conv_kernel_dim") - 1),
        ssm=values * key_dim,
        projected=2 * keys + 3 * values,
        ssm_dtype=_ssm_dtype(config, "mamba_ssm_dtype"),
    )


def kimi_delta(config: ConfigFields, ranks: int) -> LayerSize:
    stated = config.section("linear_attn_config")
    flat = {name: value for name, value in config.fields.items() if name.startswith("linear_")}
    config = stated | flat
    head_dim = config.size("head_dim", "linear_head_dim")
    values = _split(config, ranks, "num_heads", "linear_num_heads") * head_dim
    taps = config.size("short_conv_kernel_size", "linear_conv_kernel_dim")
    return LayerSize(
        conv=3 * values * (taps - 1),
        ssm=values * head_dim,
        projected=4 * values,
        ssm_dtype="float32",
    )


def kimi_latent(config: ConfigFields, ranks: int) -> LayerSize:
    """vLLM rounds a hybrid's block further when its attention is latent."""
    return replace(latent(config, ranks), vllm_multiple_tokens=128)


def mamba2(config: ConfigFields, ranks: int) -> LayerSize:
    """Reads Granite's names and Nemotron's."""
    heads = ("mamba_n_heads", "mamba_num_heads")
    if config.get("mamba_d_head") == "auto":
        inner = config.size("mamba_expand") * config.size("hidden_size")
        config |= {"mamba_d_head": inner // config.size(*heads)}
    values = _split(config, ranks, *heads) * config.size("mamba_d_head", "mamba_head_dim")
    state_dim = config.size("mamba_d_state", "ssm_state_size")
    # A lone group is copied to every rank. Two or more must divide among them.
    names = ("mamba_n_groups", "n_groups")
    groups = 1 if config.size(*names) == 1 else _split(config, ranks, *names)
    return LayerSize(
        conv=(values + 2 * groups * state_dim) * (config.size("mamba_d_conv", "conv_kernel") - 1),
        ssm=values * state_dim,
        projected=3 * values + 2 * groups * state_dim,
        ssm_dtype=_ssm_dtype(config, "mamba_ssm_cache_dtype"),
    )


def short_conv(config: ConfigFields, ranks: int) -> LayerSize:
    taps = config.size("conv_L_cache")
    width = _split(config, ranks, "hidden_size")
    return LayerSize(conv=width * (taps - 1), projected=4 * width)


def _compressed(layer: LayerSize, widths: list[int], rate: int, groups: int) -> LayerSize:
    """Adds a compressor of each width. Each token has a slice of its group's entry. The state is
    the latest entry, and three rows of a running softmax for each open group."""
    return replace(
        layer,
        full=sum(-(-width // rate) for width in widths),
        full_parts=len(widths),
        pooling=(1 + 3 * groups) * sum(widths),
        notes=(*layer.notes, _POOLING),
    )


def _split(config: ConfigFields, ranks: int, *names: str) -> int:
    share, rest = divmod(config.size(*names), ranks)
    if rest:
        name = next(name for name in names if config.has(name))
        raise SetupError(
            f"a tensor-parallel size of {ranks} cannot shard {name}={config.get(name)}"
        )
    return share


def _copied(what: str, copies: int) -> tuple[str, ...]:
    return (_COPIED.format(what),) if copies > 1 else ()


def _step_heads(config: ConfigFields) -> ConfigFields:
    return config | {
        "num_key_value_heads": config.get("num_attention_groups", "num_key_value_heads")
    }


def _compress_rate(config: ConfigFields, old_name: str, layer_type: str) -> int:
    if config.has(old_name):
        return config.size(old_name)
    return config.section("compress_rates").size(layer_type)


def _ssm_dtype(config: ConfigFields, name: str) -> str | None:
    config.require(name, *DTYPE_BYTES)
    return str(config.get(name)) if config.has(name) else None
