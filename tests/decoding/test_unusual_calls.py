"""Callbacks that edit the ids or change the dtype, NumPy's numbers, and very long lists of ids."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_fastdecode.ops.scoring.bias import BiasTable, Phrases
from hf_fastdecode.ops.stage import Phrase, Stage

from ..helpers import DEVICE, randint
from ..models import VOCAB, assert_as_stock, build, prompts, run_patched, tiny
from .test_sample_loop import DETAILS, ENDS

pytestmark = pytest.mark.every_transformers

MODES = pytest.mark.parametrize(
    "mode",
    [{}, {"do_sample": True}, {"num_beams": 3, "num_return_sequences": 3}],
    ids=["greedy", "sampling", "beams"],
)


def edit(input_ids):
    """Of the newest id on some steps, and once of the prompt."""
    if input_ids.shape[1] % 2:
        input_ids[:, -1] = 3 + (input_ids[:, -1] + input_ids[:, -2]) % 50
    if input_ids.shape[1] == 8:
        input_ids[:, 3] = 33


def editing_processor(input_ids, scores):
    edit(input_ids)
    return scores


def editing_criterion(input_ids, scores):
    edit(input_ids)
    return input_ids[:, -1] == 40


@MODES
@pytest.mark.parametrize(
    "editor", [{"logits_processor": [editing_processor]}, {"stopping_criteria": [editing_criterion]}], ids=range(2)
)
def test_an_edit_to_the_ids_stays(backend, mode, editor):
    settings = {"repetition_penalty": 3.0, "eos_token_id": [2, 7], "min_new_tokens": 2} | mode | editor
    output = assert_as_stock(tiny("llama"), ours=prompts(), theirs=prompts(), **settings, return_dict_in_generate=True)
    assert (output.sequences[:, 3] == 33).any()


@MODES
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_an_edit_reaches_a_model_without_a_cache_and_never_the_caller_s_tensor(mode, context):
    inputs = prompts(1)
    with context():
        settings = {"use_cache": False, "logits_processor": [editing_processor]} | mode
        assert_as_stock(tiny("llama"), ours=inputs, theirs=prompts(1), **settings)
    assert torch.equal(inputs["input_ids"], prompts(1)["input_ids"])


def test_a_streamer_gets_the_token_that_was_chosen_before_a_criterion_edits_it():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            pass

    ours, theirs = Streamer(), Streamer()
    sides = {"ours": {"streamer": ours}, "theirs": {"streamer": theirs}}
    assert_as_stock(tiny("llama"), **prompts(), **sides, stopping_criteria=[editing_criterion])
    assert ours == theirs


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": 2}, {"num_beams": 2, "do_sample": True}], ids=str)
def test_a_processor_returns_another_dtype(backend, mode, dtype):
    processors = [lambda input_ids, scores: scores.to(dtype)]
    warpers = {"temperature": 1.5, "top_k": 20} if "do_sample" in mode else {}
    settings = {"repetition_penalty": 1.2, "logits_processor": processors, "max_new_tokens": 4}
    assert_as_stock(tiny("llama"), **prompts(), **mode, **warpers, **settings, **DETAILS)


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": np.int64(2), "early_stopping": "never"}], ids=str)
def test_numpy_s_numbers(backend, mode):
    whole = {"max_new_tokens": 3, "num_return_sequences": 2, "pad_token_id": 1, "eos_token_id": 7}
    settings = {name: np.int64(value) for name, value in whole.items()} | {"length_penalty": np.float32(2)}
    assert_as_stock(tiny("llama"), **prompts(), **mode, **settings, **DETAILS)


@pytest.mark.parametrize("limit", [2.5, np.float32(3), torch.tensor(3)], ids=repr)
def test_a_limit_that_is_not_an_int(limit):
    assert assert_as_stock(tiny("llama"), **prompts(), min_new_tokens=2, max_new_tokens=limit).shape[1] == 8


class Largest(TorchDispatchMode):
    """The most elements of any tensor that an op has returned."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max([self.size, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


def test_phrases_take_memory_in_proportion_to_their_number():
    """Many share a last token, and one is far longer than the others."""
    rows, count = 4, 2000
    phrases = [(first, max(first - count // 2, 0)) for first in range(count)] + [tuple(range(500))]
    ids, stage = randint(count, rows, 600), Stage(bad_words=tuple(Phrase(each, -1.0, 0) for each in phrases))
    with Largest() as seen:
        table = BiasTable(None, Phrases(stage, count, DEVICE), rows, count)
        table.follow(ids)
    assert seen.size <= rows * count
    assert table.values.nonzero()[:, 1].tolist() == (ids[:, -1] - count // 2).clamp(min=0).tolist()


@MODES
def test_many_phrases_with_the_same_ends_are_stock_s(backend, mode):
    words = [[first, last] for first in range(3, VOCAB) for last in range(3, VOCAB) if (first + last) % 3 or last < 9]
    bias = [[[first, 60], 1.0] for first in range(1, VOCAB)] + [[[first, 33, 60], 2.0] for first in range(1, VOCAB)]
    assert_as_stock(tiny("llama"), **prompts(), **mode, bad_words_ids=words, sequence_bias=bias, max_new_tokens=4)


def test_end_ids_take_the_twins_memory_in_proportion_to_their_number(monkeypatch):
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    model, ends = build("llama", vocab_size=4000), [*ENDS, *range(1000, 2000)]
    call = {**prompts(), "num_beams": 2, "eos_token_id": ends, "max_new_tokens": 3}
    assert_as_stock(model, **call)
    monkeypatch.setattr("hf_fastdecode.generation.call.dispatch_modes", list)  # which would send it to stock's loop
    with Largest() as seen:
        run_patched(model, **call)
    assert seen.size <= model.lm_head.weight.numel()
