"""Top-k, top-p and min-p as one *cut*: a token stays if its packed (score, id) key reaches it.

Top-k keeps every tie, top-p keeps the highest ids among ties, and top-p is measured on what top-k left. In a row with
NaN or an infinite maximum only top-k applies, as in transformers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from .arguments import MIN_P, TOP_K, TOP_P, setting
from .keys import LOWEST_KEY, NAN_KEY, key_of, pack, to_key, to_score
from .lists import sort
from .scan import Summary, row_mass
from .scores import INF, weight_of
from .selection import LARGE_K, SHORTLIST, Field, bound, collect, list_live, loose_bound

# A nucleus is first looked for among the tokens that each hold more than 1/256 of the mass that it leaves out.
FIRST_GUESS = tl.constexpr(256.0)
WEIGHTLESS = tl.constexpr(1e-37)
# Even in the largest vocabulary, all the tokens this much less likely than the best hold under 1e-7 of the mass.
NEGLIGIBLE = tl.constexpr(1e-14)


class Scratch(NamedTuple):
    """Working memory for each program."""

    live: Pointer  # (program, 2, cell) int32
    lists: Pointer  # (program, 2, SHORTLIST) int64: collected, then sorted


class Wide(NamedTuple):
    """What is known of a row whose survivors do not fit the shortlist. The next kernel reads it from its notes."""

    top: Scalar
    floor: Scalar
    total: Scalar
    least: Scalar  # the key of min-p
    guess: Scalar  # at the nucleus
    k: Scalar
    top_p: Scalar
    nucleus: Scalar  # whether top-p applies


# The int32 of a row's notes. The first says whether the others are there.
IS_WIDE, _TOP, _FLOOR, _TOTAL, _LEAST, _GUESS, NOTES = map(tl.constexpr, range(7))


@triton.jit
def write_notes(notes: tl.tensor, wide: Wide) -> None:
    tl.store(notes + _TOP, wide.top)
    tl.store(notes + _FLOOR, wide.floor)
    tl.store(notes + _TOTAL, wide.total.to(tl.int32, bitcast=True))
    tl.store(notes + _LEAST, wide.least)
    tl.store(notes + _GUESS, wide.guess)


@triton.jit
def read_notes(notes: tl.tensor, field: Field) -> Wide:
    top, total = tl.load(notes + _TOP), tl.load(notes + _TOTAL).to(tl.float32, bitcast=True)
    k = setting(field.rules.settings, field.first, TOP_K).to(tl.int32)
    top_p = setting(field.rules.settings, field.first, TOP_P)
    floor, least, guess = tl.load(notes + _FLOOR), tl.load(notes + _LEAST), tl.load(notes + _GUESS)
    return Wide(top, floor, total, least, guess, k, top_p, (tl.abs(to_score(top)) < INF) & (top_p < 1.0))


@triton.jit
def own_memory(size: tl.tensor, summary: Summary, scratch: Scratch) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of maxima, its list of live cells, and its two shortlists."""
    row = tl.program_id(0).to(tl.int64)
    program = row * tl.num_programs(1) + tl.program_id(1)
    return summary.maxima + row * size, scratch.live + program * 2 * size, scratch.lists + program * 2 * SHORTLIST


