"""Looks a model over before a call: for anything that a replay would skip, and for all that a graph would freeze.

A graph holds the addresses of the weights and the outcome of every Python decision. The *state* that a survey returns
lists both, so a graph is valid exactly while the state equals the one that it was captured in. New values in the same
tensors, as after an optimiser step, need no new graph. A state refers to no module and no tensor.
"""

import functools
import sys
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PretrainedConfig

from ... import compat
from ...ops.checks import KERNEL_DTYPES
from .families import OUTSIDE_THE_STEP, Unsupported

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_LIBRARIES = ("torch", "transformers", "peft", "kernels")
_LAYER_SOURCES = frozenset(
    {
        *(f"torch.nn.modules.{name}" for name in ("activation", "container", "dropout", "linear", "normalization")),
        *("torch.nn.modules.sparse", "transformers.activations", "transformers.pytorch_utils"),
        *("peft.tuners.lora.layer", "peft.tuners.lora.dora", "peft.utils.other"),
    }
)
_SAME_ATTENTION = ("sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")


class Survey(NamedTuple):
    state: Hashable
    memory: list[Any]  # keeps the weights where a graph reads them, should a callback move the model in mid-call


def _is_library_code(function: Any) -> bool:
    """Looks through decorators, which copy a function's name but not its globals."""
    if not isinstance(function, types.FunctionType):
        return isinstance(function, types.BuiltinFunctionType)
    inner = getattr(function, "__wrapped__", None)
    ours = function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
    return ours and (inner is None or _is_library_code(inner))


def is_own_method(module: nn.Module, name: str, value: Any) -> bool:
    """PEFT and accelerate undo a replacement by setting the class's own method on the instance."""
    is_bound = isinstance(value, types.MethodType) and value.__self__ is module
    return is_bound and value.__func__ is getattr(type(module), name, None)


class _Surveyor:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self.state: list[Any] = []
        self.memory: list[Any] = []
        self._configs: set[int] = set()
        self._classes: set[type] = set()

    def _where(self, module: nn.Module) -> str:
        name = next(name for name, each in self.model.named_modules() if each is module)
        return f"`{name}`" if name else "the model"

    def code(self, function: Any, name: str) -> Hashable:
        if isinstance(function, nn.Module):  # a function that the `kernels` package has wrapped
            function = function.forward
        while isinstance(function, types.MethodType | functools.partial):
            function = function.__func__ if isinstance(function, types.MethodType) else function.func
        if not _is_library_code(function):
            raise Unsupported(f"`{name}` has been replaced with other code")
        return function

    def _tensor(self, tensor: torch.Tensor) -> Hashable:
        if type(tensor) is not nn.Parameter and type(tensor) is not torch.Tensor:
            raise Unsupported(f"some weights are of type {type(tensor).__name__}")
        if tensor.device != self.device:
            raise Unsupported(f"some weights are on {tensor.device}, and the inputs on {self.device}")
        self.memory.append(tensor.untyped_storage())
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    def freeze(self, value: Any, name: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, dict):
            return tuple([(key, self.freeze(each, name)) for key, each in value.items()])
        if isinstance(value, list | tuple | set):
            return tuple([self.freeze(each, name) for each in value])
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, PretrainedConfig):
            if id(value) in self._configs:
                return None
            self._configs.add(id(value))
            _check_config(value)
            return self.freeze(vars(value), name)
        if isinstance(value, type):
            return value
        return self.code(value, name) if callable(value) else type(value)

    def _class(self, module: nn.Module) -> None:
        cls = type(module)
        if cls.__module__ not in _LAYER_SOURCES and cls.__module__ != type(self.model).__module__:
            raise Unsupported(f"{self._where(module)} is a {cls.__module__}.{cls.__name__}, which is not a known layer")
        self._classes.add(cls)
        self.state.append(self.code(cls.forward, f"{cls.__name__}.forward"))

    def _check_hooks(self, module: nn.Module) -> None:
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if not all(map(compat.is_idle_hook, hooks)):
            raise Unsupported(f"{self._where(module)} has a hook")

    def _check_training(self, module: nn.Module) -> None:
        rates = [value for name, value in vars(module).items() if "drop" in name or name == "p"]
        if any(isinstance(rate, int | float) and rate > 0 for rate in rates) or hasattr(module, "layerdrop"):
            raise Unsupported(f"{self._where(module)} is in training mode, where it draws random numbers")
        if getattr(module, "gradient_checkpointing", False):
            raise Unsupported(f"{self._where(module)} is in training mode, with gradient checkpointing")

    def visit(self, module: nn.Module) -> None:
        attributes, state = vars(module), self.state
        if "_hf_hook" in attributes:
            raise Unsupported("accelerate has offloaded the model or spread it over devices")
        if type(module) not in self._classes:
            self._class(module)
        if module._forward_hooks or module._forward_pre_hooks:
            self._check_hooks(module)
        if module.training:
            self._check_training(module)
        if "forward" in attributes and not is_own_method(module, "forward", attributes["forward"]):
            raise Unsupported(f"the `forward` of {self._where(module)} has been replaced")
        if attributes.get("_compiled_call_impl") is not None:
            raise Unsupported(f"{self._where(module)} has been compiled")
        if "rope_type" in attributes and any(kind in str(attributes["rope_type"]) for kind in ("dynamic", "longrope")):
            raise Unsupported("the rotary embedding changes with the length")

        state.append(type(module))
        # Other code leaves all sorts of things on the model itself, and its forward reads none of them.
        for name in ("training", "config") if module is self.model else attributes.keys() - _BOOKKEEPING:
            value = attributes[name]
            state += (name, value if type(value) in _PLAIN else self.freeze(value, name))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            state.append(None if tensor is None else self._tensor(tensor))
        for name, child in module._modules.items():
            if child is not None and name not in OUTSIDE_THE_STEP:
                state.append(name)
                self.visit(child)


