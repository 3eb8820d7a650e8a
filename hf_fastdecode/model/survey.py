"""Looks a model over: for anything that a replay would skip, and for all that a graph would freeze.

A graph holds the addresses of the weights and the outcome of every Python decision. A model's *state* lists both, so
a graph is valid exactly while the state equals the one that it was captured in. New values in the same tensors, as
after an optimiser step, need no new graph. A state refers to no module and no tensor.
"""

import dataclasses
import enum
import functools
import inspect
import itertools
import numbers
import os
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PretrainedConfig

from ..fallbacks import Code as Cause
from ..fallbacks import Fallback
from ..hf import attention_api, loops, modeling_api, quantisers
from . import hooks, inspection, quirks, rope
from .code import Code, Places, code_of, named_by, reached_from, weakly
from .formats import compressed_tensors, deferring, forwards, keeping
from .formats.repacking import Repacked
from .reasons import TRUST
from .snapshot import Snapshot
from .wrappers import foreign_author, is_hub_kernel, is_library, is_own_method, is_users, liger_forward, unwrap_forward

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_FIXED = (tuple, frozenset)
_COLLECTIONS = (dict, list, set, *_FIXED)
_IMMUTABLE = (numbers.Number, str, bytes, enum.Enum, range, os.PathLike, type)
_NOT_STATE = frozenset(vars(nn.Module())) - {"training"} | {
    "forward",
    "extra_repr",
    "hf_quantizer",
    *modeling_api.OUTSIDE_A_REPLAY,
    *quirks.UNREAD_ATTRIBUTES,
}
_UNUSUAL = frozenset({"forward", modeling_api.KERNEL_FUNCTIONS, *inspection.TELLING_ATTRIBUTES})
_NEVER_CALLED = frozenset({nn.ModuleList, nn.ModuleDict, nn.ParameterDict})
OF_CALLS = (Cause.USER_CODE, Cause.UNTRUSTED, Cause.TRAINING)  # which matter only in a module that is called


def uses_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def process_settings(device: torch.device) -> tuple[Any, ...]:
    """What the process has set that a step follows. It is read after every hook, and `torch.backends` is slow."""
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        uses_tf32(),
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_fp16_accumulation(),
        torch._C._get_blas_preferred_backend(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch._C._len_torch_dispatch_stack(),
        len(inspection.function_modes()),
    )


class _State(tuple[Any, ...]):
    """It is hashed by its length alone: a model has few states, and comparing two is quicker than hashing one."""

    __hash__ = tuple.__len__


class _Watched(NamedTuple):
    """What one module's own code reads."""

    containers: list[Any]
    tensors: list[torch.Tensor]
    places: Places


