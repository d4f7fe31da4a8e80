"""Works out the requests that records of messages stand for.

In a file of conversations, each answered message ends a request. In a log, each record is one
request, and repeats the history of the one that it goes on from.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice
from pathlib import Path
from random import Random
from typing import Literal

from warmturn.dialogue import SYSTEM_ROLES
from warmturn.errors import SetupError
from warmturn.workload import jsonfile
from warmturn.workload.conversation import (
    MAX_IDLE_S,
    TOOL_PAUSE_S,
    USER_PAUSE_S,
    ConversationScript,
    Message,
    ScriptedTurn,
    draw_pause,
)
from warmturn.workload.jsonfile import Record
from warmturn.workload.transcript import Transcript, TranscriptReader

log = logging.getLogger(__name__)

ReadAs = Literal["auto", "conversations", "requests"]


@dataclass(eq=False, slots=True)
class RecordedRequest:
    """One prompt that was sent: the first `length` messages of a transcript."""

    transcript: Transcript
    length: int
    reply: Message | None
    sent_s: float | None  # as recorded
    answered_s: float | None
    earlier: "RecordedRequest | None" = field(default=None, repr=False)  # that it goes on from
    conversation: int = 0
    drawn_pause_s: float = 0.0  # stands in for a time that was not recorded

    @property
    def prompt(self) -> list[Message]:
        return self.transcript.messages[: self.length]


@dataclass(frozen=True)
class RecordedTrace:
    """The requests of a trace, each after the one that it goes on from."""

    requests: list[RecordedRequest]
    is_log: bool
    notes: list[str]  # on how it was read

    def conversations(self) -> list[list[RecordedRequest]]:
        found: dict[int, list[RecordedRequest]] = defaultdict(list)
        for request in self.requests:
            found[request.conversation].append(request)
        return list(found.values())


def read(
    path: Path, conversations: int | None, turns: int | None, seed: int, read_as: ReadAs = "auto"
) -> list[ConversationScript]:
    """Reads the first turns of the first conversations, for `warmturn bench`.

    The recorded reply replaces the server's in the history, so every server gets the same prompts.
    """

    def warn(place: str) -> None:
        log.warning("%s was cut short, and is passed over", place)

    with jsonfile.in_memory(path):
        recording = read_recording(jsonfile.read_records(path, warn), seed, read_as, conversations)
    if not recording.requests:
        raise SetupError(f"{path} holds no conversations")
    return [
        ConversationScript(tuple(islice(_turns(each), turns)))
        for each in recording.conversations()[:conversations]
    ]


def read_recording(
    records: Iterable[Record], seed: int, read_as: ReadAs, enough: int | None = None
) -> RecordedTrace:
    """Reads records as requests. It stops at `enough` conversations, unless it may be reading a
    log, in which they are mixed."""
    reader = TranscriptReader()
    transcripts = []
    passed_over = 0
    for record in records:
        if not (transcript := reader.read(record)):
            passed_over += 1
            continue
        transcripts.append(transcript)
        if len(transcripts) == enough and _is_log(transcripts, read_as) is False:
            break
    # By name, so that an archive gives what its folder would.
    transcripts.sort(key=lambda each: each.source.file)
    is_log = bool(_is_log(transcripts, read_as))
    requests = (
        _requests_in_log(transcripts) if is_log else list(_requests_in_conversations(transcripts))
    )
    recording = RecordedTrace(requests, is_log, [])
    for number, conversation in enumerate(recording.conversations()):
        rng = Random(f"{seed} {number}")
        for request in conversation:
            role = request.transcript.messages[request.length - 1]["role"]
            median_s = TOOL_PAUSE_S if role in ("tool", "function") else USER_PAUSE_S
            request.drawn_pause_s = draw_pause(rng, median_s)

    if read_as == "auto" and any(each.is_request is None for each in transcripts):
        kind, other = ("one request", "conversations") if is_log else ("a conversation", "requests")
        recording.notes.append(f"Each record is read as {kind}; --read-as {other} changes that.")
    if passed_over:
        recording.notes.append(f"Records that ask for no reply are passed over: {passed_over:,}.")
    if count := reader.media_messages:
        recording.notes.append(f"Images and files are not counted; {count:,} messages have some.")
    if (count := len({each.model for each in transcripts} - {None})) > 1:
        recording.notes.append(f"Requests to {count:,} models are all planned for the one model.")
    return recording


def _is_log(transcripts: list[Transcript], read_as: ReadAs) -> bool | None:
    """Whether each record is one request. None if both readings give the same requests."""
    if read_as != "auto":
        return read_as == "requests"
    if told := {each.is_request for each in transcripts} - {None}:
        return True in told
    if not (long := [each for each in transcripts if len(each.ends) > 1]):
        return None
    # In a log, the history of a record is most often another record.
    wholes = {_spoken(each.messages) for each in transcripts}
    wholes |= {_spoken(each.messages[: each.ends[-1]]) for each in transcripts}  # less any reply
    tails = {_tail(each.messages, len(each.messages)) for each in transcripts}

    def goes_on(transcript: Transcript) -> bool:
        messages = transcript.messages
        end = transcript.ends[-2]
        own_tail = _tail(messages, len(messages))
        return any(
            _spoken(messages[:at]) in wholes or own_tail != _tail(messages, at) in tails
            for at in (end, end + 1)  # a logger may have added the reply
        )

    is_each_a_body = all(each.has_options and each.ends[-1] == len(each.messages) for each in long)
    return is_each_a_body or 2 * sum(map(goes_on, long)) >= len(long)


def _spoken(messages: list[Message]) -> int:
    """A hash of the messages but for the system's, which may change with every request."""
    return hash(tuple(id(each) for each in messages if each["role"] not in SYSTEM_ROLES))


