"""The benchmark that trains an EAGLE-3 head saves one that the server drafts with."""

import random

from benchmarks.eagle3.train import train
from tests.support.models import make_model, save
from warmturn import LLM


def test_trained_head_is_served_and_guesses_what_it_learnt(tmp_path):
    folder = save(make_model("llama", num_hidden_layers=8), tmp_path / "model")
    rng = random.Random(0)
    prompts = [rng.choices(range(10, 200), k=6) for _ in range(2)]
    greedy = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    with LLM(folder, device="cpu", device_cache="16MiB") as llm:
        plain = [reply.token_ids for reply in llm.complete(prompts, **greedy)]
    written = [(prompt + ids, len(prompt)) for prompt, ids in zip(prompts, plain, strict=True)]

    head = train(folder, written * 40, vocabulary_size=64, epochs=(1, 1, 2))
    head.save(tmp_path / "head", str(folder), 2)

    config = {"model": str(tmp_path / "head"), "num_speculative_tokens": 2, "adaptive": False}
    with LLM(folder, device="cpu", device_cache="16MiB", speculative_config=config) as llm:
        replies = llm.complete(prompts, **greedy)
    assert [reply.token_ids for reply in replies] == plain
    for reply in replies:
        counts = reply.cache_report["speculation"]
        assert counts["accepted"] > counts["drafted"] / 2  # Chance would give 1 in 64.
