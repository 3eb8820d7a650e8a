"""Prompts with images or sound, and prompts that are given as embeddings."""

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.hf import loops
from hf_fastdecode.runner import prefill

from .. import architectures
from ..engine.helpers import ending_often, ragged, room_for, shortest_prefix
from ..engine.threads import together
from ..helpers import randn
from ..models import prompts
from .helpers import DETAILS, MODES, assert_alike, compare, run_stock, small, steps

pytestmark = pytest.mark.every_transformers


@pytest.mark.parametrize("mode", ["samples", "beams"])
@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl", "smolvlm", "qwen2_audio"])
def test_each_prompt_is_prefilled_once(model_type, mode):
    model, kind, inputs = architectures.build(model_type)
    compare(model, **inputs, **steps(4), **MODES[mode], **DETAILS)
    assert kind != "text" and fd.last_run(model).prefill_tokens == inputs["attention_mask"].sum()


def test_other_images_and_plain_text_take_the_same_graphs(captures):
    model, _, inputs = architectures.build("qwen2_5_vl")
    text = prompts() | {"mm_token_type_ids": prompts()["input_ids"] * 0}
    for call in (inputs, text, inputs | {"pixel_values": -inputs["pixel_values"]}, text):
        compare(model, **call, **steps(4), **DETAILS)
    assert len(captures) == 3 and fd.last_run(model).prefill_tokens == 8  # plain text is prefilled with no padding


def test_a_video():
    model, _, inputs = architectures.build("qwen2_5_vl")
    is_image = inputs["input_ids"] == model.config.image_token_id
    video = {
        "input_ids": inputs["input_ids"].masked_fill(is_image, model.config.video_token_id),
        "attention_mask": inputs["attention_mask"],
        "mm_token_type_ids": 2 * is_image.long(),
        "pixel_values_videos": inputs["pixel_values"],
        "video_grid_thw": inputs["image_grid_thw"],
        "second_per_grid_ts": torch.ones(2),
    }
    compare(model, **video, **steps(4), num_beams=2, **DETAILS)


@pytest.mark.parametrize("mode", ["samples", "beams"])
def test_two_images_in_one_prompt_and_none_in_the_other(mode):
    """Older releases deal them out wrongly among the rows, and the results stay theirs."""
    model, _, inputs = architectures.build("llava")
    ids = inputs["input_ids"].repeat(1, 2)
    ids[1][ids[1] == model.config.image_token_id] = 5
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": randn(2, 3, 16, 16)}
    is_eager = mode == "beams" and not hasattr(model, "_expand_multimodal_outputs")
    compare(model, "the same images" if is_eager else None, **call, **steps(4), **MODES[mode], **DETAILS)
    assert not loops.overrides(model, loops.REPEAT)


def embedded(model, lengths, shared=0, seed=0):
    inputs = ragged(lengths, shared, seed)
    return {"inputs_embeds": model.get_input_embeddings()(inputs.pop("input_ids")).detach() * 1.5} | inputs


def model_of(name):
    return architectures.build(name)[0] if "_" in name else small(name)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "qwen3_5_text"])
def test_embeddings_are_prefilled_in_chunks_without_padding(monkeypatch, name, mode):
    monkeypatch.setattr(prefill, "MOST_TOKENS", 45)
    compare(model := model_of(name), **embedded(model, [70, 5, 40], 35), **MODES[mode], **steps(4), **DETAILS)
    assert fd.last_run(model).prefill_tokens == 115 - 32 * (name != "qwen3_5_text")


def test_the_kernels_take_embeddings(kernels):
    compare(model := small("llama", 1), **embedded(model, [9, 5]), **steps(2), **DETAILS)


def test_embeddings_resume_after_a_preemption():
    call = embedded(model := small("llama"), [30, 31, 20, 32]) | ending_often(1) | steps(40) | {"do_sample": True}
    with room_for(8):
        compare(model, **call)
    assert fd.last_run(model).prefill_tokens > 113


def test_embeddings_that_differ_in_one_bit_share_nothing_from_there_on():
    call = embedded(model := small("llama"), [100, 100], 100)
    call["inputs_embeds"].view(torch.int32)[1, 70, 3] ^= 1
    compare(model, **call, **steps(2))
    assert fd.last_run(model).prefill_tokens == 200 - 64


def test_text_and_images_share_steps():
    model, _, inputs = architectures.build("qwen2_5_vl")
    text = prompts() | {"mm_token_type_ids": prompts()["input_ids"] * 0}
    calls = [each | steps(6) | DETAILS for each in (inputs, text, inputs | {"pixel_values": -inputs["pixel_values"]})]
    for call, (value, used) in zip(calls, together(fd.patch(model), *calls), strict=True):
        assert_alike(value, run_stock(model, **call))
        assert used.most_calls == 3


@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl", "smolvlm"])
def test_another_image_behind_the_same_placeholders_misses_the_prefix_cache(model_type):
    model, _, inputs = architectures.build(model_type)
    inputs |= {
        name: torch.nn.functional.pad(each, (0, 40), value={"input_ids": 9, "attention_mask": 1}.get(name, 0))
        for name, each in inputs.items()
        if each.shape == inputs["input_ids"].shape
    }
    counts = []
    with shortest_prefix(32):
        for sign in (1, 1, 1, -1):
            compare(model, **inputs | {"pixel_values": sign * inputs["pixel_values"]}, **steps(2), **DETAILS)
            counts.append(fd.last_run(model).cached_tokens)
    assert counts == [0, 0, inputs["attention_mask"].sum(), 0]


def thrice(inputs):
    inputs = {name: torch.cat([each] * 3) for name, each in inputs.items()}
    inputs["input_ids"][:, -1] = torch.arange(3, 9)
    return inputs


def tower_of(model):
    return next(each for name, each in model.base_model.named_children() if name.startswith("vis"))


@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl", "smolvlm"])
def test_the_encoder_takes_each_distinct_image_once(model_type, monkeypatch):
    model, _, inputs = architectures.build(model_type)
    taken, own, images = [], type(tower_of(model)).forward, len(inputs["pixel_values"])

    def counting(tower, *args, **given):
        taken.append(len((*args, given.get("pixel_values"))[0]))
        return own(tower, *args, **given)

    monkeypatch.setattr(type(tower_of(model)), "forward", counting)
    compare(model, **thrice(inputs), **steps(2), **DETAILS)
    assert taken == [images, 3 * images]  # ours, and then stock's


def test_a_hook_on_the_encoder_gets_every_copy_of_an_image():
    def blank_the_first(module, args):
        return (args[0].index_fill(0, torch.zeros(1, dtype=torch.int64, device=args[0].device), 0), *args[1:])

    model, _, inputs = architectures.build("llava")
    tower_of(model).register_forward_pre_hook(blank_the_first)
    compare(model, **thrice(inputs), **steps(2), **DETAILS)


def test_repeated_images_with_their_sizes_in_a_list():
    model, _, inputs = architectures.build("llava_next")
    inputs = thrice(inputs)
    compare(model, **inputs | {"image_sizes": inputs["image_sizes"].tolist()}, **steps(2), **DETAILS)


def test_images_that_attend_both_ways_keep_the_model_s_own_prefill():
    model, _, inputs = architectures.build("gemma3")
    compare(model, "", **inputs, **steps(3), **DETAILS)
    assert fd.last_run(model).cuda_graph and "not causal" in str(fd.last_run(model))