@triton.jit
def nucleus_mass(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The mass to reach. It is a hair short, so that a sum that is exactly p on paper closes the nucleus."""
    return tl.maximum(total * (top_p - 2e-6 * tl.minimum(top_p, 1.0 - top_p)), 1e-30)


@triton.jit
def key_at(peak: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """The key of the score that has `weight` times the probability of `peak`, and no more than that of `peak`."""
    return to_key(peak + tl.minimum(tl.log(weight), 0.0) * (1.0 + 4e-7))


@triton.jit
def _load_list(entries: tl.tensor, count: tl.tensor) -> tl.tensor:
    at = tl.arange(0, SHORTLIST)
    return tl.load(entries + at, mask=at < count, other=-(2**63))


@triton.jit
def survey(
    field: Field, masses: tl.tensor, min_keep: tl.tensor, spread: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's largest key, a key that k and `min_keep` tokens reach, and without top-k the row's whole mass."""
    k = setting(field.rules.settings, field.first, TOP_K).to(tl.int32)
    top = tl.full((), NAN_KEY, tl.int32)
    total = tl.full((), 1.0, tl.float32)
    if masses is None:
        k = tl.maximum(k, 1)
    elif k == 0:
        peak, total = row_mass(masses, field.first, field.rules.quads)
        top = to_key(peak)
    floor = top
    if min_keep is not None:
        k = tl.maximum(k, min_keep)
    if spread:
        if k > LARGE_K:
            top, floor = loose_bound(field, k)
            k = 0
    if k > 0:
        top, floor = bound(field, k)
    return top, floor, total


@triton.jit
def cut_listed(
    field: Field,
    lists: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    total: tl.tensor,
    min_keep: tl.tensor,
    least_weight: tl.constexpr,
    exact: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, Wide]:
    """Returns the cut, a mass still to test, a shortlist of packed keys, whether that holds all the survivors, and
    what a later kernel needs if it does not.

    `top`, `floor` and `total` come from `survey`, and `min_keep` is None for 1. Tokens with less than `least_weight`
    times the top probability are dropped too. Unless `exact`, the nucleus may be left uncut: a token that reaches the
    cut is then in it if less than the returned mass ranks above the token. Then `k` must also be less than a shortlist
    holds, and a row is wide under top-k only because of ties. Its floor is then top-k's own cut.
    """
    settings = field.rules.settings
    k = setting(settings, field.first, TOP_K).to(tl.int32)
    top_p = setting(settings, field.first, TOP_P)
    peak = to_score(top)
    finite = tl.abs(peak) < INF
    nucleus = finite & (top_p < 1.0)
    least = tl.where(finite, key_at(peak, tl.maximum(setting(settings, field.first, MIN_P), least_weight)), LOWEST_KEY)

    guess = top
    if k == 0:
        guess = tl.where(nucleus, key_at(peak, (1.0 - top_p) * total / FIRST_GUESS), LOWEST_KEY)
        floor = tl.minimum(floor, tl.maximum(guess, least))
    if least_weight > 0:  # a draw has no use for tokens without mass, such as the many at -inf in a masked row
        floor = tl.maximum(floor, key_at(peak, tl.full((), WEIGHTLESS, tl.float32)))
    if min_keep is None:
        if nucleus | (finite & (least_weight > NEGLIGIBLE)):  # these would be dropped, and may tie at top-k's cut
            floor = tl.maximum(floor, key_at(peak, tl.full((), NEGLIGIBLE, tl.float32)))

    ranks, low, found, again = (k > 0) | exact, floor, 0, tl.full((), True, tl.int1)
    while again:
        count, rises = list_live(field, low), (k > 0) & (not exact)
        found = SHORTLIST + 1
        # A guess that this many cells reach has probably missed the nucleus, and is not worth reading.
        if rises | (count <= tl.where(k > 0, SHORTLIST, SHORTLIST // 2)):
            found = collect(field, count, low, None, lists, SHORTLIST)
        again = rises & (found > SHORTLIST)
        if again | (ranks & (found <= SHORTLIST)):
            sort(lists, tl.minimum(found, SHORTLIST), lists + SHORTLIST)
        if again:  # The k-th best of those that found room is a floor too. If it is no higher, its ties are left out.
            floor = key_of(tl.load(lists + SHORTLIST + k - 1))
            low = floor + (floor == low).to(tl.int32)
    if (low > floor) & (found < k):
        found = SHORTLIST + 1

    cut = pack(floor, 0)
    untested = tl.full((), INF, tl.float32)
    packed = tl.zeros((SHORTLIST,), tl.int64)
    if found <= SHORTLIST:
        lists += tl.where(ranks, SHORTLIST, 0)
        packed = _load_list(lists, found)
        keys = key_of(packed)
        stays = keys >= key_of(tl.load(lists + tl.minimum(k, found) - 1, mask=k > 0, other=cut))
        weight = tl.where(stays, weight_of(to_score(keys), peak), 0.0)
        mass = tl.sum(weight, 0)
        need = tl.where(nucleus, nucleus_mass(top_p, tl.where(k > 0, mass, total)), INF)
        if ranks:
            rank = tl.arange(0, SHORTLIST)
            passes = (keys >= least) & ~(tl.cumsum(weight, 0) - weight >= need)
            if min_keep is not None:
                passes |= rank < min_keep
            cut = tl.min(tl.where(stays & (passes | (rank == 0)), packed, 2**63 - 1), 0)
        else:
            untested = need
        if nucleus & (k == 0) & (mass < need) & (floor > least):
            found = SHORTLIST + 1
    wide = Wide(top, floor, total, least, guess, k, top_p, nucleus)
    return cut, untested, packed, found <= SHORTLIST, wide


@triton.jit
def nucleus_floor(field: Field, wide: Wide) -> tl.tensor:
    """A key that the cut cannot be under. Without top-k, all the tokens below hold less than the nucleus leaves out."""
    spare = 0.5 * (1.0 - wide.top_p) * wide.total / field.step.vocab.to(tl.float32)
    return tl.where(wide.nucleus & (wide.k == 0), tl.minimum(wide.floor, key_at(to_score(wide.top), spare)), wide.floor)
