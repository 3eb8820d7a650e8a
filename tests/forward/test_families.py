"""Models of the commonest families give stock's results on the shared cache, from a graph."""

import gc

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import hf_fastdecode as fd
from hf_fastdecode.cache.kv_cache import PAGE

from ..helpers import randint
from ..models import FAMILIES, VOCAB, WINDOW, prompts, run
from .helpers import DETAILS, MODES, assert_fast, compare, fresh, inputs_for, run_stock, small, steps, with_lora

pytestmark = pytest.mark.every_transformers


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FAMILIES)
def test_results_are_stock_s_past_a_page_and_a_window(name, mode):
    model = small(name)
    settings = {"temperature": 1.0} if (name, mode) == ("whisper", "samples") else {}
    compare(model, **inputs_for(model, rows=3), **steps(PAGE + 6), **MODES[mode], **settings, **DETAILS)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_kernels_serve_every_family(kernels, launches, name):
    model = small(name)
    compare(model, **inputs_for(model, rows=1, length=WINDOW + 1), **steps(3), **DETAILS)
    assert {"attend", "project"} <= set(launches) and ("store_tokens" in launches) != model.config.is_encoder_decoder
    is_gated = name not in ("gpt2", "neox", "bart", "marian", "whisper", "t5")
    gated = set() if not is_gated else {"gate"} if name == "phi3" else {"gate", "project_gated"}
    assert "normalise" in launches and {"gate", "project_gated"} & set(launches) == gated


@pytest.mark.parametrize("name", FAMILIES)
def test_with_lora(name):
    model = with_lora(fresh(name))
    compare(model, **inputs_for(model), **steps(WINDOW + 2), num_beams=2, **DETAILS)
    compare(model, **inputs_for(model, rows=1), **steps(3), **DETAILS)


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head", "norm"]}],
    ids=["dora", "embeddings"],
)
def test_with_other_kinds_of_lora(settings):
    compare(with_lora(fresh("llama"), task_type="CAUSAL_LM", **settings), **prompts(), **steps(5), **DETAILS)


@given(
    name=st.sampled_from(["llama", "gemma3", "bart"]),
    mode=st.sampled_from(list(MODES)),
    rows=st.integers(1, 9),
    length=st.integers(3, 40),
    count=st.integers(2, 40),
    ends=st.integers(1, 20),
)
def test_results_are_stock_s_wherever_a_call_ends(name, mode, rows, length, count, ends):
    limits = {"min_new_tokens": 2, "max_new_tokens": count, "eos_token_id": list(range(2, 2 + ends))}
    compare(small(name), **prompts(rows, length), **limits, **MODES[mode], **DETAILS, output_logits=True)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
def test_masks_with_holes_and_positions_of_one_s_own(name):
    inputs = prompts(3, 12)
    inputs["attention_mask"][0, 6:8] = inputs["attention_mask"][2, -2:] = 0
    compare(small(name), **inputs, **steps(10), **DETAILS)
    compare(small(name), **inputs, position_ids=randint(50, 3, 12), **steps(10), num_beams=2, **DETAILS)


@pytest.mark.parametrize("name", ["bart", "t5", "whisper"])
def test_a_padded_prompt_for_the_decoder(name):
    model, decoder = small(name), {f"decoder_{key}": value for key, value in prompts(2, 4).items()}
    for prompt in ({}, decoder):  # the second call may replay the graph of the first
        compare(model, **inputs_for(model), **prompt, **steps(5), num_beams=2, **DETAILS)


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_inputs_embeds(name):
    model, inputs = small(name), prompts()
    embeds = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    compare(model, inputs_embeds=embeds, **inputs, **steps(5), num_beams=2, **DETAILS)


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("llama", {"hidden_act": "relu", "attention_bias": True}, {}),
        ("llama", {}, {"prefill_chunk_size": 2}),
        ("llama", {}, {"num_beams": 2, "do_sample": True}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}),
        ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 6}, {}),
        ("t5", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}, {}),
        ("whisper", {"decoder_layers": 1}, {}),
    ],
    ids=str,
)
def test_less_common_configs(name, changes, settings):
    model = fresh(name, **changes)
    compare(model, **inputs_for(model), **steps(8), **settings, **DETAILS)


def test_a_window_that_only_the_cache_heeds():
    compare(model := fresh("llama", sliding_window=4), "", **prompts(), **steps(8), **DETAILS)
    assert fd.last_run(model).cuda_graph and "another window" in fd.last_run(model).reasons[0]


@pytest.mark.skipif(not hf.Gemma2ForCausalLM._supports_sdpa, reason="this release refuses it")
def test_scores_are_not_capped_where_stock_s_sdpa_does_not_cap_them():
    compare(fresh("gemma2", attn_implementation="sdpa"), **prompts(), **steps(5), **DETAILS)


def test_gemma_3_takes_the_token_types_of_its_processor():
    inputs = prompts()
    compare(small("gemma3 with vision"), **inputs, token_type_ids=inputs["input_ids"] * 0, **steps(5), **DETAILS)


@pytest.mark.parametrize(("name", "tokens"), [("llama", 7 + 5), ("bart", 2)])
def test_each_prompt_is_prefilled_once(name, tokens):
    compare(model := small(name), **prompts(2, 7), num_beams=4)
    assert fd.last_run(model).prefill_tokens == tokens


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["qwen3", "gemma3", "t5", "whisper"])
def test_half_precision_is_as_near_to_float32_as_stock_is(name, dtype):
    model, path = fresh(name).to(dtype).float(), randint(VOCAB, 30, low=3).tolist()
    settings = steps(20) | {"prefix_allowed_tokens_fn": lambda row, ids: [path[len(ids)]]}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    inputs = inputs_for(model, rows=4)
    exact = torch.stack(run(model, **inputs, **settings).logits)
    inputs = {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}
    fd.patch(model.to(dtype))
    ours, stock = (torch.stack(each(model, **inputs, **settings).logits) for each in (run, run_stock))
    assert_fast(model)
    assert (ours - exact).norm() < 2 * (stock - exact).norm()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_copies_of_modules_run_no_finaliser():
    """That of PEFT's OSF adapter takes off the hooks which keep its training in a subspace."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(fresh("llama"), peft.OSFConfig(target_modules=["q_proj"], effective_rank=4)).eval()
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    hooks = list(layer.hook_handles)
    compare(model, **prompts(), **steps(3), **DETAILS)
    gc.collect()
    assert layer.hook_handles == hooks != []
