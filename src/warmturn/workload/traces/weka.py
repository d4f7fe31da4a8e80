"""WEKA and AgentX: each value is a conversation, whose requests may nest sub-agents."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from warmturn.cache.ending import Ending, Stop
from warmturn.workload.jsonfile import Record
from warmturn.workload.trace import Entry, Trace
from warmturn.workload.traces.ids import Numbering, share_prefixes
from warmturn.workload.traces.reader import (
    BlockSize,
    Options,
    Seconds,
    Tokens,
    same_block_size,
    shaped,
)
from warmturn.workload.traces.timeline import by_time, end_s, last_entries

_ROUNDING_S = 1.0  # WEKA's requests are timed to the second, and its sub-agents more finely
_STOPS: dict[str, Stop] = {
    "tool_use": "tool",
    "tool_calls": "tool",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "stop": "stop",
    "max_tokens": "length",
    "length": "length",
}


class _Conversation(Struct):
    requests: list[Any]
    block_size: BlockSize
    hash_id_scope: Literal["local", "global"] | None = None
    id: Any = ""


class _Spawn(Struct):
    t: Seconds
    requests: list[Any]


class _Request(Struct):
    t: Seconds
    prompt_tokens: Tokens = field(name="in")
    output_tokens: Tokens = field(name="out")
    hash_ids: Any
    stop: str | None = None
    output_types: list[str] | None = None
    api_time: Seconds | None = None
    think_time: Seconds | None = None


@dataclass
class _Step:
    time_s: float
    entry: Entry
    think_s: float | None


@dataclass
class _Agent:
    time_s: float  # of its start
    steps: list["_Step | _Agent"]


@contextmanager
def _without_collections() -> Iterator[None]:
    """The collector would walk millions of parsed ids again and again, and find no cycle."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collections()
def read(records: Iterable[Record], options: Options) -> Trace:
    everywhere, block_size = Numbering(), None
    found: list[tuple[tuple[float, str, str], bool, list[Entry]]] = []
    for record in records:
        with record.blamed():
            given = shaped(record.value, _Conversation)
            block_size = same_block_size(given.block_size, block_size)
            local = given.hash_id_scope != "global"
            numbering = Numbering() if local else everywhere
            root = _agent(_Spawn(0.0, given.requests), numbering, block_size, "requests")
            if _is_relative(root):
                _make_absolute(root)
            entries = by_time(_linked(root, ()))
        if entries:
            share_prefixes(entries)
            found.append(((entries[0].time_s, str(given.id), record.file), local, entries))
        options.progress(len(entries))
    assert block_size
    found.sort(key=lambda each: each[0])
    for number, (_, local, entries) in enumerate(found):
        salt = str(number) if local else None
        for entry in entries:
            entry.conversation, entry.salt = number, salt
    return Trace("WEKA", block_size, by_time(each for *_, entries in found for each in entries))


def _agent(spawn: _Spawn, numbering: Numbering, block_size: int, path: str) -> _Agent:
    agent = _Agent(spawn.t, [])
    for index, item in enumerate(spawn.requests):
        where = f"{path}[{index}]"
        if isinstance(item, dict) and item.get("type") == "subagent":
            inner = shaped(item, _Spawn, where)
            agent.steps.append(_agent(inner, numbering, block_size, f"{where}.requests"))
            continue
        request = shaped(item, _Request, where)
        # Some traces count `in` with one tokenizer and cut the blocks with another.
        blocks = -(-request.prompt_tokens // block_size)
        ids = numbering.ids(request.hash_ids, f"{where}.hash_ids")[:blocks]
        stop = _STOPS.get((request.stop or "").strip().lower(), "unknown")
        has_text = any(kind.strip().lower() == "text" for kind in request.output_types or ())
        entry = Entry(
            request.t,
            ids,
            len(ids),
            request.prompt_tokens,
            request.output_tokens,
            ending=Ending(stop, has_text),
            duration_s=request.api_time,
        )
        agent.steps.append(_Step(request.t, entry, request.think_time))
    return agent


def _is_relative(agent: _Agent) -> bool:
    """On the conversation's clock no sub-agent would act before its start. WEKA's act at 0."""
    earliest_s = max(agent.time_s - _ROUNDING_S, agent.time_s / 2)
    return any(
        step.time_s < earliest_s or (isinstance(step, _Agent) and _is_relative(step))
        for step in agent.steps
    )


def _make_absolute(agent: _Agent) -> None:
    for step in agent.steps:
        step.time_s += agent.time_s
        if isinstance(step, _Agent):
            _make_absolute(step)


def _linked(agent: _Agent, spawner: tuple[Entry, ...]) -> Iterator[Entry]:
    """The entries of an agent and its sub-agents, each after all that it waits for."""
    previous = spawner
    running: list[tuple[Entry, ...]] = []  # the last entries of each sub-agent not yet waited for
    for step in sorted(agent.steps, key=_order):
        if isinstance(step, _Agent):
            entries = list(_linked(step, previous))
            running.append(last_entries(entries))
            yield from entries
            continue
        entry = step.entry
        entry.time_s = step.time_s
        ended = [last for last in running if _ended_before(last, entry)]
        running = [last for last in running if last not in ended]
        entry.after = previous + tuple(each for last in ended for each in last)
        # A think time runs from the agent's own last reply, and so includes any sub-agents.
        if step.think_s is not None and previous is not spawner and entry.after == previous:
            entry.pause_s = step.think_s
        elif entry.after:
            entry.pause_s = max(0.0, entry.time_s - max(map(end_s, entry.after)))
        previous = (entry,)
        yield entry


def _order(step: _Step | _Agent) -> tuple[Any, ...]:
    """By time, and then by content, so that the order in the file makes no difference."""
    if isinstance(step, _Agent):
        inner = sorted(map(_order, step.steps))
        return min([step.time_s, *(each[0] for each in inner)]), 1, inner
    entry = step.entry
    return step.time_s, 0, entry.prompt_tokens, entry.output_tokens, entry.ids[-1:].tolist()


def _ended_before(entries: Iterable[Entry], later: Entry) -> bool:
    return all(
        each.time_s <= later.time_s and end_s(each) <= later.time_s + _ROUNDING_S
        for each in entries
    )
