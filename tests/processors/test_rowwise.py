import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_fastdecode as fd

from ..engine.helpers import ending_often, ragged, room_for, stopping_at
from ..engine.threads import together
from ..forward.helpers import DETAILS, MODES, compare, fresh, run_stock, small
from ..models import VOCAB, assert_as_stock, prompts, run

JOB = ragged([5, 20, 9, 3, 14, 6]) | ending_often(6) | {"max_new_tokens": 30}


def follow_the_sum(ids, scores):
    """It reads the whole row, and writes into the scores."""
    return scores.scatter_add_(1, ids.view(len(ids), -1).sum(1, keepdim=True) % VOCAB, torch.ones_like(scores))


@pytest.mark.parametrize("mode", MODES)
def test_ended_rows_leave(graphs, mode):
    model, counts = small("llama"), []
    for processor in (fd.rowwise(follow_the_sum), follow_the_sum):
        compare(model, **JOB | MODES[mode], logits_processor=[processor])
        counts.append(fd.last_run(model).decode_tokens)
    assert counts[0] < counts[1] and "`rowwise`" in str(fd.last_run(model))


@given(st.integers(0, 99), st.sampled_from(list(MODES)), st.lists(st.integers(1, 30), min_size=6, max_size=6))
def test_any_call_gives_stock_s_tokens(graphs, seed, mode, limits):
    call = JOB | MODES[mode] | {"logits_processor": [fd.rowwise(follow_the_sum)], "repetition_penalty": 1.2}
    ours, theirs = ({}, {}) if mode == "beams" else ({"max_new_tokens": limits}, stopping_at(limits, JOB, 1))
    theirs = stopping_at(limits, JOB, 2) if mode == "samples" else theirs
    expected = run_stock(model := small("llama"), global_seed=seed, **call | theirs)
    with room_for(60):
        assert torch.equal(run(fd.patch(model), seed, **call | ours), expected)
    assert fd.last_run(model).unfused == ("follow_the_sum",)


@pytest.mark.every_transformers
def test_the_eager_forward_and_returned_scores(backend):
    assert_as_stock(small("llama"), **prompts(), **DETAILS, logits_processor=[fd.rowwise(follow_the_sum)])


def test_it_runs_on_its_caller_s_thread_and_its_error_ends_only_that_call(graphs):
    model, threads = fd.patch(small("llama")), set()

    def fail_late(ids, scores):
        threads.add(threading.current_thread())
        return scores if ids.shape[1] < 8 else 1 / 0

    def failing():
        threads.add(threading.current_thread())
        model.generate(**plain, logits_processor=[fd.rowwise(fail_late)])

    plain = prompts() | {"min_new_tokens": 9, "max_new_tokens": 9}
    good, bad = together(model, plain, failing)
    assert isinstance(bad.value, ZeroDivisionError) and len(threads) == 1 and good.run.most_calls == 2
    assert torch.equal(good.value, run_stock(model, **plain))


def test_warm_up_does_not_run_it(graphs):
    fd.warm_up(fd.patch(fresh("llama", 1)), **prompts(), logits_processor=[fd.rowwise(lambda ids, scores: 1 / 0)])
    assert graphs


@pytest.mark.parametrize("processor", [lambda ids, scores: scores.half(), lambda ids, scores: None])
def test_it_must_return_such_scores(processor):
    with pytest.raises(TypeError, match="<lambda> must return scores of the shape and dtype"):
        run(fd.patch(small("llama")), **prompts(), logits_processor=[fd.rowwise(processor)])


@pytest.mark.parametrize("given", [None, [follow_the_sum], fd.FastTopKLogitsWarper])
def test_what_is_no_processor(given):
    with pytest.raises(TypeError, match="`rowwise` takes a logits processor"):
        fd.rowwise(given)
