"""One run: a trial request, the timed load, and then the ideal."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from warmturn.bench.client import Target, connect
from warmturn.bench.ideal import work_out
from warmturn.bench.load import LoadGenerator
from warmturn.bench.summary import Summary, summarise
from warmturn.workload.conversation import ConversationScript, count_turns


async def run(
    target: Target,
    conversations: Sequence[ConversationScript],
    concurrency: int,
    pause_scale: float,
    on_turn: Callable[[LoadGenerator], None],
) -> Summary:
    async with connect(target) as client:
        trial = await client.warm_up()
        before = await client.counters()
        load = LoadGenerator(client, pause_scale, on_turn)
        on_turn(load)
        start = time.perf_counter()
        await load.run(conversations, concurrency)
        duration_s = time.perf_counter() - start
        after = await client.counters()
        # The trial is not counted, but it did leave the template's first tokens in the cache.
        if ideal := await work_out([trial, *load.completed], client):
            ideal = replace(ideal, reused=ideal.reused[1:])
    work = {
        name: count - before[name]
        for name, count in after.items()
        if isinstance(count, int) and name in before
    }
    return summarise(client.model, load, count_turns(*conversations), duration_s, ideal, work)
