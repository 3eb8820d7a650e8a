"""The beam step on the kernels: selection, then the searches' bookkeeping."""

import torch
import triton
import triton.language as tl

from ...kernels import beam_select, beam_update
from ...kernels.launch import Launch, Long, ceil_div
from ...kernels.scan import Summary, scan
from ...kernels.scores import Rules, Search, Step
from ...kernels.selection import SHORTLIST, SWEEP
from ..state import Candidates, Contest, Pool
from .scoring import SELECT_WARPS, Scoring


def _logits_only(rules: Rules) -> Rules:
    """Lets one compiled first scan serve every combination of penalties."""
    blank = Rules._make([None] * len(Rules._fields))
    return blank._replace(from_probabilities=rules.from_probabilities, search=Search())


class Selector:
    def __init__(self, scoring: Scoring, contest: Contest, *, log_softmax: bool, processed: bool) -> None:
        self.scoring = scoring
        rows, device = scoring.rows, scoring.device
        norms = scoring.empty(rows, 2, dtype=torch.float32) if log_softmax else None
        search = Search(
            *(contest.width, contest.groups, contest.count, contest.offsets, norms),
            *(contest.chosen, contest.diversity_penalty, contest.running, contest.bonus, contest.frozen),
        )
        rules = scoring.rules._replace(search=search)
        summary = Summary(scoring.empty(rows, 4 * scoring.quads), None, scoring.masses() if log_softmax else None, None)
        room = max(2 * contest.count, SHORTLIST.value)
        packed = scoring.empty(contest.items, 2, room, dtype=torch.int64)
        lists = beam_select.Lists(torch.empty_like(summary.maxima), packed, room)
        self._found = Candidates.empty((contest.items, contest.count), device)

        self._normalise = scoring.scanner(_logits_only(rules), summary._replace(maxima=None)) if log_softmax else None
        group_grid = (rows // contest.groups, scoring.tile_grid[1])
        self._scan = Launch(scan, device, group_grid, rules, summary)
        fixed = (rules, summary.maxima, lists, beam_select.Candidates(*self._found), processed)
        # One program reads all the maxima of a search, so a wide search gets the largest program there is.
        scale = 4 if contest.offsets is None and contest.width * 4 * scoring.quads > 8 * SWEEP.value else 1
        sweep, warps = tl.constexpr(scale * SWEEP.value), scale * SELECT_WARPS
        self._select = Launch(beam_select.select_candidates, device, (contest.items, 1), *fixed, sweep, warps=warps)
        self._step: Step | None = None

    def begin(self, logits: torch.Tensor, ids: torch.Tensor) -> None:
        self._step = self.scoring.begin(logits, ids)
        if self._normalise is not None:
            self._normalise(self._step)

    def __call__(self, group: int) -> Candidates:
        self._scan(self._step, group)
        self._select(self._step, group)
        return self._found


def _trail(trail: Candidates) -> beam_update.Trail:
    return beam_update.Trail(*trail, Long(trail.tokens.shape[2]))


class Updater:
    def __init__(self, contest: Contest, pool: Pool) -> None:
        self._device, self._grid = pool.scores.device, (contest.items, 1)
        searches = beam_update.Searches(
            *(contest.width, contest.groups, contest.count, contest.running, contest.bonus, contest.chosen),
            *(pool.scores, pool.endings, pool.status, pool.early, pool.end_ids.flatten(), pool.end_ids.shape[1]),
        )
        lists = torch.empty(contest.items, 2, contest.count + contest.width, dtype=torch.int64, device=self._device)
        block = tl.constexpr(max(triton.next_power_of_2(contest.width), 64))
        self._fixed = (searches, lists, block)
        self._bound_to: tuple[object, object] = (None, None)

    def __call__(
        self,
        index: int,
        group: int,
        last: bool,
        found: Candidates,
        stopped: torch.Tensor | None,
        trail: Candidates,
        divisors: torch.Tensor,
    ) -> None:
        if found is not self._bound_to[0] or trail is not self._bound_to[1]:  # the divisors grow with the trail
            fixed = (beam_select.Candidates(*found), _trail(trail), divisors, *self._fixed)
            self._update = Launch(beam_update.update_beams, self._device, self._grid, *fixed)
            self._bound_to = (found, trail)
        self._update(index, group, int(last), stopped)


def trace_back(trail: Candidates, endings: torch.Tensor, steps: int) -> torch.Tensor:
    path = torch.empty(len(endings), steps, dtype=torch.int64, device=endings.device)
    grid = (ceil_div(len(endings), 128), 1)
    Launch(beam_update.trace_back, endings.device, grid)(_trail(trail), endings, len(endings), steps, path)
    return path
