"""`warmturn serve`"""

import json
import math
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Annotated

from typer import Argument, Exit, Option

from warmturn.cli.listening import (
    SHUTDOWN_TIMEOUT_S,
    AllowedHosts,
    AllowedOrigins,
    MetricsKey,
    ShutdownTimeout,
)
from warmturn.engine.options import EngineOptions
from warmturn.errors import SetupError

_EXIT_S = 5


def serve(
    model: Annotated[
        str,
        Argument(
            help="A Hugging Face id, a folder, a GGUF file or REPO:QUANT.", envvar="WARMTURN_MODEL"
        ),
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, Option(help="Needed on every route but /health.")] = None,
    admin_key: Annotated[
        str | None, Option(help="Needed instead on the routes that inspect or reset the cache.")
    ] = None,
    metrics_key: MetricsKey = None,
    tenant_header: Annotated[
        str | None, Option(help="A header, set by your gateway, that keeps tenants' state apart.")
    ] = None,
    allowed_hosts: AllowedHosts = None,
    allowed_origins: AllowedOrigins = None,
    shutdown_timeout: ShutdownTimeout = SHUTDOWN_TIMEOUT_S,
    served_model_name: Annotated[
        list[str] | None,
        Option(help="A name of the model in the API, or * for any; once for each."),
    ] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja template, or its file.")] = None,
    revision: Annotated[str | None, Option(help="The branch, tag or commit to download.")] = None,
    device: Annotated[
        str,
        Option(help="auto, cpu, cuda or a plug-in's. auto prefers a GPU."),
    ] = EngineOptions.device,
    kernels: Annotated[
        str, Option(help="auto, native, triton, reference or a plug-in's name.")
    ] = EngineOptions.kernels,
    threads: Annotated[int | None, Option(help="By default, the usable physical cores.")] = None,
    tensor_parallel_size: Annotated[
        int,
        Option("--tensor-parallel-size", "-tp", help="Shard the model over this many processes."),
    ] = EngineOptions.tensor_parallel_size,
    layer_split: Annotated[
        bool, Option("--layer-split", help="Each rank keeps only its own layers' KV.")
    ] = False,
    distributed_timeout_seconds: Annotated[
        int, Option(help="A rank that makes no progress for this long has hung.")
    ] = EngineOptions.distributed_timeout_seconds,
    kv_cache_dtype: Annotated[
        str, Option(help="auto, bfloat16, float32, int8 or fp8. auto follows the weights.")
    ] = EngineOptions.kv_cache_dtype,
    quantization: Annotated[
        str | None, Option(help="int8 or int4, to quantise the weights while loading.")
    ] = None,
    speculative_config: Annotated[
        str | None, Option(help="JSON, as in vLLM: a drafter's model, or ngram or mtp.")
    ] = None,
    use_replayssm: Annotated[
        bool, Option("--use-replayssm", help="Write recurrent state less often, if faster.")
    ] = False,
    offload_backend: Annotated[
        str, Option(help="How offloaded weights are read: auto, uva (on demand) or prefetch.")
    ] = EngineOptions.offload_backend,
    cpu_offload_gb: Annotated[
        float, Option(help="The GiB of weights to leave in a mapped file, or off the GPU.")
    ] = EngineOptions.cpu_offload_gb,
    offload_group_size: Annotated[
        int, Option(help="Offload the last layers of each group of this many.")
    ] = EngineOptions.offload_group_size,
    offload_num_in_group: Annotated[
        int, Option(help="How many layers of each group are offloaded.")
    ] = EngineOptions.offload_num_in_group,
    offload_prefetch_step: Annotated[
        int, Option(help="How many offloaded layers ahead weights are read.")
    ] = EngineOptions.offload_prefetch_step,
    weight_cache_dir: Annotated[
        str | None, Option(help="The folder for offloaded weights; ~/.cache/warmturn by default.")
    ] = None,
    weight_cache: Annotated[
        str | None, Option(help="Its size; by default 64GiB, or what this model needs.")
    ] = None,
    device_cache: Annotated[
        str | None,
        Option(
            "--device-cache",
            "--kv-cache-memory-bytes",
            envvar=["WARMTURN_DEVICE_CACHE", "WARMTURN_KV_CACHE_MEMORY_BYTES"],
            help="The pool for all state, such as 2GiB. By default, half the free memory, "
            "or most of a GPU's.",
        ),
    ] = None,
    host_cache: Annotated[str | None, Option(help="The size of a tier in host memory.")] = None,
    kv_offloading_size: Annotated[
        float | None, Option(min=0, max=2**30, help="--host-cache in GiB, as in vLLM.")
    ] = None,
    kv_offloading_backend: Annotated[
        str, Option(help="native, or lmcache to use LMCache's server as the remote tier.")
    ] = "native",
    disk_dir: Annotated[str | None, Option(help="A folder for a tier on disk.")] = None,
    disk_cache: Annotated[str | None, Option(help="Its size; 10GiB by default.")] = None,
    remote_cache: Annotated[
        str | None, Option(help="A shared tier: redis://, rediss://, lmcache:// or mooncake://.")
    ] = None,
    window_offload: Annotated[
        str, Option(help="Whether windows are stored or rebuilt: auto, store or rebuild.")
    ] = EngineOptions.window_offload,
    reuse_inexact: Annotated[
        bool, Option("--reuse-inexact", help="Also reuse stored state that other kernels computed.")
    ] = False,
    kv_events_config: Annotated[
        str | None, Option(help="JSON, as in vLLM, to publish cache events over ZMQ.")
    ] = None,
    role: Annotated[
        str, Option(help="both, or one side of a hand-over: prefill or decode.")
    ] = EngineOptions.role,
    transfer_config: Annotated[
        str | None, Option(help="JSON with the host, protocol and devices of a hand-over.")
    ] = None,
    policy: Annotated[
        str, Option(help="adaptive, lru, lru-interval or FILE.py:Class.")
    ] = EngineOptions.policy,
    trace_log: Annotated[
        str | None, Option(help="A file to add hashes, lengths and times to, for warmturn plan.")
    ] = None,
    enable_prefix_caching: Annotated[bool, Option("--enable-prefix-caching", hidden=True)] = True,
    no_enable_prefix_caching: Annotated[
        bool, Option("--no-enable-prefix-caching", help="Compute every prompt from its start.")
    ] = False,
    max_model_len: Annotated[int | None, Option(help="The most tokens in a sequence.")] = None,
    max_num_seqs: Annotated[
        int, Option(help="The most sequences that run at once.")
    ] = EngineOptions.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int | None, Option(help="The most tokens in one step: 512, or 4096 with Triton on a GPU.")
    ] = None,
    prefill_decode_interval: Annotated[
        int, Option(help="Steps of decoding alone after each step with prefill.")
    ] = EngineOptions.prefill_decode_interval,
    queue_timeout: Annotated[
        float | None, Option(help="Abort a request that has not started in this many seconds.")
    ] = None,
    max_hold_back: Annotated[
        float | None,
        Option(help="Seconds that a cold request may be held back while the pool thrashes."),
    ] = None,
    max_queued_requests: Annotated[
        int, Option(min=0, help="The most sequences beyond --max-num-seqs; then it answers 429.")
    ] = 4096,
    no_idle_prefill: Annotated[
        bool, Option("--no-idle-prefill", help="Do not prepare next turns in idle time.")
    ] = False,
    no_peer_cache: Annotated[
        bool, Option("--no-peer-cache", help="Do not share histories with other replicas.")
    ] = False,
    audit: Annotated[
        float, Option(help="The fraction of hits to recompute in idle time, and compare.")
    ] = EngineOptions.audit,
    explain_text: Annotated[
        bool, Option("--explain-text", help="Keep the text around changes, for warmturn explain.")
    ] = False,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    remote_cache = _remote_cache(remote_cache, kv_offloading_backend)
    options = EngineOptions(
        revision=revision,
        device=device,
        kernels=kernels,
        threads=threads,
        tensor_parallel_size=tensor_parallel_size,
        layer_split=layer_split,
        distributed_timeout_seconds=distributed_timeout_seconds,
        kv_cache_dtype=kv_cache_dtype,
        quantization=quantization,
        speculative_config=speculative_config,
        use_replayssm=use_replayssm,
        offload_backend=offload_backend,
        cpu_offload_gb=cpu_offload_gb,
        offload_group_size=offload_group_size,
        offload_num_in_group=offload_num_in_group,
        offload_prefetch_step=offload_prefetch_step,
        weight_cache_dir=weight_cache_dir,
        weight_cache=weight_cache,
        device_cache=device_cache,
        policy=policy,
        enable_prefix_caching=enable_prefix_caching and not no_enable_prefix_caching,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        prefill_decode_interval=prefill_decode_interval,
        queue_timeout=queue_timeout,
        chat_template=chat_template,
        idle_prefill=not no_idle_prefill,
        audit=audit,
        host_cache=_host_cache(host_cache, kv_offloading_size, kv_offloading_backend),
        disk_dir=disk_dir,
        disk_cache=disk_cache,
        remote_cache=remote_cache,
        window_offload=window_offload,
        reuse_inexact=reuse_inexact,
        max_hold_back=max_hold_back,
        trace_log=trace_log,
        role=role,
        transfer_config=_with_host(transfer_config, host),
    )
    from warmturn.model.source import check_location
    from warmturn.observe.monitor import Monitor
    from warmturn.server import listener
    from warmturn.server.access import Access
    from warmturn.server.browsers import BrowserRules
    from warmturn.server.loading import answering_503
    from warmturn.server.model_names import ModelNames
    from warmturn.server.publisher import open_publisher

    access = Access(
        api_key=api_key, admin_key=admin_key, metrics_key=metrics_key, tenant_header=tenant_header
    )
    if access.has_no_admin and role != "both":
        raise SetupError(f"--role {role} with --tenant-header needs --admin-key")
    # Whoever has the key can write any state to the cache, so the clients' API key will not do.
    can_share = access.admin_key and role == "both"
    if can_share and options.enable_prefix_caching and not no_peer_cache:
        options = replace(options, peer_cache=True)
    names = ModelNames.of(model, served_model_name or ())
    monitor = Monitor(names.main)
    with listener.bind(host, port) as socket, ExitStack() as at_exit:
        rules = BrowserRules(
            allowed_hosts=allowed_hosts or (),
            allowed_origins=allowed_origins or (),
            bound_host=host,
            is_loopback=listener.is_loopback(socket),
            has_key=bool(api_key),
        )
        check_location(model)
        publisher = open_publisher(kv_events_config)
        listener.exit_on_sigterm()
        listener.announce(socket)
        with answering_503(socket):
            from warmturn.engine.loop import EngineLoop
            from warmturn.server.app import create_app

            engine = EngineLoop(model, options, monitor, keeps_text=explain_text)
            at_exit.callback(_close, engine.close, bool(remote_cache) or role != "both")
        if publisher:
            publisher.start(engine.loaded.feed, engine.loaded.spec.geometry.layout)
        most_sequences = max_num_seqs + max_queued_requests
        app = create_app(engine, names, monitor, access, rules, most_sequences)
        listener.run(app, socket, shutdown_timeout, lambda: engine.error is not None)
        if engine.error:  # It cannot recover, and a supervisor restarts only what has exited.
            raise Exit(1)


