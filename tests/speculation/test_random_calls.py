"""Whole seeded calls against stock's plain ones, whatever the drafter gets right."""

import contextlib
from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import event, given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import hf_fastdecode as fd
from hf_fastdecode.cache.pages import PAGE
from hf_fastdecode.engine import scheduler

from ..engine.helpers import ending_often, ragged, stopping_at
from ..engine.test_random_calls import LENGTHS, PROCESSORS, SAMPLING, scheduled
from ..forward.helpers import CACHE, assert_alike, run_stock, small
from ..helpers import random_state
from ..models import FAMILIES, run
from .heads import HYBRIDS, WITH_HEADS, hybrid, with_head
from .helpers import assert_speculated, knowing, nearly

DRAFTERS = ["n-grams", "a model", "always right", "always wrong", "wrong now and then"]


def logprobs_of(output, lengths):
    tokens = output.sequences[:, -len(output.logits) :]
    logprobs = torch.stack(output.logits, 1).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    return logprobs * (torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None])


def model_and_drafter(name, drafter):
    """A model with a head always drafts with that, and a draft model of a hybrid is the hybrid itself."""
    if name in WITH_HEADS:
        return with_head(name)
    model = small(name) if name in FAMILIES else hybrid(name)
    return model, True if drafter != "a model" else nearly(name) if name in FAMILIES else model


def check(name, rows, ends, per_prompt, settings, drafter, tokens, memory, seed):
    (model, own), (lengths, limits) = model_and_drafter(name, drafter), zip(*rows, strict=True)
    inputs, limits, copies = (
        ragged(lengths, 0, seed),
        [each + 5 for each in limits],
        settings.get("num_return_sequences", 1),
    )
    ours = theirs = inputs | ending_often(ends) | settings | {"max_new_tokens": max(limits)}
    if per_prompt:
        theirs, ours = theirs | stopping_at(limits, inputs, copies), ours | {"max_new_tokens": limits}
    with sdpa_kernel(SDPBackend.MATH):  # The memory-efficient one is wrong for one head of keys and 65 tokens.
        expected = run_stock(model, global_seed=seed, **theirs, return_dict_in_generate=True, output_logits=True)
    state, wrong_every = random_state(), {"always wrong": 1, "wrong now and then": 4}.get(drafter)

    ours = ours | {"speculate": own, "speculate_tokens": tokens}
    with contextlib.ExitStack() as stack:
        if drafter in DRAFTERS[2:]:
            stack.enter_context(knowing(expected.sequences, wrong_every, heads=name in WITH_HEADS))
        if memory != "cache returned":
            stack.enter_context(scheduled(4096, memory))
        if isinstance(memory, int):  # Recurrent states and their logs get room for two rows.
            room = mock.patch.object(scheduler, "budget_for", lambda kv: memory * kv.page_bytes + 2 * kv._row_bytes)
            stack.enter_context(room)
        actual = run(fd.patch(model), seed, **ours, output_logprobs=True, return_cache=memory == "cache returned")
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert torch.equal(random_state(), state)
    new = expected.sequences[:, -len(expected.logits) :]
    is_end = (new >= 2) & (new < 2 + ends)
    made = (is_end.cumsum(1) - is_end.long() == 0).sum(1)
    made = made.minimum(made.new_tensor(limits).repeat_interleave(copies)) if per_prompt else made
    assert_alike(actual.logprobs, logprobs_of(expected, made))
    if memory == "cache returned":
        assert_alike(actual[CACHE], expected[CACHE], max(lengths) - min(lengths))

    used = assert_speculated(model)
    assert used.accepted == 0 or drafter != "always wrong"
    assert used.accepted > 0 or drafter != "always right" or made.max() < 3 or isinstance(memory, int)
    assert used.drafter == WITH_HEADS.get(name, type(own).__name__ if drafter == "a model" else "n-grams")
    event(f"{drafter}: some accepted: {used.accepted > 0}")
    event(f"rows were queued: {any('queued' in each for each in used.reasons)}")


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2", "bart", "t5", *HYBRIDS, *WITH_HEADS])
@hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 3, 1))
@given(
    rows=st.lists(st.tuples(LENGTHS, st.integers(1, 2 * PAGE)), min_size=1, max_size=5),
    ends=st.integers(1, 4),
    per_prompt=st.booleans(),
    settings=st.builds(dict.__or__, SAMPLING, PROCESSORS),
    drafter=st.sampled_from(DRAFTERS),
    tokens=st.sampled_from([None, 3, 15]),
    memory=st.sampled_from([None, "cache returned"]) | st.integers(14, 24),
    seed=st.integers(0, 999),
)
def test_a_call_is_stock_s(name, rows, ends, per_prompt, settings, drafter, tokens, memory, seed):
    if name in ("bart", "t5"):
        per_prompt = False  # whose stand-in for stock counts the decoder's ids
    check(name, rows, ends, per_prompt, settings, drafter, tokens, memory, seed)
