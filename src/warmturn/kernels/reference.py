"""Runs a program with plain PyTorch, on any device. Slow, and the definition of each op."""

import sys
from collections.abc import Iterator
from functools import singledispatchmethod
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.kernels import ops, sparse
from warmturn.kernels.coding import Codes
from warmturn.kernels.kv import KvPieces
from warmturn.kernels.ops import (
    Activation,
    BlockMask,
    Buffer,
    ExpertScore,
    Matrix,
    Program,
    Tiles,
    Vector,
    View,
)
from warmturn.kernels.step import PAGE_TOKENS, Chunk, Floats, Ints, Logits

NUMERICS_ID = "reference"
_TEMPORARY_FLOATS = 1 << 22  # bounds widened weights and attention scores


class _CodedMatrix:
    """A quantised matrix on the device. Indexing it by rows gives those rows in float32."""

    def __init__(self, matrix: Matrix, parts: Iterator[Codes], device: torch.device):
        self._rows = matrix.rows
        self._columns = matrix.columns
        self._tensors: list[Tensor] = []  # The codes, the scales and any factors.
        orders = {}
        row = 0
        for part in parts:
            self._coding = part.coding
            low, high = part.codes.chunk(2, dim=-1)
            tensors = [low | high << 4 if part.coding.bits <= 4 else part.codes, part.scales]
            tensors += [] if part.factors is None else [part.factors]
            self._tensors = self._tensors or [
                each.new_empty(matrix.experts * matrix.rows, *each.shape[1:], device=device)
                for each in tensors
            ]
            for whole, tensor in zip(self._tensors, tensors, strict=True):
                whole[row : row + len(part)] = tensor
            if part.order is not None:
                orders[row // matrix.rows] = part.order
            row += len(part)
        self._orders = torch.stack(list(orders.values())).to(device) if orders else None

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        """A slice must lie within one expert."""
        codes, scales, *factors = (each[rows] for each in self._tensors)
        if self._coding.bits <= 4:
            codes = torch.cat([codes & 15, codes >> 4 & 15], dim=-1)
        expert = rows.start // self._rows if isinstance(rows, slice) else 0
        order = None if self._orders is None else self._orders[expert]
        found = Codes(self._coding, codes, scales, factors[0] if factors else None, order)
        return found.decode()[:, : self._columns]


class ReferenceRunner:
    """Interprets a program with PyTorch, on any device."""

    most_chunks = sys.maxsize

    def __init__(self, program: Program, pool: Tensor, beside: Self | None = None):
        """It shares the weights of `beside`."""
        self._program = program
        self._pool = pool  # [block, element], in the dtype of KV
        self._device = pool.device
        self._chunks: list[Chunk] = []
        self._buffers: dict[Buffer, Tensor] = {}
        self._vectors: dict[Vector, Tensor] = {}
        self._matrices: dict[Matrix, Tensor | _CodedMatrix] = beside._matrices if beside else {}
        self._rings: dict[tuple[int, int], Tensor] = {}  # an op's inputs since the stored state
        # One buffer for all products: a new one for each would fragment the heap.
        self._widened = torch.empty(_TEMPORARY_FLOATS, dtype=torch.float32, device=self._device)
        for value in chain.from_iterable(vars(op).values() for op in program.ops):
            if isinstance(value, Vector):
                self._vectors[value] = value.read().to(self._device, copy=True)
            elif isinstance(value, Matrix) and value not in self._matrices:
                self._matrices[value] = self._load(value)

    def run(self, chunks: list[Chunk]) -> Logits:
        self._chunks = chunks
        self._buffers = {}
        if given := self._program.given:
            self[given][:] = torch.cat([torch.tensor(chunk.given) for chunk in chunks])
        for op in self._program.ops:
            self._apply(op)
        log_totals, best = self[self._program.summary].cpu().numpy().T
        return Logits(self[self._program.logits].cpu().numpy(), log_totals, best.astype(np.int32))

    def write_kv(self, chunks: list[Chunk], layers: int) -> None:
        self._chunks = chunks
        self._buffers = {}
        for op in self._program.ops_for_kv(layers):
            self._apply(op)

    def flush(self, chunk: Chunk) -> None:
        last_run = self._buffers
        self._chunks = [chunk]
        self._buffers = {}
        for op in self._program.ops:
            if isinstance(op, ops.RecurrentOp):
                self._apply(op)
        self._buffers = last_run

    def hidden(self) -> Floats:
        return self[self._program.hidden].cpu().numpy()

    def close(self) -> None:
        self._matrices.clear()

    def __getitem__(self, view: View) -> Tensor:
        buffer = view.buffer
        if buffer not in self._buffers:
            rows = sum(c.outputs if buffer.per_output else len(c.tokens) for c in self._chunks)
            shape = (rows * buffer.copies, buffer.width)
            self._buffers[buffer] = torch.empty(shape, dtype=torch.float32, device=self._device)
        return self._buffers[buffer][:, view.start : view.start + view.width]

    def _load(self, matrix: Matrix) -> Tensor | _CodedMatrix:
        rest: Iterator[Any] = matrix.read()  # All of the parts are of one kind.
        first = next(rest)
        parts = chain([first], rest)
        if isinstance(first, Codes):
            return _CodedMatrix(matrix, parts, self._device)
        whole: Tensor = first.new_empty(
            matrix.experts * matrix.rows, matrix.columns, device=self._device
        )
        row = 0
        for part in parts:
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

    def _output_rows(self) -> Tensor:
        wanted = [range(rows.stop - c.outputs, rows.stop) for c, rows in self._each_chunk()]
        return self._index(list(chain.from_iterable(wanted)))

    def _tokens(self, view: View) -> Tensor:
        """The token of each of the view's rows."""
        tokens = torch.cat([self._index(chunk.tokens) for chunk in self._chunks])
        return tokens[self._output_rows()] if view.buffer.per_output else tokens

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
        state = self._pool.view(torch.float32).view(-1)[
            self._state_index(tiles, chunk.tables.recurrent)
        ]
        return state if chunk.stored[0] else torch.zeros_like(state)

    def _since_stored(self, tiles: Tiles, chunk: Chunk, inputs: Tensor) -> Tensor:
        """The chunk's inputs, after those in its ring."""
        if ring := chunk.ring:
            key = ring.number, tiles.ring_offset
            earlier = self._rings.get(key, inputs)[: chunk.position - ring.stored_at]
            inputs = torch.cat([earlier, inputs])
            self._rings[key] = inputs[ring.store_at - ring.stored_at :]
        return inputs

    def _write_state(self, tiles: Tiles, blocks: Ints, state: Tensor) -> None:
        self._pool.view(torch.float32).view(-1)[self._state_index(tiles, blocks)] = state

    @singledispatchmethod
    def _apply(self, op: object) -> None:
        raise TypeError(f"{op!r} is not an op")

    @_apply.register
    def _embed(self, op: ops.Embed) -> None:
        tokens = self._tokens(op.out)
        rows = (tokens - op.first).clamp(0, op.table.rows - 1)
        found = self._matrices[op.table][rows].float() * op.scale
        self[op.out][:] = found.where((rows + op.first == tokens)[:, None], 0)

    @_apply.register
    def _exchange(self, op: ops.Exchange) -> None:
        assert self._program.exchange
        self._program.exchange(op, self[op.x] if op.x else None)

    @_apply.register
    def _matmul(self, op: ops.Matmul) -> None:
        x, out = self[op.x], self[op.out]
        y, weight, width = torch.empty_like(out), self._matrices[op.weight], op.weight.rows
        experts, counts = [0], [len(x)]
        if op.routes:
            found = self[op.routes][:, 0].long().unique_consecutive(return_counts=True)
            experts, counts = (each.tolist() for each in found)
        for expert, inputs, outputs in zip(experts, x.split(counts), y.split(counts), strict=True):
            row = expert * width
            for columns in outputs.split(_TEMPORARY_FLOATS // op.x.width, dim=1):
                part = weight[row : (row := row + columns.shape[1])]
                if part.dtype != torch.float32:
                    part = self._widened[: part.numel()].view_as(part).copy_(part)
                columns[:] = inputs @ part.T
            if op.bias:
                outputs += self._vectors[op.bias].view(-1, width)[expert]
        out[:] = out + y * op.scale if op.add else y * op.scale

    @_apply.register
    def _readahead(self, op: ops.ReadAhead) -> None:
        """These kernels keep every weight in memory."""

    @_apply.register
    def _route(self, op: ops.Route) -> None:
        logits, copies = self[op.logits], op.routes.buffer.copies
        match op.score:
            case ExpertScore.SOFTMAX:
                scores = logits.softmax(1)
            case ExpertScore.SIGMOID:
                scores = logits.sigmoid()
            case ExpertScore.SQRT_SOFTPLUS:
                scores = F.softplus(logits).sqrt()
        merits = scores + self._vectors[op.bias] if op.bias else scores
        if op.chosen_groups < op.groups:
            grouped = merits.unflatten(1, (op.groups, -1))
            ranked = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
            is_closed = ranked.argsort(dim=1) >= op.chosen_groups
            merits = grouped.masked_fill(is_closed[..., None], -torch.inf).flatten(1)
        if op.table:
            experts = self._vectors[op.table].view(-1, copies)[self._tokens(op.logits)].long()
        else:
            experts = merits.topk(copies).indices
        weights = scores.gather(1, experts)
        if op.normalise:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        weights *= op.scale * self._vectors[op.factors][experts] if op.factors else op.scale
        in_order, order = experts.flatten().sort(stable=True)
        self[op.routes][:] = torch.stack([in_order, order.argsort(), weights.flatten()], dim=1)
        self[op.out][:] = self[op.x][order // copies]

    @_apply.register
    def _combine(self, op: ops.Combine) -> None:
        routes, out = self[op.routes], self[op.out]
        weighed = self[op.x][routes[:, 1].long()] * routes[:, 2:]
        y = weighed.unflatten(0, (len(out), op.routes.buffer.copies)).sum(1) * op.scale
        out[:] = out + y if op.add else y

    @_apply.register
    def _norm(self, op: ops.Norm) -> None:
        x, out = self[op.x].unflatten(1, (-1, op.group)), self[op.out]
        x = x - x.mean(-1, keepdim=True) if op.bias else x
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.eps)
        y = x.flatten(1) * self._vectors[op.weight]
        y = y + self._vectors[op.bias] if op.bias else y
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
            case Activation.CLAMPED:
                gate = self[op.gate].clamp(max=op.limit)
                gate *= (op.slope * gate).sigmoid()
                self[op.x].clamp_(-op.limit, op.limit).add_(1)
            case Activation.CAPPED_SILU:
                gate = F.silu(self[op.gate]).clamp(max=op.limit)
                self[op.x].clamp_(-op.limit, op.limit)
            case Activation.CLAMPED_SILU:
                gate = F.silu(self[op.gate].clamp(max=op.limit))
                self[op.x].clamp_(-op.limit, op.limit)
            case Activation.SITU:
                gate = op.slope * (self[op.gate] / op.slope).tanh() * self[op.gate].sigmoid()
                if op.limit:
                    self[op.x].div_(op.limit).tanh_().mul_(op.limit)
            case Activation.RELU:
                gate = self[op.gate].relu()
            case Activation.IDENTITY:
                gate = self[op.gate]
        self[op.x].unflatten(1, (op.gate.width, -1)).mul_(gate[..., None])

    @_apply.register
    def _mix(self, op: ops.Mix) -> None:
        streams = self[op.x].unflatten(1, (-1, op.width))
        weights = self[op.weights].unflatten(1, (-1, streams.shape[1]))
        self[op.out][:] = (weights @ streams).flatten(1)

    @_apply.register
    def _hyper_weights(self, op: ops.HyperWeights) -> None:
        n = op.streams
        logits = self[op.x] * self._vectors[op.scale] + self._vectors[op.bias]
        self[op.out][:, :n] = logits[:, :n].sigmoid() + op.eps
        if op.x.width == n:
            return
        mixing = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2) + op.eps
        for axis in [1, *[2, 1] * (op.iterations - 1)]:
            mixing /= mixing.sum(axis, keepdim=True) + op.eps
        of_result = 2 * logits[:, n : 2 * n, None].sigmoid()
        self[op.out][:, n:] = torch.cat([mixing.mT, of_result], dim=2).flatten(1)

    @_apply.register
    def _stream_softmax(self, op: ops.StreamSoftmax) -> None:
        streams = self[op.x].unflatten(1, (op.out.width, -1))
        scores = streams @ self._vectors[op.query] * (streams.square().mean(2) + op.eps).rsqrt()
        self[op.out][:] = scores.softmax(1)

    @_apply.register
    def _scale(self, op: ops.Scale) -> None:
        self[op.x].mul_(self._vectors[op.factor])

    def _positions(self) -> Tensor:
        return torch.cat([self._range(c.position, c.end) for c in self._chunks])[:, None]

    @_apply.register
    def _position_scale(self, op: ops.PositionScale) -> None:
        self[op.x].mul_(1 + op.growth * (1 + self._positions() // op.period).float().log())

    @_apply.register
    def _angles(self, op: ops.Angles) -> None:
        groups = (self._positions() + 1) // op.rate
        angles = ((groups - 1).clamp(min=0) * op.rate).float() * self._vectors[op.frequencies]
        self[op.out][:] = torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale

    @_apply.register
    def _rotate(self, op: ops.Rotate) -> None:
        x = self[op.x].unflatten(1, (-1, op.head_dim))[..., op.start : op.start + op.angles.width]
        cos, sin = self[op.angles][:, None].chunk(2, dim=-1)
        a, b = (x[..., ::2], x[..., 1::2]) if op.interleaved else x.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    @_apply.register
    def _attention(self, op: ops.Attention) -> None:
        heads, dim = op.kv_heads, op.head_dim
        kv_format = self._program.kv_format
        keys = KvPieces(self._pool, kv_format, dim, are_keys=True)
        values = keys if op.latent else KvPieces(self._pool, kv_format, dim, are_keys=False)
        per_block = keys.per_block
        window = op.window or op.reach
        pieces = op.offset // keys.piece_bytes + self._range(0, heads) * (1 if op.latent else 2)
        for chunk, rows in self._each_chunk():
            count, found = len(chunk.tokens), []
            first = max(0, min(chunk.position, chunk.anchor) - window + 1) if window else 0
            seen = self._range(first, chunk.end)
            pages = self._index(chunk.tables.window if op.window else chunk.tables.full)[
                seen // PAGE_TOKENS
            ]
            for stored, new, own in (
                (keys, op.k, pieces),
                (values, op.v, pieces + (not op.latent)),
            ):
                blocks, slots = pages[:, own // per_block], seen[:, None] % PAGE_TOKENS
                if new and (chunk.writes_window if op.window else not chunk.replays):
                    added = self[new][rows].unflatten(1, (heads, dim))
                    stored.write((blocks[-count:], own % per_block, slots[-count:]), added)
                found.append(stored.read((blocks, own % per_block, slots)))
            if op.block and chunk.anchor > chunk.position:
                continue
            at_once = max(1, _TEMPORARY_FLOATS * dim // (len(seen) * op.q.width))
            parts = (seen[-count:], self[op.q][rows], self[op.out][rows])
            for at, q, out in zip(*(part.split(at_once) for part in parts), strict=True):
                scores = torch.einsum("thgd,shd->hgts", q.unflatten(1, (heads, -1, dim)), found[0])
                age = at[:, None] - seen
                hidden = (seen < op.first) & (age > 0)
                if window:
                    hidden |= at[:, None].clamp(max=chunk.anchor) - seen >= window
                if op.block != BlockMask.BIDIRECTIONAL:
                    hidden |= age < 0
                scores = (scores * op.scale).masked_fill(hidden, -torch.inf)
                weights = scores.softmax(-1)
                if op.sinks:
                    sinks = self._vectors[op.sinks].view(heads, -1, 1, 1)
                    weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
                out[:] = torch.einsum("hgts,shd->thgd", weights, found[1]).flatten(1)

    def _part(self, part: ops.Part, chunk: Chunk) -> sparse.PartView:
        table = chunk.tables.window if part.window else chunk.tables.full
        return sparse.PartView(self._pool, part, self._index(table))

    def _entries(self, part: ops.Part, latest: View | None) -> Iterator[Tensor]:
        """For each row of the step, the entries that it sees in a part."""
        for chunk, rows in self._each_chunk():
            own = self[latest][rows] if latest else None
            yield from self._part(part, chunk).seen(chunk.position, chunk.end, own)

    @_apply.register
    def _store(self, op: ops.Store) -> None:
        for chunk, rows in self._each_chunk():
            if op.part.window or not chunk.replays:
                self._part(op.part, chunk).store(chunk.position, self[op.x][rows])

    @_apply.register
    def _top_k(self, op: ops.TopK) -> None:
        q = self[op.q].unflatten(1, (op.weights.width, -1))
        for row, entries in enumerate(self._entries(op.part, op.latest)):
            scores = self[op.weights][row] @ (q[row] @ entries.T).relu()
            best = scores.argsort(descending=True, stable=True)[: op.out.width]
            self[op.out][row, : len(best)] = best.sort().values

    @_apply.register
    def _sparse_attention(self, op: ops.SparseAttention) -> None:
        parts = [(op.part, op.latest), (op.window, None)]
        sources = [self._entries(part, latest) for part, latest in parts if part]
        for row, seen in enumerate(map(list, zip(*sources, strict=True))):
            if op.chosen:
                seen[0] = seen[0][self[op.chosen][row, : len(seen[0])].long()]
            entries = torch.cat(seen)
            scores = self[op.q][row].view(-1, entries.shape[1]) @ entries.T * op.scale
            weights = scores.softmax(1)
            if op.sinks:
                weights *= (scores.logsumexp(1) - self._vectors[op.sinks]).sigmoid()[:, None]
            self[op.out][row] = (weights @ entries[:, : op.out.width // len(scores)]).flatten()

    @_apply.register
    def _compress(self, op: ops.Compress) -> None:
        inputs = torch.cat([self[op.values], self[op.gates]], dim=1)
        bias = self._vectors[op.bias].view(op.rate, -1)
        for chunk, rows in self._each_chunk():
            start, store_at = chunk.stored
            state = self._read_state(op.state, chunk)
            for at, token in enumerate(self._since_stored(op.state, chunk, inputs[rows]), start):
                values, gates = token.chunk(2)
                state = sparse.pool_token(state, values, gates + bias[at % op.rate])
                if (at + 1) % op.rate == 0:
                    state = sparse.end_group(state)
                if at >= chunk.position:
                    self[op.out][rows.start + at - chunk.position] = state[0]
                if at + 1 in chunk.snapshots:
                    self._write_state(op.state, chunk.snapshots[at + 1], state)
                if at + 1 == store_at:
                    self._write_state(op.state, chunk.tables.recurrent, state)

    @_apply.register
    def _conv(self, op: ops.Conv) -> None:
        kept = op.state.rows
        for chunk, rows in self._each_chunk():
            start, store_at = chunk.stored
            since = self._since_stored(op.state, chunk, self[op.x][rows])
            inputs = torch.cat([self._read_state(op.state, chunk), since])
            y = (inputs.unfold(0, kept + 1, 1) * self._vectors[op.weight].T).sum(-1)
            y = y[chunk.position - start :]
            y = y + self._vectors[op.bias] if op.bias else y
            self[op.x][rows] = F.silu(y) if op.silu else y
            for position, blocks in (*chunk.snapshots.items(), (store_at, chunk.tables.recurrent)):
                self._write_state(op.state, blocks, inputs[position - start :][:kept])

    @_apply.register
    def _decay(self, op: ops.Decay) -> None:
        dt = self[op.dt]
        biased = dt + self._vectors[op.bias]
        rate = self._vectors[op.rate].exp()
        if op.bound:
            self[op.out][:] = torch.exp(op.bound * (rate * biased).sigmoid())
        else:
            dt[:] = F.softplus(biased).clamp(op.low, op.high)
            self[op.out][:] = torch.exp(-rate * dt)

    @_apply.register
    def _scan(self, op: ops.Scan) -> None:
        heads, dim, views = (
            op.strength.width,
            op.state.rows,
            (op.q, op.k, op.v, op.decay, op.strength),
        )
        inputs, repeats = (
            torch.cat([self[view] for view in views], dim=1),
            heads * dim // op.k.width,
        )
        out = self[op.out].unflatten(1, (heads, -1))
        for chunk, rows in self._each_chunk():
            start, store_at = chunk.stored
            since = self._since_stored(op.state, chunk, inputs[rows])
            q, k, v, decay, strength = since.split([view.width for view in views], dim=1)
            # These as [token, dimension, head, 1]; the state as [dimension, head, column].
            q, k = (
                x.unflatten(1, (-1, dim)).repeat_interleave(repeats, 1).mT[..., None]
                for x in (q, k)
            )
            decay = decay.unflatten(1, (heads, -1)).mT[..., None]
            v, strength = v.unflatten(1, (heads, -1)), strength[..., None]
            state = self._read_state(op.state, chunk).unflatten(1, (heads, -1))
            for i, position in enumerate(range(start + 1, chunk.end + 1)):
                state *= decay[i]
                if op.delta:
                    state += k[i] * (strength[i].sigmoid() * (v[i] - (k[i] * state).sum(0)))
                else:
                    state += k[i] * (strength[i] * v[i])
                if position > chunk.position:
                    out[rows.start + position - chunk.position - 1] = (q[i] * state).sum(0)
                if position in chunk.snapshots:
                    self._write_state(op.state, chunk.snapshots[position], state.flatten(1))
                if position == store_at:
                    self._write_state(op.state, chunk.tables.recurrent, state.flatten(1))
        if op.skip:
            out += self._vectors[op.skip][:, None] * self[op.v].unflatten(1, (heads, -1))

    @_apply.register
    def _select(self, op: ops.Select) -> None:
        self[op.out][:] = self[op.x][self._output_rows()]

    @_apply.register
    def _copy(self, op: ops.Copy) -> None:
        scatters = op.x.buffer.per_output and not op.out.buffer.per_output
        rows = self._output_rows() if scatters else slice(None)
        y = self[op.x] * op.scale
        self[op.out][rows] = self[op.out][rows] + y if op.add else y

    @_apply.register
    def _logsumexp(self, op: ops.LogSumExp) -> None:
        x = self[op.x]
        if op.softcap:
            x[:] = torch.tanh(x / op.softcap) * op.softcap
        self[op.out][:, 0], self[op.out][:, 1] = x.logsumexp(1), x.argmax(1)
