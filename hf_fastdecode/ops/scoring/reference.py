"""Applies a stage with PyTorch ops. It keeps no history of its own: every call works from the ids."""

import math
from typing import Any

import numpy as np
import torch

from ..counts.reference import count_ids
from ..devices import id_tensor, to_device, upload
from ..noise.reference import coins
from ..stage import FILTERS, Value
from . import BaseScoring, filters, histories, last_ids, unpack_plane

_NUMBERS = ("dry_base", "dry_allowed_length", "xtc_threshold")


class Scoring(BaseScoring):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._of_row = None if self.slots is None else self.slots.clamp(min=0)
        stage = self.stage
        named = {name: getattr(stage, name) for name in (*stage.steps, *stage.columns, *_NUMBERS)}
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

    def _endings(self, ids: torch.Tensor, count: int) -> torch.Tensor:
        """At least each row's last `count` ids, aligned on the right."""
        return ids if self.lengths is None else last_ids(ids, self.lengths[:, None], count)[:, 0]

    def _since(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        """How many ids each row has from a setting's position on, as a column."""
        lengths = ids.new_full((self.rows,), ids.shape[1]) if self.lengths is None else self.lengths
        return (lengths[:, None] - self._values[name]).long()

    def _hold(self, scores: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        if self.largest is None:
            return scores
        return torch.where(before.isfinite(), scores.clamp(-self.largest, self.largest), scores)

    def _add_bias(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        assert self.bias is not None
        if self.bias.phrases.groups:
            self.bias.follow(self._endings(ids, self.bias.phrases.longest).long())
        values = self.bias.values
        if self._of_row is not None and len(values) > 1:
            values = values[self._of_row // self.bias.share]
        scores.view(len(values), -1, self.vocab).add_(values[:, None])

    def _penalise_repeats(
        self, scores: torch.Tensor, ids: torch.Tensor | None, penalty: Value, hit: torch.Tensor | bool
    ) -> None:
        """Without `ids`, it reads the history."""

        def penalised(values: torch.Tensor, hit: torch.Tensor) -> torch.Tensor:
            return self._hold(torch.where(values < 0, values * penalty, values / penalty), values).where(hit, values)

        if ids is None:
            scores.copy_(penalised(scores, self._by_row(self.history.seen)))
            return
        hit = hit & (ids >= 0) & (ids < self.vocab)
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
            counts = count_ids(ids, counted, self.vocab)
        scores -= counts.to(scores.dtype) * self._values.get("frequency_penalty", 0.0)
        scores -= (counts > 0).to(scores.dtype) * self._values.get("presence_penalty", 0.0)

    def _penalise_dry(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        stops = (ids >= self.vocab) | torch.isin(ids, self._ids(self.stage.dry_sequence_breakers))
        if (padding := self.stage.dry_padding) is not None:
            stops[:, : padding.shape[1]] |= padding.to(ids.device)
        numbers = (self._values[name] for name in ("dry_multiplier", "dry_base", "dry_allowed_length"))
        scores -= histories.repeat_costs(self._endings(ids.masked_fill(stops, -1), ids.shape[1]), self.vocab, *numbers)

    def _penalise(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        stage = self.stage
        spared = scores[:, self._ids(stage.penalty_exempt_ids)] if stage.penalty_exempt_ids else None
        if (penalty := stage.encoder_repetition_penalty) is not None and stage.encoder_ids is not None:
            self._penalise_repeats(scores, self.for_rows(stage.encoder_ids), penalty, True)
        if stage.repetition_penalty is not None:
            hit = self.history is not None or self._from("prompt_ignore_length", ids)
            self._penalise_repeats(
                scores, ids if self.history is None else None, self._values["repetition_penalty"], hit
            )
        if stage.counts:
            self._penalise_counts(scores, ids)
        if stage.dry_multiplier is not None:
            self._penalise_dry(scores, ids)
        if spared is not None:
            scores[:, self._ids(stage.penalty_exempt_ids)] = spared

    def _ban_ngrams(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        stage, ids = self.stage, self._endings(ids, ids.shape[1])
        tables = [] if stage.encoder_ngrams is None else [self.for_rows(stage.encoder_ngrams)]
        if (size := stage.no_repeat_ngram_size) and size <= ids.shape[1]:
            tables.append(ids.unfold(1, size, 1))
        for grams in tables:
            if grams.shape[2] - 1 <= ids.shape[1]:
                scores.masked_fill_(histories.repeating_ngrams(ids, grams, self.vocab), -math.inf)

    def _constrain(self, scores: torch.Tensor, ids: torch.Tensor, edges: torch.Tensor) -> None:
        starts = ids.shape[1] - self._since("trie_from", ids)
        mask = histories.trie_mask(self._endings(ids, ids.shape[1]), starts, edges, self.vocab).to(scores.dtype)
        scores += mask
        if together := self.rescued_together:
            stuck = (scores == -math.inf).view(-1, together * self.vocab).all(1).repeat_interleave(together)
            scores.copy_(mask.where(stuck[:, None], scores))

    def _ban(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        stage, length = self.stage, ids.shape[1] if self.lengths is None else self.lengths
        if stage.no_repeat_ngram_size or stage.encoder_ngrams is not None:
            self._ban_ngrams(scores, ids)
        if stage.min_length is not None:
            column = length if isinstance(length, int) else length[:, None]
            ends, short = self._ids(stage.eos_token_id), column < self._values["min_length"]
            if isinstance(short, torch.Tensor):
                scores[:, ends] = scores[:, ends].masked_fill(short, -math.inf)
            elif short:
                scores.index_fill_(1, ends, -math.inf)
        if stage.trie is not None:
            self._constrain(scores, ids, stage.trie.trie._table(self.device))
        if stage.grammar is not None:
            allowed = unpack_plane(stage.grammar(ids, -(-self.vocab // 32)).to(self.device), self.vocab)
            scores += torch.where(allowed, 0.0, -math.inf)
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

    def _apply_late(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        """The steps between the forced tokens and the temperature."""
        stage = self.stage
        if stage.remove_invalid:
            scores.nan_to_num_()
        if (decay := stage.length_decay) is not None:
            ends, past = self._ids(decay.ids), self._since("decay_from", ids).clamp(min=0)
            growth = to_device(decay.factor ** past.cpu().double() - 1, self.device, scores.dtype)
            before = scores[:, ends]
            grows = (past > 0) & (before.isfinite() | (not decay.spares_infinity))
            scores[:, ends] = (before + before.abs() * growth).where(grows, before)
        if (rules := stage.timestamps) is not None:
            starts = ids.shape[1] - self._since("times_from", ids)
            banned = histories.out_of_time(self._endings(ids, ids.shape[1]), starts, rules, self.vocab)
            scores.masked_fill_(banned, -math.inf)
            if rules.weighs:
                text, times = scores.log_softmax(1).tensor_split([rules.first_time], 1)
                scores[:, : rules.first_time].masked_fill_((times.logsumexp(1) > text.amax(1))[:, None], -math.inf)
        if stage.top_n_sigma is not None:
            scores.masked_fill_(filters.under_sigmas(scores, self._values["top_n_sigma"]), -math.inf)

    def _dropped_by(self, step: str, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        values, keep = self._values, self.stage.min_tokens_to_keep
        match step:
            case "top_k":
                return filters.outside_top_k(scores, values[step])
            case "top_p":
                return filters.outside_nucleus(scores, values["spare"], keep)
            case "min_p":
                return filters.below_min_p(scores, values[step], keep)
            case "typical_p":
                return filters.atypical(scores, values[step], keep)
            case "xtc_probability":
                self.seed_coins(ids)
                tossed = coins(self.coin_seeds, self._since("coins_from", ids))
                return filters.top_choices(scores, values["xtc_threshold"]) & (tossed <= values[step])
        return filters.under_cutoff(scores, values[step], keep, by_entropy=step == "eta_cutoff")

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
        self._penalise(scores, ids)
        self._ban(scores, ids)
        self._apply_late(scores, ids)
        if self.largest is not None:
            scores.copy_(self._hold(scores / self._values.get("temperature", 1.0), scores))
        elif stage.temperature is not None:
            scores /= self._values["temperature"]
        for step in filter(FILTERS.__contains__, stage.steps):
            scores.masked_fill_(self._dropped_by(step, scores, ids), stage.filter_value)
        return scores.copy_(scores.log_softmax(-1)) if stage.renormalise else scores

    def scores(self, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Float32 scores. With nothing to apply, they may be the caller's own tensor."""
        scores = self.unscaled(logits)
        if not self.stage.steps:
            return scores
        imported = logits.dtype == torch.float32 and not self.from_probabilities
        return self.apply_(
            scores.clone(memory_format=torch.contiguous_format) if imported else scores.contiguous(), ids
        )

    def write(self, logits: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        scores = self.scores(logits, ids)
        if out.shape[1] > self.vocab:
            scores = torch.nn.functional.pad(scores, (0, out.shape[1] - self.vocab), value=-math.inf)
        if self.slots is not None:
            scores = torch.where(self.slots[:, None] < 0, logits, scores)
        return out.copy_(scores)
