"""Binds a stage to the kernels: builds its tables, keeps them in step with the ids, and writes scores."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton.language as tl

from ...kernels.launch import LARGE, SMALL, Launch, Long, Size, ceil_div, extent
from ...kernels.sampling.filters import Scratch, store_cuts
from ...kernels.sampling.ngrams import ban_repeats
from ...kernels.sampling.scan import TILE, Summary, count_tiles, scan
from ...kernels.sampling.scores import CELL, Rules, Search, Step, Tallies, count_quads
from ...kernels.sampling.selection import SHORTLIST
from ...kernels.sampling.write import write_scores
from ..checks import KERNEL_DTYPES
from ..counts.launcher import History, id_arguments
from ..devices import multiprocessors, to_device, upload
from . import FORCING, BaseScoring
from .packing import pack_settings

SELECTING = Size(8, registers=128)  # two programs fit a multiprocessor
_SWEEPING = Size(16, registers=128)  # slower on a shortlist, and quicker on a pass over many cells


class Scoring(BaseScoring):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        stage = self.stage
        self.quads = count_quads(self.vocab)
        self.tile_grid = (self.rows, count_tiles(self.quads))
        seen = stage.repetition_penalty is not None
        self.keeps_history = self.history is None and (seen or stage.counts)
        if self.keeps_history:
            self.history = History(self.slot_count, self.vocab, self.device, seen=seen, counts=stage.counts)
        self._writes: dict[int, list[Launch]] = {}  # by the output's width
        self.recorded = 0  # columns of the ids that the history holds
        tallies = Tallies(
            self.history.tallies.seen if seen else None, *(self.history.tallies[1:] if stage.counts else (None, None))
        )
        self.rules = Rules(
            quads=self.quads,
            slots=self.slots,
            settings=pack_settings(stage, False, self.slot_count, self.vocab, self.device),
            tallies=tallies,
            bias=self.bias.values if self.bias else None,
            bias_stride=extent(self.vocab) if self.bias else None,
            bias_share=self.bias.share if self.bias else None,
            bias_cells=self._bias_cells(),
            early_banned=None if stage.min_length is None else self._plane(stage.eos_token_id),
            row_banned=self.empty(self.rows, 4 * self.quads) if stage.no_repeat_ngram_size else None,
            from_probabilities=self.from_probabilities,
            largest=self.largest,
            search=Search(),
        )
        self._planes: dict[int, torch.Tensor] = {}  # by phase

    def empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def masses(self) -> torch.Tensor:
        return self.empty(*self.tile_grid, 2, dtype=torch.float32)

    def scanner(self, rules: Rules, summary: Summary) -> Launch:
        penalised = any(table is not None for table in rules.tallies or ())  # which needs more registers per token
        return Launch(scan, self.device, self.tile_grid, 0, rules, summary, size=LARGE if penalised else SMALL)

    def scratch(self, programs: int) -> Scratch:
        return Scratch(
            self.empty(programs, 2 * 4 * self.quads), self.empty(programs, 2 * SHORTLIST.value, dtype=torch.int64)
        )

    @property
    def programs_per_row(self) -> int:
        """That the chip has room for, where many tokens may survive. 0 if a small top-k rules that out."""
        top_k = self.stage.top_k
        if top_k is not None and not (isinstance(top_k, torch.Tensor) and top_k.is_cuda):
            values = top_k.tolist() if isinstance(top_k, torch.Tensor) else [top_k]
            if all(0 < k <= SHORTLIST.value // 4 for k in values):
                return 0
        return multiprocessors(self.device) // max(self.rows, 1)

    def selector(self, kernel: Any, parts: int, *fixed: Any, filters: bool = True) -> Launch:
        """A launch that selects in each row. Its last argument is the number of cells that it reads in bulk."""
        size = _SWEEPING if filters and self.programs_per_row else SELECTING
        return Launch(kernel, self.device, (self.rows, parts), *fixed, tl.constexpr(16 * size.warps), size=size)

    @property
    def min_keep(self) -> int | None:
        keep = min(self.stage.min_tokens_to_keep, self.vocab)
        return keep if keep > 1 else None

    def _plane(self, banned: Iterable[int], allowed: Iterable[int] | None = None) -> torch.Tensor:
        bits = np.full(4 * self.quads * CELL.value, allowed is not None)
        bits[self.known(tuple(allowed or ()))] = False
        bits[self.known(tuple(banned))] = True
        words = np.packbits(bits, bitorder="little").view("<i4")
        return to_device(torch.from_numpy(words), self.device, torch.int32)

    def _plane_of(self, phase: int) -> torch.Tensor:
        if phase not in self._planes:
            self._planes[phase] = self._plane(self.suppressed_in(phase), self.forced_in(phase))
        return self._planes[phase]

    @cached_property
    def _all_planes(self) -> torch.Tensor:
        possible = sum(self._timed)
        return torch.cat([self._plane_of(phase & possible) for phase in range(possible + 1)])

    def _bans(self, length: int | torch.Tensor) -> tuple[torch.Tensor | None, int, torch.Tensor | None]:
        """The last three fields of a `Step`."""
        if not self._timed and not self.stage.suppress:
            return None, 0, None
        phase = self.phase_at(length)
        if isinstance(phase, np.ndarray):
            phase = upload(phase, self.device)
        if isinstance(phase, torch.Tensor):
            return self._all_planes, FORCING, phase
        return self._plane_of(phase), int(bool(phase & FORCING)), None

    def _bias_cells(self) -> torch.Tensor | None:
        touched = self.bias.touched() if self.bias else None
        if touched is None:
            return None
        ids, biased = touched
        return self.empty(len(biased), 4 * self.quads).zero_().index_add_(1, ids // CELL.value, biased.int())

    @cached_property
    def _record(self) -> Launch:
        return self.history.recorder(self.slot_count, self.rules.settings, uncounted=self.stage.uncounted)

    @cached_property
    def _ban_repeats(self) -> Launch:
        size = min(self.stage.no_repeat_ngram_size or 0, 2**30)
        return Launch(ban_repeats, self.device, (self.rows, 1), size, self.vocab, self.quads, self.rules.row_banned)

    def begin(self, logits: torch.Tensor, ids: torch.Tensor) -> Step:
        """Brings the tables up to date with `ids`, and returns the kernels' per-step argument."""
        width = ids.shape[1]
        length = width if self.lengths is None else self.lengths
        if self.keeps_history and width > self.recorded:
            self._record(*id_arguments(self.held(ids)), self.recorded, width)
            self.recorded = width
        if self.rules.row_banned is not None:
            self._ban_repeats(*id_arguments(ids), length)
        if self.bias is not None:
            self.follow_phrases(ids)
        if logits.dtype not in KERNEL_DTYPES:
            logits = logits.float()
        row_stride, column_stride = logits.stride()
        columns = None if column_stride == 1 else Long(column_stride)
        return Step(logits, extent(row_stride), columns, extent(self.vocab), length, *self._bans(length))

    def forget(self) -> None:
        if self.keeps_history and self.recorded:
            for table in self.history.tallies[:2]:
                if table is not None:
                    table.zero_()
        self.recorded = 0

    def reorder(self, parents: torch.Tensor, width: int) -> None:
        if self.keeps_history:
            self.history.reorder(parents, width)

    def _plan_write(self, width: int) -> list[Launch]:
        """The launches that find each row's cut, if there are filters, and last the one that writes."""
        cutting, summary, cuts = [], Summary(), None
        if self.stage.filters:
            summary = Summary(self.empty(self.rows, 4 * self.quads), masses=self.masses())
            cuts = self.empty(self.rows, dtype=torch.int64)
            tables = (self.rules, summary, self.scratch(self.rows), self.min_keep, cuts)
            cutting = [self.scanner(self.rules, summary), self.selector(store_cuts, 1, *tables)]
        grid = (self.rows, ceil_div(width, TILE.value * CELL.value))
        fixed = (self.rules, summary.maxima, cuts, float(self.stage.filter_value))
        return [*cutting, Launch(write_scores, self.device, grid, *fixed)]

    def write(self, logits: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        if out.dtype not in KERNEL_DTYPES or out.stride(1) != 1:
            dtype = out.dtype if out.dtype in KERNEL_DTYPES else torch.float32
            return out.copy_(self.write(logits, ids, self.empty(*out.shape, dtype=dtype)))
        if self.lengths is not None:  # Only a draw keeps such rows' history up to date.
            self.forget()
        step, width = self.begin(logits, ids), out.shape[1]
        if width not in self._writes:
            self._writes[width] = self._plan_write(width)
        *cutting, write = self._writes[width]
        for launch in cutting:
            launch(step)
        write(step, out, extent(out.stride(0)), extent(width))
        return out
