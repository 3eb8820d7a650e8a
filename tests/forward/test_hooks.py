"""Hooks run as Python between the pieces of a replayed step. They see what they see in stock, and may do the same."""

import contextlib
import copy
import gc
import threading
import weakref

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune
from torch.utils._pytree import tree_map, tree_map_only

import hf_fastdecode as fd
from hf_fastdecode.model.proof import Prover
from hf_fastdecode.ops.checksum import Checksum
from hf_fastdecode.runner import cut_graph
from hf_fastdecode.runner.cut_graph import FEWEST_OPS

from .. import architectures
from ..helpers import DEVICE, randn, random_state
from ..models import VOCAB, prompts, run
from .helpers import CACHE, DETAILS, MODES, assert_alike, assert_fast, fresh, small, steps, with_lora

pytestmark = pytest.mark.every_transformers


def layers_of(model):
    return [each for each in model.get_decoder().modules() if type(each).__name__.endswith(("DecoderLayer", "Block"))]


def first(output):
    return output[0] if isinstance(output, tuple) else output


def described(values):
    """Copies of the tensors, and of a cache what a hook would ask it."""

    def one(value):
        if isinstance(value, hf.Cache):
            return type(value).__name__, value.get_seq_length(0), value.get_seq_length(1)
        return value.clone() if isinstance(value, torch.Tensor) else value

    return tree_map(one, values)


def assert_same_values(actual, expected):
    assert tree_map_only(torch.Tensor, lambda each: (each.shape, each.dtype), actual) == tree_map_only(
        torch.Tensor, lambda each: (each.shape, each.dtype), expected
    )
    leaves = [
        [each for each in torch.utils._pytree.tree_leaves(tree) if torch.is_tensor(each)] for tree in (actual, expected)
    ]
    torch.testing.assert_close(*leaves, rtol=1e-3, atol=2e-3)


def compare_with_hooks(model, register, stops_because=None, **call):
    """`register(model, seen)` hooks a copy of the model. What the hooks put into `seen` must be stock's."""
    results, call = [], prompts() | call
    for is_patched in (False, True):
        own, seen = copy.deepcopy(model), []
        with (
            fd.patched(own) if is_patched else contextlib.nullcontext(),
            register(own, seen) or contextlib.nullcontext(),
        ):
            results.append((run(own, **copy.deepcopy(call)), random_state(), seen))
    (expected, state, theirs), (actual, our_state, ours) = results
    assert_alike(actual, expected)
    assert torch.equal(state, our_state)
    assert_same_values(ours, theirs)
    used = fd.last_run(own)
    if stops_because is None:
        assert_fast(own)
        assert used.python_modules
    else:
        assert any("eagerly" in each and stops_because in each for each in used.reasons), used
    return used


def steer(module, args, output):
    moved = first(output) + randn(first(output).shape[-1], seed=1)
    return (moved, *output[1:]) if isinstance(output, tuple) else moved


def steering_and_recording(model, seen):
    layers_of(model)[0].register_forward_hook(steer)
    for each in layers_of(model):
        each.register_forward_hook(lambda module, args, output: seen.append(first(output)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "bart", "t5", "qwen3_5_text", "deepseek_v3"])
def test_steering_and_recording(name, mode):
    model = architectures.build(name)[0] if "_" in name else small(name)
    because = "values in stock" if name == "t5" else None
    compare_with_hooks(model, steering_and_recording, because, **MODES[mode], **steps(11), **DETAILS)


def test_on_the_kernels_the_rest_of_the_step_stays_fused(kernels, launches):
    compare_with_hooks(small("llama"), steering_and_recording, **steps(3))
    assert {"normalise", "attend"} <= set(launches)


def test_without_a_graph(monkeypatch):
    monkeypatch.setattr("hf_fastdecode.runner.graphs.can_capture", lambda device: False)
    model, seen = fresh("llama"), []
    steering_and_recording(model, seen)
    expected = run(model, **prompts())
    assert torch.equal(run(fd.patch(model), **prompts()), expected) and len(seen) == 24
    assert (used := fd.last_run(model)).python_modules and used.shared_cache and "eagerly" not in str(used)


def test_rows_that_have_ended_stay_and_no_step_runs_past_the_end():
    call = {"do_sample": True, "eos_token_id": list(range(3, VOCAB, 4)), "max_new_tokens": 40}
    compare_with_hooks(small("llama"), steering_and_recording, **prompts(4), **call)


def scale_in_place(module, args, output=None):
    (args[0] if output is None else first(output)).data.mul_(0.5)


