"""Names the C sources of the native kernels by their content. `setup.py` runs this file alone."""

import hashlib
from pathlib import Path


def source_digest(folder: Path) -> int | None:
    """A positive 63-bit number, or None where the sources are absent, as in an installed wheel."""
    files = sorted(folder.glob("*.[ch]"))
    content = b"\0".join(file.read_bytes() for file in files)
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1 if files else None
