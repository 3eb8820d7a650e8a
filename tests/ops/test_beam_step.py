import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode import ops

from ..helpers import DEVICE, INF, ON_GPU, randint, randn, tensor

pytestmark = pytest.mark.every_triton


def slow_step(totals, offsets, widths, ended=None, ids=None):
    """Each item's (id, score, parent) triples. `ended` maps a row to its (id, frozen score)."""
    items, ended = [], ended or {}
    for (start, end), width in zip(itertools.pairwise(offsets), widths, strict=True):
        entries = []
        for row in range(start, end):
            tokens = range(totals.shape[1]) if ids is None else ids[row].tolist()
            pairs = [ended[row]] if row in ended else zip(tokens, totals[row].tolist(), strict=True)
            entries += [(token, score, row) for token, score in pairs if score > -INF]
        alive = any(row not in ended for row in range(start, end))
        items.append(sorted(entries, key=lambda entry: -entry[1])[:width] if alive else [])
    return items


def assert_step(result, expected):
    flat = [entry for item in expected for entry in item]
    padding = len(result.ids) - len(flat)
    assert result.offsets.tolist() == [0, *itertools.accumulate(map(len, expected))]
    assert result.ids.tolist() == [entry[0] for entry in flat] + [-1] * padding
    assert result.parents.tolist() == [entry[2] for entry in flat] + [-1] * padding
    assert result.scores.tolist() == pytest.approx([entry[1] for entry in flat] + [-INF] * padding, abs=1e-5)


@given(
    sizes=st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(any),
    columns=st.integers(1, 900),
    width=st.integers(1, 300),
    grain=st.sampled_from([1e-4, 1, 100]),
    masked=st.sampled_from([-9, 2]),
)
def test_any_ragged_batch_with_ties_and_masks(backend, sizes, columns, width, grain, masked):
    offsets = [0, *itertools.accumulate(sizes)]
    scores = (
        (randn(offsets[-1], columns) / grain).round().masked_fill(randn(offsets[-1], columns, seed=1) < masked, -INF)
    )
    assert_step(ops.beam_step(scores, offsets, width), slow_step(scores, offsets, [width] * len(sizes)))


@pytest.mark.parametrize(
    ("columns", "grain", "masked"),
    [(9000, 1e-4, -9), (9000, 100, -9), (9000, 1, 3.3), (20, 1, 0)],
    ids=["distinct", "all tied", "mostly masked", "too few"],
)
def test_several_programs_share_a_wide_search(kernels, launches, columns, grain, masked):
    scores = (randn(3, columns) / grain).round().masked_fill(randn(3, columns, seed=1) < masked, -INF)
    assert_step(ops.beam_step(scores, [0, 3], 70), slow_step(scores, [0, 3], [70]))
    assert "merge_candidates" in launches


@pytest.mark.parametrize("width", [4, 40])
@pytest.mark.parametrize("order", ["rising", "falling", "ties under a few", "two levels of ties"])
def test_more_tokens_reach_the_bound_than_a_shortlist_holds(kernels, order, width):
    """The best tokens stand together, so the maxima of their cells bound them badly."""
    ids = torch.arange(3000.0, device=DEVICE)
    scores = {"rising": ids, "falling": -ids, "ties under a few": (ids > 2997) * ids, "two levels of ties": ids // 1500}
    scores = torch.stack([scores[order], scores[order] - 1])
    assert_step(ops.beam_step(scores, [0, 2], width), slow_step(scores, [0, 2], [width]))


def test_probabilities_candidate_ids_and_ended_beams(backend):
    probs, ids = randn(7, 5).softmax(-1), randint(1000, 7, 5, low=10)
    previous, last = tensor([-1.0, -1.2, -9.0, -0.5, -0.7, -2.0, -3.0]), tensor([3, 9, 9, 8, 8, 9, 4])
    offsets, widths = [0, 3, 5, 5, 7], [3, 2, 2, 4]
    result = ops.beam_step(
        probs,
        offsets,
        widths,
        previous_scores=previous,
        previous_ids=last,
        end_ids=[9, 8, 8, 4],
        candidate_ids=ids,
        from_probabilities=True,
    )
    ended = {row: (last[row].item(), previous[row].item()) for row in (1, 2, 3, 4, 6)}
    expected = slow_step(probs.log() + previous[:, None], offsets, widths, ended, ids)
    assert expected[0][0] == (9, pytest.approx(-1.2), 1) and expected[1] == []
    assert_step(result, expected)


def test_a_result_is_the_next_step_s_arguments(backend):
    table = tensor([[0, 0.15, 0.25, 0.6], [0.02, 0.9, 0.03, 0.05], [0.04, 0.1, 0.06, 0.8], [0.25] * 4])
    ids, scores, offsets = tensor([0, 3]), tensor([0.0, 0.0]), tensor([0, 1, 2])
    for _ in range(2):
        ids, scores, _, offsets = ops.beam_step(
            table[ids], offsets, 2, previous_scores=scores, previous_ids=ids, end_ids=3, from_probabilities=True
        )
    assert offsets.tolist() == [0, 2, 2] and ids[:2].tolist() == [3, 3]
    assert scores[:2].tolist() == pytest.approx([math.log(0.6), math.log(0.25 * 0.8)])


def test_many_items(backend):
    items = 40 if backend == "triton" and not ON_GPU else 100000
    scores = randn(items, 6)
    result = ops.beam_step(scores, torch.arange(items + 1, device=DEVICE), 2)
    assert torch.equal(result.ids, scores.topk(2).indices.flatten())


def test_no_rows():
    result = ops.beam_step(randn(0, 5), [0, 0], 2)
    assert result.offsets.tolist() == [0, 0] and result.ids.tolist() == [-1, -1]