ACTS = {
    "looks": lambda module, args, output=None: None,
    "scales in place": scale_in_place,
    "replaces": lambda module, args, output=None: (
        (args[0] * 0.5, *args[1:]) if output is None else steer(module, args, output)
    ),
    "adds noise": lambda module, args, output=None: (
        None
        if output is None
        else tree_map_only(torch.Tensor, lambda each: each + 0.1 * torch.randn(each.shape, device=each.device), output)
    ),
}
PARTS = ["", ".input_layernorm", ".self_attn.q_proj", ".self_attn.v_proj", ".self_attn.o_proj", ".mlp", ".mlp.act_fn"]
PLACES = ["lm_head", "model.norm", *(f"model.layers.{layer}{part}" for layer in (0, 1) for part in PARTS)]


@given(
    hooks=st.lists(
        st.tuples(st.sampled_from(PLACES), st.booleans(), st.sampled_from(sorted(ACTS))), min_size=1, max_size=4
    ),
    mode=st.sampled_from(["greedy", "samples"]),
    is_inference=st.booleans(),
)
def test_random_hooks(hooks, mode, is_inference):
    def register(model, seen):
        for place, is_before, act in hooks:
            module = model.get_submodule(place)
            add = module.register_forward_pre_hook if is_before else module.register_forward_hook
            add(lambda module, *values: seen.append(described(values)))
            add(ACTS[act])

    with torch.inference_mode(is_inference):
        compare_with_hooks(small("llama"), register, **MODES[mode], **steps(4))
    fd.unpatch()


@pytest.mark.parametrize("place", ["", "model", "model.layers.1", "model.layers.0.self_attn", "model.rotary_emb"])
def test_a_hook_with_keywords_sees_stock_s_masks_positions_and_cache_length(place):
    def register(model, seen):
        module = model.get_submodule(place)

        def note(module, args, kwargs, *output):
            seen.append(described((args, dict(sorted(kwargs.items())), output)))

        module.register_forward_pre_hook(note, with_kwargs=True)
        module.register_forward_hook(note, with_kwargs=True)

    compare_with_hooks(small("llama"), register, **steps(5))


@pytest.mark.parametrize("place", ["", "model", "model.layers.1"])
@pytest.mark.parametrize("removes_itself", [False, True])
def test_a_cache_that_a_hook_has_kept_is_complete_after_the_call(place, removes_itself):
    model, kept = fresh("llama"), []

    def keep(module, args, kwargs, output):
        kept.append(kwargs[CACHE])
        if removes_itself:
            handle.remove()

    caches = []
    for prepare in (lambda model: model, fd.patch):
        with (handle := model.get_submodule(place).register_forward_hook(keep, with_kwargs=True)):
            run(prepare(model), **prompts(), **steps(5))
        caches.append(kept[-1])
    assert fd.last_run(model).cuda_graph and fd.last_run(model).python_modules == (place,) * (not removes_itself)
    assert_alike(caches[1], caches[0])


def test_a_cache_that_no_hook_is_given_is_not_filled(monkeypatch):
    model = fresh("llama")
    layers_of(model)[0].register_forward_hook(lambda *_: None)
    expected = run(model, **prompts())
    monkeypatch.delattr("hf_fastdecode.cache.stock_caches.hand_back")
    assert_alike(run(fd.patch(model), **prompts()), expected)
    assert fd.last_run(model).python_modules == ("model.layers.0",)


def test_a_tensor_that_one_hook_keeps_and_another_changes():
    def register(model, seen):
        layer = layers_of(model)[1]
        layer.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
        layer.self_attn.q_proj.register_forward_hook(lambda *_: seen[-1].mul_(2).sum().item() and None)

    compare_with_hooks(small("llama"), register, **DETAILS)


def test_a_global_hook(monkeypatch):
    def register(model, seen):
        def hook(module, args, output):
            seen.append(type(module).__name__)
            return steer(module, args, output) if module is layers_of(model)[0] else None

        return register_module_forward_hook(hook)

    assert "" in compare_with_hooks(small("gpt2"), register, **DETAILS).python_modules
    monkeypatch.setattr(cut_graph, "FEWEST_OPS", FEWEST_OPS)
    compare_with_hooks(small("gpt2"), register, "too little to replay")
    compare_with_hooks(small("llama"), register, "")  # where the `kernels` package may have added modules


