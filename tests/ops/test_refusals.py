import re

import numpy as np
import pytest
import torch

from hf_fastdecode import ops

from ..helpers import DEVICE, assert_same_bits, randint, randn, tensor

NAN = float("nan")


def penalties(**settings):
    return ops.apply_penalties(randn(2, 8), **{"history": randint(8, 2, 3)} | settings)


def sample(**settings):
    return ops.sample(randn(2, 8), **settings)


def filter_logits(**settings):
    return ops.filter_logits(randn(2, 8), **settings)


def beam_step(**settings):
    return ops.beam_step(randn(2, 8), **{"offsets": [0, 2], "num_beams": 2} | settings)


@pytest.mark.parametrize(
    ("op", "settings", "message"),
    [
        (penalties, {"repetition_penalty": 0}, "`repetition_penalty` must be a finite number above 0, but is 0"),
        (penalties, {"presence_penalty": NAN}, "`presence_penalty` must be a finite number"),
        (penalties, {"frequency_penalty": [0.1, NAN]}, "`frequency_penalty[1]` must be a finite number"),
        (penalties, {"temperature": [1, 1, 1]}, "`temperature` has 3 values, but needs one for each row"),
        (penalties, {"temperature": "hot"}, "`temperature` must be"),
        (penalties, {"count_from": -1}, "`count_from` must be a whole number, 0 or above"),
        (penalties, {"min_length": 3}, "needs `eos_token_id`"),
        (penalties, {"min_length": 3, "eos_token_id": 8}, "`eos_token_id` has id 8"),
        (penalties, {"logit_bias": {8: 1}}, "`logit_bias` has id 8, but the vocabulary's ids are 0 to 7"),
        (penalties, {"logit_bias": {"-1": 1}}, "`logit_bias` has the key '-1'"),
        (penalties, {"logit_bias": {1: 1, "1": 2}}, "`logit_bias` has id 1 twice"),
        (penalties, {"logit_bias": {1: float("inf")}}, "`logit_bias[1]` must be a finite number or -inf"),
        (penalties, {"logit_bias": torch.zeros(7)}, "`logit_bias` needs 8 columns"),
        (penalties, {"logit_bias": torch.full((8,), NAN)}, "Every value of `logit_bias`"),
        (penalties, {"logit_bias": [{}]}, "`logit_bias` has 1 values"),
        (penalties, {"history": None, "presence_penalty": 1}, "`presence_penalty` needs a `history`"),
        (penalties, {"history": torch.zeros(2, 3)}, "`history` must hold integers"),
        (penalties, {"history": [[1]] * 3}, "`history` has 3 rows"),
        (penalties, {"slots": [0, 2]}, "`slots` must be from 0 to 1"),
        (penalties, {"skip": [0, 1]}, "`skip` must be one True or False per row"),
        (penalties, {"vocab_size": 9}, "`vocab_size` must be a whole number from 1 to 8"),
        (penalties, {"out": torch.zeros(2, 7)}, "`out` must be (2, 8)"),
        (filter_logits, {"top_k": -1}, "`top_k` must be a whole number, 0 or above"),
        (filter_logits, {"top_k": 2.5}, "`top_k` must be a whole number"),
        (filter_logits, {"top_p": 1.5}, "`top_p` must be a number from 0 to 1"),
        (filter_logits, {"min_p": True}, "`min_p` must be a number from 0 to 1"),
        (filter_logits, {"temperature": 0}, "`temperature` must be a finite number above 0"),
        (filter_logits, {"min_tokens_to_keep": 0}, "`min_tokens_to_keep` must be a whole number, 1 or above"),
        (filter_logits, {"filter_value": NAN}, "`filter_value` must be"),
        (sample, {"temperature": -1}, "`temperature` must be a finite number, 0 or above"),
        (sample, {"seed": 1}, "needs `step` or `lengths`"),
        (sample, {"seed": 2**64, "step": 0}, "`seed` must be a whole number from"),
        (sample, {"seed": [1], "step": 0}, "`seed` has 1 values"),
        (sample, {"step": 1}, "`step` needs `seed`"),
        (sample, {"seed": 1, "step": 0, "generator": torch.Generator()}, "`generator` or `seed`, not both"),
        (sample, {"end_ids": 1}, "`end_ids` needs `finished`"),
        (sample, {"lengths": torch.zeros(2)}, "`lengths` must be a contiguous torch.int32 or torch.int64 tensor"),
        (sample, {"logprobs": "cooked"}, "`logprobs` must be"),
        (beam_step, {"offsets": [0, 3]}, "`offsets` must start at 0"),
        (beam_step, {"num_beams": 0}, "`num_beams` must be a whole number, 1 or above"),
        (beam_step, {"from_probabilities": True}, "`previous_scores` is needed"),
        (beam_step, {"end_ids": 1}, "pass both or neither"),
        (beam_step, {"candidate_ids": [[1]]}, "`candidate_ids` must be (2, 8)"),
    ],
)
def test_a_bad_setting_is_named_before_any_kernel_starts(monkeypatch, launches, op, settings, message):
    pytest.importorskip("triton")
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "triton")
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        op(**settings)
    assert not launches


@pytest.mark.parametrize("logits", [torch.zeros(8), torch.zeros(2, 0), torch.zeros(2, 8, dtype=torch.int64), [[1.0]]])
def test_bad_logits_are_named(logits):
    with pytest.raises((ValueError, TypeError), match="`logits` must"):
        ops.sample(logits)


def test_counts_refuse_what_they_cannot_do_and_stay_as_they_were():
    counts = ops.TokenCounts(2, 8, DEVICE)
    for call, message in [
        (lambda: counts.update([1, 2], slots=[1, 1]), "twice"),
        (lambda: counts.update([1]), "`tokens` has 1 values"),
        (lambda: counts.reorder([0, 2]), "`parents` must be from 0 to 1"),
        (lambda: ops.apply_penalties(randn(2, 9), counts), "pass `vocab_size`"),
        (lambda: ops.apply_penalties(randn(2, 8), counts, count_from=1), "`count_from` needs ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not counts.lengths.any() and not counts.to_dense().any()


def test_values_work_as_people_type_them(backend):
    expected = filter_logits(temperature=2.0, top_k=3, top_p=0.5)
    for temperature, top_k, top_p in [
        (2, np.int64(3), np.float32(0.5)),
        ((2, 2), np.array([3, 3]), torch.tensor([0.5, 0.5])),
        (torch.tensor(2), 3.0, tensor([0.5, 0.5], torch.float16)),
    ]:
        assert_same_bits(filter_logits(temperature=temperature, top_k=top_k, top_p=top_p), expected)


def test_an_unknown_or_unusable_backend_is_refused(monkeypatch):
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "cuda")
    with pytest.raises(ValueError, match="HF_FASTDECODE_BACKEND must be triton or torch"):
        sample()
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        ops.sample(torch.zeros(1, 4))
