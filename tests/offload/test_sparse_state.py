"""Hits in models with sparse attention, at every token around the places where state is cut."""

import pytest

from tests.support import models
from tests.support.rig import tokens

# With one index head, about half of all scores are exactly 0, so the top-k is full of ties.
MODELS = {
    "glm5": {"index_n_heads": 1},
    "deepseek_v4": {"index_n_heads": 1},
}
# These are on either side of a page, of groups of 4 and of 24, and of an entry's last slice.
LENGTHS = [2, 3, 4, 5, 6, 7, 8, 23, 24, 25, 31, 32, 33, 45, 46, 47, 48, 49, 95, 96, 97, 130, 257]


@pytest.mark.parametrize("kv_cache_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("family", MODELS)
def test_turn_that_resumes_at_any_token_equals_a_cold_run(
    family, kv_cache_dtype, folder_of, make_rig, tmp_path
):
    folder = folder_of(family, **MODELS[family])
    options = {"kernels": "native", "kv_cache_dtype": kv_cache_dtype}
    history = tokens(max(LENGTHS))
    cold = make_rig(folder, enable_prefix_caching=False, **options)
    first = make_rig(folder, disk_dir=tmp_path, threads=2, max_num_batched_tokens=61, **options)

    def assert_resumes(rig, length, seed):
        prompt = history[:length] + tokens(7, seed)
        turn = rig.run(prompt, max_tokens=3, salt=str(length))
        assert turn.cached == length
        assert turn.output.scores == cold.run(prompt, max_tokens=3).output.scores

    for length in LENGTHS:
        first.run(history[:length], max_tokens=1, salt=str(length))
        assert_resumes(first, length, seed=1)
    first.close()
    restarted = make_rig(folder, disk_dir=tmp_path, **options)
    for length in LENGTHS:
        assert_resumes(restarted, length, seed=2)


def test_model_with_only_windows_resumes_inside_a_page_from_disk(make_rig, tmp_path):
    model = models.make_model("deepseek_v4", layer_types=[models.SLIDING] * 3)
    folder = models.save(model, tmp_path / "model")
    options = {"kernels": "native", "disk_dir": tmp_path / "disk", "window_offload": "store"}
    first = make_rig(folder, **options)
    first.run(tokens(75), max_tokens=1)
    first.close()
    prompt = tokens(75) + tokens(7)
    turn = make_rig(folder, **options).run(prompt)
    assert turn.cached == 75
    cold = make_rig(folder, kernels="native", enable_prefix_caching=False)
    assert turn.output.scores == cold.run(prompt).output.scores
