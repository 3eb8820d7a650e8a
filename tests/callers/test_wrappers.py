"""What accelerate, TRL, the `kernels` package and trainers leave on a model."""

import copy
import functools
import types

import pytest
import torch
import transformers as hf
from accelerate import Accelerator

import hf_fastdecode as fd
from hf_fastdecode.hf import modeling_api

from ..forward.helpers import DETAILS, assert_fast, compare, fresh, inputs_for, run_stock, steps
from ..helpers import DEVICE
from ..models import FAMILIES, prompts, run

pytestmark = pytest.mark.every_transformers

CALL = steps(6) | DETAILS


def add_trl_s_head(model):
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    return model


def assert_in_bfloat16(model, expected):
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids) + 3], "output_logits": True}
    ours, stock = (torch.stack(each(model, **prompts(), **CALL, **forced).logits) for each in (run, run_stock))
    assert_fast(model)
    assert torch.equal(ours, ours.bfloat16().float()) == torch.equal(stock, stock.bfloat16().float()) == expected
    assert (ours - stock).norm() < (0.15 if expected else 1e-3) * stock.norm()


@pytest.mark.parametrize(("name", "with_head"), [("llama", False), ("bart", False), ("qwen3", True)])
def test_a_model_that_accelerate_has_prepared_keeps_its_autocast(name, with_head, captures):
    model = fd.patch(add_trl_s_head(fresh(name)) if with_head else fresh(name))
    assert_in_bfloat16(model, False)
    accelerator = Accelerator(mixed_precision="bf16")
    assert_in_bfloat16(accelerator.prepare(model), True)
    assert_in_bfloat16(accelerator.unwrap_model(model), True)
    assert_in_bfloat16(accelerator.unwrap_model(model, keep_fp32_wrapper=False), False)
    assert len(captures) == 2 * (1 if name == "bart" else 2)  # a step for each, and a decoder's prefill


def test_a_wrapper_that_switches_autocast_off():
    model = fd.patch(fresh("llama"))
    model.forward = torch.autocast(DEVICE.type, enabled=False)(model.forward)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_in_bfloat16(model, False)


def test_other_code_inside_a_known_wrapper_causes_a_fallback():
    model = fresh("llama")
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    compare(Accelerator(mixed_precision="bf16").prepare(model), f"`{__name__}.<lambda>`", **prompts(), **CALL)


def test_a_copy_whose_wrapper_still_calls_the_original_causes_a_fallback():
    model = copy.deepcopy(add_trl_s_head(fresh("llama")))
    model.lm_head.weight.data *= -1
    compare(model, "belongs to another object", **prompts(), **CALL)


@pytest.mark.parametrize("name", FAMILIES)
def test_gradient_checkpointing_in_training_mode(name):
    model = fresh(name)
    model.gradient_checkpointing_enable()
    for module in model.modules():
        module.training = hasattr(module, "gradient_checkpointing") and not hasattr(module, "layerdrop")
        if hasattr(module, "dropout") and isinstance(module.dropout, float):
            module.dropout = 0.0
    if name != "gpt2" and not modeling_api.checkpoints_without_gradients():
        compare(model, **inputs_for(model), **steps(4))
    else:
        assert "gradient checkpointing" in fd.explain(model, **inputs_for(model), **steps(4)).reasons[0]


def test_neftune_s_hook_is_idle_outside_training():
    model = fresh("llama")
    hf.integrations.activate_neftune(model, 5.0)
    compare(model, **prompts(), **CALL)
    compare(model.train(), None, "`model.embed_tokens`", **prompts(), **CALL)


def test_the_hooks_of_trl_s_activation_offloading_are_idle(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *args, **kwargs: torch.device("cuda"))
    model = fresh("llama")
    pytest.importorskip("trl.models.activation_offloading").get_act_offloading_ctx_manager(model, use_streams=False)
    assert model.lm_head._forward_hooks
    compare(model, **prompts(), **CALL)


@pytest.fixture
def with_hub_kernels(hub_kernels, tmp_path):
    if not hub_kernels:
        pytest.skip("this release takes no Hub kernels by default")
    fresh("qwen3").save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)
    used = hub_kernels.get_kernelized_layers(model)
    assert "model.norm" in used.layers and "model.layers.0.mlp.act_fn" in used.layers and used.funcs
    return model


def test_hub_kernels_cause_no_fallback(with_hub_kernels, captures):
    compare(with_hub_kernels, **prompts(), **CALL)
    compare(with_hub_kernels.train().eval(), **prompts(), **CALL)
    assert len(captures) == 2  # a prefill and a step


@pytest.mark.parametrize("where", ["layer", "function"])
def test_a_forward_that_replaces_a_hub_kernel_s_causes_a_fallback(with_hub_kernels, where):
    compare(model := with_hub_kernels, **prompts(), **CALL)
    module = model.model.norm
    if where == "function":
        (module,) = vars(model.model.layers[0].self_attn)[modeling_api.KERNEL_FUNCTIONS].values()
    kernel = module.forward

    @functools.wraps(kernel)
    def steered(self, first, *args):
        return kernel(first + 1, *args)

    module.forward = types.MethodType(steered, module)
    compare(model, f"replaced with `{__name__}.steered`", **prompts(), **CALL)
