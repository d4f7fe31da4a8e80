"""Prefill and decode on a GPU, through the engine, beside `transformers` and the hardware's limit.

docs/benchmarks.md gives the method.
"""

import argparse
import gc
import logging
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.random_weights import load_random
from warmturn.check.driver import Driver
from warmturn.engine.options import EngineOptions
from warmturn.errors import DeviceError
from warmturn.kernels import ops
from warmturn.request import Prompt, Request, Sampling

SHAPES = {
    "Qwen3-8B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}


@dataclass(frozen=True)
class Cell:
    """Requests that arrive together. With one new token it times their prefill, and otherwise the
    decoding after their first tokens."""

    batch: int
    prompt_tokens: int
    new_tokens: int

    @property
    def is_prefill(self):
        return self.new_tokens == 1

    @property
    def name(self):
        if self.is_prefill:
            return f"Prefill of {self.prompt_tokens:,} tokens, tokens/s"
        return f"Decode at batch {self.batch}, ms a token"

    def figure(self, step_s):
        if self.is_prefill:
            return f"{self.batch * self.prompt_tokens / step_s:,.0f}"
        return f"{1000 * step_s:,.2f}"


CELLS = (Cell(1, 128, 33), Cell(32, 128, 33), Cell(1, 4096, 1))
_rng = np.random.default_rng(0)


def now_s(device):
    """The time once the device has done all that it was given."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def median_s(measure, rounds):
    measure()  # The first round warms up.
    return statistics.median(measure() for _ in range(rounds))


def hardware_limits(device, side):
    """Bytes read per second, and multiply-adds per second, at the best of PyTorch's tries."""
    square = torch.randn((side, side), dtype=torch.bfloat16, device=device)
    large = torch.ones(8 * side * side, device=device)

    def best_s(work):
        times_s = []
        for _ in range(20):
            began_s = now_s(device)
            work()
            times_s.append(now_s(device) - began_s)
        return min(times_s)

    return large.nbytes / best_s(large.sum), side**3 / best_s(lambda: square @ square)


def least_step_s(recording, cell, bandwidth, multiply_adds):
    """The time that the tighter of the two limits needs for one step of a cell."""
    tokens = cell.batch * (cell.prompt_tokens if cell.is_prefill else 1)
    length = cell.prompt_tokens + cell.new_tokens / 2
    depth = length / 2 if cell.is_prefill else length
    layout = recording.layout
    work = 0
    read_bytes = cell.batch * (layout.full_bytes_per_token * length + layout.recurrent_bytes)
    for op in recording.program.ops:
        if isinstance(op, ops.Matmul):
            matrix = op.weight
            rows = cell.batch if op.x.buffer.per_output else tokens
            work += matrix.rows * matrix.columns * rows * op.x.buffer.copies
            unused_share = (1 - op.x.buffer.copies / matrix.experts) ** rows if op.routes else 0
            read_bytes += matrix.size_bytes * (1 - unused_share)
        elif isinstance(op, ops.Attention):
            work += 2 * op.q.width * depth * tokens
    return max(read_bytes / bandwidth, work / multiply_adds)


def prompts(cell, vocab_size):
    """Every prompt is new, so no cache helps."""
    return _rng.integers(1, vocab_size, (cell.batch, cell.prompt_tokens))


def our_step_s(driver, cell):
    sampling = Sampling(max_tokens=cell.new_tokens, temperature=0, ignore_eos=True)
    rows = prompts(cell, driver.loaded.limits.vocab_size).tolist()
    runs = driver.run_together([Request(Prompt(row), sampling) for row in rows])
    first_s = max(run.first_token_s for run in runs)
    if cell.is_prefill:
        return first_s
    return (max(run.total_s for run in runs) - first_s) / (cell.new_tokens - 1)


def peer_step_s(model, device, cell):
    ids = torch.from_numpy(prompts(cell, model.config.vocab_size)).to(device)
    times_s = []  # A streamer is given the prompts, and then each step's tokens.
    streamer = SimpleNamespace(put=lambda _: times_s.append(now_s(device)), end=lambda: None)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=cell.new_tokens,
        do_sample=False,
        eos_token_id=None,
        streamer=streamer,
    )
    return statistics.fmean(np.diff(times_s if cell.is_prefill else times_s[1:]))


def measure_ours(settings, cells, device, rounds, limits):
    """The seconds of a step in each cell, and the least that the hardware would allow."""
    context = max(cell.prompt_tokens + cell.new_tokens for cell in cells)
    options = EngineOptions(device=device, kernels="triton", max_model_len=context)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(load_random(settings, Path(folder), options)) as loaded,
        closing(Driver(loaded)) as driver,
    ):
        ours = [median_s(partial(our_step_s, driver, cell), rounds) for cell in cells]
        return ours, [least_step_s(loaded.spec.recording, cell, *limits) for cell in cells]


def measure_peer(settings, cells, device, rounds):
    with torch.device(device):
        config = AutoConfig.for_model(**settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return [median_s(partial(peer_step_s, model, device, cell), rounds) for cell in cells]


def release():
    gc.collect()
    torch.cuda.empty_cache()


def compare(name, settings, cells, device, rounds, limits):
    """Prints a table. The two sides take turns, since a GPU may not hold both."""
    release()
    ours, least = measure_ours(settings, cells, device, rounds, limits)
    release()
    try:
        peer = list(map(Cell.figure, cells, measure_peer(settings, cells, device, rounds)))
    except Exception as error:  # Our own figures are worth having without it.
        logging.warning("transformers failed: %r", error)
        peer = ["failed"] * len(cells)
    print(f"\n| {name} | warmturn | transformers | Limit |")
    print("|---|---|---|---|")
    for cell, our_s, theirs, least_s in zip(cells, ours, peer, least, strict=True):
        figures = (cell.figure(our_s), theirs, cell.figure(least_s))
        print("|", " | ".join([cell.name, *figures]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    bandwidth, multiply_adds = limits = hardware_limits("cuda", 8192)
    print(
        f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s, "
        f"{multiply_adds / 1e12:.0f} T multiply-adds/s"
    )
    for name in arguments.models:
        try:
            compare(name, SHAPES[name], CELLS, "cuda", arguments.rounds, limits)
        except DeviceError as error:
            if "does not fit" not in str(error):
                raise
            print(f"\n{name} is left out: {error}")


if __name__ == "__main__":
    main()
