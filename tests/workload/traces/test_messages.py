import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from tests.support import models
from tests.support.traces import awaited, content, lines
from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.errors import SetupError
from warmturn.protocol.completions.bodies import ConversationBody
from warmturn.workload.traces import read_trace

CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"at":1}'}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
MESSAGES = [
    {"role": "system", "content": "Be brief. " * 40},
    {"role": "user", "content": "Is the café open?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "open"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": [{"type": "text", "text": "Good."}]},
]
RECORD = {"messages": MESSAGES, "tools": TOOLS}


@pytest.fixture
def tokenizer(tmp_path):
    models.save_tokenizer(tmp_path / "tokenizer")
    return tmp_path / "tokenizer"


@pytest.mark.parametrize("exact", [False, True])
def test_each_prompt_goes_on_from_the_last_reply(exact, read, tokenizer):
    trace = read(RECORD, tokenizer=str(tokenizer) if exact else None)
    a, b, c = trace.entries
    assert [e.ending for e in (a, b, c)] == [Ending("tool"), Ending("stop", True), Ending()]
    assert awaited(trace) == [[], [0], [1]]
    assert a.output_tokens > b.output_tokens > c.output_tokens == 0
    for earlier, later in [(a, b), (b, c)]:
        assert len(earlier.ids) == earlier.prompt_tokens + earlier.output_tokens < later.prompt_ids
        assert np.array_equal(earlier.ids, later.ids[: len(earlier.ids)])
        assert later.time_s > earlier.time_s + later.pause_s > earlier.time_s
    assert any("estimated" in note for note in trace.notes) != exact


def test_tokenizer_gives_the_servers_prompt_and_boundaries(read, tokenizer):
    entries, loaded = read(RECORD, tokenizer=str(tokenizer)).entries, Tokenizer(tokenizer)
    served = ChatTemplate(loaded).render(ConversationBody.model_validate(RECORD).dialogue())
    assert entries[-1].ids.tolist() == served.token_ids
    assert entries[-1].boundaries == served.boundaries
    assert loaded.decode(entries[1].ids[entries[1].prompt_ids :].tolist()) == "Yes.<|im_end|>"


def test_estimate_offers_a_fork_where_conversations_part(read):
    trace = read(MESSAGES[:2], [MESSAGES[0], MESSAGES[-1]])
    a, b = trace.entries
    (fork,) = (at for at, rank in a.boundaries.items() if rank == Rank.FORK)
    assert 100 < fork < 110  # for 400 bytes
    assert (a.ids[: fork + 1] == b.ids[: fork + 1]).tolist() == [True] * fork + [False]
    assert a.boundaries[a.prompt_ids - 2] == Rank.LAST_MESSAGE


def test_seed_draws_the_pauses(read):
    assert content(read(RECORD)) == content(read(RECORD)) != content(read(RECORD, seed=1))


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"messages": [{"role": "human", "content": "x"}]}, "human"),
        ({"messages": [MESSAGES[1], MESSAGES[2] | {"tool_calls": [7]}]}, "message 1 needs"),
        (RECORD | {"tools": [{}]}, "tools"),
    ],
)
def test_bad_conversation_is_named(bad, named, read):
    with pytest.raises(SetupError, match=f"line 2: .*{named}"):
        read(RECORD, bad)


def test_built_in_workload_has_sub_agents_and_keeps_its_lanes_full():
    entries = read_trace(None).entries
    assert Counter(len(entry.after) for entry in entries)[0] == 32
    assert Counter(len(entry.after) for entry in entries)[3] > 100  # a parent and two sub-agents
    assert {entry.ending.stop for entry in entries} == {"tool", "stop"}
    seen = set()
    for entry in entries:
        assert seen.issuperset(entry.after)
        seen.add(entry)


def test_transformers_is_loaded_only_for_a_tokenizer_and_torch_never(tmp_path, tokenizer):
    (tmp_path / "trace").write_bytes(lines(RECORD))
    program = f"""
import sys, pathlib
from warmturn.workload.traces import read_trace
path = pathlib.Path({str(tmp_path / "trace")!r})
read_trace(path)
assert "transformers" not in sys.modules
read_trace(path, tokenizer={str(tokenizer)!r})
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
