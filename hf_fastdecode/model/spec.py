"""What the analysis has found out about a model in its present state."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..cache.pages import Layer
from ..cache.stock_caches import Dtypes
from ..fallbacks import Code, Fallback
from .proof import Proof


class Sizes(NamedTuple):
    """What the model's own forward has shown."""

    layers: tuple[Layer, ...]
    dtypes: tuple[Dtypes, ...]
    vocab: int
    logit_bytes: int
    token_bytes: int  # of a step's activations, roughly
    blank: Any = None  # stock's cache with nothing in it, if that has recurrent layers


@dataclass(frozen=True)
class ModelSpec:
    """For calls with one kind of inputs."""

    fallbacks: tuple[Fallback, ...] = ()  # why no step can be replayed
    step: Proof | None = None  # None if Python must run in each step, as hooks do
    rope_follows_length: bool = False
    cache_drop: tuple[str, int] | None = None  # the config's name for the length at which the model drops its cache
    has_barred_modules: bool = False  # that the guards do not admit, and that the step does not use
    # The engine's own prefill is compared with the model's only when a call could use it.
    sizes: Sizes | None = None
    prefill_fallbacks: tuple[Fallback, ...] = ()

    def steps_until_limit(self, furthest: int, length: int, rope_limit: float = float("inf")) -> tuple[float, Fallback]:
        """How many steps can be replayed, and why no more. The first has the `furthest` position, at this `length`."""
        assert self.step is not None
        last_position = min(self.step.limits[0] - furthest, self.step.limits[1] - length)
        room = {
            "the sequences have reached the model's last position": last_position,
            "the rotary embedding changes with the length": rope_limit - furthest,
        }
        if self.cache_drop is not None and length <= self.cache_drop[1]:
            room = {
                f"the sequences have reached the config's `{self.cache_drop[0]}`": self.cache_drop[1] - length,
                **room,
            }
        text, steps = min(room.items(), key=lambda each: each[1])
        return steps, Fallback(Code.LENGTH, text)