@pytest.mark.parametrize("is_recorded_first", [False, True])
def test_hidden_states_are_recorded_on_stock_s_side_of_a_hook(is_recorded_first):
    model, call = fresh("llama"), {"return_dict_in_generate": True, "output_hidden_states": True}
    if is_recorded_first:
        run(model, **prompts(), **call)
    compare_with_hooks(model, steering_and_recording, **call)


def test_a_hook_that_leaves_its_results_on_its_module_keeps_the_graph(captures):
    def keep(module, args, output):
        module.kept, module.calls = output, getattr(module, "calls", 0) + 1

    model = fresh("llama")
    (layer := layers_of(model)[0]).register_forward_hook(keep)
    expected, last = run(model, **prompts()), layer.kept
    for _ in range(2):
        assert torch.equal(run(fd.patch(model), **prompts()), expected)
        assert_fast(model)
    assert layer.calls == 18 and len(captures) == 1
    torch.testing.assert_close(layer.kept, last, rtol=1e-3, atol=2e-3)


def test_other_hooks_in_the_same_place_keep_the_graph_and_another_place_needs_no_new_proof(captures, monkeypatch):
    model, proofs, prove = fd.patch(fresh("llama")), [], Prover.prove_cut
    monkeypatch.setattr(Prover, "prove_cut", lambda *args: proofs.append(None) or prove(*args))
    for layer, scale in ((0, 2), (0, 3), (1, 2)):
        with layers_of(model)[layer].register_forward_hook(lambda module, args, out, scale=scale: out * scale):
            run(model, **prompts())
    assert (len(captures), len(proofs)) == (2, 1)
    run(model, **prompts())
    assert not fd.last_run(model).python_modules


def at_the_third_step(act, place="model.layers.0", *, keywords=False):
    """Its hook does `act` once, in mid-step. Hooks before and after it note what they see."""

    def register(model, seen):
        calls = []

        def hook(module, *values):
            calls.append(None)
            return act(model, seen, *values) if len(calls) == 4 else None

        model.model.embed_tokens.register_forward_hook(
            lambda module, args, out: seen.append(args[0].clone()) or out * 0.9
        )
        model.model.layers[0].mlp.register_forward_hook(scale_in_place)
        module = model.get_submodule(place)
        if keywords:
            module.register_forward_pre_hook(hook, with_kwargs=True)
        else:
            seen.append(None)
            module.handle = module.register_forward_hook(hook)
        model.model.norm.register_forward_hook(lambda module, args, out: seen.append(out))

    return register


def add_hooks(model, seen, args, output):
    for each in (*model.model.layers, model.model.layers[1].mlp, model.model):
        each.register_forward_hook(lambda module, args, out, own=each: seen.append(module is own))
    model.model.layers[1].register_forward_hook(steer)


def change_every_layer(model, seen, args, output):
    for each in model.model.layers:
        each.self_attn.scaling *= 3


def knock_out(model, seen, args, kwargs):
    kwargs["attention_mask"][..., 3] = False


def evict(model, seen, args, kwargs):
    for layer in kwargs[CACHE].layers:
        seen.append(layer.keys.shape)
        layer.values = layer.values * 0.5


