"""Code that the user has put in the model's way either runs, or makes the call fall back."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
import transformers as hf
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import hf_fastdecode as fd

from ..helpers import DEVICE
from ..models import assert_same_output, prompts, run
from .helpers import CACHE, DETAILS, MODES, assert_alike, assert_eager, compare, fresh, run_stock, small, steps

pytestmark = pytest.mark.every_transformers
CALL = steps(4) | DETAILS
WHEN = pytest.mark.parametrize("is_warm", [False, True], ids=["before the first call", "between calls"])


def llama(is_warm, **changes):
    model = fresh("llama", **changes)
    if is_warm:
        compare(model, **prompts(), **CALL)
    return model


def window_with_sinks(*args, mask_function, **keywords):
    def sees(row, head, query, key):
        return mask_function(row, head, query, key) & ((query - key < 16) | (key < 4))

    return masking_utils.sdpa_mask(*args, **keywords | {"mask_function": sees, "allow_is_causal_skip": False})


@pytest.fixture
def register(monkeypatch):
    """Adds an implementation that has transformers' SDPA as its attention."""

    def register(name, mask):
        monkeypatch.setitem(hf.AttentionInterface._global_mapping, name, hf.AttentionInterface()["sdpa"])
        if mask is not None:
            monkeypatch.setitem(hf.AttentionMaskInterface._global_mapping, name, mask)

    return register


@WHEN
@pytest.mark.parametrize("name", ["sinks", "sdpa"])
def test_a_registered_mask(register, name, is_warm):
    register(name, masking_utils.sdpa_mask)
    model = llama(is_warm, attn_implementation=name)
    register(name, window_with_sinks)
    compare(model, "window_with_sinks", **prompts(), **steps(24), **DETAILS)


def test_an_attention_with_no_mask_ignores_padding_as_in_stock(register):
    register("bare", None)
    compare(fresh("llama", attn_implementation="bare"), "'bare' has no mask", **prompts(), **CALL)


def scaled(function):
    return functools.wraps(function)(lambda *args, **keywords: function(*args, **keywords) * 1.0001)


FUNCTIONS = {
    "functional.scaled_dot_product_attention": functional,
    "functional.silu": functional,
    "functional.linear": functional,
    "torch.rsqrt": torch,
    "torch.embedding": torch,  # which only `functional.embedding` names
    "Tensor.pow": torch.Tensor,
    "Tensor.__neg__": torch.Tensor,
}


@WHEN
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replaced_function_of_pytorch(name, is_warm):
    model, owner, attribute = llama(is_warm), FUNCTIONS[name], name.partition(".")[2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, attribute, scaled(getattr(owner, attribute)))
        compare(model, f"{name}` has been replaced", **prompts(), **CALL)
    compare(model, **prompts(), **CALL)


@WHEN
def test_a_function_that_is_replaced_with_another_of_pytorch_s_is_replayed(is_warm, monkeypatch):
    model = llama(is_warm)
    monkeypatch.setattr(functional, "silu", torch.tanh)
    compare(model, **prompts(), **CALL)


def test_a_function_that_a_callback_replaces(monkeypatch):
    def replace(ids, scores):
        monkeypatch.setattr(functional, "silu", silu if ids.shape[1] != 7 else lambda inputs: inputs)
        return scores

    silu = functional.silu
    compare(model := fresh("llama"), "", **prompts(), **steps(5), **DETAILS, logits_processor=[replace])
    assert "After 3 tokens the forward ran eagerly" in fd.last_run(model).reasons[0]


def test_a_replaced_helper_of_the_masks(monkeypatch):
    model = llama(is_warm=True)
    monkeypatch.setattr(masking_utils, "causal_mask_function", lambda row, head, query, key: key <= query + 1)
    compare(model, "`causal_mask_function` has been replaced", **prompts(), **CALL)


def assert_stock_s_loop(cause, **keywords):
    model, call = fd.patch(small("llama")), prompts() | CALL | keywords
    assert_same_output(run(model, **call), run_stock(model, **call))
    assert fd.last_run(model).loop == "stock" and cause in fd.last_run(model).reasons[0]


@pytest.mark.parametrize(
    ("name", "function", "call"),
    [
        ("multinomial", lambda probs, num_samples: probs.argmin(1, keepdim=True), {"do_sample": True}),
        ("multinomial", functools.partial(torch.multinomial, replacement=True), {"do_sample": True}),
        ("argmax", torch.argmin, {}),
    ],
    ids=["own", "partial", "another of PyTorch's"],
)
def test_a_replaced_draw_runs_in_stock_s_loop(name, function, call, monkeypatch):
    monkeypatch.setattr(torch, name, function)
    assert_stock_s_loop(f"`torch.{name}` has been replaced", **call)


def test_a_replaced_function_that_a_filter_calls(monkeypatch):
    monkeypatch.setattr(torch, "softmax", lambda scores, dim: (-scores).softmax(dim))
    assert_stock_s_loop("`torch.softmax` has been replaced", do_sample=True, min_p=0.9)


