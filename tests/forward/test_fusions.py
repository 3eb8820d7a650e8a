"""The kernels that replace layers, inside whole models."""

import pytest
import torch

import hf_fastdecode as fd

from ..helpers import DEVICE, randint
from ..models import VOCAB, prompts, run
from .helpers import DETAILS, assert_fast, compare, fresh, run_stock, steps, with_lora


@pytest.fixture
def residuals(kernels, monkeypatch):
    """For each launch of the norm, whether it also added to the residual stream."""
    from hf_fastdecode.ops import layers

    seen, norm = [], layers.rms_norm

    def record(parts, residual, *args, **kwargs):
        seen.append(residual is not None)
        return norm(parts, residual, *args, **kwargs)

    monkeypatch.setattr(layers, "rms_norm", record)
    return seen


def logits_along_a_path(generate, model, rows):
    path = randint(VOCAB, 30, low=3).tolist()
    settings = steps(3) | {"prefix_allowed_tokens_fn": lambda row, ids: [path[len(ids)]]}
    return torch.stack(generate(model, **prompts(rows), **settings, **DETAILS, output_logits=True).logits)[1:]


@pytest.mark.parametrize(("name", "norms"), [("llama", 5), ("qwen3", 9), ("phi3", 5), ("gemma3", 13)])
def test_each_residual_is_added_by_the_next_norm(residuals, name, norms):
    compare(fresh(name), **prompts(), **steps(2), **DETAILS)
    assert (sum(residuals[-norms:]), len(residuals) % norms) == (4, 0)


def test_residuals_behind_lora_layers(residuals):
    compare(with_lora(fresh("llama")), **prompts(1), **steps(2), **DETAILS)
    assert sum(residuals[-5:]) == 4


@pytest.mark.parametrize("saved", ["norm", "post_attention_layernorm", "mlp"])
def test_residuals_are_left_to_the_model_where_peft_wraps_what_they_pass(residuals, saved):
    model = with_lora(fresh("llama"), target_modules=["v_proj"], modules_to_save=[saved])
    compare(model, **prompts(1), **steps(2), **DETAILS)
    assert residuals and not any(residuals)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_under_autocast_the_residual_stream_keeps_its_dtype(kernels, name):
    model = fd.patch(fresh(name))
    exact = logits_along_a_path(run_stock, model, 2)
    with torch.autocast(DEVICE.type, torch.float16):
        ours, stock = (logits_along_a_path(each, model, 2) for each in (run, run_stock))
    assert_fast(model)
    assert (ours - exact).norm() < 2 * (stock - exact).norm()


@pytest.mark.parametrize(("name", "changes"), [("llama", {"attention_bias": True, "mlp_bias": True}), ("gemma3", {})])
def test_several_rows_in_half_precision(kernels, launches, name, changes):
    model = fd.patch(fresh(name, **changes).half().float())
    exact = logits_along_a_path(run_stock, model, 3)
    ours, stock = (logits_along_a_path(each, model.half(), 3) for each in (run, run_stock))
    assert_fast(model)
    assert {"project", "project_gated"} <= set(launches)
    assert (ours - exact).norm() < 2 * (stock - exact).norm()
