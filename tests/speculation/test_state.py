"""A drafter's state travels with the cache."""

import random

import numpy as np
import pytest

from tests.support import models, mtp, trees
from tests.support.heads import drafted, watched
from tests.support.rig import tokens
from tests.support.talk import send, user
from warmturn.cache.checkpoint import Rank
from warmturn.engine import machine
from warmturn.engine.speculation.head_cache import HeadCache
from warmturn.observe.monitor import Monitor
from warmturn.request import Hint, Prompt, Request, Sampling

MTP = {"method": "mtp", "adaptive": False}
SYSTEM = tokens(70, 1)


DRAFT_MODELS = ["llama", "gemma3", "all_three"]
# Each kind of head meets a model with only full attention, one with windows and a recurrent one.
HEADS = ["mtp", "eagle3 llama", "eagle3 gemma3", "eagle3 all_three"]
HEADS += ["dflash llama", "dspark gemma3", "dspark all_three"]
with_heads = pytest.mark.parametrize("make_drafting", HEADS, indirect=True)
with_some = pytest.mark.parametrize(
    "make_drafting", [*DRAFT_MODELS, "mtp", "eagle3 gemma3"], indirect=True
)
with_draft_models = pytest.mark.parametrize("make_drafting", DRAFT_MODELS, indirect=True)


@pytest.fixture(params=DRAFT_MODELS + HEADS)
def make_drafting(request, make_rig, drafter_of, with_head, head_of):
    if request.param == "mtp":
        model, config = with_head()[0], MTP
    elif request.param in DRAFT_MODELS:
        model, config = request.param, drafter_of(request.param)
    else:
        method, model = request.param.split()
        config = head_of(method)

    def make_drafting(**options):
        options.setdefault("speculative_config", config)
        return watched(make_rig(model, kernels="native", **options))

    return make_drafting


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


@with_heads
def test_drafts_after_a_fork_at_any_token_are_those_of_a_cold_run(make_drafting):
    """At 71 and 103 the window begins at the start of a page, and 109 is inside the reply."""
    rig, plain = make_drafting(), make_drafting(speculative_config=None)
    cold = make_drafting(enable_prefix_caching=False)
    history = rig.run(tokens(100), max_tokens=30).history
    plain.run(tokens(100), max_tokens=30)
    for shared in (1, 64, 71, 103, 109, 129):
        prompt = history[:shared] + tokens(9, shared)
        ticket, drafts = drafted(rig, prompt, max_tokens=8)
        expected = plain.run(prompt)
        assert (ticket.cached, ticket.output.scores) == (expected.cached, expected.output.scores)
        assert drafts == drafted(cold, prompt, max_tokens=8)[1]
    assert not rig.engine.pending_idle_work


@pytest.mark.parametrize("make_drafting", ["eagle3 gemma3", "dspark gemma3"], indirect=True)
def test_drafts_after_a_window_rebuild_are_those_of_a_cold_run(make_drafting):
    rig = make_drafting(host_cache="16MiB", window_offload="rebuild")
    prompt = rig.run(tokens(400), max_tokens=30).history + tokens(9)
    rig.engine.reset_cache()
    ticket, drafts = drafted(rig, prompt)
    assert (ticket.cached, rig.counters["rebuilt_tokens"] > 0) == (429, True)
    assert drafts == drafted(make_drafting(), prompt)[1]


@pytest.mark.parametrize("make_drafting", ["eagle3 gemma3"], indirect=True)
def test_to_reread_a_token_leaves_its_cached_kv_alone(make_drafting):
    """Other kernels might give it other bits, which would reach every request that shares them."""
    rig = make_drafting()
    history = rig.run(tokens(60), max_tokens=5).history
    pool = rig.memory.tensor
    cached = pool.isfinite().all(1)
    pool[cached] *= 2
    before = pool[cached].clone()
    assert rig.run(history[:64] + tokens(9)).cached == 64
    assert (63, 1) in rig.steps[-8]
    assert pool[cached].equal(before)


def test_requests_that_come_together_share_the_drafters_prefill(make_drafting):
    rig = make_drafting(max_num_batched_tokens=32)
    tickets = [rig.submit(SYSTEM + tokens(10, seed)) for seed in range(3)]
    rig.drain()
    assert [each.report["speculation"]["draft_prefill_tokens"] for each in tickets] == [80, 10, 10]


