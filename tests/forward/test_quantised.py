"""Quantised and adapted models, as the real libraries load them."""

import contextlib
import copy
import functools

import pytest
import torch
import transformers as hf
from torch.multiprocessing.reductions import StorageWeakRef

import hf_fastdecode as fd
from hf_fastdecode.model.proof.tracing import Trace
from hf_fastdecode.ops.device_profile import profile_of

from .. import architectures
from ..helpers import DEVICE, ON_GPU
from ..models import prompts, rows_of, run
from .helpers import (
    DETAILS,
    LLAMA_S_LAYER,
    MODES,
    assert_fast,
    compare,
    fresh,
    logits_along_a_path,
    run_stock,
    steps,
    with_lora,
)

bnb, torchao, peft = map(pytest.importorskip, ("bitsandbytes", "torchao.quantization", "peft"))
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16
ADAPTED_LAYER = ["normalise", "project", "project", "attend", "project", "project"]
ADAPTED_LAYER += ["normalise", "project", "project_gated", "project", "project"]
HEAD = ["normalise", "project"]
OWN_PRODUCTS = {"aten::linear", "bitsandbytes::gemm_4bit"}


def four_bit(kind, twice=False, compute=None):
    settings = {"quant_type": kind, "use_double_quant": twice, "compute_dtype": compute}
    return hf.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{name}": each for name, each in settings.items()})


def of_torchao(name, **settings):
    config = getattr(torchao, f"{name}Config")(**settings)
    config.set_inductor_config = False  # which would switch TF32 on for the process
    return hf.TorchAoConfig(config)


IN_PLACE = {
    "nf4": lambda: four_bit("nf4", twice=True),
    "fp4": lambda: four_bit("fp4"),
    "int8": lambda: of_torchao("Int8WeightOnly"),
    "fp8": lambda: of_torchao("Float8WeightOnly"),
}


def quantised(model, config, dtype=torch.float32, *, repacks=False):
    """On some CPUs bitsandbytes `repacks` its weights for a kernel of its own."""
    given = {"config": model.config, "state_dict": model.state_dict(), "dtype": dtype, "device_map": DEVICE}
    model = type(model).from_pretrained(None, **given, quantization_config=config, use_kernels=False)
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu &= repacks
    return model


def load(config, dtype=torch.float32, name="qwen2", **options):
    return quantised(fresh(name, layers=1), config, dtype, **options)


def assert_close_to_stock(model, tolerance):
    """Where rounding decides tokens, the logits are compared on the same ones."""
    inputs = rows_of(prompts(4), 0, 2, 3)  # with no padding, whose zeros torchao's FP8 would turn into NaN
    ours, stock = (logits_along_a_path(each, fd.patch(model), inputs, 3) for each in (run, run_stock))
    assert_fast(model)
    assert (ours - stock).norm() < tolerance * stock.norm()


@pytest.mark.parametrize("format", IN_PLACE)
def test_the_commonest_formats_keep_a_layer_s_seven_launches(step_of, format):
    launches, ops = step_of(load(IN_PLACE[format]()))
    assert launches == LLAMA_S_LAYER + HEAD and not OWN_PRODUCTS & set(ops)


@pytest.mark.every_triton
@pytest.mark.parametrize("format", [None, "nf4", "int8"])
def test_adapters_add_one_launch_to_each_projection(step_of, format):
    launches, ops = step_of(with_lora(load(format and IN_PLACE[format]())))
    assert launches == ADAPTED_LAYER + HEAD and not OWN_PRODUCTS & set(ops)


