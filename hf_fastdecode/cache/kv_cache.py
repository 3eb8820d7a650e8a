"""The KV cache of one engine: which pages each running row has, and how long it is.

A row is its prompt and then its generated tokens. These begin on a page of their own, so a page that rows share is
never written again. A *position* counts a row's paged tokens, and its *slot* also counts the gap after the prompt.

A prompt that the model prefilled itself, like an encoder's output, is *imported*: it stays in the model's tensors, and
takes no positions. When beams change places only the *cache indirection* does, a table that says which beam of the same
search wrote each generated token.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..ops.devices import upload
from .pages import NO_PAGE, PAGE, PagePool
from .prefixes import TOKEN_BYTES, Prefixes
from .states import StateSlots

_SOON = 8  # steps. Rows that will need a page within so many get it together.
_LARGEST_SURPLUS = 2**26  # bytes that a pool may grow by ahead of need, to take fewer allocations


class Layer(NamedTuple):
    """The shape of one attention layer's keys and values."""

    heads: int
    dim: int
    dtype: torch.dtype  # as stored, the same for all layers
    window: int | None = None  # how many positions it needs, the newest included
    grows: bool = True  # False for cross-attention
    latent: int = 0  # if not 0, it stores keys alone, and so many of their first dims are the values too

    @property
    def planes(self) -> int:
        return 1 if self.latent else 2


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


class Arrival(NamedTuple):
    """A prompt that has its pages, and is still to be prefilled."""

    prompt: int
    tokens: np.ndarray
    pages: np.ndarray  # (pool, page)
    shared: int  # tokens at its start, which another prompt has written or is about to


@functools.lru_cache
def _homes(layers: tuple[Layer, ...]) -> tuple[list[Layer], dict[int, tuple[int, int]]]:
    """The kind of each pool, and for each layer that grows, its pool and its place in that pool's pages."""
    kinds = list(dict.fromkeys(layer for layer in layers if layer.grows))
    return kinds, {i: (kinds.index(each), layers[:i].count(each)) for i, each in enumerate(layers) if each.grows}


