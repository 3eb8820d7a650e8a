"""What a call returns is the caller's, and its cache is an ordinary one."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..models import prompts, run
from .helpers import CACHE, DETAILS, MODES, assert_alike, assert_fast, compare, run_stock, small, steps

CALL = steps(12) | DETAILS | {"output_logits": True}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["gemma3", "bart"])
def test_a_later_call_overwrites_nothing(name, mode):
    model = fd.patch(small(name))
    first = run(model, **prompts(), **CALL, **MODES[mode])
    run(model, 1, **prompts(2, 9), **CALL, **MODES[mode])
    assert_fast(model)
    assert_alike(first, run_stock(model, **prompts(), **CALL, **MODES[mode]))


def test_a_returned_cache_is_compact_until_it_is_used():
    model = fd.patch(small("gemma3"))
    cache = run(model, **prompts(), **CALL, num_beams=4)[CACHE]
    assert cache.get_seq_length() == 16
    assert not any(
        isinstance(each, torch.Tensor) and each.ndim for layer in cache.layers for each in vars(layer).values()
    )
    assert cache.layers[1].keys.shape == (8, 2, 16, 16)
    assert type(cache.layers[1]) is hf.DynamicLayer and "keys" not in vars(cache.layers[0])


USES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "crop": lambda cache: cache.crop(-3) or cache,
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([5, 0, 0, 1, 2, 3])) or cache,
    "select": lambda cache: cache.batch_select_indices([4, 1]) or cache,
    "iterate": lambda cache: type(cache)(list(cache)),
    "reset": lambda cache: cache.reset() or cache,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_a_returned_cache_does_what_stock_s_does(name, use):
    model = fd.patch(small(name))
    ours, stock = (USES[use](call(model, **prompts(), **CALL, num_beams=3)[CACHE]) for call in (run, run_stock))
    assert_fast(model)
    assert_alike(ours, stock)
    assert b"hf_fastdecode" not in pickle.dumps(ours)


@pytest.mark.parametrize("then", [run, run_stock])
@pytest.mark.parametrize("name", ["llama", "gemma3", "t5"])
def test_a_returned_cache_continues(name, then):
    model, inputs = fd.patch(small(name)), prompts()

    def in_two_calls(first, second):
        output = first(model, **inputs, **CALL)
        if model.config.is_encoder_decoder:
            more = inputs | {"decoder_input_ids": output.sequences}
            more["decoder_attention_mask"] = torch.ones_like(output.sequences)
        else:
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
            more = {"input_ids": output.sequences, "attention_mask": mask}
        return second(model, **more, **CALL, **{CACHE: output[CACHE]})

    assert_alike(in_two_calls(run, then), in_two_calls(run_stock, run_stock))
    assert_fast(model)


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_passed_cache_is_filled_in_place(name, mode, filled):
    model, inputs, caches = fd.patch(small(name)), prompts(2, 12), []
    for call in (run, run_stock):
        caches.append(cache := hf.DynamicCache())
        if filled:
            model(**{key: value[:, :10] for key, value in inputs.items()}, **{CACHE: cache})
            cache.batch_repeat_interleave({"greedy": 1, "samples": 2, "beams": 3}[mode])
        assert call(model, **inputs, **CALL, **MODES[mode], **{CACHE: cache})[CACHE] is cache
    assert_fast(model)
    assert_alike(*caches)


def test_a_call_of_one_token_returns_every_row():
    model = small("bart")
    compare(model, "", **prompts(), **steps(1), **DETAILS, num_beams=3)
    assert fd.last_run(model).shared_cache and not fd.last_run(model).cuda_graph
    assert "ended with its first token" in fd.last_run(model).reasons[0]


def test_the_model_and_its_config_are_untouched():
    model, registered = small("llama"), list(hf.AttentionInterface())
    before = pickle.dumps(model.config), [sorted(vars(each)) for each in model.modules()]
    expected, seen = model(**prompts()).logits, []

    def call_the_model(input_ids, scores):
        seen.append(torch.equal(model(**prompts()).logits, expected))
        return scores

    compare(model, **prompts(), **steps(3), logits_processor=[call_the_model])
    assert seen == [True] * 6
    assert (pickle.dumps(model.config), [sorted(vars(each)) for each in model.modules()]) == before
    assert list(hf.AttentionInterface()) == registered


def test_a_patched_assistant_crops_and_continues_its_cache():
    model, assistant = small("llama"), small("qwen3")
    expected = run(model, **prompts(1), **steps(12), assistant_model=assistant)
    assert_alike(run(model, **prompts(1), **steps(12), assistant_model=fd.patch(assistant)), expected)
    assert fd.last_run(assistant).shared_cache
