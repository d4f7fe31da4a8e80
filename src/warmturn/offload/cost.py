"""Running estimates of what work costs."""

FRESH_S = 60.0


class Speed:
    """What is no longer done is no longer measured, so an old estimate lapses."""

    def __init__(self, fresh_s: float = FRESH_S, memory: float = 0.8):
        """`memory` is the weight that a new measurement leaves to those before it."""
        self._memory = memory
        self._fresh_s, self._units, self._took_s, self._measured_s = fresh_s, 0.0, 0.0, 0.0

    def note(self, units: float, took_s: float, now_s: float) -> None:
        weight = self._memory * (now_s - self._measured_s <= self._fresh_s)
        self._units, self._took_s = weight * self._units + units, weight * self._took_s + took_s
        self._measured_s = now_s

    def seconds(self, units: float, now_s: float) -> float | None:
        is_known = self._units and now_s - self._measured_s <= self._fresh_s
        return units * self._took_s / self._units if is_known else None
