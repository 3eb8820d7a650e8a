"""Whatever is done to a model between two calls, or during one, the next step reflects it."""

import contextlib
import enum
import fractions
import functools
import types

import numpy as np
import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.model import guards
from hf_fastdecode.runner.step_graph import StepGraph

from ..helpers import DEVICE, ON_GPU, randn
from ..models import VOCAB, prompts, run
from .helpers import DETAILS, assert_alike, assert_fast, compare, fresh, run_stock, steps, with_lora

SHAPES = 2  # that a call of a decoder captures: its prefill and its step
CALL = steps(6) | DETAILS | {"output_logits": True}


def optimiser_step(model):
    ids = prompts()["input_ids"]
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def halved(model):
    return {name: tensor * 0.5 for name, tensor in model.state_dict().items()}


def new_data(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data * -1


def move_away_and_back(model):
    weights = [each.data for each in model.parameters()]
    model.to("cpu").double().float().to(DEVICE)
    for each in weights:
        each.fill_(torch.nan)
    new_data(model)


def drop_a_layer(model):
    del model.model.layers[-1]
    model.config.num_hidden_layers = 1


CHANGES = {  # and whether the graph must be captured again
    "optimiser step": (optimiser_step, False),
    "state dict": (lambda model: model.load_state_dict(halved(model)), False),
    "assigned state dict": (lambda model: model.load_state_dict(halved(model), assign=True), True),
    "new data": (new_data, True),
    "move": (move_away_and_back, True),
    "resized embeddings": (lambda model: model.resize_token_embeddings(VOCAB + 9, mean_resizing=False), True),
    "attribute": (lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.1), True),
    "buffer": (lambda model: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 3), True),
    "module": (lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()), True),
    "fewer layers": (drop_a_layer, True),
}


def assert_reflected(model, change, **call):
    before = compare(model, **prompts(), **CALL | call)
    change(model)
    after = compare(model, **prompts(), **CALL | call)
    assert not torch.equal(before.logits[-1], after.logits[-1])


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model(name, captures):
    change, captures_again = CHANGES[name]
    assert_reflected(fresh("llama"), change)
    assert len(captures) == SHAPES * (1 + captures_again)


def test_a_change_to_the_config():
    assert_reflected(fresh("gemma3"), lambda model: setattr(model.config, "final_logit_softcapping", 3.0))


def test_an_optimiser_step_on_a_position_bias(captures):
    bias = (model := fresh("t5")).decoder.block[0].layer[0].SelfAttention.relative_attention_bias
    assert_reflected(model, lambda _: bias.weight.data.mul_(-20))
    assert len(captures) == 1


def assert_near_stock(model, dtype):
    """For half precision, where tokens may differ."""
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids)]}
    ours, stock = (each(model, **prompts(), **CALL, **forced) for each in (run, run_stock))
    assert_fast(model)
    logits, expected = torch.stack(ours.logits), torch.stack(stock.logits)
    assert torch.equal(logits, logits.to(dtype).float())
    assert (logits - expected).norm() < 0.15 * expected.norm()
    for mine, theirs in zip(*(list(each.values())[-1].layers for each in (ours, stock)), strict=True):
        assert (mine.keys.dtype, mine.values.dtype) == (theirs.keys.dtype, theirs.values.dtype)


def test_a_cast():
    compare(model := fresh("llama"), **prompts(), **CALL)
    assert_near_stock(model.half(), torch.float16)
    compare(model.float(), **prompts(), **CALL)


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_autocast_also_after_the_weights_have_changed(name):
    compare(model := fresh(name), **prompts(), **CALL)
    for _ in range(2):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert_near_stock(model, torch.bfloat16)
        model.load_state_dict(halved(model))
    compare(model, **prompts(), **CALL)


def test_inference_mode_comes_and_goes(captures):
    model = fresh("llama")
    for mode in (torch.inference_mode(), contextlib.nullcontext(), torch.inference_mode()):
        with mode:
            compare(model, **prompts(), **CALL, num_beams=2)
    assert len(captures) == SHAPES


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_is_called_as_in_stock(register, captures):
    compare(model := fresh("llama"), **prompts(), **CALL, num_beams=2)
    seen = []
    with getattr(model.model.layers[1].mlp, register)(lambda module, inputs, *_: seen.append(inputs[0].shape)):
        compare(model, None, "`model.layers.1.mlp`", **prompts(), **CALL, num_beams=2)
    assert len(seen) == 12 and seen[:6] == seen[6:]
    compare(model, **prompts(), **CALL, num_beams=2)
    assert len(captures) == SHAPES + 1


def test_hooks_that_transformers_leaves_behind_do_not_count():
    model = fresh("llama")
    model(**prompts(), output_hidden_states=True)
    model.enable_input_require_grads()
    compare(model, **prompts(), **CALL)


def test_train_mode():
    compare(model := fresh("gpt2"), **prompts(), **CALL)
    compare(model.train(), "training mode", **prompts(), **CALL)
    compare(model.eval(), **prompts(), **CALL)
    compare(with_lora(fresh("llama")).train(), **prompts(), **CALL)  # which has no dropout


