"""Routing and the recurrent ops, at Qwen3.5's shapes and shared out among many threads."""

import numpy as np

from tests.support.rig import tokens

SHAPE = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "head_dim": 128,
}


def test_every_split_gives_the_same_bits_and_agrees_with_the_reference(make_rig, folder_of):
    def logprobs(**options):
        rig = make_rig(folder_of("qwen3_5_moe", **SHAPE), kv_cache_dtype="float32", **options)
        output = rig.run(tokens(45), max_tokens=7, score_prompt=True).output
        return [score.logprob for score in output.prompt_scores + output.scores]

    alone = logprobs(kernels="native")
    assert logprobs(kernels="native", threads=7, max_num_batched_tokens=19) == alone
    assert logprobs(kernels="native", threads=2, use_replayssm=True) == alone
    assert np.abs(np.subtract(logprobs(kernels="reference"), alone)).max() < 1e-3
