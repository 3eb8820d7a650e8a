"""Compiled models, other caches, PyTorch's modes, and machines on which Triton cannot run."""

import contextlib
import sys

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.hf import loops
from hf_fastdecode.ops import backend
from hf_fastdecode.ops.device_profile import CARDS

from ..helpers import DEVICE, ON_GPU
from ..models import assert_as_stock, assert_same_output, build, prompts, run, tiny

pytestmark = pytest.mark.every_transformers

MODES = pytest.mark.parametrize(
    "mode", [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}], ids=["greedy", "sampling", "beams"]
)


@MODES
@pytest.mark.parametrize("cache", ["static", "dynamic", pytest.param("offloaded", marks=pytest.mark.gpu)])
def test_a_cache_implementation(monkeypatch, cache, mode):
    def in_turn(*args):
        """Stock prefetches on a stream that races with the model's, which a model this small loses."""
        torch.cuda.synchronize()
        prefetch(*args)
        torch.cuda.synchronize()

    prefetch = hf.Cache.prefetch
    monkeypatch.setattr(hf.Cache, "prefetch", in_turn)
    model, inputs = tiny("mistral"), {**prompts(), **mode, "cache_implementation": cache, "disable_compile": True}
    expected = run(model, **inputs)
    assert_same_output(run(fd.patch(model, strict=True), **inputs), expected)
    assert cache == "dynamic" or not fd.last_run(model).cuda_graph


@MODES
def test_a_prompt_in_chunks(mode):
    assert_as_stock(tiny("llama"), **prompts(length=9), **mode, prefill_chunk_size=4)


def test_a_compiled_forward_is_called_as_in_stock():
    model, calls = build("gpt2"), []

    def counting(graph, inputs):
        return lambda *args: calls.append(None) or graph(*args)

    model.forward = torch.compile(model.forward, backend=counting, dynamic=True)
    inputs = {**prompts(), "do_sample": True, "max_new_tokens": 3, "use_cache": False}
    try:
        expected, count = run(model, **inputs), len(calls)
        assert_same_output(run(fd.patch(model, strict=True), **inputs), expected)
    finally:
        torch.compiler.reset()
    assert len(calls) == 2 * count > 0 and not fd.last_run(model).cuda_graph


@MODES
@pytest.mark.parametrize("context", ["inference mode", "autocast"])
def test_pytorch_s_modes(context, mode):
    contexts = {"inference mode": torch.inference_mode, "autocast": lambda: torch.autocast(DEVICE.type, torch.float16)}
    with contexts[context]():
        assert_as_stock(tiny("llama"), **prompts(), **mode, repetition_penalty=1.2)


@pytest.mark.gpu
@MODES
def test_a_call_on_another_stream_waits_for_its_inputs(mode):
    model, inputs = build("llama"), prompts()
    expected = run(model, **inputs, **mode)
    late = torch.zeros_like(inputs["input_ids"])
    run(fd.patch(model), **inputs, **mode)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late.copy_(inputs["input_ids"])
        assert run(model, **inputs | {"input_ids": late}, **mode).tolist() == expected.tolist()
    assert fd.last_run(model).cuda_graph == (not loops.too_old_to_replay())


def refuse_the_image(device):
    raise RuntimeError("Triton Error [CUDA]: device kernel image is invalid")


@contextlib.contextmanager
def lacking(what, monkeypatch):
    with monkeypatch.context() as patch:
        if what == "Triton did not start":
            patch.setitem(sys.modules, "triton", None)
        elif what == "could not be compiled and loaded":
            pytest.importorskip("triton")
            patch.setattr("hf_fastdecode.kernels.launch.load_probe", refuse_the_image)
        else:
            patch.setattr(backend, "profile_of", lambda device: CARDS["T4"]._replace(capability=70))
        backend._why_no_kernels.cache_clear()
        try:
            yield
        finally:
            backend._why_no_kernels.cache_clear()


@pytest.mark.parametrize(
    "what", ["Triton did not start", "compute capability 7.5 or above", "could not be compiled and loaded"]
)
def test_a_gpu_on_which_triton_cannot_run_gets_the_twins(monkeypatch, launches, what):
    model = tiny("llama")
    if not ON_GPU:  # all but the check believe in the CPU
        monkeypatch.setattr(backend, "profile_of", lambda device: CARDS["H100"])
        choose = backend.choose
        monkeypatch.setattr(backend, "choose", lambda device: choose(torch.device("cuda", 0)))
    expected = run(model, **prompts(), do_sample=True)
    with lacking(what, monkeypatch):
        assert_same_output(run(fd.patch(model), **prompts(), do_sample=True), expected)
    used = fd.last_run(model)
    assert (used.loop, used.backend, launches) == ("fused", "torch", []) and what in used.reasons[-1]
