"""Loads a model of a given shape, with random weights that are made on the device as they are read.

No checkpoint is written, so a model may be larger than the disk and the host's memory.
"""

import json
from functools import partial
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from warmturn.engine.startup import load
from warmturn.kernels.coding import encode
from warmturn.model.decoder import record
from warmturn.model.stored import Stored
from warmturn.model.weights import Weights

_END = "<|end|>"
_DEVIATION = 0.02
_NARROWEST_MATRIX = 16  # A narrower tensor is a convolution's, which is prepared on the host.


def load_random(settings, folder, options):
    """`settings` are those of a config.json. The empty `folder` gets that file and a tokenizer."""
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors").touch()
    _save_tokenizer(folder)
    with patch("warmturn.engine.models.read_tensors", partial(_tensors, options.device)):
        return load(str(folder), options)


def quantising_quickly():
    """In this context a few rows are quantised and repeated, since all would take minutes."""

    def encode_few(rows, coding):
        return encode(rows[:16], coding)[torch.arange(len(rows)) % 16]

    return patch("warmturn.model.weights.encode", encode_few)


def _tensors(device, source, files, config):
    asked = Weights()
    record(config.decoder, asked, config.tied, "bfloat16")
    return {
        name: Stored(source.folder, name, shape, "BF16", partial(_fetch, shape, device))
        for name, shape in asked._expected.items()
    }


def _fetch(shape, device, index):
    wanted = torch.empty(shape, device="meta")[index].shape
    if len(shape) == 1 or shape[-1] < _NARROWEST_MATRIX:
        return torch.empty(wanted, dtype=torch.bfloat16).uniform_(0.1, 1)
    return torch.empty(wanted, dtype=torch.bfloat16, device=device).normal_(0, _DEVIATION)


def _save_tokenizer(folder):
    """It has a token for each byte. The rest of the model's vocabulary has no text."""
    pieces = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END).save_pretrained(folder)
