"""Finds out which of a Ray cluster's nodes can run the router, and which a replica."""

import logging
from pathlib import Path
from typing import Any

import ray

from warmturn.errors import SetupError

log = logging.getLogger(__name__)

HEAD = "node:__internal_head__"  # Only the head node has this resource.
_NODE_ID = "ray.io/node-id"
_ANSWER_S = 60


def head_address() -> str:
    return str(next(each for each in _nodes() if HEAD in each["Resources"])["NodeManagerAddress"])


def nodes_with(path: str, cpus: float, gpus: float) -> dict[str, str]:
    """A label selector that leaves out the nodes which lack the path. Ray would otherwise start a
    replica there again and again. A node that is added later is taken to have it."""
    fitting = [
        each
        for each in _nodes()
        if each["Resources"].get("CPU", 0) >= cpus and each["Resources"].get("GPU", 0) >= gpus
    ]
    exists = ray.remote(lambda: Path(path).expanduser().exists())
    asked = {
        exists.options(num_cpus=0, label_selector={_NODE_ID: each["NodeID"]}).remote(): each
        for each in fitting
    }
    answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_S)
    if not (lacking := [asked[each] for each in answered if not ray.get(each)]):
        return {}
    addresses = ", ".join(sorted(each["NodeManagerAddress"] for each in lacking))
    if len(lacking) == len(fitting):
        raise SetupError(f"{path} is on none of the nodes that could run a replica: {addresses}")
    log.warning("No replica will run on %s, where there is no %s", addresses, path)
    return {_NODE_ID: f"!in({','.join(each['NodeID'] for each in lacking)})"}


def _nodes() -> list[dict[str, Any]]:
    return [each for each in ray.nodes() if each["Alive"]]
