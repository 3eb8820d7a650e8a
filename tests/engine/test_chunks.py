"""A long prefill runs chunk by chunk, between the other calls' steps."""

import itertools
import threading

import pytest
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.engine.loop import Loop
from hf_fastdecode.runner import prefill
from hf_fastdecode.runner.model_runner import ModelRunner
from hf_fastdecode.runner.step_graph import StepGraph

from .. import architectures
from ..forward.helpers import DETAILS, compare, run_stock, small, steps
from .helpers import audited, ragged
from .threads import TIMEOUT, Caller, assert_all_have_left, together


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(prefill, "MOST_TOKENS", 16)


def test_another_call_takes_a_step_between_any_two_chunks(monkeypatch):
    model, order, is_decoding = fd.patch(small("llama")), [], threading.Event()
    short, long = ragged([5]) | steps(10**5), ragged([200], seed=1) | steps(2)
    limit = hf.MaxLengthCriteria(10**5)
    own_prefill, own_decode = ModelRunner.prefill, ModelRunner.decode
    monkeypatch.setattr(ModelRunner, "prefill", lambda *args, **kw: order.append("p") or own_prefill(*args, **kw))
    monkeypatch.setattr(
        ModelRunner, "decode", lambda *args, **kw: order.append("d") or is_decoding.set() or own_decode(*args, **kw)
    )
    with audited():
        first = Caller(model, short | {"stopping_criteria": [limit]})
        assert is_decoding.wait(TIMEOUT)
        value = Caller(model, long).outcome().value
        limit.max_length = 0
        ours = first.outcome().value
    assert order.count("p") == 1 + 13 and "pp" not in "".join(order)
    assert value.tolist() == run_stock(model, **long).tolist()
    assert ours.tolist() == run_stock(model, **short | steps(ours.shape[1] - 5)).tolist()
    assert_all_have_left()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_call_that_fails_in_a_shared_prefill_leaves_the_others_theirs(monkeypatch, name):
    model = fd.patch(architectures.build(name)[0] if "_" in name else small(name))
    calls, own, count = (
        [ragged([70, 50], 40, seed=each) | steps(3) for each in range(3)],
        Loop._prefill,
        itertools.count(),
    )

    def failing(loop, batch, work):
        if next(count) == 5:
            assert len(batch.parts) == 3
            batch.parts[1].call.fail(ValueError("gone"))
        return own(loop, batch, work)

    monkeypatch.setattr(Loop, "_prefill", failing)
    with audited():
        values = [each.value for each in together(model, *calls)]
    right = [
        each.tolist() == run_stock(model, **call).tolist()
        for each, call in zip(values, calls, strict=True)
        if not isinstance(each, ValueError)
    ]
    assert right == [True, True]


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
def test_a_chunk_in_which_no_prompt_ends_stops_at_its_last_keys(monkeypatch, name):
    """Gemma 4's last layers read earlier layers' keys, so those do not run at all."""
    model, sizes, compute = architectures.build(name)[0], [], StepGraph.compute
    monkeypatch.setattr(StepGraph, "compute", lambda *args: sizes.append(len(out := compute(*args))) or out)
    compare(model, **ragged([60, 9]), **steps(2), **DETAILS)
    assert 0 in sizes


@pytest.mark.parametrize(("lengths", "is_paged"), [([20, 20], True), ([20, 15], False), ([6, 4], True)])
def test_llama_4_reads_the_padded_length_only_past_its_first_step(lengths, is_paged):
    model = architectures.build("llama4_text")[0]
    model.config.floor_scale = 12
    for layer in model.model.layers:
        layer.self_attn.floor_scale, layer.self_attn.attn_scale = 12, 2.0
    compare(model, "", **ragged(lengths), **steps(4), **DETAILS)
    assert fd.last_run(model).cuda_graph and ("own forward" not in str(fd.last_run(model))) == is_paged
