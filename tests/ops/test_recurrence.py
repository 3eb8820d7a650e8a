"""The recurrent kernels, against their references in float64 and beside transformers' own functions."""

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode.cache.states import State, StateSlots
from hf_fastdecode.hf import modeling_api
from hf_fastdecode.model.recurrence import reference, states_for

from ..forward.helpers import NEEDS_5_17
from ..helpers import DEVICE, assert_same_bits, randint, randn, tensor
from .test_layers import DTYPES

pytestmark = [NEEDS_5_17, pytest.mark.every_triton, pytest.mark.every_transformers]
SOURCES, ROWS = [1, 0, 1], 4  # of three beams, in a step that has one padding row


def stock(name):
    return modeling_api.pytorch_version(getattr(hf.models.qwen3_5.modeling_qwen3_5, name))


def bound(prompts):
    slots = StateSlots([prompts.clone()], 1)
    slots.select(tensor(SOURCES))
    slots.make_room()
    states = states_for("triton", (State(0, "", 0, prompts.shape[1:], prompts.dtype),), ROWS, DEVICE)
    states.bind(slots)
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
    assert_as_exact_as_stock((actual[:3], slots.new[0]), (expected[..., 0], state), exact)
    assert_same_bits((again, slots.old[0]), (actual, prompts))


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
    assert_as_exact_as_stock((actual[:3], slots.new[0]), (expected[:, 0], state), exact)
    assert_same_bits((again, slots.old[0]), (actual, prompts))
    assert actual.isfinite().all()


@given(st.sampled_from([(3,), (2, 2500)]), st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_slots_follow_rows_that_part_change_places_and_leave(backend, shape, counts):
    expected = randn(2, *shape).repeat_interleave(3, 0)
    slots = StateSlots([expected[::3].clone()], 3)
    states = states_for(backend, (State(0, "", 0, shape, expected.dtype),), 8, DEVICE)
    for step, count in enumerate(sorted(counts, reverse=True)):
        rows = randint(len(expected), count, seed=step)
        slots.select(rows)
        slots.make_room()
        states.bind(slots)
        before, added, loaded = expected[rows], randn(8, *shape, seed=step + 1), states.load(0)
        assert_same_bits(loaded, torch.cat([before, torch.zeros_like(added[count:])]))
        states.store(0, loaded + added)
        expected = before + added[:count]
        assert_same_bits(states.load(0, True)[:count], expected)
        slots.advance()
        assert len(slots.old[0]) == count
    slots.retreat()
    assert_same_bits(slots.take_out(), [before])
