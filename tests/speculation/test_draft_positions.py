"""A draft model with fewer positions than the call needs is left out."""

import pytest

import hf_fastdecode as fd

from ..forward.helpers import fresh, run_stock, steps
from ..models import prompts, run


@pytest.mark.parametrize(("name", "setting"), [("gpt2", "n_positions"), ("bart", "max_position_embeddings")])
@pytest.mark.parametrize("length", [15, 16, 17])
def test_the_call_decodes_without_drafts(name, setting, length):
    model, draft = fd.patch(fresh(name, **{setting: 64})), fresh(name, **{setting: 16})
    call = prompts(2, length) | steps(20)
    assert run(model, **call, speculate=draft).tolist() == run_stock(model, **call).tolist()
    used = fd.last_run(model)
    assert used.cuda_graph and not used.drafted and "position" in used.reasons[0]
