"""The JSON of `views` as lines for a terminal."""

import time
from collections.abc import Iterator

from warmturn.cache.report import BLENDED
from warmturn.logs import printable
from warmturn.observe.views import ROUTINE, Json
from warmturn.sizes import format_size

_LONG_QUEUE_S = 1.0
_OUTCOMES = {
    "stop": "finished",
    "length": "reached its token limit",
    "abort": "was cancelled",
    "error": "failed",
}


def of_request(body: Json) -> Iterator[str]:
    for index, turn in enumerate(body["turns"]):
        if index:
            yield ""
        yield from map(printable, _turn(turn))


def of_summary(body: Json) -> Iterator[str]:
    return map(printable, _summary(body))


def of_list(body: Json) -> Iterator[str]:
    """One line for each turn."""
    for turn in body["turns"]:
        report = turn["cache_report"]
        parts = [_prompt(turn["prompt_tokens"], report) if report else "never started"]
        if turn["outcome"] in ("abort", "error"):
            parts.append(_OUTCOMES[turn["outcome"]])
        misses = [each for each in turn["findings"] if each["reason"] not in ROUTINE]
        parts += [each["title"] for each in misses]
        yield printable(f"{_clock(turn)}  {_ids(turn)}  {_whose(turn)}: {'; '.join(parts)}")


def _clock(turn: Json) -> str:
    ended = time.localtime(turn["ended_at"])
    is_today = ended[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if is_today else "%Y-%m-%d %H:%M:%S", ended)


def _ids(turn: Json) -> str:
    own = turn["client_request_id"]
    return f"{turn['request_id']} (X-Request-Id {own})" if own else str(turn["request_id"])


def _whose(turn: Json) -> str:
    name = f' "{turn["name"]}"' if turn["name"] else ""
    model = f" of {turn['model']}" if turn["model"] else ""
    return f"conversation {turn['conversation']}{name}{model}"


def _turn(turn: Json) -> Iterator[str]:
    yield f"{_ids(turn)}: {_whose(turn)}, ended at {_clock(turn)} ({_OUTCOMES[turn['outcome']]})"
    report = turn["cache_report"]
    queue_s = turn["queue_s"]
    first_token_s = turn["first_token_s"]
    if report:
        yield _prompt(turn["prompt_tokens"], report)
        if report.get("exact") is False:
            yield "Not exact: the reply may differ from that of a cold run"
        if moved_bytes := sum(report.get("moved_bytes", {}).values()):
            load_s = report.get("load_ms", 0) / 1000
            yield f"Loaded {format_size(moved_bytes)} in {_duration(load_s)}"
        if rebuilt := report.get("rebuilt_tokens"):
            yield f"Ran {_count(rebuilt, 'reused token')} again to rebuild sliding-window KV"
        first = "" if first_token_s is None else f"first token after {_duration(first_token_s)}, "
        reply = f"{_count(turn['output_tokens'], 'token')} in {_duration(turn['total_s'])}"
        queued = "" if queue_s is None else f"queued for {_duration(queue_s)}, "
        yield f"{queued}{first}{reply}".capitalize()
    else:
        yield f"It never started, and ended after {_duration(turn['total_s'])}"
    for finding in turn["findings"]:
        yield ""
        yield finding["title"]
        yield from _finding(finding, finding["tokens"])
    if queue_s and queue_s > max(_LONG_QUEUE_S, (first_token_s or turn["total_s"]) / 2):
        yield ""
        yield "Queued"
        yield (
            "  most of the wait was behind other requests; send fewer at once, or raise "
            "--max-num-seqs or --device-cache if either is used up"
        )


def _summary(summary: Json) -> Iterator[str]:
    if not summary["turns"]:
        yield "No request has ended yet."
        return
    yield f"Last {_count(summary['turns'], 'turn')}: {_prompt(summary['prompt_tokens'], summary)}"
    reused = sum(summary["reused"].values())
    if summary["reusable_tokens"]:
        rate = _percent(reused, summary["reusable_tokens"])
        yield f"Cross-turn hit rate: {rate} of what an infinite cache would have reused"
    else:
        yield "Cross-turn hit rate: none yet, as the server knows of nothing it could have reused"
    if summary["prompt_tokens"]:
        yield f"Hit rate: {_percent(reused, summary['prompt_tokens'])} of all prompt tokens"
    if not summary["costliest"]:
        yield "No misses were found. The server can compare only the prompts sent since it started."
    for rank, cost in enumerate(summary["costliest"], 1):
        tokens = _count(cost["tokens"], "token")
        turns = _count(cost["turns"], "turn")
        if cost["guessed_turns"] and not cost["guess"]:
            turns += f" (a guess in {cost['guessed_turns']:,})"
        yield ""
        yield f"{rank}. {cost['title']}: {tokens} in {turns}"
        yield f"  the costliest was {cost['example']['request_id']}:"
        yield from _finding(cost, cost["example"]["tokens"])


def _finding(finding: Json, tokens: int) -> Iterator[str]:
    is_first_time = finding["reason"] in ("new", "unseen_history", "unreported")
    cost = f"{_count(tokens, 'token')} {'' if is_first_time else 're'}computed"
    yield "  " + "; ".join(filter(None, [finding["what"], cost, finding["remedy"]]))
    if finding["guess"]:
        yield f"  this is a guess: {finding['guess']}"
    for when, text in (finding["excerpts"] or {}).items():
        yield f"    {when}: {text}"


def _prompt(tokens: int, report: Json) -> str:
    reused = [
        f"{count:,} reused {'by CacheBlend' if tier == BLENDED else f'from {tier}'}"
        for tier, count in report["reused"].items()
    ]
    parts = [*(reused or ["none reused"]), f"{sum(report['computed'].values()):,} computed"]
    return ", ".join([_count(tokens, "prompt token"), *parts])


def _percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * part // whole / 10:g}%"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _duration(time_s: float) -> str:
    if 0 < time_s < 0.001:
        return "under 1 ms"
    return f"{time_s * 1000:.0f} ms" if time_s < 1 else f"{time_s:.1f} s"
