"""Speculation on recurrent layers, whose states replay a log of the tokens that stay."""

import copy

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.engine.speculation import Speculation

from ..architectures import build
from ..engine.helpers import ending_often, ragged
from ..forward.helpers import CACHE, assert_alike, fresh, run_stock, steps
from ..helpers import ON_GPU
from ..models import BOS, EOS, PAD, VOCAB, prompts, run, tokenizer
from .heads import HYBRIDS, hybrid
from .helpers import knowing, speculate

pytestmark = pytest.mark.every_transformers
RETURNED = {"return_dict_in_generate": True}


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_tokens_and_returned_states_are_stock_s(backend, launches, model_type):
    count = 8 if backend == "triton" and not ON_GPU else 60
    used = speculate(hybrid(model_type), {"speculate_tokens": 3}, **prompts(), **steps(count), **RETURNED)
    assert used.accepted and ("convolve_drafts" in launches) == (backend == "triton")


@pytest.mark.parametrize("model_type", ["qwen3_next", "lfm2", "jamba", "bamba", "nemotron_h", "mamba2", "qwen3_5"])
def test_other_types_with_rows_that_end(model_type):
    model, _, inputs = build(model_type)
    call = inputs | ending_often(8) | RETURNED | {"do_sample": True, "max_new_tokens": 30, "min_new_tokens": 4}
    with knowing((expected := run(model, **call)).sequences, 5):
        assert_alike(run(fd.patch(model), **call, speculate=True), expected)
    assert fd.last_run(model).accepted


@pytest.mark.parametrize("new_tokens", [1, 2, 3])
def test_the_shortest_calls(new_tokens):
    call = prompts() | steps(new_tokens) | RETURNED
    assert_alike(run(fd.patch(hybrid(HYBRIDS[0])), **call, speculate=True), run_stock(hybrid(HYBRIDS[0]), **call))


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_as_a_draft_model_it_keeps_in_step_through_rests(monkeypatch, model_type):
    """It is the model itself, so every draft is right if its states are."""
    model, choices = hybrid(model_type), iter([3, *[0] * 40])
    monkeypatch.setattr("hf_fastdecode.engine.draft_length.DraftLength.choose", lambda *args: (next(choices, 3), None))
    used = speculate(model, {"speculate": model}, **prompts(), **steps(61), do_sample=True)
    assert used.drafted == used.accepted == 2 * 3 * 5


def test_a_hybrid_drafts_for_a_model_with_no_states():
    assert speculate(fresh("llama"), {"speculate": hybrid(HYBRIDS[0])}, **prompts(), **steps(20)).drafted


@pytest.mark.parametrize("tokens", [3, 15])
def test_a_reply_leaves_snapshots_in_the_prefix_cache(tokens):
    model, call = build(HYBRIDS[0])[0], ragged([270]) | steps(75)
    for _ in range(2):
        speculate(model, {"speculate_tokens": tokens, "wrong_every": 23}, **call)
    ids = run_stock(model, **call)
    later = {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | steps(9) | RETURNED
    assert_alike(run(model, **later), run_stock(model, **later))
    assert fd.last_run(model).cached_tokens in (288, 320)


def test_an_interrupt_leaves_a_passed_cache_at_the_prompt(monkeypatch):
    model, note, seen = hybrid(HYBRIDS[0]), Speculation.note, []
    first = run_stock(model, **prompts(1), **RETURNED)
    call = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    ours, theirs = (copy.deepcopy(first[CACHE]) for _ in range(2))
    run_stock(model, **call, **{CACHE: theirs}, max_new_tokens=1)

    def interrupt(*args):
        if seen.append(note(*args)) or len(seen) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Speculation, "note", interrupt)
    with knowing(run_stock(model, **call, **steps(60)), 5), pytest.raises(KeyboardInterrupt):
        run(fd.patch(model), **call, **{CACHE: ours}, **steps(60), speculate=True)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("rows", [1, 3])
def test_stop_strings_cut_rows_back_before_their_states_have_passed_them(rows):
    (model := build(HYBRIDS[0])[0]).resize_token_embeddings(VOCAB)
    call = prompts(rows) | RETURNED | {"do_sample": True, "max_new_tokens": 50, "tokenizer": tokenizer()}
    call["eos_token_id"], call["suppress_tokens"] = EOS, [PAD, BOS, EOS]
    texts = [tokenizer().decode(each[5:]) for each in run(model, **call).sequences]
    stops = [text[9 + 7 * row : 12 + 7 * row] for row, text in enumerate(texts)]
    used = speculate(model, {"speculate_tokens": 7, "wrong_every": None}, **call, stop_strings=stops)
    assert 0 < used.accepted < rows * 40
