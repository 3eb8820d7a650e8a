"""Pretrained weights, in fp32. With no GPU the kernels run too, for fewer steps, because the interpreter is slow."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..forward.helpers import DETAILS, compare
from ..helpers import DEVICE, ON_GPU
from ..models import assert_as_stock

pytestmark = [pytest.mark.hub, pytest.mark.slow]

PYTHIA, GPT2, T5, WHISPER = (
    "EleutherAI/pythia-14m",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "openai/whisper-tiny",
)
TEXTS = ["translate English to German: The house by the river is wonderful.", "summarize: It was a dark night and"]
MODES = {
    "greedy": {"repetition_penalty": 1.2},
    "sampling": {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
    "nucleus": {"do_sample": True, "top_k": 0, "top_p": 0.95},
    "beams": {"num_beams": 3, "no_repeat_ngram_size": 3, "return_dict_in_generate": True},
}


@functools.cache
def load(name):
    auto = {T5: hf.AutoModelForSeq2SeqLM, WHISPER: hf.AutoModelForSpeechSeq2Seq}.get(name, hf.AutoModelForCausalLM)
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right" if name == T5 else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return auto.from_pretrained(name, dtype=torch.float32).to(DEVICE), tokenizer


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [GPT2, T5, PYTHIA])
def test_tokens_are_stock_s(backend, name, mode):
    model, tokenizer = load(name)
    steps = 3 if backend == "triton" and not ON_GPU else 64 if ON_GPU else 20
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    assert_as_stock(model, **inputs, **MODES[mode], max_new_tokens=steps)
    assert fd.last_run(model).backend == backend


@pytest.mark.gpu
def test_the_kernels_are_the_default_on_a_gpu_pythia():
    model, tokenizer = load(PYTHIA)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    assert_as_stock(model, **inputs, do_sample=True, num_return_sequences=16, max_new_tokens=100)
    assert (fd.last_run(model).loop, fd.last_run(model).backend) == ("fused", "triton")


@pytest.mark.every_transformers
def test_beam_groups_give_what_transformers_4_55_gave():
    """The expected values are from 4.55.4, the last release with diverse beam search built in."""
    model, tokenizer = load(T5)
    settings = {"num_beams": 4, "num_beam_groups": 4, "diversity_penalty": 2.0, "num_return_sequences": 4}
    inputs = tokenizer(TEXTS[0], return_tensors="pt").to(DEVICE)
    details = {"max_new_tokens": 30, "return_dict_in_generate": True, "output_scores": True}
    output = fd.patch(model).generate(**inputs, **settings, **details)
    assert [row[row > 1].tolist() for row in output.sequences] == [
        [644, 4598, 183, 9507, 7, 7, 229, 19250, 5],
        [644, 4598, 46, 74, 9507, 7, 7, 10621, 229, 19250, 5],
        [316, 3, 18327, 229, 3, 17044, 20654, 5],
        [37, 629, 19, 1627, 5],
    ]
    assert output.sequences_scores.tolist() == pytest.approx([-0.214196, -0.962602, -1.251339, -1.421376], abs=1e-4)


@pytest.mark.every_transformers
@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
def test_stop_strings(mode):
    model, tokenizer = load(GPT2)
    inputs = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt").to(DEVICE)
    output = assert_as_stock(
        model, **inputs, **mode, stop_strings=[" the", ","], tokenizer=tokenizer, max_new_tokens=30
    )
    assert output.shape[1] < 30


@pytest.mark.every_transformers
def test_the_text_generation_pipeline():
    model, tokenizer = load(GPT2)
    pipeline = hf.pipeline("text-generation", model=model, tokenizer=tokenizer, device=DEVICE)

    def complete(**settings):
        torch.manual_seed(0)
        return pipeline(TEXTS, batch_size=2, max_new_tokens=8, do_sample=True, **settings)

    plain, biased = complete(), complete(sequence_bias=[[[13], 6.0]])
    fd.patch(pipeline.model)
    assert complete() == plain != biased == complete(logit_bias={"13": 6})
    assert fd.last_run(model).loop == "fused"
    assert complete(seed=1) == complete(seed=1) != complete(seed=2)
    assert np.size(pipeline("Well", output_logprobs=True, max_new_tokens=3, min_new_tokens=3)[0]["logprobs"]) == 3
    made_with = hf.pipeline("text-generation", model=model, tokenizer=tokenizer, device=DEVICE, logit_bias={13: 99})
    assert made_with("Well", max_new_tokens=3)[0]["generated_text"] == "Well..."


@pytest.fixture(scope="module")
def sound():
    """Two seconds of a rising tone with a beat. Whisper hears something in it."""
    time = np.arange(32000, dtype=np.float32) / 16000
    return np.sin(2 * np.pi * 220 * time * (1 + time)) * np.sin(9 * time) ** 2


@pytest.mark.every_transformers
@pytest.mark.parametrize(
    ("settings", "timestamps"), [({"num_beams": 1}, False), ({"num_beams": 2}, True)], ids=["greedy", "beams"]
)
def test_the_speech_recognition_pipeline(sound, settings, timestamps):
    model, tokenizer = load(WHISPER)
    parts = {"tokenizer": tokenizer, "feature_extractor": hf.AutoFeatureExtractor.from_pretrained(WHISPER)}
    pipeline = hf.pipeline("automatic-speech-recognition", model=model, **parts, device=DEVICE)

    def transcribe():
        return pipeline(
            sound, return_timestamps=timestamps, generate_kwargs={"max_new_tokens": 8, "language": "en", **settings}
        )

    expected = transcribe()
    fd.patch(model, strict=True)
    assert transcribe() == expected and expected["text"]
    assert "SuppressTokensLogitsProcessor" in fd.last_run(model).fused
    assert fd.last_run(model).unfused == ()
    assert ("WhisperTimeStampLogitsProcessor" in fd.last_run(model).fused) == timestamps


@pytest.mark.every_transformers
def test_whisper_takes_scalar_keywords_and_refuses_what_it_would_lose(sound):
    model, _ = load(WHISPER)
    features = hf.AutoFeatureExtractor.from_pretrained(WHISPER)(sound, sampling_rate=16000, return_tensors="pt")
    inputs = {"input_features": features.input_features.to(DEVICE), "language": "en", "max_new_tokens": 4}
    expected = model.generate(**inputs, sequence_bias=[[[500], 99.0]])
    fd.patch(model)
    assert torch.equal(model.generate(**inputs, logit_bias={500: 99}), expected) and (expected == 500).all()
    assert not (model.generate(**inputs, logit_bias={500: 99}, presence_penalty=200)[0, 1:] == 500).any()
    assert torch.equal(*(model.generate(**inputs, temperature=1.5, seed=4) for _ in range(2)))
    model.generate(**inputs, num_beams=2, num_beam_groups=2, diversity_penalty=1.0)
    for name, value in {"output_logprobs": True, "presence_penalty": [1.0]}.items():
        with pytest.raises(ValueError, match=f"`{name}`.*Whisper"):
            model.generate(**inputs, **{name: value})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [GPT2, T5, PYTHIA])
def test_the_shared_cache_gives_stock_s_tokens(graphs, name, mode):
    model, tokenizer = load(name)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    plain = {"return_dict_in_generate": False} if name == PYTHIA else {"output_scores": mode == "beams"}
    compare(model, **inputs, **MODES[mode] | plain, max_new_tokens=70 if ON_GPU else 20)


@pytest.mark.parametrize("through", ["its own generate", "the ordinary one"])
def test_the_shared_cache_gives_whisper_s_beams(graphs, sound, through, monkeypatch):
    model, _ = load(WHISPER)
    features = hf.AutoFeatureExtractor.from_pretrained(WHISPER)(sound, sampling_rate=16000, return_tensors="pt")
    settings = {"language": "en", "return_timestamps": True}
    if through == "the ordinary one":  # which returns the scores and beam indices as they are
        monkeypatch.delattr(type(model).__mro__[1], "generate")
        settings = DETAILS
    compare(model, input_features=features.input_features.to(DEVICE), num_beams=3, max_new_tokens=8, **settings)
