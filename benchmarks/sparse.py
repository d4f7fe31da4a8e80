"""Sparse attention beside dense, at GLM-5's widths. docs/benchmarks.md has the method."""

import argparse
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.random_weights import load_random, quantising_quickly
from warmturn.cache.layout import StateClass
from warmturn.engine.machine import usable_cores
from warmturn.engine.options import EngineOptions
from warmturn.kernels.step import PAGE_TOKENS, Chunk, PageTables

TOP_K = 2048
DEPTHS = (TOP_K, 4 * TOP_K, 16 * TOP_K, 64 * TOP_K)
TURN_TOKENS = 32
# Two of GLM-5's 78 layers, and as large a share of its vocabulary. A token takes 8 experts, as it
# does of GLM-5's 256.
COMMON = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "vocab_size": 4096,
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 8,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": max(DEPTHS) + 4 * TURN_TOKENS,
}
INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": TOP_K}
MODELS = {
    "sparse": COMMON | INDEXER | {"model_type": "glm_moe_dsa"},
    "dense": COMMON | {"model_type": "deepseek_v3"},
}


def step_s(loaded, depth, count):
    """The time of one step of `count` tokens, after a history that fills the pool's first pages."""
    width = loaded.spec.geometry.page_blocks(StateClass.FULL)
    pages = -(-(depth + count) // PAGE_TOKENS)
    nothing = np.zeros((1, 0), np.int32)
    full = np.arange(pages * width, dtype=np.int32).reshape(pages, width)
    chunk = Chunk(
        np.arange(count, dtype=np.int32), depth, 1, PageTables(full, nothing, nothing), {}
    )
    start = time.perf_counter()
    loaded.parts.kernels.run([chunk])
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=["int4", "int8"], default="int4")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument(
        "--rounds", type=int, default=9, help="of decoding, in which models alternate"
    )
    arguments = parser.parse_args()
    options = EngineOptions(
        device="cpu",
        device_cache="400MiB",
        threads=arguments.threads,
        quantization=arguments.quantization,
    )
    with ExitStack() as opened, quantising_quickly():
        loaded = {}
        for name, settings in MODELS.items():
            folder = Path(opened.enter_context(tempfile.TemporaryDirectory()))
            loaded[name] = opened.enter_context(closing(load_random(settings, folder, options)))
            pool = loaded[name].parts.offload.codec.memory.tensor
            pool.normal_(generator=torch.Generator().manual_seed(0))
        print("| Step | Depth | Sparse (ms) | Dense (ms) | Ratio |\n" + "|---" * 5 + "|")
        steps = (("Decode", 1, arguments.rounds), (f"{TURN_TOKENS} new tokens", TURN_TOKENS, 2))
        for title, count, rounds in steps:
            for depth in DEPTHS:
                times = [
                    [step_s(each, depth, count) for each in loaded.values()] for _ in range(rounds)
                ]
                sparse_s, dense_s = np.array(times).T
                cells = (f"{1e3 * median(each):,.0f}" for each in (sparse_s, dense_s))
                ratio = f"{median(dense_s / sparse_s):.2f}"
                print("|", " | ".join([title, f"{depth:,}", *cells, ratio]), "|", flush=True)


if __name__ == "__main__":
    main()
