"""Lays the best hypotheses of a call's searches out as stock returns them."""

import numpy as np
import torch

from ..ops.devices import upload
from .request import Result
from .search_step import SearchStep
from .top_logprobs import Top

_NO_BEAM = -1


class Hypotheses:
    """Each prompt's best `count`, filled up with `fill`."""

    def __init__(self, count: int, fill: int) -> None:
        self._count, self._fill = count, fill
        self._places: list[np.ndarray] = []  # in the output, for each batch of searches
        self._parts: list[list[torch.Tensor]] = []  # sequences, log-probs, beam indices, and any top log-probs
        self._scores: list[torch.Tensor] = []

    @property
    def has_any(self) -> bool:
        return bool(self._parts)

    def add(self, step: SearchStep, prompts: torch.Tensor, rows: np.ndarray) -> None:
        """For searches that have ended on these rows of the call. They replace any earlier attempt."""
        search, beams, device = step.search, step.search.settings.beams, prompts.device
        steps, real, scores = search.trace(self._count)
        # A hypothesis continues the prompt of the row that its first token came from.
        origins = torch.arange(search.items, device=device).repeat_interleave(self._count) * beams
        if real.shape[1]:
            origins = steps.parents[:, 0].where(real[:, 0], origins)
        sequences = torch.cat([prompts[origins], steps.tokens.where(real, self._fill)], 1)
        parents = steps.parents.where(real, _NO_BEAM)
        for edit in step.edits:
            if edit.step < real.shape[1]:
                edit.apply(sequences, parents[:, edit.step], steps.tokens[:, edit.step])
        indices = upload(np.append(rows, _NO_BEAM), device)[parents].int()
        self._places.append((rows[::beams, None] // beams * self._count + np.arange(self._count)).ravel())
        self._parts.append([sequences, steps.logprobs.where(real, 0.0), indices])
        if step.tops:
            places = torch.arange(real.shape[1], device=device), parents.clamp(min=0)
            top = Top(*(torch.stack(each)[places] for each in zip(*step.tops, strict=True)))
            self._parts[-1] += top.blanked(~real, self._fill)
        self._scores.append(scores.to(step.dtype))
        self._with_logprobs = bool(step.draw.logprobs)

    def _merged(self) -> list[torch.Tensor]:
        places, device = np.concatenate(self._places), self._scores[0].device
        latest = upload(len(places) - 1 - np.unique(places[::-1], return_index=True)[1], device)
        merged = []
        for parts, fill in zip(zip(*self._parts, strict=True), (self._fill, 0, _NO_BEAM, self._fill, 0), strict=False):
            width, before = max(each.shape[1] for each in parts), (0,) * (2 * parts[0].ndim - 3)
            padded = [torch.nn.functional.pad(each, (*before, width - each.shape[1]), value=fill) for each in parts]
            merged.append(torch.cat(padded)[latest])
        unused = int((merged[2] == _NO_BEAM).all(0).sum())  # which only a replaced attempt had reached
        return [*(each[:, : each.shape[1] - unused].contiguous() for each in merged), torch.cat(self._scores)[latest]]

    def result(self) -> Result:
        is_one_batch = len(self._parts) == 1
        sequences, logprobs, indices, *top, scores = (
            [*self._parts[0], *self._scores] if is_one_batch else self._merged()
        )
        fields: dict[str, torch.Tensor | None] = {"sequences_scores": scores, "beam_indices": indices}
        return Result(sequences, logprobs if self._with_logprobs else None, fields, Top(*top) if top else None)