def _check_config(config: Any) -> None:
    attention = compat.attention_name(config)
    if attention is not None and attention not in _SAME_ATTENTION:
        raise Unsupported(f"the attention implementation is {attention!r}")
    settings = vars(config)
    if settings.get("is_causal") is False or settings.get("use_bidirectional_attention"):
        raise Unsupported("the attention is not causal")
    for name in ("reorder_and_upcast_attn", "add_cross_attention"):
        if settings.get(name):
            raise Unsupported(f"the config sets `{name}`")


def _global_state(device: torch.device) -> Hashable:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Unsupported("a hook is registered for all modules")
    if torch._C._len_torch_dispatch_stack():
        raise Unsupported("a dispatch mode is watching PyTorch's operations")
    matmul = torch.backends.cuda.matmul
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        uses_tf32(),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        torch.are_deterministic_algorithms_enabled(),
    )


def uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def survey(model: Any, device: torch.device) -> Survey:
    """Raises `Unsupported` if the model, as it is now, must run its own forward."""
    surveyor = _Surveyor(model, device)
    if getattr(model, "hf_quantizer", None) is not None:
        raise Unsupported("the model is quantised")
    surveyor.visit(model)
    if model.dtype not in KERNEL_DTYPES:
        raise Unsupported(f"the weights are {model.dtype}")
    for name in compat.STEP_METHODS:
        method = getattr(model, name)
        surveyor.code(method, name)
        if getattr(getattr(getattr(method, "__self__", None), "active_peft_config", None), "is_prompt_learning", False):
            raise Unsupported("the adapter adds virtual tokens")
    functions = {"the attention function": compat.attention_function(model.config)}
    for name, value in vars(sys.modules[type(model).__module__]).items():
        if isinstance(value, types.FunctionType | nn.Module | functools.partial) and name != "dataclass":
            functions[name] = value
    surveyor.state += [surveyor.code(value, name) for name, value in functions.items() if value is not None]
    return Survey((_global_state(device), *surveyor.state), surveyor.memory)
