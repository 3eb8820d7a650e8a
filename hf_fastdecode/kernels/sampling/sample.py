"""Filters a row, draws its token and does the step's bookkeeping, in one launch after a scan.

The draw is a race, the Gumbel-max trick: the token with the largest probability / noise wins. The grid is (row, part).
When the survivors fit the shortlist every part finds the same winner. Otherwise the parts share out the live cells and
record each cell's best runner. The last part to arrive then takes the winner, and tests it against the nucleus: a
rejected token raises the cut, and only the cells that could still hold the winner run again. With the same noise, that
ends at the token that filtering first would have given, with no need to find the edge of the nucleus.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import Pointer, Scalar
from .arguments import CELL, GREEDY, Rules, Step, length_of, setting
from .filters import WEIGHTLESS, Scratch, cut_listed, cut_wide, key_at, own_memory, survey
from .history import record_token
from .keys import NO_KEY, flip, key_of, pack, tie_breaker_of, to_key, to_score
from .lists import scatter
from .noise import Noise, noise_at, over_noise
from .scan import Summary, row_mass
from .scores import INF, load_unscaled, weight_of
from .selection import SWEEP, Field, gather, list_live, load_rows, reaches, weigh

HEAT = tl.constexpr(128)  # cells that race at a time
RERUN = tl.constexpr(32)  # the same after a rejection, when few are left

# Recomputed noise lies between 2**-33 and 23, so a token this much less likely than the best one cannot win.
HOPELESS = tl.constexpr(4e-12)
HOPELESS_IF_CLAMPED = tl.constexpr(1e-9)  # PyTorch's `-log(u)` stays above 2**-25


class Outputs(NamedTuple):
    tokens: Pointer
    tokens_stride: Scalar
    logprobs: Pointer
    logprobs_stride: Scalar


class Progress(NamedTuple):
    """Per-row state. Any pointer may be None."""

    skip: Pointer
    finished: Pointer
    failed: Pointer
    lengths: Pointer
    limits: Pointer
    logprob_sums: Pointer
    end_ids: Pointer
    end_stride: Scalar
    end_count: Scalar
    pad: Scalar  # written for a skipped or finished row, unless None


@triton.jit
def _load_token(field: Field, token: tl.tensor) -> tl.tensor:
    score, _ = load_rows(field, field.first, token // CELL, token % CELL)
    return score


@triton.jit
def _first_with(field: Field, key: tl.tensor) -> tl.tensor:
    """The lowest id with the row's largest key."""
    cell = field.size
    start = 0
    while (start < field.size) & (cell == field.size):
        cells = start + tl.arange(0, SWEEP)
        inside = cells < field.size
        cell = tl.min(tl.where(inside & (tl.load(field.maxima + cells, mask=inside) == key), cells, field.size), 0)
        start += SWEEP
    lanes = tl.arange(0, CELL)
    x, valid = load_rows(field, field.first, cell + tl.zeros_like(lanes), lanes)
    return cell * CELL + tl.min(tl.where(valid & (to_key(x) == key), lanes, CELL), 0)


@triton.jit
def _run(
    field: Field, noise: Noise, cells: tl.tensor, lanes: tl.tensor, x: tl.tensor, peak: tl.tensor, runs: tl.tensor
) -> tl.tensor:
    """Packed (result, id) keys, in which the lowest id wins a tie. Negative for tokens that do not run."""
    weight = weight_of(x, peak)
    runs &= weight > 0
    result = over_noise(weight, noise_at(noise, field.first, field.step.vocab, cells, lanes, runs))
    return tl.where(runs, pack(result.to(tl.int32, bitcast=True), flip(cells * CELL + lanes)), -1)


@triton.jit
def _race(
    field: Field,
    noise: Noise,
    races: tl.tensor,
    count: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    cut: tl.tensor,
    peak: tl.tensor,
    first_round: tl.constexpr,
) -> tl.tensor:
    """Races one part's share of the listed cells, and returns the best runner.

    `races` has two int32 for each cell: the key of its best result and, a row further on, the bits of its mass.
    """
    size: tl.constexpr = HEAT if first_round else RERUN
    best = tl.full((size,), -1, tl.int64)
    start = part * size
    while start < count:
        cells, _places, x, _keys = gather(field, start + tl.arange(0, size), count)
        runs = reaches(x, cells, cut)
        results = tl.max(_run(field, noise, cells[:, None], tl.arange(0, CELL)[None, :], x, peak, runs), 1)
        if first_round:
            mass = tl.sum(tl.where(runs, weight_of(x, peak), 0.0), 1)
            scatter(races + field.size + cells, mass.to(tl.int32, bitcast=True), cells >= 0)
        scatter(races + cells, key_of(results), cells >= 0)
        best = tl.maximum(best, results)
        start += parts * size
    return tl.max(best, 0)


