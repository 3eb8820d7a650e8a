"""Chooses how many programs filter a row, and binds the launches that find its exact cut."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import triton.language as tl

from ...kernels.language import ceil_div
from ...kernels.launch import Launch, Size
from ...kernels.sampling.arguments import CELL, Rules
from ...kernels.sampling.bands import Bands, cut_band
from ...kernels.sampling.cuts import cut_by_shortlist, cut_wide
from ...kernels.sampling.filters import NOTES, Scratch
from ...kernels.sampling.histogram import SHARE, Histogram
from ...kernels.sampling.scan import BINS, Summary
from ...kernels.sampling.selection import LARGE_K, SHORTLIST
from ..stage import BAND_FILTERS
from .filters import AT_OR_ABOVE

if TYPE_CHECKING:
    from .launcher import Scoring

SELECTING = Size(8, registers=128)  # two programs fit a multiprocessor
SWEEPING = Size(16, registers=128)  # slower on a shortlist, and quicker on a pass over many cells
_SMALL_K = SHORTLIST.value // 4
_BULK = {each.warps: tl.constexpr(16 * each.warps) for each in (SELECTING, SWEEPING)}  # cells that are read at a time


class Cutting:
    def __init__(self, scoring: "Scoring") -> None:
        self._scoring, stage, top_k = scoring, scoring.stage, scoring.stage.top_k
        is_unknown = isinstance(top_k, torch.Tensor) and top_k.is_cuda
        known = [0] if is_unknown else top_k.tolist() if isinstance(top_k, torch.Tensor) else [top_k or 0.0]
        has_large_k = any(LARGE_K.value < k < scoring.vocab for k in known)
        # The programs that the chip has room for in each row, where many tokens may survive.
        self._room = 0
        if not all(0 < k <= _SMALL_K for k in known):
            self._room = scoring.card.multiprocessors // max(scoring.rows, 1)
        self.has_bands = stage.has(BAND_FILTERS)
        self._ranks = stage.has(("top_k", "top_p", "min_p"))
        self._spreads = self._room > 0 and stage.has(("top_k", "top_p"))
        # Otherwise a draw does the filters' work itself.
        self.precedes_draw = self.has_bands or (self._spreads and has_large_k)
        keep = min(stage.min_tokens_to_keep, scoring.vocab)
        self.min_keep = keep if keep > 1 else None
        self.needs_exact_cut = is_unknown or has_large_k or keep > 1  # even in a draw

    def parts(self, cells: int) -> int:
        """For each row, if a part takes so many cells at a time."""
        return max(min(self._room, ceil_div(4 * self._scoring.quads, cells)), 1)

    def scratch(self, parts: int) -> Scratch:
        """For kernels of up to so many parts, one after another."""
        empty, programs = self._scoring.empty, self._scoring.rows * parts
        return Scratch(
            empty(programs, 2 * 4 * self._scoring.quads), empty(programs, 2 * SHORTLIST.value, dtype=torch.int64)
        )

    def selector(self, kernel: Any, parts: int, *fixed: Any, sweeps: bool = True) -> Launch:
        """A launch that selects in each row. It adds whether it overlaps, and the cells that it reads in bulk."""
        scoring = self._scoring
        size = (SWEEPING if sweeps and self._room else SELECTING)._replace(overlaps=scoring.overlaps)
        bulk = _BULK[size.warps]
        return Launch(kernel, scoring.device, (scoring.rows, parts), *fixed, size.overlaps, bulk, size=size)

    @cached_property
    def cuts(self) -> torch.Tensor:
        """Each row's cut and ceiling."""
        return self._scoring.empty(self._scoring.rows, 2, dtype=torch.int64)

    @cached_property
    def notes(self) -> torch.Tensor:
        return self._scoring.empty(self._scoring.rows, NOTES.value)

    def _bands(self) -> Iterator[Bands]:
        """One for each filter."""
        scoring, none = self._scoring, Bands._make([None] * len(Bands._fields))
        for field, name in zip(Bands._fields, BAND_FILTERS, strict=False):
            if (value := scoring.value(name)) is None:
                continue
            coins = {}
            if name == "xtc_probability":
                coins = {each: scoring.value(each) for each in ("xtc_threshold", "coins_from")}
                coins |= {"coin_seeds": scoring.coin_seeds, "at_or_above": AT_OR_ABOVE}
            yield none._replace(**{field: value}, **coins)

    def bind(self, rules: Rules, summary: Summary) -> tuple[Summary, list[Launch]]:
        """What the scan is to write, and the launches that follow it and fill the `cuts`."""
        empty, rows, cells = self._scoring.empty, self._scoring.rows, 4 * self._scoring.quads
        histograms, parts, launches = None, 1, []
        if self._spreads:
            parts = self.parts(SHARE.value)
            bins, codes = empty(rows, BINS.value, dtype=torch.int64), empty(rows, cells * CELL.value, dtype=torch.int16)
            histograms, summary = Histogram(bins, codes, empty(rows, cells)), summary._replace(bins=bins)
        common = (rules, summary, self.scratch(parts))
        if self._ranks:
            fixed = (*common, histograms, self.min_keep, self.notes, self.cuts)
            launches = [self.selector(cut_by_shortlist, parts, *fixed, sweeps=self._spreads)]
            launches.append(self.selector(cut_wide, 1, *fixed))
        for bands in self._bands():
            launches.append(self.selector(cut_band, 1, *common, bands, self.min_keep, self.cuts, bool(launches)))
        return summary, launches
