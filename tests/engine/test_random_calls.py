"""Whole seeded calls against stock, whichever rows share pages, leave, wait or start again."""

import contextlib
from unittest import mock

import torch
from hypothesis import event, given
from hypothesis import strategies as st

import hf_fastdecode as fd
from hf_fastdecode.cache.pages import PAGE
from hf_fastdecode.runner import prefill

from ..forward.helpers import assert_fast, run_stock, small
from ..helpers import random_state
from ..models import run
from .helpers import audited, ending_often, ragged, room_for, stopping_at

LENGTHS = st.integers(1, 3 * PAGE) | st.sampled_from([PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, 2 * PAGE + 1, 130])
NAMES = st.sampled_from(["llama", "gemma3", "mistral", "gpt2"])
PROCESSORS = st.sampled_from(  # in few combinations, since a GPU compiles each
    [
        {},
        {
            "repetition_penalty": 1.3,
            "no_repeat_ngram_size": 2,
            "min_new_tokens": 4,
            "begin_suppress_tokens": list(range(20, 50)),
            "bad_words_ids": [[first, first + 1] for first in range(20, 60)],
        },
    ]
)
SAMPLING = st.sampled_from(
    [
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "top_k": 20, "temperature": 2.0, "num_return_sequences": 2},
        {},
    ]
)


@contextlib.contextmanager
def scheduled(chunk, pages=None):
    with (
        mock.patch.object(prefill, "MOST_TOKENS", chunk),
        room_for(pages) if pages else contextlib.nullcontext(),
        audited() as slabs,
    ):
        yield
    assert not any(each() is not None for each in slabs), "a page has outlived its call"


def assert_stock_s(model, ours, theirs, seed):
    expected, state = run_stock(model, global_seed=seed, **theirs), random_state()
    assert run(fd.patch(model), seed, **ours).tolist() == expected.tolist()
    assert torch.equal(random_state(), state)
    assert_fast(model)


@given(
    name=NAMES,
    rows=st.lists(st.tuples(LENGTHS, st.integers(1, PAGE + 9)), min_size=1, max_size=7),
    shared=st.just(0) | LENGTHS,
    ends=st.integers(1, 6),
    per_prompt=st.booleans(),
    settings=st.tuples(SAMPLING, PROCESSORS),
    chunk=st.sampled_from([16, 45, 128, 1024]),
    pages=st.none() | st.integers(8, 20),
    seed=st.integers(0, 999),
)
def test_a_sampled_or_greedy_call_is_stock_s(name, rows, shared, ends, per_prompt, settings, chunk, pages, seed):
    model, (lengths, limits) = small(name), zip(*rows, strict=True)
    inputs = ragged(lengths, shared, seed)
    ours = theirs = inputs | ending_often(ends) | settings[0] | settings[1] | {"max_new_tokens": max(limits) + 5}
    if per_prompt:
        limits = [each + 5 for each in limits]
        theirs = theirs | stopping_at(limits, inputs, ours.get("num_return_sequences", 1))
        ours = ours | {"max_new_tokens": limits}
    with scheduled(chunk, pages):
        assert_stock_s(model, ours, theirs, seed)
    event(f"rows were queued: {any('queued' in each for each in fd.last_run(model).reasons)}")


@given(
    name=NAMES | st.just("bart"),
    lengths=st.lists(LENGTHS, min_size=1, max_size=4),
    shared=st.just(0) | LENGTHS,
    ends=st.integers(1, 6),
    limit=st.integers(2, PAGE + 9),
    beams=st.integers(2, 3),
    early_stopping=st.sampled_from([True, False, "never"]),
    chunk=st.sampled_from([45, 1024]),
    pages=st.none() | st.integers(12, 24),
    seed=st.integers(0, 999),
)
def test_a_beam_search_is_stock_s(name, lengths, shared, ends, limit, beams, early_stopping, chunk, pages, seed):
    call = ragged(lengths, shared, seed) | ending_often(ends) | {"max_new_tokens": limit, "min_new_tokens": 2}
    call |= {"num_beams": beams, "early_stopping": early_stopping}
    with scheduled(chunk, pages):
        assert_stock_s(small(name), call, call, seed)
