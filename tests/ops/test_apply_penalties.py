import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode import ops

from ..helpers import DEVICE, INF, assert_same_bits, randint, randn, slow_penalties, tensor

pytestmark = pytest.mark.every_triton

ALL = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}


def expected_rows(logits, ids):
    return torch.stack([slow_penalties(row, history, *ALL.values()) for row, history in zip(logits, ids, strict=True)])


@given(
    vocab=st.integers(1, 5000),
    length=st.integers(0, 1500),
    span=st.sampled_from([2, 6000]),
    values=st.tuples(st.floats(0.5, 2), st.floats(-2, 2), st.floats(-1, 1), st.integers(0, 30), st.integers(0, 30)),
)
def test_any_history_matches_a_token_by_token_reference(backend, vocab, length, span, values):
    logits, ids = randn(2, vocab), randint(span, 2, length, low=-1)
    names = ("repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_ignore_length", "count_from")
    other = (1.5, 0.25, 0.5, 3, 0)
    actual = ops.apply_penalties(logits, ids, **dict(zip(names, zip(values, other, strict=True), strict=True)))
    expected = [slow_penalties(logits[row], ids[row], *settings) for row, settings in enumerate((values, other))]
    torch.testing.assert_close(actual, torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_finite_half_precision_logits_stay_finite(backend, dtype):
    largest = torch.finfo(dtype).max
    logits = tensor([[0.9 * largest, -0.9 * largest, -INF, INF, 1]], dtype)
    assert ops.apply_penalties(logits, temperature=0.5).tolist() == [[largest, -largest, -INF, INF, 2]]
    assert ops.apply_penalties(logits, tensor([[1]]), repetition_penalty=3)[0, 1] == -largest


def test_bias_in_every_form(backend):
    logits = randn(2, 100)
    dense = torch.zeros(2, 100, device=DEVICE)
    dense[0, 3], dense[0, 99], dense[1, 40] = 1.5, -INF, -2
    shared = [{3: 1.5, 99: -INF}, {"3": 1.5, "99": -INF}, dense[0], dense[0].cpu().double().numpy()]
    for bias in shared:
        assert_same_bits(ops.apply_penalties(logits, logit_bias=bias), logits + dense[0])
    for bias in [[shared[0], {40: -2}], dense, dense.cpu(), list(dense)]:
        assert_same_bits(ops.apply_penalties(logits, logit_bias=bias), logits + dense)
    assert_same_bits(ops.apply_penalties(logits, logit_bias=[None, {}]), logits)


def test_min_length_per_row(backend):
    scores = ops.apply_penalties(randn(3, 40), randint(40, 3, 4), min_length=[4, 5, 0], eos_token_id=[2, 39])
    assert (scores == -INF).nonzero().tolist() == [[1, 2], [1, 39]]


def test_skipped_rows_and_a_padded_vocabulary(backend):
    logits, ids = randn(3, 4200), randint(4200, 3, 300)
    scores = ops.apply_penalties(logits, ids, **ALL, skip=[False, True, False], vocab_size=111)
    torch.testing.assert_close(scores[::2, :111], expected_rows(logits[::2, :111], ids[::2]))
    assert (scores[::2, 111:] == -INF).all()
    assert_same_bits(scores[1], logits[1])


def test_every_position_sees_the_row_s_history(backend):
    logits, ids = randn(3, 2, 50).transpose(0, 1), randint(50, 2, 20)
    scores = ops.apply_penalties(logits, ids, **ALL)
    for position in range(3):
        torch.testing.assert_close(scores[:, position], expected_rows(logits[:, position], ids))


@pytest.mark.parametrize("counted", [False, True], ids=["ids", "counts"])
def test_rows_map_to_slots_of_a_larger_table(backend, counted):
    logits, ids, slots = randn(3, 50), randint(50, 5, 20), [4, 0, 4]
    history = ids
    if counted:
        history = ops.TokenCounts(5, 50, DEVICE)
        history.update(ids)
    settings = {**ALL, "temperature": [0.5, 1, 1, 1, 4], "logit_bias": [{1: 1.0}, {}, {}, {}, {2: 2.0}]}
    logits_with_bias = logits + tensor([[0, 0, 2], [0, 1, 0], [0, 0, 2]]).float() @ torch.eye(3, 50, device=DEVICE)
    expected = expected_rows(logits_with_bias, ids[slots]) / tensor([[4], [0.5], [4]])
    torch.testing.assert_close(ops.apply_penalties(logits, history, slots=slots, **settings), expected)


def test_writes_only_where_it_is_told(backend):
    logits, ids = randn(2, 3, 50), randint(50, 2, 20)
    before, expected = logits.clone(), ops.apply_penalties(logits, ids, **ALL)
    assert_same_bits(logits, before)
    for shape in [(2, 3, 50), (2, 50)]:
        frame = torch.full((2, 3, 101), torch.nan, device=DEVICE)
        out, source = frame[..., 1::2], logits
        if len(shape) == 2:
            out, source = frame[:, 1, 1:51], logits[:, 1]
        assert ops.apply_penalties(source, ids, **ALL, out=out) is out
        assert_same_bits(out, expected if len(shape) == 3 else expected[:, 1])
        assert (~frame.isnan()).sum() == out.numel()
    assert_same_bits(ops.apply_penalties(logits, ids, **ALL, out=logits), expected)
    assert_same_bits(logits, expected)


@pytest.mark.parametrize("slots", [4, 70])
def test_counts_follow_updates_and_parents(backend, slots):
    counts, ids = ops.TokenCounts(slots, 300, DEVICE), randint(300, slots, 260).where(randint(60, slots, 260) == 0, 7)
    counts.update(ids)
    for step in range(3):
        parents, tokens = randint(slots, slots, seed=step), randint(9, slots, low=6, seed=step + 5)
        counts.reorder(parents)
        counts.update(tokens)
        ids = torch.cat([ids[parents], tokens[:, None]], 1)
    assert torch.equal(counts.to_dense().long(), torch.stack([row.bincount(minlength=300) for row in ids]))
    assert counts.to_dense().max() > 255
    logits = randn(2, 300)
    torch.testing.assert_close(
        ops.apply_penalties(logits, counts, slots=[0, 3], **ALL), expected_rows(logits, ids[[0, 3]])
    )


def test_counts_of_a_prompt_padding_and_a_reused_slot(backend):
    counts, logits = ops.TokenCounts(3, 8, DEVICE), randn(3, 8)
    counts.update([[5, 5], [6, 6], [7, 7]])
    counts.reset([0, 2])
    counts.update([[-1, 1, 2]], slots=[2], prompt=True)
    counts.update([2], slots=[2])
    assert counts.lengths.tolist() == [0, 2, 3]
    scores = ops.apply_penalties(logits, counts, **ALL, min_length=3, eos_token_id=0)
    expected = expected_rows(logits, [tensor([-1]), tensor([6, 6]), tensor([-1])])
    expected[2], expected[:2, 0] = slow_penalties(logits[2], tensor([1, 2, 2]), *ALL.values(), count_from=2), -INF
    torch.testing.assert_close(scores, expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda counts: pickle.loads(pickle.dumps(counts))], ids=range(2))
@pytest.mark.parametrize("loaded_on", ["the same backend", "torch"])
def test_a_copy_of_the_counts_goes_on_by_itself(backend, monkeypatch, clone, loaded_on):
    counts, logits = ops.TokenCounts(2, 70, DEVICE), randn(2, 70)
    ids = torch.cat([randint(70, 2, 20), tensor([[31], [69]]).expand(2, 300)], 1)
    counts.update(ids[:, :9], prompt=True)
    counts.update(ids[:, 9:-1])
    if loaded_on == "torch":
        monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    other = clone(counts)
    counts.reset()
    other.update(ids[:, -1])
    expected = [
        slow_penalties(row, history, *ALL.values(), count_from=9) for row, history in zip(logits, ids, strict=True)
    ]
    torch.testing.assert_close(ops.apply_penalties(logits, other, **ALL), torch.stack(expected))
    assert other.lengths.tolist() == [320, 320] and not counts.to_dense().any()
