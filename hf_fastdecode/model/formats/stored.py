"""Reads weights from a checkpoint's files, where transformers has expanded or discarded them."""

from typing import Any

import torch

from ...hf.checkpoints import Checkpoint
from ...ops.dequantising import dequantised
from ...ops.linear import Layer
from . import compressed_tensors, fine_grained
from .reading import Unreadable

# The parts of a parameter of all experts, in the two ways that checkpoints name them.
_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}


def parts_of_experts(checkpoint: Checkpoint, prefix: str, name: str) -> tuple[str, ...]:
    parts = next((each for each in _PARTS[name] if checkpoint.tensors(f"{prefix}.0.{each[0]}.")), None)
    if parts is None:
        raise Unreadable("the checkpoint has other names for them")
    return parts


def quantised_layer(checkpoint: Checkpoint, tensors: dict[str, torch.Tensor], scheme: Any) -> Layer:
    """From the tensors of one linear layer. `scheme` is compressed-tensors'."""
    if "weight_scale_inv" in tensors:
        return fine_grained.layer_of(tensors["weight"], tensors["weight_scale_inv"], None, checkpoint.block)
    if scheme is None:
        raise Unreadable("the kernels do not know their format")
    layer = compressed_tensors.layer_of(compressed_tensors.format_of(scheme), tensors)
    how: Any = layer.quantisation  # A scale for a whole weight must not reach the part that is joined to it.
    return layer._replace(
        quantisation=how._replace(format=how.format._replace(height=min(how.format.height, layer.size)))
    )


def stored_parameter(
    checkpoint: Checkpoint, name: str, length: int, scheme: Any, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The values of a parameter of this name and `length`, dequantised, and with any experts stacked."""
    prefix, _, own = name.rpartition(".")
    tensors = checkpoint.tensors(f"{prefix}.") if own == "weight" else {}
    if any("scale" in each for each in tensors):
        on_device = {key: each.to(device) for key, each in tensors.items()}
        return dequantised(quantised_layer(checkpoint, on_device, scheme), dtype)
    if (whole := checkpoint.tensors(name).get("")) is not None:
        return whole.to(device, dtype, copy=True)
    if own not in _PARTS:
        raise Unreadable(f"the checkpoint has no `{name}`")
    parts = parts_of_experts(checkpoint, prefix, own)
    names = ([f"{prefix}.{index}.{each}.weight" for each in parts] for index in range(length))
    return torch.stack(
        [torch.cat([stored_parameter(checkpoint, x, 0, scheme, dtype, device) for x in each]) for each in names]
    )
