"""What cannot be replayed runs eagerly, gives stock's results, and says why."""

import copy
import functools
import gc

import pytest
import torch
import transformers as hf
from transformers.models.llama import modeling_llama

import hf_fastdecode as fd
from hf_fastdecode.cache.kv_cache import ImportedKV, KVCache
from hf_fastdecode.cache.pages import Layer
from hf_fastdecode.fallbacks import Unsupported
from hf_fastdecode.runner import checks
from hf_fastdecode.runner.checks import check_imported
from hf_fastdecode.runner.step_graph import StepGraph

from ..helpers import DEVICE, ON_GPU, assert_same_bits
from ..models import VOCAB, build, prompts, run
from .helpers import (
    CACHE,
    DETAILS,
    assert_alike,
    assert_eager,
    assert_fast,
    compare,
    fresh,
    run_stock,
    small,
    steps,
)

pytestmark = pytest.mark.every_transformers
CALL = steps(6) | DETAILS
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


@pytest.mark.skipif(ON_GPU, reason="needs the CPU")
def test_the_cpu_runs_the_model_s_own_forward(monkeypatch):
    monkeypatch.delenv("HF_FASTDECODE_BACKEND")
    compare(small("llama"), "the inputs are on cpu", **prompts(), **CALL)


def test_fast_forward_off_keeps_the_bits_and_gives_no_reason():
    model = fd.patch(small("llama"), fast_forward=False)
    ours, stock = (each(model, **prompts(), **CALL, output_logits=True).logits for each in (run, run_stock))
    assert_same_bits(ours, stock)
    used = fd.last_run(model)
    assert not (used.cuda_graph or used.shared_cache or any("forward" in reason for reason in used.reasons))


@pytest.mark.gpu
def test_a_gpu_without_triton(monkeypatch):
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    compare(small("llama"), "needs compiled Triton kernels", **prompts(), **CALL, num_beams=2)


@pytest.mark.parametrize(
    ("keywords", "because"),
    [
        ({"use_cache": False}, "`use_cache` is off"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
    ],
    ids=["no cache", "static cache"],
)
def test_a_keyword(keywords, because):
    compare(small("gpt2"), because, **prompts(), **steps(4), **keywords)


@pytest.mark.gpu
def test_an_offloaded_cache(monkeypatch):
    """Stock fetches a layer back without waiting for its copy to the host, so on a busy GPU it does not repeat."""
    offload = hf.Cache.offload
    monkeypatch.setattr(hf.Cache, "offload", lambda *args: offload(*args) or torch.cuda.synchronize())
    compare(small("gpt2"), "offloaded", **prompts(), **steps(4), cache_implementation="offloaded")


def test_an_encoder_input_that_is_all_padding():
    inputs = prompts()
    inputs["attention_mask"][1] = 0
    compare(small("t5"), "hides the whole input", **inputs, **CALL)


def test_a_window_that_was_changed_in_the_config_alone_is_followed():
    compare(model := fresh("gemma3"), **prompts(), **CALL)
    model.config.sliding_window *= 2
    compare(model, **prompts(), **steps(15), **DETAILS)


@pytest.mark.parametrize(("items", "positions", "because"), [(1, 3, "batch size"), (2, 4, "another length")])
def test_the_kernel_is_never_pointed_at_shapes_that_do_not_fit(items, positions, because):
    keys, mask = torch.zeros(2, 1, 3, 8), torch.ones(2, 4, dtype=torch.bool)
    kv = KVCache((Layer(1, 8, keys.dtype), Layer(1, 8, keys.dtype, grows=False)), keys.device)
    kv.import_kv(
        [ImportedKV(keys, keys, mask[:, :3]), ImportedKV(keys[:items], keys[:items], mask[:items, :positions])], 1
    )
    with pytest.raises(Unsupported, match=because):
        check_imported(kv, 3)


def test_float64():
    compare(fresh("llama").double(), "torch.float64", **prompts(), **steps(4))


class Doubling(torch.nn.Module):
    def forward(self, inputs):
        return inputs * 2


class Packed(torch.nn.Parameter):
    pass


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def replace(owner, name, because):
    return lambda model, patch: patch.setattr(owner(model), name, wrapped(getattr(owner(model), name))), because


TAMPERING = {
    "layer": (
        lambda model, patch: patch.setattr(model.model, "norm", Doubling()),
        "Doubling, which has a `forward` of its own",
    ),
    "weight": (
        lambda model, patch: patch.setattr(model.lm_head, "weight", Packed(model.lm_head.weight.data)),
        "Packed",
    ),
    "quantiser": (lambda model, patch: patch.setattr(model, "hf_quantizer", Quantiser(), False), "quantised"),
    "instance": replace(lambda model: model.lm_head, "forward", "`forward` of `lm_head`"),
    "class": replace(lambda model: modeling_llama.LlamaRMSNorm, "forward", "`LlamaRMSNorm.forward`"),
    "function": replace(lambda model: modeling_llama, "rotate_half", "`rotate_half`"),
    "inputs": replace(lambda model: model, "prepare_inputs_for_generation", "`prepare_inputs_for_generation`"),
}


class Quantiser:
    is_compileable = False


@pytest.mark.parametrize("name", TAMPERING)
def test_other_code_in_the_model(name, monkeypatch):
    tamper, because = TAMPERING[name]
    compare(model := fresh("llama"), **prompts(), **CALL)
    tamper(model, monkeypatch)
    compare(model, because, **prompts(), **CALL)


def test_an_attention_function_of_one_s_own(monkeypatch):
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "mine", wrapped(hf.AttentionInterface()["sdpa"]))
    compare(fresh("llama", attn_implementation="mine"), "'mine'", **prompts(1), **CALL)


