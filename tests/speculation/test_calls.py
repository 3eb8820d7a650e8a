"""Each feature of a call, with drafts of which some are wrong."""

import copy

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.engine.sampling_group import SamplingGroup

from .. import architectures
from ..decoding.test_sample_loop import CHECKPOINT, ENDS
from ..engine.helpers import ragged, room_for
from ..forward.helpers import (
    CACHE,
    assert_alike,
    fresh,
    inputs_for,
    plant,
    run_stock,
    small,
    steps,
    with_lora,
)
from ..helpers import DEVICE, INF, random_state
from ..models import VOCAB, prompts, run, tokenizer
from .helpers import assert_speculated, knowing, nearly, speculate

pytestmark = pytest.mark.every_transformers

THREE = {"speculate_tokens": 3}
SAMPLE = {"do_sample": True, "top_k": 20}
SETTINGS = {
    "greedy": steps(7),
    "a checkpoint's processors": {"do_sample": True, "top_k": 20, **CHECKPOINT, "max_new_tokens": 7},
}


@pytest.mark.every_triton
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_tokens_are_stock_s(backend, launches, name, settings):
    assert speculate(small(name, 1), THREE, **prompts(), **SETTINGS[settings]).accepted
    assert "write_scores" not in launches


@pytest.mark.every_triton
@pytest.mark.parametrize("source", ["n-grams", "a model"])
def test_the_drafters_themselves(backend, launches, source):
    model, call = fd.patch(small("llama", 1)), prompts(1) | steps(8) | SAMPLE | {"repetition_penalty": 0.05}
    expected, state = run_stock(model, **call), random_state()
    assert_alike(run(model, **call, **THREE, speculate=source == "n-grams" or copy.deepcopy(model)), expected)
    assert torch.equal(random_state(), state) and assert_speculated(model).accepted
    assert ("look_up" in launches) == (backend == "triton" and source == "n-grams")


def test_processors_in_several_passes(backend):
    later = [hf.TemperatureLogitsWarper(2.0), hf.RepetitionPenaltyLogitsProcessor(1.5)]
    model, call = fd.patch(small("llama", 1)), prompts() | SAMPLE | {"logits_processor": later, "output_logprobs": True}
    expected = run(model, **call, frequency_penalty=0.5)
    with knowing(expected.sequences, 4):
        assert_alike(run(model, **call, frequency_penalty=0.5, speculate=True, **THREE), expected)
    assert assert_speculated(model).accepted and "several passes" in str(fd.last_run(model))


@pytest.mark.parametrize("seed", [None, 5, [5, 6, 7]], ids=str)
@pytest.mark.parametrize("draft", [False, True], ids=["n-grams", "a model"])
def test_settings_for_each_prompt(seed, draft):
    """Stock has none of these, so plain decoding stands in for it."""
    model = fd.patch(small("llama"))
    call = ragged([9, 3, 40]) | {"do_sample": True, "num_return_sequences": 2, "seed": seed, "eos_token_id": [2, 3]}
    call |= {"temperature": [0.0, 1.0, 2.0], "top_p": [1.0, 0.9, 0.8], "min_new_tokens": [9, 0, 4]}
    call |= {"presence_penalty": [0.0, 2.0, -1.0], "frequency_penalty": 0.3, "penalize_prompt": True}
    call |= {"logit_bias": [{5: 3.0}, None, {6: -INF}], "max_new_tokens": [30, 11, 45], "forced_eos_token_id": 2}
    call |= {"output_logprobs": "processed", "return_cache": False}
    expected, state = run(model, **call), random_state()
    with knowing(expected.sequences, 5):
        assert_alike(run(model, **call, speculate=nearly("llama") if draft else True), expected)
    assert torch.equal(random_state(), state) and assert_speculated(model).accepted


@pytest.mark.parametrize("name", ["gemma2", "phi3", "marian", "t5", "whisper"])
def test_families(name):
    model, settings = small(name), {} if name == "whisper" else {"return_dict_in_generate": True}
    call = inputs_for(model, 3) | SAMPLE | settings | {"max_new_tokens": 20}
    if name == "whisper":  # whose output leaves the prompt out
        expected = run_stock(model, **call)
        assert_alike(run(fd.patch(model), **call, speculate=nearly(name)), expected)
        assert assert_speculated(model).accepted
    else:
        assert speculate(model, **call, eos_token_id=[2, 3]).accepted


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_moe", "deepseek_v3", "m2m_100", "moonshine"])
def test_images_experts_latents_and_positions_that_follow_the_length(model_type):
    model, _, inputs = architectures.build(model_type)
    assert speculate(model, THREE, **inputs, **SAMPLE, max_new_tokens=14, eos_token_id=[2, 3]).accepted


