"""Shallow copies of modules, which share their weights."""

import functools
from typing import Any


@functools.lru_cache
def _without_finaliser(cls: type) -> type:
    """A finaliser would act on what a copy shares with its module, such as the handles of hooks."""
    return type(cls.__name__, (cls,), {"__del__": lambda self: None}) if hasattr(cls, "__del__") else cls


def shallow_copy(module: Any, **changes: Any) -> Any:
    copy: Any = object.__new__(_without_finaliser(module.__class__))
    vars(copy).update(vars(module), **changes)
    return copy


def with_changes(model: Any, changes: dict[Any, dict[str, Any]]) -> dict[Any, Any]:
    """Maps some modules to shallow copies with other attributes, and the modules that hold them to copies too.

    The model itself is left alone, since other threads may be using it.
    """
    copies: dict[Any, Any] = {}
    paths = {name: module for name, module in model.named_modules(remove_duplicate=False) if module in changes}
    for path in paths:
        module, holder = model, None
        for name in ("", *filter(None, path.split("."))):
            module = module._modules[name] if name else module
            if module not in copies:
                copies[module] = shallow_copy(module, _modules=dict(module._modules))
                vars(copies[module]).pop("forward", None)  # which is bound to the original
                vars(copies[module]).update(changes.get(module, {}))
            if holder is not None:
                holder._modules[name] = copies[module]
            holder = copies[module]
    return copies
