"""A whole sampling or greedy step in two launches."""

import torch

from ...kernels import sample as kernels
from ...kernels.launch import Launch, Long
from ...kernels.scan import Summary
from ...kernels.selection import SHORTLIST
from ..devices import multiprocessors
from ..state import Draw, Progress
from .noise import next_noise
from .scoring import SELECTING, Scoring
from .settings import pack_settings


def _count_parts(scoring: Scoring) -> int:
    """Programs per row. They help only where many tokens survive, and only while the chip has room."""
    top_k = scoring.stage.top_k
    if top_k is not None and not (isinstance(top_k, torch.Tensor) and top_k.is_cuda):
        values = top_k.tolist() if isinstance(top_k, torch.Tensor) else [top_k]
        if all(0 < k <= SHORTLIST.value // 4 for k in values):
            return 1
    room = multiprocessors(scoring.device) // max(scoring.rows, 1)
    return max(min(room, 4 * scoring.quads // kernels.HEAT.value), 1)


class Sampler:
    def __init__(self, scoring: Scoring, draw: Draw, progress: Progress) -> None:
        self.scoring, self.draw = scoring, draw
        rows, device, rules = scoring.rows, scoring.device, scoring.rules
        if isinstance(draw.greedy, torch.Tensor):
            rules = rules._replace(settings=pack_settings(scoring.stage, draw.greedy, rows, scoring.vocab, device))
        self._random = draw.greedy is not True
        processed = draw.logprobs == "processed"
        parts = _count_parts(scoring) if self._random else 1
        summary = Summary(
            maxima=scoring.empty(rows, 4 * scoring.quads),
            masses=scoring.masses() if self._random or processed else None,
            raw_masses=scoring.masses() if draw.logprobs == "raw" else None,
            tickets=scoring.empty(rows, 2, dtype=torch.int64) if self._random else None,
        )
        ends = progress.end_ids
        state = kernels.Progress(
            progress.skip,
            progress.finished,
            progress.failed,
            progress.lengths,
            progress.logprob_sums,
            end_ids=None if ends is None else ends.flatten(),
            end_stride=0 if ends is None or len(ends) == 1 else ends.shape[1],
            end_count=0 if ends is None else ends.shape[1],
            pad=None if progress.pad is None else Long(progress.pad),
        )
        races = scoring.empty(rows, 2 * 4 * scoring.quads) if self._random else None
        fixed = (rules, summary, scoring.scratch(rows * parts), races, state, scoring.min_keep, self._random, processed)
        self._scan = scoring.scanner(rules, summary)
        self._sample = Launch(kernels.sample, device, (rows, parts), *fixed, scoring.keeps_history, size=SELECTING)

    def __call__(
        self, logits: torch.Tensor, ids: torch.Tensor, step: int, tokens: torch.Tensor, logprobs: torch.Tensor | None
    ) -> None:
        scoring = self.scoring
        current = scoring.begin(logits, ids)
        self._scan(current)
        noise = next_noise(self.draw, step, scoring.rows, scoring.vocab, scoring.device) if self._random else None
        logprobs_stride = None if logprobs is None else Long(logprobs.stride(0))
        self._sample(current, noise, kernels.Outputs(tokens, Long(tokens.stride(0)), logprobs, logprobs_stride))
        scoring.recorded += 1  # by the kernel
