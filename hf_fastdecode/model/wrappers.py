"""What other libraries put in the place of a module's `forward`, and whose code a function is."""

import functools
import inspect
import sys
import types
from typing import Any, NamedTuple

import torch
from torch import nn

from ..hf import modeling_api, quantisers
from ..hf.as_shipped import ADDITIONS, home_of

_LIBRARIES = {"torch", "transformers", "peft", "kernels", "liger_kernel", "huggingface_hub", "numpy", "hf_fastdecode"}
_LIBRARIES |= quantisers.REPLAYED_LIBRARIES
_PYTHON = sys.stdlib_module_names - {"unittest"}


def is_library(module: str) -> bool:
    """Whether a replay trusts the code of this Python module to have no effect that a trace cannot see."""
    return module.partition(".")[0] in _LIBRARIES or module == ADDITIONS


def is_users(module: str) -> bool:
    """Whether it is neither such a library's nor Python's own."""
    return not is_library(module) and module.partition(".")[0] not in _PYTHON


def foreign_author(function: Any) -> str | None:
    """The name of the first piece of `function` that is not the libraries' own, looking through decorators."""
    while isinstance(function, types.MethodType | functools.partial):
        function = function.__func__ if isinstance(function, types.MethodType) else function.func
    if isinstance(function, types.BuiltinFunctionType):
        return None
    is_function = isinstance(function, types.FunctionType)
    home = home_of(function) if is_function else type(function).__module__
    if is_users(home):
        return f"{home}.{function.__code__.co_name if is_function else type(function).__qualname__}"
    return foreign_author(function.__wrapped__) if hasattr(function, "__wrapped__") else None


def author(function: Any) -> str:
    while isinstance(function, types.MethodType | functools.partial):
        function = function.__func__ if isinstance(function, types.MethodType) else function.func
    if isinstance(function, types.FunctionType):
        return foreign_author(function) or f"{home_of(function)}.{function.__code__.co_name}"
    named = function if hasattr(function, "__qualname__") else type(function)
    return foreign_author(function) or f"{named.__module__}.{named.__qualname__}"


def _is_the_class_s(function: Any, module: nn.Module, name: str) -> bool:
    """With its decorators, or with fewer: accelerate strips them along with its own wrappers."""
    own = getattr(type(module), name, None)
    while own is not None and own is not function:
        own = getattr(own, "__wrapped__", None)
    return own is not None


def is_own_method(module: nn.Module, name: str, value: Any) -> bool:
    """PEFT and accelerate undo a replacement by setting the class's own method on the instance."""
    is_bound = isinstance(value, types.MethodType) and value.__self__ is module
    return is_bound and _is_the_class_s(value.__func__, module, name)


def is_compiled(module: nn.Module) -> bool:
    attributes = vars(module)
    return attributes.get("_compiled_call_impl") is not None or hasattr(
        attributes.get("forward"), "_torchdynamo_orig_callable"
    )


def is_hub_kernel(module: nn.Module) -> bool:
    """Whether the `kernels` package has bound a layer's forward to this module, to compute the same as its own.

    Its mark stays when someone replaces the forward again, so the forward must also be a method of another class.
    """
    forward = vars(module).get("forward")
    if modeling_api.KERNEL_MARK not in vars(module) or getattr(forward, "__self__", None) is not module:
        return False
    function = inspect.unwrap(forward.__func__)  # type: ignore[union-attr]
    if not isinstance(function, types.FunctionType) or _is_the_class_s(function, module, "forward"):
        return False
    return function.__qualname__.endswith(".forward") and not function.__qualname__.endswith("<locals>.forward")


def liger_forward(module: nn.Module) -> Any:
    """The function that Liger has bound to this module as its forward, if any."""
    forward = vars(module).get("forward")
    is_bound = isinstance(forward, types.MethodType) and forward.__self__ is module
    function = inspect.unwrap(forward.__func__) if is_bound else None  # type: ignore[union-attr]
    is_liger_s = isinstance(function, types.FunctionType) and home_of(function).startswith("liger_kernel.")
    return forward.__func__ if is_liger_s and foreign_author(forward) is None else None  # type: ignore[union-attr]


class Unwrapped(NamedTuple):
    unknown: Any  # the wrapper that a replay would skip, if there is one
    autocasts: list[torch.autocast]  # that the forward runs under, outermost first


# Wrappers that hand a decode step on, each with the variable of its closure that it hands it to. accelerate's cast of
# the outputs to float32 changes no value, and TRL's fused head acts only when a trainer asks for it.
_HAND_ON = {
    ("accelerate.utils.operations", "forward"): "model_forward",
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
    ("trl.trainer.utils", "_fused_forward"): "original_forward",
}


def unwrap_forward(model: nn.Module) -> Unwrapped:
    """Follows the model's `forward` down to its class's."""
    function: Any = model.forward
    autocasts: list[torch.autocast] = []
    while True:
        if isinstance(function, types.MethodType) and function.__self__ is model:
            function = function.__func__
        if _is_the_class_s(function, model, "forward"):
            return Unwrapped(None, autocasts)
        if not isinstance(function, types.FunctionType):
            return Unwrapped(function, autocasts)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        inner = _HAND_ON.get((home_of(function), function.__code__.co_name))
        if inner not in cells:
            return Unwrapped(function, autocasts)
        if "autocast_instance" in cells:
            autocasts.append(cells["autocast_instance"].cell_contents)
        function = cells[inner].cell_contents
        if inner == "model_forward":  # held by accelerate's `ConvertOutputsToFp32`
            function = function.model_forward
