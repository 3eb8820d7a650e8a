"""Attention on the KV cache, against float64 attention on a cache that is copied as stock copies it."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode.cache.admission import admit
from hf_fastdecode.cache.kv_cache import ImportedKV, KVCache
from hf_fastdecode.cache.pages import PAGE, Layer
from hf_fastdecode.cache.prefixes import Prompt
from hf_fastdecode.model.attention import Geometry, Query, Vectors, attention_for
from hf_fastdecode.model.step import Form
from hf_fastdecode.ops.backend import choose
from hf_fastdecode.ops.norms import Norm
from hf_fastdecode.runner import prefill

from ..helpers import DEVICE, INF, ON_GPU, assert_same_bits, randint, randn

pytestmark = pytest.mark.every_triton


@dataclasses.dataclass
class Case:
    items: int = 2
    copies: int = 1
    heads: int = 2
    group: int = 1
    dim: int = 16
    length: int = 9
    steps: int = 3
    spare_items: int = 0
    beams: bool = False
    cross: bool = False
    padded: bool = False
    window: int | None = None
    chunked: bool = False
    softcap: float | None = None
    sinks: bool = False
    normed: bool = False
    records: bool = False
    bias: int = 0
    turned: int = 0
    dtype: torch.dtype = torch.float32
    every: int = 1  # steps in between are written by the reference, which is quicker than the interpreter


def finished(vectors):
    values, norm, cos, sin = vectors
    values = values.double()
    if norm is not None:
        gain = 1 if norm.weight is None else norm.weight.double() + norm.around_one
        values = torch.nn.functional.rms_norm(values, values.shape[-1:], eps=norm.epsilon) * gain
    if cos is None:
        return values
    half = cos.shape[1] // 2
    pairs = torch.complex(values[..., :half], values[..., half : 2 * half])
    pairs = pairs * torch.complex(cos.double(), sin.double())[:, None, :half]
    return torch.cat([pairs.real, pairs.imag, values[..., 2 * half :]], -1)


def additive_mask(case, query, mask):
    distance = torch.arange(mask.shape[1] - 1, -1, -1, device=DEVICE)
    added = torch.zeros(mask.shape, dtype=torch.float64, device=DEVICE).masked_fill(~mask, -INF)[:, None, None]
    if case.chunked:
        chunks = (mask.cumsum(1).bool().cumsum(1) - 1) // case.window
        added = added.masked_fill((chunks != chunks[:, -1:])[:, None, None], -INF)
    elif case.window:
        added = added.masked_fill(distance >= case.window, -INF)
    if case.bias:
        added = added + query.bias.flip(1)[:, None, distance.clamp(max=case.bias - 1)].double()
    return added


def weights_of(scores, query):
    scores = scores if query.sinks is None else scores - query.sinks.double()[:, None, None]
    return torch.nn.functional.pad(scores, (0, 1), value=-INF if query.sinks is None else 0.0).softmax(-1)[..., :-1]


def query_of(case, fused, angles):
    queries, keys, values = fused.split([case.heads * case.group, case.heads, case.heads], 1)
    turns = (angles.cos().to(case.dtype), angles.sin().to(case.dtype)) if case.turned else ()
    gains = randn(2, case.dim, scale=0.5, dtype=case.dtype, seed=6)
    norms = [Norm(0.1, gains[0], around_one=True), Norm(0.2, gains[1] + 1, rounds_first=True), Norm(0.3)]
    norms = norms if case.normed else [None] * 3
    return Query(
        Vectors(queries, norms[0], *turns),
        *((None, None) if case.cross else (Vectors(keys, norms[1], *turns), Vectors(values, norms[2]))),
        *(2 * case.dim**-0.5, case.window, case.chunked, case.softcap),
        bias=randn(case.heads * case.group, case.bias, dtype=case.dtype, seed=5) if case.bias else None,
        sinks=randn(case.heads * case.group, scale=3, dtype=case.dtype, seed=7) if case.sinks else None,
        record=0 if case.records else None,
    )


def make_query(case, step):
    rows, seed = (case.items + case.spare_items) * case.copies, 10 * step
    fused = randn(rows, case.heads * (case.group + 2), case.dim, dtype=case.dtype, seed=seed + 1)
    return query_of(case, fused, randn(rows, case.turned // 2, scale=3, seed=seed + 2).repeat(1, 2))


def spoil_free_pages(kv, more):
    """So that a read of a position that nobody has written shows."""
    for pool in kv.pools:
        if pool.free < more:
            pool.grow(more)
            pool.slabs[-1].fill_(torch.nan)


def decode(case):
    """Yields our result, the exact one, and PyTorch's in the case's dtype. Checks the cache's contents at the end."""
    shape, rows = (case.items, case.heads, case.length, case.dim), case.items * case.copies
    keys, values = randn(*shape, dtype=case.dtype, seed=3), randn(*shape, dtype=case.dtype, seed=4)
    mask = torch.ones(case.items, case.length, dtype=torch.bool, device=DEVICE)
    if case.padded:
        mask[0, : case.length * 2 // 3] = mask[-1, 1::4] = False
        mask[-1, case.length - case.length // 4 * case.cross :] = False
        mask[:, case.length * 2 // 3] = True
    stored = slice(1 - case.window, None) if case.window else slice(None)
    own = Layer(case.heads, case.dim, case.dtype, case.window)
    layers = (own, own._replace(grows=not case.cross))
    kv = KVCache(layers, DEVICE, beams=case.copies if case.beams else 1)
    imported = ImportedKV(keys[:, :, stored].contiguous(), values[:, :, stored].contiguous(), mask)
    kv.import_kv([imported._replace(keys=imported.keys * 0), imported], case.copies)
    geometry = Geometry(layers, case.items + case.spare_items, case.copies, causal=False, imported=True)
    attention, reference = (attention_for(name, geometry, DEVICE) for name in (choose(DEVICE).name, "torch"))
    keys, values, mask = (each.repeat_interleave(case.copies, 0) for each in (keys.double(), values.double(), mask))

    for step in range(case.steps):
        query = make_query(case, step)
        spoil_free_pages(kv, more=rows)
        kv.make_room()
        if kv.has_changed:
            kv.has_changed, bound_at = False, step
            for each in (attention, reference):
                each.bind(kv, kv.segments(case.copies))
        checked = (case.steps - 1 - step) % case.every == 0
        (attention if checked else reference).clock.fill_(step - bound_at)
        width = min(case.length + (step + 1) * (not case.cross), case.window or INF)
        recorded = torch.full((rows, case.heads * case.group, width + 1), -INF, device=DEVICE)
        (attention if checked else reference).record([recorded])
        ours = (attention if checked else reference)(1, query)
        kv.advance()
        if not case.cross:
            keys = torch.cat([keys, finished(query.keys)[:rows, :, None]], 2)
            values = torch.cat([values, finished(query.values)[:rows, :, None]], 2)
            mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        if checked:
            assert not ours[rows:].any()
            queries, added = finished(query.queries)[:rows, :, None], additive_mask(case, query, mask)
            wide = [each.repeat_interleave(case.group, 1) for each in (keys, values)]
            scores = queries @ wide[0].mT * query.scale
            scores = (scores / case.softcap).tanh() * case.softcap if case.softcap else scores
            narrow = [each.to(case.dtype) for each in (queries, *wide, added)]
            sdpa = torch.nn.functional.scaled_dot_product_attention(*narrow, scale=query.scale)
            weights = weights_of(scores + added, query)
            if case.records:
                torch.testing.assert_close(recorded.softmax(-1)[..., :-1], weights[:, :, 0, -width:].float())
            yield ours[:rows], (weights @ wide[1])[:, :, 0], sdpa[:, :, 0]
        if case.beams:
            first = torch.arange(rows, device=DEVICE) // case.copies * case.copies
            parents = first + randint(case.copies, rows, seed=step)
            kv.reorder(parents)
            keys, values = keys[parents], values[parents]

    if not case.cross:
        count = min(case.steps, case.window or case.steps)
        paged = kv.reader(0, np.arange(rows), kv.lengths, count)(1)
        rounded_twice = {"rtol": 0, "atol": 8 * torch.finfo(case.dtype).eps} if case.normed and case.turned else {}
        expected = torch.stack([keys, values])[:, :, :, -count:].to(case.dtype)
        torch.testing.assert_close(paged, expected, **rounded_twice if case.dtype.itemsize == 2 else {})


def assert_exact(case):
    for ours, exact, _ in decode(case):
        torch.testing.assert_close(ours, exact.float(), rtol=1e-5, atol=1e-5)


CASES = {
    "plain": Case(),
    "one position": Case(items=1, heads=1, length=1),
    "grouped heads and left padding": Case(group=3, padded=True, length=40),
    "a batch that is filled up": Case(items=1, spare_items=2, copies=2),
    "samples over a page": Case(copies=3, steps=PAGE + 3, every=PAGE + 1, turned=16),
    "beams over two pages": Case(copies=4, group=2, beams=True, steps=2 * PAGE + 2, every=PAGE, turned=16),
    "beams in several tiles": Case(items=1, heads=1, copies=7, group=5, beams=True, steps=5, every=2),
    "split along the sequence": Case(items=1, heads=1, length=400, padded=True, copies=2, beams=True),
    "a window inside the prompt": Case(window=6, steps=9, every=2, padded=True),
    "a window that drops pages": Case(window=20, copies=2, beams=True, steps=4 * PAGE + 1, every=PAGE),
    "soft-capping": Case(softcap=1.5, length=40),
    "gentle soft-capping": Case(softcap=50.0, length=40),
    "position bias": Case(bias=7, copies=2, beams=True, length=2, steps=10, every=3),
    "cross-attention": Case(cross=True, copies=3, beams=True, length=150, padded=True),
    "partial RoPE of an odd size": Case(dim=20, turned=6),
    "vectors that are not aligned": Case(dim=6, turned=6, copies=2),
    "chunks": Case(window=7, chunked=True, length=20, padded=True, steps=16, every=3, copies=2, beams=True),
    "sinks, split along the sequence": Case(items=1, heads=1, group=2, length=400, sinks=True, records=True),
    "norms before partial RoPE": Case(group=2, dim=20, turned=12, normed=True, spare_items=1),
    "heads of 128": Case(heads=1, group=2, dim=128, turned=128, length=150, copies=3, beams=True, normed=True),
    "heads of 512": Case(items=1, heads=1, group=2, dim=512, turned=512, length=40, normed=True),
    "scores of beams in a window": Case(window=12, copies=2, beams=True, padded=True, steps=9, every=2, records=True),
    "scores of cross-attention": Case(cross=True, copies=2, length=150, padded=True, records=True),
}


@pytest.mark.parametrize("name", CASES)
def test_attention_is_exact(backend, name):
    assert_exact(CASES[name])


@given(
    st.builds(
        Case,
        items=st.integers(1, 2),
        copies=st.integers(1, 5),
        heads=st.just(1),
        group=st.just(2),
        length=st.integers(1, 130),
        steps=st.integers(1, 70),
        beams=st.booleans(),
        padded=st.booleans(),
        window=st.none() | st.integers(2, 80),
        every=st.just(40),
    )
)
def test_attention_is_exact_at_any_length(backend, case):
    assert_exact(case)


HALF = [torch.float16, torch.bfloat16]
REAL = {
    "llama": Case(heads=8, group=4, dim=64, turned=64, length=700, padded=True),
    "llama beams": Case(heads=8, group=4, dim=64, turned=64, length=700, copies=16, beams=True),
    "qwen": Case(items=1, heads=2, group=7, dim=128, turned=128, length=5000),
    "gemma": Case(heads=1, group=4, dim=256, turned=256, length=700, window=512, copies=4, beams=True),
    "gemma 4": Case(heads=1, group=8, dim=512, turned=512, length=700, normed=True),
    "phi": Case(items=9, heads=32, dim=96, turned=96, length=200),
    "bart": Case(items=32, heads=16, dim=64, length=1024, copies=4, cross=True, padded=True),
}
if not ON_GPU:  # the interpreter gets the same sizes of head and group, and less of everything else
    REAL = {name: dataclasses.replace(case, items=2, heads=1, length=70) for name, case in REAL.items()}


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("name", ["small", *REAL])
def test_half_precision_is_within_twice_sdpa_s_error(kernels, name, dtype):
    case = REAL.get(name, Case(group=2, copies=2, beams=True, length=150, turned=16))
    for ours, exact, sdpa in decode(dataclasses.replace(case, dtype=dtype, steps=PAGE + 2, every=PAGE + 1)):
        assert ours.dtype == dtype
        assert (ours - exact).norm() <= 2 * (sdpa - exact).norm()


@pytest.mark.gpu
def test_split_attention_repeats_bit_for_bit(kernels):
    case = dataclasses.replace(REAL["qwen"], dtype=torch.bfloat16, steps=40)
    first, second = (torch.stack([ours for ours, *_ in decode(case)]) for _ in range(2))
    assert_same_bits(first, second)


@pytest.mark.gpu
def test_a_prompt_of_more_than_2_to_the_31_elements(kernels):
    keys = torch.zeros(33, 8, 2**16, 128, dtype=torch.bfloat16, device=DEVICE)
    keys[-1, -1, -1] = 8.0
    mask = torch.ones(33, 2**16, dtype=torch.bool, device=DEVICE)
    kv = KVCache((Layer(8, 128, keys.dtype, grows=False),), DEVICE)
    kv.import_kv([ImportedKV(keys, keys, mask)], 1)
    attention = attention_for("triton", Geometry(kv.layers, 33, 1, causal=False, imported=True), DEVICE)
    attention.bind(kv, kv.segments(1))
    out = attention(0, Query(Vectors(torch.ones_like(keys[:, :, 0])), None, None, 1.0))
    assert out[-1, -1].eq(8).all() and out.count_nonzero() == 128


def chunks_of(kv, prompts, most_tokens):
    """Yields each chunk of their prefill with an attention for it, and then seats them."""
    admit(kv, [Prompt(each.tobytes()) for each in prompts], range(len(prompts)))
    arrivals = [each.arrival for each in kv.arriving.begin_prefill()]
    while (chunk := prefill.next_chunk(arrivals, most_tokens)).size:
        shape = prefill.shape_for(kv, Form(), chunk.size, len(chunk.picks))
        attention = attention_for(choose(DEVICE).name, shape.geometry, DEVICE)
        attention.bind(kv.view_of(arrivals), np.array(chunk.segments))
        yield chunk, attention
        for each, _, end in chunk.runs:
            each.done = end
    kv.seat(kv.arriving.prefilling[0])


@pytest.mark.parametrize("keys", [16, 128])
def test_a_prefill_in_blocks_of_other_sizes_than_a_page(kernels, monkeypatch, keys):
    launcher = pytest.importorskip("hf_fastdecode.model.attention.launcher")
    monkeypatch.setattr(launcher, "_prefill_tiling", lambda *args, **kwargs: launcher._Tiling(64, keys, 1, 4, 0))
    for ours, exact, _ in paged(Case(), [np.arange(200) % 7], 150):
        torch.testing.assert_close(ours.double(), exact.double(), rtol=1e-4, atol=1e-4)


def paged(case, prompts, chunk):
    """Prefills, takes two steps, and then verifies three tokens a row.

    A token's vectors follow from its id and position, so shared prefixes agree.

    Yields our result for one prompt, the exact one, and PyTorch's in the case's dtype.
    """
    longest, size = max(map(len, prompts)) + 5, case.heads * (case.group + 2)
    table = randn(7, longest, size, case.dim, dtype=case.dtype)
    angles = randn(longest, case.turned // 2, scale=3, seed=1).repeat(1, 2)

    def query_for(tokens, positions, padding=0):
        tokens, positions = (torch.from_numpy(np.pad(each, (0, padding))).to(DEVICE) for each in (tokens, positions))
        return query_of(case, table[tokens, positions], angles[positions])

    kv, backend = KVCache((Layer(case.heads, case.dim, case.dtype, case.window),) * 2, DEVICE), choose(DEVICE).name
    spoil_free_pages(kv, more=sum(len(each) // PAGE + 2 for each in prompts))
    results = [{} for _ in prompts]
    for each, attention in chunks_of(kv, prompts, chunk):
        tokens = np.concatenate([prompt.tokens[start:end] for prompt, start, end in each.runs])
        out = attention(1, query_for(tokens, each.positions(1)[0], padding=3))
        assert not out[each.size :].any()
        for segment in each.segments:
            results[segment.row] |= dict(enumerate(out[segment.first :][: segment.tokens], segment.position))
    kv.make_room()
    attention = attention_for(backend, Geometry(kv.layers, len(prompts), 2, causal=False, imported=False), DEVICE)
    attention.bind(kv, kv.segments(2))
    rows = np.arange(len(prompts)) % 7
    for step in range(2):
        attention.clock.fill_(step)
        for row, out in enumerate(attention(1, query_for(rows, kv.lengths + step))):
            results[row][len(prompts[row]) + step] = out
    kv.advance(2)
    attention = attention_for(
        backend, Geometry(kv.layers, len(prompts), 4, causal=False, imported=False, verifies=True), DEVICE
    )
    attention.bind(kv, kv.segments(1) * (3, 3, 1, 1, 1, 1))
    positions = kv.lengths[:, None] + np.arange(3)
    for row, out in enumerate(attention(1, query_for(rows.repeat(3), positions.ravel())).split(3)):
        results[row] |= dict(zip(positions[row].tolist(), out, strict=True))

    for prompt, row, ours in zip(prompts, rows, results, strict=True):
        positions = torch.arange(len(prompt) + 5, device=DEVICE)
        query, wanted = query_for(np.append(prompt, [row] * 5), positions.cpu().numpy()), list(ours)
        queries = finished(query.queries)[wanted].transpose(0, 1)
        wide = [finished(each).repeat_interleave(case.group, 1).transpose(0, 1) for each in (query.keys, query.values)]
        distance = positions[wanted, None] - positions
        seen = (distance >= 0) & (distance < (case.window or longest))
        if case.chunked:
            seen &= positions[wanted, None] // case.window == positions // case.window
        scores = queries @ wide[0].mT * query.scale
        scores = (scores / case.softcap).tanh() * case.softcap if case.softcap else scores
        narrow = [each.to(case.dtype) for each in (queries, *wide)]
        sdpa = torch.nn.functional.scaled_dot_product_attention(*narrow, seen, scale=query.scale)
        yield torch.stack(list(ours.values()), 1), weights_of(scores.masked_fill(~seen, -INF), query) @ wide[1], sdpa


def with_one_prefix(lengths, shared):
    prompts = [randint(7, length, seed=seed).cpu().numpy() for seed, length in enumerate(lengths)]
    return [np.concatenate([prompts[0][: min(shared, len(each))], each[min(shared, lengths[0]) :]]) for each in prompts]


PAGED = {
    "edges of pages": (Case(turned=16), [1, PAGE - 1, PAGE, PAGE + 1], 0, 999),
    "equal rows": (Case(group=2), [40, 40, 40], 40, 999),
    "a prefix in the same chunk": (Case(heads=1, group=3, turned=8), [150, 70, 2 * PAGE], 66, 999),
    "chunks that end anywhere": (Case(heads=1), [70, 90], PAGE, 37),
    "a window": (Case(heads=1, window=20, softcap=1.5), [140, 100], 70, 100),
    "chunks of attention, sinks and norms": (
        Case(heads=1, window=20, chunked=True, sinks=True, normed=True),
        [77],
        0,
        50,
    ),
}


@pytest.mark.parametrize("name", PAGED)
def test_a_prefill_and_the_steps_after_it_are_exact(backend, name):
    case, lengths, shared, chunk = PAGED[name]
    for ours, exact, _ in paged(case, with_one_prefix(lengths, shared), chunk):
        torch.testing.assert_close(ours, exact.float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("name", ["small", "llama", "qwen", "gemma", "gemma 4"])
def test_a_prefill_in_half_precision_is_within_twice_sdpa_s_error(kernels, name, dtype):
    case = dataclasses.replace(REAL.get(name, Case(group=2, length=70, turned=16)), dtype=dtype)
    for ours, exact, sdpa in paged(case, with_one_prefix([min(case.length, 1500), 50], 40), 1024):
        assert (ours - exact).norm() <= 2 * (sdpa - exact).norm()
