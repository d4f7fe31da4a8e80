"""The observer behind `/explain`, `/metrics` and `/dashboard`."""

from warmturn.observe.journal import Journal
from warmturn.observe.metrics import Metrics
from warmturn.observe.turn import TurnRecord


class Monitor:
    """Passes each turn to the journal and the metrics. One thread may write while others read."""

    def __init__(self, model_name: str):
        self.model_name = model_name
        self.journal = Journal()
        self.metrics = Metrics(model_name)

    def record(self, turn: TurnRecord) -> None:
        self.journal.add(turn)
        self.metrics.record(turn)

    def token_gap(self, gap_s: float) -> None:
        self.metrics.token_gap(gap_s)
