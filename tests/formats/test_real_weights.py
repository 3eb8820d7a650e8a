"""SmolLM2-135M-Instruct in W4A16 and FP8, against float32 arithmetic on the same quantised weights."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..engine.test_real_weights import NAME, inputs
from ..forward.helpers import DETAILS, assert_fast, steps
from ..helpers import ON_GPU
from ..models import rows_of, run
from .checkpoints import FP8, FP8_ROWS, by_compressed_tensors, expanded, is_packed, load

__all__ = ["inputs"]
pytestmark = [pytest.mark.hub, pytest.mark.slow]
SCHEMES = {"w4a16": ({"num_bits": 4, "group_size": 64},), "fp8": (FP8 | {"strategy": "channel"}, FP8_ROWS)}


@pytest.mark.parametrize("rows", [(0,), range(6)] if ON_GPU else [(2, 3)], ids=lambda rows: f"{len(rows)} rows")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_we_diverge_at_most_twice_as_much_as_stock(inputs, scheme, rows, record_property):
    folder = by_compressed_tensors(
        hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16), *SCHEMES[scheme]
    )
    call = rows_of(inputs, *rows) | steps(48 if ON_GPU else 4) | DETAILS | {"output_logits": True}
    exact = run(expanded(folder, rounds_inputs=False, dtype=torch.float32), **call)
    path, expected = exact.sequences.tolist(), torch.stack(exact.logits).log_softmax(-1)

    def divergence(model):
        logits = run(model, **call, prefix_allowed_tokens_fn=lambda row, ids: [path[row][len(ids)]]).logits
        return (expected.exp() * (expected - torch.stack(logits).log_softmax(-1))).sum(-1).mean().item()

    ours, stock = divergence(model := fd.patch(load(folder))), divergence(load(folder))
    record_property("divergences", (ours, stock))
    assert_fast(model)
    assert is_packed(model) and 0 < ours <= 2 * stock
