"""Sends commands to the nodes of a Redis Cluster, for `remote/redis.py`.

redis-py's own cluster client sends the commands of a failed pipeline again one by one, so a node
that hangs could cost a time-out for each record. Here the first fault ends the call.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, ClusterCrossSlotError, ClusterDownError, MovedError

Node = tuple[str, int]
Command = tuple[Any, ...]  # Its name, its one key, and any other arguments.

_MOST_REDIRECTS = 4
_NODES_ASKED = 3  # for the map of slots, in one call
# Newer releases of redis-py turn the first word of these errors into a class.
_CODES = {
    MovedError: "MOVED",
    AskError: "ASK",
    ClusterCrossSlotError: "CROSSSLOT",
    ClusterDownError: "CLUSTERDOWN",
}


def is_from_cluster(error: redis.ResponseError) -> bool:
    """Whether only a node of a cluster gives this error."""
    return _code(error) in _CODES.values()


class Cluster:
    """The nodes of a cluster, and which of them serves each slot."""

    def __init__(self, seed: Node, make_client: Callable[[Node], Any]):
        self._seed = seed
        self._client = cache(make_client)
        self._nodes = deque([seed])  # Any of them can tell the map, so the seed may die.
        self._owners: list[Node] | None = None  # by slot; None after a fault

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """Returns the reply to each command. Each node gets its share in one pipeline."""
        try:
            return self._run(commands)
        except (redis.ConnectionError, redis.TimeoutError):
            self._owners = None
            raise

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        replies: list[Any] = [None] * len(commands)
        owners = self._owners or self._read_map()
        # For each command that has no reply yet: its node, and whether that must be told ASKING.
        routes = {i: (owners[key_slot(each[1].encode())], False) for i, each in enumerate(commands)}
        for _ in range(1 + _MOST_REDIRECTS):
            shares = defaultdict(list)
            for index, route in routes.items():
                shares[route].append(index)
            routes = {}
            for (node, asks), share in shares.items():
                answers = self._send(node, asks, [commands[index] for index in share])
                for index, answer in zip(share, answers, strict=True):
                    if isinstance(answer, redis.ResponseError):
                        routes[index] = self._redirect(answer, node)
                    else:
                        replies[index] = answer
            if not routes:
                return replies
        raise redis.ConnectionError("the cluster's nodes disagree about a slot")

    def _send(self, node: Node, asks: bool, commands: Sequence[Command]) -> list[Any]:
        pipeline = self._client(node).pipeline(transaction=False)
        for command in commands:
            if asks:
                pipeline.execute_command("ASKING")
            pipeline.execute_command(*command)
        answers: list[Any] = pipeline.execute(raise_on_error=False)
        return answers[1::2] if asks else answers

    def _redirect(self, error: redis.ResponseError, sender: Node) -> tuple[Node, bool]:
        """Raises the error, unless it names the node to try instead."""
        code = _code(error)
        if code == "CLUSTERDOWN":
            raise redis.ConnectionError(str(error))
        if code not in ("MOVED", "ASK"):
            raise error
        if code == "MOVED":  # Slots seldom move alone.
            self._owners = None
        host, _, port = str(error).split()[-1].rpartition(":")
        return (host or sender[0], int(port)), code == "ASK"

    def _read_map(self) -> list[Node]:
        """Every history spans all the nodes, so it fails unless each of them answers."""
        sender, ranges = self._ask_for_slots()
        owners: list[Node] = []
        nodes = {sender: None, self._seed: None}
        for first, last, *servers in sorted(ranges, key=lambda each: each[0]):
            primary, *replicas = ((h.decode() if h else sender[0], p) for h, p, *_ in servers)
            nodes |= dict.fromkeys([primary, *replicas])
            owners += [primary] * (last + 1 - first)
        self._nodes = deque(nodes)
        if len(owners) != REDIS_CLUSTER_HASH_SLOTS:
            self._nodes.rotate(-1)
            raise redis.ConnectionError("some of the cluster's slots have no node")
        for node in set(owners):
            self._client(node).ping()
        self._owners = owners
        return owners

    def _ask_for_slots(self) -> tuple[Node, list[Any]]:
        for node in list(self._nodes)[:_NODES_ASKED]:
            try:
                return node, self._client(node).execute_command("CLUSTER", "SLOTS")
            except (redis.ConnectionError, redis.TimeoutError) as error:
                cause = str(error)
                self._nodes.rotate(-1)
        raise redis.ConnectionError(cause)


def _code(error: redis.ResponseError) -> str:
    return _CODES.get(type(error)) or str(error).partition(" ")[0]
