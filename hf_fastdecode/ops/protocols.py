"""The interface that the Triton and PyTorch backends both implement.

Where a kernel raises `KernelUnavailable`, its launcher runs the reference for that one call. A launcher writes shared
state only in its last launch, so nothing has to be undone.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from .drafts import Drafts
from .guidance import Mix
from .scoring import BaseScoring
from .state import BeamGroups, Candidates, Draw, Pool, Progress


class Sampler(Protocol):
    def __call__(
        self, logits: torch.Tensor, ids: torch.Tensor, step: int, tokens: torch.Tensor, logprobs: torch.Tensor | None
    ) -> None:
        """Draws one token for each row, into `tokens`.

        If the scoring has `lengths`, then `tokens` and `logprobs` are the first columns of rows as wide as `ids`, and
        each result goes to the column of its row's length.
        """

    def give_back(self, steps: int) -> None:
        """Ends a speculative call. The generator is left as after so many draws."""


class Selector(Protocol):
    def begin(self, logits: torch.Tensor, ids: torch.Tensor) -> None:
        """Takes a step's logits."""

    def __call__(self, group: int) -> Candidates:
        """The best continuations of one group's beams."""


class _MakesSelector(Protocol):
    def __call__(self, scoring: Any, beam_groups: BeamGroups, *, log_softmax: bool, processed: bool) -> Selector: ...


class _MakesUpdater(Protocol):
    def __call__(self, beam_groups: BeamGroups, pool: Pool, *, with_ids: bool) -> Any: ...


class Ops(Protocol):
    @property
    def History(self) -> Callable[..., Any]: ...

    @property
    def Scoring(self) -> type[BaseScoring]: ...

    @property
    def Sampler(self) -> Callable[[Any, Draw, Progress], Sampler]: ...

    @property
    def Selector(self) -> _MakesSelector: ...

    @property
    def Updater(self) -> _MakesUpdater: ...

    @property
    def drafts(self) -> Drafts: ...

    def guide(self, logits: torch.Tensor, mix: Mix) -> torch.Tensor: ...

    def trace_back(self, trail: Candidates, endings: torch.Tensor, steps: int) -> torch.Tensor: ...
