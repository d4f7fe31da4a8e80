"""vLLM's events, from a mock of its publisher. test_in_vllm.py has the real one."""

import asyncio

import msgspec
import numpy as np
import pytest
import zmq
import zmq.asyncio

from tests.router.talking import lone_replica
from warmturn.cache.keys import TokenKeys
from warmturn.router.replica import InFlightRequest
from warmturn.router.vllm_events import BlockTranslator, follow


def stored(start, end, size, first=0, only=None, group=0, kind="full_attention", **more):
    """Of the tokens that count up from `first`. A block's hash is its last token."""
    names = [first + at for at in only or range(start + size, end + 1, size)]
    event = {"type": "BlockStored", "block_hashes": names, "block_size": size, "medium": "GPU"}
    event |= {"parent_block_hash": first + start if start else None, "group_idx": group}
    return (
        event
        | {"token_ids": list(range(first + start, first + end)), "kv_cache_spec_kind": kind}
        | more
    )


def removed(name, group=0):
    return {"type": "BlockRemoved", "block_hashes": [name], "medium": "GPU", "group_idx": group}


def resume(replica, first=0, salt=None):
    return replica.bid(
        TokenKeys(np.arange(first, first + 2000, dtype=np.int32), salt), None, 0
    ).resume


@pytest.mark.parametrize("size", [16, 32, 48, 528])
def test_blocks_of_any_size_come_and_go(size):
    blocks = BlockTranslator(replica := lone_replica())
    blocks.apply(
        [stored(0, size, size), stored(size, 3 * size, size), stored(2 * size, 3 * size, size)]
    )
    for expected in (3, 3, 2):  # vLLM had two copies of the last
        assert resume(replica) == expected * size
        blocks.apply([removed(3 * size)])
    blocks.apply([{"type": "AllBlocksCleared"}])
    assert resume(replica) == 0


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_prompt_without_events_is_guessed_at_unless_a_reset_has_followed(is_reset):
    blocks = BlockTranslator(replica := lone_replica())
    replica.source, in_flight = (
        "zmq",
        InFlightRequest(TokenKeys(np.arange(64, dtype=np.int32), None), 64, 64, 0, 0),
    )
    replica.begin(in_flight)
    replica.end(in_flight, True, 1)
    blocks.apply([{"type": "AllBlocksCleared"}] * is_reset)
    replica.catch_up(2)
    assert resume(replica) == (0 if is_reset else 64)


def test_every_recurrent_group_is_needed():
    blocks = BlockTranslator(replica := lone_replica())
    states = [stored(0, 480, 48, only=[240, 432], group=group, kind="mamba") for group in (0, 1)]
    blocks.apply([*states, stored(0, 480, 48, group=2)])
    assert resume(replica) == 432
    blocks.apply([removed(432, group=1)])
    assert resume(replica) == 240


def test_window_and_salt():
    blocks, salted = BlockTranslator(replica := lone_replica()), {"extra_keys": [["tenant"], None]}
    window = {"kind": "sliding_window", "kv_cache_spec_sliding_window": 65, "group": 1}
    blocks.apply([stored(0, 320, 32, **salted), stored(0, 320, 32, only=[96, 128, 320], **window)])
    assert (resume(replica), resume(replica, salt="tenant")) == (0, 128)


def test_gap_is_replayed_and_a_restart_empties_the_index():
    async def run():
        context, batches = zmq.asyncio.Context.instance(), []
        with context.socket(zmq.XPUB) as live, context.socket(zmq.ROUTER) as replays:
            ports = [each.bind_to_random_port("tcp://127.0.0.1") for each in (live, replays)]
            replica = lone_replica("http://127.0.0.1?events={}&replay={}".format(*ports))

            async def publish(first, is_lost=False):
                payload = msgspec.msgpack.encode([0.0, [stored(0, 64, 32, first)], 0])
                batches.append([b"", len(batches).to_bytes(8, "big"), payload])
                if not is_lost:
                    await live.send_multipart(batches[-1])

            async def replay():
                client, _, start = await replays.recv_multipart()
                for frames in (*batches[int.from_bytes(start) :], [b"", b"\xff" * 8, b""]):
                    await replays.send_multipart([client, b"", *frames])

            async def known(*expected):
                while [bool(resume(replica, 1000 * n)) for n in range(4)] != list(expected):
                    await asyncio.sleep(0.01)

            await publish(0, is_lost=True)
            following = asyncio.create_task(follow(replica))
            await replay()
            await live.recv()  # its subscription
            await publish(1000, is_lost=True)
            await publish(2000)
            await replay()
            await known(True, True, True, False)
            batches.clear()
            await publish(3000)
            await known(False, False, False, True)
            following.cancel()

    asyncio.run(asyncio.wait_for(run(), 60))
