"""`trust_code=True` admits the user's own model code, and the guards then watch all that it reads."""

import gc
import inspect
import os
import types
import weakref

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.models.llama import modeling_llama

import hf_fastdecode as fd

from ..helpers import DEVICE, randn
from ..models import prompts, run
from .helpers import DETAILS, MODES, assert_alike, assert_eager, assert_fast, fresh, run_stock, steps

pytestmark = pytest.mark.every_transformers
CALL = prompts() | steps(5) | DETAILS
FACTOR, TABLE, VECTOR = 2.0, {"shift": 0.5}, randn(32)
model = None  # A script's global of this name is not `self.model`.


class Settings:
    power = 1.0

    def __init__(self):
        self.gain = 1.5

    def apply(self, values):
        return values * self.gain


def helper(values):
    return values * FACTOR + TABLE["shift"] + VECTOR


class Scaled(modeling_llama.LlamaMLP):
    def forward(self, inputs):
        return self.settings.apply(helper(super().forward(inputs))) * Settings.power


class Attention(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, **keywords):
        out, weights = super().forward(hidden_states * 0.5, **keywords)
        return out.tanh(), weights


class Sharper(hf.LlamaForCausalLM):
    def forward(self, *args, **keywords):
        output = super().forward(*args, **keywords)
        output.logits = output.logits * 2 + self.model.norm.weight[0]
        return output

    forward.__signature__ = inspect.signature(hf.LlamaForCausalLM.forward)


class ValueHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(32, 1, device=DEVICE), 0

    def forward(self, states):
        self.calls += 1
        return self.linear(states)


def subclassed():
    own = fresh("llama")
    own.__class__ = Sharper
    for layer in own.model.layers:
        layer.mlp.__class__, layer.self_attn.__class__, layer.mlp.settings = Scaled, Attention, Settings()
    return own


def compare_trusted(own, **call):
    assert_alike(run(fd.patch(own, trust_code=True, require_graph=True), **CALL | call), run_stock(own, **CALL | call))
    assert_fast(own)
    return fd.last_run(own)


@pytest.mark.parametrize("mode", MODES)
def test_subclasses_are_replayed_whole(mode):
    assert not compare_trusted(subclassed(), **MODES[mode]).python_modules


def wrapped(forward, **members):
    """Each layer's MLP is inside a module with this `forward`, as its `inner`."""
    own = fresh("llama")
    for layer in own.model.layers:
        wrapper = type("Wrapper", (nn.Module,), {"forward": forward, "__module__": __name__, **members})()
        wrapper.inner, layer.mlp = layer.mlp, wrapper.eval()
    return own


@pytest.mark.parametrize("inputs", [prompts(2, 9), prompts(1, 1)], ids=["padded", "one token"])
def test_code_that_depends_on_the_prompt_s_shape_gets_stock_s_prefill(inputs):
    def forward(self, states):
        out = self.inner(states)
        out[:, :4] += VECTOR * (states.shape[1] > 1) * len(states)
        return out

    compare_trusted(wrapped(forward), **inputs)


def through_a_child_s_method(box):
    class Child(nn.Module):
        def steer(self, states):
            return states * box["factor"]

    own = wrapped(lambda self, states: self.child.steer(self.inner(states)))
    for layer in own.model.layers:
        layer.mlp.child = Child().eval()
    return own, lambda patch: box.update(factor=-3.0)


def through_a_computed_name(box):
    own = wrapped(lambda self, x: getattr(self, "_" + self.mode)(x), mode="a", _a=lambda self, x: x * box["factor"])
    return own, lambda patch: box.update(factor=-3.0)


def through_an_autograd_function(box):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, states):
            return states * box["factor"]

    return wrapped(lambda self, states: Scale.apply(self.inner(states))), lambda patch: box.update(factor=-3.0)


def on_the_model(box):
    box["model"] = own = wrapped(lambda self, states: self.inner(states) * box["model"].strength)
    own.strength = 1.0
    return own, lambda patch: patch.setattr(own, "strength", -3.0)


