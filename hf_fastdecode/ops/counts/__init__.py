"""Running token counts, for loops that would rather not pass the whole history on every step."""

from collections.abc import Sequence

import torch

from .. import backend, checks
from ..devices import to_device

Indices = Sequence[int] | torch.Tensor


def checked_slots(name: str, slots: Indices, rows: int, count: int | None, device: torch.device) -> torch.Tensor:
    """Moves slot numbers to the device. One outside the table raises if it is on the host, and else becomes -1."""
    slots = checks.integer_tensor(name, slots, (1,))
    checks.check_length(name, slots, rows)
    outside = (slots < 0) if count is None else (slots < 0) | (slots >= count)
    if slots.device.type == "cpu" and outside.any():
        wanted = "0 or above" if count is None else f"from 0 to {count - 1}"
        raise ValueError(f"`{name}` must be {wanted}, but has {int(slots[outside][0])}.")
    return to_device(slots.long().masked_fill(outside, -1), device, torch.int64)


class TokenCounts:
    """Which tokens each of `slots` sequences holds, and how often. Pass it to `apply_penalties` as the history.

    Every method works in place on the same storage, so a CUDA graph that uses the counts stays valid.
    """

    def __init__(self, slots: int, vocab_size: int, device: torch.device | str = "cpu") -> None:
        self._slots = checks.count("slots", slots, checks.MAX_ROWS)
        self._vocab = checks.count("vocab_size", vocab_size, checks.MAX_VOCAB)
        self._lengths = torch.zeros(self._slots, dtype=torch.int64, device=device)
        self._backend = backend.choose(self.device)
        self._history = self._backend.ops.History(self._slots, self._vocab, self.device)

    def __getstate__(self) -> dict[str, torch.Tensor]:
        """Dense tensors, which either backend loads on any device."""
        return {"lengths": self.lengths, "seen": self._history.dense_seen(), "counts": self.to_dense()}

    def __setstate__(self, state: dict[str, torch.Tensor]) -> None:
        slots, vocab = state["counts"].shape
        TokenCounts.__init__(self, slots, vocab, state["counts"].device)
        self._lengths.copy_(state["lengths"])
        self._history.load(state["seen"], state["counts"])

    def __len__(self) -> int:
        return self._slots

    @property
    def vocab_size(self) -> int:
        return self._vocab

    @property
    def device(self) -> torch.device:
        return self._lengths.device

    @property
    def lengths(self) -> torch.Tensor:
        """How many tokens each slot holds, prompt included."""
        return self._lengths.clone()

    def to_dense(self) -> torch.Tensor:
        """(slots, vocabulary) int32: the counts that the presence and frequency penalties use."""
        return self._history.dense_counts()

    def update(self, tokens: Indices, *, slots: Indices | None = None, prompt: bool = False) -> None:
        """Adds one token per row, or several if `tokens` is 2-D. Ids outside the vocabulary, such as -1, are skipped.

        Row `r` goes to `slots[r]`, or to slot `r`; no slot may be named twice. Tokens of a `prompt` are subject to the
        repetition penalty, but not to the presence and frequency penalties.
        """
        ids = to_device(checks.integer_tensor("tokens", tokens, (1, 2)), self.device, torch.int64)
        ids = ids[:, None] if ids.ndim == 1 else ids
        counted = not checks.flag("prompt", prompt)
        added = ((ids >= 0) & (ids < self._vocab)).sum(1)
        if slots is None:
            checks.check_length("tokens", ids, self._slots, "slot")
            self._history.add(ids, None, counted)
            self._lengths += added
            return
        given = checks.integer_tensor("slots", slots, (1,))
        if given.device.type == "cpu" and len(given.unique()) < len(given):
            raise ValueError("`slots` names a slot twice. To add several tokens to one slot, put them in one row.")
        targets = checked_slots("slots", given, len(ids), self._slots, self.device)
        self._history.add(ids, targets, counted)
        self._lengths.index_add_(0, targets.clamp(min=0), added * (targets >= 0))

    def reorder(self, parents: Indices) -> None:
        """Makes slot `s` a copy of slot `parents[s]`, as after a beam step."""
        sources = checked_slots("parents", parents, self._slots, self._slots, self.device)
        sources = sources.where(sources >= 0, torch.arange(self._slots, device=self.device))
        self._history.reorder(sources, self._slots)
        self._lengths.copy_(self._lengths[sources])

    def reset(self, slots: Indices | None = None) -> None:
        """Empties some slots, or all."""
        cleared = torch.ones(self._slots, dtype=torch.bool, device=self.device)
        if slots is not None:
            named = checked_slots("slots", slots, len(slots), self._slots, self.device)
            cleared = (torch.arange(self._slots, device=self.device)[:, None] == named).any(1)
        self._history.clear(cleared)
        self._lengths.masked_fill_(cleared, 0)
