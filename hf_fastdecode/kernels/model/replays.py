"""Recurrent layers in a verify step, whose drafts may be rejected: the convolution, the delta rule and Mamba's scan.

A row's slot lags behind its tokens. Its *log* is a ring with a few float32 numbers for each recent token, from which
that token's update can be made again. A program first redoes the tokens between its source slot and the step, and then
computes and logs the new ones. On the way it writes the state at one accepted token to the target slot.

All places are indices among a row's generated tokens. `cache/states.py` gives the size of a log's entries.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar, pipelined
from ..overlap import admit_next, await_previous
from .recurrence import FIELDS, FIRST, SOURCE, TARGET, TOKENS, Heads, Slots, load_head, slot_of
from .scans import Scan

AT, UNTIL = tl.constexpr(2), tl.constexpr(3)  # the table's other columns, as in the cache's `Replay`
CHANNELS = tl.constexpr(64)  # of a convolution, by one program


class Logs(NamedTuple):
    rings: Pointer  # (row, 2) in int64: the address of its log, and the tokens that it holds
    clock: Pointer  # the place of each of the step's tokens
    offset: Scalar  # of this state's part of an entry, in numbers
    stride: Scalar  # of entries


class _Row(NamedTuple):
    first: Scalar  # among the step's tokens
    tokens: Scalar
    at: Scalar  # the tokens before this place are in the source,
    until: Scalar  # and those before this one go to the target
    step: Scalar  # the place of its first token
    log: Pointer
    ring: Scalar
    stride: Scalar


@triton.jit
def _row(slots: Slots, logs: Logs) -> _Row:
    fields, ring = slots.blocks + tl.program_id(0) * FIELDS, logs.rings + 2 * tl.program_id(0)
    first, log = tl.load(fields + FIRST), tl.load(ring).to(tl.pointer_type(tl.float32)) + logs.offset
    return _Row(
        first,
        tl.load(fields + TOKENS).to(tl.int32),
        tl.load(fields + AT).to(tl.int32),
        tl.load(fields + UNTIL).to(tl.int32),
        tl.load(logs.clock + first).to(tl.int32),
        log,
        tl.load(ring + 1).to(tl.int32),
        logs.stride,
    )


@triton.jit
def _entry(row: _Row, place: tl.tensor) -> tl.tensor:
    return row.log + (place % row.ring).to(tl.int64) * row.stride


@triton.jit
def _seen(
    slots: Slots,
    row: _Row,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    place: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    taps: tl.constexpr,
) -> tl.tensor:
    """A convolution's inputs at these places."""
    source, _ = slot_of(slots, tl.program_id(0), SOURCE)
    is_new, is_logged, tap = place >= row.step, place >= row.at, taps + place - row.at
    new = tl.load(inputs + (row.first + place - row.step) * row_stride + channel, mask=wanted & is_new, other=0.0)
    logged = tl.load(_entry(row, tl.maximum(place, 0)) + channel, mask=wanted & is_logged & ~is_new, other=0.0)
    old = tl.load(source + channel * taps + tap, mask=wanted & ~is_logged & (tap >= 0), other=0.0)
    return tl.where(is_new, new.to(tl.float32), tl.where(is_logged, logged, old.to(tl.float32)))


