import json
import shutil

import numpy as np
import pytest
import torch
from transformers import generation as oracle

from tests.support.models import EOS, VOCAB
from tests.support.rig import tokens
from warmturn import RequestError
from warmturn.engine.sampler import Sampler
from warmturn.request import Sampling

LOGITS = np.random.default_rng(0).normal(0, 1.5, 30).astype(np.float32)
PROMPT = np.argsort(LOGITS)[[0, -1, -2]].astype(np.int32)


def sampler(stop_ids=(), choice=0, **options):
    return Sampler(Sampling(**options), choice, PROMPT, frozenset(stop_ids))


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({}, []),
        ({"top_k": 4}, [oracle.TopKLogitsWarper(4)]),
        ({"top_p": 0.6}, [oracle.TopPLogitsWarper(0.6)]),
        ({"top_p": 0.0}, [oracle.TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [oracle.MinPLogitsWarper(0.2)]),
        (
            {"top_k": 9, "top_p": 0.8, "min_p": 0.1},
            [
                oracle.TopKLogitsWarper(9),
                oracle.TopPLogitsWarper(0.8),
                oracle.MinPLogitsWarper(0.1),
            ],
        ),
        ({"repetition_penalty": 1.7}, [oracle.RepetitionPenaltyLogitsProcessor(1.7)]),
    ],
)
def test_distribution_matches_transformers(options, processors):
    scores = torch.tensor(LOGITS / 0.8)[None]
    for processor in processors:
        scores = processor(torch.tensor(PROMPT)[None].long(), scores)
    expected = scores[0].softmax(0).numpy()
    draws = [sampler(temperature=0.8, seed=seed, **options).sample(LOGITS) for seed in range(4000)]
    found = np.bincount(draws, minlength=len(LOGITS)) / len(draws)
    assert not found[expected == 0].any()
    assert np.abs(found - expected).max() < 0.025


def generate(one, logits, count):
    token_ids = []
    for _ in range(count):
        token_ids.append(one.sample(logits))
        one.append(token_ids[-1])
    return token_ids


def test_sampling_ahead_gives_the_same_tokens_and_changes_nothing():
    options = {
        "temperature": 1,
        "seed": 3,
        "frequency_penalty": 1,
        "min_tokens": 4,
        "stop_ids": [1],
    }
    one, ahead = sampler(**options), []
    for _ in range(20):
        ahead.append(one.sample(LOGITS, ahead=ahead))
    assert ahead == generate(one, LOGITS, 20) == generate(sampler(**options), LOGITS, 20)


def test_seed_repeats_and_choices_differ():
    def draws(**options):
        one = sampler(temperature=1, **options)
        return generate(one, LOGITS, 30)

    assert draws(seed=-5) == draws(seed=-5) != draws(seed=-5, choice=1)
    assert draws() != draws()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0]),
        ({"logit_bias": {2: 9}}, [2, 2, 2, 2]),
        ({"min_tokens": 2, "stop_ids": [0]}, [1, 1, 0, 0]),
    ],
)
def test_greedy_with_adjustments(options, expected):
    one, logits = sampler(temperature=0, **options), np.array([3, 2, 0], np.float32)
    assert generate(one, logits, 4) == expected


def test_suppressed_tokens_are_never_chosen(folder_of, make_rig, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    favourites = make_rig(folder).run(tokens(20), temperature=0).reply
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": favourites}))
    reply = make_rig(folder).run(tokens(20), temperature=0, logit_bias={favourites[0]: 100}).reply
    assert reply
    assert not set(reply) & set(favourites)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("allowed", "expected"),
    [(None, 2), ([0, 1, 1], 2), ([1, 1, 0], 1), ([1, 0, 0], 0)],
    ids=["both bans hold", "in a grammar too", "min_tokens gives way", "so does suppression"],
)
def test_bans_that_would_leave_no_token_give_way_in_order(allowed, expected, temperature):
    one = Sampler(Sampling(min_tokens=9, temperature=temperature), 0, PROMPT, frozenset([1]), [0])
    mask = None if allowed is None else np.array(allowed, np.bool_)
    assert one.sample(np.array([60, 30, 0], np.float32), mask) == expected


def test_min_tokens_that_leaves_only_suppressed_tokens_is_refused(folder_of, make_rig, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    suppressed = {"suppress_tokens": [each for each in range(VOCAB) if each != EOS]}
    (folder / "generation_config.json").write_text(json.dumps(suppressed))
    rig = make_rig(folder)
    with pytest.raises(RequestError, match="min_tokens cannot be met"):
        rig.submit(tokens(20), min_tokens=2, temperature=1, ignore_eos=False)
    assert rig.run(tokens(20), temperature=1, ignore_eos=False).reply == [EOS]