@with_some
def test_it_never_shortens_a_hit(make_drafting):
    hits, size_bytes = [], 3 * make_drafting().pool.geometry.request_bytes(trees.LONGEST)
    for options in ({}, {"speculative_config": None}):
        rig, rng = make_drafting(device_cache=size_bytes, **options), random.Random(0)
        histories, cached = [list(SYSTEM) for _ in range(12)], []
        for turn in range(50):
            history = rng.choice(histories)
            ticket = rig.run(history[:300] + tokens(15, turn), max_tokens=25)
            history[:] = ticket.history
            cached.append((ticket.cached, set(ticket.report["computed"])))
        hits.append(cached)
    assert hits[0] == hits[1]
    assert any("evicted" in computed or "no_checkpoint" in computed for _, computed in hits[0])


@with_some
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


@with_draft_models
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


@with_draft_models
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


def lacking_the_heads_state(make_drafting, tmp_path, **options):
    """A rig whose disk has a history that was stored without speculation, and its next prompt."""
    stored = {"disk_dir": tmp_path, "window_offload": "store"}
    plain = make_drafting(speculative_config=None, **stored)
    prompt = plain.run(tokens(300)).history + tokens(9)
    plain.close()
    return make_drafting(**stored, **options), prompt


@with_heads
def test_a_head_keeps_nothing_until_its_state_has_been_rebuilt(make_drafting, tmp_path):
    rig, prompt = lacking_the_heads_state(make_drafting, tmp_path)
    ticket = rig.run(prompt)
    assert ticket.report["reused"] == {"disk": 307}
    assert not any(ticket.report["speculation"].values())
    assert not any(t["used_bytes"] for t in rig.engine.status()["speculation"]["tiers"].values())
    rig.step(5)
    rig.run(tokens(20, 1))  # This interrupts it.
    rig.rest()
    assert 324 <= rig.counters["head_rebuild_tokens"] < 324 + 16
    rig.close()
    rig = make_drafting(disk_dir=tmp_path, window_offload="store")
    prompt = ticket.history + tokens(5)
    ticket, drafts = drafted(rig, prompt)
    assert (ticket.cached, ticket.report["speculation"]["draft_prefill_tokens"]) == (324, 6)
    assert drafts == drafted(make_drafting(), prompt)[1]


@with_heads
def test_a_head_rebuilds_what_a_damaged_record_has_cost(make_drafting, tmp_path):
    rig = make_drafting(disk_dir=tmp_path, window_offload="store")
    prompt = rig.run(rig.run(tokens(150)).history + tokens(90)).history + tokens(9)
    rig.engine.reset_cache()
    for path in tmp_path.glob("warmturn-drafter/*/*-f192-*"):
        path.write_bytes(path.read_bytes()[:-4] + b"junk")
    ticket = rig.run(prompt)
    assert (ticket.cached, ticket.report["speculation"]["drafted"]) == (255, 0)
    rig.rest()
    # The record begins at 160. The device has no checkpoint of the model's that is so early.
    resumed_at = 0 if rig.cache.layout.has_checkpoints else 160
    assert rig.counters["head_rebuild_tokens"] == 272 - resumed_at
    prompt = ticket.history + tokens(5)
    assert drafted(rig, prompt)[1] == drafted(make_drafting(), prompt)[1]


@pytest.mark.parametrize("make_drafting", ["eagle3 llama"], indirect=True)
@pytest.mark.parametrize(("saved_s", "turns"), [(-1, None), (0.4, 4), (100, 1)])
def test_the_ledger_decides_on_a_rebuild(
    saved_s, turns, make_drafting, head_of, tmp_path, monkeypatch
):
    """A turn of 10 tokens is worth a hundredth of `saved_s`. The rebuild costs about 0.014 s."""
    config = head_of("eagle3") | {"adaptive": True}
    rig, prompt = lacking_the_heads_state(make_drafting, tmp_path, speculative_config=config)
    monkeypatch.setattr(type(rig.offload), "prefill_s_per_token", 0.0004)
    costs = rig.engine._speculator.costs
    costs.saved_s, costs.draftable_tokens = saved_s, 1000
    for turn in range(1, 7):
        prompt = rig.run(prompt, max_tokens=10).history + tokens(2)
        if rig.engine.pending_idle_work:
            assert turn == turns
            return
    assert turns is None


@pytest.mark.parametrize("make_drafting", ["eagle3 llama", "dspark all_three"], indirect=True)
def test_a_head_without_room_holds_few_hidden_states(make_drafting, monkeypatch):
    rig = make_drafting(max_num_batched_tokens=32)
    allocate = rig.loaded.drafter.cache.allocate
    with monkeypatch.context() as patched:
        patched.setattr(
            rig.loaded.drafter.cache,
            "allocate",
            lambda twin, count: twin.computed + count <= 100 and allocate(twin, count),
        )
        ticket = rig.submit(tokens(600))
        rig.step(15)
        (twin,) = rig.engine._speculator._proposer._cache.twins.values()
        assert len(twin.hidden) <= 128
        rig.drain()
    rig.rest()
    prompt = ticket.history + tokens(5)
    assert drafted(rig, prompt)[1] == drafted(make_drafting(), prompt)[1]


