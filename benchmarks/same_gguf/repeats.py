"""Makes a long saved history from a short one, by repeating its KV under the long one's tokens.

That takes seconds, where a small machine may need an hour to compute the histories. A server does
the same work on such a history, but its replies mean nothing.
"""

import json
import struct

import numpy as np

from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.offload import record


def warmturn_records(folder, tokens, computed):
    """Adds the records of `tokens` to a disk tier that has those of the first `computed`."""
    keys = TokenKeys(np.array(tokens, np.int32), None)
    pages = keys.whole_pages(StateClass.FULL, 0, len(tokens))
    count = computed // KEY_TOKENS
    pairs = [(pages[index % count], pages[index]) for index in range(count, len(pages))]
    pairs.append([keys.address(StateClass.RECURRENT, end) for end in (computed, len(tokens))])
    for source, target in pairs:
        for path in folder.glob(f"*-{source.name}"):  # Only a hybrid has recurrent state.
            data = np.fromfile(path, np.uint8)
            header = record.parse(data)
            record.seal(data, target, header.fingerprint, header.numerics_id)
            data.tofile(path.with_name(path.name.replace(source.name, target.name)))


def llama_slot(source, target, tokens):
    """Writes a slot of llama.cpp's, as its `llama_kv_cache::state_write` does."""
    depth = len(tokens)
    with source.open("rb") as old, target.open("wb") as new:
        magic, version, words = _read(old, 3)
        marker, tokens_version, *_ = _read(old, words)
        streams, computed = _read(old, 2)
        _write(new, [magic, version, depth + 4, marker, tokens_version, depth, *tokens, 0])
        _write(new, [streams, depth])
        # A cell has its position, a count of 1 and its sequence. Before the sequence, a model with
        # M-RoPE has two more positions and the token.
        has_mrope = _read(old, 4)[3] == 0
        _read(old, computed * (6 if has_mrope else 3) - 4)
        for at, token in enumerate(tokens):
            _write(new, [at, 1, *[at, at, token] * has_mrope, 0])
        is_transposed, layers, *_ = _copy(old, new, 4)
        _repeat_kv(old, new, layers, is_transposed, computed, depth)
        if has_mrope:  # Of these models, that is the hybrid, whose state has a position too.
            cells, _ = _read(old, 2)
            _write(new, [cells, depth - 1])
        new.write(old.read())


def ik_slot(source, target, tokens):
    """Writes a slot of ik_llama.cpp's, as its `llama_data_write` does, and the tokens' own file."""
    depth = len(tokens)
    with source.open("rb") as old, target.open("wb") as new:
        magic, version, words = _read(old, 3)
        *_, computed = _read(old, words + 1)
        _write(new, [magic, version, depth, *tokens, depth])
        _read(old, 2 * computed)  # A cell has its position and a count of 0.
        for at in range(depth):
            _write(new, [at, 0])
        is_transposed, layers = _copy(old, new, 2)
        _repeat_kv(old, new, layers, is_transposed, computed, depth)
        new.write(old.read())
    listed = json.loads(source.with_name(f"{source.name}.tokens.json").read_text())
    target.with_name(f"{target.name}.tokens.json").write_text(
        json.dumps(listed | {"tokens": tokens})
    )


def _repeat_kv(old, new, layers, is_transposed, computed, depth):
    """Every layer's K, and then every V. Each has a type and two sizes before its values."""
    for index in range(2 * layers):
        _, token_bytes, rows = _copy(old, new, 3)
        rows = rows if is_transposed and index >= layers else 1
        data = np.frombuffer(old.read(rows * computed * token_bytes), np.uint8)
        new.write(
            data.reshape(rows, computed, token_bytes)[:, np.arange(depth) % computed].tobytes()
        )


def _read(stream, count):
    return struct.unpack(f"<{count}i", stream.read(4 * count))


def _write(stream, words):
    stream.write(struct.pack(f"<{len(words)}i", *words))


def _copy(old, new, count):
    _write(new, words := _read(old, count))
    return words
