"""What in a process, a model or a module a replay would skip.

In a fallback's text, `{}` stands for the name of the module in which it was found. `Guards` fills that in.
"""

import numbers
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._device import DeviceContext
from transformers import PreTrainedModel

from ..fallbacks import Code, Fallback
from ..hf import cache_api, loops, modeling_api
from ..ops.checks import KERNEL_DTYPES
from . import quirks
from .code import code_of
from .formats import forwards, keeping
from .hooks import GLOBAL_HOOKS, runs_after_errors
from .wrappers import author, is_hub_kernel, liger_forward, unwrap_forward

# `in_module` finds nothing in a module that has none of these, has no hook, and is not in training.
TELLING_ATTRIBUTES = ("_hf_hook", "_compiled_call_impl", "state")
_UNCOMPILE = "leave `torch.compile` out"


def function_modes() -> list[Any]:
    """Those that are active, but for the one behind `torch.set_default_device`, which changes no result."""
    if not torch._C._len_torch_function_stack():
        return []
    return [mode for mode in torch.overrides._get_current_function_mode_stack() if type(mode) is not DeviceContext]


def dispatch_modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(index) for index in range(torch._C._len_torch_dispatch_stack())]


def in_process() -> Iterator[Fallback]:
    for mode in dispatch_modes():
        yield Fallback(
            Code.USER_CODE,
            f"the dispatch mode `{author(mode)}` is watching PyTorch's operations",
            "leave it for the call",
        )
    for mode in function_modes():
        yield Fallback(
            Code.USER_CODE,
            f"the function mode `{author(mode)}` is watching PyTorch's functions",
            "leave it for the call",
        )


def in_model(model: Any) -> Iterator[Fallback]:
    if (fallback := keeping.fallback_for(model)) is not None:
        yield fallback
    if model.dtype not in KERNEL_DTYPES:
        yield Fallback(Code.WEIGHTS, f"the weights are {model.dtype}", "use float32, float16 or bfloat16")
    owners = (getattr(getattr(model, name, None), "__self__", None) for name in loops.STEP_METHODS)
    if any(getattr(getattr(each, "active_peft_config", None), "is_prompt_learning", False) for each in owners):
        yield Fallback(Code.INPUTS, "PEFT's adapter adds virtual tokens")
    if cache_api.reorders_its_cache(model):
        yield Fallback(Code.CACHE, f"{type(model).__name__} keeps its cache in a way of its own")


def of_forward(forward: Any, module: nn.Module) -> Fallback:
    """For one that stands in the place of the class's."""
    if hasattr(forward, "_torchdynamo_orig_callable"):
        return Fallback(Code.USER_CODE, "the `forward` of {} has been compiled", _UNCOMPILE)
    if isinstance(forward, types.MethodType) and forward.__self__ is not module:
        return Fallback(
            Code.USER_CODE, "the `forward` of {} belongs to another object, as after copying a wrapped model"
        )
    return Fallback(Code.USER_CODE, f"the `forward` of {{}} has been replaced with `{author(forward)}`")


def _in_training(module: nn.Module) -> Iterator[Fallback]:
    rates = [value for name, value in vars(module).items() if "drop" in name or name == "p"]
    if any(isinstance(rate, numbers.Real) and rate != 0 for rate in rates):
        remedy = "call `model.eval()`, or under TRL set `disable_dropout=True`"
        yield Fallback(Code.TRAINING, "{} is in training mode, where its dropout draws random numbers", remedy)
    elif "layerdrop" in vars(module):
        yield Fallback(
            Code.TRAINING, "{} is in training mode, where it draws random numbers to drop layers", "call `model.eval()`"
        )
    checkpoints = vars(module).get("gradient_checkpointing")
    decides_itself = isinstance(module, PreTrainedModel) and "gradient_checkpointing" in code_of(type(module)).names
    if checkpoints and (decides_itself or modeling_api.checkpoints_without_gradients()):
        yield Fallback(Code.TRAINING, "{} is in training mode, with gradient checkpointing", "call `model.eval()`")


def has_hooks(model: nn.Module) -> bool:
    """Whether a forward of the model runs any hook, or a `forward` on a module that is not a known library's."""

    def has_own(module: nn.Module) -> bool:
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if not all(modeling_api.is_idle_hook(hook, module) for hook in hooks):
            return True
        if (
            "forward" not in vars(module)
            or is_hub_kernel(module)
            or liger_forward(module)
            or forwards.forward_of(module)
        ):
            return False
        return unwrap_forward(module).unknown is not None

    return any(GLOBAL_HOOKS) or any(map(has_own, model.modules()))


def in_module(module: nn.Module) -> Iterator[Fallback]:
    attributes = vars(module)
    if "_hf_hook" in attributes:
        yield Fallback(
            Code.WEIGHTS, "accelerate has offloaded the model or spread it over devices", "load it onto one GPU"
        )
    for name in map(author, (*module._forward_hooks.values(), *module._forward_pre_hooks.values())):
        yield from (each for start, each in quirks.HOOKS_OF_FEATURES.items() if name.startswith(start))
    if (module._forward_hooks or any(GLOBAL_HOOKS)) and runs_after_errors(module):
        yield Fallback(Code.USER_CODE, "{} has a hook with `always_call=True`", "register it without that")
    if attributes["training"]:
        yield from _in_training(module)
    if attributes.get("_compiled_call_impl") is not None:
        yield Fallback(Code.USER_CODE, "{} has been compiled", _UNCOMPILE)
    if quirks.looks_for_outliers(module):
        remedy = "load it in 4 bits, or with `llm_int8_threshold=0`"
        yield Fallback(
            Code.WEIGHTS, "{} is one of bitsandbytes' 8-bit layers, which read their outliers on the host", remedy
        )
