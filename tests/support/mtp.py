"""Tiny models with MTP heads of random weights, and those heads in plain PyTorch.

A head's layer is a one-layer model of its family, from `transformers` where that has the family.
What goes into that layer, and the names of the weights, follow vLLM's sources.
"""

import copy
import json
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import models


@dataclass(frozen=True)
class Design:
    """What a family's head is, and how it is stored."""

    layer: dict  # It turns the family's config into that of the head.
    names: dict  # Substitutions from the names in `Head` to the published ones.
    takes: str = "normed"  # or "before norm", or "streams"
    config: dict = field(default_factory=lambda: {"num_nextn_predict_layers": 1})
    family: str | None = None
    shape: dict = field(default_factory=dict)  # for both the model and the head


_NEXT_LAYER = {
    r"^layers\.0\.": "",
    r"^norm\.": "shared_head.norm.",
    r"^lm_head\.": "shared_head.head.",
    r"^": "model.layers.{layers}.",
}
_UNSTORED = {r"^(embed|lm_head|head).*": ""}
_SPARSE = {"first_k_dense_replace": 0}
_QWEN = Design(
    {"layer_types": [models.FULL]},
    _UNSTORED
    | {"^enorm": "pre_fc_norm_embedding", "^hnorm": "pre_fc_norm_hidden", "^eh_proj": "fc"}
    | {r"^(?=.)": "mtp."},
    config={},
)
DESIGNS = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_next": _QWEN,
    "deepseek_v3": Design(_SPARSE, _NEXT_LAYER),
    "glm4_moe": Design(_SPARSE, _NEXT_LAYER),
    "glm4_moe_lite": Design(
        {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]},
        _NEXT_LAYER,
        family="deepseek_v3",
        shape={"model_type": "glm4_moe_lite", "rope_parameters": None},
    ),
    "deepseek_v32": Design(
        _SPARSE,
        _NEXT_LAYER,
        family="glm5",
        shape={"model_type": "deepseek_v32", "indexer_types": None} | models.GROUPED,
    ),
    "glm5": Design(
        _SPARSE | {"indexer_types": ["full"]},
        _NEXT_LAYER,
        shape={"indexer_types": ["full", "full", "shared"]},
    ),
    "deepseek_v4": Design(
        {"layer_types": [models.SLIDING], "mlp_layer_types": ["moe"]},
        _UNSTORED
        | {r"^layers\.0\.": "", r"^hc_head\.hc": "hc_head", r"^attn\.norm": "attn.kv_norm"}
        | {r"^(?=.)": "mtp.0."},
        takes="streams",
    ),
    "kimi_k3": Design(
        _SPARSE
        | {"attn_res_block_size": None, "linear_attn_config": models.K3_DELTA | {"kda_layers": []}},
        _NEXT_LAYER | {r"^": "language_model.model.layers.{layers}."},
        takes="before norm",
    ),
    "nemotron_h": Design(
        {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
        _UNSTORED
        | {r"^norm_f": "layers.1.final_layernorm", r"^(?=enorm|hnorm|eh_proj)": "layers.0."}
        | {r"^(?=.)": "mtp."},
    ),
    "step3p7": Design(
        {
            "layer_types": [models.SLIDING],
            "rope_theta": [1e4],
            "partial_rotary_factors": [1.0],
            "mlp_layer_types": ["dense"],
            "swiglu_limits": [0.0],
            "swiglu_limits_shared": [0.6],
        },
        _NEXT_LAYER | {"shared_head": "transformer.shared_head", r"\.head\.": ".output."},
        takes="before norm",
        config={  # Its lists go on into the MTP layers.
            "num_nextn_predict_layers": 2,
            "layer_types": models.FAMILIES["step3p7"]["layer_types"] + [models.SLIDING] * 2,
            "swiglu_limits_shared": [*models.FAMILIES["step3p7"]["swiglu_limits_shared"], 0.6, 0.0],
        },
    ),
}


def _part(model, *names):
    """The text model's own module that has one of those names."""
    found = re.compile(rf"((model|language_model)\.)*({'|'.join(names)})")
    return next(module for name, module in model.named_modules() if found.fullmatch(name))


