"""Requests with documents as content parts, and CacheBlend written plainly with transformers."""

import math
import string

import numpy as np
import torch
from transformers import DynamicCache

from warmturn.protocol.completions.bodies import ChatBody
from warmturn.request import Request, Sampling

QUESTION = "Which one?"


def document(seed, words=14):
    """With the tiny models' tokenizer, a word and its space are five tokens."""
    letters = np.random.default_rng(seed).choice(list(string.ascii_lowercase), (words, 4))
    return " ".join(map("".join, letters))


def chat(order, words=14, question=QUESTION):
    texts = [*(document(seed, words) for seed in order), question]
    return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]


def request(rig, messages, share=True, salt=None, max_tokens=4, **sampling):
    body = ChatBody.of({"messages": messages, "cache_blend": share})
    template = rig.loaded.template
    prompt = template.render(body.dialogue())
    sampling = {"temperature": 0, "ignore_eos": True, "logprobs": 3} | sampling
    sampled = Sampling(max_tokens=max_tokens, **sampling)
    return Request(prompt, sampled, salt, blend=body.blend(prompt, template))


def ask(rig, *arguments, **options):
    ticket = rig.add(request(rig, *arguments, **options))
    rig.drain()
    assert ticket.error is None
    report = ticket.report
    assert ticket.cached + sum(report["computed"].values()) == len(ticket.prompt)
    return ticket


@torch.no_grad()
def oracle_logprobs(model, asked, reply, is_latent=False):
    """The log-probability of each token of a reply, after a blend without any exact prefix.

    It rotates nothing: each part is computed at the positions where the prompt has it.
    """
    ids = [*asked.prompt.token_ids, *reply]

    def forward(tokens, position, past=()):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys[:, :, :position], values[:, :, :position], layer)
        positions = torch.arange(position, position + len(tokens))[None]
        out = model(torch.tensor([tokens]), position_ids=positions, past_key_values=cache)
        own = [(each.keys, each.values) for each in cache.layers]
        return out.logits[0], [[half[:, :, -len(tokens) :] for half in each] for each in own]

    def write(position, new):
        for layer, halves in zip(kv, new, strict=True):
            for whole, half in zip(layer, halves, strict=True):
                whole[:, :, position : position + half.shape[2]] = half

    _, true = forward(ids, 0)
    kv = [[half.clone() for half in layer] for layer in true]
    placed = []
    for part in asked.blend.parts:
        at, skipped = part.positions, len(part.lead)
        _, own = forward([*part.lead, *ids[at.start : at.stop]], at.start - skipped)
        write(at.start, [[half[:, :, skipped:] for half in layer] for layer in own])
        placed += [each for each in at if each < asked.blend.end]
    stale = set(placed)
    if count := math.ceil(asked.blend.share * len(placed)):
        halves = (0, 1) if is_latent else (0,)  # Those two are then the latent and the rope's key.
        deviations = sum((kv[1][i] - true[1][i]).square().sum((0, 1, 3)) for i in halves)
        stale -= set(sorted(placed, key=lambda at: -deviations[at])[:count])
        kv[:2] = true[:2]
    last = max(placed) + 1
    for position in sorted(set(range(min(placed), last)) - stale):
        write(position, forward([ids[position]], position, kv)[1])
    logits = forward(ids[last:], last, kv)[0][-len(reply) - 1 : -1]
    return logits.log_softmax(-1)[torch.arange(len(reply)), reply].numpy()
