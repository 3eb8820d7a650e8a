"""`GrammarLogitsProcessor` on an unpatched model, checked by means that know nothing of it."""

import copy
import datetime
import gc
import json
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import regex
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers.normalizers import Lowercase
from tokenizers.pre_tokenizers import ByteLevel

import hf_fastdecode as fd
from hf_fastdecode.grammars import compiling

from ..forward.helpers import fresh
from ..helpers import DEVICE
from ..models import EOS, prompts, run, tokenizer
from .helpers import (
    CODE,
    MODEL_VOCAB,
    byte_tokenizer,
    constrained,
    model_of,
    new_byte_tokenizer,
    sentencepiece_tokenizer,
    texts_of,
)
from .schemas import SCHEMAS

pytestmark = pytest.mark.every_transformers

LETTERS = "[a-z]{6}"


def generate(processor, inputs=None, **settings):
    inputs = inputs or prompts()
    output = run(model_of("llama"), **inputs, logits_processor=[processor], **{"max_new_tokens": 12} | settings)
    return output, texts_of(output, inputs["input_ids"].shape[1])


@given(st.sampled_from([CODE, "(yes|no|maybe)( (yes|no))*", r"[0-9]+(\.[0-9]{2})?"]), st.randoms(use_true_random=False))
def test_a_token_is_allowed_only_if_a_match_can_follow(pattern, random):
    processor, ids = fd.GrammarLogitsProcessor(byte_tokenizer(), regex=pattern), [9]
    while ids[-1] != EOS and len(ids) < 9:
        scores = processor(torch.tensor([ids]), torch.zeros(1, MODEL_VOCAB))
        allowed, decode = scores[0].isfinite().nonzero()[:, 0].tolist(), byte_tokenizer().decode
        texts = {each: decode([*ids[1:], each]) for each in range(3, len(byte_tokenizer()))}
        possible = [each for each, text in texts.items() if regex.fullmatch(pattern, text, partial=True)]
        possible = [EOS] * bool(re.fullmatch(pattern, decode(ids[1:]))) + possible
        assert allowed == possible or (len(allowed) == 1 and allowed[0] in possible)  # Forced text has one spelling.
        ids.append(random.choice(allowed))


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer, lambda: sentencepiece_tokenizer("split")])
def test_what_a_random_model_finishes_is_valid(make):
    settings = {"do_sample": True, "top_k": 0, "temperature": 3.0, "max_new_tokens": 120, "tokenizer": make()}
    schemas = list(SCHEMAS.values())
    output = constrained(model_of("llama"), **prompts(len(schemas)), json_schema=schemas, **settings, fast=False)
    finished = [each for each in zip(texts_of(output, 5, make()), schemas, strict=True) if each[0] is not None]
    assert len(finished) >= 50
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def test_an_encoder_decoder_begins_with_sentencepiece_s_marker():
    pieces = sentencepiece_tokenizer()
    output = constrained(model_of("bart"), **prompts(), regex=" ?the cat", tokenizer=pieces, fast=False)
    assert all(pieces.convert_ids_to_tokens(row[1].item()).startswith(("▁", "<0x20>")) for row in output)
    assert all(re.fullmatch(" ?the cat", each) for each in texts_of(output, 1, pieces))


