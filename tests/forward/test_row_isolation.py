"""One row never changes another's result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama import modeling_llama

import hf_fastdecode as fd
from hf_fastdecode.cache.kv_cache import PAGE

from .. import architectures
from ..helpers import DEVICE, randint, randn
from ..models import VOCAB, prompts, run
from ..speculation.helpers import knowing
from .helpers import DETAILS, MODES, assert_fast, compare, fresh, plant, run_stock, steps

HUGE = VOCAB - 1  # the token whose values overflow
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def overflowing(name="llama"):
    """In float16. Only `HUGE` has a first feature, and the first layer's values multiply that past the range."""
    model = fresh(name) if name == "llama" else architectures.build(name)[0]
    attention = model.model.layers[0].self_attn
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[HUGE, 0] = 100
        (attention.v_proj if name == "llama" else attention.kv_a_proj_with_mqa).weight[:2, 0] = 60_000
    return model.half()


def sharing(shared, own=3):
    """Three prompts with one beginning, of which the first has `HUGE` after that."""
    ids = randint(HUGE, 3, shared + own, low=3)
    ids[:, :shared] = ids[0, :shared].clone()
    ids[0, shared + 1] = HUGE
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def spoilt_rows(generate, model, **call):
    return torch.stack(generate(model, **call, **LOGITS).logits).isnan().any(2).tolist()


def assert_only_the_first_row_overflows(model, inputs):
    call = inputs | steps(2) | {"suppress_tokens": [HUGE]}
    run(fd.patch(model), **prompts(1, 3), **steps(2))  # so that the replay has been checked on finite logits
    assert spoilt_rows(run, model, **call) == spoilt_rows(run_stock, model, **call) == [[True, False, False]] * 2
    assert_fast(model)


@pytest.mark.every_triton
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_an_overflow_stays_off_a_shared_page(backend_of_replay, name):
    assert_only_the_first_row_overflows(overflowing(name), sharing(PAGE + 1))


@given(shared=st.integers(0, 3 * PAGE), own=st.integers(2, PAGE))
def test_an_overflow_stays_in_its_row_wherever_it_comes(shared, own):
    assert_only_the_first_row_overflows(overflowing(), sharing(shared, own))


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_an_overflow_in_one_sample_spares_the_others_of_its_prompt(backend_of_replay, name):
    path = torch.tensor([[HUGE, 5, 5], [6, 5, 5]], device=DEVICE)

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, path[:, ids.shape[1] - 5, None], 0.0)

    model, call = fd.patch(overflowing(name)), prompts(1) | steps(3) | MODES["samples"] | {"logits_processor": [force]}
    assert spoilt_rows(run, model, **call) == spoilt_rows(run_stock, model, **call) == [[0, 0], [1, 0], [1, 0]]
    assert_fast(model)


def test_a_draft_that_overflows_is_only_a_wrong_draft(backend_of_replay):
    model, call = fd.patch(overflowing()), prompts(1) | steps(4) | {"suppress_tokens": [HUGE]}
    expected = run(model, **call)
    with knowing(torch.full((1, 20), HUGE, device=DEVICE)):
        assert run(model, **call, speculate=True, speculate_tokens=1).tolist() == expected.tolist()
    assert fd.last_run(model).drafted and not fd.last_run(model).accepted


def test_drafts_keep_an_overflow_off_a_shared_page():
    model, call = (
        fd.patch(overflowing()),
        sharing(PAGE + 1) | steps(4) | {"output_logprobs": True, "suppress_tokens": [HUGE]},
    )
    run(model, **prompts(1, 3), **steps(2))
    assert run(model, **call, speculate=True).logprobs.isnan().any(1).tolist() == [True, False, False]
    assert fd.last_run(model).drafted


MIXES = "depends on the other rows"


@pytest.mark.parametrize("mode", MODES)
def test_an_adapter_that_mixes_rows_is_found_before_it_is_trained(mode):
    peft = pytest.importorskip("peft")
    if not hasattr(peft, "LilyConfig"):
        pytest.skip("needs a newer PEFT")
    model = peft.get_peft_model(fresh("llama"), peft.LilyConfig(r=4, target_modules=["q_proj", "down_proj"])).eval()
    call = prompts(3, 9) | steps(6) | MODES[mode] | DETAILS
    untrained = compare(model, None, MIXES, **call)
    with torch.no_grad():
        for seed, weight in enumerate(each for each in model.parameters() if each.requires_grad):
            weight += randn(*weight.shape, scale=0.5, seed=seed)
    assert not torch.equal(compare(model, None, MIXES, **call).scores[0], untrained.scores[0])


def test_nvfp4_with_one_scale_for_the_batch(monkeypatch):
    """torchao quantises the inputs. Only its product is stood in for, which needs compute capability 10.0."""
    formats = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    monkeypatch.setattr(formats, "_addmm_nvfp4_dispatch", lambda a, b, op, bias=None: a.dequantize() @ b.dequantize())
    model, inputs = fresh("llama").bfloat16(), formats.QuantizeTensorToNVFP4Kwargs(use_dynamic_per_tensor_scale=True)
    layer = model.model.layers[0].mlp.up_proj
    weight = formats.NVFP4Tensor.to_nvfp4(layer.weight.detach(), act_quant_kwargs=inputs)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    compare(model, "", **prompts(3), **steps(4))
    assert MIXES in str(fd.last_run(model))


def over_rows(states):
    return states.mean((0, 1))


def by_a_vote(states):
    """No NaN passes through this, and at first it is multiplied by zero."""
    return states * (states > 0).sum((0, 1))


@pytest.mark.parametrize("mix", [over_rows, by_a_vote])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_layer_that_mixes_rows_is_named(mix, layer, monkeypatch):
    def forward(self, inputs):
        out = self.down_proj(self.act_fn(self.gate_proj(inputs)) * self.up_proj(inputs))
        return out if self.share is None else out + self.share * mix(inputs)

    plant(monkeypatch, modeling_llama.LlamaMLP, "forward", forward)
    model = fresh("llama")
    for index, each in enumerate(model.model.layers):
        each.mlp.register_buffer("share", torch.zeros((), device=DEVICE) if index == layer else None)
    compare(model, None, MIXES, **prompts(), **steps(3))


def test_a_layer_that_mixes_a_row_s_tokens_leaves_the_prefill_to_the_model(monkeypatch):
    def forward(self, inputs):
        return self.down_proj(self.up_proj(inputs + 1e-6 * inputs.mean(1, keepdim=True)))

    plant(monkeypatch, modeling_llama.LlamaMLP, "forward", forward)
    compare(model := fresh("llama"), "", **prompts(), **steps(3), **DETAILS)
    assert fd.last_run(model).cuda_graph and MIXES in fd.last_run(model).reasons[0]
