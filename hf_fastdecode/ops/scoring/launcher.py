"""Binds a stage to the kernels: builds its tables, keeps them in step with the ids, and writes scores."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...kernels.failures import KernelUnavailable
from ...kernels.language import ceil_div
from ...kernels.launch import LARGE, SMALL, Launch, Long, Shared, extent
from ...kernels.sampling.arguments import CELL, Rules, Search, Step, Tallies, count_quads
from ...kernels.sampling.scan import TILE, Summary, count_tiles, scan
from ...kernels.sampling.write import write_scores
from ..checks import KERNEL_DTYPES
from ..counts.launcher import History, id_arguments
from ..device_profile import profile_of
from ..devices import per_row, to_device, upload
from ..stage import Stage, Value
from . import FORCING, BaseScoring, reference
from .cutting import Cutting
from .following import extras_of, history_launch, row_statistics_launches
from .packing import pack_settings

_CACHED_LOGITS = 0.64  # for each byte of the L2 cache


class Scoring(BaseScoring):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        stage, self._arguments = self.stage, (args, options)
        self.quads, self.card = count_quads(self.vocab), profile_of(self.device)
        self.overlaps = self.card.overlaps
        self.tile_grid = (self.rows, count_tiles(self.quads))
        seen = stage.repetition_penalty is not None
        self.keeps_history = self.history is None and (seen or stage.counts)
        if self.keeps_history:
            self.history = History(self.slot_count, self.vocab, self.device, seen=seen, counts=stage.counts)
        self._writes: dict[int, list[Launch]] = {}  # by the output's width
        self.recorded = 0  # columns of the ids that the history holds
        self._is_blank = True
        self._layout: tuple[Any, ...] = ()  # of the last logits
        self._known: tuple[int, tuple[int, int | None, int], Sequence[int]]  # their step's variant and sizes
        tallies = Tallies(
            self.history.tallies.seen if seen else None, *(self.history.tallies[1:] if stage.counts else (None, None))
        )
        bans_ngrams = stage.no_repeat_ngram_size or stage.encoder_ngrams is not None
        self.rules = Rules(
            quads=self.quads,
            slots=self.slots,
            settings=pack_settings(stage, False, self.slot_count, self.vocab, self.device),
            tallies=tallies,
            bias=self.bias.values if self.bias else None,
            bias_stride=extent(self.vocab) if self.bias else None,
            bias_share=self.bias.share if self.bias else None,
            bias_cells=self._bias_cells(),
            early_banned=None if stage.min_length is None else self.plane(stage.eos_token_id),
            row_banned=self.empty(self.rows, 4 * self.quads) if bans_ngrams else None,
            from_probabilities=self.from_probabilities,
            largest=self.largest,
            search=Search(),
            extras=extras_of(self),
        )
        self._follow = history_launch(self) if self.rows else None
        self._planes: dict[int, torch.Tensor] = {}  # by phase

    @cached_property
    def reference(self) -> reference.Scoring:
        """The same work with PyTorch ops, which read the ids in place of any history that this one keeps."""
        args, options = self._arguments
        return reference.Scoring(*args, **options)

    def empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def masses(self) -> torch.Tensor:
        return self.empty(*self.tile_grid, 2, dtype=torch.float32)

    def scanner(self, rules: Rules, summary: Summary) -> Launch:
        penalised = any(table is not None for table in rules.tallies or ())  # which needs more registers per token
        rules = rules._replace(streams=self.rows * self.vocab > _CACHED_LOGITS * self.card.l2_bytes or None)
        size = (LARGE if penalised else SMALL)._replace(overlaps=self.overlaps)
        return Launch(scan, self.device, self.tile_grid, 0, rules, summary, self.overlaps, size=size)

    def value(self, name: str) -> Value | None:
        """One of the stage's numbers, as the kernels take it."""
        value = getattr(self.stage, name)
        if isinstance(value, torch.Tensor):
            return per_row(value, self.rows, self.device)
        return None if value is None else float(value)

    def plane(self, banned: Iterable[int], allowed: Iterable[int] | None = None) -> torch.Tensor:
        bits = np.full(4 * self.quads * CELL.value, allowed is not None)
        bits[self.known(tuple(allowed or ()))] = False
        bits[self.known(tuple(banned))] = True
        words = np.packbits(bits, bitorder="little").view("<i4")
        return to_device(torch.from_numpy(words), self.device, torch.int32)

    def _plane_of(self, phase: int) -> torch.Tensor:
        if phase not in self._planes:
            self._planes[phase] = self.plane(self.suppressed_in(phase), self.forced_in(phase))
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

    def begin(self, logits: torch.Tensor, ids: torch.Tensor) -> Shared:
        """Brings the tables up to date with `ids`, and returns the kernels' per-step argument."""
        width = ids.shape[1]
        length = width if self.lengths is None else self.lengths
        if self.keeps_history:
            stale, self._is_blank = not self.recorded and not self._is_blank, False
            if stale or width > self.recorded:
                self._record(*id_arguments(self.held(ids)), self.recorded, width, int(stale))
                self.recorded = width
        if self._follow is not None:
            self._follow(*id_arguments(ids), length)
        if self.stage.grammar is not None:
            allowed = self.rules.extras.allowed
            allowed.copy_(self.stage.grammar(ids, allowed.shape[1]), non_blocking=True)
        if self.stage.xtc_probability is not None:
            self.seed_coins(ids)
        if logits.dtype not in KERNEL_DTYPES:
            logits = logits.float()
        return self._step(logits, length)

    def _step(self, logits: torch.Tensor, length: int | torch.Tensor) -> Shared:
        """From one call to the next, usually only the logits' address and the length change."""
        address, strides = logits.data_ptr(), logits.stride()
        layout = (strides, logits.dtype, address % 16, logits.device)
        if layout == self._layout:
            (variant, sizes, numbers), lowered = self._known, length if isinstance(length, int) else length.data_ptr()
            return Shared(Step(logits, *sizes, length, None, 0), variant, (address, *numbers, lowered, 0))
        sizes = (extent(strides[0]), None if strides[1] == 1 else Long(strides[1]), extent(self.vocab))
        bans = self._bans(length)
        step = Shared(Step(logits, *sizes, length, *bans))
        if bans[0] is None and logits.device == self.device:
            self._layout, self._known = layout, (step.variant, sizes, step.values[1:-2])
        return step

    def forget(self) -> None:
        self.recorded = 0

    def reorder(self, parents: torch.Tensor, width: int) -> None:
        if self.keeps_history:
            self.history.reorder(parents, width)

    def _plan_write(self, width: int) -> list[Launch]:
        """The launches that need only the step, and last the one that writes."""
        before, summary, cuts, banded = row_statistics_launches(self, self.rules), Summary(), None, False
        if self.stage.filters:
            cutting, summary = Cutting(self), Summary(self.empty(self.rows, 4 * self.quads), masses=self.masses())
            (summary, launches), cuts, banded = cutting.bind(self.rules, summary), cutting.cuts, cutting.has_bands
            before += [self.scanner(self.rules, summary), *launches]
        grid = (self.rows, ceil_div(width, TILE.value * CELL.value))
        fixed = (self.rules, summary.maxima, cuts, float(self.stage.filter_value), banded, self.overlaps)
        return [*before, Launch(write_scores, self.device, grid, *fixed, size=SMALL._replace(overlaps=self.overlaps))]

    @cached_property
    def _renormalising(self) -> "Scoring":
        return Scoring(Stage(renormalise=True), self.rows, self.vocab, self.device)

    def write(self, logits: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        row_stride, column_stride = out.stride()
        if out.dtype not in KERNEL_DTYPES or column_stride != 1:
            dtype = out.dtype if out.dtype in KERNEL_DTYPES else torch.float32
            return out.copy_(self.write(logits, ids, self.empty(*out.shape, dtype=dtype)))
        if self.lengths is not None:  # Only a draw keeps such rows' history up to date.
            self.forget()
        if is_new := (width := out.shape[1]) not in self._writes:
            self._writes[width] = self._plan_write(width)
        *before, write = self._writes[width]
        try:
            step = self.begin(logits, ids)
            for launch in before[1:] if is_new else ():  # so that they compile side by side
                launch.request(step)
            for launch in before:
                launch(step)
            write(step, out, extent(row_stride), extent(width))
        except KernelUnavailable:
            return self.reference.write(logits, ids, out)
        return self._renormalising.write(out, ids, out) if self.stage.renormalise and self.stage.filters else out
