"""The Python that a class's methods or a function can reach, and whose it is."""

import collections
import functools
import inspect
import numbers
import operator
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..fallbacks import Code as Cause
from ..fallbacks import Fallback
from ..hf import experts_api, modeling_api
from .wrappers import foreign_author, is_library

_CALL = ("forward", "__call__", "_call_impl", "__getattr__", "__getattribute__", *experts_api.EXPERT_METHODS)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "matmul", "pow")
_OPERATORS = ("__neg__", "__getitem__", *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")))
_SCALARS = (numbers.Number, str, type(None), torch.dtype)
_MUTABLE = (torch.Tensor, np.ndarray, functools.partial)

Places = dict[tuple[int, str], dict[str, Any]]  # by the id of a module's namespace, and a name in it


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
    if isinstance(value, functools.partialmethod):
        return value.func
    if isinstance(value, nn.Module):
        return modeling_api.without_module(value)
    return value if callable(value) and not isinstance(value, type) and not inspect.ismethoddescriptor(value) else None


def _is_shared_code(module: str) -> bool:
    """Whether names are followed into this file from others. The rest may call optional packages' kernels."""
    return module.startswith(("torch.nn.functional", *modeling_api.PLAIN_PYTORCH))


class GlobalNames:
    """Names in modules' namespaces, and what each stood for when this was made."""

    def __init__(self, places: Places) -> None:
        self._tables, self._keys = list(places.values()), [name for _, name in places]
        self.values = list(map(dict.get, self._tables, self._keys))

    def are_current(self) -> bool:
        return all(map(operator.is_, map(dict.get, self._tables, self._keys), self.values))


class Code:
    """Follows names from method to method, and into functions and PyTorch's modules, and notes what each stood for."""

    def __init__(self, root: Any, entrances: tuple[str, ...]) -> None:
        """`root` is a class, of which the methods named by `entrances` are called, or a function."""
        self.root = root
        self.names: set[str] = set()  # that the methods mention
        self.fallbacks: list[Fallback] = []
        self.places: Places = {}
        self._classes = {each: vars(each) for each in root.__mro__[:-1]} if isinstance(root, type) else {}
        self._found: list[Any] = []  # in classes
        self._tensor_methods: set[str] = set()
        for name in entrances:
            self._method(name)
        self._into(root, "")
        self._on_tensors(_OPERATORS if entrances else ())

        self.namespaces: dict[type, Mapping[str, Any]] = self._classes | {torch.Tensor: vars(torch.Tensor)}
        self._copies = {cls: dict(table) for cls, table in self.namespaces.items()}
        self._globals = GlobalNames(self.places)
        values = [*self._found, *self._globals.values]
        attributes = dict(self._class_attributes())
        # `data` can change in place, so the guards look into it in each call.
        self.data = {name: each for name, each in attributes.items() if not isinstance(each, _SCALARS)}
        self.data |= {f"partial {i}": each for i, each in enumerate(values) if isinstance(each, functools.partial)}
        scalars = (each for each in attributes.items() if each[0] not in self.data)
        self.state = (*(each for each in values if not isinstance(each, _MUTABLE)), *scalars)

    def is_current(self) -> bool:
        try:
            return self._globals.are_current() and self.namespaces == self._copies
        except (RuntimeError, ValueError):  # `==` met a tensor or an array that has been replaced
            return False

    def _refuse(self, text: str) -> None:
        self.fallbacks.append(Fallback(Cause.USER_CODE, text))

    def _class_attributes(self) -> Iterator[tuple[str, Any]]:
        """Those that the methods mention, and the public numbers and tensors, which other modules may read."""
        attributes = {name: each for table in reversed(self._classes.values()) for name, each in table.items()}
        for name, value in attributes.items():
            is_data = not name.startswith("__") and _function_of(value) is None and not hasattr(value, "__get__")
            if is_data and (name in self.names or (name[0] != "_" and isinstance(value, (*_SCALARS, torch.Tensor)))):
                yield name, value

    def _method(self, name: str) -> None:
        if name in self.names:
            return
        self.names.add(name)
        owner = next((each for each, table in self._classes.items() if name in table), None)
        if owner is None or (function := _function_of(vars(owner)[name])) is None:
            return
        self._found.append(function)
        if (culprit := foreign_author(function)) is None:
            return None if owner is nn.Module else self._follow(function, is_method=True)
        if is_library(owner.__module__):
            self._refuse(f"`{owner.__name__}.{name}` has been replaced with `{culprit}`")
        else:
            self._refuse(f"{{}} is a {owner.__module__}.{owner.__name__}, which has a `{name}` of its own")

    def _on_tensors(self, names: Iterable[str]) -> None:
        for name in sorted(vars(torch.Tensor).keys() & set(names) - self._tensor_methods):
            self._tensor_methods.add(name)
            if (function := _function_of(vars(torch.Tensor)[name])) is not None:
                self._found.append(function)
                if (culprit := foreign_author(function)) is not None:
                    self._refuse(f"`torch.Tensor.{name}` has been replaced with `{culprit}`")

    def _follow(self, function: Any, *, is_method: bool) -> None:
        function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType):
            return
        names = list(dict.fromkeys(names_in(function.__code__)))
        for name in names if is_method else ():
            self._method(name)
        self._on_tensors(names)
        tables = [function.__globals__]
        for table in tables:  # which grow by the modules that the function names, as in `nn.functional.silu`
            for name in filter(table.__contains__, names):
                if isinstance(module := table[name], types.ModuleType) and all(vars(module) is not x for x in tables):
                    is_followed = module.__name__.partition(".")[0] == "torch" or _is_shared_code(module.__name__)
                    tables += [vars(module)] * is_followed
                self._global(table, name, function.__module__, is_own=table is tables[0])

    def _global(self, table: dict[str, Any], name: str, home: str, *, is_own: bool) -> None:
        """`home` is the file of the function that names it, and `is_own` says that `table` is that file's."""
        if (id(table), name) in self.places:
            return
        self.places[id(table), name] = table
        if (function := _function_of(table[name])) is None:
            return
        if (culprit := foreign_author(function)) is None:
            return self._into(function, home)
        whole_name = name if is_own else f"{table['__name__']}.{name}"
        self._refuse(f"`{whole_name}` has been replaced with `{culprit}`")

    def _into(self, function: Any, home: str) -> None:
        module = str(getattr(function, "__module__", None))
        if not isinstance(function, type) and (module == home or _is_shared_code(module)):
            self._follow(function, is_method=False)


_known: weakref.WeakValueDictionary[tuple[Any, tuple[str, ...]], Code] = weakref.WeakValueDictionary()
_kept: collections.deque[Code] = collections.deque(
    maxlen=1024
)  # but none with a user's closure, which may hold a model


def reached_from(root: Any, methods: tuple[str, ...] = ()) -> Code:
    """What a call of this function can reach, or of these methods of a class."""
    code = _known.get((root, methods))
    if code is None or not code.is_current():
        code = _known[root, methods] = Code(root, methods)
        if not code.fallbacks and (isinstance(root, type) or foreign_author(root) is None):
            _kept.append(code)
    return code


def code_of(cls: type, more: tuple[str, ...] = ()) -> Code:
    """What a call of such a module can reach, or of `more` of its methods."""
    return reached_from(cls, _CALL + more)
