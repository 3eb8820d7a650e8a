"""The KV cache of one engine: which pages each running row has, and how long it is.

A row is its prompt and then its generated tokens. These begin on a page of their own, so a page that rows share is
never written again. A *position* counts a row's paged tokens, and its *slot* also counts the gap after the prompt.

A prompt that the model prefilled itself, like an encoder's output, is *imported*: it stays in the model's tensors, and
takes no positions. When beams change places only the *cache indirection* does, a table that says which beam of the same
search wrote each generated token.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..ops.devices import upload
from . import prefix_cache
from .admission import Admitted, Arriving
from .pages import NO_PAGE, PAGE, Layer, PagePool
from .prefixes import Arrival
from .states import State, StateSlots

_SOON = 8  # steps. Rows that will need a page within so many get it together.
_AHEAD = 4  # pages that a row with drafts takes at once. After each change, every graph's tables are uploaded again.
_LINGERING = 3 * PAGE  # positions kept past a sliding window, since a cached reply is cut back to a page boundary
_LARGEST_SURPLUS = 2**26  # bytes that a pool may grow by ahead of need, to take fewer allocations


class ImportedKV(NamedTuple):
    keys: torch.Tensor  # (prompts, heads, length, dim), contiguous
    values: torch.Tensor
    mask: torch.Tensor  # (prompts, all positions), of which the keys are the last `length`


class Segment(NamedTuple):
    """Consecutive tokens of a step that read one prompt: one each of consecutive rows, or several of one row."""

    first: int  # among the step's tokens
    tokens: int
    row: int  # the first
    prompt: int  # which one, where they are imported
    prompt_length: int  # in positions
    position: int  # of the first token


@functools.lru_cache
def _homes(layers: tuple[Layer, ...]) -> tuple[list[Layer], dict[int, tuple[int, int]]]:
    """The kind of each pool, and for each layer that grows, its pool and its place in that pool's pages."""
    kinds = list(dict.fromkeys(layer for layer in layers if layer.grows))
    return kinds, {i: (kinds.index(each), layers[:i].count(each)) for i, each in enumerate(layers) if each.grows}


