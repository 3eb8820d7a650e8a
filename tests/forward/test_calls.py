"""Running ahead of the device, callbacks, threads, interruptions, and what is kept between calls."""

import contextlib
import gc
import inspect
import itertools
import os
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode import registry
from hf_fastdecode.ops.readback import Readback
from hf_fastdecode.runner import graph_cache
from hf_fastdecode.runner.model_runner import ModelRunner
from hf_fastdecode.runner.step_graph import StepGraph, bucket

from ..helpers import DEVICE, INF
from ..models import VOCAB, Spy, prompts, run, tokenizer
from .helpers import DETAILS, MODES, assert_alike, assert_fast, compare, fresh, run_stock, small, steps


@pytest.fixture
def forwards(monkeypatch):
    """Grows by one with each decode step."""
    seen, step = [], ModelRunner.decode
    monkeypatch.setattr(ModelRunner, "decode", lambda *args, **more: seen.append(None) or step(*args, **more))
    return seen


def ending_after(count):
    """EOS is banned for so many tokens, and then all but certain."""
    return {"min_new_tokens": count, "max_new_tokens": 10**9, "logit_bias": {2: 99.0}}


@pytest.mark.parametrize("count", range(1, 4))
@pytest.mark.parametrize("mode", MODES)
def test_steps_past_the_end_leave_no_trace(mode, count, forwards):
    call = {"min_new_tokens": count, "max_new_tokens": 99, "sequence_bias": [[[2], 99.0]], "early_stopping": True}
    output = compare(small("gemma3"), **prompts(), **call, **MODES[mode], **DETAILS, output_logits=True)
    assert len(output.scores) == count + 1
    assert len(forwards) == count + 1


@pytest.mark.parametrize("changes_the_model", [False, True])
def test_the_step_that_is_queued_behind_a_processor_leaves_no_trace(changes_the_model, forwards):
    def processor(input_ids, scores):
        seen.append(input_ids.shape[1])
        if changes_the_model and input_ids.shape[1] == 8:
            stack.enter_context(model.lm_head.register_forward_hook(lambda *args: seen.append("hook")))
        return scores

    model, seen, outputs = fd.patch(fresh("gemma3")), [], []
    call = {"min_new_tokens": 3, "max_new_tokens": 99, "sequence_bias": [[[2], 99.0]], "do_sample": True}
    for generate in (run, run_stock):
        with contextlib.ExitStack() as stack:
            outputs.append(generate(model, **prompts(), **call, **DETAILS, logits_processor=[processor]))
    assert_fast(model)
    assert_alike(*outputs)
    assert seen == [5, 6, 7, 8] * 2 and len(forwards) == 4 - changes_the_model


@pytest.mark.parametrize("eos", [None, 2])
def test_steps_past_a_stop_string_leave_no_trace(eos, forwards):
    model, words = small("gemma3"), tokenizer()
    call = prompts() | DETAILS | {"do_sample": True, "suppress_tokens": [0, 1, 2], "eos_token_id": eos}
    free = run(model, **call, max_new_tokens=9).sequences
    strings = [words.decode(free[0, 6:9]), words.decode(free[1, 8:11])]
    output = compare(model, **call, max_new_tokens=99, stop_strings=strings, tokenizer=words)
    assert len(output.scores) == 6 <= len(forwards)


def test_log_probs_end_with_the_sequences():
    model = fd.patch(small("llama"))
    output = run(model, **prompts(), **ending_after(5), do_sample=True, output_logprobs=True)
    assert_fast(model)
    assert output.logprobs.shape == (2, 6) and output.sequences.shape == (2, 11)


def test_a_pad_id_outside_the_vocabulary_is_not_fed_past_the_end():
    call = {"min_new_tokens": 2, "sequence_bias": [[[2], 99.0]], "pad_token_id": VOCAB + 5}
    compare(small("llama"), **prompts(1), **call, max_new_tokens=20)