def _run(model, ids, takes, inputs=None):
    """Returns the hidden states that a head takes, and the normed ones. Any `inputs` go into the
    first layer in the place of the embeddings."""
    seen = {}
    with ExitStack() as hooks:

        def hook(module, function):
            hooks.enter_context(module.register_forward_hook(function))

        norm = _part(model, "norm", "norm_f")
        hook(norm, lambda _, args, out: seen.update({"before norm": args[0], "normed": out}))
        if takes == "streams":
            hook(_part(model, "hc_head"), lambda _, args, out: seen.update(streams=args[0]))
        if inputs is not None and takes == "streams":
            first = _part(model, "layers")[0]
            hooks.enter_context(first.register_forward_pre_hook(lambda *_: inputs[None]))
        elif inputs is not None:
            hook(_part(model, "embed_tokens", "embeddings"), lambda *each: inputs.view_as(each[2]))
        model(torch.tensor([ids]), use_cache=False)
    # Our own Kimi K3 has no dimension for the batch.
    return tuple(each[0] if each.ndim > 2 else each for each in (seen[takes], seen["normed"]))


class Head(nn.Module):
    def __init__(self, design, layer):
        super().__init__()
        self.design = design
        norm = _part(layer, "norm", "norm_f")
        width = len(norm.weight)
        inputs = {"e_proj": 1, "h_proj": 1} if design.takes == "streams" else {"eh_proj": 2}
        self.fusion = nn.ModuleDict(
            {name: nn.Linear(count * width, width, bias=False) for name, count in inputs.items()}
            | {name: copy.deepcopy(norm) for name in ("enorm", "hnorm")}
        )
        self.layer = layer

    def forward(self, model, next_ids, hidden):
        """Row i takes the hidden state at i, and token i + 1. Returns the last row's hidden state
        and logits."""
        fusion = self.fusion
        token = fusion.enorm(_part(model, "embed_tokens", "embeddings")(torch.tensor(next_ids)))
        if self.design.takes == "streams":
            x = fusion.e_proj(token)[:, None] + fusion.h_proj(fusion.hnorm(hidden))
        else:
            x = fusion.eh_proj(torch.cat([token, fusion.hnorm(hidden)], dim=-1))
        fed_back, normed = _run(self.layer, next_ids, self.design.takes, x)
        has_own_output = ".output." in self.design.names.values()
        output = _part(self.layer if has_own_output else model, "lm_head")
        return fed_back[-1:], output(normed[-1])

    def published(self, layers):
        """Its tensors, under the names that they have beside a model of so many layers."""
        with TemporaryDirectory() as folder:
            self.layer.save_pretrained(folder)
            saved = load_file(f"{folder}/model.safetensors")
        tensors = {}
        for name, tensor in (saved | self.fusion.state_dict()).items():
            name = re.sub(r"^((model|language_model|backbone)\.)+", "", name)
            for old, new in self.design.names.items():
                name = re.sub(old, new.format(layers=layers), name)
            if name and not re.search("vision_model|projector", name):
                tensors[name] = tensor.clone()
        return tensors


def save_with_head(folder, family="qwen3_5", **shape):
    design = DESIGNS[family]
    family, shape = design.family or family, design.shape | shape
    model = models.make_model(family, **shape)
    layer = models.make_model(family, **shape | {"num_hidden_layers": 1} | design.layer)
    head = models.randomise(Head(design, layer))
    path = models.save(model, folder) / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored | head.published(len(_part(model, "layers"))), path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(design.config)
    (folder / "config.json").write_text(json.dumps(config))
    return model, head


@torch.no_grad()
def draft_logits(model, head, ids, count):
    """Of each token of a greedy draft that follows the ids."""
    hidden, _ = _run(model, ids[:-1], head.design.takes)
    next_ids, rows = list(ids[1:]), []
    for _ in range(count):
        last, logits = head(model, next_ids, hidden)
        rows.append(logits.numpy())
        hidden = torch.cat([hidden, last])
        next_ids.append(int(logits.argmax()))
    return rows
