"""Compares the default forward with stock. It must have been replayed, so tests need the `graphs` fixture."""

import functools
import types

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode import registry
from hf_fastdecode.hf import cache_api, loops

from ..helpers import randint, randn, random_state
from ..models import VOCAB, build, prompts, run

NEEDS_5_17 = pytest.mark.skipif(bool(loops.too_old_to_replay()), reason="needs transformers 5.17")
CACHE = cache_api.cache_field()
DETAILS = {"return_dict_in_generate": True, "output_scores": True}
LLAMA_S_LAYER = ["normalise", "project", "attend", "project", "normalise", "project_gated", "project"]
MODES = {
    "greedy": {},
    "samples": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
}


def fresh(name, layers=2, **changes):
    """With no weight left at a neutral value."""
    model = build(name, layers, **changes)
    with torch.no_grad():
        for seed, parameter in enumerate(each for each in model.parameters() if each.ndim == 1):
            parameter += randn(len(parameter), scale=0.1, seed=seed)
    return model


small = functools.cache(fresh)


def inputs_for(model, rows=2, length=5):
    if model.config.model_type == "whisper":
        return {"input_features": randn(rows, 8, 20)}
    return prompts(rows, length)


def steps(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


def tensors_of(cache):
    parts = [cache]
    if isinstance(cache, hf.EncoderDecoderCache):
        parts = [cache.self_attention_cache, cache.cross_attention_cache]
    parts = [[layer for layer in part.layers if cache_api.holds_keys(layer)] for part in parts]
    return [[[layer.get_seq_length(), layer.keys, layer.values] for layer in part] for part in parts]


def states_of(cache):
    """All that the recurrent layers hold, keys and values aside."""
    return {
        (index, name, key): torch.as_tensor(each)
        for index, layer in enumerate(getattr(cache, "layers", ()))
        for name, value in (vars(layer).items() if cache_api.is_recurrent(layer) else ())
        for key, each in (value.items() if isinstance(value, dict) else [(0, value)])
        if isinstance(each, int | torch.Tensor) and name not in ("keys", "values", "_sliding_window_tensor")
    }


def without_padding(ours, theirs, most):
    """Stock's keys or values, with zeros where a row of ours starts with them, and so hides at `most` so many."""
    is_padding = (ours == 0).all(3, keepdim=True).cumprod(2).bool()
    assert (is_padding & (theirs != 0)).sum(2).max() <= most
    return theirs.masked_fill(is_padding, 0)


def assert_alike(actual, expected, padding=2):
    """Ids must be equal. Floats come from another order of operations."""
    assert type(actual) is type(expected)
    if isinstance(expected, hf.Cache):
        assert_alike(*map(states_of, (actual, expected)))
        actual, expected = tensors_of(actual), tensors_of(expected)
        for ours, theirs in zip(actual[0], expected[0], strict=True):
            if ours[1] is not None and ours[1].shape == theirs[1].shape:
                theirs[1:] = (without_padding(*pair, padding) for pair in zip(ours[1:], theirs[1:], strict=True))
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in expected:
            assert_alike(actual[name], expected[name], padding)
    elif isinstance(expected, torch.Tensor) and not expected.is_floating_point():
        assert actual.tolist() == expected.tolist()
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-3)


def assert_fast(model):
    used = fd.last_run(model)
    assert (used.loop, used.shared_cache, used.cuda_graph) == ("fused", True, True), used
    assert not any("eagerly" in reason or "own forward" in reason for reason in used.reasons), used


def assert_eager(model, because):
    used = fd.last_run(model)
    assert (used.loop, used.shared_cache, used.cuda_graph) == ("fused", False, False), used
    assert any("eagerly" in reason and because in reason for reason in used.reasons), used


def assert_stepwise(model, because):
    used = fd.last_run(model)
    assert (used.loop, used.cuda_graph) == ("fused", True) and "eagerly" not in str(used), used
    assert any("was replayed" in reason and because in reason for reason in used.reasons), used


def run_stock(model, **kwargs):
    """Leaves the model patched, with its graphs."""
    options, registry.options_of = registry.options_of, lambda model: None
    try:
        return run(model, **kwargs)
    finally:
        registry.options_of = options


def compare(model, eager_because=None, stepwise_because=None, **kwargs):
    """The patched call goes first, so that it meets the model as the test has left it."""
    fd.patch(model, strict=True)
    actual, state = run(model, **kwargs), random_state()
    mask = kwargs.get("attention_mask")
    assert_alike(actual, run_stock(model, **kwargs), 0 if mask is None else int((mask == 0).sum(-1).max()))
    assert torch.equal(random_state(), state)
    if stepwise_because is not None:
        assert_stepwise(model, stepwise_because)
    elif eager_because is None:
        assert_fast(model)
    elif eager_because:
        assert_eager(model, eager_because)
    return actual


def with_lora(model, **settings):
    import peft

    targets = ["c_attn"] if model.config.model_type == "gpt2" else "all-linear"
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": targets} | settings)
    return peft.get_peft_model(model, config).eval()


def plant(monkeypatch, owner, name, function):
    """Makes a function pass for transformers' own, as a fault in a model's file would."""
    namespace = function.__globals__ | {"__name__": "transformers.models.planted"}
    planted = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    monkeypatch.setattr(owner, name, planted)


def logits_along_a_path(generate, model, inputs, count):
    """Of the decode steps, on the same tokens whatever the logits are."""
    path = randint(VOCAB, 200, low=3).tolist()
    settings = steps(count) | {"prefix_allowed_tokens_fn": lambda row, ids: [path[len(ids)]]}
    return torch.stack(generate(model, **inputs, **settings, **DETAILS, output_logits=True).logits)[1:]