CHANGES = {
    "an added token": lambda tokenizer: tokenizer.add_tokens(["<Think>"]),
    "added tokens that fill the mask's last word": lambda tokenizer: tokenizer.add_tokens(
        ["<Think>", *(f"<{each}>" for each in range(-(len(tokenizer) + 1) % 32))]
    ),
    "a prefix space": lambda tokenizer: setattr(tokenizer.backend_tokenizer, "pre_tokenizer", ByteLevel(True)),
    "a normaliser": lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", Lowercase()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, {"speculate": True}], ids=str)
def test_forced_text_that_the_tokenizer_would_encode_as_other_text(graphs, change, mode):
    CHANGES[change](pieces := new_byte_tokenizer())
    pattern, theirs = "<Think>[a-c]<Think> The cat", {} if "speculate" in mode else mode
    output = constrained(model_of("llama"), mode, theirs, **prompts(), regex=pattern, tokenizer=pieces)
    assert all(re.fullmatch(pattern, each) for each in texts_of(output, 5, pieces))


def accepts(schema, text):
    processor, ids = fd.GrammarLogitsProcessor(byte_tokenizer(), json_schema=schema), [9]
    for token in [*byte_tokenizer().encode(text), EOS]:
        if not processor(torch.tensor([ids]), torch.zeros(1, MODEL_VOCAB))[0, token].isfinite():
            return False
        ids.append(token)
    return True


@given(st.sampled_from([0, 4, 1900, 2000, 2023, 2024]), st.integers(0, 13), st.integers(28, 32), st.integers(58, 61))
@example(2023, 2, 29, 0)
@example(2024, 2, 29, 0)
@example(2024, 12, 31, 60)
def test_only_real_dates_and_times(year, month, day, second):
    try:
        is_real = bool(datetime.datetime(year, month, day, second=second))
    except ValueError:
        is_real = False
    text = f'"{year:04}-{month:02}-{day:02}T23:59:{second:02}Z"'
    assert accepts({"type": "string", "format": "date-time"}, text) == is_real


def test_an_escape_cannot_repeat_a_key_but_can_spell_a_control_character():
    assert not accepts({"type": "object", "properties": {"a": {"type": "integer"}}}, r'{"a": 1, "\u0061": "x"}')
    assert accepts({"const": "\x01"}, r'"\u0001"')


def test_a_bound_that_a_double_cannot_hold():
    schema = {"type": "integer", "minimum": 0, "maximum": 2**53 + 3}
    assert accepts(schema, str(2**53)) and not accepts(schema, str(2**53 + 4))


def test_a_tokenizer_with_more_ids_than_the_model():
    output = constrained(fresh("llama", vocab_size=100), **prompts(), regex="[A-Z]{4}", fast=False)
    assert all(re.fullmatch("[A-Z]{4}", each) for each in texts_of(output, 5))


def test_a_tokenizer_that_is_not_built_on_bytes():
    output = constrained(fresh("llama"), **prompts(), regex="yes|no way", tokenizer=tokenizer(), fast=False)
    assert set(texts_of(output, 5, tokenizer())) <= {"yes", "no way"}


@pytest.mark.parametrize("kept", [0, 1, 3])
def test_a_second_call_starts_a_new_match_even_if_its_prompt_goes_on_from_the_first(kept):
    processor = fd.GrammarLogitsProcessor(byte_tokenizer(), regex=LETTERS)
    first, _ = generate(processor, max_new_tokens=3)
    _, texts = generate(processor, {"input_ids": first[:, : 5 + kept]})
    assert all(re.fullmatch(LETTERS, each) for each in texts)


def test_threads_share_one_processor():
    processor = fd.GrammarLogitsProcessor(byte_tokenizer(), regex=CODE)
    calls = [prompts(rows, length) for rows, length in [(1, 3), (2, 4), (3, 4), (2, 7)]]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda inputs: generate(processor, inputs)[1], calls))
    assert texts == [generate(processor, inputs)[1] for inputs in calls]


@pytest.mark.parametrize("name", ["assistant_model", "prompt_lookup_num_tokens"])
def test_stock_s_assisted_decoding(name):
    processor = fd.GrammarLogitsProcessor(byte_tokenizer(), regex="[ab]{9}[0-9]")
    drafter = {name: fresh("llama", vocab_size=MODEL_VOCAB) if name == "assistant_model" else 3}
    assert generate(processor, prompts(1), **drafter)[1] == generate(processor, prompts(1))[1] != [None]


def test_a_loop_of_the_user_s_own():
    processor = fd.GrammarLogitsProcessor(byte_tokenizer(), regex=["ab", "1|2"])
    for length in (3, 3, 2):
        ids = torch.full((2, length), 9, device=DEVICE)
        for _ in range(3):
            ids = torch.cat([ids, processor(ids, torch.zeros(2, MODEL_VOCAB, device=DEVICE)).argmax(1)[:, None]], 1)
        assert texts_of(ids, length) == ["ab", "1"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_it_can_be_copied_after_a_call(clone):
    _, texts = generate(processor := fd.GrammarLogitsProcessor(byte_tokenizer(), regex=CODE))
    assert generate(clone(processor))[1] == texts


def test_a_lexer_that_earlier_calls_have_filled_is_replaced(monkeypatch):
    monkeypatch.setattr(compiling, "_LIMITS", compiling.llguidance.LLParserLimits(max_lexer_states=150))
    renewals, own, pattern = [], compiling.Grammar.new_matcher, "[ab]*a[ab]{12}"
    monkeypatch.setattr(compiling.Grammar, "new_matcher", lambda *a, **kw: renewals.append(kw) or own(*a, **kw))
    processor = fd.GrammarLogitsProcessor(new_byte_tokenizer(), regex=pattern)
    for seed in range(12):
        _, texts = generate(processor, global_seed=seed, do_sample=True, temperature=9.0, max_new_tokens=20)
        assert all(re.fullmatch(pattern, each) for each in filter(None, texts))
    assert {"with_new_lexer": True} in renewals


def test_tables_and_grammars_are_kept_within_bounds(monkeypatch):
    compiled, own = [], compiling._compile
    monkeypatch.setattr(compiling, "_compile", lambda *args: compiled.append(args[2].text) or own(*args))
    monkeypatch.setattr(compiling, "MOST_GRAMMARS", 2)
    pieces = new_byte_tokenizer()
    for pattern in "abacb":
        fd.GrammarLogitsProcessor(pieces, regex=pattern)
    assert compiled == list("abcb")
    pieces.add_tokens(["zebra"])
    scores = fd.GrammarLogitsProcessor(pieces, regex="[a-z]+")(torch.tensor([[9]]), torch.zeros(1, MODEL_VOCAB))
    assert scores[0, len(pieces) - 1] == 0
    tables = weakref.ref(compiling.tables_of(pieces, "regex"))
    del pieces
    gc.collect()
    assert tables() is None


def test_forced_text_that_spells_the_end_token():
    output = constrained(model_of("llama"), **prompts(), json_schema={"const": "a</s>b"}, fast=False)
    assert set(texts_of(output, 5)) == {'"a</s>b"'}
