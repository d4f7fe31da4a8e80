"""Moves cached KV to other positions, for CacheBlend.

A rotary embedding turns a key by angles in proportion to its position, so a cached key is moved by
turning it further by the distance. This is plain PyTorch on the pool's tensor. Every back end lays
that out alike, and a GPU runs it in order with the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.kv import KvPieces, Places
from warmturn.kernels.ops import Program, View
from warmturn.kernels.step import PAGE_TOKENS, Floats, Ints


class KvRange(NamedTuple):
    """Consecutive positions of a sequence, with its table of full KV."""

    table: Ints  # [page, block]
    positions: range


@dataclass(frozen=True)
class _Layer:
    """An attention layer that stores KV, with the rotary embedding of its keys if it has one."""

    op: ops.Attention
    rotate: ops.Rotate | None
    angles: ops.Angles | None
    ops_between: tuple[ops.Op | ops.Exchange, ...]  # After `rotate`, and before `op`.


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """PyTorch's threads would spin beside those of the kernels, and slow both down."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class KvMover:
    """Reads and writes the full-attention KV of a program that has no other state."""

    def __init__(self, program: Program, pool: Tensor):
        self._layers = _layers(program)
        self._device = pool.device
        dim = self._layers[0].op.head_dim  # Layers of one class are all alike.
        self._keys = KvPieces(pool, program.kv_format, dim, are_keys=True)
        self._values = KvPieces(pool, program.kv_format, dim, are_keys=False)
        self._frequencies = {
            each.angles: each.angles.frequencies.read().double()
            for each in self._layers
            if each.angles
        }

    @property
    def layers(self) -> int:
        """How many layers store KV."""
        return len(self._layers)

    @_on_one_thread()
    def move(self, source: KvRange, target: KvRange) -> None:
        """Copies every layer's KV, with the keys as they would be at the target's positions."""
        distance = target.positions.start - source.positions.start
        # A rope's scale, as YaRN has, is in the keys already.
        turns = {
            angles: torch.stack([(distance * each).cos(), (distance * each).sin()])
            .float()
            .to(self._device)
            for angles, each in self._frequencies.items()
        }
        sources, targets = self._slots(source), self._slots(target)
        for layer in self._layers:
            keys = self._keys.read(self._places(layer, sources))
            if layer.rotate and layer.angles:
                _turn(keys, layer.rotate, *turns[layer.angles])
            self._keys.write(self._places(layer, targets), keys)
            if not layer.op.latent:
                self._values.copy(self._places(layer, sources, 1), self._places(layer, targets, 1))

    @_on_one_thread()
    def keys(self, layer: int, tokens: KvRange) -> Tensor:
        """A copy of one layer's keys in float32, as [token, head, dimension]."""
        return self._keys.read(self._places(self._layers[layer], self._slots(tokens)))

    @_on_one_thread()
    def deviations(self, layer: int, tokens: KvRange, earlier: Tensor) -> Floats:
        """The squared distance of each token's keys from what `keys` gave earlier."""
        return (self.keys(layer, tokens) - earlier).square().sum((1, 2)).cpu().numpy()

    def _slots(self, tokens: KvRange) -> tuple[Tensor, Tensor]:
        """The blocks of each token's page, and its place in that page."""
        positions = torch.arange(tokens.positions.start, tokens.positions.stop)
        blocks = torch.from_numpy(tokens.table)[positions // PAGE_TOKENS].long()
        return blocks.to(self._device), (positions[:, None] % PAGE_TOKENS).to(self._device)

    def _places(self, layer: _Layer, slots: tuple[Tensor, Tensor], half: int = 0) -> Places:
        """Where each token and head has its key, or with a `half` of 1 its value."""
        op = layer.op
        heads = torch.arange(op.kv_heads, device=self._device)
        pieces = op.offset // self._keys.piece_bytes + heads * (1 if op.latent else 2) + half
        per_block = self._keys.per_block
        return slots[0][:, pieces // per_block], pieces % per_block, slots[1]


def keys_can_move(program: Program) -> bool:
    """Whether each layer stores its keys just as their rotary embedding left them."""
    return not any(
        isinstance(value, View) and _overlap(value, layer.op.k)
        for layer in _layers(program)
        for op in layer.ops_between
        for value in vars(op).values()
    )


def _layers(program: Program) -> list[_Layer]:
    layers = []
    angles: dict[View, ops.Angles] = {}
    first = 0  # Of the ops since the last attention.
    for index, op in enumerate(program.ops):
        if isinstance(op, ops.Angles):
            angles[op.out] = op
        if not isinstance(op, ops.Attention):
            continue
        layer = _Layer(op, None, None, ())
        for at in reversed(range(first, index)):
            if isinstance(each := program.ops[at], ops.Rotate) and _overlap(each.x, op.k):
                layer = _Layer(op, each, angles[each.angles], program.ops[at + 1 : index])
        if op.k:
            layers.append(layer)
        first = index + 1
    return layers


def _overlap(a: View, b: View | None) -> bool:
    if b is None or a.buffer != b.buffer:
        return False
    return a.start < b.start + b.width and b.start < a.start + a.width


def _turn(keys: Tensor, op: ops.Rotate, cos: Tensor, sin: Tensor) -> None:
    x = keys[..., op.start : op.start + op.angles.width]
    a, b = (x[..., ::2], x[..., 1::2]) if op.interleaved else x.chunk(2, dim=-1)
    a_sin = a * sin  # The rest is in place, which is faster.
    a.mul_(cos).sub_(b * sin)
    b.mul_(cos).add_(a_sin)
