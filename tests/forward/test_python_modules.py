"""A module that fails the proof runs as Python between the pieces of a replayed step."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import hf_fastdecode as fd

from .. import architectures
from ..models import prompts, run
from .helpers import DETAILS, MODES, compare, fresh, plant, small, steps

pytestmark = pytest.mark.every_transformers
CALL = steps(6) | DETAILS


@pytest.mark.parametrize("mode", MODES)
def test_attention_on_a_cache_with_an_index_of_its_keys(mode):
    model = architectures.build("deepseek_v32")[0]
    run(fd.patch(model, require_graph=True), **prompts())
    compare(model, None, "`model.layers.0.self_attn` and 1 more", **prompts(), **CALL, **MODES[mode])
    used = fd.last_run(model)
    assert (
        used.python_modules
        == fd.explain(model).python_modules
        == ("model.layers.0.self_attn", "model.layers.1.self_attn")
    )
    assert not used.shared_cache and "yes, the forward was replayed in pieces" in str(used)


@pytest.mark.parametrize("mode", MODES)
def test_experts_that_count_on_the_host_leave_the_attention_on_pages(mode):
    model, _, inputs = architectures.build("switch_transformers")
    compare(model, None, "on the host", **inputs, **CALL, **MODES[mode])
    assert fd.last_run(model).shared_cache and all(".mlp" in each for each in fd.last_run(model).python_modules)


@pytest.mark.parametrize(
    ("name", "changes", "because"),
    [
        ("llama", {"head_dim": 520}, "up to 512"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gpt2", {"reorder_and_upcast_attn": True, "attn_implementation": "eager"}, "reads the cached keys itself"),
    ],
    ids=["wide heads", "bidirectional", "upcast"],
)
def test_attention_that_the_kernel_does_not_compute(name, changes, because):
    compare(fresh(name, **changes), None, because, **prompts(), **CALL, num_beams=2)


def test_an_input_that_the_step_reads():
    compare(
        model := small("gpt2"),
        None,
        "`token_type_ids` was given",
        **prompts(),
        **CALL,
        token_type_ids=prompts()["attention_mask"],
    )
    assert not fd.last_run(model).python_modules


@pytest.mark.parametrize("uses_cache", [False, True])
def test_a_result_that_changes_its_shape_in_mid_call(uses_cache, monkeypatch):
    own, steps_made = modeling_llama.LlamaMLP.forward, []

    def forward(self, inputs):
        out = own(self, inputs)
        return out.sum(2, keepdim=True) if inputs.sum().item() != 0 and len(steps_made) % 6 > 2 else out

    def count(ids, scores):
        steps_made.append(None)
        return ids[:, 0] < 0

    plant(monkeypatch, modeling_llama.LlamaMLP, "forward", forward)
    model = fresh("llama", head_dim=520) if uses_cache else fresh("llama")
    compare(model, "", **prompts(), **CALL, stopping_criteria=[count])
    assert "After 3 tokens" in str(fd.last_run(model)) and "returned a tensor of another shape" in str(
        fd.last_run(model)
    )


def test_hooks_on_such_a_model():
    on_pages, _, inputs = architectures.build("switch_transformers")
    for model, because in (
        (on_pages, {"stepwise_because": "hooks"}),
        (fresh("llama", head_dim=520), {"eager_because": "hooks"}),
    ):
        model.get_output_embeddings().register_forward_hook(lambda module, args, output: torch.roll(output, 1, -1))
        compare(model, **because, **inputs if model is on_pages else prompts(), **CALL)
