"""How a call wants its steps run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..ops.backend import Backend
from .graph_cache import GraphCache


class Setup(NamedTuple):
    graph_cache: GraphCache
    backend: Backend
    captures: bool  # False runs each step's Python, on the CPU
    beams: bool
    steps: int  # the most that can follow the prefill
    watch: bool  # whether callbacks run between the steps, and may change the model
    cache_was_passed: bool
    cache_is_returned: bool
    given: dict[str, Any]  # the keywords of `generate()`, before it repeated them for beams or samples
    on_eager: Callable[[str, str], None]  # is told the cause and the whole reason. It may raise.
