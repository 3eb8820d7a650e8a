"""The ops of speculative decoding. A row's draft tokens stand in its ids, past its length, and -1 means no draft."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

WIDEST = 16  # tokens of a row in a step. Two steps are in flight, and the KV cache makes room a page at a time.
LONGEST_MATCH = 8  # ids of a row's ending that are looked for


class Window(NamedTuple):
    """The tokens that a verify step is fed, as (row, token)."""

    tokens: torch.Tensor  # negative for padding
    steps: torch.Tensor  # each one's index among its row's generated tokens
    lengths: torch.Tensor  # of its row, up to and with it

    @classmethod
    def empty(cls, ids: torch.Tensor, width: int) -> "Window":
        return cls(*(ids.new_empty(len(ids), width) for _ in cls._fields))


class Feed(NamedTuple):
    """A graph's flat inputs. A window is written to their start, with its tokens clamped to the vocabulary."""

    tokens: torch.Tensor
    steps: torch.Tensor
    vocab: int

    def fill(self, tokens: torch.Tensor, steps: torch.Tensor) -> None:
        torch.clamp(tokens.flatten(), 0, self.vocab - 1, out=self.tokens[: tokens.numel()])
        self.steps[: steps.numel()] = steps.flatten()


class LazyWindow(NamedTuple):
    """`write` fills the window from the ids as they are then, and in the same launch any `Feed` that it is given."""

    window: Window
    write: Callable[[Feed | None], object]


class Drawn(NamedTuple):
    """Rows as wide as the ids."""

    ids: torch.Tensor
    logprobs: torch.Tensor | None


class Span(NamedTuple):
    """Where a window lies in the ids."""

    start: int  # the column of the first generated token
    back: int  # how many of a row's own tokens it begins with
    width: int
    last: int  # the furthest step that the model may be given. A row that is past it is fed that one again.


class Running(NamedTuple):
    """Per row. A step opens with `skip` set for those that draw no more, and counts its drafts in `drafted`."""

    limits: torch.Tensor
    drafted: torch.Tensor
    finished: torch.Tensor
    failed: torch.Tensor
    skip: torch.Tensor


Bound = Callable[[], object]


class Drafts(Protocol):
    """Each method but the last binds an op to its tensors, and returns a function that runs it."""

    def look_up(self, ids: torch.Tensor, lengths: torch.Tensor, sources: torch.Tensor | None, count: int) -> Bound:
        """Writes `count` drafts: what followed the longest ending of the row, where that last occurred before.

        The row's `sources` count as coming before its ids. Drafts that reach the row's end go on into themselves.
        """

    def lay_out(self, ids: torch.Tensor, lengths: torch.Tensor, span: Span, running: Running | None) -> LazyWindow:
        """With `running`, it opens a step whose tokens are to be drawn. `lengths` may have any stride."""

    def accept(
        self,
        own: Drawn,
        lengths: torch.Tensor,
        running: Running,
        drawn: Drawn,
        window: Window,
        end_ids: torch.Tensor | None,
    ) -> Bound:
        """Does what drawing token after token would have done. `drawn` has a row for each token of the window."""

    def rescore(
        self, rough: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor, mean: torch.Tensor, length: int
    ) -> torch.Tensor:
        """`rough + hidden @ mean`, but `hidden @ weight.T` for the best id of each residue modulo `length`.

        The tensors are contiguous, and `rough` is (row, id).
        """
