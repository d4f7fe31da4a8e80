"""Turns as JSON: one explained, the costliest reasons among many, and the dashboard's rows."""

from collections import defaultdict
from itertools import islice
from typing import Any

from warmturn.errors import RequestError
from warmturn.observe.journal import KEPT_TURNS
from warmturn.observe.reasons import reason, tokens_by_reason, what_happened
from warmturn.observe.tally import Tally
from warmturn.observe.turn import TurnRecord

Json = dict[str, Any]

ROWS = 40
BARS = 60
_ROUTINE = ("new", "last_token")


def request(turns: list[TurnRecord], request_id: str) -> Json:
    """A request has a turn for each of its prompts."""
    found = [_explanation(turn) for turn in turns if turn.request_id == request_id]
    if not found:
        message = f"no request {request_id!r} is among the last {KEPT_TURNS:,} that ended"
        raise RequestError(message, code="not_found")
    return {"turns": found}


def summary(turns: list[TurnRecord]) -> Json:
    """Each reason's example is the turn that it cost most, and of equals the latest."""
    costs: defaultdict[str, list[tuple[int, TurnRecord]]] = defaultdict(list)
    for turn in reversed(turns):
        for name, tokens in tokens_by_reason(turn).items():
            costs[name].append((tokens, turn))
    costliest = [_cost(name, each) for name, each in costs.items() if name not in _ROUTINE]
    costliest.sort(key=lambda cost: -cost["tokens"])
    return Tally.of(turns).to_json() | {"tokens": _by_group(turns), "costliest": costliest}


def overview(turns: list[TurnRecord]) -> Json:
    """The summary, and the latest turns of the conversations that were active last."""
    grouped: defaultdict[int, list[TurnRecord]] = defaultdict(list)
    for turn in reversed(turns):
        grouped[turn.conversation].append(turn)
    rows = [_row(each[::-1]) for each in islice(grouped.values(), ROWS)]
    return {"summary": summary(turns), "conversations": len(grouped), "rows": rows}


def _explanation(turn: TurnRecord) -> Json:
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
        "tokens": _by_group([turn]),
        "findings": [_finding(name, tokens[name], turn) for name in names],
    }


def _finding(name: str, tokens: int, turn: TurnRecord) -> Json:
    why = reason(name)
    excerpts = turn.change.excerpts if turn.change and why.cause == "diverged" else None
    is_inferred = bool(turn.report and turn.report.is_inferred) and why.group != "needed"
    return {
        "reason": name,
        **({"inferred": True} if is_inferred else {}),
        "cause": why.cause,
        "group": why.group,
        "title": why.title + " (inferred)" * is_inferred,
        "tokens": tokens,
        "what": what_happened(name, turn),
        "remedy": why.remedy if tokens >= why.least_tokens else None,
        "excerpts": excerpts and {"was": excerpts[0], "now": excerpts[1]},
    }


def _cost(name: str, costs: list[tuple[int, TurnRecord]]) -> Json:
    most, example = max(costs, key=lambda cost: cost[0])
    return _finding(name, most, example) | {
        "tokens": sum(tokens for tokens, _ in costs),
        "turns": len(costs),
        "example": {"request_id": example.request_id, "tokens": most},
    }


def _row(turns: list[TurnRecord]) -> Json:
    bars = [{"request_id": turn.request_id, "tokens": _by_group([turn])} for turn in turns[-BARS:]]
    return {
        "conversation": turns[-1].conversation,
        "name": next((turn.name for turn in reversed(turns) if turn.name), None),
        "turns": len(turns),
        "ended_at": turns[-1].ended_at,
        "tokens": _by_group(turns),
        "bars": bars,
    }


def _by_group(turns: list[TurnRecord]) -> dict[str, int]:
    """Prompt tokens: `reused`, and each group of reasons. Zeros are left out."""
    tokens: defaultdict[str, int] = defaultdict(int)
    for turn in turns:
        if turn.report and (reused := turn.report.cached_tokens):
            tokens["reused"] += reused
        for name, count in tokens_by_reason(turn).items():
            tokens[reason(name).group] += count
    return dict(tokens)
