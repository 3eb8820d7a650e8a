"""The state of a running beam search."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from ..ops import checks
from ..ops.beams import backend_for_search
from ..ops.devices import per_row, to_device
from ..ops.penalties import no_ids, row_flags
from ..ops.stage import NOTHING
from ..ops.state import DEAD, Candidates, Contest, Pool
from .settings import SearchSettings

Stop = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_FIRST_CAPACITY = 256  # steps; doubled as needed, so that a limit that is never reached costs nothing


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A finished sequence, without its prompt."""

    tokens: torch.Tensor
    logprobs: torch.Tensor  # of each token, under the scores passed to `step`
    sum_logprob: float  # after any `diversity_penalty`
    score: float  # `sum_logprob` over the length divisor
    finish_reason: Literal["eos", "length", "stop"]


class Limits(NamedTuple):
    steps: int  # at which every candidate stops
    horizon: int  # the length at which early_stopping="never" rates a running beam
    end_ids: torch.Tensor  # (1 or items, ids), on the host
    end_count: int  # ends per beam that the candidates must leave room for


class Traced(NamedTuple):
    """Hypotheses as padded arrays, each item's best first. A place that no hypothesis filled has length 0."""

    steps: Candidates  # (hypothesis, step)
    real: torch.Tensor  # which of those entries exist
    scores: torch.Tensor


