"""After a call, stock's compressed-tensors model is expanded and ours is not. Programs get the same from both."""

import copy
import gc
import weakref

import accelerate
import pytest
import safetensors.torch
import torch

import hf_fastdecode as fd

from ..forward.helpers import DETAILS, assert_alike, assert_fast, steps, with_lora
from ..helpers import DEVICE, assert_same_bits, randn
from ..models import prompts, run
from .checkpoints import SCHEMES, compressed, expanded, is_packed, load

pytestmark = pytest.mark.every_transformers
CALL = steps(3) | DETAILS
GATE = "model.layers.0.mlp.gate_proj.weight"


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
    IN_FP8[write](layer_of(model), layer_of(load(compressed("fp8 weights"))).weight.data)
    assert_same_call(model, stock)
    assert is_packed(model)


@pytest.mark.parametrize("write", IN_FP8)
def test_a_weight_that_is_written_back_from_a_state_dict_changes_nothing(write):
    stock, model = after_a_call("fp8 weights")
    IN_FP8[write](layer_of(model), layer_of(model).state_dict()["weight"].clone())
    assert_same_call(model, stock)


BACKUPS = {
    "as it is": lambda state: state,
    "cloned": lambda state: {name: each.detach().clone() for name, each in state.items()},
    "on the CPU": lambda state: {name: each.to("cpu", copy=True) for name, each in state.items()},
    "a deep copy": copy.deepcopy,
}
RESTORES = {
    "copy_": lambda weight, saved: weight.copy_(saved),
    "data.copy_": lambda weight, saved: weight.data.copy_(saved.data),
    "cast": lambda weight, saved: setattr(weight, "data", saved.to(DEVICE).float()),
    "averaged": lambda weight, saved: weight.mul_(0.5).add_(saved.to(DEVICE), alpha=0.5),
    "in halves": lambda weight, saved: [x.copy_(y) for x, y in zip(weight.chunk(2), saved.chunk(2), strict=True)],
    "a row": lambda weight, saved: weight[1].copy_(saved.T[:, 1].clone()),
}


@pytest.mark.parametrize("restore", RESTORES)
@pytest.mark.parametrize("backup", BACKUPS)
@pytest.mark.parametrize("forward_first", [False, True])
def test_a_weight_from_a_state_dict_is_written_as_its_values(forward_first, backup, restore):
    models = after_a_call("fp8 weights")
    states = [BACKUPS[backup](each.state_dict()) for each in models]
    assert is_packed(models[1])
    for model, state in zip(models, states, strict=True):
        if forward_first:
            model(**prompts())
        RESTORES[restore](model.model.layers[0].mlp.up_proj.weight, state[GATE])
    assert_same_weights(*models)


@pytest.mark.parametrize("scheme", [each for each in SCHEMES if each.startswith("fp8")])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_state_dict_loads_into_a_model_that_was_never_patched(scheme, is_expanded):
    stock, model = after_a_call(scheme)
    other = load(compressed(scheme))
    if is_expanded:
        other(**prompts())
    layer_of(other).weight.data = torch.zeros_like(layer_of(other).weight)
    other.load_state_dict(model.state_dict())
    assert_same_bits(other(**prompts()).logits, stock(**prompts()).logits)
    assert is_packed(model) != is_expanded


def test_a_state_dict_is_assigned_to_a_packed_model_as_codes():
    stock, model = after_a_call("fp8 weights")
    (other := load(compressed("fp8 weights"))).load_state_dict(model.state_dict(), assign=True)
    assert {type(each) for each in other.parameters()} == {torch.nn.Parameter} and is_packed(other)
    assert_same_bits(other(**prompts()).logits, stock(**prompts()).logits)


