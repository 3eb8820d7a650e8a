"""The structs that the sampling and beam kernels take, and how a row's numbers are read from them.

A row is cut into *cells* of 32 consecutive ids. A *bit plane* holds one int32 per cell, in which bit `id % 32` belongs
to token `id`. Tables indexed by cell or by id are padded to `4 * quads` cells a row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar, ceil_div, is_given

CELL = tl.constexpr(32)
SATURATED = tl.constexpr(255)


def count_quads(vocab: int) -> int:
    """A row's padded length in fours of cells."""
    return ceil_div(vocab, 4 * CELL.value)


class Step(NamedTuple):
    """What changes from one step to the next."""

    logits: Pointer
    row_stride: Scalar
    column_stride: Scalar  # None for 1
    vocab: Scalar
    length: Scalar  # ids in each row so far, or a pointer to each row's own
    banned: Pointer  # one bit plane for all rows, or one for each phase
    forced: Scalar  # the bits of a phase in which tokens that are not banned score 0; without `phases`, 0 or 1
    phases: Pointer = None  # per row


class Settings(NamedTuple):
    """Numbers that hold for all rows, unless `table` gives each slot a row of them in this order. It may be null."""

    repetition: Scalar
    repetition_divisor: Scalar
    presence: Scalar
    frequency: Scalar
    temperature_divisor: Scalar
    min_length: Scalar
    seen_from: Scalar
    count_from: Scalar
    top_k: Scalar
    top_p: Scalar
    min_p: Scalar
    greedy: Scalar
    table: Pointer


COLUMNS = tl.constexpr(len(Settings._fields) - 1)
REPETITION, REPETITION_DIVISOR, PRESENCE, FREQUENCY, TEMPERATURE_DIVISOR, MIN_LENGTH = map(tl.constexpr, range(6))
SEEN_FROM, COUNT_FROM, TOP_K, TOP_P, MIN_P, GREEDY = map(tl.constexpr, range(6, COLUMNS.value))


class Tallies(NamedTuple):
    """What each slot's history holds. A byte per count keeps a step's cost the same however long the history is."""

    seen: Pointer  # a bit plane per slot
    counts: Pointer  # uint8 per id, stopping at SATURATED
    overflow: Pointer  # int32 per id: the count where the byte is saturated, and undefined elsewhere


class Search(NamedTuple):
    """How rows compete in a beam search; all None outside one. An item has `groups` searches of `width` rows."""

    width: Scalar = None
    groups: Scalar = None
    candidates: Scalar = None  # to select in each search
    offsets: Pointer = None  # in a ragged batch, each search's first row and last the end; `width` is then all rows
    norms: Pointer = None  # per row, the largest logit and the log of the mass under it; None for no log-softmax
    chosen: Pointer = None  # per row, the token just chosen, or -1; None without a diversity penalty
    diversity_penalty: Pointer = None  # per item
    running: Pointer = None  # per row, the score so far
    bonus: Pointer = None  # per row, added for ranking only
    frozen: Pointer = None  # per row, the score of an ended beam, whose one candidate is column 0; NaN for a live one


class Extras(NamedTuple):
    """The rarer steps, in their order. They take no `slots`."""

    echoed: Pointer = None  # a bit plane per row: the encoder's ids
    echo: Scalar = None
    echo_divisor: Scalar = None
    repeating: Pointer = None  # a bit plane per row: the ids that DRY penalises
    repeat_costs: Pointer = None  # per id, the bits of a float32, and undefined for other ids
    exempt: Pointer = None  # one bit plane
    allowed: Pointer = None  # a bit plane per row, from the trie or a grammar
    together: Scalar = None  # rows that are rescued if the trie leaves none of them a token
    removes_invalid: bool | None = None
    decaying: Pointer = None  # one bit plane
    spares_infinity: bool | None = None
    first_time: Scalar = None
    weighs_times: bool | None = None
    sigmas: Scalar = None  # a number, or a pointer to one for each row
    renormalises: bool | None = None
    facts: Pointer = None  # (row, FACTS) float32


# A row's facts, in the order of their use. `follow.py` finds them in its ids, `row_statistics.py` in its scores.
RESCUED, GROWTH, TEXT_FROM, TIME_FROM, TIME_TO, TEXT_ENDS, FLOOR, PEAK, LOG_MASS, FACTS = map(tl.constexpr, range(10))


class Rules(NamedTuple):
    """What stays the same from step to step. A stage whose table is None is compiled out."""

    quads: Scalar
    slots: Pointer  # row -> slot of the settings, tallies and bias; None for the row itself
    settings: Settings
    tallies: Tallies
    bias: Pointer
    bias_stride: Scalar
    bias_share: Scalar  # consecutive slots that read one row of the bias
    bias_cells: Pointer  # per row of the bias, the cells that hold anything but 0; None to read them all
    early_banned: Pointer  # one bit plane, in force below min_length
    row_banned: Pointer  # a bit plane per row
    from_probabilities: bool
    largest: Scalar  # that a finite score may grow to; None for no limit
    search: Search
    extras: Extras
    streams: bool | None = None  # whether the logits, too many for the L2 cache, are to leave it first
    # Whether `tallies.seen` may be null. The check takes registers, which would lower the scan's occupancy.
    has_nulls: bool | None = None


@triton.jit
def value_of(value: tl.tensor, row: tl.tensor) -> tl.tensor:
    """From a number for all rows, or a pointer to each one's own."""
    value = value + tl.zeros((), tl.int32)  # The interpreter is given a plain float.
    if value.dtype.is_ptr():
        own = tl.load(value + row)
    else:
        own = value
    return own


@triton.jit
def setting(settings: Settings, slot: tl.tensor, column: tl.constexpr) -> tl.tensor:
    value = tl.full((), settings[column], tl.float32)
    if settings.table is not None:
        value = tl.load(settings.table + slot * COLUMNS + column, mask=is_given(settings.table), other=value)
    return value


@triton.jit
def length_of(length: tl.tensor, row: tl.tensor) -> tl.tensor:
    return value_of(length, row).to(tl.int32)
