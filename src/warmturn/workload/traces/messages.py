"""Messages as text, recorded or built in. Where they have no times, the seed draws pauses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from random import Random

import numpy as np

from warmturn import dialogue
from warmturn.cache.ending import Ending
from warmturn.workload import agents
from warmturn.workload.conversation import ConversationScript
from warmturn.workload.jsonfile import Record
from warmturn.workload.recorded import RecordedRequest, RecordedTrace, read_recording
from warmturn.workload.trace import Trace, TraceEntry
from warmturn.workload.traces.ids import PrefixSharer, share_prefixes
from warmturn.workload.traces.reader import ReaderOptions
from warmturn.workload.traces.timeline import by_time
from warmturn.workload.traces.tokens import MessageEncoder, encoder_for, read_message, read_tool

_CONCURRENCY = 32  # of conversations that have no times
_REPLY_TOKENS_PER_S = 50
_DRAWN = (
    f"pauses are drawn from the seed, and replies come at {_REPLY_TOKENS_PER_S} tokens a second"
)

# The size of the built-in workload.
_CONVERSATIONS = 200
_TURNS = 24
_SYSTEM_WORDS = 2000


def read(records: Iterable[Record], options: ReaderOptions) -> Trace:
    encoder = encoder_for(options.tokenizer)
    recording = read_recording(records, options.seed, options.read_as)
    entries: dict[RecordedRequest, TraceEntry] = {}
    for conversation in recording.conversations():
        entries |= _encode(conversation, encoder, options.progress)
    _set_times(recording, entries)
    notes = [*recording.notes, *encoder.notes]
    untimed = sum(request.sent_s is None for request in recording.requests)
    if 0 < untimed < len(entries):
        notes.append(f"{untimed:,} of {len(entries):,} requests have no time: their {_DRAWN}.")
    elif untimed and recording.is_log:
        notes.append(f"The requests have no times: they keep their order, {_DRAWN}.")
    elif untimed:
        notes.append(f"The conversations have no times: {_DRAWN}.")
    name = "request log" if recording.is_log else "OpenAI messages"
    trace = Trace(name, 1, by_time(entries[each] for each in recording.requests), tuple(notes))
    has_no_order = untimed == len(entries) and not recording.is_log
    return replace(trace, concurrency=_CONCURRENCY) if has_no_order else trace


def _encode(
    conversation: list[RecordedRequest], encoder: MessageEncoder, progress: Callable[[int], None]
) -> dict[RecordedRequest, TraceEntry]:
    """Encodes requests from the last back, so that only the longest prompt of a branch is kept."""
    entries = {}
    branches = PrefixSharer()
    transcript = None
    messages: tuple[dialogue.Message, ...] = ()
    for request in reversed(conversation):
        with request.transcript.source.blamed():
            if request.transcript is not transcript:
                transcript = request.transcript
                messages = tuple(read_message(m, i) for i, m in enumerate(transcript.messages))
            tools = tuple(map(read_tool, transcript.tools))
            ids, boundaries = encoder.prompt(dialogue.Dialogue(messages[: request.length], tools))
            prompt_tokens = len(ids)
            ending = Ending()
            if request.reply:
                reply = read_message(request.reply, request.length)
                ids = np.concatenate([ids, encoder.reply(reply)])
                ending = Ending("tool" if reply.calls else "stop", bool(reply.content.strip()))
        entries[request] = TraceEntry(
            0.0,
            branches.shared(ids),
            prompt_tokens,
            prompt_tokens,
            len(ids) - prompt_tokens,
            transcript.salt,
            request.conversation,
            ending,
            boundaries,
        )
        progress(1)
    return entries


def _set_times(recording: RecordedTrace, entries: dict[RecordedRequest, TraceEntry]) -> None:
    """Recorded times are kept. A request without one comes a pause after its history's reply."""
    times_s = (each.sent_s for each in recording.requests if each.sent_s is not None)
    floor_s = min(times_s, default=0.0)
    for request in recording.requests:
        entry = entries[request]
        sent_s = request.sent_s
        if sent_s is not None and request.answered_s and request.answered_s > sent_s:
            entry.duration_s = request.answered_s - sent_s
        entry.time_s = floor_s if sent_s is None else sent_s
        if request.earlier:
            earlier = entries[request.earlier]
            entry.after = (earlier,)
            if sent_s is None:
                entry.pause_s = request.drawn_pause_s
                entry.time_s = max(floor_s, _answered_s(earlier) + entry.pause_s)
            else:
                entry.pause_s = max(0.0, sent_s - _answered_s(earlier))
                entry.time_s = max(sent_s, earlier.time_s)
        if recording.is_log:  # whose lines are in the order in which they came
            floor_s = entry.time_s


def built_in(options: ReaderOptions) -> Trace:
    encoder = encoder_for(options.tokenizer)
    entries = []
    rng = Random(f"{options.seed} replies")
    scripts = agents.generate(_CONVERSATIONS, _TURNS, options.seed, _SYSTEM_WORDS)
    for number, script in enumerate(scripts):
        entries += _ScriptPlayer(encoder, rng, number, options.progress).entries(script)
    notes = (*encoder.notes, f"The conversations have no times: {_DRAWN}.")
    return Trace("built-in", 1, by_time(entries), notes, concurrency=_CONCURRENCY)


@dataclass(frozen=True)
class _ScriptPlayer:
    """Plays one built-in conversation as `warmturn bench` would, starting at time 0."""

    encoder: MessageEncoder
    rng: Random  # makes up the replies
    conversation: int
    progress: Callable[[int], None]

    def entries(self, script: ConversationScript) -> list[TraceEntry]:
        entries = by_time(self._play(script, [], ()))
        share_prefixes(entries)
        return entries

    def _play(
        self,
        script: ConversationScript,
        history: list[dialogue.Message],
        after: tuple[TraceEntry, ...],
    ) -> Iterator[TraceEntry]:
        for turn, following in zip_longest(script.turns, script.turns[1:]):
            forks = [list(self._play(fork, history, after)) for fork in turn.forks]
            yield from (entry for fork in forks for entry in fork)
            after += tuple(fork[-1] for fork in forks)

            kept = history[: len(history) - turn.dropped]
            history = kept + [read_message(m, i) for i, m in enumerate(turn.added, len(kept))]
            prompt, boundaries = self.encoder.prompt(dialogue.Dialogue(tuple(history)))
            reply, ending = agents.made_up_reply(self.rng, following)
            history.append(read_message(reply, len(history)))
            ids = np.concatenate([prompt, self.encoder.reply(history[-1])])

            pause_s = turn.pause_s if after else 0.0
            entry = TraceEntry(
                max(map(_answered_s, after), default=0.0) + pause_s,
                ids,
                len(prompt),
                len(prompt),
                len(ids) - len(prompt),
                conversation=self.conversation,
                ending=ending,
                boundaries=boundaries,
                after=after,
                pause_s=pause_s,
            )
            self.progress(1)
            yield entry
            after = (entry,)


def _answered_s(entry: TraceEntry) -> float:
    return entry.time_s + (entry.duration_s or entry.output_tokens / _REPLY_TOKENS_PER_S)
