"""The one full read of the logits: writes the largest key of each cell and the softmax mass of each tile.

The grid is (row, tile of 4,096 ids), so that even one row fills much of the chip. Later kernels work from these
summaries, and go back only to the cells that can matter.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import INTERPRETED, Pointer, ceil_div
from ..overlap import await_previous
from .arguments import CELL, TOP_K, Rules, Step, setting
from .keys import NO_KEY, to_key, to_score
from .scores import INF, load_scores, load_unscaled, ranking_scores, weight_of

TILE = tl.constexpr(128)  # cells
BINS = tl.constexpr(2048)  # of a row's histogram
TICKETS = tl.constexpr(4)  # int64 of a row: one sector of memory, which other rows' atomics then leave alone
CUSTOM_REDUCTIONS = tl.constexpr(not INTERPRETED)  # the interpreter runs them one element at a time


def count_tiles(quads: int) -> int:
    return ceil_div(4 * quads, TILE.value)


class Summary(NamedTuple):
    """What a scan writes. Parts that are None are not computed."""

    maxima: Pointer = None  # (row, cell): the largest key
    tops: Pointer = None  # (row, tile): the largest key
    masses: Pointer = None  # (row, tile, 2): the largest score, and the sum of exp(score - largest); not under top-k
    raw_masses: Pointer = None  # the same for the logits
    tickets: Pointer = None  # (row, TICKETS) int64: zeroed for the next kernels
    bins: Pointer = None  # (row, BINS) int64: the same


@triton.jit
def _store_mass(masses: tl.tensor, row: tl.tensor, x: tl.tensor, peak: tl.tensor) -> None:
    at = masses + (row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(at, peak)
    tl.store(at + 1, tl.sum(tl.sum(weight_of(x, tl.where(peak == -INF, 0.0, peak)), 1), 0))


@triton.jit
def max_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def highest(x: tl.tensor, keep_dims: tl.constexpr) -> tl.tensor:
    """Along the last axis. NaN beats every number."""
    if CUSTOM_REDUCTIONS:
        x = tl.reduce(x, -1, max_or_nan, keep_dims=keep_dims)
    else:
        x = to_score(tl.max(to_key(x), -1, keep_dims=keep_dims))
    return x


@triton.jit
def tiles_of(quads: tl.tensor) -> tl.tensor:
    return (4 * quads + TILE - 1) // TILE


@triton.jit
def row_mass(masses: tl.tensor, row: tl.tensor, quads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest score and the sum of exp(score - largest), which is NaN where softmax would be.

    `row` is one row, or a column of them.
    """
    column: tl.constexpr = len(row.shape) > 0
    tiles = tiles_of(quads)
    pairs = masses.to(tl.pointer_type(tl.int64)) + row.to(tl.int64) * tiles  # so that a warp reads along a row
    peak = tl.full(row.shape, -INF, tl.float32)
    mass = tl.full(row.shape, 0.0, tl.float32)
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, 32)
        if column:
            tile = tile[None, :]
        bits = tl.load(pairs + tile, mask=tile < tiles, other=0)
        peaks = tl.where(tile < tiles, bits.to(tl.int32).to(tl.float32, bitcast=True), -INF)
        parts = (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        top = max_or_nan(peak, highest(peaks, column))
        origin = tl.where(top == -INF, 0.0, top)
        mass = mass * tl.exp(peak - origin) + tl.sum(parts * tl.exp(peaks - origin), -1, keep_dims=column)
        peak = top
        start += 32
    return peak, tl.where(peak == -INF, float("nan"), mass)


@triton.jit
def scan(step: Step, group: tl.tensor, rules: Rules, out: Summary, overlaps: tl.constexpr) -> None:
    """In a search the grid covers the rows of one `group`, and `out.raw_masses` is an input from an earlier scan."""
    # No `admit_next`: a next kernel that is launched early gets its programs packed onto a few multiprocessors.
    await_previous(overlaps)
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
        maxima = tl.where(cells * CELL < step.vocab.to(tl.int32), to_key(highest(x, False)), NO_KEY)
        tl.store(out.maxima + row.to(tl.int64) * rules.quads * 4 + cells, maxima, mask=cells < rules.quads * 4)
        if out.tops is not None:
            tl.store(out.tops + row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.max(maxima, 0))
        if out.masses is not None:
            if top_k == 0:
                _store_mass(out.masses, row, x, to_score(tl.max(maxima, 0)))

    if (out.raw_masses is not None) & (rules.search.norms is None):
        logits = load_unscaled(step, rules, row, ids, ids < step.vocab.to(tl.int32))
        _store_mass(out.raw_masses, row, logits, tl.max(tl.max(logits, 1), 0))

    if out.tickets is not None:
        if tl.program_id(1) == 0:
            tl.store(out.tickets + TICKETS * row + tl.arange(0, TICKETS), 0)
    if out.bins is not None:
        if tl.program_id(1) == 0:
            tl.store(out.bins + row.to(tl.int64) * BINS + tl.arange(0, BINS), 0)