def test_offloading():
    from accelerate import cpu_offload

    compare(cpu_offload(fresh("llama"), DEVICE), "accelerate", **prompts(), **CALL)


def test_an_adapter_with_virtual_tokens():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(fresh("llama"), config).eval()
    compare(model, "virtual tokens", **prompts(), **CALL)


@pytest.mark.parametrize("name", ["llama", "mistral", "bart"])
def test_a_step_that_disagrees_with_the_model_is_not_used_or_tried_again(name, monkeypatch):
    step, steps_taken = StepGraph.compute, []
    monkeypatch.setattr(StepGraph, "compute", lambda *args: steps_taken.append(None) or step(*args) * 1.01)
    for is_first in (True, False):
        steps_taken.clear()
        compare(small(name), "other logits than the model's own", **prompts(), **steps(12), **DETAILS, num_beams=3)
        assert bool(steps_taken) == is_first


def test_a_model_that_blows_rounding_up_may_differ_by_that_much(monkeypatch):
    model, nudged, enter = build("qwen3", layers=12).bfloat16(), [], checks._Nudged.__enter__
    for layer in model.model.layers:
        layer.self_attn.scaling = 8.0
    monkeypatch.setattr(checks._Nudged, "__enter__", lambda mode: nudged.append(None) or enter(mode))
    run(fd.patch(model), **prompts(1, 40), **steps(3))
    assert_fast(model)
    assert nudged


@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 0.1), (torch.bfloat16, 0.4)], ids=str)
def test_a_step_that_disagrees_is_refused_in_half_precision_too(dtype, error, monkeypatch):
    model, step = fd.patch(fresh("llama").to(dtype)), StepGraph.compute
    run(model, **prompts(1), **steps(3))
    assert_fast(model)
    monkeypatch.setattr(StepGraph, "compute", lambda *args: step(*args) * (1 + error))
    fd.unpatch(model)
    run(fd.patch(model), **prompts(1), **steps(3))
    assert_eager(model, "other logits than the model's own")


def test_a_step_that_reads_the_device_is_not_replayed(monkeypatch):
    step = StepGraph.compute
    monkeypatch.setattr(StepGraph, "compute", lambda *args: step(*args) + step(*args).sum().item() * 0)
    compare(small("llama"), "capturing the step failed", **prompts(), **CALL)


def test_no_memory_for_the_buffers_is_not_held_against_the_next_call(monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(StepGraph, "compute", exhausted)
        compare(small("llama"), "no memory", **prompts(), **CALL, do_sample=True, num_return_sequences=2)
    compare(small("llama"), **prompts(), **CALL, do_sample=True, num_return_sequences=2)


@pytest.mark.gpu
def test_memory_that_the_allocator_hoards_does_not_stop_a_capture():
    model = fresh("llama", vocab_size=2**18)
    compare(model, **prompts(1), **steps(2))
    torch.cuda.empty_cache()
    [torch.empty(2**24, device=DEVICE) for _ in range(16)]  # freed at once, and kept by the allocator
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**24) / total)
    try:
        compare(model, **prompts(64), **steps(2))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [lambda logits: logits.sum().item(), lambda logits: 1 / 0], ids=["read", "raise"])
