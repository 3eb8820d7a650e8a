"""Draws the token of a row that has too many survivors for the shortlist. The grid is (row, part).

The parts share out the live cells and record each cell's best runner. The last part to arrive then takes the winner,
and tests it against the nucleus: a rejected token raises the cut, and only the cells that could still hold the winner
run again. With the same noise, that ends at the token that filtering first would have given, with no need to find the
edge of the nucleus.
"""

import triton
import triton.language as tl

from ..overlap import admit_next, await_previous
from .arguments import CELL, GREEDY, Rules, setting
from .draw import (
    HOPELESS,
    HOPELESS_IF_CLAMPED,
    Now,
    Progress,
    finish,
    first_with,
    is_idle,
    load_token,
    run,
    write_padding,
)
from .filters import IS_WIDE, NOTES, WEIGHTLESS, Scratch, key_at, nucleus_floor, nucleus_mass, own_memory, read_notes
from .keys import NO_KEY, flip, key_of, pack, tie_breaker_of, to_key, to_score
from .lists import scatter
from .noise import Noise
from .scan import TICKETS, Summary, row_mass
from .scores import INF, weight_of
from .selection import SWEEP, Field, gather, list_live, reaches, weigh

HEAT = tl.constexpr(128)  # cells that race at a time
RERUN = tl.constexpr(32)  # the same after a rejection, when few are left


@triton.jit
def _race(
    field: Field,
    noise: Noise,
    races: tl.tensor,
    count: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    cut: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    first_round: tl.constexpr,
) -> tl.tensor:
    """Races one part's share of the listed cells, and returns the best runner.

    `races` has two int32 for each cell: the key of its best result and, a row further on, the bits of its mass.
    That is the mass which reaches `floor`, and is written only if there is one.
    """
    size: tl.constexpr = HEAT if first_round else RERUN
    best = tl.full((size,), -1, tl.int64)
    start = part * size
    while start < count:
        cells, _places, x, _keys = gather(field, start + tl.arange(0, size), count)
        runs = reaches(x, cells, cut)
        results = tl.max(run(field, noise, cells[:, None], tl.arange(0, CELL)[None, :], x, peak, runs), 1)
        if floor is not None:
            mass = tl.sum(tl.where(x >= to_score(floor), weight_of(x, peak), 0.0), 1)
            scatter(races + field.size + cells, mass.to(tl.int32, bitcast=True), cells >= 0)
        if races is not None:
            scatter(races + cells, key_of(results), cells >= 0)
        best = tl.maximum(best, results)
        start += parts * size
    return tl.max(best, 0)


@triton.jit
def _mass_of_cells(field: Field, races: tl.tensor, key: tl.tensor) -> tl.tensor:
    """At least the mass of the tokens that reach `key`. It is enough to accept most winners without reading any."""
    mass = tl.full((), 0.0, tl.float32)
    start = 0
    while start < field.size:
        cells = start + tl.arange(0, SWEEP)
        counts = tl.load(field.maxima + cells, mask=cells < field.size, other=NO_KEY) >= key
        bits = tl.load(races + field.size + cells, mask=cells < field.size, other=0, volatile=True)
        mass += tl.sum(tl.where(counts, bits.to(tl.float32, bitcast=True), 0.0), 0)
        start += SWEEP
    return mass


@triton.jit
def _settle(
    field: Field, noise: Noise, races: tl.tensor, best: tl.tensor, peak: tl.tensor, untested: tl.tensor
) -> tl.tensor:
    """The winner in the nucleus, from the `best` runner of all. `races` bounds each cell's result from above."""
    testing = untested < INF
    while testing:
        token = flip(tie_breaker_of(best))
        ahead = pack(to_key(load_token(field, token)), token) + 1
        testing = _mass_of_cells(field, races, key_of(ahead)) >= untested
        if testing:
            testing = weigh(field, ahead, peak) >= untested
        if testing:
            # Only cells that once did better than the bar run again. If none beats it now, another cell may win.
            bar = tl.minimum(to_score(key_of(best)), 1e30)
            best = tl.full((), -1, tl.int64)
            while key_of(best) < to_key(bar):
                bar *= 0.1
                count = list_live(field, ahead, races, to_key(bar))
                best = _race(field, noise, races, count, 0, 1, ahead, peak, None, False)
    return best