@pytest.mark.parametrize("backup", BACKUPS)
def test_a_pickled_state_dict_is_stock_s(tmp_path, backup):
    stock, model = after_a_call("fp8 weights")
    torch.save(BACKUPS[backup](model.state_dict()), tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt", map_location=DEVICE, weights_only=True)
    torch.testing.assert_close(dict(loaded), dict(stock.state_dict()))


WRITERS = {
    "save_file": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
    "save_file of a copy": lambda model, path: safetensors.torch.save_file(copy.deepcopy(model.state_dict()), path),
    "save": lambda model, path: path.write_bytes(safetensors.torch.save(model.state_dict())),
    "save_model": lambda model, path: safetensors.torch.save_model(model, str(path)),
    "accelerate": lambda model, path: accelerate.Accelerator().save_model(model, path.parent),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_safetensors_file_loads_into_an_expanded_model_that_was_never_patched(tmp_path, writer):
    stock, model = after_a_call("fp8 weights")
    WRITERS[writer](model, path := tmp_path / "model.safetensors")
    (other := load(compressed("fp8 weights")))(**prompts())
    layer_of(other).weight.data.zero_()
    other.load_state_dict(safetensors.torch.load_file(path))
    assert_same_bits(other(**prompts()).logits, stock(**prompts()).logits)
    assert_same_call(model, stock)


USES = {
    "as bytes": lambda weight: weight.view(torch.uint8),
    "scaled": lambda weight: weight.mul_(0.5),
    "overwritten": lambda weight: weight.copy_(randn(*weight.shape)),
    "a row is set": lambda weight: weight.__setitem__(2, 0.25),
    "a slice is zeroed": lambda weight: weight[:, :3].zero_(),
    "compared": lambda weight: weight > 0.01,
    "read": lambda weight: weight[0, 0].item(),
    "joined": lambda weight: torch.cat([weight, weight.clone()]).float(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("backup", ["as it is", "cloned"])
@pytest.mark.parametrize("forward_first", [False, True])
def test_a_weight_in_a_state_dict_is_read_and_written_as_stock_s(forward_first, backup, use):
    models, results = after_a_call("fp8 weights"), []
    for model in models:
        state = BACKUPS[backup](model.state_dict())
        if forward_first:
            model(**prompts())
        results.append((USES[use](state[GATE]), state[GATE].float()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert_same_call(*reversed(models))


@pytest.mark.parametrize(
    "part", [lambda x: x[3].clone(), lambda x: torch.cat([x.T, x.T])[1], lambda x: x.T.contiguous()]
)
def test_a_copy_of_a_part_of_a_weight_outlasts_an_edit(part):
    models = after_a_call("fp8 weights")
    copies = [part(each.state_dict()[GATE]) for each in models]
    assert is_packed(models[1])
    for each in models:
        each.get_parameter(GATE).zero_()
    assert_same_bits(*(each.float() for each in copies))


def test_a_state_dict_that_was_copied_in_inference_mode():
    stock, model = after_a_call("fp8 weights")
    with torch.inference_mode():
        states = model.state_dict(), BACKUPS["cloned"](model.state_dict())
    for each in states:
        assert_same_bits(each[GATE].float(), stock.state_dict()[GATE])


@pytest.mark.parametrize("backup", BACKUPS)
@pytest.mark.parametrize("between", ["nothing", "a forward", "a read"])
def test_a_state_dict_is_saved_in_the_form_that_the_model_now_has(tmp_path, backup, between):
    stock, model = after_a_call("fp8 weights")
    state = BACKUPS[backup](model.state_dict())
    if between == "a forward":
        model(**prompts())
    if between == "a read":
        state[GATE].float()
    model.save_pretrained(tmp_path, state_dict=state)
    assert is_packed(model) == (between == "nothing")
    assert_same_bits(load(tmp_path)(**prompts()).logits, stock(**prompts()).logits)


def test_a_copy_of_a_state_dict_outlives_its_model():
    stock, model = after_a_call("fp8 weights")
    state, layer = BACKUPS["cloned"](model.state_dict()), weakref.ref(model.model.layers[0].mlp.gate_proj)
    del model
    gc.collect()
    assert layer() is None
    assert_same_bits(state[GATE].float(), stock.state_dict()[GATE])


def test_an_adapter_is_saved_and_loaded_without_expanding_the_model(tmp_path):
    pytest.importorskip("peft")
    model = with_lora(after_a_call("fp8 weights")[1])
    model.save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "other")
    assert is_packed(model)


def test_a_copy_of_a_state_dict_keeps_its_own_scales():
    stock, model = after_a_call("fp8 weights")
    alias = layer_of(model).state_dict()["weight"]
    copied = alias.clone()
    layer_of(model).weight_scale.mul_(2)
    assert_same_bits(copied.float(), layer_of(stock).weight.data)
    assert_same_bits(alias.float(), 2 * layer_of(stock).weight.data)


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
