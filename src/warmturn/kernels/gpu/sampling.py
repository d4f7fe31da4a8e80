"""Samples on the device, as the last launch of a step. `engine/sampler.py` is its reference.

One program takes a whole row, so a token depends on nothing but that row and its `RowSampling`. A
greedy row only reads what `LogSumExp` has found. Any other is copied and adjusted. For top-k and
top-p, one pass then finds a bound, another lists the tokens that reach it, and the search goes on
among those few.

The rows' description is one array of int32: a header, an entry for each row, and then the sets and
deltas that the entries point to.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels.gpu import logit_search
from warmturn.kernels.gpu.buffers import Rows, cells
from warmturn.kernels.gpu.context import LaunchContext
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.logit_search import LOWEST, UNIT_MASS
from warmturn.kernels.ops import Program
from warmturn.kernels.step import MOST_ALTERNATIVES, Bytes, Ints, LogitDeltas, RowSampling, Samples

_MOST_PROGRAMS = 64  # Each needs room for a row, and takes several in turn if there are more.
_TILE = 4096
_USUAL_OFFSETS = 2048  # The description has room for this many for each row, beside its sets.
_INFINITY = tl.constexpr(float("inf"))

# The header has the first row that is described, and their count. These are an entry's fields.
_ENTRY = struct.Struct("<2d4f8i")
_WORDS = tl.constexpr(_ENTRY.size // 4)  # The header is as long as an entry.
_UNIFORM = tl.constexpr(0)  # This and the next are float64.
_TOP_P = tl.constexpr(2)
_TEMPERATURE = tl.constexpr(4)  # This and the next two are float32.
_MIN_P = tl.constexpr(5)
_REPETITION_PENALTY = tl.constexpr(6)
_TOP_K = tl.constexpr(8)
_ALTERNATIVES = tl.constexpr(9)
_TARGET = tl.constexpr(10)
_REPEATED = tl.constexpr(11)  # This and the rest are indices in the description, or 0 for none.
_ALLOWED = tl.constexpr(12)
_PENALTIES = tl.constexpr(13)  # Deltas are a count, the tokens, and then the amounts.
_BIASES = tl.constexpr(14)

# A row's result is its token, that one's log-probability and the log of its total. Then come the
# ids of its alternatives, and their log-probabilities.
_RANKS = tl.constexpr(MOST_ALTERNATIVES)
_RESULT_WORDS = tl.constexpr(3 + 2 * MOST_ALTERNATIVES)


class Workspace(NamedTuple):
    """The sampler's memory on the device."""

    description: Tensor
    results: Tensor  # [output, word]
    candidates: Tensor  # [program, token]: logits as they are adjusted, and then those that remain.
    candidate_ids: Tensor
    maxima: Tensor  # [program, lane]


