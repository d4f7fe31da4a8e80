"""Small traces, and what there is to compare of one."""

import io
import json
import tarfile
from dataclasses import fields


def request(t, blocks, **others):
    """WEKA's, in blocks of 64 tokens with 5 left over."""
    ids = list(range(1, blocks + 1)) if isinstance(blocks, int) else blocks
    return {"t": t, "type": "n", "in": 64 * len(ids) + 5, "out": 9, "hash_ids": ids} | others


def sub_agent(t, *requests):
    return {"t": t, "type": "subagent", "requests": list(requests)}


def conversation(*requests, **others):
    given = {"id": "a", "block_size": 64, "hash_id_scope": "local", "requests": list(requests)}
    return given | others


def mooncake(timestamp, ids, **others):
    lengths = {"input_length": 512 * len(ids) - 12, "output_length": 7}
    return {"timestamp": timestamp, **lengths, "hash_ids": ids} | others


def lines(*values):
    return "".join(f"{json.dumps(value)}\n" for value in values).encode()


def tar(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, body in files.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(body)
            archive.addfile(info, io.BytesIO(body))
    return data.getvalue()


def awaited(trace):
    """For each entry, the indices of those that it waits for."""
    return [[trace.entries.index(each) for each in entry.after] for entry in trace.entries]


def content(trace):
    rows = [
        {field.name: getattr(entry, field.name) for field in fields(entry)}
        | {"ids": entry.ids.tolist(), "after": after}
        for entry, after in zip(trace.entries, awaited(trace), strict=True)
    ]
    return trace.format, trace.tokens_per_id, rows
