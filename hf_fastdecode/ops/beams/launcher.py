"""The beam step on the kernels: selection, then the searches' bookkeeping."""

from functools import cached_property

import torch
import triton
import triton.language as tl

from ...kernels.beams import select as beam_select
from ...kernels.beams import update as beam_update
from ...kernels.failures import KernelUnavailable
from ...kernels.language import ceil_div
from ...kernels.launch import SMALL, Launch, Long, Shared
from ...kernels.sampling.arguments import Rules, Search
from ...kernels.sampling.scan import TILE, Summary, scan
from ...kernels.sampling.selection import SHORTLIST
from ..device_profile import profile_of
from ..scoring.cutting import SELECTING
from ..scoring.following import row_statistics_launches
from ..scoring.launcher import Scoring
from ..state import BeamGroups, Candidates, Pool
from . import reference

# Steps that only ban or force tokens, and so need no log-softmax to find the best of a row.
_KEEP_ORDER = {"no_repeat_ngram_size", "encoder_ngrams", "min_length", "forced_bos", "forced_eos"}
_KEEP_ORDER |= {"suppress", "begin_suppress"}
_MOST_SCRATCH = 2**15
_MANY_CANDIDATES = 64  # for fewer, one more launch costs the host more than several parts save


def _logits_only(rules: Rules) -> Rules:
    """Lets one compiled first scan serve every combination of penalties."""
    blank = Rules._make([None] * len(Rules._fields))
    return blank._replace(from_probabilities=rules.from_probabilities, search=Search())


