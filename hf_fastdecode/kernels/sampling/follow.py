"""Brings the tables that depend on each row's ids up to date, before a scan. One program per row.

Each rule works from the ids alone, so beams that change places and drafts that are rejected need no undoing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from .arguments import CELL, FACTS, GROWTH, TEXT_FROM, TIME_FROM, TIME_TO, Rules, length_of, value_of
from .history import clear

BLOCK = tl.constexpr(1024)
PROBES = tl.constexpr(256)  # of the trie's edges, in each round of a search


class Row(NamedTuple):
    """Built inside the kernel."""

    number: Scalar
    ids: Pointer
    stride: Scalar
    length: Scalar
    vocab: Scalar
    cells: Scalar


class Ngrams(NamedTuple):
    size: Scalar
    table: Pointer = None  # (row, n-gram, size); None for those of the row itself
    count: Scalar = None


class Phrases(NamedTuple):
    groups: Pointer  # (group, 4): how many phrases, their length, the least length of a row, and their place in `ids`
    count: Scalar
    ids: Pointer  # (phrase, length) for each group
    amounts: Pointer
    last_ids: Pointer
    bases: Pointer  # (row, last id): its bias where no phrase matches
    last_count: Scalar


class Dry(NamedTuple):
    multiplier: Scalar  # These three are numbers, or pointers to one for each row.
    base: Scalar
    allowed_length: Scalar
    dearest: Scalar  # cost
    breakers: Pointer  # a bit plane
    padding: Pointer  # (row, padding_width)
    padding_width: Scalar


class Trie(NamedTuple):
    edges: Pointer  # ascending `node * fan + token`. Edge `e` leads to node `e + 1`.
    count: Scalar
    fan: Scalar
    start: Scalar


class Decay(NamedTuple):
    log_factor: Pointer  # the bits of a float64
    start: Scalar


class Times(NamedTuple):
    first_special: Scalar
    latest_opening: Scalar
    start: Scalar


class Followed(NamedTuple):
    """Triton cannot compare a struct that holds a None, so those that may are switched off by their first field."""

    ngrams: Ngrams = Ngrams(None)
    encoder_ngrams: Ngrams = Ngrams(None)
    phrases: Phrases | None = None
    dry: Dry = Dry._make([None] * len(Dry._fields))
    trie: Trie | None = None
    decay: Decay | None = None
    times: Times | None = None


@triton.jit
def _id_at(row: Row, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(row.ids + column.to(tl.int64) * row.stride, mask=mask, other=-1)


@triton.jit
def _cleared(planes: tl.tensor, row: Row) -> tl.tensor:
    plane = planes + row.number * row.cells
    clear(plane, row.cells)
    return plane


@triton.jit
def _mark(plane: tl.tensor, row: Row, tokens: tl.tensor) -> tl.tensor:
    """Sets the bits of those that are in the vocabulary. Returns which of them were the first to set theirs."""
    known = (tokens >= 0) & (tokens < row.vocab)
    tokens = tl.where(known, tokens, 0).to(tl.int32)
    before = tl.atomic_or(plane + tokens // CELL, 1 << (tokens % CELL), mask=known, sem="relaxed")
    return known & (((before >> (tokens % CELL)) & 1) == 0)


@triton.jit
def _continuations(row: Row, grams: tl.tensor, stride: tl.tensor, size: tl.tensor, same: tl.tensor) -> tl.tensor:
    """The last id of each n-gram whose others the row ends with, and else -1."""
    offset = 0
    while offset < size - 1:
        wanted = tl.load(row.ids + (row.length - size + 1 + offset).to(tl.int64) * row.stride)
        same &= tl.load(grams, mask=same, other=0) == wanted
        grams += stride
        offset += 1
    return tl.load(grams, mask=same, other=-1)


@triton.jit
def _ban_ngrams(plane: tl.tensor, row: Row, ngrams: Ngrams) -> None:
    if ngrams.table is None:
        first, count, apart, stride = row.ids, row.length - ngrams.size + 1, row.stride, row.stride
    else:
        first, apart, stride = ngrams.table + row.number * ngrams.count * ngrams.size, ngrams.size, 1
        count = tl.where(row.length >= ngrams.size - 1, ngrams.count, 0)
    start = 0
    while start < count:
        at = (start + tl.arange(0, BLOCK)).to(tl.int64)
        _mark(plane, row, _continuations(row, first + at * apart, stride, ngrams.size, at < count))
        start += BLOCK


@triton.jit
def _add_phrases(bias: tl.tensor, row: Row, phrases: Phrases) -> None:
    """A row matches at most one finite amount for each token in a group, so the order of the atomics is unseen."""
    start = 0
    while start < phrases.last_count:
        at = start + tl.arange(0, BLOCK)
        inside = at < phrases.last_count
        bases = tl.load(phrases.bases + row.number * phrases.last_count + at, mask=inside)
        tl.store(bias + tl.load(phrases.last_ids + at, mask=inside, other=0), bases, mask=inside)
        start += BLOCK
    amounts, group = phrases.amounts, 0
    while group < phrases.count:
        tl.debug_barrier()
        entry = phrases.groups + 4 * group
        count, size, least, ids = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        start = 0
        if row.length >= least:
            oldest = tl.load(row.ids + (row.length - least) * row.stride)
            while (start < count) & (oldest > -(2**61)):  # or else it is absent, and the row shorter
                at = start + tl.arange(0, BLOCK)
                tokens = _continuations(row, phrases.ids + ids + at * size, 1, size, at < count)
                tl.atomic_add(bias + tokens, tl.load(amounts + at, mask=tokens >= 0), mask=tokens >= 0, sem="relaxed")
                start += BLOCK
        amounts += count
        group += 1


@triton.jit
def _repeatable(row: Row, dry: Dry, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The ids there, with -1 for those that a repeat stops at."""
    wanted &= columns >= 0
    if dry.padding is not None:
        padding = dry.padding + row.number * dry.padding_width + columns
        wanted &= tl.load(padding, mask=wanted & (columns < dry.padding_width), other=0) == 0
    ids = _id_at(row, columns, wanted)
    known = (ids >= 0) & (ids < row.vocab)
    ids = tl.where(known, ids, 0).to(tl.int32)
    return tl.where(known & (((tl.load(dry.breakers + ids // CELL) >> (ids % CELL)) & 1) == 0), ids, -1)


@triton.jit
def _price_repeats(plane: tl.tensor, costs: tl.tensor, row: Row, dry: Dry) -> None:
    """Each id that followed the row's ending before gets its bit, and the cost of its longest such repeat."""
    multiplier, base = value_of(dry.multiplier, row.number), value_of(dry.base, row.number)
    allowed = value_of(dry.allowed_length, row.number)
    start = 0
    while (start < row.length) & (multiplier > 0):
        columns = start + tl.arange(0, BLOCK)
        tokens = _repeatable(row, dry, columns, columns < row.length)
        same, cost = tokens >= 0, tl.zeros((BLOCK,), tl.float32)
        price, back = multiplier, 1
        while tl.max(same.to(tl.int32), 0) > 0:
            earlier = _repeatable(row, dry, columns - back, same)
            same &= (earlier >= 0) & (earlier == _repeatable(row, dry, 0 * columns + row.length - back, same))
            if back >= allowed:
                cost = tl.where(same, price, cost)
                dearer = tl.minimum(price * base, dry.dearest)
                same = tl.where(dearer > price, same, False)
                price = dearer
            back += 1
        tl.store(costs + tokens, 0, mask=_mark(plane, row, tl.where(cost > 0, tokens, -1)))
        tl.debug_barrier()
        tl.atomic_max(costs + tokens, cost.to(tl.int32, bitcast=True), mask=cost > 0, sem="relaxed")
        start += BLOCK


@triton.jit
def _edges_under(trie: Trie, key: tl.tensor) -> tl.tensor:
    low, high = tl.full((), 0, tl.int64), trie.count
    while low < high:
        apart = (high - low + PROBES - 1) // PROBES
        at = low + tl.arange(0, PROBES) * apart
        under = tl.sum((tl.load(trie.edges + at, mask=at < high, other=key) < key).to(tl.int32), 0)
        low, high = tl.maximum(low + (under - 1) * apart + 1, low), tl.minimum(low + under * apart, high)
    return low


@triton.jit
def _allow_children(plane: tl.tensor, row: Row, trie: Trie) -> None:
    node, column = tl.full((), 0, tl.int64), value_of(trie.start, row.number).to(tl.int32)
    while (column < row.length) & (node >= 0):
        token = tl.load(row.ids + column.to(tl.int64) * row.stride)
        key = tl.where((token >= 0) & (token < trie.fan), node * trie.fan + token, -1)
        edge = _edges_under(trie, key)
        node = tl.where(tl.load(trie.edges + edge, mask=edge < trie.count, other=-2) == key, edge + 1, -1)
        column += 1
    first, end = _edges_under(trie, node * trie.fan), _edges_under(trie, (node + 1) * trie.fan)
    lanes = tl.arange(0, BLOCK)
    if first == end:
        _mark(plane, row, _id_at(row, row.length - 1 + lanes, lanes == 0))
    while first < end:
        keys = tl.load(trie.edges + first + lanes, mask=first + lanes < end, other=-1)
        _mark(plane, row, keys - node * trie.fan)
        first += BLOCK


@triton.jit
def _bound_times(facts: tl.tensor, row: Row, times: Times, first_time: tl.tensor) -> None:
    """Times come in pairs and never go back. The first id counts as the second of a pair."""
    begin = value_of(times.start, row.number).to(tl.int32)
    newest, start = -1, begin
    while start < row.length:
        columns = start + tl.arange(0, BLOCK)
        is_time = _id_at(row, columns, columns < row.length) >= first_time
        newest = tl.maximum(newest, tl.max(tl.where(is_time, columns, -1), 0))
        start += BLOCK
    text_from, time_from, time_to = tl.where(row.length == begin, first_time, 0), first_time, row.vocab
    if row.length == begin:
        time_to = times.latest_opening + 1
    if newest >= 0:
        time_from = _id_at(row, newest, newest >= 0).to(tl.int32) + 1
        if newest == row.length - 1:
            if (newest == begin) | (_id_at(row, newest - 1, newest > begin) >= first_time):
                time_from = row.vocab
            else:
                text_from, time_from = times.first_special, time_from - 1
    tl.store(facts + TEXT_FROM, text_from)
    tl.store(facts + TIME_FROM, time_from)
    tl.store(facts + TIME_TO, time_to)


@triton.jit
def follow(
    ids: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    length: tl.tensor,
    vocab: tl.tensor,
    rules: Rules,
    followed: Followed,
) -> None:
    number, extras = tl.program_id(0).to(tl.int64), rules.extras
    row = Row(number, ids + number * row_stride, column_stride, length_of(length, number), vocab, rules.quads * 4)
    if rules.row_banned is not None:
        banned = _cleared(rules.row_banned, row)
        if followed.ngrams.size is not None:
            _ban_ngrams(banned, row, followed.ngrams)
        if followed.encoder_ngrams.size is not None:
            _ban_ngrams(banned, row, followed.encoder_ngrams)
    if followed.phrases is not None:
        _add_phrases(rules.bias + number * rules.bias_stride, row, followed.phrases)
    if followed.dry.multiplier is not None:
        costs = extras.repeat_costs + number * row.cells * CELL
        _price_repeats(_cleared(extras.repeating, row), costs, row, followed.dry)
    if followed.trie is not None:
        _allow_children(_cleared(extras.allowed, row), row, followed.trie)
    if followed.decay is not None:
        past = tl.maximum(row.length - value_of(followed.decay.start, number), 0.0).to(tl.float64)
        growth = tl.exp(past * tl.load(followed.decay.log_factor).to(tl.float64, bitcast=True)) - 1
        tl.store(extras.facts + number * FACTS + GROWTH, growth.to(tl.float32))
    if followed.times is not None:
        _bound_times(extras.facts + number * FACTS, row, followed.times, extras.first_time)
