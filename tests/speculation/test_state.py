"""A drafter's state travels with the cache."""

import random

import numpy as np
import pytest

from tests.support import mtp, trees
from tests.support.rig import tokens
from warmturn.cache.checkpoint import Rank
from warmturn.engine import machine
from warmturn.observe.monitor import Monitor
from warmturn.request import Hint, Prompt, Request, Sampling

MTP = {"method": "mtp", "adaptive": False}
SYSTEM = tokens(70, 1)


@pytest.fixture(params=["llama", "gemma3", "all_three", "mtp"])
def make_drafting(request, make_rig, drafter_of, with_head):
    def make_drafting(**options):
        is_head = request.param == "mtp"
        model = with_head()[0] if is_head else request.param
        options.setdefault("speculative_config", MTP if is_head else drafter_of(model))
        return watched(make_rig(model, kernels="native", **options))

    return make_drafting


def watched(rig):
    """Its `drafts` has the logits of every token that was drafted."""
    rig.drafts = []
    if rig.loaded.drafter:
        run = rig.loaded.drafter.kernels.run

        def recorded(chunks):
            logits = run(chunks)
            rig.drafts.extend(row.tolist() for row in logits.values)
            return logits

        rig.loaded.drafter.kernels.run = recorded
    return rig


def drafted(rig, prompt, **options):
    rig.drafts.clear()
    ticket = rig.run(prompt, **{"max_tokens": 30} | options)
    assert rig.drafts
    return ticket, list(rig.drafts)


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize(
    ("family", "length"), [("qwen3_5", 1), ("qwen3_5", 300), ("qwen3_5_moe", 70)]
)
def test_the_head_matches_plain_pytorch(family, length, kernels, make_rig, with_head):
    folder, model, head = with_head(family)
    options = {"kernels": kernels, "max_num_batched_tokens": 100, "speculative_config": MTP}
    ticket, found = drafted(watched(make_rig(folder, **options)), tokens(length), max_tokens=7)
    assert ticket.report["speculation"]["accepted"] == 0
    expected = [
        row
        for end in (2, 3)
        for row in mtp.draft_logits(model, head, ticket.history[: length + end], 3)
    ]
    assert np.abs(np.array(found[:6]) - expected).max() < 1e-3
    assert np.std(expected) > 0.1


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_drafts_after_a_restore_are_those_of_a_cold_run(tier, make_drafting, tmp_path):
    options = {"device": {}, "host": {"host_cache": "16MiB"}, "disk": {"disk_dir": tmp_path}}[tier]
    rig = make_drafting(window_offload="store", **options)
    prompt = rig.run(tokens(150), max_tokens=30).history + tokens(9)
    if tier == "host":
        rig.engine.reset_cache()
    elif tier == "disk":
        rig.close()
        rig = make_drafting(window_offload="store", **options)
    (ticket, drafts), (cold, expected) = drafted(rig, prompt), drafted(make_drafting(), prompt)
    assert ticket.report["reused"] == {tier: 179}
    assert drafts == expected
    assert ticket.report["speculation"] == cold.report["speculation"] | {"draft_prefill_tokens": 10}
    moved_bytes = ticket.report.get("moved_bytes", {}).get("draft", 0)
    assert moved_bytes == rig.counters["draft_moved_bytes"]
    assert bool(moved_bytes) == (tier != "device")


def test_a_fork_inherits_nothing_from_the_token_after_it(make_drafting):
    rig, cold = make_drafting(), make_drafting(enable_prefix_caching=False)
    for token in (5, 6, 7):
        prompt = Prompt([*SYSTEM, token, *tokens(20)], {len(SYSTEM): Rank.FORK})
        ticket, drafts = drafted(rig, prompt)
        assert drafts == drafted(cold, prompt)[1]
    assert (ticket.cached, ticket.report["speculation"]["draft_prefill_tokens"]) == (70, 21)


def test_requests_that_come_together_share_the_drafters_prefill(make_drafting):
    rig = make_drafting(max_num_batched_tokens=32)
    tickets = [rig.submit(SYSTEM + tokens(10, seed)) for seed in range(3)]
    rig.drain()
    assert [each.report["speculation"]["draft_prefill_tokens"] for each in tickets] == [80, 10, 10]


