import gzip
import json
import lzma

import pytest

from warmturn.errors import SetupError
from warmturn.workload.recorded import read

CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": "Welcome."},
    {"role": "user", "content": "Café\u2028open?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": ""},
    {"role": "assistant", "content": "Yes."},
    {"role": "assistant", "content": "Anything else?"},
    {"role": "user", "content": [{"type": "text", "text": "No."}]},
]
LINE = json.dumps({"messages": MESSAGES}, ensure_ascii=False)
TEXT = f"{LINE}\n{LINE}\n"
LOGGED = [{"tool_calls": None, "refusal": None, "time": 1} | each for each in MESSAGES]
FORMS = {
    "plain": TEXT.encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "marks": f"{LINE}\n".encode("utf-8-sig") * 2,
    "utf-16": TEXT.encode("utf-16"),
    "windows in gzip": gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
    "blank lines and no last end": f"\n{LINE}\n \t\n\n {LINE}".encode(),
    "bare lists": f"{json.dumps(MESSAGES)}\n".encode() * 2,
    "one array": f"[{LINE}, {LINE}]".encode(),
    "an array by lines": f"[{LINE},\n{LINE}]\n".encode(),
    "indented": json.dumps([MESSAGES] * 2, indent=2).encode(),
    "untidy roles": TEXT.replace('"user"', '"User "').encode(),
    "extra keys": f"{json.dumps({'id': 7, 'tools': None, 'messages': LOGGED})}\n".encode() * 2,
}


@pytest.fixture
def read_bytes(tmp_path):
    def read_bytes(data, conversations=None, turns=None, seed=0):
        (tmp_path / "runs").write_bytes(data)
        return read(tmp_path / "runs", conversations, turns, seed)

    return read_bytes


def prompts(conversation):
    history = []
    for turn in conversation.turns:
        yield (prompt := turn.prompt(history))
        history = [*prompt, {"role": "assistant", "content": "The server's own reply."}]


@pytest.mark.parametrize("form", FORMS)
def test_each_answered_message_ends_a_prompt_of_the_recorded_history(form, read_bytes):
    expected = [MESSAGES[:3], MESSAGES[:5], MESSAGES]
    assert [list(prompts(each)) for each in read_bytes(FORMS[form])] == [expected] * 2


def test_limits_take_the_start_and_read_no_further(read_bytes):
    (conversation,) = read_bytes(f"{LINE}\nbroken".encode(), conversations=1, turns=2)
    assert conversation.turns == read_bytes(TEXT.encode())[0].turns[:2]


def test_seed_draws_the_pauses(read_bytes):
    assert (
        read_bytes(TEXT.encode()) == read_bytes(TEXT.encode()) != read_bytes(TEXT.encode(), seed=1)
    )


def test_tools_are_kept(read_bytes):
    tool = {"type": "function", "function": {"name": "look"}}
    (found,) = read_bytes(json.dumps({"messages": MESSAGES, "tools": [tool]}).encode())
    assert [turn.tools for turn in found.turns] == [(tool,)] * 3


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{LINE[:-9]}\n{LINE}".encode(), "JSON"),
        (b"[" * 100_000, "recursion"),
        (b'{"conversation": []}', '"messages"'),
        (b"7", '"messages"'),
        (b"[]", "no user"),
        (b'[{"role": "system", "content": "x"}]', "no user"),
        (b'[{"role": "user", "content": "x"}, {"from": "gpt"}]', 'message 1 needs a "role"'),
        (b'[{"role": "human", "content": "x"}]', "not 'human'"),
        (b'[{"role": "user"}]', 'message 0 needs a "content"'),
        (b'[{"role": "user", "content": "caf\xe9"}]', "UTF-8"),
        (b'{"messages": [{"role": "user", "content": "x"}], "tools": "all"}', '"tools"'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_line_is_named(line, named, read_bytes):
    with pytest.raises(SetupError, match=f"runs, line 3: .*{named}"):
        read_bytes(f"{LINE}\n\n".encode() + line)


@pytest.mark.parametrize(
    ("second", "named"),
    [(b"{,}", "line 3"), (b'"\xe9"', "line 3"), (b"{}", "item 2 of the array on line 1")],
)
def test_fault_in_an_array_is_named(second, named, read_bytes):
    with pytest.raises(SetupError, match=f"runs, {named}: "):
        read_bytes(f"[\n{LINE},\n".encode() + second + b"\n]")


@pytest.mark.parametrize("data", [b"", b"\n\n", FORMS["gzip"][:-20], FORMS["xz"][:-40]])
def test_empty_or_cut_file_is_named(data, read_bytes):
    with pytest.raises(SetupError, match="runs"):
        read_bytes(data)
