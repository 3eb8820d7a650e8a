"""Recurrent layers and short convolutions, in whole calls."""

import copy
import inspect
import sys
import types

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.cache.states import StateSlots
from hf_fastdecode.engine.scheduler import Scheduler
from hf_fastdecode.hf import modeling_api
from hf_fastdecode.runner import prefill

from ..architectures import build
from ..engine.helpers import audited, ending_often, ragged, room_for
from ..engine.threads import together
from ..helpers import DEVICE
from ..models import prompts, run
from .helpers import (
    CACHE,
    DETAILS,
    MODES,
    assert_alike,
    compare,
    logits_along_a_path,
    plant,
    run_stock,
    steps,
)

pytestmark = pytest.mark.every_transformers
TYPES = ["qwen3_5_text", "falcon_h1", "mamba"]


def model_of(model_type="qwen3_5_text"):
    return build(model_type)[0]


def replay(model, own_prefill=None, **call):
    output = compare(model, "", **call)
    used = fd.last_run(model)
    assert used.cuda_graph and "eagerly" not in str(used), used
    assert own_prefill in str(used) if own_prefill else "own forward" not in str(used), used
    return output


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", TYPES)
def test_the_returned_states_are_stock_s(model_type, mode):
    replay(model := model_of(model_type), **prompts(), **MODES[mode], **DETAILS)
    assert fd.last_run(model).prefill_tokens == 3 + 5


@pytest.mark.parametrize("mode", MODES)
def test_a_step_that_ran_past_the_end_is_taken_back(mode):
    model, call = model_of(), prompts() | MODES[mode] | ending_often(24) | {"max_new_tokens": 30}
    output = replay(model, **call, **DETAILS)
    assert 1 < len(output.scores) < 30
    assert fd.last_run(model).decode_tokens == len(output.scores) * len(output.scores[0])


@pytest.mark.parametrize("resumes", [True, False], ids=["after the spare forward", "for good"])
def test_a_call_that_is_preempted_at_its_end_returns_stock_s_states(monkeypatch, resumes):
    model, call = model_of(), prompts() | ending_often(24) | {"max_new_tokens": 30} | DETAILS
    last, schedule = len(run_stock(model, **call).scores), Scheduler.schedule

    def preempting(scheduler, ready, stalled):
        if ready and ready[0].table["steps"].max() == last and len(scheduler.runner.kv):
            scheduler._preempt(0)
            scheduler._is_full = not resumes
        return schedule(scheduler, ready, stalled)

    monkeypatch.setattr(Scheduler, "schedule", preempting)
    replay(model, **call)
    assert "queued" in str(fd.last_run(model))


def test_one_token_needs_no_step():
    model = model_of()
    compare(model, "", **prompts(), **MODES["samples"], **steps(1), **DETAILS)
    assert fd.last_run(model).shared_cache


@pytest.mark.parametrize("settings", [{"do_sample": True, "num_return_sequences": 4}, {"num_beams": 2}])
def test_rows_share_their_prompt_s_slot_and_free_their_own(monkeypatch, settings):
    sizes, advance = [], StateSlots.advance

    def count(slots, rows):
        sizes.append([len({id(getattr(row, side)) for row in slots.rows}) for side in ("old", "new")])
        advance(slots, rows)

    monkeypatch.setattr(StateSlots, "advance", count)
    replay(model_of(), **prompts(4), **settings, **ending_often(16), max_new_tokens=30)
    assert sizes[0] == [4, 4 * max(settings.values())] and max(sizes[-1]) < sizes[0][1]


def begun(model, rows):
    """A cache that holds the start of a prompt, and the call that goes on from there."""
    inputs, cache = prompts(2, 8), hf.DynamicCache(config=model.config)
    with torch.no_grad():
        model(**{name: each[:, :5].repeat_interleave(rows, 0) for name, each in inputs.items()}, **{CACHE: cache})
    return cache, inputs


@pytest.mark.parametrize("beams", [1, 2])
def test_a_passed_cache_is_continued(beams):
    model = fd.patch(model_of(), require_graph=True)
    ours, inputs = begun(model, beams)
    theirs, layers = copy.deepcopy(ours), list(ours.layers)
    actual = run(model, **inputs, num_beams=beams, **{CACHE: ours})
    assert actual.tolist() == run_stock(model, **inputs, num_beams=beams, **{CACHE: theirs}).tolist()
    assert_alike(ours, theirs)
    assert ours.layers == layers


@pytest.mark.parametrize("mode", MODES)
def test_the_eager_forward_takes_the_states_over(mode):
    def change(ids, scores):
        model.model.norm.eps = 1e-6 if ids.shape[1] < 8 else 1e-2
        return scores

    model = model_of()
    model.model.norm.eps = 1e-6
    fd.patch(model)
    call = prompts() | MODES[mode] | steps(7) | DETAILS | {"logits_processor": [change]}
    actual, used = run(model, **call), fd.last_run(model)
    model.model.norm.eps = 1e-6
    assert_alike(actual, run_stock(model, **call))
    assert "After 4 tokens the forward ran eagerly" in str(used)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba2"])