class KVCache:
    """The arrays have an entry for each running row. Rows arrive at their end, and leave from anywhere."""

    def __init__(
        self,
        layers: tuple[Layer, ...],
        device: torch.device,
        *,
        beams: int = 1,
        states: tuple[State, ...] = (),
        axes: int = 1,
        head: Layer | None = None,
    ) -> None:
        """`axes` is how many positions the model is told for each token. A draft `head` has the last pool."""
        self.layers, self.device, self.beams, self._head = layers, device, beams, head
        kinds, self.homes = _homes(layers)
        self.pools = [PagePool(each, layers.count(each), device) for each in kinds]
        self.pools += [PagePool(head, 1, device)] if head else []
        self.limit = math.inf  # on `nbytes`
        self.imported: dict[int, ImportedKV] = {}  # by layer
        self.states = StateSlots(states, device) if states else None

        # A row's *sequence* is its owner's name for it. Its *origin* is the position of its first generated token,
        # which lies inside its prompt if it was preempted and has been prefilled again.
        self.sequences, self.origins, self.prompts, self.prompt_lengths, self.lengths = np.zeros((5, 0), np.int64)
        self.shifts = np.zeros((0, axes), np.int64)  # from a position to those that the model is told
        self.keeps_reply = np.zeros(0, bool)  # whether the prefix cache is to get it
        self.tables = np.zeros((len(self.pools), 0, 1), np.int64)  # (pool, row, slot // PAGE)
        self._columns = np.zeros(0, np.int64)  # of the tables that a row has used
        self.indirection = torch.zeros(0, 0, dtype=torch.int64, device=device)  # (row, generated token)
        self.has_changed = True  # in more than `advance` changes it. Whoever copies the tables clears this.
        self._steps_with_room = 0
        self.arriving = Arriving()

    def emptied(self) -> "KVCache":
        """Another of the same kind."""
        other = KVCache(self.layers, self.device, beams=self.beams, axes=self.shifts.shape[1], head=self._head)
        other.states = self.states and StateSlots(self.states.states, self.device, self.states.logged)
        return other

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def generated(self) -> np.ndarray:
        return self.lengths - self.origins

    @property
    def nbytes(self) -> int:
        rows = len(self) + len(self.arriving)
        return sum(pool.size * pool.page_bytes for pool in self.pools) + self._row_bytes * rows

    @property
    def _row_bytes(self) -> int:
        return self.states.row_bytes if self.states else 0

    @property
    def free_bytes(self) -> int:
        return sum(pool.free * pool.page_bytes for pool in self.pools)

    @property
    def page_bytes(self) -> int:
        """Of one page of every pool."""
        return sum(pool.page_bytes for pool in self.pools)

    def lacking(self, count: int) -> int:
        """The bytes that the pools would grow by, for so many free pages in each."""
        return sum(max(count - pool.free, 0) * pool.page_bytes for pool in self.pools)

    def reserve(self, count: int, spare: int = 0, rows: int = 0) -> None:
        """Makes sure of `count` free pages in each pool, if the limit has room for `spare` more, and for new `rows`."""
        if not (needed := self.lacking(count + spare) + rows * self._row_bytes):
            return
        room = max(self.limit - self.nbytes, 0)
        if needed > room:
            raise torch.OutOfMemoryError(
                f"The KV cache needs {needed / 2**20:.0f} MiB more, and may take {room / 2**20:.0f} MiB more."
            )
        if growth := self.lacking(count) + rows * self._row_bytes:
            prefix_cache.make_way(self.device, growth)
        for pool in self.pools:
            if count > pool.free:
                surplus = int(min(room - needed, _LARGEST_SURPLUS)) // self.page_bytes
                pool.grow(max(count - pool.free, min(pool.size // 8, surplus)))

    def view_of(self, arrivals: list[Arrival]) -> "KVCache":
        """For a prefill: it has the same pages, and these prompts as its only rows."""
        view = copy.copy(self)
        view.beams, view.prompt_lengths = 1, np.array([len(each.tokens) for each in arrivals])
        view.tables = np.full((len(self.pools), len(arrivals), -(-view.prompt_lengths.max() // PAGE)), NO_PAGE)
        for row, each in enumerate(arrivals):
            view.tables[:, row, : each.pages.shape[1]] = each.pages
        return view

    def for_head(self, read: dict[int, Layer]) -> "KVCache":
        """The same rows and pages, with a draft head's own layer, or else with those of the model that are `read`."""
        view = copy.copy(self)
        if self._head is not None:
            view.layers, view.homes, view.imported = (self._head,), {0: (len(self.pools) - 1, 0)}, {}
        else:
            view.layers, view.homes = tuple(read.values()), dict(enumerate(self.homes[each] for each in read))
            view.imported = {place: self.imported[each] for place, each in enumerate(read) if each in self.imported}
        return view

    def add_pool(self, head: Layer) -> None:
        """For a draft head, while the rows have no pages that hold anything."""
        pool = PagePool(head, 1, self.device)
        pool.grow(count := int(self._columns.sum()))
        table = np.full((1, len(self), self.tables.shape[2]), NO_PAGE)
        table[0, np.arange(table.shape[2]) < self._columns[:, None]] = pages = pool.take(count)
        pool.retain(pages)
        self._head, self.pools, self.tables = head, [*self.pools, pool], np.concatenate([self.tables, table])
        self.has_changed = True

    def seat(self, rows: list[Admitted]) -> None:
        """Makes rows that have been prefilled the last running ones."""
        self.arriving.end_prefill(rows)
        first = len(self)
        named = [(sequence, len(each.prompt), each.number, len(each.tokens)) for each, sequence, _ in rows]
        self._append(*np.array(named).T)
        for index, (each, _, _) in enumerate(rows, first):
            self.tables[:, index, : each.pages.shape[1]], self.shifts[index] = each.pages, each.prompt.shift
            self.keeps_reply[index] = each.prompt.reuse is not None and each.prompt.reuse.keeps_replies
        if self.states is not None:
            self.states.append([each.states[len(each.tokens)] for each, _, _ in rows], self.lengths[first:].tolist())

    def import_kv(self, imported: list[ImportedKV], rows_per_prompt: int, slots: torch.Tensor | None = None) -> None:
        """Begins with all rows running, and with the prompts that the model has left in these tensors."""
        self.imported = dict(enumerate(imported))
        prompts = np.arange(len(imported[0].keys if slots is None else slots)).repeat(rows_per_prompt)
        self._append(np.arange(len(prompts)), 0 * prompts, prompts, 0 * prompts)
        if self.states is not None and slots is not None:
            self.states.append([each for each in slots for _ in range(rows_per_prompt)])

    def _own_beams(self, rows: int, tokens: int) -> torch.Tensor:
        """The indirection of rows that have not changed places."""
        return (torch.arange(rows, device=self.device) % self.beams)[:, None].expand(-1, tokens)

    def _append(self, sequences: np.ndarray, origins: np.ndarray, prompts: np.ndarray, lengths: np.ndarray) -> None:
        self.sequences, self.origins = np.append(self.sequences, sequences), np.append(self.origins, origins)
        self.prompts = np.append(self.prompts, prompts)
        self.prompt_lengths, self.lengths = np.append(self.prompt_lengths, lengths), np.append(self.lengths, lengths)
        self._columns = np.append(self._columns, -(-lengths // PAGE))
        self.shifts = np.concatenate([self.shifts, np.zeros((len(lengths), self.shifts.shape[1]), np.int64)])
        self.keeps_reply = np.append(self.keeps_reply, np.zeros(len(lengths), bool))
        self._fit_tables(self._columns.max())
        if self.beams > 1:
            self.indirection = torch.cat([self.indirection, self._own_beams(len(prompts), self.indirection.shape[1])])
        self.has_changed, self._steps_with_room = True, 0

    def _fit_tables(self, columns: int) -> None:
        old = self.tables
        self.tables = np.full((len(self.pools), len(self), max(columns, old.shape[2])), NO_PAGE)
        self.tables[:, : old.shape[1], : old.shape[2]] = old

    def _select(self, rows: np.ndarray) -> None:
        for name in (
            "sequences",
            "origins",
            "prompts",
            "prompt_lengths",
            "lengths",
            "_columns",
            "shifts",
            "keeps_reply",
        ):
            setattr(self, name, getattr(self, name)[rows])
        self.tables = self.tables[:, rows, : self._columns.max(initial=1)]

    def copy_of(self, rows: np.ndarray) -> "KVCache":
        """Of some rows that are no beams. It can only be read."""
        other = copy.copy(self)
        other._select(rows)
        other.pools, other.arriving, other.states = [], Arriving(), self.states and self.states.copy_of(rows)
        for pool, table in zip(self.pools, other.tables, strict=True):
            pages = np.union1d(table, NO_PAGE)
            other.pools.append(pool.copy_of(pages[1:]))
            table[:] = pages.searchsorted(table)
        return other

    def keep(self, kept: np.ndarray) -> None:
        """The rows that this mask leaves out free their pages. A search's beams must leave together."""
        for pool, table in zip(self.pools, self.tables, strict=True):
            pool.release(table[~kept])
        self._select(kept)
        if self.beams > 1:
            self.indirection = self.indirection[upload(np.flatnonzero(kept), self.device)]
        if self.states is not None:
            self.states.select(np.flatnonzero(kept))
        self.has_changed = True

    def slots(self, rows: np.ndarray | slice, positions: np.ndarray) -> np.ndarray:
        prompt_lengths = self.prompt_lengths[rows]
        return np.where(positions >= prompt_lengths, positions + -prompt_lengths % PAGE, positions)

    def _release_unseen(self) -> None:
        """Frees the pages that have left a window. Two more positions stay: the last step may not count, and a draft
        head looks one further back.
        """
        for pool, table in zip(self.pools, self.tables, strict=True):
            if pool.window is not None:
                oldest = self.slots(np.s_[:], self.lengths - pool.window - 1 - _LINGERING * self.keeps_reply)
                unseen = np.arange(table.shape[1]) < (oldest // PAGE)[:, None]
                pool.release(table[unseen])
                table[unseen] = NO_PAGE

    def has_room(self, tokens: int) -> bool:
        return self._steps_with_room >= tokens or not len(self)

    def _reserve_for(self, rows: int, tokens: int) -> int:
        """Returns how many pages each row gets: several if it has drafts and memory is plentiful, and else one."""
        if tokens > 1 and _AHEAD * len(self) * self.page_bytes <= _LARGEST_SURPLUS <= self.limit - self.nbytes:
            with contextlib.suppress(torch.OutOfMemoryError):  # With no limit, only the allocator can tell.
                self.reserve(_AHEAD * rows)
                return _AHEAD
        self.reserve(rows)
        return 1

    def make_room(self, tokens: int = 1) -> None:
        """For so many more tokens in each row, up to a page. It raises `OutOfMemoryError` where pages are short."""
        if self.has_room(tokens):
            return
        self.has_changed = True
        self._release_unseen()
        room = self._columns * PAGE - self.slots(np.s_[:], self.lengths)
        rows = np.flatnonzero(room < max(2 * tokens, _SOON))
        count = self._reserve_for(len(rows), tokens)
        self._fit_tables(self._columns.max() + count)
        for pool, table in zip(self.pools, self.tables, strict=True):
            pages = pool.take(count * len(rows))
            table[rows[:, None], self._columns[rows, None] + np.arange(count)] = pages.reshape(-1, count)
            pool.retain(pages)
        self._columns[rows] += count
        room[rows] += count * PAGE
        self._steps_with_room = int(room.min())
        if self.beams > 1 and (missing := int((self.generated + room).max()) - self.indirection.shape[1]) > 0:
            self.indirection = torch.cat([self.indirection, self._own_beams(len(self), missing)], 1)

    def advance_to(self, generated: np.ndarray) -> None:
        self.advance(np.maximum(generated - self.generated, 0))

    def advance(self, tokens: int | np.ndarray = 1, rows: np.ndarray | slice = np.s_[:]) -> None:
        self.lengths[rows] += tokens
        self._steps_with_room -= tokens if isinstance(tokens, int) else int(tokens.max(initial=0))
        if self.states is not None and not self.states.logged:
            rows = np.arange(len(self))[rows]
            self.states.advance(rows)
            for row in rows[self.keeps_reply[rows] & (self.lengths[rows] % PAGE == 0)].tolist():
                self.states.snapshot(row, int(self.lengths[row]))

    def reorder(self, parents: torch.Tensor, first: int = 0) -> None:
        """Row `first + r` now continues row `first + parents[r]`, which is of the same search."""
        if self.beams > 1 and (generated := int(self.lengths[first] - self.prompt_lengths[first])):
            written = self.indirection[first : first + len(parents), :generated]
            written.copy_(written.index_select(0, parents))
        if self.states is not None:
            self.states.reorder(parents, first)

    def segments(self, most: int, rows: np.ndarray | None = None) -> np.ndarray:
        """The `Segment`s of one new token in each of these rows, or else in all, with at most so many rows in each."""
        rows = np.arange(len(self)) if rows is None else rows
        tokens = np.arange(len(rows))
        begins_run = (np.diff(self.prompts[rows], prepend=-1) != 0) | (np.diff(rows, prepend=-1) != 1)
        first = np.flatnonzero((tokens - np.maximum.accumulate(tokens * begins_run)) % most == 0)
        counts, rows = np.diff(first, append=len(rows)), rows[first]
        return np.stack([first, counts, rows, self.prompts[rows], self.prompt_lengths[rows], self.lengths[rows]], 1)

    def runs(self, tokens: int | np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The `Segment`s of so many new tokens in each row, from these positions on."""
        rows = np.arange(len(self))
        tokens = 0 * rows + tokens
        return np.stack([tokens.cumsum() - tokens, tokens, rows, self.prompts, self.prompt_lengths, positions], 1)

    def write(self, layer: int, rows: np.ndarray, positions: np.ndarray, vectors: torch.Tensor) -> None:
        """Stores (token, plane, head, dim)."""
        (pool, place), slots = self.homes[layer], self.slots(rows, positions)
        self.pools[pool].write(place, self.tables[pool, rows, slots // PAGE], slots % PAGE, vectors)

    def pieces(self, pool: int, row: int, column: int) -> list[torch.Tensor]:
        """Views of a row's positions that would fill this page if there were no gap. Empty if any has been freed."""
        slots = self.slots(np.array([row]), np.arange(column * PAGE, (column + 1) * PAGE))
        runs = np.split(slots, np.flatnonzero(np.diff(slots // PAGE)) + 1)
        pages = [self.tables[pool, row, each[0] // PAGE] for each in runs]
        if NO_PAGE in pages:
            return []
        views = map(self.pools[pool].page, pages)
        return [view.narrow(-2, each[0] % PAGE, len(each)) for view, each in zip(views, runs, strict=True)]

    def reader(self, pool: int, rows: np.ndarray, ends: np.ndarray, count: int) -> Callable[[int], torch.Tensor]:
        """For the `count` positions before each row's end, with zeros before its start. `rows` are whole searches.

        The result takes a layer's place in the pool, and gives a copy as (plane, row, head, position, dim).
        """
        positions = ends[:, None] - np.arange(count, 0, -1)
        slots = self.slots(rows[:, None], positions)
        table = np.pad(self.tables[pool, rows], ((0, 0), (0, 1)), constant_values=NO_PAGE)
        pages, places = np.unique(table, return_inverse=True)
        holders = torch.arange(len(rows), device=self.device)[:, None]
        if self.beams > 1 and self.indirection.shape[1]:
            generated = upload(positions - self.prompt_lengths[rows, None], self.device)
            writers = self.indirection[upload(rows, self.device)].gather(1, generated.clamp(min=0))
            holders = holders - holders % self.beams + writers  # all beams hold the prompt's pages
        columns = upload(np.where(positions < 0, -1, slots // PAGE), self.device)
        found = upload(places.reshape(table.shape), self.device)[holders, columns]
        offsets = upload(slots % PAGE, self.device)
        return lambda place: self.pools[pool].gather(place, pages)[found, :, :, offsets].permute(2, 0, 3, 1, 4)
