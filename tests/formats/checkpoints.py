"""Quantised checkpoints, written by each format's own library. Weights are rounded to the nearest code."""

import functools
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers as hf

from ..forward.helpers import fresh
from ..helpers import DEVICE, ON_GPU

HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16
LINEAR = r"(_proj(_with_mqa)?|\.w[123]|\.w[io]|\.[qkvo]|\.fc[12])\.weight$"
_FOLDER = tempfile.TemporaryDirectory()

FP8 = {"num_bits": 8, "type": "float"}
FP8_ROWS = FP8 | {"strategy": "token", "dynamic": True}
SCHEMES = {  # of compressed-tensors: the weights, and the inputs
    "w4a16": ({"num_bits": 4, "group_size": 32}, None),
    "w4a16, asymmetric": ({"num_bits": 4, "group_size": 32, "symmetric": False}, None),
    "w4a16 by channel": ({"num_bits": 4, "strategy": "channel"}, None),
    "w8a16": ({"num_bits": 8, "strategy": "channel"}, None),
    "w8a16, asymmetric in groups": ({"num_bits": 8, "group_size": 32, "symmetric": False}, None),
    "fp8 weights": (FP8 | {"strategy": "channel"}, None),
    "fp8": (FP8 | {"strategy": "channel"}, FP8_ROWS),
    "fp8 by block": (
        FP8 | {"strategy": "block", "block_structure": [32, 32]},
        FP8 | {"group_size": 32, "dynamic": True},
    ),
    "fp8 by tensor": (FP8 | {"strategy": "tensor"}, FP8 | {"strategy": "tensor"}),
}


def new_folder():
    return Path(tempfile.mkdtemp(dir=_FOLDER.name))


def rewritten(model, convert, pattern=LINEAR):
    """Saves the model, with each matching weight replaced by the tensors that `convert` names, without `weight`."""
    model.save_pretrained(folder := new_folder())
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [each for each in tensors if re.search(pattern, each)]:
        converted = convert(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + key: each.contiguous() for key, each in converted.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_settings(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def _blocks_of(weight, settings):
    """(outputs, inputs) of scales, and the weights that share each."""
    sides = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, settings.group_size)}
    height, width = sides.get(settings.strategy) or settings.block_structure
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    return padded.unfold(0, height, height).unfold(1, width, width).flatten(2)


def by_compressed_tensors(model, weights, inputs=None, pattern=LINEAR, targets=("Linear",), **more):
    ct, compressors = (pytest.importorskip(f"compressed_tensors.{each}") for each in ("quantization", "compressors"))
    from compressed_tensors.quantization.utils import calculate_qparams

    format = "pack-quantized" if weights.get("type") != "float" else "float-quantized"
    format = "int-quantized" if inputs and format == "pack-quantized" else format
    scheme = ct.QuantizationScheme(targets=list(targets), weights=weights, input_activations=inputs, format=format)

    def convert(weight):
        tensors, order = {"weight": weight}, torch.arange(weight.shape[1])
        if weights.get("actorder") == "group":
            order = torch.randperm(len(order))
            tensors["weight_g_idx"] = (order.argsort() // weights["group_size"]).int()
        scales, zeros = calculate_qparams(*_blocks_of(weight[:, order], scheme.weights).aminmax(dim=2), scheme.weights)
        tensors |= {"weight_scale": scales, "weight_zero_point": zeros}
        if scheme.weights.strategy == "tensor":
            tensors |= {"weight_scale": scales[0], "weight_zero_point": zeros[0]}
        if inputs and not inputs.get("dynamic"):
            tensors["input_scale"] = weight.new_full([1], 0.1)
        return compressors.BaseCompressor.get_value_from_registry(format).compress(tensors, scheme)

    folder, layers = rewritten(model, convert, pattern), model.named_modules()
    plain = [
        name for name, each in layers if type(each) is torch.nn.Linear and not re.search(pattern, f"{name}.weight")
    ]
    settings = {"format": format, "quantization_status": "compressed", "ignore": plain} | more
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, **settings)
    compressors.ModelCompressor(quantization_config=config).update_config(folder)
    return folder


def wide(name="qwen2", dtype=torch.float32):
    """Every layer's inputs are a multiple of 32."""
    return fresh(name, layers=1, intermediate_size=96).to(dtype)


@functools.cache
def compressed(scheme, dtype=torch.float32):
    return by_compressed_tensors(wide(dtype=dtype), *SCHEMES[scheme])


def load(folder, auto=hf.AutoModelForCausalLM, **options):
    model = auto.from_pretrained(folder, device_map=DEVICE, **options)
    for each in () if ON_GPU else (*model.parameters(), *model.buffers()):
        each.data = each.data.clone()  # A file's tensors are not aligned as a GPU's are.
    return model


def is_packed(model):
    return any(
        each.dtype in (torch.int32, torch.float8_e4m3fn)
        and each.ndim > 1
        and "scale" not in name
        and "zero" not in name
        for name, each in model.named_parameters()
    )


def expanded(folder, rounds_inputs=True, **options):
    """As stock has it from its first forward on."""
    model = load(folder, **options)
    model.hf_quantizer.compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = rounds_inputs
    return model


def keeping_fp8():
    """transformers expands its fine-grained FP8 on a CPU, for want of kernels."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    return mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)


def by_fine_grained_fp8(model, block=(32, 32)):
    """transformers quantises each weight as it would on loading."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = hf.FineGrainedFP8Config(weight_block_size=block)
    quantise = Fp8Quantize(mock.Mock(quantization_config=config)).convert
    return with_settings(rewritten(model, lambda weight: quantise({"weight": [weight]})), config.to_dict())


def in_mxfp4(model):
    """Random codes, in the layout of gpt-oss's checkpoints. Its quantiser is a kernel on the Hub."""

    def convert(weight):
        groups = (len(weight), weight.shape[2], weight.shape[1] // 32)
        return {"_blocks": torch.randint(256, (*groups, 16)).byte(), "_scales": torch.randint(121, 125, groups).byte()}

    return with_settings(rewritten(model, convert, r"experts\.\w+_proj$"), {"quant_method": "mxfp4"})


def with_experts(kind="qwen3_moe", dtype=torch.float32):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"pad_token_id": 0, "eos_token_id": 2, "initializer_range": 0.3}
    own = {"qwen3_moe": {"moe_intermediate_size": 96}}.get(kind, {})
    torch.manual_seed(1)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes | own), dtype=dtype).eval()
