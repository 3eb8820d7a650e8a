"""compressed-tensors' W4A16, W8A16 and FP8. Its layers are PyTorch's, with a `quantization_scheme`."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...ops.linear import ALL, FP8, LOWEST_FIRST, UNSIGNED, Format, Layer, Quantisation
from ..wrappers import author, foreign_author
from .reading import Unreadable, group_of_each_input

LIBRARY, _COMPRESSORS = "compressed-tensors", "compressed_tensors.compressors"
_EXPANDING_HOOK = "ct_decompress_hook"  # the model's attribute, which is the handle
_OWN_FORWARD, _WRAPPED_FORWARD = "quantized_forward", "_original_forward_func"
SHAPE = "weight_shape"  # which nothing reads but the library, and which may be on the CPU
_TENSORS = {"weight", "weight_packed", SHAPE, "weight_scale", "weight_zero_point", "weight_g_idx", "bias"}


def owns(module: nn.Module) -> bool:
    return getattr(vars(module).get("quantization_scheme"), "weights", None) is not None


def _name(numbers: Any) -> str:
    return f"{numbers.num_bits}-bit {numbers.type}s"


def format_of(scheme: Any) -> Format:
    weights, inputs = scheme.weights, scheme.input_activations
    is_fp8 = (weights.type, weights.num_bits, weights.symmetric) == ("float", 8, True)
    if weights.dynamic or not (is_fp8 or (weights.type == "int" and weights.num_bits in LOWEST_FIRST)):
        raise Unreadable(f"its weights are {_name(weights)}")
    if scheme.output_activations is not None:
        raise Unreadable("it quantises its outputs")
    if inputs is not None and not (is_fp8 and (inputs.type, inputs.num_bits) == ("float", 8)):
        raise Unreadable(f"it rounds its inputs to {_name(inputs)}")
    blocks = {"channel": (1, ALL), "group": (1, weights.group_size)}
    blocks |= {"tensor": (ALL, ALL), "block": weights.block_structure} if is_fp8 else {}
    if weights.strategy not in blocks:
        raise Unreadable(f"its scales are by {weights.strategy}")
    height, width = blocks[weights.strategy]
    if is_fp8:
        return Format(FP8, height, width, fp8_inputs=inputs is not None)
    return Format(UNSIGNED, height, width, LOWEST_FIRST[weights.num_bits])


def layer_of(format: Format, tensors: Mapping[str, Any]) -> Layer:
    """From a layer's parameters, or from the same names in a checkpoint."""
    weight, scales = tensors.get("weight" if format.codes == FP8 else "weight_packed"), tensors.get("weight_scale")
    if weight is None or scales is None or (format.codes == FP8 and weight.dtype != torch.float8_e4m3fn):
        raise Unreadable("its tensors are not those of its scheme")
    if format.codes == FP8:
        return Layer(
            weight.view(torch.int8),
            tensors.get("bias"),
            Quantisation(format, scales if scales.ndim == 2 else scales.view(1, -1)),
        )
    groups = group_of_each_input(tensors.get("weight_g_idx"), format.width, scales.shape[-1])
    return Layer(weight, tensors.get("bias"), Quantisation(format, scales, tensors.get("weight_zero_point"), groups))


def read(module: Any) -> Layer:
    if (name := type(module).__name__) != "Linear" or type(module).forward is not nn.Linear.forward:
        raise Unreadable(f"it is a quantised {name}")
    format, tensors = format_of(module.quantization_scheme), module._parameters
    if unknown := [name for name in tensors if name not in _TENSORS and not name.startswith("input_")]:
        raise Unreadable(f"it has a `{unknown[0]}`")
    if is_expanded(module):
        return Layer(tensors["weight"], tensors.get("bias"))
    if (status := module.quantization_status) != "compressed":
        raise Unreadable(f"its weights are quantised anew in each forward, as their status is `{status.value}`")
    layer = layer_of(format, tensors)
    if (layer.size, layer.depth) != (module.out_features, module.in_features):
        raise Unreadable(f"its {module.in_features} inputs do not fill its packed weight")
    return layer


def has_own_forward(module: nn.Module) -> bool:
    function = vars(module).get(_WRAPPED_FORWARD) or getattr(vars(module).get("forward"), "__func__", None)
    return getattr(getattr(function, "__code__", None), "co_name", None) == _OWN_FORWARD and not foreign_author(
        type(module).forward
    )


def is_expanded(module: Any) -> bool:
    return bool(module.quantization_status == "decompressed")


def decompress(scheme: Any, tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    compressors = importlib.import_module(_COMPRESSORS)
    compressor = compressors.BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    return compressor.decompress(tensors, scheme)


def expanded(module: Any, packed: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A layer's tensors as the library would expand them, with these in place of its own."""
    own = {name: each.data for name, each in module._parameters.items() if each is not None}
    return decompress(module.quantization_scheme, own | dict(packed))


def dequantise(module: Any) -> torch.Tensor:
    return expanded(module, {})["weight"]


def expand(module: nn.Module) -> None:
    importlib.import_module(_COMPRESSORS).decompress_module(module)


def expanding_hook(model: nn.Module) -> tuple[int, Callable[..., Any]] | None:
    """The hook by which the model's first forward would expand it, with its key."""
    key = getattr(vars(model).get(_EXPANDING_HOOK), "id", None)
    return (key, model._forward_pre_hooks[key]) if key in model._forward_pre_hooks else None


def without_offloading(module: Any) -> dict[str, Any]:
    """Expanding a model wraps its modules for offloading. These attributes undo that where nothing is offloaded."""
    tables, wrapped = (
        {name: vars(module)[name] for name in ("_parameters", "_buffers")},
        vars(module).get(_WRAPPED_FORWARD),
    )
    forward = vars(module).get("forward")  # which transformers' `train` takes off some modules
    if wrapped is None or not (forward is None or author(forward).startswith("compressed_tensors.offload.")):
        return {}
    own: dict[str, Any] = {name: getattr(each, "offloaded_values", None) for name, each in tables.items()}
    places = {getattr(each, "onload_device", None) for each in tables.values()}
    if None in own.values() or {x.device for each in own.values() for x in each.values() if x is not None} - places:
        return {}
    return own | {_WRAPPED_FORWARD: None} | ({} if forward is None else {"forward": wrapped.__get__(module)})
