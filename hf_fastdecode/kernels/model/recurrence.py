"""One token's step of recurrent layers: the short convolution and the gated delta rule, and copies for any other.

A table has a row for each block of a step's tokens, and in a decode step each token is a block. A block reads its row's
state from a source slot, and writes the new one to a target slot. So beams change places with no copy, and a step can
be run again or taken back. Padding has neither: it sees zeros, and writes no state.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from ..overlap import admit_next, await_previous

COPIED = tl.constexpr(4096)  # elements by one program
CHANNELS = tl.constexpr(128)  # of a convolution, by one program
# The columns of the table, as in the cache's `Block`. A slot is its address, or 0 for none.
FIRST, TOKENS, BEFORE, RUN, SOURCE, TARGET, FIELDS = map(tl.constexpr, range(7))


class Slots(NamedTuple):
    """One state of one layer. The step computes none of these tensors, so they may be read before `await_previous`."""

    blocks: Pointer  # the table, in int64
    offset: Scalar  # of the state in a slot, in bytes
    size: Scalar
    stored: Pointer  # only for its type


class Heads(NamedTuple):
    """(row, head, dim), with consecutive dims."""

    start: Pointer
    row_stride: Scalar
    head_stride: Scalar
    count: Scalar
    dim: Scalar
    block: Scalar  # dims in a program, as a power of two


@triton.jit
def slot_of(slots: Slots, block: tl.tensor, field: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Points at the state in a block's source or target, and gives its size, which is 0 if there is none."""
    address = tl.load(slots.blocks + block * FIELDS + field)
    return tl.multiple_of((address + slots.offset).to(slots.stored.dtype), 16), tl.where(address != 0, slots.size, 0)


@triton.jit
def copy_state(slots: Slots, rows: tl.tensor, is_new: tl.constexpr, stores: tl.constexpr) -> None:
    """Between the slots and (row, size). The grid is (row, `COPIED` elements)."""
    cell = tl.program_id(1) * COPIED + tl.arange(0, COPIED)
    slot, size = slot_of(slots, tl.program_id(0), TARGET if is_new else SOURCE)
    rows += tl.program_id(0).to(tl.int64) * slots.size
    inside = cell < slots.size
    if stores:
        tl.store(slot + cell, tl.load(rows + cell, mask=inside), mask=cell < size)
    else:
        tl.store(rows + cell, tl.load(slot + cell, mask=cell < size, other=0.0), mask=inside)


@triton.jit
def convolve(
    slots: Slots,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    taps: tl.constexpr,
    block: tl.constexpr,
    silu: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """The state is each channel's last `taps` inputs. The grid is (row, `CHANNELS`), and `block` holds the taps."""
    admit_next(overlaps)
    row, channels = tl.program_id(0).to(tl.int64), slots.size // taps
    channel, tap = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, block)[None, :]
    cell, inside = channel[:, None] * taps + tap, (channel < channels)[:, None] & (tap < taps)
    old, size = slot_of(slots, tl.program_id(0), SOURCE)
    new, _ = slot_of(slots, tl.program_id(0), TARGET)
    earlier = tl.load(old + cell + 1, mask=(tap < taps - 1) & (cell < size), other=0.0)
    factors = tl.load(weight + cell, mask=inside, other=0.0).to(tl.float32)
    await_previous(overlaps)

    newest = tl.load(inputs + row * row_stride + channel, mask=channel < channels, other=0.0)
    window = tl.where(tap == taps - 1, newest[:, None], earlier)
    tl.store(new + cell, window, mask=inside & (cell < size))
    results = tl.sum(window.to(tl.float32) * factors, 1)
    if bias is not None:
        results += tl.load(bias + channel, mask=channel < channels, other=0.0).to(tl.float32)
    if silu:
        results *= tl.sigmoid(results)
    tl.store(out + row * channels + channel, results.to(out.dtype.element_ty), mask=channel < channels)


@triton.jit
def load_head(heads: Heads, token: tl.tensor, head: tl.tensor, of: tl.constexpr, dims: tl.tensor) -> tl.tensor:
    """A token's vector that serves one `of` so many heads."""
    start = heads.start + token * heads.row_stride + head // (of // heads.count) * heads.head_stride
    return tl.load(start + dims, mask=dims < heads.dim, other=0.0).to(tl.float32)


@triton.jit
def delta_rule(
    slots: Slots,
    queries: Heads,
    keys: Heads,
    values: Heads,
    log_decays: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    overlaps: tl.constexpr,
) -> None:
    """With a state S of (key dim, value dim) for each head, and queries and keys of unit length:

        S = decay * S;  S += rate * k (v - k S);  out = q S / sqrt(key dim)

    The columns of S do not meet, so the grid is (row, head x block of them).
    """
    admit_next(overlaps)
    blocks: tl.constexpr = (values.dim + values.block - 1) // values.block
    head, dims = tl.program_id(1) // blocks, tl.arange(0, keys.block)
    column = tl.program_id(1) % blocks * values.block + tl.arange(0, values.block)
    cell = (head * keys.dim + dims[:, None]) * values.dim + column[None, :]
    old, size = slot_of(slots, tl.program_id(0), SOURCE)
    new, _ = slot_of(slots, tl.program_id(0), TARGET)
    inside = (dims < keys.dim)[:, None] & (column < values.dim)[None, :] & (cell < size)
    state = tl.load(old + cell, mask=inside, other=0.0).to(tl.float32)
    await_previous(overlaps)

    at = tl.program_id(0).to(tl.int64) * values.count + head
    query = load_head(queries, tl.program_id(0), head, values.count, dims)
    key = load_head(keys, tl.program_id(0), head, values.count, dims)
    value = load_head(values, tl.program_id(0), head, values.count, column)
    log_decay, rate = tl.load(log_decays + at).to(tl.float32), tl.load(rates + at).to(tl.float32)
    query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * keys.dim)
    key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
    state *= tl.exp(log_decay)
    state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * rate)[None, :]
    tl.store(new + cell, state.to(slots.stored.dtype.element_ty), mask=inside)
    results = tl.sum(state * query[:, None], 0).to(out.dtype.element_ty)
    tl.store(out + at * values.dim + column, results, mask=column < values.dim)
