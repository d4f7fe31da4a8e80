"""What quantised KV holds, loses and costs. docs/benchmarks.md has the method."""

import argparse
import time
from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks import models
from benchmarks.divergence import CHUNK_TOKENS, TEXT, logprobs
from warmturn import LLM
from warmturn.chat.tokenizer import Tokenizer

DTYPES = ("bfloat16", "int8", "fp8")
GENERATED = 32
ROUNDS = 7


def divergences(folder, chunk_count):
    """The mean KL divergence of each dtype from float32, with the same weights."""
    ids = np.array(Tokenizer(folder).encode(TEXT)[: chunk_count * CHUNK_TOKENS], np.int32)
    chunks = ids.reshape(chunk_count, CHUNK_TOKENS)

    def run(dtype):
        options = {"kv_cache_dtype": dtype, "device_cache": "1GiB"}
        return np.concatenate(list(logprobs(folder, None, chunks, **options)))

    exact = run("float32")
    for dtype in DTYPES:
        yield dtype, (np.exp(exact) * (exact - run(dtype))).sum(1).mean()


def decode_rates(folder, context):
    """Each dtype's tokens a second after a long prompt. The dtypes take turns."""
    prompt = np.random.default_rng(0).integers(1000, 40000, context).tolist()
    rates = {dtype: [] for dtype in DTYPES}
    with ExitStack() as opened:
        llms = {
            dtype: opened.enter_context(LLM(folder, kv_cache_dtype=dtype, device_cache="1GiB"))
            for dtype in DTYPES
        }
        for llm in llms.values():
            llm.complete(prompt, max_tokens=1)
        for _ in range(ROUNDS):
            for dtype, llm in llms.items():
                start = time.perf_counter()
                llm.complete(prompt, max_tokens=GENERATED, temperature=0, ignore_eos=True)
                rates[dtype].append(GENERATED / (time.perf_counter() - start))
    return {dtype: np.array(each) for dtype, each in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trained", nargs="*", default=models.TRAINED, help="for divergence")
    parser.add_argument("--chunks", type=int, default=2, help=f"of {CHUNK_TOKENS} tokens")
    parser.add_argument("--context", type=int, default=4096, help="to decode after; 0 skips that")
    arguments = parser.parse_args()
    print("| Model | KV | Tokens held | KL divergence |\n" + "|---" * 4 + "|")
    for name in arguments.trained:
        folder = models.prepare(name, None)
        for dtype, divergence in divergences(folder, arguments.chunks):
            sizes = [
                models.layout(folder, each).full_bytes_per_token for each in (DTYPES[0], dtype)
            ]
            print(
                f"| {name} | {dtype} | {sizes[0] / sizes[1]:.2f} | {divergence:.4f} |", flush=True
            )
    if arguments.context:
        rates = decode_rates(models.prepare("smollm2", None), arguments.context)
        print("\n| KV | Decode | Ratio |\n" + "|---" * 3 + "|")
        for dtype, own in rates.items():
            print(f"| {dtype} | {median(own):.0f} | {median(own / rates[DTYPES[0]]):.2f} |")


if __name__ == "__main__":
    main()
