"""Runs a program with plain PyTorch, on any device. Slow, and the definition of each op."""

from collections.abc import Iterator
from functools import singledispatchmethod
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, Buffer, Matrix, Program, Tiles, Vector, View
from warmturn.kernels.step import PAGE_TOKENS, Chunk, Floats, Ints

NUMERICS_ID = "reference"
_TEMPORARY_FLOATS = 1 << 22  # bounds widened weights and attention scores


class ReferenceRunner:
    def __init__(self, program: Program, pool: Tensor):
        self._program = program
        self._pool = pool  # [block, element], in the dtype of KV
        self._device = pool.device
        self._chunks: list[Chunk] = []
        self._buffers: dict[Buffer, Tensor] = {}
        self._weights: dict[Matrix | Vector, Tensor] = {}
        # One buffer for all products: a new one for each would fragment the heap.
        self._widened = torch.empty(_TEMPORARY_FLOATS, dtype=torch.float32, device=self._device)
        for value in chain.from_iterable(vars(op).values() for op in program.ops):
            if isinstance(value, Matrix | Vector) and value not in self._weights:
                self._weights[value] = self._load(value)

    def run(self, chunks: list[Chunk]) -> tuple[Floats, Floats]:
        self._chunks, self._buffers = chunks, {}
        for op in self._program.ops:
            self._apply(op)
        logits, log_totals = self[self._program.logits], self[self._program.log_total][:, 0]
        return logits.cpu().numpy(), log_totals.cpu().numpy()

    def close(self) -> None:
        self._weights.clear()

    def __getitem__(self, view: View) -> Tensor:
        buffer = view.buffer
        if buffer not in self._buffers:
            rows = sum(c.outputs if buffer.per_output else len(c.tokens) for c in self._chunks)
            shape = (rows, buffer.width)
            self._buffers[buffer] = torch.empty(shape, dtype=torch.float32, device=self._device)
        return self._buffers[buffer][:, view.start : view.start + view.width]

    def _load(self, weights: Matrix | Vector) -> Tensor:
        if isinstance(weights, Vector):
            return weights.read().to(self._device, copy=True)
        parts = weights.read()
        first = next(parts)
        whole = torch.empty(weights.rows, weights.columns, dtype=first.dtype, device=self._device)
        row = 0
        for part in chain([first], parts):
            whole[row : row + len(part)] = part
            row += len(part)
        return whole

    def _index(self, values: Ints | list[int] | tuple[int, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def _range(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self._device)

    def _each_chunk(self) -> Iterator[tuple[Chunk, slice]]:
        row = 0
        for chunk in self._chunks:
            yield chunk, slice(row, row + len(chunk.tokens))
            row += len(chunk.tokens)

    def _state_index(self, tiles: Tiles, blocks: Ints) -> Tensor:
        """Where each float of the state lies in the pool, as [row, column]."""
        block_bytes = self._pool.stride(0) * self._pool.element_size()
        offsets = self._index(tiles.offsets)
        starts = (
            self._index(blocks)[0, offsets // block_bytes] * block_bytes + offsets % block_bytes
        )
        within = self._range(0, tiles.rows * tiles.columns).view(tiles.rows, 1, tiles.columns)
        return (starts[:, None] // 4 + within).flatten(1)

    def _read_state(self, tiles: Tiles, chunk: Chunk) -> Tensor:
        state = self._pool.view(torch.float32).view(-1)[self._state_index(tiles, chunk.recurrent)]
        return state if chunk.position else torch.zeros_like(state)

    def _write_state(self, tiles: Tiles, blocks: Ints, state: Tensor) -> None:
        self._pool.view(torch.float32).view(-1)[self._state_index(tiles, blocks)] = state

    @singledispatchmethod
    def _apply(self, op: object) -> None:
        raise TypeError(f"{op!r} is not an op")

    @_apply.register
    def _embed(self, op: ops.Embed) -> None:
        tokens = torch.cat([self._index(chunk.tokens) for chunk in self._chunks])
        self[op.out][:] = self._weights[op.table][tokens].float() * op.scale

    @_apply.register
    def _matmul(self, op: ops.Matmul) -> None:
        x, out = self[op.x], self[op.out]
        y, weight = torch.empty_like(out), self._weights[op.weight]
        rows = _TEMPORARY_FLOATS // op.x.width
        for part, columns in zip(weight.split(rows), y.split(rows, dim=1), strict=True):
            if part.dtype != torch.float32:
                part = self._widened[: part.numel()].view_as(part).copy_(part)
            columns[:] = x @ part.T
        if op.bias:
            y += self._weights[op.bias]
        out[:] = out + y * op.scale if op.add else y * op.scale

    @_apply.register
    def _norm(self, op: ops.Norm) -> None:
        x, out = self[op.x].unflatten(1, (-1, op.group)), self[op.out]
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.eps)
        y = x.flatten(1) * self._weights[op.weight]
        out[:] = out + y if op.add else y

    @_apply.register
    def _gate(self, op: ops.Gate) -> None:
        match op.activation:
            case Activation.SILU:
                gate = F.silu(self[op.gate])
            case Activation.GELU_TANH:
                gate = F.gelu(self[op.gate], approximate="tanh")
            case Activation.SIGMOID:
                gate = self[op.gate].sigmoid()
        self[op.x].mul_(gate)

    @_apply.register
    def _angles(self, op: ops.Angles) -> None:
        positions = [self._range(c.position, c.position + len(c.tokens)) for c in self._chunks]
        angles = torch.cat(positions).float()[:, None] * self._weights[op.frequencies]
        self[op.out][:] = torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale

    @_apply.register
    def _rotate(self, op: ops.Rotate) -> None:
        x = self[op.x].unflatten(1, (-1, op.head_dim))[..., : op.angles.width]
        cos, sin = self[op.angles][:, None].chunk(2, dim=-1)
        a, b = x.chunk(2, dim=-1)
        x[:] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    @_apply.register
    def _attention(self, op: ops.Attention) -> None:
        heads, dim = op.k.width // op.head_dim, op.head_dim
        pages = self._pool[:, : 2 * op.k.width * PAGE_TOKENS].unflatten(1, (heads, 2, -1))
        # Both as [block, token, head, dimension].
        keys = pages[:, :, 0].unflatten(2, (dim, PAGE_TOKENS)).permute(0, 3, 1, 2)
        values = pages[:, :, 1].unflatten(2, (PAGE_TOKENS, dim)).permute(0, 2, 1, 3)
        for chunk, rows in self._each_chunk():
            count = len(chunk.tokens)
            first = max(0, chunk.position - op.window + 1) if op.window else 0
            seen = self._range(first, chunk.position + count)
            table = self._index((chunk.window if op.window else chunk.full)[:, op.layer])
            blocks, slots = table[seen // PAGE_TOKENS], seen % PAGE_TOKENS
            writes = op.window or not chunk.replays
            for stored, new in ((keys, op.k), (values, op.v)) if writes else ():
                added = self[new][rows].unflatten(1, (heads, dim)).to(stored.dtype)
                stored[blocks[-count:], slots[-count:]] = added
            k, v = keys[blocks, slots].float(), values[blocks, slots].float()
            size = max(1, _TEMPORARY_FLOATS * dim // (len(seen) * op.q.width))
            pieces = (seen[-count:], self[op.q][rows], self[op.out][rows])
            for at, q, out in zip(*(piece.split(size) for piece in pieces), strict=True):
                scores = torch.einsum("thgd,shd->hgts", q.unflatten(1, (heads, -1, dim)), k)
                age = at[:, None] - seen
                hidden = (age < 0) | (age >= op.window) if op.window else age < 0
                weights = (scores * op.scale).masked_fill(hidden, -torch.inf).softmax(-1)
                out[:] = torch.einsum("hgts,shd->thgd", weights, v).flatten(1)

    @_apply.register
    def _conv(self, op: ops.Conv) -> None:
        kept = op.state.rows
        for chunk, rows in self._each_chunk():
            inputs = torch.cat([self._read_state(op.state, chunk), self[op.x][rows]])
            y = (inputs.unfold(0, kept + 1, 1) * self._weights[op.weight].T).sum(-1)
            self[op.x][rows] = F.silu(y + self._weights[op.bias] if op.bias else y)
            self._write_state(op.state, chunk.recurrent, inputs[len(chunk.tokens) :])
            for position, blocks in chunk.snapshots.items():
                self._write_state(op.state, blocks, inputs[position - chunk.position :][:kept])

    @_apply.register
    def _decay(self, op: ops.Decay) -> None:
        dt = self[op.dt]
        dt[:] = F.softplus(dt + self._weights[op.bias]).clamp(op.low, op.high)
        self[op.out][:] = torch.exp(-self._weights[op.rate].exp() * dt)

    @_apply.register
    def _scan(self, op: ops.Scan) -> None:
        heads, dim = op.decay.width, op.state.rows
        # q and k as [token, dimension, head, 1]; the state as [dimension, head, column].
        repeats = heads * dim // op.k.width
        q, k = (
            self[view].unflatten(1, (-1, dim)).repeat_interleave(repeats, 1).mT[..., None]
            for view in (op.q, op.k)
        )
        v, out = (self[view].unflatten(1, (heads, -1)) for view in (op.v, op.out))
        decay, strength = self[op.decay][..., None], self[op.strength][..., None]
        for chunk, rows in self._each_chunk():
            state = self._read_state(op.state, chunk).unflatten(1, (heads, -1))
            for position, row in enumerate(range(rows.start, rows.stop), chunk.position + 1):
                state *= decay[row]
                if op.delta:
                    state += k[row] * (strength[row].sigmoid() * (v[row] - (k[row] * state).sum(0)))
                else:
                    state += k[row] * (strength[row] * v[row])
                out[row] = (q[row] * state).sum(0)
                if position in chunk.snapshots:
                    self._write_state(op.state, chunk.snapshots[position], state.flatten(1))
            self._write_state(op.state, chunk.recurrent, state.flatten(1))
        if op.skip:
            out += self._weights[op.skip][:, None] * v

    @_apply.register
    def _select(self, op: ops.Select) -> None:
        wanted = [range(rows.stop - c.outputs, rows.stop) for c, rows in self._each_chunk()]
        self[op.out][:] = self[op.x][self._index(list(chain.from_iterable(wanted)))]

    @_apply.register
    def _logsumexp(self, op: ops.LogSumExp) -> None:
        x = self[op.x]
        if op.softcap:
            x[:] = torch.tanh(x / op.softcap) * op.softcap
        self[op.out][:] = x.logsumexp(1, keepdim=True)
