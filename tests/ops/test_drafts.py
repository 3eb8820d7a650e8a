import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode.ops.backend import choose
from hf_fastdecode.ops.drafts import LONGEST_MATCH, Feed, Running, Span

from ..helpers import DEVICE, randint, randn, tensor

pytestmark = pytest.mark.every_triton


def drafts_for(row, source, count):
    """The longest ending wins, then the row's own text, then the latest place."""
    for size in range(min(LONGEST_MATCH, len(row)), 0, -1):
        for text in (row, source):
            for end in range(len(text) - 1, size - 1, -1):
                if text[end - size : end] == row[-size:]:
                    return (text[end:] * count if text is row else text[end:] + [-1] * count)[:count]
    return [-1] * count


@given(
    lengths=st.lists(st.integers(0, 40) | st.integers(1020, 1100), min_size=1, max_size=3),
    source=st.sampled_from([0, 1, 30, 1500]),
    vocab=st.sampled_from([2, 9, 500]),
    count=st.integers(1, 16),
    seed=st.integers(0, 99),
)
def test_drafts_follow_the_best_match(backend, lengths, source, vocab, count, seed):
    ids, sources = randint(vocab, len(lengths), 1120, seed=seed), randint(vocab, len(lengths), source, seed=seed + 1)
    expected = ids.tolist()
    for row, text, length in zip(expected, sources.tolist(), lengths, strict=True):
        row[length : length + count] = drafts_for(row[:length], text, count)
    choose(DEVICE).ops.drafts.look_up(ids, tensor(lengths), sources if source else None, count)()
    assert ids.tolist() == expected


def test_a_step_is_fed_no_draft_that_could_not_be_kept_and_no_step_past_the_last(backend):
    ids = torch.arange(10, 22, device=DEVICE).repeat(5, 1)
    ids[0, 5] = -1
    finished, failed = tensor([False, False, True, False, False]), tensor([False, False, False, True, False])
    running = Running(tensor([9, 6, 9, 9, 9]), tensor([1] * 5), finished, failed, tensor([True] + [False] * 4))
    lengths, feed = tensor([4, 4, 4, 4, 9]).repeat_interleave(2)[::2], Feed(*ids.new_full((2, 17), 7), 15)
    window, write = choose(DEVICE).ops.drafts.lay_out(ids, lengths, Span(2, 1, 3, 5), running)
    for each in (None, feed):
        write(each)
        assert window.tokens.tolist() == [[13, 14, -1], [13, 14, -1], [-1, -1, -1], [-1, -1, -1], [17, -1, -1]]
        assert window.steps.tolist() == [[1, 2, 3]] * 4 + [[5, 5, 5]] and torch.equal(window.lengths, window.steps + 3)
        assert running.drafted.tolist() == [1, 1, 0, 0, 0] and running.skip.tolist() == [False, False, True, True, True]
    assert feed.tokens.tolist() == [13, 14, 0] * 2 + [0] * 6 + [14, 0, 0, 7, 7]
    assert feed.steps.tolist() == [1, 2, 3] * 4 + [5, 5, 5, 7, 7]


@pytest.mark.parametrize(("size", "depth", "length"), [(5, 32, 8), (1001, 600, 20), (9000, 64, 16)])
def test_the_best_of_each_residue_is_scored_again(backend, size, depth, length):
    rough, hidden, weight, mean = randn(3, size), randn(3, depth, seed=1), randn(size, depth, seed=2), randn(depth)
    rough[2] = torch.nan
    expected, exact = rough + (hidden @ mean)[:, None], hidden @ weight.T
    for row, residue in itertools.product(range(2), range(min(length, size))):
        best = residue + length * rough[row, residue::length].argmax()
        expected[row, best] = exact[row, best]
    actual = choose(DEVICE).ops.drafts.rescore(rough, hidden, weight, mean, length)
    torch.testing.assert_close(actual[:2], expected[:2], rtol=1e-4, atol=1e-2)
