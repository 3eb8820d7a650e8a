"""Finds the pages that already hold the beginning of a prompt: those of the same call, or of the prefix cache."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from .pages import NO_PAGE, PAGE, PagePool
from .prefix_cache import Entry, Hit

if TYPE_CHECKING:
    from .reuse import Reuse

TOKEN_BYTES = 8  # A prompt is the bytes of its int64 ids, which hash and compare quickly.
STRIDE = PAGE * TOKEN_BYTES
SHORTEST = 256  # tokens of a prefix that is worth a snapshot of recurrent layers, or a place in the prefix cache


def is_long(tokens: int) -> bool:
    return tokens >= SHORTEST


@dataclass(eq=False)
class Prompt:
    """One of a call's distinct prompts, without its padding."""

    ids: bytes  # A token whose embedding is not just its id's has a negative hash of its inputs instead.
    embedded: Any = None  # what the decoder is given in place of the ids
    shift: np.ndarray | int = 0  # from a generated token's index to the position that the model is told, on each axis
    hit: Hit | None = None
    reuse: "Reuse | None" = None  # which is to keep it in the prefix cache
    marks: tuple[int, ...] = ()  # lengths at which later prompts are likely to part from it

    def __len__(self) -> int:
        return len(self.ids) // TOKEN_BYTES


@dataclass(eq=False)
class Arrival:
    """A prompt that has its pages. After a preemption its `tokens` include the generated ones."""

    number: int
    prompt: Prompt
    tokens: np.ndarray
    pages: np.ndarray  # (pool, page)
    shared: int  # tokens at its start, which another prompt has written or is about to
    done: int  # tokens that have been prefilled, those included
    cached: int = 0  # of those, the tokens that an earlier call computed
    states: dict[int, torch.Tensor] = field(default_factory=dict)  # slots that its prefill reads or writes, by position
    logits: torch.Tensor | None = None  # if an earlier call computed it all
    carried: set[int] = field(default_factory=set)  # positions whose slot only leads from one chunk to the next
    features: torch.Tensor | None = None  # of its last prefilled token, for a draft head

    def abandon(self) -> None:
        """It will not be prefilled, so no other prompt may count on its slots."""
        self.states, self.done = {}, len(self.tokens)


def first_needed(lengths: Any, window: int | None) -> Any:
    """The first page that a row of such a length still reads."""
    return 0 * lengths if window is None else np.maximum(lengths - window, 0) // PAGE


def usable(is_held: np.ndarray, pools: list[PagePool]) -> np.ndarray:
    """The numbers of pages after which a prefill could go on, given which of (pool, page) there are."""
    counts = np.arange(is_held.shape[1] + 1)
    is_usable = np.ones(len(counts), bool)
    for held, pool in zip(is_held, pools, strict=True):
        missing = np.append(0, np.cumsum(~held))
        is_usable &= missing == missing[first_needed(counts * PAGE, pool.window)]
    return counts[is_usable]


class _Stored(NamedTuple):
    """A prompt's pages, as (pool, page), and the generations in which they held it."""

    pages: np.ndarray
    generations: np.ndarray
    arrival: "weakref.ref[Arrival]"  # which lives until it has been prefilled


class Found(NamedTuple):
    pages: np.ndarray
    nodes: tuple[int, ...]  # of the trie, from its root to the end of the longest match
    holder: Arrival | None  # of the pages, if it still waits for its prefill


_ROOT: tuple[bytes, tuple[int, ...], _Stored | None] = (b"", (0,), None)


class Prefixes:
    """Of one call in one KV cache. It keeps no page alive, and skips those that were freed.

    It is a trie with one edge for each whole page of tokens. It also knows which pages have a copy in the prefix cache,
    so that each is copied once, however many rows have it.
    """

    def __init__(self, pools: list[PagePool]) -> None:
        self._pools, self._ids = pools, itertools.count(1)
        self._edges: dict[tuple[int, bytes], tuple[int, _Stored]] = {}  # to a node, and the prompt that made it
        self._last = _ROOT  # the path that was found last, since neighbours mostly begin alike
        self._copies = weakref.WeakValueDictionary[tuple[int, int, int], torch.Tensor]()  # by pool, page, generation
        self._originals: dict[int, int] = {}  # the page, by its copy's `id`

    def _generations(self, pages: np.ndarray) -> np.ndarray:
        own = [pool.generations[each] for pool, each in zip(self._pools, pages, strict=True)]
        return np.array(own, np.int64).reshape(pages.shape)

    def find(self, prompt: bytes) -> Found:
        """The pages to share. The last token is never shared, since its logits are needed."""
        prefix, nodes, stored = self._last if prompt.startswith(self._last[0], 0, -1) else _ROOT
        for end in range(len(prefix) + STRIDE, len(prompt), STRIDE):
            if (edge := self._edges.get((nodes[-1], prompt[end - STRIDE : end]))) is None:
                break
            nodes, stored = (*nodes, edge[0]), edge[1]
        if stored is None:
            return Found(np.zeros((len(self._pools), 0), np.int64), nodes, None)
        pages = stored.pages[:, : len(nodes) - 1]
        is_held = (self._generations(pages) == stored.generations[:, : len(nodes) - 1]) & (pages != NO_PAGE)
        if is_held.all():
            self._last = (prompt[: pages.shape[1] * STRIDE], nodes, stored)
        else:
            self._last, pages = _ROOT, np.where(is_held, pages, NO_PAGE)[:, : usable(is_held, self._pools)[-1]]
        return Found(pages, nodes, stored.arrival())

    def add(self, prompt: bytes, arrival: Arrival, nodes: tuple[int, ...], shared: int) -> None:
        """`nodes` are those that `find` gave. The prompt's first `shared` pages are among those that it gave."""
        stored, node = _Stored(arrival.pages, self._generations(arrival.pages), weakref.ref(arrival)), nodes[shared]
        for count in range(shared + 1, len(prompt) // STRIDE + 1):
            key = (node, prompt[(count - 1) * STRIDE : count * STRIDE])
            node = nodes[count] if count < len(nodes) else next(self._ids)
            self._edges[key] = node, stored

    def copy_of(self, pool: int, page: int) -> torch.Tensor | None:
        return self._copies.get((pool, page, self._pools[pool].generations[page]))

    def note_copy(self, pool: int, page: int, copy: torch.Tensor) -> torch.Tensor:
        self._copies[pool, page, self._pools[pool].generations[page]], self._originals[id(copy)] = copy, page
        return copy

    def restored(self, entry: Entry, tokens: int) -> tuple[np.ndarray, list[list[tuple[int, torch.Tensor]]]]:
        """The pages that hold an entry's first tokens already, and for each pool the columns and copies of the rest."""
        pages, missing = np.full((len(self._pools), -(-tokens // PAGE)), NO_PAGE), []
        for pool, (own, copies) in enumerate(zip(self._pools, entry.pages, strict=True)):
            missing.append(rest := list[tuple[int, torch.Tensor]]())
            for column in range(first_needed(tokens, own.window), pages.shape[1]):
                copy: Any = copies[column]
                if (page := self._originals.get(id(copy))) is not None and self.copy_of(pool, page) is copy:
                    pages[pool, column] = page
                else:
                    rest.append((column, copy))
        return pages, missing
