"""Seeded calls of all kinds start at random moments, some of them fail, and memory is short."""

import contextlib
import gc
import threading
from unittest import mock

import pytest
import torch
import transformers as hf
from hypothesis import event, given
from hypothesis import strategies as st

import hf_fastdecode as fd
from hf_fastdecode.cache.pages import PAGE
from hf_fastdecode.engine import sharing
from hf_fastdecode.runner import prefill

from ..forward.helpers import CACHE, DETAILS, assert_alike, small
from ..forward.test_mid_call_fallbacks import built
from ..models import Spy, tokenizer
from .helpers import audited, ending_often, ragged, room_for, shortest_prefix
from .threads import Caller, assert_all_have_left

KINDS = {  # Callbacks and caches have state, so each use makes its own.
    "greedy": lambda model, seed: {},
    "penalised": lambda model, seed: {"repetition_penalty": 1.1 + seed % 5 / 4, "min_new_tokens": seed % 3 + 1},
    "the top token": lambda model, seed: {"do_sample": True, "top_k": 1, "temperature": 1.5 + seed % 2},
    "a seed": lambda model, seed: {"do_sample": True, "top_k": 0, "seed": seed},
    "samples": lambda model, seed: {"do_sample": True, "top_k": 0, "seed": seed, "num_return_sequences": 2},
    "beams": lambda model, seed: {"num_beams": 2, "min_new_tokens": 2},
    "drafts": lambda model, seed: {"speculate": True},
    "scores": lambda model, seed: DETAILS,
    "stop strings": lambda model, seed: {"stop_strings": ["a", "7"], "tokenizer": tokenizer()},
    "a processor": lambda model, seed: {"logits_processor": [Spy()]},
    "a criterion": lambda model, seed: {"stopping_criteria": [lambda ids, scores: ids[:, -1] == 9]},
    "a streamer": lambda model, seed: {"streamer": hf.TextIteratorStreamer(tokenizer())},
    "a cache": lambda model, seed: {CACHE: hf.DynamicCache(config=model.config)},
}
FAILURES = [None, None, None, ValueError, KeyboardInterrupt]
CALLS = st.tuples(
    st.sampled_from([*KINDS, "greedy", "penalised"]),
    st.lists(st.integers(1, 2 * PAGE + 1), min_size=1, max_size=2),  # the prompts' lengths
    st.integers(3, PAGE + 6),  # new tokens
    st.integers(0, 999),
    st.sampled_from(FAILURES),
    st.sampled_from([0, 0, 0.003, 0.02, 0.1]),  # seconds before it starts
)


def keywords_for(model, kind, lengths, limit, seed, failure):
    lengths = lengths[:1] if kind == "a streamer" else lengths
    call = (
        ragged(lengths, seed=seed) | ending_often(1 + seed % 2) | {"max_new_tokens": limit} | KINDS[kind](model, seed)
    )

    def fail(ids, scores):
        if ids.shape[1] >= max(lengths) + 1 + seed % limit:
            raise failure
        return ids[:, -1] < 0

    return call if failure is None else call | {"stopping_criteria": [fail]}


def assert_same(actual, expected, ours, alone):
    if isinstance(expected, BaseException):
        assert type(actual) is type(expected), actual
    else:
        assert not isinstance(actual, BaseException), actual
        assert_alike(actual, expected)
    if CACHE in ours:
        assert_alike(ours[CACHE], alone[CACHE])
    if "streamer" in ours:
        assert list(ours["streamer"].text_queue.queue) == list(alone["streamer"].text_queue.queue)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5_text"])
@given(
    calls=st.lists(CALLS, min_size=3, max_size=7),
    pages=st.none() | st.integers(13, 24),
    chunk=st.sampled_from([16, 1024]),
)
def test_each_call_gives_what_it_gives_alone(name, calls, pages, chunk):
    model, threads = fd.patch(built(name)[0] if "_" in name else small(name)), threading.active_count()
    alone, ours = ([keywords_for(model, *each[:-1]) for each in calls] for _ in range(2))
    with shortest_prefix(PAGE):  # so that the long prompts are kept, or hit, in the calls below
        expected = [Caller(model, each).outcome().value for each in alone]
    with (
        room_for(pages) if pages else contextlib.nullcontext(),
        mock.patch.object(sharing, "STALLED", 0.01),
        mock.patch.object(prefill, "MOST_TOKENS", chunk),
        shortest_prefix(PAGE),
        audited() as slabs,
    ):
        callers = [Caller(model, keywords, each[-1]) for keywords, each in zip(ours, calls, strict=True)]
        outcomes = [each.outcome() for each in callers]
    for (actual, _), *others in zip(outcomes, expected, ours, alone, strict=True):
        assert_same(actual, *others)
    event(f"calls: {len(calls)}")
    event(f"most calls in a step: {max(each.run.most_calls for each in outcomes)}")
    event(f"rows were queued: {any('for memory' in str(each.run) for each in outcomes)}")
    del callers, outcomes, actual
    assert not any(each() is not None for each in slabs), "a page has outlived its call"
    assert_all_have_left()
    assert threading.active_count() == threads


@pytest.mark.slow
def test_a_busy_service_stops_capturing_and_its_memory_stands_still(captures):
    """Many shapes of call, three times over. Only a GPU reserves memory; the captures are counted anywhere."""
    model, seen = fd.patch(small("llama")), []
    shapes = [(rows, length, beams) for rows in (1, 2, 3, 5, 9, 17) for length in range(3, 200, 6) for beams in (1, 2)]
    for _ in range(3):
        for rows, length, beams in shapes:
            model.generate(**ragged([length] * rows), max_new_tokens=3, num_beams=beams)
        gc.collect()
        seen.append((len(captures), torch.cuda.memory_reserved()))
    assert 0 < seen[0][0] == seen[1][0] and seen[1] == seen[2]
