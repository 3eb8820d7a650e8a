"""Prompts with images or sound, and prompts that are given as embeddings."""

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.hf import loops

from .. import architectures
from ..helpers import randn
from ..models import prompts
from .helpers import DETAILS, MODES, compare, steps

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
