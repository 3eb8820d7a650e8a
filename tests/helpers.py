"""Oracles, built on stock transformers, and small inputs."""

import math

import torch
import transformers as hf

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
INF = math.inf


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randn(*shape, scale=1.0, dtype=torch.float32, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(DEVICE, dtype)


def randint(high, *shape, low=0, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def kept(scores):
    """The ids of each row that are not -inf."""
    return [set(row.nonzero().flatten().tolist()) for row in scores != -INF]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def random_state():
    return torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state()


def stock_filter(scores, backend, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, min_tokens_to_keep=1):
    """Stock's warpers, and the tokens whose running mass is so near p that the contract lets them go either way."""
    scores, keep = scores.float(), {"min_tokens_to_keep": min_tokens_to_keep}
    doubtful = torch.zeros_like(scores, dtype=torch.bool)
    if temperature != 1:
        scores = hf.TemperatureLogitsWarper(float(temperature))(None, scores)
    if top_k:
        scores = hf.TopKLogitsWarper(top_k, **keep)(None, scores)
    if top_p < 1:
        # Stock's sort is stable only on CUDA, past 32 tokens. The kernels split ties that way everywhere.
        stable = ON_GPU or backend == "triton"
        rising, ids = scores.sort(stable=stable)
        mass = rising.double().softmax(-1).cumsum(-1)
        doubtful = doubtful.scatter(1, ids, (mass - (1 - top_p)).abs() < 1e-5)
        if stable and not (ON_GPU and scores.shape[1] > 32):
            removed = rising.softmax(-1).cumsum(-1) <= 1 - top_p
            removed[:, -min_tokens_to_keep:] = False
            scores = scores.masked_fill(removed.scatter(1, ids, removed), -INF)
        else:
            scores = hf.TopPLogitsWarper(top_p, **keep)(None, scores)
    if min_p:
        doubtful |= (scores - scores.amax(-1, keepdim=True) - math.log(min_p)).abs() < 1e-5
        scores = hf.MinPLogitsWarper(min_p, **keep)(None, scores)
    return scores, doubtful


def assert_filtered_as_stock(actual, scores, backend, **settings):
    expected, doubtful = stock_filter(scores, backend, **settings)
    assert_same_bits(actual.masked_fill(doubtful, 0), expected.to(actual.dtype).masked_fill(doubtful, 0))


def slow_penalties(scores, ids, repetition=1.0, presence=0.0, frequency=0.0, ignore=0, count_from=0):
    """One row, token by token."""
    scores, ids = scores.float().tolist(), ids.tolist()
    for token in set(ids[ignore:]) & set(range(len(scores))):
        scores[token] = scores[token] * repetition if scores[token] < 0 else scores[token] / repetition
    for token in set(ids[count_from:]) & set(range(len(scores))):
        scores[token] -= frequency * ids[count_from:].count(token) + presence
    return tensor(scores, torch.float32)