@triton.jit
def _is_last(tickets: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Enters a part's `best` runner. The step's writes change what the other parts read, so they wait for the last."""
    tl.atomic_max(tickets + 1, best)
    tl.debug_barrier()
    last = tl.full((), True, tl.int1)
    if tl.num_programs(1) > 1:
        last = tl.atomic_add(tickets, 1) == tl.num_programs(1) - 1
    return last


@triton.jit
def sample_wide(
    now: Now,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    progress: Progress,
    notes: tl.tensor,
    races: tl.tensor,
    overlaps: tl.constexpr,
    bulk: tl.constexpr,
) -> None:
    """Follows a `sample` that is not exact."""
    step, noise, out = now.step, now.noise, now.out
    # No `admit_next`: the next step's scan would launch early, and its waiting programs would slow this step.
    row, size = tl.program_id(0), rules.quads * 4
    maxima, live, _lists = own_memory(size, summary, scratch)
    field = Field(step, rules, row, size, live, None, tl.arange(0, bulk), maxima)
    await_previous(overlaps)
    if tl.load(notes + row * NOTES + IS_WIDE) != 0:
        wide, tickets = read_notes(notes + row * NOTES, field), summary.tickets + TICKETS * row
        peak, floor, needs_mass = to_score(wide.top), nucleus_floor(field, wide), wide.nucleus & (wide.k > 0)
        cut = tl.maximum(floor, wide.least)
        floor = tl.where(needs_mass, floor, cut)  # Top-p is measured on what top-k leaves, before min-p.
        races += row.to(tl.int64) * 2 * size
        count = list_live(field, floor)
        best = _race(field, noise, races, count, tl.program_id(1), tl.num_programs(1), pack(cut, 0), peak, floor, True)
        if _is_last(tickets, best):
            total = wide.total
            if needs_mass:
                total = _mass_of_cells(field, races, floor)
            untested = tl.where(wide.nucleus, nucleus_mass(wide.top_p, total), INF)
            winner = _settle(field, noise, races, tl.load(tickets + 1, volatile=True), peak, untested)
            finish(field, summary, out, progress, flip(tie_breaker_of(winner)), peak, None, False)


@triton.jit
def sample_band(
    now: Now,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    progress: Progress,
    notes: tl.tensor,
    cuts: tl.tensor,
    processed: tl.constexpr,
    needs_a_score: tl.constexpr,
    overlaps: tl.constexpr,
    bulk: tl.constexpr,
) -> None:
    """Draws among the tokens between exact `cuts`: in the wide rows if there are `notes`, and else in all."""
    step, noise, out = now.step, now.noise, now.out
    admit_next(overlaps)
    await_previous(overlaps)
    row, size = tl.program_id(0), rules.quads * 4
    if notes is None:
        draws = ~is_idle(progress, row)
        if ~draws & (tl.program_id(1) == 0):
            write_padding(out, progress, row)
    else:
        draws = tl.load(notes + row * NOTES + IS_WIDE) != 0
    if draws:
        maxima, live, _lists = own_memory(size, summary, scratch)
        cut, ceiling = tl.load(cuts + 2 * row), tl.load(cuts + 2 * row + 1)
        tickets = summary.tickets + TICKETS * row
        field = Field(step, rules, row, size, live, None, tl.arange(0, bulk), maxima, None, ceiling)
        clamped: tl.constexpr = (noise.seeds is None) & (noise.log1p is None)
        hopeless: tl.constexpr = HOPELESS_IF_CLAMPED if clamped else HOPELESS
        least: tl.constexpr = WEIGHTLESS if processed | (noise.given is not None) else hopeless
        peak, greedy = to_score(key_of(ceiling)), setting(rules.settings, row, GREEDY) != 0
        races, best = ~greedy & (tl.abs(peak) < INF), tl.full((), -1, tl.int64)
        if races:
            cut = tl.maximum(cut, pack(key_at(peak, tl.full((), least, tl.float32)), 0))
            count = list_live(field, cut)
            best = _race(field, noise, None, count, tl.program_id(1), tl.num_programs(1), cut, peak, None, True)
        if _is_last(tickets, best):
            token = -1
            mass = 1.0
            if races:
                token = flip(tie_breaker_of(tl.load(tickets + 1, volatile=True)))
                if processed:
                    mass = weigh(field, cut, peak)
            elif greedy:
                token = first_with(field, key_of(ceiling))
                if needs_a_score:
                    token = tl.where(peak > -INF, token, -1)
                if processed:
                    _peak, mass = row_mass(summary.masses, row, rules.quads)
            finish(field, summary, out, progress, token, peak, mass, processed)
