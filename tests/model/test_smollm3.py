"""SmolLM3, which is Llama with no rope on some layers, against transformers in float32."""

import json

import numpy as np
import pytest

from tests.support import models
from tests.support.rig import tokens
from warmturn.errors import SetupError
from warmturn.model.config import read_config

SMOLLM3 = {"model_type": "smollm3", "num_hidden_layers": 4}
VARIANTS = {
    "no rope on every fourth layer": {},
    "no rope on the first layers": {"no_rope_layers": [0, 0, 1, 1, 0], "attention_bias": True},
    "windows where there is no rope": {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": models.WINDOW,
    },
}


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_are_those_of_transformers(variant, kernels, tmp_path, make_rig):
    model = models.make_model("llama", **SMOLLM3 | VARIANTS[variant])
    rig = make_rig(models.save(model, tmp_path), kernels=kernels)
    ticket = rig.run(tokens(150), max_tokens=4, score_prompt=True)
    found = [score.logprob for score in ticket.output.prompt_scores + ticket.output.scores]
    assert np.abs(found - models.oracle_logprobs(model, ticket.history)).max() < 1e-3


def test_too_short_a_list_of_rope_layers_is_refused(tmp_path):
    config = models.make_config("llama", **SMOLLM3).to_dict() | {"no_rope_layers": [1, 0]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="2 no_rope_layers for 4 layers"):
        read_config(tmp_path)
