"""Picks each search's best (beam, token) candidates after a scan, best first, with no vocabulary-sized output.

The grid is one program per search, which sees its beams' rows laid end to end. Ties go to the lowest (beam, id).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .keys import MAX_ID, NAN_KEY, flip, tie_breaker_of
from .launch import Pointer, Scalar
from .scores import CELL, INF, Rules, Step, accumulate, load_unscaled
from .selection import Field, bound, collect, list_live, load_rows, narrow, sort


class Candidates(NamedTuple):
    """Arrays of (item, candidate). Where a search has too few candidates, the rest have score -inf and parent -1."""

    tokens: Pointer
    parents: Pointer  # rows
    totals: Pointer  # running scores
    logprobs: Pointer  # of the last token alone


class Lists(NamedTuple):
    live: Pointer  # (row, cell) int32
    packed: Pointer  # (item, 2, room) int64
    room: Scalar


@triton.jit
def select_candidates(
    step: Step,
    group: tl.tensor,
    rules: Rules,
    maxima: tl.tensor,
    lists: Lists,
    out: Candidates,
    processed: tl.constexpr,
    sweep: tl.constexpr,
) -> None:
    """`out.logprobs` are those that went into the totals if `processed`, and else those before any penalty."""
    item = tl.program_id(0)
    search = rules.search
    if search.offsets is None:
        first = (item * search.groups + group) * search.width
        rows = search.width
    else:
        first = tl.minimum(tl.maximum(tl.load(search.offsets + item), 0), search.width).to(tl.int32)
        rows = tl.minimum(tl.maximum(tl.load(search.offsets + item + 1), first), search.width).to(tl.int32) - first
    row_cells = rules.quads * 4
    at = first.to(tl.int64) * row_cells
    field = Field(step, rules, first, rows * row_cells, maxima + at, lists.live + at)
    collected = lists.packed + item.to(tl.int64) * 2 * lists.room
    ranked = collected + lists.room

    top, floor = bound(field, search.candidates, sweep)
    count = list_live(field, floor, None, None, sweep)
    found = lists.room + 1
    if count <= lists.room:
        found = collect(field, count, floor, NAN_KEY, collected, lists.room)
    if found > lists.room:
        edge, _above, count = narrow(field, floor, top, search.candidates.to(tl.float32), None)
        # The ties at the edge go after the tokens above it, and so only the first few of them find room.
        found = 0
        low = edge + 1
        high = tl.full((), NAN_KEY, tl.int32)
        while low >= edge:
            count = list_live(field, low, None, None)
            found += collect(field, count, low, high, collected + found, search.candidates - found)
            low -= 1
            high = edge
        found = search.candidates
    sort(collected, found, ranked)

    start = 0
    while start < search.candidates:
        rank = start + tl.arange(0, 256)
        real = rank < tl.minimum(found, search.candidates)
        place = flip(tie_breaker_of(tl.load(ranked + rank, mask=real, other=MAX_ID)))
        row = first + place // (row_cells * CELL)
        row = tl.where(real, row, 0)
        tokens = place % (row_cells * CELL)
        logprobs, _ = load_rows(field, row, tokens // CELL, tokens % CELL)
        totals = accumulate(logprobs, search, row, tokens)
        if not processed:
            logprobs = load_unscaled(step, rules, row, tokens, real)
            if search.norms is not None:
                logprobs = (logprobs - tl.load(search.norms + 2 * row)) - tl.load(search.norms + 2 * row + 1)
        to = item.to(tl.int64) * search.candidates + rank
        wanted = rank < search.candidates
        tl.store(out.tokens + to, tokens, mask=wanted)
        tl.store(out.parents + to, tl.where(real, row, -1), mask=wanted)
        tl.store(out.totals + to, tl.where(real, totals, -INF), mask=wanted)
        tl.store(out.logprobs + to, logprobs, mask=wanted)
        start += 256
