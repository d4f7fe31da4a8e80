import gzip
import io
import json
import lzma
import re
import zipfile

import pytest

from tests.support.traces import content, conversation, lines, mooncake, request, sub_agent, tar
from warmturn.errors import SetupError
from warmturn.workload.jsonfile import zstd
from warmturn.workload.traces import read_trace

MESSAGES = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
SAMPLES = {
    "weka": [
        conversation(request(0, 1, api_time=0.5), sub_agent(1, request(0, [9])), request(4, 2)),
        conversation(request(0, 3), id="b"),
    ],
    "mooncake": [mooncake(0, [1, 2]), mooncake(0, [1])],
    "messages": [{"messages": MESSAGES}, {"messages": MESSAGES * 2}],
}
CLUTTER = ["LICENSE", "x/ReadMe.txt", "notes.md", ".git/HEAD", "x/._a.json", "__MACOSX/a.json"]


def members(a, b):
    return {"x/y/b.json.gz": gzip.compress(lines(b)), "x/a.json": lines(a)} | dict.fromkeys(
        CLUTTER, b"not JSON"
    )


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("x")
        for name, body in files.items():
            archive.writestr(name, body)
    return data.getvalue()


FORMS = {
    "gzip": lambda a, b: gzip.compress(lines(a, b)),
    "xz": lambda a, b: lzma.compress(lines(a, b)),
    "zstd in two frames": lambda a, b: zstd.compress(lines(a)) + zstd.compress(lines(b)),
    "windows": lambda a, b: b"\xef\xbb\xbf" + lines(a, b).replace(b"\n", b"\r\n \r\n"),
    "extra keys": lambda a, b: lines(a, b).replace(b'{"', b'{"note": [NaN], "'),
    "quoted numbers": lambda a, b: re.sub(rb"[0-9.]+", rb'"\g<0>"', lines(a, b)),
    "indented array": lambda a, b: json.dumps([a, b], indent=1).encode(),
    "tar": lambda a, b: tar(members(a, b)),
    "tar in zstd": lambda a, b: zstd.compress(tar(members(a, b))),
    "zip": lambda a, b: zipped(members(a, b)),
}


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_trace(form, sample, read):
    assert content(read(FORMS[form](*SAMPLES[sample]))) == content(read(*SAMPLES[sample]))


@pytest.mark.parametrize("sample", SAMPLES)
def test_folder_gives_the_same_trace_and_tells_its_progress(sample, read, tmp_path):
    for name, body in members(*SAMPLES[sample]).items():
        (path := tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)
    heard = []
    trace = read_trace(tmp_path / "folder", progress=heard.append)
    assert content(trace) == content(read(*SAMPLES[sample]))
    assert sum(heard) == len(trace.entries)


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize(
    ("line", "named"),
    [
        (b'{"timestamp": 0, "hash_ids": [1,', "not valid JSON"),
        (b'{"timestamp": 0}', "input_length"),
        (b"7", "object"),
        (lines(SAMPLES["weka"][0]), "WEKA.*Mooncake"),
    ],
    ids=["cut", "incomplete", "no object", "another format"],
)
def test_bad_line_is_named_with_its_member(pack, line, named, read):
    good = lines(mooncake(0, [1]))
    with pytest.raises(SetupError, match=f"trace, member .*x/a, line 3: .*{named}"):
        read(pack({"x/a": good + b"\n" + line + b"\n" + good}))


def test_unknown_format_is_refused_with_the_known_ones(read):
    with pytest.raises(SetupError, match=r"line 1: not a known trace.*Mooncake"):
        read({"prompt": "Hello"})


@pytest.mark.parametrize(
    "data", [b"", b"[]", lines(conversation()), zipped({"LICENSE": b"x"})], ids=range(4)
)
def test_empty_trace_is_refused(data, read):
    with pytest.raises(SetupError, match="trace holds no requests"):
        read(data)


@pytest.mark.parametrize("form", ["gzip", "xz", "tar in zstd", "zip"])
def test_cut_file_is_named(form, read):
    data = FORMS[form](*SAMPLES["weka"])
    with pytest.raises(SetupError, match=r"cannot read .*trace"):
        read(data[: len(data) // 2])


def test_missing_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"cannot read .*absent"):
        read_trace(tmp_path / "absent")