def test_adapters_are_switched_disabled_scaled_and_merged(captures):
    import peft

    model = with_lora(fresh("llama"), task_type="CAUSAL_LM")
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))
    model.eval()
    assert_reflected(model, optimiser_step)
    assert_reflected(model, lambda _: model.set_adapter("other"))
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            assert_reflected(model, lambda _: stack.enter_context(model.disable_adapter()))
    assert len(captures) == 3 * SHAPES
    assert_reflected(model, lambda _: model.get_base_model().model.layers[0].self_attn.q_proj.scale_layer(3.0))

    expected = compare(model, **prompts(), **CALL)
    model.merge_adapter()
    assert_alike(compare(model, **prompts(), **CALL), expected)
    with model.disable_adapter():  # its first forward unmerges
        assert not torch.allclose(compare(model, **prompts(), **CALL).logits[0], expected.logits[0], atol=0.01)
    assert_alike(compare(model.merge_and_unload(), **prompts(), **CALL), expected)


def test_lora_rescaled_by_numpy_numbers(captures):
    import peft.helpers

    model, logits = with_lora(fresh("llama"), task_type="CAUSAL_LM"), []
    for scale in [*np.linspace(0, 2, 3), np.float64(1)]:
        with peft.helpers.rescale_adapter_scale(model, scale):
            logits.append(compare(model, **prompts(), **CALL).logits[-1])
    assert len(captures) == 3 * SHAPES and not torch.equal(logits[0], logits[1])


class Factor(float, enum.Enum):
    LOW, HIGH = 0.1, 0.9


@pytest.mark.parametrize("number", [np.float32, np.float64, np.array, Factor, type("Mine", (float,), {})])
def test_a_number_of_any_type_is_guarded_by_its_value(number):
    attention = (model := fresh("llama", attn_implementation="eager")).model.layers[1].self_attn
    if number is np.array and ON_GPU:
        pytest.skip("a CUDA tensor cannot be multiplied by an array")
    attention.scaling = number(0.1)
    assert_reflected(model, lambda _: setattr(attention, "scaling", number(0.9)))


def test_a_numpy_rope_factor():
    rotary = (model := fresh("llama")).model.rotary_emb
    rotary.attention_scaling = np.float64(1)
    assert_reflected(model, lambda _: setattr(rotary, "attention_scaling", np.float64(1.5)))


def test_the_arguments_of_a_partial_function():
    activation = (model := fresh("gemma3")).model.layers[0].mlp.act_fn = hf.activations.GELUActivation().eval()
    activation.act = functools.partial(torch.nn.functional.softplus, beta=1.0)
    assert_reflected(model, lambda _: activation.act.keywords.update(beta=9.0))


def test_an_attribute_of_the_model_itself_that_its_forward_reads():
    assert_reflected(fresh("t5"), lambda model: setattr(model, "model_dim", 8))


def test_plain_data_on_a_layer_causes_no_fallback(captures):
    model = fresh("llama")
    notes = [types.SimpleNamespace(share=fractions.Fraction(1, 3)), b"x", range(3), np.arange(3), model.lm_head]
    model.model.notes = [*notes, model.register_forward_hook(print)]
    model.model.notes[-1].remove()
    model.anything = object()
    for _ in range(2):
        compare(model, **prompts(), **CALL)
    assert len(captures) == SHAPES


def test_a_value_that_cannot_be_compared_causes_a_fallback():
    class Schedule:
        def __rmul__(self, tensor):
            return tensor * 2

    model = fresh("llama")
    model.model.rotary_emb.attention_scaling = Schedule()
    compare(model, "Schedule in `attention_scaling`", **prompts(), **CALL)


def callbacks(length, action):
    """Keywords for each kind of callback, with which `action` is taken once the rows have this length."""

    def processor(input_ids, scores):
        if input_ids.shape[1] == length:
            action()
        return scores

    def criterion(input_ids, scores):
        return processor(input_ids[:, 1:], torch.zeros(len(input_ids), dtype=torch.bool, device=DEVICE))

    def allowed(row, ids):
        return processor(ids[None], range(VOCAB)) if row == 0 else range(VOCAB)

    lengths = iter(range(4, 99))
    streamer = hf.TextStreamer(None)
    streamer.put, streamer.end = lambda tokens: next(lengths) == length and action(), lambda: None
    return {
        "processor": {"logits_processor": [processor]},
        "criterion": {"stopping_criteria": [criterion]},
        "prefix function": {"prefix_allowed_tokens_fn": allowed},
        "streamer": {"streamer": streamer},
    }


def negate_the_logits(model):
    model.lm_head.register_forward_hook(lambda *args: -args[2])


def assert_fell_back(make, change, kind="processor", length=7, **keywords):
    def call(model):
        return run(model, **prompts(), **CALL, **keywords, **callbacks(length, lambda: change(model))[kind])

    compare(model := make(), **prompts(), **CALL, **keywords)
    assert_alike(call(model), call(make()))
    reason = "After 3 tokens the forward ran eagerly" if length == 7 else "The forward ran eagerly"
    return any(reason in each for each in fd.last_run(model).reasons)


