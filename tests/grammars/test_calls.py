"""The keywords on a patched model give the tokens of `GrammarLogitsProcessor` on stock."""

import copy
import json
import re

import jsonschema
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import hf_fastdecode as fd
from hf_fastdecode.grammars.masks import Masks
from hf_fastdecode.runner.model_runner import ModelRunner

from .. import architectures
from ..engine.helpers import ragged, room_for, stopping_at
from ..engine.threads import together
from ..forward.helpers import DETAILS, MODES, assert_fast, fresh, inputs_for, run_stock
from ..helpers import randn
from ..models import EOS, Spy, in_the_stock_loop, prompts, run, tokenizer
from ..speculation.heads import eagle_for
from ..speculation.helpers import assert_speculated, knowing
from .helpers import CODE, MODEL_VOCAB, PERSON, SUMS, as_processor, byte_tokenizer, constrained, model_of, texts_of

SAMPLING = {"do_sample": True, "top_k": 0}
MIXED = {"json_schema": [PERSON, None, None, None], "regex": [None, CODE, None, None]}
MIXED |= {"grammar": [None, None, None, SUMS]}


@pytest.mark.every_transformers
@pytest.mark.parametrize("mode", [*MODES.values(), {"num_beams": 2, "do_sample": True}], ids=[*MODES, "sampled beams"])
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_a_schema_on_the_eager_forward(name, mode):
    output = constrained(model_of(name), **prompts(), **mode, json_schema=PERSON, max_new_tokens=64, fast=False)
    for text in texts_of(output, 5 if name == "llama" else 1):
        jsonschema.validate(json.loads(text), PERSON)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_each_prompt_has_its_own_constraint_or_none(graphs, name, mode):
    output = constrained(model := model_of(name), **prompts(4), **MODES[mode], **MIXED)
    assert not fd.last_run(model).unfused and "written out" not in str(fd.last_run(model))
    texts = texts_of(output, 5 if name == "llama" else 1)
    _, code, _, sums = texts[:: len(texts) // 4]
    assert re.fullmatch(CODE, code) and sums.endswith("=")


@pytest.mark.every_triton
@pytest.mark.parametrize(
    "mode",
    [{}, SAMPLING | {"top_p": 0.9, "repetition_penalty": 1.3}, {"num_beams": 2}, {"forced_eos_token_id": EOS}],
    ids=["greedy", "sampling", "beams", "forced end"],
)
def test_the_kernels_apply_the_masks(kernels, launches, mode):
    constrained(model_of("llama"), **prompts(), **mode, regex=[CODE, None], max_new_tokens=4, fast=False)
    assert "write_scores" not in launches


def test_ended_rows_leave_and_masks_do_not_wait_for_the_forward(graphs, monkeypatch):
    events, send, decode = [], Masks.send, ModelRunner.decode
    monkeypatch.setattr(Masks, "send", lambda *args: events.append("sent") or send(*args))
    monkeypatch.setattr(ModelRunner, "decode", lambda *args, **kw: events.append("forward") or decode(*args, **kw))
    monkeypatch.setattr(Masks, "__call__", lambda *args, own=Masks.__call__: events.append("mask") or own(*args))
    constrained(model := model_of("llama"), **prompts(3), regex=["a", "[a-z]{30}", "b"])
    steps = " ".join(events)
    assert "sent forward mask" in steps and "forward mask sent sent mask" not in steps and "forward sent" not in steps
    assert fd.last_run(model).decode_tokens < events.count("forward") + 12


@pytest.mark.parametrize(
    "more",
    [
        {"forced_bos_token_id": 7, "forced_eos_token_id": EOS, "max_new_tokens": 6},
        {"forced_bos_token_id": 7, "num_beams": 2},
        {"exponential_decay_length_penalty": (2, 1.5), "forced_eos_token_id": EOS, "max_new_tokens": 6},
        {"remove_invalid_values": True, **SAMPLING},
        {"suppress_tokens": list(range(70, 80)), "no_repeat_ngram_size": 3, "renormalize_logits": True},
        {"eos_token_id": [EOS, 1, 90], **SAMPLING},
        {"eos_token_id": None, "max_new_tokens": 12},
        {"stop_strings": ["-"]},
        DETAILS | SAMPLING,
        DETAILS | {"num_beams": 2, "max_new_tokens": 4},
    ],
    ids=lambda more: ", ".join(more),
)
def test_beside_other_settings(graphs, more):
    constrained(model_of("bart"), **prompts(3), regex=CODE, **more)


def test_a_forced_first_token_is_no_part_of_the_match(graphs):
    output = constrained(model_of("bart"), **prompts(), regex=CODE, forced_bos_token_id=7)
    assert (output[:, 1] == 7).all() and all(re.fullmatch(CODE, each) for each in texts_of(output, 2))


def test_an_end_id_that_is_also_text_cannot_cut_a_match_short(graphs):
    a, b = byte_tokenizer().convert_tokens_to_ids(["a", "b"])
    output = constrained(model_of("llama"), **prompts(4), regex="[ab]{6}", eos_token_id=a, **SAMPLING)
    assert output[:, 5:].tolist() == [[b] * 6 + [a]] * 4


def test_a_limit_for_each_prompt(graphs):
    inputs, limits = prompts(3), [2, 40, 9]
    constrained(
        model_of("llama"), {"max_new_tokens": limits}, stopping_at(limits, inputs), **inputs, json_schema=PERSON
    )


def test_a_processor_of_the_user_s_comes_first_and_may_rewrite_the_ids(graphs):
    def rewrite(ids, scores):
        ids[:, 5:6] = byte_tokenizer().convert_tokens_to_ids("7")
        return scores

    output = constrained(model_of("llama"), **prompts(), regex="1[a-c]{3}|7[x-z]{3}|[2-6]", logits_processor=[rewrite])
    assert all(re.fullmatch("7[x-z]{3}", each) for each in texts_of(output, 5))
    constrained(model_of("llama"), **prompts(), regex=CODE, logits_processor=[spy := Spy()], **SAMPLING)
    assert all(scores.isfinite().all() for _, scores in spy.seen)


def test_a_passed_processor_is_fused_too(graphs):
    model, call = model_of("llama"), as_processor(prompts() | SAMPLING | {"tokenizer": byte_tokenizer(), "regex": CODE})
    assert torch.equal(run(fd.patch(model), **call, max_new_tokens=12), run_stock(model, **call, max_new_tokens=12))
    assert fd.last_run(model).fused[0] == "GrammarLogitsProcessor" and not fd.last_run(model).unfused


@pytest.mark.parametrize("mode", ["greedy", "samples", "beams"])
def test_rows_that_queue_and_are_preempted(graphs, mode):
    patterns = ["[a-z]{50,60}", CODE, None, "[0-9]{45}", "[a-z]{40}!"]
    with room_for(9 if mode == "beams" else 6):
        constrained(model := model_of("llama"), **ragged([4, 20, 9, 25, 7]), regex=patterns, **MODES[mode])
    assert "queued for memory" in str(fd.last_run(model))


def test_threads_with_different_constraints_share_steps(graphs):
    model, common = fd.patch(model_of("llama")), prompts(1) | {"tokenizer": byte_tokenizer(), "max_new_tokens": 64}
    calls = [common | each for each in ({"json_schema": PERSON}, {"regex": CODE}, {"grammar": SUMS}, {})]
    alone = [model.generate(**each) for each in calls]
    for outcome, expected in zip(together(model, *calls), alone, strict=True):
        assert torch.equal(outcome.value, expected) and outcome.run.most_calls > 1


@pytest.mark.parametrize("speculate", [False, True])
def test_a_streamer(graphs, speculate):
    streamer = hf.TextIteratorStreamer(byte_tokenizer(), skip_prompt=True, skip_special_tokens=True)
    ours = {"streamer": streamer, "speculate": speculate}
    output = constrained(model_of("llama"), ours, **prompts(1), grammar=SUMS)
    assert ["".join(streamer)] == texts_of(output, 5)


def test_an_image(graphs):
    model, _, inputs = architectures.build("llava")
    output = constrained(model, **inputs, tokenizer=tokenizer(), regex="[a-f]{3}", eos_token_id=EOS, pad_token_id=0)
    assert all(re.fullmatch("[a-f]{3}", each) for each in texts_of(output, inputs["input_ids"].shape[1], tokenizer()))


def test_embeddings_and_hooks(graphs):
    output = constrained(model_of("llama"), inputs_embeds=randn(2, 4, 32), regex=CODE)
    assert all(re.fullmatch(CODE, each) for each in texts_of(output, 0))
    model = fresh("llama", vocab_size=MODEL_VOCAB)
    model.model.norm.register_forward_hook(lambda module, args, output: -output)
    constrained(model, **prompts(), regex=CODE)


def test_whisper(graphs):
    model = fd.patch(model_of("whisper"))
    output = run(model, **inputs_for(model), regex=CODE, tokenizer=byte_tokenizer(), max_new_tokens=12)
    assert all(re.fullmatch(CODE, each) for each in byte_tokenizer().batch_decode(output, skip_special_tokens=True))
    assert_fast(model)


@pytest.mark.every_transformers
def test_the_pipeline():
    pipeline = hf.pipeline("text-generation", fresh("llama", vocab_size=MODEL_VOCAB), tokenizer=byte_tokenizer())
    fd.patch(pipeline.model)
    settings = {"tokenizer": pipeline.tokenizer, "return_full_text": False, "max_new_tokens": 64, "batch_size": 2}
    for (answer,) in pipeline(["the cat", "no", "maybe"], json_schema=PERSON, **settings):
        jsonschema.validate(json.loads(answer["generated_text"]), PERSON)
    assert "GrammarLogitsProcessor" in fd.last_run(pipeline.model).fused


@pytest.mark.every_transformers
@pytest.mark.parametrize("mode", MODES)
def test_the_stock_loop(mode):
    model = in_the_stock_loop(fresh("llama", vocab_size=MODEL_VOCAB))
    call = prompts() | MODES[mode] | {"tokenizer": byte_tokenizer(), "regex": CODE, "max_new_tokens": 12}
    expected = run(model, **as_processor(call))
    if mode == "beams":
        model._get_top_k_continuations = lambda *args, own=model._get_top_k_continuations, **kw: own(*args, **kw)
    assert torch.equal(run(fd.patch(model), **call), expected) and fd.last_run(model).loop == "stock"


def test_a_config_carries_a_constraint_but_a_checkpoint_s_own_does_not(graphs, caplog):
    model = fd.patch(fresh("llama", vocab_size=MODEL_VOCAB))
    config, free = hf.GenerationConfig(regex=CODE, max_new_tokens=12), run(model, **prompts())
    output = model.generate(**prompts(), generation_config=config, tokenizer=byte_tokenizer())
    assert all(re.fullmatch(CODE, each) for each in texts_of(output, 5))
    model.generation_config.grammar = "meant for another engine"
    assert torch.equal(run(model, **prompts()), free) and "ignores `grammar`" in caplog.text


def test_explain_and_warm_up(graphs):
    model = fd.patch(fresh("llama", vocab_size=MODEL_VOCAB))
    call = prompts() | {"tokenizer": byte_tokenizer(), "regex": ["a", CODE], "no_repeat_ngram_size": 2}
    assert "GrammarLogitsProcessor" in fd.explain(model, **call).fused
    fd.warm_up(model, **call)
    captures = len(graphs)
    constrained(model, **call)
    assert len(graphs) == captures


FORM = r"the cat sat on the mat [0-9] the cat sat on the mat [a-c]{2} maybe"


@pytest.mark.parametrize("more", [{}, SAMPLING, {"repetition_penalty": 1.2}], ids=["greedy", "sampling", "in turn"])
@pytest.mark.parametrize("drafter", ["n-grams", "model", "head"])
def test_forced_tokens_become_drafts(graphs, drafter, more):
    speculate = drafter == "n-grams" or fresh("llama", 2, vocab_size=MODEL_VOCAB)
    if drafter == "head":
        speculate = eagle_for(speculate, eagle_aux_hidden_state_layer_ids=[0])
    constrained(model := model_of("llama"), {"speculate": speculate}, **prompts(3), regex=FORM, **more)
    assert assert_speculated(model).accepted >= 3 * 10


@pytest.mark.every_triton
@pytest.mark.parametrize("more", [SAMPLING, {"repetition_penalty": 1.2}], ids=["at once", "in turn"])
def test_the_kernels_mask_each_draft_s_place(replayed_on_references, kernels, more):
    ours = {"speculate": True, "speculate_tokens": 2}
    constrained(model := model_of("llama"), ours, **prompts(), regex="the cat sat[0-9]", **more)
    assert assert_speculated(model).accepted


def test_a_grammar_that_cannot_roll_back(graphs):
    grammar = 'start: word "!" /[0-9]{3}/\nword[max_tokens=3]: /[a-z]+/'
    constrained(model_of("llama"), **prompts(), grammar=grammar, num_beams=3)


@given(
    st.integers(0, 99),
    st.lists(st.sampled_from([None, CODE, FORM, "(yes|no)+", "[^a]{2,9}"]), min_size=3, max_size=3).filter(any),
    st.sampled_from([{}, SAMPLING, SAMPLING | {"top_p": 0.8, "repetition_penalty": 1.4, "num_return_sequences": 2}]),
    st.sampled_from([None, 1, 3, 7]),
    st.sampled_from([5, 100]),
)
def test_any_drafts_leave_the_text_as_it_is(graphs, seed, patterns, mode, drafts, pages):
    model = model_of("llama")
    call = ragged([3, 30, 12], seed=seed) | mode | {"regex": patterns, "max_new_tokens": 30}
    plain = constrained(model, seed=seed, **call)
    with knowing(plain, wrong_every=4), room_for(pages):
        constrained(model, {"speculate": True, "speculate_tokens": drafts}, seed=seed, **copy.copy(call))
    assert_speculated(model)


@pytest.mark.every_transformers
@pytest.mark.parametrize("is_fused", [True, False])
def test_the_tokenizer_does_not_reach_the_forward(is_fused):
    model, seen = fresh("llama", vocab_size=MODEL_VOCAB), set()
    model = fd.patch(model if is_fused else in_the_stock_loop(model), fast_forward=False)
    model.register_forward_pre_hook(lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True)
    output = run(model, **prompts(), regex="ab", tokenizer=byte_tokenizer())
    assert texts_of(output, 5) == ["ab", "ab"] and (fd.last_run(model).loop == "fused") == is_fused
    assert "input_ids" in seen and "tokenizer" not in seen
