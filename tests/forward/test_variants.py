"""Models that are a library's with a difference: subclasses, Liger, flash attention, and dynamic RoPE."""

import importlib.util

import pytest
import torch
import transformers as hf
from transformers.integrations import flash_attention
from transformers.models.llama import modeling_llama

import hf_fastdecode as fd

from ..helpers import DEVICE, ON_GPU
from ..models import prompts, run
from .helpers import DETAILS, assert_alike, compare, fresh, plant, run_stock, steps

pytestmark = pytest.mark.every_transformers
CALL = prompts() | steps(5) | DETAILS


def as_subclass(model, **members):
    model.__class__ = type("Mine", (type(model),), members)
    return model


@pytest.mark.parametrize("members", [{}, {"score": lambda self: 0, "save_pretrained": None, "note": 1}], ids=len)
def test_a_subclass_that_leaves_the_step_alone(members):
    model = as_subclass(fresh("qwen2"), **members)
    as_subclass(model.model.layers[0].mlp, **members)
    compare(model, **CALL)


@pytest.mark.parametrize(
    ("name", "where", "method"),
    [
        ("qwen2", "", "prepare_inputs_for_generation"),
        ("qwen2", "model.layers.0", "__call__"),
        ("gemma3", "model.norm", "_norm"),
    ],
)
def test_a_subclass_that_has_a_part_of_the_step_of_its_own(name, where, method):
    module = (model := fresh(name)).get_submodule(where)
    own = getattr(type(module), method)
    as_subclass(module, **{method: lambda *args, **kwargs: own(*args, **kwargs)})
    compare(model, f"has a `{method}` of its own", **CALL)


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs Liger")
@pytest.mark.parametrize("how", ["classes", "instance"])
def test_a_model_that_liger_has_patched(kernels, launches, how, monkeypatch):
    liger = importlib.import_module("liger_kernel.transformers")
    for owner, names in (
        (modeling_llama, ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP")),
        (modeling_llama.LlamaForCausalLM, ("forward",)),
    ):
        for name in names:  # so that they are put back
            monkeypatch.setattr(owner, name, getattr(owner, name))
    if not ON_GPU:  # Liger's kernels do not run in the interpreter.
        rotate, functional = modeling_llama.apply_rotary_pos_emb, torch.nn.functional
        for function, same in (
            (
                liger.rms_norm.LigerRMSNormFunction,
                lambda x, gain, eps, *_: functional.rms_norm(x, gain.shape, gain, eps),
            ),
            (liger.swiglu.LigerSiLUMulFunction, lambda gates, ups, *_: functional.silu(gates) * ups),
        ):
            monkeypatch.setattr(function, "apply", same)
        plant(monkeypatch, liger.rope, "dispatch", lambda name, *arguments: rotate(*arguments[:4]))
    model = fresh("llama") if how == "instance" else None
    liger.apply_liger_kernel_to_llama(model=model)
    model, call = fd.patch(model or fresh("llama"), require_graph=True), prompts(1) | steps(3) | DETAILS
    assert "Liger" in model.model.norm._get_name()
    assert_alike(run(model, **call), run_stock(model, **call))
    assert fd.last_run(model).cuda_graph and "normalise" in launches


@pytest.fixture
def hub_attention(monkeypatch):
    """Registers a name as transformers does for a kernel from the Hub, with PyTorch in the kernel's place."""

    def kernel(queries, keys, values, mask, *, softmax_scale, sliding_window=None, **others):
        distance = torch.arange(keys.shape[1], device=DEVICE)
        distance = distance[-queries.shape[1] :, None] - distance
        seen = (distance >= 0) & (distance < (sliding_window or keys.shape[1]))
        seen = seen if mask is None else (seen & mask.bool()[:, None, None, -keys.shape[1] :]) | (distance == 0)
        heads = (each.transpose(1, 2) for each in (queries, keys, values))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads, seen, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    name = "kernels-community/flash-attn2"
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", kernel)
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, name, flash_attention.flash_attention_forward)
    masks = hf.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, name, masks["flash_attention_2"])
    return name


def test_flash_attention_from_the_hub(hub_attention):
    model = fresh("gemma3")
    model.config._attn_implementation = hub_attention
    compare(model, **CALL | steps(12))
    model.config.sliding_window *= 2  # which the mask follows, and the layers do not
    compare(model, None, "disagree about the sliding window", **CALL)


LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
ROPES = {
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 12},
    "long": {"rope_parameters": LONG | {"original_max_position_embeddings": 12}, "max_position_embeddings": 48},
}


@pytest.mark.parametrize("rope", ROPES)
def test_rope_that_follows_the_length_is_replayed_for_as_long_as_it_stays(rope, captures):
    ours, stock = fd.patch(fresh("llama", **ROPES[rope])), fresh("llama", **ROPES[rope])
    for length, count, replayed in [
        (5, 8, 7),
        (5, 12, 7),
        (14, 5, 4 if rope == "long" else 2),
        (12, 3, None),
        (5, 8, 7),
    ]:
        call = prompts(2, length) | steps(count) | DETAILS
        assert_alike(run(ours, **call), run(stock, **call))
        used = fd.last_run(ours)
        changes = [each for each in used.reasons if "rotary embedding changes" in each]
        if replayed is not None:
            assert used.cuda_graph == bool(replayed) and bool(changes) == (replayed < count - 1)
            assert not (changes and replayed) or f"After {replayed + 1} tokens" in changes[0]
    assert len(captures) == 1


def test_phi_3_with_long_rope_short_of_its_switch():
    model = fresh("phi3", rope_parameters=LONG, original_max_position_embeddings=64, max_position_embeddings=256)
    compare(model, "", **CALL)
    assert fd.last_run(model).cuda_graph and not any("eagerly" in each for each in fd.last_run(model).reasons)
