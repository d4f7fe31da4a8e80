"""The observer behind `/explain`, `/metrics` and `/dashboard`."""

from collections.abc import Mapping
from typing import Any

from warmturn.observe.journal import Journal
from warmturn.observe.metrics import Metrics, Scrape
from warmturn.observe.process_metrics import ProcessMetrics
from warmturn.observe.turn import TurnRecord


class Monitor:
    """Passes each turn to the journal and the metrics. One thread may write while others read."""

    def __init__(self, model_name: str):
        self.model_name = model_name
        self.journal = Journal()
        self.metrics = Metrics()
        self.process_metrics = ProcessMetrics()

    def record(self, turn: TurnRecord) -> None:
        self.journal.add(turn)
        self.metrics.record(turn)

    def token_gap(self, gap_s: float) -> None:
        self.metrics.token_gap(gap_s)

    def render_metrics(self, status: Mapping[str, Any]) -> bytes:
        """The body of a server's `/metrics`. `status` is what `GET /cache` returns."""
        scrape = Scrape()
        scrape.add(self.model_name, self.metrics.collect(status))
        scrape.add(self.model_name, self.process_metrics.collect(self.model_name))
        return scrape.render()
