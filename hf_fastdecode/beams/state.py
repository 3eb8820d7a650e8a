"""The tensors of a running beam search, and the step that moves them on. `BeamSearch` and `generate()` drive it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..ops.backend import Backend, choose
from ..ops.beams import backend_for_search
from ..ops.beams.reference import extend
from ..ops.devices import per_row, to_device
from ..ops.penalties import row_flags
from ..ops.state import DEAD, BeamGroups, Candidates, Pool
from .settings import SearchSettings

Stop = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_FIRST_CAPACITY = 256  # steps; doubled as needed, so that a limit that is never reached costs nothing
_FIRST_ENTRIES = 2**22  # steps x rows, which a huge batch starts with instead


class Limits(NamedTuple):
    steps: int  # at which every candidate stops
    horizon: int | torch.Tensor  # for all or for each, the length at which early_stopping="never" rates a running beam
    end_ids: torch.Tensor  # (1 or items, ids), on the host
    end_count: int  # ends per beam that the candidates must leave room for


class Traced(NamedTuple):
    """Hypotheses as padded arrays, each item's best first. A place that no hypothesis filled has length 0."""

    steps: Candidates  # (hypothesis, step)
    real: torch.Tensor  # which of those entries exist
    scores: torch.Tensor


def is_done(status: list[int]) -> bool:
    return functools.reduce(operator.and_, set(status)) != 0


