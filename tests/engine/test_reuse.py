"""What is recomputed, counted at the kernels and compared with what the report says."""

import numpy as np
import pytest

from tests.support import models
from tests.support.rig import tokens
from warmturn.cache.policies.named import POLICIES
from warmturn.cache.tree import common_prefix
from warmturn.protocol.completions.bodies import ConversationBody

KINDS = ["llama", "gemma3", "qwen3_5", "granite", "all_three"]


@pytest.fixture(params=KINDS)
def rig(request, make_rig):
    return make_rig(request.param)


def cached(rig, prompt, **options):
    """Runs it, and checks the report against the work that was really done."""
    rig.computed()
    ticket = rig.run(prompt, **options)
    prefilled = rig.computed() - (len(ticket.reply) - 1)
    assert (
        prefilled == sum(ticket.report["computed"].values()) == len(ticket.prompt) - ticket.cached
    )
    return ticket.cached


def other_than(token):
    return [3 if token != 3 else 4]


def fork(history, at, seed=0):
    """Departs from `history` exactly at `at`, in a way of its own for each seed."""
    first = [token for token in range(3, 9) if token != history[at]][seed]
    return [*history[:at], first, *tokens(11, seed)]


@pytest.mark.parametrize("length", [1, 5, 31, 32, 33, 200])
def test_next_turn(rig, length):
    history = rig.run(tokens(length)).history
    for turn in range(3):
        # The last token of a reply is sampled but never run.
        prompt = history + tokens(9, turn)
        assert cached(rig, prompt) == len(history) - 1
        history = rig.run(prompt).history


@pytest.mark.parametrize("length", [2, 5, 32, 33, 200])
def test_regenerate_runs_only_the_last_token(rig, length):
    rig.run(tokens(length), max_tokens=70)
    assert cached(rig, tokens(length), temperature=1) == length - 1
    assert rig.run(tokens(length)).report["computed"] == {"last_token": 1}


def test_second_fork_at_the_same_token(rig):
    history = rig.run(tokens(200)).history
    rig.run(fork(history, 77))
    assert cached(rig, fork(history, 77, seed=1)) == 77


def test_parent_resumes_after_its_forks_and_an_edit(rig):
    history = rig.run(tokens(200)).history
    for seed in range(3):
        child = rig.run(history + tokens(30, seed))
        rig.run(child.history + tokens(5))
    rig.run(fork(history, 50) + history[62:])
    assert cached(rig, [*history[:-1], *other_than(history[-1]), *tokens(9)]) == len(history) - 1


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_first_fork_at_any_token_without_recurrent_state(family, make_rig):
    rig = make_rig(family, max_num_batched_tokens=48)
    history = rig.run(tokens(100), max_tokens=100).history
    for at in range(1, len(history)):
        assert cached(rig, fork(history, at), max_tokens=1) == at


@pytest.mark.parametrize("family", models.WITH_RECURRENT)
@pytest.mark.parametrize("turn_by_turn", [False, True])
def test_first_fork_at_a_message_boundary(family, turn_by_turn, make_rig):
    rig = make_rig(family)

    def render(messages):
        return rig.loaded.template.render(ConversationBody(messages=messages).dialogue())

    roles = ["system", *["user", "assistant"] * 3, "user"]
    messages = [{"role": role, "content": f"Message {i}. " * 5} for i, role in enumerate(roles)]
    for count in (2, 4, 6) if turn_by_turn else ():
        reply = rig.run(render(messages[:count]), logit_bias=models.letters_only())
        messages[count]["content"] = reply.output.text
    history = rig.run(render(messages)).prompt
    for count in range(1, len(messages)):
        for ending in ([], *([{"role": role, "content": "Other"}] for role in ("user", "tool"))):
            prompt = render(messages[:count] + ending)
            shared = common_prefix(*map(np.array, (prompt.token_ids, history)))
            assert cached(rig, prompt) >= min(shared, len(prompt.token_ids) - 1)


