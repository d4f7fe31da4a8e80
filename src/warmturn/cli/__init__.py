"""The `warmturn` command. Each command imports what is heavy only once it runs."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from warmturn import logs
from warmturn.cli import cache, environment
from warmturn.cli.bench import bench
from warmturn.cli.chat import chat
from warmturn.cli.check import check
from warmturn.cli.cluster import cluster
from warmturn.cli.common_options import with_common_options
from warmturn.cli.explain import explain
from warmturn.cli.plan import plan
from warmturn.cli.route import route
from warmturn.cli.serve import serve
from warmturn.errors import SetupError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),  # as vLLM does
    },
)
for _command in (
    with_common_options(serve, takes_config=True, takes_vllm_flags=True),
    with_common_options(check, takes_config=True, takes_vllm_flags=True),
    with_common_options(chat),
    with_common_options(explain),
    with_common_options(bench),
    with_common_options(plan),
    with_common_options(route, takes_config=True),
    with_common_options(cluster, takes_config=True),
):
    app.command(context_settings={"auto_envvar_prefix": environment.PREFIX})(_command)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"warmturn {version('warmturn')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An inference runtime for agents: the next turn finds its history."""


def main() -> None:
    logs.configure()
    environment.drop_service_links()
    try:
        sys.exit(app(prog_name="warmturn", standalone_mode=False))
    except (SetupError, typer.TyperException) as error:
        message = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        logs.report_fatal_error(" ".join(message.split()))
        sys.exit(2)
