"""Exact selection by one program, from the cell maxima that a scan left. Shared by the filters and the beam step.

The plan is always the same. Bound the answer from below with the maxima, list the *live* cells that reach the bound,
and read only those. Nearly always few tokens reach it, and they are collected and sorted. Otherwise `narrow.py` closes
in on the cut, however many tokens lie above it. Every sum is taken in a fixed order, so results repeat.

Lists live in a program's own scratch memory, and each function that writes one ends with a barrier.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from .arguments import CELL, Rules, Step
from .keys import LOWEST_KEY, NAN_KEY, NO_KEY, flip, key_of, pack, tie_breaker_of, to_key, to_score
from .lists import scatter
from .scan import TILE, tiles_of
from .scores import INF, is_forced, load_scores, ranking_scores, weight_of

SHORTLIST = tl.constexpr(512)  # most tokens that are sorted
LARGE_K = tl.constexpr(384)  # past which more tokens than that may well reach a bound
GATHER = tl.constexpr(128)  # cells read at a time
GROUPS = tl.constexpr(128)
SWEEP = tl.constexpr(4096)  # maxima read at a time: 16 for each thread of 8 warps


class Field(NamedTuple):
    """The tokens to select among: one row, or some tiles of one search laid end to end.

    It is built inside a kernel. Triton cannot return one, so a band is written out as `Field(*field[:8], ...)`.
    """

    step: Step
    rules: Rules
    first: Scalar  # row
    size: Scalar  # cells
    live: Pointer  # scratch for `size` cell numbers, and as many marks after them
    tiles: Pointer  # in a search, the tiles' ascending numbers from row `first`. Of n parts, each has every n-th.
    bulk: tl.tensor  # counts the cells read at a time where many are live: 16 ids for each thread
    maxima: Pointer  # in a search, those of all rows
    # A *band* has only the tokens whose packed keys lie between these two.
    cut: Scalar = None
    ceiling: Scalar = None
    centre: Scalar = None  # if given, a token's key is that of minus its score's distance from this
    raw: bool | None = None  # whether a search's maxima are those of its logits


@triton.jit
def load_rows(field: Field, row: tl.tensor, cells: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    peak = None
    log_mass = None
    if field.rules.search.norms is not None:
        peak = tl.load(field.rules.search.norms + 2 * row)
        log_mass = tl.load(field.rules.search.norms + 2 * row + 1)
    return load_scores(field.step, field.rules, field.first, row, peak, log_mass, cells, lanes)


@triton.jit
def _locate(field: Field, cells: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row of each cell of a search's field, and its number there. A negative cell stays negative."""
    tile = tl.load(field.tiles + cells // TILE * tl.num_programs(1), mask=cells >= 0, other=0)
    beam = tile // tiles_of(field.rules.quads)
    return field.first + beam, (tile - beam * tiles_of(field.rules.quads)) * TILE + cells % TILE


@triton.jit
def as_ranked(step: Step, rules: Rules, row: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """From a raw scan's maxima to the keys that the same tokens are ranked by."""
    logits = to_score(keys)
    x = (logits - tl.load(rules.search.norms + 2 * row)) - tl.load(rules.search.norms + 2 * row + 1)
    if step.banned is not None:
        x = tl.where(is_forced(step, row), logits, x)
    x = tl.where(logits == -INF, -INF, x)  # a ban holds in a row with NaN too
    return tl.where(keys == NO_KEY, NO_KEY, to_key(ranking_scores(x, rules.search, row, None)))


@triton.jit
def _load_maxima(field: Field, heads: tl.tensor, within: tl.tensor) -> tl.tensor:
    """Of cells `heads + within`. The heads are a column of multiples of 16, and each row stays in its head's tile."""
    if field.tiles is None:
        keys = tl.load(field.maxima + (heads + within), mask=heads + within < field.size, other=NO_KEY)
    else:
        row, cells = _locate(field, tl.where(heads < field.size, heads, 0))
        cells, row_cells = cells // 16 * 16 + within, field.rules.quads * 4  # which shows that the loads are aligned
        inside = (heads < field.size) & (cells < row_cells)
        keys = tl.load(field.maxima + row.to(tl.int64) * row_cells + cells, mask=inside, other=NO_KEY)
        if field.raw:
            keys = as_ranked(field.step, field.rules, row, keys)
    return keys


@triton.jit
def gather(field: Field, at: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Reads entries `at` of a list of `count` live cells: cell numbers, and each token's place, score and key.

    A place is an id, or in a search a number among the ids of all its tiles.
    """
    listed = tl.load(field.live + at, mask=(at >= 0) & (at < count), other=-1)
    cells = listed[:, None]
    lanes = tl.arange(0, CELL)[None, :]
    places = tl.maximum(cells, 0) * CELL + lanes
    if field.tiles is None:
        x, valid = load_rows(field, field.first, cells, lanes)
    else:
        row, cells = _locate(field, cells)
        places = ((row - field.first) * tiles_of(field.rules.quads) * TILE + tl.maximum(cells, 0)) * CELL + lanes
        x, valid = load_rows(field, row, cells, lanes)
        x = ranking_scores(x, field.rules.search, row, cells * CELL + lanes)
    keys = to_key(x)
    if field.cut is not None:
        valid &= pack(keys, places) >= field.cut
    if field.ceiling is not None:
        valid &= pack(keys, places) <= field.ceiling
    if field.centre is not None:
        keys = to_key(-tl.abs(x - field.centre))
    return listed, places, tl.where(valid, x, -INF), tl.where(valid, keys, NO_KEY)


@triton.jit
def bound(field: Field, k: tl.tensor, sweep: tl.constexpr = SWEEP) -> tuple[tl.tensor, tl.tensor]:
    """The largest key, and a key that at least `k` tokens reach (all of them, if there are fewer).

    The cells are dealt into 128 groups, and the k-th largest group maximum is such a key. For a larger k there are
    several sets of groups, each of which answers for its share. Each round of the deal starts four groups further on,
    so that the same token of two beams falls in two groups.
    """
    sets = tl.maximum(tl.minimum((k + 63) // 64, field.size // GROUPS), 1)
    sets = tl.where(k > sets * GROUPS, 1, sets)  # there are too few groups for any bound
    share = (k + sets - 1) // sets
    top = tl.full((), NO_KEY, tl.int32)
    floor = tl.full((), NAN_KEY, tl.int32)
    current = 0
    while current < sets:
        groups = tl.full((GROUPS,), NO_KEY, tl.int32)
        start = current
        while start * GROUPS < field.size:
            rounds = tl.arange(0, sweep // GROUPS)[:, None]
            within = (tl.arange(0, GROUPS)[None, :] + 4 * rounds) % GROUPS
            groups = tl.maximum(groups, tl.max(_load_maxima(field, (start + sets * rounds) * GROUPS, within), 0))
            start += sets * (sweep // GROUPS)
        top = tl.maximum(top, tl.max(groups, 0))
        if share > 1:
            reaching = tl.sum((groups[:, None] >= groups[None, :]).to(tl.int32), 0)
            groups = tl.where(reaching >= share, groups, NO_KEY)
        floor = tl.minimum(floor, tl.max(groups, 0))
        current += 1
    return top, tl.maximum(floor, LOWEST_KEY)


@triton.jit
def loose_bound(field: Field, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Like `bound`, and quicker for a large `k`, but several times as many tokens reach it."""
    groups = tl.full((SWEEP // 4,), NO_KEY, tl.int32)
    start = 0
    while start < field.size:
        cells = start + tl.arange(0, 4)[:, None] * (SWEEP // 4) + tl.arange(0, SWEEP // 4)[None, :]
        groups = tl.maximum(groups, tl.max(tl.load(field.maxima + cells, mask=cells < field.size, other=NO_KEY), 0))
        start += SWEEP
    return tl.max(groups, 0), tl.maximum(tl.where(k <= SWEEP // 4, tl.min(groups, 0), NO_KEY), LOWEST_KEY)


@triton.jit
def list_live(
    field: Field, floor: tl.tensor, races: tl.tensor = None, bar: tl.tensor = None, sweep: tl.constexpr = SWEEP
) -> tl.tensor:
    """Lists in order the cells that reach `floor`, and whose entry of `races` reaches `bar`. Returns how many.

    With a packed `floor`, most cells that only tie with it at lower ids are left out.
    """
    if field.centre is not None:  # the lowest score that is so near, less any rounding
        floor = to_key(field.centre + 1.000001 * to_score(floor) - 1e-6 * tl.abs(field.centre))
    if field.cut is not None:
        floor = tl.maximum(floor, key_of(field.cut))
    tl.debug_barrier()
    count = 0
    start = 0
    while start < field.size:
        # A thread turns a run of 16 cells into one word: a bit for each live cell, and their number above those bits.
        # Loading four at a time keeps the run in that thread, which a prefix sum over all the cells would not.
        runs = start + 16 * tl.arange(0, sweep // 16)
        words = tl.zeros_like(runs)
        if floor.dtype == tl.int64:
            least = (key_of(floor) + (runs + 16 <= tie_breaker_of(floor) // CELL).to(tl.int32))[:, None]
        else:
            least = floor
        for quad in range(4):
            within = 4 * quad + tl.arange(0, 4)[None, :]
            cells = runs[:, None] + within
            take = _load_maxima(field, runs[:, None], within) >= least
            if races is not None:
                take &= tl.load(races + cells, mask=cells < field.size, other=NO_KEY, volatile=True) >= bar
            words += tl.sum(tl.where(take, (1 << 16) + (1 << within), 0), 1)
        taken = words >> 16
        place = count + tl.cumsum(taken, 0) - taken
        count += tl.sum(taken, 0)
        for index in range(16):
            bit = (words >> index) & 1
            scatter(field.live + place, runs + index, bit != 0)
            place += bit
        start += sweep
    tl.debug_barrier()
    return count


@triton.jit
def positions(take: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Numbers the marked tokens of a tile from 0, and counts them."""
    taken = take.to(tl.int32)
    per_cell = tl.sum(taken, 1)
    return (tl.cumsum(per_cell, 0) - per_cell)[:, None] + tl.cumsum(taken, 1) - 1, tl.sum(per_cell, 0)


@triton.jit
def collect(
    field: Field, count: tl.tensor, low: tl.tensor, high: tl.tensor, out: tl.tensor, room: tl.tensor
) -> tl.tensor:
    """Writes the packed keys of the first `room` tokens within [low, high]. Returns their number, or more than `room`.

    `high` may be None. Among ties the highest id ranks first in a filter, and the lowest beam and id in a search.
    """
    found = 0
    start = 0
    while (start < count) & (found <= room):
        _, places, _x, keys = gather(field, start + tl.arange(0, GATHER), count)
        take = keys >= low
        if high is not None:
            take &= keys <= high
        position, taken = positions(take)
        if field.tiles is not None:
            places = flip(places)
        scatter(out + (found + position), pack(keys, places), take & (found + position < room))
        found += taken
        start += GATHER
    tl.debug_barrier()
    return found


@triton.jit
def total_of(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 1), 0)


@triton.jit
def reaches(x: tl.tensor, cells: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """Whether the packed keys of some cells' scores would reach `cut`, in a row with no NaN."""
    wins_ties = tl.arange(0, CELL)[None, :] >= (tie_breaker_of(cut) - cells * CELL)[:, None]
    return x >= tl.where(wins_ties, to_score(key_of(cut)), to_score(key_of(cut) + 1))


@triton.jit
def weigh(field: Field, cut: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """The sum of exp(score - peak) over the tokens whose packed key reaches `cut`, in a row with no NaN."""
    count = list_live(field, cut)
    mass = tl.zeros((field.bulk.shape[0], CELL), tl.float32)
    start = 0
    while start < count:
        for _turn in tl.static_range(2):  # so that more loads are in flight
            cells, _places, x, _keys = gather(field, start + field.bulk, count)
            mass = tl.where(reaches(x, cells, cut), mass + weight_of(x, peak), mass)
            start += field.bulk.shape[0]
    return total_of(mass)
