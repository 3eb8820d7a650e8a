import inspect

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..helpers import assert_same_bits, kept, randint, randn, tensor

pytestmark = [pytest.mark.every_triton, pytest.mark.every_transformers]

S = [[2.0, -2.0, 1.0, 0.0]]
CASES = [
    (fd.FastRepetitionPenaltyLogitsProcessor, (1.3,), (0.0,)),
    (fd.FastRepetitionPenaltyLogitsProcessor, (0.7, 4), (2,)),
    (fd.FastNoRepeatNGramLogitsProcessor, (1,), (0,)),
    (fd.FastNoRepeatNGramLogitsProcessor, (3,), (2.0,)),
    (fd.FastTopKLogitsWarper, (7,), (0,)),
    (fd.FastTopKLogitsWarper, (1, -50.0, 3), (1.5,)),
    (fd.FastTopPLogitsWarper, (0.8,), (1.5,)),
    (fd.FastTopPLogitsWarper, (0.1, -50.0, 4), (0.5, 0.0, 0)),
    (fd.FastMinPLogitsWarper, (0.1,), (-0.1,)),
    (fd.FastMinPLogitsWarper, (0.99, -50.0, 4), (2,)),
    (fd.FastTypicalLogitsWarper, (0.6,), (1.0,)),
    (fd.FastTypicalLogitsWarper, (0.01, -50.0, 4), (0.5, 0.0, 0)),
    (fd.FastEpsilonLogitsWarper, (0.2, -50.0, 4), (0.0,)),
    (fd.FastEtaLogitsWarper, (0.01,), (1.0,)),
]


def stock_of(cls):
    return getattr(hf, cls.__name__.removeprefix("Fast"))


@pytest.mark.parametrize(("cls", "arguments", "_"), CASES)
def test_results_are_stock_s(backend, cls, arguments, _):
    scores, ids = randn(3, 301, scale=2)[:, 1:], randint(4, 3, 80)[:, ::2] * 50
    before, processor = scores.clone(), cls(*arguments)
    first, second = hf.LogitsProcessorList([processor])(ids, scores), processor(ids[:, :9], scores)
    assert_same_bits(first, stock_of(cls)(*arguments)(ids, scores))
    assert_same_bits(second, stock_of(cls)(*arguments)(ids[:, :9], scores))
    assert_same_bits(scores, before)


@pytest.mark.parametrize(("cls", "good", "bad"), [*CASES, (fd.FastTemperatureLogitsWarper, (0.5,), (0.0,))])
def test_arguments_attributes_and_errors_are_stock_s(cls, good, bad):
    stock = stock_of(cls)
    assert issubclass(cls, stock) and inspect.signature(cls) == inspect.signature(stock)
    assert vars(cls(*good)) == vars(stock(*good))
    with pytest.raises(ValueError) as expected:
        stock(*bad)
    with pytest.raises(ValueError) as actual:
        cls(*bad)
    assert str(actual.value) == str(expected.value)


def test_temperature():
    assert fd.FastTemperatureLogitsWarper(0.5)(None, tensor(S)).tolist() == [[4, -4, 2, 0]]


@pytest.mark.parametrize(
    ("ids", "ignored", "expected"),
    [
        ([0, 0, 1, 1, 3], None, [1, -4, 1, 0]),
        ([0, 0, 1], 2, [2, -4, 1, 0]),
        ([0, 4, -100], None, [1, -2, 1, 0]),
        ([], None, S[0]),
    ],
)
def test_known_repetition_penalties(backend, ids, ignored, expected):
    processor = fd.FastRepetitionPenaltyLogitsProcessor(2.0, ignored)
    assert processor(tensor([ids], torch.int64), tensor(S)).tolist() == [expected]


def test_known_ngram_ban(backend):
    assert kept(fd.FastNoRepeatNGramLogitsProcessor(2)(tensor([[1, 2, 3, 2, 1]]), tensor(S))) == [{0, 1, 3}]


def test_half_precision_overflows_as_in_stock(backend):
    scores, ids = tensor([[-60000, 3, 1]], torch.float16), tensor([[0, 1]], torch.int32)
    expected = hf.RepetitionPenaltyLogitsProcessor(1.7)(ids.long(), scores)
    assert_same_bits(fd.FastRepetitionPenaltyLogitsProcessor(1.7)(ids, scores), expected)


def test_a_changed_attribute_takes_effect(backend):
    warper = fd.FastTopKLogitsWarper(1)
    assert kept(warper(None, tensor(S))) == [{0}]
    warper.top_k = 2
    assert kept(warper(None, tensor(S))) == [{0, 2}]


def test_what_the_kernels_do_not_take_goes_to_stock_s_code():
    ids, ours, stock = (
        randint(9, 2, 4),
        fd.FastRepetitionPenaltyLogitsProcessor(2.0),
        hf.RepetitionPenaltyLogitsProcessor(2.0),
    )
    for scores in (randn(2, 3, 9), randn(2, 9, dtype=torch.float64) / 3):
        assert_same_bits(ours(ids, scores.clone()), stock(ids, scores.clone()))
    scores = tensor(S).requires_grad_()
    ours(tensor([[0, 1]]), scores).sum().backward()
    assert scores.grad.tolist() == [[0.5, 2, 1, 1]]
