"""Random trees of turns, forks, edits and cancels, checked against lone cold runs."""

from tests.support.models import VOCAB
from tests.support.rig import Ticket
from warmturn.cache.checkpoint import Rank
from warmturn.request import Prompt

LONGEST = 400


def random_options(random, geometry):
    return {
        "device_cache": int(geometry.request_bytes(LONGEST) * random.choice([1, 1.5, 2.5, 12])),
        "threads": random.choice([1, 2, 3]),
        "max_num_batched_tokens": random.choice([5, 31, 64, 512]),
        "max_num_seqs": random.choice([2, 8]),
        "prefill_decode_interval": random.choice([0, 3]),
        "policy": random.choice(["adaptive", "adaptive", "lru", "lru-interval"]),
    }


def grow_tree(
    rig, random, requests=14, new_tokens=(1, 6, 37, 130), replies=(1, 4, 45), longest=LONGEST
):
    """Returns each request's ticket, with the options that it was sent with."""
    sent = []
    for _ in range(requests):
        parent = random.choice(sent)[0] if sent else Ticket([])
        fresh = [random.randrange(3, VOCAB) for _ in range(random.choice(new_tokens))]
        history, cut = parent.history, random.randint(0, len(parent.history))
        turn, fork = history + fresh, history[:cut] + fresh
        edit, regenerate = history[:cut] + fresh[:1] + history[cut + 1 :], parent.prompt or fresh
        ids = random.choice([turn, turn, fork, edit, regenerate, fresh])[
            : longest - max(replies) - 5
        ]
        options = {
            "max_tokens": random.choice(replies),
            "temperature": random.choice([0, 1]),
            "seed": random.randint(0, 2),
        }
        boundaries = {random.randint(1, len(ids)): Rank.MESSAGE}
        sent.append((rig.submit(Prompt(ids, boundaries), **options), options))
        rig.step(random.choice([0, 1, 3, 20, 100]))
        if random.random() < 0.2:
            rig.engine.cancel(random.choice(sent[-3:])[0].job)
    rig.drain()
    return sent


def assert_same_as_cold(sent, cold, exact=True):
    for ticket, options in sent:
        assert ticket.error is None
        if not ticket.reply:
            continue
        if exact:
            alone = cold.run(ticket.prompt, **options | {"max_tokens": len(ticket.reply)})
            assert ticket.output.scores == alone.output.scores
        else:
            alone = cold.run(ticket.history, max_tokens=0, score_prompt=True)
            expected = alone.output.prompt_scores[len(ticket.prompt) - 1 :]
            pairs = zip(ticket.output.scores, expected, strict=True)
            assert max(abs(a.logprob - b.logprob) for a, b in pairs) < 1e-3
