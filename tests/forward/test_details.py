"""Hidden states and attention weights, from the replayed forward."""

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.cache.kv_cache import PAGE

from .. import architectures
from ..models import assert_as_stock, prompts, run, tiny
from .helpers import DETAILS, MODES, compare, fresh, inputs_for, small, steps

pytestmark = pytest.mark.every_transformers
BOTH = {"return_dict_in_generate": True, "output_hidden_states": True, "output_attentions": True}


def eager(name, **changes):
    return fresh(name, attn_implementation="eager", **changes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gemma2", "t5", "bart"])
def test_they_are_stock_s_past_a_page_and_a_window(name, mode):
    output = compare(model := eager(name), **inputs_for(model), **steps(PAGE + 2), **MODES[mode], **BOTH)
    weights = output.cross_attentions if model.config.is_encoder_decoder else output.attentions
    assert len(weights) == PAGE + 2 and len(weights[-1]) == 2


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "gemma4_text", "gemma3n_text", "opt", "qwen2_5_vl"])
def test_with_sinks_chunks_shared_keys_and_images(model_type):
    model, _, inputs = architectures.build(model_type)
    model.set_attn_implementation("eager")
    compare(model, **inputs, **steps(12), num_beams=2, **BOTH)


@pytest.mark.parametrize("name", ["qwen3", "whisper"])
def test_from_the_kernels(kernels, name, monkeypatch):
    model = eager(name)
    if name == "whisper":  # whose own `generate` regroups them
        monkeypatch.delattr(type(model).__mro__[1], "generate")
    compare(model, **inputs_for(model, rows=1), **steps(4), **BOTH)


def test_there_are_no_weights_where_stock_s_attention_gives_none():
    assert not any(compare(small("llama"), **prompts(), **steps(4), **BOTH).attentions)


def test_a_step_that_ran_ahead_of_the_end_leaves_none():
    model = eager("llama")
    end = int(run(model, **prompts(1), **steps(5))[0, -1])
    assert len(compare(model, **prompts(1), eos_token_id=end, max_new_tokens=20, **BOTH).hidden_states) <= 5


def test_rows_that_have_ended_run_on():
    call = prompts(4) | {"eos_token_id": list(range(2, 12)), "max_new_tokens": 20} | BOTH
    run(model := fd.patch(eager("llama")), **call, return_cache=False)
    assert any("hidden states or attentions" in each for each in fd.last_run(model).reasons)
    compare(model, **call)


def test_across_a_fallback_in_mid_call():
    model = eager("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=8)
    compare(model, "", **prompts(), **steps(8), **BOTH)
    assert fd.last_run(model).cuda_graph and "After 4 tokens" in fd.last_run(model).reasons[0]


def test_asking_for_them_leaves_the_plain_graphs_in_use(captures):
    for settings in ({}, BOTH, {}, BOTH):
        compare(small("bart"), **prompts(), **steps(3), **DETAILS | settings)
    assert len(captures) == 2


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_model_s_own_forward_gives_their_bits(name):
    output = assert_as_stock(tiny(name), **prompts(), num_beams=2, **BOTH)
    assert isinstance(output["decoder_" * (name == "t5") + "hidden_states"][-1][-1], torch.Tensor)
