"""A step of several tokens a row, against the reference's steps of one, which `test_attention.py` holds to float64."""

import dataclasses

import numpy as np
import pytest
import torch

from hf_fastdecode.cache.kv_cache import ImportedKV, KVCache
from hf_fastdecode.cache.pages import PAGE, Layer
from hf_fastdecode.model.attention import Geometry, attention_for
from hf_fastdecode.ops.drafts import WIDEST

from ..helpers import DEVICE, randn, tensor
from .test_attention import REAL, Case, query_of, spoil_free_pages

pytestmark = pytest.mark.every_triton

GAINS = [(4, 1), (1, 3), (4, 4)]  # the tokens that each row keeps, step by step. The others were wrong drafts.
CASES = {
    "over the edge of a page": Case(group=3, turned=16, padded=True, steps=PAGE - 6),
    "split along the sequence": Case(heads=1, length=400, sinks=True, normed=True),
    "a window": Case(window=3, softcap=1.5, padded=True),
    "chunks": Case(window=5, chunked=True, padded=True),
    "position bias": Case(bias=7),
    "cross-attention": Case(cross=True, length=150, padded=True),
    "several tiles": Case(heads=1, group=5),
}


def cache_of(case, dtype):
    keys, values = (
        randn(2, case.heads, case.length, case.dim, dtype=case.dtype, seed=each).to(dtype) for each in (3, 4)
    )
    mask = torch.ones(2, case.length, dtype=torch.bool, device=DEVICE)
    mask[0, : case.length // 2] = not case.padded
    own = Layer(case.heads, case.dim, dtype, case.window)
    kv = KVCache((own, own._replace(grows=not case.cross)), DEVICE)
    kv.import_kv([ImportedKV(keys, values, mask)] * 2, 1)
    spoil_free_pages(kv, more=8)
    return kv


def both(case, backend):
    """The kept tokens' results, and the reference's in float32."""
    total, wide = case.steps + 16, dataclasses.replace(case, dtype=torch.float32)
    fused = randn(2, total, case.heads * (case.group + 2), case.dim, dtype=case.dtype)
    angles = randn(total, case.turned // 2, scale=3, seed=2).repeat(1, 2)
    plain, verifies, expected = cache_of(case, torch.float32), cache_of(case, case.dtype), []
    for kv, count, kind in ((plain, total, wide), (verifies, case.steps, case)):
        attention = attention_for("torch", Geometry(kv.layers, 2, 1, causal=False, imported=True), DEVICE)
        for step in range(count):
            kv.make_room()
            attention.bind(kv, kv.segments(1))
            expected.append(attention(1, query_of(kind, fused[:, step].to(kind.dtype), angles[[step] * 2])))
            kv.advance()

    attention = attention_for(
        backend, Geometry(verifies.layers, 3, 4, causal=False, imported=True, verifies=True), DEVICE
    )
    verifies.make_room(12)
    attention.bind(verifies, verifies.runs(4, np.zeros(2, np.int64)))
    rows, lengths, offsets = tensor([[0], [1], [0]]), tensor([[case.steps]] * 3), torch.arange(4, device=DEVICE)
    for gains in GAINS:
        steps, is_kept = lengths + offsets, offsets < tensor([*gains, 0])[:, None]
        attention.clock.copy_(steps.flatten())
        vectors = fused[rows, steps].where(is_kept[..., None, None], 3.0)
        out = attention(1, query_of(case, vectors.flatten(0, 1), angles[steps.flatten()])).unflatten(0, (3, 4))
        assert not out[2].any()
        yield out[is_kept], torch.stack(expected, 1)[rows, steps][is_kept]
        lengths += is_kept.sum(1, keepdim=True)


@pytest.mark.parametrize("name", CASES)
def test_verify_attention_is_exact(backend, name):
    for ours, expected in both(CASES[name], backend):
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["llama", "qwen", "gemma 4"])
def test_real_shapes(kernels, name):
    case = dataclasses.replace(REAL[name], dtype=torch.bfloat16)
    for ours, expected in both(case, "triton"):
        assert (ours - expected).norm() < 4 * torch.finfo(case.dtype).eps * expected.norm()


def test_the_kernel_has_room_for_the_widest_step():
    assert pytest.importorskip("hf_fastdecode.kernels.model.attention").MOST_VERIFIED.value >= WIDEST
