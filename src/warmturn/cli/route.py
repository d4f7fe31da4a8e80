"""`warmturn route`"""

import sys
from typing import Annotated, Literal

from typer import Option

from warmturn.cli.listening import (
    SHUTDOWN_TIMEOUT_S,
    AllowedHosts,
    AllowedOrigins,
    MetricsKey,
    ShutdownTimeout,
)
from warmturn.errors import SetupError
from warmturn.sizes import parse_size

_SWITCH_S = 0.0002  # the longest that a stream waits for a thread that is reading a prompt


def route(
    replica: Annotated[
        list[str] | None,
        Option(help="A server's URL, once for each. dns+http://NAME:PORT is all of a name's."),
    ] = None,
    prefill: Annotated[list[str] | None, Option(help="One with --role prefill.")] = None,
    decode: Annotated[list[str] | None, Option(help="One with --role decode.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    model: Annotated[
        str | None, Option(help="For its tokenizer. By default, that of a warmturn replica.")
    ] = None,
    chat_template: Annotated[str | None, Option(help="The replicas' own, or its file.")] = None,
    model_for: Annotated[
        list[str] | None,
        Option(metavar="NAME=MODEL", help="As --model, for the model of that name; once for each."),
    ] = None,
    chat_template_for: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILE", help="As --chat-template, for the model of that name."),
    ] = None,
    routing: Annotated[
        Literal["affinity", "round-robin"], Option(help="How a request's replica is chosen.")
    ] = "affinity",
    api_key: Annotated[str | None, Option(help="Needed on every route but /health.")] = None,
    admin_key: Annotated[
        str | None, Option(help="Needed instead on the routes that inspect or change it.")
    ] = None,
    replica_key: Annotated[
        str | None, Option(help="Sent to replicas. By default, they get the client's.")
    ] = None,
    metrics_key: MetricsKey = None,
    tenant_header: Annotated[str | None, Option(help="The same as the replicas'.")] = None,
    allowed_hosts: AllowedHosts = None,
    allowed_origins: AllowedOrigins = None,
    shutdown_timeout: ShutdownTimeout = SHUTDOWN_TIMEOUT_S,
    max_queued_requests: Annotated[
        int, Option(min=1, help="The most requests in flight; then it answers 429.")
    ] = 4096,
    index_size: Annotated[
        str, Option(help="The memory for what it knows of prompts and replicas.")
    ] = "1GiB",
    trace_log: Annotated[
        str | None, Option(help="A file to add hashes, lengths and times to, for warmturn plan.")
    ] = None,
    explain_text: Annotated[
        bool, Option("--explain-text", help="Keep the text around changes, for warmturn explain.")
    ] = False,
) -> None:
    """Send each turn to the replica that has its history, or explain one server's misses."""
    from warmturn.router.address import ReplicaAddress
    from warmturn.router.app import create_app
    from warmturn.router.options import RouterOptions
    from warmturn.router.router import RequestRouter
    from warmturn.server import listener
    from warmturn.server.access import Access
    from warmturn.server.browsers import BrowserRules

    given = {"both": replica, "prefill": prefill, "decode": decode}
    addresses = [
        ReplicaAddress.parse(url, role) for role, urls in given.items() for url in urls or ()
    ]
    if prefill and not (decode or replica):
        raise SetupError("--prefill needs a --decode")
    if model is None and not model_for and any(each.events for each in addresses):
        raise SetupError("vLLM's events need --model, for its tokenizer")
    if replica_key == "":
        raise SetupError("--replica-key is empty")
    with listener.bind(host, port) as socket:
        options = RouterOptions(
            access=Access(
                api_key=api_key,
                admin_key=admin_key,
                metrics_key=metrics_key,
                tenant_header=tenant_header,
            ),
            browser_rules=BrowserRules(
                allowed_hosts=allowed_hosts or (),
                allowed_origins=allowed_origins or (),
                bound_host=host,
                is_loopback=listener.is_loopback(socket),
                has_key=bool(api_key),
            ),
            replica_key=replica_key,
            model=model,
            chat_template=chat_template,
            model_for=_by_name(model_for, "--model-for", "MODEL"),
            chat_template_for=_by_name(chat_template_for, "--chat-template-for", "FILE"),
            routing=routing,
            index_bytes=parse_size(index_size),
            max_queued_requests=max_queued_requests,
            trace_log=trace_log,
            explain_text=explain_text,
            is_open=listener.is_loopback(socket) and not (api_key or tenant_header),
        )
        if not (addresses or options.is_open or admin_key):
            raise SetupError("give a --replica, or an --admin-key with which to add one")
        router = RequestRouter(options)
        sys.setswitchinterval(_SWITCH_S)
        app = create_app(router, lambda: list(map(router.replicas.add, addresses)))
        listener.announce(socket)
        listener.run(app, socket, shutdown_timeout)


def _by_name(given: list[str] | None, option: str, what: str) -> dict[str, str]:
    """Reads the values of an option that is given as `NAME=…` once for each model."""
    values: dict[str, str] = {}
    for each in given or ():
        name, _, value = each.partition("=")
        if not (name and value):
            raise SetupError(f"{option} takes NAME={what}, not {each!r}")
        if name in values:
            raise SetupError(f"{option} is given twice for {name!r}")
        values[name] = value
    return values
