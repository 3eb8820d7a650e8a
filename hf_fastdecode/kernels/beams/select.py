"""Picks each search's best (beam, token) candidates after a scan, best first, with no vocabulary-sized output.

The grid is one program per search. It selects twice: among the tiles of its beams by their tops, and then among the
tokens of those that can hold a candidate, laid end to end. Ties go to the lowest (beam, id).

Where the rules only ban or force tokens, a row's scores rise with its logits, rounding included. One scan of the logits
is then enough: it is `raw`, and its maxima are turned into those of the scores as they are read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import Pointer, Scalar
from ..sampling.arguments import CELL, Rules, Step
from ..sampling.keys import LOWEST_KEY, MAX_ID, NAN_KEY, flip, tie_breaker_of
from ..sampling.lists import sort
from ..sampling.narrow import narrow
from ..sampling.scan import TILE, Summary, row_mass, tiles_of
from ..sampling.scores import INF, accumulate, load_unscaled
from ..sampling.selection import GATHER, Field, as_ranked, bound, collect, list_live, load_rows, locate

TOPS = tl.constexpr(1024)  # read at a time


class Candidates(NamedTuple):
    """Arrays of (item, candidate). Where a search has too few candidates, the rest have score -inf and parent -1."""

    tokens: Pointer
    parents: Pointer  # rows
    totals: Pointer  # running scores
    logprobs: Pointer  # of the last token alone


class Lists(NamedTuple):
    tiles: Pointer  # (row, tile) int32
    live: Pointer  # (row, tile, 2, cell) int32
    packed: Pointer  # (item, 2, room) int64
    room: Scalar


@triton.jit
def _store_norms(rules: Rules, masses: tl.tensor, first: tl.tensor, rows: tl.tensor) -> None:
    start = 0
    while start < rows:
        row = first + tl.minimum(start + tl.arange(0, 16), rows - 1)[:, None]
        peak, mass = row_mass(masses, row, rules.quads)
        tl.store(rules.search.norms + 2 * row, peak)
        tl.store(rules.search.norms + 2 * row + 1, tl.log(mass))
        start += 16
    tl.debug_barrier()


@triton.jit
def _rank_tops(tiles: Field) -> None:
    start = 0
    while start < tiles.size:
        tile = start + tl.arange(0, TOPS)
        inside = tile < tiles.size
        row = tiles.first + tl.where(inside, tile, 0) // tiles_of(tiles.rules.quads)
        tops = as_ranked(tiles.step, tiles.rules, row, tl.load(tiles.maxima + tile, mask=inside))
        tl.store(tiles.maxima + tile, tops, mask=inside)
        start += TOPS
    tl.debug_barrier()


@triton.jit
def _raise_first_tops(tiles: Field, count: tl.tensor) -> None:
    """Where candidates at -inf may be needed, they are those of the first tiles."""
    start = 0
    while start < count:
        tile = start + tl.arange(0, 256)
        tops = tl.load(tiles.maxima + tile, mask=tile < count)
        tl.store(tiles.maxima + tile, tl.maximum(tops, LOWEST_KEY + 1), mask=tile < count)
        start += 256


@triton.jit
def select_candidates(
    step: Step,
    group: tl.tensor,
    rules: Rules,
    summary: Summary,
    lists: Lists,
    out: Candidates,
    raw: tl.constexpr,
    processed: tl.constexpr,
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
    collected = lists.packed + item.to(tl.int64) * 2 * lists.room
    ranked = collected + lists.room
    at = first.to(tl.int64) * tiles_of(rules.quads)
    bulk = tl.arange(0, GATHER)

    tiles = Field(step, rules, first, rows * tiles_of(rules.quads), lists.tiles + at, None, bulk, summary.tops + at)
    if raw:
        _store_norms(rules, summary.raw_masses, first, rows)
        _rank_tops(tiles)
    _, least_top = bound(tiles, search.candidates, TOPS)
    if least_top == LOWEST_KEY:
        _raise_first_tops(tiles, tl.minimum(search.candidates, tiles.size))
        least_top += 1
    size = list_live(tiles, least_top, None, None, TOPS) * TILE
    live = lists.live + at * (2 * TILE)
    field = Field(step, rules, first, size, live, tiles.live, bulk, summary.maxima, None, None, None, raw)

    top, floor = bound(field, search.candidates)
    floor = tl.maximum(floor, least_top)
    count = list_live(field, floor)
    found = lists.room + 1
    if count <= lists.room:
        found = collect(field, count, floor, None, collected, lists.room)
    edge = tl.full((), LOWEST_KEY, tl.int32)
    low, high = edge, edge
    if found > lists.room:
        edge, _above, count = narrow(field, floor, top, search.candidates.to(tl.float32), None)
        found, low, high = 0, edge + 1, tl.full((), NAN_KEY, tl.int32)
    # The ties at the edge go after the tokens above it, and so only the first few of them find room.
    while (low >= edge) & (found < search.candidates):
        count = list_live(field, low)
        found += collect(field, count, low, high, collected + found, search.candidates - found)
        found, low, high = tl.minimum(found, search.candidates), low - 1, edge
    sort(collected, found, ranked)

    start = 0
    while start < search.candidates:
        rank = start + tl.arange(0, 256)
        real = rank < tl.minimum(found, search.candidates)
        place = flip(tie_breaker_of(tl.load(ranked + rank, mask=real, other=MAX_ID)))
        row, cells = locate(field, tl.where(real, place // CELL, -1))
        row = tl.where(real, row, 0)
        tokens = tl.maximum(cells, 0) * CELL + place % CELL
        logprobs, _valid = load_rows(field, row, cells, place % CELL)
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