DERAILING = {
    "adds hooks": (at_the_third_step(add_hooks), "changed the model or its hooks"),
    "changes layers before and after it": (at_the_third_step(change_every_layer), "changed the model or its hooks"),
    "returns another shape": (
        at_the_third_step(lambda m, s, args, out: out[:1], "model.layers.1.mlp"),
        "another shape",
    ),
    "edits the mask": (at_the_third_step(knock_out, "model.layers.1", keywords=True), "changed a mask"),
    "drops the mask": (
        at_the_third_step(
            lambda m, s, args, kw: (args, kw | {"attention_mask": None}), "model.layers.1", keywords=True
        ),
        "replaced a mask",
    ),
    "edits the cache": (at_the_third_step(evict, "model.layers.1.self_attn", keywords=True), "used the cache"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", DERAILING)
def test_a_step_that_the_pieces_cannot_follow_is_finished_as_in_stock(case, mode):
    used = compare_with_hooks(small("llama"), *DERAILING[case], **MODES[mode], **steps(7), **DETAILS)
    assert used.cuda_graph and "After 3 tokens" in str(used)


def test_a_hook_that_removes_itself_or_sets_what_was_there_causes_no_fallback():
    def act(model, seen, args, output):
        model.model.layers[0].handle.remove()
        model.model.layers[1].self_attn.scaling += 0.0

    compare_with_hooks(small("llama"), at_the_third_step(act), **steps(7))


def test_a_hook_that_changes_an_earlier_layer():
    def act(model, seen, args, output):
        model.model.layers[0].self_attn.scaling *= 3

    assert "After 4 tokens" in str(
        compare_with_hooks(
            small("llama"), at_the_third_step(act, "model.layers.1"), "changed the model", **steps(7), **DETAILS
        )
    )


def value_weights(model):
    return [each.self_attn.v_proj.weight for each in model.model.layers]


def test_a_hook_that_gives_weights_new_data_after_the_step_has_used_them():
    def act(model, seen, args, output):
        for each in value_weights(model):
            each.data = -each.data

    compare_with_hooks(small("llama"), at_the_third_step(act), "changed the model", **steps(7), **DETAILS)


@pytest.mark.parametrize("layer", [0, 1], ids=["used", "still to come"])
@pytest.mark.parametrize("is_counted", [True, False], ids=["directly", "through data"])
def test_a_step_does_not_start_again_on_a_weight_that_has_been_overwritten(layer, is_counted):
    def act(model, seen, args, output):
        weight = value_weights(model)[layer]
        (weight if is_counted else weight.data).neg_()
        model.model.layers[1].self_attn.scaling *= 3

    with contextlib.nullcontext() if layer else pytest.raises(RuntimeError, match="has been overwritten"):
        compare_with_hooks(small("llama"), at_the_third_step(act), "changed the model", **steps(7), **DETAILS)


@pytest.mark.parametrize("writes_again", [False, True])
@pytest.mark.parametrize("earlier_steps", [(2,), (1, 3)], ids=["once", "twice"])
def test_a_step_starts_again_on_a_weight_that_only_earlier_steps_overwrote(
    backend_of_replay, earlier_steps, writes_again
):
    def register(model, seen):
        def hook(module, args, output):
            seen.append(len(seen))
            if seen[-1] in earlier_steps:
                value_weights(model)[0].neg_()
            if seen[-1] == 4:
                value_weights(model)[0].data.mul_(-1 if writes_again else 1)
                model.model.layers[1].self_attn.scaling *= 3

        model.model.layers[0].register_forward_hook(hook)

    with pytest.raises(RuntimeError, match="has been overwritten") if writes_again else contextlib.nullcontext():
        compare_with_hooks(small("llama"), register, "changed the model", **steps(7), **DETAILS)


class Probe(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).sigmoid()


def test_the_checksum_leaves_out_a_module_that_may_be_replaced_under_the_same_graphs(monkeypatch):
    model, summed, sums = fd.patch(fresh("llama")), [], Checksum.sums
    monkeypatch.setattr(Checksum, "sums", lambda *args: summed.extend(args[1]) or sums(*args))
    model.model.probe = Probe(4, 4, device=DEVICE)
    layers_of(model)[0].register_forward_hook(steer)
    run(model, **prompts(), **steps(3))
    assert_fast(model)
    addresses = {each.data_ptr() for each in summed}
    assert model.lm_head.weight.data_ptr() in addresses and model.model.probe.weight.data_ptr() not in addresses


def test_a_change_that_is_undone_within_the_step():
    def register(model, seen):
        attention = model.model.layers[1].self_attn
        own = attention.scaling
        attention.register_forward_pre_hook(lambda module, args: setattr(module, "scaling", 5 * own))
        attention.register_forward_hook(lambda module, args, output: setattr(module, "scaling", own))

    compare_with_hooks(small("llama"), register, "changed the model", **DETAILS)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_hook_that_raises_leaves_the_model_and_a_passed_cache_usable(error):
    def act(*_):
        raise error("mine")

    model, cache = fresh("llama"), hf.DynamicCache()
    at_the_third_step(act)(model, [])
    with pytest.raises(error, match="mine"):
        run(fd.patch(model), **prompts(), **{CACHE: cache})
    assert [layer.keys.shape[2] for layer in cache.layers] == [7, 7] and type(cache.layers[0]) is hf.DynamicLayer
    actual = run(model, **prompts())
    assert_fast(model)
    fd.unpatch(model)
    assert torch.equal(actual, run(model, **prompts()))


def test_a_hook_may_call_the_model_s_modules_and_generate():
    def act(model, seen, args, output):
        seen.append(model.lm_head(output))
        seen.append(model.generate(**prompts(), max_new_tokens=3))

    compare_with_hooks(small("llama"), at_the_third_step(act), **DETAILS)


def test_a_waiting_hook_does_not_hold_up_other_threads():
    model, is_waiting, may_go_on, outputs = fresh("llama"), threading.Event(), threading.Event(), []

    def wait(module, args, output):
        if threading.current_thread().name == "slow" and output.shape[1] == 1:
            is_waiting.set()
            assert may_go_on.wait(60)

    layers_of(model)[0].register_forward_hook(wait)
    inputs = [prompts(), prompts(2, 7)]
    expected = [run(model, **each).tolist() for each in inputs]
    slow = threading.Thread(target=lambda: outputs.append(run(model, **inputs[0]).tolist()), name="slow")
    fd.patch(model)
    slow.start()
    assert is_waiting.wait(60)
    other = run(model, **inputs[1]).tolist()
    may_go_on.set()
    slow.join()
    assert [*outputs, other] == expected
    assert_fast(model)


def test_a_graph_from_inference_mode_serves_a_call_outside_it(captures):
    model = fresh("llama")
    layers_of(model)[0].register_forward_hook(steer)
    expected = run(model, **prompts())
    for is_inference in (True, False):
        with torch.inference_mode(is_inference):
            assert torch.equal(run(fd.patch(model), **prompts()), expected)
        assert_fast(model)
    assert len(captures) == 1


def test_a_hook_runs_under_the_autocast_that_accelerate_has_put_around_the_forward():
    model, seen = Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu").prepare(fresh("llama")), []
    layers_of(model)[0].register_forward_hook(lambda *_: seen.append(torch.is_autocast_enabled(DEVICE.type)))
    run(fd.patch(model), **prompts(), **steps(4))
    assert_fast(model)
    assert seen == [True] * 4


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "change",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), torch.nn.utils.weight_norm],
    ids=["prune", "weight_norm"],
)
def test_a_weight_that_a_hook_computes(change):
    compare_with_hooks(
        small("llama"),
        lambda model, seen: change(model.model.layers[0].mlp.up_proj) and None,
        "computes its weight anew",
    )


