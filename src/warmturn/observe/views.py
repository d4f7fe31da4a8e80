"""Turns as JSON: explained, summed up by their costliest reasons, and as the dashboard's rows."""

from collections import defaultdict
from itertools import islice
from typing import Any

from warmturn.errors import RequestError
from warmturn.observe.journal import KEPT_TURNS, cut
from warmturn.observe.reasons import reason, tokens_by_reason, what_happened
from warmturn.observe.tally import Tally
from warmturn.observe.turn import TurnRecord

Json = dict[str, Any]

ROWS = 40
BARS = 60
ROUTINE = ("new", "last_token", "blend_recomputed")
_GUESS = (
    "the request has no session_id, and shares so little with the earlier one that the two may "
    "be from different users"
)


def request(turns: list[TurnRecord], request_id: str) -> Json:
    """Explains one request, with a turn for each of its prompts. Responses' ids are matched first,
    so a client cannot add its turns to another's by sending that id as its `X-Request-Id`."""
    wanted = cut(request_id)
    found = [turn for turn in turns if turn.request_id == wanted]
    found = found or [turn for turn in turns if turn.client_request_id == wanted][-BARS:]
    if not found:
        message = (
            f"no request {wanted!r} is among the last {KEPT_TURNS:,} that ended since the server "
            "started; an X-Request-Id is found only with its request's cache salt"
        )
        raise RequestError(message, code="not_found")
    return {"turns": list(map(_explanation, found))}


def recent(turns: list[TurnRecord], limit: int, after: float, search: str) -> Json:
    """The last `limit` turns that ended after that time and match the search, oldest first."""
    found = [turn for turn in turns if turn.ended_at > after and _matches(turn, search)]
    return {"turns": list(map(_explanation, found[-limit:]))}


def summary(turns: list[TurnRecord]) -> Json:
    """Totals the turns by reason. Each reason's example is its costliest turn, and if possible one
    that is not a guess."""
    costs: defaultdict[str, list[tuple[int, TurnRecord]]] = defaultdict(list)
    for turn in reversed(turns):
        for name, tokens in tokens_by_reason(turn).items():
            costs[name].append((tokens, turn))
    costliest = [_cost(name, each) for name, each in costs.items() if name not in ROUTINE]
    costliest.sort(key=lambda cost: -cost["tokens"])
    return Tally.of(turns).to_json() | {"tokens": _by_group(turns), "costliest": costliest}


def overview(turns: list[TurnRecord], rows: int = ROWS, search: str = "") -> Json:
    """The summary, and the conversations that were active last among those that match."""
    grouped: defaultdict[int, list[TurnRecord]] = defaultdict(list)
    for turn in reversed(turns):
        grouped[turn.conversation].append(turn)
    found = [each for each in grouped.values() if any(_matches(turn, search) for turn in each)]
    return {
        "summary": summary(turns),
        "conversations": len(found),
        "rows": [_row(each[::-1], search) for each in islice(found, rows)],
    }


def _matches(turn: TurnRecord, search: str) -> bool:
    """Whether its name or an id holds that text. The journal has removed what is private."""
    if not (wanted := search.strip().casefold()):
        return True
    texts = (turn.name, turn.request_id, turn.client_request_id)
    is_numbered = wanted == f"conversation {turn.conversation}"
    return is_numbered or any(cut(wanted) in text.casefold() for text in texts if text)


def _explanation(turn: TurnRecord) -> Json:
    """Its findings are costliest first, and those that nothing could have saved come last."""
    tokens = tokens_by_reason(turn)
    names = sorted(tokens, key=lambda name: (reason(name).group == "needed", -tokens[name]))
    return {
        "request_id": turn.request_id,
        "client_request_id": turn.client_request_id,
        **_whose(turn),
        "replica": turn.replica,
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


def _whose(turn: TurnRecord) -> Json:
    return {
        "conversation": turn.conversation,
        "name": turn.name,
        "named": bool(turn.name) or turn.is_name_hidden,
        "model": turn.model,
    }


def _is_guess(name: str, turn: TurnRecord) -> bool:
    return bool(turn.change and turn.change.is_guess) and reason(name).cause == "diverged"


def _finding(name: str, tokens: int, turn: TurnRecord) -> Json:
    why = reason(name)
    excerpts = turn.change.excerpts if turn.change and why.cause == "diverged" else None
    is_inferred = bool(turn.report and turn.report.is_inferred) and why.group != "needed"
    is_guess = _is_guess(name, turn)
    return {
        "reason": name,
        **({"inferred": True} if is_inferred else {}),
        "cause": why.cause,
        "group": why.group,
        "title": "A guess: " * is_guess + why.title + " (inferred)" * is_inferred,
        "guess": _GUESS if is_guess else None,
        "tokens": tokens,
        "what": what_happened(name, turn),
        "remedy": why.remedy if tokens >= why.least_tokens else None,
        "excerpts": excerpts and {"was": excerpts[0], "now": excerpts[1]},
    }


def _cost(name: str, costs: list[tuple[int, TurnRecord]]) -> Json:
    known = [cost for cost in costs if not _is_guess(name, cost[1])]
    most, example = max(known or costs, key=lambda cost: cost[0])
    return _finding(name, most, example) | {
        "tokens": sum(tokens for tokens, _ in costs),
        "turns": len(costs),
        "guessed_turns": len(costs) - len(known),
        "example": {"request_id": example.request_id, "tokens": most},
    }


def _row(turns: list[TurnRecord], search: str) -> Json:
    """A search for an id leaves only the bars of the turns that have it."""
    found = [turn for turn in turns if _matches(turn, search)]
    return _whose(turns[-1]) | {
        "turns": len(turns),
        "ended_at": turns[-1].ended_at,
        "tokens": _by_group(turns),
        "bars": [
            {"request_id": turn.request_id, "ended_at": turn.ended_at, "tokens": _by_group([turn])}
            for turn in found[-BARS:]
        ],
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
