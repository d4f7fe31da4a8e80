"""An engine that submits its next step early does exactly what one that waits does."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.support import trees
from tests.support.asynchronous import make_asynchronous
from tests.support.models import VOCAB
from tests.support.rig import Ticket, tokens
from warmturn.cache.checkpoint import SPACING_TOKENS, Rank
from warmturn.dialogue import Form
from warmturn.request import Prompt, Request, Sampling


@pytest.fixture
def make_async_rig(make_rig):
    def make(family, has_rings=True, **options):
        with pytest.MonkeyPatch.context() as patch:
            make_asynchronous(patch, has_rings)
            return make_rig(family, kernels="native", **options)

    return make


def random_sampling(r):
    """Many of these stop at a token, or at or near a string, that cannot be foreseen."""
    letters = [chr(each) for each in r.sample(range(33, 127), 12)]
    return {
        "max_tokens": r.choice([1, 2, 3, 45, 45]),
        "temperature": r.choice([0, 1, 5, 5]),
        "seed": r.randint(0, 2),
        "top_k": r.choice([0, 50]),
        "min_tokens": r.choice([0, 5]),
        "stop_token_ids": r.sample(range(VOCAB), r.choice([0, 0, 12, 200])),
        "stop": r.choice([[], letters[:4], [each + "\0\0" for each in letters]]),
        "logit_bias": r.choice([{}, {7: 2}]),
        "frequency_penalty": r.choice([0] * 9 + [1]),
    }


def grow_tree(rig, r, requests=24):
    sent = []
    for _ in range(requests):
        history = (r.choice(sent)[0] if sent else Ticket([])).history
        fresh = [r.randrange(3, VOCAB) for _ in range(r.choice([1, 6, 37]))]
        kept = history[: r.choice([len(history), len(history), r.randint(0, len(history))])]
        ids = (kept + fresh)[: trees.LONGEST - 50]
        options = random_sampling(r)
        prompt = Prompt(ids, {r.randint(1, len(ids)): Rank.MESSAGE})
        sent.append((rig.submit(prompt, **options), options))
        rig.step(r.choice([0, 1, 3, 8, 20]))
        if r.random() < 0.2:
            rig.engine.cancel(r.choice(sent[-3:])[0].job)
            rig.step(r.choice([0, 1]))
    rig.drain()
    return sent


def contents(rig):
    """Where the cache has state and checkpoints, and the bytes that they take."""
    nodes = rig.cache.prefix_cache.state.nodes.items()
    held = Counter((n.start, n.ids, bool(s.window), bool(s.checkpoint)) for n, s in nodes)
    return held, rig.pool.free_bytes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gemma3", {}),
        ("all_three", {}),
        ("all_three", {"use_replayssm": True}),
        ("granite", {"max_num_batched_tokens": 9, "prefill_decode_interval": 2}),
    ],
    ids=str,
)
def test_outputs_reports_and_cache_are_as_without_it(family, options, make_rig, make_async_rig):
    plain, rig = make_rig(family, kernels="native", **options), make_async_rig(family, **options)
    expected, found = (grow_tree(each, random.Random(2)) for each in (plain, rig))
    assert [each.output for each, _ in found] == [each.output for each, _ in expected]
    assert contents(rig) == contents(plain)
    assert rig.counters == plain.counters
    assert rig.kernels.rows_ahead > 30
    assert rig.computed() > plain.computed(), "no row was dropped"


def test_a_full_cache_does_not_stop_it(make_rig, make_async_rig):
    size = make_rig("llama", kernels="native").pool.geometry.request_bytes(300)
    plain = make_rig("llama", kernels="native", device_cache=size)
    rig = make_async_rig("llama", device_cache=size)
    for each in (plain, rig):
        each.run(tokens(299), max_tokens=1)
        each.run(tokens(10), max_tokens=150)
    assert rig.kernels.rows_ahead == 148
    assert contents(rig) == contents(plain)


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_dropped_token_leaves_no_trace_in_recurrent_state(is_planted, make_rig, make_async_rig):
    rig = make_async_rig("granite")
    if is_planted:
        lend = rig.cache.lend_ring
        rig.cache.lend_ring = lambda sequence, chunk, verified_end: lend(sequence, chunk, chunk.end)
    first = rig.submit(tokens(10))
    rig.step(3)
    rig.engine.cancel(first.job)
    hit, cold = (each.run(first.history) for each in (rig, make_rig("granite", kernels="native")))
    assert hit.cached == 12
    assert (hit.output.scores != cold.output.scores) == is_planted


@pytest.mark.parametrize("family", ["gemma3", "all_three"])
def test_trees_in_a_tight_pool_above_a_host_tier_match_cold_runs(family, make_rig, make_async_rig):
    cold = make_rig(family, kernels="native", enable_prefix_caching=False)
    least_bytes = cold.pool.geometry.request_bytes(trees.LONGEST)
    rig = make_async_rig(family, device_cache=least_bytes, host_cache=9 * least_bytes)
    trees.assert_same_as_cold(grow_tree(rig, random.Random(1), 40), cold)
    assert rig.kernels.rows_ahead
    assert rig.tier("host").loaded_bytes.total()


@pytest.mark.parametrize("family", ["llama", "all_three"])
def test_preemption_drops_the_row(family, make_rig, make_async_rig):
    cold = make_rig(family, kernels="native", enable_prefix_caching=False)
    rig = make_async_rig(family, device_cache=2 * cold.pool.geometry.request_bytes(130))
    options = {"max_tokens": 150, "temperature": 1, "seed": 1}
    sent = [(rig.submit(tokens(20 + 3 * seed), **options), options) for seed in range(4)]
    rig.drain()
    assert rig.counters["preemptions"]
    assert rig.kernels.rows_ahead > 300
    trees.assert_same_as_cold(sent, cold)


def test_each_step_is_submitted_before_the_last_token_is_delivered(make_async_rig):
    rig = make_async_rig("all_three")
    ticket = rig.submit(tokens(10), max_tokens=6)
    rig.step(2)
    assert (len(ticket.reply), rig.steps) == (2, [[(0, 10)], [(10, 1)], [(11, 1)]])
    rig.drain()
    assert rig.kernels.rows_ahead == 4
    assert rig.computed() == 15  # It knew where the reply would end.


def test_a_checkpoint_that_is_due_is_taken(make_rig, make_async_rig, monkeypatch):
    monkeypatch.setattr("warmturn.cache.policies.lru.INTERVAL_TOKENS", SPACING_TOKENS)
    rig = make_async_rig("all_three", policy="lru-interval")
    first = rig.run(tokens(SPACING_TOKENS - 4), max_tokens=9)
    assert rig.computed() == SPACING_TOKENS + 4
    fork = first.history[:SPACING_TOKENS] + tokens(3)
    hit = rig.run(fork)
    assert hit.cached == SPACING_TOKENS
    assert hit.output.scores == make_rig("all_three", kernels="native").run(fork).output.scores


def test_a_recurrent_model_without_rings_waits(make_async_rig):
    rig = make_async_rig("granite", has_rings=False)
    assert len(rig.run(tokens(10)).reply) == 8
    assert not rig.kernels.rows_ahead


@pytest.mark.parametrize("speculation", [None, {"method": "ngram", "adaptive": False}, "model"])
def test_grammars_penalties_scores_and_drafts_reach_the_device(
    speculation, folder_of, make_rig, make_async_rig
):
    if speculation == "model":
        speculation = {"model": str(folder_of("llama")), "adaptive": False}
    config = speculation and speculation | {"num_speculative_tokens": 3}
    sampling = Sampling(
        max_tokens=30, temperature=0.5, seed=2, logprobs=2, repetition_penalty=0.7, min_tokens=9
    )
    requests = [
        Request(Prompt(tokens(5) * 4), sampling, score_prompt=True),
        Request(Prompt(tokens(6) * 4), sampling, form=Form(schema={"enum": ["ab" * 9, "abc" * 6]})),
        Request(Prompt(tokens(7)), Sampling(max_tokens=0, logprobs=1), score_prompt=True),
    ]
    rigs = make_rig("llama", kernels="native"), make_async_rig("llama", speculative_config=config)
    found = []
    for rig in rigs:
        tickets = [rig.add(request) for request in requests]
        rig.drain()
        assert not any(each.error for each in tickets)
        found.append([(each.output.scores, each.output.prompt_scores) for each in tickets])
    assert found[0] == found[1]
    assert not rigs[1].kernels.rows_ahead
    assert not speculation or rigs[1].counters["accepted_tokens"]


def test_a_drafter_with_a_longer_vocabulary_drafts_as_on_the_host(
    folder_of, make_rig, make_async_rig
):
    drafter = str(folder_of("llama", vocab_size=4 * VOCAB))
    options = {"speculative_config": {"model": drafter, "adaptive": False}}
    plain, rig = make_rig("llama", kernels="native", **options), make_async_rig("llama", **options)
    assert rig.run(tokens(9), 30).output == plain.run(tokens(9), 30).output
    assert rig.counters["drafted_tokens"]


def test_an_audit_gets_its_logits(make_async_rig):
    rig = make_async_rig("all_three", audit=1)
    history = rig.run(tokens(40)).history
    rig.submit(tokens(9), max_tokens=20)
    rig.step(3)
    assert rig.run(history + tokens(3)).cached
    rig.rest()
    assert (rig.counters["audits"], rig.counters["audit_mismatches"]) == (1, 0)


def test_a_row_that_is_not_finite_fails_its_own_request_alone(make_rig, make_async_rig):
    rig = make_async_rig("llama")
    spoilt, sound = rig.submit(tokens(40)), rig.submit(tokens(9))
    rig.step(3)
    page = spoilt.job.choices[0].sequence.allocation.state.page_tables.full[0]
    rig.memory.tensor[page.tolist()] = np.nan
    rig.drain()
    assert "not finite" in str(spoilt.error)
    assert sound.output.scores == make_rig("llama", kernels="native").run(tokens(9)).output.scores
