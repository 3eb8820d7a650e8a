"""The Python that a class's methods can reach, and whose it is."""

import functools
import inspect
import operator
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from .. import compat
from .wrappers import foreign_author, is_library

_ENTRANCES = ("forward", "__call__", "__getattr__", "__getattribute__", *compat.EXPERT_METHODS)


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _function_of(value: Any) -> Any:
    """None for what is not code."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, nn.Module):
        return compat.without_module(value)
    return value if callable(value) and not isinstance(value, type) and not inspect.ismethoddescriptor(value) else None


class Code:
    """Follows names from method to method and into the functions of their files, and notes what each stood for."""

    def __init__(self, cls: type, entrances: tuple[str, ...]) -> None:
        self.cls = cls
        self.names: set[str] = set()  # that the methods mention
        self.obstacles: list[str] = []
        self._places: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
        self._namespaces = {each: vars(each) for each in cls.__mro__[:-1]}
        for name in entrances:
            self._method(name)
        self._tables, self._keys = zip(*self._places.values(), strict=True)
        self._values = self._look_up()
        self.namespaces = list({id(each): each for each in self._tables}.values())
        self.state = tuple(each for each in self._values if isinstance(each, types.FunctionType))

    def _look_up(self) -> list[Any]:
        return [table.get(name) for table, name in zip(self._tables, self._keys, strict=True)]

    def is_current(self) -> bool:
        return all(map(operator.is_, self._look_up(), self._values))

    def _method(self, name: str) -> None:
        if name in self.names:
            return
        self.names.add(name)
        owner = next((each for each, table in self._namespaces.items() if name in table), None)
        if owner is None or (function := _function_of(vars(owner)[name])) is None:
            return
        for cls, table in self._namespaces.items():  # of which any could come to hide the owner's
            self._places[id(table), name] = table, name
            if cls is owner:
                break
        if (culprit := foreign_author(function)) is None:
            return None if owner is nn.Module else self._follow(function, is_method=True)
        if is_library(owner.__module__):
            self.obstacles.append(f"`{owner.__name__}.{name}` has been replaced with `{culprit}`")
        else:
            self.obstacles.append(f"{{}} is a {owner.__module__}.{owner.__name__}, which has a `{name}` of its own")

    def _follow(self, function: Any, *, is_method: bool) -> None:
        function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType):
            return
        table = function.__globals__
        for name in names_in(function.__code__):
            if is_method:
                self._method(name)
            if (id(table), name) in self._places or (inner := _function_of(table.get(name))) is None:
                continue
            self._places[id(table), name] = table, name
            if (culprit := foreign_author(inner)) is not None:
                self.obstacles.append(f"`{name}` has been replaced with `{culprit}`")
            elif getattr(inner, "__module__", None) == function.__module__:
                self._follow(inner, is_method=False)


@functools.lru_cache(maxsize=1024)
def _slot(cls: type, entrances: tuple[str, ...]) -> list[Code]:
    return [Code(cls, entrances)]


def code_of(cls: type, more: tuple[str, ...] = ()) -> Code:
    """What a call of such a module can reach, or of `more` of its methods."""
    slot = _slot(cls, _ENTRANCES + more)
    if not slot[0].is_current():
        slot[0] = Code(cls, _ENTRANCES + more)
    return slot[0]
