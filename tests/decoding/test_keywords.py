import copy
import re

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils._pytree import tree_map

import hf_fastdecode as fd

from ..helpers import INF, randint, random_state, slow_penalties, tensor
from ..models import VOCAB, Spy, assert_as_stock, assert_same_output, build, prompts, rows_of, run, run_patched, tiny
from .test_sample_loop import DETAILS, ENDS, Recorder

pytestmark = pytest.mark.every_transformers

MODES = [{}, {"do_sample": True, "temperature": 0.8, "top_k": 10}, {"num_beams": 3}]
EVEN = {"input_ids": randint(VOCAB, 3, 5, low=3)}  # no padding, so that a row gives the same logits alone


class SlowPenalties(hf.LogitsProcessor):
    def __init__(self, skipped, **settings):
        """`skipped` is, for each prompt, how many leading ids the counts leave out."""
        self.skipped, self.settings = skipped, settings

    def __call__(self, input_ids, scores):
        copies = len(scores) // len(self.skipped)
        return torch.stack(
            [
                slow_penalties(scores[row], input_ids[row], **self.settings, count_from=self.skipped[row // copies])
                for row in range(len(scores))
            ]
        )


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("penalize_prompt", [False, True])
def test_presence_and_frequency_match_a_slow_processor(backend, launches, mode, penalize_prompt):
    # A bias on the padding id shows whether padding is counted, and negative penalties bring tokens back often.
    ours = {
        "presence_penalty": 1.5,
        "frequency_penalty": -1.25,
        "penalize_prompt": penalize_prompt,
        "logit_bias": {0: 5},
    }
    slow = SlowPenalties([0, 2] if penalize_prompt else [5, 5], presence=1.5, frequency=-1.25)
    theirs = {"logits_processor": [slow], "sequence_bias": {(0,): 5.0}}
    assert_as_stock(tiny("llama"), ours, theirs, **prompts(), **mode, repetition_penalty=1.1, max_new_tokens=8)
    assert "write_scores" not in launches and "FusedPenaltyLogitsProcessor" in fd.last_run(tiny("llama")).fused


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("ignored", [3, 7])
def test_prompt_ignore_length(backend, mode, ignored):
    ours = {"repetition_penalty": 0.3, "prompt_ignore_length": ignored}
    theirs = {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(0.3, ignored)]}
    assert_as_stock(tiny("llama"), ours, theirs, **prompts(), **mode)


def test_logit_bias_adds_to_sequence_bias_before_the_repetition_penalty(backend):
    ours = {"logit_bias": {"7": 4, "8": -INF}, "sequence_bias": {(7,): 1.0, (7, 9): 8.0}}
    theirs = {"sequence_bias": {(7,): 5.0, (8,): -INF, (7, 9): 8.0}}
    assert_as_stock(tiny("llama"), ours, theirs, **prompts(), repetition_penalty=2.0, **DETAILS)


PENALTIES = {
    "repetition_penalty": [1.0, 1.7, 0.6],
    "presence_penalty": [0.5, 0.0, -1.0],
    "frequency_penalty": [0.0, -0.5, 2.0],
    "logit_bias": [{4: 3.0}, {}, {9: 2.0, 2: 6.0}],
    "min_new_tokens": [5, 0, 2],
}
SAMPLING = {"temperature": [0.6, 1.0, 2.0], "top_k": [0, 4, 30], "top_p": [0.9, 1.0, 0.7], "min_p": [0.0, 0.2, 0.05]}
BEAMS = {
    "length_penalty": [0.0, 1.0, 2.5],
    "early_stopping": [True, "never", False],
    "diversity_rate": [0.0, -1.0, 0.5],
}


@pytest.mark.every_triton
@pytest.mark.parametrize(
    ("shared", "mixed"),
    [
        ({}, PENALTIES),
        ({"do_sample": True, "num_return_sequences": 2}, {**PENALTIES, **SAMPLING, "seed": [5, 6, 5]}),
        ({"num_beams": 3, "num_return_sequences": 2}, {**PENALTIES, **BEAMS}),
        ({"num_beams": 2, "do_sample": True, "eos_token_id": 2}, {"temperature": [1.0, 2.0, 3.0], "seed": [5, 6, 5]}),
    ],
    ids=["greedy", "sampling", "beams", "beam sampling"],
)
def test_a_mixed_batch_equals_its_rows_one_at_a_time(backend, shared, mixed):
    shared = {"eos_token_id": ENDS, "pad_token_id": 1, "output_logprobs": True} | shared
    together = run_patched(tiny("llama"), **EVEN, **shared, **mixed)
    for row in range(3):
        own = {name: [values[row]] if name == "seed" else values[row] for name, values in mixed.items()}
        alone = run_patched(tiny("llama"), **rows_of(EVEN, row), **shared, **own)
        for name, fill in (("sequences", 1), ("logprobs", 0)):
            actual = together[name].unflatten(0, (3, -1))[row]
            padding = (0, actual.shape[1] - alone[name].shape[1])
            torch.testing.assert_close(
                actual, torch.nn.functional.pad(alone[name], padding, value=fill), atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("mode", [MODES[1], {"do_sample": True, "num_beams": 2, "top_k": 1, "top_p": 0.99}], ids=str)
def test_equal_values_per_prompt_are_stock_s_scalars(backend, mode):
    scalars = {"repetition_penalty": 0.5, "min_new_tokens": 2, "min_p": 0.01, "logits_processor": [Spy()]} | mode
    listed = {
        name: [value] * 2
        for name, value in scalars.items()
        if name not in ("do_sample", "num_beams", "logits_processor")
    }
    output = run_patched(tiny("llama"), **prompts(), **scalars | listed, **DETAILS)
    expected = run(tiny("llama"), **prompts(), **scalars, **DETAILS)
    torch.testing.assert_close(output.scores[0], expected.scores[0])
    assert_same_output(output.sequences, expected.sequences)


@pytest.mark.parametrize("extra", [{}, {"typical_p": 0.05}, DETAILS], ids=["fused", "typical", "scores"])
def test_temperature_zero_makes_a_row_greedy(backend, extra):
    inputs = {**EVEN, "min_new_tokens": 6, "repetition_penalty": 1.3}
    greedy, extra = run(tiny("llama"), **inputs), {**extra, "return_dict_in_generate": True}
    mixed = run_patched(tiny("llama"), **inputs, do_sample=True, temperature=[0, 5, 0], top_p=0.9, **extra).sequences
    assert (mixed == greedy).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
def test_one_seed_is_manual_seed_on_a_private_generator(backend, mode):
    expected = run(tiny("llama"), 123, **prompts(), do_sample=True, **mode)
    state = random_state()
    actual = fd.patch(tiny("llama")).generate(**prompts(), do_sample=True, max_new_tokens=6, seed=123, **mode)
    assert_same_output(actual, expected)
    assert torch.equal(random_state(), state)


def test_a_prompt_s_seed_does_not_depend_on_its_place_or_its_batch_mates(backend):
    model, state = fd.patch(tiny("llama")), random_state()
    settings = {"do_sample": True, "max_new_tokens": 5, "min_new_tokens": 5, "num_return_sequences": 2, "top_k": 0}
    first = model.generate(**rows_of(EVEN, 0, 1), **settings, seed=[7, 8], temperature=[3, 1])
    second = model.generate(**rows_of(EVEN, 2, 0, 0), **settings, seed=[1, 7, 9], temperature=[0, 3, 3])
    assert torch.equal(first[:2], second[2:4])
    assert len(second[2:].unique(dim=0)) == 4
    assert torch.equal(random_state(), state)


@pytest.mark.parametrize("extra", [{}, {"logits_processor": [Spy()]}], ids=["fused", "unfused"])
@pytest.mark.parametrize("kind", [True, "processed"])
@pytest.mark.parametrize(
    "mode", [*MODES, {"num_beams": 2, "do_sample": True, "temperature": 2.0, "eos_token_id": [2, 7]}], ids=str
)
def test_logprobs_are_stock_s_transition_scores(backend, mode, kind, extra):
    model, inputs = tiny("bart"), {**prompts(), "eos_token_id": ENDS, "repetition_penalty": 1.4, **extra} | mode
    output, stock = run_patched(model, **inputs, output_logprobs=kind), run(model, **inputs, **DETAILS)
    logits = stock.logits
    if extra and "num_beams" not in mode and kind is True:  # stock stores logits that a processor may then write into
        logits = model(**prompts(), decoder_input_ids=stock.sequences[:, :-1]).logits.unbind(1)
    source, normalise = (logits, True) if kind is True else (stock.scores, "num_beams" not in mode)
    expected = model.compute_transition_scores(
        stock.sequences, source, stock.get("beam_indices"), normalize_logits=normalise
    )
    ends = torch.isin(stock.sequences[:, 1:], tensor(inputs["eos_token_id"])).int()
    torch.testing.assert_close(output.logprobs, expected.where(ends.cumsum(1) - ends == 0, 0), atol=1e-4, rtol=0)
    assert isinstance(output, type(stock)) and output.scores is None and output.logits is None


def test_logprobs_are_zero_after_a_custom_stop_with_no_padding(backend):
    output = run_patched(
        tiny("llama"), **prompts(), eos_token_id=None, stopping_criteria=[Recorder()], output_logprobs=True
    )
    assert (output.logprobs != 0).sum(1).tolist() == [2, 4]


def test_an_output_with_logprobs_is_an_ordinary_output():
    output = run_patched(tiny("llama"), **prompts(), output_logprobs=True, use_cache=False)
    for rebuilt in (type(output)(**output), tree_map(lambda value: value, output)):
        assert_same_output(rebuilt, output)


def test_settings_work_in_a_config_and_leave_it_as_it_was(backend):
    model, settings = (
        build("llama"),
        {"presence_penalty": -2.0, "logit_bias": {"4": 1}, "seed": 3, "output_logprobs": True},
    )
    expected = run_patched(model, **prompts(), do_sample=True, temperature=2.0, **settings)
    config = hf.GenerationConfig(do_sample=True, temperature=2, max_new_tokens=6, **settings)
    before = config.to_dict()
    assert_same_output(fd.patch(model).generate(prompts()["input_ids"], config), expected)
    assert config.to_dict() == before
    vars(model.generation_config).update(settings)
    for_calls_only = {"seed": 3, "output_logprobs": True}
    assert_same_output(run_patched(model, **prompts(), do_sample=True, temperature=2.0, **for_calls_only), expected)


def test_a_seed_in_a_config_does_not_stop_a_greedy_call():
    model = build("llama")
    model.generation_config.seed = 3
    assert_as_stock(model, **prompts())


def test_values_work_as_people_type_them(backend):
    exact = {
        "temperature": 2.0,
        "top_k": 5,
        "repetition_penalty": 2.0,
        "presence_penalty": 1.0,
        "seed": [1, 2],
        "top_p": 0.5,
    }
    expected = run_patched(tiny("llama"), **prompts(), do_sample=True, **exact)
    for values in [
        (2, np.int64(5), 2, 1, (1, 2), np.float32(0.5)),
        (
            np.array([2, 2]),
            torch.tensor([5, 5]),
            np.float64(2),
            torch.tensor(1),
            torch.tensor([1, 2]),
            torch.tensor(0.5),
        ),
    ]:
        typed = dict(zip(exact, values, strict=True))
        assert_same_output(run_patched(tiny("llama"), **prompts(), do_sample=True, **typed), expected)


SAMPLE = {"do_sample": True}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {**SAMPLE, "temperature": [1.0]},
            "`temperature` has 1 values, but needs one for each prompt, and there are 2",
        ),
        ({**SAMPLE, "top_p": [0.5, float("nan")]}, "`top_p[1]` must be a number from 0 to 1"),
        ({**SAMPLE, "seed": [1, 2, 3]}, "`seed` has 3 values"),
        ({**SAMPLE, "seed": 1.5}, "`seed` must be a whole number"),
        ({**SAMPLE, "temperature": 0}, "`temperature` (=0.0) has to be a strictly positive float"),
        ({"presence_penalty": float("nan")}, "`presence_penalty` must be a finite number"),
        ({"logit_bias": {VOCAB: 1}}, f"`logit_bias` has id {VOCAB}"),
        ({"logit_bias": torch.zeros(3)}, f"`logit_bias` needs {VOCAB} columns"),
        ({"logit_bias": {"the": 1}}, "`logit_bias` has the key 'the'"),
        ({"penalize_prompt": "yes"}, "`penalize_prompt` must be True or False"),
        ({"output_logprobs": 5}, "`output_logprobs` must be"),
        ({"top_k": [1, 2]}, "`top_k` as given is for sampling"),
        ({"seed": 1}, "`seed` as given is for sampling"),
        ({"length_penalty": [1, 2]}, "`length_penalty` as given is for beam search"),
        ({"diversity_rate": 1}, "`diversity_rate` as given is for beam search"),
        ({"num_beams": 2, "early_stopping": [True, "soon"]}, "`early_stopping[1]` must be"),
        ({"num_beams": 3, "num_beam_groups": 2}, "`num_beam_groups` must divide `num_beams`"),
        ({**SAMPLE, "num_beams": 2, "num_beam_groups": 2}, "`num_beam_groups` cannot be honoured by beam sampling"),
        ({**SAMPLE, "beam_scorer": fd.FusedBeamScorer(2, diversity_rate=1)}, "`diversity_rate` cannot be honoured"),
        ({**SAMPLE, "num_beams": 2, "temperature": [0, 1]}, "`temperature` must be above 0"),
        ({"num_beams": 3, "beam_scorer": fd.FusedBeamScorer(2)}, "`num_beams` is 3, but `beam_scorer` has 2"),
        ({"diversity_rate": 1, "beam_scorer": fd.FusedBeamScorer(2)}, "`diversity_rate` would be overridden"),
        ({**SAMPLE, "beam_scorer": fd.FusedBeamScorer(1), "num_return_sequences": 2}, "`num_return_sequences` must be"),
        ({"diversity_penalty": 1.0, "beam_scorer": fd.FusedBeamScorer(2)}, "`diversity_penalty` would be overridden"),
        ({"beam_scorer": "best"}, "`beam_scorer` must be a FusedBeamScorer"),
        (
            {**SAMPLE, "top_k": [1, 2], "logits_processor": [fd.FastTopKLogitsWarper(3)]},
            "`top_k` has one value per prompt",
        ),
        ({"output_logprobs": True, "prompt_lookup_num_tokens": 2}, "`output_logprobs` as given needs the fused loop"),
        ({**SAMPLE, "seed": 1, "prompt_lookup_num_tokens": 2}, "`seed` as given needs the fused loop"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named_before_the_first_forward(settings, message):
    model, forwards = build("llama"), []
    model.register_forward_hook(lambda *_: forwards.append(1))
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        run(fd.patch(model), **prompts(), **settings)
    assert not forwards


def test_stock_s_unused_scalars_stay_unused():
    assert_as_stock(tiny("llama"), **prompts(), temperature=0.1, top_k=3, length_penalty=2.0)
    with pytest.warns(UserWarning, match="`diversity_penalty` are unused"):
        assert_as_stock(tiny("llama"), **prompts(), num_beams=2, diversity_penalty=1.0)


@pytest.mark.parametrize(
    "settings",
    [
        {"diversity_rate": 1.0},
        {"length_penalty": [1.0, 2.0], "num_beam_groups": 2, "diversity_penalty": [1.0, 2.0]},
        {"temperature": [0.5, 2.0], "top_k": [1, 2], "seed": [1, 2]},
    ],
    ids=range(3),
)
@pytest.mark.parametrize("where", ["model", "call"])
@pytest.mark.filterwarnings("error:.*unused")
def test_a_config_s_settings_for_another_kind_of_call_are_unused(settings, where):
    expected, model = run(tiny("llama"), **prompts()), build("llama")
    config = model.generation_config if where == "model" else copy.deepcopy(model.generation_config)
    vars(config).update(settings, num_beams=4)
    given = {"generation_config": config} if where == "call" else {}
    assert_same_output(run_patched(model, **prompts(), **given, num_beams=1), expected)
    assert vars(config).items() >= settings.items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"penalize_prompt": True, "repetition_penalty": 1.0}, "`penalize_prompt` is unused"),
        ({"prompt_ignore_length": 2, "presence_penalty": 0.0}, "`prompt_ignore_length` is unused"),
        ({"logit_bias": torch.zeros(VOCAB, dtype=torch.bool)}, "boolean `logit_bias` is no mask"),
        ({"logit_bias": [np.zeros(VOCAB, dtype=bool)] * 2}, "boolean `logit_bias` is no mask"),
    ],
    ids=range(4),
)
def test_a_setting_that_cannot_be_what_was_meant_warns(settings, message):
    with pytest.warns(UserWarning, match=message):
        assert_as_stock(tiny("llama"), **prompts(), ours=settings)