class BeamSearch:
    """One beam search per item of a batch, from `FusedBeamScorer.start`. Item `i` owns `num_beams` consecutive rows."""

    def __init__(self, scorer: Any, items: int, limits: Limits) -> None:
        self._settings = SearchSettings.of(scorer)
        self._settings.check_fits(items)
        self._length_divisor, self._items, self._limits = scorer.length_divisor, items, limits
        self._rows = items * self._settings.beams
        self._steps = 0
        self._selectors: dict[bool, Any] = {}
        self._first_divisors = self._tabulate(min(limits.steps, _FIRST_CAPACITY))

    def _divide_by(self, lengths: torch.Tensor) -> torch.Tensor:
        lengths = lengths[:, None].repeat(1, self._items)
        divisors = self._length_divisor(lengths)
        if not isinstance(divisors, torch.Tensor) or divisors.shape != lengths.shape or not (divisors > 0).all():
            raise ValueError(
                "`length_divisor` must return a tensor of positive numbers, of the shape that it is given."
            )
        return divisors.detach().cpu().float()

    def _tabulate(self, steps: int) -> torch.Tensor:
        """(step, item, 2): the divisor of a hypothesis that ends there, and of the best that may still come."""
        now = hope = self._divide_by(torch.arange(1, steps + 1, device="cpu"))
        never = self._settings.stopping_is("never", self._items)
        if never.any():
            furthest = self._divide_by(torch.tensor([self._limits.horizon], device="cpu"))
            hope = torch.where(never, torch.maximum(now, furthest), now)
        return torch.stack([now, hope], -1)

    def _allocate(self, vocab: int, device: torch.device) -> None:
        settings, items, rows = self._settings, self._items, self._rows
        width = settings.beams // settings.groups
        rank = torch.arange(rows, device=device) % width
        bonus = chosen = penalty = None
        if settings.diversity_rate is not None:
            bonus = (rank.view(items, -1) * per_row(settings.diversity_rate, items, device)[:, None]).flatten()
        if settings.diversity_penalty is not None:
            chosen, penalty = torch.full_like(rank, -1), per_row(settings.diversity_penalty, items, device)
        # All beams start alike, so only the first is alive. Twice the beams, or more, leaves enough that do not end.
        running = torch.zeros(rows, dtype=torch.float32, device=device).masked_fill_(rank > 0, DEAD)
        count = width * min(max(2, 1 + self._limits.end_count), vocab)
        self._contest = Contest(items, width, count, settings.groups, running, bonus, chosen, penalty)
        self._pool = Pool(
            scores=torch.full_like(running, DEAD),
            endings=torch.full_like(rank, -1),
            status=torch.zeros(items * settings.groups, dtype=torch.int32, device=device),
            early=to_device(settings.stopping_is(True, items), device, torch.bool),
            end_ids=to_device(self._limits.end_ids, device, torch.int64).expand(items, -1).contiguous(),
        )
        self._vocab, self._device = vocab, device
        self._backend = backend_for_search(device, width, vocab)
        self._update = self._backend.ops.Updater(self._contest, self._pool)
        self._start_trail(self._first_divisors)

    def _start_trail(self, divisors: torch.Tensor) -> None:
        self._divisors = to_device(divisors, self._device, torch.float32)
        self._trail = Candidates.empty((len(divisors), 2, self._rows), self._device)
        self._new_tokens, self._new_parents = self._trail.tokens[:, 0], self._trail.parents[:, 0]

    def _grow(self) -> None:
        shorter = self._trail
        self._start_trail(self._tabulate(min(2 * self._steps, self._limits.steps)))
        for new, old in zip(self._trail, shorter, strict=True):
            new[: self._steps] = old

    def _advance(self, select: Callable[[int], Candidates], stop: Stop | None) -> tuple[torch.Tensor, torch.Tensor]:
        """One step, in which `select` gives each group's candidates. Returns views of the trail."""
        index = self._steps
        if index == self._divisors.shape[0]:
            self._grow()
        for group in range(self._contest.groups):
            found, stopped = select(group), None
            if stop is not None:
                answer = stop(found.tokens.flatten().clone(), found.parents.flatten().clone())
                stopped = row_flags("stop", answer, found.tokens.numel(), self._device)
            self._update(index, group, index + 1 == self._limits.steps, found, stopped, self._trail, self._divisors)
        self._steps += 1
        return self._new_tokens[index], self._new_parents[index]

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
        checks.check_logits("logits", logits)
        normalise = checks.flag("log_softmax", log_softmax)
        if len(logits) != self._rows:
            raise ValueError(f"`logits` must have {self._rows} rows, one per beam, but has {len(logits)}.")
        if self._steps == self._limits.steps:
            raise RuntimeError(f"The search has already taken its `max_new_tokens`, {self._steps}.")
        if not self._steps:
            ends = self._limits.end_ids
            checks.check_ids("eos_token_id", ends[ends != -1].tolist(), logits.shape[1])
            self._selectors.clear()
            self._allocate(logits.shape[1], logits.device)
        if (logits.shape[1], logits.device) != (self._vocab, self._device):
            raise ValueError(
                f"`logits` must have {self._vocab} columns and be on {self._device}, as in the first step."
            )
        if normalise not in self._selectors:
            ops = self._backend.ops
            scoring = ops.Scoring(NOTHING, self._rows, self._vocab, self._device)
            self._selectors[normalise] = ops.Selector(scoring, self._contest, log_softmax=normalise, processed=False)
        select = self._selectors[normalise]
        select.begin(logits, no_ids(self._rows, self._device))
        tokens, parents = self._advance(select, stop)
        return tokens.clone(), parents.clone()

    @property
    def done(self) -> bool:
        """Whether further steps would change nothing. Reading it waits for the device."""
        return self._steps > 0 and functools.reduce(operator.and_, set(self._pool.status.tolist())) != 0

    def _trace(self, count: int) -> Traced:
        scores, order = self._pool.scores.view(self._items, -1).sort(descending=True, stable=True)
        endings = self._pool.endings.view(self._items, -1).gather(1, order[:, :count]).flatten()
        path = self._backend.ops.trace_back(self._trail, endings, self._steps)
        path = path[:, : int((path >= 0).sum(1).max())]
        steps = Candidates(*(record.view(-1)[path.clamp(min=0)] for record in self._trail))
        return Traced(steps, path >= 0, scores[:, :count].flatten())

    def hypotheses(self) -> list[list[Hypothesis]]:
        """Each item's finished hypotheses so far, best first and at most `num_beams`, with tensors on the CPU."""
        found: list[list[Hypothesis]] = [[] for _ in range(self._items)]
        if not self._steps:
            return found
        traced = self._trace(self._settings.beams)
        tokens, _, totals, logprobs = (record.cpu() for record in traced.steps)
        ends = self._limits.end_ids.expand(self._items, -1).tolist()
        for row, (length, score) in enumerate(zip(traced.real.sum(1).tolist(), traced.scores.tolist(), strict=True)):
            item = row // self._settings.beams
            if length:
                reason: Any = "length" if length == self._limits.steps else "stop"
                reason = "eos" if int(tokens[row, length - 1]) in ends[item] else reason
                total = float(totals[row, length - 1])
                found[item].append(Hypothesis(tokens[row, :length], logprobs[row, :length], total, score, reason))
        return found
