"""`warmturn chat`"""

from typing import Annotated

from typer import Option

from warmturn.errors import SetupError


def chat(
    url: Annotated[
        str, Option(help="The address of a server or a router.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="Its name; by default the first listed.")] = None,
    api_key: Annotated[str | None, Option(help="Sent as a bearer token.")] = None,
    system_prompt: Annotated[
        str | None, Option("--system-prompt", "--system", help="The system prompt.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="By default, the model's.")] = None,
    cache_salt: Annotated[
        str | None, Option(help="Shares cached state only with requests of this salt.")
    ] = None,
) -> None:
    """Chat with a running server, and see what each turn reused."""
    from warmturn.cli.terminal_chat.client import ChatClient
    from warmturn.cli.terminal_chat.session import ChatSession

    if api_key and not (api_key.isprintable() and api_key == api_key.strip()):
        raise SetupError("--api-key must be printable, with no space at either end")
    given = {"max_tokens": max_tokens, "temperature": temperature, "cache_salt": cache_salt}
    fields = {name: value for name, value in given.items() if value is not None}
    ChatSession(ChatClient(url, api_key, fields), model, system_prompt).run()
