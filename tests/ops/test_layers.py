"""The kernels that stand in for small layers, against the layers."""

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastdecode.ops.backend import load

from ..helpers import DEVICE, randn

BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter rounds it otherwise
DTYPES = [torch.float32, torch.float16, BF16]


def assert_near(actual, expected):
    step = max(2 * torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=step, atol=step)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [20, 896])
@pytest.mark.parametrize("cls", [LlamaRMSNorm, Gemma3RMSNorm])
def test_rms_norm(kernels, cls, size, dtype):
    norm, inputs = cls(size, eps=0.1).to(DEVICE, dtype), randn(3, 2, size, scale=3, dtype=dtype).transpose(0, 1)
    norm.weight.data = randn(size, dtype=dtype, seed=1)
    assert_near(load("triton").ops.rms_norm(inputs, norm.weight, 0.1, around_one=cls is Gemma3RMSNorm), norm(inputs))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gelu", [False, True])
def test_gate(kernels, gelu, dtype):
    gates, ups = randn(3, 1, 2 * 1100, scale=4, dtype=dtype).chunk(2, -1)
    gates[0, 0, :2] = torch.tensor([-1e4, 1e3])
    activation = torch.nn.GELU("tanh") if gelu else torch.nn.SiLU()
    assert_near(load("triton").ops.gate(gates, ups, gelu=gelu), activation(gates) * ups)


@pytest.mark.parametrize("sizes", [(601,), (16, 520), (530, 8, 9)], ids=str)
@pytest.mark.parametrize(
    ("rows", "depth", "dtype"),
    [
        (1, 2056, torch.float32),
        (1, 8, torch.float16),
        (5, 136, torch.float16),
        (70, 72, torch.float16),
        *(pytest.param(rows, 4096, torch.bfloat16, marks=pytest.mark.gpu) for rows in (1, 32, 64, 128)),
    ],
    ids=str,
)
def test_project(kernels, rows, depth, dtype, sizes):
    inputs = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype)
    layers = [
        (randn(size, depth, dtype=dtype, seed=size), None if index == 1 else randn(size, dtype=dtype))
        for index, size in enumerate(sizes)
    ]
    for actual, (weight, bias) in zip(load("triton").ops.project(inputs, layers), layers, strict=True):
        assert_near(actual, inputs.double() @ weight.double().T + (0 if bias is None else bias))