def in_a_python_module(box):
    settings = types.ModuleType("settings")
    settings.factor = 1.0
    return wrapped(lambda self, states: self.inner(states) * settings.factor), lambda patch: patch.setattr(
        settings, "factor", -3.0
    )


def in_the_environment(box):
    own = wrapped(lambda self, states: self.inner(states) * float(os.environ.get("STEERING", 1)))
    return own, lambda patch: patch.setenv("STEERING", "-3")


@pytest.mark.parametrize(
    "make",
    [
        through_a_child_s_method,
        through_a_computed_name,
        through_an_autograd_function,
        on_the_model,
        in_a_python_module,
        in_the_environment,
    ],
)
def test_a_value_that_the_code_reaches_less_directly_is_watched(make, monkeypatch):
    own, change = make({"factor": 1.0})
    compare_trusted(own)
    before = run(own, **CALL).scores[-1]
    change(monkeypatch)
    compare_trusted(own)
    assert not torch.equal(run(own, **CALL).scores[-1], before)


def test_a_hook_on_a_module_outside_the_model_runs():
    outside = nn.Linear(32, 32, device=DEVICE).eval()
    compare_trusted(own := wrapped(lambda self, states: outside(self.inner(states))))
    outside.register_forward_hook(lambda module, args, output: output * -3)
    assert_alike(run(fd.patch(own, trust_code=True), **CALL), run_stock(own, **CALL))
    assert_eager(own, "other than as a child")


def test_a_hook_that_sets_and_restores_an_object_that_layers_share():
    shared = types.SimpleNamespace(factor=1.0)
    own = wrapped(lambda self, states: self.inner(states) * self.shared.factor)
    for layer in own.model.layers:
        layer.mlp.shared = shared
    own.model.layers[1].register_forward_pre_hook(lambda *_: setattr(shared, "factor", -3.0))
    own.model.layers[1].register_forward_hook(lambda *_: setattr(shared, "factor", 1.0))
    assert_alike(run(fd.patch(own, trust_code=True), **CALL), run_stock(own, **CALL))
    assert_eager(own, "changed the model")


@pytest.mark.parametrize("is_the_model_s", [False, True])
def test_without_trust_the_warning_names_it(is_the_model_s, caplog):
    own = subclassed()
    own.__class__ = Sharper if is_the_model_s else hf.LlamaForCausalLM
    assert_alike(run(fd.patch(own), **CALL), run_stock(own, **CALL))
    assert_eager(own, f"`model.layers.0.mlp` (like 1 more) is a {__name__}.Scaled")
    assert "patch with `trust_code=True`" in caplog.text
    assert fd.explain(fd.patch(own, trust_code=True)).cuda_graph


CHANGES = {
    "a global number": lambda own, patch: patch.setitem(globals(), "FACTOR", 3.0),
    "a global dictionary": lambda own, patch: patch.setitem(TABLE, "shift", 2.0),
    "a global tensor": lambda own, patch: patch.setitem(globals(), "VECTOR", -VECTOR),
    "a global function": lambda own, patch: patch.setitem(globals(), "helper", lambda values: -values),
    "an object's attribute": lambda own, patch: patch.setattr(own.model.layers[1].mlp.settings, "gain", -1.0),
    "an object's method": lambda own, patch: patch.setattr(Settings, "apply", lambda self, values: -values),
    "a class's attribute": lambda own, patch: patch.setattr(Settings, "power", -1.0),
    "the parent's method": lambda own, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_what_the_code_reads_is_followed(change, monkeypatch):
    compare_trusted(own := subclassed())
    before = run(own, **CALL).scores[-1]
    CHANGES[change](own, monkeypatch)
    compare_trusted(own)
    assert not torch.equal(run(own, **CALL).scores[-1], before)


def test_a_closure_that_a_callback_changes_in_mid_call(monkeypatch):
    factor, forward = 1.0, modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, inputs: forward(self, inputs) * factor)

    def change(ids, scores):
        nonlocal factor
        factor = -3.0 if 7 < ids.shape[1] < 10 else 1.0
        return ids[:, 0] < 0

    compare_trusted(own := fresh("llama"))
    assert_alike(
        run(fd.patch(own, trust_code=True), **CALL, stopping_criteria=[change]),
        run_stock(own, **CALL, stopping_criteria=[change]),
    )
    assert "After 3 tokens" in str(fd.last_run(own))


