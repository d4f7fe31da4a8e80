"""Works out, from a model's mixers, what its pages of KV hold and how large a pool block is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.cache.kv_format import KvFormat
from warmturn.cache.layout import Heads, Layout, block_bytes_per_token
from warmturn.errors import SetupError
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.model.attention import AttentionLayer, Kv
from warmturn.model.compressed import CompressedAttention
from warmturn.model.graph import Entries
from warmturn.model.latent import LatentAttention
from warmturn.model.parts import Block

_BLOCK_BYTES_WITHOUT_KV = 16 << 10


@dataclass(frozen=True)
class Pages:
    """How a model's full and window KV lie in the pool."""

    layout: Layout  # It has no recurrent state yet.
    kv_format: KvFormat
    block_bytes: int
    heads: Heads
    windows: int  # The number of layers that have a sliding window.


def lay_out_pages(mixers: Sequence[Block | None], kv_dtype: str) -> Pages:
    """A model with sparse attention has pages of parts, and any other has pages of KV heads."""
    sparse = [each for each in mixers if isinstance(each, LatentAttention | CompressedAttention)]
    if entries := [each for mixer in sparse for each in mixer.entries]:
        return _pages_of_parts(entries, KvFormat(kv_dtype))
    cached = [
        mixer.kv
        for mixer in mixers
        if isinstance(mixer, LatentAttention)
        or (isinstance(mixer, AttentionLayer) and not mixer.borrows_kv)
    ]
    return _pages_of_heads(cached, KvFormat.for_heads(kv_dtype, (kv.head_dim for kv in cached)))


def _pages_of_heads(cached: list[Kv], kv_format: KvFormat) -> Pages:
    full, window = ([kv for kv in cached if bool(kv.window) == slides] for slides in (False, True))
    block_bytes = PAGE_TOKENS * kv_format.size_bytes(_block_elements(full, window))
    layout = Layout(
        full_bytes_per_token=kv_format.size_bytes(sum(kv.elements for kv in full)),
        window_bytes_per_token=kv_format.size_bytes(sum(kv.elements for kv in window)),
        window=window[0].window if window else None,
    )
    full_dim, window_dim = (
        (each or cached)[0].head_dim if cached else 0 for each in (full, window)
    )
    heads = Heads(full_dim, window_dim, is_latent=any(kv.is_latent for kv in full))
    return Pages(layout, kv_format, block_bytes or _BLOCK_BYTES_WITHOUT_KV, heads, len(window))


def _block_elements(*classes: list[Kv]) -> int:
    """For each token. A block holds whole K or V heads, and is one layer's if all are alike."""
    layers = [kv for each in classes for kv in each]
    size = math.lcm(math.gcd(*(kv.elements for kv in layers)), *(kv.head_dim for kv in layers))
    if any(
        len(set(each)) > 1 or sum(kv.elements for kv in each) % size for each in classes if each
    ):
        shapes = sorted({f"{kv.heads} heads of {kv.head_dim}" for kv in layers})
        raise SetupError(f"layers with {' and '.join(shapes)} cannot share one pool")
    return size


def _pages_of_parts(entries: list[Entries], kv_format: KvFormat) -> Pages:
    full, window = (
        tuple(each.slice_width for each in entries if bool(each.window) == slides)
        for slides in (False, True)
    )
    full_bytes, window_bytes = (sum(map(kv_format.slice_bytes, each)) for each in (full, window))
    layout = Layout(full_bytes, window_bytes, max(each.window for each in entries) or None)
    heads = Heads(is_latent=True, full_parts=full, window_parts=window)
    block_bytes = PAGE_TOKENS * block_bytes_per_token(layout)
    return Pages(layout, kv_format, block_bytes, heads, len(window))
