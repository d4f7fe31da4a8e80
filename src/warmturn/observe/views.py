"""Turns as JSON: one explained, the costliest reasons among many, and the dashboard's rows."""

from collections import Counter, defaultdict
from itertools import islice
from typing import Any

from warmturn.observe.reasons import reason, tokens_by_reason, what_happened
from warmturn.observe.tally import Tally
from warmturn.observe.turn import Turn

Json = dict[str, Any]

ROWS, BARS = 40, 200


def explanation(turn: Turn) -> Json:
    """Its findings are costliest first, and those that nothing could have saved come last."""
    tokens = tokens_by_reason(turn)
    names = sorted(tokens, key=lambda name: (reason(name).group == "needed", -tokens[name]))
    return {
        "request_id": turn.request_id,
        "conversation": turn.conversation,
        "name": turn.name,
        "ended_at": turn.ended_at,
        "outcome": turn.outcome,
        "prompt_tokens": turn.prompt_tokens,
        "output_tokens": turn.output_tokens,
        "queue_s": turn.queue_s,
        "first_token_s": turn.first_token_s,
        "total_s": turn.total_s,
        "cache_report": turn.report and turn.report.to_json(),
        "findings": [_finding(name, tokens[name], turn) for name in names],
    }


def summary(turns: list[Turn]) -> Json:
    """Each reason's example is the turn that it cost most, and of equals the latest."""
    costs: defaultdict[str, list[tuple[int, Turn]]] = defaultdict(list)
    for turn in reversed(turns):
        for name, tokens in tokens_by_reason(turn).items():
            costs[name].append((tokens, turn))
    costliest = [_cost(name, each) for name, each in costs.items() if reason(name).remedy]
    costliest.sort(key=lambda cost: -cost["tokens"])
    return Tally.of(turns).to_json() | {"costliest": costliest}


def conversations(turns: list[Turn]) -> Json:
    """The latest turns of the conversations that were active last."""
    grouped: defaultdict[int, list[Turn]] = defaultdict(list)
    for turn in reversed(turns):
        grouped[turn.conversation].append(turn)
    rows = [_row(each[::-1]) for each in islice(grouped.values(), ROWS)]
    return {"conversations": len(grouped), "rows": rows}


def _finding(name: str, tokens: int, turn: Turn) -> Json:
    why = reason(name)
    excerpts = turn.change.excerpts if turn.change and why.cause == "diverged" else None
    return {
        "reason": name,
        "cause": why.cause,
        "group": why.group,
        "title": why.title,
        "tokens": tokens,
        "what": what_happened(name, turn),
        "remedy": why.remedy,
        "excerpts": excerpts and {"was": excerpts[0], "now": excerpts[1]},
    }


def _cost(name: str, costs: list[tuple[int, Turn]]) -> Json:
    most, example = max(costs, key=lambda cost: cost[0])
    return _finding(name, sum(tokens for tokens, _ in costs), example) | {
        "turns": len(costs),
        "example": {"request_id": example.request_id, "tokens": most},
    }


def _row(turns: list[Turn]) -> Json:
    return {
        "conversation": turns[-1].conversation,
        "name": next((turn.name for turn in reversed(turns) if turn.name), None),
        "turns": len(turns),
        "ended_at": turns[-1].ended_at,
        "bars": [_bar(turn) for turn in turns[-BARS:]],
    }


def _bar(turn: Turn) -> Json:
    tokens = Counter(reused=turn.report.cached_tokens if turn.report else 0)
    for name, count in tokens_by_reason(turn).items():
        tokens[reason(name).group] += count
    return {"request_id": turn.request_id, "tokens": dict(+tokens)}
