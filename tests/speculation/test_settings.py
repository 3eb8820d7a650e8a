"""The keywords, the calls that decode plainly, and stock's own assisted decoding."""

import copy
import gc
import logging
import re
import weakref

import numpy as np
import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from .. import architectures
from ..forward.helpers import assert_alike, assert_fast, fresh, run_stock, small, steps
from ..helpers import DEVICE, random_state
from ..models import Spy, in_the_stock_loop, prompts, run, tokenizer
from .heads import eagle_for, write_with_mtp
from .helpers import assert_speculated, knowing, nearly

pytestmark = pytest.mark.every_transformers

LOOPING = steps(24) | {"repetition_penalty": 0.05}  # so that n-grams repeat


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"speculate": True, "num_beams": 2}, ValueError, "`speculate` .* beam search"),
        ({"speculate": True, "beam_scorer": fd.FusedBeamScorer(1)}, ValueError, "`speculate` .* beam search"),
        ({"speculate": lambda: fresh("llama", vocab_size=700)}, ValueError, "`speculate` .* same vocabulary.* 700"),
        ({"speculate": lambda: small("bart")}, ValueError, "`speculate` .* has an encoder"),
        ({"speculate": "gpt2"}, TypeError, "`speculate` must be True, False or a loaded draft model"),
        ({"speculate": 5}, TypeError, "`speculate` must be"),
        ({"speculate_tokens": 4}, ValueError, "`speculate_tokens` needs `speculate"),
        ({"speculate": False, "speculate_tokens": 4}, ValueError, "`speculate_tokens` needs `speculate"),
        ({"speculate": True, "speculate_tokens": 0}, ValueError, "`speculate_tokens` must be a whole number, 1"),
        ({"speculate": True, "speculate_tokens": 16}, ValueError, "`speculate_tokens` must be at most 15"),
        ({"speculate": True, "prompt_lookup_num_tokens": 2}, ValueError, "`speculate` and `prompt_lookup_num_tokens`"),
    ],
)
def test_a_bad_setting_is_named(settings, error, message):
    settings = {name: each() if name == "speculate" and callable(each) else each for name, each in settings.items()}
    with pytest.raises(error, match=message):
        run(fd.patch(small("llama")), **prompts(), **settings)


def test_values_as_people_have_them():
    model = fd.patch(small("llama"))
    run(model, **prompts(), **LOOPING, speculate=np.True_, speculate_tokens=3.0)
    assert assert_speculated(model).accepted


def test_a_saved_config_speculates_until_a_call_switches_that_off(tmp_path):
    model = fresh("llama")
    expected = run(model, **prompts(), **LOOPING)
    hf.GenerationConfig(speculate=True, speculate_tokens=3, pad_token_id=0, eos_token_id=2).save_pretrained(tmp_path)
    model.generation_config = hf.GenerationConfig.from_pretrained(tmp_path)
    for settings in ({}, {"speculate": False}):
        assert_alike(run(fd.patch(model), **prompts(), **LOOPING, **settings), expected)
        assert bool(assert_speculated(model).accepted) == (not settings)


def test_a_draft_model_in_a_config_is_not_copied(monkeypatch):
    model, draft = fd.patch(small("llama")), nearly("llama")
    config = hf.GenerationConfig(speculate=draft, max_new_tokens=8)
    monkeypatch.setattr(type(draft), "__deepcopy__", lambda *args: pytest.fail("it was copied"), raising=False)
    model.generate(**prompts(), generation_config=config)
    assert assert_speculated(model).accepted and config.speculate is draft


@pytest.mark.parametrize("draft", [False, True], ids=["n-grams", "a model"])
def test_through_a_pipeline(draft):
    pipeline = hf.pipeline("text-generation", fresh("llama"), tokenizer=tokenizer(), device=DEVICE)
    texts, settings = ["the cat", "a dog sat on"], LOOPING | {"batch_size": 2, "do_sample": False}
    expected = pipeline(texts, **settings)
    fd.patch(pipeline.model)
    assert pipeline(texts, **settings, speculate=nearly("llama") if draft else True) == expected
    assert assert_speculated(pipeline.model).accepted


class Collecting(hf.TextStreamer):
    def on_finalized_text(self, text, stream_end=False):
        pass


def hooked(model):
    model.model.norm.register_forward_hook(lambda *args: None)
    return model


PLAIN = {
    "Spy must see every step": (lambda: small("llama"), lambda: {"logits_processor": [Spy()]}),
    "a stopping criterion must": (
        lambda: small("llama"),
        lambda: {"stopping_criteria": [lambda ids, _: ids[:, -1] < 0]},
    ),
    "a Collecting, must see": (lambda: small("llama"), lambda: {"streamer": Collecting(tokenizer())}),
    "every step's scores": (lambda: small("llama"), lambda: {"return_dict_in_generate": True, "output_scores": True}),
    "its kind of recurrent layer": (lambda: architectures.build("zamba")[0], dict),
    "the forward is not replayed": (lambda: fresh("llama", attention_dropout=0.1).train(), dict),
    "the stock loop ran": (lambda: in_the_stock_loop(fresh("llama")), dict),
    "last position": (
        lambda: fresh("gpt2", n_positions=99),
        lambda: {"max_new_tokens": 200, "eos_token_id": list(range(2, 40))},
    ),
    "draft model cannot be replayed: .*hook": (lambda: small("llama"), lambda: {"speculate": hooked(fresh("llama"))}),
    "draft model cannot be replayed: .*recurrent": (
        lambda: fresh("llama", vocab_size=96),
        lambda: {"speculate": architectures.build("zamba")[0]},
    ),
}


