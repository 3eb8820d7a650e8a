"""Finishes a step on the model's own forward, after a hook has done something that the graph's pieces cannot follow.

The step starts again, on a shadow of the model as it was. The hooks that have run do not run twice: their cuts repeat
what they did. From the last of those on, it is the real model with its real hooks.
"""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ..model import hooks
from ..model.hooks import Place, When
from ..model.shadow import Shadow
from ..model.step import PLAIN, Cuts
from .handovers import Entry


class _Reached(Exception):
    pass


def _can_take(value: Any, seen: Any) -> bool:
    """An expanded tensor cannot be written to, so no hook can have changed it."""
    are_alike = isinstance(seen, torch.Tensor) and isinstance(value, torch.Tensor) and seen.shape == value.shape
    return are_alike and all(stride or size == 1 for size, stride in zip(value.shape, value.stride(), strict=True))


def _repeat(entry: Entry, values: tuple[Any, ...]) -> Any:
    """Makes the same changes in place, and gives the same result."""
    ours = {}
    for seen, value in zip(entry.given, tree_leaves(values), strict=False):
        if not isinstance(seen, PLAIN):
            ours[id(seen)] = value
        if value is not seen and _can_take(value, seen):
            value.copy_(seen)
    return tree_map(lambda each: ours.get(id(each), each), entry.result)


class Rerun:
    def __init__(self, shadow: Shadow, cuts: Cuts, journal: list[Entry]) -> None:
        self._shadow, self._hooked, self._python = shadow, dict(cuts.hooked), cuts.python
        self._journal, self._is_real = collections.deque(journal), False
        self._modules = {copy: module for module, copy in shadow.copies.items()}
        self._at_the_end: Callable[[], None] | None = None
        shadow.call = self._call

    def _cut(self, place: Place, values: tuple[Any, ...]) -> Any:
        if not self._journal:
            raise _Reached
        result = _repeat(self._journal.popleft(), values)
        if not self._journal and self._at_the_end is not None:
            self._at_the_end()
            self._shadow.become_the_model()
            self._is_real = True
        return result

    def _call(self, name: str, copy: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch runs a module's forward hooks only if it had some hook when it was called."""
        hooked, forward = self._hooked.get(name, hooks.Hooked()), copy.forward
        had_hooks = name in self._hooked or bool(copy._forward_hooks)
        args, kwargs = hooks.enter(name, hooked, self._cut, args, kwargs)
        if name in self._python and not self._is_real:
            output = self._cut(Place(name, When.INSTEAD), (args, kwargs))
        else:
            output = forward(*args, **kwargs)
        if not self._is_real:
            return hooks.leave(copy, name, hooked, self._cut, args, kwargs, output)
        return hooks.run_after(self._modules[copy], args, kwargs, output, with_idle=True) if had_hooks else output

    def up_to_the_next_cut(self, inputs: dict[str, Any]) -> None:
        """Leaves the cache as stock's is while that cut's hooks run."""
        with contextlib.suppress(_Reached):
            self._shadow.model(**inputs)

    def finish(self, inputs: dict[str, Any], at_the_end: Callable[[], None]) -> Any:
        """`at_the_end` of the journal, the real model takes over."""
        self._at_the_end = at_the_end
        return self._shadow.model(**inputs)
