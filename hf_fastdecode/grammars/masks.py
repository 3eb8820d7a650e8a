"""Works a step's masks out on the host while the device runs the forward.

The engine sends the ids off before it queues that forward, so reading them does not wait for it.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..ops.readback import Readback

if TYPE_CHECKING:
    from .matchers import Matchers

NO_TOKEN = (
    "its constraint leaves it no token. Settings such as `min_new_tokens`, `no_repeat_ngram_size` or "
    "`return_timestamps` ban all that it allows, the tokenizer cannot spell it, or the scores hold NaN."
)


class Masks:
    """The `grammar` of a stage, for whichever rows of the call are drawing."""

    def __init__(self, matchers: "Matchers") -> None:
        self._matchers, self._start = matchers, matchers.setting.start
        self.place = 0  # in a verify step whose tokens are drawn one after another
        self.select(np.arange(matchers.setting.rows), None)

    def select(self, rows: np.ndarray, lengths: torch.Tensor | None) -> None:
        """With `lengths`, each row's ids end at its own, and its drafts follow."""
        self._rows, self._lengths = rows.tolist(), lengths
        self.forget()

    def forget(self) -> None:
        self._sent: tuple[int, Readback | None, Readback | None] | None = None
        self._planes: torch.Tensor | None = None

    def send(self, ids: torch.Tensor, width: int = 1) -> None:
        """The next draw will be from these ids, and of so many tokens a row."""
        tokens = Readback(ids[:, self._start :]) if ids.shape[1] > self._start else None
        lengths = None if self._lengths is None else Readback(self._lengths)
        self._sent, self._planes, self._width, self.place = (ids.shape[1], tokens, lengths), None, width, 0

    def _tokens(self, drafts: int) -> list[np.ndarray | None]:
        assert self._sent is not None
        (length, sent, lengths), rows = self._sent, len(self._rows)
        tokens = np.empty((rows, 0), np.int64) if sent is None else sent.wait().long().numpy()
        ends = [length] * rows if lengths is None else lengths.wait().tolist()
        counts = [end - self._start + drafts for end in ends]
        return [None if count < 0 else own[:count] for own, count in zip(tokens, counts, strict=True)]

    def forced(self) -> dict[int, list[int]]:
        """The tokens that must come next, for the rows that have any."""
        rows = zip(self._rows, self._tokens(0), strict=True) if self._sent else ()
        return {row: each for row, own in rows if own is not None and (each := self._matchers.forced(row, own))}

    def __call__(self, ids: torch.Tensor, cells: int) -> torch.Tensor:
        if self._sent is None or (self._lengths is None and self._sent[0] != ids.shape[1]):
            self.send(ids)
        if self._planes is None:
            shape = (len(self._rows), self._width, cells)
            planes = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=ids.is_cuda)
            for drafts, words in enumerate(planes.numpy().view(np.uint32).swapaxes(0, 1)):
                self._matchers.allow(self._rows, self._tokens(drafts), words)
            self._planes = planes
        if self._width == 1 or len(ids) > len(self._rows):
            return self._planes.view(-1, cells)
        one = self._planes[:, self.place].contiguous()
        return one.pin_memory() if ids.is_cuda else one
