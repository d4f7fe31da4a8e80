"""`warmturn check`"""

import inspect
import json
from dataclasses import fields
from typing import Annotated, Any

from typer import Exit, Option

from warmturn.cli.common_options import set_parameters
from warmturn.cli.serve import serve
from warmturn.engine.options import EngineOptions


def check(
    *,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    **given: Any,
) -> None:
    """Check a checkpoint on this hardware. It takes the options of serve, and ignores those for
    the network and for the tiers below the device."""
    names = {field.name for field in fields(EngineOptions)}
    options = EngineOptions(**{name: value for name, value in given.items() if name in names})
    from warmturn.check.run import run_checks

    report = run_checks(given["model"], options)
    print(json.dumps(report.to_json(), indent=2) if as_json else report.to_markdown())
    raise Exit(1 if report.faults else 0)


# It has all of `serve`'s options, so that a user can check a server's command line by changing one
# word of it.
set_parameters(
    check,
    [*inspect.signature(serve).parameters.values(), inspect.signature(check).parameters["as_json"]],
)
