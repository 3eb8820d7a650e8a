"""How many drafts a step checks. The rule reads counts and never a clock, so a call repeats."""

import collections
from collections.abc import Sequence

MOST_TOKENS = 128  # in a step. Past them the projections are bound by arithmetic, and drafts gain nothing.
_CHOICES = (0, 1, 3, 7, 15)  # few, since each is a graph

# What a step takes besides a plain one, as shares of the time to read the weights. They follow timings of
# SmolLM2-135M and Llama-3.1-8B. A draw counts only where each token needs its own.
_TOKEN, _TOKEN_OF_EXPERTS, _DRAW = 1 / 200, 1 / 8, 0.02
_ANY_DRAFT, _LEAVING_ONE_ROW = 0.15, 0.12  # the second for the kernels that only a lone token takes

# Evidence fades with each step. With none, a draft is taken to be right more often than not.
_FADE, _FADE_AT_REST = 0.9, 0.95
_PRIOR_HITS, _PRIOR_TRIALS = 0.14, 0.2


class DraftLength:
    """Chooses the most tokens for the time, supposing that drafts are right as often as recent ones were."""

    def __init__(
        self, fixed: int | None, most: int | None, draft_cost: float, *, has_experts: bool, draws_in_turn: bool = False
    ) -> None:
        self._fixed, self._choices = fixed, sorted({min(each, most or each) for each in _CHOICES})
        self._draft_cost, self._token_cost = (
            _DRAW * draws_in_turn + draft_cost,
            _TOKEN_OF_EXPERTS if has_experts else _TOKEN,
        )
        self._hits, self._trials, self._tour = 1.4, 2.0, list[int]()

    def try_each(self) -> None:
        """For a warm-up: the next steps take every number of drafts, and then a draft again after none."""
        self._tour = [*self._choices[1:2], *self._choices]

    def note(self, hits: float, trials: float) -> None:
        """Of a mean row in one step."""
        fade = _FADE if trials else _FADE_AT_REST
        self._hits, self._trials = fade * self._hits + hits, fade * self._trials + trials

    def choose(self, rows: int, tokens_left: int, forced: Sequence[int] = ()) -> int:
        """`forced` counts the tokens that a grammar forces next, for each row that has any. They are always kept."""
        if self._fixed is not None:
            return self._fixed
        while self._tour:
            if rows * ((drafts := self._tour.pop()) + 1) <= MOST_TOKENS:
                return drafts
        chance = (self._hits + _PRIOR_HITS) / (self._trials + _PRIOR_TRIALS)

        rows_with = collections.Counter(forced) + collections.Counter({0: rows - len(forced)})

        def tokens(most: int, sure: int) -> float:
            return min(sure, most) + (1 - chance ** max(most - sure, 0)) / (1 - chance)

        def speed(drafts: int) -> float:
            time = 1 + rows * (drafts + 1) * self._token_cost + drafts * self._draft_cost
            time += (_ANY_DRAFT + _LEAVING_ONE_ROW * (rows == 1)) * (drafts > 0)
            return sum(count * tokens(min(drafts + 1, tokens_left), sure) for sure, count in rows_with.items()) / time

        return max((each for each in self._choices if not each or rows * (each + 1) <= MOST_TOKENS), key=speed)
