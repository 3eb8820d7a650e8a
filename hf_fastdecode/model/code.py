"""The Python that a class's methods or a function can reach, and whose it is."""

import collections
import contextlib
import dis
import functools
import inspect
import logging
import numbers
import operator
import os
import sys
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
from ..hf.as_shipped import home_of
from .reasons import TRUST
from .wrappers import foreign_author, is_library, is_users

_CALL = ("forward", "__call__", "_call_impl", "__getattr__", "__getattribute__", *experts_api.EXPERT_METHODS)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "matmul", "pow")
_OPERATORS = ("__neg__", "__getitem__", *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")))
_SCALARS = (numbers.Number, str, type(None), torch.dtype)
_MUTABLE = (torch.Tensor, np.ndarray, functools.partial)

Places = dict[tuple[int, str], dict[str, Any]]  # by the id of a module's namespace, and a name in it


def _blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _blocks(constant)


def names_in(code: types.CodeType) -> Iterator[str]:
    return (name for block in _blocks(code) for name in block.co_names)


def _operands(code: types.CodeType, instruction: str) -> list[str]:
    """`names_in` has attributes too. In a script, `self.model` must not be taken for its global `model`."""
    found = (each for block in _blocks(code) for each in dis.get_instructions(block))
    return [each.argval for each in found if each.opname == instruction]


def contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # an empty one
        return cell.cell_contents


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


def weakly(value: Any) -> Any:
    """For a model's state, which must not keep the model alive through one of the user's closures."""
    return weakref.ref(value) if isinstance(value, types.FunctionType) and is_users(home_of(value)) else value


class _GlobalNames:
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
        self.words: set[str] = set()  # names and strings in all the code, by which it could read an attribute
        self.fallbacks: list[Fallback] = []
        self.cells: list[tuple[types.CellType, Any]] = []  # of the user's closures, with their contents
        self.users_data: dict[str, Any] = {}  # that the user's functions read from globals, closures and defaults
        self.users_classes: list[type] = []  # that they name
        self.has_users_code = False
        self.calls_other_modules = False  # than the model's, as where the `kernels` package has wrapped a function
        self._followed: set[Any] = set()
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
        self._globals = _GlobalNames(self.places)
        users = set(map(id, self.users_data.values()))
        values = [each for each in (*self._found, *self._globals.values) if id(each) not in users]
        attributes = dict(self._class_attributes())
        # `data` can change in place, so the guards look into it in each call.
        self.data = {name: each for name, each in attributes.items() if not isinstance(each, _SCALARS)}
        self.data |= {f"partial {i}": each for i, each in enumerate(values) if isinstance(each, functools.partial)}
        scalars = (each for each in attributes.items() if each[0] not in self.data)
        self.state = (*(weakly(each) for each in values if not isinstance(each, _MUTABLE)), *scalars)
        self.data |= self.users_data

    def mentions(self, name: str) -> bool:
        """Also as the end of a name that is put together, as in `f"{kind}_inv_freq"`."""
        ends = (name[place:] for place, letter in enumerate(name) if letter == "_")
        return name in self.words or not self.words.isdisjoint(ends)

    def is_current(self) -> bool:
        try:
            is_same = all(contents(cell) is value for cell, value in self.cells)
            return is_same and self._globals.are_current() and self.namespaces == self._copies
        except (RuntimeError, ValueError):  # `==` met a tensor or an array that has been replaced
            return False

    def _refuse(self, text: str, *, is_model_code: bool = False) -> None:
        self.fallbacks.append(
            Fallback(Cause.UNTRUSTED, text, TRUST) if is_model_code else Fallback(Cause.USER_CODE, text)
        )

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
        for owner, table in self._classes.items():
            if name not in table:
                continue
            if (function := _function_of(table[name])) is None:
                return
            self._found.append(function)
            if (culprit := foreign_author(function)) is not None:
                text = f"{{}} is a {owner.__module__}.{owner.__name__}, which has a `{name}` of its own"
                if is_library(owner.__module__):
                    text = f"`{owner.__name__}.{name}` has been replaced with `{culprit}`"
                self._refuse(text, is_model_code=owner is not nn.Module and inspect.isfunction(function))
            if owner is not nn.Module:
                self._follow(function, is_method=True)
            if culprit is None and "super" not in getattr(getattr(function, "__code__", None), "co_names", ()):
                return

    def _on_tensors(self, names: Iterable[str]) -> None:
        for name in sorted(vars(torch.Tensor).keys() & set(names) - self._tensor_methods):
            self._tensor_methods.add(name)
            self.words.add(name)
            if (function := _function_of(vars(torch.Tensor)[name])) is not None:
                self._found.append(function)
                if (culprit := foreign_author(function)) is not None:
                    self._refuse(f"`torch.Tensor.{name}` has been replaced with `{culprit}`")

    def _follow(self, function: Any, *, is_method: bool) -> None:
        """The libraries' decorators are passed over."""
        if (inner := getattr(function, "__wrapped__", None)) is not None:
            self._follow(inner, is_method=is_method)
        if not isinstance(function, types.FunctionType) or (function, is_method) in self._followed:
            return
        if not (is_own := is_users(home_of(function))) and inner is not None:
            return
        self._followed.add((function, is_method))
        names = list(dict.fromkeys(names_in(function.__code__)))
        strings = [x for each in _blocks(function.__code__) for x in each.co_consts if type(x) is str]
        self.words.update(names, strings)
        for name in names if is_method or is_own else ():
            self._method(name)
        self._on_tensors(names)
        tables, loaded = [function.__globals__], names
        if is_own:  # which may look a name up by a string
            tables += self._surroundings(function, is_method=is_method)
            names, loaded = (
                [*names, *strings],
                [*_operands(function.__code__, "LOAD_GLOBAL"), *strings * ("globals" in names)],
            )
        for table in tables:  # which grow by the modules that the function names, as in `nn.functional.silu`
            for name in loaded if table is tables[0] else names:
                if name not in table and is_users(table.get("__name__", "")):  # It may be defined later.
                    self.places[id(table), name] = table
                elif name in table:
                    if isinstance(module := table[name], types.ModuleType) and all(
                        vars(module) is not x for x in tables
                    ):
                        is_followed = module.__name__.partition(".")[0] == "torch" or _is_shared_code(module.__name__)
                        tables += [vars(module)] * (is_followed or (is_own and is_users(module.__name__)))
                    self._global(table, name, function.__module__, is_own=table is tables[0])

    def _users_value(self, name: str, value: Any, *, is_method: bool = False) -> None:
        """Something that a function of the user's reads."""
        is_code = inspect.isroutine(value) and not isinstance(value, types.MethodType)
        if is_code or hasattr(value, "__wrapped__"):
            self._found.append(value)
            if foreign_author(value) or is_method:
                self._follow(value, is_method=is_method)
            else:
                self._into(value, "")
        elif isinstance(value, type):
            self._found.append(value)
            self.users_classes.append(value)
        elif not isinstance(value, types.ModuleType | logging.Logger):
            self.users_data[f"{name} {len(self.users_data)}"] = value

    def _surroundings(self, function: types.FunctionType, *, is_method: bool) -> list[dict[str, Any]]:
        """Notes what else than globals a function of the user's can read. Returns the Python modules among that."""
        self.has_users_code, code = True, function.__code__
        cells = [(cell, contents(cell)) for cell in function.__closure__ or ()]
        self.cells += cells
        for name, (_, value) in zip(code.co_freevars, cells, strict=True):
            self._users_value(name, value, is_method=is_method)
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if not isinstance(value, _SCALARS):
                self._users_value("a default", value)
        if any(not name.startswith("__") for name in vars(function)):
            self._users_value("its attributes", vars(function))
        if not {"environ", "getenv"}.isdisjoint(names_in(code)):
            self._users_value("the environment", os.environ._data)  # type: ignore[attr-defined]
        imported = _operands(code, "IMPORT_NAME")
        self.places |= {(id(sys.modules), name): sys.modules for name in imported}
        modules = (*map(sys.modules.get, imported), *(value for _, value in cells))
        return [vars(each) for each in modules if isinstance(each, types.ModuleType) and is_users(each.__name__)]

    def _global(self, table: dict[str, Any], name: str, home: str, *, is_own: bool) -> None:
        """`home` is the file of the function that names it, and `is_own` says that `table` is that file's."""
        if (id(table), name) in self.places:
            return
        self.places[id(table), name], file = table, str(table.get("__name__"))
        if is_users(file):
            return self._users_value(name, table[name])
        self.calls_other_modules |= isinstance(table[name], nn.Module)
        if (function := _function_of(table[name])) is None:
            return
        if (culprit := foreign_author(function)) is None:
            return self._into(function, home)
        is_model_code = file.startswith("transformers.models.") and inspect.isfunction(function)
        self._refuse(
            f"`{name if is_own else f'{file}.{name}'}` has been replaced with `{culprit}`", is_model_code=is_model_code
        )
        if is_model_code:
            self._follow(function, is_method=False)

    def _into(self, function: Any, home: str) -> None:
        module = str(getattr(function, "__module__", None))
        if not isinstance(function, type) and (module == home or _is_shared_code(module)):
            self._follow(function, is_method=False)


_known: weakref.WeakValueDictionary[tuple[Any, tuple[str, ...]], Code] = weakref.WeakValueDictionary()
_kept: collections.deque[Code] = collections.deque(maxlen=1024)  # but none with the user's data, which may hold a model


def reached_from(root: Any, methods: tuple[str, ...] = ()) -> Code:
    """What a call of this function can reach, or of these methods of a class."""
    code = _known.get((root, methods))
    if code is None or not code.is_current():
        code = _known[root, methods] = Code(root, methods)
        is_harmless = not code.users_data and all(each.code is Cause.UNTRUSTED for each in code.fallbacks)
        if is_harmless and (isinstance(root, type) or foreign_author(root) is None):
            _kept.append(code)
    return code


def named_by(words: set[str], cls: type) -> tuple[str, ...]:
    """The methods and attributes of one of the user's classes that code with these `words` may use."""
    own = dict.fromkeys(name for each in cls.__mro__ if is_users(each.__module__) for name in vars(each))
    is_module, may_compute_names = issubclass(cls, nn.Module), "getattr" in words and not hasattr(cls, "generate")

    def is_used(name: str) -> bool:
        if not name.startswith("__"):
            return name in words or may_compute_names or not is_module
        return inspect.isfunction(inspect.getattr_static(cls, name)) and not (is_module and name == "__init__")

    return tuple(filter(is_used, own))


def code_of(cls: type, more: tuple[str, ...] = ()) -> Code:
    """What a call of such a module can reach, or of `more` of its methods."""
    return reached_from(cls, _CALL + more)
