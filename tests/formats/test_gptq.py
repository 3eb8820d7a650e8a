"""GPTQ and AWQ, quantised by gptqmodel and loaded by transformers.

Importing gptqmodel changes much in a process, and PEFT imports it wherever it is installed. So CI installs it last.
"""

import functools
import os

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..forward.helpers import LLAMA_S_LAYER, assert_eager, fresh, with_lora
from ..helpers import DEVICE, ON_GPU, assert_same_bits, randint
from ..models import VOCAB, prompts, tokenizer
from .checkpoints import load, new_folder
from .helpers import assert_as, assert_near, our_weights, traces_of

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # On two cores it would refuse its own thread pool.
gptqmodel = pytest.importorskip("gptqmodel")
pytest.importorskip("optimum")

REORDERED = {"desc_act": True, "act_group_aware": False}
SETTINGS = {
    "gptq": {"group_size": 128},
    "gptq, asymmetric": {"sym": False},
    "gptq, reordered": REORDERED,
    "gptq, reordered and asymmetric": REORDERED | {"sym": False},
    "gptq in 8 bits by channel": {"bits": 8, "group_size": -1, "act_group_aware": False},
    "awq": {"quant_method": "awq", "format": "gemm", "sym": False},
}
BACKENDS = {"gptq": ["torch", *["triton"] * ON_GPU], "awq": ["torch_awq", *["gemm_triton"] * ON_GPU]}
CASES = [(name, backend) for name in SETTINGS for backend in BACKENDS[name[:4]]]


@functools.cache
def checkpoint(name, **more):
    plain, folder = new_folder(), new_folder()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.1}
    for each in (fresh("qwen2", layers=1, **sizes).half(), tokenizer()):
        each.save_pretrained(plain)
    settings = {"bits": 4, "group_size": 32, "device": "cpu", "offload_to_disk": False} | SETTINGS[name] | more
    model = gptqmodel.GPTQModel.load(str(plain), gptqmodel.QuantizeConfig(**settings))
    model.quantize([{"input_ids": row, "attention_mask": [1] * 64} for row in randint(VOCAB, 8, 64, low=3).tolist()])
    model.save(str(folder))
    return folder


@pytest.fixture(autouse=True)
def in_a_folder_for_its_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.compiler.set_stance("force_eager"):  # Its layers compile their dequantisation.
        yield


def loaded(name, backend, **more):
    config = hf.AwqConfig(backend=backend) if name == "awq" else hf.GPTQConfig(4, backend=backend)
    return load(checkpoint(name, **more), quantization_config=config, dtype=torch.float16)


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_our_weights_are_what_its_layers_multiply_by(name, backend):
    ours = our_weights(model := loaded(name, backend), torch.float16)
    assert len(ours) == 7
    for path, weight in ours.items():
        layer = model.get_submodule(path)
        layer.bias = None
        assert_same_bits(weight, layer(torch.eye(layer.in_features, dtype=torch.float16, device=DEVICE)).T)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("name", "backend"), CASES)
def test_a_step_takes_the_kernels(step_of, name, backend, rows):
    stock, model = loaded(name, backend), loaded(name, backend)
    before = traces_of(model)
    launches, ops = step_of(model, call=lambda model: assert_near(stock, model, 0.02, prompts(rows)))
    assert "hf_fastdecode::dequantise" not in ops and traces_of(model) == before
    assert launches[:7] == LLAMA_S_LAYER or ("reordered" in name and launches[5:7] == ["project", "gate"])


@pytest.mark.parametrize("name", ["gptq", "awq"])
def test_lora_is_fused(step_of, name):
    targets = ["q_proj", "up_proj", "down_proj"]
    stock, model = (with_lora(loaded(name, BACKENDS[name][0]), target_modules=targets) for _ in range(2))
    stock.load_state_dict({name: each for name, each in model.state_dict().items() if "lora" in name}, strict=False)
    launches, ops = step_of(model, call=lambda model: assert_near(stock, model, 0.02))
    assert launches.count("project_gated") == 1 and ops["aten::linear"] <= 1  # the head


def test_three_bits_run_the_library_s_layers_and_say_so():
    stock, model = (loaded("gptq", "torch", bits=3) for _ in range(2))
    assert_as(stock, model, is_fast=False)
    assert_eager(model, "its weights have 3 bits")


@pytest.mark.skipif(ON_GPU, reason="which kernel a GPU gets depends on what can be compiled")
def test_a_kernel_that_repacks_the_weights_is_named():
    stock, model = (loaded("gptq", "auto") for _ in range(2))
    assert_as(stock, model, is_fast=False)
    assert_eager(model, 'backend="triton"')
    assert not fd.explain(model).cuda_graph


def test_another_checkpoint_in_the_same_tensors_is_read_anew():
    model, other = (loaded(name, "torch") for name in ("gptq, reordered", "gptq, asymmetric"))
    assert_near(loaded("gptq, reordered", "torch"), model, 0.02)
    model.load_state_dict(other.state_dict())
    assert_near(other, model, 0.02)


def test_a_forward_that_is_replaced_on_the_class_runs(monkeypatch):
    stock, model = loaded("awq", "torch_awq"), loaded("awq", "torch_awq")
    own = (cls := type(model.model.layers[0].mlp.up_proj)).forward
    monkeypatch.setattr(cls, "forward", lambda self, inputs: 2 * own(self, inputs))
    assert_as(stock, model, is_fast=False)
    assert_eager(model, "its `forward` has been replaced")
