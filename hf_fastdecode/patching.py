"""`patch`, `unpatch`, `patched` and `last_run`."""

import contextlib
import numbers
import reprlib
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import GenerationMixin

from . import registry, seams
from .generation.call import Options
from .generation.head_start import start_compiling
from .generation.report import Run
from .ops import checks

Model = TypeVar("Model")


def generators(model: Any) -> list[Any]:
    """The modules that decode when `model.generate` is called: itself, or those inside PEFT and other wrappers."""
    found = (
        [each for each in model.modules() if isinstance(each, GenerationMixin)]
        if isinstance(model, torch.nn.Module)
        else []
    )
    if not found:
        hint = " For a pipeline, pass its `.model`." if hasattr(model, "preprocess") else ""
        raise TypeError(f"Expected a transformers model that has generate(), but got a {type(model).__name__}.{hint}")
    return found


def _prefix_cache(value: Any) -> bool | int:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"`prefix_cache` must be True, False or a number of bytes, but is {reprlib.repr(value)}.")
    return int(checks.number("prefix_cache", value, checks.COUNT))


def _checked(model: Any, prefix_cache: Any, **flags: bool) -> tuple[list[Any] | None, Options]:
    options = Options(
        **{name: checks.flag(name, value) for name, value in flags.items()}, prefix_cache=_prefix_cache(prefix_cache)
    )
    if options.prefix_bytes and not options.fast_forward:
        raise ValueError("A size for `prefix_cache` needs `fast_forward=True`, or no call could use it.")
    if options.require_graph and not options.fast_forward:
        raise ValueError("`require_graph=True` needs `fast_forward=True`, or no call could run.")
    if options.trust_code and not options.fast_forward:
        raise ValueError("`trust_code=True` needs `fast_forward=True`, or no code would be replayed.")
    return None if model is None else generators(model), options


def patch(
    model: Model | None = None,
    fast_forward: bool = True,
    strict: bool = False,
    *,
    require_graph: bool = False,
    prefix_cache: bool | int = True,
    trust_code: bool = False,
) -> Model:
    """Makes `model.generate()` run the fused kernels, and returns the model. With no model, it does so for all.

    It returns at once. Kernels that are not on disk yet begin to compile in the background.

    Args:
        fast_forward: allows a faster forward, whose logits may round differently from stock's. False keeps their bits.
        strict: raise where a call would fall back to the stock loop.
        require_graph: raise where the forward would run eagerly, in either loop.
        prefix_cache: keep the keys and values of repeated prompts between calls. A number is a limit in bytes.
        trust_code: vouches that the model's own code, such as remote code or a subclass, has no side effects in Python.
            It is then replayed like the libraries' code.
    """
    models, options = _checked(
        model,
        prefix_cache,
        fast_forward=fast_forward,
        strict=strict,
        require_graph=require_graph,
        trust_code=trust_code,
    )
    with registry.lock:
        registry.switches.set(models, options)
        seams.update()
    for each in models or ():
        start_compiling(each)
    return model  # type: ignore[return-value]


def unpatch(model: Any = None) -> None:
    """Gives `model` stock's `generate()` back. With no model, undoes every `patch`."""
    with registry.lock:
        registry.switches.set(None if model is None else generators(model), None)
        seams.update()


@contextlib.contextmanager
def patched(
    model: Model | None = None,
    fast_forward: bool = True,
    strict: bool = False,
    *,
    require_graph: bool = False,
    prefix_cache: bool | int = True,
    trust_code: bool = False,
) -> Iterator[Model]:
    """`patch` for the length of a `with` block, after which the state that it found is put back.

    Blocks may overlap, in one thread or several. The one that began last decides.
    """
    models, options = _checked(
        model,
        prefix_cache,
        fast_forward=fast_forward,
        strict=strict,
        require_graph=require_graph,
        trust_code=trust_code,
    )
    with registry.lock:
        block = registry.switches.enter(models, options)
        seams.update()
    try:
        for each in models or ():
            start_compiling(each)
        yield model  # type: ignore[misc]
    finally:
        with registry.lock:
            registry.switches.leave(block)
            seams.update()


def last_run(model: Any) -> Run | None:
    """What the model's last patched `generate()` in this thread used, and why, or else the last in any thread.

    None before the first. It survives `unpatch`.
    """
    return registry.newest_run(generators(model))
