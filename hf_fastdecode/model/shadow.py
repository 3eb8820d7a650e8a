"""Shallow copies of a model's modules, on which its own forward runs without the user's hooks."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

from ..fallbacks import Unsupported, UnsupportedStep
from ..hf import modeling_api
from . import hooks
from .copies import shallow_copy
from .guards import Guards
from .wrappers import liger_forward

TABLES = (dict, list, set, collections.OrderedDict)
# Hooks that no step runs. Every call copies every module, so these are not looked at.
LEFT_ALONE = frozenset(name for name in vars(nn.Module()) if "backward" in name or "state_dict" in name)

Caller = Callable[[str, nn.Module, Any, Any], Any]  # calls a copy, given its module's name, itself, args and kwargs


class Barred(nn.Module):
    """Stands for a module that the guards have not admitted. Any use of it raises."""

    def __init__(self, module: nn.Module, guards: Guards) -> None:
        super().__init__()
        vars(self).update(_stands_for=type(module), _guards=guards)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return vars(self).get("_stands_for", Barred)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(*vars(self)["_guards"].all_fallbacks)

    __getattr__ = __getitem__ = __iter__ = __len__ = _call_impl = forward

    def __bool__(self) -> bool:
        return True


@contextlib.contextmanager
def refusing_changes(copies: Collection[Any]) -> Iterator[None]:
    """A replay would not repeat what a step does to the modules' attributes."""

    def entries(copy: Any) -> dict[str, Any]:
        own = {name: each for name, each in vars(copy).items() if name not in modeling_api.CAPTURE_OF_OUTPUTS}
        tables = {name: each for name, each in own.items() if type(each) in TABLES and each}
        inner = {
            name: list(each.values() if isinstance(each, dict) else each) if name != "_buffers" else []
            for name, each in tables.items()
        }
        return {name: [each, *inner.get(name, ())] for name, each in (own | copy._buffers).items()}

    before = list(map(entries, copies))
    yield
    for copy, old in zip(copies, before, strict=True):
        for name, values in entries(copy).items():
            if list(map(id, values)) != list(map(id, old.get(name, ()))):
                raise UnsupportedStep(f"the step changes `{name}` of a {type(copy).__name__}")


def _without_hooks(name: str, copy: Any, args: Any, kwargs: Any) -> Any:
    return hooks.leave(copy, name, hooks.Hooked(), hooks.unchanged, args, kwargs, copy.forward(*args, **kwargs))


class Shadow:
    """It keeps the attributes that the modules have now, whatever happens to them later. It must be closed."""

    def __init__(self, model: Any, guards: Guards, *, bars: bool) -> None:
        """If it `bars`, the modules that the guards have not admitted cannot be used."""
        self._guards, self._bars = guards, bars
        self.call: Caller = _without_hooks
        self.copies: dict[nn.Module, Any] = {}
        self.model = self._copy(model, "")

    def _copy(self, module: nn.Module, name: str) -> Any:
        if module in self.copies or module in self._guards.towers:
            return self.copies.get(module, module)
        if self._bars and module in self._guards.barred:
            return Barred(module, self._guards)
        copy = self.copies[module] = shallow_copy(module)
        attributes = vars(copy)
        for key in attributes.keys() - LEFT_ALONE:
            if type(value := attributes[key]) in TABLES:
                attributes[key] = value.copy()
            elif type(value) is types.MethodType and value.__self__ is module:
                attributes[key] = types.MethodType(value.__func__, copy)
        if not name and not liger_forward(module):
            attributes.pop("forward", None)  # accelerate's wrappers, which would call the model itself
        for key, hook in module._forward_hooks.items():
            if not modeling_api.is_idle_hook(hook, module):
                del copy._forward_hooks[key]
        attributes["_call_impl"] = functools.partial(self._call, name, copy)
        for key, child in module._modules.items():
            copy._modules[key] = None if child is None else self._copy(child, f"{name}.{key}" if name else key)
        return copy

    def _call(self, name: str, copy: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(name, copy, args, kwargs)

    def become_the_model(self) -> None:
        """Calls that are under way go on with the modules' present attributes, and with their real children."""
        for module, copy in self.copies.items():
            object.__setattr__(copy, "__dict__", vars(module) | {"_call_impl": module})

    def close(self) -> None:
        """The copies refer to themselves, and would hold on to the weights until a garbage collection."""
        for each in (*self.copies.values(), self):
            object.__setattr__(each, "__dict__", {})
