"""MoE and MLA, in whole calls."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.ops.experts import reference

from ..architectures import build
from ..engine.helpers import ending_often, ragged
from ..helpers import ON_GPU
from ..models import prompts, run
from .helpers import DETAILS, MODES, compare, plant, steps, with_lora

pytestmark = pytest.mark.every_transformers


def model_of(model_type):
    return build(model_type)[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_ragged_prompts_with_a_shared_prefix_are_paged(model_type, mode):
    model = model_of(model_type)
    compare(model, **ragged([40, 35, 3], shared=33), **MODES[mode], **steps(4), **DETAILS)
    assert fd.last_run(model).prefill_tokens == 40 + 35 - 32 + 3


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_any_of_transformers_implementations_is_replayed(implementation):
    model = model_of("mixtral")
    model.set_experts_implementation(implementation)
    compare(model, **prompts(), **DETAILS)


def test_another_implementation_is_refused(monkeypatch):
    table, model = hf.integrations.moe.ALL_EXPERTS_FUNCTIONS, model_of("mixtral")
    own = table["batched_mm"]
    monkeypatch.setitem(table._global_mapping, "batched_mm", lambda *args: 2 * own(*args))
    model.set_experts_implementation("batched_mm")
    compare(model, "the experts' implementation is `tests.forward.test_moe_and_mla", **prompts(), **DETAILS)


def test_a_gate_that_the_kernel_lacks_runs_its_own_code(kernels, monkeypatch):
    def apply_gate(self, both):
        return both[..., ::2].clamp(max=99).relu() * both[..., 1::2]

    plant(monkeypatch, hf.models.gpt_oss.modeling_gpt_oss.GptOssExperts, "_apply_gate", apply_gate)
    compare(model_of("gpt_oss"), **prompts(1), **steps(3), **DETAILS)


@pytest.mark.skipif(ON_GPU, reason="it watches the reference")
def test_padding_and_ended_rows_read_no_experts(monkeypatch):
    routed, project = [], reference.project
    model, call = model_of("qwen3_moe"), prompts(11) | ending_often(16) | {"do_sample": True, "max_new_tokens": 12}
    monkeypatch.setattr(reference, "project", lambda *args: routed.append(int((args[1] >= 0).sum())) or project(*args))
    monkeypatch.setattr("hf_fastdecode.runner.graphs.can_capture", lambda device: False)
    compare(model, "", **call)  # after which there is no probe
    routed.clear()
    new = run(model, **call)[:, 5:]
    unfinished = (torch.isin(new, torch.tensor(call["eos_token_id"])).cumsum(1) == 0).sum(0).tolist()
    assert routed[4::4][: new.shape[1] - 1] == [2 * rows for rows in unfinished[:-1]]
    assert fd.last_run(model).decode_tokens > sum(unfinished)


def test_lora_on_the_experts():
    model = with_lora(model_of("qwen3_moe"), target_modules=[], target_parameters=["experts.down_proj"])
    compare(model, "", **prompts(), **DETAILS)


def test_lora_on_the_mla_expansion():
    compare(with_lora(model_of("deepseek_v3"), target_modules=["kv_b_proj"]), **prompts(), **DETAILS)


@pytest.mark.parametrize("mode", MODES)
def test_mla_latents_that_the_model_prefilled_are_imported_and_handed_back(mode):
    model, inputs = model_of("glm4_moe_lite"), prompts()
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs["input_ids"]).detach()
    compare(model, **inputs, **MODES[mode], **DETAILS)


def test_long_prompts_expand_mla_latents(monkeypatch):
    monkeypatch.setattr("hf_fastdecode.runner.route.LONGEST_MLA_PROMPT", 4)
    compare(model := model_of("deepseek_v3"), "", **prompts(), **DETAILS)
    assert fd.last_run(model).cuda_graph and "once it has expanded them" in str(fd.last_run(model))


def test_another_mla_expansion_is_refused(monkeypatch):
    attention = hf.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention
    own = attention.expand_kv
    plant(monkeypatch, attention, "expand_kv", lambda self, latents, keys: own(self, latents, 1.01 * keys))
    compare(model_of("deepseek_v3"), None, "`DeepseekV3Attention.expand_kv` computes something", **prompts(), **DETAILS)


def test_ended_rows_read_their_experts_where_their_logits_are_returned():
    call = prompts(6) | ending_often(16) | {"do_sample": True, "max_new_tokens": 8, "output_logits": True}
    output = compare(model_of("qwen3_moe"), **call, **DETAILS)
    assert (output.sequences[:, -3] == 0).any()
