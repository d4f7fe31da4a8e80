from os.path import commonprefix

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from warmturn.bench.client import CompletedTurn
from warmturn.bench.ideal import by_tokens
from warmturn.bench.stream import StreamedReply

IDS = st.sampled_from([1, 256, 257])  # they differ in one byte or the other
REQUESTS = st.tuples(
    st.lists(IDS, min_size=1, max_size=6), st.lists(IDS, max_size=3), st.integers(0, 4)
)


@given(st.lists(REQUESTS, max_size=12))
def test_ideal_is_the_longest_match_with_sent_prompts_and_ended_replies(requests):
    completed, expected = [], []
    for now, (prompt, _, duration) in enumerate(requests):
        completed.append(
            CompletedTurn({}, StreamedReply(sent_at=now, ended_at=now + duration + 0.5), False)
        )
        held = [p + (r if at + d < now else []) for at, (p, r, d) in enumerate(requests[:now])]
        expected.append(max((len(commonprefix([prompt[:-1], each])) for each in held), default=0))
    prompts, outputs = ([np.array(each[i], np.uint32) for each in requests] for i in (0, 1))
    assert by_tokens(completed, prompts, outputs) == expected
