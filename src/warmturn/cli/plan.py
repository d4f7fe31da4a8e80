"""`warmturn plan`"""

import gc
import json
import math
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from warmturn.cache.policies.named import POLICIES, make_policy
from warmturn.errors import SetupError
from warmturn.plan.setup import CLAIRVOYANT, PEER, TIERS, Setup, Speeds
from warmturn.sizes import parse_count, parse_size

_SPEEDS = Speeds()
_MOST_BYTES = 2**59
_MOST_TOKENS = 10**9
_OBJECTS_PER_COLLECTION = 100_000  # a replay makes many, and little garbage


def plan(
    model: Annotated[str, Option(help="A config.json, its folder, or a Hugging Face id.")],
    file: Annotated[
        Path | None,
        Argument(
            metavar="TRACE",
            help="A file, a folder or an archive. By default, a built-in workload.",
            envvar="WARMTURN_TRACE",
        ),
    ] = None,
    device_cache: Annotated[
        str | None,
        Option(help="Sizes over all ranks, such as 24GiB,48GiB. By default, from the trace."),
    ] = None,
    host_cache: Annotated[str | None, Option(help="Sizes of a host tier; 0 is none.")] = None,
    disk_cache: Annotated[str | None, Option(help="Sizes of a disk tier; 0 is none.")] = None,
    policy: Annotated[
        str, Option(help="A list of adaptive, lru, lru-interval, clairvoyant or FILE.py:Class.")
    ] = "adaptive,lru",
    target_hit_rate: Annotated[
        str | None, Option(help="Find the smallest size that reaches it, such as 0.9 or 90%.")
    ] = None,
    target_tier: Annotated[
        Literal["device", "host", "disk"], Option(help="The tier that is sized for the target.")
    ] = "device",
    target_ttft: Annotated[
        str | None,
        Option(help="Find the fewest replicas whose p95 first token takes this, such as 2s."),
    ] = None,
    max_replicas: Annotated[
        int, Option(min=1, max=4096, help="The most that are tried for --target-ttft.")
    ] = 64,
    warmup: Annotated[float, Option(help="The first fraction of requests is not counted.")] = 0.0,
    replay: Annotated[
        Literal["recorded", "closed-loop"],
        Option(help="In a closed loop requests take time, and wait for one another."),
    ] = "recorded",
    max_hold_back: Annotated[
        float | None,
        Option(help="The most seconds that a closed loop holds a cold request back."),
    ] = None,
    replicas: Annotated[
        int, Option(min=1, max=4096, help="Sizes and speeds are those of each.")
    ] = 1,
    routing: Annotated[
        Literal["affinity", "round-robin"], Option(help="How a request's replica is chosen.")
    ] = "affinity",
    no_peer_cache: Annotated[
        bool, Option("--no-peer-cache", help="Replicas do not share their histories.")
    ] = False,
    concurrency: Annotated[
        int | None, Option(min=1, help="Lay conversations out so many at a time.")
    ] = None,
    seed: Annotated[int, Option(help="Draws the built-in workload, and missing pauses.")] = 0,
    read_as: Annotated[
        Literal["auto", "conversations", "requests"],
        Option(help="What each record of messages is. By default, their content tells."),
    ] = "auto",
    tokenizer: Annotated[
        str | None, Option(help="Counts the tokens of messages, which are otherwise estimated.")
    ] = None,
    window_offload: Annotated[
        Literal["auto", "store", "rebuild"], Option(help="Whether windows are stored or rebuilt.")
    ] = "auto",
    kv_cache_dtype: Annotated[
        str, Option(help="auto, bfloat16, float32, int8, fp8 or fp8_per_token_head.")
    ] = "auto",
    tensor_parallel_size: Annotated[
        int, Option(min=1, help="Ranks. Every size is a total over all of them.")
    ] = 1,
    block_size: Annotated[
        str, Option(help="State is kept at multiples of so many tokens; vllm takes vLLM's.")
    ] = "1",
    prefill_speed: Annotated[
        float, Option(help="Tokens a second, of one replica over all its ranks.")
    ] = _SPEEDS.prefill_tokens_per_s,
    prefill_doubling: Annotated[
        str,
        Option(help="The position at which a token takes twice as long to prefill, or none."),
    ] = "auto",
    decode_speed: Annotated[
        float, Option(help="Tokens a second, of each request in a closed loop.")
    ] = _SPEEDS.decode_tokens_per_s,
    host_speed: Annotated[
        str, Option(help="The size that moves in a second, to or from the host tier.")
    ] = f"{_SPEEDS.bytes_per_s['host'] / 1e9:g}GB",
    disk_speed: Annotated[
        str, Option(help="The same for the disk tier.")
    ] = f"{_SPEEDS.bytes_per_s['disk'] / 1e9:g}GB",
    peer_speed: Annotated[
        str, Option(help="The same for a load from another replica.")
    ] = f"{_SPEEDS.bytes_per_s[PEER] / 1e9:g}GB",
    jobs: Annotated[
        int | None, Option(min=1, help="Replays at once. By default, the usable cores.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", envvar="WARMTURN_JSON", help="Print JSON in place of the tables.")
    ] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a report with curves.")
    ] = None,
) -> None:
    """Size the tiers and compare policies on a trace, without weights."""
    from warmturn.engine.machine import usable_cores
    from warmturn.plan import html_report, terminal
    from warmturn.plan.paged_device import with_server_geometry
    from warmturn.plan.progress import progress
    from warmturn.plan.simulator import Simulator
    from warmturn.plan.sizing import planned_dtype, read_sizing
    from warmturn.plan.summary import PlanInputs, summarise
    from warmturn.plan.sweep import SweepOptions, sweep
    from warmturn.workload.traces import read_trace

    if not 0 <= warmup < 1:
        raise SetupError("--warmup must be a fraction from 0 to below 1, such as 0.2")
    if max_hold_back is not None and not 0 <= max_hold_back <= 3600:
        raise SetupError("--max-hold-back must be from 0 to 3,600 seconds")
    sizes = dict(zip(TIERS, (device_cache, host_cache, disk_cache), strict=True))
    if target_tier != "device" and (device_cache is None or target_hit_rate is None):
        raise SetupError(f"--target-tier {target_tier} needs --target-hit-rate and --device-cache")
    options = SweepOptions(
        policies=_items("--policy", policy),
        sizes={tier: _sizes(tier, text) for tier, text in sizes.items() if text is not None},
        hit_rate=None if target_hit_rate is None else _hit_rate(target_hit_rate),
        tier=target_tier,
        ttft_s=None if target_ttft is None else _ttft_s(target_ttft),
        most_replicas=max_replicas,
    )
    if options.ttft_s and options.hit_rate:
        raise SetupError("give either --target-ttft or --target-hit-rate, and not both")
    if options.ttft_s and replicas > max_replicas:
        raise SetupError("--replicas is where the search starts, and cannot exceed --max-replicas")
    if options.ttft_s and CLAIRVOYANT in options.policies:
        raise SetupError("clairvoyant cannot foresee where requests go, so has no --target-ttft")
    if replicas > 1 and CLAIRVOYANT in options.policies:
        raise SetupError("clairvoyant needs --replicas 1: it cannot foresee where requests go")
    byte_speeds = {"host": host_speed, "disk": disk_speed, PEER: peer_speed}
    speeds = Speeds(
        _token_speed("--prefill-speed", prefill_speed),
        _token_speed("--decode-speed", decode_speed),
        {tier: _byte_speed(tier, text) for tier, text in byte_speeds.items()},
    )
    if html:
        html_report.check_path(html)

    # Whatever a user's policy prints must stay out of the JSON.
    with redirect_stdout(sys.stderr):
        for name in options.policies:
            _check_policy(name)
        sizing = read_sizing(model, kv_cache_dtype, tensor_parallel_size)
        block_tokens = (
            sizing.vllm_block_tokens
            if block_size == "vllm"
            else _tokens("--block-size", block_size, "or vllm")
        )
        doubling_tokens = _doubling(prefill_doubling, sizing.doubling_tokens)
        if window_offload == "rebuild" and sizing.layout.window and not sizing.replay_tokens:
            raise SetupError(
                "--window-offload rebuild is not possible for a model with recurrent state"
            )
        with progress("Reading the trace", None) as advance:
            trace = read_trace(
                file,
                tokenizer=tokenizer,
                concurrency=concurrency,
                seed=seed,
                read_as=read_as,
                progress=advance,
            )
        setup = Setup(
            layout=replace(sizing.layout, tokens_per_id=trace.tokens_per_id),
            replay_tokens=sizing.replay_tokens,
            window_offload=window_offload,
            block_tokens=block_tokens,
            is_closed_loop=replay == "closed-loop" or target_ttft is not None,
            warmup=warmup,
            speeds=replace(speeds, prefill_doubling_tokens=doubling_tokens),
            max_hold_back_s=max_hold_back,
            replicas=replicas,
            routing=routing,
            peer_cache=not no_peer_cache,
            context_tokens=sizing.max_positions,
            block_bytes=sizing.block_bytes,
        )
        served = trace.server.kv_cache_dtype if trace.server else None
        is_own_dtype = served and kv_cache_dtype in ("auto", served, planned_dtype(served))
        if is_own_dtype and tensor_parallel_size == block_tokens == 1:
            setup, trace = with_server_geometry(setup, trace, model)
        gc.freeze()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        found = sweep(Simulator(trace, setup), options, jobs or usable_cores(), progress)

    inputs = PlanInputs(model, sizing, kv_cache_dtype, tensor_parallel_size, file, trace, setup)
    summary = summarise(inputs, found)
    if as_json:
        print(json.dumps(asdict(summary), indent=2))
    else:
        terminal.show(summary)
    if html:
        html_report.write(summary, html)


