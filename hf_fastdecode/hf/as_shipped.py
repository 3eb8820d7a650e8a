"""Whether an object still runs transformers' own code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

ADDITIONS = "gptqmodel.utils.hf"  # which gives transformers' classes back some methods that older model code calls


@functools.lru_cache  # each `patch` brings new wrappers
def parameters_of(method: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)


def home_of(function: Any) -> str:
    """The Python module in which a function was written. Decorators copy its `__module__`, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_transformers_own(function: Any) -> bool:
    return (home := home_of(function)).startswith("transformers.") or home == ADDITIONS


@functools.lru_cache
def _methods_of(cls: type) -> frozenset[str]:
    found = (name for each in cls.__mro__ for name, value in vars(each).items() if inspect.isfunction(value))
    return frozenset(name for name in found if name == "__call__" or not name.startswith("__"))


def replaced_method(instance: Any, cls: type) -> str | None:
    """A method of one of transformers' classes that somebody has replaced, on the class or on this instance."""
    own = vars(instance)
    names = (name for name in _methods_of(cls) if name in own or not is_transformers_own(getattr(cls, name, None)))
    return min(names, default=None)


def is_as_shipped(instance: Any, *classes: type) -> bool:
    """Whether it is of exactly one of these classes, and runs transformers' own code."""
    return type(instance) in classes and replaced_method(instance, type(instance)) is None
