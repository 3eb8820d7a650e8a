"""Picks each search's best (beam, token) candidates after a scan, best first, with no vocabulary-sized output.

The grid is (search, part). A program selects twice: among the tiles of the search's beams by their tops, and then among
the tokens of its share of those that can hold a candidate, laid end to end. It sorts what it finds, and if there are
several parts `merge_candidates` follows. Ties go to the lowest (beam, id).

Where the rules only ban or force tokens, a row's scores rise with its logits, rounding included. One scan of the logits
is then enough: it is `raw`, and its maxima are turned into those of the scores as they are read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from ..overlap import admit_next, await_previous
from ..sampling.arguments import CELL, Rules, Search, Step
from ..sampling.keys import LOWEST_KEY, MAX_ID, NAN_KEY, flip, key_of, tie_breaker_of
from ..sampling.lists import sort
from ..sampling.scan import TILE, Summary, row_mass, tiles_of
from ..sampling.scores import INF, accumulate, load_unscaled
from ..sampling.selection import GATHER, Field, as_ranked, bound, collect, list_live, load_rows, total_of

TOPS = tl.constexpr(1024)  # read at a time
FEW_TILES = tl.constexpr(16)
MOST_PARTS = tl.constexpr(16)
MERGED = tl.constexpr(128)  # entries at a time


class Candidates(NamedTuple):
    """Arrays of (item, candidate). Where a search has too few candidates, the rest have score -inf and parent -1."""

    tokens: Pointer
    parents: Pointer  # rows
    totals: Pointer  # running scores
    logprobs: Pointer  # of the last token alone


class Lists(NamedTuple):
    tiles: Pointer  # (row, tile, part, 2) int32: ranked tops, and the tiles that are picked
    live: Pointer  # (row, tile, 2, cell) int32
    packed: Pointer  # (item, part, 2, room) int64: collected, then sorted
    room: Scalar
    counts: Pointer  # (item, part): how many of the sorted entries can be candidates; None with one part


@triton.jit
def _rows_of(search: Search, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first row of this program's search, and their number."""
    item = tl.program_id(0)
    if search.offsets is None:
        first = (item * search.groups + group) * search.width
        rows = search.width
    else:
        first = tl.minimum(tl.maximum(tl.load(search.offsets + item), 0), search.width).to(tl.int32)
        rows = tl.minimum(tl.maximum(tl.load(search.offsets + item + 1), first), search.width).to(tl.int32) - first
    return first, rows


@triton.jit
def _store_norms(rules: Rules, masses: tl.tensor, first: tl.tensor, rows: tl.tensor, block: tl.constexpr) -> None:
    """All parts of a search store the same."""
    start = 0
    while start < rows:
        row = first + tl.minimum(start + tl.arange(0, block), rows - 1)[:, None]
        peak, mass = row_mass(masses, row, rules.quads)
        tl.store(rules.search.norms + 2 * row, peak)
        tl.store(rules.search.norms + 2 * row + 1, tl.log(mass))
        start += block
    tl.debug_barrier()


