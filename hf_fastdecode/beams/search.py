"""A beam search for a user's own loop."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..ops import backend, checks
from ..ops.penalties import no_ids
from ..ops.stage import NOTHING
from .state import SearchState, Stop, is_done


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A finished sequence, without its prompt."""

    tokens: torch.Tensor
    logprobs: torch.Tensor  # of each token, under the scores passed to `step`
    sum_logprob: float  # after any `diversity_penalty`
    score: float  # `sum_logprob` over the length divisor
    finish_reason: Literal["eos", "length", "stop"]


class BeamSearch:
    """One beam search per item of a batch, from `FusedBeamScorer.start`. Item `i` owns `num_beams` consecutive rows."""

    def __init__(self, state: SearchState) -> None:
        self._state = state
        self._selectors: dict[bool, Any] = {}

    def __reduce__(self) -> tuple[type, tuple[SearchState]]:
        """A copy binds its own launches."""
        return type(self), (self._state,)

    @torch.no_grad()
    def step(
        self, logits: torch.Tensor, *, log_softmax: bool = True, stop: Stop | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Chooses the next beams, without waiting for the device.

        Args:
            logits: (items * num_beams, vocabulary). In the first step an item's rows should all be the same.
            log_softmax: False if these are log-probs already, for example after processors.
            stop: given candidates' tokens and parent rows, returns which of them end a hypothesis.

        Returns:
            `tokens` and `parents`: row `r` now continues row `parents[r]` with `tokens[r]`.
        """
        state = self._state
        checks.check_logits("logits", logits)
        normalise = checks.flag("log_softmax", log_softmax)
        if len(logits) != state.rows:
            raise ValueError(f"`logits` must have {state.rows} rows, one per beam, but has {len(logits)}.")
        if state.steps == state.limits.steps:
            raise RuntimeError(f"The search has already taken its `max_new_tokens`, {state.steps}.")
        if not state.steps:
            ends = state.limits.end_ids
            checks.check_ids("eos_token_id", ends[ends != -1].tolist(), logits.shape[1])
            self._selectors.clear()
            state.allocate(logits.shape[1], logits.device, backend.choose(logits.device))
        if (logits.shape[1], logits.device) != (state.vocab, state.device):
            raise ValueError(
                f"`logits` must have {state.vocab} columns and be on {state.device}, as in the first step."
            )
        if normalise not in self._selectors:
            ops = state.backend.ops
            scoring = ops.Scoring(NOTHING, state.rows, state.vocab, state.device)
            self._selectors[normalise] = ops.Selector(
                scoring, state.beam_groups, log_softmax=normalise, processed=False
            )
        select = self._selectors[normalise]
        select.begin(logits, no_ids(state.rows, state.device))
        state.advance(select, stop)
        tokens, parents = torch.stack([state.tokens, state.parents])  # a copy of both in one launch
        return tokens, parents

    @property
    def done(self) -> bool:
        """Whether further steps would change nothing. Reading it waits for the device."""
        return self._state.steps > 0 and is_done(self._state.status.tolist())

    def hypotheses(self) -> list[list[Hypothesis]]:
        """Each item's finished hypotheses so far, best first and at most `num_beams`, with tensors on the CPU."""
        state = self._state
        found: list[list[Hypothesis]] = [[] for _ in range(state.items)]
        if not state.steps:
            return found
        traced = state.trace(state.settings.beams)
        tokens, _, totals, logprobs = (record.cpu() for record in traced.steps)
        ends = state.limits.end_ids.expand(state.items, -1).tolist()
        for row, (length, score) in enumerate(zip(traced.real.sum(1).tolist(), traced.scores.tolist(), strict=True)):
            item = row // state.settings.beams
            if length:
                reason: Any = "length" if length == state.limits.steps else "stop"
                reason = "eos" if int(tokens[row, length - 1]) in ends[item] else reason
                total = float(totals[row, length - 1])
                found[item].append(Hypothesis(tokens[row, :length], logprobs[row, :length], total, score, reason))
        return found