@pytest.mark.parametrize("length", [5, 7])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("change", [new_data, negate_the_logits])
def test_a_change_in_mid_call_falls_back_to_the_eager_forward(change, beams, length):
    assert assert_fell_back(lambda: fresh("llama"), change, length=length, num_beams=beams)


@pytest.mark.parametrize("kind", ["criterion", "prefix function", "streamer"])
def test_every_kind_of_callback_may_change_the_model(kind):
    assert assert_fell_back(lambda: fresh("llama"), negate_the_logits, kind)


def first_projection(model):
    return model.model.model.layers[0].self_attn.q_proj


IN_MID_CALL = {
    "attribute": lambda model: setattr(model.model.model.layers[1].self_attn, "scaling", 0.01),
    "entry of a dict": lambda model: first_projection(model).scaling.update(default=np.float32(40)),
    "entry of an empty list": lambda model: first_projection(model).merged_adapters.append("default"),
    "config": lambda model: setattr(model.config, "final_logit_softcapping", 3.0),
    "module": lambda model: setattr(model.model.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()),
    "parameter": lambda model: setattr(model.model.model.norm, "weight", torch.nn.Parameter(randn(64))),
    "strides": lambda model: first_projection(model).weight.t_(),
    "adapters off": lambda model: model.base_model.disable_adapter_layers(),
    "pre-hook": lambda model: first_projection(model).register_forward_pre_hook(lambda _, inputs: -inputs[0]),
}


@pytest.mark.parametrize("name", IN_MID_CALL)
def test_every_kind_of_change_is_seen_in_mid_call(name):
    assert assert_fell_back(lambda: with_lora(fresh("gemma3"), task_type="CAUSAL_LM"), IN_MID_CALL[name])


@pytest.mark.parametrize("where", ["class", "file", "all modules"])
def test_code_that_is_replaced_in_mid_call(where):
    modeling = hf.models.llama.modeling_llama
    with contextlib.ExitStack() as stack:

        def change(model):
            if where == "all modules":
                stack.enter_context(torch.nn.modules.module.register_module_forward_hook(lambda *args: None))
            else:
                owner, name = (modeling.LlamaMLP, "forward") if where == "class" else (modeling, "rotate_half")
                stack.enter_context(pytest.MonkeyPatch.context()).setattr(owner, name, lambda *args: args[-1])

        model = fd.patch(fresh("llama"))
        run(model, **prompts(), **CALL, **callbacks(7, lambda: change(model))["processor"])
    assert "After 3 tokens the forward ran eagerly" in fd.last_run(model).reasons[0]


@pytest.mark.parametrize(("touches", "count"), [(False, 1), (True, 2)])
def test_callbacks_cost_no_new_guards_for_each_token(monkeypatch, touches, count):
    compare(model := with_lora(fresh("llama")), **prompts(), **CALL)
    made, make = [], guards.Guards.__init__
    monkeypatch.setattr(guards.Guards, "__init__", lambda *args, **kwargs: made.append(None) or make(*args, **kwargs))
    action = (lambda: setattr(model.get_base_model(), "note", 1)) if touches else lambda: None
    run(model, **prompts(), **CALL, **callbacks(7, action)["processor"])
    assert_fast(model)
    assert len(made) == count


@pytest.mark.gpu
def test_graphs_that_are_dropped_give_their_memory_back():
    model, reserved = fd.patch(fresh("llama")), []
    for call in range(60):
        model.model.layers[0].self_attn.scaling = 0.1 + call / 1000
        run(model, **prompts(), **steps(2))
        assert_fast(model)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[20] + 2**22


def test_an_array_that_a_callback_edits_in_place_is_seen():
    def make():
        model = fresh("llama")
        model.model.layers[0].mlp.notes = np.zeros(3)
        return model

    assert assert_fell_back(make, lambda model: model.model.layers[0].mlp.notes.fill(1))


def test_the_object_behind_a_bound_method_is_guarded():
    activation = (model := fresh("llama")).model.layers[0].mlp.act_fn = hf.activations.GELUActivation().eval()
    inner = torch.nn.Softplus(beta=1.0).eval()
    activation.act = inner.forward
    assert_reflected(model, lambda _: setattr(inner, "beta", 9.0))


def test_no_graph_is_captured_of_a_model_that_another_thread_has_changed(monkeypatch):
    """Such a graph would be kept under the state from before the change."""
    compare(model := fresh("llama"), **prompts(1), **CALL)
    attention, bind = model.model.layers[1].self_attn, StepGraph.bind
    scaling = attention.scaling
    with monkeypatch.context() as patch:
        patch.setattr(
            StepGraph, "bind", lambda *args, **more: setattr(attention, "scaling", 0.01) or bind(*args, **more)
        )
        run(model, **prompts(3), **CALL)
    assert "another thread changed the model" in str(fd.last_run(model))
    attention.scaling = scaling
    compare(model, **prompts(3), **CALL)