@pytest.mark.parametrize(
    "more", [{}, {"stop_strings": "never", "tokenizer": tokenizer()}, {"logits_processor": [Spy()]}], ids=range(3)
)
def test_a_row_that_cannot_be_sampled_is_named_with_its_step(more):
    model = fd.patch(fresh("gpt2"))
    model.transformer.wpe.weight.data[9] = INF  # the unpadded row reaches it first
    with pytest.raises(RuntimeError, match="row 0 at step 5"):
        run(model, **prompts(), **steps(30), do_sample=True, **more)
    compare(model, **prompts(), **steps(4), do_sample=True)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_the_host_waits_for_nothing_but_its_readbacks(mode, monkeypatch, recwarn):
    model, waits, wait = fd.patch(small("llama")), [], Readback.wait
    monkeypatch.setattr(Readback, "wait", lambda readback: waits.append(None) or wait(readback))

    def count_waits(count):
        recwarn.clear(), waits.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run(model, **prompts(), **steps(count), **MODES[mode])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(each.message) for each in recwarn), len(waits)

    warnings.simplefilter("always")
    count_waits(5)
    (short, _), (long, lagging) = count_waits(10), count_waits(101)
    # Each of the latter has the next forward already queued.
    assert 0 < short == long and lagging == 101


class Watcher(hf.StoppingCriteria):
    """Also a streamer."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores, **kwargs):
        self.seen.append(input_ids.tolist())
        return torch.full((len(input_ids),), input_ids.shape[1] >= 12, device=DEVICE)

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


@pytest.mark.parametrize("beams", [1, 2])
def test_callbacks_see_stock_s_calls_and_no_step_runs_past_the_end(beams, forwards):
    model, seen = fd.patch(small("llama")), []
    for call in (run, run_stock):
        watcher, spy = Watcher(), Spy()
        callbacks = {
            "stopping_criteria": [watcher],
            "logits_processor": [spy],
            "streamer": watcher if beams == 1 else None,
        }
        call(model, **prompts(), **steps(30), **callbacks, num_beams=beams)
        seen.append((watcher.seen, spy.seen))
    assert_fast(model)
    assert seen[0][0] == seen[1][0]
    assert_alike(seen[0][1], seen[1][1])
    assert len(forwards) == 6


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_call_leaves_everything_sound(error, captures):
    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 8:
            raise error
        return scores

    model = fd.patch(small("llama"))
    with pytest.raises(error):
        run(model, **prompts(), **steps(9), num_beams=2, logits_processor=[interrupt])
    compare(model, **prompts(2, 7), **steps(9), num_beams=2, **DETAILS)
    assert len(captures) == 2  # a prefill and a step


def count_calls(work, interrupt_at=None):
    """Of this package's functions, one of which may meet a Ctrl-C. Generators are spared: they are mostly cleanup."""
    calls = itertools.count()

    def watch(frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith("hf_fastdecode.")
        counts = event == "call" and ours and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if counts and next(calls) == interrupt_at:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("mode", ["samples", "beams"])
def test_ctrl_c_at_any_point_of_a_first_call(mode):
    model, inputs = small("llama"), {**prompts(), **steps(3), **MODES[mode]}

    def first_call():
        fd.unpatch(model)
        run(fd.patch(model), **inputs)

    first_call()
    total = count_calls(first_call)
    for twelfths in range(1, 12):
        with pytest.raises(KeyboardInterrupt):
            count_calls(first_call, total * twelfths // 12)
        compare(model, **inputs)


def test_a_call_inside_a_call_has_buffers_of_its_own():
    model = small("llama")

    def look_ahead(input_ids, scores):
        model.generate(input_ids=input_ids.flip(0), **steps(3))
        return scores

    compare(model, **prompts(), **steps(4), logits_processor=[look_ahead], **DETAILS)


@pytest.mark.parametrize("streams", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_threads_generate_on_one_model(streams):
    model = small("gemma3")
    calls = [prompts(1 + index % 3, 4 + index) | steps(20) | {"num_beams": 1 + index % 2} for index in range(12)]
    expected = [model.generate(**call).tolist() for call in calls]
    fd.patch(model)

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream() if streams else None):
            return model.generate(**call).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, calls * 2)) == expected * 2
    assert_fast(model)
    assert not any(state.captures.failure_for_next_call() for state in registry._graph_caches[model].states)


@pytest.mark.gpu
def test_another_thread_draws_and_calls_the_model_during_a_capture(monkeypatch):
    model, step, results = small("llama"), StepGraph.compute, []

    def meanwhile():
        results.append((torch.rand(3, device=DEVICE).tolist(), model(**prompts()).logits.tolist()))

    def step_with_company(*args):
        if torch.cuda.is_current_stream_capturing():
            (thread := threading.Thread(target=meanwhile)).start()
            thread.join()
        return step(*args)

    monkeypatch.setattr(StepGraph, "compute", step_with_company)
    run(fd.patch(model), **prompts(), **steps(5))
    assert_fast(model)
    torch.manual_seed(0)
    meanwhile()
    assert results[0] == results[-1]