def test_a_draft_model_is_shown_the_images():
    model, _, inputs = architectures.build("llava")
    used = speculate(model, THREE | {"speculate": copy.deepcopy(model)}, **inputs, **SAMPLE, **steps(9))
    assert used.accepted == used.drafted == 2 * 6


def test_adapters_on_the_model_and_on_its_drafter():
    model = with_lora(fresh("llama"))
    used = speculate(model, THREE | {"speculate": model}, **prompts(), **SAMPLE, **steps(9))
    assert used.accepted == used.drafted == 2 * 6


def test_right_drafts_save_steps_and_are_counted():
    used = speculate(small("llama"), {"speculate_tokens": 7, "wrong_every": None}, **prompts(), **steps(33))
    assert (used.drafted, used.accepted, used.decode_tokens) == (2 * 28, 2 * 28, 2 * 32)
    assert "drafts:       56 of 56 accepted" in str(used)


def test_each_row_moves_at_its_own_pace():
    model, call = fd.patch(small("bart")), prompts() | steps(17) | SAMPLE
    expected = run_stock(model, **call)
    with knowing(torch.stack([expected[0], expected[1] + 1])):
        assert_alike(run(model, **call, speculate=True, **THREE), expected)
    assert assert_speculated(model).accepted == 12


def test_the_encoder_s_text_is_a_source_of_drafts():
    """The model is made to copy it."""
    model, text = fd.patch(small("bart")), list(range(10, 30))
    copying = [[[text[0]], 50.0], *([[each, each + 1], 100.0] for each in text[:-1])]
    output = run(
        model, input_ids=torch.tensor([text], device=DEVICE), **steps(20), sequence_bias=copying, speculate=True
    )
    assert output[0, 1:].tolist() == text and assert_speculated(model).accepted >= 14


def test_drafts_never_pass_the_model_s_last_position():
    model = fresh("gpt2", n_positions=16)
    assert speculate(model, {"speculate": model, "speculate_tokens": 15}, **prompts(), **steps(12)).accepted


@pytest.mark.parametrize("end", [2, None], ids=["with an end id", "with none"])
@pytest.mark.parametrize("rows", [1, 4])
def test_stop_strings(rows, end):
    strings = {"stop_strings": ["a", "b", "c", "d", "eZ", "7"], "tokenizer": tokenizer(), "eos_token_id": end}
    details = {"return_dict_in_generate": rows == 1 or end is not None}
    for seed in range(3):
        call = prompts(rows) | SAMPLE | strings | details | {"max_new_tokens": 60}
        speculate(small("mistral"), {"speculate_tokens": 7, "wrong_every": 6}, seed, **call)


def test_a_streamer_gets_each_token_once_and_none_past_the_end(monkeypatch):
    seen = []
    plant(monkeypatch, hf.TextStreamer, "put", lambda self, ids: seen.append(ids.tolist()))
    plant(monkeypatch, hf.TextStreamer, "end", lambda self: seen.append("end"))
    model, call = small("llama"), prompts(1) | steps(30) | {"no_repeat_ngram_size": 1, "suppress_tokens": [0, 1, 3]}
    thirteenth = tokenizer().decode(run_stock(model, **call)[0, 5 + 12])
    call |= {"stop_strings": [thirteenth], "tokenizer": tokenizer(), "streamer": hf.TextStreamer(tokenizer())}
    assert speculate(model, {"speculate_tokens": 7, "wrong_every": None}, **call).accepted == 10
    assert seen[:15] == seen[15:] and seen[14] == "end"


def test_a_passed_cache_continues():
    model = fd.patch(small("mistral"))
    first = run_stock(model, **prompts(), **steps(4), return_dict_in_generate=True)
    mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 4), value=1)
    call = {"input_ids": first.sequences, "attention_mask": mask, "max_new_tokens": 20, "eos_token_id": ENDS[:3]}
    ours, theirs = copy.deepcopy(first[CACHE]), first[CACHE]
    expected = run_stock(model, **call, **SAMPLE, past_key_values=theirs)
    with knowing(expected, 5):
        assert_alike(run(model, **call, **SAMPLE, past_key_values=ours, speculate=True), expected)
    assert assert_speculated(model).accepted
    assert_alike(ours, theirs)


