"""Past a limit an op refuses before it does any work, and `generate()` turns to the PyTorch references."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode import ops
from hf_fastdecode.ops import beams, checks

from .conftest import HAS_TRITON
from .helpers import DEVICE, assert_same_bits, randint, randn
from .models import assert_as_stock, build, in_the_stock_loop, prompts, run, tiny


def huge(*shape, dtype=torch.float32):
    return torch.zeros(1, dtype=dtype, device=DEVICE).expand(shape)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: ops.sample(huge(1, 2**23 + 1)), "`logits` must have 1 to 8388608 columns"),
        (lambda: ops.filter_logits(huge(2**24 + 1, 4), top_k=2), "`logits` must have at most 16777216 rows"),
        (lambda: ops.beam_step(huge(2**24 + 1, 4), [0, 1], 1), "`scores` must have at most 16777216 rows"),
        (
            lambda: ops.apply_penalties(huge(1, 4), huge(1, 2**24 + 1, dtype=torch.int64), repetition_penalty=2),
            "`history` must have at most 16777216 ids",
        ),
        (
            lambda: fd.FusedPenaltyLogitsProcessor(2.0)(huge(1, 2**24 + 1, dtype=torch.int64), huge(1, 4)),
            "`input_ids` must have at most 16777216 ids",
        ),
        (lambda: ops.TokenCounts(1, 2**23 + 1), "`vocab_size` must be at most 8388608"),
        (lambda: ops.TokenCounts(2**24 + 1, 4), "`slots` must be at most 16777216"),
    ],
    ids=range(7),
)
def test_an_op_refuses_at_once(launches, work, message):
    with pytest.raises(ValueError, match=message):
        work()
    assert not launches


@pytest.fixture
def wanting_kernels(monkeypatch):
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "triton")


@pytest.mark.parametrize("mode", [{"do_sample": True, "top_p": 0.9}, {"num_beams": 2}], ids=["sampling", "beams"])
@pytest.mark.parametrize(
    ("limit", "unit"), [("MAX_VOCAB", "tokens"), ("MAX_ROWS", "rows"), ("MAX_HISTORY", "ids a row")]
)
def test_generate_falls_back(wanting_kernels, monkeypatch, launches, limit, unit, mode):
    monkeypatch.setattr(checks, limit, 1)
    model = tiny("llama")
    assert_as_stock(model, **prompts(), **mode, repetition_penalty=1.2)
    assert fd.last_run(model).backend == "torch" and f"at most 1 {unit}" in fd.last_run(model).reasons[0]
    run(fd.patch(in_the_stock_loop(build("llama"))), **prompts(), **mode)
    assert not launches


@pytest.mark.parametrize(("limit", "message"), [("MOST_BEAMS", "at most 2 beams"), ("MOST_CANDIDATES", "too many")])
def test_a_search_past_its_limit_falls_back(wanting_kernels, monkeypatch, launches, limit, message):
    monkeypatch.setattr(beams, limit, 2)
    assert_as_stock(tiny("llama"), **prompts(), num_beams=3)
    assert message in fd.last_run(tiny("llama")).reasons[0] and not launches


def test_a_fast_processor_leaves_it_to_stock_s_code(wanting_kernels, monkeypatch, launches):
    monkeypatch.setattr(checks, "MAX_VOCAB", 10)
    ids, scores = randint(11, 2, 3), randn(2, 11)
    assert_same_bits(fd.FastTopKLogitsWarper(3)(ids, scores), hf.TopKLogitsWarper(3)(ids, scores))
    assert not launches


def test_the_largest_vocabulary(kernels):
    logits = randn(1, checks.MAX_VOCAB, scale=3)
    torch.manual_seed(0)
    expected = torch.multinomial(hf.TopKLogitsWarper(50)(None, logits).softmax(-1), 1)[:, 0]
    torch.manual_seed(0)
    assert torch.equal(ops.sample(logits, top_k=50).tokens, expected)


def test_the_widest_search(kernels):
    logits = randn(beams.MOST_BEAMS, 4000, scale=3)
    search = fd.FusedBeamScorer(beams.MOST_BEAMS).start(1, max_new_tokens=2)
    tokens, parents = search.step(logits)
    torch.testing.assert_close(logits[parents, tokens], logits[0].topk(beams.MOST_BEAMS).values)
