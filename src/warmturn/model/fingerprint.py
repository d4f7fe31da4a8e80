"""Tells models apart by all that decides their state. docs/reference/records.md fixes how."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from xxhash import xxh3_128

from warmturn.errors import SetupError
from warmturn.model.settings import read_settings

IMMATERIAL = ("transformers_version", "_name_or_path")


def fingerprint(folder: Path, weight_files: Sequence[Path], kv_dtype: str, *variants: str) -> bytes:
    """Every byte of the weights is read: a fine-tune may differ in any of them."""
    config = {k: v for k, v in read_settings(folder).items() if k not in IMMATERIAL}
    hashes = list(map(file_digest, weight_files))
    described = json.dumps([config, kv_dtype, hashes, *variants], sort_keys=True)
    return hashlib.blake2b(described.encode(), digest_size=16).digest()


def of_part(whole: bytes, name: str) -> bytes:
    return hashlib.blake2b(whole + name.encode(), digest_size=16).digest()


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error}") from error
