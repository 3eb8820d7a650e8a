"""What the caller of one `generate()` can observe. The engine and the runner skip only work that cannot be seen."""

from typing import NamedTuple

from ..fallbacks import Fallback


class Visibility(NamedTuple):
    ended_rows: tuple[Fallback, ...] = ()  # who would notice if rows that have ended left the batch
    each_step: bool = False  # whether a criterion or a streamer must run between a draw and the next forward
    runs_code: bool = False  # whether any of the caller's code runs in the loop. It may change the model.
    holds_processors: bool = False  # whether the caller has processors of the call, and could assign to them
    cache_was_passed: bool = False
    cache_is_returned: bool = False

    @property
    def cache(self) -> bool:
        return self.cache_was_passed or self.cache_is_returned