def _close(close_engine: Callable[[], None], may_use_mooncake: bool) -> None:
    """Another SIGTERM must not cut the engine's pending writes short, though a Ctrl-C may."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    close_engine()
    if may_use_mooncake:  # Its own clean-up waits long for a master that hangs.
        signal.alarm(_EXIT_S)


def _with_host(config: str | None, host: str) -> str | None:
    """Peers reach it where clients do, unless that is every address."""
    with suppress(ValueError, TypeError):  # which the engine reports
        if host not in ("0.0.0.0", "::", ""):
            return json.dumps({"host": host} | json.loads(config or "{}"))
    return config


def _remote_cache(url: str | None, backend: str) -> str | None:
    if backend == "native":
        return url
    if backend != "lmcache":
        raise SetupError(f"--kv-offloading-backend must be native or lmcache, not {backend!r}")
    if url is not None and not url.startswith("lmcache://"):
        raise SetupError("with --kv-offloading-backend lmcache, --remote-cache must be lmcache://")
    return url or "lmcache://127.0.0.1:5555"


def _host_cache(size: str | None, gib: float | None, backend: str) -> int | str | None:
    if backend == "lmcache":  # As in vLLM, the size is left to LMCache's server.
        return size
    if gib is not None and (size is not None or math.isnan(gib)):
        raise SetupError("give either --host-cache, or a number of GiB as --kv-offloading-size")
    return int(gib * 2**30) if gib else size
