"""Top-k, top-p and min-p as one *cut*: a token stays if its packed (score, id) key reaches it.

The grid is one program per row, after a scan. Top-k keeps every tie, top-p keeps the highest ids among ties, and
top-p is measured on what top-k left. In a row with NaN or an infinite maximum only top-k applies, as in transformers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import Pointer
from .keys import LOWEST_KEY, NAN_KEY, key_of, pack, to_key, to_score
from .lists import sort
from .narrow import cut_ties, narrow
from .scan import Summary, row_mass
from .scores import INF, MIN_P, TOP_K, TOP_P, Rules, Step, setting, weight_of
from .selection import SHORTLIST, Field, bound, collect, list_live, weigh

# A nucleus is first looked for among the tokens that each hold more than 1/256 of the mass that it leaves out.
FIRST_GUESS = tl.constexpr(256.0)
WEIGHTLESS = tl.constexpr(1e-37)
# Even in the largest vocabulary, all the tokens this much less likely than the best hold under 1e-7 of the mass.
NEGLIGIBLE = tl.constexpr(1e-14)


class Scratch(NamedTuple):
    """Working memory for each program."""

    live: Pointer  # (program, 2, cell) int32
    lists: Pointer  # (program, 2, SHORTLIST) int64: collected, then sorted


@triton.jit
def own_memory(size: tl.tensor, summary: Summary, scratch: Scratch) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of maxima, its list of live cells, and its two shortlists."""
    row = tl.program_id(0).to(tl.int64)
    program = row * tl.num_programs(1) + tl.program_id(1)
    return summary.maxima + row * size, scratch.live + program * 2 * size, scratch.lists + program * 2 * SHORTLIST


