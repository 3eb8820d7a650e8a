"""Faults are planted in transformers' own code, where no guard looks for them. The proof must find each."""

import pytest
import torch
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import hf_fastdecode as fd
from hf_fastdecode.model.patched import PatchedCopy
from hf_fastdecode.runner.step_graph import StepGraph

from .. import architectures
from ..helpers import DEVICE, random_state
from ..models import prompts, run
from .helpers import (
    CACHE,
    DETAILS,
    assert_eager,
    assert_fast,
    assert_stepwise,
    compare,
    fresh,
    logits_along_a_path,
    plant,
    run_stock,
    steps,
)

pytestmark = pytest.mark.every_transformers
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
FAINT = 1 + 2**-20  # No comparison of logits could see a factor like this.


def cache_in(keywords):
    return keywords[CACHE]


def branches_on_the_length(self, states, keywords):
    return states * 2 if cache_in(keywords).get_seq_length() > 20 else states


def branches_on_the_mask_s_shape(self, states, keywords):
    mask = keywords["attention_mask"]
    return states * 2 if mask is not None and mask.shape[-1] > 20 else states


def reads_on_the_host(self, states, keywords):
    return states * (FAINT if states.sum().item() > 0 else 1.0)


def makes_a_list(self, states, keywords):
    return states * (FAINT if states[0, 0].tolist()[0] > 0 else 1.0)


def selects_by_a_mask(self, states, keywords):
    return states + states[states > 0].sum() * 0


def draws(self, states, keywords):
    return states + torch.rand_like(states) * (FAINT - 1)


def writes_a_buffer(self, states, keywords):
    return states * self.factor.mul_(FAINT).to(states.dtype)


def replaces_a_buffer(self, states, keywords):
    self.factor = self.factor * FAINT
    return states


def counts(self, states, keywords):
    self.calls.append(None)
    return states * 2 if len(self.calls) > 9 else states


def reads_a_stray_tensor(self, states, keywords, stray=torch.ones((), device=DEVICE)):  # noqa: B008
    return states * stray


FAULTS = {
    branches_on_the_length: "reads the length on the host",
    branches_on_the_mask_s_shape: "operations change with the length",
    reads_on_the_host: "reads a tensor's values on the host",
    makes_a_list: "reads a tensor's values on the host",
    selects_by_a_mask: "reads a tensor's values on the host",
    draws: "draws random numbers",
    writes_a_buffer: "writes into a weight, a buffer or an input",
    replaces_a_buffer: "changes `factor` of a LlamaDecoderLayer",
    counts: "changes `calls` of a LlamaDecoderLayer",
    reads_a_stray_tensor: "neither a weight nor an input",
}
HAVE_EFFECTS = (branches_on_the_mask_s_shape, draws, writes_a_buffer, replaces_a_buffer, counts)  # or name no module


def with_state(dtype):
    model = fresh("llama").to(dtype)
    for layer in model.model.layers:
        layer.register_buffer("factor", torch.ones((), device=DEVICE))
        layer.calls = []
    return model


@DTYPES
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_is_refused_before_it_has_any_effect(fault, dtype, monkeypatch):
    def forward(self, hidden_states, **keywords):
        return fault(self, hidden_states + self.self_attn(hidden_states, **keywords)[0], keywords)

    plant(monkeypatch, modeling_llama.LlamaDecoderLayer, "forward", forward)
    call, ours, stock = prompts() | steps(24) | {"do_sample": True}, with_state(dtype), with_state(dtype)
    expected, state = run(stock, **call), random_state()
    assert torch.equal(run(fd.patch(ours), **call), expected) and torch.equal(random_state(), state)
    (assert_eager if fault in HAVE_EFFECTS else assert_stepwise)(ours, FAULTS[fault])
    for first, second in zip(ours.model.layers, stock.model.layers, strict=True):
        assert first.calls == second.calls and first.factor == second.factor


@pytest.fixture
def queries(monkeypatch):
    """What the steps have asked of the attention."""
    compute, seen = StepGraph.compute, []

    def noting(step, model):
        def attend(layer, query):
            seen.append(query)
            return step.attention(layer, query)

        return compute(step, lambda given: model(given._replace(attend=attend)))

    monkeypatch.setattr(StepGraph, "compute", noting)
    return seen