def _tail(messages: list[Message], end: int) -> int:
    """A hash of the last two messages, which stay when a client rewrites older history."""
    return _spoken(messages[max(0, end - 2) : end])


def _requests_in_conversations(transcripts: list[Transcript]) -> Iterator[RecordedRequest]:
    for number, transcript in enumerate(transcripts):
        earlier = None
        times_s = transcript.times_s
        for end in transcript.ends:
            start_s = None if earlier else transcript.sent_s
            sent_s = times_s.get(end - 1, times_s.get(end, start_s))
            reply = _reply_at(transcript, end)
            earlier = RecordedRequest(
                transcript, end, reply, sent_s, times_s.get(end), earlier, number
            )
            yield earlier


def _requests_in_log(transcripts: list[Transcript]) -> list[RecordedRequest]:
    requests = []
    for transcript in transcripts:
        end = transcript.ends[-1]
        sent_s = transcript.times_s.get(end - 1) if transcript.sent_s is None else transcript.sent_s
        reply = _reply_at(transcript, end)
        requests.append(RecordedRequest(transcript, end, reply, sent_s, transcript.answered_s))
    if all(each.sent_s is not None for each in requests):
        requests.sort(key=lambda each: (each.sent_s, each.length))
    _link(requests)
    return requests


def _reply_at(transcript: Transcript, end: int) -> Message | None:
    return transcript.messages[end] if end < len(transcript.messages) else transcript.reply


def _link(requests: list[RecordedRequest]) -> None:
    """Finds the request that each goes on from, and from that its conversation and its reply."""
    by_key: dict[int, list[RecordedRequest]] = defaultdict(list)
    continued: set[RecordedRequest] = set()
    conversations = 0
    for request in requests:
        messages = request.transcript.messages
        ends = request.transcript.ends
        prefixes = list(accumulate(map(id, messages), lambda *pair: hash(pair), initial=0))
        keys = [(prefixes[end], end) for end in reversed(ends[:-1])]
        keys[1:1] = [(_tail(messages, end), end) for _, end in keys[:1]]
        if found := next(((by_key[key], end) for key, end in keys if key in by_key), None):
            candidates, end = found
            # Of requests that were alike, take the last that nothing has gone on from.
            while len(candidates) > 1 and candidates[-1] in continued:
                candidates.pop()
            earlier = candidates[-1]
            request.earlier = earlier
            request.conversation = earlier.conversation
            earlier.reply = earlier.reply or messages[end]
            continued.add(earlier)
        else:
            request.conversation = conversations
            conversations += 1
        for key in (prefixes[request.length], _tail(messages, request.length)):
            by_key[key].append(request)


def _turns(conversation: list[RecordedRequest]) -> Iterator[ScriptedTurn]:
    """Yields its requests as consecutive turns, even where a log has them branch."""
    before: RecordedRequest | None = None
    for request in conversation:
        prompt = request.prompt
        history = [*before.prompt, None] if before else []
        pairs = enumerate(zip(prompt, history, strict=False))
        kept = next((at for at, (a, b) in pairs if a is not b), min(len(prompt), len(history)))
        pause_s = request.drawn_pause_s
        if before and before.sent_s is not None and request.sent_s is not None:
            pause_s = min(max(0, request.sent_s - (before.answered_s or before.sent_s)), MAX_IDLE_S)
        tools = request.transcript.tools
        yield ScriptedTurn(tuple(prompt[kept:]), pause_s, len(history) - kept, tools=tools)
        before = request
