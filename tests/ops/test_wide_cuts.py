"""Cuts among more tokens than the shortlist holds, which a row's programs look for together."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode import ops
from hf_fastdecode.kernels.launch import Launch

from ..helpers import DEVICE, INF, ON_GPU, assert_filtered_as_stock, randn, stock_filter

pytestmark = pytest.mark.every_triton

VOCAB = 128_256 if ON_GPU else 9000


@pytest.fixture
def grids(monkeypatch):
    found, launch = {}, Launch.__call__
    monkeypatch.setattr(
        Launch, "__call__", lambda self, *args: found.update({self.kernel.__name__: self.grid}) or launch(self, *args)
    )
    return found


@given(
    top_k=st.sampled_from([0, 400, 1000, 5000, VOCAB - 1]),
    top_p=st.sampled_from([0.3, 0.9, 0.999, 1.0]),
    scale=st.sampled_from([0.0, 1e-3, 1.0, 3.0, 40.0]),
    shift=st.sampled_from([0.0, -7.0, 3e5]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    oddity=st.sampled_from([None, None, -INF, math.nan]),
    keep=st.sampled_from([1, 1, 300]),
    seed=st.integers(0, 999),
)
def test_a_wide_cut_is_stock_s(kernels, grids, top_k, top_p, scale, shift, dtype, oddity, keep, seed):
    scores = (randn(2 if ON_GPU else 1, VOCAB, scale=scale, seed=seed) + shift).to(dtype).float()
    if oddity is not None:
        scores[0, 100 : 101 if oddity != -INF else VOCAB - 700] = oddity
    filters = {"top_k": top_k, "top_p": 0.5 if top_p == 1 and not top_k else top_p, "min_tokens_to_keep": keep}
    assert_filtered_as_stock(ops.filter_logits(scores, **filters), scores, kernels, **filters)
    assert grids["cut_by_shortlist"][1] > 1


@pytest.mark.parametrize("top_k", [1000, VOCAB - 1])
def test_a_draw_from_a_wide_cut_is_stock_s(kernels, grids, top_k):
    logits = randn(2, VOCAB, scale=2, dtype=torch.bfloat16)
    scores, _ = stock_filter(logits, kernels, top_k=top_k, top_p=0.9)
    scores[1] = logits[1]
    torch.manual_seed(1)
    expected = torch.stack([torch.multinomial(scores.softmax(-1), 1)[0, 0], scores[1].argmax()])
    torch.manual_seed(1)
    tokens, logprobs = ops.sample(logits, temperature=[1, 0], top_k=top_k, top_p=0.9, logprobs="processed")
    assert torch.equal(tokens, expected) and grids["cut_by_shortlist"][1] > 1
    torch.testing.assert_close(logprobs, scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0], atol=1e-4, rtol=0)


def crowded(shape):
    """Rows in which more tokens reach top-k's first bound than the shortlist holds."""
    ids = torch.arange(VOCAB, device=DEVICE)
    return {
        "rising": (ids % 4096).clamp(max=1200) * (ids % 4096 < 1200) * 0.002 + ids * 1e-7,
        "equal": 0.0 * ids,
        "ties under a few": (ids % 2000 == 1999) * (2 + ids * 1e-4),
        "two levels of ties": 0.5 * (ids > VOCAB // 2),
    }[shape]


@pytest.mark.parametrize("shape", ["rising", "equal", "ties under a few", "two levels of ties"])
@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 100},
        {"top_k": 384, "top_p": 0.3},
        {"top_k": 100, "top_p": 0.01, "min_p": 0.3},
        {"top_k": 100, "top_p": 0.2, "logprobs": "processed"},
    ],
    ids=str,
)
def test_a_draw_under_a_small_k_from_a_crowded_row_is_stock_s(kernels, shape, filters):
    """Beside it stands a row that the first kernel finishes."""
    logits = torch.stack([crowded(shape), randn(VOCAB, scale=3)])
    scores = stock_filter(logits, kernels, **{name: filters[name] for name in filters.keys() - {"logprobs"}})[0]
    for seed in range(20 if ON_GPU else 2):
        torch.manual_seed(seed)
        expected = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        torch.manual_seed(seed)
        assert torch.equal(ops.sample(logits, **filters).tokens, expected)
