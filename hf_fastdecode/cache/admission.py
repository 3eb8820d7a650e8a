"""Gives rows their pages before their prefill. They share what other rows of the call, or the prefix cache, hold."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from . import prefix_cache
from .pages import NO_PAGE, PAGE
from .prefixes import STRIDE, Arrival, Found, Prefixes, Prompt, is_long

if TYPE_CHECKING:
    from .kv_cache import KVCache


class Admitted(NamedTuple):
    """A row that has its pages, and is not running yet."""

    arrival: Arrival
    sequence: int
    prefixes: Prefixes  # of its call


class Arriving:
    """The rows of one KV cache that have been admitted."""

    def __init__(self) -> None:
        self.prefixes: dict[Hashable, Prefixes] = {}  # by call. Only its own rows share pages.
        self.numbers = itertools.count()
        self.waiting: list[Admitted] = []  # whose prefill has not begun
        self.distinct: dict[tuple[Prompt, bytes], Arrival] = {}  # of the waiting rows, with their generated ids
        self.prefilling: list[list[Admitted]] = []

    def __len__(self) -> int:
        return len(self.waiting) + sum(map(len, self.prefilling))

    def forget(self, call: Hashable) -> None:
        self.prefixes.pop(call, None)

    def begin_prefill(self) -> list[Admitted]:
        """Takes the waiting rows. They are either seated or cancelled later."""
        rows, self.waiting, self.distinct = self.waiting, [], {}
        self.prefilling.append(rows)
        return rows

    def end_prefill(self, rows: list[Admitted]) -> None:
        self.prefilling = [each for each in self.prefilling if each is not rows]


def _start(kv: "KVCache", found: Found) -> tuple[np.ndarray, dict[int, torch.Tensor]]:
    """The pages to share, and the slot after them. A prompt that still waits for its prefill can write that."""
    length, holder = found.pages.shape[1] * PAGE, found.holder
    if kv.states is None:
        return found.pages, {}
    if holder is not None and length not in holder.states and length > holder.done and is_long(length):
        holder.states[length] = kv.states.new_slot()
    if holder is None or length not in holder.states:
        return found.pages[:, :0], {}
    return found.pages, {length: holder.states[length]}


def _arrival(kv: "KVCache", prompt: Prompt, generated: bytes, prefixes: Prefixes, spare: int) -> Arrival:
    ids, hit = prompt.ids + generated, None if generated else prompt.hit
    found, columns, entry, logits = prefixes.find(ids), -(-len(ids) // STRIDE), None, None
    start, states = _start(kv, found)
    copies: list[list[tuple[int, torch.Tensor]]] = [[] for _ in kv.pools]
    shared = reused = start.shape[1] * PAGE
    if hit is not None and hit.tokens > shared:
        prefix_cache.make_way(kv.device, kv.lacking(columns))  # which may evict the hit's entry
        if (entry := hit.entry()) is not None:
            (start, copies), shared, reused = prefixes.restored(entry, hit.tokens), hit.tokens, 0
            states = {shared: entry.states[shared]} if kv.states else {}
            logits = entry.logits if shared == len(prompt) else None
    count = columns - start.shape[1]
    kv.reserve(count + max(map(len, copies), default=0), spare, 1)
    tokens, pages = np.frombuffer(ids, np.int64), np.full((len(kv.pools), columns), NO_PAGE)
    if kv.states is not None:
        states |= {end: kv.states.new_slot() for end in {*prompt.marks, len(tokens)} if end > shared}

    pages[:, : start.shape[1]] = start
    for index, (pool, own, missing) in enumerate(zip(kv.pools, pages, copies, strict=True)):
        own[start.shape[1] :] = pool.take(count)
        for (column, kept), page in zip(missing, pool.take(len(missing)).tolist(), strict=True):
            own[column] = page
            pool.page(page).copy_(prefixes.note_copy(index, page, kept))
    cached = hit.tokens if hit is not None and hit.tokens <= shared and (entry or hit.entry()) else 0
    arrival = Arrival(next(kv.arriving.numbers), prompt, tokens, pages, shared, shared, cached, states, logits)
    prefixes.add(ids, arrival, found.nodes, reused // PAGE)
    return arrival


def admit(
    kv: "KVCache",
    prompts: Sequence[Prompt],
    sequences: Iterable[int],
    generated: Iterable[bytes] = (),
    call: Hashable = None,
    spare: int = 0,
) -> None:
    """Gives more rows their pages, if `spare` more would fit. Else it raises `OutOfMemoryError` for all."""
    arriving = kv.arriving
    rows, known = len(arriving.waiting), len(arriving.distinct)
    prefixes = arriving.prefixes.get(call) or arriving.prefixes.setdefault(call, Prefixes(kv.pools))
    try:
        for prompt, sequence, more in zip(
            prompts, sequences, itertools.chain(generated, itertools.repeat(b"")), strict=False
        ):
            if (arrival := arriving.distinct.get((prompt, more))) is None:
                arrival = arriving.distinct[prompt, more] = _arrival(kv, prompt, more, prefixes, spare)
            else:
                kv.reserve(0, spare, 1)
            arriving.waiting.append(Admitted(arrival, sequence, prefixes))
            for pool, pages in zip(kv.pools, arrival.pages, strict=True):
                pool.retain(pages)
    except torch.OutOfMemoryError:
        _release(kv, arriving.waiting[rows:])
        for arrival in itertools.islice(arriving.distinct.values(), known, None):
            arrival.abandon()
        del arriving.waiting[rows:]
        arriving.distinct = dict(itertools.islice(arriving.distinct.items(), known))
        raise


def _release(kv: "KVCache", rows: list[Admitted]) -> None:
    for each in rows:
        for pool, pages in zip(kv.pools, each.arrival.pages, strict=True):
            pool.release(pages)


def cancel(kv: "KVCache", rows: list[Admitted]) -> None:
    kv.arriving.end_prefill(rows)
    _release(kv, rows)
    for each in rows:
        each.arrival.abandon()
