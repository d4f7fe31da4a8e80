"""Makes heads with the `speculators` package, saves them, and drafts greedily with them.

It runs in a process of its own, since that package needs an older transformers. Its argument is a
folder with `cases.pt`. It saves each case's head in a folder there, and the drafts in `drafts.pt`.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from speculators.models.dflash.core import DFlashDraftModel
from speculators.models.dspark.core import DSparkDraftModel
from speculators.models.eagle3.core import Eagle3DraftModel
from transformers import AutoConfig

HEADS = {"eagle3": Eagle3DraftModel, "dflash": DFlashDraftModel, "dspark": DSparkDraftModel}
FROM_THE_MODEL = ("embed_tokens", "lm_head", "verifier_")


def make_head(case):
    layers = AutoConfig.for_model(**case["layers"])
    size = case["arguments"]["draft_vocab_size"]
    kept = torch.randperm(layers.vocab_size)[:size].sort().values
    t2d = torch.zeros(layers.vocab_size, dtype=torch.bool).index_fill(0, kept, True)
    head = HEADS[case["method"]].from_training_args(
        layers,
        t2d,
        kept - torch.arange(size),
        verifier_name_or_path=case["model"],
        draft_attn_impl="eager",
        **case["arguments"],
    )
    for name, weight in head.named_parameters():
        if name.startswith(FROM_THE_MODEL):
            continue
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(0, 1 if "markov_w1" in name else weight.shape[-1] ** -0.5)
    return head.eval(), kept


def padded(values, length):
    return torch.cat([values, values.new_zeros(length - len(values), *values.shape[1:])])[None]


def eagle3(head, kept, hidden, ids, count):
    """Row i takes the hidden states of token i and token i + 1, and each later step of its
    training-time test takes the next token."""
    row = len(ids) - 2
    length = len(ids) + count
    logits = []
    hook = head.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0, row]))
    for steps in range(1, count + 1):
        logits.clear()
        documents = torch.zeros(1, length, dtype=torch.long)
        head(padded(hidden, length), padded(ids[1:], length), documents, ttt_steps=steps)
        ids = torch.cat([ids, kept[logits[-1].argmax()][None]])
    hook.remove()
    return {"logits": torch.stack(logits), "tokens": ids[-count:]}


def block(head, kept, hidden, ids, count):
    """DSpark reads the tokens before each slot from its input, so it is run for each in turn."""
    anchor = len(ids) - 1
    length = anchor + 2 * head.block_size + 1
    first = 0 if head.config.sample_from_anchor else 1
    is_anchor = (torch.arange(length) == anchor)[None].float()
    documents = torch.zeros(1, length, dtype=torch.long)
    last_hidden = torch.zeros(1, length, head.hidden_size)
    for slot in range(first, first + count):
        with patch(f"{type(head).__module__}.compute_metrics", return_value=(0, {})) as metrics:
            inputs = (padded(hidden, length), padded(ids, length), is_anchor, last_hidden)
            head(*inputs, documents, max_anchors=1)
        logits, _, third, *_ = metrics.call_args.args
        ids = torch.cat([ids, kept[logits[0, slot].argmax()][None]])
    found = {"logits": logits[0, first : first + count], "tokens": ids[-count:]}
    if getattr(head, "confidence_head", None):
        found["confidences"] = third[0, first : first + count].sigmoid()
    return found


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    drafts = {}
    for name, case in torch.load(folder / "cases.pt").items():
        head, kept = make_head(case)
        head.save_pretrained(folder / name)
        draft = eagle3 if case["method"] == "eagle3" else block
        drafts[name] = {
            end: draft(head, kept, case["hidden"][: end - 1], case["ids"][:end], case["count"])
            for end in case["ends"]
        }
    torch.save(drafts, folder / "drafts.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
