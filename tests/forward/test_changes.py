"""Whatever is done to a model between two calls, or during one, the next step reflects it."""

import contextlib

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..helpers import DEVICE, ON_GPU
from ..models import VOCAB, prompts, run
from .helpers import DETAILS, assert_alike, assert_fast, compare, fresh, run_stock, steps, with_lora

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
    assert len(captures) == ON_GPU * (1 + captures_again)


def test_a_change_to_the_config():
    assert_reflected(fresh("gemma3"), lambda model: setattr(model.config, "final_logit_softcapping", 3.0))


def test_an_optimiser_step_on_a_position_bias(captures):
    bias = (model := fresh("t5")).decoder.block[0].layer[0].SelfAttention.relative_attention_bias
    assert_reflected(model, lambda _: bias.weight.data.mul_(-20))
    assert len(captures) == ON_GPU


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
    assert len(captures) == ON_GPU


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_is_called_as_in_stock(register, captures):
    compare(model := fresh("llama"), **prompts(), **CALL, num_beams=2)
    seen = []
    with getattr(model.model.layers[1].mlp, register)(lambda module, inputs, *_: seen.append(inputs[0].shape)):
        compare(model, "`model.layers.1.mlp` has a hook", **prompts(), **CALL, num_beams=2)
    assert len(seen) == 12 and seen[:6] == seen[6:]
    compare(model, **prompts(), **CALL, num_beams=2)
    assert len(captures) == ON_GPU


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
    assert len(captures) == ON_GPU * 3
    assert_reflected(model, lambda _: model.get_base_model().model.layers[0].self_attn.q_proj.scale_layer(3.0))

    expected = compare(model, **prompts(), **CALL)
    model.merge_adapter()
    assert_alike(compare(model, **prompts(), **CALL), expected)
    with model.disable_adapter():  # its first forward unmerges
        assert not torch.allclose(compare(model, **prompts(), **CALL).logits[0], expected.logits[0], atol=0.01)
    assert_alike(compare(model.merge_and_unload(), **prompts(), **CALL), expected)


class At(hf.LogitsProcessor):
    def __init__(self, length, action):
        self.length, self.action = length, action

    def __call__(self, input_ids, scores):
        if input_ids.shape[1] == self.length:
            self.action()
        return scores


@pytest.mark.parametrize("length", [5, 7])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    "change", [new_data, lambda model: model.lm_head.register_forward_hook(lambda *args: -args[2])]
)
def test_a_change_in_mid_call_hands_over_to_the_eager_forward(change, beams, length):
    def call(model):
        processors = [At(length, lambda: change(model))]
        return run(model, **prompts(), **CALL, num_beams=beams, logits_processor=processors)

    compare(model := fresh("llama"), **prompts(), **CALL, num_beams=beams)
    assert_alike(call(model), call(fresh("llama")))
    if length == 7:
        assert any("After 3 tokens the forward ran eagerly" in reason for reason in fd.last_run(model).reasons)
