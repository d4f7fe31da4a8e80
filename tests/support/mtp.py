"""A tiny Qwen3.5 with a prediction head, and that head in plain PyTorch.

`transformers` has no such head. This one follows vLLM's `qwen3_5_mtp.py`, with Qwen3.5's layers.
"""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import models


class Head(nn.Module):
    """Its weights have the names that the published checkpoints give them, after `mtp.`."""

    def __init__(self, model):
        super().__init__()
        body, width = model.model, model.config.hidden_size
        full = model.config.layer_types.index(models.FULL)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([copy.deepcopy(body.layers[full])])
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(body.norm))

    def forward(self, model, next_ids, hidden):
        """Row i takes the hidden state at i, and token i + 1."""
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor([next_ids])))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], dim=-1))
        angles = model.model.rotary_emb(x, torch.arange(len(next_ids)).expand(3, 1, -1))
        mask = torch.ones(len(next_ids), len(next_ids), dtype=torch.bool).tril()[None, None]
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))


def save_with_head(folder, family="qwen3_5"):
    model = models.make_model(family)
    head, path = models.randomise(Head(model)), models.save(model, folder) / "model.safetensors"
    stored = load_file(path) | {f"mtp.{name}": each for name, each in head.state_dict().items()}
    save_file({name: tensor.clone() for name, tensor in stored.items()}, path, {"format": "pt"})
    return model, head


@torch.no_grad()
def draft_logits(model, head, ids, count):
    """Of each token of a greedy draft that follows the ids."""
    hidden = model.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
    next_ids, rows = list(ids[1:]), []
    for _ in range(count):
        last = head(model, next_ids, hidden)[:, -1:]
        rows.append(model.lm_head(last)[0, 0].numpy())
        hidden = torch.cat([hidden, last], dim=1)
        next_ids.append(int(rows[-1].argmax()))
    return rows