@pytest.mark.gpu
def test_a_graph_survives_the_release_of_cublas_s_workspaces():
    model = fresh("gpt2", n_embd=1024, n_head=16, initializer_range=0.02)
    compare(model, **prompts(), **steps(5))
    torch._C._cuda_clearCublasWorkspaces()
    compare(other := fresh("llama"), **prompts(), **steps(5))
    fd.unpatch(other)
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**23, device=DEVICE) for _ in range(4)]
    compare(model, **prompts(), **steps(5), **DETAILS)
    assert not any(each.any() for each in bystanders)


def test_one_decode_graph_serves_every_length_and_a_bucket_of_batch_sizes(monkeypatch):
    capture, shapes = graph_cache.GraphCache.capture, []

    def noting(self, step, *args):
        shapes.append(step.shape)
        capture(self, step, *args)

    monkeypatch.setattr(graph_cache.GraphCache, "capture", noting)
    for rows, length, count in [(5, 3, 4), (8, 300, 70), (6, 40, 200)]:
        compare(small("mistral"), **prompts(rows, length), **steps(count))
    assert [shape.tokens for shape in shapes if not shape.geometry.causal] == [8]
    assert [shape.tokens for shape in shapes if shape.geometry.causal] == [16, 1024, 384, 256]  # the prefills' chunks


def test_buckets_waste_little():
    assert [bucket(items) for items in (1, 2, 3, 9, 17, 25, 33, 49)] == [1, 2, 4, 16, 24, 32, 48, 64]
    assert all(items <= bucket(items) < 1.5 * items for items in range(11, 3000))


def test_the_states_that_are_kept_are_bounded(monkeypatch, captures):
    monkeypatch.setattr(graph_cache, "MOST_STATES", 3)
    model = fd.patch(fresh("llama"))
    for scaling in (0.1, 0.2, 0.3, 0.4, 0.2, 0.4):
        model.model.layers[0].self_attn.scaling = scaling
        run(model, **prompts(), **steps(3))
    assert (len(registry._graph_caches[model].states), len(captures)) == (3, 4 * 2)


def test_the_least_recently_used_graph_is_evicted_alone(monkeypatch, captures):
    monkeypatch.setattr(graph_cache, "MOST_GRAPHS", 4)
    model, counts = small("llama"), []
    for rows in (1, 2, 4, 1, 8, 1, 4, 2):  # All have the same prefill.
        compare(model, **prompts(rows, 2), **steps(3))
        counts.append(len(captures))
    assert counts == [2, 3, 4, 4, 5, 5, 5, 6]


def test_large_graphs_stay_only_while_calls_need_them(monkeypatch, captures):
    monkeypatch.setattr(graph_cache, "LARGE_BYTES", 63 * VOCAB * 4)
    monkeypatch.setattr(graph_cache, "MOST_BYTES", 1)
    model, counts = small("llama"), []
    for rows in (64, 64, 1, 64, 1):
        compare(model, **prompts(rows), **steps(3))
        counts.append(len(captures))
    assert counts == [2, 2, 4, 6, 6]


@pytest.mark.gpu
def test_a_limit_that_is_never_reached_costs_no_memory():
    model, peaks = fd.patch(small("llama")), []
    for limit in (300, 300, 10**9):
        torch.cuda.reset_peak_memory_stats()
        run(model, **prompts(), **ending_after(3) | {"max_new_tokens": limit}, num_beams=2, early_stopping=True)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= peaks[1]


@pytest.fixture
def no_garbage_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_deleted_model_is_freed_at_once(no_garbage_collection):
    model = fd.patch(fresh("t5"))
    output = run(model, **prompts(), **steps(3), num_beams=2, **DETAILS)
    assert_fast(model)
    weights = [weakref.ref(each) for each in model.parameters()]
    del model
    assert not any(each() is not None for each in weights)
    assert len(output.scores) == 3