@triton.jit
def _copy_tops(tiles: Field, tops: tl.tensor, raw: tl.constexpr, block: tl.constexpr) -> None:
    start = 0
    while start < tiles.size:
        tile = start + tl.arange(0, block)
        inside = tile < tiles.size
        keys = tl.load(tops + tile, mask=inside)
        if raw:
            row = tiles.first + tl.where(inside, tile, 0) // tiles_of(tiles.rules.quads)
            keys = as_ranked(tiles.step, tiles.rules, row, keys)
        tl.store(tiles.maxima + tile, keys, mask=inside)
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
def _shortlist(field: Field, low: tl.tensor, fills: tl.tensor, out: tl.tensor, room: tl.tensor) -> tl.tensor:
    """Sorts at least the field's best tokens that reach `low` into `out + room`. Returns their number.

    If too many reach it, the last candidate among those that found room is an *edge*, and it tries again above that.
    Ties at the edge make up a lack, and only the first few of them find room. If it `fills`, -inf is the first edge.
    """
    wanted, found, high, space = field.rules.search.candidates, 0, tl.full((), NAN_KEY, tl.int32), room
    edge, has_edge, again = tl.full((), LOWEST_KEY, tl.int32), fills, tl.full((), True, tl.int1)
    needs_bound = field.size > FEW_TILES * TILE  # Among few tiles, few cells are likely to reach `low` as it is.
    may_need_bound = ~needs_bound
    while again:
        if needs_bound:
            _top, higher = bound(field, wanted)
            low = tl.maximum(low, higher)
        count = list_live(field, low)
        needs_bound, may_need_bound = may_need_bound & (count > tl.maximum(wanted, GATHER // 2)), ~again
        if ~needs_bound:
            more, takes_ties = collect(field, count, low, high, out + found, space), low == edge
            lacks, overflows = has_edge & ~takes_ties & (more < wanted), ~takes_ties & (more > room)
            found, again = found + tl.minimum(more, space), lacks | overflows
            if lacks:
                low, high, space = edge, edge, wanted - found
            else:
                sort(out, found, out + room)
            if overflows:
                edge, has_edge, found = key_of(tl.load(out + room + wanted - 1)), overflows, 0
                low = edge + 1
    return found


@triton.jit
def _store(
    beams: Field, packed: tl.tensor, rank: tl.tensor, real: tl.tensor, out: Candidates, processed: tl.constexpr
) -> None:
    """Entries of a shortlist, or where they are not `real` the lack of one, unless their rank is too low."""
    search, span = beams.rules.search, tiles_of(beams.rules.quads) * TILE * CELL
    wanted = rank < search.candidates
    real &= wanted
    place = tl.where(real, flip(tie_breaker_of(packed)), 0)
    row, tokens = tl.where(real, beams.first + place // span, 0), place % span
    logprobs, _valid = load_rows(beams, row, tl.where(real, tokens // CELL, -1), tokens % CELL)
    totals = accumulate(logprobs, search, row, tokens)
    if not processed:
        logprobs = load_unscaled(beams.step, beams.rules, row, tokens, real)
        if search.norms is not None:
            logprobs = (logprobs - tl.load(search.norms + 2 * row)) - tl.load(search.norms + 2 * row + 1)
    to = tl.program_id(0).to(tl.int64) * search.candidates + rank
    tl.store(out.tokens + to, tokens, mask=wanted)
    tl.store(out.parents + to, tl.where(real, row, -1), mask=wanted)
    tl.store(out.totals + to, tl.where(real, totals, -INF), mask=wanted)
    tl.store(out.logprobs + to, logprobs, mask=wanted)


@triton.jit
def select_candidates(
    step: Step,
    group: tl.tensor,
    rules: Rules,
    lists: Lists,
    out: Candidates,
    processed: tl.constexpr,
    overlaps: tl.constexpr,
    summary: Summary,
    raw: tl.constexpr,
) -> None:
    """`out.logprobs` are those that went into the totals if `processed`, and else those before any penalty."""
    admit_next(overlaps)
    await_previous(overlaps)
    part, parts, search = tl.program_id(1), tl.num_programs(1), rules.search
    program = tl.program_id(0).to(tl.int64) * parts + part
    first, rows = _rows_of(search, group)
    at, size = first.to(tl.int64) * tiles_of(rules.quads), rows * tiles_of(rules.quads)
    tops, bulk = lists.tiles + 2 * (at * parts + part * size), tl.arange(0, GATHER)
    tiles = Field(step, rules, first, size, tops + size, None, bulk, tops)
    scale: tl.constexpr = 1 if lists.counts is None else 2
    if raw:
        _store_norms(rules, summary.raw_masses, first, rows, scale * scale * 16)
    _copy_tops(tiles, summary.tops + at, raw, scale * TOPS)
    _top, least_top = bound(tiles, search.candidates, TOPS)
    fills = least_top == LOWEST_KEY
    if fills:
        _raise_first_tops(tiles, tl.minimum(search.candidates, size))
        least_top += 1
    picked = list_live(tiles, least_top, None, None, scale * TOPS)

    before, own = part * (picked // parts) + tl.minimum(part, picked % parts), (picked - part + parts - 1) // parts
    live, packed = lists.live + (at + before) * (2 * TILE), lists.packed + program * 2 * lists.room
    field = Field(step, rules, first, own * TILE, live, tiles.live + part, bulk, summary.maxima, None, None, None, raw)
    found = _shortlist(field, least_top, fills, packed, lists.room)
    if lists.counts is None:
        start = 0
        while start < search.candidates:
            rank = start + tl.arange(0, 256)
            _store(field, tl.load(packed + lists.room + rank, mask=rank < found), rank, rank < found, out, processed)
            start += 256
    else:
        tl.store(lists.counts + program, tl.minimum(found, search.candidates))


@triton.jit
def merge_candidates(
    step: Step,
    group: tl.tensor,
    rules: Rules,
    lists: Lists,
    out: Candidates,
    processed: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Merges the parts' sorted shortlists. An entry's rank is the sum of its places in them, found by bisection."""
    admit_next(overlaps)
    await_previous(overlaps)
    part, parts, each = tl.program_id(1), tl.num_programs(1), tl.arange(0, MOST_PARTS)[None, :]
    first, _rows = _rows_of(rules.search, group)
    base = tl.program_id(0).to(tl.int64) * parts
    ranked = lists.packed + (2 * base + 1) * lists.room
    counts, found = tl.load(lists.counts + base + each, mask=each < parts, other=0), tl.load(lists.counts + base + part)
    total, longest = total_of(counts), tl.max(tl.max(counts, 1), 0)
    end = found + tl.where(part == 0, tl.maximum(rules.search.candidates - total, 0), 0)  # with any lack
    start = 0
    while start < end:
        at = start + tl.arange(0, MERGED)
        mine = tl.load(ranked + 2 * part * lists.room + at, mask=at < found, other=2**63 - 1)
        ahead, span = tl.zeros((MERGED, MOST_PARTS), tl.int32), longest
        while span > 0:
            probe = ahead + (span + 1) // 2
            theirs = tl.load(ranked + 2 * each * lists.room + probe - 1, mask=probe <= counts, other=-(2**63))
            ahead = tl.where(theirs > mine[:, None], probe, ahead)
            span //= 2
        rank = tl.where(at < found, tl.sum(ahead, 1), tl.where(at < end, total + at - found, MAX_ID))
        _store(Field(step, rules, first, None, None, None, None, None), mine, rank, at < found, out, processed)
        start += MERGED
