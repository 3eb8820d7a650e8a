"""Spreads the search for a cut over a row's programs, where many tokens may survive.

They count and weigh the tokens in bins of 1/64 under the best score, with integer atomics, whose order does not matter.
The next kernel then knows the bin of any cut, and `narrow` has only that bin's cells to read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from .arguments import CELL
from .keys import NO_KEY, to_key, to_score
from .lists import ASSEMBLY
from .scan import BINS
from .scores import weight_of
from .selection import GATHER, Field, load_rows, total_of

SHARE = tl.constexpr(256)  # cells that a program adds at a time
FINENESS = tl.constexpr(64.0)  # bins in a unit of score. A power of two makes their edges exact.
LAST = tl.constexpr(BINS.value - 1)  # the bin of all that is lower, which is not counted
# A bin holds its count above these bits, and in them how much more its tokens weigh than its lower edge would.
EXCESS_BITS = tl.constexpr(39)
EXCESS_UNITS = tl.constexpr(2.0**21)

# Triton has no atomics on shared memory. The table has each bin's count, and after all those each bin's sum.
_SUMS = 4 * BINS.value
DECLARE = tl.constexpr(f"{{ .shared .align 4 .b8 table[{2 * _SUMS}]; mov.u32 $0, table; }}")
CLEAR = tl.constexpr(f"st.shared.u32 [$1], 0; st.shared.u32 [$1+{_SUMS}], 0;")
ADD = tl.constexpr(
    "{ .reg .pred p; .reg .b32 at; setp.ge.s32 p, $2, 0; mad.lo.s32 at, $2, 4, $1;"
    f" @p red.shared.add.u32 [at], 1; @p red.shared.add.u32 [at+{_SUMS}], $3; }}"
)
READ = tl.constexpr(f"{{ .reg .b32 at; mov.b32 at, $2; ld.shared.u32 $0, [at]; ld.shared.u32 $1, [at+{_SUMS}]; }}")


class Histogram(NamedTuple):
    """For each row, or inside a kernel for one."""

    bins: Pointer
    codes: Pointer  # int16 per id: its bin
    near: Pointer  # scratch for a key per cell


class Bin(NamedTuple):
    code: Scalar
    low: Scalar  # These two are keys.
    high: Scalar
    ahead: Scalar  # the number of the tokens above it
    heavier: Scalar  # and their mass
    mass: Scalar


@triton.jit
def of_row(histograms: Histogram, field: Field) -> Histogram:
    row = field.first.to(tl.int64)
    cells = row * field.size
    return Histogram(histograms.bins + row * BINS, histograms.codes + cells * CELL, histograms.near + cells)


@triton.jit
def _origin(top: tl.tensor) -> tl.tensor:
    """The lower edge of bin 0. It is NaN, which sends every token to the last bin, where edges would be inexact."""
    peak = to_score(top)
    return tl.where(tl.abs(peak) < 2.0**17, tl.floor(peak * FINENESS), float("nan"))


@triton.jit
def _bin_of(x: tl.tensor, origin: tl.tensor) -> tl.tensor:
    below = origin - tl.floor(x * FINENESS)
    return tl.where(below < LAST, below, LAST).to(tl.int32)


@triton.jit
def _add_up(table: tl.tensor, codes: tl.tensor, amounts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each bin's number of tokens and their sum, worked out in shared memory. A negative code is in none."""
    places = table + 4 * tl.arange(0, BINS)
    tl.inline_asm_elementwise(CLEAR, "=r,r", (places,), tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    tl.inline_asm_elementwise(ADD, "=r,r,r,r", (table, codes, amounts), tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    counts, sums = tl.inline_asm_elementwise(READ, "=r,=r,r", (places,), (tl.int32, tl.int32), is_pure=False, pack=1)
    tl.debug_barrier()
    # Triton is free to give an element to several threads, and each of them would have added it.
    copies = tl.maximum(tl.sum(counts, 0) // tl.maximum(total_of((codes >= 0).to(tl.int32)), 1), 1)
    return counts // copies, sums // copies


@triton.jit
def fill(field: Field, histogram: Histogram, low: tl.tensor, top: tl.tensor) -> None:
    """Adds this program's share of the tokens that reach `low`."""
    origin, lanes = _origin(top), tl.arange(0, CELL)[None, :]
    if ASSEMBLY:
        table = tl.inline_asm_elementwise(DECLARE, "=r", (), tl.int32, is_pure=False, pack=1)
    start = tl.program_id(1) * SHARE
    while start < field.size:
        cells = (start + tl.arange(0, SHARE))[:, None]
        x, valid = load_rows(field, field.first, cells, lanes)
        codes = tl.where(valid & (to_key(x) >= low), _bin_of(x, origin), -1)
        tl.store(histogram.codes + cells * CELL + lanes, codes.to(tl.int16), mask=cells < field.size)
        codes = tl.where(codes < LAST, codes, -1)
        excess = tl.where(codes >= 0, weight_of(x, (origin - codes) / FINENESS) - 1.0, 0.0)
        amounts, counts = (excess * EXCESS_UNITS + 0.5).to(tl.int32), (codes >= 0).to(tl.int32)
        if ASSEMBLY:  # or else each token would wait its turn at the L2 cache
            counts, amounts = _add_up(table, codes, amounts)
            codes = tl.arange(0, BINS)
        tl.atomic_add(histogram.bins + codes, (counts.to(tl.int64) << EXCESS_BITS) + amounts, counts > 0, sem="relaxed")
        start += tl.num_programs(1) * SHARE


@triton.jit
def zoom(histogram: Histogram, low: tl.tensor, top: tl.tensor, need: tl.tensor, by_mass: tl.tensor) -> Bin:
    """The bin in which the tokens from the top, down to `low`, come to `need` in mass or in number."""
    origin, index = _origin(top), tl.arange(0, BINS)
    sums = tl.load(histogram.bins + index)
    counts = (sums >> EXCESS_BITS).to(tl.float32)
    masses = counts + (sums & (2**EXCESS_BITS - 1)).to(tl.float32) / EXCESS_UNITS
    masses = tl.where(counts > 0, masses * weight_of((origin - index) / FINENESS, to_score(top)), 0.0)
    weights = tl.where(by_mass, masses, counts)
    possible = ((counts > 0) | (index == LAST)) & (index <= _bin_of(to_score(low), origin))
    code = tl.max(tl.where(possible & (tl.cumsum(weights, 0) - weights < need), index, 0), 0)
    ahead, heavier = tl.sum(tl.where(index < code, counts, 0.0), 0), tl.sum(tl.where(index < code, masses, 0.0), 0)
    low = tl.where(code < LAST, tl.maximum(low, to_key((origin - code) / FINENESS)), low)
    high = tl.where(origin == origin, tl.minimum(top, to_key((origin - code + 1) / FINENESS) - 1), top)
    return Bin(code, low, high, ahead, heavier, tl.sum(tl.where(index == code, masses, 0.0), 0))


@triton.jit
def cells_of(field: Field, histogram: Histogram, found: Bin) -> tl.tensor:
    """Maxima for a field, which reach the bin in the cells that have its tokens, and in few others."""
    size: tl.constexpr = 4 * field.bulk.shape[0]
    maxima = field.maxima
    if found.ahead > 2 * GATHER:
        tl.debug_barrier()
        maxima, start = histogram.near, 0
        while start < field.size:
            cells = (start + tl.arange(0, size))[:, None]
            at = histogram.codes + cells * CELL + tl.arange(0, CELL)[None, :]
            codes = tl.load(at, mask=cells < field.size, other=-1)
            keys = tl.max(tl.where(codes == found.code.to(tl.int16), found.high, NO_KEY), 1, keep_dims=True)
            tl.store(maxima + cells, keys, mask=cells < field.size)
            start += size
    return maxima
