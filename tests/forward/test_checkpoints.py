"""Checkpoints that transformers dequantises as it loads them."""

import json

import pytest
import safetensors.torch
import torch
import transformers as hf

import hf_fastdecode as fd

from .. import architectures
from ..helpers import DEVICE, ON_GPU
from ..models import VOCAB, prompts, run
from .helpers import DETAILS, compare, fresh, steps

pytestmark = pytest.mark.every_transformers


def test_a_gguf_file_is_replayed(tmp_path):
    gguf, model = pytest.importorskip("gguf"), fresh("llama", layers=1)
    writer, names = gguf.GGUFWriter(tmp_path / "tiny.gguf", "llama"), gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 1)
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 32, "feed_forward_length": 64}
    sizes |= {"head_count": 2, "head_count_kv": 2, "rope_dimension_count": 16, "vocab_size": VOCAB}
    for name, size in (sizes | {"layer_norm_rms_eps": 1e-6, "name": "tiny"}).items():
        getattr(writer, f"add_{name}")(size)
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim > 1 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(weight.cpu().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="tiny.gguf", dtype=torch.float32)
    compare(loaded.to(DEVICE), **prompts(), **steps(3), **DETAILS)


def in_fp8(name, weight):
    if "_proj" not in name:
        return {name: weight}
    return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(*(n // 16 for n in weight.shape))}


def in_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    groups = (len(weight), weight.shape[2], weight.shape[1] // 32)
    blocks, scales = torch.randint(256, (*groups, 16)), torch.full(groups, 123)
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}


FORMATS = {
    "fp8": ("llama", in_fp8, {"weight_block_size": [16, 16]}, hf.FineGrainedFP8Config),
    "mxfp4": ("gpt_oss", in_mxfp4, {}, hf.Mxfp4Config),
}


@pytest.mark.parametrize("method", FORMATS)
def test_explain_knows_what_a_gpu_would_keep_quantised(method, tmp_path, monkeypatch):
    model_type, convert, settings, config_class = FORMATS[method]
    model = architectures.build(model_type)[0].cpu()
    model.config.save_pretrained(tmp_path)
    tensors = {key: each for item in model.state_dict().items() for key, each in convert(*item).items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method} | settings
    (tmp_path / "config.json").write_text(json.dumps(config))

    expanding = {"quantization_config": config_class(**settings, dequantize=True)}
    with monkeypatch.context() as patch:  # Without Hub kernels a CPU expands both by itself.
        patch.setattr("transformers.quantizers.quantizer_mxfp4.is_kernels_available", lambda: False)
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, **expanding if ON_GPU else {})
    explained = fd.explain(loaded)
    assert not explained.cuda_graph and method in explained.reasons[0] and "`dequantize=True`" in explained.reasons[0]
    run(fd.patch(loaded.to(DEVICE), require_graph=True), **prompts(), **steps(3))
    assert fd.last_run(loaded).cuda_graph