def test_a_failed_capture_leaves_the_device_and_its_generator_usable(fault, monkeypatch):
    def pools():
        return {each["segment_pool_id"] for each in torch.cuda.memory_snapshot()}

    compare(kept := fresh("llama"), **prompts(), **CALL)
    step, before = StepGraph.compute, pools()

    def faulty(*args):
        logits = step(*args)
        return fault(logits) if torch.cuda.is_current_stream_capturing() else logits

    with monkeypatch.context() as patch:
        patch.setattr(StepGraph, "compute", faulty)
        compare(small("llama"), "capturing the step failed", **prompts(), **CALL, do_sample=True)
    torch.empty(2**28, device=DEVICE)
    reserved = torch.cuda.memory_reserved()
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
    assert pools() <= before
    for model in (kept, fresh("llama")):
        compare(model, **prompts(), **CALL, do_sample=True)


def test_logits_that_are_not_finite_prove_nothing_about_a_graph():
    model = fresh("llama")
    model.lm_head.weight.data[7] = torch.nan
    compare(model, "not finite", **prompts(), **steps(3))
    model.lm_head.weight.data[7] = 0.0
    compare(model, **prompts(), **steps(3))


@pytest.mark.parametrize("length", [5, 9, 12])
def test_phi_3_drops_its_cache_where_stock_does(length):
    model = fresh("phi3", original_max_position_embeddings=9)
    compare(model, None if length > 9 else "", **prompts(1, length), **steps(8), **DETAILS, num_beams=2)
    assert any("`original_max_position_embeddings`" in each for each in fd.last_run(model).reasons) == (length <= 9)


def test_no_step_runs_past_the_last_position():
    """The call ends on an EOS in the last position that the model has, with `max_new_tokens` far beyond."""
    model = fresh("gpt2", n_positions=11)
    last = int(run(model, **prompts(1), **steps(7))[0, -1])
    bias = {"sequence_bias": [[[last], 100.0]], "min_new_tokens": 6, "eos_token_id": last}
    assert compare(model, **prompts(1), **bias, max_new_tokens=50).shape[1] == 12


def test_a_passed_cache_that_differs_among_beams():
    model = small("llama")
    first = run(model, **prompts(1), **steps(4), do_sample=True, num_return_sequences=2, **DETAILS)
    fd.patch(model)

    def carry_on(call, **keywords):
        return call(model, input_ids=first.sequences[:1], **{CACHE: copy.deepcopy(first[CACHE])}, **CALL, **keywords)

    for keywords, shared in [({"num_beams": 2}, False), ({"do_sample": True, "num_return_sequences": 2}, True)]:
        assert_alike(carry_on(run, **keywords), carry_on(run_stock, **keywords))
        assert fd.last_run(model).shared_cache == shared


def test_a_prefill_that_disagrees_with_the_model_leaves_the_prompts_to_the_model(monkeypatch):
    step = StepGraph.compute
    monkeypatch.setattr(StepGraph, "compute", lambda self, model: step(self, model) * (1.01 if self.shape.picks else 1))
    compare(model := small("llama"), "", **prompts(), **CALL)
    assert fd.last_run(model).cuda_graph
    assert (
        "prefill ran through the model's own forward" in fd.last_run(model).reasons[0]
        and fd.last_run(model).prefill_tokens == 10
    )


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("CUDA error: out of memory")], ids=range(2))
def test_a_later_shape_that_cannot_be_captured_runs_without_a_graph(error, monkeypatch):
    def exhausted(*args):
        raise error

    compare(model := small("llama"), **prompts(), **CALL)
    with monkeypatch.context() as patch:
        patch.setattr("hf_fastdecode.runner.graphs.Graph", exhausted)
        compare(model, "", **prompts(3), **CALL)
        assert "in part" in str(fd.last_run(model)) and "no memory" in fd.last_run(model).reasons[0]
        with pytest.raises(RuntimeError, match=r"require_graph=True.*no memory"):
            run(fd.patch(model, require_graph=True), **prompts(3), **CALL)
    compare(model, **prompts(3), **CALL)
