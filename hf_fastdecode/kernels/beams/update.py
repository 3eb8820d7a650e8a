"""Turns ranked candidates into the next beams and finished hypotheses, and traces hypotheses back at the end.

The search itself copies no sequence: each step adds one entry to a *trail* for each new beam, and one for each of the
best `width` candidates, which are those that may end a hypothesis. One program does that for a search. Where whole rows
of ids are wanted too, the grid is (search, beam), and each program ranks the candidates for itself and writes one row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from ..overlap import await_previous
from ..sampling.keys import MAX_ID, flip, key_of, pack, tie_breaker_of, to_key, to_score
from ..sampling.lists import sort
from ..sampling.scores import INF
from .select import Candidates

DEAD = tl.constexpr(-1e9)  # transformers' arithmetic for a beam that is out of the search
CLOSED, SATISFIED, EXHAUSTED = map(tl.constexpr, (1, 2, 4))


class Trail(NamedTuple):
    """Arrays of (step, 2, row): first the beams that go on, then the possible endings."""

    tokens: Pointer
    parents: Pointer
    totals: Pointer
    logprobs: Pointer
    rows: Scalar


class Ids(NamedTuple):
    """Whole rows of ids, for a model or a processor that reads them."""

    before: Pointer  # (row, length)
    after: Pointer  # (row, length + 1)
    length: Scalar


class Searches(NamedTuple):
    width: Scalar
    groups: Scalar
    candidates: Scalar
    running: Pointer  # per row
    bonus: Pointer
    chosen: Pointer
    pool_scores: Pointer  # per row: the finished hypotheses, best first
    pool_endings: Pointer  # `step * rows + row` of the ending in the trail, or -1
    status: Pointer  # per search: CLOSED | SATISFIED | EXHAUSTED
    early: Pointer  # per item: whether a full pool ends the search
    end_ids: Pointer  # (item, end_count)
    end_count: Scalar
    missing: Pointer  # per search: the hypotheses that are still to finish; None without patience


@triton.jit
def _stops(searches: Searches, found: Candidates, stopped: tl.tensor, last: tl.tensor, rank: tl.tensor) -> tl.tensor:
    item = tl.program_id(0).to(tl.int64)
    real = rank < searches.candidates
    tokens = tl.load(found.tokens + item * searches.candidates + rank, mask=real, other=-1)
    stops = ~real | (last != 0)
    if stopped is not None:
        stops |= tl.load(stopped + item * searches.candidates + rank, mask=real, other=0) != 0
    end = 0
    while end < searches.end_count:
        stops |= tokens == tl.load(searches.end_ids + item * searches.end_count + end)
        end += 1
    return stops


@triton.jit
def _extend(trail: Trail, to: tl.tensor, found: Candidates, at: tl.tensor, mask: tl.tensor) -> None:
    tl.store(trail.tokens + to, tl.load(found.tokens + at, mask=mask), mask=mask)
    tl.store(trail.parents + to, tl.load(found.parents + at, mask=mask), mask=mask)
    tl.store(trail.totals + to, tl.load(found.totals + at, mask=mask), mask=mask)
    tl.store(trail.logprobs + to, tl.load(found.logprobs + at, mask=mask), mask=mask)


@triton.jit
def _rank(
    searches: Searches, found: Candidates, stopped: tl.tensor, last: tl.tensor, unsorted: tl.tensor, ranked: tl.tensor
) -> tl.tensor:
    """Sorts the candidates as beams to go on with, so that those that stop come last. Returns how many do not."""
    candidates = tl.program_id(0).to(tl.int64) * searches.candidates
    going = 0
    start = 0
    while start < searches.candidates:
        rank = start + tl.arange(0, 256)
        real = rank < searches.candidates
        stops = _stops(searches, found, stopped, last, rank)
        score = tl.load(found.totals + candidates + rank, mask=real)
        if searches.bonus is not None:
            score += tl.load(searches.bonus + tl.load(found.parents + candidates + rank, mask=real, other=0))
        tl.store(unsorted + rank, pack(to_key(score + tl.where(stops, DEAD, 0.0)), flip(rank)), mask=real)
        going += tl.sum((~stops).to(tl.int32), 0)
        start += 256
    tl.debug_barrier()
    sort(unsorted, searches.candidates, ranked)
    return going


@triton.jit
def _write_ids(ids: Ids, row: tl.tensor, found: Candidates, candidate: tl.tensor) -> None:
    source = ids.before + tl.load(found.parents + candidate) * ids.length
    target = ids.after + row * (ids.length + 1)
    tl.store(target + ids.length, tl.load(found.tokens + candidate))
    start = 0
    while start < ids.length:
        at = start + tl.arange(0, 2048)
        tl.store(target + at, tl.load(source + at, mask=at < ids.length), mask=at < ids.length)
        start += 2048


@triton.jit
def _advance(
    index: tl.tensor,
    search: tl.tensor,
    last: tl.tensor,
    stopped: tl.tensor,
    found: Candidates,
    trail: Trail,
    divisors: tl.tensor,
    searches: Searches,
    unsorted: tl.tensor,
    going: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Moves one search on, once its candidates are ranked."""
    item = tl.program_id(0).to(tl.int64)
    width = searches.width
    beam = tl.arange(0, block)
    inside = beam < width
    rows = search * width + beam
    ranked = unsorted + searches.candidates + width
    candidates = item * searches.candidates
    status = tl.load(searches.status + search)
    active = (status & (CLOSED | SATISFIED)) == 0
    divisors += (index.to(tl.int64) * tl.num_programs(0) + item) * 2
    here = index.to(tl.int64) * 2 * trail.rows + rows

    picked = flip(tie_breaker_of(tl.load(ranked + beam, mask=inside, other=MAX_ID)))
    running = tl.load(found.totals + candidates + picked)
    running += tl.where(_stops(searches, found, stopped, last, picked), DEAD, 0.0)
    tl.store(searches.running + rows, running, mask=inside)
    _extend(trail, here, found, candidates + picked, inside)
    _extend(trail, here + trail.rows, found, candidates + beam, inside)
    if searches.chosen is not None:
        tl.store(searches.chosen + rows, tl.where(active, tl.load(found.tokens + candidates + picked), -1), mask=inside)

    # The pool comes first in the merge, so that it wins ties.
    ends = _stops(searches, found, stopped, last, beam) & active
    score = tl.load(found.totals + candidates + beam, mask=inside) / tl.load(divisors)
    pooled = tl.load(searches.pool_scores + rows, mask=inside)
    tl.debug_barrier()
    tl.store(unsorted + beam, pack(to_key(pooled), flip(beam)), mask=inside)
    tl.store(unsorted + width + beam, pack(to_key(tl.where(ends, score, -INF)), flip(width + beam)), mask=inside)
    tl.debug_barrier()
    sort(unsorted, 2 * width, ranked)
    merged = tl.load(ranked + beam, mask=inside, other=MAX_ID)
    source = flip(tie_breaker_of(merged))
    endings = tl.load(searches.pool_endings + search * width + source, mask=source < width, other=0)
    endings = tl.where(source < width, endings, index.to(tl.int64) * trail.rows + search * width + source - width)
    pooled = to_score(key_of(merged))
    tl.debug_barrier()
    tl.store(searches.pool_scores + rows, pooled, mask=inside)
    tl.store(searches.pool_endings + rows, endings, mask=inside)

    hope = to_score(tl.max(tl.where(inside, to_key(running), -(2**31)), 0)) / tl.load(divisors + 1)
    if searches.missing is None:
        closed = ((status & CLOSED) != 0) | ~(hope > tl.min(tl.where(inside, pooled, INF), 0))
        full = tl.min(tl.where(inside, endings, 0), 0) >= 0
        satisfied = tl.where(tl.load(searches.early + item) != 0, full, closed)
    else:
        closed = ((status & CLOSED) != 0) | ~(hope > DEAD)
        missing = tl.load(searches.missing + search) - tl.sum((inside & ends & ~(score <= DEAD)).to(tl.int32), 0)
        tl.debug_barrier()
        tl.store(searches.missing + search, missing)
        satisfied = closed | (missing <= 0)
    status = tl.where(closed, CLOSED, 0) | tl.where(satisfied, SATISFIED, 0) | tl.where(going == 0, EXHAUSTED, 0)
    tl.store(searches.status + search, status)


