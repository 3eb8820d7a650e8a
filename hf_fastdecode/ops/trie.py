"""`TokenTrie`."""

import copy
import itertools
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from . import checks

Sequences = Iterable[Sequence[int]] | np.ndarray | torch.Tensor


def _flatten(sequences: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """All the ids, one sequence after another, and each one's length."""
    given: Any = sequences.cpu().numpy() if isinstance(sequences, torch.Tensor) else sequences
    if isinstance(given, np.ndarray) and given.ndim == 2:
        ids, lengths = given.ravel(), np.full(len(given), given.shape[1])
    else:
        try:
            rows = [each.tolist() if isinstance(each, torch.Tensor) else each for each in given]
            ids, lengths = np.array(list(itertools.chain.from_iterable(rows))), np.array(list(map(len, rows)))
        except (TypeError, ValueError):
            raise TypeError(f"`sequences` must be lists of token ids, but is {reprlib.repr(sequences)}.") from None
    if not len(lengths):
        raise ValueError("`sequences` is empty, so no token would be allowed.")
    if not lengths.all():
        raise ValueError(f"`sequences[{lengths.argmin()}]` is empty. Each needs at least its end id.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TypeError(f"`sequences` must be lists of token ids, but holds {reprlib.repr(ids[0].tolist())}.")
    if (outside := np.flatnonzero((ids < 0) | (ids >= np.int64(checks.MAX_VOCAB)))).size:
        row = lengths.cumsum().searchsorted(outside[0], "right")
        raise ValueError(f"`sequences[{row}]` has id {ids[outside[0]]}, which no vocabulary has. Leave padding out.")
    return ids.astype(np.int64), lengths


def edge_key(node: Any, token: Any) -> Any:
    return node * checks.MAX_VOCAB + token


def _edges(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ascending keys of the edges. Edge `e` leads to node `e + 1`, so a node's children are consecutive."""
    ends = lengths.cumsum()
    places, nodes, levels, count = ends - lengths, np.zeros_like(ends), [], 1
    while len(places):
        keys, children = np.unique(edge_key(nodes, ids[places]), return_inverse=True)
        goes_on = places + 1 < ends
        places, ends, nodes = places[goes_on] + 1, ends[goes_on], children[goes_on] + count
        levels.append(keys)
        count += len(keys)
    return np.concatenate(levels)


class TokenTrie:
    """A `prefix_allowed_tokens_fn` that lets each row generate one of some sequences. A stock model can call it too.

    Args:
        sequences: lists of token ids, or a matrix of them. Each should end in an end id. Duplicates count once.
        start: the column of the ids at which they begin, which is usually the prompt's length with its padding.

    A row that is off the trie, or has no continuation, allows only its last id again.
    """

    def __init__(self, sequences: Sequences, *, start: int) -> None:
        self._start = self._checked(start)
        ids, lengths = _flatten(sequences)
        self._edges, self._largest = _edges(ids, lengths), int(ids.max())
        self._on_device: dict[torch.device, torch.Tensor] = {}

    @staticmethod
    def _checked(start: int) -> int:
        return int(checks.number("start", start, checks.COUNT))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": {}}

    @property
    def start(self) -> int:
        return self._start

    def at(self, start: int) -> "TokenTrie":
        """The same tables, for sequences that begin at another column."""
        view = copy.copy(self)
        view._start, view._on_device = self._checked(start), self._on_device
        return view

    def __call__(self, batch_id: int, input_ids: Sequence[int] | torch.Tensor) -> list[int]:
        ids = input_ids.tolist() if isinstance(input_ids, torch.Tensor | np.ndarray) else list(input_ids)
        self._check_length(len(ids))
        edges, node = self._edges, 0
        for token in ids[self._start :]:
            edge = edges.searchsorted(key := edge_key(node, token))
            if not 0 <= token <= self._largest or edge == len(edges) or edges[edge] != key:
                return ids[-1:]
            node = edge + 1
        first, end = edges.searchsorted([edge_key(node, 0), edge_key(node + 1, 0)])
        return (edges[first:end] % checks.MAX_VOCAB).tolist() or ids[-1:]

    def _check_length(self, length: int) -> None:
        if length < self._start:
            raise ValueError(f"The TokenTrie's `start` is {self._start}, but the rows have only {length} ids.")

    def _check_vocabulary(self, vocab: int) -> None:
        checks.check_ids("TokenTrie", [self._largest], vocab)

    def _table(self, device: torch.device) -> torch.Tensor:
        if device not in self._on_device:
            self._on_device[device] = torch.from_numpy(self._edges).to(device)
        return self._on_device[device]
