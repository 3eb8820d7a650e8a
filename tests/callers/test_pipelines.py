import numpy as np
import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..forward.helpers import assert_fast, fresh
from ..helpers import DEVICE
from ..models import tokenizer


def compare(pipeline, *inputs, **settings):
    torch.manual_seed(0)
    expected = pipeline(*inputs, **settings)
    fd.patch(pipeline.model, require_graph=True)
    torch.manual_seed(0)
    assert pipeline(*inputs, **settings) == expected
    assert_fast(pipeline.model)


@pytest.mark.every_transformers
@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        ("the cat", {}),
        (["the cat", "a dog sat on"], {"batch_size": 2, "num_beams": 2, "do_sample": False}),
        ([{"role": "user", "content": "why"}], {"num_return_sequences": 2}),
        ("the cat", {"stop_strings": ["e", "ab"], "tokenizer": tokenizer()}),
    ],
    ids=["defaults", "batch", "chat", "stop strings"],
)
def test_text_generation(inputs, settings):
    pipeline = hf.pipeline("text-generation", fresh("llama"), tokenizer=tokenizer(), device=DEVICE)
    compare(pipeline, inputs, min_new_tokens=3, max_new_tokens=8, **settings)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("seconds", "settings"),
    [
        pytest.param(2, {}, marks=pytest.mark.every_transformers),
        pytest.param(2, {"return_timestamps": True}, marks=pytest.mark.slow),
        pytest.param(2, {"return_timestamps": "word"}, marks=pytest.mark.slow),
        pytest.param(35, {"return_timestamps": True}, marks=pytest.mark.slow),
        pytest.param(9, {"chunk_length_s": 5}, marks=pytest.mark.slow),
    ],
    ids=["defaults", "timestamps", "word timestamps", "long form", "chunks"],
)
def test_speech_recognition(seconds, settings):
    pipeline = hf.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device=DEVICE, dtype=torch.float32)
    time = np.arange(16000 * seconds, dtype=np.float32) / 16000
    sounds = [np.sin(1400 * time * (1 + time)), np.sin(900 * time)]
    compare(pipeline, sounds, batch_size=2, generate_kwargs={"max_new_tokens": 6, "language": "en"}, **settings)
