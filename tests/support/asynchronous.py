"""The native kernels as an `AsyncRunner`, to test run-ahead without the slow interpreter."""

from dataclasses import replace

import numpy as np

from warmturn.engine import assembly
from warmturn.engine.sampler import Sampler, score
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.step import MOST_ALTERNATIVES, Samples
from warmturn.request import Sampling


def make_asynchronous(patch, has_rings=True):
    """While the patch lasts, a model that is loaded on the native kernels gets such a runner."""
    capacity, start = assembly.capacity, NativeRunner.__init__

    def with_rings(model, options, *arguments, **more):
        room = capacity(model, options, *arguments, **more)
        is_recurrent = model.recording.layout.recurrent_bytes
        return replace(room, rings=options.max_num_seqs) if is_recurrent and has_rings else room

    def start_asynchronous(runner, program, *arguments, **more):
        start(runner, program, *arguments, **more)
        runner.__class__ = AsyncNativeRunner
        runner.vocab_size = program.logits.width

    patch.setattr(assembly, "capacity", with_rings)
    patch.setattr(NativeRunner, "__init__", start_asynchronous)


class AsyncNativeRunner(NativeRunner):
    """It runs each step at once, which is the worst case for one that is later dropped."""

    submitted = 0
    rows_ahead = 0
    _chosen = ()

    def submit(self, chunks, rows):
        self.submitted += 1
        number = self.submitted
        self.rows_ahead += sum(chunk.tokens[0] < 0 for chunk in chunks)
        logits = self.run([self._with_tokens(chunk) for chunk in chunks])
        self._values = logits.values.copy()
        ids = np.zeros((len(rows), MOST_ALTERNATIVES), np.int32)
        samples = Samples(
            np.zeros(len(rows), np.int32),
            np.zeros(len(rows), np.float32),
            logits.log_totals.copy(),
            ids,
            ids.astype(np.float32),
        )
        for at, (row, values) in enumerate(zip(rows, self._values, strict=True)):
            if np.isfinite(logits.log_totals[at]):
                scored = score(values, logits.log_totals[at], choose(row, values), row.alternatives)
                samples.tokens[at], samples.logprobs[at] = scored.token_id, scored.logprob
                for rank, pair in enumerate(scored.top):
                    ids[at, rank], samples.alternative_logprobs[at, rank] = pair
        self._chosen = samples.tokens

        def wait():
            assert self.submitted < number + 2, "the result is no longer valid"
            return samples

        return wait

    def logits(self, output):
        return self._values[output]

    def _with_tokens(self, chunk):
        if chunk.tokens[0] >= 0:
            return chunk
        return replace(chunk, tokens=self._chosen[-1 - chunk.tokens])


def choose(row, values):
    """What a device does with a `RowSampling`."""

    def members(token_set):
        return np.unpackbits(token_set, count=len(values), bitorder="little").view(np.bool_)

    if row.target >= 0:
        return row.target
    if row.repeated is not None:
        penalty = row.repetition_penalty
        penalised = np.where(values > 0, values / penalty, values * penalty)
        values = np.where(members(row.repeated), penalised, values)
    values = values.copy()
    for offsets in filter(None, (row.penalties, row.biases)):
        values[offsets.token_ids] += offsets.amounts
    if row.allowed is not None:
        values[~members(row.allowed)] = -np.inf
    if not row.temperature:
        return int(values.argmax())
    sampling = Sampling(
        temperature=row.temperature, top_k=row.top_k, top_p=row.top_p, min_p=row.min_p
    )
    return Sampler(sampling, 0, np.empty(0, np.int32), frozenset())._draw(values, row.uniform)
