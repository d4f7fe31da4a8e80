"""The metrics of the process itself: its HTTP responses, its resources and its build."""

import platform
import threading
from collections import Counter
from collections.abc import Iterator
from http import HTTPMethod
from importlib.metadata import version

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily


class ProcessMetrics:
    """Counts HTTP responses, and reads what the process uses. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._responses = Counter[tuple[str | None, str, str, int]]()
        self._resources = ProcessCollector(registry=None)
        self._build = [version("warmturn"), platform.python_version()]

    def count_response(
        self, method: str, route: str | None, status: int, model: str | None = None
    ) -> None:
        """Counts a response. `route` is the template that matched, if any, and never the path, so
        that no client can add series. Likewise, `model` is a name that a replica gave."""
        method = method if method in HTTPMethod.__members__ else "other"
        with self._lock:
            self._responses[model, method, route or "none", status] += 1

    def collect(self, default_model: str) -> Iterator[Metric]:
        """Yields the metrics as they are now. Those of resources exist only on Linux.

        A response that was for no model is labelled with `default_model`.
        """
        counts = Counter[tuple[str, ...]]()
        with self._lock:
            for (model, method, route, code), count in self._responses.items():
                name = model or default_model
                counts[name, method, route, f"{code // 100}xx", str(code)] += count
        # `method`, `handler` and `status` are as in vLLM, whose `status` is a class such as 4xx.
        labels = ["model_name", "method", "handler", "status", "code"]
        responses = CounterMetricFamily("http_requests", "HTTP responses.", labels=labels)
        for values, count in counts.items():
            responses.add_metric(values, count)
        yield responses
        labels = ["version", "python_version"]
        build = GaugeMetricFamily("warmturn:build_info", "Always 1.", labels=labels)
        build.add_metric(self._build, 1)
        yield build
        yield from self._resources.collect()
