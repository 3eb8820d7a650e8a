"""Finds an exact cut among any number of tokens, by splitting the range of their keys pass after pass."""

import triton
import triton.language as tl

from .arguments import CELL
from .keys import MAX_ID, pack, to_key, to_score
from .lists import scatter
from .scores import weight_of
from .selection import GATHER, Field, gather, list_live, positions, total_of

ENTRIES = tl.constexpr(1024)  # of the list, looked at a time


@triton.jit
def _pivots(low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three ascending keys in (low, high]: the quarters of the range of scores, or of keys where that is no guide."""
    bottom = to_score(low)
    span = to_score(high) - bottom
    by_score = (span > 1e-3) & (span < 1e3)
    wide = high.to(tl.int64) - low.to(tl.int64)
    a = tl.where(by_score, to_key(bottom + 0.25 * span), (low + wide // 4).to(tl.int32))
    b = tl.where(by_score, to_key(bottom + 0.5 * span), (low + wide // 2).to(tl.int32))
    c = tl.where(by_score, to_key(bottom + 0.75 * span), (low + wide * 3 // 4).to(tl.int32))
    a = tl.minimum(tl.maximum(a, low + 1), high)
    b = tl.minimum(tl.maximum(b, a), high)
    return a, b, tl.minimum(tl.maximum(c, b), high)


@triton.jit
def _quarter(key: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return (key >= a).to(tl.int32) + (key >= b).to(tl.int32) + (key >= c).to(tl.int32)


@triton.jit
def _keep_marked(field: Field, count: tl.tensor, quarter: tl.tensor) -> tl.tensor:
    """Shrinks the list to the cells that are marked for `quarter`, and returns their number."""
    tl.debug_barrier()
    kept = 0
    start = 0
    while start < count:
        at = start + tl.arange(0, ENTRIES)
        cells = tl.load(field.live + at, mask=at < count)
        stays = (tl.load(field.live + field.size + at, mask=at < count, other=0) >> quarter) & 1
        tl.debug_barrier()
        scatter(field.live + (kept + tl.cumsum(stays, 0) - 1), cells, stays != 0)
        kept += tl.sum(stays, 0)
        start += ENTRIES
    tl.debug_barrier()
    return kept


@triton.jit
def narrow(
    field: Field,
    low: tl.tensor,
    high: tl.tensor,
    need: tl.tensor,
    peak: tl.tensor,
    likely: tl.tensor = None,
    counts: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Finds the highest key in [low, high] at which the tokens from the top weigh `need` (or else the lowest key).

    A token weighs exp(score - peak), or 1 if it `counts` or `peak` is None. Each pass weighs the quarters of the range
    and marks each cell with those that it may have tokens in. It then keeps one quarter, shrunk to the keys that occur.
    Returns the key, the weight above it, and the number of cells left in the list, which hold every token with it.
    If the key is `likely` to be under some other, the first pass looks there.
    """
    count = list_live(field, low)
    above = tl.full((), 0.0, tl.float32)
    aim = high
    if likely is not None:
        aim = tl.where((low < likely) & (likely < high), likely, high)
    while low < high:
        a, b, c = _pivots(low, aim)
        from_a = tl.zeros((field.bulk.shape[0], CELL), tl.float32)
        from_b, from_c = from_a, from_a
        # As an unsigned number, a key's distance from an end of the range is at most `width` only inside it.
        width = (high - low).to(tl.uint32)
        rise = tl.zeros(field.bulk.shape, tl.uint32) + width
        fall = rise
        start = 0
        while start < count:
            at = start + field.bulk
            _, _places, x, keys = gather(field, at, count)
            if peak is None:
                weight = tl.where(keys <= high, 1.0, 0.0)
            elif counts is None:
                weight = tl.where(keys <= high, weight_of(x, peak), 0.0)
            else:
                weight = tl.where(keys <= high, tl.where(counts, 1.0, weight_of(x, peak)), 0.0)
            from_a = tl.where(keys >= a, from_a + weight, from_a)
            from_b = tl.where(keys >= b, from_b + weight, from_b)
            from_c = tl.where(keys >= c, from_c + weight, from_c)
            up = tl.min((keys - low).to(tl.uint32), 1)
            down = tl.min((high - keys).to(tl.uint32), 1)
            marks = (2 << _quarter(high - down.to(tl.int32), a, b, c)) - (1 << _quarter(up.to(tl.int32) + low, a, b, c))
            scatter(field.live + field.size + at, tl.where(up <= width, marks, 0), at < count)
            rise, fall = tl.minimum(rise, up), tl.minimum(fall, down)
            start += field.bulk.shape[0]
        smallest = low + tl.min(rise, 0).to(tl.int32)
        largest = high - tl.min(fall, 0).to(tl.int32)
        weight_a = above + total_of(from_a)
        weight_b = above + total_of(from_b)
        weight_c = above + total_of(from_c)
        # Rounding can leave the range just short of `need`, so a part with no token under it is also taken.
        if (weight_c >= need) | (c <= smallest):
            low = c
        elif (weight_b >= need) | (b <= smallest):
            low, high, above = b, c - 1, weight_c
        elif (weight_a >= need) | (a <= smallest):
            low, high, above = a, b - 1, weight_b
        else:
            high, above = a - 1, weight_a
        count = _keep_marked(field, count, _quarter(low, a, b, c))
        low, high = tl.maximum(low, smallest), tl.minimum(high, largest)
        aim = high
    return low, above, count


@triton.jit
def cut_ties(field: Field, count: tl.tensor, key: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """The packed key that keeps the `keep` highest ids among the listed tokens with `key`."""
    lowest = tl.full((GATHER,), MAX_ID, tl.int32)
    end = count
    while (end > 0) & (keep > 0):
        _, places, _x, keys = gather(field, end - GATHER + tl.arange(0, GATHER), count)
        position, ties = positions(keys == key)
        lowest = tl.minimum(lowest, tl.min(tl.where((keys == key) & (ties - position <= keep), places, MAX_ID), 1))
        keep -= ties
        end -= GATHER
    return pack(key, tl.min(lowest, 0))
