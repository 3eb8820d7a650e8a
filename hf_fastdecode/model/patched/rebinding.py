"""Copies a model's functions with some globals replaced, so that transformers itself is never patched.

A *seam* is a global that gets replaced: the table of attention functions, or a function for masks, RoPE or recurrence.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from ...hf import modeling_api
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


def _leads_to_a_seam(name: str, seen: dict[str, Any]) -> bool:
    """Whether this global is a function of the same file that hands its work to a seam."""
    function = modeling_api.without_module(seen.get(name))
    if not isinstance(function, types.FunctionType) or function.__globals__ is not seen:
        return False
    return any(modeling_api.pytorch_version(seen.get(each)) for each in names_in(function.__code__))


def _seams_of(function: Any) -> list[str]:
    seen = function.__globals__
    names = dict.fromkeys(names_in(function.__code__))
    return [name for name in names if modeling_api.is_seam(name, seen.get(name)) or _leads_to_a_seam(name, seen)]


def with_globals(function: Any, stand_in: Callable[[str, Any], Any]) -> Any:
    """Copies a function and its decorators, with each seam replaced by `stand_in(name, value)`."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        seen = dict(function.__globals__)
        for name in _seams_of(function):
            if modeling_api.is_seam(name, seen[name]):
                seen[name] = stand_in(name, seen[name])
            else:
                seen[name] = with_globals(modeling_api.without_module(seen[name]), stand_in)
        return _copy(function, seen, function.__closure__)
    cell = types.CellType(with_globals(inner, stand_in))
    closure = tuple(cell if _holds(each, inner) else each for each in function.__closure__ or ())
    return _copy(function, function.__globals__, closure)


@functools.lru_cache(maxsize=1024)
def methods_with_seams(code: Code) -> tuple[str, ...]:
    """The methods that a step can reach and that use a seam."""

    def has_seam(method: Any) -> bool:
        is_plain = isinstance(method, types.FunctionType) and inspect.isfunction(inspect.unwrap(method))
        return is_plain and bool(_seams_of(inspect.unwrap(method)))

    return tuple(name for name in code.names if has_seam(inspect.getattr_static(code.root, name, None)))
