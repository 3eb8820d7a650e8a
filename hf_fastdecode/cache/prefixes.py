"""Prefix caching: finds the pages that already hold the beginning of a prompt."""

import itertools
from typing import NamedTuple

import numpy as np

from .pages import PAGE, PagePool

TOKEN_BYTES = 8  # A prompt is the bytes of its int64 ids, which hash and compare quickly.
_STRIDE = PAGE * TOKEN_BYTES


class _Stored(NamedTuple):
    """A prompt's pages, as (pool, page), and the generations in which they held it."""

    pages: np.ndarray
    generations: np.ndarray


_ROOT: tuple[bytes, tuple[int, ...], _Stored | None] = (b"", (0,), None)


class Prefixes:
    """A trie with one edge for each whole page of tokens. It keeps no page alive, and skips those that were freed."""

    def __init__(self, pools: list[PagePool]) -> None:
        self._pools, self._ids = pools, itertools.count(1)
        self._edges: dict[tuple[int, bytes], tuple[int, _Stored]] = {}  # to a node, and the prompt that made it
        self._last = _ROOT  # the path that was found last, since neighbours mostly begin alike

    def _generations(self, pages: np.ndarray) -> np.ndarray:
        return np.array([pool.generations[each] for pool, each in zip(self._pools, pages, strict=True)])

    def find(self, prompt: bytes) -> tuple[np.ndarray, int]:
        """The pages to share, and the trie's node after them. The last token is never shared: its logits are needed."""
        prefix, nodes, stored = self._last if prompt.startswith(self._last[0], 0, -1) else _ROOT
        for end in range(len(prefix) + _STRIDE, len(prompt), _STRIDE):
            if (edge := self._edges.get((nodes[-1], prompt[end - _STRIDE : end]))) is None:
                break
            nodes, stored = (*nodes, edge[0]), edge[1]
        if stored is None:
            return np.zeros((len(self._pools), 0), np.int64), 0
        pages, generations = (each[:, : len(nodes) - 1] for each in stored)
        is_held = self._generations(pages) == generations
        count = len(nodes) - 1 if is_held.all() else int(is_held.all(0).argmin())
        self._last = (prompt[: count * _STRIDE], nodes, stored) if count == len(nodes) - 1 else _ROOT
        return pages[:, :count], nodes[count]

    def add(self, prompt: bytes, pages: np.ndarray, shared: int, node: int) -> None:
        """Notes a prompt's `pages`, of which `find` gave the first `shared` and the `node`."""
        stored = _Stored(pages, self._generations(pages))
        for end in range((shared + 1) * _STRIDE, len(prompt) + 1, _STRIDE):
            key, node = (node, prompt[end - _STRIDE : end]), next(self._ids)
            self._edges[key] = node, stored