@triton.jit
def _mass_of_cells(field: Field, races: tl.tensor, key: tl.tensor) -> tl.tensor:
    """At least the mass of the tokens that reach `key`. It is enough to accept most winners without reading any."""
    mass = tl.full((), 0.0, tl.float32)
    start = 0
    while start < field.size:
        cells = start + tl.arange(0, SWEEP)
        counts = tl.load(field.maxima + cells, mask=cells < field.size, other=NO_KEY) >= key
        bits = tl.load(races + field.size + cells, mask=cells < field.size, other=0, volatile=True)
        mass += tl.sum(tl.where(counts, bits.to(tl.float32, bitcast=True), 0.0), 0)
        start += SWEEP
    return mass


@triton.jit
def _settle(
    field: Field, noise: Noise, races: tl.tensor, best: tl.tensor, peak: tl.tensor, untested: tl.tensor
) -> tl.tensor:
    """The winner in the nucleus, from the `best` runner of all. `races` bounds each cell's result from above."""
    testing = untested < INF
    while testing:
        token = flip(tie_breaker_of(best))
        ahead = pack(to_key(_load_token(field, token)), token) + 1
        testing = _mass_of_cells(field, races, key_of(ahead)) >= untested
        if testing:
            testing = weigh(field, ahead, peak) >= untested
        if testing:
            # Only cells that once did better than the bar run again. If none beats it now, another cell may win.
            bar = tl.minimum(to_score(key_of(best)), 1e30)
            best = tl.full((), -1, tl.int64)
            while key_of(best) < to_key(bar):
                bar *= 0.1
                count = list_live(field, ahead, races, to_key(bar))
                best = _race(field, noise, races, count, 0, 1, ahead, peak, False)
    return best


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
    results = _run(field, noise, ids // CELL, ids % CELL, x, peak, packed >= cut)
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
def _finish(
    field: Field, out: Outputs, progress: Progress, token: tl.tensor, logprob: tl.tensor, record: tl.constexpr
) -> None:
    """Where rows have lengths of their own, the outputs are whole rows, and the token takes the place of its draft."""
    row = field.first.to(tl.int64)
    length = length_of(field.step.length, row)
    column = length if field.step.length.dtype.is_ptr() else 0
    if progress.limits is not None:
        stops = tl.load(out.tokens + row * out.tokens_stride + column) != token
        stops |= (token < 0) | (length + 1 >= tl.load(progress.limits + row))
    tl.debug_barrier()
    tl.store(out.tokens + row * out.tokens_stride + column, token)
    if out.logprobs is not None:
        tl.store(out.logprobs + row * out.logprobs_stride + column, tl.where(token < 0, float("nan"), logprob))
    if progress.limits is not None:
        tl.store(progress.skip + row, stops)
    if token < 0:
        if progress.failed is not None:
            tl.store(progress.failed + row, True)
    else:
        if record:
            record_token(field.rules, row, token, length)
        if progress.lengths is not None:
            tl.store(progress.lengths + row, tl.load(progress.lengths + row) + 1)
        if progress.logprob_sums is not None:
            tl.store(progress.logprob_sums + row, tl.load(progress.logprob_sums + row) + logprob)
        if progress.end_ids is not None:
            end = 0
            while end < progress.end_count:
                at = end + tl.arange(0, 256)
                ends = tl.load(
                    progress.end_ids + row * progress.end_stride + at, mask=at < progress.end_count, other=-1
                )
                tl.store(progress.finished + row + 0 * at, ends == token, mask=ends == token)
                end += 256


@triton.jit
def _choose(
    field: Field,
    lists: tl.tensor,
    noise: Noise,
    summary: Summary,
    races: tl.tensor,
    min_keep: tl.tensor,
    cuts: tl.tensor,
    random: tl.constexpr,
    processed: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns whether this part came last and, if so, the token, the top score and (if `processed`) the kept mass."""
    row = field.first
    parts = tl.num_programs(1)
    if cuts is None:
        top, floor, total = survey(field, summary.masses, min_keep, False)
    else:
        top, total = key_of(field.ceiling), tl.full((), 1.0, tl.float32)
        if processed:  # for a greedy row
            _peak, total = row_mass(summary.masses, row, field.rules.quads)
    peak = to_score(top)
    token = -1
    mass = total
    greedy = tl.full((), True, tl.int1)
    if random:
        greedy = setting(field.rules.settings, row, GREEDY) != 0
    if greedy:
        token = _first_with(field, top)

    last = tl.full((), True, tl.int1)
    if random:
        exact: tl.constexpr = processed | (min_keep is not None) | (cuts is not None)
        races += row.to(tl.int64) * 2 * field.size
        spread = tl.full((), False, tl.int1)
        cut = pack(top, 0)
        untested = tl.full((), INF, tl.float32)
        if ~greedy & (tl.abs(peak) < INF):
            clamped: tl.constexpr = (noise.seeds is None) & (noise.log1p is None)
            hopeless: tl.constexpr = HOPELESS_IF_CLAMPED if clamped else HOPELESS
            least: tl.constexpr = WEIGHTLESS if processed | (noise.given is not None) else hopeless
            if cuts is None:
                cut, untested, packed, short, wide = cut_listed(field, lists, top, floor, total, min_keep, least, exact)
                spread = ~short
                if spread:
                    cut, untested = cut_wide(field, None, wide, min_keep, exact)
                else:
                    token = flip(tie_breaker_of(_draw_listed(field, noise, packed, cut, peak, untested, exact)))
                    if processed:
                        mass = tl.sum(tl.where(packed >= cut, weight_of(to_score(key_of(packed)), peak), 0.0), 0)
            else:
                cut = tl.maximum(tl.load(cuts + 2 * row), pack(key_at(peak, tl.full((), least, tl.float32)), 0))
                spread = tl.full((), True, tl.int1)
            if spread:
                count = list_live(field, cut)
                best = _race(field, noise, races, count, tl.program_id(1), parts, cut, peak, True)
                tl.atomic_max(summary.tickets + 4 * row + 1, best)

        # The step's writes change what the other parts read, so they wait for the last one.
        tl.debug_barrier()
        if parts > 1:
            last = tl.atomic_add(summary.tickets + 4 * row, 1) == parts - 1
        if last & spread:
            winner = tl.load(summary.tickets + 4 * row + 1, volatile=True)
            if not exact:  # Triton 3.6 fails on a loop that it can prove is never entered
                winner = _settle(field, noise, races, winner, peak, untested)
            token = flip(tie_breaker_of(winner))
            if processed:
                mass = weigh(field, cut, peak)
    return last, token, peak, mass


@triton.jit
def sample(
    step: Step,
    noise: Noise,
    out: Outputs,
    rules: Rules,
    summary: Summary,
    scratch: Scratch,
    races: tl.tensor,
    progress: Progress,
    min_keep: tl.tensor,
    cuts: tl.tensor,
    random: tl.constexpr,
    processed: tl.constexpr,
    record: tl.constexpr,
    bulk: tl.constexpr,
) -> None:
    """Unless `random`, every row is greedy. A row that cannot be sampled gets token -1.

    Log-probs are of the filtered scores if `processed`, else of the logits. `record` adds the token to the tallies.
    With `cuts`, an earlier launch has done the filters' work.
    """
    maxima, live, lists = own_memory(rules.quads * 4, summary, scratch)
    row, ceiling = tl.program_id(0).to(tl.int64), None
    if cuts is not None:
        ceiling = tl.load(cuts + 2 * row + 1)
    field = Field(step, rules, tl.program_id(0), rules.quads * 4, live, None, tl.arange(0, bulk), maxima, None, ceiling)
    idle = tl.full((), False, tl.int1)
    if progress.skip is not None:
        idle |= tl.load(progress.skip + row) != 0
    if progress.finished is not None:
        idle |= tl.load(progress.finished + row) != 0

    if idle:
        if tl.program_id(1) == 0:
            if progress.pad is not None:
                tl.store(out.tokens + row * out.tokens_stride, progress.pad)
            if out.logprobs is not None and progress.limits is None:
                tl.store(out.logprobs + row * out.logprobs_stride, 0.0)
    else:
        last, token, peak, mass = _choose(field, lists, noise, summary, races, min_keep, cuts, random, processed)
        if last:
            logprob = tl.full((), 0.0, tl.float32)
            if processed:
                logprob = _load_token(field, tl.maximum(token, 0)) - peak - tl.log(mass)
            elif summary.raw_masses is not None:
                raw_peak, raw_mass = row_mass(summary.raw_masses, row, rules.quads)
                logprob = load_unscaled(step, rules, row, token, token >= 0) - raw_peak - tl.log(raw_mass)
            _finish(field, out, progress, token, logprob, record)
