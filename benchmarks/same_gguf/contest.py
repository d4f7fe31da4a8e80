"""Has the servers take turns at the tasks, so that a slow spell of the machine hits them all."""

import random
from itertools import pairwise

import httpx
import psutil

from benchmarks import machine
from benchmarks.same_gguf import cells, engines
from benchmarks.same_gguf.settings import WARMTURN

_CACHE_BYTES = 4 << 30  # The most that a server needs beyond its file.


class Contest:
    """Times one file. A peer's setting drops out of a task once it is clearly behind another."""

    def __init__(self, arguments, file, results):
        self._arguments = arguments
        self._file = file
        self._results = results
        self._rng = random.Random(0)
        self._rates = {}  # The latest rate in each cell, by task and server.
        self._ours = [engines.Warmturn(arguments, file)] * (WARMTURN in arguments.servers)
        self._running = set()
        self._limits = None

    def run(self):
        """Records every measurement in the results."""
        arguments = self._arguments
        depths = [each for each in self._file.depths(arguments) if each in arguments.depths]
        turns = [cells.turn(depth) for depth in depths if "depth" in arguments.cells]
        shallow = {"prefill": cells.PREFILL, "decode": cells.DECODE}
        tasks = [task for name, task in shallow.items() if name in arguments.cells] + turns[:1]
        peers = engines.peers(arguments, self._file)
        try:
            leaders = self._compete(tasks, peers)
            for shallower, task in pairwise(turns):
                leaders = self._compete([task], leaders[shallower])
            self._stop(peers)
            if "shared" in arguments.cells:
                task = cells.shared(arguments.shared_prefix)
                self._compete([task], engines.sharing_peers(arguments, self._file))
        finally:
            self._stop(self._running)

    def _compete(self, tasks, peers):
        """Runs all the rounds, and returns for each task the peers that have not dropped out."""
        left = {task: [peer for peer in peers if self._can_run(peer, task)] for task in tasks}
        ours = {task: [each for each in self._ours if self._can_run(each, task)] for task in tasks}
        for number in range(self._arguments.rounds):
            # On a shared host the limits drift, so each round has its own.
            self._limits = machine.measure(self._arguments.work, self._arguments.threads)
            for engine in self._ours + peers:
                for task in tasks:
                    if engine in ours[task] + left[task]:
                        self._measure(engine, task, number)
                        # A peer can drop out only in the first round.
                        left[task] = left[task] if number else self._leaders(task, left[task])
                self._stop(set(peers).difference(*left.values()))
        return left

    def _can_run(self, engine, task):
        if not (is_filled := engine.has(task.depth)):
            self._results.fault(self._file, engine.name, f"no history of {task.depth:,} is filled")
        return is_filled

    def _measure(self, engine, task, number):
        needed_bytes = self._file.path.stat().st_size + _CACHE_BYTES
        if engine not in self._running and psutil.virtual_memory().available < needed_bytes:
            self._stop(self._running.difference(self._ours))
        self._running.add(engine)
        try:
            engine.start()
            rates = task.run(engine, self._rng)
        except (engines.OtherWorkError, httpx.HTTPError) as error:
            self._results.fault(self._file, engine.name, f"{task}: {error}")
            self._stop([engine])
            return
        self._rates[task, engine] = rates
        for cell, rate in rates.items():
            self._results.rate(self._file, engine.name, cell, number, rate, limits=self._limits)

    def _leaders(self, task, peers):
        """Those that are near the best peer in some cell, or that have yet to be measured."""
        rates = {peer: self._rates.get((task, peer), {}) for peer in peers}

        def is_near(cell, rate):
            best = max(each.get(cell, 0) for each in rates.values())
            return rate >= self._arguments.keep_within * best

        return [
            peer
            for peer, own in rates.items()
            if not own or any(is_near(cell, rate) for cell, rate in own.items())
        ]

    def _stop(self, stopped):
        for engine in list(stopped):
            engine.stop()
            self._running.discard(engine)