@triton.jit
def update_beams(
    index: tl.tensor,
    group: tl.tensor,
    last: tl.tensor,
    stopped: tl.tensor,
    ids: Ids,
    found: Candidates,
    trail: Trail,
    divisors: tl.tensor,
    searches: Searches,
    lists: tl.tensor,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Step `index` of one group. Every candidate stops if it is the `last`; else on an end id, or where `stopped`.

    `divisors` is (step, item, 2): for a hypothesis that ends here, and for the best one still to come. `lists` is
    (program, 2, candidates + width) int64, and `block >= width`.
    """
    await_previous(overlaps)
    item, beam = tl.program_id(0).to(tl.int64), tl.program_id(1)
    search = item * searches.groups + group
    room = searches.candidates + searches.width
    unsorted = lists + (item * tl.num_programs(1) + beam) * 2 * room
    going = _rank(searches, found, stopped, last, unsorted, unsorted + room)
    if ids is not None:
        picked = flip(tie_breaker_of(tl.load(unsorted + room + beam)))
        _write_ids(ids, search * searches.width + beam, found, item * searches.candidates + picked)
    if beam == 0:
        _advance(index, search, last, stopped, found, trail, divisors, searches, unsorted, going, block)


@triton.jit
def trace_back(trail: Trail, endings: tl.tensor, count: tl.tensor, steps: tl.tensor, path: tl.tensor) -> None:
    """Fills `path` (hypothesis, step) with the trail entries that lead to each ending, and -1 after it."""
    hypothesis = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    real = hypothesis < count
    ending = tl.load(endings + hypothesis, mask=real, other=-1)
    final = tl.where(ending < 0, -1, ending // trail.rows)
    row = ending % trail.rows
    index = steps - 1
    while index >= 0:
        entry = (index.to(tl.int64) * 2 + (index == final).to(tl.int64)) * trail.rows + row
        tl.store(path + hypothesis * steps + index, tl.where(index <= final, entry, -1), mask=real)
        row = tl.where(index <= final, tl.load(trail.parents + entry, mask=index <= final, other=0), row)
        index -= 1
