"""Loads a model as the server would, and runs every check on it."""

import gc
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from warmturn.check.driver import Driver
from warmturn.check.environment import describe_environment
from warmturn.check.loss import ScoredText, check_loss, score_text
from warmturn.check.parity import ParityCase, check_parity
from warmturn.check.report import CheckReport, Finding
from warmturn.check.reuse import ReuseChecks
from warmturn.check.tool_call import check_tool_call
from warmturn.engine.options import EngineOptions
from warmturn.engine.startup import load
from warmturn.errors import SetupError
from warmturn.kernels.memory import release_free_heap

log = logging.getLogger(__name__)

_LEAST_CONTEXT = 128
# A check neither reads nor writes the user's stores, talks to no peer, and has no background work.
_ISOLATED: dict[str, Any] = {
    **dict.fromkeys(("host_cache", "disk_cache", "remote_cache", "trace_log", "transfer_config")),
    "role": "both",
    "enable_prefix_caching": True,
    "idle_prefill": False,
    "audit": 0.0,
    "queue_timeout": None,
    "max_hold_back": 0,
}


def run_checks(model: str, options: EngineOptions) -> CheckReport:
    """Runs every check. Raises `SetupError` if the model cannot be served with these options."""
    with TemporaryDirectory(prefix="warmturn-check-") as folder:
        changed: dict[str, Any] = _ISOLATED | {"disk_dir": folder}
        report, case, scored = _check_engine(model, replace(options, **changed), changed)
    gc.collect()
    release_free_heap()
    parity = Finding("transformers", "skipped", "the text could not be scored")
    if scored:
        parity = _attempt("transformers", lambda: check_parity(case, scored))
    loss, *others = report.findings
    return _without_home(replace(report, findings=[loss, parity, *others]))


def _check_engine(
    model: str, options: EngineOptions, changed: dict[str, Any]
) -> tuple[CheckReport, ParityCase, ScoredText | None]:
    """Runs the checks that need the engine. Nothing that it returns refers to the weights, so their
    memory can be freed for `transformers`."""
    with closing(load(model, options)) as loaded, closing(Driver(loaded)) as driver:
        if loaded.limits.context < _LEAST_CONTEXT:
            raise SetupError(
                f"a check needs a context of {_LEAST_CONTEXT} tokens, and this one has "
                f"{loaded.limits.context}; raise --max-model-len or --device-cache"
            )
        scored = cache(lambda: score_text(driver))
        reuse = ReuseChecks(driver, loaded.parts.cache.is_exact)
        checks: dict[str, Callable[[], Finding]] = {
            "loss": lambda: check_loss(driver, scored()),
            "hit": reuse.hit,
            "fork": reuse.fork,
            "restore": reuse.restore,
            "batch": reuse.batch,
            "tool call": lambda: check_tool_call(driver),
            "speed": reuse.speed,
        }
        findings = [_attempt(name, check) for name, check in checks.items()]
        report = CheckReport(describe_environment(loaded, options, changed), findings)
        return report, ParityCase.of(loaded), scored() if scored.cache_info().currsize else None


def _attempt(name: str, check: Callable[[], Finding]) -> Finding:
    log.info("Checking: %s", name)
    try:
        return check()
    except Exception as error:  # Whatever went wrong belongs in the report.
        return Finding.of_error(name, "fault", "it failed", error)


def _without_home(report: CheckReport) -> CheckReport:
    """The path of the home folder would give away the user's name."""
    home = f"{Path.home()}/"
    return CheckReport(
        {name: value.replace(home, "~/") for name, value in report.environment.items()},
        [replace(each, detail=each.detail.replace(home, "~/")) for each in report.findings],
    )
