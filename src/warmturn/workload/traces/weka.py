"""WEKA and AgentX: each value is a conversation, whose requests may nest sub-agents."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from warmturn.cache.ending import Ending, Stop
from warmturn.workload.jsonfile import Record
from warmturn.workload.trace import Trace, TraceEntry
from warmturn.workload.traces.ids import HashNumbering, share_prefixes
from warmturn.workload.traces.reader import (
    BlockSize,
    ReaderOptions,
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


class _WekaConversation(Struct):
    """A conversation, as the file has it."""

    requests: list[Any]
    block_size: BlockSize
    hash_id_scope: Literal["local", "global"] | None = None
    id: Any = ""


class _WekaSubagent(Struct):
    """A sub-agent among a conversation's requests, as the file has it."""

    t: Seconds
    requests: list[Any]


class _WekaRequest(Struct):
    """A request, as the file has it."""

    t: Seconds
    prompt_tokens: Tokens = field(name="in")
    output_tokens: Tokens = field(name="out")
    hash_ids: Any
    stop: str | None = None
    output_types: list[str] | None = None
    api_time: Seconds | None = None
    think_time: Seconds | None = None


@dataclass
class _AgentRequest:
    """A request that has been read, but not yet linked to those that it waits for."""

    time_s: float
    entry: TraceEntry
    think_s: float | None


@dataclass
class _Agent:
    """A conversation's main agent or a sub-agent, with its requests and its own sub-agents."""

    time_s: float  # of its start
    steps: list["_AgentRequest | _Agent"]


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which would walk millions of parsed ids and find no cycle."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collections()
def read(records: Iterable[Record], options: ReaderOptions) -> Trace:
    everywhere = HashNumbering()
    block_size = None
    found: list[tuple[tuple[float, str, str], bool, list[TraceEntry]]] = []
    for record in records:
        with record.blamed():
            given = shaped(record.value, _WekaConversation)
            block_size = same_block_size(given.block_size, block_size)
            local = given.hash_id_scope != "global"
            numbering = HashNumbering() if local else everywhere
            root = _agent(_WekaSubagent(0.0, given.requests), numbering, block_size, "requests")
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
            entry.conversation = number
            entry.salt = salt
    return Trace("WEKA", block_size, by_time(each for *_, entries in found for each in entries))


def _agent(spawn: _WekaSubagent, numbering: HashNumbering, block_size: int, path: str) -> _Agent:
    agent = _Agent(spawn.t, [])
    for index, item in enumerate(spawn.requests):
        where = f"{path}[{index}]"
        if isinstance(item, dict) and item.get("type") == "subagent":
            inner = shaped(item, _WekaSubagent, where)
            agent.steps.append(_agent(inner, numbering, block_size, f"{where}.requests"))
            continue
        request = shaped(item, _WekaRequest, where)
        # Some traces count `in` with one tokenizer and cut the blocks with another.
        blocks = -(-request.prompt_tokens // block_size)
        ids = numbering.ids(request.hash_ids, f"{where}.hash_ids")[:blocks]
        stop = _STOPS.get((request.stop or "").strip().lower(), "unknown")
        has_text = any(kind.strip().lower() == "text" for kind in request.output_types or ())
        entry = TraceEntry(
            request.t,
            ids,
            len(ids),
            request.prompt_tokens,
            request.output_tokens,
            ending=Ending(stop, has_text),
            duration_s=request.api_time,
        )
        agent.steps.append(_AgentRequest(request.t, entry, request.think_time))
    return agent


def _is_relative(agent: _Agent) -> bool:
    """Whether sub-agents' times count from their own start, as in WEKA but not in AgentX."""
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


def _linked(agent: _Agent, spawner: tuple[TraceEntry, ...]) -> Iterator[TraceEntry]:
    """The entries of an agent and its sub-agents, each after all that it waits for."""
    previous = spawner
    # The last entries of each sub-agent that has not yet been waited for.
    running: list[tuple[TraceEntry, ...]] = []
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


def _order(step: _AgentRequest | _Agent) -> tuple[Any, ...]:
    """Sorts by time and then by content, so that the order in the file makes no difference."""
    if isinstance(step, _Agent):
        inner = sorted(map(_order, step.steps))
        return min([step.time_s, *(each[0] for each in inner)]), 1, inner
    entry = step.entry
    return step.time_s, 0, entry.prompt_tokens, entry.output_tokens, entry.ids[-1:].tolist()


def _ended_before(entries: Iterable[TraceEntry], later: TraceEntry) -> bool:
    return all(
        each.time_s <= later.time_s and end_s(each) <= later.time_s + _ROUNDING_S
        for each in entries
    )
