"""The keys and values of one call, stored so that the rows of an item share what they have in common.

An *item* is a prompt, and has `copies` consecutive rows: its beams or samples. The prompt's keys and values, and the
encoder's, are kept once per item. Those of generated tokens go into pages, which are added as needed and never move.
When beams change places only the *lineage* does: a table that says in which row each step of a beam was written.
"""

from typing import NamedTuple

import torch

PAGE = 32  # steps
MOST_REWOUND = 8  # steps


class Layer(NamedTuple):
    """What one attention layer has before the first step."""

    keys: torch.Tensor  # (items, heads, length, dim), contiguous
    values: torch.Tensor
    mask: torch.Tensor  # (items, all positions), of which the keys are the last `length`
    grows: bool = True  # False for cross-attention
    window: int | None = None  # how many positions it needs, the newest included

    @property
    def kind(self) -> tuple[int | None, int, int]:
        """Layers of one kind share pages."""
        return self.window, self.keys.shape[1], self.keys.shape[3]


class Query(NamedTuple):
    """One new token for each row, in one layer."""

    queries: torch.Tensor  # (rows, query heads, dim)
    keys: torch.Tensor | None  # (rows, heads, dim); None for cross-attention
    values: torch.Tensor | None
    scale: float
    window: int | None = None
    softcap: float | None = None
    bias: torch.Tensor | None = None  # (query heads, n): by distance, from `n - 1` and beyond down to 0
    cos: torch.Tensor | None = None  # (rows, turned dims): the rotary embedding, still to be applied
    sin: torch.Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        """Of the products and the result. Under autocast, queries and keys may be wider than values."""
        return (self.queries if self.values is None else self.values).dtype


class KeyValues:
    def __init__(self, layers: list[Layer], copies: int, *, reorders: bool) -> None:
        self.layers, self.copies = layers, copies
        self.items = len(layers[0].keys)
        self.rows = self.items * copies
        self.steps = 0  # written so far
        # Pages are (layer of the kind, keys or values, row, head, step, dim), or None once out of the window.
        self.pages: dict[tuple[int | None, int, int], list[torch.Tensor | None]] = {}
        self.places: list[int] = []
        self._counts: dict[tuple[int | None, int, int], int] = {}
        for layer in layers:
            self.places.append(self._counts.get(layer.kind, 0))
            if layer.grows:
                self._counts[layer.kind] = self.places[-1] + 1
                self.pages[layer.kind] = []
        self._capacity = 0
        self.lineage = layers[0].keys.new_empty(self.rows, 0, dtype=torch.int64) if reorders else None
        self._recent: dict[int, torch.Tensor] = {}

    def make_room(self) -> bool:
        """For the next step. Returns whether any address has changed."""
        if self.steps < self._capacity:
            return False
        for (window, heads, dim), pages in self.pages.items():
            unseen = 0 if window is None else (self.steps - MOST_REWOUND - window) // PAGE
            if unseen > 0:
                pages[unseen - 1] = None
            count = self._counts[window, heads, dim]
            pages.append(self.layers[0].keys.new_empty(count, 2, self.rows, heads, PAGE, dim))
        if self.lineage is not None:
            own = torch.arange(self.rows, device=self.lineage.device)
            self.lineage = torch.cat([self.lineage, own[:, None].expand(-1, PAGE)], 1)
        self._capacity += PAGE
        return True

    def reorder(self, parents: torch.Tensor) -> None:
        """Row `r` now continues row `parents[r]`, which is of the same item."""
        assert self.lineage is not None
        if self.steps:
            written = self.lineage.narrow(1, 0, self.steps)
            self._recent[self.steps] = written.index_select(0, parents)
            self._recent.pop(self.steps - MOST_REWOUND - 1, None)
            written.copy_(self._recent[self.steps])

    def rewind(self, steps: int) -> None:
        """Forgets all that happened after the reordering that followed `steps` steps. No step may follow."""
        assert 0 <= self.steps - steps <= MOST_REWOUND
        if self.lineage is not None and steps in self._recent:
            self.lineage = self._recent[steps]
        self.steps = steps
        self._recent.clear()

    def generated(self, index: int, first: int) -> torch.Tensor:
        """A copy of a layer's steps from `first` on, as (keys or values, row, head, step, dim), in row order."""
        layer = self.layers[index]
        if first >= self.steps:
            return layer.keys.new_empty(2, self.rows, layer.keys.shape[1], 0, layer.keys.shape[3])
        pages = self.pages[layer.kind][first // PAGE : -(-self.steps // PAGE)]
        both = torch.cat([page[self.places[index]] for page in pages if page is not None], 3)
        both = both.narrow(3, first % PAGE, self.steps - first)
        if self.lineage is None:
            return both
        return both.gather(1, self.lineage[None, :, None, first : self.steps, None].expand_as(both))

    def expand(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's keys and values as an ordinary cache holds them: all of each row's, or those in its window."""
        layer = self.layers[index]
        length, steps = layer.keys.shape[2], self.steps if layer.grows else 0
        kept = length + steps if layer.window is None else min(length + steps, layer.window - 1)
        own = self.generated(index, max(steps - kept, 0) if layer.grows else self.steps)
        start = length - (kept - own.shape[3])
        keys, values = (
            torch.cat([shared[:, :, start:].repeat_interleave(self.copies, 0), new], 2)
            for shared, new in zip((layer.keys, layer.values), own, strict=True)
        )
        return keys, values

    def release(self, index: int) -> None:
        """Lets go of a layer's prompt, once it has been expanded."""
        layer = self.layers[index]
        nothing = layer.keys.new_empty(0, *layer.keys.shape[1:])
        self.layers[index] = layer._replace(keys=nothing, values=nothing)
