"""Stores each row's exact cut and ceiling, for a write or a draw.

`cut_by_shortlist` settles most rows, and leaves notes on the others, which are *wide*. `cut_wide` then does those.
They are two kernels because Triton's compile time grows with the square of a kernel's size.
"""

import triton
import triton.language as tl

from ..overlap import admit_next, await_previous
from .arguments import Rules, Step
from .filters import (
    IS_WIDE,
    NOTES,
    Scratch,
    Wide,
    cut_listed,
    nucleus_floor,
    nucleus_mass,
    own_memory,
    read_notes,
    survey,
    write_notes,
)
from .histogram import Bin, Histogram, cells_of, fill, of_row, zoom
from .keys import LOWEST_KEY, MAX_ID, NAN_KEY, key_of, pack, to_score
from .narrow import cut_ties, narrow
from .scan import Summary
from .scores import weight_of
from .selection import Field, weigh

# The searches for a wide row, in their order. One loop does them all, so that its code is compiled once.
_ESTIMATE = tl.constexpr(0)  # the mass that top-k keeps, from its bin of the histogram
_ATTEMPT = tl.constexpr(1)  # the nucleus of that mass, which stands unless the rest of that bin could move it
_RANK, _NUCLEUS, _PROTECT, _DONE = map(tl.constexpr, range(2, 6))  # top-k, top-p, and `min_keep`


@triton.jit
def store_cut(cuts: tl.tensor, row: tl.tensor, cut: tl.tensor, ceiling: tl.tensor) -> None:
    """Nothing is less than NaN, so a cut there removes nothing."""
    tl.store(cuts + 2 * row, tl.where(key_of(cut) == NAN_KEY, pack(LOWEST_KEY, 0), cut))
    tl.store(cuts + 2 * row + 1, ceiling)


@triton.jit
def cut_by_shortlist(
    step: Step,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    histograms: Histogram,
    min_keep: tl.tensor,
    notes: tl.tensor,
    cuts: tl.tensor,
    overlaps: tl.constexpr,
    bulk: tl.constexpr,
) -> None:
    """The grid is (row, part). Every part tries the shortlist. Where that fails they fill any histogram together."""
    admit_next(overlaps)
    await_previous(overlaps)
    row, size = tl.program_id(0), rules.quads * 4
    maxima, live, lists = own_memory(size, summary, scratch)
    field = Field(step, rules, row, size, live, None, tl.arange(0, bulk), maxima)
    top, floor, total = survey(field, summary.masses, min_keep, histograms is not None)
    cut, _untested, _packed, short, wide = cut_listed(field, lists, top, floor, total, min_keep, 0.0, True)
    if tl.program_id(1) == 0:
        store_cut(cuts, row, cut, pack(top, MAX_ID))
        tl.store(notes + row * NOTES + IS_WIDE, (~short).to(tl.int32))
        write_notes(notes + row * NOTES, wide)
    if histograms is not None:
        if ~short:
            fill(field, of_row(histograms, field), nucleus_floor(field, wide), top)


@triton.jit
def _search(field: Field, histogram: Histogram, wide: Wide, min_keep: tl.tensor) -> tl.tensor:
    """Any `histogram` begins at `nucleus_floor`."""
    top, floor, peak, zero = wide.top, nucleus_floor(field, wide), to_score(wide.top), tl.full((), 0.0, tl.float32)
    cut, protected, kept, doubt = pack(floor, 0), pack(top, MAX_ID), wide.total, zero
    last: tl.constexpr = _DONE if min_keep is None else _PROTECT
    after_top_k = tl.where(wide.nucleus, _NUCLEUS, last)
    task = tl.where(wide.k > 0, _RANK if histogram is None else _ESTIMATE, after_top_k)
    while task != _DONE:
        by_mass, is_ready = (task == _ATTEMPT) | (task == _NUCLEUS), tl.full((), True, tl.int1)
        need = tl.where(by_mass, nucleus_mass(wide.top_p, kept), wide.k.to(tl.float32))
        found, maxima = Bin(0 * top, tl.where(task == _PROTECT, wide.floor, floor), top, zero, zero, zero), field.maxima
        if min_keep is not None:
            need = tl.where(task == _PROTECT, min_keep.to(tl.float32), need)
        if histogram is not None:
            if task != _PROTECT:
                found = zoom(histogram, floor, top, need, by_mass)
            if task == _ESTIMATE:
                kept, doubt = found.heavier, found.mass
                is_ready = ~wide.nucleus | ~(2 * doubt < (1 - wide.top_p) * kept)
                task = tl.where(is_ready, _RANK, _ATTEMPT)
            elif task == _ATTEMPT:
                is_ready = 32 * doubt < weight_of(to_score(found.low), peak)  # or else it may well be moved
                task = tl.where(is_ready, _ATTEMPT, _RANK)
            if is_ready:
                maxima = cells_of(field, histogram, found)
        if is_ready:
            part, need = Field(*field[:7], maxima), need - tl.where(by_mass, found.heavier, found.ahead)
            likely = tl.where(found.low < wide.floor, wide.guess, top) if histogram is None else None
            edge, above, cells = narrow(part, found.low, found.high, need, peak, likely, ~by_mass)
            if task == _RANK:
                floor, cut, task = edge, pack(edge, 0), after_top_k
                if wide.nucleus:
                    kept = found.heavier + weigh(Field(*part[:8], None, pack(found.high, MAX_ID)), cut, peak)
            else:
                weight = tl.where(by_mass, weight_of(to_score(edge), peak), 1.0)
                ties = tl.minimum(tl.maximum(tl.ceil((need - above) / weight), 1.0), 2.0**30)
                exact = cut_ties(part, cells, edge, ties.to(tl.int32))
                cut, protected = tl.where(by_mass, exact, cut), tl.where(by_mass, protected, exact)
                may_move = (task == _ATTEMPT) & ~(above + ties * weight - need >= doubt)
                task = tl.where(may_move, _RANK, tl.where(by_mass, last, _DONE))
    cut = tl.maximum(cut, pack(wide.least, 0))
    if min_keep is not None:
        cut = tl.minimum(cut, tl.where(wide.k > 0, tl.maximum(protected, pack(floor, 0)), protected))
    return cut


@triton.jit
def cut_wide(
    step: Step,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    histograms: Histogram,
    min_keep: tl.tensor,
    notes: tl.tensor,
    cuts: tl.tensor,
    overlaps: tl.constexpr,
    bulk: tl.constexpr,
) -> None:
    """One program for each row."""
    admit_next(overlaps)
    await_previous(overlaps)
    row, size = tl.program_id(0), rules.quads * 4
    if tl.load(notes + row * NOTES + IS_WIDE) != 0:
        maxima, live, _lists = own_memory(size, summary, scratch)
        field = Field(step, rules, row, size, live, None, tl.arange(0, bulk), maxima)
        wide, histogram = read_notes(notes + row * NOTES, field), None
        if histograms is not None:
            histogram = of_row(histograms, field)
        store_cut(cuts, row, _search(field, histogram, wide, min_keep), pack(wide.top, MAX_ID))
