import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import hf_fastdecode as fd

from ..helpers import ON_GPU, tensor
from ..models import VOCAB, Markov, Spy, assert_as_stock, build, prompts, run, run_patched, tiny
from .test_sample_loop import CHECKPOINT, DETAILS, ENDS, RARER

pytestmark = pytest.mark.every_transformers

FOUR_TOKENS = [[0, 0.15, 0.25, 0.6], [0.02, 0.9, 0.03, 0.05], [0.04, 0.1, 0.06, 0.8], [0.25] * 4]
GRID = [
    {"num_beams": 2},
    {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": ENDS, "length_penalty": 2.0},
    {"num_beams": 3, "eos_token_id": ENDS, "early_stopping": True, "repetition_penalty": 1.5, "pad_token_id": 1},
    {"num_beams": 3, "eos_token_id": ENDS, "early_stopping": "never", "length_penalty": -0.5, "min_new_tokens": 2},
    {"num_beams": 3, "eos_token_id": None, "use_cache": False},
    {"num_beams": 3, "num_return_sequences": 2, **CHECKPOINT, "forced_eos_token_id": 2},
    {"num_beams": 3, "num_return_sequences": 2, **RARER},
]


@pytest.mark.every_triton
@pytest.mark.parametrize("settings", GRID, ids=range(len(GRID)))
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_beams_are_stock_s(backend, launches, name, settings):
    assert_as_stock(tiny(name), **prompts(), **settings, return_dict_in_generate=True)
    report = fd.last_run(tiny(name))
    assert report.backend == backend and not report.unfused
    assert "write_scores" not in launches


@pytest.mark.parametrize("settings", [GRID[1], GRID[2], GRID[5]], ids=range(3))
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_scores_and_transition_scores_are_stock_s(backend, name, settings):
    model, inputs = tiny(name), {**prompts(), **settings, **DETAILS}
    transitions = [
        model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
        for output in (assert_as_stock(model, **inputs), run(model, **inputs))
    ]
    torch.testing.assert_close(*transitions)


@given(
    num_beams=st.integers(2, 4),
    eos_token_id=st.lists(st.integers(2, VOCAB - 1), min_size=1, max_size=14, unique=True),
    length_penalty=st.floats(-1, 3),
    early_stopping=st.sampled_from([True, False, "never"]),
)
def test_any_beam_settings(backend, **settings):
    inputs = {**prompts(1), "num_return_sequences": settings["num_beams"], "max_new_tokens": 5}
    assert_as_stock(tiny("llama"), **inputs, **settings, return_dict_in_generate=True, output_logits=True)


@pytest.mark.parametrize("num_beams", [33, 64, 70])
def test_wide_searches(backend, num_beams):
    """With more beams than tokens some start out dead, and the order of those is unspecified."""
    model, inputs = tiny("llama"), {**prompts(1), "max_new_tokens": 4 if ON_GPU else 3, "repetition_penalty": 1.3}
    inputs |= {"num_beams": num_beams, "num_return_sequences": num_beams, "return_dict_in_generate": True}
    assert_as_stock(model, **inputs)


@pytest.mark.every_triton
@pytest.mark.parametrize(
    "settings", [{"top_k": 0}, {"top_k": 20, "top_p": 0.95, "temperature": 2.0, "eos_token_id": [2, 7]}], ids=str
)
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_beam_sampling(backend, name, settings):
    assert_as_stock(tiny(name), **prompts(), num_beams=3, do_sample=True, num_return_sequences=2, **settings, **DETAILS)


@pytest.mark.parametrize(
    ("length_penalty", "expected"),
    [
        (0.0, [([3], -0.5108)] * 3),
        (1.0, [([3], -0.5108), ([3], -0.5108), ([1] * 8, -0.3293)]),
        (2.0, [([2, 3], -0.4024), ([1] * 8, -0.0412), ([1] * 8, -0.0412)]),
    ],
)
def test_known_searches(backend, length_penalty, expected):
    inputs = {"inputs": tensor([[0]]), "attention_mask": tensor([[1]]), "logits_processor": [Markov(FOUR_TOKENS)]}
    inputs |= {"num_beams": 2, "eos_token_id": 3, "max_new_tokens": 8, "length_penalty": length_penalty, **DETAILS}
    for early_stopping, (tokens, score) in zip([True, False, "never"], expected, strict=True):
        output = run_patched(tiny("llama"), **inputs, early_stopping=early_stopping)
        assert output.sequences.tolist() == [[0, *tokens]]
        assert output.sequences_scores.item() == pytest.approx(score, abs=1e-4)


def test_the_six_likeliest_tokens_are_all_ends(backend):
    model, inputs = tiny("llama"), prompts(1)
    ends = model(**inputs).logits[0, -1].topk(6).indices.tolist()
    assert_as_stock(
        model, **inputs, num_beams=3, num_return_sequences=3, eos_token_id=ends, length_penalty=3.0, **DETAILS
    )


def test_unknown_processors_and_criteria_see_what_they_see_in_stock(backend):
    class StopAtOdd(hf.StoppingCriteria):
        def __init__(self):
            self.seen = []

        def __call__(self, input_ids, scores):
            self.seen.append(input_ids)
            return input_ids[:, -1] % 5 == 1

    ours, theirs = ({"logits_processor": [Spy()], "stopping_criteria": [StopAtOdd()]} for _ in range(2))
    assert_as_stock(
        tiny("llama"), ours, theirs, **prompts(), num_beams=3, num_return_sequences=3, repetition_penalty=1.2
    )
    for name in ours:
        torch.testing.assert_close(ours[name][0].seen, theirs[name][0].seen)


def test_a_constraint_that_leaves_fewer_tokens_than_beams(backend):
    def allowed(item, ids):
        return [4 + item, 9] if len(ids) < 7 else [2]

    assert_as_stock(tiny("llama"), **prompts(), num_beams=3, num_return_sequences=3, prefix_allowed_tokens_fn=allowed)


def test_the_trail_outgrows_its_first_buffer(backend, monkeypatch):
    monkeypatch.setattr("hf_fastdecode.beams.state._FIRST_CAPACITY", 2)
    assert_as_stock(tiny("llama"), **prompts(), num_beams=2, max_new_tokens=7, return_dict_in_generate=True)
    assert (
        run_patched(
            tiny("llama"), **prompts(), num_beams=2, max_new_tokens=10**12, eos_token_id=ENDS, early_stopping=True
        ).shape[1]
        < 40
    )


@pytest.mark.parametrize(
    ("settings", "scans"),
    [
        ({}, 1),
        ({"no_repeat_ngram_size": 1, "suppress_tokens": [*range(0, 9000, 2)], "forced_eos_token_id": 8999}, 1),
        ({"repetition_penalty": 1.5}, 2),
    ],
    ids=["plain", "bans", "penalty"],
)
def test_beams_over_many_tiles_need_a_second_scan_only_for_penalties(kernels, launches, settings, scans):
    model = build("llama", vocab_size=9000)
    assert_as_stock(model, **prompts(1), **settings, num_beams=3, max_new_tokens=3, return_dict_in_generate=True)
    assert launches.count("scan") == scans * launches.count("select_candidates") > 0


def test_a_search_too_wide_to_write_its_ids_in_the_kernel(kernels, monkeypatch):
    monkeypatch.setattr("hf_fastdecode.ops.beams.launcher._MOST_SCRATCH", 0)
    assert_as_stock(tiny("llama"), **prompts(), num_beams=2, use_cache=False, return_dict_in_generate=True)
