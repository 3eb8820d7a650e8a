"""`warm_up`, which does before a call what would make it slow."""

import functools
from typing import Any

from .explaining import intercepted_call
from .generation.call import Call, Options
from .generation.warm_up import OtherSizes, ShortCall
from .kernels.ahead import one_call
from .patching import generators
from .registry import graph_cache_of, options_of


def _make(kind: type[Call], model: Any, options: Options | None) -> Call:
    return kind(model, options or Options(), graph_cache_of(model))


def warm_up(model: Any, **generate_kwargs: Any) -> None:
    """Compiles the kernels and captures the graphs that calls like `model.generate(**generate_kwargs)` need.

    It covers prompts of other lengths, and batches up to the size of the given one. A text model needs no inputs, and
    is then warmed up for a batch of one. It runs no processor, criterion or streamer of the caller's, and leaves the
    random generator, a passed cache and `last_run` as they are.
    """
    if not any(map(options_of, generators(model))):
        raise ValueError("`warm_up` needs a patched model, which keeps the graphs. Call `patch(model)` first.")
    with one_call():
        for kind in (OtherSizes, ShortCall):
            intercepted_call(model, generate_kwargs, functools.partial(_make, kind), "warm_up")
