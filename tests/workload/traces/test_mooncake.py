import pytest

from tests.support.traces import mooncake
from warmturn.errors import SetupError


def test_requests_are_sorted_and_equal_times_keep_their_order(read):
    trace = read(mooncake(1500, [5, 6]), mooncake(1500, [3]), mooncake(20, [5]))
    found = [(e.time_s, e.ids.tolist(), e.prompt_tokens, e.salt, e.after) for e in trace.entries]
    assert trace.tokens_per_id == 512
    assert found == [
        (0.02, [5], 500, None, ()),
        (1.5, [5, 6], 1012, None, ()),
        (1.5, [3], 500, None, ()),
    ]


def test_wide_ids_are_global(read):
    a, b, c = read(*(mooncake(0, [each]) for each in (2**63, 2**62, 2**63))).entries
    assert a.ids[0] == c.ids[0] != b.ids[0]


def test_blocks_of_another_size_are_refused_unless_it_is_given(read):
    with pytest.raises(SetupError, match=r'line 1: .*"block_size"'):
        read(mooncake(0, [1, 2, 3], input_length=40))
    assert read(mooncake(0, [1, 2, 3], input_length=40, block_size=16)).tokens_per_id == 16


def test_concurrency_needs_conversations(read):
    with pytest.raises(SetupError, match=r"--concurrency.*Mooncake"):
        read(mooncake(0, [1]), concurrency=2)
