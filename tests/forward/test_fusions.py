"""The kernels that replace layers, inside whole models."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import hf_fastdecode as fd
from hf_fastdecode.ops.device_profile import profile_of

from .. import architectures
from ..helpers import DEVICE
from ..models import prompts, rows_of, run
from .helpers import (
    DETAILS,
    LLAMA_S_LAYER,
    assert_fast,
    compare,
    fresh,
    logits_along_a_path,
    plant,
    run_stock,
    steps,
    with_lora,
)


def of_type(model_type):
    model, _, inputs = architectures.build(model_type)
    return model, rows_of(inputs, 0)


@pytest.mark.parametrize("model_type", ["llama", "smollm3", "ministral", "seed_oss", "qwen3", "gemma"])
def test_a_layer_like_llama_s_takes_seven_launches_whatever_its_name(step_of, model_type):
    launches, ops = step_of(*of_type(model_type))
    assert launches == LLAMA_S_LAYER * 2 + ["normalise", "project"]
    assert not {"aten::neg", "aten::rsqrt", "aten::silu", "aten::gelu", "aten::linear"} & set(ops)


@pytest.mark.parametrize(
    ("model_type", "norms", "projections"),
    [
        ("granite", 5, 7),
        ("olmo2", 9, 7),
        ("cohere", 3, 7),
        ("phi", 3, 9),
        ("m2m_100", 7, 13),
        ("gemma4_text", 22, 22),
    ],
)
def test_other_layers_take_the_kernels_that_fit(step_of, model_type, norms, projections):
    launches, ops = step_of(*of_type(model_type))
    assert (launches.count("normalise"), launches.count("project")) == (norms, projections)
    assert not {"aten::rsqrt", "aten::layer_norm", "aten::linear"} & set(ops)


@pytest.mark.every_triton
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_experts_take_two_launches_and_a_norm_adds_them_up(step_of, model_type):
    launches, ops = step_of(*of_type(model_type))
    assert launches == [*LLAMA_S_LAYER[:5], "project_experts", "project_experts"] * 2 + ["normalise", "project"]
    assert not {"aten::neg", "aten::clamp", "aten::silu", "aten::sigmoid"} & set(ops)


@pytest.mark.every_triton
@pytest.mark.parametrize(
    ("model_type", "counts"), [("qwen3_5_text", (1, 1, 0, 0)), ("qwen3_next", (1, 1, 0, 0)), ("mamba2", (2, 0, 2, 0))]
)
def test_states_are_stepped_where_they_lie_if_a_kernel_fits(step_of, model_type, counts):
    launches, ops = step_of(*of_type(model_type))
    assert tuple(map(launches.count, ("convolve", "delta_rule", "scan_runs", "copy_state"))) == counts
    assert "aten::conv1d" not in ops and ("aten::rsqrt" in ops) == (model_type == "mamba2")


@pytest.mark.every_triton
def test_mla_attends_to_latents_without_expanding_them(step_of):
    assert step_of(*of_type("deepseek_v3"))[0].count("attend") == 2


@pytest.mark.parametrize("saved", [None, "norm", "post_attention_layernorm", "mlp"])
def test_layers_that_peft_has_wrapped(step_of, saved):
    model = with_lora(fresh("llama"), target_modules=["v_proj", "down_proj"], modules_to_save=saved and [saved])
    assert step_of(model)[0].count("normalise") == 5


def test_a_norm_that_computes_something_else_runs_its_own_code(step_of, monkeypatch):
    own = modeling_llama.LlamaRMSNorm.forward
    plant(monkeypatch, modeling_llama.LlamaRMSNorm, "forward", lambda self, inputs: own(self, inputs.clamp(-99, 99)))
    assert "normalise" not in step_of(fresh("llama"))[0]


@pytest.mark.parametrize("copied", [torch.clone, lambda inputs: inputs + inputs], ids=["a tensor", "a lazy sum"])
def test_a_lazy_product_is_computed_before_its_input_is_overwritten(step_of, monkeypatch, copied):
    def forward(self, inputs):
        inputs = copied(inputs)
        gates = self.gate_proj(inputs)
        inputs *= 2
        return self.down_proj(self.act_fn(gates) * self.up_proj(inputs))

    plant(monkeypatch, modeling_llama.LlamaMLP, "forward", forward)
    assert "project_gated" not in step_of(fresh("llama"))[0]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_under_autocast_the_residual_stream_keeps_its_dtype(kernels, name):
    model = fd.patch(fresh(name))
    exact = logits_along_a_path(run_stock, model, prompts(2), 3)
    with torch.autocast(DEVICE.type, torch.float16):
        ours, stock = (logits_along_a_path(each, model, prompts(2), 3) for each in (run, run_stock))
    assert_fast(model)
    assert (ours - exact).norm() < 2 * (stock - exact).norm()


@pytest.mark.every_triton
@pytest.mark.parametrize(("name", "changes"), [("llama", {"attention_bias": True, "mlp_bias": True}), ("gemma3", {})])
def test_several_rows_in_half_precision(kernels, launches, name, changes):
    model = fd.patch(fresh(name, **changes).half().float())
    exact = logits_along_a_path(run_stock, model, prompts(3), 3)
    ours, stock = (logits_along_a_path(each, model.half(), prompts(3), 3) for each in (run, run_stock))
    assert_fast(model)
    assert ({"project", "project_gated"} <= set(launches)) == profile_of(DEVICE).has_tensor_cores
    assert (ours - exact).norm() < 2 * (stock - exact).norm()


def assert_mlp_is_stock_s(monkeypatch, forward, model=None):
    """With the fusions of the default backend."""
    plant(monkeypatch, modeling_llama.LlamaMLP, "forward", forward)
    compare(model or fresh("llama"), **prompts(1), **steps(3), **DETAILS)


def test_a_lazy_product_is_computed_before_an_out_argument_overwrites_its_input(monkeypatch):
    def forward(self, inputs):
        inputs = inputs.clone()
        gates = self.gate_proj(inputs)
        torch.mul(inputs, 2, out=inputs)
        return self.down_proj(self.act_fn(gates) * self.up_proj(inputs))

    assert_mlp_is_stock_s(monkeypatch, forward)


def test_inputs_that_were_overwritten_are_cast_again_under_autocast(monkeypatch):
    def forward(self, inputs):
        inputs = inputs.float().clone()
        gates = self.gate_proj(inputs)
        inputs *= -1
        return self.down_proj(self.act_fn(gates) * self.up_proj(inputs))

    plant(monkeypatch, modeling_llama.LlamaMLP, "forward", forward)
    model = fd.patch(fresh("llama"))
    with torch.autocast(DEVICE.type, torch.float16):
        ours, stock = (logits_along_a_path(each, model, prompts(2), 3) for each in (run, run_stock))
    assert_fast(model)
    assert (ours - stock).norm() < 0.02 * stock.norm()


def test_two_small_layers_on_other_inputs_are_no_adapter(monkeypatch):
    def forward(self, inputs):
        own = self.up_proj(inputs)
        return self.down_proj(own + self.second(self.first(inputs.tanh())))

    model = fresh("llama")
    for layer in model.model.layers:
        layer.mlp.first, layer.mlp.second = (torch.nn.Linear(*each, bias=False) for each in ((32, 8), (8, 64)))
    assert_mlp_is_stock_s(monkeypatch, forward, model.to(DEVICE).eval())


def test_a_layer_norm_of_queries_and_keys_is_not_taken_for_an_rms_norm(kernels):
    model = fresh("qwen3")
    for layer in model.model.layers:
        layer.self_attn.q_norm, layer.self_attn.k_norm = (torch.nn.LayerNorm(16, device=DEVICE) for _ in range(2))
        layer.self_attn.q_norm.bias.data.fill_(0.5)
    compare(model.eval(), **prompts(1), **steps(3), **DETAILS)
