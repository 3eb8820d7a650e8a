"""Applies a stage with PyTorch ops. It keeps no history of its own: every call works from the ids."""

import math
from typing import Any

import numpy as np
import torch

from ..counts.reference import tally
from ..devices import id_tensor, to_device, upload
from ..stage import Value
from . import BaseScoring
from .filters import below_min_p, outside_nucleus, outside_top_k


class Scoring(BaseScoring):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._of_row = None if self.slots is None else self.slots.clamp(min=0)
        stage = self.stage
        named = {name: getattr(stage, name) for name in (*stage.steps, "prompt_ignore_length", "count_from")}
        if stage.top_p is not None:
            named["spare"] = 1 - stage.top_p
        self._values = {name: self._column(value) for name, value in named.items() if isinstance(value, Value | int)}
        self._id_tensors: dict[tuple[int, ...], torch.Tensor] = {}

    def _by_row(self, table: torch.Tensor) -> torch.Tensor:
        return table if self._of_row is None else table[self._of_row]

    def _column(self, value: Value) -> Value:
        if not isinstance(value, torch.Tensor):
            return value
        return self._by_row(to_device(value, self.device, torch.float32))[:, None]

    def _ids(self, ids: tuple[int, ...]) -> torch.Tensor:
        if ids not in self._id_tensors:
            self._id_tensors[ids] = id_tensor(sorted(set(self.known(ids))), self.device)
        return self._id_tensors[ids]

    def _from(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        """Marks the places of `ids` from a setting's position on."""
        return (torch.arange(ids.shape[1], device=ids.device) >= self._values[name]).expand(ids.shape)

    def _hold(self, scores: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        if self.largest is None:
            return scores
        return torch.where(before.isfinite(), scores.clamp(-self.largest, self.largest), scores)

    def _add_bias(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        assert self.bias is not None
        self.follow_phrases(ids)
        values = self.bias.values
        if self._of_row is not None and len(values) > 1:
            values = values[self._of_row // self.bias.share]
        scores.view(len(values), -1, self.vocab).add_(values[:, None])

    def _penalise_repeats(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        penalty = self._values["repetition_penalty"]

        def penalised(values: torch.Tensor, hit: torch.Tensor) -> torch.Tensor:
            return self._hold(torch.where(values < 0, values * penalty, values / penalty), values).where(hit, values)

        if self.history is not None:
            scores.copy_(penalised(scores, self._by_row(self.history.seen)))
            return
        hit = self._from("prompt_ignore_length", ids) & (ids >= 0) & (ids < self.vocab)
        # Places that do not count are pointed at id 0, and write there what its own places would.
        hit_zero = (hit & (ids == 0)).any(1, keepdim=True)
        ids = ids.where(hit, 0)
        scores.scatter_(1, ids, penalised(scores.gather(1, ids), hit | hit_zero))

    def _penalise_counts(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        if self.history is not None:
            counts = self._by_row(self.history.counts)
        else:
            counted = self._from("count_from", ids).clone()
            if self.stage.uncounted is not None:
                counted[:, : self.stage.uncounted.shape[1]] &= ~self.stage.uncounted.to(ids.device)
            counts = tally(ids, counted, self.vocab)
        scores -= counts.to(scores.dtype) * self._values.get("frequency_penalty", 0.0)
        scores -= (counts > 0).to(scores.dtype) * self._values.get("presence_penalty", 0.0)

    def _ban_ngrams(self, scores: torch.Tensor, ids: torch.Tensor, size: int) -> None:
        windows = ids.shape[1] - size + 1
        if windows > 0:
            same = (ids.unfold(1, size, 1)[..., :-1] == ids[:, None, windows:]).all(-1)
            scores.masked_fill_(tally(ids[:, size - 1 :], same, self.vocab) > 0, -math.inf)

    def _ban(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        stage, length = self.stage, ids.shape[1] if self.lengths is None else self.lengths
        if stage.no_repeat_ngram_size:
            self._ban_ngrams(scores, self.endings(ids, ids.shape[1]), stage.no_repeat_ngram_size)
        if stage.min_length is not None:
            column = length if isinstance(length, int) else length[:, None]
            ends, short = self._ids(stage.eos_token_id), column < self._values["min_length"]
            if isinstance(short, torch.Tensor):
                scores[:, ends] = scores[:, ends].masked_fill(short, -math.inf)
            elif short:
                scores.index_fill_(1, ends, -math.inf)
        phases = self.phase_at(length)
        phases = phases.cpu().numpy() if isinstance(phases, torch.Tensor) else phases
        if not isinstance(phases, np.ndarray):
            self._force_and_suppress(scores, phases)
            return
        for phase in np.unique(phases).tolist():
            rows = upload(np.flatnonzero(phases == phase), self.device)
            scores[rows] = self._force_and_suppress(scores[rows], phase)

    def _force_and_suppress(self, scores: torch.Tensor, phase: int) -> torch.Tensor:
        if (forced := self.forced_in(phase)) is not None:
            scores.fill_(-math.inf).index_fill_(1, self._ids(forced), 0.0)
        if suppressed := self.suppressed_in(phase):
            scores.index_fill_(1, self._ids(suppressed), -math.inf)
        return scores

    def _filter(self, scores: torch.Tensor) -> None:
        stage, values = self.stage, self._values
        if stage.top_k is not None:
            scores.masked_fill_(outside_top_k(scores, values["top_k"]), stage.filter_value)
        if stage.top_p is not None:
            scores.masked_fill_(outside_nucleus(scores, values["spare"], stage.min_tokens_to_keep), stage.filter_value)
        if stage.min_p is not None:
            scores.masked_fill_(below_min_p(scores, values["min_p"], stage.min_tokens_to_keep), stage.filter_value)

    def unscaled(self, logits: torch.Tensor) -> torch.Tensor:
        """The input as float32 logits, which may be the caller's own tensor."""
        logits = logits[:, : self.vocab].float()
        return logits.log() if self.from_probabilities else logits

    def apply_(self, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Applies the stage in place to contiguous scores."""
        stage = self.stage
        if not stage.steps or not self.rows:
            return scores
        if self.bias is not None:
            self._add_bias(scores, ids)
        if self.history is None and ids.shape[1]:
            ids = self.held(self._by_row(ids).long())
        elif self.history is None:
            ids = ids.new_empty(self.rows, 0, dtype=torch.int64)
        if stage.repetition_penalty is not None:
            self._penalise_repeats(scores, ids)
        if stage.counts:
            self._penalise_counts(scores, ids)
        self._ban(scores, ids)
        if self.largest is not None:
            scores.copy_(self._hold(scores / self._values.get("temperature", 1.0), scores))
        elif stage.temperature is not None:
            scores /= self._values["temperature"]
        self._filter(scores)
        return scores

    def scores(self, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Float32 scores. With nothing to apply, they may be the caller's own tensor."""
        scores = self.unscaled(logits)
        if not self.stage.steps:
            return scores
        borrowed = logits.dtype == torch.float32 and not self.from_probabilities
        return self.apply_(
            scores.clone(memory_format=torch.contiguous_format) if borrowed else scores.contiguous(), ids
        )

    def write(self, logits: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        scores = self.scores(logits, ids)
        if out.shape[1] > self.vocab:
            scores = torch.nn.functional.pad(scores, (0, out.shape[1] - self.vocab), value=-math.inf)
        if self.slots is not None:
            scores = torch.where(self.slots[:, None] < 0, logits, scores)
        return out.copy_(scores)
