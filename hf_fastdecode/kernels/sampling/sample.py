"""Filters a row, draws its token and does the step's bookkeeping, if its survivors fit the shortlist.

Most rows' do. It leaves notes on the others for `sample_wide`, which follows it. They are two kernels because Triton's
compile time grows with the square of a kernel's size.
"""

import triton
import triton.language as tl

from ..overlap import admit_next, await_previous
from .arguments import CELL, GREEDY, Rules, setting
from .draw import HOPELESS, HOPELESS_IF_CLAMPED, Now, Progress, finish, first_with, is_idle, run, write_padding
from .filters import IS_WIDE, NOTES, WEIGHTLESS, Scratch, cut_listed, own_memory, survey, write_notes
from .keys import flip, key_of, tie_breaker_of, to_score
from .noise import Noise
from .scan import Summary
from .scores import INF, weight_of
from .selection import Field


@triton.jit
def _draw_listed(
    field: Field,
    noise: Noise,
    packed: tl.tensor,
    cut: tl.tensor,
    peak: tl.tensor,
    untested: tl.tensor,
    exact: tl.constexpr,
) -> tl.tensor:
    """The race and its test for a shortlist, which needs no memory."""
    ids = tie_breaker_of(packed)
    x = tl.where(packed >= cut, to_score(key_of(packed)), -INF)
    results = run(field, noise, ids // CELL, ids % CELL, x, peak, packed >= cut)
    best = tl.max(results, 0)
    if not exact:
        testing = untested < INF
        while testing:
            ahead = packed > tl.max(tl.where(results == best, packed, cut), 0)
            testing = tl.sum(tl.where(ahead, weight_of(x, peak), 0.0), 0) >= untested
            if testing:
                best = tl.max(tl.where(ahead, results, -1), 0)
    return best


@triton.jit
def sample(
    now: Now,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    progress: Progress,
    min_keep: tl.tensor,
    notes: tl.tensor,
    exact: tl.constexpr,
    processed: tl.constexpr,
    needs_a_score: tl.constexpr,
    overlaps: tl.constexpr,
    bulk: tl.constexpr,
) -> None:
    """One program for each row. Without `notes`, every row is greedy. A row that cannot be sampled gets token -1.

    If it is `exact`, `cut_wide` comes between this kernel and `sample_wide`.
    """
    step, noise, out = now.step, now.noise, now.out
    admit_next(overlaps)
    row, size, is_wide = tl.program_id(0), rules.quads * 4, tl.full((), False, tl.int1)
    maxima, live, lists = own_memory(size, summary, scratch)
    field = Field(step, rules, row, size, live, None, tl.arange(0, bulk), maxima)
    await_previous(overlaps)
    if is_idle(progress, row):
        write_padding(out, progress, row)
    else:
        top, floor, total = survey(field, summary.masses, min_keep, False)
        token = -1
        peak, mass = to_score(top), total
        greedy = tl.full((), True, tl.int1)
        if notes is not None:
            greedy = setting(rules.settings, row, GREEDY) != 0
        if greedy:
            token = first_with(field, top)
            if needs_a_score:
                token = tl.where(peak > -INF, token, -1)
        if notes is not None:
            clamped: tl.constexpr = (noise.seeds is None) & (noise.log1p is None)
            hopeless: tl.constexpr = HOPELESS_IF_CLAMPED if clamped else HOPELESS
            least: tl.constexpr = WEIGHTLESS if processed | (noise.given is not None) else hopeless
            if ~greedy & (tl.abs(peak) < INF):
                cut, untested, packed, short, wide = cut_listed(field, lists, top, floor, total, min_keep, least, exact)
                is_wide = ~short
                if is_wide:
                    write_notes(notes + row * NOTES, wide)
                else:
                    token = flip(tie_breaker_of(_draw_listed(field, noise, packed, cut, peak, untested, exact)))
                    if processed:
                        mass = tl.sum(tl.where(packed >= cut, weight_of(to_score(key_of(packed)), peak), 0.0), 0)
        if ~is_wide:
            finish(field, summary, out, progress, token, peak, mass, processed)
    if notes is not None:
        tl.store(notes + row * NOTES + IS_WIDE, is_wide.to(tl.int32))
