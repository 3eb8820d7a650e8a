"""The state of recurrent layers and short convolutions, whose size does not depend on a row's length.

A *slot* is a tensor of bytes with all the states of one row at one position. A step reads one slot of each row and
writes another, so it can be run again or taken back. A slot that others hold too is never written: that of a prompt,
which all its beams or samples read first, or a *snapshot* for the prefix cache.

With drafts a slot lags behind its row, at a token that is known to stay. The row's *log* holds what later tokens do
to the states, and each verify step replays it.
"""

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..hf import cache_api
from ..ops.devices import upload
from .pages import PAGE

_ALIGNMENT = 256  # bytes


class State(NamedTuple):
    layer: int  # of transformers' cache
    kind: str  # the layer's attribute
    key: int  # in that
    shape: tuple[int, ...]  # of a row's
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def logged(self) -> int:
        """The most numbers that a token's update takes, for a convolution, a scan or the delta rule."""
        if self.kind == cache_api.KINDS_OF_STATE[0]:
            return self.shape[0]
        return 2 * math.prod(self.shape[:-1]) + math.prod(self.shape[:-2]) * (self.shape[-1] + 1)


class Recurrence(NamedTuple):
    """The layout of a cache that has recurrent layers."""

    states: tuple[State, ...]
    keyed: tuple[int, ...]  # the layers that hold keys and values
    has_begun: tuple[tuple[bool, ...] | None, ...]  # each layer's `has_previous_state`, if it is recurrent


class Block(NamedTuple):
    """Consecutive tokens of one row in a step, up to a page of them. A row's blocks in the step are its *run*."""

    first: int  # among the step's tokens
    tokens: int
    before: int  # tokens of its run
    run: int  # blocks of its run if it is the first, and else 0
    source: torch.Tensor | None  # the slot that its run starts from. None stands for zeros.
    target: torch.Tensor | None  # the slot that takes the states after its last token


class Replay(NamedTuple):
    """One row of a verify step. Its places are indices among its generated tokens."""

    first: int  # among the step's tokens
    tokens: int
    at: int  # the source has the tokens before this place
    until: int  # and the target gets those before this one
    source: torch.Tensor
    target: torch.Tensor
    log: torch.Tensor  # (place modulo its length, number)


@functools.lru_cache
def log_offsets_of(states: tuple[State, ...]) -> tuple[int, ...]:
    """Of each state in a log's entry, and last the entry's size."""
    return 0, *itertools.accumulate(each.logged for each in states)


@functools.lru_cache
def offsets_of(states: tuple[State, ...]) -> tuple[int, ...]:
    """Of each state in a slot, and last the slot's size."""
    return 0, *itertools.accumulate(-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in states)


def state_in(slots: torch.Tensor, states: tuple[State, ...], index: int) -> torch.Tensor:
    """A view of one state in a slot, or in (row, slot)."""
    state, start = states[index], offsets_of(states)[index]
    return slots[..., start : start + state.nbytes].view(state.dtype).unflatten(-1, state.shape)


