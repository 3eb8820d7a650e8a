"""Chooses between the replayed forward and the eager one."""

import os
from typing import Any

import torch

from ... import compat
from ...ops import backend
from .. import report
from .eager import Forward
from .families import Unsupported
from .shared import Setup, SharedForward


def device_obstacle(model: Any, device: torch.device) -> str | None:
    """Why no step can be replayed for inputs on this device. A forced backend lets the CPU take that path."""
    if device.type == "cuda":
        chosen = backend.choose(device)
        return None if chosen.name == "triton" and not chosen.ops.INTERPRETED else _needs_kernels(chosen.reason)
    if model.device.type == "cuda":
        return f"the inputs are on {device.type}, and the model on {model.device} (move them to `model.device`)"
    if device.type == "cpu" and os.environ.get(backend.VARIABLE):
        return None
    return f"the inputs are on {device.type} (`hf_fastdecode.explain` tells what an NVIDIA GPU would do)"


def _needs_kernels(reason: str | None) -> str:
    cause = "TRITON_INTERPRET is set" if reason is None else reason.partition("because ")[2].rstrip(".")
    return f"the replayed one needs compiled Triton kernels, and {cause}"


def choose_forward(
    model: Any, config: Any, inputs: dict[str, Any], ids: torch.Tensor, setup: Setup, obstacle: str | None
) -> Forward:
    """`obstacle` is the device's."""
    try:
        if obstacles := list(filter(None, (compat.too_old_to_replay(), obstacle))):
            raise Unsupported(*obstacles)
        return SharedForward(model, config, inputs, ids, setup)
    except Unsupported as error:
        cause = str(error)
    setup.on_eager(cause, 0)
    forward = Forward(model, config, inputs, sampling=not setup.beams)
    forward.reasons = (report.ran_eagerly(cause),)
    return forward
