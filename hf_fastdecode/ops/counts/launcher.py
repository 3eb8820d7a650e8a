"""Each slot's token counts, in the kernels' format."""

import torch
import triton
import triton.language as tl

from ...kernels.failures import KernelUnavailable
from ...kernels.launch import Anywhere, Launch, Long
from ...kernels.sampling import history as kernels
from ...kernels.sampling.arguments import CELL, SATURATED, Settings, Tallies, count_quads
from ..scoring.packing import pack_settings
from ..stage import Stage
from . import reference

_WIDEST_IN_PLACE = 64


class History:
    def __init__(self, slots: int, vocab: int, device: torch.device, *, seen: bool = True, counts: bool = True) -> None:
        self.slots, self.vocab, self.device, self.quads = slots, vocab, device, count_quads(vocab)
        cells = 4 * self.quads
        self.tallies = Tallies(
            torch.zeros(slots, cells, dtype=torch.int32, device=device) if seen else None,
            torch.zeros(slots, cells * CELL.value, dtype=torch.uint8, device=device) if counts else None,
            torch.empty(slots, cells * CELL.value, dtype=torch.int32, device=device) if counts else None,
        )
        self._inherit: Launch | None = None

    def recorder(
        self, rows: int, settings: Settings, slots: torch.Tensor | None = None, uncounted: torch.Tensor | None = None
    ) -> Launch:
        """A launch that takes `id_arguments(ids)`, the first column to add, the end, and whether to clear first."""
        width = Long(0 if uncounted is None else uncounted.shape[1])
        padding = None if uncounted is None else uncounted.to(self.device).flatten()
        tables = (slots, padding, width, self.vocab, self.quads, settings, self.tallies)
        return Launch(kernels.record_ids, self.device, (rows, 1), *tables)

    def add(self, ids: torch.Tensor, slots: torch.Tensor | None, counted: bool) -> None:
        stage = Stage(count_from=0.0 if counted else float("inf"))
        settings = pack_settings(stage, False, self.slots, self.vocab, self.device)
        try:
            self.recorder(len(ids), settings, slots)(*id_arguments(ids), 0, ids.shape[1], 0)
        except KernelUnavailable:
            dense, counts = reference.History(self.slots, self.vocab, self.device), self.tallies.counts is not None
            dense.load(self.seen, self.counts if counts else dense.counts)
            dense.add(ids, slots, counted)
            self.load(dense.seen, dense.counts)

    def _gather(self, parents: torch.Tensor) -> None:
        for table in self.tallies:
            if table is not None:
                table.copy_(table[parents])

    def reorder(self, parents: torch.Tensor, width: int) -> None:
        if width > _WIDEST_IN_PLACE:
            return self._gather(parents)
        if self._inherit is None:
            grid = (self.slots // width, kernels.count_runs(self.quads, self.tallies))
            block = tl.constexpr(max(triton.next_power_of_2(width), 4))
            self._inherit = Launch(kernels.inherit, self.device, grid, width, self.quads, self.tallies, block)
        try:
            self._inherit(parents)
        except KernelUnavailable:
            self._gather(parents)

    def clear(self, slots: torch.Tensor) -> None:
        """`slots` is a mask."""
        self.tallies.seen.masked_fill_(slots[:, None], 0)
        self.tallies.counts.masked_fill_(slots[:, None], 0)

    def dense_counts(self) -> torch.Tensor:
        _, counts, overflow = self.tallies
        return torch.where(counts == SATURATED.value, overflow, counts)[:, : self.vocab]

    def dense_seen(self) -> torch.Tensor:
        bits = torch.arange(CELL.value, dtype=torch.int32, device=self.device)
        return (self.tallies.seen[:, :, None] >> bits & 1).flatten(1)[:, : self.vocab].bool()

    seen, counts = property(dense_seen), property(dense_counts)  # as the reference's scoring reads them

    def load(self, seen: torch.Tensor, counts: torch.Tensor) -> None:
        """Replaces the history by dense tensors."""
        bits = torch.arange(CELL.value, dtype=torch.int32, device=self.device)
        padded = torch.nn.functional.pad(seen.int(), (0, 4 * self.quads * CELL.value - self.vocab))
        self.tallies.seen.copy_((padded.unflatten(1, (-1, CELL.value)) << bits).sum(2))
        if self.tallies.counts is not None:
            self.tallies.counts[:, : self.vocab] = counts.clamp(max=SATURATED.value)
            self.tallies.overflow[:, : self.vocab] = counts


def id_arguments(ids: torch.Tensor) -> tuple[Anywhere, Long, Long]:
    """The pointer and strides of a matrix of ids, whose alignment recompiles nothing."""
    if ids.dtype != torch.int64:
        ids = ids.long()
    row_stride, column_stride = ids.stride()
    return Anywhere(ids), Long(row_stride), Long(column_stride)