@pytest.mark.parametrize("cause", PLAIN)
def test_a_call_that_decodes_plainly_says_why_once_and_so_does_explain(caplog, cause):
    model, settings = (make() for make in PLAIN[cause])
    ours = {"speculate": settings.pop("speculate", True)}
    call = prompts(1) | {"do_sample": True} | settings
    expected, state = run(model, **call), random_state()
    model, said = fd.patch(copy.copy(model)), f"`speculate` drafted nothing, because .*{cause}"
    with caplog.at_level(logging.WARNING, "hf_fastdecode"):
        for _ in range(2):
            assert_alike(run(model, **call, **ours), expected)
    assert torch.equal(random_state(), state) and not fd.last_run(model).drafted
    assert len([each for each in caplog.messages if re.search(said, each)]) == 1
    for used in (fd.last_run(model), fd.explain(model, **call, **ours)):
        assert any(re.search(said, each) for each in used.reasons), used


def test_hooks_see_every_step(graphs):
    model = fd.patch(hooked(fresh("llama")))
    assert_alike(run(model, **prompts(), speculate=True), run_stock(model, **prompts()))
    for used in (fd.last_run(model), fd.explain(model, speculate=True)):
        assert used.python_modules and "because hooks or other Python must see every step" in str(used)


def test_without_the_fast_forward():
    model = fd.patch(small("llama"), fast_forward=False)
    run(model, **prompts(), speculate=True)
    assert "because the forward is not replayed" in str(fd.last_run(model))


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_explain_finds_no_fallback_where_there_is_none(name):
    for settings in ({"speculate": True}, {"speculate": nearly(name)}, {"prompt_lookup_num_tokens": 3}):
        used = fd.explain(small(name), **settings)
        assert used.cuda_graph and not used.reasons


def assisted(name):
    return {name: 4 if name == "prompt_lookup_num_tokens" else nearly("llama")}


@pytest.mark.parametrize("name", ["prompt_lookup_num_tokens", "assistant_model"])
@pytest.mark.parametrize(("rows", "do_sample"), [(1, False), (2, False), (2, True)])
def test_stock_s_keywords_move_where_the_call_is_greedy_or_a_batch(name, rows, do_sample):
    model, call = fd.patch(small("llama")), prompts(rows) | LOOPING | {"do_sample": do_sample}
    expected = run_stock(model, **call)
    with knowing(expected, 5):
        assert_alike(run(model, **call, **assisted(name)), expected)
    assert assert_speculated(model).accepted


STAYING = {
    "one sampled row": lambda: {"do_sample": True},
    "a streamer": lambda: {"streamer": hf.TextStreamer(tokenizer())},
    "another option": lambda: {"max_matching_ngram_size": 1, "num_assistant_tokens": 2},
    "a passed cache": lambda: {"past_key_values": hf.DynamicCache()},
    "a processor of the caller's": lambda: {"logits_processor": [Spy()]},
}


@pytest.mark.parametrize("name", ["prompt_lookup_num_tokens", "assistant_model"])
@pytest.mark.parametrize("why", STAYING)
def test_any_other_such_call_stays_in_stock_s_loop(name, why):
    model, call = fd.patch(small("llama")), prompts(1) | LOOPING | assisted(name)
    expected, state = run_stock(model, **call | STAYING[why]()), random_state()
    assert_alike(run(model, **call | STAYING[why]()), expected)
    assert torch.equal(random_state(), state)
    assert fd.last_run(model).loop == "stock" and "`speculate=`" in fd.last_run(model).reasons[0]


def test_a_batch_that_cannot_speculate_is_still_refused_by_stock_and_leaves_the_model_usable():
    model = fd.patch(small("llama"))
    with pytest.raises(ValueError, match="batch_size = 1"):
        run(model, **prompts(), logits_processor=[Spy()], prompt_lookup_num_tokens=2)
    run(model, **prompts())
    assert_fast(model)


@pytest.mark.parametrize("name", ["prompt_lookup_num_tokens", "assistant_model"])
def test_a_batch_with_stock_s_keywords_may_make_one_token(name):
    model, call = fd.patch(small("llama")), prompts() | steps(1)
    drafts = {name: nearly("llama") if name == "assistant_model" else 3}
    assert torch.equal(run(model, **call, **drafts), run_stock(model, **call))
    assert fd.last_run(model).loop == "fused"


@pytest.mark.parametrize("setting", [{"temperature": 0.0}, {"stop_strings": ["a"]}], ids=str)
def test_a_draft_model_s_own_settings_play_no_part(setting):
    model, draft, call = fd.patch(small("llama")), fresh("llama"), prompts() | steps(9)
    vars(draft.generation_config).update(setting)
    assert torch.equal(run(model, **call, speculate=draft), run_stock(model, **call))
    assert assert_speculated(model).accepted


@pytest.mark.parametrize("make", [lambda model: fresh("llama"), eagle_for], ids=["a draft model", "a head"])
def test_a_deleted_drafter_s_weights_are_freed(make):
    model = fd.patch(fresh("llama"))
    run(model, **prompts(), **steps(6), speculate=(draft := make(model)))
    assert assert_speculated(model).drafted
    weights = [weakref.ref(each) for each in draft.parameters()]
    del draft
    gc.collect()
    assert [each() for each in weights] == [None] * len(weights)


def test_a_layer_whose_files_have_gone_is_named(tmp_path):
    model = write_with_mtp("qwen3_5_text", tmp_path).from_pretrained(tmp_path).to(DEVICE)
    model.config.mtp_num_hidden_layers = 1
    (tmp_path / "model.safetensors").unlink()
    run(fd.patch(model), **prompts(), speculate=True)
    assert fd.last_run(model).drafter == "n-grams" and "no safetensors files could be read" in str(fd.last_run(model))
