import math

import numpy as np
import pytest

from tests.support.talk import ask, returned, system, user
from warmturn.protocol.completions.bodies import ConversationBody
from warmturn.request import Hint

FINISHED = Hint(math.inf)


@pytest.fixture(params=["llama", "all_three"])
def rig(request, make_rig):
    """Its pool holds the ends of about six conversations."""
    size = {"llama": "1500KiB", "all_three": "1100KiB"}[request.param]
    return make_rig(request.param, device_cache=size, policy="lru")


def begin(rig, name, hint=None):
    messages = [system("Be brief."), user(f"{name} " * (500 // (len(name) + 1)))]
    ticket = ask(rig, messages, "Yes.", name=name, hint=hint)
    return [*messages, returned(ticket), user("More.")]


def is_warm(rig, messages):
    ids = rig.loaded.template.render(ConversationBody(messages=messages).dialogue()).token_ids
    return rig.cache.prefix_cache.lookup(np.array(ids, np.int32)).resume > 500


def crowd(rig, hint=None, count=20):
    return [begin(rig, f"other{index}", hint) for index in range(count)]


def test_without_a_hint_the_oldest_goes(rig):
    waiting = begin(rig, "a")
    assert is_warm(rig, waiting)
    crowd(rig)
    assert not is_warm(rig, waiting)


@pytest.mark.parametrize("hint", [FINISHED, Hint(3600)])
def test_those_that_will_not_be_back_soon_go_first(rig, hint):
    waiting = begin(rig, "a")
    last = crowd(rig, hint)[-1]
    assert is_warm(rig, waiting)
    assert is_warm(rig, last)  # nothing is dropped before its room is needed


def test_promise_holds_until_it_is_well_overdue(rig):
    waiting = begin(rig, "a", Hint(60))
    rig.now_s = 70
    crowd(rig)
    assert is_warm(rig, waiting)
    rig.now_s = 200
    crowd(rig)
    assert not is_warm(rig, waiting)


def test_hint_can_come_after_the_reply_but_only_under_the_same_salt(rig):
    kept, lost = begin(rig, "a"), begin(rig, "b")
    assert rig.engine.hint(None, "a", Hint(60))
    assert not rig.engine.hint("another", "b", Hint(60))
    crowd(rig)
    assert (is_warm(rig, kept), is_warm(rig, lost)) == (True, False)


def test_promises_cannot_pin_the_pool(rig):
    soon = begin(rig, "soon", Hint(5))
    crowd(rig, Hint(600))
    plain = [begin(rig, name) for name in "ab"]
    assert all(is_warm(rig, each) for each in [soon, *plain])
    ask(rig, [user("x" * (rig.loaded.limits.context - 100))], "")  # the whole pool
    assert not is_warm(rig, soon)


def test_reply_that_did_not_come_back_goes_first(rig):
    waiting, history = begin(rig, "a"), [user("Hello.")]
    for _ in range(10):
        ask(rig, history, "z" * 390, name="b")
        history += [{"role": "assistant", "content": "Y"}, user("?")]
    assert is_warm(rig, waiting)
