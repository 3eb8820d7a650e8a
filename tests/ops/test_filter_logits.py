import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode import ops

from ..helpers import DEVICE, INF, assert_filtered_as_stock, assert_same_bits, kept, randn, tensor

pytestmark = pytest.mark.every_triton


@pytest.mark.parametrize(
    ("scores", "settings", "expected"),
    [
        (torch.tensor([0.25, 0.125, 0.125, 0.5]).log(), {"top_p": 0.75}, {0, 3}),
        (torch.tensor([0.4, 0.3, 0.2, 0.1]).log(), {"top_k": 2, "top_p": 0.5}, {0}),
        (torch.tensor([3.0, 1, 1, 1, 0]), {"top_k": 2}, {0, 1, 2, 3}),
        (torch.tensor([1.0, 3, 2, 0]), {"top_p": 0}, {1}),
        (torch.tensor([1.0, 3, 2, 0]), {"top_p": 1e-8}, {1}),
        (torch.tensor([1.0, 3, 2, 0]), {"top_p": 0, "min_tokens_to_keep": 3}, {0, 1, 2}),
        (torch.tensor([1.0, 3, 3, 0]), {"min_p": 1}, {1, 2}),
        (torch.tensor([0.0, -0.0, -1]), {"top_k": 1}, {0, 1}),
    ],
)
def test_known_cuts(backend, scores, settings, expected):
    assert kept(ops.filter_logits(scores[None].to(DEVICE), **settings)) == [expected]


def test_top_k_per_row(backend):
    assert kept(ops.filter_logits(tensor([[1.0, 3, 2, 0]] * 3), top_k=[1, 2, 0])) == [{1}, {1, 2}, {0, 1, 2, 3}]


@pytest.mark.parametrize("vocab", [1, 4, 111, 50257, 262144])
def test_any_vocabulary(backend, vocab):
    scores, settings = randn(1, vocab, scale=3), {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
    assert_filtered_as_stock(ops.filter_logits(scores, **settings), scores, backend, **settings)


ROWS = {
    "flat": lambda vocab: randn(1, vocab),
    "peaked": lambda vocab: randn(1, vocab, scale=6),
    "ties": lambda vocab: randn(1, vocab).round(),
    "equal": lambda vocab: torch.full((1, vocab), -1.5, device=DEVICE),
    "rising": lambda vocab: torch.arange(vocab, device=DEVICE)[None] / 500,
    "masked": lambda vocab: randn(1, vocab).masked_fill(randn(1, vocab, seed=1) < 2.4, -INF),
    "outliers": lambda vocab: randn(1, vocab).masked_fill(randn(1, vocab, seed=1) < 0, torch.finfo().min),
}
EXTREMES = [
    {"top_k": 1000},
    {"top_k": 5999, "top_p": 0.9},
    {"top_k": 2**30},
    {"top_p": 0.9999999},
    {"top_p": 0.6},
    {"top_p": 0.01, "min_tokens_to_keep": 3},
    {"top_k": 200, "top_p": 0.95, "min_p": 0.2},
    {"top_p": 0.999, "min_p": 0.01},
]


@pytest.mark.parametrize("settings", EXTREMES, ids=str)
def test_no_limit_on_k_or_the_nucleus(backend, settings):
    scores = torch.cat([make(6000) for make in ROWS.values()])
    assert_filtered_as_stock(ops.filter_logits(scores, **settings), scores, backend, **settings)


def test_min_tokens_to_keep_past_the_shortlist(backend):
    scores, settings = randn(1, 3000), {"top_p": 0.05, "min_p": 0.9, "min_tokens_to_keep": 700}
    filtered = ops.filter_logits(scores, **settings)
    assert len(kept(filtered)[0]) == 700
    assert_filtered_as_stock(filtered, scores, backend, **settings)


def test_the_highest_ids_stay_among_ties_at_the_nucleus_edge(kernels):
    assert kept(ops.filter_logits(torch.zeros(1, 4096, device=DEVICE), top_p=0.25)) == [set(range(3072, 4096))]


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.5}], ids=str)
def test_rows_that_are_not_finite_pass_as_in_stock(backend, settings):
    scores = randn(4, 700)
    scores[0, [5, 600]], scores[1, 9], scores[2] = torch.nan, INF, -INF
    assert_filtered_as_stock(ops.filter_logits(scores, **settings), scores, backend, **settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :5025],
        lambda x: x.flatten()[1:10001].view(2, 5000),
        lambda x: x[:, ::2],
        lambda x: x[:1].expand(2, -1),
    ],
    ids=["cropped", "odd offset", "strided", "expanded"],
)
def test_a_view_is_filtered_as_its_copy(backend, view, dtype):
    scores = view(randn(2, 5032, scale=3, dtype=dtype))
    before, filtered = scores.clone(), ops.filter_logits(scores, top_k=40, top_p=0.9)
    assert filtered.dtype == dtype
    assert_filtered_as_stock(filtered, scores.contiguous(), backend, top_k=40, top_p=0.9)
    assert_same_bits(scores, before)


def test_a_finite_filter_value_counts_in_the_later_filters(backend):
    scores = randn(2, 50)
    stock = hf.LogitsProcessorList(
        [hf.TopKLogitsWarper(5, filter_value=-1.0), hf.TopPLogitsWarper(0.3, filter_value=-1.0)]
    )
    assert_same_bits(ops.filter_logits(scores, top_k=5, top_p=0.3, filter_value=-1), stock(None, scores))


def test_zero_rows(backend):
    assert ops.filter_logits(randn(0, 9), top_k=2, top_p=0.5).shape == (0, 9)


def test_repeats_bit_for_bit(backend):
    scores = randn(1, 1500, dtype=torch.bfloat16)
    first = ops.filter_logits(scores, top_p=0.9)
    for _ in range(19):
        assert_same_bits(ops.filter_logits(scores, top_p=0.9), first)


@given(
    kind=st.sampled_from(list(ROWS)),
    vocab=st.integers(1, 5000),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.one_of(st.just(0), st.integers(1, 3000)),
    top_p=st.one_of(st.just(1.0), st.floats(0, 1)),
    min_p=st.sampled_from([0.0, 0.003, 0.3]),
)
def test_any_settings_match_stock(backend, kind, vocab, **settings):
    scores = ROWS[kind](vocab)
    assert_filtered_as_stock(ops.filter_logits(scores, **settings), scores, backend, **settings)


def test_mixed_rows_equal_the_rows_alone(backend):
    scores = randn(4, 900, scale=2)
    settings = {
        "temperature": [0.5, 1, 2, 1],
        "top_k": [0, 7, 600, 0],
        "top_p": [0.8, 1, 0.9, 1],
        "min_p": [0, 0.1, 0, 0],
    }
    together = ops.filter_logits(scores, **settings)
    for row in range(4):
        alone = {name: values[row] for name, values in settings.items()}
        assert_filtered_as_stock(together[row : row + 1], scores[row : row + 1], backend, **alone)


@pytest.mark.parametrize("top_p", [0.9, 1.0])
@pytest.mark.parametrize("keep", [1, 3])
def test_ties_with_next_to_no_mass_at_top_k_s_cut(backend, top_p, keep):
    scores = randn(2, 700) * 0
    scores[:, 5], scores[1, 600] = 45.0, 44.0
    settings = {"top_k": 50, "top_p": top_p, "min_tokens_to_keep": keep}
    assert_filtered_as_stock(ops.filter_logits(scores, **settings), scores, backend, **settings)
