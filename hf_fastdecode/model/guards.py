"""Looks a model over before a call: for anything that a replay would skip, and for all that a graph would freeze.

A graph holds the addresses of the weights and the outcome of every Python decision. The guards' *state* lists both, so
a graph is valid exactly while the state equals the one that it was captured in. New values in the same tensors, as
after an optimiser step, need no new graph. A state refers to no module and no tensor.
"""

import dataclasses
import enum
import functools
import inspect
import numbers
import os
import types
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PretrainedConfig

from ..fallbacks import Code as Cause
from ..fallbacks import Fallback
from ..hf import attention_api, loops, modeling_api
from . import inspection, quirks, rope
from .code import Code, code_of, reached_from
from .snapshot import Snapshot
from .wrappers import foreign_author, is_hub_kernel, is_library, is_own_method, liger_forward, unwrap_forward

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_FIXED = (tuple, frozenset)
_COLLECTIONS = (dict, list, set, *_FIXED)
_IMMUTABLE = (numbers.Number, str, bytes, enum.Enum, range, os.PathLike, type)
_NOT_STATE = frozenset(vars(nn.Module())) - {"training"} | {
    "forward",
    "extra_repr",
    *modeling_api.OUTSIDE_A_REPLAY,
    *quirks.UNREAD_ATTRIBUTES,
}
_UNUSUAL = frozenset({"forward", modeling_api.KERNEL_FUNCTIONS, *inspection.TELLING_ATTRIBUTES})
_NEVER_CALLED = frozenset({nn.ModuleList, nn.ModuleDict, nn.ParameterDict})


def uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def process_settings(device: torch.device) -> tuple[Any, ...]:
    """What the process has set that a step follows."""
    matmul = torch.backends.cuda.matmul
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        uses_tf32(),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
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


