"""MusicGen's own `generate` enters the sampling loop without passing through the ordinary one."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..helpers import DEVICE, random_state
from ..models import prompts, run

pytestmark = pytest.mark.every_transformers


@pytest.fixture(scope="module")
def model():
    text = hf.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    audio = hf.EncodecConfig(codebook_size=32, hidden_size=8, num_filters=2, num_lstm_layers=1, target_bandwidths=[1.0])
    sizes = {"vocab_size": 32, "hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"pad_token_id": 32, "bos_token_id": 32}
    decoder = hf.MusicgenDecoderConfig(**sizes, **special, num_codebooks=2)
    parts = {"text_encoder": text, "audio_encoder": audio, "decoder": decoder}
    torch.manual_seed(0)
    model = hf.MusicgenForConditionalGeneration(hf.MusicgenConfig(**{k: each.to_dict() for k, each in parts.items()}))
    for layer in model.audio_encoder.quantizer.layers:
        layer.codebook.embed.normal_()
    model.generation_config.update(**special, decoder_start_token_id=32, do_sample=True, guidance_scale=3.0)
    return model.eval().to(DEVICE)


def test_a_seed_gives_what_manual_seed_does(model):
    expected, other = (run(model, seed, **prompts()) for seed in (7, 8))
    torch.manual_seed(0)
    state = random_state()
    assert torch.equal(run(fd.patch(model), **prompts(), seed=7), expected) and not torch.equal(expected, other)
    assert fd.last_run(model).loop == "fused" and torch.equal(random_state(), state)


def test_other_keywords_act_and_bad_ones_are_named(model):
    expected = run(model, **prompts(), sequence_bias=[[[5], 3.0]])
    assert torch.equal(run(fd.patch(model), **prompts(), logit_bias={5: 3.0}), expected)
    assert not torch.equal(run(model, **prompts()), expected)
    with pytest.raises(ValueError, match="`output_logprobs` cannot be honoured"):
        run(model, **prompts(), output_logprobs=True)
