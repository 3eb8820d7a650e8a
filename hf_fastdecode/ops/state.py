"""The tensors that a draw or a beam search carries from step to step. Both backends work on these."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .noise import Placement

DEAD = -1e9  # transformers' arithmetic for a beam that is out of the search

# Bits of a search's status. The whole batch is done when every search has one same bit set.
CLOSED = 1  # no running beam can beat the finished hypotheses
SATISFIED = 2  # it has all its hypotheses under early_stopping=True; otherwise the same as CLOSED
EXHAUSTED = 4  # every candidate of the last step stopped


@dataclass(frozen=True, eq=False)
class Draw:
    """How tokens are chosen."""

    greedy: bool | torch.Tensor = False  # for all rows or per row; greedy rows must have no filter
    generator: torch.Generator | None = None  # None for the device's global one
    seeds: torch.Tensor | None = None  # (rows, 2) int64: a seed and one of its streams, in place of a generator
    steps: torch.Tensor | None = None  # per row, added to the step that seeded draws depend on
    logprobs: str | None = None  # "raw" or "processed"
    position: tuple[int, int] | None = None  # a CUDA generator's seed and offset at step 0, to capture its draws
    placement: Placement | None = None  # None where the rows are all those of the generator's draws
    needs_a_score: bool = False  # whether a greedy row fails, as a sampled one does, if none of its scores is over -inf


@dataclass(frozen=True, eq=False)
class Progress:
    """Per-row state that a draw reads and updates in place."""

    skip: torch.Tensor | None = None
    finished: torch.Tensor | None = None
    failed: torch.Tensor | None = None  # set for a row that cannot be sampled
    lengths: torch.Tensor | None = None
    # With limits of the lengths, `skip` is set there, and where a token is not its draft.
    limits: torch.Tensor | None = None
    logprob_sums: torch.Tensor | None = None
    end_ids: torch.Tensor | None = None  # (rows or 1, ids)
    pad: int | None = None  # the token of a skipped or finished row; None to write nothing


class Candidates(NamedTuple):
    """Arrays of one shape that describe continuations of beams."""

    tokens: torch.Tensor
    parents: torch.Tensor  # rows
    totals: torch.Tensor  # running scores
    logprobs: torch.Tensor  # of the last token alone

    @classmethod
    def empty(cls, shape: tuple[int, ...], device: torch.device) -> "Candidates":
        dtypes = (torch.int64, torch.int64, torch.float32, torch.float32)
        return cls(*(torch.empty(shape, dtype=dtype, device=device) for dtype in dtypes))


@dataclass(frozen=True, eq=False)
class BeamGroups:
    """Which rows compete, and on what terms. An item has `groups` searches of `width` consecutive rows."""

    items: int
    width: int
    count: int  # candidates to select in each search
    groups: int = 1
    running: torch.Tensor | None = None  # per row
    bonus: torch.Tensor | None = None  # per row, added for ranking only
    chosen: torch.Tensor | None = None  # per row, this step's token or -1, for Hamming diversity
    diversity_penalty: torch.Tensor | None = None  # per item
    frozen: torch.Tensor | None = None  # per row, the score of an ended beam (in column 0), NaN for a live one
    offsets: torch.Tensor | None = None  # for a ragged batch, each item's first row; `width` is then all the rows


Contest = BeamGroups  # its name in the pickles of stored format 2


@dataclass(frozen=True, eq=False)
class Pool:
    """Each search's finished hypotheses, best first, and what decides when it ends."""

    scores: torch.Tensor  # per row
    endings: torch.Tensor  # per row: `step * rows + row` of the ending in the trail, or -1
    status: torch.Tensor  # per search
    early: torch.Tensor  # per item
    end_ids: torch.Tensor  # (items, ids)
    missing: torch.Tensor | None = None  # per search, under `patience`: the hypotheses that are still to finish
