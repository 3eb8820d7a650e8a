"""The GEMM kernels against float64, beside the libraries whose layers they replace."""

import functools
import operator

import pytest
import torch

from hf_fastdecode.model.formats import bitsandbytes
from hf_fastdecode.model.formats import torchao as formats_of_torchao
from hf_fastdecode.model.observations import Observations
from hf_fastdecode.ops.linear import Adapter, Layer, fit_one_launch
from hf_fastdecode.ops.norms import Norm

from ..helpers import DEVICE, ON_GPU, assert_same_bits, randn
from .test_layers import assert_near

pytestmark = pytest.mark.every_triton

SIZES = (600, 136, 136)


def launch():
    return pytest.importorskip("hf_fastdecode.ops.projections")


INPUTS = pytest.mark.parametrize(
    ("rows", "depth", "dtype"),
    [
        (1, 2056, torch.float32),
        (1, 8, torch.float16),
        (5, 136, torch.float16),
        (70, 72, torch.float16),
        (3, 72, torch.float32),
        *((rows, 1024 if ON_GPU else 136, torch.float32) for rows in (64, 128)),
        *((rows, 4096 if ON_GPU or rows == 1 else 264, torch.bfloat16) for rows in (1, 32, 64, 128)),
    ],
    ids=str,
)


def linear(size, depth, dtype, *, biased=True, seed=0):
    return Layer(
        randn(size, depth, dtype=dtype, seed=size + seed), randn(size, dtype=dtype, seed=seed) if biased else None
    )


def exact(inputs, layer):
    inputs = inputs.double()
    updates = sum(inputs @ down.double().T @ up.double().T * scale for down, up, scale in layer.adapters)
    return inputs @ layer.weight.double().T + (0 if layer.bias is None else layer.bias) + updates


@pytest.mark.parametrize("sizes", [(601,), (16, 520), (530, 8, 9)], ids=str)
@INPUTS
def test_project(kernels, rows, depth, dtype, sizes):
    inputs = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype)
    layers = [linear(size, depth, dtype, biased=index != 1) for index, size in enumerate(sizes)]
    for actual, layer in zip(launch().project(inputs, layers, dtype), layers, strict=True):
        assert_near(actual, exact(inputs, layer))


@pytest.mark.parametrize("size", [2, 601])
@INPUTS
def test_project_in_parts(kernels, rows, depth, dtype, size):
    inputs, layer = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype), linear(size, depth, dtype)
    parts = launch().project_in_parts(inputs, layer)
    torch.testing.assert_close(parts.sum(0), exact(inputs, layer).float(), rtol=1e-4, atol=1e-4)
    assert len(parts) > 1 or size > 2 or depth == 8


@pytest.mark.parametrize(("gelu", "biased"), [(False, (True, False)), (True, (False, True))], ids=["silu", "gelu"])
@INPUTS
def test_project_gated(kernels, rows, depth, dtype, gelu, biased):
    inputs = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype)
    layers = [linear(301, depth, dtype, biased=each, seed=seed) for seed, each in enumerate(biased, 1)]
    gates, ups = (exact(inputs, layer) for layer in layers)
    expected = (torch.nn.GELU("tanh") if gelu else torch.nn.SiLU())(gates) * ups
    actual = launch().project_gated(inputs, *layers, dtype, gelu=gelu)
    assert_near(actual, expected, roundings=4)


def adapted(layer, *ranks):
    depth = layer.weight.shape[1]
    adapters = (
        Adapter(randn(rank, depth, seed=seed), randn(layer.size, rank, seed=seed + 9), rank**-0.5 / seed)
        for seed, rank in enumerate(ranks, 1)
    )
    return layer._replace(adapters=tuple(adapters))


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def in_each_launch(inputs, layers):
    """Yields a function of the three layers' results, and what a kernel makes of that."""
    for index, actual in enumerate(launch().project(inputs, layers, inputs.dtype)):
        yield operator.itemgetter(index), actual
    yield operator.itemgetter(0), launch().project_in_parts(inputs, layers[0]).sum(0).to(inputs.dtype)
    gated = launch().project_gated(inputs, *layers[1:], inputs.dtype, gelu=False)
    yield lambda results: torch.nn.functional.silu(results[1]) * results[2], gated


def assert_as_exact_as(own, exacts, inputs, layers):
    """Twice the library's error, or float32's rounding in another order."""
    for of, actual in in_each_launch(inputs, layers):
        assert distance(actual, of(exacts)) <= max(2 * distance(of(own), of(exacts)), 5e-6)


@pytest.mark.parametrize("ranks", [[(16,)] * 3, [(3, 40), (), (8,)]], ids=["one each", "several or none"])
@INPUTS
def test_float32_adapters(kernels, rows, depth, dtype, ranks):
    inputs = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype)
    layers = [adapted(linear(size, depth, dtype, seed=seed), *ranks[seed]) for seed, size in enumerate(SIZES)]

    def as_peft_does(layer):
        updates = sum(inputs.float() @ down.T @ up.T * scale for down, up, scale in layer.adapters)
        return (torch.nn.functional.linear(inputs, layer.weight, layer.bias) + updates).to(dtype)

    assert_as_exact_as(list(map(as_peft_does, layers)), [exact(inputs, each) for each in layers], inputs, layers)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float16), (5, torch.float16), (64, torch.bfloat16)], ids=str)
