"""Inputs that the decode step does not read cause no fallback, and stop strings cost no tables."""

import gc
import weakref

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.generation import stop_strings

from ..forward.helpers import DETAILS, MODES, compare, inputs_for, run_stock, small, steps
from ..helpers import DEVICE
from ..models import prompts, run, tokenizer

pytestmark = pytest.mark.every_transformers

CALL = steps(6) | DETAILS


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "bart", "t5"])
def test_a_tokenizer_and_a_trainer_s_labels(name, mode):
    labels = prompts(2, 9)["input_ids"]
    compare(small(name), **prompts(), **CALL, **MODES[mode], tokenizer=tokenizer(), labels=labels)


@pytest.mark.parametrize("name", ["num_items_in_batch", "output_hidden_states", "output_attentions"])
def test_a_request_whose_answer_nobody_sees(name):
    compare(small("llama"), **prompts(), **steps(6), **{name: True})


@pytest.mark.parametrize("beams", [1, 3])
def test_whisper_s_mask_over_mel_frames(beams):
    mask = torch.ones(2, 20, dtype=torch.int64, device=DEVICE)
    mask[0, 7:] = mask[1] = 0
    compare(small("whisper"), **inputs_for(small("whisper")), attention_mask=mask, **CALL, num_beams=beams)


@pytest.fixture
def tables(monkeypatch):
    """Grows by one whenever stock builds the tables of some stop strings."""
    built, build = [], hf.StopStringCriteria.__init__
    monkeypatch.setattr(
        hf.StopStringCriteria, "__init__", lambda *args, **kwargs: built.append(None) or build(*args, **kwargs)
    )
    return built


@pytest.mark.parametrize("mode", MODES)
def test_stop_strings_end_rows_where_stock_s_do(mode):
    model, words = small("llama"), tokenizer()
    call = prompts() | MODES[mode] | {"max_new_tokens": 12, "suppress_tokens": [0, 1, 2], "tokenizer": words}
    free = run(model, **call)
    for strings in (words.decode(free[0, 7:9]), [words.decode(free[-1, 6:9]), "never"]):
        stopped = compare(model, **call, stop_strings=strings)
        assert stopped.tolist() != free.tolist()


def test_the_tables_are_built_once_for_a_tokenizer_and_its_strings(tables):
    model, words = fd.patch(small("llama")), tokenizer()
    for strings, count in [("ab", 1), (["ab"], 1), (("ab", "c"), 2), ("ab", 2)]:
        run(model, **prompts(), stop_strings=strings, tokenizer=words)
        assert len(tables) == count
    config = hf.GenerationConfig(stop_strings=["ab"], max_new_tokens=2)
    model.generate(**prompts(), generation_config=config, tokenizer=words)
    assert len(tables) == 2 and config.stop_strings == ["ab"]
    words.add_tokens(["abc"])
    run(model, **prompts(), stop_strings="ab", tokenizer=words)
    run(model, **prompts(), stop_strings="ab", tokenizer=tokenizer())
    assert len(tables) == 4


def test_the_tables_are_bounded_and_go_with_their_tokenizer(monkeypatch):
    monkeypatch.setattr(stop_strings, "MOST_KEPT", 2)
    model, words = fd.patch(small("llama")), tokenizer()
    for strings in "abcd":
        run(model, **prompts(), stop_strings=strings, tokenizer=words)
    kept = [weakref.ref(each) for each in stop_strings._kept[words].values()]
    del words
    gc.collect()
    assert [each() for each in kept] == [None, None]


def test_stop_strings_of_one_s_own_criterion_replace_the_keyword_s_as_in_stock():
    model, words = small("llama"), tokenizer()
    first = words.decode(run(model, **prompts(1), suppress_tokens=[0, 1, 2])[0, 5])
    own = [hf.StopStringCriteria(words, "never")]
    call = {"stop_strings": first, "tokenizer": words, "stopping_criteria": own, "suppress_tokens": [0, 1, 2]}
    assert compare(model, **prompts(1), **call).shape[1] == 11


@pytest.mark.parametrize("call", [run, run_stock])
def test_stop_strings_without_a_tokenizer_raise_as_in_stock(call):
    with pytest.raises(ValueError, match="could not locate a tokenizer"):
        call(fd.patch(small("llama")), **prompts(), stop_strings="a")