def _parts(beam_groups: BeamGroups, device: torch.device) -> int:
    """An odd number, so that the beams' first tiles, which hold the commonest tokens, fall to different parts."""
    room = min(profile_of(device).multiprocessors // max(beam_groups.items, 1), beam_select.MOST_PARTS.value)
    return max(room - 1, 0) | 1 if beam_groups.count >= _MANY_CANDIDATES else 1


class Selector:
    def __init__(self, scoring: Scoring, beam_groups: BeamGroups, *, log_softmax: bool, processed: bool) -> None:
        self.scoring, self._beam_groups, self._log_softmax, self._processed = (
            scoring,
            beam_groups,
            log_softmax,
            processed,
        )
        rows, device = scoring.rows, scoring.device
        norms = scoring.empty(rows, 2, dtype=torch.float32) if log_softmax else None
        search = Search(
            *(beam_groups.width, beam_groups.groups, beam_groups.count, beam_groups.offsets, norms),
            *(
                beam_groups.chosen,
                beam_groups.diversity_penalty,
                beam_groups.running,
                beam_groups.bonus,
                beam_groups.frozen,
            ),
        )
        rules = scoring.rules._replace(search=search)
        masses = scoring.masses() if log_softmax else None
        summary = Summary(scoring.empty(rows, 4 * scoring.quads), scoring.empty(*scoring.tile_grid), raw_masses=masses)
        room = max(2 * beam_groups.count, SHORTLIST.value)
        parts = _parts(beam_groups, device)
        lists = beam_select.Lists(
            tiles=scoring.empty(*scoring.tile_grid, parts, 2),
            live=scoring.empty(*scoring.tile_grid, 2, TILE.value),
            packed=scoring.empty(beam_groups.items, parts, 2, room, dtype=torch.int64),
            room=room,
            counts=scoring.empty(beam_groups.items, parts) if parts > 1 else None,
        )
        self._found = Candidates.empty((beam_groups.items, beam_groups.count), device)

        raw = log_softmax and beam_groups.chosen is None and _KEEP_ORDER.issuperset(scoring.stage.steps)
        self._scan_all = self._scan_group = None
        self._row_statistics = row_statistics_launches(scoring, rules, masses)
        if raw:
            # With no bans the scores are the logits, whose mass then comes at less cost.
            written = summary if scoring.stage.steps else summary._replace(masses=masses, raw_masses=None)
            self._scan_all = scoring.scanner(scoring.rules, written)
        else:
            grid, size = (rows // beam_groups.groups, scoring.tile_grid[1]), SMALL._replace(overlaps=scoring.overlaps)
            self._scan_group = Launch(scan, device, grid, rules, summary, size.overlaps, size=size)
            if log_softmax:
                self._scan_all = scoring.scanner(_logits_only(rules), Summary(raw_masses=masses))
        grid, size = (beam_groups.items, parts), SELECTING._replace(overlaps=scoring.overlaps)
        fixed = (rules, lists, beam_select.Candidates(*self._found), processed, size.overlaps)
        # A struct that is built in a kernel turns False into a run-time value, but not None.
        self._selects = [Launch(beam_select.select_candidates, device, grid, *fixed, summary, raw or None, size=size)]
        if parts > 1:
            self._selects.append(Launch(beam_select.merge_candidates, device, grid, *fixed, size=size))
        self._is_new = True
        self._step: Shared | None = None  # None if a kernel of `begin` was unavailable

    def begin(self, logits: torch.Tensor, ids: torch.Tensor) -> None:
        self._inputs = logits, ids
        try:
            self._step = self.scoring.begin(logits, ids)
            if self._is_new:  # so that they compile beside the scan
                self._is_new = False
                for select in self._selects:
                    select.request(self._step, 0)
            if self._scan_all is not None:
                self._scan_all(self._step)
        except KernelUnavailable:
            self._step = None

    def _on_reference(self, group: int) -> Candidates:
        select = reference.Selector(
            self.scoring.reference, self._beam_groups, log_softmax=self._log_softmax, processed=self._processed
        )
        select.begin(*self._inputs)
        for whole, new in zip(self._found, select(group), strict=True):
            whole.copy_(new)
        return self._found

    def __call__(self, group: int) -> Candidates:
        if self._step is None:
            return self._on_reference(group)
        try:
            for launch in self._row_statistics:
                launch(self._step)
            if self._scan_group is not None:
                self._scan_group(self._step, group)
            for select in self._selects:
                select(self._step, group)
        except KernelUnavailable:
            return self._on_reference(group)
        return self._found


def _trail(trail: Candidates) -> beam_update.Trail:
    return beam_update.Trail(*trail, Long(trail.tokens.shape[2]))


class Updater:
    def __init__(self, beam_groups: BeamGroups, pool: Pool, *, with_ids: bool) -> None:
        # Each program's scratch grows with the width, so a very wide search leaves the ids to PyTorch.
        self.writes_ids = with_ids and beam_groups.width * beam_groups.count <= _MOST_SCRATCH
        self._device, self._grid = pool.scores.device, (beam_groups.items, beam_groups.width if self.writes_ids else 1)
        searches = beam_update.Searches(
            *(
                beam_groups.width,
                beam_groups.groups,
                beam_groups.count,
                beam_groups.running,
                beam_groups.bonus,
                beam_groups.chosen,
            ),
            *(pool.scores, pool.endings, pool.status, pool.early, pool.end_ids.flatten(), pool.end_ids.shape[1]),
            pool.missing,
        )
        lists = torch.empty(
            *self._grid, 2, beam_groups.count + beam_groups.width, dtype=torch.int64, device=self._device
        )
        block = tl.constexpr(max(triton.next_power_of_2(beam_groups.width), 64))
        self._size = SMALL._replace(overlaps=profile_of(self._device).overlaps)
        self._fixed = (searches, lists, block, self._size.overlaps)
        self._bound_to: tuple[object, object] = (None, None)
        self._beam_groups, self._pool = beam_groups, pool

    @cached_property
    def _reference(self) -> reference.Updater:
        return reference.Updater(self._beam_groups, self._pool, with_ids=False)

    def __call__(
        self,
        index: int,
        group: int,
        last: bool,
        found: Candidates,
        stopped: torch.Tensor | None,
        trail: Candidates,
        divisors: torch.Tensor,
        ids: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> None:
        """If it `writes_ids`, it takes the rows so far and a tensor for the next, both dense and int64."""
        if found is not self._bound_to[0] or trail is not self._bound_to[1]:  # the divisors grow with the trail
            fixed = (beam_select.Candidates(*found), _trail(trail), divisors, *self._fixed)
            self._update = Launch(beam_update.update_beams, self._device, self._grid, *fixed, size=self._size)
            self._bound_to = (found, trail)
        try:
            self._update(index, group, int(last), stopped, ids and beam_update.Ids(*ids, ids[0].shape[1]))
        except KernelUnavailable:
            self._reference(index, group, last, found, stopped, trail, divisors)
            if ids is not None:
                tokens, parents, rows = (
                    reference.of_group(each, self._beam_groups, group)
                    for each in (trail.tokens[index, 0], trail.parents[index, 0], ids[1])
                )
                rows.copy_(reference.extend(ids[0], tokens.flatten(), parents.flatten()).view_as(rows))


def trace_back(trail: Candidates, endings: torch.Tensor, steps: int) -> torch.Tensor:
    path = torch.empty(len(endings), steps, dtype=torch.int64, device=endings.device)
    grid = (ceil_div(len(endings), 128), 1)
    try:
        Launch(beam_update.trace_back, endings.device, grid)(_trail(trail), endings, len(endings), steps, path)
    except KernelUnavailable:
        return reference.trace_back(trail, endings, steps)
    return path