@pytest.mark.parametrize("family", models.WITH_RECURRENT)
def test_first_fork_elsewhere_wastes_at_most_512_tokens(family, make_rig):
    rig = make_rig(family, max_num_batched_tokens=700)
    history = rig.run(tokens(1300), max_tokens=300).history
    for at, resume in [(511, 0), (700, 512), (1200, 1024), (1590, 1536)]:
        ticket = rig.run(fork(history, at))
        assert ticket.cached == resume
        assert ticket.report["computed"] == {"no_checkpoint": at - resume, "new": 12}


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("steps", [2, 9])  # in the prompt, and in the reply
def test_cancelled_request_keeps_its_work(family, steps, make_rig):
    rig = make_rig(family, max_num_batched_tokens=45)
    ticket = rig.submit(tokens(200), max_tokens=100)
    rig.step(steps)
    rig.engine.cancel(ticket.job)
    done = rig.computed()
    assert rig.pool.pinned_bytes == 0
    assert cached(rig, ticket.history + tokens(4)) == done


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("steps_between", [0, 1])
def test_concurrent_requests_compute_a_common_prefix_once(family, steps_between, make_rig):
    rig, tickets = make_rig(family, max_num_batched_tokens=64), []
    for index in range(5):
        tickets.append(rig.submit([*tokens(333), 3 + index, *tokens(9)], max_tokens=1))
        rig.step(steps_between)
    rig.drain()
    assert rig.computed() == 333 + 5 * 10
    assert [ticket.cached for ticket in tickets] == [0] + [333] * 4


def test_followers_go_on_when_their_leader_is_cancelled(make_rig):
    rig = make_rig("all_three", max_num_batched_tokens=64)
    leader, *followers = (rig.submit(tokens(300), max_tokens=1) for _ in range(3))
    rig.step(2)
    rig.engine.cancel(leader.job)
    rig.drain()
    assert [ticket.cached for ticket in followers] == [128, 299]


@pytest.mark.parametrize("family", KINDS)
def test_next_turn_after_a_stop_string(family, make_rig):
    options = {"max_tokens": 60, "temperature": 1, "seed": 0, "logit_bias": models.letters_only()}
    free, rig = make_rig(family).run(tokens(20), **options), make_rig(family)
    stopped = rig.run(tokens(20), stop=free.output.text[50:56], **options)
    assert stopped.output.scores == free.output.scores[:56]
    history = stopped.history[:70]
    assert cached(rig, history + other_than(stopped.history[70]) * 5) == 70


def test_report_is_true_after_a_preemption_before_the_first_step(make_rig):
    geometry, preempted = make_rig("llama").pool.geometry, 0
    for steps in range(28, 36):
        rig = make_rig("llama", device_cache=geometry.request_bytes(288))
        history = rig.run(tokens(200), max_tokens=1).history
        rig.submit(tokens(1), max_tokens=250)
        rig.step(steps)
        before = rig.counters["prefill_tokens"]
        turn = rig.run(history + tokens(40), max_tokens=1)
        assert rig.counters["prefill_tokens"] - before == len(turn.prompt) - turn.cached
        preempted += rig.counters["preemptions"]
    assert preempted


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("family", KINDS)
def test_choices_share_their_prompt(family, policy, make_rig):
    rig = make_rig(family, policy=policy)
    ticket = rig.run(tokens(100), max_tokens=5, n=4, temperature=1, seed=0)
    assert rig.computed() == 99 + 4 * 5
    assert len({tuple(output.token_ids) for output in ticket.outputs.values()}) == 4


def test_salts_isolate_even_concurrent_requests(rig):
    tickets = [rig.submit(tokens(100), salt=salt) for salt in (None, "a", "b")]
    rig.drain()
    assert [ticket.report["computed"] for ticket in tickets] == [{"new": 100}] * 3
    assert cached(rig, tokens(100), salt="a") == 99
    assert cached(rig, tokens(100), salt="c") == 0


@pytest.mark.parametrize("family", KINDS)
def test_evicted_history_is_reported_only_to_its_own_salt(family, make_rig):
    rig = make_rig(family, device_cache=make_rig(family).pool.geometry.request_bytes(300))
    rig.run(tokens(100), max_tokens=1)
    for seed in range(3):
        rig.now_s += 10  # so that the first is the oldest
        rig.run(tokens(290, seed))
    assert rig.run(tokens(100), salt="other").report["computed"] == {"new": 100}
    assert rig.run(tokens(100) + tokens(7)).report["computed"] == {"evicted": 100, "new": 7}


def test_scoring_a_cached_prompt_says_why_it_was_computed(rig):
    rig.run(tokens(50))
    assert rig.run(tokens(50), score_prompt=True).report["computed"] == {"prompt_logprobs": 50}


def test_reset_forgets_everything(rig):
    rig.submit(tokens(100))
    rig.step()
    assert not rig.engine.reset_cache()
    rig.drain()
    assert rig.engine.reset_cache()
    assert rig.pool.free_bytes == rig.pool.capacity_bytes
    assert rig.run(tokens(100)).report["computed"] == {"new": 100}


def test_prefix_caching_can_be_turned_off(make_rig):
    rig = make_rig("all_three", enable_prefix_caching=False)
    rig.run(tokens(100))
    assert rig.pool.free_bytes == rig.pool.capacity_bytes
    assert cached(rig, tokens(100)) == 0