def assert_near_stock(model, count):
    ours, stock = (logits_along_a_path(each, fd.patch(model), prompts(), count) for each in (run, run_stock))
    assert fd.last_run(model).cuda_graph
    assert (ours - stock).norm() < (1e-4 if model.dtype == torch.float32 else 0.1) * stock.norm()


@DTYPES
@pytest.mark.parametrize("is_planted", [False, True])
def test_rope_is_fused_only_if_it_is_the_kernel_s(kernels, queries, is_planted, dtype, monkeypatch):
    def one_pair_backwards(vectors):
        low, high = vectors.chunk(2, -1)
        return torch.cat([-high[..., :-1], high[..., -1:], low], -1)  # the slowest, which a short call hardly turns

    if is_planted:
        plant(monkeypatch, modeling_llama, "rotate_half", one_pair_backwards)
    assert_near_stock(fresh("llama").to(dtype), 3)
    assert {each.queries.cos is None for each in queries} == {is_planted}


@DTYPES
def test_chunks_are_not_taken_for_a_window(queries, dtype):
    model = architectures.build("llama4_text")[0].to(dtype)
    for layer in model.model.layers:  # Rounding could choose other experts.
        layer.feed_forward.router.top_k = layer.feed_forward.router.num_experts
    assert_near_stock(model, 3 * architectures.WINDOW)
    assert {(each.window, each.chunked) for each in queries} == {(architectures.WINDOW, True), (None, False)}


@DTYPES
def test_a_window_that_is_really_chunks_is_refused_while_a_call_is_still_inside_the_first(dtype, monkeypatch):
    def overlay(size):
        return lambda row, head, query, key: key // size == query // size

    plant(monkeypatch, masking_utils, "sliding_window_overlay", overlay)
    model = fresh("mistral", sliding_window=4096).to(dtype)
    compare(model, None, "neither full, sliding nor chunked", **prompts(), **steps(4))


@DTYPES
def test_an_attention_function_that_computes_something_else_is_refused(dtype, monkeypatch):
    own = modeling_llama.eager_attention_forward

    def clipped(module, queries, *args, **keywords):
        return own(module, queries.clamp(-8, 8), *args, **keywords)

    plant(monkeypatch, modeling_llama, "eager_attention_forward", clipped)
    compare(fresh("llama", attn_implementation="eager").to(dtype), None, "computes something", **prompts(), **steps(4))


def test_a_step_that_calls_the_encoder_is_refused(monkeypatch):
    model = fresh("t5")
    own = type(model).forward

    def forward(self, **keywords):
        self.encoder(keywords["decoder_input_ids"])
        return own(self, **keywords)

    forward.__signature__ = None
    plant(monkeypatch, type(model), "forward", forward)
    compare(model, "calls a T5Stack", input_ids=prompts()["input_ids"], **steps(3))


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_the_proof_is_paid_once_for_a_model(name, monkeypatch):
    call, traces = PatchedCopy.__call__, []
    monkeypatch.setattr(
        PatchedCopy,
        "__call__",
        lambda self, step, **more: traces.append(step.layers is None) or call(self, step, **more),
    )
    compare(model := fresh(name), **prompts(), **steps(3))
    assert sum(traces) == (8 if name == "llama" else 4)  # two traces and two runs with NaN, of a step and of a prefill
    traces.clear()
    for rows, settings in [(1, {}), (5, {"num_beams": 2}), (3, {"do_sample": True})]:
        compare(model, **prompts(rows, 9), **steps(3), **settings)
    assert traces and not any(traces)


def test_the_proof_holds_in_inference_mode():
    with torch.inference_mode():
        compare(fresh("gemma3"), **prompts(), **steps(4), **DETAILS)


@pytest.mark.parametrize("model_type", ["m2m_100", "opt", "bert"])
def test_the_end_of_a_table_of_positions_is_found(model_type):
    model, _, inputs = architectures.build(model_type)
    last = 129 if model.config.is_encoder_decoder else 124
    run(fd.patch(model), **inputs, **steps(last))
    assert_fast(model)
    reason = fd.explain(model, **inputs, **steps(last + 1)).reasons[0]
    assert f"After {last} tokens" in reason and "last position" in reason


def test_a_table_that_grows_is_left_to_the_model_from_there_on():
    model, _, inputs = architectures.build("m2m_100")
    compare(model, "", **inputs, **steps(133), **DETAILS)
    assert fd.last_run(model).cuda_graph and "last position" in fd.last_run(model).reasons[0]
