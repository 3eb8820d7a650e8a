"""The MoE kernels and their reference, against transformers' own loop in float64."""

import copy

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode.model.formats import experts as formats
from hf_fastdecode.ops.experts import Gate, experts_for

from ..forward.helpers import NEEDS_5_17
from ..helpers import DEVICE, assert_same_bits, randn
from .test_layers import DTYPES

pytestmark = [NEEDS_5_17, pytest.mark.every_triton, pytest.mark.every_transformers]
KINDS = {  # the module, its config, and its gate
    "gated": ("qwen3_moe", "Qwen3Moe", {}, Gate()),
    "gelu": ("qwen3_moe", "Qwen3Moe", {"hidden_act": "gelu_pytorch_tanh"}, Gate(gelu=True)),
    "clamped": ("gpt_oss", "GptOss", {}, Gate(interleaved=True, slope=1.702, limit=7.0, shift=1.0)),
    "plain": ("nemotron_h", "NemotronH", {}, None),
}


def layer_of(kind, count, width, inner, dtype):
    package, name, changes, _ = KINDS[kind]
    config = getattr(hf, f"{name}Config")(**changes)
    config.update(dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), count))
    config.update({"hidden_size": width, "intermediate_size": inner, "moe_intermediate_size": inner})
    config._experts_implementation = "eager"
    module = getattr(getattr(getattr(hf.models, package), f"modeling_{package}"), f"{name}Experts")(config)
    for seed, each in enumerate(module.parameters()):
        each.data = randn(*each.shape, scale=4 * width**-0.5, dtype=dtype, seed=seed)  # some gates pass the limit
    return module.requires_grad_(False)


def choices(tokens, count, chosen, dtype):
    shares, experts = randn(tokens, count, seed=8).softmax(1).topk(chosen)
    return experts, shares.to(dtype)


def moe(backend, module, gate, inputs, experts, shares, live):
    return formats.results_of_pairs(
        experts_for(backend), formats.read(module), gate, inputs, experts, shares, live
    ).sum(0)


def check(backend, kind, tokens, count=8, chosen=2, width=48, inner=40, dtype=torch.float32):
    module, inputs = layer_of(kind, count, width, inner, dtype), randn(tokens, width, dtype=dtype, seed=9)
    experts, shares = choices(tokens, count, min(chosen, count), dtype)
    live = (torch.arange(tokens, device=DEVICE) % 5 != 3).long()
    actual, again = (moe(backend, module, KINDS[kind][3], inputs, experts, shares, live) for _ in range(2))
    exact = copy.deepcopy(module).double()(inputs.double(), experts, shares.double()) * live[:, None]
    stock = module(inputs, experts, shares) * live[:, None]
    assert (actual - exact).norm() <= 2 * (stock - exact).norm() + 1e-6 * exact.norm()
    assert not actual[live == 0].any()
    assert_same_bits(again, actual)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_expert(backend, kind, tokens, dtype):
    check(backend, kind, tokens, dtype=dtype)


def test_more_pairs_than_the_sort_scans_at_a_time(kernels):
    check("triton", "gated", 350, count=3, chosen=3)


@given(st.sampled_from(list(KINDS)), st.integers(1, 40), st.sampled_from([(1, 1, 8, 8), (5, 3, 150, 131)]))
def test_random_sizes(kernels, kind, tokens, sizes):
    check("triton", kind, tokens, *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 256, 2048])
@pytest.mark.parametrize(("kind", "sizes"), [("gated", (32, 8, 2048, 768)), ("clamped", (8, 4, 2880, 2880))])
def test_real_sizes(kernels, kind, sizes, tokens):
    check("triton", kind, tokens, *sizes, dtype=torch.bfloat16)
