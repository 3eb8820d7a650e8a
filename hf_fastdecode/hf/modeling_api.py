"""The names that modeling files share, and what transformers and other libraries leave on a module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    modeling_layers,
)

from .as_shipped import home_of, parameters_of
from .attention_api import ATTENTION_TABLE

ROTATE, IS_COMPILING = "apply_rotary_pos_emb", "is_torchdynamo_compiling"
# The files that a step runs through and that call PyTorch alone.
PLAIN_PYTORCH = tuple(
    f"transformers.{name}"
    for name in ("models.", "masking_utils", "integrations.sdpa_attention", "pytorch_utils", "modeling_rope_utils")
)
# Those of its recurrent layers: one token's convolution, gated delta rule or scan, and a mask that it has no need of.
CONVOLVE, DELTA_RULE = "causal_conv1d_update", "torch_recurrent_gated_delta_rule"
SCANS = ("mamba_selective_state_update", "mamba2_selective_state_update")
RECURRENT_MASK = "create_recurrent_attention_mask"
ALL_MASKS = "create_masks_for_generate"  # which gives a dictionary with one for each kind of layer
# The `kernels` package marks a module whose forward it has set. It wraps a function in a module too, and gives each
# module that calls the function a copy of that.
KERNEL_MARK, KERNEL_FUNCTIONS = "_kernel_repo", "_kernel_funcs"
# A model hooks its layers when it is first asked for their outputs.
HOOKS_INSTALLED = "_output_capturing_hooks_installed"
CAPTURE_OF_OUTPUTS = (HOOKS_INSTALLED, "_forward_hooks")
# Attributes of a module that a replayed step has no use for.
OUTSIDE_A_REPLAY = ("_gradient_checkpointing_func", HOOKS_INSTALLED, KERNEL_MARK, KERNEL_FUNCTIONS)


def is_seam(name: str, value: Any) -> bool:
    """Whether this global of a modeling file attends, rotates, builds a mask or may call another package's kernel."""
    builds_mask = name.startswith("create_") and getattr(value, "__module__", None) == "transformers.masking_utils"
    is_named = name in (ATTENTION_TABLE, ROTATE) or builds_mask
    return value is not None and (is_named or pytorch_version(value) is not None)


def without_module(function: Any) -> Any:
    """The `kernels` package wraps a function in a module, whose forward has it in its closure."""
    if not isinstance(function, torch.nn.Module):
        return function
    forward = type(function).forward
    is_wrapper = forward.__module__.startswith("kernels.") and "forward" not in vars(function)
    return inspect.getclosurevars(forward).nonlocals.get("func", forward) if is_wrapper else function.forward


def pytorch_version(function: Any) -> Callable[..., Any] | None:
    """Of a function that calls flash-linear-attention, causal-conv1d or mamba-ssm wherever those are installed."""
    function = without_module(function)
    is_decorated = inspect.isfunction(function) and home_of(function) == "transformers.integrations.hub_kernels"
    return getattr(function, "__wrapped__", None) if is_decorated else None


def keywords_for(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Those that a `pytorch_version` is given."""
    return {name: each for name, each in keywords.items() if name in parameters_of(function)}


@functools.cache
def checkpoints_without_gradients() -> bool:
    """Whether a training layer with gradient checkpointing drops its cache even in `generate()`."""
    layer = type("Probe", (modeling_layers.GradientCheckpointingLayer,), {"forward": lambda self: False})()
    layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, lambda *args: True
    with torch.no_grad():
        return layer()


def is_idle_hook(hook: Any, module: torch.nn.Module) -> bool:
    """Hooks that known libraries leave on a model, and that do nothing in a decode step."""
    home, name = str(getattr(hook, "__module__", "")), getattr(hook, "__name__", "")
    if not home.startswith(("transformers.", "peft.")):
        # The first only decides what is saved for a backward, and the second acts only outside a call.
        return home in ("trl.models.activation_offloading", "hf_fastdecode.model.formats.deferring")
    if name == "neftune_post_forward_hook":
        return not module.training
    return name in ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")
