"""`warmturn cluster`"""

import logging
import os
import secrets
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from warmturn.cli.environment import PREFIX
from warmturn.cli.listening import (
    SHUTDOWN_TIMEOUT_S,
    AllowedHosts,
    AllowedOrigins,
    MetricsKey,
    ShutdownTimeout,
)
from warmturn.errors import SetupError

log = logging.getLogger(__name__)

_OWN = (
    *("--host", "--port", "--api-key", "--admin-key", "--tenant-header", "--disk-dir", "--role"),
    *("--allowed-hosts", "--allowed-origins", "--shutdown-timeout", "--metrics-key"),
)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def cluster(
    context: Context,
    model: Annotated[str, Argument(help="A Hugging Face id or a folder.", envvar="WARMTURN_MODEL")],
    serve_options: Annotated[
        list[str] | None, Argument(help="After --, options of warmturn serve for each replica.")
    ] = None,
    replicas: Annotated[int, Option(min=1, help="How many, or the least.")] = 2,
    max_replicas: Annotated[int | None, Option(min=1, help="Ray scales up to so many.")] = None,
    target_requests: Annotated[
        int, Option(min=1, help="On each replica, above which Ray adds one.")
    ] = 16,
    downscale_delay: Annotated[
        float, Option(min=0, help="Seconds of low load after which Ray removes a replica.")
    ] = 600,
    cpus: Annotated[
        int | None, Option(min=1, help="And threads, of each. By default, a share of the cores.")
    ] = None,
    gpus: Annotated[float, Option(min=0, help="Of each replica.")] = 0,
    address: Annotated[
        str | None, Option(help="Of a Ray cluster, or auto. By default, it starts one here.")
    ] = None,
    name: Annotated[str, Option(help="Of the application, in Ray Serve.")] = "warmturn",
    host: Annotated[str, Option(help="The address to listen on, on the head node.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    api_key: Annotated[str | None, Option(help="Needed on every route but /health.")] = None,
    admin_key: Annotated[
        str | None, Option(help="Needed instead on the routes that inspect or change it.")
    ] = None,
    metrics_key: MetricsKey = None,
    tenant_header: Annotated[
        str | None, Option(help="A header, set by your gateway, that keeps tenants' state apart.")
    ] = None,
    allowed_hosts: AllowedHosts = None,
    allowed_origins: AllowedOrigins = None,
    shutdown_timeout: ShutdownTimeout = SHUTDOWN_TIMEOUT_S,
    disk_dir: Annotated[str | None, Option(help="Each replica has a folder in it.")] = None,
) -> None:
    """Run replicas and their router on Ray Serve."""
    from warmturn.engine.machine import usable_cores
    from warmturn.server import listener
    from warmturn.server.access import Access
    from warmturn.server.browsers import BrowserRules
    from warmturn.server.model_names import ANY

    access = Access(
        api_key=api_key, admin_key=admin_key, metrics_key=metrics_key, tenant_header=tenant_header
    )
    given = serve_options or []
    if clash := [each for each in given if each.partition("=")[0] in _OWN]:
        raise SetupError(f"{clash[0].partition('=')[0]} cannot be given to a cluster's replicas")
    if (most := max_replicas or replicas) < replicas:
        raise SetupError("--max-replicas must be at least --replicas")
    rules = BrowserRules(
        allowed_hosts=allowed_hosts or (),
        allowed_origins=allowed_origins or (),
        bound_host=host,
        is_loopback=host in _LOOPBACK,
        has_key=bool(api_key),
    )
    os.environ.pop("WARMTURN_CONFIG", None)  # That file has the options of this command.
    commands: Any = context.find_root().command
    parsed = commands.get_command(context, "serve").make_context("serve", [model, *given])
    ranks = parsed.params["tensor_parallel_size"]
    if ranks > 1 and 0 < gpus < ranks:
        raise SetupError(f"a replica with {ranks} ranks needs --gpus {ranks}, and not {gpus:g}")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
        from ray import serve
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        from warmturn.router.ray_serve import ReplicaSpec, application
    except ImportError as error:
        raise SetupError(f"warmturn cluster needs the extra [ray]: {error}") from error
    from warmturn.router.options import RouterOptions

    is_local = address is None
    key = secrets.token_urlsafe()
    cpus = cpus or max(ranks, usable_cores() // most if is_local else 1)
    source = str(Path(model).absolute()) if Path(model).exists() else model
    variables = _variables_for_replicas() | {"WARMTURN_API_KEY": key, "WARMTURN_ADMIN_KEY": key}
    variables |= {"WARMTURN_TENANT_HEADER": tenant_header} if tenant_header else {}
    log_level = context.params["log_level"]
    log_format = context.params["log_format"]
    logging_options = ["--log-level", log_level, "--log-format", log_format]
    arguments = [source, "--threads", str(cpus), *logging_options, *given]
    if set(parsed.params["served_model_name"] or ()) <= {ANY}:  # It is not to be `source`.
        names = [model, *(parsed.params["served_model_name"] or ())]
        arguments += [part for name in names for part in ("--served-model-name", name)]
    spec = ReplicaSpec(
        arguments=arguments,
        least=replicas,
        most=most,
        target_requests=target_requests,
        downscale_delay_s=downscale_delay,
        cpus=cpus,
        gpus=gpus,
        disk_dir=disk_dir,
        is_local=is_local,
        shutdown_timeout_s=shutdown_timeout,
        variables=variables,
    )
    options = RouterOptions(access=access, browser_rules=rules, replica_key=key)
    try:
        if is_local:
            listener.bind(host, port).close()
            ray.init(
                "local", num_cpus=cpus * most, include_dashboard=False, _node_ip_address="127.0.0.1"
            )
        else:
            ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"cannot reach Ray at {address}: {error}") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has just set its own
    try:
        if is_local and gpus * replicas > (found := ray.cluster_resources().get("GPU", 0)):
            raise SetupError(f"the replicas need {gpus * replicas:g} GPUs, and Ray finds {found:g}")
        # A proxy on another node could not listen on an address of the head's.
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
        serve.run(application(spec, options, log_level, log_format), name=name)
        log.info("Ready on http://%s:%d", host, port)
        threading.Event().wait()
    except KeyboardInterrupt:
        pass
    except (RuntimeError, RayError, TimeoutError) as error:
        raise SetupError(
            f"the cluster did not start: {str(error).strip().splitlines()[-1]}"
        ) from error
    finally:
        # Serve may not have started. If the wait times out, Ray goes on removing the application.
        with suppress(RayServeException, TimeoutError):
            serve.delete(name)
        ray.shutdown()


def _variables_for_replicas() -> dict[str, str]:
    """The options in this command's environment, which other nodes would not inherit."""
    own = {f"{PREFIX}_{each[2:].replace('-', '_').upper()}" for each in _OWN}
    names = [name for name in os.environ if name.startswith(f"{PREFIX}_") and name not in own]
    return {name: os.environ[name] for name in names}
