"""Typical sampling, the epsilon and eta cutoffs, and XTC. Each weighs what the filters before it have left.

What any of them leaves is a band of packed keys, from a cut to a ceiling. One program does it for a row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from ..overlap import admit_next, await_previous
from .arguments import CELL, Rules, Step, length_of, value_of
from .cuts import store_cut
from .filters import NEGLIGIBLE, Scratch, key_at, nucleus_mass, own_memory
from .keys import LOWEST_KEY, MAX_ID, key_of, pack, to_key, to_score
from .narrow import narrow
from .noise import seeded_uniform
from .scan import Summary, row_mass
from .scores import INF, weight_of
from .selection import Field, gather, list_live, total_of


class Bands(NamedTuple):
    """Numbers, or pointers to one for each row. Those of the other filters are None."""

    typical_p: Scalar
    epsilon: Scalar
    eta: Scalar
    xtc_probability: Scalar
    xtc_threshold: Scalar
    coin_seeds: Pointer
    coins_from: Scalar
    at_or_above: Scalar  # the share of XTC's threshold that counts as reaching it


@triton.jit
def _extremes(band: Field, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lowest and the highest packed key, by score, of the tokens that reach `key`."""
    count = list_live(band, key)
    lowest, highest = tl.full(band.bulk.shape, 2**63 - 1, tl.int64), tl.full(band.bulk.shape, -(2**63), tl.int64)
    start = 0
    while start < count:
        _, places, x, keys = gather(band, start + band.bulk, count)
        packed = pack(to_key(x), places)
        lowest = tl.minimum(lowest, tl.min(tl.where(keys >= key, packed, 2**63 - 1), 1))
        highest = tl.maximum(highest, tl.max(tl.where(keys >= key, packed, -(2**63)), 1))
        start += band.bulk.shape[0]
    return tl.min(lowest, 0), tl.max(highest, 0)


@triton.jit
def _weigh(band: Field, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Measured from a band's best score: its mass, its mean score, and the mean of the squares."""
    least = key_at(peak, tl.full((), NEGLIGIBLE, tl.float32))
    count = list_live(band, least)
    mass = tl.zeros((band.bulk.shape[0], CELL), tl.float32)
    scores, squares = mass, mass
    start = 0
    while start < count:
        _, _places, x, keys = gather(band, start + band.bulk, count)
        weight, x = tl.where(keys >= least, weight_of(x, peak), 0.0), tl.where(keys >= least, x - peak, 0.0)
        mass, scores, squares = mass + weight, scores + weight * x, squares + weight * x * x
        start += band.bulk.shape[0]
    total = total_of(mass)
    return total, total_of(scores) / total, total_of(squares) / total


@triton.jit
def _key_of_rank(band: Field, high: tl.tensor, rank: tl.tensor) -> tl.tensor:
    key, _ahead, _cells = narrow(band, tl.full((), LOWEST_KEY, tl.int32), high, rank.to(tl.float32), None)
    return key


@triton.jit
def _typical(
    field: Field, cut: tl.tensor, peak: tl.tensor, typical_p: tl.tensor, min_keep: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A token's surprise differs from the entropy by as much as its score does from the mean score."""
    mass, mean, square = _weigh(Field(*field[:8], cut), peak)
    band = Field(*field[:8], cut, None, peak + mean)
    # By Chebyshev's inequality the edge is no further than this. The rest makes up for rounding.
    reach = tl.sqrt((1.001 * square - mean * mean) / (1.0 - typical_p)) + 1e-6 * (1.0 + tl.abs(peak))
    nearest = tl.full((), 0, tl.int32)
    furthest = to_key(tl.maximum(-reach, tl.log(tl.full((), NEGLIGIBLE, tl.float32))))
    edge, _above, _cells = narrow(band, furthest, nearest, nucleus_mass(typical_p, mass), peak)
    if min_keep is not None:
        edge = tl.minimum(edge, _key_of_rank(band, nearest, min_keep))
    return _extremes(band, edge)


@triton.jit
def _cut_off(
    field: Field, cut: tl.tensor, ceiling: tl.tensor, least: tl.tensor, min_keep: tl.tensor, by_entropy: tl.constexpr
) -> tl.tensor:
    if least > 0:
        band, peak = Field(*field[:8], cut, ceiling), to_score(key_of(ceiling))
        mass, mean, _square = _weigh(band, peak)
        weight = least * mass
        if by_entropy:  # which is log(mass) - mean
            weight = tl.minimum(weight, tl.sqrt(least) * tl.exp(mean))
        key = key_at(peak, weight)
        if min_keep is not None:
            key = tl.minimum(key, _key_of_rank(band, key_of(ceiling), min_keep))
        cut = tl.maximum(cut, pack(key, 0))
    return cut


@triton.jit
def _exclude_top(field: Field, cut: tl.tensor, ceiling: tl.tensor, bands: Bands) -> tl.tensor:
    row = field.first
    step = length_of(field.step.length, row) - value_of(bands.coins_from, row).to(tl.int32)
    coin = seeded_uniform(bands.coin_seeds, row, tl.full((), MAX_ID, tl.int32), step)  # which is no token's noise
    if coin <= value_of(bands.xtc_probability, row):
        band, peak = Field(*field[:8], cut, ceiling), to_score(key_of(ceiling))
        mass, _mean, _square = _weigh(band, peak)
        weight = value_of(bands.xtc_threshold, row) * mass * bands.at_or_above
        if weight <= 1:
            key = tl.maximum(key_at(peak, weight), LOWEST_KEY + 1)
            ceiling, _highest = _extremes(band, key)
    return ceiling


@triton.jit
def cut_band(
    step: Step,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    bands: Bands,
    min_keep: tl.tensor,
    cuts: tl.tensor,
    is_cut: tl.constexpr,
    overlaps: tl.constexpr,
    bulk: tl.constexpr,
) -> None:
    """Applies one filter. `cuts` hold an earlier one's band if `is_cut`. A ceiling's key is the best token's left."""
    admit_next(overlaps)
    await_previous(overlaps)
    row, size = tl.program_id(0), rules.quads * 4
    maxima, live, _lists = own_memory(size, summary, scratch)
    field = Field(step, rules, row, size, live, None, tl.arange(0, bulk), maxima)
    if is_cut:
        cut, ceiling = tl.load(cuts + 2 * row), tl.load(cuts + 2 * row + 1)
    else:
        best, _mass = row_mass(summary.masses, row, rules.quads)
        cut, ceiling = pack(LOWEST_KEY, 0), pack(to_key(best), MAX_ID)
    peak = to_score(key_of(ceiling))
    if tl.abs(peak) < INF:
        if bands.typical_p is not None:
            if value_of(bands.typical_p, row) < 1:
                cut, ceiling = _typical(field, cut if is_cut else None, peak, value_of(bands.typical_p, row), min_keep)
        elif bands.epsilon is not None:
            cut = _cut_off(field, cut, ceiling, value_of(bands.epsilon, row), min_keep, False)
        elif bands.eta is not None:
            cut = _cut_off(field, cut, ceiling, value_of(bands.eta, row), min_keep, True)
        else:
            ceiling = _exclude_top(field, cut, ceiling, bands)
    tl.debug_barrier()
    store_cut(cuts, row, cut, ceiling)
