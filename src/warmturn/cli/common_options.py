"""Gives commands what they have in common: counts such as `4k`, `--config` and the log's options.

Typer reads a command's options from its signature, so these are added to the signature.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import BadParameter, Context, Option

from warmturn import logs
from warmturn.cli import vllm_flags
from warmturn.cli.environment import ignored_variables
from warmturn.errors import SetupError
from warmturn.sizes import parse_count

log = logging.getLogger(__name__)

Command = Callable[..., None]


def _load_config(context: Context, path: Path | None) -> None:
    """Makes the file's values the defaults, so that the command line and variables override it."""
    if path is not None:
        from warmturn.cli.config_file import read_config_file

        context.default_map = read_config_file(path, context.command.params)


def _server_options(
    *,
    config: Annotated[
        Path | None,
        Option(
            is_eager=True, callback=_load_config, help="A YAML file of options, without dashes."
        ),
    ] = None,
    log_level: Annotated[
        logs.Level, Option(case_sensitive=False, help="The least important lines to log.")
    ] = "info",
    log_format: Annotated[logs.Format, Option(help="json is one object to a line.")] = "text",
) -> None:
    """Only its signature is used."""


def with_common_options(
    command: Command, takes_config: bool = False, takes_vllm_flags: bool = False
) -> Command:
    """Wraps a command for Typer. `takes_config` adds `--config` and the log's options."""
    own = inspect.signature(command).parameters
    parameters = [_reading_counts(each) for each in own.values()]
    if takes_config:
        parameters += inspect.signature(_server_options).parameters.values()
    if takes_vllm_flags:
        parameters += vllm_flags.parameters()
    if "context" not in own:
        parameters.append(
            inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)
        )

    @wraps(command)
    def run(**arguments: Any) -> None:
        if takes_config:
            logs.configure(arguments["log_level"], arguments["log_format"])
        vllm_flags.check_given(arguments)
        for warning in ignored_variables(arguments["context"].find_root().command):
            log.warning("%s", warning)
        command(**{name: arguments[name] for name in own})

    set_parameters(run, parameters)
    return run


def set_parameters(command: Command, parameters: Iterable[inspect.Parameter]) -> None:
    """Makes Typer see those parameters in a function that takes `**arguments`."""
    signature = inspect.Signature(list(parameters))
    vars(command)["__signature__"] = signature
    command.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}


def _reading_counts(parameter: inspect.Parameter) -> inspect.Parameter:
    """Lets an integer option take a suffix, as in `--max-model-len 32k`."""
    kind, *extras = get_args(parameter.annotation) or [None]
    if kind not in (int, int | None):
        return parameter
    option: Any = copy.copy(extras[0])
    least = option.min
    most = option.max

    def parse(text: str | int) -> int:
        try:
            count = parse_count(text)
        except SetupError as error:
            raise BadParameter(str(error)) from error
        if least is not None and count < least:
            raise BadParameter(f"{count} is less than {least}")
        if most is not None and count > most:
            raise BadParameter(f"{count} is more than {most}")
        return count

    option.parser = parse
    option.metavar = "<int>"
    return parameter.replace(annotation=Annotated[kind, option])
