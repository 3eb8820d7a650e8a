"""Models that generate music and speech. Each has a `generate` of its own, which stays as it is."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.model.guards import Guards

from ..forward.helpers import assert_alike, assert_fast
from ..helpers import DEVICE, randint, randn, random_state
from ..models import prompts, run

pytestmark = pytest.mark.every_transformers
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


def assert_stock_s(model, **call):
    expected, state = run(model, **call), random_state()
    actual = run(fd.patch(model), **call)
    assert torch.equal(random_state(), state)
    if isinstance(expected, torch.Tensor):
        assert torch.equal(actual, expected)
    else:
        assert_alike(dict(actual), dict(expected))
    return fd.last_run(model)


@pytest.fixture(scope="module")
def model():
    text = hf.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    audio = hf.EncodecConfig(codebook_size=32, hidden_size=8, num_filters=2, num_lstm_layers=1, target_bandwidths=[1.0])
    sizes = {"vocab_size": 32, "hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"pad_token_id": 32, "bos_token_id": 32}
    sizes |= {"hidden_size": 32, "initializer_factor": 0.3}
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


@pytest.mark.parametrize("call", [{}, {"guidance_scale": 1.0}, {"do_sample": False}], ids=["guided", "plain", "greedy"])
def test_musicgen_is_replayed(model, call, captures):
    used = assert_stock_s(model, **prompts(), **call, max_new_tokens=40)
    assert_fast(model)
    assert not used.unfused and not used.python_modules and len(captures) == 1
    run(model, **prompts(2, 9), **call)
    assert len(captures) == 1


@pytest.fixture(scope="module")
def csm():
    codes = {"num_codebooks": 12, "vocab_size": 32}
    depth = hf.CsmDepthDecoderConfig(**TINY, **codes, backbone_hidden_size=32, max_position_embeddings=13)
    codec = hf.MimiConfig(
        **TINY, num_filters=2, upsample_groups=32, num_quantizers=12, codebook_size=32, codebook_dim=8
    )
    special = {"pad_token_id": 0, "bos_token_id": 1, "audio_token_id": 2, "audio_eos_token_id": 0}
    parts = {"depth_decoder_config": depth.to_dict(), "codec_config": codec.to_dict()}
    config = hf.CsmConfig(**TINY, **codes, **special, **parts, text_vocab_size=64, codebook_pad_token_id=31)
    torch.manual_seed(0)
    return hf.CsmForConditionalGeneration(config).eval().to(DEVICE)


@pytest.mark.parametrize("samples", [False, True])
def test_csm_s_own_loop_and_its_inner_calls_are_replayed(csm, samples, captures):
    call = prompts() | {"do_sample": samples, "depth_decoder_do_sample": samples, "max_new_tokens": 5}
    used = assert_stock_s(csm, **call, return_dict_in_generate=True, output_hidden_states=True, output_logits=True)
    assert (used.loop, used.cuda_graph, used.shared_cache) == ("stock", True, True) and "eagerly" not in str(used)
    assert "stock loop ran on a replayed forward" in str(used)
    assert fd.last_run(csm.depth_decoder).cuda_graph and len(captures) <= 3


def test_csm_s_inner_calls_look_the_model_over_once_but_follow_a_change(csm, monkeypatch):
    looks, look, attention = [], Guards.__init__, csm.depth_decoder.model.layers[0].self_attn
    monkeypatch.setattr(
        Guards, "__init__", lambda self, model, *args, **kw: looks.append(model) or look(self, model, *args, **kw)
    )
    for _ in range(2):
        looks.clear()
        run(fd.patch(csm), **prompts(), do_sample=False, depth_decoder_do_sample=False)
    assert looks.count(csm.depth_decoder) == 1

    def change(ids, scores):
        monkeypatch.setattr(attention, "scaling", -9.0 if ids.ndim == 3 and ids.shape[1] % 3 == 1 else 0.25)
        return scores

    fd.unpatch(csm)
    assert_stock_s(csm, **prompts(), logits_processor=[change])


def test_require_graph_accepts_csm_and_strict_does_not(csm):
    run(fd.patch(csm, require_graph=True), **prompts())
    with pytest.raises(RuntimeError, match="has a loop of its own"):
        run(fd.patch(csm, strict=True), **prompts())


@pytest.mark.parametrize("guidance", [None, 3.0])
def test_dia_is_replayed(guidance):
    special = {"eos_token_id": 28, "pad_token_id": 29, "bos_token_id": 30}
    across = {"cross_num_attention_heads": 2, "cross_num_key_value_heads": 2, "cross_head_dim": 16}
    decoder = hf.DiaDecoderConfig(**TINY, **special, **across, cross_hidden_size=32, vocab_size=32, num_channels=3)
    config = hf.DiaConfig(encoder_config=hf.DiaEncoderConfig(**TINY), decoder_config=decoder, delay_pattern=[0, 1, 2])
    model = hf.DiaForConditionalGeneration(config).eval().to(DEVICE)
    assert_stock_s(model, **prompts(), do_sample=True, guidance_scale=guidance, top_k=20, max_new_tokens=12)
    assert_fast(model)


def test_bark_s_attention_runs_as_python():
    sizes = {"hidden_size": 32, "num_layers": 2, "num_heads": 2, "input_vocab_size": 64, "output_vocab_size": 64}
    model = hf.BarkCausalModel(hf.BarkSemanticConfig(**sizes, vocab_size=64, initializer_range=0.3)).eval().to(DEVICE)
    used = assert_stock_s(model, **prompts(), do_sample=True)
    assert used.cuda_graph and used.python_modules == ("layers.0.attn", "layers.1.attn")


def test_the_qwen_omni_talker_runs_eagerly():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    special = {f"tts_codec_{name}_token_id": 3 for name in ("start", "end", "pad", "mask")}
    config = hf.Qwen2_5OmniTalkerConfig(**TINY, **special, vocab_size=64, embedding_size=32, rope_parameters=rope)
    model, ids = hf.Qwen2_5OmniTalkerForConditionalGeneration(config).eval().to(DEVICE), randint(64, 1, 5, low=3)
    call = {"input_ids": ids, "input_text_ids": ids, "attention_mask": torch.ones_like(ids), "do_sample": True}
    used = assert_stock_s(model, **call, thinker_reply_part=randn(1, 3, 32))
    assert used.loop == "fused" and "ran eagerly" in used.reasons[0]
