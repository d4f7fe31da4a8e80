"""The JSON of `views` as lines for a terminal."""

import time
from collections.abc import Iterator

from warmturn.observe.views import Json

_LONG_QUEUE_S = 1.0


def printable(text: str) -> str:
    """Spells out what a terminal would obey: escapes, line ends and marks of direction."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def of_request(body: Json) -> Iterator[str]:
    for index, turn in enumerate(body["turns"]):
        if index:
            yield ""
        yield from map(printable, _turn(turn))


def of_summary(body: Json) -> Iterator[str]:
    return map(printable, _summary(body))


def _turn(turn: Json) -> Iterator[str]:
    name = f' "{turn["name"]}"' if turn["name"] else ""
    ended = f"ended at {time.strftime('%H:%M:%S', time.localtime(turn['ended_at']))}"
    whose = f"conversation {turn['conversation']}{name}"
    yield f"{turn['request_id']}: {whose}, {ended} ({turn['outcome']})"
    report = turn["cache_report"]
    queue_s = turn["queue_s"]
    first_token_s = turn["first_token_s"]
    if report:
        yield _prompt(turn["prompt_tokens"], report)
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
    if summary["reusable_tokens"]:
        # Rounded down, so that 100% means all.
        percent = 1000 * sum(summary["reused"].values()) // summary["reusable_tokens"] / 10
        yield f"Cross-turn hit rate: {percent:g}% of what an infinite cache would have reused"
    else:
        yield "No prompt has had a history to reuse yet."
    if not summary["costliest"]:
        yield "Nothing was recomputed."
    for rank, cost in enumerate(summary["costliest"], 1):
        tokens = _count(cost["tokens"], "token")
        turns = _count(cost["turns"], "turn")
        yield ""
        yield f"{rank}. {cost['title']}: {tokens} in {turns}"
        yield f"  the costliest was {cost['example']['request_id']}:"
        yield from _finding(cost, cost["example"]["tokens"])


def _finding(finding: Json, tokens: int) -> Iterator[str]:
    cost = f"{_count(tokens, 'token')} {'' if finding['reason'] == 'new' else 're'}computed"
    yield "  " + "; ".join(filter(None, [finding["what"], cost, finding["remedy"]]))
    for when, text in (finding["excerpts"] or {}).items():
        yield f"    {when}: {text}"


def _prompt(tokens: int, report: Json) -> str:
    reused = [f"{count:,} reused from {tier}" for tier, count in report["reused"].items()]
    parts = [*(reused or ["none reused"]), f"{sum(report['computed'].values()):,} computed"]
    return ", ".join([_count(tokens, "prompt token"), *parts])


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _duration(time_s: float) -> str:
    return f"{time_s * 1000:.0f} ms" if time_s < 1 else f"{time_s:.1f} s"
