"""Quantised checkpoints of random weights, written to disk so that they load as downloaded ones do."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers as hf

Tensors = dict[str, torch.Tensor]
_GROUP, _LARGEST_FP8, _SHARD = 128, 448, 2**31
_SPREAD, _SPREAD_WITH_EXPERTS = 0.02, 16.0  # the second of the embeddings, as in `build_model`


def _packed(codes: torch.Tensor) -> torch.Tensor:
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _w4a16(weight: torch.Tensor) -> Tensors:
    groups = weight.unflatten(-1, (-1, _GROUP))
    scales = groups.abs().amax(-1) / 7
    codes = (groups / scales[..., None]).round().flatten(-2) + 8
    shape = torch.tensor(weight.shape[-2:]).expand(*weight.shape[:-2], 2)
    return {"weight_packed": _packed(codes).view(torch.int32), "weight_scale": scales, "weight_shape": shape}


def _fp8(weight: torch.Tensor) -> Tensors:
    scales = weight.abs().amax(-1, keepdim=True) / (_LARGEST_FP8 - 8)
    return {"weight": (weight / scales).to(torch.float8_e4m3fn), "weight_scale": scales}


def _fp8_blocks(weight: torch.Tensor) -> Tensors:
    blocks = weight.unflatten(-1, (-1, _GROUP)).unflatten(-3, (-1, _GROUP))
    scales = blocks.abs().amax((-3, -1), keepdim=True).float() / _LARGEST_FP8
    return {
        "weight": (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape),
        "weight_scale_inv": scales[..., 0, :, 0],
    }


def _mxfp4(weight: torch.Tensor) -> Tensors:
    groups = weight.mT.contiguous().unflatten(-1, (-1, 32))
    exponents = groups.abs().amax(-1).float().log2().floor() - 2
    middles = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=weight.device)
    codes = torch.bucketize(groups.abs() / exponents.exp2()[..., None], middles, out_int32=True) + 8 * (groups < 0)
    return {"blocks": _packed(codes), "scales": (exponents + 127).to(torch.uint8)}


def _compressed(format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": format}
    settings = {"format": format, "quantization_status": "compressed", "ignore": ["lm_head", "re:.*mlp.gate$"]}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}} | settings


class _Format(NamedTuple):
    quantise: Callable[[torch.Tensor], Tensors]
    settings: dict[str, Any]


_FLOATS = {"num_bits": 8, "type": "float"}
FORMATS = {
    "w4a16": _Format(_w4a16, _compressed("pack-quantized", {"num_bits": 4, "group_size": _GROUP})),
    "fp8-dynamic": _Format(
        _fp8,
        _compressed(
            "float-quantized", _FLOATS | {"strategy": "channel"}, _FLOATS | {"strategy": "token", "dynamic": True}
        ),
    ),
    "fp8-blocks": _Format(_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]}),
    "mxfp4": _Format(_mxfp4, {"quant_method": "mxfp4"}),
}


def _stored(name: str, weight: torch.Tensor, format: str) -> Iterator[tuple[str, torch.Tensor]]:
    """What a checkpoint has for one parameter."""
    quantise, (holder, _, own) = FORMATS[format].quantise, name.rpartition(".")
    if format == "mxfp4" and own.endswith("_proj"):
        yield from ((f"{name}_{key}", each) for key, each in quantise(weight).items())
    elif own.endswith("_proj"):
        parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
        for part, values in zip(parts, weight.chunk(len(parts), 1), strict=True):
            for key, all_experts in quantise(values).items():
                yield from ((f"{holder}.{index}.{part}.{key}", each) for index, each in enumerate(all_experts.cpu()))
    elif format != "mxfp4" and re.search(r"_proj\.weight$", name):
        yield from ((f"{holder}.{key}", each) for key, each in quantise(weight).items())
    else:
        yield name, weight


def write(config: Any, format: str, folder: Path, device: torch.device) -> None:
    """One parameter at a time, so the whole model is never in memory unquantised."""
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in hf.AutoModelForCausalLM.from_config(config).named_parameters()}
    files, shard, size, has_experts = dict[str, str](), Tensors(), 0, any(".experts." in name for name in shapes)
    torch.manual_seed(0)
    for index, (name, shape) in enumerate(shapes.items(), 1):
        spread = _SPREAD_WITH_EXPERTS if has_experts and "embed" in name else _SPREAD * (not name.endswith("bias"))
        weight = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=spread)
        for key, each in _stored(name, weight.fill_(1) if "norm" in name else weight, format):
            shard[key], size = each.to("cpu", copy=True, memory_format=torch.contiguous_format), size + each.nbytes
        if size >= _SHARD or index == len(shapes):
            safetensors.torch.save_file(shard, folder / (file := f"model-{index}.safetensors"), {"format": "pt"})
            files, shard, size = files | dict.fromkeys(shard, file), {}, 0
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    settings = {"dtype": "bfloat16", "quantization_config": FORMATS[format].settings}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | settings))