class Guards:
    """The model as it is now. It keeps the weights where a graph reads them, should a callback move the model."""

    def __init__(self, model: Any, device: torch.device, *, watch: bool = False) -> None:
        """With `watch`, it can later tell whether they `still_hold`."""
        self._model, self._device, self._watch = model, device, watch
        self._state: list[Any] = []
        self._found: dict[Fallback, list[nn.Module]] = {}
        self._seen: dict[int, int] = {}  # an object that is met again is noted by its place in the order of meeting
        self._classes: set[type] = set()
        self._codes: list[Code] = []
        self._is_quantised = False
        self._module: nn.Module = model  # that is being visited
        self._containers: list[Any] = [*inspection.GLOBAL_HOOKS, *attention_api.function_tables()]
        self.tensors: list[torch.Tensor] = []  # all that a step may read
        self.towers = quirks.towers(model)
        self.rope_modules: list[nn.Module] = []  # that follow the length
        self._model_s_code = code_of(type(model), loops.STEP_METHODS)
        self._settings = process_settings(device)
        self.autocast: torch.dtype | None = self._settings[0] or None  # that the step runs under

        self._refuse(*inspection.in_process(), *inspection.in_model(model))
        for name in loops.STEP_METHODS:
            if name in vars(model):
                self._code(vars(model)[name], name)
        with torch._C.DisableTorchFunctionSubclass():  # through which a quantised weight is slow to tell its shape
            self._visit(model)
            self.storages = list(map(torch.Tensor.untyped_storage, self.tensors))
        self.state: Hashable = _State((self._settings, self.autocast, *self._state))
        self._snapshot = Snapshot(self._containers, self._codes, self.tensors) if watch else None

    @property
    def fallbacks(self) -> list[Fallback]:
        """Why the model must run its own forward."""
        names = {module: name for name, module in self._model.named_modules()} if self._found else {}

        def where(modules: list[nn.Module]) -> str:
            first = f"`{names[modules[0]]}`" if names.get(modules[0]) else "the model"
            others = len(set(modules)) - 1
            return f"{first} (like {others} more)" if others else first

        return [each._replace(text=each.text.replace("{}", where(modules), 1)) for each, modules in self._found.items()]

    @property
    def precision(self) -> torch.dtype:
        """That of a step's products. In a float32 model a quantised layer may still round its inputs."""
        dtype = self.autocast or self._model.dtype
        return torch.bfloat16 if self._is_quantised and dtype == torch.float32 else dtype

    def writes(self) -> int:
        """As PyTorch counts them. It misses those through `.data`."""
        with torch._C.DisableTorchFunctionSubclass():
            return sum(each._version for each in self.tensors if not each.is_inference())

    def serve(self, model: Any, device: torch.device) -> bool:
        """Whether they hold for another thread's call too. Not if that has run an encoder, whose hooks do anything."""
        is_same = model is self._model and device == self._device and not self.towers and not self._found
        return is_same and process_settings(device) == self._settings

    def still_hold(self) -> bool:
        """Quick while nothing was touched. Otherwise the model is looked over again."""
        assert self._snapshot is not None
        if self._snapshot.is_current() and process_settings(self._device) == self._settings:
            return True
        now = Guards(self._model, self._device, watch=True)
        if now.state != self.state or now._found:
            return False
        self._snapshot = now._snapshot
        return True

    def _refuse(self, *found: Fallback) -> None:
        """Notes fallbacks for the module that is being visited."""
        for each in found:
            self._found.setdefault(each, []).append(self._module)

    def _code(self, function: Any, name: str) -> Hashable:
        if (culprit := foreign_author(function)) is not None:
            self._refuse(Fallback(Cause.USER_CODE, f"`{name}` has been replaced with `{culprit}`"))
            return None
        if isinstance(function, functools.partial):
            return self._code(function.func, name), self._freeze((function.args, function.keywords), name)
        return getattr(function, "__func__", function)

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
        elif cls.__module__.partition(".")[0] in quirks.QUANTISING_LIBRARIES:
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
        if type(value) in _PLAIN:
            return value
        if id(value) in self._seen:  # as the config is, in most layers
            return self._seen[id(value)], None
        if isinstance(value, PretrainedConfig):  # for which each `isinstance` that fails is slow
            return self._object(value, name)
        if isinstance(value, _COLLECTIONS):
            if not isinstance(value, _FIXED):
                self._containers.append(value)
            if not value:
                return ()
            entries = (*value, *value.values()) if isinstance(value, dict) else value
            return tuple([each if type(each) in _PLAIN else self._freeze(each, name) for each in entries])
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, np.generic | np.ndarray) and value.dtype != object:
            self._containers += [value] if isinstance(value, np.ndarray) else []
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, _IMMUTABLE):
            return type(value), value
        if isinstance(value, RemovableHandle):
            return None
        if isinstance(value, nn.Module):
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
            found = f"{{}} holds a {cls.__module__}.{cls.__qualname__} in `{name}`"
            return self._refuse(
                Fallback(
                    Cause.USER_CODE,
                    f"{found}, whose changes could not be seen",
                    "keep it on the model itself, or elsewhere",
                )
            )
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, PretrainedConfig):
            self._state.append(functions := attention_api.registered_functions(value))
            for root in (cls, *filter(None, functions)):
                if (code := reached_from(root)) not in self._codes:
                    self._visit_code(code)
        return cls, self._freeze(vars(value), name)

    def _visit_code(self, code: Code) -> None:
        self._refuse(*code.fallbacks)
        self._codes.append(code)
        self._state.append(code.state)
        self._state += [self._freeze(value, name) for name, value in code.data.items()]

    def _visit_class(self, cls: type[nn.Module]) -> None:
        self._visit_code(code := self._model_s_code if cls is type(self._model) else code_of(cls))
        if not code.fallbacks:  # which are noted for each module of the class
            self._classes.add(cls)

    def _visit_forward(self, module: nn.Module) -> None:
        """A replay runs the forward of the module's class, so one on the instance must do the same."""
        forward = vars(module).get("forward")
        if forward is None or "_hf_hook" in vars(module) or is_own_method(module, "forward", forward):
            return
        if is_hub_kernel(module):
            return self._state.append(forward.__func__)
        if (liger := liger_forward(module)) is not None:
            return self._state.append(liger)
        if module is self._model:
            forward, autocasts = unwrap_forward(module)
            for each in autocasts:
                if each.device == self._device.type:
                    self.autocast = each.fast_dtype if each._enabled else None
        if forward is not None:
            self._refuse(inspection.of_forward(forward, module))

    def _visit_behaviour(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        """It runs for every module in every call, so a usual one passes through as few lines as can be."""
        cls, hooks = type(module), (attributes["_forward_hooks"], attributes["_forward_pre_hooks"])
        mentioned = frozenset(self._model_s_code.names) if module is self._model else None
        names, is_unusual = _layout(tuple(attributes), mentioned)
        self._containers += hooks
        if cls not in self._classes:
            self._visit_class(cls)
        if is_unusual or hooks[0] or hooks[1] or attributes["training"]:
            self._visit_unusual(module, attributes)
        state = self._state
        state.append(names)
        for name in names:
            value = attributes[name]
            state.append(value if type(value) in _PLAIN else self._freeze(value, name))

    def _visit_unusual(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        self._refuse(*inspection.in_module(module))
        if "forward" in attributes:
            self._visit_forward(module)
        for function in (
            attributes[modeling_api.KERNEL_FUNCTIONS].values() if modeling_api.KERNEL_FUNCTIONS in attributes else ()
        ):
            self._containers.append(vars(function))
            self._visit_forward(function)

    def _visit(self, module: nn.Module) -> None:
        seen, state = self._seen, self._state
        if id(module) in seen:
            state.append(seen[id(module)])
            return
        seen[id(module)] = len(seen)
        outer, self._module = self._module, module
        cls, attributes = type(module), vars(module)
        parameters, buffers, children = attributes["_parameters"], attributes["_buffers"], attributes["_modules"]
        state.append(cls)
        if "rope_type" in attributes and rope.follows_the_length(module):
            self.rope_modules.append(module)
            attributes, buffers = rope.without_choices(attributes), rope.without_choices(buffers)
        if cls in _NEVER_CALLED:
            self._containers.append(parameters if cls is nn.ParameterDict else children)
        else:
            self._visit_behaviour(module, attributes)
            if self._watch:  # A first parameter, buffer or child is only read if it replaces an attribute.
                self._containers += filter(None, (attributes, parameters, buffers, children))
        for name, tensor in (*parameters.items(), *buffers.items()) if buffers else parameters.items():
            state.append(name)
            state.append(None if tensor is None else self._tensor(tensor))
        for name, child in children.items():
            if child is not None and child not in self.towers:
                state.append(name)
                self._visit(child)
        self._module = outer


@functools.lru_cache(maxsize=1024)
def _layout(attributes: tuple[str, ...], mentioned: frozenset[str] | None) -> tuple[tuple[str, ...], bool]:
    """Which of a module's attributes are state, and whether any needs a closer look."""
    names = set(attributes) - _NOT_STATE
    if mentioned is not None:  # Other code leaves all sorts of things on the model, of which it reads few.
        names &= {"training", "config", *mentioned} - set(loops.STEP_METHODS)
    return tuple(sorted(names)), not _UNUSUAL.isdisjoint(attributes)
