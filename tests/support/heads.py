"""Tiny EAGLE-3, DFlash and DSpark checkpoints with random weights, and a record of a rig's drafts.

These checkpoints are for the tests that need no oracle. `tests/speculation/test_parity.py` serves
those that `speculators` itself has saved.
"""

import json

import torch
from safetensors.torch import save_file

from tests.support.models import FULL, SLIDING, VOCAB
from warmturn.kernels.step import AsyncRunner

WIDTH, INNER, DRAFT_VOCAB, RANK = 64, 48, 200, 16
LAYERS = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 20,
}


def save_head(folder, method, verifier=None, edit=lambda tensors: None, **settings):
    """`settings` go in its config.json, and `edit` may change its tensors."""
    is_eagle = method == "eagle3"
    config = {
        "speculators_model_type": method,
        "transformer_layer_config": LAYERS,
        "draft_vocab_size": DRAFT_VOCAB,
        "speculators_config": {"verifier": verifier or {}},
    }
    if is_eagle:
        config["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    else:
        config |= {"aux_hidden_state_layer_ids": [0, 1, 2], "mask_token_id": 1, "block_size": 4}
    shapes = {"fc": (WIDTH, 3 * WIDTH), "norm": (WIDTH,), "lm_head": (DRAFT_VOCAB, WIDTH)}
    shapes["layers.0.hidden_norm" if is_eagle else "hidden_norm"] = (WIDTH,)
    for layer in range(2):
        inputs = 2 * WIDTH if is_eagle and not layer else WIDTH
        own = {
            "self_attn.q_proj": (WIDTH, inputs),
            "self_attn.k_proj": (WIDTH // 2, inputs),
            "self_attn.v_proj": (WIDTH // 2, inputs),
            "self_attn.o_proj": (WIDTH, WIDTH),
            "mlp.gate_proj": (INNER, WIDTH),
            "mlp.up_proj": (INNER, WIDTH),
            "mlp.down_proj": (WIDTH, INNER),
            "input_layernorm": (WIDTH,),
            "post_attention_layernorm": (WIDTH,),
        }
        own |= {} if is_eagle else {"self_attn.q_norm": (16,), "self_attn.k_norm": (16,)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    tensors = {"d2t": torch.arange(DRAFT_VOCAB) // 4}
    if method == "dspark":
        config["markov_rank"] = RANK
        shapes["markov_head.markov_w1"] = (VOCAB, RANK)
        shapes["markov_head.markov_w2"] = (DRAFT_VOCAB, RANK)
        shapes["confidence_head.proj"] = (1, WIDTH + RANK)
        tensors["confidence_head.proj.bias"] = torch.ones(1)
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = noise / shape[1] ** 0.5 if shape[1:] else 1 + noise / 5
    edit(tensors)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def watched(rig):
    """The rig's `drafts` gets each row of logits that its drafter gives. With DSpark's Markov head,
    `biased` also gets those after the bias."""
    rig.drafts, rig.biased = [], []
    if drafter := rig.loaded.drafter:
        _watch(drafter.kernels, rig.drafts)
        if drafter.second_kernels:
            _watch(drafter.second_kernels, rig.biased)
    return rig


def _watch(kernels, rows):
    if isinstance(kernels, AsyncRunner):
        submit = kernels.submit

        def submitted(chunks, sampling):
            samples = submit(chunks, sampling)
            rows.extend(kernels.logits(row).tolist() for row in range(len(sampling)))
            return samples

        kernels.submit = submitted
        return
    run = kernels.run

    def recorded(chunks):
        logits = run(chunks)
        rows.extend(logits.values.tolist())
        return logits

    kernels.run = recorded


def drafted(rig, prompt, **options):
    """Runs a request on a watched rig. Returns its ticket, and the logits of all its drafts."""
    rig.drafts.clear()
    rig.biased.clear()
    ticket = rig.run(prompt, **{"max_tokens": 30} | options)
    assert rig.drafts
    return ticket, rig.drafts + rig.biased
