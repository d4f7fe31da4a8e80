"""The device's sampler against the host's, on logits that a test writes."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from warmturn.engine.sampler import Sampler, score
from warmturn.kernels.gpu import sampling
from warmturn.kernels.gpu.backend import open_device
from warmturn.kernels.gpu.buffers import Rows
from warmturn.kernels.step import RowSampling
from warmturn.request import MAX_LOGPROBS, Sampling

VOCAB = 1003


@pytest.fixture
def on_device(device, monkeypatch):
    """Samples rows of logits. Small tiles and few programs stand for a large step."""
    if device == "cpu":
        monkeypatch.setattr(sampling, "_TILE", 512)
        monkeypatch.setattr(sampling, "_MOST_PROGRAMS", 3)
    gpu = open_device(device)
    where = gpu.torch_device

    def rows_of(array):
        tensor = torch.as_tensor(array).to(where)
        return Rows(tensor, tensor.stride(0), tensor.shape[1], tensor, 1)

    def run(logits, rows):
        logits = np.array(logits, np.float32)
        values = torch.from_numpy(logits)
        summary = torch.stack([values.logsumexp(1), torch.tensor(logits.argmax(1)).float()], 1)
        program = SimpleNamespace(logits=rows_of(logits), summary=rows_of(summary))
        sampled = torch.zeros(len(rows), dtype=torch.int32, device=where)
        bucket = SimpleNamespace(outputs=len(rows))
        context = SimpleNamespace(rows=lambda view: view, sampled=sampled, bucket=bucket)
        workspace = sampling.allocate(logits.shape[1], len(rows), where)
        description = np.full(len(workspace.description), -1, np.int32)
        assert sampling.describe(rows, 0, description)[0] == len(rows)
        workspace.description.copy_(torch.from_numpy(description))
        gpu.compute.launch(sampling.launch(program, context, workspace))
        samples = sampling.read_results(workspace.results.cpu().numpy())
        assert samples.tokens.tolist() == sampled.tolist()
        return samples

    return run


def make_logits(kind, seed, vocab=VOCAB):
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 3, vocab)
    return {
        "plain": values,
        "ties": values.round(),
        "flat": np.full(vocab, -7.0),
        "huge": values * 1e30,
        "sparse": np.where(rng.random(vocab) < 0.005, values, -np.inf).clip(
            np.where(np.arange(vocab) == 700, 0, -np.inf)
        ),
        "one lane": np.where(np.arange(vocab) % 512 == 9, 20 + values, values),
    }[kind].astype(np.float32)


def make_sampler(stop_ids=(), suppressed=(), generated=(), **options):
    prompt = np.arange(0, VOCAB, 3, dtype=np.int32)
    sampler = Sampler(Sampling(**options), 0, prompt, frozenset(stop_ids), suppressed)
    for token_id in generated:
        sampler.append(token_id)
    return sampler


def assert_same_tokens(on_device, cases):
    """A case is a row of logits, a sampler, a mask and the tokens ahead."""
    rows = [sampler.describe(len(row), mask, ahead) for row, sampler, mask, ahead in cases]
    found = on_device([case[0] for case in cases], rows).tokens.tolist()
    with np.errstate(over="ignore"):
        assert found == [sampler.sample(row, mask, ahead) for row, sampler, mask, ahead in cases]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 1, "temperature": 100},
        {"top_k": 20, "top_p": 0.9},
        {"top_k": 700, "min_p": 0.01, "temperature": 3},
        {"top_p": 0.0},
        {"top_p": 0.83},
        {"top_p": 0.9999, "temperature": 1e-5},
        {"min_p": 1.0, "top_k": 10**30},
    ],
    ids=str,
)
def test_filters_choose_the_hosts_token(on_device, options):
    kinds = ["plain", "ties", "flat", "huge", "sparse", "one lane"]
    options = {"temperature": 1.3} | options
    cases = [
        (make_logits(kind, seed), make_sampler(seed=seed, **options), None, ())
        for seed, kind in enumerate(kinds)
    ]
    assert_same_tokens(on_device, cases)


def test_penalties_biases_masks_and_bans_choose_the_hosts_token(on_device):
    cases = []
    for seed in range(24):
        r, logits = random.Random(seed), make_logits("ties" if seed % 3 else "plain", seed)
        likely = np.argsort(-logits, kind="stable")[:6].tolist()
        sampler = make_sampler(
            stop_ids=r.sample(likely, 2),
            suppressed=r.sample(likely, r.choice([0, 2])),
            generated=r.choices(likely, k=r.choice([0, 5])),
            seed=seed,
            temperature=r.choice([0, 0, 1]),
            min_tokens=r.choice([0, 1, 6]),
            presence_penalty=r.choice([0, 0, 2]),
            frequency_penalty=r.choice([0, 0, -1, 2]),
            repetition_penalty=r.choice([1, 1, 0.01, 1.6]),
            logit_bias=r.choice([{}, {}, {likely[0]: -3, VOCAB - 1: 9}]),
        )
        allowed = r.choice([None, likely[:1], likely[1:4], range(0, VOCAB, 2)])
        mask = allowed and np.isin(np.arange(VOCAB), allowed)
        cases.append((logits, sampler, mask, likely[: r.choice([0, 2])]))
    assert_same_tokens(on_device, cases)


def test_a_published_vocabulary_at_the_real_tile(on_device, monkeypatch):
    monkeypatch.setattr(sampling, "_TILE", 4096)
    sampler = make_sampler(seed=1, temperature=0.7, top_k=20, top_p=0.95)
    assert_same_tokens(on_device, [(make_logits("plain", 0, 151_936), sampler, None, ())])


def test_the_ends_of_the_uniform_choose_tokens_that_were_kept(on_device):
    logits = np.full(VOCAB, -np.inf)
    logits[[5, 600, 900, 901]] = 1, 2, 1, 1
    last = np.nextafter(1.0, 0)
    rows = [RowSampling(temperature=1, top_k=k, uniform=u) for k in (0, 3) for u in (0, last)]
    assert on_device([logits] * 4, rows).tokens.tolist() == [5, 901, 600, 900]


@pytest.mark.parametrize(
    ("kind", "vocab", "top"),
    [("plain", VOCAB, MAX_LOGPROBS), ("ties", VOCAB, 7), ("sparse", VOCAB, 12), ("flat", 5, 20)],
)
def test_scores_are_those_of_the_row_as_it_came(on_device, kind, vocab, top):
    logits = make_logits(kind, 0, vocab)
    biased = make_sampler(logprobs=top, logit_bias={int(logits.argmax()): -100}).describe(vocab)
    samples = on_device([logits] * 2, [biased, RowSampling(1, target=3)])
    assert samples.tokens[0] != logits.argmax()
    assert samples.tokens[1] == 3
    for at, count in enumerate([min(top, vocab), 1]):
        expected = score(logits, samples.log_totals[at], samples.tokens[at], count)
        ids, logprobs = samples.alternative_ids[at], samples.alternative_logprobs[at]
        assert samples.logprobs[at] == expected.logprob
        assert list(zip(ids[:count], logprobs, strict=False)) == list(expected.top)


def test_rows_that_are_not_finite_say_so_and_spoil_no_other(on_device):
    logits = np.stack([make_logits("plain", 0)] * 6)
    logits[1, 7], logits[2, 7], logits[3] = np.nan, np.inf, -np.inf
    row = make_sampler(seed=0, temperature=1, top_k=9, top_p=0.9, logprobs=1).describe(VOCAB)
    nothing = RowSampling(temperature=1, allowed=np.zeros(-(-VOCAB // 8), np.uint8))
    samples = on_device(logits, [row] * 5 + [nothing])
    assert np.isfinite(samples.log_totals).tolist() == [True, False, False, False, True, True]
    assert samples.tokens[0] == samples.tokens[4]
    assert ((samples.tokens >= 0) & (samples.tokens < VOCAB)).all()
