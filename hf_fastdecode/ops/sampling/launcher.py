"""A whole sampling or greedy step, which for the usual settings is two launches."""

import torch

from ...kernels.failures import KernelUnavailable
from ...kernels.launch import Long
from ...kernels.sampling import sample as kernels
from ...kernels.sampling.scan import Summary
from ..noise.launcher import give_back, next_noise, noise_values
from ..scoring.cutting import Cutting
from ..scoring.following import row_statistics_launches
from ..scoring.launcher import Scoring
from ..scoring.packing import pack_settings
from ..state import Draw, Progress
from . import reference


class Sampler:
    def __init__(self, scoring: Scoring, draw: Draw, progress: Progress) -> None:
        self.scoring, self.draw, self._progress = scoring, draw, progress
        rows, device, rules = scoring.rows, scoring.device, scoring.rules
        if isinstance(draw.greedy, torch.Tensor):
            rules = rules._replace(settings=pack_settings(scoring.stage, draw.greedy, rows, scoring.vocab, device))
        self._random = draw.greedy is not True
        processed = draw.logprobs == "processed"
        cutting, cut, cuts = Cutting(scoring), [], None
        parts = cutting.parts(kernels.HEAT.value) if self._random else 1
        summary = Summary(
            maxima=scoring.empty(rows, 4 * scoring.quads),
            masses=scoring.masses() if self._random or processed else None,
            raw_masses=scoring.masses() if draw.logprobs == "raw" else None,
            tickets=scoring.empty(rows, 4, dtype=torch.int64) if self._random else None,
        )
        if cutting.precedes_draw:
            summary, launch, cuts = cutting.bind(rules, summary)
            cut = [launch]
        ends = progress.end_ids
        state = kernels.Progress(
            progress.skip,
            progress.finished,
            progress.failed,
            progress.lengths,
            progress.limits,
            progress.logprob_sums,
            end_ids=None if ends is None else ends.flatten(),
            end_stride=0 if ends is None or len(ends) == 1 else ends.shape[1],
            end_count=0 if ends is None else ends.shape[1],
            pad=None if progress.pad is None else Long(progress.pad),
        )
        races = scoring.empty(rows, 2 * 4 * scoring.quads) if self._random else None
        fixed = (rules, summary, cutting.scratch(parts), races, state, cutting.min_keep, cuts, self._random, processed)
        self._before = [*row_statistics_launches(scoring, rules), scoring.scanner(rules, summary), *cut]
        self._sample = cutting.selector(kernels.sample, parts, *fixed, scoring.keeps_history, filters=self._random)

    def __call__(
        self, logits: torch.Tensor, ids: torch.Tensor, step: int, tokens: torch.Tensor, logprobs: torch.Tensor | None
    ) -> None:
        scoring, noise = self.scoring, None
        where = (self.draw, step, scoring.rows, scoring.vocab, scoring.device)
        try:
            current = scoring.begin(logits, ids)
            for launch in self._before:
                launch(current)
            noise = next_noise(*where) if self._random else None
            logprobs_stride = None if logprobs is None else Long(logprobs.stride(0))
            self._sample(current, noise, kernels.Outputs(tokens, Long(tokens.stride(0)), logprobs, logprobs_stride))
            scoring.recorded += 1  # by the kernel
        except KernelUnavailable:
            scoring.forget()  # its history will lack this token
            # The noise is claimed once, and in the kernels' way, since other steps of the call may run on them.
            values = noise_values(noise or next_noise(*where), *where) if self._random else None
            reference.Sampler(scoring.reference, self.draw, self._progress)(logits, ids, step, tokens, logprobs, values)

    def give_back(self, steps: int) -> None:
        give_back(self.draw, steps, self.scoring.vocab, self.scoring.device)
