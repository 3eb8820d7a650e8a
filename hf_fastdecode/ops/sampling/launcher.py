"""A whole sampling or greedy step, which for the usual settings is three launches, and two if it is greedy."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...kernels.failures import KernelUnavailable
from ...kernels.launch import Launch, Long, Shared, null
from ...kernels.sampling import draw as kernels
from ...kernels.sampling.arguments import Rules
from ...kernels.sampling.cuts import cut_wide
from ...kernels.sampling.draw import Outputs
from ...kernels.sampling.noise import Noise
from ...kernels.sampling.sample import sample
from ...kernels.sampling.sample_wide import HEAT, sample_band, sample_wide
from ...kernels.sampling.scan import TICKETS, Summary
from ..noise.launcher import give_back, next_noise, noise_values
from ..scoring.cutting import Cutting
from ..scoring.following import row_statistics_launches
from ..scoring.launcher import Scoring
from ..scoring.packing import pack_settings
from ..state import Draw, Progress
from . import reference


class _Rest(NamedTuple):
    """A draw's leading arguments, apart from its `Step`, which would keep the logits alive."""

    noise: Noise | None
    out: Outputs
    values: Sequence[Any]
    of_step: int  # the variant of that `Step`
    variant: int  # and that of all the leading arguments


def _state(progress: Progress, scoring: Scoring) -> kernels.Progress:
    ends, no_flags = progress.end_ids, null(torch.bool, scoring.device)
    skip, finished, failed = (
        no_flags if each is None else each for each in (progress.skip, progress.finished, progress.failed)
    )
    return kernels.Progress(
        skip,
        finished,
        failed,
        progress.lengths,
        progress.limits,
        progress.logprob_sums,
        end_ids=null(torch.int64, scoring.device) if ends is None else ends.flatten(),
        end_stride=0 if ends is None or len(ends) == 1 else ends.shape[1],
        end_count=0 if ends is None else ends.shape[1],
        pads=int(progress.pad is not None),
        pad=Long(progress.pad or 0),
        records=int(scoring.keeps_history),
    )


def _with_nulls(rules: Rules, device: torch.device) -> Rules:
    """One variant of the large kernels then serves calls with and without a repetition penalty or a table."""
    tallies, settings = rules.tallies, rules.settings
    if tallies.seen is None:
        tallies = tallies._replace(seen=null(torch.int32, device, dims=2))
    if settings.table is None:
        settings = settings._replace(table=null(torch.float32, device, dims=2))
    return rules._replace(tallies=tallies, settings=settings, has_nulls=True)


class Sampler:
    def __init__(self, scoring: Scoring, draw: Draw, progress: Progress) -> None:
        self.scoring, self.draw, self._progress = scoring, draw, progress
        rows, device, rules = scoring.rows, scoring.device, scoring.rules
        if isinstance(draw.greedy, torch.Tensor):
            rules = rules._replace(settings=pack_settings(scoring.stage, draw.greedy, rows, scoring.vocab, device))
        self._random = draw.greedy is not True
        processed = draw.logprobs == "processed"
        summary = Summary(
            maxima=scoring.empty(rows, 4 * scoring.quads),
            masses=scoring.masses() if self._random or processed else None,
            raw_masses=scoring.masses() if draw.logprobs == "raw" else None,
            tickets=scoring.empty(rows, TICKETS.value, dtype=torch.int64) if self._random else None,
        )
        cutting, cut, selecting = Cutting(scoring), list[Launch](), _with_nulls(rules, device)
        if cutting.precedes_draw:
            summary, cut = cutting.bind(selecting, summary)
        self._before = [*row_statistics_launches(scoring, rules), scoring.scanner(rules, summary), *cut]
        self._draws = self._bind_draws(cutting, selecting, summary, processed)
        self._prepared: Hashable = None  # the variants of the leading arguments, for which all are loaded
        self._last: _Rest | None = None

    def _bind_draws(self, cutting: Cutting, rules: Rules, summary: Summary, processed: bool) -> list[Launch]:
        """The first finishes the rows that fit a shortlist, unless `cutting` has gone before, and the last the rest."""
        scoring, parts = self.scoring, cutting.parts(HEAT.value) if self._random else 1
        common = (rules, summary, cutting.scratch(parts))
        state, options = (*common, _state(self._progress, scoring)), (processed, self.draw.needs_a_score)
        if cutting.precedes_draw:
            return [cutting.selector(sample_band, parts, *state, None, cutting.cuts, *options)]
        notes, exact = cutting.notes if self._random else None, processed or cutting.needs_exact_cut
        first = cutting.selector(sample, 1, *state, cutting.min_keep, notes, exact, *options, sweeps=False)
        if not self._random:
            return [first]
        if not exact:
            races = scoring.empty(scoring.rows, 2 * 4 * scoring.quads)
            return [first, cutting.selector(sample_wide, parts, *state, notes, races)]
        cut = cutting.selector(cut_wide, 1, *common, None, cutting.min_keep, notes, cutting.cuts)
        return [first, cut, cutting.selector(sample_band, parts, *state, notes, cutting.cuts, *options)]

    def _leading(self, current: Any, noise: Any, tokens: torch.Tensor, logprobs: torch.Tensor | None) -> Shared:
        """Where the lengths are on the device, often only `current` differs from the last draw's."""
        last = self._last
        is_same = last and last.noise is noise and last.out.tokens is tokens and last.out.logprobs is logprobs
        if last and is_same and last.of_step == current.variant:
            return Shared(kernels.Now(current, noise, last.out), last.variant, (*current.values, *last.values))
        out = Outputs(tokens, Long(tokens.stride(0)), logprobs, None if logprobs is None else Long(logprobs.stride(0)))
        leading = Shared(kernels.Now(current, noise, out))
        if self.scoring.lengths is not None:
            self._last = _Rest(noise, out, leading.values[len(current.values) :], current.variant, leading.variant)
        return leading

    def _draw(self, current: Shared, leading: Shared) -> None:
        """Once the first kernel has finished some rows, the references can no longer take over."""
        calls = [(each, current if each.kernel is cut_wide else leading) for each in self._draws]
        if leading.variant != self._prepared:
            for launch, args in calls:
                launch.request(args)
            for launch, args in calls[1:]:
                launch.prepare(args)
            self._prepared = leading.variant
        for launch, args in calls:
            launch(args)

    def __call__(
        self, logits: torch.Tensor, ids: torch.Tensor, step: int, tokens: torch.Tensor, logprobs: torch.Tensor | None
    ) -> None:
        scoring, noise = self.scoring, None
        where = (self.draw, step, scoring.rows, scoring.vocab, scoring.device)
        try:
            current = scoring.begin(logits, ids)
            for launch in self._before[1:] if self._prepared is None else ():  # so that they compile side by side
                launch.request(current)
            for launch in self._before:
                launch(current)
            noise = next_noise(*where) if self._random else None
            self._draw(current, self._leading(current, noise, tokens, logprobs))
            scoring.recorded += 1  # by the kernel
        except KernelUnavailable:
            scoring.forget()  # its history will lack this token
            # The noise is claimed once, and in the kernels' way, since other steps of the call may run on them.
            values = noise_values(noise or next_noise(*where), *where) if self._random else None
            reference.Sampler(scoring.reference, self.draw, self._progress)(logits, ids, step, tokens, logprobs, values)

    def give_back(self, steps: int) -> None:
        give_back(self.draw, steps, self.scoring.vocab, self.scoring.device)
