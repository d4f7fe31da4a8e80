"""`warmturn explain`"""

import json
import os
import shutil
import sys
import textwrap
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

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
        headers[b"authorization"] = b"Bearer " + _header("the key", key)
    if cache_salt:
        headers[b"x-cache-salt"] = _header("--cache-salt", cache_salt)
    if request_id is None:
        path, describe = "/explain", prose.of_summary
    else:
        path, describe = f"/explain/{quote(os.fsencode(request_id), safe='')}", prose.of_request
    body = _get(_root(url), path, headers)
    try:
        lines = list(describe(body))
    except (LookupError, TypeError) as error:
        raise SetupError(f"{url} did not answer as a warmturn server does") from error
    if as_json:
        print(json.dumps(body, indent=2))
    else:
        _show(lines)


def _header(name: str, value: str) -> bytes:
    if not value.isprintable() or value != value.strip():
        raise SetupError(f"{name} must be printable, with no space at either end")
    return value.encode()


def _root(url: str) -> str:
    """Also takes a client's base URL, which ends in /v1."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise SetupError(f"--url must look like http://127.0.0.1:8000, not {url!r}")


def _get(root: str, path: str, headers: dict[bytes, bytes]) -> Any:
    """None if the answer is not JSON."""
    import httpx

    try:
        response = httpx.get(root + path, headers=headers, timeout=_TIMEOUT_S)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = prose.printable(str(error)) or "no answer"
        raise SetupError(f"cannot reach {root}: {cause}; check --url") from error
    try:
        body = response.json()
    except ValueError:
        body = None
    match response.status_code, body:
        case 200, _:
            return body
        case 401, _:
            problem = "refused the key" if b"authorization" in headers else "needs a key"
            raise SetupError(f"{root} {problem}: give its --admin-key, or else its --api-key")
        case status, {"error": {"message": str(message)}}:
            raise SetupError(f"{root} answered {status}: {prose.printable(message)}")
    raise SetupError(f"{root}{path} answered {response.status_code}; is it a warmturn server?")


def _show(lines: list[str]) -> None:
    """Wraps for a terminal. A pipe gets each finding on one line."""
    width = min(shutil.get_terminal_size().columns, _MOST_COLUMNS)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    encoding = sys.stdout.encoding
    for line in lines:
        wrapper.subsequent_indent = line.removesuffix(line.lstrip())
        text = wrapper.fill(line) if sys.stdout.isatty() else line
        print(text.encode(encoding, "backslashreplace").decode(encoding))
