"""Random shapes, types, layouts, settings and non-finite values, against stock.

Each of the nine combinations of type and layout takes `HYPOTHESIS_EXAMPLES` cases on a GPU, and a fifth elsewhere.
"""

import math

import pytest
import torch
import transformers as hf
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st

from hf_fastdecode import FusedBeamScorer, ops
from hf_fastdecode.bench.step import start_ours
from hf_fastdecode.ops.state import Draw

from .helpers import DEVICE, INF, ON_GPU, assert_filtered_as_stock, assert_same_bits, stock_filter

pytestmark = pytest.mark.every_triton

LARGEST = 300_000 if ON_GPU else 5000
SHAPES = st.one_of(
    st.tuples(st.integers(1, 6 if ON_GPU else 2), st.integers(1, 300) | st.integers(300, LARGEST)),
    *([st.tuples(st.integers(7, 300), st.integers(1, 20_000))] if ON_GPU else []),
)
FILTERS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([1.0, 0.7]) | st.floats(0.05, 5),
        "top_k": st.just(0) | st.integers(1, 100) | st.integers(100, LARGEST),
        "top_p": st.sampled_from([1.0, 0.9, 0.999]) | st.floats(0, 1),
        "min_p": st.just(0.0) | st.floats(1e-6, 1),
    }
)


def make_values(shape, scale, grain, masked, oddity, generator):
    values = scale * torch.randn(shape, generator=generator, device=DEVICE)
    if grain:
        values = (values / grain).round() * grain
    values[torch.rand(shape, generator=generator, device=DEVICE) < masked] = -INF
    if oddity is not None:
        values[0, torch.randint(shape[1], (3,), generator=generator, device=DEVICE)] = oddity
    return values


def lay_out(values, dtype, layout):
    """Rows on 16-byte bounds; rows at odd addresses; or every other element. The gaps hold NaN."""
    rows, vocab = values.shape
    if layout == "aligned":
        return torch.nn.functional.pad(values, (0, -vocab % 8), value=-INF).to(dtype)
    values = values[:, : vocab - (vocab % 8 == 0)]
    step = 2 if layout == "strided" else 1
    strides = (step * values.shape[1] | 1, step)
    view = values.new_full((1 + rows * strides[0],), math.nan, dtype=dtype).as_strided(values.shape, strides, 1)
    return view.copy_(values)


def check_draw(logits, ids, penalty, filters, backend, seed):
    """The loop's own step."""
    processors = [hf.RepetitionPenaltyLogitsProcessor(penalty)]
    scores, doubtful = stock_filter(processors[0](ids, logits.float()), backend, **filters)
    kinds = (hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper)
    names = ("temperature", "top_k", "top_p", "min_p")
    processors += [
        kind(filters[name]) for kind, name in zip(kinds, names, strict=True) if name != "top_k" or filters[name]
    ]
    probabilities = scores.softmax(-1)
    sound = probabilities.isfinite().all(1)
    torch.manual_seed(seed)
    expected = torch.multinomial(probabilities.where(sound[:, None], 1.0), 1)
    torch.manual_seed(seed)
    actual = start_ours(processors, logits, ids, Draw())()
    assert torch.equal(actual >= 0, sound)
    if ((actual == expected[:, 0]) | ~sound).all():
        return
    torch.manual_seed(seed)
    both = torch.stack([expected[:, 0], actual.clamp(min=0)], 1)
    results = (probabilities / torch.empty_like(probabilities).exponential_()).gather(1, both)
    level = sound & (both[:, 0] != both[:, 1]) & torch.isclose(*results.T, rtol=1e-5, atol=0)
    event("a draw differs by rounding" if level.any() else "a draw differs at a filter's edge")
    assert ((both[:, 0] == both[:, 1]) | ~sound | level | doubtful.gather(1, both).any(1)).all()


def check_beams(logits, beams):
    """Two steps. Tied candidates may come in any order, so their scores are compared."""
    logits = logits[: len(logits) // beams * beams]
    logprobs = logits.float().log_softmax(-1)
    if not logprobs.isfinite().sum(1).ge(beams).all():
        return
    search = FusedBeamScorer(beams).start(len(logits) // beams, max_new_tokens=3)
    running = torch.where(torch.arange(len(logits), device=DEVICE) % beams == 0, 0.0, -1e9)
    for _ in range(2):
        totals = logprobs + running[:, None]
        tokens, parents = search.step(logits)
        running = totals[parents, tokens]
        expected = totals.reshape(len(logits) // beams, -1).topk(beams).values
        torch.testing.assert_close(running, expected.flatten(), atol=1e-5, rtol=1e-6)
        assert len((parents * logits.shape[1] + tokens).unique()) == len(logits)


@pytest.mark.parametrize("layout", ["aligned", "odd", "strided"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@settings(max_examples=max(settings.default.max_examples // (1 if ON_GPU else 5), 1), phases=[Phase.generate])
@given(
    shape=SHAPES,
    scale=st.sampled_from([3.0, 0.0, 0.01, 1.0, 10.0]),
    grain=st.sampled_from([0, 0, 0.125, 2]),
    masked=st.sampled_from([0, 0, 0.5, 0.999]),
    oddity=st.sampled_from([None, None, None, math.nan, INF, -INF]),
    history=st.integers(1, 2000),
    penalty=st.floats(0.5, 2),
    filters=FILTERS,
    beams=st.integers(1, 70),
    seed=st.integers(0, 2**63),
)
def test_any_input(kernels, dtype, layout, shape, history, penalty, filters, beams, seed, **texture):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    logits = lay_out(make_values(shape, **texture, generator=generator), dtype, layout)
    ids = torch.randint(logits.shape[1], (len(logits), history), generator=generator, device=DEVICE)
    before = logits.clone()

    penalised = ops.apply_penalties(logits, ids, repetition_penalty=penalty, out=logits.new_empty(logits.shape).float())
    assert_same_bits(penalised, hf.RepetitionPenaltyLogitsProcessor(penalty)(ids, logits.float()))
    assert_filtered_as_stock(ops.filter_logits(logits, **filters), logits, kernels, **filters)
    assert torch.equal(ops.sample(logits, temperature=0, logprobs=False).tokens, logits.float().argmax(-1))
    check_draw(logits, ids, penalty, filters, kernels, seed)
    check_beams(logits, 1 + (beams - 1) % len(logits))
    assert_same_bits(logits, before)
