"""Draft logits from a rounded copy of a large output layer."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_fastdecode as fd
from hf_fastdecode.model.heads import shortlist

from ..engine.helpers import ragged
from ..forward.helpers import assert_alike, run_stock, steps
from ..helpers import DEVICE, randn
from ..models import run
from .heads import assistant_for, expected_logits, with_head
from .helpers import assert_speculated, knowing

LENGTH = 32


@pytest.fixture(autouse=True)
def small_layers_get_one(monkeypatch):
    monkeypatch.setattr(shortlist, "FEWEST_BYTES", 0)
    monkeypatch.setattr(shortlist, "LENGTH", LENGTH)
    monkeypatch.setattr(shortlist, "_SLICE", 100)


def layer_of(size, depth, seed=0):
    """Its rows have much in common, as trained ones do."""
    layer = torch.nn.Linear(depth, size, bias=False, device=DEVICE).requires_grad_(False)
    layer.weight.copy_(randn(size, depth, scale=1, seed=seed) + randn(depth, scale=9, seed=seed + 1))
    return layer


def finds_the_best(own, layer):
    """Each of some ids' own direction must give it its exact score, and all others nearly theirs."""
    ids = torch.arange(0, len(layer.weight), 7, device=DEVICE)
    hidden = (layer.weight - layer.weight.mean(0))[ids]
    errors = (own(hidden, layer.weight) - layer(hidden)).abs() / hidden.norm(dim=1, keepdim=True)
    return bool(errors.gather(1, ids[:, None]).max() < 1e-3 < errors.max() < 1)


@given(size=st.integers(40, 300), depth=st.sampled_from([64, 96, 256]), seed=st.integers(0, 99))
def test_the_best_id_gets_its_exact_score(size, depth, seed):
    layer = layer_of(size, depth, seed)
    assert finds_the_best(shortlist.Shortlists().of(layer), layer)


def test_it_follows_training_in_place_and_goes_with_its_layer():
    kept, layer = shortlist.Shortlists(), layer_of(600, 64)
    own = kept.of(layer)
    address, _ = own.codes.data_ptr(), layer.weight.copy_(layer.weight.flip(0))
    assert not finds_the_best(own, layer)
    assert kept.of(layer) is own and own.codes.data_ptr() == address and finds_the_best(own, layer)
    assert kept.of(layer.half()).scales.dtype == torch.float16
    alive = weakref.ref(kept.of(layer))
    del layer, _
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("name", ["llama with EAGLE", "qwen3_5_text with MTP", "gemma4_text with an assistant"])
@pytest.mark.parametrize("lengths", [[5], [3, 12]], ids=["one row", "two"])
def test_a_head_drafts_from_it(backend, launches, name, lengths):
    (model, head), call = with_head(name), ragged(lengths) | steps(6)
    head = assistant_for(model, hidden_size=32) if "gemma" in name else head
    model, expected = copy.deepcopy(model), run_stock(model, **call)
    with knowing(expected, 5, heads=True) as drafted:
        assert_alike(run(fd.patch(model), **call, speculate=head, speculate_tokens=2), expected)
    assert assert_speculated(model).accepted and "expand" not in launches
    assert ("rescore" in launches) == (backend == "triton")
    for _, length, ids, logits in [each for each in drafted if each[0] == len(lengths) - 1][:3]:
        theirs = expected_logits(model, head, ids, length)
        errors = (logits - theirs).nan_to_num().abs() / theirs[theirs.isfinite()].std()
        assert errors[theirs.argmax()] < 0.005 and 0.02 < errors.max() < 0.5
