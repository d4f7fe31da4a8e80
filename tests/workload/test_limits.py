"""Files that a crash has cut short, and files that are far too large."""

import json
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from tests.support.traces import content, conversation, lines, mooncake, request, tar
from warmturn.errors import SetupError
from warmturn.workload import jsonfile, recorded, scanner
from warmturn.workload.jsonfile import zstd
from warmturn.workload.traces import read_trace

LOG = (Path(__file__).parents[1] / "plan/log-1.jsonl").read_bytes()
CHAT = {"messages": [{"role": "user", "content": 'Café "\\ \x01 🙂'}], "n": [-1.5e-7, True, None]}
MIB = 1 << 20


@pytest.fixture
def saved(tmp_path):
    def saved(data):
        (tmp_path / "trace").write_bytes(data)
        return tmp_path / "trace"

    return saved


def bench(path):
    return recorded.read(path, None, None, 0)


@pytest.mark.parametrize("ending", [b"", b"\r\n", b"\0\0\0"])
@pytest.mark.parametrize(
    "line",
    [
        lines(mooncake(5, [1])),
        lines(conversation(request(0, 1))),
        lines(CHAT),
        json.dumps(CHAT, ensure_ascii=False).encode() + b"\n",
    ],
    ids=["Mooncake", "WEKA", "escaped", "UTF-8"],
)
def test_last_line_may_be_cut_at_any_byte(line, ending, saved):
    whole = content(read_trace(saved(line)))
    for size in range(1, len(line) - 1):
        trace = read_trace(saved(line + line[:size] + ending))
        assert content(trace) == whole
        assert trace.notes[0].endswith("trace, line 2 was cut short, and is passed over.")


def test_bench_passes_over_a_cut_last_line_and_says_so(saved, caplog):
    assert len(bench(saved(lines(CHAT, CHAT, CHAT)[:-30]))) == 2
    assert "line 3 was cut short" in caplog.text


@pytest.mark.parametrize("size", [20, 21, 22, 100])
def test_servers_log_goes_on_after_a_crash(size, saved):
    """The next server ends the cut line, and adds its own."""
    cut, whole = LOG[:size] + b"\n", read_trace(saved(LOG))
    first, rest = LOG.split(b"\n", 1)
    trace = read_trace(saved(cut + first + b"\n" + LOG[: size - 19] + b"\n" + rest))
    assert [e.all_ids.tolist() for e in trace.entries] == [
        e.all_ids.tolist() for e in whole.entries
    ]
    assert trace.notes[0].endswith("line 1 was cut short, and is passed over, as are 1 more.")


@pytest.mark.parametrize("read", [read_trace, bench])
@pytest.mark.parametrize(
    "data",
    [lines(CHAT)[:-9], json.dumps([CHAT] * 3, indent=1).encode()[:-40]],
    ids=["one", "array"],
)
def test_file_that_is_one_value_is_refused_if_cut(data, read, saved):
    with pytest.raises(SetupError, match=r"line \d+: not valid JSON"):
        read(saved(data))


@pytest.mark.parametrize("chunk", [1, 7, 64])
@pytest.mark.parametrize("form", ["lines", "array", "indented", "joined"])
def test_only_each_value_is_limited_and_it_may_end_anywhere_in_a_read(
    form, chunk, saved, monkeypatch
):
    monkeypatch.setattr(scanner, "_CHUNK_CHARACTERS", chunk)
    monkeypatch.setattr(scanner, "MOST_CHARACTERS", 300)
    text = {
        "lines": f"{json.dumps(CHAT)}\n" * 20,
        "array": json.dumps([CHAT] * 20),
        "indented": json.dumps([CHAT] * 20, indent=2),
        "joined": f"{json.dumps(CHAT, indent=2)}\n" * 20,
    }[form]
    assert [each.value for each in jsonfile.read_records(saved(text.encode()), None)] == [CHAT] * 20


@pytest.mark.parametrize("read", [read_trace, bench])
@pytest.mark.parametrize(
    ("start", "filler", "named"),
    [
        (b"", b"a", "line 1: not valid JSON"),
        (b'{"messages": "', b"a", "line 1: .*the limit is 16,777,216 characters"),
        (lines(CHAT), b"a", "line 2: .*the limit is 16,777,216 characters"),
        (b'[\n{"hash_ids": [', b"0,", "line 1: .*the limit is 16,777,216 characters"),
        (b'{"messages": [', b"[], ", "line 1: .*the limit is 1,000,000 objects and lists"),
        (b"", b"\n", "over 16,777,216 characters of white space"),
    ],
    ids=["no JSON", "string", "second line", "numbers", "lists", "blank"],
)
def test_line_of_2_gib_is_refused_in_bounded_memory(start, filler, named, read, saved, monkeypatch):
    monkeypatch.setattr(scanner, "MOST_CHARACTERS", 16 * MIB)
    monkeypatch.setattr(scanner, "MOST_BRACKETS", 1_000_000)
    monkeypatch.setattr(scanner, "_CHUNK_CHARACTERS", MIB)
    path = saved(zstd.compress(start) + zstd.compress(filler * (MIB // len(filler))) * 2048)
    tracemalloc.start()
    try:
        with pytest.raises(SetupError, match=named):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 100 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("read", [read_trace, bench])
def test_too_many_messages_and_records_are_refused(read, saved, monkeypatch):
    with pytest.raises(SetupError, match="line 1: it has 10,001 messages; the limit is 10,000"):
        read(saved(lines(CHAT["messages"] * 10_001)))
    monkeypatch.setattr("warmturn.workload.transcript.MOST_CHARACTERS", 20)
    with pytest.raises(SetupError, match="line 1: it has 22 characters of text; the limit is 20"):
        read(saved(lines(CHAT["messages"] * 2)))
    monkeypatch.setattr(jsonfile, "MOST_RECORDS", 2)
    assert read(saved(lines(CHAT, CHAT)))
    with pytest.raises(SetupError, match="line 3: the limit is 2 lines"):
        read(saved(lines(CHAT, CHAT, CHAT)))


def test_archive_may_not_nest_without_end_or_have_a_huge_header(saved):
    data = lines(CHAT)
    for _ in range(3):
        data = tar({"inner": data})
    assert read_trace(saved(data)).entries
    with pytest.raises(SetupError, match="nested at most 3 deep"):
        read_trace(saved(tar({"inner": data})))
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2 << 30
    with pytest.raises(SetupError, match=r"cannot read .*a header of over"):
        read_trace(saved(header.tobuf()))
