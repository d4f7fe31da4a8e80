import math

import numpy as np
import pytest

from tests.support.traces import awaited, content, conversation, request, sub_agent
from warmturn.cache.ending import Ending
from warmturn.errors import SetupError


def family(absolute):
    """One sub-agent, with one of its own, ends before its parent goes on. The other does not."""
    first, nested, second = (10, 14, 11) if absolute else (0, 0, 0)
    grandchild = sub_agent(first + 4, request(nested, [30], api_time=2))
    return conversation(
        request(0, 1, api_time=8, think_time=0),
        sub_agent(
            10,
            request(first, [20], api_time=3, think_time=0),
            grandchild,
            request(first + 7, [20, 21], api_time=3, think_time=4),
        ),
        sub_agent(11, request(second, [40], api_time=30)),
        request(25, 2, api_time=1, think_time=17),
        request(50, 3, api_time=1, think_time=24),
        request(60, 4, think_time=8.5),
        request(63, 5),
    )


@pytest.mark.parametrize("absolute", [False, True])
def test_parent_waits_for_the_sub_agents_that_had_ended(absolute, read):
    trace = read(family(absolute))
    assert [entry.time_s for entry in trace.entries] == [0, 10, 11, 14, 17, 25, 50, 60, 63]
    assert awaited(trace) == [[], [0], [0], [1], [1, 3], [0, 4], [5, 2], [6], [7]]
    assert [entry.pause_s for entry in trace.entries] == [0, 2, 3, 1, 1, 5, 9, 8.5, 3]


@pytest.mark.parametrize(
    ("agents", "times"),
    [
        ([(0.5, 0)], [0.5]),
        ([(100, 99.5)], [99.5]),
        ([(2, 5)], [5]),
        ([(2, 5), (100, 3)], [7, 103]),
    ],
    ids=["relative and early", "absolute but rounded", "either", "told by another"],
)
def test_a_conversation_has_one_clock(agents, times, read):
    given = [sub_agent(start, request(t, 1)) for start, t in agents]
    assert [entry.time_s for entry in read(conversation(*given)).entries] == times


def test_order_in_the_file_makes_no_difference(read):
    def backwards(value):
        inner = [backwards(each) for each in value.get("requests", [])[::-1]]
        return value | {"requests": inner} if inner else value

    tied = [request(0, 1), request(0, 2), *(sub_agent(0, request(0, [n])) for n in (8, 9))]
    given = [family(False), conversation(*tied, id="b")]
    assert content(read(*map(backwards, given[::-1]))) == content(read(*given))


@pytest.mark.parametrize(("scope", "salts"), [("local", 2), (None, 2), ("global", 1)])
def test_only_global_ids_are_shared_between_conversations(scope, salts, read):
    given = conversation(request(0, 1), sub_agent(1, request(0, 1)), hash_id_scope=scope)
    entries = read(given, given).entries
    assert [entry.conversation for entry in entries] == [0, 1, 0, 1]
    assert len({entry.salt for entry in entries}) == salts


def test_lengths_are_as_recorded(read):
    trace = read(conversation(request(0, 3, **{"in": 30}), request(1, 3), block_size=16))
    found = [
        (e.ids.tolist(), e.prompt_ids, e.prompt_tokens, e.output_tokens) for e in trace.entries
    ]
    assert (trace.tokens_per_id, found) == (16, [([1, 2], 2, 30, 9), ([1, 2, 3], 3, 197, 9)])


@pytest.mark.parametrize(
    ("given", "ending"),
    [
        ({"stop": "tool_use", "output_types": ["thinking", "tool_use"]}, Ending("tool", False)),
        ({"stop": "end_turn", "output_types": ["text"]}, Ending("stop", True)),
        ({"stop": "max_tokens"}, Ending("length", False)),
        ({"stop": "", "input_types": ["text"]}, Ending("unknown", False)),
    ],
)
def test_ending_is_that_of_the_requests_own_reply(given, ending, read):
    assert read(conversation(request(0, 1, **given), request(1, 2))).entries[0].ending == ending


def test_any_hash_ids_stay_apart_and_stay_themselves(read):
    hashes = [0, 1, -1, -2, 2**31, 2**32 + 1, 2**64 - 1, -(2**63), "ab", "01", ""]
    given = [hashes, hashes[::-1], [-2, 1], ["1", str(2**64 - 1), 0.0]]
    trace = read(conversation(*(request(t, ids) for t, ids in enumerate(given))))
    first, *others = (entry.ids.tolist() for entry in trace.entries)
    assert len(set(first)) == len(hashes)
    assert others == [first[::-1], [first[3], first[1]], [first[1], first[6], first[0]]]
    assert {entry.ids.dtype for entry in trace.entries} == {np.dtype(np.int32)}


def test_prefix_takes_no_memory_of_its_own(read):
    given = [[1, 2], [7], [1, 9, 3], [1, 2, 3], [7, 8], [1, 2, 3, 4]]
    trace = read(conversation(*(request(t, ids) for t, ids in enumerate(given))))
    ids = [entry.ids for entry in trace.entries]
    assert [each.tolist() for each in ids] == given
    assert all(np.shares_memory(ids[a], ids[b]) for a, b in [(0, 5), (3, 5), (1, 4)])


@pytest.mark.parametrize(
    "given",
    [
        {"t": -1},
        {"t": math.nan},
        {"t": "NaN"},
        {"t": math.inf},
        {"t": None},
        {"in": 10**12},
        {"in": 1.5},
        {"out": "many"},
        {"api_time": -3},
        {"think_time": 1e300},
        {"hash_ids": "1,2"},
        {"hash_ids": [1, None]},
        {"hash_ids": [1e19]},
    ],
    ids=str,
)
def test_bad_value_is_named(given, read):
    bad = conversation(request(0, 1), sub_agent(1, request(0, 1) | given))
    with pytest.raises(SetupError, match=rf"line 2: requests\[1\].requests\[0\].{min(given)}: "):
        read(conversation(request(0, 1)), bad)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"block_size": 16}, "16 tokens.*of 64"),
        ({"block_size": 0}, "block_size"),
        ({"hash_id_scope": "tenant"}, "hash_id_scope"),
        ({"requests": [{"t": 0}]}, "`in`"),
    ],
)
def test_bad_conversation_is_named(given, named, read):
    with pytest.raises(SetupError, match=f"line 2: .*{named}"):
        read(conversation(request(0, 1)), conversation(request(0, 1)) | given)
