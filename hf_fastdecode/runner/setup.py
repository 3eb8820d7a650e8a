"""How a call wants its steps run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..cache.prefix_cache import PrefixCache
from ..model.guards import Guards
from ..ops.backend import Backend
from .graph_cache import GraphCache
from .visibility import Visibility


class Setup(NamedTuple):
    graph_cache: GraphCache
    began: int  # on the graph cache's clock
    backend: Backend
    captures: bool  # False runs each step's Python, on the CPU
    beams: int | None  # of each search, in a beam search
    steps: int  # the most that can follow the prefill
    visibility: Visibility
    given: dict[str, Any]  # the keywords of `generate()`, before it repeated them for beams or samples
    on_eager: Callable[[str, str], None]  # is told the cause and the whole reason. It may raise.
    may_guess: bool = False  # see `guessing.py`
    is_dry_run: bool = False  # whether the report is to say what a GPU would do
    prefix_cache: PrefixCache | None = None  # if the call may use it
    salt: str | None = None
    trusts_code: bool = False
    runs_hooks: bool = True  # False for a call that only explains or warms up
    has_own_loop: bool = False
    kept_guards: dict[Any, Guards] | None = None  # by model, of the calls that one outer call makes, as for each frame
    guidance: Any = None  # stock's processor, if it would run an unconditional forward that nobody else can see
    is_synced: bool = False  # `synced_gpus`
    draft_head: Callable[[], Any] | None = None  # of a call that speculates: gives its head, if it has one

    def has_draft_head(self) -> bool:
        """The first time, it may load the checkpoint's own."""
        return self.draft_head is not None and self.draft_head() is not None
