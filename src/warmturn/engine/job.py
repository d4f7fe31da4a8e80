"""A request in flight, and the record that it leaves."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from warmturn.cache.report import Report
from warmturn.engine.choice import AcceptedRequest, Choice
from warmturn.engine.conversations import Arrival
from warmturn.errors import RequestError
from warmturn.observe.turn import Outcome, TurnRecord
from warmturn.request import Output

Listener = Callable[[Output | RequestError], None]


@dataclass(eq=False)
class Job:
    """A request inside the engine. Its listener hears each output, or else one error that ends
    it."""

    accepted: AcceptedRequest
    listener: Listener
    arrived_s: float = 0.0  # This and the next two are by the engine's clock.
    started_s: float | None = None
    first_token_s: float | None = None
    report: Report | None = None  # It is set once any choice has started.
    found_tokens: int = 0  # On a decoder, the device had this many before the prefill worker ran.
    choices: list[Choice] = field(default_factory=list)
    arrival: Arrival = field(init=False)

    @property
    def output_tokens(self) -> int:
        return sum(choice.sequence.length - len(self.accepted.prompt) for choice in self.choices)

    def turn(self, outcome: Outcome, now_s: float) -> TurnRecord:
        """The record of it for `warmturn explain` and the metrics."""
        request = self.accepted.request
        length = len(self.accepted.prompt)
        first = self.choices[0].sequence
        comparison = self.arrival.comparison
        report = first.report if first.has_started else self.report
        arrived_s = self.arrived_s
        return TurnRecord(
            request_id=request.id,
            client_request_id=request.client_request_id,
            conversation=self.arrival.tip.conversation.number,
            name=request.conversation,
            salt=request.cache_salt,
            ended_at=time.time(),
            outcome=outcome,
            prompt_tokens=length,
            output_tokens=self.output_tokens,
            report=report,
            change=comparison.change if report and report.diverged_at else None,
            rewritten_tokens=comparison.repeated(report, length)
            if report and not comparison.at
            else 0,
            unseen_tokens=comparison.unseen(report, length),
            queue_s=(now_s if self.started_s is None else self.started_s) - arrived_s,
            first_token_s=None if self.first_token_s is None else self.first_token_s - arrived_s,
            total_s=now_s - arrived_s,
        )
