"""Copies of functions that see other globals, so that nothing of transformers' has to be changed."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from ... import compat
from ..code import Code, names_in


def _copy(function: Any, namespace: dict[str, Any], closure: tuple[Any, ...] | None) -> Any:
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def with_global(function: Any, name: str, value: Any) -> Any:
    return _copy(function, function.__globals__ | {name: value}, function.__closure__)


def _holds(cell: Any, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty one
        return False


def with_globals(function: Any, stand_in: Callable[[str, Any], Any]) -> Any:
    """With its decorators. `stand_in` takes a seam's name and what that is now."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        seen = function.__globals__
        names = [name for name in names_in(function.__code__) if name in seen and compat.is_seam(name, seen[name])]
        return _copy(function, seen | {name: stand_in(name, seen[name]) for name in names}, function.__closure__)
    cell = types.CellType(with_globals(inner, stand_in))
    closure = tuple(cell if _holds(each, inner) else each for each in function.__closure__ or ())
    return _copy(function, function.__globals__, closure)


@functools.lru_cache(maxsize=1024)
def methods_with_seams(code: Code) -> tuple[str, ...]:
    """Of those that a step can reach, the ones that attend, rotate or build a mask."""

    def has_seam(method: Any) -> bool:
        if not isinstance(method, types.FunctionType) or not inspect.isfunction(function := inspect.unwrap(method)):
            return False
        return any(compat.is_seam(name, function.__globals__.get(name)) for name in names_in(function.__code__))

    return tuple(name for name in code.names if has_seam(inspect.getattr_static(code.cls, name, None)))
