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
import sys
import types
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PretrainedConfig

from ... import compat
from ...ops.checks import KERNEL_DTYPES
from .families import OUTSIDE_THE_STEP, family_of
from .snapshot import Snapshot
from .wrappers import LIBRARIES, author, foreign_author, is_hub_kernel, is_own_method, unwrap_forward

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_IMMUTABLE = (numbers.Number, str, bytes, enum.Enum, range, os.PathLike, type)
_NOT_STATE = frozenset(vars(nn.Module())) - {"training"} | {"forward", *compat.OUTSIDE_A_REPLAY}
_LAYER_SOURCES = frozenset(
    {
        *(f"torch.nn.modules.{name}" for name in ("activation", "container", "dropout", "linear", "normalization")),
        *("torch.nn.modules.sparse", "transformers.activations", "transformers.pytorch_utils"),
        *("peft.tuners.lora.layer", "peft.tuners.lora.dora", "peft.utils.other"),
    }
)
_SAME_ATTENTION = ("sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")


def uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def _settings(device: torch.device, config: Any) -> tuple[Any, ...]:
    """What the process has set that a step follows."""
    matmul = torch.backends.cuda.matmul
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        uses_tf32(),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        torch.are_deterministic_algorithms_enabled(),
        torch._C._len_torch_dispatch_stack(),
        compat.attention_function(config),
    )


