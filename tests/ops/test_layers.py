"""The kernels that replace small layers, against the layers."""

import functools

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastdecode.ops.norms import Norm

from ..helpers import DEVICE, assert_same_bits, randn

BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter rounds it otherwise
DTYPES = [torch.float32, torch.float16, BF16]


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


INPUTS = pytest.mark.parametrize(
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


def linear(size, depth, dtype, *, biased=True, seed=0):
    return randn(size, depth, dtype=dtype, seed=size + seed), randn(size, dtype=dtype, seed=seed) if biased else None


def exact(inputs, weight, bias):
    return inputs.double() @ weight.double().T + (0 if bias is None else bias)


@pytest.mark.parametrize("sizes", [(601,), (16, 520), (530, 8, 9)], ids=str)
@INPUTS
def test_project(kernels, rows, depth, dtype, sizes):
    inputs = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype)
    layers = [linear(size, depth, dtype, biased=index != 1) for index, size in enumerate(sizes)]
    for actual, layer in zip(launch().project(inputs, layers), layers, strict=True):
        assert_near(actual, exact(inputs, *layer))


@pytest.mark.parametrize("size", [2, 601])
@INPUTS
def test_project_in_parts(kernels, rows, depth, dtype, size):
    inputs, layer = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype), linear(size, depth, dtype)
    parts = launch().project_in_parts(inputs, layer)
    torch.testing.assert_close(parts.sum(0), exact(inputs, *layer).float(), rtol=1e-4, atol=1e-4)
    assert len(parts) > 1 or size > 2 or depth == 8


@pytest.mark.parametrize(("gelu", "biased"), [(False, (True, False)), (True, (False, True))], ids=["silu", "gelu"])
@INPUTS
def test_project_gated(kernels, rows, depth, dtype, gelu, biased):
    inputs = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype)
    layers = [linear(301, depth, dtype, biased=each, seed=seed) for seed, each in enumerate(biased, 1)]
    gates, ups = (exact(inputs, *layer) for layer in layers)
    expected = (torch.nn.GELU("tanh") if gelu else torch.nn.SiLU())(gates) * ups
    actual = launch().project_gated(inputs, *layers, gelu=gelu)
    assert_near(actual, expected, roundings=4)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 32])
def test_overlapping_launches_give_the_bits_of_separate_ones(kernels, rows):
    """Each kernel reads what the last wrote, in memory that the allocator has just taken from an earlier one."""
    ops, stream = launch(), randn(rows, 2048, dtype=torch.bfloat16)
    gain, layers = stream.new_ones(2048), [linear(2048, 2048, stream.dtype, seed=seed) for seed in range(4)]

    def chain(pause):
        parts, total = stream[None], stream
        for _ in range(30):
            hidden, total = pause(ops.normalise(parts, total, Norm(1e-6, gain), stream.dtype))
            (hidden,) = pause(ops.project(hidden, layers[:1]))
            parts = pause(ops.project_in_parts(pause(ops.project_gated(hidden, *layers[1:3], gelu=False)), layers[3]))
        return total

    expected, graph = chain(lambda result: torch.cuda.synchronize() or result), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = chain(lambda result: result)
    for _ in range(20):
        graph.replay()
        assert actual.isfinite().all()
        assert_same_bits(actual, expected)