def test_a_fused_step_leaves_none_of_its_tensors_to_a_garbage_collection(kernels, no_garbage_collection, monkeypatch):
    given, compute = [], StepGraph.compute
    monkeypatch.setattr(
        StepGraph, "compute", lambda *args: given.append(weakref.ref(args[0].attention)) or compute(*args)
    )
    with fd.patched(fresh("llama", 1)) as model:
        run(model, **prompts(1), **steps(2))
    assert given and not any(each() for each in given)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["unpatch", "del"])
def test_graphs_and_buffers_are_freed(how, no_garbage_collection):
    def held():
        """Bytes in tensors, and in graphs' pools. One small tensor can keep 2 MiB of the common pool reserved."""
        torch.cuda.empty_cache()
        pools = sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
        return torch.tensor([torch.cuda.memory_allocated(), pools])

    def use(model):
        run(fd.patch(model), **prompts(32), **steps(3))
        assert_fast(model)
        return model

    kept = fresh("llama", vocab_size=2**18)
    fd.unpatch(use(kept))
    before = held()
    model = use(kept if how == "unpatch" else fresh("llama", vocab_size=2**18))
    assert held()[1] > before[1] + 2**24
    if how == "unpatch":
        fd.unpatch(model)
    del model
    assert (held() <= before + 2**16).all()


ALLOCATOR = """
import gc, torch, hf_fastdecode as fd
from hf_fastdecode.runner import graph_cache
from hf_fastdecode.runner.step_graph import StepGraph
from tests.forward.helpers import DETAILS, MODES, compare, fresh, prompts, steps

graph_cache.MOST_GRAPHS, step = 3, StepGraph.compute
models = fresh("gpt2", n_embd=1024, n_head=16, initializer_range=0.02), fresh("llama")
for mode in [*MODES.values()] * 2:
    for model in models:
        compare(model, **prompts(), **steps(40), **mode, **DETAILS)
torch._C._cuda_clearCublasWorkspaces()
bystanders = [torch.zeros(2**23, device="cuda") for _ in range(4)]
compare(models[0], **prompts(), **steps(9), **MODES["beams"], **DETAILS)
assert not any(each.any() for each in bystanders)
StepGraph.compute = lambda *args: (step(*args), 1 / (not torch.cuda.is_current_stream_capturing()))[0]
compare(fresh("llama"), "capturing the step failed", **prompts(), **steps(4))
StepGraph.compute = step
fd.unpatch(), gc.collect(), torch.cuda.empty_cache()
compare(models[1], **prompts(), **steps(9), **DETAILS)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_each_of_torch_s_allocators(settings):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings}
    command, root = [sys.executable, "-c", ALLOCATOR], Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.gpu
def test_a_thread_that_draws_while_others_capture_gets_the_generator_s_own_numbers():
    def capture(index):
        for rows in (1, 2, 4, 8):
            fd.patch(models[index]).generate(**inputs[rows], **steps(3))
            assert_fast(models[index])

    models, inputs, drawn = [fresh("llama") for _ in range(6)], {rows: prompts(rows) for rows in (1, 2, 4, 8)}, []
    torch.manual_seed(1)
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(capture, index) for index in range(6)]
        while not all(each.done() for each in calls):
            drawn.append(torch.randn(1, device=DEVICE))
    assert drawn and [each.result() for each in calls] == [None] * 6
    torch.manual_seed(1)
    assert torch.equal(torch.cat(drawn), torch.cat([torch.randn(1, device=DEVICE) for _ in drawn]))


@pytest.mark.gpu
def test_a_capture_that_another_thread_spoils_is_tried_again(monkeypatch):
    model, step = fresh("llama"), StepGraph.compute

    def step_with_company(*args):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(torch.cuda.synchronize).exception()
        return step(*args)

    with monkeypatch.context() as patch:
        patch.setattr(StepGraph, "compute", step_with_company)
        compare(model, "capturing the step failed", **prompts(), **steps(5))
    compare(model, **prompts(), **steps(5))


def test_a_capture_that_keeps_failing_is_tried_ever_more_rarely(monkeypatch):
    def failing(*args):
        tries.append(call)
        raise RuntimeError("spoilt")

    model, tries = fd.patch(fresh("llama", 1)), []
    with monkeypatch.context() as patch:
        patch.setattr("hf_fastdecode.runner.graphs.Graph", failing)
        for call in range(5):  # noqa: B007
            compare(model, "capturing the step failed", **prompts(), **steps(2))
    compare(model, **prompts(), **steps(2))
    assert tries == [0, 1]