def _items(option: str, text: str) -> list[str]:
    items = [item.strip() for item in text.split(",")]
    if not all(items):
        raise SetupError(f"{option} needs one value, or several with commas between, not {text!r}")
    return list(dict.fromkeys(items))


def _check_policy(name: str) -> None:
    if ".py" in name or name in POLICIES:
        make_policy(name, is_strict=True)
    elif name != CLAIRVOYANT:
        known = ", ".join([*POLICIES, CLAIRVOYANT])
        raise SetupError(f"--policy must be among {known} and FILE.py:Class, not {name!r}")


def _sizes(tier: str, text: str) -> list[int]:
    option = f"--{tier}-cache"
    return [_size(option, item, least=int(tier == "device")) for item in _items(option, text)]


def _size(option: str, text: str, least: int) -> int:
    try:
        size_bytes = parse_size(text)
    except (SetupError, ValueError) as error:  # the latter for thousands of digits
        raise SetupError(f"{option}: {error}") from None
    if not least <= size_bytes <= _MOST_BYTES:
        raise SetupError(f"{option}: {text} is too {'small' if size_bytes < least else 'large'}")
    return size_bytes


def _byte_speed(tier: str, text: str) -> int:
    return _size(f"--{tier}-speed", text.removesuffix("/s"), least=1)


