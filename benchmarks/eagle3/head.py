"""An EAGLE-3 head for a Llama, in the form in which `speculators` saves one."""

import copy
import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama


class Head(nn.Module):
    """One decoder layer. Its embedding and its output head are the model's, and are not trained.

    `vocabulary` has the ids that it can guess, in rising order.
    """

    def __init__(self, model, vocabulary):
        super().__init__()
        self.config = config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.tie_word_embeddings = 1, False
        self.layer_ids = layer_ids(model)
        width = config.hidden_size
        self.fc = nn.Linear(len(self.layer_ids) * width, width, bias=False)
        self.layers = nn.ModuleList([_Layer(config)])
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.norm.weight.data.copy_(model.model.norm.weight)
        self.embed_tokens = nn.Embedding.from_pretrained(model.model.embed_tokens.weight.detach())
        self.lm_head = nn.Linear(width, len(vocabulary), bias=False).requires_grad_(False)
        self.lm_head.weight.data = model.lm_head.weight.detach()[vocabulary]
        self.rotary_emb = llama.LlamaRotaryEmbedding(config)
        self.register_buffer("d2t", vocabulary - torch.arange(len(vocabulary)))
        self.register_buffer("t2d", torch.isin(torch.arange(config.vocab_size), vocabulary))

    def forward(self, states, ids, steps):
        """Yields the input of `lm_head` at each step of a draft from every position.

        Step `s` at position `t` has the model's `states` up to `t`, and `ids` up to `t + s + 1`.
        """
        length = states.shape[1]
        hidden, keys, values = self.fc(states).float(), [], []
        seen = torch.ones(length, length, dtype=torch.bool).tril()
        for step in range(steps):
            ids = ids.roll(-1, 1)
            rotation = self.rotary_emb(hidden, torch.arange(length)[None] + step + 1)
            embedded = self.embed_tokens(ids).float()
            hidden = self.layers[0](embedded, hidden, rotation, keys, values, seen)
            yield self.norm(hidden)
            # Of the later steps, a position sees only those of its own draft.
            seen = torch.cat([seen, torch.eye(length, dtype=torch.bool)], 1)

    def save(self, folder, model_name, draft_tokens):
        proposal = {"proposal_type": "greedy", "speculative_tokens": draft_tokens}
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_version": "0.9.0",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [proposal | {"accept_tolerance": 0.0, "verifier_accept_k": 1}],
                "verifier": {
                    "architectures": self.config.architectures,
                    "name_or_path": model_name,
                },
            },
            "transformer_layer_config": self.config.to_diff_dict() | {"dtype": "bfloat16"},
            "draft_vocab_size": len(self.d2t),
            "eagle_aux_hidden_state_layer_ids": self.layer_ids,
            "target_hidden_size": None,
            "dtype": "bfloat16",
            "norm_before_residual": True,
            "norm_before_fc": False,
            "fc_norm": False,
            "norm_output": False,
            "embed_requires_grad": False,
            "tie_word_embeddings": False,
        }
        tensors = {
            name: tensor.bfloat16() if tensor.is_floating_point() else tensor
            for name, tensor in self.state_dict().items()
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def layer_ids(model):
    """The layers whose inputs a head reads. These are the defaults of `speculators`."""
    layers = model.config.num_hidden_layers
    return [2, layers // 2, layers - 3]


class _Layer(nn.Module):
    """Llama's layer, but its attention reads an embedding beside each hidden state."""

    def __init__(self, config):
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads, config.num_key_value_heads
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": nn.Linear(2 * width, queries * self.head_dim, bias=False),
                "k_proj": nn.Linear(2 * width, keys * self.head_dim, bias=False),
                "v_proj": nn.Linear(2 * width, keys * self.head_dim, bias=False),
                "o_proj": nn.Linear(queries * self.head_dim, width, bias=False),
            }
        )
        self.mlp = llama.LlamaMLP(config)
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.hidden_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)

    def forward(self, embedded, hidden, rotation, keys, values, seen):
        """Adds this step's keys and values to those of the steps before."""
        hidden = self.hidden_norm(hidden)
        both = torch.cat([self.input_layernorm(embedded), hidden], -1)
        query, key, value = (
            self.self_attn[name](both).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        query, key = llama.apply_rotary_pos_emb(query, key, *rotation)
        keys.append(key)
        values.append(value)
        mixed = nn.functional.scaled_dot_product_attention(
            query, torch.cat(keys, 2), torch.cat(values, 2), seen, enable_gqa=True
        )
        hidden = hidden + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