@triton.jit
def _nucleus_mass(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The mass to reach. It is a hair short, so that a sum that is exactly p on paper closes the nucleus."""
    return tl.maximum(total * (top_p - 2e-6 * tl.minimum(top_p, 1.0 - top_p)), 1e-30)


@triton.jit
def _key_at(peak: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """The key of the score that has `weight` times the probability of `peak`, and no more than that of `peak`."""
    return to_key(peak + tl.minimum(tl.log(weight), 0.0) * (1.0 + 4e-7))


@triton.jit
def _load_list(entries: tl.tensor, count: tl.tensor) -> tl.tensor:
    at = tl.arange(0, SHORTLIST)
    return tl.load(entries + at, mask=at < count, other=-(2**63))


@triton.jit
def survey(field: Field, masses: tl.tensor, min_keep: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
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
    if k > 0:
        top, floor = bound(field, k)
    return top, floor, total


@triton.jit
def find_cut(
    field: Field,
    lists: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    total: tl.tensor,
    min_keep: tl.tensor,
    least_weight: tl.constexpr,
    exact: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the cut, a mass still to test, a shortlist of packed keys, and whether that holds all the survivors.

    `top`, `floor` and `total` come from `survey`, and `min_keep` is None for 1. Tokens with less than `least_weight`
    times the top probability are dropped too. Unless `exact`, the nucleus may be left uncut: a token that reaches the
    cut is then in it if less than the returned mass ranks above the token.
    """
    settings = field.rules.settings
    k = setting(settings, field.first, TOP_K).to(tl.int32)
    top_p = setting(settings, field.first, TOP_P)
    peak = to_score(top)
    finite = tl.abs(peak) < INF
    nucleus = finite & (top_p < 1.0)
    least = tl.where(finite, _key_at(peak, tl.maximum(setting(settings, field.first, MIN_P), least_weight)), LOWEST_KEY)

    guess = top
    if k == 0:
        guess = tl.where(nucleus, _key_at(peak, (1.0 - top_p) * total / FIRST_GUESS), LOWEST_KEY)
        floor = tl.minimum(floor, tl.maximum(guess, least))
    if least_weight > 0:  # a draw has no use for tokens without mass, such as the many at -inf in a masked row
        floor = tl.maximum(floor, _key_at(peak, tl.full((), WEIGHTLESS, tl.float32)))
    if min_keep is None:
        if nucleus | (finite & (least_weight > NEGLIGIBLE)):  # these would be dropped, and may tie at top-k's cut
            floor = tl.maximum(floor, _key_at(peak, tl.full((), NEGLIGIBLE, tl.float32)))

    found = SHORTLIST + 1
    count = list_live(field, floor)
    # A guess that this many cells reach has probably missed the nucleus, and is not worth reading.
    few = count <= tl.where(k > 0, SHORTLIST, SHORTLIST // 2)
    if few:
        found = collect(field, count, floor, None, lists, SHORTLIST)

    overflowed = few & (found > SHORTLIST)
    cut = pack(floor, 0)
    untested = tl.full((), INF, tl.float32)
    packed = tl.zeros((SHORTLIST,), tl.int64)
    if found <= SHORTLIST:
        ranks = (k > 0) | exact
        if ranks:
            sort(lists, found, lists + SHORTLIST)
            lists += SHORTLIST
        packed = _load_list(lists, found)
        keys = key_of(packed)
        stays = keys >= key_of(tl.load(lists + tl.minimum(k, found) - 1, mask=k > 0, other=cut))
        weight = tl.where(stays, weight_of(to_score(keys), peak), 0.0)
        mass = tl.sum(weight, 0)
        need = tl.where(nucleus, _nucleus_mass(top_p, tl.where(k > 0, mass, total)), INF)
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

    if found > SHORTLIST:
        if min_keep is not None:
            last, ahead, cells = narrow(field, floor, top, min_keep.to(tl.float32), None)
            protected = cut_ties(field, cells, last, min_keep - ahead.to(tl.int32))
        if k > 0:
            floor, _ahead, _cells = narrow(field, floor, top, k.to(tl.float32), None)
        cut = pack(floor, 0)
        if nucleus:
            reached = tl.full((), 0.0, tl.float32)
            first_floor = floor
            if (k > 0) | overflowed:
                reached = weigh(field, cut, peak)
            untested = _nucleus_mass(top_p, tl.where(k > 0, reached, total))
            if (k == 0) & (reached < untested):
                # All the tokens under this one together hold less than what the nucleus leaves out.
                floor = tl.minimum(floor, _key_at(peak, 0.5 * (1.0 - top_p) * total / field.step.vocab.to(tl.float32)))
            cut = pack(floor, 0)
            if exact:
                edge, above, edge_cells = narrow(
                    field, floor, top, untested, peak, tl.where(floor < first_floor, guess, top)
                )
                ties = tl.ceil((untested - above) / weight_of(to_score(edge), peak))
                cut = cut_ties(field, edge_cells, edge, tl.minimum(tl.maximum(ties, 1.0), 2.0**30).to(tl.int32))
                untested = tl.full((), INF, tl.float32)
        cut = tl.maximum(cut, pack(least, 0))
        if min_keep is not None:
            cut = tl.minimum(cut, tl.where(k > 0, tl.maximum(protected, pack(floor, 0)), protected))
    return cut, untested, packed, found <= SHORTLIST


@triton.jit
def store_cuts(
    step: Step,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    min_keep: tl.tensor,
    cuts: tl.tensor,
    bulk: tl.constexpr,
) -> None:
    maxima, live, lists = own_memory(rules.quads * 4, summary, scratch)
    field = Field(step, rules, tl.program_id(0), rules.quads * 4, maxima, live, None, tl.arange(0, bulk))
    top, floor, total = survey(field, summary.masses, min_keep)
    cut, _untested, _packed, _short = find_cut(field, lists, top, floor, total, min_keep, 0.0, True)
    # Nothing is less than NaN, so a cut there removes nothing.
    tl.store(cuts + field.first, tl.where(key_of(cut) == NAN_KEY, pack(LOWEST_KEY, 0), cut))
