"""A sampling or greedy step with PyTorch ops."""

import torch

from ..devices import to_device
from ..noise.reference import give_back, placed_noise, seeded_race
from ..scoring.reference import Scoring
from ..state import Draw, Progress


def draw_tokens(
    scores: torch.Tensor, draw: Draw, step: int, count: int, noise: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws `count` distinct columns a row. Also returns which rows could not be sampled, without synchronising.

    `noise` is for a draw of one column whose numbers have already been taken from the generator.
    """
    probs = scores.softmax(-1)
    failed = probs[:, 0].isnan()  # a NaN or an infinite maximum spoils the whole row
    if probs.device.type != "cpu" or failed.any():
        probs.masked_fill_(failed[:, None], 1.0)
    if noise is None and draw.seeds is None and draw.placement is not None:
        noise = placed_noise(draw.placement, draw.generator, step, probs.shape[1], probs.device)
    if noise is not None:
        return (probs / noise).argmax(-1, keepdim=True), failed
    if draw.seeds is None:
        return torch.multinomial(probs, count, generator=draw.generator), failed
    steps = torch.full_like(failed, step, dtype=torch.int64)
    results = seeded_race(probs, draw.seeds, steps if draw.steps is None else steps + draw.steps)
    return results.argmax(-1, keepdim=True) if count == 1 else results.topk(count).indices, failed


class Sampler:
    def __init__(self, scoring: Scoring, draw: Draw, progress: Progress) -> None:
        self.scoring, self.draw, self.progress = scoring, draw, progress
        if isinstance(draw.greedy, torch.Tensor):
            self._greedy = to_device(draw.greedy, scoring.device, torch.bool)

    def _best(self, scores: torch.Tensor) -> torch.Tensor:
        best = scores.argmax(-1)
        return best.where(scores.amax(-1) > -torch.inf, -1) if self.draw.needs_a_score else best

    def _choose(self, scores: torch.Tensor, step: int, noise: torch.Tensor | None) -> torch.Tensor:
        if self.draw.greedy is True:
            return self._best(scores)
        drawn, failed = draw_tokens(scores, self.draw, step, 1, noise)
        chosen = drawn[:, 0].masked_fill(failed, -1)
        return chosen if self.draw.greedy is False else torch.where(self._greedy, self._best(scores), chosen)

    def __call__(
        self,
        logits: torch.Tensor,
        ids: torch.Tensor,
        step: int,
        tokens: torch.Tensor,
        logprobs: torch.Tensor | None,
        noise: torch.Tensor | None = None,
    ) -> None:
        if (lengths := self.scoring.lengths) is None:
            return self._draw(logits, ids, step, tokens, logprobs, noise)
        progress, columns = self.progress, lengths[:, None].clone()
        wholes = [each.as_strided(ids.shape, (each.stride(0), 1)) for each in (tokens, logprobs) if each is not None]
        new = [each.gather(1, columns)[:, 0] for each in wholes]
        drafts, idle = new[0].clone(), self._idle(logits)
        self._draw(logits, ids, step, new[0], None if logprobs is None else new[1], noise)
        for whole, each in zip(wholes, new, strict=True):
            whole.scatter_(1, columns, each[:, None])
        if progress.limits is not None and progress.skip is not None:
            progress.skip.logical_or_(~idle & ((new[0] != drafts) | (new[0] < 0) | (lengths >= progress.limits)))

    def give_back(self, steps: int) -> None:
        give_back(self.draw.placement, self.draw.generator, steps, self.scoring.vocab, self.scoring.device)

    def _idle(self, logits: torch.Tensor) -> torch.Tensor:
        idle = logits.new_zeros(len(logits), dtype=torch.bool)
        for flags in (self.progress.skip, self.progress.finished):
            idle = idle if flags is None else idle | flags
        return idle

    def _draw(
        self,
        logits: torch.Tensor,
        ids: torch.Tensor,
        step: int,
        tokens: torch.Tensor,
        logprobs: torch.Tensor | None,
        noise: torch.Tensor | None,
    ) -> None:
        progress = self.progress
        scores = self.scoring.scores(logits, ids)
        chosen, idle = self._choose(scores, step, noise), self._idle(logits)
        tokens.copy_(torch.where(idle, tokens if progress.pad is None else progress.pad, chosen))
        moved = (chosen >= 0) & ~idle
        if logprobs is not None:
            source = scores if self.draw.logprobs == "processed" else self.scoring.unscaled(logits)
            picked = source.log_softmax(-1).gather(1, chosen.clamp(min=0)[:, None])[:, 0]
            logprobs.copy_(picked.masked_fill(chosen < 0, torch.nan).masked_fill(idle, 0.0))
            if progress.logprob_sums is not None:
                progress.logprob_sums.add_(picked.where(moved, 0.0))
        if progress.failed is not None and (self.draw.greedy is not True or self.draw.needs_a_score):
            progress.failed.logical_or_(~moved & ~idle)
        if progress.lengths is not None:
            progress.lengths.add_(moved)
        if progress.finished is not None and progress.end_ids is not None:
            progress.finished.logical_or_(moved & (chosen[:, None] == progress.end_ids).any(-1))
