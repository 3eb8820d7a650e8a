"""MLA on cached latents, against float64 attention on each head's expanded keys and values."""

import numpy as np
import pytest
import torch

from hf_fastdecode.cache.kv_cache import ImportedKV, KVCache
from hf_fastdecode.cache.pages import Layer
from hf_fastdecode.model.attention import Geometry, Query, Vectors, attention_for
from hf_fastdecode.model.patched import mla

from ..helpers import DEVICE, assert_same_bits, randn
from .test_attention import chunks_of, spoil_free_pages
from .test_layers import DTYPES

pytestmark = pytest.mark.every_triton

PROMPT, STEPS, SIZE = 70, 3, 16


def expanded_attention(queries, cached, weights):
    """As the models do it, for (token, head, dim) queries on (token, latent and key)."""
    rank = weights.shape[2]
    keys, values = (cached[:, :rank] @ weights.mT).chunk(2, 2)
    keys = torch.cat([keys, cached[:, rank:].expand(len(keys), -1, -1)], 2)
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(queries.transpose(0, 1), keys, values, is_causal=True, scale=0.2).transpose(0, 1)


def absorbed_attention(attention, queries, cached, weights):
    rank, (to_keys, to_values) = weights.shape[2], weights.chunk(2, 1)
    queries = mla.absorbed(queries[:, :, None], to_keys)[:, :, 0]
    query = Query(*map(Vectors, (queries, cached[:, None, :rank], cached[:, None, rank:])), 0.2, latent=rank)
    mixed = attention(0, query)
    assert_same_bits(attention(0, query), mixed)
    return mla.as_values(mixed, to_values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("imported", [False, True], ids=["paged", "imported"])
@pytest.mark.parametrize(("heads", "rank", "tail"), [(3, 24, 6), (20, 512, 64)])
def test_a_prefill_and_steps(backend, heads, rank, tail, imported, dtype):
    queries, cached = randn(PROMPT + STEPS, heads, SIZE + tail, dtype=dtype), randn(PROMPT + STEPS, rank + tail, seed=1)
    cached, weights = cached.to(dtype), randn(heads, 2 * SIZE, rank, scale=rank**-0.5, dtype=dtype, seed=2)
    kv, results = KVCache((Layer(1, rank + tail, dtype, latent=rank),), DEVICE), []
    spoil_free_pages(kv, more=5)
    if imported:
        prompt = cached[None, None, :PROMPT].clone()
        kv.import_kv([ImportedKV(prompt, prompt, torch.ones(1, PROMPT, dtype=torch.bool, device=DEVICE))], 1)
    else:
        for _, attention in chunks_of(kv, [np.arange(PROMPT)], PROMPT):
            results.append(absorbed_attention(attention, queries[:PROMPT], cached[:PROMPT], weights))
    attention = attention_for(backend, Geometry(kv.layers, 1, 1, causal=False, imported=imported), DEVICE)
    for position in range(PROMPT, PROMPT + STEPS):
        kv.make_room()
        attention.bind(kv, kv.segments(1))
        results.append(absorbed_attention(attention, queries[position, None], cached[position, None], weights))
        kv.advance()
    actual = torch.cat(results)
    exact = expanded_attention(queries.double(), cached.double(), weights.double())[-len(actual) :]
    stock = expanded_attention(queries, cached, weights)[-len(actual) :]
    assert (actual - exact).norm() <= 2 * (stock - exact).norm() + 2e-6 * exact.norm()
