"""The router's `/cache` and `/metrics`, which sum up its replicas."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from warmturn.observe.metrics import Scrape, of_replica
from warmturn.router.replica import Replica
from warmturn.router.router import RequestRouter


def status_of(router: RequestRouter) -> dict[str, Any]:
    """The body of `/cache`, in the shape of a server's. `models` has the same for each model."""
    model_of = {each: router.reported_model(each) for each in router.replicas}
    models = [
        model.status() | {"tiers": _tiers(r for r in model_of if model_of[r] is model)}
        for model in router.models.served
    ]
    counters = Counter[str]()
    for model in router.models:
        counters.update(model.status()["counters"])
    return {
        "tiers": _tiers(model_of),
        "running": router.running,
        "waiting": 0,
        "counters": counters,
        "models": models,
        "replicas": [each.describe() | {"model": m and m.name} for each, m in model_of.items()],
    }


def render_metrics(router: RequestRouter, status: dict[str, Any]) -> bytes:
    """The body of `/metrics`. With several models, a series of none has an empty name."""
    scrape = Scrape()
    served = router.models.served
    for model, own in zip(served, status["models"], strict=True):
        scrape.add(model.name, model.metrics.collect(own))
    common = served[0].name if len(served) == 1 else ""
    for replica in status["replicas"]:
        scrape.add(replica["model"] or common, (each.to_metric() for each in of_replica(replica)))
    scrape.add(common, router.process_metrics.collect(common))
    return scrape.render()


def _tiers(replicas: Iterable[Replica]) -> dict[str, dict[str, Any]]:
    """Sums the tiers of the replicas that are up."""
    tiers: dict[str, dict[str, Any]] = {}
    for replica in replicas:
        for name, tier in replica.tiers.items():
            if replica.is_up and "capacity_bytes" in tier:
                total = tiers.setdefault(name, {"used_bytes_by_class": Counter()})
                total["used_bytes_by_class"].update(tier["used_bytes_by_class"])
                for key in ("capacity_bytes", "used_bytes", "pinned_bytes"):
                    total[key] = total.get(key, 0) + tier[key]
    return tiers
