"""Runs a program on a GPU. Each step is one copy of its description, and one replay of a graph.

There is a graph for each power of two of rows. All are captured at start-up, so nothing is compiled
or allocated afterwards.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu import metadata
from warmturn.kernels.gpu.device_weights import DeviceWeights
from warmturn.kernels.gpu.lowering import first_launch, lower, make_frame
from warmturn.kernels.gpu.staging import Staging, pinned_like
from warmturn.kernels.gpu.streams import Device, Stream
from warmturn.kernels.ops import Program, View
from warmturn.kernels.step import Capacity, Chunk, Floats, Logits


class GpuRunner:
    """A `KernelRunner` on the Triton kernels."""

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
        self.frame = make_frame(program, pool, capacity, device, weights.matrices)
        self._descriptions = Staging(device, self.frame.step.data)
        self._given = program.given and Staging(device, self.frame.buffers[program.given.buffer])
        self._mirrors = {
            view: pinned_like(device, self.frame.buffers[view.buffer])
            for view in (program.logits, program.summary, program.hidden)
        }
        self._last_counts = (0, 0)  # The rows and the outputs of the last step.
        self._graphs = {each.rows: self._capture(program.ops, each) for each in buckets(capacity)}
        with_state = [op for op in program.ops if isinstance(op, ops.Conv | ops.Scan)]
        self._flush_graph = self._capture(with_state, buckets(capacity)[0])

    def run(self, chunks: list[Chunk]) -> Logits:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        self._last_counts = (rows, sum(chunk.outputs for chunk in chunks))
        self._upload(chunks)
        if self._given and (view := self._program.given):
            host = self._given.begin()[:rows, : view.width]
            np.concatenate([chunk.given for chunk in chunks if chunk.given is not None], out=host)
            self._given.send(rows)
        self._device.compute.replay(next(g for most, g in self._graphs.items() if most >= rows))
        log_totals, best = self._download(self._program.summary).T
        return Logits(self._download(self._program.logits), log_totals, best.astype(np.int32))

    def flush(self, chunk: Chunk) -> None:
        self._upload([chunk])
        self._device.compute.replay(self._flush_graph)

    def hidden(self) -> Floats:
        return self._download(self._program.hidden)

    def close(self) -> None:
        self._device.compute.record().synchronize()
        self._graphs.clear()

    def _capture(self, program_ops: Iterable[ops.Op], bucket: Capacity) -> Any:
        """The device's description has no rows yet, so running the launches changes nothing."""
        frame = replace(self.frame, bucket=bucket)
        lowered = lower(program_ops, frame)

        def enqueue(stream: Stream) -> None:
            stream.launch(first_launch(frame))
            self.weights.enqueue(lowered, stream)

        return self._device.capture(enqueue)

    def _upload(self, chunks: list[Chunk]) -> None:
        window = self.frame.bucket.window
        host = self._descriptions.begin()
        self._descriptions.send(metadata.describe(chunks, window, len(self.frame.partials), host))

    def _download(self, view: View) -> Floats:
        """The last step's rows of a view. They are valid until it is downloaded again."""
        rows = self._last_counts[view.buffer.per_output]
        mirror = self._mirrors[view][:rows]
        stream = self._device.compute
        stream.copy(mirror, self.frame.buffers[view.buffer][:rows])
        stream.record().synchronize()
        return mirror.numpy()[:, view.start : view.start + view.width]


def buckets(capacity: Capacity) -> list[Capacity]:
    """The sizes of step that have a graph, from the smallest."""
    powers = (1 << power for power in range((capacity.rows - 1).bit_length()))
    return [
        replace(capacity, rows=rows, outputs=min(rows, capacity.outputs))
        for rows in (*powers, capacity.rows)
    ]
