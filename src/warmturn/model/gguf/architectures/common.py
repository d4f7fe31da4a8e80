"""What most architectures share: the names of their tensors, and the fields of their configs."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.model.gguf.architectures.neutral import NEUTRAL_VALUES
from warmturn.model.gguf.header import Metadata
from warmturn.model.gguf.tensors import computed, reshaped, split_rows, with_rows
from warmturn.model.settings import Settings
from warmturn.model.stored import Stored, Tensors

# Each of llama.cpp's names, and the one that our families ask for. A name that ends in `.weight` or
# `.bias` is the whole of it, and otherwise that ending carries over.
_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{f"ffn_{each}_shexp": f"mlp.shared_experts.{each}_proj" for each in ("gate", "up", "down")},
    **{
        f"ffn_{each}_exps.weight": f"mlp.experts.{each}_proj"
        for each in ("gate", "up", "down", "gate_up")
    },
}
_YARN_FIELDS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_IN_LAYER = re.compile(r"blk\.(\d+)\.(.*)")
_REQUIRED: Any = object()
SOFTMAX = 1  # These two are values of `expert_gating_func`.
SIGMOID = 2


class Conversion:
    """One GGUF model on its way back to a checkpoint. An architecture's function reads the metadata
    through it, renames and rearranges its `tensors`, and returns the config."""

    def __init__(self, metadata: Metadata, tensors: Tensors):
        self.architecture: str = metadata["general.architecture"]
        self.tensors = tensors
        self._metadata = metadata
        self._read_keys: set[str] = set()
        if rotated := [key for key in metadata if key.startswith("prism.hadamard.")]:
            raise SetupError(
                f"the file's weights are rotated ({rotated[0]}), which is not supported"
            )
        # A file counts its MTP layers among its blocks. They are not served.
        self.layers: int = self.get("block_count") - self.get("nextn_predict_layers", 0)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """Reads the metadata's `ARCHITECTURE.key`."""
        name = f"{self.architecture}.{key}"
        self._read_keys.add(key)
        if (value := self._metadata.get(name, default)) is _REQUIRED:
            raise SetupError(f"the file's metadata lacks {name}")
        return value

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """The same for a key that has either one value, or one for each layer."""
        value = self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def one_value(self, key: str, default: Any = _REQUIRED) -> Any:
        """The same for a key on which the layers agree, but for those where it is 0."""
        if len(values := set(self.by_layer(key, default)) - {0}) > 1:
            raise SetupError(f"layers that differ in {self.architecture}.{key} are not supported")
        return values.pop() if values else 0

    def require(self, key: str, *allowed: object) -> None:
        """Refuses the key unless it is absent or has one of the allowed values."""
        if (value := self.get(key, None)) not in (None, *allowed):
            raise SetupError(f"the file's {self.architecture}.{key}={value!r} is not supported")

    def has(self, *names: str, layer: int | None = None) -> bool:
        """Whether that layer, or else any layer, has a tensor of one of those GGUF names."""
        layers = range(self.layers) if layer is None else [layer]
        return any(f"blk.{each}.{name}" in self.tensors for each in layers for name in names)

    def inner_width(self, name: str) -> int:
        """The input width of the layers' matrices of that GGUF name, or 0 if there are none."""
        found = (self.tensors.get(f"blk.{layer}.{name}.weight") for layer in range(self.layers))
        return next((stored.shape[-1] for stored in found if stored), 0)

    @property
    def has_qkv_bias(self) -> bool:
        return self.has("attn_q.bias", "attn_qkv.bias")

    @property
    def head_dim(self) -> int:
        stated: int = self.get("attention.key_length", 0)
        return stated or self.get("embedding_length") // self.one_value("attention.head_count")

    def config(self, model_type: str, **fields: Any) -> Settings:
        """The fields that all families have, overlaid with those given. Call it before `rename`,
        and after all other reading: a key that changes the result is refused if it is unread."""
        heads = fields.get("num_attention_heads") or self.one_value("attention.head_count")
        readers: dict[str, Callable[[], Any]] = {
            "vocab_size": lambda: self.tensors["token_embd.weight"].shape[0],
            "hidden_size": lambda: self.get("embedding_length"),
            "intermediate_size": lambda: self.one_value("feed_forward_length"),
            "num_hidden_layers": lambda: self.layers,
            "num_attention_heads": lambda: heads,
            "num_key_value_heads": lambda: self.one_value("attention.head_count_kv", heads),
            "head_dim": lambda: self.head_dim,
            "max_position_embeddings": lambda: self.get("context_length"),
            "rms_norm_eps": lambda: self.get("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rope,
            "tie_word_embeddings": lambda: "output.weight" not in self.tensors,
        }
        usual = {name: read() for name, read in readers.items() if name not in fields}
        for key in sorted(NEUTRAL_VALUES.keys() - self._read_keys):
            self.require(key, *NEUTRAL_VALUES[key])
        no_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        return {"model_type": model_type} | no_ids | usual | fields

    def rope(self, width: int | None = None) -> Settings:
        """The `rope_parameters`, of a rope that turns `width` columns or else the whole head."""
        self.require("rope.dimension_count", width or self.head_dim)
        kind = self.get("rope.scaling.type", "linear")
        factor = self.get("rope.scaling.factor", self.get("rope.scale_linear", 0.0)) or 1.0
        if kind == "none" or (kind == "linear" and factor == 1):
            kind = "default"
        parameters = {"rope_type": kind, "rope_theta": self.get("rope.freq_base", 10_000.0)}
        if divisors := self.tensors.pop("rope_freqs.weight", None):
            if kind != "default":
                raise SetupError(f"rope_freqs with the rope scaling {kind!r} is not supported")
            # Llama 3's scaling is stored as LongRoPE's is: a divisor for each frequency.
            factors = divisors.read().tolist()
            return parameters | {
                "rope_type": "longrope",
                "short_factor": factors,
                "long_factor": factors,
                "factor": 1.0,
                "attention_factor": 1.0,
                "original_max_position_embeddings": self.get("context_length"),
            }
        if kind != "default":
            parameters["factor"] = factor
        return parameters | self._yarn() if kind == "yarn" else parameters

    def _yarn(self) -> Settings:
        parameters = {"original_max_position_embeddings": self.get("context_length")}
        for key, field in _YARN_FIELDS.items():
            if (value := self.get(f"rope.scaling.{key}", None)) is not None:
                parameters[field] = value
        # The key holds either the whole factor or, as one below 1 suggests, a multiplier on it.
        if parameters.get("attention_factor", 1) < 1:
            self.require("rope.scaling.yarn_attn_factor")
        return parameters

    def partial_rope(self) -> Settings:
        """The config's fields for a rope that may turn only the start of each head."""
        width = self.get("rope.dimension_count", self.head_dim)
        share = {"partial_rotary_factor": width / self.head_dim}
        return share | {"rope_parameters": self.rope(width) | share}

    def sliding_layer_types(self, period: int | None = None) -> list[str]:
        """The `layer_types`. Unless the file says otherwise, each `period`th is full attention."""
        pattern = self.get("attention.sliding_window_pattern", period or _REQUIRED)
        if not isinstance(pattern, list):
            pattern = [not pattern or (layer + 1) % pattern for layer in range(self.layers)]
        return [
            "sliding_attention" if slides else "full_attention" for slides in pattern[: self.layers]
        ]

    def hybrid_layer_types(self, other: str) -> list[str]:
        """The `layer_types`, where those without KV heads are of the `other` type."""
        kv_heads = self.by_layer("attention.head_count_kv")
        return ["full_attention" if count else other for count in kv_heads]

    def split_qkv(self, gated: bool = False) -> None:
        """Undoes the converter's `--fuse-qkv`. A `gated` Q has a second row for each output."""
        for name, stored in self.named("attn_qkv.weight", "attn_qkv.bias"):
            layer, _, ending = name.partition("attn_qkv")
            if output := self.tensors.get(f"{layer}attn_output.weight"):
                queries = output.shape[-1] * (1 + gated)
                keys = (stored.shape[0] - queries) // 2
                parts = split_rows(self.tensors.pop(name), queries, keys, keys)
                names = (f"{layer}attn_{letter}{ending}" for letter in "qkv")
                self.tensors.update(zip(names, parts, strict=True))

    def rename(self, names: dict[str, str] | None = None, fused_qkv: bool = False) -> None:
        """Gives the tensors our names, by the usual table overlaid with `names`. One that is in
        neither keeps its own, and so is refused as unexplained."""
        if not fused_qkv:
            self.split_qkv()
        table = _NAMES | (names or {})
        renamed: Tensors = {}
        for name, stored in self.tensors.items():
            prefix = ""
            if found := _IN_LAYER.fullmatch(name):
                if int(found[1]) >= self.layers:
                    continue
                prefix = f"layers.{found[1]}."
                name = found[2]
            stem, dot, ending = name.rpartition(".")
            ours = table.get(name) or (table[stem] + dot + ending if stem in table else name)
            if (other := renamed.setdefault(prefix + ours, stored)) is not stored:
                raise SetupError(f"the file has both {other.key} and {stored.key}")
        self.tensors = renamed

    def named(self, *endings: str) -> Iterator[tuple[str, Stored]]:
        """The tensors whose names end in one of those. They may be replaced meanwhile."""
        return iter([item for item in self.tensors.items() if item[0].endswith(endings)])

    def undo(self, function: Callable[[Tensor], Tensor], *endings: str) -> None:
        """Applies a function to each small tensor whose name ends in one of those."""
        for name, stored in self.named(*endings):
            self.tensors[name] = computed(function, stored)

    def unshift_norms(self, *endings: str) -> None:
        """Where a model scales by 1 + w, the file holds that sum."""
        self.undo(lambda scale: scale - 1, *endings)

    def restore_decay_rates(self) -> None:
        """The file holds -exp(A_log)."""
        self.undo(lambda rate: (-rate).log(), ".A_log")

    def reshape(self, shape: tuple[int, ...], *endings: str) -> None:
        """Gives a shape, which may have a -1, to each small tensor whose name ends so."""
        for name, stored in self.named(*endings):
            rest = math.prod(stored.shape) // abs(math.prod(shape))
            own = [rest if size == -1 else size for size in shape]
            self.tensors[name] = reshaped(stored, *own)

    def unpair_rotary_rows(self) -> None:
        """For Llama and its kin, llama.cpp puts each rotary pair's rows of Q and K together."""
        endings = (f"self_attn.{each}_proj.{kind}" for each in "qk" for kind in ("weight", "bias"))
        for name, stored in self.named(*endings):
            order = torch.arange(stored.shape[0]).view(-1, self.head_dim // 2, 2).mT.flatten()
            self.tensors[name] = with_rows(stored, order)
