"""An oracle for Kimi-K3's text model, which transformers has no class for.

It is plain torch for one whole sequence, and shares no code with the server. What it computes, and
the names of its fields and tensors, were read in vLLM's `kimi_k3`. With the fields that K3 adds
turned off it is Kimi Linear, and a test holds it to transformers there.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

_LATENT_EPS = 1e-6  # as in Moonshot's code. vLLM takes rms_norm_eps here too.


class KimiK3Config(SimpleNamespace):
    """The text model's fields. They are saved inside a wrapper, as they were published."""

    model_type = "kimi_k3"

    def to_dict(self):
        return {
            "model_type": self.model_type,
            "architectures": ["KimiK3ForConditionalGeneration"],
            "text_config": vars(self) | {"model_type": "kimi_linear", "mla_use_nope": True},
        }

    def save_pretrained(self, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(self.to_dict()))


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def named(**children):
    return nn.ModuleDict(children)


def activate(config, gate, up):
    if config.hidden_act == "silu":
        return F.silu(gate) * up
    if cap := config.activation_situ_linear_beta:
        up = cap * torch.tanh(up / cap)
    cap = config.activation_situ_beta
    return cap * torch.tanh(gate / cap) * torch.sigmoid(gate) * up


class Mlp(nn.Module):
    def __init__(self, config, outer, inner, names=("gate_proj", "up_proj", "down_proj")):
        super().__init__()
        self.config = config
        for name, sizes in zip(
            names, [(outer, inner), (outer, inner), (inner, outer)], strict=True
        ):
            self.add_module(name, linear(*sizes))

    def forward(self, x):
        gate, up, down = self.children()
        return down(activate(self.config, gate(x), up(x)))


class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        self.gate = linear(hidden, config.num_experts)
        self.gate.e_score_correction_bias = nn.Parameter(torch.zeros(config.num_experts))
        self.shared_experts = Mlp(config, hidden, inner * config.num_shared_experts)
        self.routed_expert_down_proj = nn.Identity()
        self.routed_expert_norm = nn.Identity()
        self.routed_expert_up_proj = nn.Identity()
        if latent := config.routed_expert_hidden_size:
            self.routed_expert_down_proj = linear(hidden, latent)
            self.routed_expert_up_proj = linear(latent, hidden)
            if config.latent_moe_use_norm:
                self.routed_expert_norm = nn.RMSNorm(latent, config.rms_norm_eps)
        self.experts = nn.ModuleList(
            Mlp(config, latent or hidden, inner, ("w1", "w3", "w2"))
            for _ in range(config.num_experts)
        )

    def forward(self, x):
        scores = self.gate(x).sigmoid()
        best = (scores + self.gate.e_score_correction_bias).topk(self.config.num_experts_per_token)
        weights = scores * torch.zeros_like(scores).scatter(1, best.indices, 1)
        if self.config.moe_renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        latent = self.routed_expert_down_proj(x)
        total = sum(weights[:, [e]] * expert(latent) for e, expert in enumerate(self.experts))
        total = self.routed_expert_norm(total * self.config.routed_scaling_factor)
        return self.routed_expert_up_proj(total) + self.shared_experts(x)


