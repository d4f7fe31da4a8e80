import math

import pytest

from tests.support.rig import tokens
from tests.support.server import wait_for
from tests.support.talk import ask, returned, user
from warmturn.request import Hint


def begin(rig, name, hint=None):
    messages = [user(f"{name} " * (400 // (len(name) + 1)))]
    return [*messages, returned(ask(rig, messages, "Yes.", name=name, hint=hint)), user("More.")]


def rest_until(rig, now_s):
    rig.now_s = now_s
    wait_for(lambda: not rig.engine.step() and not rig.engine.scheduler.background.tasks)
    rig.settle()


def empty_the_pool(rig):
    """Unlike a reset, this leaves the memory of who was there."""
    assert rig.cache.prefix_cache.make_room(lambda: rig.pool.capacity_bytes)


@pytest.mark.parametrize("family", ["llama", "gemma3", "all_three"])
def test_history_is_back_before_its_hinted_time(family, on_disk, make_rig):
    rig = on_disk(family, window_offload="store")
    messages = begin(rig, "a", Hint(60))
    empty_the_pool(rig)
    rest_until(rig, 50)
    assert (rig.counters["prefetched_tokens"], rig.engine.poll_timeout_s) == (0, 8)
    rest_until(rig, 59)
    ticket = ask(rig, messages, name="a", max_tokens=4, logprobs=True)
    assert ticket.report["reused"] == {"device": rig.counters["prefetched_tokens"]}
    assert ticket.cached > 400
    cold = ask(make_rig(family), messages, max_tokens=4, logprobs=True)
    assert ticket.output.scores == cold.output.scores


def test_pause_is_learned_without_hints(on_disk):
    rig, history, reused = on_disk("llama"), tokens(200), []
    for turn in range(40):
        ticket = rig.run(history + tokens(2, turn), max_tokens=1)
        history = ticket.history
        reused.append(ticket.report["reused"])
        empty_the_pool(rig)
        for second in range(30 * turn + 1, 30 * turn + 31):
            rest_until(rig, second)
            if 0 < second % 30 < 15:
                empty_the_pool(rig)  # so that only a well-timed one counts
    assert reused[1].keys() == {"disk"}
    assert [list(each) for each in reused[-5:]] == [["device"]] * 5


@pytest.mark.parametrize(("hint", "is_fetched"), [(Hint(math.inf), True), (Hint(9), False)])
def test_it_takes_only_room_that_is_worth_less(hint, is_fetched, on_disk, make_rig):
    rig = on_disk("llama", device_cache=make_rig("llama").pool.geometry.request_bytes(520))
    begin(rig, "a", Hint(60))
    rig.now_s = 55
    begin(rig, "b", hint)
    rest_until(rig, 59)
    assert bool(rig.counters["prefetched_tokens"]) == is_fetched


def test_it_gives_way_to_a_request(on_disk, make_rig):
    rig = on_disk("llama", device_cache=make_rig("llama").pool.geometry.request_bytes(520))
    begin(rig, "a", Hint(60))
    empty_the_pool(rig)
    held = []
    rig.tier("disk").readers.submit = held.append
    rig.now_s = 59
    rig.engine.step()
    assert held
    assert rig.pool.pinned_bytes
    assert len(rig.run(tokens(500)).reply) == 8
    assert rig.counters["prefetched_tokens"] == 0


def test_finished_conversation_is_not_waited_for(on_disk):
    rig = on_disk("llama")
    begin(rig, "a", Hint(60))
    rig.engine.hint(None, "a", Hint(math.inf))
    assert rig.engine.poll_timeout_s is None
