"""On the Triton kernels, a head drafts as it does on the native ones, and the same after a fork."""

import numpy as np
import pytest

pytest.importorskip("triton")

from tests.support import heads
from tests.support.rig import tokens

pytestmark = pytest.mark.slow


@pytest.fixture
def with_head(make_rig, tmp_path):
    def with_head(family, method, **options):
        config = {"model": str(heads.save_head(tmp_path, method)), "adaptive": False}
        config["num_speculative_tokens"] = 2
        options = {"kernels": "triton", "speculative_config": config} | options
        return heads.watched(make_rig(family, max_num_seqs=2, max_model_len=512, **options))

    return with_head


def cases(*on_any_device, on_a_gpu):
    """The interpreter takes about a second for a step, so it gets few."""
    more = [pytest.param(*each, marks=pytest.mark.opt_in) for each in on_a_gpu]
    return pytest.mark.parametrize(("family", "method"), [*on_any_device, *more])


@cases(("llama", "dspark"), on_a_gpu=[("all_three", "eagle3"), ("all_three", "dflash")])
def test_draft_logits_match_the_native_kernels(family, method, with_head, device):
    """The prompt is longer than the head's window, and on a GPU has two spans of attention."""
    prompt = tokens(24 if device == "cpu" else 300)
    found, expected = (
        heads.drafted(
            with_head(family, method, kernels=kernels, kv_cache_dtype="float32"),
            prompt,
            max_tokens=5,
        )[1]
        for kernels in ("triton", "native")
    )
    assert np.abs(np.array(found) - expected).max() < 1e-4


@cases(
    ("gemma3", "eagle3"),
    on_a_gpu=[("llama", "eagle3"), ("all_three", "eagle3"), ("all_three", "dspark")],
)
def test_a_second_turn_has_the_drafts_and_the_output_of_a_cold_run(
    family, method, with_head, device
):
    is_small = device == "cpu"
    rig = with_head(family, method, host_cache="16MiB", window_offload="store")
    rig.offload.note_prefill(1000, 1000)  # so that loading beats recomputing on any device
    prompt = rig.run(tokens(22 if is_small else 300), max_tokens=1 if is_small else 30).history
    rig.engine.reset_cache()
    options = {"max_tokens": 5 if is_small else 30}
    hit, drafts = heads.drafted(rig, prompt, **options)
    assert hit.report["reused"] == {"host": len(prompt) - 1}
    assert drafts == heads.drafted(with_head(family, method), prompt, **options)[1]
    plain = with_head(family, method, speculative_config=None)
    assert hit.output.scores == plain.run(prompt, **options).output.scores