def test_a_trusted_module_that_fails_the_proof_runs_as_python():
    class Gated(modeling_llama.LlamaMLP):
        def forward(self, inputs):
            return super().forward(inputs) * (2 if inputs.sum() > 0 else -1)

    own = fresh("llama")
    own.model.layers[1].mlp.__class__ = Gated
    assert compare_trusted(own).python_modules == ("model.layers.1.mlp",)


@pytest.mark.parametrize("hides", [False, True])
def test_its_own_preparation_of_the_inputs_runs_in_each_step(hides):
    class Late(hf.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
            if input_ids.shape[1] > 7 and hides:
                inputs["attention_mask"] = inputs["attention_mask"] * (input_ids % 2)
            elif input_ids.shape[1] > 7:
                inputs["position_ids"] = inputs["position_ids"] + 40
            return inputs

    own = fresh("llama")
    own.__class__ = Late
    assert_alike(run(fd.patch(own, trust_code=True), **CALL), run_stock(own, **CALL))
    assert fd.last_run(own).cuda_graph and ("After 3 tokens" in str(fd.last_run(own))) == hides


def test_remote_code(tmp_path):
    source = (
        inspect.getsource(modeling_llama)
        .replace("from ...", "from transformers.")
        .replace("from .", "from transformers.models.llama.")
    )
    (tmp_path / "modeling_mine.py").write_text(
        source.replace("LlamaForCausalLM", "MineForCausalLM").replace("@auto_docstring\n", "\n")
    )
    saved = fresh("llama")
    saved.config.auto_map = {"AutoModelForCausalLM": "modeling_mine.MineForCausalLM"}
    saved.save_pretrained(tmp_path)
    own = hf.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True).to(DEVICE)
    assert type(own).__module__.startswith("transformers_modules.")
    run(fd.patch(own), **CALL)
    assert_eager(own, "`trust_code=True`")
    assert not compare_trusted(own).python_modules


@pytest.mark.parametrize("holder", ["", "model.layers.0"])
def test_a_module_that_the_step_never_calls_blocks_nothing(holder, captures):
    own = fresh("llama")
    own.get_submodule(holder).value_head = head = ValueHead()
    for _ in range(2):
        assert_alike(run(fd.patch(own), **CALL), run_stock(own, **CALL))
        assert_fast(own)
        head(randn(32))
    assert head.calls == 2 and len(captures) == 2 and fd.last_run(own).prefill_tokens == 8


def test_trust_covers_no_replaced_forward_and_no_function_of_pytorch(monkeypatch):
    own = fd.patch(fresh("llama"), trust_code=True)
    with monkeypatch.context() as patch:
        patch.setattr(nn.functional, "silu", lambda inputs, inplace=False: inputs)
        run(own, **CALL)
        assert_eager(own, "silu")
    own.lm_head.forward = types.MethodType(lambda self, inputs: nn.Linear.forward(self, inputs), own.lm_head)
    run(own, **CALL)
    assert_eager(own, "has been replaced")


def test_a_closure_does_not_keep_its_model_alive():
    def make():
        own = subclassed()
        own.model.layers[0].mlp.settings.apply = lambda values: values * own.config.rms_norm_eps
        compare_trusted(own)
        return weakref.ref(own)

    alive = make()
    gc.collect()
    assert alive() is None


def test_it_needs_the_fast_forward():
    with pytest.raises(ValueError, match="`trust_code=True` needs `fast_forward=True`"):
        fd.patch(fresh("llama"), fast_forward=False, trust_code=True)
