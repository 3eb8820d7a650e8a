"""Each slot's token counts, as dense tensors."""

import torch


def count_ids(ids: torch.Tensor, wanted: torch.Tensor, vocab: int) -> torch.Tensor:
    """How often each id of the vocabulary stands in each row's `wanted` places."""
    wanted = wanted & (ids >= 0) & (ids < vocab)
    counts = torch.zeros(len(ids), vocab, dtype=torch.int32, device=ids.device)
    return counts.scatter_add_(1, ids.where(wanted, 0).long(), wanted.int())


class History:
    def __init__(self, slots: int, vocab: int, device: torch.device) -> None:
        self.seen = torch.zeros(slots, vocab, dtype=torch.bool, device=device)
        self.counts = torch.zeros(slots, vocab, dtype=torch.int32, device=device)

    def add(self, ids: torch.Tensor, slots: torch.Tensor | None, counted: bool) -> None:
        if slots is None:
            slots = torch.arange(len(ids), device=ids.device)
        added = count_ids(ids, slots[:, None] >= 0, self.counts.shape[1])
        added = torch.zeros_like(self.counts).index_add_(0, slots.clamp(min=0), added)
        self.seen |= added > 0
        if counted:
            self.counts += added

    def reorder(self, parents: torch.Tensor, width: int) -> None:
        self.seen.copy_(self.seen[parents])
        self.counts.copy_(self.counts[parents])

    def clear(self, slots: torch.Tensor) -> None:
        self.seen.masked_fill_(slots[:, None], False)
        self.counts.masked_fill_(slots[:, None], 0)

    def dense_counts(self) -> torch.Tensor:
        return self.counts.clone()

    def dense_seen(self) -> torch.Tensor:
        return self.seen.clone()

    def load(self, seen: torch.Tensor, counts: torch.Tensor) -> None:
        self.seen.copy_(seen)
        self.counts.copy_(counts)