def _token_speed(option: str, speed: float) -> float:
    if not 0.001 <= speed <= 1e12:
        raise SetupError(f"{option} must be from 0.001 to 1e12 tokens a second")
    return speed


def _hit_rate(text: str) -> float:
    try:
        rate = float(text.strip().replace("%", "e-2"))  # which, unlike a division, rounds once
    except ValueError:
        rate = 0
    if not 0 < rate <= 1:
        raise SetupError(
            f"--target-hit-rate must be above 0 and at most 1, such as 0.9 or 90%, not {text!r}"
        )
    return rate


def _ttft_s(text: str) -> float:
    try:
        time_s = float(text.strip().replace("ms", "e-3").removesuffix("s"))
    except ValueError:
        time_s = 0
    if not 0 < time_s < math.inf:
        raise SetupError(f"--target-ttft must be a time above 0, such as 2s or 500ms, not {text!r}")
    return time_s


def _doubling(text: str, estimate: int | None) -> int | None:
    words = {"auto": estimate, "none": None}
    return words[text] if text in words else _tokens("--prefill-doubling", text, "or auto or none")


def _tokens(option: str, text: str, others: str) -> int:
    try:
        tokens = parse_count(text)
    except (SetupError, ValueError):  # the latter for thousands of digits
        tokens = 0
    if not 0 < tokens < _MOST_TOKENS:
        raise SetupError(f"{option} must be a number of tokens {others}, not {text!r}")
    return tokens
