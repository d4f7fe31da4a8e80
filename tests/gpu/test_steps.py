"""Whole steps on the Triton kernels: uploads, the sampler, run-ahead and downloads."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tests.support.delaying import DelayingDevice, in_order
from tests.support.models import FULL, LINEAR, VOCAB, make_model, save
from tests.support.rig import tokens
from warmturn.engine.sampler import Sampler
from warmturn.kernels.gpu import metadata, sampling
from warmturn.kernels.gpu.staging import Downloads, Uploads
from warmturn.kernels.step import Capacity, Chunk, PageTables
from warmturn.request import Sampling

SMALL = {"kernels": "triton", "max_num_seqs": 4, "max_num_batched_tokens": 8}


@pytest.fixture
def delaying(monkeypatch, device):
    """Stands in for the interpreter. A real GPU delays its work by itself."""
    fake = DelayingDevice()
    if device == "cpu":
        monkeypatch.setattr("warmturn.kernels.gpu.backend.open_device", lambda name: fake)
    return fake


def test_running_ahead_changes_nothing(make_rig, delaying, tmp_path):
    """The first request is cancelled, so the other's token is then named by another row."""
    model = make_model("qwen3_5", num_hidden_layers=2, layer_types=[LINEAR, FULL])
    rig = make_rig(save(model, tmp_path), **SMALL)
    drawn = {"temperature": 2, "top_k": 30, "top_p": 0.9, "seed": 1}
    first, second = rig.submit(tokens(3), 9), rig.submit(tokens(2), 4, **drawn)
    rig.step(2)
    assert rig.steps == [[(0, 3), (0, 2)], [(3, 1), (2, 1)], [(4, 1), (3, 1)]]
    rig.engine.cancel(first.job)
    rig.drain()
    hit = rig.run(first.history, 1)
    assert hit.cached == 4

    rig.engine._run_ahead = None
    cold = rig.submit(hit.prompt, 1, "a"), rig.submit(second.prompt, 4, "b", **drawn)
    rig.drain()
    assert [hit.output.scores, second.output.scores] == [each.output.scores for each in cold]


def test_rows_that_do_not_fit_one_description_are_sampled_in_turn(make_rig, delaying, monkeypatch):
    monkeypatch.setattr(sampling, "_USUAL_OFFSETS", 0)
    kernels = make_rig("llama", **SMALL).kernels
    blocks = kernels.context.bucket.full_blocks
    none = np.empty((1, 0), np.int32)
    tables = PageTables(np.arange(blocks, dtype=np.int32)[None], none, none)
    chunk = Chunk(np.array(tokens(4), np.int32), 0, 4, tables, {})
    biases = np.random.default_rng(0).uniform(-9, 9, (4, VOCAB))
    options = [Sampling(logit_bias=dict(enumerate(each))) for each in biases]
    samplers = [Sampler(each, 0, chunk.tokens, frozenset()) for each in options]
    rows = [each.describe(VOCAB) for each in samplers]
    assert (
        sampling.describe(rows, 0, np.empty(len(kernels._workspace.description), np.int32))[0] < 4
    )
    found = kernels.submit([chunk], rows)().tokens.tolist()
    assert found == [each.sample(kernels.logits(at)) for at, each in enumerate(samplers)]


def test_a_step_of_decoding_is_one_replay_and_waits_for_nothing(make_rig, delaying, device):
    if device != "cpu":
        pytest.skip("only the fake counts its calls")
    rig = make_rig("llama", **SMALL)
    rig.submit(tokens(3), temperature=1)
    rig.step(2)
    before = np.array([delaying.replays, delaying.copies, delaying.launches])
    rig.step()
    assert ([delaying.replays, delaying.copies, delaying.launches] - before).tolist() == [1, 3, 0]
    assert delaying.compute.done < delaying.compute.queued


def test_staged_buffers_are_neither_reused_nor_read_too_early():
    def echo(device):
        on_device = torch.zeros(4, dtype=torch.int32)
        staging, downloads, started = Uploads(device, on_device), Downloads(device, on_device), []
        total = torch.zeros(4, dtype=torch.int32)
        for value in range(8):
            staging.begin()[:] = value
            staging.send(2)
            in_order(device, lambda: total.add_(on_device))
            started.append(downloads.start(3))
        return [each().tolist() for each in started[-2:]], total.tolist()

    expected = [[6, 6, 0], [7, 7, 0]], [28, 28, 0, 0]
    sound = DelayingDevice()
    assert echo(sound) == echo(DelayingDevice(eager="compute")) == expected
    assert len(sound.sites) == 2
    for site in sound.sites:
        faulty = DelayingDevice()
        faulty.left_out = site
        assert echo(faulty) != expected


def test_description_of_a_window_rebuild_fits_although_the_pool_is_small():
    """One page of zeros stands for the whole window before the chunk, whose pages fill the pool."""
    room = Capacity(1024, 1, context=4096, window=1024, window_blocks=100)
    none = np.empty((1, 0), np.int32)
    tables = PageTables(none, np.zeros((128, room.window_blocks), np.int32), none)
    chunk = Chunk(np.zeros(room.rows, np.int32), 2048, 0, tables, {}, replays=True)
    into = np.empty(metadata.most_entries(room, 33 * room.window_blocks), np.int32)
    assert metadata.describe([chunk], room.window, 0, into) <= len(into)
