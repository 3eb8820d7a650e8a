"""On a patched model this package's processors replace their stock twins."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..helpers import randint
from ..models import VOCAB, Spy, assert_as_stock, build, run, run_patched, tiny
from .test_sample_loop import DETAILS

pytestmark = pytest.mark.every_transformers

PROMPT = {"inputs": randint(VOCAB, 2, 5, low=3), **DETAILS}


def test_a_fast_processor_and_its_twin_in_the_model_s_config_apply_once(backend):
    model = build("llama")
    expected = run(model, **PROMPT, repetition_penalty=2.0)
    model.generation_config.repetition_penalty = 2
    actual = run_patched(model, **PROMPT, logits_processor=[fd.FastRepetitionPenaltyLogitsProcessor(2.0)])
    torch.testing.assert_close(actual.scores, expected.scores)
    assert fd.last_run(model).fused == ("FastRepetitionPenaltyLogitsProcessor",)


def test_a_fast_warper_takes_its_twin_s_position(backend):
    ours = {"logits_processor": [fd.FastTopPLogitsWarper(0.7), fd.FastTopKLogitsWarper(60)], "top_p": 0.1}
    assert_as_stock(tiny("llama"), ours, {"top_p": 0.7, "top_k": 60}, **PROMPT, do_sample=True, temperature=3.0)


@pytest.mark.parametrize("top_p", [1.0, 0.1], ids=["no twin", "twin"])
def test_a_fused_processor_replaces_each_stage_that_it_sets(backend, top_p):
    spies = Spy(), Spy()
    fused = [
        fd.FusedPenaltyLogitsProcessor(1.5, min_length=8, eos_token_id=2),
        fd.FusedSamplingLogitsWarper(top_k=60, top_p=0.8),
    ]
    ours = {"logits_processor": [spies[0], *fused], "repetition_penalty": 9.0, "min_new_tokens": 6, "top_p": top_p}
    theirs = {"logits_processor": [spies[1]], "repetition_penalty": 1.5, "min_length": 8, "top_k": 60, "top_p": 0.8}
    assert_as_stock(tiny("llama"), ours, theirs, **PROMPT, do_sample=True, temperature=3.0)
    torch.testing.assert_close(spies[0].seen, spies[1].seen)
    names = {"FusedPenaltyLogitsProcessor", "TemperatureLogitsWarper", "FusedSamplingLogitsWarper"}
    assert set(fd.last_run(tiny("llama")).fused) == names


def test_a_processor_with_no_twin_stays_where_it_was_put(backend):
    processors = [Spy(), fd.FusedSamplingLogitsWarper(top_p=0.8), hf.RepetitionPenaltyLogitsProcessor(0.5)]
    assert_as_stock(tiny("llama"), **PROMPT, logits_processor=processors, do_sample=True, temperature=3.0)
    assert_as_stock(tiny("llama"), **PROMPT, logits_processor=processors[1:], do_sample=True, temperature=3.0)
    assert "several passes" in fd.last_run(tiny("llama")).reasons[-1]


def test_fused_processors_alone_need_no_scores_written(backend, launches):
    processors = [
        fd.FusedPenaltyLogitsProcessor([1.2, 0.8], 0.5, count_from=5),
        fd.FusedSamplingLogitsWarper([2, 1], 9, 0.9),
    ]
    inputs = {"inputs": PROMPT["inputs"], "do_sample": True, **fd.generate_kwargs(*processors)}
    actual = run_patched(tiny("llama"), **inputs)
    assert "write_scores" not in launches
    assert torch.equal(actual, run(tiny("llama"), **inputs))


def test_keyword_penalties_come_before_the_temperature_of_a_fused_processor():
    model, call = tiny("llama"), PROMPT
    whole = fd.FusedPenaltyLogitsProcessor(1.3, 0.7, temperature=0.5, count_from=5)
    rest = fd.FusedPenaltyLogitsProcessor(1.3, temperature=0.5)
    ours = run_patched(model, **call, logits_processor=[rest], presence_penalty=0.7)
    torch.testing.assert_close(ours.scores, run(model, **call, logits_processor=[whole]).scores)
