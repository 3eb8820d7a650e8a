"""What a checkpoint's own `generation_config.json` does to a patched call."""

import copy
import json
import logging

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..models import VOCAB, assert_same_output, build, in_the_stock_loop, prompts, run, tiny, tokenizer

pytestmark = pytest.mark.every_transformers
SAMPLING = {"do_sample": True, "top_k": 0, "temperature": 3.0}


@pytest.fixture
def checkpoint(tmp_path):
    """Loads the tiny Llama with these keys in its file, and patches it."""

    def load(**keys):
        build("llama").save_pretrained(tmp_path)
        path = tmp_path / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys | {"_from_model_config": False}))
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(tiny("llama").device)
        return fd.patch(model, fast_forward=False)

    return load


@pytest.fixture
def ignored(caplog):
    """The keys that the log has named, in order."""
    warnings = lambda: (each for each in caplog.records if each.levelno == logging.WARNING)  # noqa: E731
    return lambda: [each.getMessage().split("`")[1] for each in warnings() if "ignores `" in each.getMessage()]


def assert_as_without_the_keys(model, **call):
    for seed in (0, 1):
        assert_same_output(run(model, seed, **prompts(1), **call), run(tiny("llama"), seed, **prompts(1), **call))


@pytest.mark.parametrize(
    "keys",
    [
        {"seed": 42},
        {"seed": -1},
        {"top_logprobs": 2},
        {"output_logprobs": True},
        {"progress_bar": True},
        {"return_cache": False},
    ],
    ids=str,
)
def test_keys_that_would_change_a_program_are_ignored_with_one_line(checkpoint, ignored, keys, capsys):
    model = checkpoint(**keys)
    capsys.readouterr()
    assert_as_without_the_keys(model, **SAMPLING, return_dict_in_generate="return_cache" in keys)
    assert ignored() == list(keys) and "%" not in capsys.readouterr().err


def test_they_work_in_a_call_and_in_a_config_that_is_passed_to_it(checkpoint, ignored):
    model, keys = checkpoint(seed=42, top_logprobs=2, **SAMPLING), {"seed": 42, "top_logprobs": 2}
    expected = run(tiny("llama"), 42, **prompts(), **SAMPLING)
    config = copy.deepcopy(model.generation_config)
    config.max_new_tokens = 6
    for output in (run(model, **prompts(), **keys), model.generate(**prompts(), generation_config=config)):
        assert output.sequences.tolist() == expected.tolist() and output.top_logprobs.shape == (2, 6, 2)
    assert not ignored()


def test_they_are_ignored_when_the_model_s_own_config_is_passed(checkpoint, ignored):
    model = checkpoint(seed=42, top_logprobs=2, max_new_tokens=6, **SAMPLING)
    torch.manual_seed(0)
    output = model.generate(**prompts(), generation_config=model.generation_config)
    assert output.tolist() == run(tiny("llama"), 0, **prompts(), **SAMPLING).tolist()
    assert ignored() == ["seed", "top_logprobs"]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_pipeline_does_not_pass_them_off_as_its_caller_s(checkpoint, ignored, is_wrapped):
    def texts(model, **more):
        pipeline = hf.pipeline("text-generation", model=model, tokenizer=tokenizer(), device=model.device)
        torch.manual_seed(0)
        return [pipeline("some text", max_new_tokens=6, **SAMPLING, **more) for _ in range(2)]

    model = checkpoint(seed=42, top_logprobs=2)
    if is_wrapped:
        generate = model.generate
        model.generate = lambda *args, **keywords: generate(*args, **keywords)
    first, second = texts(model)
    assert [first, second] == texts(tiny("llama")) and first != second and ignored() == ["seed", "top_logprobs"]
    first, second = texts(model, seed=42)
    assert first == second


@pytest.mark.parametrize(
    ("keys", "skipped"),
    [
        ({"top_n_sigma": -1}, ["top_n_sigma"]),
        ({"dry_multiplier": 0, "dry_sequence_breakers": ["\n", ":"]}, ["dry_sequence_breakers"]),
        ({"presence_penalty": "0.5", "xtc_probability": 50}, ["presence_penalty", "xtc_probability"]),
        ({"frequency_penalty": [0.1, 0.2, 0.3]}, ["frequency_penalty"]),
        ({"logit_bias": {str(VOCAB): 1.0}}, ["logit_bias"]),
        ({"logit_bias": [[7, 1.0]]}, ["logit_bias"]),
        ({"penalty_exempt_ids": [VOCAB]}, ["penalty_exempt_ids"]),
        ({"speculate": "ngram", "speculate_tokens": 3}, ["speculate", "speculate_tokens"]),
        ({"beam_scorer": "default"}, ["beam_scorer"]),
    ],
    ids=str,
)
def test_a_value_that_cannot_be_used_is_skipped_with_one_line(checkpoint, ignored, keys, skipped):
    assert_as_without_the_keys(model := checkpoint(**keys), **SAMPLING)
    assert ignored() == skipped and fd.explain(model, **SAMPLING).loop == "fused"
    with pytest.raises((TypeError, ValueError), match=skipped[0]):
        run(model, **prompts(1), **SAMPLING, **keys)


def test_penalties_and_samplers_keep_their_effect_beside_one_that_is_skipped(checkpoint, ignored):
    usable = {"presence_penalty": 2.0, "logit_bias": {"7": 9.0}, "dry_multiplier": 5.0, "xtc_probability": 0.5}
    actual = run(checkpoint(**usable, top_n_sigma=-1), **prompts(), **SAMPLING)
    expected = run(fd.patch(build("llama"), fast_forward=False), **prompts(), **SAMPLING, **usable)
    assert actual.tolist() == expected.tolist() != run(tiny("llama"), **prompts(), **SAMPLING).tolist()
    assert ignored() == ["top_n_sigma"]


def test_a_number_that_no_float_holds_is_skipped(checkpoint, ignored):
    assert_as_without_the_keys(checkpoint(frequency_penalty=10**400))
    assert ignored() == ["frequency_penalty"]


def test_a_mistake_in_the_call_is_still_named(checkpoint):
    with pytest.raises(ValueError, match="`frequency_penalty`"):
        run(checkpoint(presence_penalty=1.0, top_n_sigma=-1), **prompts(), frequency_penalty=float("nan"))


def test_speculate_is_unused_with_beams(checkpoint, ignored):
    assert_as_without_the_keys(checkpoint(speculate=True, speculate_tokens=3), num_beams=2)
    assert not ignored()


class Penalty(hf.RepetitionPenaltyLogitsProcessor):
    pass


@pytest.mark.parametrize(
    ("keys", "call"),
    [
        ({"speculate": True}, {"prompt_lookup_num_tokens": 2}),
        ({"diversity_rate": 0.5}, {"num_beams": 2, "do_sample": True}),
        ({"num_beam_groups": 0}, {"num_beams": 2}),
        ({"prompt_ignore_length": 2}, {"logits_processor": [Penalty(2.0)]}),
        ({"presence_penalty": 1.0}, {"custom_generate": lambda model, input_ids, **_: input_ids}),
    ],
    ids=lambda each: next(iter(each)),
)
def test_a_value_that_this_call_cannot_honour_is_skipped(checkpoint, ignored, keys, call):
    assert_as_without_the_keys(checkpoint(**keys), **call)
    assert ignored() == list(keys)


def test_a_value_that_stock_s_loop_cannot_honour_is_skipped(checkpoint, ignored):
    assert_as_without_the_keys(in_the_stock_loop(checkpoint(patience=2.0)), num_beams=2)
    assert ignored() == ["patience"]