@pytest.mark.parametrize("make_drafting", ["eagle3 llama"], indirect=True)
def test_a_rebuild_stops_if_what_it_has_built_is_evicted(make_drafting, tmp_path):
    rig, prompt = lacking_the_heads_state(make_drafting, tmp_path)
    rig.run(prompt)
    rig.step(5)
    rig.run(tokens(20, 1))
    rig.loaded.drafter.cache.reset(rig.now_s)
    rig.rest()
    assert rig.counters["head_rebuild_tokens"] == 5 * 16


@pytest.mark.parametrize("make_drafting", ["eagle3 llama", "dflash llama"], indirect=True)
def test_a_short_gap_is_reread_at_once(make_drafting):
    """Both requests begin in one step, which has rows for the first one's gap and no more."""
    rig = make_drafting(max_num_batched_tokens=20, max_num_seqs=2)
    prompts = [rig.run(tokens(53, seed)).history + tokens(9) for seed in (1, 2)]
    rig.loaded.drafter.cache.reset(rig.now_s)
    first, second = (rig.submit(prompt, max_tokens=30) for prompt in prompts)
    rig.drafts.clear()
    rig.drain()
    assert (first.cached, first.report["speculation"]["draft_prefill_tokens"]) == (60, 70)
    assert (second.cached, second.report["speculation"]["drafted"]) == (60, 0)
    # With such small steps, the head is too late for the first draft.
    assert rig.drafts == drafted(make_drafting(), prompts[0])[1][-len(rig.drafts) :]
    assert len(rig.drafts) > 60


@pytest.mark.parametrize("make_drafting", ["eagle3 llama", "eagle3 gemma3"], indirect=True)
def test_a_head_drafts_again_after_a_preemption(make_drafting):
    """A request comes back from the host with only one token to run, before any has been reread."""
    cold = make_drafting(speculative_config=None)
    size_bytes = cold.pool.geometry.request_bytes(200)
    rig = make_drafting(device_cache=size_bytes, host_cache="16MiB", window_offload="store")
    sent = [(rig.submit(tokens(40, seed), max_tokens=110), {}) for seed in range(3)]
    rig.drain()
    assert rig.counters["preemptions"]
    assert all(ticket.report["speculation"]["drafted"] > 280 for ticket, _ in sent)
    trees.assert_same_as_cold(sent, cold)


@pytest.mark.parametrize("make_drafting", ["eagle3 llama", "dflash llama"], indirect=True)
def test_a_request_is_cancelled_before_its_gap_is_reread(make_drafting):
    rig = make_drafting(prefill_decode_interval=3)
    prompt = rig.run(tokens(40)).history + tokens(9)
    rig.loaded.drafter.cache.reset(rig.now_s)
    rig.submit(tokens(5, 1), max_tokens=10)
    rig.step()
    ticket = rig.submit(prompt)
    rig.step()
    rig.engine.cancel(ticket.job)
    rig.drain()
    assert drafted(rig, prompt)[1] == drafted(make_drafting(), prompt)[1]


@pytest.mark.parametrize("make_drafting", ["eagle3 all_three"], indirect=True)
def test_a_head_that_lags_catches_up_when_its_request_ends(make_drafting, monkeypatch):
    rig = make_drafting(max_num_batched_tokens=8)
    with monkeypatch.context() as patched:
        patched.setattr(rig.cache, "allocate_lookahead", lambda *_: 0)
        prompt = rig.run(tokens(20), max_tokens=30).history + tokens(9)
    ticket, _ = drafted(rig, prompt)
    assert (ticket.cached, ticket.report["speculation"]["draft_prefill_tokens"]) == (49, 10)


@pytest.mark.parametrize("make_drafting", ["dflash llama"], indirect=True)
def test_other_requests_blocks_do_not_starve_a_head(make_drafting, head_of):
    """The model has rows for all four drafts, but the head has rows for only two blocks."""
    config = head_of("dflash") | {"num_speculative_tokens": 1}
    rig = make_drafting(max_num_batched_tokens=10, speculative_config=config)
    tickets = [rig.submit(tokens(2, seed), max_tokens=150) for seed in range(4)]
    rig.drain()
    assert not rig.engine.pending_idle_work
    for ticket in tickets:
        assert (
            rig.run(ticket.history + tokens(9)).report["speculation"]["draft_prefill_tokens"] == 10
        )


