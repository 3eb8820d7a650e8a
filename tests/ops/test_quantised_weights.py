"""The GEMM and MoE kernels on every format of weights, against float64 on the reference's weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode.ops.dequantising import dequantised
from hf_fastdecode.ops.device_profile import profile_of
from hf_fastdecode.ops.experts import Gate, experts_for
from hf_fastdecode.ops.linear import E2M1, FP8, SIGNED, Format, Layer, Quantisation, unreadable

from ..helpers import DEVICE, ON_GPU, assert_same_bits, randn
from .formats import FORMATS, random_layer
from .test_projections import distance, launch

pytestmark = pytest.mark.every_triton
DEPTH = 1184 if ON_GPU else 160  # whose last group is not whole


def tolerance(layer, inputs):
    rounds = layer.quantisation.format.fp8_inputs and len(inputs) > 1 and profile_of(DEVICE).has_fp8
    return 1e-5 if inputs.dtype == torch.float32 else 0.06 if rounds else 2 * torch.finfo(inputs.dtype).eps


def exact(inputs, layer):
    return inputs.double() @ dequantised(layer, torch.float32).double().T


def check(name, rows, dtype, size=288, depth=DEPTH):
    inputs = randn(rows, depth, scale=depth**-0.5, dtype=dtype)
    gates, ups = (random_layer(name, size, depth, dtype, seed=seed) for seed in range(2))
    assert unreadable(gates) is None
    pairs = [(launch().project(inputs, [gates, ups], dtype)[1], exact(inputs, ups))]
    pairs += [(launch().project_in_parts(inputs, gates).sum(0), exact(inputs, gates))]
    if "reordered" not in name:
        expected = torch.nn.functional.silu(exact(inputs, gates)) * exact(inputs, ups)
        pairs += [(launch().project_gated(inputs, gates, ups, dtype, gelu=False), expected)]
    assert max(distance(*each) for each in pairs) < tolerance(gates, inputs)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (5, torch.float16), (150, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_each_launch(kernels, name, rows, dtype):
    check(name, rows, dtype)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ["asymmetric w4a16", "awq", "fp8 by block"])
def test_float32(kernels, name, rows):
    check(name, rows, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 32, 2100])
@pytest.mark.parametrize("name", ["w4a16", "awq", "nf4", "fp8", "fp8 by block"])
def test_real_sizes(kernels, name, rows):
    check(name, rows, torch.bfloat16, 4096 + 1024, 4096)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["w4a16", "gptq", "awq", "nf4"])
def test_a_prefill_of_a_wide_layer(kernels, name):
    check(name, 1100, torch.bfloat16, 14336, 2048)


@given(st.sampled_from(list(FORMATS)), st.integers(1, 300), st.integers(1, 9), st.sampled_from([32, 256]))
def test_random_sizes(kernels, name, rows, size, depth):
    inputs, layer = randn(rows, depth, dtype=torch.float16), random_layer(name, 32 * size, depth, torch.float16)
    assert distance(launch().project(inputs, [layer], torch.float32)[0], exact(inputs, layer)) < tolerance(
        layer, inputs
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_dequantising_gives_the_reference_s_bits(kernels, name, dtype):
    layer, tiles = random_layer(name, 352, 160, dtype), pytest.importorskip("hf_fastdecode.ops.tiles")
    actual, expected = tiles.dequantised(layer, dtype, 32, 320), dequantised(layer, dtype)[32:320]
    # A fused multiply-add may round a nested scale otherwise.
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps * (name == "nf4"), atol=0)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (2, torch.float16), (2, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("codes", [SIGNED, FP8])
def test_every_byte_has_its_value(kernels, codes, rows, dtype):
    stored = torch.arange(-128, 128, device=DEVICE).to(torch.int8)
    values = (stored if codes == SIGNED else stored.view(torch.float8_e4m3fn)).float()
    layer = Layer(stored[:, None].repeat(1, 16), None, Quantisation(Format(codes), values.new_ones(256, 1)))
    (actual,) = launch().project(torch.eye(rows, 16, device=DEVICE, dtype=dtype), [layer], torch.float32)
    assert_same_bits(actual[0][~values.isnan()], values[~values.isnan()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_pair_of_mxfp4_codes_has_its_value_under_every_exponent(kernels, dtype):
    tiles, every = pytest.importorskip("hf_fastdecode.ops.tiles"), torch.arange(256, device=DEVICE).to(torch.uint8)
    exponents = every[:, None].clamp(max=254).repeat(1, 16)  # The last is NaN.
    layer = Layer(every.repeat(256, 1).view(torch.int32), None, Quantisation(FORMATS["mxfp4"][0], exponents))
    codes = torch.stack([every & 15, every >> 4], 1).flatten().long()
    values = torch.tensor(E2M1, device=DEVICE).double()[codes] * 2.0 ** (exponents[:, :1].double() - 127)
    first = 0 if ON_GPU else 2  # The interpreter has no denormal bfloat16.
    assert_same_bits(tiles.dequantised(layer, dtype, 0, 256)[first:], values.to(dtype)[first:])


@pytest.mark.parametrize("name", ["w4a16", "gptq", "nf4"])
def test_small_layers_are_split_and_added_up(kernels, launches, name):
    inputs = randn(3, 512, scale=512**-0.5, dtype=torch.bfloat16)
    layers = [random_layer(name, size, 512, seed=size)._replace(bias=randn(size)) for size in (256, 96, 32)]
    for actual, layer in zip(launch().project(inputs, layers, inputs.dtype), layers, strict=True):
        assert distance(actual, exact(inputs, layer) + layer.bias) < tolerance(layer, inputs)
    assert launches == ["project", "add_parts"]


@pytest.mark.parametrize("rows", [129, 255, 257])
@pytest.mark.parametrize("name", ["w4a16", "fp8"])
def test_each_row_is_right_where_the_last_tile_overlaps_the_one_before(kernels, name, rows):
    inputs, layer = randn(rows, 128, dtype=torch.bfloat16), random_layer(name, 256, 128)
    (actual,) = launch().project(inputs, [layer], torch.float32)
    assert max(map(distance, actual, exact(inputs, layer))) < tolerance(layer, inputs)


@pytest.mark.skipif(not profile_of(DEVICE).has_fp8, reason="this card converts the weights instead")
def test_rounded_rows_do_not_affect_each_other(kernels, launches):
    inputs, layer = randn(5, 256, dtype=torch.bfloat16), random_layer("fp8", 64, 256)
    (before,) = launch().project(inputs, [layer], torch.float32)
    inputs[1], inputs[2], inputs[3, 7] = 1e20 * inputs[1], 0, torch.nan
    (after,) = launch().project(inputs, [layer], torch.float32)
    assert_same_bits(after[::4], before[::4])
    assert after[1].isfinite().all() and not after[2].any() and launches.count("round_rows") == 2


@pytest.mark.parametrize("tokens", [1, 5, 70, *[700] * ON_GPU])
@pytest.mark.parametrize("name", ["w4a16", "asymmetric w4a16", "mxfp4", "fp8", "fp8 by block"])
def test_experts(kernels, name, tokens):
    inputs, layer = (
        randn(tokens, DEPTH, scale=DEPTH**-0.5, dtype=torch.bfloat16),
        random_layer(name, 320, DEPTH, experts=(4,)),
    )
    layer, gate = layer._replace(bias=randn(4, 320)), Gate(interleaved=name == "mxfp4")
    (shares, chosen), live = randn(tokens, 4).softmax(1).topk(2), (torch.arange(tokens, device=DEVICE) != 3).long()
    actual, expected = (
        each.project(rows, each.route(chosen, live, 4), layer, gate, shares)
        for each, rows in ((experts_for("triton"), inputs), (experts_for("torch"), inputs.float()))
    )
    assert distance(actual, expected) < tolerance(layer, inputs)


def test_a_layer_that_would_be_read_out_of_bounds_is_refused():
    layer = random_layer("reordered w4a16", 64, 256)
    how = layer.quantisation
    changes = [{"scales": how.scales[:, :1]}, {"zeros": how.zeros[:4]}, {"groups": how.groups[1:]}]
    changes += [{"groups": how.groups.long()}, {"scales": how.scales.T.contiguous().T}, {"scales": how.scales.double()}]
    assert all(unreadable(layer._replace(quantisation=how._replace(**each))) for each in changes)
