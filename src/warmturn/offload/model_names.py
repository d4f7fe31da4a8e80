"""The names of the models that a disk tier has stored. They are for people: no lookup uses them."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

FILE = "warmturn-models.json"


class ModelName(msgspec.Struct, frozen=True):
    """What a model was started as, and the options that give its records another fingerprint."""

    name: str
    kv_cache_dtype: str | None = None
    quantization: str | None = None


def read_names(disk_dir: Path) -> dict[str, ModelName]:
    """The names by fingerprint. A file that is missing or damaged has none."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        if (disk_dir / FILE).is_file():
            return msgspec.json.decode((disk_dir / FILE).read_bytes(), type=dict[str, ModelName])
    return {}


def write_names(disk_dir: Path, names: Mapping[str, ModelName]) -> None:
    """Replaces the file. A failure is ignored, since the tier reports its own writes' faults."""
    with suppress(OSError):
        if not names:
            (disk_dir / FILE).unlink(missing_ok=True)
            return
        descriptor, unfinished = tempfile.mkstemp(prefix=f"{FILE}.", dir=disk_dir)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(msgspec.json.format(msgspec.json.encode(names)))
            Path(unfinished).replace(disk_dir / FILE)
        finally:
            Path(unfinished).unlink(missing_ok=True)
