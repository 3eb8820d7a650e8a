"""The parts of Whisper's timestamps that a patched model computes in its own way."""

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation.logits_process import WhisperNoSpeechDetection
from transformers.models.whisper import generation_whisper

import hf_fastdecode as fd
from hf_fastdecode import seams
from hf_fastdecode.generation.alignment import warp

from ..forward.helpers import fresh
from ..helpers import DEVICE, randint, randn

pytestmark = pytest.mark.every_transformers


@settings(max_examples=150)
@given(st.integers(1, 7), st.integers(0, 12), st.sampled_from(["plain", "ties", "nan"]), st.integers(0, 999))
def test_the_path_is_stock_s(tokens, frames, kind, seed):
    costs = np.random.default_rng(seed).normal(size=(tokens, frames))
    costs = {"plain": costs, "ties": costs.round(), "nan": np.where(costs > 1.5, np.nan, costs)}[kind]
    assert np.array_equal(warp(costs), generation_whisper._dynamic_time_warping(costs))


@pytest.mark.parametrize("is_patched", [False, True])
def test_only_a_patched_model_takes_the_quick_path(monkeypatch, is_patched):
    calls = []
    monkeypatch.setattr(seams, "warp", lambda costs: calls.append(None) or warp(costs))
    model = fresh("whisper", attn_implementation="eager")
    model.generation_config.alignment_heads = [[0, 0], [1, 1]]
    call = {"input_features": randn(2, 8, 20), "return_token_timestamps": True, "max_new_tokens": 5}
    expected = model.generate(**call)["token_timestamps"]
    fd.patch(model if is_patched else fresh("llama"))
    assert torch.equal(model.generate(**call)["token_timestamps"], expected)
    assert len(calls) == 2 * is_patched


@pytest.mark.parametrize("beams", [1, 2])
def test_no_speech_detection_looks_at_the_first_step_alone(backend, launches, beams):
    model, found = fresh("whisper"), []
    call = {"input_features": randn(2, 8, 20), "decoder_input_ids": randint(9, 2, 1), "max_new_tokens": 4}
    for options in ({"fast_forward": False}, None):
        detection = WhisperNoSpeechDetection(7, begin_index=1, scores_is_logprobs=beams > 1)
        processors = [detection, hf.SuppressTokensLogitsProcessor([7], DEVICE)]
        fd.patch(model, **options) if options else fd.unpatch(model)
        ids = hf.GenerationMixin.generate(
            model, **call, logits_processor=processors, num_beams=beams, repetition_penalty=1.2
        )
        found.append((ids, detection.no_speech_prob))
    torch.testing.assert_close(*found)
    assert "WhisperNoSpeechDetection" in fd.last_run(model).fused and not fd.last_run(model).unfused
    assert "write_scores" not in launches


def test_a_greedy_pass_leaves_the_samplers_for_a_later_one():
    model, call = fresh("whisper"), {"input_features": randn(2, 8, 20), "max_new_tokens": 5}
    expected = model.generate(**call)
    assert torch.equal(fd.patch(model).generate(**call, xtc_probability=1.0, xtc_threshold=0.0), expected)
