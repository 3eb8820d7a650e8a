"""transformers' own FP8. Its kernels come from the Hub, so stock runs the weights as it dequantises them."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..forward.helpers import MODES, with_lora
from ..helpers import assert_same_bits
from .checkpoints import HALF, by_fine_grained_fp8, is_packed, keeping_fp8, load, wide, with_experts
from .helpers import assert_as, assert_near, our_weights, traces_of

pytestmark = pytest.mark.every_transformers


def both(model, block=(32, 32), dtype=torch.float32):
    folder = by_fine_grained_fp8(model, block)
    stock = load(folder, quantization_config=hf.FineGrainedFP8Config(dequantize=True), dtype=dtype)
    with keeping_fp8():
        return stock, load(folder, dtype=dtype)


@pytest.mark.parametrize("block", [(32, 32), (16, 32)], ids=str)
def test_our_weights_are_transformers_(block):
    stock, model = both(wide(), block)
    ours = our_weights(model, torch.float32)
    assert len(ours) == 7
    for name, weight in ours.items():
        assert_same_bits(weight, stock.get_submodule(name).weight.data)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("make", [wide, with_experts])
def test_float32_gives_stock_s_tokens(make, mode):
    stock, model = both(make())
    before = traces_of(model)
    assert fd.explain(model).cuda_graph
    assert_as(stock, model, **MODES[mode])
    assert is_packed(model) and traces_of(model) == before


def test_experts_in_half_precision_take_the_kernels(step_of):
    stock, model = both(with_experts(), dtype=HALF)
    for each in (*stock.modules(), *model.modules()):
        each.top_k = 4  # Rounding would choose other experts.
    launches, ops = step_of(model, call=lambda model: assert_near(stock, model, 0.4))
    assert launches.count("project_experts") == 4 and "hf_fastdecode::dequantise" not in ops


def test_lora():
    pytest.importorskip("peft")
    stock, model = (with_lora(each) for each in both(wide()))
    stock.load_state_dict({name: each for name, each in model.state_dict().items() if "lora" in name}, strict=False)
    assert_as(stock, model)


def test_weights_in_another_dtype_are_named():
    model = both(wide())[1]
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.view(torch.int8), requires_grad=False)
    assert "`model.layers.0.mlp.up_proj`: its weights are stored as torch.int8" in str(fd.explain(model))