def with_two_adapters(model):
    model = with_lora(model, target_modules=["q_proj", "up_proj"], use_rslora=True)
    model.add_adapter("other", peft.LoraConfig(r=5, target_modules=["q_proj", "k_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    return model.eval()


def test_several_active_adapters(step_of):
    launches, ops = step_of(with_two_adapters(load(four_bit("nf4"))))
    assert launches.count("project") == 3 + 3 + 1 and not OWN_PRODUCTS & set(ops)


@pytest.mark.parametrize(("format", "setting"), [(None, "use_dora"), ("nf4", "lora_bias")])
def test_other_adapters_run_their_own_code_beside_the_kernels(step_of, format, setting):
    model = with_lora(load(format and IN_PLACE[format]()), target_modules=["v_proj"], **{setting: True})
    assert "project_gated" in step_of(model)[0]


def test_dora_on_four_bits():
    """On a CPU, PEFT swaps the weight in every forward."""
    model = with_lora(load(four_bit("nf4")), target_modules=["v_proj"], use_dora=True)
    compare(model, None if ON_GPU else "of a Linear4bit", **prompts(), **steps(3))


@pytest.mark.slow
def test_several_rows_of_float32_take_the_kernels_for_adapters_and_large_weights(step_of):
    model = with_lora(fresh("llama", layers=1, intermediate_size=2**13), target_modules=["q_proj", "v_proj"])
    launches, ops = step_of(model, prompts(2))
    assert (launches.count("project"), launches.count("project_gated"), ops["aten::linear"] > 0) == (3, 1, True)


def test_a_trace_keeps_no_dequantised_weights():
    layer = load(IN_PLACE["fp8"]()).model.layers[0].mlp.up_proj
    with Trace([layer.weight.qdata, layer.weight.scale]).watching():
        memory = StorageWeakRef(layer.weight.dequantize().untyped_storage())
        assert memory.expired()


def for_training(model):
    return with_lora(peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False))


HALF_PRECISION = {  # a model, and whether it runs under autocast
    "float32 adapters": (lambda: with_lora(load(None, HALF)), False),
    "a float32 model, as TRL loads it": (lambda: with_lora(load(None, name="qwen3")), True),
    "QLoRA": (lambda: with_lora(load(four_bit("nf4", True, HALF), HALF)), True),
    "QLoRA with float32 norms": (lambda: for_training(load(four_bit("nf4", True, HALF), HALF)), False),
    "bitsandbytes' defaults, which compute in float32": (lambda: load(four_bit("fp4"), HALF), False),
    "int8": (lambda: load(of_torchao("Int8WeightOnly"), HALF), False),
}


@pytest.mark.skipif(not profile_of(DEVICE).has_tensor_cores, reason="this card leaves several rows to cuBLAS")
@pytest.mark.parametrize("case", HALF_PRECISION)
def test_several_rows_in_half_precision_take_the_kernels(step_of, case):
    make, autocasts = HALF_PRECISION[case]
    with torch.autocast(DEVICE.type, HALF, autocasts):
        call = functools.partial(assert_close_to_stock, tolerance=0.15 if ON_GPU else 0.02)
        launches, ops = step_of(make(), call=call)
    assert launches.count("project_gated") == 1 and ops["aten::linear"] <= 1  # the head
    assert not {"bitsandbytes::gemm_4bit", "aten::rsqrt", "aten::neg"} & set(ops)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", ["nf4", "fp8"])
def test_the_library_s_own_kernels_are_replayed(format, mode):
    """They take the prompts, which in float32 are too long for ours."""
    compare(load(IN_PLACE[format]()), **prompts(2, 70), **steps(4), **MODES[mode], **DETAILS)


def on_gpu(make, id):
    return pytest.param(make, id=id, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(lambda: four_bit("nf4", twice=True), id="nf4, as the device likes it"),
        pytest.param(lambda: hf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0), id="no outliers"),
        pytest.param(lambda: of_torchao("Int8DynamicActivationInt8Weight"), id="int8 inputs"),
        pytest.param(lambda: of_torchao("Int8WeightOnly", granularity=torchao.PerGroup(32)), id="int8 in groups"),
        pytest.param(lambda: of_torchao("IntxWeightOnly", weight_dtype=torch.int4), id="int4"),
        on_gpu(lambda: of_torchao("Int4WeightOnly", group_size=32, int4_packing_format="tile_packed_to_4d"), "tiles"),
        on_gpu(lambda: of_torchao("Float8DynamicActivationFloat8Weight", granularity=torchao.PerRow()), "fp8 inputs"),
    ],
)
def test_other_formats_are_replayed(config):
    assert_close_to_stock(load(config(), torch.bfloat16, "qwen3", repacks=True), tolerance=0.25)


@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_mla_with_a_quantised_expansion(format):
    model, _, inputs = architectures.build("deepseek_v3")
    compare(quantised(model, IN_PLACE[format]()), **inputs, **steps(3), **DETAILS)


def test_quantised_experts_run_as_python_and_say_so():
    model, _, inputs = architectures.build("qwen3_moe")
    fp8 = IN_PLACE["fp8"]().quant_type
    names = {name: fp8 for name, _ in model.named_parameters() if ".experts." in name}
    torchao.quantize_(model, torchao.FqnToConfig(names), filter_fn=None)
    model.set_experts_implementation("eager")
    compare(model, None, "the experts' weights are quantised", **inputs, **steps(3))


def test_eight_bit_outliers_run_eagerly_and_say_so():
    compare(load(hf.BitsAndBytesConfig(load_in_8bit=True)), "`llm_int8_threshold=0`", **prompts(), **steps(3))


def test_one_scale_for_a_whole_batch_keeps_stock_s_batch_and_says_so():
    config = of_torchao("Int8DynamicActivationInt8Weight", granularity=torchao.PerTensor())
    compare(load(config), None, "`granularity=PerRow()`", **prompts(), **steps(3))


def scales_of(weight):
    """Their owner, and their name."""
    return (weight.quant_state.state2, "absmax") if hasattr(weight, "quant_state") else (weight, "scale")


@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_scales_are_read_live_and_guarded(graphs, format):
    model, call = load(IN_PLACE[format]()), prompts(1) | steps(2) | DETAILS
    owner, name = scales_of(model.model.layers[0].mlp.up_proj.weight)
    first = compare(model, **call).scores[1]
    captures = len(graphs)
    getattr(owner, name).mul_(3)
    assert not torch.equal(compare(model, **call).scores[1], first) and len(graphs) == captures
    before = getattr(owner, name)  # which keeps its address from being used again
    setattr(owner, name, before / 3)
    compare(model, **call)
    assert len(graphs) == 2 * captures


def test_scales_that_a_callback_replaces_are_seen():
    model = load(four_bit("nf4"))
    state = model.model.layers[0].mlp.up_proj.weight.quant_state
    plain, larger = state.absmax, state.absmax * 3

    def replace(ids, scores):
        state.absmax = larger if ids.shape[1] == 7 else plain
        return scores

    compare(model, "", **prompts(), **steps(5), **DETAILS, logits_processor=[replace])
    assert "changed the model" in fd.last_run(model).reasons[0]


def test_an_optimiser_step_on_adapters_needs_no_new_graph(kernels, graphs):
    model, call = with_lora(load(four_bit("nf4"))), prompts(1) | steps(2) | DETAILS
    first, captures = compare(model, **call).scores[1], len(graphs)
    model(**prompts(1)).logits.square().mean().backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1).step()
    assert not torch.equal(compare(model, **call).scores[1], first) and len(graphs) == captures


@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_explain_and_inference_mode_and_a_copy(format):
    model = load(IN_PLACE[format]())
    assert fd.explain(model).cuda_graph
    for context in (torch.inference_mode, contextlib.nullcontext):
        with context():
            compare(model, **prompts(), **steps(3), **DETAILS)
    compare(copy.deepcopy(model), **prompts(), **steps(3), **DETAILS)
