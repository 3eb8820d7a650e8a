"""Copies a model's functions with some globals replaced, so that transformers itself is never patched.

A *seam* is a global that gets replaced: the table of attention functions, or a function for masks, RoPE or recurrence.
In a subclass of the user's, `super` is one too, because it leads to methods that have seams.
"""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from ...hf import modeling_api
from .. import quirks
from ..code import Code, contents, names_in
from ..wrappers import is_users

SUPER = "super"


def _copy(function: Any, namespace: dict[str, Any], closure: tuple[Any, ...] | None) -> Any:
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def with_global(function: Any, name: str, value: Any) -> Any:
    return _copy(function, function.__globals__ | {name: value}, function.__closure__)


class Super:
    """`super()`, whose methods have their seams replaced."""

    def __init__(self, stand_in: Callable[[str, Any], Any], *given: Any) -> None:
        frame = sys._getframe(1)
        given = given or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        self._own = super(*given), stand_in

    def __getattribute__(self, name: str) -> Any:
        parent, stand_in = object.__getattribute__(self, "_own")
        if not isinstance(found := getattr(parent, name), types.MethodType) or not _has_seam(found.__func__):
            return found
        return types.MethodType(with_globals(found.__func__, stand_in), found.__self__)


def _is_seam(name: str, seen: dict[str, Any]) -> bool:
    file = seen.get("__name__", "")
    is_own = (name == SUPER and is_users(file)) or (
        name == modeling_api.IS_COMPILING and file in quirks.WARN_UNLESS_COMPILED
    )
    return is_own or modeling_api.is_seam(name, seen.get(name))


def _leads_to_a_seam(name: str, seen: dict[str, Any]) -> bool:
    """Whether this global is a function of the same file that hands its work to a seam."""
    function = modeling_api.without_module(seen.get(name))
    if not isinstance(function, types.FunctionType) or function.__globals__ is not seen:
        return False
    return any(modeling_api.pytorch_version(seen.get(each)) for each in names_in(function.__code__))


def _seams_of(function: Any) -> list[str]:
    seen = function.__globals__
    names = dict.fromkeys(names_in(function.__code__))
    return [name for name in names if _is_seam(name, seen) or _leads_to_a_seam(name, seen)]


def with_globals(function: Any, stand_in: Callable[[str, Any], Any]) -> Any:
    """Copies a function and its decorators, with each seam replaced by `stand_in(name, value)`."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        seen = dict(function.__globals__)
        for name in _seams_of(function):
            if _is_seam(name, seen):
                seen[name] = stand_in(name, seen.get(name))
            else:
                seen[name] = with_globals(modeling_api.without_module(seen[name]), stand_in)
        return _copy(function, seen, function.__closure__)
    cell = types.CellType(with_globals(inner, stand_in))
    closure = tuple(cell if contents(each) is inner else each for each in function.__closure__ or ())
    return _copy(function, function.__globals__, closure)


def _has_seam(method: Any) -> bool:
    is_plain = isinstance(method, types.FunctionType) and inspect.isfunction(inspect.unwrap(method))
    return is_plain and bool(_seams_of(inspect.unwrap(method)))


_methods: weakref.WeakKeyDictionary[Code, tuple[str, ...]] = weakref.WeakKeyDictionary()


def methods_with_seams(code: Code) -> tuple[str, ...]:
    """The methods that a step can reach and that use a seam."""
    if code not in _methods:
        _methods[code] = tuple(name for name in code.names if _has_seam(inspect.getattr_static(code.root, name, None)))
    return _methods[code]