class KVCache:
    """The arrays have an entry for each running row. Rows arrive at their end, and leave from anywhere."""

    def __init__(self, layers: tuple[Layer, ...], device: torch.device, *, beams: int = 1) -> None:
        self.layers, self.device, self.beams = layers, device, beams
        self._kinds, self.homes = _homes(layers)
        self.pools = [
            PagePool(layers.count(each), each.planes, each.heads, each.dim, each.dtype, device) for each in self._kinds
        ]
        self.limit = math.inf  # on the pools' bytes
        self.imported: dict[int, ImportedKV] = {}  # by layer
        self.states: StateSlots | None = None  # of recurrent layers, which only the model itself prefills

        # A row's *sequence* is its owner's name for it. Its *origin* is the position of its first generated token,
        # which lies inside its prompt if it was preempted and has been prefilled again.
        self.sequences, self.origins, self.prompts, self.prompt_lengths, self.lengths = np.zeros((5, 0), np.int64)
        self.tables = np.zeros((len(self.pools), 0, 1), np.int64)  # (pool, row, slot // PAGE)
        self._columns = np.zeros(0, np.int64)  # of the tables that a row has used
        self.indirection = torch.zeros(0, 0, dtype=torch.int64, device=device)  # (row, generated token)
        self.has_changed = True  # in more than `advance` changes it. Whoever copies the tables clears this.
        self._steps_with_room = 0

        # Only rows of one call share pages, so that no call can learn of another's prompts from its timing.
        self._prefixes: dict[Hashable, Prefixes] = {}
        self._prompt_ids = itertools.count()
        self._arrivals: dict[tuple[Hashable, bytes], Arrival] = {}
        self._arriving: list[tuple[Arrival, int, int]] = []  # for each row, with its sequence and origin

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def arriving(self) -> int:
        return len(self._arriving)

    @property
    def generated(self) -> np.ndarray:
        return self.lengths - self.origins

    @property
    def nbytes(self) -> int:
        return sum(pool.size * pool.page_bytes for pool in self.pools)

    @property
    def free_bytes(self) -> int:
        return sum(pool.free * pool.page_bytes for pool in self.pools)

    @property
    def page_bytes(self) -> int:
        """Of one page of every pool."""
        return sum(pool.page_bytes for pool in self.pools)

    def _reserve(self, count: int, spare: int = 0) -> None:
        """Makes sure of `count` free pages in each pool, if the limit has room for `spare` more besides."""
        if all(pool.free >= count + spare for pool in self.pools):
            return
        room = max(self.limit - self.nbytes, 0)
        needed = sum(max(count + spare - pool.free, 0) * pool.page_bytes for pool in self.pools)
        if needed > room:
            raise torch.OutOfMemoryError(
                f"The KV cache needs {needed / 2**20:.0f} MiB more, and may take {room / 2**20:.0f} MiB more."
            )
        surplus = int(min(room - needed, _LARGEST_SURPLUS)) // self.page_bytes
        for pool in self.pools:
            if count > pool.free:
                pool.grow(max(count - pool.free, min(pool.size // 8, surplus)))

    def _arrival(self, prompt: bytes, call: Hashable, spare: int) -> Arrival:
        if (call, prompt) in self._arrivals:
            self._reserve(0, spare)
            return self._arrivals[call, prompt]
        prefixes = self._prefixes.get(call) or self._prefixes.setdefault(call, Prefixes(self.pools))
        shared, node = prefixes.find(prompt)
        count = -(-len(prompt) // (TOKEN_BYTES * PAGE)) - shared.shape[1]
        self._reserve(count, spare)
        pages = np.concatenate([shared, [pool.take(count) for pool in self.pools]], 1)
        prefixes.add(prompt, pages, shared.shape[1], node)
        arrival = Arrival(next(self._prompt_ids), np.frombuffer(prompt, np.int64), pages, shared.shape[1] * PAGE)
        return self._arrivals.setdefault((call, prompt), arrival)

    def admit(
        self,
        prompts: Sequence[bytes],
        sequences: Iterable[int],
        generated: Iterable[bytes] = (),
        call: Hashable = None,
        spare: int = 0,
    ) -> None:
        """Gives more rows their pages, if `spare` more would fit. Else it raises `OutOfMemoryError` for all."""
        rows, known = self.arriving, len(self._arrivals)
        try:
            for prompt, sequence, more in zip(
                prompts, sequences, itertools.chain(generated, itertools.repeat(b"")), strict=False
            ):
                arrival = self._arrival(prompt + more, call, spare)
                self._arriving.append((arrival, sequence, len(prompt) // TOKEN_BYTES))
                for pool, pages in zip(self.pools, arrival.pages, strict=True):
                    pool.retain(pages)
        except torch.OutOfMemoryError:
            while self.arriving > rows:
                for pool, pages in zip(self.pools, self._arriving.pop()[0].pages, strict=True):
                    pool.release(pages)
            self._arrivals = dict(itertools.islice(self._arrivals.items(), known))
            raise

    def forget(self, call: Hashable) -> None:
        self._prefixes.pop(call, None)

    def seat_arrivals(self) -> list[Arrival]:
        """Makes the admitted rows the last running ones, and returns the prompt of each."""
        (arrivals, *named), self._arriving, self._arrivals = zip(*self._arriving, strict=True), [], {}
        row = len(self)
        self._append(*np.array([*named, [each.prompt for each in arrivals], [len(each.tokens) for each in arrivals]]))
        for index, each in enumerate(arrivals, row):
            self.tables[:, index, : each.pages.shape[1]] = each.pages
        return list(arrivals)

    def import_kv(self, imported: list[ImportedKV], rows_per_prompt: int, states: Sequence[torch.Tensor] = ()) -> None:
        """Begins with all rows running, and with the prompts that the model has left in these tensors."""
        self.imported = dict(enumerate(imported))
        self.states = StateSlots(list(states), rows_per_prompt) if states else None
        prompts = np.arange(len(states[0] if states else imported[0].keys)).repeat(rows_per_prompt)
        self._append(np.arange(len(prompts)), 0 * prompts, prompts, 0 * prompts)

    def _own_beams(self, rows: int, tokens: int) -> torch.Tensor:
        """The indirection of rows that have not changed places."""
        return (torch.arange(rows, device=self.device) % self.beams)[:, None].expand(-1, tokens)

    def _append(self, sequences: np.ndarray, origins: np.ndarray, prompts: np.ndarray, lengths: np.ndarray) -> None:
        self.sequences, self.origins = np.append(self.sequences, sequences), np.append(self.origins, origins)
        self.prompts = np.append(self.prompts, prompts)
        self.prompt_lengths, self.lengths = np.append(self.prompt_lengths, lengths), np.append(self.lengths, lengths)
        self._columns = np.append(self._columns, -(-lengths // PAGE))
        self._fit_tables(self._columns.max())
        if self.beams > 1:
            self.indirection = torch.cat([self.indirection, self._own_beams(len(prompts), self.indirection.shape[1])])
        self.has_changed, self._steps_with_room = True, 0

    def _fit_tables(self, columns: int) -> None:
        old = self.tables
        self.tables = np.full((len(self.pools), len(self), max(columns, old.shape[2])), NO_PAGE)
        self.tables[:, : old.shape[1], : old.shape[2]] = old

    def _select(self, rows: np.ndarray) -> None:
        for name in ("sequences", "origins", "prompts", "prompt_lengths", "lengths", "_columns"):
            setattr(self, name, getattr(self, name)[rows])
        self.tables = self.tables[:, rows, : self._columns.max(initial=1)]

    def copy_of(self, rows: np.ndarray) -> "KVCache":
        """Of some rows that are no beams. It can only be read."""
        other = copy.copy(self)
        other._select(rows)
        other.pools, other._prefixes = [], {}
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
            self.states.select(upload(np.flatnonzero(kept), self.device))
        self.has_changed = True

    def slots(self, rows: np.ndarray | slice, positions: np.ndarray) -> np.ndarray:
        prompt_lengths = self.prompt_lengths[rows]
        return np.where(positions >= prompt_lengths, positions + -prompt_lengths % PAGE, positions)

    def _release_unseen(self) -> None:
        """Frees the pages that have left a window. One more position stays, since the last step may not count."""
        for kind, pool, table in zip(self._kinds, self.pools, self.tables, strict=True):
            if kind.window is not None:
                oldest = self.slots(np.s_[:], self.lengths - kind.window)
                unseen = np.arange(table.shape[1]) < (oldest // PAGE)[:, None]
                pool.release(table[unseen])
                table[unseen] = NO_PAGE

    def has_room(self, tokens: int) -> bool:
        return self._steps_with_room >= tokens or not len(self)

    def make_room(self, tokens: int = 1) -> None:
        """For so many more tokens in each row, up to a page. It raises `OutOfMemoryError` where pages are short."""
        if self.has_room(tokens):
            return
        self.has_changed = True
        self._release_unseen()
        room = self._columns * PAGE - self.slots(np.s_[:], self.lengths)
        rows = np.flatnonzero(room < max(2 * tokens, _SOON))
        self._reserve(len(rows))
        self._fit_tables(self._columns.max() + 1)
        for pool, table in zip(self.pools, self.tables, strict=True):
            table[rows, self._columns[rows]] = pages = pool.take(len(rows))
            pool.retain(pages)
        self._columns[rows] += 1
        room[rows] += PAGE
        self._steps_with_room = int(room.min())
        if self.beams > 1 and (missing := int((self.generated + room).max()) - self.indirection.shape[1]) > 0:
            self.indirection = torch.cat([self.indirection, self._own_beams(len(self), missing)], 1)

    def advance_to(self, generated: np.ndarray) -> None:
        self.advance(np.maximum(generated - self.generated, 0))

    def advance(self, tokens: int | np.ndarray = 1, rows: np.ndarray | slice = np.s_[:]) -> None:
        self.lengths[rows] += tokens
        self._steps_with_room -= tokens if isinstance(tokens, int) else int(tokens.max(initial=0))
        if self.states is not None:
            self.states.advance()

    def reorder(self, parents: torch.Tensor, first: int = 0) -> None:
        """Row `first + r` now continues row `first + parents[r]`, which is of the same search."""
        if self.beams > 1 and (generated := int(self.lengths[first] - self.prompt_lengths[first])):
            written = self.indirection[first : first + len(parents), :generated]
            written.copy_(written.index_select(0, parents))
        if self.states is not None:
            self.states.select(parents)

    def segments(self, most: int, rows: np.ndarray | None = None) -> np.ndarray:
        """The `Segment`s of one new token in each of these rows, or else in all, with at most so many rows in each."""
        rows = np.arange(len(self)) if rows is None else rows
        tokens = np.arange(len(rows))
        begins_run = (np.diff(self.prompts[rows], prepend=-1) != 0) | (np.diff(rows, prepend=-1) != 1)
        first = np.flatnonzero((tokens - np.maximum.accumulate(tokens * begins_run)) % most == 0)
        counts, rows = np.diff(first, append=len(rows)), rows[first]
        return np.stack([first, counts, rows, self.prompts[rows], self.prompt_lengths[rows], self.lengths[rows]], 1)

    def runs(self, tokens: int, positions: np.ndarray) -> np.ndarray:
        """The `Segment`s of so many new tokens in each row, from these positions on."""
        rows = np.arange(len(self))
        return np.stack([rows * tokens, rows * 0 + tokens, rows, self.prompts, self.prompt_lengths, positions], 1)

    def write(self, layer: int, rows: np.ndarray, positions: np.ndarray, vectors: torch.Tensor) -> None:
        """Stores (token, plane, head, dim)."""
        (pool, place), slots = self.homes[layer], self.slots(rows, positions)
        self.pools[pool].write(place, self.tables[pool, rows, slots // PAGE], slots % PAGE, vectors)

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
