"""Runs a program on a GPU. A step uploads its description, replays one graph, which ends with the
sampler, and downloads the tokens.

There is a graph for each power of two of rows. All are captured at start-up, so nothing is compiled
or allocated afterwards. With several ranks, a step has a graph from each exchange to the next.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu import metadata, sampling
from warmturn.kernels.gpu.device import Device, Stream
from warmturn.kernels.gpu.device_weights import DeviceWeights
from warmturn.kernels.gpu.lowering import first_launch, lower, make_context
from warmturn.kernels.gpu.staging import Downloads, Uploads
from warmturn.kernels.ops import Program, View
from warmturn.kernels.step import Capacity, Chunk, Floats, Logits, RowSampling, Samples


class GpuRunner:
    """An `AsyncRunner` on the Triton kernels."""

    def __init__(
        self,
        program: Program,
        pool: Tensor,  # [block, element], in the dtype of KV
        capacity: Capacity,
        device: Device,
        weights: DeviceWeights,
    ):
        self._program = program
        self._device = device
        self.weights = weights
        self.context = make_context(program, pool, capacity, device, weights.matrices)
        self.vocab_size = program.logits.width
        self.most_chunks = capacity.chunks
        self._workspace = sampling.allocate(self.vocab_size, capacity.outputs, device.torch_device)
        self._descriptions = Uploads(device, self.context.step.data)
        self._row_descriptions = Uploads(device, self._workspace.description)
        self._given = program.given and Uploads(device, self.context.buffers[program.given.buffer])
        self._results = Downloads(device, self._workspace.results)
        self._last_counts = (0, 0)  # The rows and the outputs of the last step.
        # Capturing may run the launches. The descriptions have no rows yet, so that is harmless.
        self._buckets = buckets(capacity)
        self._exchanges = [exchange for _, exchange in program.segments()]
        self._graphs = {
            each.rows: list(map(device.capture, self._segments(each))) for each in self._buckets
        }
        with_state = [op for op in program.ops if isinstance(op, ops.RecurrentOp)]
        self._flush_graph = device.capture(self._launcher(with_state, self._buckets[0]))
        sampler = sampling.launch(program, self.context, self._workspace)
        self._sampling_graph = device.capture(lambda stream: stream.launch(sampler))

    def submit(self, chunks: list[Chunk], rows: Sequence[RowSampling]) -> Callable[[], Samples]:
        stream = self._device.compute
        bucket = self._upload_step(chunks)
        sampled = self._upload_rows(rows, 0)
        for graph, exchange in zip(self._graphs[bucket.rows], self._exchanges, strict=True):
            stream.replay(graph)
            self._exchange(exchange)
        while sampled < len(rows):  # Only very long lists of penalties or biases come to this.
            sampled += self._upload_rows(rows, sampled)
            stream.replay(self._sampling_graph)
        results = self._results.start(len(rows))
        return lambda: sampling.read_results(results())

    def run(self, chunks: list[Chunk]) -> Logits:
        self.submit(chunks, [RowSampling()] * sum(chunk.outputs for chunk in chunks))
        return self._all_logits()

    def run_eagerly(self, chunks: list[Chunk]) -> Logits:
        """Does what `run` does without a graph, so that a replay can be compared with it."""
        bucket = self._upload_step(chunks)
        self._upload_rows([], 0)
        for enqueue, exchange in zip(self._segments(bucket), self._exchanges, strict=True):
            enqueue(self._device.compute)
            self._exchange(exchange)
        return self._all_logits()

    def write_kv(self, chunks: list[Chunk], layers: int) -> None:
        """It has no graph, since only CacheBlend needs it. Its kernels are those of the graphs."""
        bucket = self._upload_step(chunks)
        self._launcher(self._program.ops_for_kv(layers), bucket)(self._device.compute)
        self._device.compute.record().synchronize()

    def flush(self, chunk: Chunk) -> None:
        self._upload([chunk])
        self._device.compute.replay(self._flush_graph)

    def logits(self, output: int) -> Floats:
        return self._read(self._program.logits, slice(output, output + 1)).reshape(-1)

    def hidden(self) -> Floats:
        return self._read(self._program.hidden)

    def close(self) -> None:
        self._device.compute.record().synchronize()
        self._graphs.clear()

    def _launcher(
        self,
        program_ops: Iterable[ops.Op],
        bucket: Capacity,
        begins: bool = True,
        samples: bool = False,
    ) -> Callable[[Stream], None]:
        """A function that queues those ops, with the start of a step or the sampler if asked."""
        context = replace(self.context, bucket=bucket)
        lowered = lower(program_ops, context)

        def enqueue(stream: Stream) -> None:
            if begins:
                stream.launch(first_launch(context))
            self.weights.enqueue(lowered, stream)
            if samples:
                stream.launch(sampling.launch(self._program, context, self._workspace))

        return enqueue

    def _segments(self, bucket: Capacity) -> list[Callable[[Stream], None]]:
        """A function for each segment, which queues its ops. The last also queues the sampler."""
        return [
            self._launcher(run, bucket, begins=index == 0, samples=exchange is None)
            for index, (run, exchange) in enumerate(self._program.segments())
        ]

    def _exchange(self, op: ops.Exchange | None) -> None:
        """It needs no wait, since PyTorch orders its collectives with the compute stream."""
        if op and self._program.exchange:
            rows = None
            if x := op.x:
                count = self._last_counts[x.buffer.per_output] * x.buffer.copies
                rows = self.context.buffers[x.buffer][:count, x.start : x.start + x.width]
            self._program.exchange(op, rows)

    def _upload(self, chunks: list[Chunk]) -> None:
        window = self.context.bucket.window
        host = self._descriptions.begin()
        self._descriptions.send(metadata.describe(chunks, window, len(self.context.partials), host))

    def _upload_step(self, chunks: list[Chunk]) -> Capacity:
        """Returns the smallest bucket that holds it."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        self._last_counts = (rows, sum(chunk.outputs for chunk in chunks))
        self._upload(chunks)
        if self._given and (view := self._program.given):
            host = self._given.begin()[:rows, : view.width]
            np.concatenate([chunk.given for chunk in chunks if chunk.given is not None], out=host)
            self._given.send(rows)
        return next(each for each in self._buckets if each.rows >= rows)

    def _upload_rows(self, rows: Sequence[RowSampling], first: int) -> int:
        """Describes as many rows from `first` on as the sampler can take. Returns how many."""
        count, words = sampling.describe(rows, first, self._row_descriptions.begin())
        self._row_descriptions.send(words)
        return count

    def _all_logits(self) -> Logits:
        log_totals, best = self._read(self._program.summary).T
        return Logits(self._read(self._program.logits), log_totals, best.astype(np.int32))

    def _read(self, view: View, rows: slice | None = None) -> Floats:
        """Waits for the last step, and copies its rows of a view, or only those given."""
        rows = rows or slice(self._last_counts[view.buffer.per_output])
        self._device.compute.record().synchronize()
        copied = self.context.buffers[view.buffer][rows].to("cpu", copy=True)
        return copied.numpy()[:, view.start : view.start + view.width]


def buckets(capacity: Capacity) -> list[Capacity]:
    """The sizes of step that have a graph, from the smallest."""
    powers = (1 << power for power in range((capacity.rows - 1).bit_length()))
    return [
        replace(capacity, rows=rows, outputs=min(rows, capacity.outputs))
        for rows in (*powers, capacity.rows)
    ]
