"""How many drafts a step checks in each row. The rule reads counts and never a clock, so a call repeats."""

from collections.abc import Mapping

import numpy as np

MOST_TOKENS = 128  # in a step. Past them the projections are bound by arithmetic, and drafts gain nothing.
_MOST_DRAWN = 256  # places in a step's window. The sampler draws for all of them, also where a row has fewer drafts.
_CHOICES, _CHOICES_AT_A_COST = (0, 1, 3, 7, 15), (0, 1, 2, 3, 7, 15)  # few, since each is a graph

# What a step takes besides a plain one, as shares of the time to read the weights. They follow timings of
# SmolLM2-135M and Llama-3.1-8B. A draw counts only where each token needs its own.
_TOKEN, _TOKEN_OF_EXPERTS, _DRAW = 1 / 200, 1 / 8, 0.02
_ANY_DRAFT, _LEAVING_ONE_ROW = 0.15, 0.12  # the second for the kernels that only a lone token takes
_PACKING = 0.15  # where the rows have different numbers

# Evidence fades with each step. With none, a draft is taken to be right more often than not.
_FADE, _FADE_AT_REST = 0.9, 0.95
_PRIOR_HITS, _PRIOR_TRIALS = 0.14, 0.2
_HOPELESS = 0.1  # a chance at which no number of drafts would pay


class DraftLength:
    """Chooses the most tokens for the time, supposing that each row's drafts are right as often as its recent ones."""

    def __init__(
        self,
        rows: int,
        fixed: int | None,
        most: int | None,
        draft_cost: float,
        *,
        has_experts: bool,
        draws_in_turn: bool = False,
    ) -> None:
        choices = _CHOICES_AT_A_COST if draft_cost else _CHOICES
        self._fixed, self._choices = fixed, np.unique(np.minimum(choices, most or choices[-1]))
        self.most = fixed or int(self._choices[-1])
        self._token_cost = _TOKEN_OF_EXPERTS if has_experts else _TOKEN
        self._draft_cost, self._places = _DRAW * draws_in_turn + draft_cost, np.arange(self.most + 1)
        self._hits, self._trials, self._tour = np.full(rows, 1.4), np.full(rows, 2.0), list[int]()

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
        fade = np.where(trials, _FADE, _FADE_AT_REST)
        self._hits[rows], self._trials[rows] = fade * self._hits[rows] + hits, fade * self._trials[rows] + trials

    def _chances(self, chance: np.ndarray, rows: np.ndarray, left: np.ndarray, forced: Mapping[int, int]) -> np.ndarray:
        """That a step makes each token of each row, as (row, token), if each draft has this `chance`."""
        unsure = self._places
        if forced:
            unsure = np.maximum(unsure - np.array([forced.get(row, 0) for row in rows.tolist()])[:, None], 0)
        return chance[:, None] ** unsure * (self._places < left[:, None])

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
        if not forced and max(chance.tolist(), default=0) < _HOPELESS:  # as in most steps of open text with n-grams
            return 0, None
        chances = self._chances(chance, rows, left, forced)
        gains, places = chances.cumsum(1), count * (choices + 1)
        times = 1 + choices * self._draft_cost + (_ANY_DRAFT + _LEAVING_ONE_ROW * (count == 1)) * (choices > 0)
        speeds = (
            gains[:, choices].sum(0) / (times + places * self._token_cost) * ((places <= MOST_TOKENS) | (choices == 0))
        )
        if count > 1 and min(places[-1], _MOST_DRAWN) * self._token_cost > _PACKING:
            # A row takes the drafts that make tokens more quickly than the whole step does.
            worth = np.maximum((chances > speeds.max() * self._token_cost).sum(1) - 1, 0)
            own = np.minimum(choices[choices.searchsorted(worth, "right") - 1, None], choices)
            tokens = own.sum(0) + count
            packed = np.take_along_axis(gains, own, 1).sum(0) / (times + _PACKING + tokens * self._token_cost)
            packed *= (tokens <= MOST_TOKENS) & (places <= _MOST_DRAWN)
            if packed.max() > speeds.max():
                return int(choices[best := packed.argmax()]), own[:, best]
        return int(choices[speeds.argmax()]), None
