"""Compiled models, other caches, PyTorch's modes, and machines on which Triton cannot run."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.generation.dry_run import DryRun
from hf_fastdecode.hf import loops
from hf_fastdecode.kernels import failures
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
    raise RuntimeError("cuModuleLoadData: device kernel image is invalid")


def forget_the_machine():
    backend._why_unfit.cache_clear()
    backend._why_probe_fails.cache_clear()


@contextlib.contextmanager
def lacking(what, monkeypatch):
    with monkeypatch.context() as patch:
        if what == "Triton did not start":
            patch.setitem(sys.modules, "triton", None)
        elif what == "could not be compiled and loaded":
            pytest.importorskip("triton")
            patch.setattr("hf_fastdecode.kernels.launch.load_probe", refuse_the_image)
            patch.setattr(failures, "_reasons", {refuse_the_image: "An earlier call's kernel did not run."})
        else:
            patch.setattr(backend, "profile_of", lambda device: CARDS["T4"]._replace(capability=70))
        forget_the_machine()
        try:
            yield
        finally:
            forget_the_machine()


@pytest.mark.parametrize(
    "what", ["Triton did not start", "compute capability 7.5 or above", "could not be compiled and loaded"]
)
def test_a_gpu_on_which_triton_cannot_run_gets_the_references(monkeypatch, launches, what):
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


def test_only_explain_waits_for_the_probe_while_no_kernel_has_failed(monkeypatch):
    monkeypatch.setattr(backend, "profile_of", lambda device: CARDS["H100"])
    card = torch.device("cuda", 0)
    with lacking("could not be compiled and loaded", monkeypatch):
        failures._reasons.clear()
        assert backend.choose(card).name == "triton"
        assert "image is invalid" in DryRun(tiny("llama"), None)._backend(card).cause


REFUSING_DRIVER = """
import hf_fastdecode as fd
from hf_fastdecode.kernels import launch
from tests.deployment.test_environments import refuse_the_image
from tests.models import assert_same_output, build, prompts, run

launch.Function = lambda *args: refuse_the_image(None)
model = build("llama")
expected = run(model, **prompts(), do_sample=True)
for _ in range(2):
    assert_same_output(run(fd.patch(model), **prompts(), do_sample=True), expected)
    print(fd.last_run(model).backend, fd.last_run(model).cuda_graph, "is invalid" in str(fd.last_run(model).reasons))
"""


@pytest.mark.gpu
def test_a_driver_that_refuses_every_kernel_costs_speed_only():
    command = [sys.executable, "-c", REFUSING_DRIVER]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["triton False True", "torch False True"], done.stderr[-3000:]