def packed(states: tuple[State, ...], tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """(row, slot), from a tensor of all rows for each state."""
    slots = tensors[0].new_empty(len(tensors[0]), offsets_of(states)[-1], dtype=torch.uint8)
    for index, each in enumerate(tensors):
        state_in(slots, states, index).copy_(each)
    return slots


@dataclass
class _Row:
    old: torch.Tensor  # which the next step reads
    position: int = 0  # of that slot, where it lags
    new: torch.Tensor | None = None
    log: torch.Tensor | None = None
    owns_old: bool = False
    owns_new: bool = False
    snapshots: dict[int, torch.Tensor] = field(default_factory=dict)  # by position

    def swap(self) -> None:
        assert self.new is not None
        self.old, self.new, self.owns_old, self.owns_new = self.new, self.old, self.owns_new, self.owns_old


class StateSlots:
    """Those of a KV cache's running rows. When beams change places, each only notes whose slot it is to read."""

    def __init__(self, states: tuple[State, ...], device: torch.device, logged: int = 0) -> None:
        """Each row's log holds `logged` tokens. Rows with logs take only verify steps, and others only decode steps."""
        self.states, self.slot_bytes, self._device = states, offsets_of(states)[-1], device
        self.logged = logged
        self.rows: list[_Row] = []
        # For each beam, how many rows further on its parent is. None while no beams have changed places.
        self._moves: torch.Tensor | None = None
        self._last_moves: torch.Tensor | None = None

    @property
    def row_bytes(self) -> int:
        return 2 * self.slot_bytes + 4 * self.logged * log_offsets_of(self.states)[-1]

    def for_drafts(self, widest: int) -> "StateSlots":
        """The same rows, for verify steps of up to `widest` tokens a row, or with 0 for plain decode steps.

        The result never writes the present slots. A log holds four steps' tokens: the running step's, those of the two
        by which a slot lags, and one more step's after a slot has stopped for a snapshot.
        """
        other = StateSlots(self.states, self._device, widest and 4 * widest + 4)
        other.rows = [_Row(row.old, row.position) for row in self.rows]
        return other

    def new_slot(self) -> torch.Tensor:
        return torch.empty(self.slot_bytes, dtype=torch.uint8, device=self._device)

    def append(self, slots: Sequence[torch.Tensor], positions: Iterable[int] = ()) -> None:
        self.rows += map(_Row, slots, itertools.chain(positions, itertools.repeat(0)))
        if self._moves is not None:
            self._moves = torch.nn.functional.pad(self._moves, (0, len(slots)))

    def select(self, rows: np.ndarray) -> None:
        self.rows = [self.rows[each] for each in rows]
        if self._moves is not None:
            self._moves = self._moves[upload(rows, self._device)]

    def copy_of(self, rows: np.ndarray) -> "StateSlots":
        other = copy.copy(self)
        other.select(rows)
        return other

    def make_room(self, rows: np.ndarray) -> None:
        """Allocates the slots that the next step of these rows writes."""
        lacking = [row for row in map(self.rows.__getitem__, rows.tolist()) if not row.owns_new]
        for row in lacking:
            row.new = None
        for row in lacking:
            if self.logged and row.log is None:
                row.log = row.old.new_empty(self.logged, log_offsets_of(self.states)[-1], dtype=torch.float32)
            row.new, row.owns_new = self.new_slot(), True

    def blocks(self, rows: np.ndarray) -> tuple[list[Block], torch.Tensor | None]:
        """For a decode step of these rows. The tensor says for each block whose source it takes instead of its own."""
        own = map(self.rows.__getitem__, rows.tolist())
        blocks, moves = [Block(token, 1, 0, 1, row.old, row.new) for token, row in enumerate(own)], self._moves
        if moves is None:
            return blocks, None
        return blocks, moves[upload(rows, self._device)] + torch.arange(len(rows), device=self._device)

    def targets(self, positions: np.ndarray, keeps_reply: np.ndarray) -> list[int]:
        """How far a verify step takes each slot towards these positions. It stops at a page's end for a snapshot."""
        now = np.array([row.position for row in self.rows])
        return np.maximum(
            np.where(keeps_reply, np.minimum(positions, (now // PAGE + 1) * PAGE), positions), now
        ).tolist()

    def replays(self, segments: np.ndarray, origins: np.ndarray, targets: list[int]) -> list[Replay]:
        """For a verify step with these `Segment`s. `origins` are the positions of the rows' first generated tokens."""
        own = zip(self.rows, segments[:, :2].tolist(), origins.tolist(), targets, strict=True)
        return [
            Replay(*tokens, row.position - origin, target - origin, row.old, row.new, row.log)  # type: ignore[call-arg]
            for row, tokens, origin, target in own
        ]

    def advance_to(self, targets: list[int], keeps_reply: np.ndarray) -> None:
        """After that step."""
        for index, (row, target) in enumerate(zip(self.rows, targets, strict=True)):
            row.swap()
            if keeps_reply[index] and target > row.position and not target % PAGE:
                self.snapshot(index, target)
            row.position = target

    def advance(self, rows: np.ndarray) -> None:
        for each in rows.tolist():
            self.rows[each].swap()
        moves = self._last_moves = self._moves
        if moves is not None:
            self._moves = None if len(rows) == len(moves) else moves.index_fill(0, upload(rows, self._device), 0)

    def retreat(self) -> None:
        """Takes the last step of all rows back."""
        for row in self.rows:
            row.swap()
        self._moves = self._last_moves

    def reorder(self, parents: torch.Tensor, first: int) -> None:
        """Row `first + r` now continues row `first + parents[r]`."""
        moves = parents.new_zeros(len(self.rows)) if self._moves is None else self._moves.clone()
        own = moves[first : first + len(parents)]
        own.copy_(own[parents] + parents - torch.arange(len(parents), device=self._device))
        self._moves = moves

    def snapshot(self, index: int, position: int) -> None:
        """The one before it stays too, since the row may turn out to have ended."""
        row = self.rows[index]
        row.snapshots, row.owns_old = dict([*row.snapshots.items(), (position, row.old)][-2:]), False

    def take_out(self) -> list[torch.Tensor]:
        """Returns each state with one entry for each row. The slots cannot be used afterwards."""
        slots, rows, self.rows = [row.old for row in self.rows], len(self.rows), []
        order = torch.arange(rows, device=self._device) + (0 if self._moves is None else self._moves)
        stacked = torch.stack(slots)
        del slots
        return [state_in(stacked, self.states, index)[order] for index in range(len(self.states))]
