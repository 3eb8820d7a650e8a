import copy
import pickle

import pytest
import torch

import hf_fastdecode as fd

from ..helpers import INF, assert_filtered_as_stock, assert_same_bits, kept, randn, tensor
from ..models import assert_same_output, prompts, run, tiny

S = [[2.0, -2.0, 1.0, 0.0]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"frequency_penalty": 0.5, "presence_penalty": 0.25}, [0.75, -2.75, 1, 0]),
        ({"frequency_penalty": 0.5, "presence_penalty": 0.25, "count_from": 1}, [1.25, -2.75, 1, 0]),
        ({"repetition_penalty": 2, "prompt_ignore_length": 2}, [2, -4, 1, 0]),
        ({"min_length": 4, "eos_token_id": [2, 3]}, [2, -2, -INF, -INF]),
        ({"min_length": 3, "eos_token_id": 2}, S[0]),
        (
            {
                "logit_bias": {3: 2},
                "temperature": 2,
                "repetition_penalty": 2,
                "presence_penalty": 0.25,
                "frequency_penalty": 0.5,
            },
            [-0.125, -2.375, 0.5, 1],
        ),
    ],
)
def test_known_penalties(backend, settings, expected):
    assert fd.FusedPenaltyLogitsProcessor(**settings)(tensor([[0, 0, 1]]), tensor(S)).tolist() == [expected]


def test_half_precision_saturates(backend):
    scores = fd.FusedPenaltyLogitsProcessor(temperature=0.5)(None, tensor([[60000, -60000]], torch.float16))
    assert scores.dtype == torch.float16 and scores.tolist() == [[65504, -65504]]


def test_the_warper_is_stock_s_four(backend):
    scores, settings = randn(3, 700, scale=2), {"temperature": 0.8, "top_k": 90, "top_p": 0.9, "min_p": 0.02}
    assert_filtered_as_stock(fd.FusedSamplingLogitsWarper(**settings)(None, scores), scores, backend, **settings)


def test_settings_per_row(backend):
    assert kept(fd.FusedSamplingLogitsWarper(top_k=[1, 2])(None, tensor([[1.0, 3, 2, 0]] * 2))) == [{1}, {1, 2}]
    with pytest.raises(ValueError, match="`top_k` has 2 values"):
        fd.FusedSamplingLogitsWarper(top_k=[1, 2])(None, randn(4, 4))


def test_scores_with_positions(backend):
    scores = tensor([S * 2])
    assert fd.FusedPenaltyLogitsProcessor(2)(tensor([[0]]), scores).tolist() == [[S[0], [1, -2, 1, 0]]]
    assert kept(fd.FusedSamplingLogitsWarper(top_k=1)(None, scores)[0]) == [{0}, {0}]


def test_an_assignment_is_checked_and_takes_effect(backend):
    warper = fd.FusedSamplingLogitsWarper(top_k=1)
    warper.top_k = 2
    with pytest.raises(ValueError, match="`top_k` must be"):
        warper.top_k = -1
    assert warper.top_k == 2
    for each in (warper, copy.deepcopy(warper), pickle.loads(pickle.dumps(warper))):
        assert kept(each(None, tensor(S))) == [{0, 2}]


def test_a_result_is_never_the_input_or_an_earlier_result(backend):
    scores, processor = tensor(S), fd.FusedPenaltyLogitsProcessor()
    results = [processor(None, scores), processor(None, scores), scores]
    assert len({each.data_ptr() for each in results}) == 3
    assert_same_bits(results[0], scores)


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"do_sample": True, "num_beams": 2}], ids=str)
@pytest.mark.parametrize("kind", ["fast", "fused"])
def test_generate_kwargs_on_an_unpatched_model(backend, monkeypatch, kind, mode):
    model, keep = tiny("llama"), mode.get("num_beams", 1)
    expected = run(model, **prompts(1), **mode, repetition_penalty=1.4, temperature=1.7, top_k=60, top_p=0.95)
    processors = [
        fd.FusedPenaltyLogitsProcessor(1.4, prompt_ignore_length=0),
        fd.FusedSamplingLogitsWarper(1.7, 60, 0.95, min_tokens_to_keep=keep),
    ]
    if kind == "fast":
        processors = [
            fd.FastRepetitionPenaltyLogitsProcessor(1.4),
            fd.FastTemperatureLogitsWarper(1.7),
            fd.FastTopKLogitsWarper(60),
            fd.FastTopPLogitsWarper(0.95, min_tokens_to_keep=keep),
        ]
    for name, value in {"repetition_penalty": 3.0, "temperature": 0.1, "top_p": 0.1}.items():
        monkeypatch.setattr(model.generation_config, name, value)
    assert_same_output(run(model, **prompts(1), **mode, **fd.generate_kwargs(*processors)), expected)


def test_generate_kwargs_switches_off_only_what_is_replaced():
    keywords = fd.generate_kwargs(fd.FusedPenaltyLogitsProcessor(presence_penalty=1, temperature=2))
    assert keywords.keys() == {"logits_processor", "temperature"}
    with pytest.raises(TypeError, match="each as its own argument"):
        fd.generate_kwargs([fd.FastTopKLogitsWarper(1)])
