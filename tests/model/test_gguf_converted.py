"""Models that llama.cpp's own converter has written, and its published vocabularies."""

import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from tests.support import llama_cpp_convert, models
from tests.support.gguf_files import dequantised
from tests.support.rig import tokens
from warmturn.chat.tokenizer import Tokenizer
from warmturn.model.gguf.header import GgufFile, read_header
from warmturn.model.gguf.tokenizer import tokenizer_files

ORIGINAL = {"rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
CASES = {  # A family of `models`, and changes to its config.
    "llama": ("llama", {}),
    "llama with biases and its rope": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    ),
    "smollm3": ("llama", {"model_type": "smollm3", "num_hidden_layers": 4}),
    "qwen2": ("qwen2", {}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "mixtral": ("mixtral", {"sliding_window": None}),
}


@pytest.fixture(scope="module")
def tree(request):
    if not (found := request.config.getoption("--llama-cpp")):
        pytest.skip("this needs llama.cpp's source: give --llama-cpp")
    return Path(found)


@pytest.fixture(scope="module")
def converted(request, tree, tmp_path_factory):
    """The folder of each selected case, with its f32.gguf and its q8_0.gguf."""
    chosen = [getattr(item, "callspec", None) for item in request.session.items]
    names = {spec.params["gguf_case"] for spec in chosen if spec and "gguf_case" in spec.params}
    folders = {}
    for name in sorted(names):
        family, overrides = CASES[name]
        model = models.make_model(family, **overrides)
        folders[name] = models.save(model, tmp_path_factory.mktemp(family))
    for outtype in ("f32", "q8_0"):
        command = [sys.executable, llama_cpp_convert.__file__, tree, outtype, *folders.values()]
        subprocess.run(command, check=True, capture_output=True)
    return folders


def scores(rig):
    ticket = rig.run(tokens(150), max_tokens=0, score_prompt=True)
    return np.array([score.logprob for score in ticket.output.prompt_scores])


@pytest.mark.parametrize("gguf_case", CASES)
def test_a_converted_model_matches_its_original(gguf_case, converted, make_rig):
    folder = converted[gguf_case]
    assert not [error.read_text() for error in folder.glob("*.error")]
    oracle = models.load(folder)
    expected = models.oracle_logprobs(oracle, tokens(150))
    assert abs(scores(make_rig(folder / "f32.gguf")) - expected).max() < 1e-3
    # Quantised rows and columns are rearranged in another way than floats are.
    quantised, options = folder / "q8_0.gguf", {"kv_cache_dtype": "float32"}
    expected = scores(make_rig(dequantised(quantised, folder / "decoded.gguf"), **options))
    assert abs(scores(make_rig(quantised, kernels="reference", **options)) - expected).max() < 1e-3
    assert np.median(abs(scores(make_rig(quantised, **options)) - expected)) < 0.05


@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "refact"]
)
def test_a_published_vocabulary_gives_the_ids_of_its_original_tokenizer(name, tree):
    """llama.cpp keeps what each original gave for some hard texts."""
    path = tree / f"models/ggml-vocab-{name}.gguf"
    metadata, _ = read_header(GgufFile(name, path.stat().st_size, lambda: path.open("rb")))
    tokenizer = Tokenizer(tokenizer_files(metadata))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().split("\n")
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=False):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # Transformers' tokenizer composes accents, and these ids are without that.
        ids = list(map(int, line.split()))
        assert tokenizer.encode(text, False) == ids
        assert tokenizer.decode(ids) == text