def test_hooks_that_derail_every_first_step_are_tried_ever_more_rarely(monkeypatch):
    model, opened, prove = fd.patch(fresh("llama")), [], Prover.prove_cut
    monkeypatch.setattr(Prover, "prove_cut", lambda *args: opened.append(None) or prove(*args))
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args: setattr(module, "scaling", module.scaling * 1.01)
    )
    for _ in range(6):
        run(model, **prompts(), **steps(3))
        assert "changed the model" in str(fd.last_run(model))
    assert len(opened) == 3


def test_with_an_adapter():
    compare_with_hooks(with_lora(fresh("llama")), steering_and_recording, **DETAILS)


def test_explain_and_warm_up_name_the_modules_and_run_no_hook(captures):
    model, seen = fd.patch(fresh("llama"), require_graph=True), []
    steering_and_recording(model, seen)
    predicted = fd.explain(model, **prompts())
    fd.warm_up(model, **prompts())
    assert not seen and len(captures) == 1
    run(model, **prompts())
    assert predicted.python_modules == fd.last_run(model).python_modules == ("model.layers.0", "model.layers.1")
    assert len(captures) == 1 and "in Python:    model.layers.0, model.layers.1" in str(predicted)


def test_attention_weights_and_always_call_need_the_model_s_own_forward():
    def register(model, seen, **options):
        model.model.layers[0].self_attn.register_forward_hook(lambda module, args, out: seen.append(out), **options)

    compare_with_hooks(small("llama"), register)
    compare_with_hooks(small("llama", attn_implementation="eager"), register, "values in stock that a replayed step")
    compare_with_hooks(small("llama"), lambda *args: register(*args, always_call=True), "always_call")


def test_the_graphs_keep_no_hooked_model_alive():
    model = fd.patch(fresh("llama"))
    steering_and_recording(model, [])
    run(model, **prompts())
    gc.disable()
    try:
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("component", ["block_output", "block_input", "mlp_activation", "attention_output"])
def test_steering_with_pyvene(component, mode):
    pyvene, model, seen = pytest.importorskip("pyvene"), fresh("llama"), []

    def add(state, source):
        seen.append(state.clone())
        return state + randn(state.shape[-1], seed=2)

    steered = pyvene.IntervenableModel({"layer": 1, "component": component, "intervention": add}, model)
    outputs = []
    for context in (contextlib.nullcontext(), fd.patched(model)):
        torch.manual_seed(0)
        with context:
            outputs.append(steered.generate(prompts(1), **steps(6), **MODES[mode])[1].tolist())
    assert outputs[0] == outputs[1] != run(model, **prompts(1), **steps(6), **MODES[mode]).tolist()
    assert_same_values(seen[len(seen) // 2 :], seen[: len(seen) // 2])
    assert_fast(model)
