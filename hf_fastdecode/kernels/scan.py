"""The one full read of the logits: writes the largest key of each cell and the softmax mass of each tile.

The grid is (row, tile of 4,096 ids), so that even one row fills much of the chip. Later kernels work from these
summaries, and go back only to the cells that can matter.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .keys import NO_KEY, to_key, to_score
from .launch import INTERPRETED, Pointer, ceil_div
from .scores import CELL, INF, TOP_K, Rules, Step, load_scores, load_unscaled, ranking_scores, setting, weight_of

TILE = tl.constexpr(128)  # cells
CUSTOM_REDUCTIONS = tl.constexpr(not INTERPRETED)  # the interpreter runs them one element at a time


def count_tiles(quads: int) -> int:
    return ceil_div(4 * quads, TILE.value)


class Summary(NamedTuple):
    """What a scan writes. Parts that are None are not computed."""

    maxima: Pointer  # (row, cell): the largest key
    masses: Pointer  # (row, tile, 2): the largest score, and the sum of exp(score - largest); skipped under top-k
    raw_masses: Pointer  # the same for the logits
    tickets: Pointer  # (row, 2) int64: zeroed for the next kernel


@triton.jit
def _store_mass(masses: tl.tensor, row: tl.tensor, x: tl.tensor, peak: tl.tensor) -> None:
    at = masses + (row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(at, peak)
    tl.store(at + 1, tl.sum(tl.sum(weight_of(x, tl.where(peak == -INF, 0.0, peak)), 1), 0))


@triton.jit
def row_mass(masses: tl.tensor, row: tl.tensor, quads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's largest score and the sum of exp(score - largest), which is NaN where softmax would be."""
    tiles = (4 * quads + TILE - 1) // TILE
    masses += row.to(tl.int64) * tiles * 2
    peak = tl.full((), -INF, tl.float32)
    mass = tl.full((), 0.0, tl.float32)
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, 64)
        peaks = tl.load(masses + 2 * tile, mask=tile < tiles, other=-INF)
        parts = tl.load(masses + 2 * tile + 1, mask=tile < tiles, other=0.0)
        highest = tl.maximum(peak, tl.max(peaks, 0))
        origin = tl.where(highest == -INF, 0.0, highest)
        mass = mass * tl.exp(peak - origin) + tl.sum(parts * tl.exp(peaks - origin), 0)
        peak = highest
        start += 64
    return peak, tl.where(peak == -INF, float("nan"), mass)


@triton.jit
def _max_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _largest_keys(x: tl.tensor) -> tl.tensor:
    if CUSTOM_REDUCTIONS:
        keys = to_key(tl.reduce(x, 1, _max_or_nan))
    else:
        keys = tl.max(to_key(x), 1)
    return keys


@triton.jit
def scan(step: Step, group: tl.tensor, rules: Rules, out: Summary) -> None:
    """In a search the grid covers the rows of one `group`, and `out.raw_masses` is an input from an earlier scan."""
    row = tl.program_id(0)
    if rules.search.width is not None:
        width = rules.search.width
        row = (row // width * rules.search.groups + group) * width + row % width
    cells = tl.program_id(1) * TILE + tl.arange(0, TILE)
    lanes = tl.arange(0, CELL)[None, :]
    ids = cells[:, None] * CELL + lanes

    peak = None
    log_mass = None
    if rules.search.norms is not None:
        peak, mass = row_mass(out.raw_masses, row, rules.quads)
        log_mass = tl.log(mass)
        if tl.program_id(1) == 0:
            tl.store(rules.search.norms + 2 * row, peak)
            tl.store(rules.search.norms + 2 * row + 1, log_mass)

    if out.maxima is not None:
        top_k = setting(rules.settings, row, TOP_K)
        x, valid = load_scores(step, rules, row, row, peak, log_mass, cells[:, None], lanes)
        x = ranking_scores(x, rules.search, row, ids)
        x = tl.where(valid, x, -INF)
        maxima = tl.where(cells * CELL < step.vocab.to(tl.int32), _largest_keys(x), NO_KEY)
        tl.store(out.maxima + row.to(tl.int64) * rules.quads * 4 + cells, maxima, mask=cells < rules.quads * 4)
        if out.masses is not None:
            if top_k == 0:
                top = tl.max(maxima, 0)
                _store_mass(out.masses, row, x, tl.where(top == NO_KEY, -INF, to_score(top)))

    if (out.raw_masses is not None) & (rules.search.norms is None):
        logits = load_unscaled(step, rules, row, ids, ids < step.vocab.to(tl.int32))
        _store_mass(out.raw_masses, row, logits, tl.max(tl.max(logits, 1), 0))

    if out.tickets is not None:
        if tl.program_id(1) == 0:
            tl.store(out.tickets + 2 * row + tl.arange(0, 2), 0)
