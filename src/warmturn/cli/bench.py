"""`warmturn bench`"""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from warmturn.errors import SetupError
from warmturn.workload import agents
from warmturn.workload.conversation import count_turns

_CONVERSATIONS = 8
_TURNS = 8


def bench(
    file: Annotated[
        Path | None,
        Argument(
            help="Recorded conversations, or a log of requests. By default, a built-in workload.",
            envvar="WARMTURN_FILE",
        ),
    ] = None,
    url: Annotated[str, Option(help="The server's address.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="By default, the first that it lists.")] = None,
    api_key: Annotated[str | None, Option(help="Sent as a bearer token.")] = None,
    concurrency: Annotated[int, Option(min=1, help="Conversations in progress at once.")] = 4,
    conversations: Annotated[
        int | None, Option(min=1, help=f"By default {_CONVERSATIONS}, or all of a file's.")
    ] = None,
    turns: Annotated[
        int | None, Option(min=1, help=f"In each. By default {_TURNS}, or all of a file's.")
    ] = None,
    read_as: Annotated[
        Literal["auto", "conversations", "requests"],
        Option(help="What each record of messages is. By default, their content tells."),
    ] = "auto",
    max_tokens: Annotated[int, Option(min=1, help="The most tokens in a reply.")] = 32,
    system_words: Annotated[
        int, Option(min=1, help="The length of the built-in workload's system prompt.")
    ] = 800,
    pause_scale: Annotated[float, Option(min=0, help="Multiplies every pause.")] = 1.0,
    seed: Annotated[int, Option(help="Draws the built-in workload, and all pauses.")] = 0,
    extra_body: Annotated[
        str, Option(help="A JSON object of fields to add to each request; null removes one.")
    ] = "{}",
    timeout: Annotated[float, Option(help="Seconds after which a request has failed.")] = 600.0,
    as_json: Annotated[
        bool, Option("--json", envvar="WARMTURN_JSON", help="Print JSON in place of the table.")
    ] = False,
) -> None:
    """Drive any OpenAI-compatible server with multi-turn agent load."""
    if not math.isfinite(pause_scale):
        raise SetupError("--pause-scale must be a finite number")
    if not 0 < timeout < math.inf:
        raise SetupError("--timeout must be a finite number above 0")
    fields = _fields(extra_body)
    if file:
        from warmturn.workload import recorded

        workload = recorded.read(file, conversations, turns, seed, read_as)
    else:
        sizes = conversations or _CONVERSATIONS, turns or _TURNS
        workload = agents.generate(*sizes, seed, system_words)

    import asyncio

    from warmturn.bench import display
    from warmturn.bench.client import Target
    from warmturn.bench.run import run

    target = Target(url, model, api_key, max_tokens, timeout, fields)
    with display.progress(count_turns(*workload)) as on_turn:
        summary = asyncio.run(run(target, workload, concurrency, pause_scale, on_turn))
    if as_json:
        print(json.dumps(asdict(summary), indent=2))
    else:
        display.show(summary)
    if summary.failed_turns:
        raise Exit(1)


def _fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
        json.dumps(fields, allow_nan=False)
    except ValueError as error:
        raise SetupError(f"--extra-body is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise SetupError('--extra-body must be an object, such as {"ignore_eos": true}')
    if taken := sorted(fields.keys() & {"messages", "stream"}):
        raise SetupError(f"--extra-body cannot set {taken[0]}")
    return fields