class Guards:
    """The model as it is now. It keeps the weights where a graph reads them, should a callback move the model."""

    def __init__(self, model: Any, device: torch.device, *, watch: bool = False) -> None:
        """With `watch`, it can later tell whether they `still_hold`."""
        self._model, self._device = model, device
        self._state: list[Any] = []
        self._found: dict[str, list[nn.Module]] = {}  # by what to say about them
        self._seen: dict[int, int] = {}
        self._classes: set[type] = set()
        self._module: nn.Module = model  # that is being visited
        self._containers: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        self._settings = _settings(device, model.config)
        self.autocast: torch.dtype | None = self._settings[0] or None  # that the step runs under

        self._check_process()
        self._check_model()
        self._visit(model)
        self.state: Hashable = (self._settings, self.autocast, *self._state)
        self._memory = [tensor.untyped_storage() for tensor in self._tensors]
        self._snapshot = Snapshot(self._containers, self._tensors) if watch else None

    @property
    def obstacles(self) -> list[str]:
        """Why the model must run its own forward. Each names what was found, who put it there, and any remedy."""
        names = {module: name for name, module in self._model.named_modules()} if self._found else {}

        def where(modules: list[nn.Module]) -> str:
            first = f"`{names[modules[0]]}`" if names.get(modules[0]) else "the model"
            others = len(set(modules)) - 1
            return f"{first} (like {others} more)" if others else first

        return [text.replace("{}", where(modules), 1) for text, modules in self._found.items()]

    def still_hold(self) -> bool:
        """Quick while nothing was touched. Otherwise the model is looked over again."""
        assert self._snapshot is not None
        if self._snapshot.is_current() and _settings(self._device, self._model.config) == self._settings:
            return True
        now = Guards(self._model, self._device, watch=True)
        self._snapshot = now._snapshot
        return now.state == self.state and not now._found

    def _refuse(self, text: str) -> None:
        """The module that is being visited takes the place of any `{}`."""
        self._found.setdefault(text, []).append(self._module)

    def _check_process(self) -> None:
        for hooks in (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks):
            self._containers.append(hooks)
            for hook in hooks.values():
                self._refuse(f"`{author(hook)}` is registered as a hook for all modules (remove it for the call)")
        for index in range(torch._C._len_torch_dispatch_stack()):
            mode = torch._C._get_dispatch_stack_at(index)
            self._refuse(f"the dispatch mode `{author(mode)}` is watching PyTorch's operations (leave it for the call)")

    def _check_model(self) -> None:
        model = self._model
        if (quantiser := getattr(model, "hf_quantizer", None)) is not None:
            self._refuse(f"the model is quantised, by {type(quantiser).__name__}")
        if model.dtype not in KERNEL_DTYPES:
            self._refuse(f"the weights are {model.dtype} (use float32, float16 or bfloat16)")
        for name in compat.STEP_METHODS:
            method = getattr(model, name)
            self._code(method, name)
            adapter = getattr(getattr(method, "__self__", None), "active_peft_config", None)
            if getattr(adapter, "is_prompt_learning", False):
                self._refuse("PEFT's adapter adds virtual tokens")
        if (attention := compat.attention_function(model.config)) is not None:
            self._code(attention, "the attention function")
        modeling = vars(sys.modules[type(model).__module__])
        self._containers += (modeling, *map(vars, type(model).__mro__[:-2]))
        for name, value in modeling.items():
            if isinstance(value, types.FunctionType | nn.Module | functools.partial) and name != "dataclass":
                self._state.append(self._code(value.forward if isinstance(value, nn.Module) else value, name))

    def _code(self, function: Any, name: str) -> Hashable:
        if (culprit := foreign_author(function)) is not None:
            self._refuse(f"`{name}` has been replaced with `{culprit}`")
            return None
        if isinstance(function, functools.partial):
            return self._code(function.func, name), self._freeze((function.args, function.keywords), name)
        return getattr(function, "__func__", function)

    def _tensor(self, tensor: torch.Tensor) -> Hashable:
        if type(tensor) is not nn.Parameter and type(tensor) is not torch.Tensor:
            self._refuse(f"{{}} has weights of type {type(tensor).__module__}.{type(tensor).__name__}")
        elif tensor.device != self._device:
            self._refuse(f"{{}} has weights on {tensor.device}, and the inputs are on {self._device} (use one device)")
        else:
            self._tensors.append(tensor)
            return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        return None

    def _is_new(self, value: Any) -> bool:
        """An object that was met before is noted by its place in the order of meeting."""
        known = len(self._seen)
        self._state.append(self._seen.setdefault(id(value), known))
        return len(self._seen) > known

    def _freeze(self, value: Any, name: str) -> Any:
        """Something that is equal exactly when the value is, or else an obstacle."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, dict | list | set):
            self._containers.append(value)
        if isinstance(value, dict):
            return tuple([(self._freeze(key, name), self._freeze(each, name)) for key, each in value.items()])
        if isinstance(value, list | tuple | set | frozenset):
            return tuple([self._freeze(each, name) for each in value])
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
        if not hasattr(value, "__dict__") or not (is_data or cls.__module__.partition(".")[0] in LIBRARIES):
            found = f"{{}} holds a {cls.__module__}.{cls.__qualname__} in `{name}`"
            return self._refuse(f"{found}, whose changes could not be seen (keep it on the model itself, or elsewhere)")
        if not self._is_new(value):
            return None
        if isinstance(value, PretrainedConfig):
            self._check_config(value)
        return cls, self._freeze(vars(value), name)

    def _check_config(self, config: Any) -> None:
        attention, settings = compat.attention_name(config), vars(config)
        if attention is not None and attention not in _SAME_ATTENTION:
            self._refuse(f'the attention implementation is {attention!r} (load with `attn_implementation="sdpa"`)')
        if settings.get("is_causal") is False or settings.get("use_bidirectional_attention"):
            self._refuse("the config says that the attention is not causal")
        for name in ("reorder_and_upcast_attn", "add_cross_attention"):
            if settings.get(name):
                self._refuse(f"the config sets `{name}`")

    def _check_class(self, cls: type[nn.Module]) -> None:
        if cls.__module__ not in _LAYER_SOURCES and cls.__module__ != type(self._model).__module__:
            self._refuse(f"{{}} is a {cls.__module__}.{cls.__name__}, which is not a known layer")
            return
        self._classes.add(cls)
        self._containers.append(vars(cls))
        self._state.append(self._code(cls.forward, f"{cls.__name__}.forward"))

    def _check_forward(self, module: nn.Module) -> None:
        """A replay runs the forward of the module's class."""
        forward = vars(module)["forward"]
        if "_hf_hook" in vars(module) or is_own_method(module, "forward", forward):
            return
        if is_hub_kernel(module):
            self._state.append(forward.__func__)
            return
        if module is self._model:
            forward, autocasts = unwrap_forward(module)
            for each in autocasts:
                if each.device == self._device.type:
                    self.autocast = each.fast_dtype if each._enabled else None
        if hasattr(forward, "_torchdynamo_orig_callable"):
            self._refuse("the `forward` of {} has been compiled (leave `torch.compile` out)")
        elif isinstance(forward, types.MethodType) and forward.__self__ is not module:
            self._refuse("the `forward` of {} belongs to another object, as after copying a wrapped model")
        elif forward is not None:
            self._refuse(f"the `forward` of {{}} has been replaced with `{author(forward)}`")

    def _check_training(self, module: nn.Module) -> None:
        rates = [value for name, value in vars(module).items() if "drop" in name or name == "p"]
        if any(isinstance(rate, numbers.Real) and rate != 0 for rate in rates) or hasattr(module, "layerdrop"):
            remedy = "call `model.eval()`, or under TRL set `disable_dropout=True`"
            self._refuse(f"{{}} is in training mode, where its dropout draws random numbers ({remedy})")
        checkpoints = getattr(module, "gradient_checkpointing", False)
        if checkpoints and (family_of(self._model).checkpoints_always or compat.checkpoints_without_gradients()):
            self._refuse("{} is in training mode, with gradient checkpointing (call `model.eval()`)")

    def _check_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        if "_hf_hook" in attributes:
            self._refuse("accelerate has offloaded the model or spread it over devices (load it onto one GPU)")
        if type(module) not in self._classes:
            self._check_class(type(module))
        if module._forward_hooks or module._forward_pre_hooks:
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
                if not compat.is_idle_hook(hook):
                    self._refuse(f"{{}} has a hook, `{author(hook)}` (remove it for the call)")
        if module.training:
            self._check_training(module)
        if "forward" in attributes:
            self._check_forward(module)
        if attributes.get("_compiled_call_impl") is not None:
            self._refuse("{} has been compiled (leave `torch.compile` out)")
        if "rope_type" in attributes and any(kind in str(attributes["rope_type"]) for kind in ("dynamic", "longrope")):
            self._refuse("the rotary embedding changes with the length")
        for function in compat.kernel_functions(module):
            self._containers.append(vars(function))
            if "forward" in vars(function) and not is_own_method(function, "forward", function.forward):
                if is_hub_kernel(function):
                    self._state.append(function.forward.__func__)
                else:
                    self._refuse(f"a function of {{}} has been replaced with `{author(function.forward)}`")

    def _visit(self, module: nn.Module) -> None:
        if not self._is_new(module):
            return
        outer, self._module = self._module, module
        attributes, state = vars(module), self._state
        self._check_module(module)
        self._containers += (attributes, module._forward_hooks, module._forward_pre_hooks)
        self._containers += (module._parameters, module._buffers, module._modules)
        state.append(type(module))
        # Other code leaves all sorts of things on the model itself, of which its forward reads few.
        read = _read_by_forward(type(module)) if module is self._model else attributes
        for name, value in attributes.items():
            if name not in _NOT_STATE and name in read:
                state += (name, value if type(value) in _PLAIN else self._freeze(value, name))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            state.append(None if tensor is None else self._tensor(tensor))
        for name, child in module._modules.items():
            if child is not None and name not in OUTSIDE_THE_STEP:
                state.append(name)
                self._visit(child)
        self._module = outer


def _read_by_forward(cls: type[nn.Module]) -> set[str]:
    return {"training", "config", *inspect.unwrap(cls.forward).__code__.co_names}
