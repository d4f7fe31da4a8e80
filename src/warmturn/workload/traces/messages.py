"""Conversations as text, recorded or built in. They hold no times, so the seed draws pauses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from random import Random

import numpy as np

from warmturn import dialogue
from warmturn.cache.ending import Ending
from warmturn.workload import agents, recorded
from warmturn.workload.conversation import Conversation, Message, Turn
from warmturn.workload.trace import Entry, Trace
from warmturn.workload.traces.ids import share_prefixes
from warmturn.workload.traces.reader import Options, Record
from warmturn.workload.traces.timeline import by_time
from warmturn.workload.traces.tokens import Encoder, encoder_for, read_message, read_tool

CONCURRENCY = 32
_CONVERSATIONS, _TURNS, _SYSTEM_WORDS = 200, 24, 2000  # of the built-in workload
_REPLY_TOKENS_PER_S = 50

# Is given the number of messages in the prompt, and the turn that follows it.
_Answer = Callable[[int, Turn | None], tuple[Message | None, Ending]]


def read(records: Iterable[Record], options: Options) -> Trace:
    encoder, entries = encoder_for(options.tokenizer), []
    # By name, so that an archive gives what its folder would.
    for number, record in enumerate(sorted(records, key=lambda record: record.file)):
        with record.blamed():
            messages, tools = recorded.parse(record.value)
            script = Conversation(recorded.turns_of(messages, options.seed, number), tools)
            answer = partial(_recorded_reply, messages)
            entries += _Player(encoder, answer, number, options.progress).entries(script)
    return _trace("OpenAI messages", entries, encoder)


def built_in(options: Options) -> Trace:
    encoder, entries = encoder_for(options.tokenizer), []
    rng = Random(f"{options.seed} replies")

    def answer(_: int, following: Turn | None) -> tuple[Message, Ending]:
        return agents.made_up_reply(rng, following)

    scripts = agents.generate(_CONVERSATIONS, _TURNS, options.seed, _SYSTEM_WORDS)
    for number, script in enumerate(scripts):
        entries += _Player(encoder, answer, number, options.progress).entries(script)
    return _trace("built-in", entries, encoder)


def _trace(name: str, entries: list[Entry], encoder: Encoder) -> Trace:
    timing = (
        "The conversations have no times: pauses are drawn from the seed, and replies come at "
        f"{_REPLY_TOKENS_PER_S} tokens a second."
    )
    return Trace(name, 1, by_time(entries), (*encoder.notes, timing))


def _recorded_reply(
    messages: list[Message], index: int, _: Turn | None
) -> tuple[Message | None, Ending]:
    if index == len(messages):
        return None, Ending()
    reply = read_message(messages[index], index)
    return messages[index], Ending("tool" if reply.calls else "stop", bool(reply.content.strip()))


@dataclass(frozen=True)
class _Player:
    """Plays one conversation as `warmturn bench` would, starting at time 0."""

    encoder: Encoder
    answer: _Answer
    conversation: int
    progress: Callable[[int], None]

    def entries(self, script: Conversation) -> list[Entry]:
        entries = by_time(self._play(script, [], ()))
        share_prefixes(entries)
        return entries

    def _play(
        self, script: Conversation, history: list[dialogue.Message], after: tuple[Entry, ...]
    ) -> Iterator[Entry]:
        tools = tuple(map(read_tool, script.tools))
        for turn, following in zip_longest(script.turns, script.turns[1:]):
            forks = [list(self._play(fork, history, after)) for fork in turn.forks]
            yield from (entry for fork in forks for entry in fork)
            after += tuple(fork[-1] for fork in forks)

            kept = history[: len(history) - turn.dropped]
            history = kept + [read_message(m, i) for i, m in enumerate(turn.added, len(kept))]
            prompt, boundaries = self.encoder.prompt(dialogue.Dialogue(tuple(history), tools))
            ids = prompt
            reply, ending = self.answer(len(history), following)
            if reply:
                history.append(read_message(reply, len(history)))
                ids = np.concatenate([prompt, self.encoder.reply(history[-1])])

            pause_s = turn.pause_s if after else 0.0
            entry = Entry(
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


def _answered_s(entry: Entry) -> float:
    return entry.time_s + entry.output_tokens / _REPLY_TOKENS_PER_S