class LatentAttention(nn.Module):
    """It expands every key and value, which the server never does."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        own, shared, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.q_a_proj = linear(hidden, config.q_lora_rank)
        self.q_a_layernorm = nn.RMSNorm(config.q_lora_rank, _LATENT_EPS)
        self.q_b_proj = linear(config.q_lora_rank, heads * (own + shared))
        self.kv_a_proj_with_mqa = linear(hidden, rank + shared)
        self.kv_a_layernorm = nn.RMSNorm(rank, _LATENT_EPS)
        self.kv_b_proj = linear(rank, heads * (own + value))
        self.g_proj = linear(hidden, heads * value) if config.mla_use_output_gate else None
        self.o_proj = linear(heads * value, hidden)

    def forward(self, x):
        config, heads = self.config, self.config.num_attention_heads
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).unflatten(1, (heads, -1))
        latent, shared = self.kv_a_proj_with_mqa(x).tensor_split([config.kv_lora_rank], 1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(1, (heads, -1))
        k, v = expanded.tensor_split([config.qk_nope_head_dim], 2)
        k = torch.cat([k, shared[:, None].expand(-1, heads, -1)], 2)
        by_head = (each.transpose(0, 1) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1).flatten(1)
        return self.o_proj(mixed * self.g_proj(x).sigmoid() if self.g_proj else mixed)


class DeltaAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.own = own = SimpleNamespace(**config.linear_attn_config)
        hidden, width = config.hidden_size, own.num_heads * own.head_dim
        taps = own.short_conv_kernel_size
        for letter in "qkv":
            convolution = nn.Conv1d(width, width, taps, padding=taps - 1, groups=width, bias=False)
            self.add_module(f"{letter}_proj", linear(hidden, width))
            self.add_module(f"{letter}_conv1d", convolution)
        self.b_proj = linear(hidden, own.num_heads)
        self.f_a_proj = linear(hidden, own.head_dim)
        self.f_b_proj = linear(own.head_dim, width)
        self.A_log = nn.Parameter(torch.zeros(own.num_heads))
        self.dt_bias = nn.Parameter(torch.zeros(width))
        if own.use_full_rank_gate:
            self.g_proj = linear(hidden, width)
        else:
            self.g_a_proj = linear(hidden, own.head_dim)
            self.g_b_proj = linear(own.head_dim, width)
        self.o_norm = nn.RMSNorm(own.head_dim, config.rms_norm_eps)
        self.o_proj = linear(width, hidden)

    def convolved(self, letter, x):
        projected = self.get_submodule(f"{letter}_proj")(x)
        convolved = self.get_submodule(f"{letter}_conv1d")(projected.T).T[: len(x)]
        return F.silu(convolved).unflatten(1, (self.own.num_heads, -1))

    def forward(self, x):
        heads, dim = self.own.num_heads, self.own.head_dim
        q, k, v = (self.convolved(letter, x) for letter in "qkv")
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        forget = (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias).unflatten(1, (heads, dim))
        rate = self.A_log.exp()[:, None]
        bound = self.own.gate_lower_bound
        decay = (bound * (rate * forget).sigmoid() if bound else -rate * F.softplus(forget)).exp()
        strength = self.b_proj(x).sigmoid()
        state, outputs = torch.zeros(heads, dim, dim), []  # [head, key, value]
        for t in range(len(x)):
            state = state * decay[t, :, :, None]
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", strength[t], k[t], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / dim**0.5)
        gate = self.g_proj(x) if self.own.use_full_rank_gate else self.g_b_proj(self.g_a_proj(x))
        return self.o_proj(self.o_norm(torch.stack(outputs)).flatten(1) * gate.sigmoid())


class KimiK3(nn.Module):
    """It has as much of the interface of a transformers model as the tests use."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        model = named(
            embed_tokens=nn.Embedding(config.vocab_size, config.hidden_size),
            layers=nn.ModuleList(map(self.new_layer, range(config.num_hidden_layers))),
            norm=self.new_norm(),
            **self.new_query("output_attn"),
        )
        head = linear(config.hidden_size, config.vocab_size)
        self.language_model = named(model=model, lm_head=head)

    def new_norm(self):
        return nn.RMSNorm(self.config.hidden_size, self.config.rms_norm_eps)

    def new_query(self, name):
        if not self.config.attn_res_block_size:
            return {}
        projection = linear(self.config.hidden_size, 1)
        return {f"{name}_res_norm": self.new_norm(), f"{name}_res_proj": projection}

    def new_layer(self, index):
        config = self.config
        is_delta = index + 1 in config.linear_attn_config["kda_layers"]
        if index < config.first_k_dense_replace:
            mlp = {"mlp": Mlp(config, config.hidden_size, config.intermediate_size)}
        else:
            mlp = {"block_sparse_moe": Experts(config)}
        return named(
            input_layernorm=self.new_norm(),
            self_attn=DeltaAttention(config) if is_delta else LatentAttention(config),
            post_attention_layernorm=self.new_norm(),
            **mlp,
            **self.new_query("self_attention"),
            **self.new_query("mlp"),
        )

    def attend(self, owner, name, closed, running):
        """A block's input: attention over the closed sums and the running one."""
        if not closed:
            return running
        sums = torch.stack([*closed, running])
        scores = owner[f"{name}_res_proj"](owner[f"{name}_res_norm"](sums))
        return (scores.softmax(0) * sums).sum(0)

    def forward(self, inputs, **_):
        model, run = self.language_model.model, self.config.attn_res_block_size
        (ids,) = inputs
        closed, running = [], model.embed_tokens(ids)
        for index, layer in enumerate(model.layers):
            x = self.attend(layer, "self_attention", closed, running)
            if run and index % run == 0:
                closed, running = [*closed, running], 0
            running = running + layer.self_attn(layer.input_layernorm(x))
            x = self.attend(layer, "mlp", closed, running)
            mlp = layer.mlp if "mlp" in layer else layer.block_sparse_moe
            running = running + mlp(layer.post_attention_layernorm(x))
        hidden = model.norm(self.attend(model, "output_attn", closed, running))
        return SimpleNamespace(logits=self.language_model.lm_head(hidden)[None])

    @classmethod
    def from_config(cls, config):
        return cls(config)

    @classmethod
    def from_pretrained(cls, folder):
        text = json.loads(Path(folder, "config.json").read_text())["text_config"]
        model = cls(KimiK3Config(**text | {"model_type": KimiK3Config.model_type}))
        model.load_state_dict(load_file(Path(folder, "model.safetensors")))
        return model

    def save_pretrained(self, folder):
        self.config.save_pretrained(folder)
        save_file(self.state_dict(), Path(folder, "model.safetensors"), {"format": "pt"})