class LeastByFunction(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.argmin if function is torch.argmax else function)(*args, **kwargs or {})


class LeastByDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (torch.argmin if op is torch.ops.aten.argmax.default else op)(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [LeastByFunction, LeastByDispatch])
def test_a_mode_sees_the_choice_of_tokens(mode):
    with mode():
        assert_stock_s_loop(mode.__name__)


def test_a_replacement_that_has_been_undone_does_not_keep_its_model():
    model, silu = fresh("llama"), functional.silu
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "silu", lambda inputs, inplace=False, held=model: silu(inputs))
        compare(model, "silu` has been replaced", **prompts(), **CALL)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


class Amplifying(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is functional.silu else result


@pytest.mark.parametrize("is_first", [True, False], ids=["inside first", "outside first"])
def test_a_function_mode_acts_in_its_block_alone(is_first):
    model = fresh("llama")
    for is_inside in (is_first, not is_first, is_first):
        with Amplifying() if is_inside else contextlib.nullcontext():
            assert_alike(run(fd.patch(model), **prompts(), **CALL), run_stock(model, **prompts(), **CALL))
        assert fd.last_run(model).cuda_graph != is_inside == ("Amplifying" in str(fd.last_run(model)))


def test_a_default_device_causes_no_fallback():
    model, inputs = fresh("llama"), prompts()
    with torch.device(DEVICE):
        compare(model, **inputs, **CALL)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (modeling_llama.LlamaRMSNorm, "variance_epsilon", lambda number: number),
        (modeling_llama.LlamaRMSNorm, "variance_epsilon", lambda number: torch.tensor(number, device=DEVICE)),
        (modeling_llama.LlamaAttention, "scaling", lambda number: number),
    ],
    ids=["a number", "a tensor", "in attention"],
)
def test_an_attribute_of_a_layer_s_class(owner, name, value, monkeypatch):
    model, scores = fresh("llama"), []
    for module in model.modules():
        if type(module) is owner:
            delattr(module, name)
    for number in (0.1, 0.9):
        monkeypatch.setattr(owner, name, value(number), raising=False)
        scores.append(compare(model, **prompts(), **CALL).scores[-1])
    assert not torch.equal(*scores)


def test_an_attribute_of_a_config_s_class(monkeypatch):
    model, scores = fresh("gemma3"), []
    del model.config.final_logit_softcapping
    for cap in (None, 3.0):
        monkeypatch.setattr(type(model.config), "final_logit_softcapping", cap, raising=False)
        scores.append(compare(model, **prompts(), **CALL).scores[-1])
    assert not torch.equal(*scores)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        (torch.backends.cuda.matmul, "allow_tf32"),
        (torch.backends.cudnn, "enabled"),
    ],
)
def test_a_switch_of_pytorch_s_gets_graphs_of_its_own(owner, name, captures):
    model = llama(is_warm=True)
    before = len(captures)
    setattr(owner, name, not getattr(owner, name))
    try:
        run(model, **prompts(), **CALL)
    finally:
        setattr(owner, name, not getattr(owner, name))
    assert fd.last_run(model).cuda_graph and len(captures) == 2 * before


def tripling(update):
    return lambda keys, values, *args, **keywords: update(keys, values * 3, *args, **keywords)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", ["cache", "layer"])
def test_a_replaced_method_of_a_passed_cache(where, mode):
    model, outputs = fd.patch(small("llama")), []
    for generate in (run, run_stock):
        cache = hf.DynamicCache(config=model.config)
        owner = cache if where == "cache" else cache.layers[1]
        owner.update = tripling(owner.update)
        outputs.append(generate(model, **prompts(), **CALL, **MODES[mode], **{CACHE: cache}))
    assert_alike(*outputs)
    assert_eager(model, ".update` has been replaced")


@WHEN
@pytest.mark.parametrize("owner", [hf.DynamicCache, hf.DynamicLayer])
def test_a_replaced_method_of_the_cache_s_class(owner, is_warm, monkeypatch):
    model, update = llama(is_warm), owner.update
    monkeypatch.setattr(owner, "update", lambda self, *args, **more: tripling(update.__get__(self))(*args, **more))
    compare(model, f"`{owner.__name__}.update` has been replaced", **prompts(), **CALL)


@pytest.mark.parametrize("beams", [1, 2])
def test_replaced_code_of_stock_s_processors_and_criteria_runs(beams, monkeypatch):
    monkeypatch.setattr(hf.RepetitionPenaltyLogitsProcessor, "__call__", lambda self, ids, scores: scores.flip(1))
    monkeypatch.setattr(hf.EosTokenCriteria, "__call__", lambda self, ids, scores, **_: ids[:, -1] % 5 == 0)
    compare(model := small("llama"), **prompts(), repetition_penalty=2.0, num_beams=beams, **DETAILS)
    assert fd.last_run(model).unfused == ("RepetitionPenaltyLogitsProcessor",)
