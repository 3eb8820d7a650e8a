"""Keeps the tallies of each row's history, so that a step's cost does not depend on its length.

Ids outside the vocabulary are skipped. Only integer atomics are used, whose order does not matter.
"""

import triton
import triton.language as tl

from ..language import ceil_div, is_given
from .arguments import CELL, COUNT_FROM, SATURATED, SEEN_FROM, Rules, Settings, Tallies, setting

BLOCK = tl.constexpr(1024)
REORDER_CELLS = tl.constexpr(8)


@triton.jit
def clear(words: tl.tensor, count: tl.tensor) -> None:
    start = 0
    while start < count:
        at = start + tl.arange(0, BLOCK)
        tl.store(words + at, 0, mask=at < count)
        start += BLOCK
    tl.debug_barrier()


@triton.jit
def record_token(rules: Rules, slot: tl.tensor, token: tl.tensor, position: tl.tensor) -> None:
    tallies = rules.tallies
    if tallies.seen is not None:
        if is_given(tallies.seen) & (position >= setting(rules.settings, slot, SEEN_FROM)):
            tl.atomic_or(tallies.seen + slot * rules.quads * 4 + token // CELL, 1 << (token % CELL), sem="relaxed")
    if tallies.counts is not None:
        if position >= setting(rules.settings, slot, COUNT_FROM):
            at = slot * rules.quads * (4 * CELL) + token
            count = tl.load(tallies.counts + at).to(tl.int32)
            count = tl.maximum(count, tl.load(tallies.overflow + at, mask=count == SATURATED, other=0)) + 1
            tl.store(tallies.overflow + at, count)
            tl.store(tallies.counts + at, tl.minimum(count, SATURATED))


@triton.jit
def record_ids(
    ids: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    stale: tl.tensor,
    slots: tl.tensor,
    uncounted: tl.tensor,
    uncounted_width: tl.tensor,
    vocab: tl.tensor,
    quads: tl.tensor,
    settings: Settings,
    tallies: Tallies,
) -> None:
    """Adds columns `start` to `end` of `ids`, with one program per row. A row whose slot is negative is skipped.

    `uncounted` marks, among each row's first columns, those that are left out of the counts. `stale` tallies
    are cleared first.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = row
    if slots is not None:
        slot = tl.load(slots + row)
        end = tl.where(slot < 0, start, end)
    if stale != 0:
        if tallies.seen is not None:
            clear(tallies.seen + slot * quads * 4, quads * 4)
        if tallies.counts is not None:
            clear((tallies.counts + slot * quads * (4 * CELL)).to(tl.pointer_type(tl.int32)), quads * CELL)
    while start < end:
        position = start + tl.arange(0, BLOCK)
        tokens = tl.load(ids + row * row_stride + position.to(tl.int64) * column_stride, mask=position < end, other=-1)
        known = (tokens >= 0) & (tokens < vocab)
        tokens = tl.where(known, tokens, 0).to(tl.int32)
        if tallies.seen is not None:
            marks = known & (position >= setting(settings, slot, SEEN_FROM))
            tl.atomic_or(tallies.seen + slot * quads * 4 + tokens // CELL, 1 << (tokens % CELL), marks, sem="relaxed")
        if tallies.counts is not None:
            counts = known & (position >= setting(settings, slot, COUNT_FROM))
            if uncounted is not None:
                counts &= (
                    tl.load(uncounted + row * uncounted_width + position, position < uncounted_width, other=0) == 0
                )
            # There are no atomics on bytes: widen the counts into `overflow`, add there, and narrow them again.
            at = slot * quads * (4 * CELL) + tokens
            before = tl.load(tallies.counts + at, mask=counts, other=0).to(tl.int32)
            tl.store(tallies.overflow + at, before, mask=counts & (before < SATURATED))
            tl.debug_barrier()
            tl.atomic_add(tallies.overflow + at, 1, mask=counts)
            tl.debug_barrier()
            after = tl.load(tallies.overflow + at, mask=counts, other=0, volatile=True)
            tl.store(tallies.counts + at, tl.minimum(after, SATURATED), mask=counts)
            tl.debug_barrier()
        start += BLOCK


@triton.jit
def inherit(parents: tl.tensor, width: tl.tensor, quads: tl.tensor, tallies: Tallies, block: tl.constexpr) -> None:
    """Gives each beam its parent's tallies, in place. The grid is (search, run of cells) and `block >= width`."""
    beam = tl.arange(0, block)[:, None]
    rows = tl.program_id(0).to(tl.int64) * width + beam
    sources = tl.load(parents + rows, mask=beam < width, other=0)
    moves = (beam < width) & (sources != rows)
    if tallies.counts is None:
        cells = tl.program_id(1) * REORDER_CELLS * CELL + tl.arange(0, REORDER_CELLS * CELL)[None, :]
    else:
        cells = tl.program_id(1) * REORDER_CELLS + tl.arange(0, REORDER_CELLS)[None, :]
        ids = tl.program_id(1) * REORDER_CELLS * CELL + tl.arange(0, REORDER_CELLS * CELL)[None, :]
        stride = quads * (4 * CELL)
        copied = moves & (ids < stride)
        counts = tl.load(tallies.counts + sources * stride + ids, mask=copied, other=0)
        overflow = tl.load(tallies.overflow + sources * stride + ids, mask=counts == SATURATED)
        tl.debug_barrier()
        tl.store(tallies.counts + rows * stride + ids, counts, mask=copied)
        tl.store(tallies.overflow + rows * stride + ids, overflow, mask=counts == SATURATED)
    if tallies.seen is not None:
        seen = tl.load(tallies.seen + sources * quads * 4 + cells, mask=moves & (cells < quads * 4))
        tl.debug_barrier()
        tl.store(tallies.seen + rows * quads * 4 + cells, seen, mask=moves & (cells < quads * 4))


def count_runs(quads: int, tallies: Tallies) -> int:
    """The second dimension of `inherit`'s grid: a program moves 256 counts a beam, or else 256 words."""
    return ceil_div(4 * quads, REORDER_CELLS.value * (CELL.value if tallies.counts is None else 1))
