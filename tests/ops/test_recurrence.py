"""The recurrent kernels, against their references in float64 and beside transformers' own functions."""

import functools
import math

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode.cache.prefixes import Arrival
from hf_fastdecode.cache.states import State, StateSlots, packed, state_in
from hf_fastdecode.hf import modeling_api
from hf_fastdecode.model.recurrence import reference, states_for
from hf_fastdecode.runner.prefill import Chunk

from ..forward.helpers import NEEDS_5_17
from ..helpers import DEVICE, assert_same_bits, randint, randn, tensor
from .test_layers import DTYPES

pytestmark = [NEEDS_5_17, pytest.mark.every_triton, pytest.mark.every_transformers]
SOURCES, ROWS = [1, 0, 1], 4  # of three beams, in a step that has one padding row


def stock(name):
    return modeling_api.pytorch_version(getattr(hf.models.qwen3_5.modeling_qwen3_5, name))


def slots_with(rows):
    """For one state."""
    layout = (State(0, "", 0, rows.shape[1:], rows.dtype),)
    slots = StateSlots(layout, DEVICE)
    slots.append(list(packed(layout, [rows])))
    return slots


def held(slots, side):
    return state_in(torch.stack([getattr(row, side) for row in slots.rows]), slots.states, 0)


def bound(prompts):
    slots, rows = slots_with(prompts[[0, 1, 0]]), np.arange(3)
    slots.reorder(tensor(SOURCES), 0)
    slots.make_room(rows)
    states = states_for("triton", slots.states, ROWS, None, DEVICE)
    states.bind(*slots.blocks(rows))
    return states, slots


def assert_as_exact_as_stock(ours, theirs, exact):
    for actual, expected, best in zip(ours, theirs, exact, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - best).norm() <= 2 * (expected - best).norm() + 1e-6 * best.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("channels", "taps", "silu"), [(20, 3, False), (384, 4, True)])
def test_the_convolution(kernels, channels, taps, silu, dtype):
    prompts, weight = randn(2, channels, taps, dtype=dtype), randn(channels, taps, dtype=dtype, seed=1)
    inputs = randn(ROWS, 2 * channels, dtype=dtype, seed=2)[:, :channels]
    bias = None if silu else randn(channels, dtype=dtype, seed=3)
    (states, slots), state = bound(prompts), prompts[SOURCES]
    actual, again = (states.convolve(0, inputs, weight, bias, silu=silu) for _ in range(2))
    wide = (each if each is None else each.double() for each in (state, inputs[:3], weight, bias))
    exact = reference.convolve(*wide, silu=silu)
    expected = stock(modeling_api.CONVOLVE)(inputs[:3, :, None], state, weight, bias, "silu" if silu else None)
    assert_as_exact_as_stock((actual[:3], held(slots, "new")), (expected[..., 0], state), exact)
    assert_same_bits((again, held(slots, "old")[:2]), (actual, prompts))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("group", "height", "width"), [(2, 12, 70), (1, 128, 128)])
