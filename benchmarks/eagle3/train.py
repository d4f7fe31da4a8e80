"""Trains an EAGLE-3 head for SmolLM2-135M on the model's own replies."""

import argparse
import json
import random
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import models
from benchmarks.eagle3 import conversations
from benchmarks.eagle3.head import Head, layer_ids
from warmturn import LLM

CONVERSATIONS, VOCABULARY = 1000, 8192
# The draft's length in each epoch. Steps after the first teach a head to read its own output.
EPOCHS = (1, 1, 1, 1, 3)
LATER_STEP_WEIGHT = 0.6
BATCH, LEARNING_RATE, WEIGHT_DECAY = 2, 1.5e-3, 0.1
VALIDATION_SHARE = 0.03
PAD_TO = 32  # torch compiles a bfloat16 kernel for each shape that it meets


@dataclass(frozen=True)
class Batch:
    """Conversations, and what the model computed for them. Each starts [conversation, position]."""

    ids: torch.Tensor
    is_scored: torch.Tensor  # whether the position is in or after the first reply
    states: torch.Tensor  # the inputs of the layers that the head reads, side by side
    final: torch.Tensor  # the input of the model's output head


def train(folder, written, vocabulary_size=VOCABULARY, epochs=EPOCHS, seed=0):
    """A head for the model in `folder`, from the conversations of `conversations.write`."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    is_fast = torch.cpu._is_avx512_bf16_supported()  # Elsewhere bfloat16 is emulated.
    dtype = torch.bfloat16 if is_fast else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    head = Head(model, _commonest(written, model.config.vocab_size, vocabulary_size))
    by_length = sorted(written, key=lambda conversation: len(conversation[0]))
    batches = [_run(model, by_length[i : i + BATCH]) for i in range(0, len(written), BATCH)]
    rng.shuffle(batches)
    scale = _normalise(batches)
    validation = [batches.pop() for _ in range(max(1, int(len(batches) * VALIDATION_SHARE)))]

    weights = [weight for weight in head.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(
        weights, LEARNING_RATE, (0.9, 0.95), 1e-8, WEIGHT_DECAY, fused=True
    )
    total = len(epochs) * len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda done: min(20 * (done + 1) / total, 1 - done / total)
    )
    for number, steps in enumerate(epochs, 1):
        start = time.perf_counter()
        for batch in rng.sample(batches, len(batches)):
            with torch.autocast("cpu", enabled=is_fast):
                loss = _loss(head, batch, steps)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        with torch.autocast("cpu", enabled=is_fast):
            shares = ", ".join(f"{s:.1%}" for s in _agreement(model, head, validation, max(epochs)))
        took_s = time.perf_counter() - start
        print(f"Epoch {number}, {took_s:.0f} s: each step agrees on {shares}", flush=True)
    head.fc.weight.data /= scale
    return head


def _commonest(written, model_size, size):
    """The draft vocabulary. Ties go to the lower id, which in a BPE is the commoner token."""
    replies = torch.tensor([token for ids, start in written for token in ids[start:]])
    counts = replies.bincount(minlength=model_size)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


@torch.no_grad()
def _run(model, written):
    length = -(-max(len(ids) for ids, _ in written) // PAD_TO) * PAD_TO
    padded = torch.tensor([ids + [0] * (length - len(ids)) for ids, _ in written])
    scored = [[start <= at < len(ids) - 1 for at in range(length)] for ids, start in written]
    output = model.model(padded, output_hidden_states=True, use_cache=False)
    states = torch.cat([output.hidden_states[layer] for layer in layer_ids(model)], -1)
    return Batch(padded, torch.tensor(scored), states, output.last_hidden_state)


def _normalise(batches):
    """Divides each channel of the states by its size, since a few are far larger than the rest."""
    squares = [batch.states[batch.is_scored].float().square().mean(0) for batch in batches]
    scale = torch.stack(squares).mean(0).sqrt()
    for batch in batches:
        batch.states.div_(scale)
    return scale


def _drafts(head, batch, steps):
    """For each step, the head's logits and the model's final states for the same tokens."""
    for ahead, hidden in enumerate(head(batch.states, batch.ids, steps), 1):
        is_scored = batch.is_scored[:, ahead:]
        yield head.lm_head(hidden[:, :-ahead][is_scored]), batch.final[:, ahead:][is_scored]


def _loss(head, batch, steps):
    """The cross-entropy with the model's distribution over the draft vocabulary."""
    return sum(
        LATER_STEP_WEIGHT**step
        * torch.nn.functional.cross_entropy(logits, head.lm_head(final).softmax(-1))
        for step, (logits, final) in enumerate(_drafts(head, batch, steps))
    )


@torch.no_grad()
def _agreement(model, head, batches, steps):
    """How often each step guesses the model's likeliest token, given the right ones before it."""
    agreed = [[] for _ in range(steps)]
    for batch in batches:
        for step, (logits, final) in enumerate(_drafts(head, batch, steps)):
            guesses = logits.argmax(-1)
            agreed[step].append(guesses + head.d2t[guesses] == model.lm_head(final).argmax(-1))
    return [torch.cat(step).float().mean().item() for step in agreed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--head", type=Path, help="where to save it; WORK/eagle3 by default")
    parser.add_argument("--conversations", type=int, default=CONVERSATIONS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if arguments.conversations <= BATCH:
        parser.error(f"--conversations must be over {BATCH}, since one batch is for validation")
    arguments.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)
    start = time.perf_counter()
    folder = models.prepare("smollm2", arguments.work)

    kept = arguments.work / f"eagle3-conversations-{arguments.conversations}-{arguments.seed}.json"
    if not kept.exists():
        # int8 writes twice as fast. The head still learns from the unquantised model's logits.
        options = {"device": "cpu", "device_cache": "1GiB", "quantization": "int8"}
        tokenizer = AutoTokenizer.from_pretrained(folder)
        with LLM(folder, threads=arguments.threads, **options) as llm:
            written = conversations.write(llm, tokenizer, arguments.conversations, arguments.seed)
        kept.write_text(json.dumps(written))
    written = json.loads(kept.read_text())
    tokens = sum(len(ids) - first for ids, first in written)
    print(f"{tokens:,} tokens to learn from, after {time.perf_counter() - start:.0f} s", flush=True)

    head = train(folder, written, seed=arguments.seed)
    saved = arguments.head or arguments.work / "eagle3"
    head.save(saved, models.TRAINED["smollm2"], max(EPOCHS))
    print(f"Saved the head in {saved}, after {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
