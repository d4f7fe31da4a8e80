"""The two benchmark models, as Hugging Face folders."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("smollm2", "bench-delta")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")


def prepare(name, work):
    smollm2 = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    if name == "smollm2":
        return smollm2
    folder = work / name
    if not (folder / _TOKENIZER[-1]).exists():
        _save_random_weights(Path(__file__).with_name("bench-delta.json"), folder)
        for file in _TOKENIZER:
            shutil.copyfile(smollm2 / file, folder / file)
    return folder


def _save_random_weights(config_path, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(config_path.read_text()))
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
