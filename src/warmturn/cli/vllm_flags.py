"""vLLM's flags that warmturn lacks. A command line from vLLM runs, or says what to change."""

import inspect
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from warmturn.errors import SetupError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flag:
    """`explanation` says what warmturn does instead."""

    explanation: str
    takes_value: bool = True
    accepted_values: tuple[str, ...] | None = None  # Those that need no action; None for all.


def _switch(explanation: str) -> Flag:
    return Flag(explanation, takes_value=False)


def _only(*values: str, because: str) -> Flag:
    return Flag(because, accepted_values=values)


def _refused(explanation: str) -> Flag:
    return Flag(explanation, accepted_values=())


_NO_IMAGES = "only text is served"
FLAGS = {
    "enable-auto-tool-choice": _switch("tool calls are always on"),
    "tool-call-parser": Flag("the format of tool calls is read from the chat template"),
    "reasoning-parser": Flag("the format of reasoning is read from the chat template"),
    "enable-chunked-prefill": _switch("prefill is always chunked"),
    "enable-prompt-tokens-details": _switch("usage always has the cached tokens"),
    "enable-request-id-headers": _switch("every response has X-Request-Id"),
    "enable-log-requests": _switch("every request is logged, without its text"),
    "disable-log-requests": _switch("no prompt is logged, and --log-level sets what is"),
    "disable-log-stats": _switch("statistics are only in /metrics"),
    "disable-uvicorn-access-log": _switch("--log-level sets which requests are logged"),
    "enforce-eager": _switch("no model is compiled"),
    "async-scheduling": _switch("the scheduler has one mode"),
    "trust-remote-code": _switch("a checkpoint's own code is never run"),
    "language-model-only": _switch(_NO_IMAGES),
    "limit-mm-per-prompt": Flag(_NO_IMAGES),
    "block-size": Flag("the prefix cache matches to the token"),
    "mamba-cache-mode": Flag("recurrent state is always cached"),
    "prefix-caching-hash-algo": Flag("the prefix cache compares whole tokens"),
    "dtype": _only("auto", because="weights keep the checkpoint's dtype, or see --quantization"),
    "generation-config": _only("auto", because="sampling defaults are the checkpoint's own"),
    "load-format": _only(
        "auto", "safetensors", "gguf", because="the format follows from the files"
    ),
    "pipeline-parallel-size": _only("1", because="--tensor-parallel-size shards a model"),
    "data-parallel-size": _only("1", because="warmturn route balances several servers"),
    "enable-expert-parallel": _switch(
        "--tensor-parallel-size gives each rank part of every expert"
    ),
    "distributed-executor-backend": _only("mp", because="ranks are processes on one machine"),
    "gpu-memory-utilization": _refused("--device-cache sets the size of the KV cache"),
    "swap-space": _only("0", because="--host-cache sets the size of the tier in host memory"),
    "kv-transfer-config": _refused("see --remote-cache, or --role for disaggregated prefill"),
    "seed": _refused("each request takes its own seed"),
    "model": _refused("the model comes after serve, with no flag"),
    "download-dir": _refused("HF_HUB_CACHE sets where models are kept"),
    "ssl-certfile": _refused("a proxy in front must terminate TLS"),
    "ssl-keyfile": _refused("a proxy in front must terminate TLS"),
    "enable-lora": Flag(
        "LoRA adapters must be merged into the weights", takes_value=False, accepted_values=()
    ),
}


def parameters() -> Iterator[inspect.Parameter]:
    """A hidden option for each flag."""
    for name, flag in FLAGS.items():
        option = Option(f"--{name}", hidden=True, allow_from_autoenv=False)
        kind = str | None if flag.takes_value else bool
        yield inspect.Parameter(
            _parameter_name(name),
            inspect.Parameter.KEYWORD_ONLY,
            default=None if flag.takes_value else False,
            annotation=Annotated[kind, option],
        )


def check_given(arguments: dict[str, Any]) -> None:
    """Refuses a flag that asks for what is not done, and logs why any other needs no action."""
    values = {name: arguments.get(_parameter_name(name)) for name in FLAGS}
    given = {name: FLAGS[name] for name, value in values.items() if value not in (None, False)}
    for name, flag in given.items():
        if flag.accepted_values is not None and values[name] not in flag.accepted_values:
            value = f" {values[name]}" if flag.accepted_values else ""
            raise SetupError(f"vLLM's --{name}{value} is not supported: {flag.explanation}")
    for name, flag in given.items():
        log.info("--%s needs no action: %s", name, flag.explanation)


def _parameter_name(name: str) -> str:
    return "vllm_" + name.replace("-", "_")
