"""Older cards' launch shapes. On a GPU, `TRITON_OVERRIDE_ARCH` also has Triton write their code."""

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.ops.device_profile import CARDS, profile_of
from hf_fastdecode.runner import route

from ..helpers import DEVICE
from ..models import prompts
from .helpers import DETAILS, LLAMA_S_LAYER, MODES, compare, fresh, steps


@pytest.fixture
def as_card(monkeypatch):
    def as_card(name):
        monkeypatch.setenv("TRITON_OVERRIDE_ARCH", f"sm{CARDS[name].capability}")
        profile_of.cache_clear()

    yield as_card
    profile_of.cache_clear()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("card", ["T4", "RTX 3090"])
def test_the_tokens_are_stock_s(as_card, kernels, card, mode):
    as_card(card)
    compare(fresh("qwen3", 1), **prompts(), **MODES[mode], **steps(3), **DETAILS)
    assert profile_of(DEVICE).shared_bytes == CARDS[card].shared_bytes and not profile_of(DEVICE).overlaps


def test_a_t4_leaves_the_gemms_of_a_batch_to_cublas(as_card, step_of):
    as_card("T4")
    assert (
        step_of(fresh("llama", 1).half(), call=lambda model: fd.patch(model).generate(**prompts(1), **steps(2)))[0][:7]
        == LLAMA_S_LAYER
    )
    launched, _ = step_of(
        fresh("llama", 1).half(), call=lambda model: fd.patch(model).generate(**prompts(2), **steps(2))
    )
    assert launched == ["normalise", "attend", "normalise", "gate", "normalise"]


def test_on_a_t4_the_model_prefills_a_long_prompt(as_card, monkeypatch):
    as_card("T4")
    monkeypatch.setattr(route, "LONGEST_WITHOUT_TENSOR_CORES", 8)
    model = fresh("llama", 1)
    for length in (8, 9):
        compare(model, "", **prompts(1, length), **steps(2))
        used = fd.last_run(model)
        assert used.cuda_graph and any("on this card" in each for each in used.reasons) == (length > 8)


@pytest.mark.gpu
def test_the_profile_of_a_known_card_is_the_table_s(as_card):
    own = profile_of(torch.device("cuda", torch.cuda.current_device()))
    for each in CARDS.values():
        if each.capability == own.capability:
            assert (own.shared_bytes, own.threads) == (each.shared_bytes, each.threads)
    assert own.multiprocessors == torch.cuda.get_device_properties().multi_processor_count