def test_the_kernels_prefill_ragged_prompts_in_chunks(kernels, launches, monkeypatch, model_type):
    monkeypatch.setattr(prefill, "MOST_TOKENS", 45)
    replay(model := model_of(model_type), **ragged([38, 3, 20]), **steps(2), **DETAILS)
    assert fd.last_run(model).prefill_tokens == 61
    assert {"convolve_blocks", "scan_runs" if "mamba" in model_type else "delta_rule_runs"} <= set(launches)


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_larger_than_memory_is_split(mode):
    call = ragged([40, 9, 70, 33, 5, 60]) | MODES[mode] | ending_often(2) | {"max_new_tokens": 40, "min_new_tokens": 2}
    with room_for(24 if mode == "beams" else 12), audited() as slabs:
        replay(model := model_of(), **call)
    assert "queued" in str(fd.last_run(model)) and not any(each() is not None for each in slabs)


def test_a_long_prefill_holds_two_slots_at_a_time(monkeypatch):
    counts, own = [], prefill.run_chunk
    monkeypatch.setattr(prefill, "MOST_TOKENS", 32)
    monkeypatch.setattr(
        prefill, "run_chunk", lambda *args, **kw: counts.append(len(args[2].runs[0][0].states)) or own(*args, **kw)
    )
    replay(model_of(), **ragged([200]), **steps(1))
    assert len(counts) > 6 and max(counts) == 2


def test_threads_share_steps():
    model = fd.patch(model_of())
    calls = [ragged([5 + 20 * each], seed=each) | steps(4 + 3 * each) | DETAILS for each in range(3)]
    calls += [ragged([9, 20], seed=each) | steps(5 + each) | {"num_beams": 2} for each in range(2)]
    for call, (value, used) in zip(calls, together(model, *calls), strict=True):
        assert_alike(value, run_stock(model, **call), 11)
        assert used.most_calls > 1


def test_a_layer_that_padding_reaches_prefills_padded_batches_itself(monkeypatch):
    model = model_of()
    plant(monkeypatch, hf.models.qwen3_5.modeling_qwen3_5, "apply_mask_to_padding_states", lambda states, mask: states)
    replay(model, "padding reaches its recurrent layers", **prompts(), **DETAILS)
    replay(model, **prompts(1), **DETAILS)


def test_a_layer_whose_prefill_differs_from_its_steps_prefills_itself():
    model = model_of("mamba2")
    model.backbone.layers[0].mixer.time_step_limit = (1e-9, 100.0)  # which no probe would reach
    replay(model, "clamp their time steps", **prompts(), **DETAILS)


def test_hidden_states_are_returned():
    replay(model_of("lfm2"), **prompts(1), **DETAILS, output_hidden_states=True)


def test_explain_foresees_the_replay():
    assert fd.explain(model_of()).cuda_graph


def test_a_state_that_is_changed_after_its_layer_has_run_is_refused(monkeypatch):
    mixer, held = hf.models.mamba.modeling_mamba.MambaMixer, []
    own = mixer.forward

    def forward(self, hidden_states, *args, **kwargs):
        out = own(self, hidden_states, *args, **kwargs)
        cache = next(each for each in (*args, *kwargs.values()) if isinstance(each, hf.Cache))
        if self.layer_idx:
            held.pop().mul_(0.5)
        else:
            held.append(cache.layers[0].recurrent_states[0])
        return out

    plant(monkeypatch, mixer, "forward", forward)
    compare(model_of("mamba"), "after a later layer has begun", **prompts(), **DETAILS)


def wrapped(monkeypatch, name, function, package):
    """Makes Qwen3.5's function of this name as its file does, where `package` is None or has a `kernel`."""
    decorator = hf.integrations.hub_kernels.use_kernel_func_from_hub_with_fallback
    monkeypatch.setitem(sys.modules, "a_package", package)
    monkeypatch.setattr(hf.models.qwen3_5.modeling_qwen3_5, name, decorator("kernel", "a_package")(function))


@pytest.mark.parametrize("name", [modeling_api.CONVOLVE, modeling_api.DELTA_RULE])
def test_an_installed_package_s_kernel_is_left_out_of_the_step(monkeypatch, name):
    model, own = model_of(), modeling_api.pytorch_version(getattr(hf.models.qwen3_5.modeling_qwen3_5, name))

    def kernel(*args, **kwargs):
        args[0].sum().item()  # which no graph could hold
        return own(*args, **kwargs)

    kernel.__signature__ = inspect.signature(own)
    wrapped(monkeypatch, name, own, types.SimpleNamespace(kernel=kernel))
    replay(model, **prompts(), **DETAILS)


def test_a_rule_that_computes_something_else_runs_its_own_code(kernels, launches, monkeypatch):
    model, module = model_of(), hf.models.qwen3_5.modeling_qwen3_5
    plant(monkeypatch, module, "l2norm", lambda vectors, dim, eps: torch.nn.functional.normalize(vectors, dim=dim))
    replay(model, "no kernel takes several", **prompts(1), **steps(3), **DETAILS)
    assert "convolve" in launches and "delta_rule" not in launches


@pytest.mark.parametrize("model_type", ["qwen3_next", "kimi_linear"])
def test_attentions_are_returned(model_type):
    model = model_of(model_type)
    model.set_attn_implementation("eager")
    replay(model, **prompts(1), **steps(3), **DETAILS, output_attentions=True)


@pytest.mark.parametrize("model_type", ["qwen3_next", "kimi_linear", "mamba2"])
def test_under_autocast(model_type):
    model = fd.patch(model_of(model_type), require_graph=True)
    exact = logits_along_a_path(run_stock, model, prompts(2), 4)
    with torch.autocast(DEVICE.type, torch.float16):
        ours, stock = (logits_along_a_path(each, model, prompts(2), 4) for each in (run, run_stock))
    assert (ours - exact).norm() < 2 * (stock - exact).norm()
