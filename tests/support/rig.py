"""An engine that a test steps by hand, with every free page poisoned."""

from dataclasses import dataclass, field

import numpy as np
import torch

from tests.support.models import VOCAB
from warmturn.engine.job import Job
from warmturn.engine.options import EngineOptions
from warmturn.engine.startup import load
from warmturn.errors import RequestError
from warmturn.kernels.step import AsyncRunner
from warmturn.request import Output, Prompt, Request, Sampling


def tokens(count, seed=0):
    return np.random.default_rng([seed, count]).integers(3, VOCAB, count).tolist()


@dataclass
class Ticket:
    prompt: list
    job: Job = None
    outputs: dict = field(default_factory=dict)
    error: RequestError = None

    def hear(self, event):
        if isinstance(event, RequestError):
            self.error = event
        else:
            self.outputs.setdefault(event.index, Output(event.index)).extend(event)

    @property
    def output(self):
        return self.outputs.get(0, Output(0))

    @property
    def reply(self):
        return self.output.token_ids

    @property
    def history(self):
        return self.prompt + self.reply

    @property
    def report(self):
        return self.output.report.to_json()

    @property
    def cached(self):
        return self.output.report.cached_tokens


class Rig:
    def __init__(self, folder, **options):
        options = EngineOptions(
            **{"device": "cpu", "device_cache": "24MiB", "threads": 1} | options
        )
        self.now_s = 0.0
        self.loaded = load(str(folder), options)
        self.turns = []  # it is the engine's observer
        self.engine = self.loaded.make_engine(
            clock=lambda: self.now_s, observer=self, keeps_text=True
        )
        self.cache, self.offload, self.kernels = self.loaded.parts
        self.pool, self.memory = self.cache.pool, self.offload.codec.memory
        self.counters = self.engine.scheduler.counters
        self.steps = []  # for each, the position and length of its chunks
        for each in self.loaded.all_parts:
            self._poison_free_pages(each.cache.pool, each.offload.codec.memory)
        self._record_steps()

    def submit(self, prompt, max_tokens=8, salt=None, score_prompt=False, **sampling):
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        sampling = {"temperature": 0, "ignore_eos": True, "logprobs": 3} | sampling
        request = Request(prompt, Sampling(max_tokens=max_tokens, **sampling), salt, score_prompt)
        return self.add(request)

    def add(self, request):
        ticket = Ticket(list(request.prompt.token_ids))
        ticket.job = Job(self.loaded.limits.accept(request), ticket.hear)
        self.engine.add(ticket.job)
        return ticket

    def record(self, turn):
        self.turns.append(turn)

    def token_gap(self, gap_s):
        pass

    def step(self, count=1):
        for _ in range(count):
            self.engine.step()

    def drain(self, settles=True):
        for _ in range(20_000):
            if self.engine.is_idle:
                return self.settle() if settles else None
            if not self.engine.step():
                self.offload.wait(0.01)
        raise AssertionError("the engine makes no progress")

    def settle(self):
        """Waits for pending stores."""
        for each in self.loaded.all_parts:
            each.offload.flush()
            assert (each.offload.pending_writes, each.cache.pool.pinned_bytes) == (0, 0)

    def tier(self, name):
        return next(tier for tier in self.offload.tiers if tier.name == name)

    def rest(self):
        """Does all the work that waits for idle time."""
        while self.engine.pending_idle_work:
            self.engine.step()
        self.settle()

    def run(self, *arguments, **options):
        ticket = self.submit(*arguments, **options)
        self.drain()
        assert ticket.error is None
        return ticket

    def computed(self):
        """Tokens that the kernels have run since the last call."""
        count = sum(length for step in self.steps for _, length in step)
        self.steps.clear()
        return count

    def close(self):
        self.engine.close()
        self.loaded.close()

    def _poison_free_pages(self, pool, device):
        memory, reclaim = device.tensor.view(torch.uint8), pool.blocks._reclaim
        # A device that delays its work does this in order with the model, as a real GPU would.
        gpu = getattr(device.blocks, "device", None)
        in_order = getattr(getattr(gpu, "compute", None), "enqueue", lambda work: work())
        in_order(lambda: memory.fill_(0xFF))  # NaN in both float formats

        def poison(table):
            blocks = table.ravel().tolist()
            in_order(lambda: memory.__setitem__(blocks, 0xFF))
            reclaim(table)

        pool.blocks._reclaim = poison

    def _record_steps(self):
        name = "submit" if isinstance(self.kernels, AsyncRunner) else "run"
        run = getattr(self.kernels, name)

        def recorded(chunks, *rows):
            self.steps.append([(chunk.position, len(chunk.tokens)) for chunk in chunks])
            return run(chunks, *rows)

        setattr(self.kernels, name, recorded)