def test_the_delta_rule(kernels, group, height, width, dtype):
    heads, prompts = 2 * group, randn(2, 2 * group, height, width)
    queries, keys = randn(ROWS, 2, 2 * height, dtype=dtype, seed=1).chunk(2, 2)
    others = [randn(ROWS, heads, width, dtype=dtype, seed=2), -randn(ROWS, heads, seed=3).exp()]
    others.append(randn(ROWS, heads, dtype=dtype, seed=4).sigmoid())
    states, slots = bound(prompts)
    actual, again = (states.delta_rule(0, queries, keys, *others) for _ in range(2))
    exact = reference.delta_rule(prompts[SOURCES].double(), *(each[:3].double() for each in (queries, keys, *others)))
    given = [
        each[:3, None] for each in (queries.repeat_interleave(group, 1), keys.repeat_interleave(group, 1), *others)
    ]
    options = {"initial_state": prompts[SOURCES], "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected, state = stock(modeling_api.DELTA_RULE)(*given, **options)
    assert_as_exact_as_stock((actual[:3], held(slots, "new")), (expected[:, 0], state), exact)
    assert_same_bits((again, held(slots, "old")[:2]), (actual, prompts))
    assert actual.isfinite().all()


@given(st.sampled_from([(3,), (2, 2500)]), st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_slots_follow_rows_that_change_places_and_leave(backend, shape, counts):
    expected = randn(6, *shape)
    slots = slots_with(expected)
    states = states_for(backend, slots.states, 8, None, DEVICE)
    for step, count in enumerate(sorted(counts, reverse=True)):
        rows, parents = np.arange(count), randint(count, count, seed=step)
        slots.select(rows)
        slots.reorder(parents, 0)
        slots.make_room(rows)
        states.bind(*slots.blocks(rows))
        before, added, loaded = expected[parents], randn(8, *shape, seed=step + 1), states.load(0)
        assert_same_bits(loaded, torch.cat([before, torch.zeros_like(added[count:])]))
        states.store(0, loaded + added)
        expected = before + added[:count]
        assert_same_bits(states.load(0, True)[:count], expected)
        slots.advance(rows)
    slots.retreat()
    assert_same_bits(slots.take_out(), [before])


RUNS = [(0, 70), (20, 35), (32, 33)]  # of positions. Only the first begins its row.
TOKENS = sum(end - start for start, end in RUNS)


def prefilled(backend, before, rule):
    """The results of a chunk with padding, and the states at the runs' ends and at the first one's position 64."""
    slots, chunk = slots_with(before), Chunk()
    arrivals = [Arrival(0, None, np.arange(end), None, start, start) for start, end in RUNS]
    for each, row, (start, end) in zip(arrivals, slots.rows, RUNS, strict=True):
        each.states = {end: slots.new_slot()} | ({start: row.old} if start else {64: slots.new_slot()})
        chunk.add(0, each, start, end)
    states = states_for(backend, slots.states, TOKENS + 3, 9, DEVICE)
    states.bind(list(chunk.blocks()), None)
    out = rule(states)
    assert not out[TOKENS:].any()
    assert_same_bits(held(slots, "old"), before)
    ends = [arrivals[0].states[64], *(each.states[len(each.tokens)] for each in arrivals)]
    return out[:TOKENS], state_in(torch.stack(ends), slots.states, 0)


def exactly(before, update, tensors):
    results, states, tokens = [], [], iter(zip(*(each.double().split(1) for each in tensors), strict=True))
    for state, (start, end) in zip(before.double().split(1), RUNS, strict=True):
        state = state * bool(start)
        for position in range(start + 1, end + 1):
            result, state = update(state, *next(tokens))
            results.append(result)
            states += [state] * (position in (64, end))
    return torch.cat(results), torch.cat(states)


def assert_rounded(actual, exact, dtype):
    for ours, best in zip(actual, exact, strict=True):
        assert (ours - best).norm() <= {torch.float32: 2e-6, torch.float16: 2e-3}.get(dtype, 4e-3) * best.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("channels", "taps", "silu"), [(20, 3, False), (130, 4, True)])
def test_the_convolution_of_a_prefill(backend, channels, taps, silu, dtype):
    before, weight = randn(3, channels, taps, dtype=dtype), randn(channels, taps, dtype=dtype, seed=1)
    inputs = randn(TOKENS + 3, 2 * channels, dtype=dtype, seed=2)[:, :channels]
    bias = None if silu else randn(channels, dtype=dtype, seed=3)
    actual = prefilled(backend, before, lambda states: states.convolve(0, inputs, weight, bias, silu=silu))
    exact = exactly(before, functools.partial(reference.convolve, weight=weight, bias=bias, silu=silu), [inputs])
    assert_rounded(actual, exact, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("repeats", [False, True], ids=["random", "one key"])
@pytest.mark.parametrize(("group", "height", "width"), [(2, 12, 70), (1, 128, 128)])
def test_the_chunked_delta_rule(backend, group, height, width, repeats, dtype):
    """With one key throughout and hardly any decay, a power series for the inverse would lose all its digits."""
    heads, tokens, before = 2 * group, TOKENS + 3, randn(3, 2 * group, height, width)
    queries, keys = randn(tokens, 2, 2 * height, dtype=dtype, seed=1).chunk(2, 2)
    log_decays, rates = (
        -randn(tokens, heads, scale=3, seed=3).exp(),
        randn(tokens, heads, dtype=dtype, seed=4).sigmoid(),
    )
    if repeats:
        keys, log_decays, rates = keys[:1].expand_as(keys), log_decays * 1e-6, rates / 10 + 0.9
    tensors = [queries, keys, randn(tokens, heads, width, dtype=dtype, seed=2), log_decays, rates]
    actual = prefilled(backend, before, lambda states: states.delta_rule(0, *tensors))
    assert_rounded(actual, exactly(before, reference.delta_rule, tensors), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "groups", "columns"), [((24, 12), 1, 12), ((4, 16, 128), 2, 1)], ids=["Mamba", "Mamba-2"]
)
def test_the_scan(backend, shape, groups, columns, dtype):
    before, tokens, channels = randn(3, *shape), TOKENS + 3, math.prod(shape[:-1])
    inputs, steps = randn(tokens, channels, dtype=dtype, seed=1), randn(tokens, channels, dtype=dtype, seed=2).sigmoid()
    decays, others = (
        -randn(channels, columns, seed=3).exp(),
        [randn(tokens, groups, shape[-1], dtype=dtype, seed=each) for each in (4, 5)],
    )
    actual = prefilled(backend, before, lambda states: states.scan(0, inputs, steps, decays, *others))
    exact = exactly(
        before, lambda state, *own: reference.scan(state, *own[:2], decays, *own[2:]), [inputs, steps, *others]
    )
    assert_rounded(actual, exact, torch.float32)
