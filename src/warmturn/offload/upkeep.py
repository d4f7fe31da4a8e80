"""Lists, verifies and prunes a disk tier, without its model."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from warmturn.cache.keys import CLASSES
from warmturn.offload.folder import DiskFolder, RecordFile, least_useful_first
from warmturn.offload.model_names import read_names, write_names
from warmturn.offload.record import BadRecordError, parse


def summarise(folder: DiskFolder) -> list[dict[str, Any]]:
    """One row for each model, the latest first."""
    by_model: defaultdict[str, list[RecordFile]] = defaultdict(list)
    for entry in folder.entries():
        if not entry.is_unfinished:
            by_model[entry.model].append(entry)
    names = read_names(folder.path.parent)
    rows = []
    for model, entries in by_model.items():
        sizes: Counter[str] = Counter()
        for entry in entries:
            sizes[entry.letter] += entry.size_bytes
        by_class = {state_class.value: sizes[letter] for letter, state_class in CLASSES.items()}
        last_s = max(entry.modified_s for entry in entries)
        named = names.get(model)
        rows.append(
            {
                "model": model,
                "name": named and named.name,
                "kv_cache_dtype": named and named.kv_cache_dtype,
                "quantization": named and named.quantization,
                "records": len(entries),
                "bytes": sizes.total(),
                "bytes_by_class": by_class,
                "last_written": last_s,
            }
        )
    return sorted(rows, key=lambda row: -row["last_written"])


def verify(folder: DiskFolder) -> Iterator[tuple[RecordFile, str | None]]:
    """Each record, with its fault if it has one. A server may be using the folder meanwhile."""
    for entry in folder.entries():
        if entry.is_unfinished:
            continue
        try:
            header = parse(np.fromfile(folder.path / entry.file, np.uint8))
        except FileNotFoundError:
            continue
        except (OSError, BadRecordError) as error:
            yield entry, str(error)
            continue
        model = header.fingerprint[:8].hex()
        kind = header.state_class[0]
        named = f"{model}-{kind}{header.end}-{entry.parent}-{header.digest.hex()}"
        yield entry, None if named == entry.file else "it is another record"


def prune(folder: DiskFolder, size_bytes: int | None, models: Collection[str]) -> list[RecordFile]:
    """Deletes what is unfinished, damaged or of those fingerprints, and then the least useful of
    the rest. Returns what it deleted."""
    entries = least_useful_first(list(folder.entries()))
    doomed = {entry.file for entry in entries if entry.is_unfinished or entry.model in models}
    doomed |= {entry.file for entry, fault in verify(folder) if fault}
    left_bytes = sum(entry.size_bytes for entry in entries if entry.file not in doomed)
    for entry in entries:
        if size_bytes is not None and left_bytes > size_bytes and entry.file not in doomed:
            doomed.add(entry.file)
            left_bytes -= entry.size_bytes
    for file in doomed:
        folder.delete(file)
    left = {entry.model for entry in entries if entry.file not in doomed}
    names = read_names(folder.path.parent)
    write_names(folder.path.parent, {model: names[model] for model in names if model in left})
    return [entry for entry in entries if entry.file in doomed]
