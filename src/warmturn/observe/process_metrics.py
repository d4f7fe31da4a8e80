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
        self._responses = Counter[tuple[str, str, int]]()
        self._resources = ProcessCollector(registry=None)
        self._build = [version("warmturn"), platform.python_version()]

    def count_response(self, method: str, route: str | None, status: int) -> None:
        """Counts a response. `route` is the template that matched, if any, and never the path, so
        that no client can add series."""
        method = method if method in HTTPMethod.__members__ else "other"
        with self._lock:
            self._responses[method, route or "none", status] += 1

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics as they are now. Those of resources exist only on Linux."""
        # All labels but `code` are vLLM's, whose `status` is a class such as 4xx.
        labels = ["method", "handler", "status", "code"]
        responses = CounterMetricFamily("http_requests", "HTTP responses.", labels=labels)
        with self._lock:
            for (method, route, code), count in self._responses.items():
                responses.add_metric([method, route, f"{code // 100}xx", str(code)], count)
        yield responses
        labels = ["version", "python_version"]
        build = GaugeMetricFamily("warmturn:build_info", "Always 1.", labels=labels)
        build.add_metric(self._build, 1)
        yield build
        yield from self._resources.collect()
