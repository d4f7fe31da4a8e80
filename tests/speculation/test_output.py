"""Speculation and ReplaySSM change no output, and leave no trace in the cache."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support import models, trees
from tests.support.rig import tokens
from warmturn.request import Prompt

NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
MTP = {"method": "mtp", "adaptive": False}


def grow_trees(make_rig, model, seeds=4, **given):
    """Returns the counters of all runs."""
    cold, counters = make_rig(model, kernels="native", enable_prefix_caching=False), Counter()
    for seed in range(seeds):
        rng = random.Random(seed)
        options = trees.random_options(rng, cold.pool.geometry)
        options |= {"host_cache": options["device_cache"]} if seed % 2 else {}
        rig = make_rig(model, kernels="native", **options, **given)
        trees.assert_same_as_cold(trees.grow_tree(rig, rng), cold)
        counters += rig.counters
    return counters


@pytest.mark.parametrize("family", models.FAMILIES_MOSTLY_SLOW)
def test_random_trees_with_a_draft_model(family, make_rig, drafter_of):
    counters = grow_trees(make_rig, family, speculative_config=drafter_of(family))
    assert 0 < counters["accepted_tokens"] < counters["drafted_tokens"]


@pytest.mark.parametrize("family", ["llama", "gemma3", "all_three"])
def test_random_trees_with_ngrams(family, make_rig):
    counters = grow_trees(make_rig, family, speculative_config=NGRAM)
    assert 0 < counters["accepted_tokens"] < counters["drafted_tokens"]


def test_random_trees_with_a_head(make_rig, with_head):
    assert grow_trees(make_rig, with_head()[0], speculative_config=MTP)["drafted_tokens"]


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", "dflash"), ("gemma3", "eagle3"), ("all_three", "eagle3"), ("deepseek_v4", "dspark")],
)
def test_random_trees_with_a_head_of_its_own(family, method, make_rig, head_of):
    assert grow_trees(make_rig, family, 2, speculative_config=head_of(method))["drafted_tokens"]


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("family", ["granite", "all_three", "kimi_linear"])
def test_random_trees_with_replayssm(family, speculates, make_rig, drafter_of):
    config = drafter_of(family) if speculates else None
    grow_trees(make_rig, family, use_replayssm=True, speculative_config=config)


def test_replayssm_writes_the_state_only_when_its_ring_is_full(make_rig):
    rig, states = make_rig("granite", use_replayssm=True), set()
    sequence = rig.submit(tokens(20), max_tokens=40).job.choices[0].sequence
    for _ in range(11):  # The first trial begins with it.
        rig.step()
        blocks = sequence.allocation.state.tables["recurrent"].rows.ravel().tolist()
        states.add(rig.memory.tensor[blocks].cpu().view(torch.uint8).numpy().tobytes())
    assert len(states) == 3  # after the prompt, and after every fifth token


@pytest.mark.parametrize(("family", "draft"), [("llama", "granite"), ("all_three", "gemma3")])
def test_a_drafter_of_another_kind(family, draft, make_rig, drafter_of):
    assert grow_trees(make_rig, family, speculative_config=drafter_of(draft))["drafted_tokens"]


@pytest.mark.parametrize("use_replayssm", [False, True])
def test_on_the_reference_kernels(use_replayssm, make_rig, drafter_of):
    shared = {"kernels": "reference", "kv_cache_dtype": "float32"}
    cold = make_rig("all_three", enable_prefix_caching=False, **shared)
    config = drafter_of("all_three")
    rig = make_rig("all_three", speculative_config=config, use_replayssm=use_replayssm, **shared)
    trees.assert_same_as_cold(trees.grow_tree(rig, random.Random(1)), cold, exact=False)
    assert 0 < rig.counters["accepted_tokens"] < rig.counters["drafted_tokens"]


def test_preemption_changes_nothing(make_rig, drafter_of):
    cold = make_rig("all_three", kernels="native", enable_prefix_caching=False)
    options = {"kernels": "native", "device_cache": 2 * cold.pool.geometry.request_bytes(130)}
    rig = make_rig("all_three", speculative_config=drafter_of("all_three"), **options)
    sent = [(rig.submit(tokens(20, seed), max_tokens=200), {}) for seed in range(4)]
    rig.drain()
    assert rig.counters["preemptions"] > 0
    trees.assert_same_as_cold(sent, cold)


@pytest.mark.parametrize("stop", ["token", "string", "length"])
def test_a_stop_inside_an_accepted_run(stop, make_rig, folder_of):
    """The drafter is the model itself, so every draft runs on past the stop."""
    config = {"model": str(folder_of("all_three")), "num_speculative_tokens": 7, "adaptive": False}
    plain = make_rig("all_three", kernels="native")
    rig = make_rig("all_three", kernels="native", speculative_config=config)
    sampling, inside = {"logit_bias": models.letters_only(), "frequency_penalty": 2.0}, 0
    for seed in range(6):
        prompt, at = tokens(50, seed), 4 + seed
        whole = plain.run(prompt, max_tokens=20, salt="look").output
        letters = plain.run(prompt, max_tokens=20, salt="look", **sampling).output.text
        options = {
            "token": {"max_tokens": 20, "stop_token_ids": [whole.token_ids[at]]},
            "string": {"max_tokens": 20, "stop": [letters[at : at + 2]], **sampling},
            "length": {"max_tokens": at},
        }[stop]
        ours, theirs = rig.run(prompt, **options), plain.run(prompt, **options)
        assert (ours.output.scores, ours.output.text) == (theirs.output.scores, theirs.output.text)
        inside += ours.report["speculation"]["drafted"] > 0
        for cut in (0, 2):
            history = ours.history[: len(ours.history) - cut] + tokens(5)
            again, expected = rig.run(history), plain.run(history)
            assert (again.cached, again.output.scores) == (expected.cached, expected.output.scores)
    assert inside


def test_sampling_keeps_the_models_distribution(make_rig, folder_of):
    """The third token is drafted, and the fourth is drawn in the same step if it is accepted."""
    prompt, draws, sampling = tokens(12), 1500, {"temperature": 1, "top_k": 2, "logprobs": 2}
    config = {"model": str(folder_of("all_three")), "adaptive": False}
    plain, rig = make_rig("all_three"), make_rig("all_three", speculative_config=config)
    chances = {(): 1.0}
    for _ in range(4):
        tops = {path: plain.run([*prompt, *path], max_tokens=1, **sampling) for path in chances}
        tops = {path: dict(ticket.output.scores[0].top) for path, ticket in tops.items()}
        chances = {
            (*path, token): chances[path] * np.exp(logprob) / np.exp(list(top.values())).sum()
            for path, top in tops.items()
            for token, logprob in top.items()
        }
    tickets = [rig.submit(prompt, max_tokens=4, seed=seed, **sampling) for seed in range(draws)]
    rig.drain()
    counts = Counter(tuple(ticket.reply) for ticket in tickets)
    assert 0.2 < rig.counters["accepted_tokens"] / draws < 0.8
    assert counts.keys() <= chances.keys()
    chi_squared = sum((counts[path] - draws * p) ** 2 / (draws * p) for path, p in chances.items())
    assert chi_squared < 37.7  # which 15 degrees of freedom pass once in a thousand


@pytest.mark.parametrize(("vocab", "draft_vocab"), [(259, 900), (900, 259)])
def test_vocabularies_that_are_padded_differently(vocab, draft_vocab, make_rig, tmp_path):
    model, draft = (
        models.save(models.make_model("qwen2", vocab_size=size), tmp_path / str(size))
        for size in (vocab, draft_vocab)
    )
    rig = make_rig(
        model, kernels="native", speculative_config={"model": str(draft), "adaptive": False}
    )
    ticket = rig.run(Prompt([vocab - 1] * 5), max_tokens=60)
    assert ticket.report["speculation"]["drafted"] > 100
    assert (
        ticket.output.scores
        == make_rig(model, kernels="native").run(ticket.prompt, 60).output.scores
    )
    assert max(ticket.reply) < vocab