@pytest.mark.filterwarnings("error:.*unused")
def test_settings_that_have_a_penalty_to_act_on_do_not_warn():
    penalties = {"presence_penalty": 1.0, "logits_processor": [fd.FastRepetitionPenaltyLogitsProcessor(1.5)]}
    assert run_patched(tiny("llama"), **prompts(), **penalties, penalize_prompt=True, prompt_ignore_length=2).numel()


@pytest.mark.parametrize("mode", MODES, ids=range(3))
@pytest.mark.parametrize("form", ["mapping", "dense"])
def test_the_lowest_float_bans_a_token(backend, mode, form):
    banned, lowest = list(range(3, VOCAB, 2)), torch.finfo(torch.float32).min
    bias = dict.fromkeys(banned, lowest)
    if form == "dense":
        bias = torch.zeros(VOCAB).index_fill(0, torch.tensor(banned), lowest)
    assert_as_stock(tiny("llama"), **prompts(), **mode, ours={"logit_bias": bias}, theirs={"suppress_tokens": banned})


def test_a_setting_too_large_for_float32_says_so():
    with pytest.raises(ValueError, match=r"`presence_penalty`.*between 1e-30 and 1e\+30 in size"):
        run_patched(tiny("llama"), **prompts(), presence_penalty=1e35)
