"""Takes the connector's metrics to vLLM's `/metrics`."""

from functools import cache
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)


class ConnectorStats(KVConnectorStats):
    """A list of `MetricChange`s, in the form in which vLLM carries it between its processes."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def aggregate(self, other: Self) -> "ConnectorStats":
        return ConnectorStats(
            {"changes": [*self.data.get("changes", ()), *other.data.get("changes", ())]}
        )

    def reduce(self) -> dict[str, int]:
        """Sums the tokens, for vLLM's periodic line in the log."""
        tokens: dict[str, int] = {}
        for _, name, _, labels, rise in self.data.get("changes", ()):
            if rise and name in ("warmturn:reused_tokens", "warmturn:computed_tokens"):
                key = f"tokens_from_{labels['tier']}" if "tier" in labels else labels["cause"]
                tokens[key] = tokens.get(key, 0) + int(rise)
        return tokens

    def is_empty(self) -> bool:
        return not self.data.get("changes")


class ConnectorPromMetrics(KVConnectorPromMetrics):
    """Applies `MetricChange`s to the Prometheus metrics of one of vLLM's API servers."""

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for kind, name, meaning, labels, value in transfer_stats_data.get("changes", ()):
            maker = self._counter_cls if kind == "counter" else self._gauge_cls
            metric = _metric(maker, kind, name, meaning, (*self._labelnames, *labels))
            series = metric.labels(*self.per_engine_labelvalues[engine_idx], *labels.values())
            (series.inc if kind == "counter" else series.set)(value)


@cache  # a name can be registered only once in a process, and vLLM may make several loggers
def _metric(maker: Any, kind: str, name: str, meaning: str, labels: tuple[str, ...]) -> Any:
    options = {"multiprocess_mode": "mostrecent"} if kind == "gauge" else {}
    return maker(name=name, documentation=meaning, labelnames=labels, **options)
