"""After a call, stock's compressed-tensors model is expanded and ours is not. Programs get the same from both."""

import copy

import pytest
import torch

import hf_fastdecode as fd

from ..forward.helpers import DETAILS, assert_alike, assert_fast, steps, with_lora
from ..helpers import DEVICE, assert_same_bits, randn
from ..models import prompts, run
from .checkpoints import SCHEMES, compressed, expanded, is_packed, load

pytestmark = pytest.mark.every_transformers
CALL = steps(3) | DETAILS


def after_a_call(scheme):
    """Stock's, and ours."""
    models = load(compressed(scheme)), fd.patch(load(compressed(scheme)))
    for each in models:
        run(each, **prompts(), **steps(2))
    assert is_packed(models[1])
    return models


def layer_of(model):
    return model.model.layers[0].mlp.down_proj


def values_for(layer):
    return randn(layer.out_features, layer.in_features, scale=0.3)


def assert_same_weights(model, stock):
    torch.testing.assert_close(dict(model.state_dict()), dict(stock.state_dict()))


def assert_same_call(model, stock):
    assert_alike(run(model, **prompts(), **CALL), run(stock, **prompts(), **CALL))
    assert_fast(model)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_state_dict_from_before_the_expansion_loads_after_it(scheme):
    stock, model = after_a_call(scheme)
    saved = {name: each.clone() for name, each in model.state_dict().items()}
    assert is_packed(model)
    model(**prompts())
    layer_of(model).weight.data.zero_()
    model.load_state_dict(saved)
    assert_same_weights(model, stock)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("scheme", ["w4a16", "fp8 weights"])
def test_an_expanded_state_dict_loads_into_a_packed_model(scheme, assign):
    stock, model = after_a_call(scheme)
    layer_of(stock).weight.data.mul_(1.5)
    model.load_state_dict(stock.state_dict(), assign=assign)
    assert_same_call(model, stock)


def assign(layer):
    layer.weight = torch.nn.Parameter(values_for(layer))


def assign_data(layer):
    layer.weight.data = values_for(layer)


EDITS = {
    "a new parameter in W4A16": ("w4a16", assign),
    "a new parameter": ("fp8 weights", assign),
    "new data": ("fp8 weights", assign_data),
    "a copy into its data": ("fp8 weights", lambda layer: layer.weight.data.copy_(values_for(layer))),
    "a copy into it": ("fp8 weights", lambda layer: layer.weight.copy_(values_for(layer))),
    "a copy into a detached view": ("fp8 weights", lambda layer: layer.weight.detach().copy_(values_for(layer))),
    "arithmetic": ("fp8 weights", lambda layer: layer.weight.sub_(layer.weight.mean(0))),
}


@pytest.mark.parametrize("forward_first", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_weight_takes_effect(edit, forward_first):
    stock, model = after_a_call(EDITS[edit][0])
    for each in (stock, model):
        EDITS[edit][1](layer_of(each))
        if forward_first:
            each(**prompts())
    assert_same_call(model, stock)
    assert_same_weights(model, stock)


IN_FP8 = {
    "copy_": lambda layer, values: layer.weight.copy_(values),
    "data": lambda layer, values: setattr(layer.weight, "data", values),
    "a new parameter": lambda layer, values: setattr(layer, "weight", torch.nn.Parameter(values)),
    "load_state_dict": lambda layer, values: layer.load_state_dict({"weight": values}, strict=False),
}


@pytest.mark.parametrize("write", IN_FP8)
def test_values_that_are_cast_to_the_weight_s_dtype_are_not_taken_for_codes(write):
    stock, model = after_a_call("fp8 weights")
    values = values_for(layer_of(stock)).to(torch.float8_e4m3fn).float()
    for layer in map(layer_of, (stock, model)):
        IN_FP8[write](layer, values.to(layer.weight.dtype))
    assert_same_call(model, stock)


@pytest.mark.parametrize("write", IN_FP8)
def test_codes_that_are_written_back_stay_codes(write):
    stock, model = after_a_call("fp8 weights")
    IN_FP8[write](layer_of(model), layer_of(model).state_dict()["weight"].clone())
    assert_same_call(model, stock)
    assert is_packed(model)


def test_a_copy_from_another_layer_is_of_its_values():
    stock, model = after_a_call("fp8 weights")
    for mlp in (each.model.layers[0].mlp for each in (stock, model)):
        mlp.up_proj.weight.copy_(mlp.gate_proj.weight)
    assert_same_weights(model, stock)


def test_an_optimiser_that_is_made_before_the_expansion_trains_every_weight():
    models = after_a_call("fp8 weights")
    for each in models:
        optimiser = torch.optim.SGD(each.requires_grad_(True).parameters(), 0.1)
        each(**prompts()).logits.mean().backward()
        optimiser.step()
    assert_same_weights(*models)
    assert not torch.equal(layer_of(models[1]).weight, layer_of(expanded(compressed("fp8 weights"))).weight)


def test_the_same_parameters_need_gradients():
    stock, model = after_a_call("fp8 weights")
    model(**prompts())
    flags = [{name: x.requires_grad for name, x in each.named_parameters()} for each in (model, stock)]
    assert flags[0] == flags[1]


def test_what_needs_no_values_leaves_it_packed():
    stock, model = after_a_call("fp8 weights")
    assert model.get_memory_footprint() < stock.get_memory_footprint()
    model.load_state_dict(model.state_dict())
    other = copy.deepcopy(model.to(DEVICE).train().eval())
    assert is_packed(model) and is_packed(other)
    assert_same_call(model, stock)
    assert_same_bits(layer_of(other).weight.float(), layer_of(stock).weight.data)
    assert is_packed(model)


@pytest.mark.parametrize("scheme", ["w4a16", "fp8 weights"])
def test_a_copy_of_a_part_expands_itself(scheme):
    stock, model = after_a_call(scheme)
    assert_same_bits(copy.deepcopy(model.model)(**prompts())[0], stock.model(**prompts())[0])
    assert is_packed(model)


@pytest.mark.parametrize("call_first", [False, True])
def test_a_layer_that_is_replaced_with_its_copy(call_first):
    stock, model = after_a_call("fp8 weights")
    layers = model.model.layers
    original, layers[0] = layers[0], copy.deepcopy(layers[0])
    if call_first:
        assert_same_call(model, stock)
        assert is_packed(model)
    assert_same_bits(model(**prompts()).logits, stock(**prompts()).logits)
    assert_same_bits(original.mlp.down_proj.weight.data, layer_of(stock).weight.data)


def test_a_model_that_was_loaded_in_inference_mode():
    with torch.inference_mode():
        stock, model = after_a_call("fp8 weights")
        assert_same_bits(layer_of(model).weight * 2, layer_of(stock).weight * 2)
        assert_same_call(model, stock)


@pytest.mark.slow
def test_a_compiled_forward_expands_it():
    stock, model = after_a_call("fp8 weights")
    assert_same_bits(torch.compile(model, backend="eager")(**prompts()).logits, stock(**prompts()).logits)


def test_an_adapter_merges_into_the_expanded_weights():
    pytest.importorskip("peft")
    stock, model = (with_lora(each) for each in after_a_call("fp8 weights"))
    stock.load_state_dict({name: each for name, each in model.state_dict().items() if "lora" in name}, strict=False)
    assert_same_weights(model.merge_and_unload(), stock.merge_and_unload())


def test_an_expanded_model_is_still_replayed_after_training_mode():
    stock, model = after_a_call("w4a16")
    model(**prompts())
    assert_same_call(model.train().eval(), stock)