def test_it_never_shortens_a_hit(make_drafting):
    hits, size_bytes = [], 3 * make_drafting().pool.geometry.request_bytes(trees.LONGEST)
    for options in ({}, {"speculative_config": None}):
        rig, rng = make_drafting(device_cache=size_bytes, **options), random.Random(0)
        histories, cached = [list(SYSTEM) for _ in range(12)], []
        for turn in range(50):
            history = rng.choice(histories)
            ticket = rig.run(history[:300] + tokens(15, turn), max_tokens=25)
            history[:] = ticket.history
            cached.append((ticket.cached, ticket.report["computed"]))
        hits.append(cached)
    assert hits[0] == hits[1]
    assert any("evicted" in computed or "no_checkpoint" in computed for _, computed in hits[0])


def test_a_hint_keeps_the_drafters_state_too(make_drafting):
    rig = make_drafting(device_cache=6 * make_drafting().pool.geometry.request_bytes(340))
    sampling, hint = Sampling(max_tokens=10, temperature=0, ignore_eos=True), Hint(return_in_s=300)
    first = rig.add(Request(Prompt(tokens(200)), sampling, conversation="a", hint=hint))
    rig.drain()
    for seed in range(30):
        rig.run(tokens(250, seed), 4)
    ticket = rig.run(first.history + tokens(9))
    assert (ticket.cached, ticket.report["speculation"]["draft_prefill_tokens"]) == (209, 10)


def test_the_default_pool_is_not_shared_with_the_drafter(make_rig, drafter_of, monkeypatch):
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 1200 << 20)
    configs = None, {"method": "ngram"}, drafter_of("granite")
    rigs = [
        make_rig("all_three", kernels="native", device_cache=None, speculative_config=c)
        for c in configs
    ]
    assert len({rig.pool.capacity_bytes for rig in rigs}) == 1


def test_a_shadow_that_found_no_room_joins_later(make_rig, drafter_of):
    """The drafter's state is large from the first token, so its pool holds fewer short requests."""
    rig = make_rig("llama", device_cache="1MiB", speculative_config=drafter_of("granite"))
    short = [rig.submit(tokens(3, seed), max_tokens=5) for seed in range(30)]
    last = rig.submit(tokens(4), max_tokens=40)
    rig.drain()
    assert not short[-1].report["speculation"]["drafted"]
    assert last.report["speculation"]["drafted"]


def test_state_stored_without_a_drafter_serves_with_one(make_drafting, tmp_path):
    plain = make_drafting(disk_dir=tmp_path, speculative_config=None, window_offload="store")
    prompt = plain.run(tokens(300)).history + tokens(9)
    plain.close()
    rig = make_drafting(disk_dir=tmp_path, max_num_batched_tokens=64, window_offload="store")
    ticket, _ = drafted(rig, prompt)
    assert ticket.report["reused"] == {"disk": 307}
    assert ticket.report["speculation"]["draft_prefill_tokens"] == len(prompt)
    assert (
        ticket.output.scores == make_drafting(speculative_config=None).run(prompt, 30).output.scores
    )


def test_a_damaged_record_of_the_drafters_costs_only_its_prefill(make_drafting, tmp_path, caplog):
    rig = make_drafting(disk_dir=tmp_path, window_offload="store")
    prompt = rig.run(tokens(150)).history + tokens(9)
    rig.engine.reset_cache()
    for path in tmp_path.glob("warmturn-drafter/*/*-f32-*"):
        path.write_bytes(path.read_bytes()[:-4] + b"junk")
    ticket, _ = drafted(rig, prompt)
    assert (ticket.cached, ticket.report["speculation"]["draft_prefill_tokens"]) == (
        157,
        len(prompt),
    )
    assert rig.engine.status()["speculation"]["tiers"]["disk"]["faults"]["damaged"] == 1
    assert "Drafter's tier disk, fault 'damaged'" in caplog.text
    sample = b'draft_tier_faults_total{kind="damaged",model_name="m",tier="disk"} 1.0'
    assert sample in Monitor("m").render_metrics(rig.engine.status())