class SearchState:
    """It must be allocated before the first step."""

    _among: tuple[int, torch.Tensor] | None = None  # how many prompts the scorer is for, and which of them these are

    def __init__(self, scorer: Any, items: int, limits: Limits) -> None:
        self.settings = SearchSettings.of(scorer)
        self.settings.check_fits(items)
        self._length_divisor, self.items, self.limits = scorer.length_divisor, items, limits
        self.rows = items * self.settings.beams
        self.steps = 0
        self._first_divisors = self._tabulate(min(limits.steps, _FIRST_CAPACITY, max(_FIRST_ENTRIES // self.rows, 1)))

    def of_prompts(self, prompts: np.ndarray) -> "SearchState":
        """A new search for some of these prompts."""
        part = object.__new__(SearchState)
        part._length_divisor, part.limits, part.steps = self._length_divisor, self.limits, 0
        part.settings, part._among = self.settings.of_prompts(prompts), (self.items, torch.from_numpy(prompts))
        part.items, part.rows = len(prompts), len(prompts) * self.settings.beams
        part._first_divisors = self._first_divisors[:, part._among[1]]
        return part

    def __getstate__(self) -> dict[str, Any]:
        """Without the launches, which hold addresses, and the views of the trail."""
        bound = ("backend", "_update", "_new_tokens", "_new_parents", "_found")
        return {name: value for name, value in vars(self).items() if name not in bound}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "contest" in state:  # stored format 2
            self.beam_groups = vars(self).pop("contest")
        if self.steps:
            self._set_trail(self.trail)
            self._bind(choose(self.trail.tokens.device), with_ids=False)

    def _divide_by(self, lengths: torch.Tensor) -> torch.Tensor:
        lengths = lengths.expand(-1, self.items if self._among is None else self._among[0]).contiguous()
        divisors = self._length_divisor(lengths)
        if not isinstance(divisors, torch.Tensor) or divisors.shape != lengths.shape or not (divisors > 0).all():
            raise ValueError(
                "`length_divisor` must return a tensor of positive numbers, of the shape that it is given."
            )
        divisors = divisors.detach().cpu().float()
        return divisors if self._among is None else divisors[:, self._among[1]]

    def _tabulate(self, steps: int) -> torch.Tensor:
        """(step, item, 2): the divisor of a hypothesis that ends there, and of the best that may still come."""
        now = hope = self._divide_by(torch.arange(1, steps + 1, device="cpu")[:, None])
        never = self.settings.stopping_is("never", self.items)
        if never.any():
            furthest = self._divide_by(torch.as_tensor(self.limits.horizon, device="cpu").view(1, -1))
            hope = torch.where(never, torch.maximum(now, furthest), now)
        return torch.stack([now, hope], -1)

    def allocate(self, vocab: int, device: torch.device, backend: Backend, *, with_ids: bool = False) -> None:
        """`with_ids` if `advance` will be given them."""
        settings, items, rows = self.settings, self.items, self.rows
        width = settings.beams // settings.groups
        rank = torch.arange(rows, device=device) % width
        bonus = chosen = penalty = None
        if settings.diversity_rate is not None:
            bonus = (rank.view(items, -1) * per_row(settings.diversity_rate, items, device)[:, None]).flatten()
        if settings.diversity_penalty is not None:
            chosen, penalty = torch.full_like(rank, -1), per_row(settings.diversity_penalty, items, device)
        # All beams start alike, so only the first is alive. Twice the beams, or more, leaves enough that do not end.
        running = torch.zeros(rows, dtype=torch.float32, device=device).masked_fill_(rank > 0, DEAD)
        count = width * min(max(2, 1 + self.limits.end_count), vocab)
        self.beam_groups = BeamGroups(items, width, count, settings.groups, running, bonus, chosen, penalty)
        missing = None
        if settings.patience is not None:
            wanted = (per_row(settings.patience, items, torch.device("cpu"), torch.float64) * width).round()
            missing = to_device(wanted.clamp(max=2**30).repeat_interleave(settings.groups), device, torch.int32)
        self._pool = Pool(
            scores=torch.full_like(running, DEAD),
            endings=torch.full_like(rank, -1),
            status=torch.zeros(items * settings.groups, dtype=torch.int32, device=device),
            early=to_device(settings.stopping_is(True, items), device, torch.bool),
            end_ids=to_device(self.limits.end_ids, device, torch.int64).expand(items, -1).contiguous(),
            missing=missing,
        )
        self.vocab = vocab
        self._bind(backend, with_ids=with_ids)
        self._start_trail(self._first_divisors)

    def _bind(self, backend: Backend, *, with_ids: bool) -> None:
        self.device, width = self._pool.scores.device, self.beam_groups.width
        self.backend = backend_for_search(backend, width, width, self.vocab)
        self._update = self.backend.ops.Updater(self.beam_groups, self._pool, with_ids=with_ids)

    def _start_trail(self, divisors: torch.Tensor) -> None:
        self._divisors = to_device(divisors, self.device, torch.float32)
        self._set_trail(Candidates.empty((len(divisors), 2, self.rows), self.device))

    def _set_trail(self, trail: Candidates) -> None:
        self.trail: Candidates = trail
        self._new_tokens, self._new_parents = trail.tokens[:, 0], trail.parents[:, 0]

    def _grow(self) -> None:
        shorter = self.trail
        self._start_trail(self._tabulate(min(2 * self.steps, self.limits.steps)))
        for new, old in zip(self.trail, shorter, strict=True):
            new[: self.steps] = old

    def advance(self, select: Callable[[int], Candidates], stop: Stop | None, ids: torch.Tensor | None = None) -> Any:
        """One step, in which `select` gives each group's candidates. From the beams' `ids` it makes the new beams'."""
        index, last, rows = self.steps, self.steps + 1 == self.limits.steps, None
        if index == self._divisors.shape[0]:
            self._grow()
        for group in range(self.beam_groups.groups):
            found, stopped = select(group), None
            if stop is not None:
                answer = stop(found.tokens.flatten().clone(), found.parents.flatten().clone())
                stopped = row_flags("stop", answer, found.tokens.numel(), self.device)
            if ids is not None and self._update.writes_ids and rows is None:
                rows = (ids, ids.new_empty((self.rows, ids.shape[1] + 1)))
            self._update(index, group, last, found, stopped, self.trail, self._divisors, rows)
        self.steps, self._found = index + 1, found
        if rows is not None:
            return rows[1]
        return None if ids is None else extend(ids, self.tokens, self.parents)

    @property
    def tokens(self) -> torch.Tensor:
        """The newest of each beam, as a view of the trail."""
        return self._new_tokens[self.steps - 1]

    @property
    def parents(self) -> torch.Tensor:
        return self._new_parents[self.steps - 1]

    def last_parents(self) -> torch.Tensor:
        """At the limit all candidates stop, and `DEAD` makes them tie. Stock's cache follows what `topk` takes."""
        if self.beam_groups.groups > 1:
            return self.parents
        taken = (self._found.totals + DEAD).topk(self.beam_groups.width).indices
        return self._found.parents.gather(1, taken).flatten()

    @property
    def status(self) -> torch.Tensor:
        """For `is_done`."""
        return self._pool.status

    def stays_done(self, vocab: int) -> bool:
        """Whether steps after the end change no hypothesis. They may where every candidate can be an end id."""
        return self.limits.end_ids.shape[1] <= self.limits.end_count < vocab

    def trace(self, count: int) -> Traced:
        scores, order = self._pool.scores.view(self.items, -1).sort(descending=True, stable=True)
        endings = self._pool.endings.view(self.items, -1).gather(1, order[:, :count]).flatten()
        path = self.backend.ops.trace_back(self.trail, endings, self.steps)
        path = path[:, : int((path >= 0).sum(1).max())]
        steps = Candidates(*(record.view(-1)[path.clamp(min=0)] for record in self.trail))
        return Traced(steps, path >= 0, scores[:, :count].flatten())
