"""`warmturn explain`"""

import asyncio
import json
import os
import shutil
import sys
import textwrap
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from warmturn.errors import SetupError
from warmturn.observe import prose

_TIMEOUT_S = 30
_MOST_COLUMNS = 100


def explain(
    request_id: Annotated[
        str | None,
        Argument(
            help="A response's id. By default, the costliest causes among recent requests.",
            envvar="WARMTURN_REQUEST_ID",
        ),
    ] = None,
    url: Annotated[str, Option(help="The server's address.")] = "http://127.0.0.1:8000",
    key: Annotated[
        str | None,
        Option(
            "--admin-key",
            "--api-key",
            envvar=["WARMTURN_ADMIN_KEY", "WARMTURN_API_KEY"],
            help="The server's admin key, or its API key if it has none.",
        ),
    ] = None,
    cache_salt: Annotated[
        str | None, Option(help="Shows the names and excerpts of requests with this salt.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", envvar="WARMTURN_JSON", help="Print JSON in place of words.")
    ] = False,
) -> None:
    """Say why tokens were recomputed, and what to change."""
    headers = {}
    if key:
        headers["authorization"] = "Bearer " + _header("the key", key)
    if cache_salt:
        headers["x-cache-salt"] = _header("--cache-salt", cache_salt)
    if request_id is None:
        path = "/explain"
        describe = prose.of_summary
    else:
        path = f"/explain/{quote(os.fsencode(request_id), safe='')}"
        describe = prose.of_request
    body = asyncio.run(_get(url, path, headers))
    try:
        lines = list(describe(body))
    except (LookupError, TypeError) as error:
        raise SetupError(f"{url} did not answer as a warmturn server does") from error
    if as_json:
        print(json.dumps(body, indent=2))
    else:
        _show(lines)


def _header(name: str, value: str) -> str:
    if not value.isprintable() or value != value.strip():
        raise SetupError(f"{name} must be printable, with no space at either end")
    return value


async def _get(url: str, path: str, headers: dict[str, str]) -> Any:
    """Returns the parsed response, or None if it is not JSON."""
    from warmturn.http_client import NETWORK_ERRORS, HttpClient, describe_error

    async with HttpClient(url, headers) as http:
        root = http.root
        try:
            response = await http.fetch(path, _TIMEOUT_S)
        except NETWORK_ERRORS as error:
            cause = prose.printable(describe_error(error))
            raise SetupError(f"cannot reach {root}: {cause}; check --url") from error
    body = response.json()
    match response.status, body:
        case 200, _:
            return body
        case 401, _:
            problem = "refused the key" if "authorization" in headers else "needs a key"
            raise SetupError(f"{root} {problem}: give its --admin-key, or else its --api-key")
        case status, {"error": {"message": str(message)}}:
            raise SetupError(f"{root} answered {status}: {prose.printable(message)}")
    raise SetupError(f"{root}{path} answered {response.status}; is it a warmturn server?")


def _show(lines: list[str]) -> None:
    """Wraps for a terminal. A pipe gets each finding on one line."""
    width = min(shutil.get_terminal_size().columns, _MOST_COLUMNS)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    encoding = sys.stdout.encoding
    for line in lines:
        wrapper.subsequent_indent = line.removesuffix(line.lstrip())
        text = wrapper.fill(line) if sys.stdout.isatty() else line
        print(text.encode(encoding, "backslashreplace").decode(encoding))
