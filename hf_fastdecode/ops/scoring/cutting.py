"""Chooses how many programs filter a row, and binds the launch that finds its exact cut."""

from typing import TYPE_CHECKING, Any

import torch
import triton.language as tl

from ...kernels.launch import Launch, Size, ceil_div
from ...kernels.sampling.arguments import CELL, Rules
from ...kernels.sampling.bands import Bands
from ...kernels.sampling.cuts import store_cuts
from ...kernels.sampling.filters import Scratch
from ...kernels.sampling.histogram import SHARE, Histogram
from ...kernels.sampling.scan import BINS, Summary
from ...kernels.sampling.selection import LARGE_K, SHORTLIST
from ..devices import multiprocessors
from ..stage import BAND_FILTERS
from .filters import AT_OR_ABOVE

if TYPE_CHECKING:
    from .launcher import Scoring

SELECTING = Size(8, registers=128)  # two programs fit a multiprocessor
SWEEPING = Size(16, registers=128)  # slower on a shortlist, and quicker on a pass over many cells
_SMALL_K = SHORTLIST.value // 4
_CELLS_PER_WARP = 16  # read in bulk


class Cutting:
    def __init__(self, scoring: "Scoring") -> None:
        self._scoring, stage, top_k = scoring, scoring.stage, scoring.stage.top_k
        known = [top_k or 0.0] if not isinstance(top_k, torch.Tensor) else [0] if top_k.is_cuda else top_k.tolist()
        # The programs that the chip has room for in each row, where many tokens may survive.
        self._room = 0
        if not all(0 < k <= _SMALL_K for k in known):
            self._room = multiprocessors(scoring.device) // max(scoring.rows, 1)
        self.has_bands = stage.has(BAND_FILTERS)
        self._ranks = stage.has(("top_k", "top_p", "min_p"))
        self._spreads = self._room > 0 and stage.has(("top_k", "top_p"))
        # Otherwise a draw does the filters' work itself.
        self.precedes_draw = self.has_bands or (self._spreads and any(LARGE_K.value < k < scoring.vocab for k in known))
        keep = min(stage.min_tokens_to_keep, scoring.vocab)
        self.min_keep = keep if keep > 1 else None

    def parts(self, cells: int) -> int:
        """For each row, if a part takes so many cells at a time."""
        return max(min(self._room, ceil_div(4 * self._scoring.quads, cells)), 1)

    def scratch(self, parts: int) -> Scratch:
        empty, programs = self._scoring.empty, self._scoring.rows * parts
        return Scratch(
            empty(programs, 2 * 4 * self._scoring.quads), empty(programs, 2 * SHORTLIST.value, dtype=torch.int64)
        )

    def selector(self, kernel: Any, parts: int, *fixed: Any, filters: bool = True) -> Launch:
        """A launch that selects in each row. Its last argument is the number of cells that it reads in bulk."""
        size, scoring = SWEEPING if filters and self._room else SELECTING, self._scoring
        bulk = tl.constexpr(_CELLS_PER_WARP * size.warps)
        return Launch(kernel, scoring.device, (scoring.rows, parts), *fixed, bulk, size=size)

    def _bands(self) -> Bands:
        scoring, coins = self._scoring, (None, None, None)
        if scoring.stage.xtc_probability is not None:
            coins = (scoring.value("xtc_threshold"), scoring.coin_seeds, scoring.value("coins_from"))  # type: ignore[assignment]
        return Bands._make([*map(scoring.value, BAND_FILTERS), *coins, AT_OR_ABOVE])

    def bind(self, rules: Rules, summary: Summary) -> tuple[Summary, Launch, torch.Tensor]:
        """What the scan is to write, the launch that follows it, and each row's cut and ceiling."""
        empty, rows, cells = self._scoring.empty, self._scoring.rows, 4 * self._scoring.quads
        cuts, histograms, parts = empty(rows, 2, dtype=torch.int64), None, 1
        if self._spreads:
            parts = self.parts(SHARE.value)
            bins, codes = empty(rows, BINS.value, dtype=torch.int64), empty(rows, cells * CELL.value, dtype=torch.int16)
            histograms = Histogram(bins, codes, empty(rows, cells))
            summary = summary._replace(tickets=empty(rows, 4, dtype=torch.int64), bins=bins)
        fixed = (rules, summary, self.scratch(parts), histograms, self._bands(), self.min_keep, cuts, self._ranks)
        return summary, self.selector(store_cuts, parts, *fixed), cuts
