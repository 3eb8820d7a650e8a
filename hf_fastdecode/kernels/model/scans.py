"""Recurrent layers over runs of tokens, for a prefill: the short convolution, the gated delta rule and Mamba's scan.

A run is cut into blocks of up to `BLOCK` tokens, which `recurrence.py` describes. The state stays in registers from one
block to the next, and is also written after each block that has a target.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar, pipelined
from .recurrence import BEFORE, FIELDS, FIRST, RUN, SOURCE, TARGET, TOKENS, Heads, Slots, slot_of

BLOCK = tl.constexpr(32)
_LEVELS = tl.constexpr(5)  # its logarithm
# What `solve_blocks` leaves for each block and head: two square matrices, and four numbers for each token.
_SCORES, _FACTORS, SOLVED = tl.constexpr(32 * 32), tl.constexpr(2 * 32 * 32), tl.constexpr(2 * 32 * 32 + 4 * 32)


@triton.jit
def _field(slots: Slots, block: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(slots.blocks + block * FIELDS + field).to(tl.int32)


@triton.jit
def _history(
    slots: Slots,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    taps: tl.constexpr,
) -> tl.tensor:
    """The inputs at some tokens of the program's block, counted from its first. Before its run they are the state's."""
    first, before = _field(slots, tl.program_id(0), FIRST), _field(slots, tl.program_id(0), BEFORE)
    in_run = token + before
    seen = tl.load(inputs + (first + token) * row_stride + channel, mask=wanted & (in_run >= 0), other=0.0)
    if before < taps:
        source, size = slot_of(slots, tl.program_id(0), SOURCE)
        cell = channel * taps + taps + in_run
        seen = tl.where(in_run < 0, tl.load(source + cell, mask=wanted & (in_run < 0) & (cell < size), other=0.0), seen)
    return seen


@triton.jit
def convolve_blocks(
    slots: Slots,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    taps: tl.constexpr,
    width: tl.constexpr,
    silu: tl.constexpr,
) -> None:
    """The state is each channel's last `taps` inputs. The grid is (block, `width` channels)."""
    block, channels = tl.program_id(0), slots.size // taps
    tokens = _field(slots, block, TOKENS)
    if tokens == 0:
        return
    token, channel = tl.arange(0, BLOCK)[:, None], (tl.program_id(1) * width + tl.arange(0, width))[None, :]
    exists = channel < channels
    results = tl.zeros([BLOCK, width], tl.float32)
    target, size = slot_of(slots, block, TARGET)
    for tap in tl.static_range(taps):
        seen = _history(slots, inputs, row_stride, token + (tap + 1 - taps), channel, exists & (token < tokens), taps)
        results += seen.to(tl.float32) * tl.load(weight + channel * taps + tap, mask=exists, other=0.0).to(tl.float32)
        if size > 0:
            last = _history(slots, inputs, row_stride, tokens + (tap - taps) + 0 * channel, channel, exists, taps)
            tl.store(target + channel * taps + tap, last, mask=exists)
    if bias is not None:
        results += tl.load(bias + channel, mask=exists, other=0.0).to(tl.float32)
    if silu:
        results *= tl.sigmoid(results)
    cell = (_field(slots, block, FIRST) + token).to(tl.int64) * channels + channel
    tl.store(out + cell, results.to(out.dtype.element_ty), mask=exists & (token < tokens))


@triton.jit
def _load_block(
    heads: Heads, first: tl.tensor, tokens: tl.tensor, head: tl.tensor, of: tl.constexpr, dims: tl.tensor
) -> tl.tensor:
    """(token, dim), of the vectors that serve one `of` so many heads."""
    token = tl.arange(0, BLOCK)[:, None]
    start = heads.start + (first + token) * heads.row_stride + head // (of // heads.count) * heads.head_stride
    return tl.load(start + dims[None, :], mask=(token < tokens) & (dims < heads.dim)[None, :], other=0.0).to(tl.float32)


