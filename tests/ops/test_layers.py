"""The kernels that replace small layers, against the layers."""

import functools

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastdecode.ops.norms import Norm

from ..helpers import DEVICE, assert_same_bits, randn

pytestmark = pytest.mark.every_triton

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def launch():
    return pytest.importorskip("hf_fastdecode.ops.layers")


def assert_near(actual, expected, roundings=2):
    step = max(roundings * torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=step, atol=step)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [20, 896])
@pytest.mark.parametrize(
    ("cls", "kind"),
    [
        (LlamaRMSNorm, {"rounds_first": True}),
        (Gemma3RMSNorm, {"around_one": True}),
        (torch.nn.LayerNorm, {"centred": True}),
        (functools.partial(torch.nn.RMSNorm, elementwise_affine=False), {}),
    ],
    ids=["llama", "gemma", "layer norm", "no weight"],
)
def test_a_norm(kernels, cls, kind, size, dtype):
    module, inputs = cls(size, eps=0.1).to(DEVICE, dtype), randn(3, 2, size, scale=3, dtype=dtype).transpose(0, 1) + 1
    for seed, parameter in enumerate(module.parameters(), 1):
        parameter.data = randn(size, dtype=dtype, seed=seed)
    norm = Norm(0.1, **dict(module.named_parameters()), **kind)
    actual, total = launch().normalise(inputs[None], None, norm, dtype)
    assert_near(actual, module(inputs))
    assert_near(norm(inputs), module(inputs))
    assert_same_bits(total, inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norm_of_a_sum(kernels, dtype):
    module, residual = LlamaRMSNorm(100).to(DEVICE, dtype), randn(3, 2, 100, dtype=dtype, seed=1).transpose(0, 1)
    parts, before = randn(3, 2, 3, 100), residual.clone()
    actual, total = launch().normalise(parts, residual, Norm(1e-6, module.weight), dtype)
    assert_same_bits(total, residual + (parts[0] + parts[1] + parts[2]).to(dtype))
    assert_near(actual, module(total))
    assert_same_bits(residual, before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gelu", [False, True])
def test_gate(kernels, gelu, dtype):
    gates, ups = randn(3, 1, 2 * 1100, scale=4, dtype=dtype).chunk(2, -1)
    gates[0, 0, :2] = torch.tensor([-1e4, 1e3])
    activation, ups = torch.nn.GELU("tanh") if gelu else torch.nn.SiLU(), ups.contiguous() if gelu else ups
    assert_near(launch().gate(gates, ups, gelu=gelu), activation(gates) * ups)
