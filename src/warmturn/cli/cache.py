"""`warmturn cache`"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from warmturn.errors import SetupError
from warmturn.logs import printable
from warmturn.offload.folder import DiskFolder
from warmturn.sizes import format_size, parse_size

app = Typer(help="Inspect and maintain a disk tier.")

Dir = Annotated[Path, Argument(metavar="DIR", help="The server's --disk-dir.")]


@app.command()
def ls(folder: Dir, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show what is stored for each model."""
    from warmturn.offload.upkeep import summarise

    with _opened(folder) as opened:
        rows = summarise(opened)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    form = "{:<16} {:>9} {:>11} {:>11} {:>11}  {:<16}  {}"
    headings = "Fingerprint", "Records", "Full", "Window", "Recurrent", "Last written", "Model"
    print(form.format(*headings))
    for row in rows:
        sizes = map(format_size, row["bytes_by_class"].values())
        written = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["last_written"]))
        print(form.format(row["model"], f"{row['records']:,}", *sizes, written, _model_text(row)))


def _model_text(row: dict[str, Any]) -> str:
    if not row["name"]:
        return "unknown until that model is next served from this folder"
    variants = {"weights": row["quantization"], "KV": row["kv_cache_dtype"]}
    details = ", ".join(f"{value} {part}" for part, value in variants.items() if value)
    return printable(f"{row['name']} ({details})" if details else row["name"])


@app.command()
def verify(folder: Dir) -> None:
    """Check every record, and exit with 1 if any is damaged."""
    from warmturn.offload import upkeep

    checked = 0
    damaged = 0
    with _opened(folder) as opened:
        for entry, fault in upkeep.verify(opened):
            checked = checked + 1
            damaged = damaged + bool(fault)
            if fault:
                print(f"{entry.file}: {fault}")
    print(f"{checked:,} records checked, {damaged:,} damaged")
    if damaged:
        raise Exit(1)


@app.command()
def prune(
    folder: Dir,
    max_size: Annotated[str | None, Option(help="Shrink it to this size; 0 empties it.")] = None,
    model: Annotated[
        str | None, Option(help="Delete the records of this model or fingerprint.")
    ] = None,
) -> None:
    """Delete what is damaged or unfinished. No server may be using the folder."""
    from warmturn.offload import upkeep

    size_bytes = None if max_size is None else parse_size(max_size)
    with _opened(folder) as opened:
        opened.lock()
        rows = upkeep.summarise(opened) if model else []
        fingerprints = {row["model"] for row in rows if model in (row["model"], row["name"])}
        if model and not fingerprints:
            raise SetupError(f"{folder} has no records of the model {model!r}")
        deleted = upkeep.prune(opened, size_bytes, fingerprints)
    print(
        f"{len(deleted):,} files deleted, {format_size(sum(each.size_bytes for each in deleted))}"
    )


@contextmanager
def _opened(path: Path) -> Iterator[DiskFolder]:
    folder = DiskFolder(path)
    if not folder.path.parent.is_dir():
        raise SetupError(f"{path} is not a folder")
    try:
        yield folder
    except FileNotFoundError:
        raise SetupError(f"{path} holds no disk tier") from None
    except OSError as error:
        raise SetupError(f"cannot use {path}: {error}") from error
    finally:
        folder.close()