def allocate(vocab_size: int, outputs: int, device: torch.device) -> Workspace:
    """The description can hold any one row, and as many usual ones as a step has."""
    usual_words = _WORDS.value + 2 * (-(-vocab_size // 32) + _USUAL_OFFSETS + 1)
    rows = (min(outputs, _MOST_PROGRAMS), vocab_size + -vocab_size % 16)
    words = _WORDS.value + outputs * usual_words + 4 * vocab_size
    return Workspace(
        torch.zeros(words, dtype=torch.int32, device=device),
        torch.zeros((outputs, _RESULT_WORDS.value), dtype=torch.int32, device=device),
        torch.empty(rows, dtype=torch.float32, device=device),
        torch.empty(rows, dtype=torch.int32, device=device),
        torch.empty((rows[0], _TILE), dtype=torch.float32, device=device),
    )


def workspace_bytes(vocab_size: int, outputs: int) -> int:
    return sum(tensor.nbytes for tensor in allocate(vocab_size, outputs, torch.device("meta")))


def launch(program: Program, context: LaunchContext, workspace: Workspace) -> Launch:
    """The launch that ends each step. It samples the rows that the description has."""
    vocab_size = program.logits.width
    arguments = {
        "logits": context.rows(program.logits),
        "summary": context.rows(program.summary),
        "sampled": context.sampled,
        "workspace": workspace,
        "vocab_size": vocab_size,
        "TILE": min(triton.next_power_of_2(vocab_size), _TILE),
    }
    return Launch(sample, (min(context.bucket.outputs, _MOST_PROGRAMS),), arguments, warps=8)


def describe(rows: Sequence[RowSampling], first: int, into: Ints) -> tuple[int, int]:
    """Describes as many rows from `first` on as fit. Returns their count, and the words used."""
    end = _WORDS.value * (1 + len(rows) - first)

    def append(part: Bytes | LogitDeltas | None) -> int:
        nonlocal end
        if part is None:
            return 0
        start = end
        if isinstance(part, LogitDeltas):
            count = np.array([len(part.token_ids)], np.int32)
            part = np.concatenate([count, part.token_ids, part.amounts.view(np.int32)]).view("u1")
        end += -(-len(part) // 4)
        if end <= len(into):
            into[start:end].view(np.uint8)[: len(part)] = part
        return int(start)

    entries = []
    for row in rows[first:]:
        used = end
        indices = [append(each) for each in (row.repeated, row.allowed, row.penalties, row.biases)]
        if end > len(into):
            end = used
            break
        floats = (row.uniform, row.top_p, row.temperature, row.min_p, row.repetition_penalty, 0)
        entries.append(_ENTRY.pack(*floats, row.top_k, row.alternatives, row.target, *indices, 0))
    into[:2] = first, len(entries)
    into[_WORDS.value :][: _WORDS.value * len(entries)] = np.frombuffer(b"".join(entries), np.int32)
    return len(entries), int(end)


def read_results(results: Ints) -> Samples:
    floats = results.view(np.float32)
    ids_end = 3 + MOST_ALTERNATIVES
    return Samples(
        results[:, 0], floats[:, 1], floats[:, 2], results[:, 3:ids_end], floats[:, ids_end:]
    )


@triton.jit
def sample(
    logits: Rows,
    summary: Rows,
    sampled: tl.tensor,
    workspace: Workspace,
    vocab_size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Writes each row's result, and also its token to `sampled`, for the next step."""
    description = workspace.description
    program = tl.program_id(0)
    own_start = program * ((vocab_size + 15) // 16 * 16)
    candidates = workspace.candidates + own_start
    scratch = (candidates, workspace.candidate_ids + own_start, workspace.maxima + program * TILE)
    for index in range(program, tl.load(description + 1), tl.num_programs(0)):
        entry = description + _WORDS * (1 + index)
        output = tl.load(description) + index
        result = workspace.results + output * _RESULT_WORDS
        row = cells(logits, output, 0)
        log_total = tl.load(cells(summary, output, 0))
        token = tl.load(cells(summary, output, 1)).to(tl.int32)
        if tl.abs(log_total) < _INFINITY:
            wanted = tl.minimum(tl.load(entry + _ALTERNATIVES), vocab_size)
            if wanted > 0:
                _list_alternatives(row, log_total, wanted, result, scratch, vocab_size, TILE)
            if tl.load(entry + _TARGET) >= 0:
                token = tl.load(entry + _TARGET)
            else:
                token = _choose(row, token, description, entry, scratch, vocab_size, TILE)
        tl.store(sampled + output, token)
        tl.store(result, token)
        tl.store(result + 1, (tl.load(row + token) - log_total).to(tl.int32, bitcast=True))
        tl.store(result + 2, log_total.to(tl.int32, bitcast=True))
        tl.debug_barrier()  # The next row reuses the scratch.


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _double(words: tl.tensor) -> tl.tensor:
    return tl.load(words.to(tl.pointer_type(tl.float64)))


@triton.jit
def _is_in(tokens: tl.tensor, token_set: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(token_set + (tokens >> 5), mask, other=0) >> (tokens & 31)) & 1 != 0


@triton.jit
def _list_alternatives(
    row: tl.tensor,
    log_total: tl.tensor,
    wanted: tl.tensor,
    result: tl.tensor,
    scratch: tl.tensor,
    vocab_size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    candidates, candidate_ids, maxima = scratch
    bound = tl.full((), -_INFINITY, tl.float32)
    if vocab_size > TILE:
        bound = logit_search.bound_of_largest(row, vocab_size, wanted, maxima, TILE)
    count = logit_search.compact(row, vocab_size, bound, candidates, candidate_ids, TILE)
    value = tl.full((), _INFINITY, tl.float32)
    place = tl.full((), -1, tl.int32)
    for rank in range(wanted):
        value, place = logit_search.next_largest(candidates, count, value, place, TILE)
        tl.store(result + 3 + rank, tl.load(candidate_ids + place))
        tl.store(result + 3 + _RANKS + rank, (value - log_total).to(tl.int32, bitcast=True))
    tl.debug_barrier()


@triton.jit
def _choose(
    row: tl.tensor,
    best: tl.tensor,
    description: tl.tensor,
    entry: tl.tensor,
    scratch: tl.tensor,
    vocab_size: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`best` is the first of the row's largest logits. It also wins if no finite logit is left."""
    candidates = scratch[0]
    temperature = _float(entry + _TEMPERATURE)
    allowed = tl.load(entry + _ALLOWED)
    changes = tl.load(entry + _REPEATED) | tl.load(entry + _PENALTIES) | tl.load(entry + _BIASES)
    best_stays = (temperature == 0) & _is_in(best, description + allowed, allowed != 0)
    peak = tl.load(row + best)
    is_changed = (changes != 0) | ((allowed != 0) & ~best_stays)
    # A draw always has a copy: for AMD, Triton 3.6 cannot compile a choice between two pointers.
    if is_changed | (temperature > 0):
        _adjust(row, candidates, description, entry, vocab_size, TILE)
    if is_changed:
        peak, adjusted_best = logit_search.next_largest(candidates, vocab_size, _INFINITY, -1, TILE)
        best = tl.where(peak > -_INFINITY, adjusted_best, best)
    if (temperature > 0) & (tl.abs(peak) < _INFINITY):
        best = _draw(peak, temperature, entry, scratch, vocab_size, TILE)
    return best


@triton.jit
def _adjust(
    row: tl.tensor,
    adjusted: tl.tensor,
    description: tl.tensor,
    entry: tl.tensor,
    vocab_size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Copies a row, with its penalties, its biases and its set of allowed tokens applied."""
    repeated = tl.load(entry + _REPEATED)
    allowed = tl.load(entry + _ALLOWED)
    penalty = _float(entry + _REPETITION_PENALTY)
    for start in range(0, vocab_size, TILE):
        tokens = start + tl.arange(0, TILE)
        is_token = tokens < vocab_size
        values = tl.load(row + tokens, is_token, other=0.0)
        is_repeated = _is_in(tokens, description + repeated, is_token & (repeated != 0))
        is_allowed = _is_in(tokens, description + allowed, is_token & (allowed != 0))
        penalised = tl.where(values > 0, values / penalty, values * penalty)
        values = tl.where(is_repeated, penalised, values)
        values = tl.where(is_allowed | (allowed == 0), values, -_INFINITY)
        tl.store(adjusted + tokens, values, is_token)
    for field in tl.static_range(_PENALTIES, _BIASES + 1):
        tl.debug_barrier()
        offsets = tl.load(entry + field)
        count = tl.load(description + offsets, offsets != 0, other=0)
        for done in range(0, count, TILE):
            places = done + tl.arange(0, TILE)
            is_listed = places < count
            listed = description + offsets + 1 + places
            changed = adjusted + tl.load(listed, is_listed, other=0)
            amounts = tl.load(listed + count, is_listed, other=0).to(tl.float32, bitcast=True)
            sums = tl.load(changed, is_listed, other=0.0) + amounts
            tl.debug_barrier()  # In a small tile, several threads hold each element.
            tl.store(changed, sums, is_listed)
    tl.debug_barrier()


@triton.jit
def _draw(
    peak: tl.tensor,
    temperature: tl.tensor,
    entry: tl.tensor,
    scratch: tl.tensor,
    vocab_size: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Applies top-k, top-p and min-p, and then picks by the uniform, in the adjusted row."""
    row, candidate_ids, maxima = scratch
    top_k = tl.load(entry + _TOP_K)
    top_p = _double(entry + _TOP_P)
    least_weight = _float(entry + _MIN_P)
    whole = (peak, temperature, 0.0)
    count = vocab_size
    low = tl.full((), LOWEST, tl.float32)
    total = tl.full((), 1 << 62, tl.int64)
    is_cut = (top_k > 0) | (top_p < 1)
    if is_cut:
        if top_k > 0:
            bound = logit_search.bound_of_largest(row, count, top_k, maxima, TILE)
        else:  # The tokens below this bound cannot make up half of what top-p leaves out.
            total = logit_search.split(row, count, low, whole, TILE)[0]
            light = (1 - top_p).to(tl.float32) * total.to(tl.float32) / (2 * UNIT_MASS * vocab_size)
            bound = tl.minimum(peak, peak + temperature * tl.log(light))
        count = logit_search.compact(row, count, bound, row, candidate_ids, TILE)
        if top_k > 0:  # Of the tokens that tie with the last, only some are among the k.
            low = logit_search.threshold(row, count, peak, top_k, None, TILE)[0]
            reached = logit_search.split(row, count, low, None, TILE)[0]
            total = logit_search.split(row, count, low, whole, TILE)[0]
            total -= tl.maximum(reached - top_k, 0) * logit_search.mass_of(low, whole)
        if top_p < 1:
            needed = tl.maximum((total.to(tl.float64) * top_p).to(tl.int64), 1)
            last = logit_search.threshold(row, count, peak, needed, whole, TILE)[0]
            least_weight = tl.maximum(least_weight, logit_search.weight_of(last, whole))
    softmax = (peak, temperature, least_weight)
    kept = logit_search.split(row, count, low, softmax, TILE)[0]
    kept = tl.minimum(kept, total)
    skipped = tl.minimum((kept.to(tl.float64) * _double(entry + _UNIFORM)).to(tl.int64), kept - 1)
    high = peak
    if top_k > 0:
        low, above = logit_search.threshold(row, count, peak, skipped + 1, softmax, TILE)
        high = low
        skipped -= above
    token = logit_search.pick(row, count, skipped, low, high, softmax, TILE)
    if is_cut:
        token = tl.load(candidate_ids + token)
    return token