@triton.jit
def solve_blocks(
    slots: Slots,
    queries: Heads,
    keys: Heads,
    log_decays: tl.tensor,
    rates: tl.tensor,
    solved: tl.tensor,
    heads: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """The part of the chunked delta rule that needs no state. The grid is (block, head).

    With D[i, j] the decay from token j to token i, it finds T = (I + rate * below(K K^T * D))^-1 * rate, and Q K^T * D.
    The inverse is built from those of diagonal blocks that double in size. That is exact, and unlike a power series it
    stays accurate where keys repeat.
    """
    block, head = tl.program_id(0), tl.program_id(1)
    first, tokens = _field(slots, block, FIRST), _field(slots, block, TOKENS)
    if tokens == 0:
        return
    token, dims = tl.arange(0, BLOCK), tl.arange(0, keys.block)
    row, column, at = token[:, None], token[None, :], (first + token) * heads + head
    query, key = (
        _load_block(queries, first, tokens, head, heads, dims),
        _load_block(keys, first, tokens, head, heads, dims),
    )
    rate = tl.load(rates + at, mask=token < tokens, other=0.0).to(tl.float32)
    steps = tl.load(log_decays + at, mask=token < tokens, other=0.0).to(tl.float32)
    # Differences of running sums would lose the digits of a slow decay after a quick one.
    between = tl.cumsum(tl.where(row > column, steps[:, None], 0.0), 0)
    decays = tl.where(row >= column, tl.exp(between), 0.0)
    of_query = tl.rsqrt((tl.sum(query * query, 1) + 1e-6) * keys.dim)
    of_key = tl.rsqrt(tl.sum(key * key, 1) + 1e-6)
    below = (
        tl.dot(key, tl.trans(key), input_precision=precision) * decays * ((rate * of_key)[:, None] * of_key[None, :])
    )
    scores = tl.dot(query, tl.trans(key), input_precision=precision) * decays * (of_query[:, None] * of_key[None, :])
    inverse = tl.where(row == column, 1.0, tl.where((row == column + 1) & (row % 2 == 1), -below, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.where(((row ^ column) >> level == 1) & (row > column), below, 0.0)
        inverse -= tl.dot(inverse, tl.dot(corners, inverse, input_precision="ieee"), input_precision="ieee")

    solved += (block * heads + head).to(tl.int64) * SOLVED
    tl.store(solved + row * BLOCK + column, inverse * rate[None, :])
    tl.store(solved + _SCORES + row * BLOCK + column, scores)
    from_start = tl.exp(tl.cumsum(steps, 0))
    tl.store(solved + _FACTORS + token, from_start * of_key)
    tl.store(solved + _FACTORS + BLOCK + token, from_start * of_query)
    tl.store(solved + _FACTORS + 2 * BLOCK + token, tl.sum(tl.where(row == BLOCK - 1, decays, 0.0), 0) * of_key)
    tl.store(solved + _FACTORS + 3 * BLOCK + token, from_start)


@triton.jit
def delta_rule_runs(
    slots: Slots, queries: Heads, keys: Heads, values: Heads, solved: tl.tensor, out: tl.tensor, precision: tl.constexpr
) -> None:
    """The rest of the chunked delta rule. For each block, with the decays left out of this formula:

        U = T (V - K S);  out = Q S + (Q K^T) U;  S += K^T U

    The grid is (block, head x columns of S), and a run's first block does it all.
    """
    start = tl.program_id(0)
    count = _field(slots, start, RUN)
    if count == 0:
        return
    tiles: tl.constexpr = (values.dim + values.block - 1) // values.block
    head, token, dims = tl.program_id(1) // tiles, tl.arange(0, BLOCK), tl.arange(0, keys.block)
    column, square = (
        tl.program_id(1) % tiles * values.block + tl.arange(0, values.block),
        token[:, None] * BLOCK + token[None, :],
    )
    cell = (head * keys.dim + dims[:, None]) * values.dim + column[None, :]
    inside = (dims < keys.dim)[:, None] & (column < values.dim)[None, :]
    source, size = slot_of(slots, start, SOURCE)
    state = tl.load(source + cell, mask=inside & (cell < size), other=0.0).to(tl.float32)
    for block in pipelined(start, start + count, 0 * count + 1, num_stages=2):
        first, tokens = _field(slots, block, FIRST), _field(slots, block, TOKENS)
        own = solved + (head.to(tl.int64) + block * values.count) * SOLVED
        query = _load_block(queries, first, tokens, head, values.count, dims)
        key = _load_block(keys, first, tokens, head, values.count, dims)
        news = _load_block(values, first, tokens, head, values.count, column)
        news -= tl.dot(key, state, input_precision=precision) * tl.load(own + _FACTORS + token)[:, None]
        news = tl.dot(tl.load(own + square), news, input_precision=precision)
        results = tl.dot(query, state, input_precision=precision) * tl.load(own + _FACTORS + BLOCK + token)[:, None]
        results = tl.dot(tl.load(own + _SCORES + square), news, results, input_precision=precision)
        at = ((first + token[:, None]).to(tl.int64) * values.count + head) * values.dim + column[None, :]
        tl.store(
            out + at, results.to(out.dtype.element_ty), mask=(token < tokens)[:, None] & (column < values.dim)[None, :]
        )
        news *= tl.load(own + _FACTORS + 2 * BLOCK + token)[:, None]
        state = tl.dot(tl.trans(key), news, state * tl.load(own + _FACTORS + 4 * BLOCK - 1), input_precision=precision)
        target, written = slot_of(slots, block, TARGET)
        if written > 0:
            tl.store(target + cell, state.to(slots.stored.dtype.element_ty), mask=inside)


class Scan(NamedTuple):
    """All are contiguous."""

    inputs: Pointer  # (token, channel)
    steps: Pointer  # (token, channel): the time steps
    decays: Pointer  # (channel, dim), or (channel,) if they are `uniform`
    writes: Pointer  # (token, group, dim), where a group is of consecutive channels
    reads: Pointer
    channels: Scalar
    groups: Scalar
    dim: Scalar
    height: Scalar  # channels in a program, which divides those of a group
    width: Scalar  # `dim` as a power of two
    uniform: Scalar


@triton.jit
def scan_runs(slots: Slots, scan: Scan, out: tl.tensor) -> None:
    """Mamba's selective scan, token by token, with a state S of (channel, dim). It serves decode steps too.

        S = exp(step * decay) * S + step * input * write;  out = S . read

    The grid is (block, `height` channels), and a run's first block does it all.
    """
    start = tl.program_id(0)
    count = _field(slots, start, RUN)
    if count == 0:
        return
    channel, dims = tl.program_id(1) * scan.height + tl.arange(0, scan.height), tl.arange(0, scan.width)
    group, inside = tl.program_id(1) * scan.height // (scan.channels // scan.groups), dims < scan.dim
    cell = channel[:, None] * scan.dim + dims[None, :]
    source, size = slot_of(slots, start, SOURCE)
    state = tl.load(source + cell, mask=inside[None, :] & (cell < size), other=0.0).to(tl.float32)
    if scan.uniform:
        decays = tl.load(scan.decays + channel).to(tl.float32)[:, None]
    else:
        decays = tl.load(scan.decays + cell, mask=inside[None, :], other=0.0).to(tl.float32)
    for block in pipelined(start, start + count, 0 * count + 1, num_stages=1):
        first = _field(slots, block, FIRST)
        for token in pipelined(first, first + _field(slots, block, TOKENS), 0 * count + 1, num_stages=3):
            at, shared = token * scan.channels + channel, (token * scan.groups + group) * scan.dim + dims
            step = tl.load(scan.steps + at).to(tl.float32)
            write = tl.load(scan.writes + shared, mask=inside, other=0.0).to(tl.float32)
            read = tl.load(scan.reads + shared, mask=inside, other=0.0).to(tl.float32)
            state *= tl.exp(step[:, None] * decays)
            state += (step * tl.load(scan.inputs + at).to(tl.float32))[:, None] * write[None, :]
            tl.store(out + at, tl.sum(state * read[None, :], 1))
        target, written = slot_of(slots, block, TARGET)
        if written > 0:
            tl.store(target + cell, state.to(slots.stored.dtype.element_ty), mask=inside[None, :])