@pytest.mark.parametrize("draft", [False, True], ids=["n-grams", "a model"])
def test_a_batch_that_is_larger_than_memory(draft):
    model = small("llama")
    with room_for(12):
        call = ragged([30, 33, 2, 64, 9, 31]) | SAMPLE | {"max_new_tokens": 70, "min_new_tokens": 30}
        used = speculate(model, {"speculate": nearly("llama")} if draft else None, **call)
    assert any("Rows were queued" in each for each in used.reasons) and used.accepted
    assert any("stopped drafting" in each for each in used.reasons) == draft


def test_a_row_that_cannot_be_sampled_is_named_with_its_step():
    model = fd.patch(small("llama"))
    expected = run_stock(model, **prompts(), **SAMPLE, **steps(6))
    dead_end = [[[*expected[1, 5:8].tolist(), token], -INF] for token in range(1, VOCAB)]
    with knowing(expected), pytest.raises(RuntimeError, match="Cannot sample row 1 at step 3"):
        run(model, **prompts(), **SAMPLE, **steps(6), suppress_tokens=[0], sequence_bias=dead_end, speculate=True)


def test_numbers_that_another_thread_drew_meanwhile_are_not_drawn_again(monkeypatch):
    model, drawn, draw = fd.patch(small("llama")), [], SamplingGroup.draw

    def interleaved(*args):
        report = draw(*args)
        drawn.append(torch.rand(4, device=DEVICE).tolist())
        return report

    monkeypatch.setattr(SamplingGroup, "draw", interleaved)
    run(model, **prompts(), **SAMPLE, speculate=True, speculate_tokens=7)
    later = torch.rand(20000, device=DEVICE).tolist()
    assert_speculated(model)
    assert not any(set(each) <= set(later) for each in drawn)


def test_a_second_call_captures_nothing_and_repeats(captures):
    model, call = fd.patch(fresh("llama")), prompts(3) | SAMPLE | {"max_new_tokens": 40, "speculate": nearly("llama")}
    first, used, count = run(model, **call), assert_speculated(model), len(captures)
    assert torch.equal(run(model, **call), first) and len(captures) == count
    assert fd.last_run(model).drafted == used.drafted > used.accepted > 0


def test_a_model_that_takes_all_rows_to_be_of_one_length_is_found_out(monkeypatch):
    """Its positions would come out as another row's."""
    table = hf.models.bart.modeling_bart.BartLearnedPositionalEmbedding
    own = table.forward

    def forward(self, ids, length=0, position_ids=None):
        return own(self, ids, length, position_ids).expand(len(ids), -1, -1).flip(0)

    plant(monkeypatch, table, "forward", forward)
    model = fd.patch(fresh("bart"))
    assert_alike(run(model, **prompts(), speculate=True), run_stock(model, **prompts()))
    assert "`speculate` drafted nothing, because a step on the shared cache" in str(fd.last_run(model))


def test_the_progress_bar(capsys):
    speculate(small("llama"), {"progress_bar": True}, **prompts(), **steps(9))
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(("ours", "theirs"), [(VOCAB, VOCAB + 32), (VOCAB + 32, VOCAB)])
def test_a_draft_model_whose_vocabulary_is_padded_to_another_size(backend, ours, theirs):
    """They agree on the ids that both have, and the call draws no others."""
    models = {size: fresh("llama", 1, vocab_size=size) for size in (VOCAB, VOCAB + 32)}
    models[VOCAB].load_state_dict({key: each[:VOCAB] for key, each in models[VOCAB + 32].state_dict().items()})
    call = prompts() | steps(9) | {"do_sample": True, "suppress_tokens": list(range(VOCAB, ours)) or None}
    used = speculate(models[ours], {"speculate": models[theirs], "speculate_tokens": 3}, **call)
    assert used.accepted == used.drafted > 0
    call["input_ids"][0, 0] = ours - 1
    speculate(models[ours], {"speculate": models[theirs]}, **call)


@pytest.mark.parametrize("keyword", ["speculate", "assistant_model"])
def test_a_whisper_decoder_drafts_behind_the_model_s_encoder(tmp_path, keyword):
    """It is the model's own decoder, so every draft is right."""
    model, encoded = fresh("whisper"), []
    model.save_pretrained(tmp_path)
    draft, call = hf.WhisperForCausalLM.from_pretrained(tmp_path).to(DEVICE), inputs_for(model) | steps(12)
    expected = run(model, **call)
    model.get_encoder().conv1.register_forward_hook(lambda *args: encoded.append(None))
    assert_alike(run(fd.patch(model), **call, **{keyword: draft}), expected)
    used = assert_speculated(model)
    assert used.accepted == used.drafted > 0 and used.drafter == "WhisperForCausalLM" and len(encoded) == 1
