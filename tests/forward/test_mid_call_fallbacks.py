"""A call that falls back to the eager forward partway through gives stock's results, wherever that happens."""

import itertools

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.cache.states import StateSlots
from hf_fastdecode.runner.step_graph import StepGraph

from .. import architectures
from ..engine.helpers import ending_often
from ..models import prompts, run
from .helpers import DETAILS, MODES, assert_alike, compare, fresh, inputs_for, run_stock, steps

SEVERAL = pytest.mark.parametrize("mode", ["samples", "beams"])
# With ends, rows have left the batch by then. With details, none have, and the cache is compared too.
OUTPUTS = pytest.mark.parametrize("more", [steps(12) | DETAILS, ending_often(6)], ids=["details", "ragged ends"])


def built(name):
    """A model and its inputs."""
    if name in architectures.CATALOGUE and name not in ("llama", "gemma3", "bart"):
        return architectures.build(name)[::2]
    return (model := fresh(name)), inputs_for(model, rows=3)


def assert_fell_back(model, because, **call):
    compare(model, "", **{"max_new_tokens": 12} | call)
    assert any("forward ran eagerly" in each and because in each for each in fd.last_run(model).reasons)


@SEVERAL
@pytest.mark.parametrize("name", ["recurrent_gemma", "bloom"])
def test_when_the_proof_fails_after_the_prefill(name, mode):
    model, inputs = built(name)
    assert_fell_back(model, "", **inputs, **MODES[mode], **steps(6), **DETAILS)


@SEVERAL
@pytest.mark.parametrize("name", ["gemma3", "bart", "qwen3_5_text", "qwen2_5_vl"])
def test_when_the_first_step_disagrees_with_the_model(name, mode, monkeypatch):
    (model, inputs), compute = built(name), StepGraph.compute
    monkeypatch.setattr(StepGraph, "compute", lambda *args: compute(*args) * 1.1)
    assert_fell_back(model, "other logits than the model's own", **inputs, **MODES[mode], **DETAILS)


@SEVERAL
@OUTPUTS
@pytest.mark.parametrize("after", [1, 7])
@pytest.mark.parametrize("name", ["gemma3", "bart", "qwen3_5_text", "qwen2_5_vl"])
def test_when_a_criterion_changes_the_model(name, after, more, mode):
    def call(generate):
        (model, inputs), calls = built(name), itertools.count(1)

        def change(ids, scores):
            if next(calls) == after:
                model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.roll(1, -1))
            return ids[:, 0] < 0

        keywords = {"max_new_tokens": 12, "stopping_criteria": [change]} | inputs | MODES[mode] | more
        return generate(fd.patch(model), **keywords), fd.last_run(model)

    (actual, used), (expected, _) = call(run), call(run_stock)
    assert_alike(actual, expected)
    assert "forward ran eagerly" in str(used)


LIMITS = {
    "last position": lambda: architectures.build("m2m_100")[0],
    "changes with the length": lambda: fresh(
        "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=10
    ),
    "original_max_position_embeddings": lambda: fresh("phi3", original_max_position_embeddings=10),
}


@SEVERAL
@OUTPUTS
@pytest.mark.parametrize("limit", LIMITS)
def test_at_a_limit_of_the_model(limit, more, mode):
    model, inputs = LIMITS[limit](), prompts(3)
    if model.config.is_encoder_decoder:  # whose table of 130 positions then grows
        inputs["decoder_input_ids"] = inputs["input_ids"][:, -1:].repeat(1, 124)
    assert_fell_back(model, limit, **inputs, **MODES[mode], **more)


@SEVERAL
@OUTPUTS
@pytest.mark.parametrize("after", [0, 7])
def test_when_recurrent_states_find_no_memory(after, more, mode, monkeypatch):
    def make_room(slots, rows):
        if next(calls) >= after:
            raise torch.OutOfMemoryError
        own(slots, rows)

    own, calls = StateSlots.make_room, itertools.count()
    monkeypatch.setattr(StateSlots, "make_room", make_room)
    assert_fell_back(built("kimi_linear")[0], "there was no memory", **prompts(3), **MODES[mode], **more)


@pytest.fixture
def lose_kernel(kernels, kernel_failures, monkeypatch):
    """From this call on, the kernel of this name cannot be compiled."""
    launch = pytest.importorskip("hf_fastdecode.kernels.launch")
    monkeypatch.setattr(launch, "_failed", {}, raising=False)

    def refuse(*args):
        raise PermissionError("the cache is read-only")

    def lose(name, own=launch.Launch.__call__):
        def call(self, *args):
            if self.kernel.__name__ == name:
                with monkeypatch.context() as patch:
                    patch.setattr(launch, "obtain", refuse)
                    patch.setattr(launch, "capability_of", lambda device: 90)
                    self._load("a new variant", args)
            own(self, *args)

        monkeypatch.setattr(launch.Launch, "__call__", call)

    yield lose
    assert kernel_failures
    kernel_failures.clear()


@pytest.mark.parametrize(
    ("name", "kernel", "mode"),
    [
        ("llama", "store_tokens", "samples"),
        ("llama", "normalise", "beams"),
        ("bart", "attend", "beams"),
        ("qwen3_next", "delta_rule", "samples"),
    ],
)
def test_when_a_kernel_cannot_be_compiled_for_a_new_shape(lose_kernel, name, kernel, mode):
    model = fresh(name, layers=1) if name != "qwen3_next" else built(name)[0]
    run(fd.patch(model), **prompts(1, 3), **steps(2))
    assert fd.last_run(model).cuda_graph
    lose_kernel(kernel)
    call = prompts(1, 17) | steps(3) | MODES[mode] | DETAILS
    compare(model, "", **call)
    assert f"`{kernel}` did not run" in str(fd.last_run(model)) and "Some steps ran eagerly" in str(fd.last_run(model))
    compare(model, "could not be compiled or loaded", **call)


def test_when_a_kernel_cannot_be_compiled_in_the_first_call(lose_kernel):
    lose_kernel("attend")
    compare(fresh("llama", layers=1), "could not be compiled or loaded", **prompts(1), **steps(2), **DETAILS)
