"""Checkpoints that transformers dequantises as it loads them."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..formats.checkpoints import in_mxfp4, with_experts
from ..helpers import DEVICE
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


def test_explain_knows_that_a_gpu_may_give_mxfp4_to_the_hub_s_kernels(monkeypatch):
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_kernels_available", lambda: False)
    loaded = hf.AutoModelForCausalLM.from_pretrained(in_mxfp4(with_experts("gpt_oss")), dtype=torch.bfloat16)
    explained = fd.explain(loaded)
    assert not explained.cuda_graph and "`Mxfp4Config(dequantize=True)`" in explained.reasons[0]
    run(fd.patch(loaded.to(DEVICE), require_graph=True), **prompts(), **steps(3))
    assert fd.last_run(loaded).cuda_graph
