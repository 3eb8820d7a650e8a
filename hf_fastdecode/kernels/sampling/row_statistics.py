"""Rules that must see a row's scores so far before they can act. Each leaves a fact for `load_scores`.

A program reads a whole row, or for `RESCUED` the rows that are rescued together, until it finds a token.
"""

import triton
import triton.language as tl

from . import outliers
from .arguments import CELL, FACTS, FLOOR, LOG_MASS, PEAK, RESCUED, TEXT_ENDS, Rules, Step, value_of
from .scan import highest, max_or_nan, row_mass
from .scores import INF, LARGEST, load_scores, weight_of
from .selection import total_of

SWATH = tl.constexpr(256)  # cells read at a time
NEVER_BEYOND, MEAN_GAPS = tl.constexpr(outliers.NEVER_BEYOND), tl.constexpr(outliers.MEAN_GAPS)
ALWAYS_WITHIN, ROUNDS = tl.constexpr(outliers.ALWAYS_WITHIN), tl.constexpr(outliers.ROUNDS)


@triton.jit
def _read(seen: tl.tuple, row: tl.tensor, start: tl.tensor, span: tl.tuple, fact: tl.constexpr) -> tl.tensor:
    """Some cells' scores as they are before `fact` is applied, with -inf outside a `span` of ids."""
    step, rules, masses = seen
    peak = None
    log_mass = None
    if masses is not None:
        peak, mass = row_mass(masses, row, rules.quads)
        log_mass = tl.log(mass)
    cells, lanes = (start + tl.arange(0, SWATH))[:, None], tl.arange(0, CELL)[None, :]
    x, valid = load_scores(step, rules, row, row, peak, log_mass, cells, lanes, fact)
    ids = cells * CELL + lanes
    return tl.where(valid & (ids >= span[0]) & (ids < span[1]), x, -INF)


@triton.jit
def _peak(seen: tl.tuple, row: tl.tensor, span: tl.tuple, fact: tl.constexpr) -> tl.tensor:
    peaks = tl.full((SWATH, CELL), -INF, tl.float32)
    start = span[0] // CELL
    while start * CELL < span[1]:
        peaks = max_or_nan(peaks, _read(seen, row, start, span, fact))
        start += SWATH
    return highest(highest(peaks, False), False)


@triton.jit
def _log_mass(seen: tl.tuple, row: tl.tensor, span: tl.tuple, peak: tl.tensor, fact: tl.constexpr) -> tl.tensor:
    mass = tl.zeros((SWATH, CELL), tl.float32)
    start = span[0] // CELL
    while start * CELL < span[1]:
        mass += weight_of(_read(seen, row, start, span, fact), peak)
        start += SWATH
    return tl.log(total_of(mass))


@triton.jit
def _statistics(
    seen: tl.tuple, row: tl.tensor, span: tl.tuple, least: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The best score, and of the finite ones from `least` up the lowest, the mean and the standard deviation.

    Each lane keeps Welford's sums.
    """
    count = tl.zeros((SWATH, CELL), tl.float32)
    mean, squares, peaks, lowest = count, count, count - INF, count + INF
    start = 0
    while start * CELL < span[1]:
        x = _read(seen, row, start, span, FLOOR)
        peaks, counts = max_or_nan(peaks, x), (x >= least) & (x < INF)
        lowest = tl.minimum(lowest, tl.where(counts, x, INF))
        count += counts.to(tl.float32)
        offset = tl.where(counts, x - mean, 0.0)
        shift = offset / tl.maximum(count, 1.0)
        mean += shift
        squares += offset * (offset - shift)
        start += SWATH
    total = tl.maximum(total_of(count), 1.0)
    overall = total_of(count * mean) / total
    mean -= overall
    deviation = tl.sqrt(total_of(squares + count * mean * mean) / total)
    return highest(highest(peaks, False), False), tl.min(tl.min(lowest, 1), 0), overall, deviation


@triton.jit
def _clipped_spread(seen: tl.tuple, row: tl.tensor, span: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The best score, and the standard deviation without outliers. A row that has none is read once."""
    least = tl.full((), -LARGEST, tl.float32)
    peak, deviation = least, least
    rounds, again = tl.full((), 0, tl.int32), tl.full((), True, tl.int1)
    while again:
        peak, lowest, mean, deviation = _statistics(seen, row, span, least)
        too_far = lowest < peak - NEVER_BEYOND
        least = peak - tl.where(too_far, NEVER_BEYOND, tl.maximum((peak - mean) * MEAN_GAPS, ALWAYS_WITHIN))
        rounds += tl.where(too_far, 0, 1)
        again = (lowest < least) & (rounds <= ROUNDS)
    return peak, deviation


@triton.jit
def judge(step: Step, rules: Rules, masses: tl.tensor, fact: tl.constexpr) -> None:
    """`masses` are those of a search's log-softmax, or None."""
    row, extras, seen = tl.program_id(0), rules.extras, (step, rules, masses)
    everything = (tl.full((), 0, tl.int32), step.vocab.to(tl.int32))
    facts = extras.facts + row.to(tl.int64) * FACTS
    if fact == RESCUED:
        first, stuck = row * extras.together, tl.full((), True, tl.int1)
        row, start = first, 0
        while stuck & (row < first + extras.together):
            stuck = total_of((_read(seen, row, start, everything, fact) != -INF).to(tl.int32)) == 0
            is_last = (start + SWATH) * CELL >= everything[1]
            row, start = row + is_last.to(tl.int32), tl.where(is_last, 0, start + SWATH)
        row = first
        while row < first + extras.together:
            tl.store(extras.facts + row.to(tl.int64) * FACTS + RESCUED, stuck.to(tl.float32))
            row += 1
    elif fact == TEXT_ENDS:
        text, times = (everything[0], extras.first_time), (extras.first_time, everything[1])
        peak = _peak(seen, row, times, fact)
        outweighed = _log_mass(seen, row, times, peak, fact) > _peak(seen, row, text, fact) - peak
        tl.store(facts + TEXT_ENDS, tl.where(outweighed, extras.first_time, 0))
    elif fact == FLOOR:
        peak, deviation = _clipped_spread(seen, row, everything)
        sigmas = value_of(extras.sigmas, row)
        tl.store(facts + FLOOR, tl.where(sigmas > 0, peak - sigmas * deviation, -INF))
    else:
        peak = _peak(seen, row, everything, fact)
        tl.store(facts + PEAK, peak)
        tl.store(facts + LOG_MASS, _log_mass(seen, row, everything, peak, fact))
