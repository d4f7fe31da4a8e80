"""Writes a plan as one HTML file, which has no script and fetches nothing."""

import os
from importlib.resources import files
from pathlib import Path

from warmturn.errors import SetupError
from warmturn.plan import tables
from warmturn.plan.chart import charts
from warmturn.plan.summary import PlanSummary
from warmturn.plan.units import count_text

_COLOURS = 6  # that the page has for policies
_MEANINGS = {
    "new": "not seen before",
    "evicted": "computed before, and now in no tier",
    "other_replica": "another replica had it, but was busier",
    "no_checkpoint": "its full KV is there, but no window or recurrent state",
    "cheaper_than_loading": "stored, but faster to compute",
    "last_token": "run for its logits",
    "prompt_logprobs": "run for the prompt's own logits",
    "rebuilt": "replayed to rebuild a window",
    "idle": "computed between requests",
}


def check_path(path: Path) -> None:
    """Refuses a path that cannot be written, or that is likely a trace: `--html trace.json`."""
    try:
        if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
            raise SetupError(f"--html would overwrite {path}, which is not named .html")
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _unwritable(path, error) from error


def write(summary: PlanSummary, path: Path) -> None:
    import jinja2  # which is slow to import

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"tokens": count_text, "printable": tables.printable}
    template = environment.from_string(
        files(__package__).joinpath("html_report.html").read_text("utf-8")
    )
    policies = dict.fromkeys(run.policy for run in summary.runs)
    styles = {name: f"policy{index % _COLOURS}" for index, name in enumerate(policies)}
    text = template.render(
        summary=summary,
        tables=tables,
        charts=list(charts(summary)),
        styles=styles,
        meanings=_MEANINGS,
    )
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> SetupError:
    return SetupError(f"--html cannot write {path}: {error.strerror}")
