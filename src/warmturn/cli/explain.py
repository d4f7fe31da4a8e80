"""`warmturn explain`"""

import asyncio
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from typer import Argument, Option

from warmturn.errors import SetupError
from warmturn.logs import printable
from warmturn.observe import prose
from warmturn.observe.journal import KEPT_TURNS

_POLL_S = 0.5
_TIMEOUT_S = 30
_MOST_COLUMNS = 100


class _UnreachableError(SetupError):
    """The server is down or starting, so a later try may succeed."""


def explain(
    request_id: Annotated[
        str | None,
        Argument(
            help="A response's id, or a request's X-Request-Id. "
            "By default, the costliest causes among recent requests.",
            envvar="WARMTURN_REQUEST_ID",
        ),
    ] = None,
    last: Annotated[bool, Option("--last", help="Explain the turn that ended last.")] = False,
    as_list: Annotated[
        bool, Option("--list", envvar="WARMTURN_LIST", help="List recent turns, one on each line.")
    ] = False,
    follow: Annotated[
        bool, Option("--follow", "-f", help="List recent turns, and then each one as it ends.")
    ] = False,
    limit: Annotated[
        int, Option("--limit", "-n", min=1, max=KEPT_TURNS, help="How many recent turns to list.")
    ] = 20,
    search: Annotated[
        str, Option(help="Only the turns with this text in their name or in an id. Lists them.")
    ] = "",
    model: Annotated[
        str | None,
        Option(envvar="WARMTURN_EXPLAIN_MODEL", help="Only this one of a router's models."),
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
        str | None, Option(help="Shows the names, X-Request-Ids and excerpts of this salt.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", envvar="WARMTURN_JSON", help="Print JSON in place of words.")
    ] = False,
) -> None:
    """Say why tokens were recomputed, and what to change."""
    if sum([request_id is not None, last, as_list or follow]) > 1:
        raise SetupError("give only one of a request's id, --last, and --list or --follow")
    if request_id is not None and search:
        raise SetupError("give a request's id or --search, not both")
    server = _Server(url, _headers(key, cache_salt))
    query: dict[str, object] = {"model": model} if model else {}
    wanted = query | {"search": search, "limit": 1 if last else limit}
    if follow:
        with suppress(KeyboardInterrupt):
            asyncio.run(server.follow(wanted, as_json))
        return
    if request_id is not None:
        path = f"/explain/{quote(os.fsencode(request_id), safe='')}"
        describe = prose.of_request
    elif last or as_list or search:
        path = _path("/turns", wanted)
        describe = prose.of_request if last else prose.of_list
    else:
        path = _path("/explain", query)
        describe = prose.of_summary
    body = asyncio.run(server.get(path))
    lines = _lines(describe, body, url)
    if as_json:
        print(json.dumps(body, indent=2))
    elif not lines:
        print("No turn matches." if search else "No request has ended yet.")
    else:
        _show(lines, wraps=describe is not prose.of_list)


def _headers(key: str | None, cache_salt: str | None) -> dict[str, str]:
    headers = {}
    if key:
        if not key.isprintable() or key != key.strip():
            raise SetupError("the key must be printable, with no space at either end")
        headers["authorization"] = f"Bearer {key}"
    if cache_salt:
        headers["x-cache-salt-encoded"] = quote(os.fsencode(cache_salt), safe="")
    return headers


def _path(route: str, query: dict[str, object]) -> str:
    return f"{route}?{urlencode(query, errors='replace')}" if query else route


def _lines(describe: Callable[[Any], Iterable[str]], body: Any, url: str) -> list[str]:
    try:
        return list(describe(body))
    except (LookupError, TypeError) as error:
        raise SetupError(f"{url} did not answer as a warmturn server does") from error


class _Server:
    """The server or router that is asked."""

    def __init__(self, url: str, headers: dict[str, str]):
        from warmturn.http_client import HttpClient

        self._http = HttpClient(url, headers)
        self._has_key = "authorization" in headers

    async def get(self, path: str) -> Any:
        """Returns the parsed response, or None if it is not JSON."""
        async with self._http:
            return await self._fetch(path)

    async def follow(self, query: dict[str, object], as_json: bool) -> None:
        """Prints each turn once. After its first answer, the server may go away and come back."""
        async with self._http:
            body = await self._fetch(_path("/turns", query))
            query = query | {"limit": KEPT_TURNS}
            while True:
                lines = _lines(prose.of_list, body, self._http.root)
                _show(list(map(json.dumps, body["turns"])) if as_json else lines, wraps=False)
                if body["turns"]:
                    query["after"] = body["turns"][-1]["ended_at"]
                body = await self._poll(_path("/turns", query))

    async def _poll(self, path: str) -> Any:
        has_warned = False
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                return await self._fetch(path)
            except _UnreachableError:
                if not has_warned:
                    print(f"warmturn: waiting for {self._http.root} to come back", file=sys.stderr)
                has_warned = True

    async def _fetch(self, path: str) -> Any:
        from warmturn.http_client import NETWORK_ERRORS, describe_error

        root = self._http.root
        try:
            response = await self._http.fetch(path, _TIMEOUT_S)
        except NETWORK_ERRORS as error:
            cause = printable(describe_error(error))
            raise _UnreachableError(f"cannot reach {root}: {cause}; check --url") from error
        body = response.json()
        failure = _UnreachableError if response.status >= 500 else SetupError
        match response.status, body:
            case 200, _:
                return body
            case 401, _:
                problem = "refused the key" if self._has_key else "needs a key"
                raise SetupError(f"{root} {problem}: give its --admin-key, or else its --api-key")
            case status, {"error": {"message": str(message)}}:
                raise failure(f"{root} answered {status}: {printable(message)}")
        raise failure(f"{root}{path} answered {response.status}; is it a warmturn server?")


def _show(lines: list[str], wraps: bool) -> None:
    """Wraps for a terminal. A pipe gets each finding on one line."""
    width = min(shutil.get_terminal_size().columns, _MOST_COLUMNS)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    encoding = sys.stdout.encoding
    for line in lines:
        wrapper.subsequent_indent = line.removesuffix(line.lstrip())
        text = wrapper.fill(line) if wraps and sys.stdout.isatty() else line
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