@triton.jit
def convolve_drafts(
    slots: Slots,
    logs: Logs,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    taps: tl.constexpr,
    width: tl.constexpr,
    silu: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """An entry is the token's inputs. The grid is (row, `CHANNELS`), and `width` holds a row's tokens or the taps."""
    admit_next(overlaps)
    row, channels = _row(slots, logs), slots.size // taps
    await_previous(overlaps)
    if row.tokens == 0:
        return
    token, channel = tl.arange(0, width)[:, None], (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    exists = channel < channels
    real, kept = exists & (token < row.tokens), exists & (token < taps)
    results = tl.zeros([width, CHANNELS], tl.float32)
    seen = results
    for tap in tl.static_range(taps):
        seen = _seen(slots, row, inputs, row_stride, row.step + token + (tap + 1 - taps), channel, real, taps)
        results += seen * tl.load(weight + channel * taps + tap, mask=exists, other=0.0).to(tl.float32)
    state = _seen(slots, row, inputs, row_stride, row.until - taps + token, channel, kept, taps)
    if bias is not None:
        results += tl.load(bias + channel, mask=exists, other=0.0).to(tl.float32)
    if silu:
        results *= tl.sigmoid(results)
    target, _ = slot_of(slots, tl.program_id(0), TARGET)
    tl.store(out + (row.first + token) * channels + channel, results.to(out.dtype.element_ty), mask=real)
    tl.store(_entry(row, row.step + token) + channel, seen, mask=real)
    tl.store(target + channel * taps + token, state.to(slots.stored.dtype.element_ty), mask=kept)


@triton.jit
def _keep(slots: Slots, row: _Row, place: tl.tensor, state: tl.tensor, cell: tl.tensor, inside: tl.tensor) -> None:
    """For the state before this place."""
    if place == row.until:
        target, _ = slot_of(slots, tl.program_id(0), TARGET)
        tl.store(target + cell, state.to(slots.stored.dtype.element_ty), mask=inside)


@triton.jit
def delta_rule_drafts(
    slots: Slots,
    logs: Logs,
    queries: Heads,
    keys: Heads,
    values: Heads,
    log_decays: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    overlaps: tl.constexpr,
) -> None:
    """An entry has each head's decay, then its unit key, and then `rate * (v - k S)`. The grid is `delta_rule`'s."""
    admit_next(overlaps)
    blocks: tl.constexpr = (values.dim + values.block - 1) // values.block
    row, head, dims = _row(slots, logs), tl.program_id(1) // blocks, tl.arange(0, keys.block)
    column = tl.program_id(1) % blocks * values.block + tl.arange(0, values.block)
    cell = (head * keys.dim + dims[:, None]) * values.dim + column[None, :]
    has_dim, has_column = dims < keys.dim, column < values.dim
    of_key, of_news = values.count + head * keys.dim + dims, values.count * (1 + keys.dim) + head * values.dim + column
    source, size = slot_of(slots, tl.program_id(0), SOURCE)
    inside, one = has_dim[:, None] & has_column[None, :] & (cell < size), 0 * row.at + 1
    state = tl.load(source + cell, mask=inside, other=0.0).to(tl.float32)
    for place in pipelined(row.at, tl.where(row.tokens > 0, row.step, 0), one, num_stages=3):
        entry = _entry(row, place)
        key, news = tl.load(entry + of_key, has_dim, 0.0), tl.load(entry + of_news, has_column, 0.0)
        _keep(slots, row, place, state, cell, inside)
        state = state * tl.load(entry + head) + key[:, None] * news[None, :]
    _keep(slots, row, row.step, state, cell, inside)
    await_previous(overlaps)

    for index in pipelined(0 * one, row.tokens, one, num_stages=3):
        token, entry = row.first + index, _entry(row, row.step + index)
        at = token * values.count + head
        query = load_head(queries, token, head, values.count, dims)
        key = load_head(keys, token, head, values.count, dims)
        value = load_head(values, token, head, values.count, column)
        decay, rate = tl.exp(tl.load(log_decays + at).to(tl.float32)), tl.load(rates + at).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * keys.dim)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        state *= decay
        news = (value - tl.sum(state * key[:, None], 0)) * rate
        state += key[:, None] * news[None, :]
        results = tl.sum(state * query[:, None], 0).to(out.dtype.element_ty)
        tl.store(out + at * values.dim + column, results, mask=has_column)
        tl.store(entry + head, decay)  # Each program of a head writes the same bits.
        tl.store(entry + of_key, key, mask=has_dim)
        tl.store(entry + of_news, news, mask=has_column)
        _keep(slots, row, row.step + index + 1, state, cell, inside)


@triton.jit
def scan_drafts(slots: Slots, logs: Logs, scan: Scan, out: tl.tensor) -> None:
    """An entry has each channel's time step, then that times its input, and then each group's `writes`.

    The grid is (row, `height` channels).
    """
    row = _row(slots, logs)
    if row.tokens == 0:
        return
    channel, dims = tl.program_id(1) * scan.height + tl.arange(0, scan.height), tl.arange(0, scan.width)
    group, has_dim = tl.program_id(1) * scan.height // (scan.channels // scan.groups), dims < scan.dim
    cell, of_write = channel[:, None] * scan.dim + dims[None, :], 2 * scan.channels + group * scan.dim + dims
    source, size = slot_of(slots, tl.program_id(0), SOURCE)
    inside, one = has_dim[None, :] & (cell < size), 0 * row.at + 1
    state = tl.load(source + cell, mask=inside, other=0.0).to(tl.float32)
    if scan.uniform:
        decays = tl.load(scan.decays + channel).to(tl.float32)[:, None]
    else:
        decays = tl.load(scan.decays + cell, mask=inside, other=0.0).to(tl.float32)
    for place in pipelined(row.at, row.step, one, num_stages=3):
        entry = _entry(row, place)
        step, amount = tl.load(entry + channel), tl.load(entry + scan.channels + channel)
        write = tl.load(entry + of_write, mask=has_dim, other=0.0)
        _keep(slots, row, place, state, cell, inside)
        state = state * tl.exp(step[:, None] * decays) + amount[:, None] * write[None, :]
    _keep(slots, row, row.step, state, cell, inside)

    for index in pipelined(0 * one, row.tokens, one, num_stages=3):
        token, entry = row.first + index, _entry(row, row.step + index)
        at, shared = token * scan.channels + channel, (token * scan.groups + group) * scan.dim + dims
        step = tl.load(scan.steps + at).to(tl.float32)
        amount = step * tl.load(scan.inputs + at).to(tl.float32)
        write = tl.load(scan.writes + shared, mask=has_dim, other=0.0).to(tl.float32)
        read = tl.load(scan.reads + shared, mask=has_dim, other=0.0).to(tl.float32)
        state = state * tl.exp(step[:, None] * decays) + amount[:, None] * write[None, :]
        tl.store(out + at, tl.sum(state * read[None, :], 1))
        tl.store(entry + channel, step)
        tl.store(entry + scan.channels + channel, amount)
        tl.store(entry + of_write, write, mask=has_dim)  # Each program of a group writes the same bits.
        _keep(slots, row, row.step + index + 1, state, cell, inside)
