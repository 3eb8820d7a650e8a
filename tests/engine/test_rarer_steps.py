"""The rarer steps on rows that leave, start late or move at their own pace, against the same call as a padded batch."""

import contextlib

import pytest
import torch

import hf_fastdecode as fd

from ..decoding.test_sample_loop import RARER
from ..forward.helpers import assert_alike, assert_fast, small
from ..helpers import randint, random_state
from ..models import EOS, run, run_patched
from ..speculation.helpers import assert_speculated, knowing
from .helpers import ending_often, ragged, room_for

INPUTS = ragged([40, 3, 33, 20, 9])
CALLS = {
    "stock's": {**RARER, "do_sample": True, "typical_p": [0.9, 0.5, 1.0, 0.9, 0.9], "top_logprobs": 2},
    "dry": {
        "dry_multiplier": [1, 2, 0, 3, 1],
        "dry_allowed_length": 1,
        "top_logprobs": 2,
        "output_logprobs": "processed",
    },
    "xtc": {
        "do_sample": True,
        "xtc_probability": 0.5,
        "xtc_threshold": 0.02,
        "top_n_sigma": 3,
        "output_logprobs": True,
    },
    "trie": {
        "do_sample": True,
        "prefix_allowed_tokens_fn": fd.TokenTrie(
            [[*ids[: 2 + row % 9], EOS] for row, ids in enumerate(randint(9, 99, 10, low=5).tolist())], start=40
        ),
    },
}


@pytest.mark.parametrize("speculates", [False, True], ids=["plainly", "with drafts"])
@pytest.mark.parametrize("name", CALLS)
def test_rows_may_be_anywhere(name, speculates):
    model, call = small("llama"), INPUTS | ending_often(1) | CALLS[name] | {"max_new_tokens": [14, 5, 20, 12, 16]}
    call |= {"return_dict_in_generate": True, "return_cache": False}
    expected, state = run_patched(model, **call), random_state()
    with room_for(7), knowing(expected.sequences, 4) if speculates else contextlib.nullcontext():
        actual = run(fd.patch(model), **call, speculate=speculates)
    assert torch.equal(actual.sequences, expected.sequences) and torch.equal(random_state(), state)
    assert_alike(dict(actual), dict(expected))
    assert_fast(model)
    assert any("queued" in each for each in fd.last_run(model).reasons)
    assert not speculates or assert_speculated(model).accepted
