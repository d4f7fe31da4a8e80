"""The connector's metrics, summed over ranks."""

from collections.abc import Iterator, Sequence
from typing import Any

from warmturn.cache.report import Report
from warmturn.integrations.vllm.messages import WorkerStatus
from warmturn.observe.metrics import MetricFamily, of_reuse, of_tiers
from warmturn.observe.tally import Tally

MetricChange = tuple[str, str, str, dict[str, str], float]
"""A metric's kind, name, meaning and labels; and a gauge's value or a counter's rise."""


class MetricsCollector:
    """Sums the requests' cache reports and the ranks' statuses into metrics."""

    def __init__(self, ranks: int):
        self._ranks = ranks
        self._tally = Tally()
        self._has_news = False
        self._statuses: dict[int, WorkerStatus] = {}
        self._reported: dict[tuple[str, ...], float] = {}

    def add(self, report: Report) -> None:
        self._tally.add_report(report)
        self._has_news = True

    def update_status(self, rank: int, status: WorkerStatus) -> None:
        self._statuses[rank] = status
        self._has_news = True

    def is_settled(self, commands: int) -> bool:
        """Whether every rank has taken that many commands, and has nothing left to write."""
        done = [s for s in self._statuses.values() if s.commands == commands and not s.pending]
        return len(done) == self._ranks

    def changes(self) -> list[MetricChange]:
        """The changes since the last call. vLLM hands them to any one of its API servers, so a
        counter is sent as its rise and not as its total."""
        if not (self._has_news and self._statuses):
            return []
        self._has_news = False
        changes = list[MetricChange]()
        for family in self._families():
            for labels, value in family.samples:
                if (last := self._reported.get(key := (family.name, *labels.values()))) != value:
                    self._reported[key] = value
                    rise = value - (last or 0) if family.kind == "counter" else value
                    changes.append((family.kind, family.name, family.meaning, labels, float(rise)))
        return changes

    def _families(self) -> Iterator[MetricFamily]:
        statuses = list(self._statuses.values())
        tiers = _total([s.tiers for s in statuses])
        pending = sum(s.pending for s in statuses)
        yield from of_reuse(self._tally, ["device", *tiers])
        yield from of_tiers(tiers)
        yield MetricFamily(
            "gauge", "warmturn:pending_stores", "Records yet to write.", [({}, pending)]
        )


def _total(values: Sequence[Any]) -> Any:
    """Sums the ranks' statuses. Text, such as a tier's last fault, is no metric."""
    if isinstance(values[0], dict):
        return {key: _total([each[key] for each in values]) for key in values[0]}
    if any(isinstance(each, str) for each in values):
        return None
    return all(values) if isinstance(values[0], bool) else sum(filter(None, values))
