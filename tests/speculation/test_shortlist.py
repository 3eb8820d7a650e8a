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
    """Each of some ids' own direction must put it on the list."""
    ids = torch.arange(0, len(layer.weight), 7, device=DEVICE)
    hidden = (layer.weight - layer.weight.mean(0))[ids]
    logits = own(hidden, layer.weight)
    torch.testing.assert_close(logits, layer(hidden).where(logits.isfinite(), -torch.inf), rtol=1e-4, atol=1e-2)
    assert logits.isfinite().sum(1).max() <= LENGTH
    return bool(logits.gather(1, ids[:, None]).isfinite().all())


@given(size=st.integers(40, 700), depth=st.sampled_from([64, 96, 256]), seed=st.integers(0, 99))
def test_it_lists_the_best_id_and_gives_exact_scores(size, depth, seed):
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
    for _, length, ids, logits in [each for each in drafted if each[0] == len(lengths) - 1][:3]:
        theirs, is_listed = expected_logits(model, head, ids, length), logits.isfinite()
        assert is_listed.sum() <= LENGTH < theirs.isfinite().sum() and is_listed[theirs.argmax()]
        torch.testing.assert_close(logits[is_listed], theirs[is_listed], rtol=2e-3, atol=5e-3)