@pytest.mark.parametrize("make_drafting", ["eagle3 all_three"], indirect=True)
def test_a_rebuild_goes_back_to_a_checkpoint_that_the_head_has_too(make_drafting, monkeypatch):
    """The head has a checkpoint at 100, but not at 50. The model has one at 50, but not at 100."""
    rig = make_drafting(policy="lru")
    ids = tokens(150)
    head = rig.loaded.drafter.cache
    with monkeypatch.context() as patched:
        patched.setattr(head.prefix_cache.policy, "wants", lambda _, at, __: at == 100)
        patched.setattr(rig.cache.prefix_cache.policy, "wants", lambda _, at, __: at in (50, 120))
        rig.run(Prompt(ids, dict.fromkeys((50, 100, 120), Rank.MESSAGE)))
    ticket = rig.run(ids[:120] + tokens(9))
    assert (ticket.cached, ticket.report["speculation"]["drafted"]) == (120, 0)
    rig.rest()
    prompt = ticket.history + tokens(5)
    assert drafted(rig, prompt)[1] == drafted(make_drafting(), prompt)[1]


@pytest.mark.parametrize("make_drafting", ["eagle3 llama"], indirect=True)
def test_a_rebuild_in_a_full_pool(make_drafting, tmp_path):
    size_bytes = 4 * make_drafting().pool.geometry.request_bytes(340)
    rig, prompt = lacking_the_heads_state(make_drafting, tmp_path, device_cache=size_bytes)
    for seed in range(12):
        rig.now_s += 5
        rig.run(tokens(250, seed), 4)
    for _ in range(2):
        rig.now_s += 5
        ticket = rig.run(prompt)
        prompt = ticket.history + tokens(5)
        rig.rest()
    assert ticket.report["speculation"]["drafted"]


@pytest.mark.parametrize("make_drafting", ["eagle3 all_three"], indirect=True)
@pytest.mark.parametrize("policy", ["adaptive", "lru"])
def test_a_head_resumes_where_a_stop_string_began(policy, make_drafting):
    rig = make_drafting(policy=policy)
    sampling = {"logit_bias": models.letters_only(), "frequency_penalty": 2.0, "max_tokens": 20}
    letters = rig.run(tokens(50), salt="look", **sampling).output.text
    ticket = rig.run(tokens(50), stop=[letters[6:9]], **sampling)
    again, _ = drafted(rig, ticket.history[:56] + tokens(5))
    assert again.report["speculation"]["draft_prefill_tokens"] == 61 - again.cached


@with_heads
def test_a_heads_state_after_accepted_drafts_is_that_of_a_cold_run(make_drafting, monkeypatch):
    """Random heads are never right, so both the model and the head are left with two tokens."""
    monkeypatch.setattr(HeadCache, "token_id", lambda _, index: 5 + index % 2)
    rig = make_drafting()
    first = rig.run(tokens(40), 60, logit_bias={5: 100, 6: 100}, temperature=1, seed=0)
    ledger = first.report["speculation"]
    assert 5 < ledger["accepted"] < ledger["drafted"]
    prompt = first.history + tokens(9)
    ticket, drafts = drafted(rig, prompt, max_tokens=8)
    assert (ticket.cached, ticket.report["speculation"]["draft_prefill_tokens"]) == (99, 10)
    assert drafts == drafted(make_drafting(), prompt, max_tokens=8)[1]


@pytest.mark.parametrize("make_drafting", ["eagle3 llama", "eagle3 all_three"], indirect=True)
def test_an_idle_prefill_leaves_the_heads_state_too(make_drafting, template_of):
    rig = make_drafting(chat_template=template_of("qwen3"))
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    said = [user("Hello."), {"role": "assistant", "content": "Hello to you."}, user("Well?")]
    send(rig, said[:1], "Hello to you.", **options)
    rig.drain()
    rig.rest()
    assert rig.counters["idle_prefill_tokens"]
    ticket = send(rig, said, "Very well, thank you.", **options)
    rig.drain()
    ledger = ticket.report["speculation"]
    assert ledger["drafted"]
    assert ledger["draft_prefill_tokens"] == len(ticket.prompt) - ticket.cached


@pytest.mark.parametrize("make_drafting", ["eagle3 gemma3"], indirect=True)
def test_the_next_turn_comes_while_the_last_is_still_decoding(make_drafting):
    rig = make_drafting()
    first = rig.submit(tokens(40), max_tokens=20)
    rig.step(10)
    ticket = rig.run(first.history + tokens(9))
    assert (ticket.cached, ticket.report["speculation"]["draft_prefill_tokens"]) == (50, 9)
