"""Recurrent layers in verify steps, against their rules in float64 on only the tokens that stay."""

import functools

import numpy as np
import pytest
import torch

from hf_fastdecode.cache.states import State, StateSlots, packed, state_in
from hf_fastdecode.model.recurrence import reference, states_for

from ..forward.helpers import NEEDS_5_17
from ..helpers import DEVICE, ON_GPU, assert_same_bits, randn, tensor

pytestmark = [NEEDS_5_17, pytest.mark.every_triton]
ROWS, WIDTH, STEPS = 3, 4, 16 if ON_GPU else 6
HEADS, DIM = (16, 128) if ON_GPU else (2, 24)


def convolution(dtype):
    weight, bias = randn(HEADS * DIM, 4, seed=1).to(dtype), randn(HEADS * DIM, seed=2).to(dtype)
    exact = functools.partial(reference.convolve, weight=weight.double(), bias=bias.double(), silu=True)
    state = State(0, "conv_states", 0, (HEADS * DIM, 4), dtype)
    return state, [(HEADS * DIM,)], exact, lambda states, inputs: states.convolve(0, inputs, weight, bias, silu=True)


def delta_rule(dtype):
    shapes = [(HEADS // 2, DIM), (HEADS // 2, DIM), (HEADS, DIM), (HEADS,), (HEADS,)]
    return (
        State(0, "recurrent_states", 0, (HEADS, DIM, DIM), torch.float32),
        shapes,
        lambda state, *own: reference.delta_rule(state, *own[:3], -own[3].abs(), own[4].abs().clamp(max=1)),
        lambda states, *own: states.delta_rule(0, *own[:3], -own[3].abs(), own[4].abs().clamp(max=1)),
    )


def scan(dtype):
    decays, shapes = -randn(HEADS * 32, 1, seed=1).abs(), [(HEADS * 32,)] * 2 + [(2, DIM)] * 2
    return (
        State(0, "recurrent_states", 0, (HEADS, 32, DIM), torch.float32),
        shapes,
        lambda state, *own: reference.scan(state, own[0], own[1].abs(), decays, *own[2:]),
        lambda states, *own: states.scan(0, own[0], own[1].abs(), decays, *own[2:]),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", [convolution, delta_rule, scan])
def test_results_and_slots_follow_the_tokens_that_stay(backend, rule, dtype):
    """The host is a step behind, rows have their own widths, and each step runs twice, as for a capture."""
    (layout, shapes, exact, run), random = rule(dtype), np.random.default_rng(0)
    first = randn(ROWS, *layout.shape).to(layout.dtype)
    slots = StateSlots((layout,), DEVICE)
    slots.append(list(packed((layout,), [first])))
    slots, clock = slots.for_drafts(WIDTH), torch.zeros((ROWS + 1) * WIDTH, dtype=torch.int64, device=DEVICE)
    states = states_for(backend, (layout,), len(clock), ROWS + 1, DEVICE, clock)
    kept, known, no_rows = [[each] for each in first.double().split(1)], np.zeros(ROWS, np.int64), np.zeros(ROWS, bool)
    for step in range(STEPS):
        widths, places = random.integers(1, WIDTH + 1, ROWS), np.array([len(each) - 1 for each in kept])
        segments = np.stack([widths.cumsum() - widths, widths], 1)
        clock[tensor(segments[:, 0].tolist()).long()] = tensor(places.tolist()).long()
        tensors = [randn(len(clock), *each, seed=9 * step + index).to(dtype) for index, each in enumerate(shapes)]
        slots.make_room(np.arange(ROWS))
        targets = slots.targets(places + 1 if step == STEPS - 1 else known, no_rows)
        states.bind(slots.replays(segments, 0 * known, targets), None)
        results = run(states, *tensors)[: widths.sum()]
        assert_same_bits(run(states, *tensors)[: widths.sum()], results)
        slots.advance_to(targets, no_rows)
        for (start, count), own, row in zip(segments, kept, slots.rows, strict=True):
            for token in range(start, start + count):
                expected, state = exact(own[-1], *(each[token : token + 1].double() for each in tensors))
                assert (results[token] - expected[0]).norm() <= (
                    1e-5 if dtype == torch.float32 else 8e-3
                ) * expected.norm()
                own.append(state)
            torch.testing.assert_close(
                state_in(row.old, (layout,), 0).double(), own[row.position][0], rtol=1e-4, atol=1e-4
            )
            del own[len(own) - random.integers(count) :]
        known = places
