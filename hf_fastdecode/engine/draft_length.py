"""How many drafts a step checks in each row. The rule reads counts and never a clock, so a call repeats."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

MOST_TOKENS = 128  # in a step. Past them the projections are bound by arithmetic, and drafts gain nothing.
_MOST_DRAWN = 256  # places in a step's window. The sampler draws for all of them, also where a row has fewer drafts.
_CHOICES, _CHOICES_AT_A_COST = (0, 1, 3, 7, 15), (0, 1, 2, 3, 7, 15)  # few, since each is a graph

# What a step takes besides a plain one, as shares of the time to read the weights. They follow timings of
# SmolLM2-135M and Llama-3.1-8B. A draw counts only where each token needs its own.
_TOKEN, _TOKEN_OF_EXPERTS, _DRAW = 1 / 200, 1 / 8, 0.02
_ANY_DRAFT, _LEAVING_ONE_ROW = 0.2, 0.12  # the second for the kernels that only a lone token takes
_PACKING = 0.15  # where the rows have different numbers

_STAYING = 1.03  # in favour of the last step's number, since each new one has a sampler and graphs to bind

# Evidence fades with each step: quickly for n-grams, which are right in bursts. With none, a draft is taken to be right
# more often than not.
_FADE_OF_NGRAMS, _FADE, _FADE_AT_REST = 0.9, 0.97, 0.95
_PRIOR_HITS, _PRIOR_TRIALS = 0.14, 0.2


class _Costs(NamedTuple):
    """Of a step of so many rows, for each choice."""

    times: np.ndarray  # apart from that of its tokens
    places: np.ndarray  # in its window
    rates: np.ndarray  # steps in a unit of time. 0 for a choice that is ruled out.
    hopeless: float  # a chance below which not even endless drafts would pay for the cheapest step that has any


def _pace(gains: np.ndarray) -> np.ndarray:
    """The rows' geometric mean. A call waits for its last row, so a sum would overrate quick ones."""
    return gains[0] if len(gains) == 1 else np.exp(np.log(np.maximum(gains, 1)).sum(0) / len(gains))


class DraftLength:
    """Chooses the best pace for the time, supposing that each row's drafts are right as often as its recent ones."""

    def __init__(
        self,
        rows: int,
        fixed: int | None,
        most: int | None,
        draft_cost: float,
        *,
        has_experts: bool,
        draws_in_turn: bool = False,
        follows: bool = False,
    ) -> None:
        """A drafter that `follows` the model costs as much as one draft even in a step with none."""
        choices = _CHOICES_AT_A_COST if draft_cost else _CHOICES
        self._fixed, self._choices = fixed, np.unique(np.minimum(choices, most or choices[-1]))
        self.most = fixed or int(self._choices[-1])
        self._token_cost = _TOKEN_OF_EXPERTS if has_experts else _TOKEN
        self._draft_cost, self._places = _DRAW * draws_in_turn + draft_cost, np.arange(self.most + 1)
        self._hits, self._trials, self._tour = np.full(rows, 0.7), np.full(rows, 1.0), list[int]()
        self._fade, self._follows, self._last = _FADE if draft_cost else _FADE_OF_NGRAMS, follows, 0
        self._costs: dict[int, _Costs] = {}  # by the number of rows

    def try_each(self) -> None:
        """For a warm-up: the next steps take every number of drafts, followed both by some and by none."""
        choices = self._choices.tolist()
        self._tour = [
            *choices[:0:-1],
            choices[1],
            *(each for count in choices[1:] for each in (count, 0)),
            0,
            choices[1],
        ][::-1]

    def note(self, rows: np.ndarray, hits: np.ndarray, trials: np.ndarray) -> None:
        """Of one step."""
        fade = np.where(trials, self._fade, _FADE_AT_REST)
        self._hits[rows], self._trials[rows] = fade * self._hits[rows] + hits, fade * self._trials[rows] + trials

    def _chances(self, chance: np.ndarray, rows: np.ndarray, left: np.ndarray, forced: Mapping[int, int]) -> np.ndarray:
        """That a step makes each token of each row, as (row, token), if each draft has this `chance`."""
        unsure = self._places
        if forced:
            unsure = np.maximum(unsure - np.array([forced.get(row, 0) for row in rows.tolist()])[:, None], 0)
        return chance[:, None] ** unsure * (self._places < left[:, None])

    def _costs_for(self, rows: int) -> _Costs:
        if rows not in self._costs:
            choices = self._choices
            times = 1 + np.maximum(choices, self._follows) * self._draft_cost
            times += (_ANY_DRAFT + _LEAVING_ONE_ROW * (rows == 1)) * (choices > 0)
            places = rows * (choices + 1)
            rates = ((places <= MOST_TOKENS) | (choices == 0)) / (times + places * self._token_cost)
            if rows == 1 and not self._draft_cost and self._token_cost == _TOKEN:
                rates[1:-1] = 0  # Many drafts cost hardly more than one, and each number has its own set-up.
            hopeless = 1 - (times[0] + rows * self._token_cost) / (times[1] + (rows + 1) * self._token_cost)
            self._costs[rows] = _Costs(times, places, rates, hopeless)
        return self._costs[rows]

    def choose(self, rows: np.ndarray, left: np.ndarray, forced: Mapping[int, int]) -> tuple[int, np.ndarray | None]:
        """The most drafts in a row, and each row's number where they differ.

        The rows have so many tokens `left`. `forced` counts those that a grammar forces next, which are always kept.
        """
        count, choices = len(rows), self._choices
        if self._fixed is not None:
            return self._fixed, None
        while self._tour:
            if count * ((drafts := self._tour.pop()) + 1) <= MOST_TOKENS:
                return drafts, None
        chance = (self._hits[rows] + _PRIOR_HITS) / (self._trials[rows] + _PRIOR_TRIALS)
        times, places, rates, hopeless = self._costs_for(count)
        if not forced and max(chance.tolist(), default=0) < hopeless:  # as in most steps of open text with n-grams
            self._last = 0
            return 0, None
        chances = self._chances(chance, rows, left, forced)
        gains = chances.cumsum(1)
        speeds = _pace(gains)[choices] * rates
        speeds[self._last] *= _STAYING
        if count > 1 and min(places[-1], _MOST_DRAWN) * self._token_cost > _PACKING:
            # A row takes the drafts that make tokens more quickly than the whole step does.
            worth = np.maximum((chances > count * speeds.max() * self._token_cost).sum(1) - 1, 0)
            own = np.minimum(choices[choices.searchsorted(worth, "right") - 1, None], choices)
            tokens = own.sum(0) + count
            packed = _pace(np.take_along_axis(gains, own, 1)) / (times + _PACKING + tokens * self._token_cost)
            packed *= (tokens <= MOST_TOKENS) & (places <= _MOST_DRAWN)
            if packed.max() > speeds.max():
                self._last = int(packed.argmax())
                return int(choices[self._last]), own[:, self._last]
        self._last = int(speeds.argmax())
        return int(choices[self._last]), None
