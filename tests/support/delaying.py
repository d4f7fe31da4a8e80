"""A `Device` on Triton's interpreter that delays whatever the `Stream` protocol allows.

By default, work runs only when an event's `synchronize` needs it, directly or through a `wait`. A
stream can also be made eager, which shows the opposite races: what it overwrites too early.
"""

import random
import sys
import threading
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import triton

from warmturn.kernels.gpu import interpreter


def stand_in(monkeypatch, device):
    """Makes the next rigs with `kernels="triton"` use that device, and returns it."""
    monkeypatch.setattr("warmturn.kernels.gpu.backend.open_device", lambda name: device)
    return device


def in_order(device, work):
    """Runs plain PyTorch code in order with the model, as a real GPU's default stream does."""
    if isinstance(device, DelayingDevice):
        device.compute.enqueue(work)
    else:
        work()


class DelayingDevice(interpreter.InterpreterDevice):
    """`eager` names the streams that do their work at once: "compute", "side" or neither. With a
    `seed`, each stream also advances at random, at a pace of its own.

    `sites` collects each place that calls `wait` or `synchronize`, as "module:function:line". To
    plant a bug, set `left_out` to one of them.
    """

    def __init__(self, seed=None, eager=None):
        if not triton.knobs.runtime.interpret:
            pytest.skip("a GPU turns the interpreter off")
        super().__init__()
        self.lock = threading.RLock()
        self.sites = set()
        self.left_out = None
        self.launches = 0  # These three count the host's calls, and not the work within a graph.
        self.copies = 0
        self.replays = 0
        self.pinned_bytes = 0
        self._random = None if seed is None else random.Random(seed)
        self._eager = eager
        self._pinned = {}  # The storages, by their address.
        self._busy = {}  # The streams that have work, as the keys.
        self.compute = DelayedStream(self, self._pace("compute"))

    def new_stream(self):
        return DelayedStream(self, self._pace("side"))

    def pinned(self, size_bytes):
        tensor = torch.full((size_bytes,), 0xFF, dtype=torch.uint8)
        self._pinned[tensor.data_ptr()] = tensor.untyped_storage()
        self.pinned_bytes += size_bytes
        return tensor

    def is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._pinned

    def capture(self, enqueue):
        """Follows CUDA's rules. A stream joins the graph when it waits for an event within it, and
        the first stream must in the end wait for all of that stream's work."""
        first = self.new_stream()
        graph = first.graph = _Graph({first: {first: 0}})
        try:
            enqueue(first)
        finally:
            for stream in graph.seen:
                stream.graph = None
        is_joined = all(graph.seen[first].get(s, 0) == own[s] for s, own in graph.seen.items())
        if not (is_joined or self.left_out):  # A planted bug is to show in the results.
            raise RuntimeError("a stream was forked in a graph, and never joined")
        return graph

    def drain(self):
        """Does all the work of every stream."""
        with self.lock:
            for stream in list(self._busy):
                stream.run_until(stream.queued)

    def advance(self, stream):
        """Lets the streams run as their paces say, now that this one has been given work."""
        self._busy[stream] = None
        for each in list(self._busy):
            if each.pace == 1:
                each.run_until(each.queued)
            elif each.pace and self._random.random() < each.pace:
                each.run_until(self._random.randint(each.done, each.queued))
            if each.done == each.queued:
                del self._busy[each]

    def is_left_out(self):
        """Notes the place that has called the caller."""
        context = sys._getframe(2)
        site = f"{context.f_globals['__name__']}:{context.f_code.co_name}:{context.f_lineno}"
        self.sites.add(site)
        return site == self.left_out

    def _pace(self, kind):
        """The chance that a stream advances whenever any is given work."""
        if kind == self._eager:
            return 1
        return self._random.choice([0, 0.02, 0.3, 1]) if self._random else 0


@dataclass
class _Graph:
    """`seen` says, for each stream, how much of each stream's work it has waited for."""

    seen: dict
    nodes: list = field(default_factory=list)  # A stream, with work or an event that it waits for.


@dataclass
class DelayedEvent:
    """A point in a stream. One within a graph has `seen`, as its stream had then."""

    stream: "DelayedStream"
    position: int
    graph: _Graph = None
    seen: dict = None

    def synchronize(self):
        if self.graph:
            raise RuntimeError("the host cannot wait for an event within a graph")
        if not self.stream.device.is_left_out():
            self.force()

    def force(self):
        with self.stream.device.lock:
            self.stream.run_until(self.position)


class DelayedStream:
    """A `Stream` of a `DelayingDevice`."""

    def __init__(self, device, pace):
        self.device = device
        self.pace = pace
        self.queued = 0
        self.done = 0
        self.graph = None  # While it is being captured.
        self._work = deque()

    def launch(self, launch):
        self.device.launches += not self.graph
        self.enqueue(partial(interpreter.interpret, launch))

    def copy(self, target, source):
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise ValueError("a copy that converts would need a kernel, and memory of its own")
        for tensor in (target, source):
            if not tensor.is_contiguous():
                raise ValueError("a copy needs contiguous tensors")
            # PyTorch fixes the size of any memory that numpy can see, which only the host's is.
            if not (tensor.untyped_storage().resizable() or self.device.is_pinned(tensor)):
                raise ValueError("a copy was given pageable host memory")
        self.device.copies += not self.graph
        self.enqueue(partial(target.copy_, source))

    def record(self):
        if graph := self.graph:
            return DelayedEvent(self, graph.seen[self][self], graph, dict(graph.seen[self]))
        return DelayedEvent(self, self.queued)

    def wait(self, event):
        if self.graph and event.graph is not self.graph:
            raise RuntimeError("a graph cannot wait for an event outside it")
        is_left_out = self.device.is_left_out()
        if not event.graph:
            if not is_left_out:
                self.enqueue(event.force)
            return
        if event.stream.graph is not event.graph:
            raise RuntimeError("an event within a graph was used after its capture")
        self.graph = event.graph
        seen = self.graph.seen.setdefault(self, {self: 0})
        if not is_left_out:
            seen |= {each: max(count, seen.get(each, 0)) for each, count in event.seen.items()}
            self.graph.nodes.append((self, event))

    def replay(self, graph):
        """The graph's first stream becomes this one, and each of its others a new one."""
        with self.device.lock:
            self.device.replays += 1
            first, *others = graph.seen
            streams = {first: self} | {each: self.device.new_stream() for each in others}
            points = {}  # The event after each count of each stream's work.
            ends = dict.fromkeys(streams, 0)
            points[first, 0] = self.record()
            for captured, node in graph.nodes:
                stream = streams[captured]
                if isinstance(node, DelayedEvent):
                    for each, count in node.seen.items():
                        stream.enqueue(points.get((each, count), points[first, 0]).force)
                else:
                    stream.enqueue(node)
                    ends[captured] += 1
                    points[captured, ends[captured]] = stream.record()

    def enqueue(self, work):
        """Queues any function."""
        with self.device.lock:
            if self.graph:
                self.graph.nodes.append((self, work))
                self.graph.seen[self][self] += 1
            else:
                self._work.append(work)
                self.queued += 1
                self.device.advance(self)

    def run_until(self, position):
        while self.done < position:
            self._work.popleft()()
            self.done += 1
