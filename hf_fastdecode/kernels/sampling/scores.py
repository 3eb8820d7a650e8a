"""Turns logits into scores in registers. Every kernel that looks at the vocabulary reads it through `load_scores`."""

import triton
import triton.language as tl

from ..language import INTERPRETED, is_given
from .arguments import (
    CELL,
    FACTS,
    FLOOR,
    FREQUENCY,
    GROWTH,
    LOG_MASS,
    MIN_LENGTH,
    PEAK,
    PRESENCE,
    REPETITION,
    REPETITION_DIVISOR,
    RESCUED,
    SATURATED,
    TEMPERATURE_DIVISOR,
    TEXT_ENDS,
    TEXT_FROM,
    TIME_FROM,
    TIME_TO,
    Extras,
    Rules,
    Search,
    Step,
    length_of,
    setting,
)

INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)  # float32

# PyTorch divides by a number on the CPU and multiplies by its reciprocal on CUDA. To get the same bits, the host
# passes a divisor to the interpreter and a reciprocal to compiled code.
TRUE_DIVISION = tl.constexpr(INTERPRETED)


@triton.jit
def _divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    if TRUE_DIVISION:
        x = x / divisor
    else:
        x = x * divisor
    return x


@triton.jit
def _penalise(x: tl.tensor, penalty: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    if TRUE_DIVISION:
        x = tl.where(x < 0, x * penalty, x / divisor)
    else:
        x *= tl.where(x < 0, penalty, divisor)
    return x


@triton.jit
def weight_of(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(x - peak), in fewer instructions than `tl.exp`, which keeps results under 1e-38."""
    return tl.exp2((x - peak) * 1.4426950408889634)


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    if len(values.shape) == 2:
        values = tl.max(tl.max(values, 1), 0)
    elif len(values.shape) == 1:
        values = tl.max(values, 0)
    return values


@triton.jit
def _hold(x: tl.tensor, before: tl.tensor, rules: Rules) -> tl.tensor:
    if rules.largest is not None:
        x = tl.where(tl.abs(before) < INF, tl.minimum(tl.maximum(x, -rules.largest), rules.largest), x)
    return x


@triton.jit
def existing(step: Step, cells: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which cells hold any token, and which of their ids are tokens."""
    vocab = step.vocab.to(tl.int32)
    live = (cells >= 0) & (cells * CELL < vocab)
    return live, live & (cells * CELL + lanes < vocab)


@triton.jit
def load_logits(
    step: Step, row: tl.tensor, ids: tl.tensor, valid: tl.tensor, streams: tl.constexpr = None
) -> tl.tensor:
    if step.column_stride is not None:
        ids = ids.to(tl.int64) * step.column_stride
    at = step.logits + row.to(tl.int64) * step.row_stride + ids
    if streams:
        x = tl.load(at, mask=valid, other=-INF, eviction_policy="evict_first")
    else:
        x = tl.load(at, mask=valid, other=-INF)
    return x.to(tl.float32)


@triton.jit
def load_unscaled(step: Step, rules: Rules, row: tl.tensor, ids: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """The input as logits, before any penalty; -inf where not `valid`."""
    x = load_logits(step, row, ids, valid, rules.streams)
    if rules.from_probabilities:
        x = tl.where(valid, tl.log(x), -INF)
    return x


@triton.jit
def is_forced(step: Step, row: tl.tensor) -> tl.tensor:
    forced = step.forced
    if step.phases is not None:
        forced &= tl.load(step.phases + row).to(tl.int32)
    return forced != 0


@triton.jit
def _load_bans(
    step: Step, rules: Rules, row: tl.tensor, slot: tl.tensor, cells: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Words of bits for each cell: the bans that a forced token overrides, and the others."""
    banned = tl.zeros_like(cells)
    suppressed = banned
    if rules.early_banned is not None:
        early = tl.where(length_of(step.length, row) < setting(rules.settings, slot, MIN_LENGTH), -1, 0)
        banned |= tl.load(rules.early_banned + cells, mask=live, other=0) & early
    if rules.row_banned is not None:
        banned |= tl.load(rules.row_banned + row.to(tl.int64) * rules.quads * 4 + cells, mask=live, other=0)
    if step.banned is not None:
        plane = step.banned
        if step.phases is not None:
            plane += tl.load(step.phases + row) * rules.quads * 4
        suppressed = tl.load(plane + cells, mask=live, other=0)
    return banned, suppressed


@triton.jit
def _is_set(plane: tl.tensor, cells: tl.tensor, lanes: tl.tensor, live: tl.tensor) -> tl.tensor:
    return (tl.load(plane + cells, mask=live, other=0) & (1 << lanes)) != 0


@triton.jit
def _fact(extras: Extras, row: tl.tensor, fact: tl.constexpr) -> tl.tensor:
    return tl.load(extras.facts + row.to(tl.int64) * FACTS + fact)


@triton.jit
def _apply_late(
    x: tl.tensor,
    extras: Extras,
    row: tl.tensor,
    cells: tl.tensor,
    lanes: tl.tensor,
    live: tl.tensor,
    until: tl.constexpr,
) -> tl.tensor:
    """The steps between the forced tokens and the temperature."""
    if extras.removes_invalid:
        x = tl.where(x == x, tl.minimum(tl.maximum(x, -LARGEST), LARGEST), 0.0)
    if extras.decaying is not None:
        growth = tl.zeros_like(x) + _fact(extras, row, GROWTH)
        grows = _is_set(extras.decaying, cells, lanes, live) & (growth != 0)
        if extras.spares_infinity:
            grows &= tl.abs(x) < INF
        x = tl.where(grows, x + tl.abs(x) * growth, x)
    if extras.first_time is not None:
        ids, text_from = (cells * CELL + lanes).to(tl.float32), _fact(extras, row, TEXT_FROM)
        if extras.weighs_times and until > TEXT_ENDS:
            text_from = tl.maximum(text_from, _fact(extras, row, TEXT_ENDS))
        is_text = (ids >= text_from) & (ids < extras.first_time - 1)
        is_time = (ids >= _fact(extras, row, TIME_FROM)) & (ids < _fact(extras, row, TIME_TO))
        x = tl.where(is_text | is_time, x, -INF)
    if extras.sigmas is not None and until > FLOOR:
        x = tl.where(x < _fact(extras, row, FLOOR), -INF, x)
    return x


@triton.jit
def _lower_chosen(x: tl.tensor, search: Search, first: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Hamming diversity: lowers the tokens that the groups before the one with row `first` have chosen."""
    item = first // (search.width * search.groups)
    earlier = item * search.width * search.groups
    times = tl.zeros_like(x)
    while earlier < first - first % search.width:
        times += tl.where(ids == tl.load(search.chosen + earlier).to(tl.int32), 1.0, 0.0)
        earlier += 1
    return x - tl.load(search.diversity_penalty + item) * times


@triton.jit
def load_scores(
    step: Step,
    rules: Rules,
    first: tl.tensor,
    row: tl.tensor,
    peak: tl.tensor,
    log_mass: tl.tensor,
    cells: tl.tensor,
    lanes: tl.tensor,
    until: tl.constexpr = FACTS,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores of ids `cells * 32 + lanes`, and which of them exist. A negative cell stands for none.

    `row` is one row or one per cell, all in the group of beams that holds row `first`. `peak` and `log_mass` are the
    log-softmax's two terms, or None. It stops before the step that needs the fact `until`.
    """
    ids = cells * CELL + lanes
    live, valid = existing(step, cells, lanes)
    slot = row.to(tl.int64)
    if rules.slots is not None:
        slot = tl.maximum(tl.load(rules.slots + row), 0)
    settings = rules.settings
    tallies = rules.tallies
    extras = rules.extras
    own = row.to(tl.int64) * rules.quads * 4  # where the row's bit planes begin

    # All loads come first: the compiler moves none across a barrier, and each that follows one waits on its own.
    x = load_unscaled(step, rules, row, ids, valid)
    temperature = setting(settings, slot, TEMPERATURE_DIVISOR)
    if tallies.counts is not None:
        at = slot * rules.quads * (4 * CELL) + ids
        count = tl.load(tallies.counts + at, mask=live, other=0).to(tl.int32)
        frequency = setting(settings, slot, FREQUENCY)
        presence = setting(settings, slot, PRESENCE)
    if tallies.seen is not None:
        penalty = setting(settings, slot, REPETITION)
        divisor = setting(settings, slot, REPETITION_DIVISOR)
        tallied = live if rules.has_nulls is None else live & is_given(tallies.seen)
        seen = tl.load(tallies.seen + slot * rules.quads * 4 + cells, mask=tallied, other=0)
    banned, suppressed = _load_bans(step, rules, row, slot, cells, live)
    if rules.bias is not None:
        bias_row = (slot.to(tl.int32) // rules.bias_share).to(tl.int64)
        biased = valid
        if rules.bias_cells is not None:
            biased &= tl.load(rules.bias_cells + bias_row * rules.quads * 4 + cells, mask=live, other=0) != 0
        bias = tl.load(rules.bias + bias_row * rules.bias_stride + ids, mask=biased, other=0.0)

    if peak is not None:
        x = (x - peak) - log_mass
    if rules.search.chosen is not None:
        x = _lower_chosen(x, rules.search, first, ids)
    if rules.bias is not None:
        x += bias
    unpenalised = x
    if extras.echoed is not None:
        x = tl.where(
            _is_set(extras.echoed + own, cells, lanes, live), _penalise(x, extras.echo, extras.echo_divisor), x
        )
    if tallies.seen is not None:
        x = tl.where((seen & (1 << lanes)) != 0, _hold(_penalise(x, penalty, divisor), x, rules), x)
    if tallies.counts is not None:
        if _largest(count) == SATURATED:
            count = tl.maximum(count, tl.load(tallies.overflow + at, mask=count == SATURATED, other=0))
        times = count.to(tl.float32)
        x = tl.fma(tl.minimum(times, 1.0), -presence, tl.fma(times, -frequency, x))
    if extras.repeating is not None:
        repeats = _is_set(extras.repeating + own, cells, lanes, live)
        x -= tl.load(extras.repeat_costs + own * CELL + ids, mask=repeats, other=0).to(tl.float32, bitcast=True)
    if extras.exempt is not None:
        x = tl.where(_is_set(extras.exempt, cells, lanes, live), unpenalised, x)
    if extras.allowed is not None:
        mask = tl.where(_is_set(extras.allowed + own, cells, lanes, live), 0.0, -INF)
        x, banned = tl.where((banned & (1 << lanes)) != 0, -INF, x) + mask, tl.zeros_like(banned)
        if extras.together is not None and until > RESCUED:
            x = tl.where(_fact(extras, row, RESCUED) != 0, mask, x)
    if until > RESCUED:
        if step.banned is not None:
            x = tl.where(is_forced(step, row), 0.0, x)
            banned = tl.where(is_forced(step, row), 0, banned) | suppressed
        x = _apply_late(tl.where((banned & (1 << lanes)) != 0, -INF, x), extras, row, cells, lanes, live, until)
    if until > FLOOR:
        x = _hold(_divide(x, temperature), x, rules)
    if extras.renormalises and until > PEAK:
        x = (x - _fact(extras, row, PEAK)) - _fact(extras, row, LOG_MASS)
    return x, valid


@triton.jit
def accumulate(x: tl.tensor, search: Search, row: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """From a token's score to that of the whole sequence."""
    if search.running is not None:
        x += tl.load(search.running + row)
    if search.frozen is not None:
        frozen = tl.load(search.frozen + row)
        x = tl.where(frozen == frozen, tl.where(ids == 0, frozen, -INF), x)
    return x


@triton.jit
def ranking_scores(x: tl.tensor, search: Search, row: tl.tensor, ids: tl.tensor) -> tl.tensor:
    x = accumulate(x, search, row, ids)
    if search.bonus is not None:
        x += tl.load(search.bonus + row)
    return x