class Survey:
    """The model as it is now. It keeps the weights where a graph reads them, should a callback move the model."""

    def __init__(
        self, model: Any, device: torch.device, *, watch: bool = False, trust: bool = False, among_hooks: bool = False
    ) -> None:
        """With `watch`, it notes what to compare later. With `trust`, it admits the user's model code.

        Hooks often leave their results on modules. So `among_hooks`, only the attributes that some code names count.
        """
        self._among_hooks, self._read = among_hooks, dict[Any, tuple[str, ...]]()
        self.has_trusted_code = False  # which may read anything, and depend on a prompt's padding and shape
        self._held: list[nn.Module] = []  # other than as a child, so that code reaches them and not their copies
        self._users_classes: dict[type, None] = {}
        self._model, self._device, self._watch, self._trust = model, device, watch, trust
        self._state: list[Any] = []
        self._states_of_code: list[Any] = []
        self.hooked: dict[nn.Module, hooks.Hooked] = {}  # which is no part of the state, so that it needs no new proof
        self.barred: set[nn.Module] = set()  # modules that rule a replay out if the step uses them
        self.has_untrusted_functions = False  # for attention, masks or experts. They may not run for an analysis.
        self._has_global_hooks = any(hooks.GLOBAL_HOOKS)
        self._watched: dict[nn.Module, _Watched] = {}
        self._places: Places = {}
        self._found: dict[Fallback, list[nn.Module]] = {}
        self._seen: dict[int, int] = {}  # an object that is met again is noted by its place in the order of meeting
        self._classes: set[type] = set()
        self._library_classes: set[type] = set()  # of objects that are no more than their attributes
        self._codes: list[Code] = []
        self._is_quantised = False
        self._module: nn.Module = model  # that is being visited
        self._containers: list[Any] = [*hooks.GLOBAL_HOOKS, *attention_api.function_tables()]
        self.tensors: list[torch.Tensor] = []  # all that a step may read
        self.towers = quirks.towers(model)
        self.rope_modules: list[nn.Module] = []  # that follow the length
        self._model_s_code = code_of(type(model), loops.STEP_METHODS)
        # Whether trusted code prepares each step's inputs.
        self.has_own_steps = trust and any(
            foreign_author(getattr(type(model), name, len)) for name in loops.STEP_METHODS
        )
        self._settings = process_settings(device)
        self.autocast: torch.dtype | None = self._settings[0] or None  # that the step runs under

        self._refuse(*inspection.in_process(), *inspection.in_model(model))
        for name in loops.STEP_METHODS:
            if name in vars(model):
                self._code(vars(model)[name], name)
        with torch._C.DisableTorchFunctionSubclass():  # through which a quantised weight is slow to tell its shape
            self._visit(model)
            if self.has_trusted_code:
                self._visit_what_trusted_code_names()
            self.storages = list(map(torch.Tensor.untyped_storage, self.tensors))
        self.state: Hashable = _State((self._settings, self.autocast, *self._states_of_code, *self._state))
        self._snapshot = Snapshot(self._containers, self.tensors, self._places, self._codes) if watch else None

    def _refuse(self, *found: Fallback) -> None:
        """Notes fallbacks for the module that is being visited."""
        for each in found:
            if self._trust and each.code is Cause.UNTRUSTED:
                self.has_trusted_code = True
                continue
            self._found.setdefault(each, []).append(self._module)
            if each.code in OF_CALLS and self._module is not self._model:
                self.barred.add(self._module)

    def _code(self, function: Any, name: str) -> Hashable:
        if isinstance(function, functools.partial):
            return self._code(function.func, name), self._freeze((function.args, function.keywords), name)
        function = getattr(function, "__func__", function)
        if (culprit := foreign_author(function)) is not None:
            text = f"`{name}` has been replaced with `{culprit}`"
            is_model_code = inspect.isfunction(function) and name not in loops.STEP_METHODS
            self._refuse(Fallback(Cause.UNTRUSTED, text, TRUST) if is_model_code else Fallback(Cause.USER_CODE, text))
            if self._trust and is_model_code:
                self._visit_root(function)
        return weakly(function)

    def _tensor(self, tensor: torch.Tensor) -> Hashable:
        cls = type(tensor)
        if tensor.device != self._device:
            self._refuse(
                Fallback(
                    Cause.WEIGHTS,
                    f"{{}} has weights on {tensor.device}, and the inputs are on {self._device}",
                    "use one device",
                )
            )
        elif cls is nn.Parameter or cls is torch.Tensor:
            self.tensors.append(tensor)
            return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        elif cls is Repacked or cls.__module__.partition(".")[0] in quantisers.REPLAYED_LIBRARIES:
            return self._quantised(tensor)
        else:
            self._refuse(Fallback(Cause.WEIGHTS, f"{{}} has weights of type {cls.__module__}.{cls.__name__}"))
        return None

    def _quantised(self, tensor: torch.Tensor) -> Hashable:
        """Its scales and settings are attributes. So are its values, if it only wraps other tensors."""
        cls, attributes = type(tensor), vars(tensor)
        self._is_quantised = True
        self._containers.append(attributes)
        state = [(name, self._freeze(each, name)) for name, each in attributes.items() if name != quirks.OWNER]
        if hasattr(cls, "__tensor_flatten__"):
            return cls, tensor.dtype, tensor.shape, *state
        self.tensors.append(tensor)
        return cls, tensor.data_ptr(), tensor.dtype, tensor.shape, *state

    def _freeze(self, value: Any, name: str) -> Any:
        """Something that is equal exactly when the value is, or else it notes a fallback."""
        if (cls := type(value)) in _PLAIN:
            return value
        if cls is torch.Tensor:
            return self._tensor(value)
        if id(value) in self._seen:  # as the config is, in most layers
            return self._seen[id(value)], None
        if cls in self._library_classes:  # as bitsandbytes' state is, twice in every layer
            self._seen[id(value)] = len(self._seen)
            return cls, self._freeze(vars(value), name)
        if isinstance(value, PretrainedConfig):  # for which each `isinstance` that fails is slow
            return self._object(value, name)
        if isinstance(value, _COLLECTIONS):
            if not isinstance(value, _FIXED):
                self._containers.append(value)
            entries = (*value, *value.values()) if isinstance(value, dict) else value
            if self._trust and is_users(cls.__module__):
                self._note_users_class(cls)
                entries = (*entries, getattr(value, "__dict__", None))
            return tuple([each if type(each) in _PLAIN else self._freeze(each, name) for each in entries])
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, np.generic | np.ndarray) and value.dtype != object:
            self._containers += [value] if isinstance(value, np.ndarray) else []
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, _IMMUTABLE):
            self._note_users_class(value if isinstance(value, type) else cls)
            return cls, value
        if isinstance(value, RemovableHandle):
            return None
        if isinstance(value, nn.Module):
            self._held.append(value)
            return self._visit(value)
        if isinstance(value, types.MethodType):
            return self._code(value, name), self._freeze(value.__self__, name)
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            return self._code(value, name)
        return self._object(value, name)

    def _object(self, value: Any, name: str) -> Any:
        cls = type(value)
        is_data = isinstance(value, PretrainedConfig | types.SimpleNamespace) or dataclasses.is_dataclass(cls)
        if not hasattr(value, "__dict__") or not (is_data or is_library(cls.__module__)):
            text = f"{{}} holds a {cls.__module__}.{cls.__qualname__} in `{name}`, whose changes could not be seen"
            if not is_users(cls.__module__) or not hasattr(value, "__dict__") or vars(cls).get("__slots__"):
                return self._refuse(Fallback(Cause.USER_CODE, text, "keep it on the model itself, or elsewhere"))
            self._refuse(Fallback(Cause.UNTRUSTED, text, TRUST))
            if not self._trust:
                return None
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, PretrainedConfig):
            # Only loading reads a config's `quantization_config`, so it is marked as seen and is not guarded.
            self._seen.setdefault(id(vars(value).get("quantization_config", value)), len(self._seen))
            self._state.append(functions := attention_api.registered_functions(value))
            self.has_untrusted_functions |= not self._trust and any(map(foreign_author, filter(None, functions)))
            for root in (cls, *filter(None, functions)):
                self._visit_root(root)
        elif is_library(cls.__module__):
            self._library_classes.add(cls)
        self._note_users_class(cls)
        return cls, self._freeze(vars(value), name)

    def _visit_root(self, root: Any, methods: tuple[str, ...] = ()) -> None:
        if (code := reached_from(root, methods)) not in self._codes:
            self._visit_code(code)

    def _visit_what_trusted_code_names(self) -> None:
        """It may use the methods of any class of the user's that it can reach, and any attribute of the model."""
        count, words = 0, set[str]()
        while count < len(self._codes):
            count, own = len(self._codes), [each for each in self._codes if each.has_users_code]
            words = words.union(*(each.words for each in own))
            for cls in dict.fromkeys([*self._users_classes, *(cls for each in own for cls in each.users_classes)]):
                if names := named_by(words, cls):
                    self._visit_root(cls, names)
        attributes = vars(self._model)
        for name in sorted(words & attributes.keys() - _NOT_STATE - set(loops.STEP_METHODS)):
            self._state += (name, self._freeze(attributes[name], name))
        if any(each in self.hooked or each in self.barred for held in self._held for each in held.modules()):
            text = "trusted code calls a module that has hooks or code of its own, and holds it other than as a child"
            self._refuse(Fallback(Cause.USER_CODE, text))

    def _visit_code(self, code: Code) -> None:
        self._refuse(*code.fallbacks)
        if self._has_global_hooks and code.calls_other_modules:
            self._refuse(
                Fallback(Cause.USER_CODE, "a hook for all modules would also see those of the `kernels` package")
            )
        self._codes.append(code)
        if self._admits(code):
            self._states_of_code += (code.state, *(self._freeze(value, name) for name, value in code.data.items()))

    def _admits(self, code: Code) -> bool:
        return all(self._trust and each.code is Cause.UNTRUSTED for each in code.fallbacks)

    def _visit_class(self, cls: type[nn.Module]) -> None:
        self._visit_code(code := self._model_s_code if cls is type(self._model) else code_of(cls))
        if self._module not in self.barred and self._admits(code):  # Otherwise each such module gets its fallbacks.
            self._classes.add(cls)
        self._note_users_class(cls)

    def _note_users_class(self, cls: type) -> None:
        if self._trust and is_users(cls.__module__):
            self._users_classes[cls] = None

    def _visit_forward(self, module: nn.Module) -> None:
        """A replay runs the forward of the module's class, so one on the instance must do the same."""
        forward = vars(module).get("forward")
        if forward is None or "_hf_hook" in vars(module) or is_own_method(module, "forward", forward):
            return
        if is_hub_kernel(module):
            return self._state.append(forward.__func__)
        if (known := liger_forward(module) or forwards.forward_of(module)) is not None:
            return self._state.append(known)
        if module is self._model:
            forward, autocasts = unwrap_forward(module)
            for each in autocasts:
                if each.device == self._device.type:
                    self.autocast = each.fast_dtype if each._enabled else None
        if forward is not None:
            self._refuse(inspection.of_forward(forward, module))

    def _visit_behaviour(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        """It runs for every module in every call, so a usual one passes through as few lines as can be."""
        cls, tables = type(module), (attributes["_forward_hooks"], attributes["_forward_pre_hooks"])
        mentioned = frozenset(self._model_s_code.names) if module is self._model else None
        names, is_unusual = _layout(tuple(attributes), mentioned)
        self._containers += tables
        if cls not in self._classes:
            self._visit_class(cls)
        if is_unusual or tables[0] or tables[1] or attributes["training"] or self._has_global_hooks:
            self._visit_unusual(module, attributes)
            if (hooked := hooks.hooks_on(module)) is not None:
                self.hooked[module] = hooked
        if self._among_hooks:
            names = self._read_attributes(module, names)
        state = self._state
        state.append(names)
        for name in names:
            value = attributes[name]
            state.append(value if type(value) in _PLAIN else self._freeze(value, name))

    def _read_attributes(self, module: nn.Module, names: tuple[str, ...]) -> tuple[str, ...]:
        if (key := (type(module), names)) not in self._read:
            self._read[key] = tuple(name for name in names if any(code.mentions(name) for code in self._codes))
        names = self._read[key]
        if module in self.hooked:  # whose table of attributes may change in every step
            watched = {*names, *_UNUSUAL, *code_of(type(module)).names}
            self._places |= {(id(module), name): vars(module) for name in watched}
        return names

    def _visit_unusual(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        self._refuse(*inspection.in_module(module))
        if "forward" in attributes:
            self._visit_forward(module)
        for function in (
            attributes[modeling_api.KERNEL_FUNCTIONS].values() if modeling_api.KERNEL_FUNCTIONS in attributes else ()
        ):
            self._containers.append(vars(function))
            self._visit_forward(function)

    def _visit_packed(self, module: nn.Module, attributes: dict[str, Any], storage: Any) -> None:
        """A linear layer with our forward, which reads none of its library's code and attributes."""
        tables = [attributes[name] for name in ("_forward_hooks", "_forward_pre_hooks", "_parameters", "_buffers")]
        has_hooks = tables[0] or len(tables[1]) > (deferring.HOOK_KEY in tables[1]) or self._has_global_hooks
        if has_hooks or not attributes.keys().isdisjoint(inspection.TELLING_ATTRIBUTES):
            self._refuse(*inspection.in_module(module))
            if (hooked := hooks.hooks_on(module)) is not None:
                self.hooked[module] = hooked
        self._containers += tables if self._among_hooks and module in self.hooked else [*tables, attributes]
        self._state.append(storage)

    def _visit(self, module: nn.Module) -> None:
        seen, state = self._seen, self._state
        if id(module) in seen:
            state.append(seen[id(module)])
            return
        seen[id(module)] = known = len(seen)
        outer, self._module, start = self._module, module, len(state)
        marks = len(self._containers), len(self.tensors), len(self._places)
        cls, attributes = type(module), vars(module)
        parameters, buffers, children = attributes["_parameters"], attributes["_buffers"], attributes["_modules"]
        state.append(cls)
        if not isinstance(parameters, dict):
            self._refuse(Fallback(Cause.WEIGHTS, f"{{}} keeps its weights in a {type(parameters).__name__}"))
            parameters = buffers = {}
        if "rope_type" in attributes and rope.follows_the_length(module):
            self.rope_modules.append(module)
            attributes, buffers = rope.without_choices(attributes), rope.without_choices(buffers)
        if "forward" in attributes and (storage := keeping.storage_of(module)) is not None:
            self._visit_packed(module, attributes, storage)
            parameters = {name: each for name, each in parameters.items() if name != compressed_tensors.SHAPE}
        elif cls in _NEVER_CALLED and not self._trust:
            self._containers.append(parameters if cls is nn.ParameterDict else children)
        else:
            self._visit_behaviour(module, attributes)
            if self._watch:  # A first parameter, buffer or child is only read if it replaces an attribute.
                whole = None if self._among_hooks and module in self.hooked else attributes
                self._containers += filter(None, (whole, parameters, buffers, children))
        for name, tensor in (*parameters.items(), *buffers.items()) if buffers else parameters.items():
            state.append(name)
            state.append(None if tensor is None else self._tensor(tensor))
        if self._watch:
            self._note_watched(module, *((0, 0, 0) if module is self._model else marks))
        for name, child in children.items():
            if child is not None and child not in self.towers:
                state.append(name)
                self._visit(child)
        self._module = outer
        if module in self.barred:  # A step cannot read it, so however it changes, the model keeps its state.
            state[start:] = [tuple(each for each, modules in self._found.items() if module in modules)]
            del self.tensors[marks[1] :]  # The checksum keeps addresses, and these may be freed in this state.
            while len(seen) > known + 1:
                seen.popitem()

    def _note_watched(self, module: nn.Module, containers: int, tensors: int, places: int) -> None:
        """All that has been found since there were so many of each."""
        own = dict(itertools.islice(self._places.items(), places, None)) if places < len(self._places) else {}
        self._watched[module] = _Watched(self._containers[containers:], self.tensors[tensors:], own)


@functools.lru_cache(maxsize=1024)
def _layout(attributes: tuple[str, ...], mentioned: frozenset[str] | None) -> tuple[tuple[str, ...], bool]:
    """Which of a module's attributes are state, and whether any needs a closer look."""
    names = set(attributes) - _NOT_STATE
    if mentioned is not None:  # Other code leaves all sorts of things on the model, of which it reads few.
        names &= {"training", "config", *mentioned} - set(loops.STEP_METHODS)
    return tuple(sorted(names)), not _UNUSUAL.isdisjoint(attributes)
