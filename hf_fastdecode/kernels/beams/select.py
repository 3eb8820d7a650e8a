"""Picks each search's best (beam, token) candidates after a scan, best first, with no vocabulary-sized output.

The grid is one program per search. It selects twice: among the tiles of its beams by their tops, and then among the
tokens of those that can hold a candidate, laid end to end. Ties go to the lowest (beam, id).

Where the rules only ban or force tokens, a row's scores rise with its logits, rounding included. One scan of the logits
is then enough: it is `raw`, and its maxima are turned into those of the scores here.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import Pointer, Scalar
from ..sampling.keys import LOWEST_KEY, MAX_ID, NAN_KEY, NO_KEY, flip, tie_breaker_of, to_key, to_score
from ..sampling.lists import sort
from ..sampling.narrow import narrow
from ..sampling.scan import TILE, Summary, row_mass, tiles_of
from ..sampling.scores import CELL, INF, Rules, Step, accumulate, is_forced, load_unscaled, ranking_scores
from ..sampling.selection import Field, bound, collect, list_live, load_rows, locate


class Candidates(NamedTuple):
    """Arrays of (item, candidate). Where a search has too few candidates, the rest have score -inf and parent -1."""

    tokens: Pointer
    parents: Pointer  # rows
    totals: Pointer  # running scores
    logprobs: Pointer  # of the last token alone


class Lists(NamedTuple):
    tiles: Pointer  # (row, tile) int32
    maxima: Pointer  # (row, tile, cell) int32
    live: Pointer  # twice that
    packed: Pointer  # (item, 2, room) int64
    room: Scalar


@triton.jit
def _store_norms(rules: Rules, masses: tl.tensor, first: tl.tensor, rows: tl.tensor, block: tl.constexpr) -> None:
    start = 0
    while start < rows:
        row = first + tl.minimum(start + tl.arange(0, block), rows - 1)[:, None]
        peak, mass = row_mass(masses, row, rules.quads)
        tl.store(rules.search.norms + 2 * row, peak)
        tl.store(rules.search.norms + 2 * row + 1, tl.log(mass))
        start += block
    tl.debug_barrier()


@triton.jit
def _as_ranked(step: Step, rules: Rules, row: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """From a raw scan's maxima to the keys that the same tokens are ranked by."""
    logits = to_score(keys)
    x = (logits - tl.load(rules.search.norms + 2 * row)) - tl.load(rules.search.norms + 2 * row + 1)
    if step.banned is not None:
        x = tl.where(is_forced(step, row), logits, x)
    x = tl.where(logits == -INF, -INF, x)  # a ban holds in a row with NaN too
    return tl.where(keys == NO_KEY, NO_KEY, to_key(ranking_scores(x, rules.search, row, None)))


@triton.jit
def _rank_tops(tiles: Field, block: tl.constexpr) -> None:
    start = 0
    while start < tiles.size:
        tile = start + tl.arange(0, block)
        inside = tile < tiles.size
        row = tiles.first + tl.where(inside, tile, 0) // tiles_of(tiles.rules.quads)
        tops = _as_ranked(tiles.step, tiles.rules, row, tl.load(tiles.maxima + tile, mask=inside))
        tl.store(tiles.maxima + tile, tops, mask=inside)
        start += block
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
def _copy_maxima(field: Field, maxima: tl.tensor, raw: tl.constexpr, sweep: tl.constexpr) -> None:
    row_cells = field.rules.quads * 4
    start = 0
    while start < field.size:
        tile = start + TILE * tl.arange(0, sweep // TILE)[:, None]
        within = tl.arange(0, TILE)[None, :]
        row, cells = locate(field, tl.where(tile < field.size, tile, 0))
        cells = cells // TILE * TILE + within  # which tells the compiler that the loads are aligned
        keys = tl.load(maxima + row.to(tl.int64) * row_cells + cells, mask=cells < row_cells, other=NO_KEY)
        if raw:
            keys = _as_ranked(field.step, field.rules, row, keys)
        tl.store(field.maxima + tile + within, keys, mask=tile < field.size)
        start += sweep
    tl.debug_barrier()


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
    sweep: tl.constexpr,
    cells_at_once: tl.constexpr,
) -> None:
    """`out.logprobs` are those that went into the totals if `processed`, and else those before any penalty.

    It reads `sweep` maxima at a time.
    """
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
    bulk = tl.arange(0, cells_at_once)

    tiles = Field(step, rules, first, rows * tiles_of(rules.quads), lists.tiles + at, None, bulk, summary.tops + at)
    if raw:
        _store_norms(rules, summary.raw_masses, first, rows, sweep // 256)
        _rank_tops(tiles, sweep // 4)
    _, least_top = bound(tiles, search.candidates, sweep // 4)
    if least_top == LOWEST_KEY:
        _raise_first_tops(tiles, tl.minimum(search.candidates, tiles.size))
        least_top += 1
    size = list_live(tiles, least_top, None, None, sweep // 4) * TILE
    field = Field(step, rules, first, size, lists.live + at * (2 * TILE), tiles.live, bulk, lists.maxima + at * TILE)
    _copy_maxima(field, summary.maxima, raw, sweep)

    top, floor = bound(field, search.candidates, sweep)
    floor = tl.maximum(floor, least_top)
    count = list_live(field, floor, None, None, sweep)
    found = lists.room + 1
    if count <= lists.room:
        found = collect(field, count, floor, None, collected, lists.room, cells_at_once)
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
