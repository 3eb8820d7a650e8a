"""The parts of Whisper's timestamps that a patched model computes in its own way."""

import types

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.whisper import generation_whisper

import hf_fastdecode as fd
from hf_fastdecode import patching
from hf_fastdecode.generation.alignment import warp
from hf_fastdecode.processors.timestamps import TimestampRules

from ..forward.helpers import fresh
from ..helpers import assert_same_bits, randint, randn


@settings(max_examples=150)
@given(st.integers(1, 8), st.integers(1, 4), st.sampled_from([None, 0, 3]), st.booleans(), st.integers(0, 999))
def test_the_rules_are_stock_s(length, begin, latest, weighs, seed):
    config = types.SimpleNamespace(no_timestamps_token_id=11, eos_token_id=8, max_initial_timestamp_index=latest)
    stock = hf.WhisperTimeStampLogitsProcessor(config, begin, weighs)
    ids, scores = randint(20, 16, length, seed=seed), randn(16, 20, scale=3, seed=seed)
    assert_same_bits(TimestampRules(stock)(ids, scores), stock(ids, scores))


@settings(max_examples=150)
@given(st.integers(1, 7), st.integers(0, 12), st.sampled_from(["plain", "ties", "nan"]), st.integers(0, 999))
def test_the_path_is_stock_s(tokens, frames, kind, seed):
    costs = np.random.default_rng(seed).normal(size=(tokens, frames))
    costs = {"plain": costs, "ties": costs.round(), "nan": np.where(costs > 1.5, np.nan, costs)}[kind]
    assert np.array_equal(warp(costs), generation_whisper._dynamic_time_warping(costs))


@pytest.mark.parametrize("is_patched", [False, True])
def test_only_a_patched_model_takes_the_quick_path(monkeypatch, is_patched):
    calls = []
    monkeypatch.setattr(patching, "warp", lambda costs: calls.append(None) or warp(costs))
    model = fresh("whisper", attn_implementation="eager")
    model.generation_config.alignment_heads = [[0, 0], [1, 1]]
    call = {"input_features": randn(2, 8, 20), "return_token_timestamps": True, "max_new_tokens": 5}
    expected = model.generate(**call)["token_timestamps"]
    fd.patch(model if is_patched else fresh("llama"))
    assert torch.equal(model.generate(**call)["token_timestamps"], expected)
    assert len(calls) == 2 * is_patched
