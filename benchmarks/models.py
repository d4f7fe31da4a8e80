"""The benchmark models, as Hugging Face folders and as llama.cpp's files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import random_gguf
from warmturn.model.config import read_config
from warmturn.model.decoder import record
from warmturn.model.gguf.files import GgufShards
from warmturn.model.gguf.header import read_header
from warmturn.model.hub import Repository
from warmturn.model.source import Source
from warmturn.model.weights import Weights

TRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "smollm3-3b": "HuggingFaceTB/SmolLM3-3B",
}
NAMES = ("smollm2", "bench-delta")
HYBRID_MOE = "bench-hybrid-moe"  # It exists only as a Q4_K_M file.
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")


def prepare(name, work):
    if name in TRAINED:
        source = Source(TRAINED[name])
        source.weight_files()
        Repository(source.name, source.folder.name).download(list(_TOKENIZER))  # for the peers
        return source.folder
    folder = work / name
    if not (folder / _TOKENIZER[-1]).exists():
        smollm2 = prepare("smollm2", work)
        _save_random_weights(Path(__file__).with_name(f"{name}.json"), folder)
        for file in _TOKENIZER:
            shutil.copyfile(smollm2 / file, folder / file)
    return folder


def layout(folder, kv_dtype="bfloat16"):
    config = read_config(folder)
    return record(config.decoder, Weights(), config.tied, kv_dtype).layout


def gguf(tree, name, folder, work, kind):
    """The model in one of llama.cpp's float formats. `tree` is its source."""
    path = work / f"{name}-{kind}.gguf"
    if not path.exists():
        convert = [sys.executable, tree / "convert_hf_to_gguf.py", folder, "--outtype", kind]
        convert += ["--outfile", path, *(["--no-mtp"] if name == "bench-delta" else [])]
        subprocess.run(convert, check=True, stdout=sys.stderr)
    return path


def quantised_gguf(tree, name, work, kind):
    """The model in a format of llama-quantize's, which may also be `bf16`."""
    path = work / f"{name}-{kind}.gguf"
    if path.exists():
        return path
    if kind == "bf16":
        return gguf(tree, name, prepare(name, work), work, kind)
    unfinished = path.with_suffix(".part")
    if name == HYBRID_MOE:
        metadata, _ = gguf_header(quantised_gguf(tree, "smollm2", work, "bf16"))
        random_gguf.write(unfinished, metadata)
    else:
        whole = quantised_gguf(tree, name, work, "bf16")
        command = [tree / "build/bin/llama-quantize", whole, unfinished, kind]
        subprocess.run(command, check=True, capture_output=True)
    return unfinished.rename(path)


def gguf_header(path):
    """A file's metadata, and the table of its tensors."""
    return read_header(GgufShards.of_file(path).files[0])


def _save_random_weights(config_path, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(config_path.read_text()))
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
