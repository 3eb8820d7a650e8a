"""Stores each row's exact cut and ceiling, for a write or a draw. The grid is (row, part), after a scan.

Every part tries the shortlist. Where that fails they fill a histogram together, and the last to finish goes on alone.
"""

import triton
import triton.language as tl

from .arguments import CELL, Rules, Step
from .bands import Bands, narrow_band
from .filters import Scratch, cut_listed, cut_wide, nucleus_floor, own_memory, survey
from .histogram import Histogram, fill
from .keys import LOWEST_KEY, MAX_ID, NAN_KEY, key_of, pack, to_score
from .scan import BINS, Summary
from .scores import INF
from .selection import Field


@triton.jit
def store_cuts(
    step: Step,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    histograms: Histogram,
    bands: Bands,
    min_keep: tl.tensor,
    cuts: tl.tensor,
    ranks: tl.constexpr,
    bulk: tl.constexpr,
) -> None:
    """`ranks` says whether there is a top-k, top-p or min-p. Without `histograms` there is one part."""
    size, row = rules.quads * 4, tl.program_id(0).to(tl.int64)
    maxima, live, lists = own_memory(size, summary, scratch)
    field = Field(step, rules, tl.program_id(0), size, live, None, tl.arange(0, bulk), maxima)
    top, floor, total = survey(field, summary.masses, min_keep, histograms is not None)
    cut, ceiling, goes_on = pack(LOWEST_KEY, 0), pack(top, MAX_ID), tl.program_id(1) == 0
    if ranks:
        cut, _untested, _packed, short, wide = cut_listed(field, lists, top, floor, total, min_keep, 0.0, True)
        if ~short:
            own = None
            if histograms is not None:
                own = Histogram(
                    histograms.bins + row * BINS, histograms.codes + row * size * CELL, histograms.near + row * size
                )
                fill(field, own, nucleus_floor(field, wide), top)
                tl.debug_barrier()
                goes_on = tl.atomic_add(summary.tickets + 4 * row + 2, 1) == tl.num_programs(1) - 1
            if goes_on:
                cut, _untested = cut_wide(field, own, wide, min_keep, True)
    if goes_on:
        if tl.abs(to_score(top)) < INF:
            cut, ceiling = narrow_band(field, cut, ceiling, bands, min_keep, ranks)
        # Nothing is less than NaN, so a cut there removes nothing.
        tl.store(cuts + 2 * row, tl.where(key_of(cut) == NAN_KEY, pack(LOWEST_KEY, 0), cut))
        tl.store(cuts + 2 * row + 1, ceiling)