def test_float32_weights_under_autocast(kernels, rows, dtype):
    inputs, layers = (
        randn(rows, 1, 200, dtype=dtype),
        [linear(size, 200, torch.float32, seed=seed) for seed, size in enumerate(SIZES)],
    )
    with torch.autocast(DEVICE.type, dtype):
        own = [torch.nn.functional.linear(inputs, each.weight, each.bias) for each in layers]
    assert_as_exact_as(own, [exact(inputs, each) for each in layers], inputs, layers)


def by_bitsandbytes(inputs, weight, bias, observations, **settings):
    """The layer as the kernels take it, the library's result, and its dequantised weight."""
    bnb = pytest.importorskip("bitsandbytes")
    (packed, state), found = bnb.functional.quantize_4bit(weight, **settings), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.bitsandbytes.gemm_4bit.default:
                found.append(bitsandbytes.read(observations, *args[1:], **kwargs))
            return function(*args, **kwargs or {})

    with Watching():
        own = bnb.matmul_4bit(inputs, packed, state, bias=bias)
    return *found, own, bnb.functional.dequantize_4bit(packed, state)


def by_torchao(inputs, weight, bias, observations, config, granularity):
    torchao = pytest.importorskip("torchao.quantization")
    module = torch.nn.Linear(*weight.shape[::-1], device="meta")
    module.weight, module.bias = (each if each is None else torch.nn.Parameter(each, False) for each in (weight, bias))
    torchao.quantize_(
        module, getattr(torchao, config)(granularity=getattr(torchao, granularity)(), set_inductor_config=False)
    )
    return formats_of_torchao.read(module.weight, bias), module(inputs), module.weight.dequantize()


FORMATS = {
    "nf4, twice": functools.partial(by_bitsandbytes, quant_type="nf4", compress_statistics=True),
    "nf4, in bfloat16's bytes": functools.partial(by_bitsandbytes, quant_type="nf4", quant_storage=torch.bfloat16),
    "fp4": functools.partial(by_bitsandbytes, quant_type="fp4", blocksize=128),
    "fp4, twice": functools.partial(by_bitsandbytes, quant_type="fp4", compress_statistics=True),
    "int8": functools.partial(by_torchao, config="Int8WeightOnlyConfig", granularity="PerRow"),
    "int8, one scale": functools.partial(by_torchao, config="Int8WeightOnlyConfig", granularity="PerTensor"),
    "fp8": functools.partial(by_torchao, config="Float8WeightOnlyConfig", granularity="PerRow"),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "ranks"),
    [
        (1, 96, torch.float32, ()),  # a block of 4-bit weights then runs on into the next row
        (5, 320, torch.float16, (8,)),
        (20, 320, torch.float32, ()),
        *(
            (rows, 2304 if ON_GPU or rows == 1 else 320, torch.bfloat16, (16,) * (rows < 32))
            for rows in (1, 32, 128, 200)
        ),
    ],
    ids=str,
)
def test_quantised_weights(kernels, format, rows, depth, dtype, ranks):
    inputs, observations = randn(rows, 1, depth, scale=depth**-0.5, dtype=dtype), Observations()
    layers, own, exacts = [], [], []
    for seed, size in enumerate(SIZES):
        plain = adapted(linear(size, depth, dtype, biased=seed != 1, seed=seed), *ranks)
        spread = plain.weight * randn(size, depth, dtype=dtype, seed=7) ** 2  # so that the scales differ
        layer, result, weight = FORMATS[format](inputs, spread, plain.bias, observations)
        updates = sum(inputs.float() @ down.T @ up.T * scale for down, up, scale in plain.adapters)
        layers.append(layer._replace(adapters=plain.adapters))
        own.append((result + updates).to(dtype))
        exacts.append(exact(inputs, plain._replace(weight=weight)))
    assert fit_one_launch(layers)
    assert_as_exact_as(own, exacts, inputs, layers)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [(), (16,)], ids=str)
@pytest.mark.parametrize("rows", [1, 32])
def test_overlapping_launches_give_the_bits_of_separate_ones(kernels, rows, ranks):
    """Each kernel reads what the last wrote, in memory that the allocator has just taken from an earlier one."""
    from hf_fastdecode.ops.layers import normalise

    ops, stream = launch(), randn(rows, 2048, dtype=torch.bfloat16)
    gain, layers = stream.new_ones(2048), [linear(2048, 2048, stream.dtype, seed=seed) for seed in range(4)]
    layers = [adapted(each, *ranks) for each in layers]

    def chain(pause):
        parts, total = stream[None], stream
        for _ in range(30):
            hidden, total = pause(normalise(parts, total, Norm(1e-6, gain), stream.dtype))
            (hidden,) = pause(ops.project(hidden, layers[:1], stream.dtype))
            parts = pause(
                ops.project_in_parts(
                    pause(ops.project_gated(hidden, *layers[1:3], stream.dtype, gelu=False)), layers[3]
                )
            )
        return total

    expected, graph = chain(lambda result: torch.cuda.synchronize() or result), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = chain(lambda result: result)
    for _ in range(20):
        graph.replay()
        assert actual.isfinite().all()
        assert_same_bits(actual, expected)
