"""Batches that do not fit."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.cache.kv_cache import KVCache
from hf_fastdecode.cache.pages import PAGE, PagePool
from hf_fastdecode.engine import memory
from hf_fastdecode.engine.sampling import SamplingCall
from hf_fastdecode.engine.token_step import Tokens
from hf_fastdecode.runner.paged import PagedForward
from hf_fastdecode.runner.step_graph import StepGraph

from ..forward.helpers import assert_alike, assert_fast, compare, fresh, run_stock, small, steps
from ..helpers import DEVICE, randn, random_state
from ..models import VOCAB, run, tokenizer
from .helpers import ending_often, ragged, room_for

LENGTHS = [5, 40, 17, 3, 9, 33, 20, 6]
JOB = ragged(LENGTHS) | ending_often(3) | {"do_sample": True, "top_k": 0, "max_new_tokens": 50}


def queued(model):
    return any("queued for memory" in each and "90%" in each for each in fd.last_run(model).reasons)


@pytest.fixture
def largest(monkeypatch):
    """The sizes of the KV cache, in pages."""
    sizes, advance = [], KVCache.advance
    monkeypatch.setattr(
        KVCache, "advance", lambda kv, *args: sizes.append(kv.nbytes / kv.page_bytes) or advance(kv, *args)
    )
    return sizes


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_rows_queue_and_get_stock_s_seeded_tokens(name, largest):
    with room_for(8):
        compare(model := small(name), **JOB)
    assert queued(model) and max(largest) <= 8
    compare(model, **JOB)
    assert not queued(model) and largest[-1] > 8


@pytest.mark.slow
def test_the_kernels_serve_rows_at_different_steps(kernels):
    call = ragged([3, 5, 4]) | {"do_sample": True, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    call |= {"forced_eos_token_id": 7, "min_new_tokens": 1, "max_new_tokens": [2, 4, 3]}
    model = fd.patch(small("llama"))
    expected = run(model, **call)
    with room_for(5):
        assert torch.equal(run(model, **call), expected)
    assert queued(model)


def test_running_out_of_pages_in_mid_call_loses_no_token(largest):
    with room_for(9):
        compare(model := small("llama"), **ragged([4] * 4), **steps(4 * PAGE), do_sample=True)
    assert queued(model) and max(largest) <= 9
    assert fd.last_run(model).prefill_tokens > 4 * 4 + PAGE  # some rows were prefilled again, with their tokens


def test_the_allocator_s_own_refusal_makes_rows_queue_too(monkeypatch):
    def grow_a_little(pool, count):
        if pool.size + count > 9:
            raise torch.OutOfMemoryError
        grow(pool, count)

    grow = PagePool.grow
    monkeypatch.setattr(PagePool, "grow", grow_a_little)
    with room_for(10**6):
        compare(model := small("llama"), **JOB)
    assert queued(model)


@pytest.mark.parametrize("most", [200, 0])
def test_a_chunk_that_does_not_fit_is_halved_while_that_helps(most, monkeypatch):
    def compute_little(step, model):
        if step.shape.tokens > most:
            raise torch.OutOfMemoryError
        return compute(step, model)

    compare(model := small("llama"), **ragged([3, 4]), **steps(2))
    compute = StepGraph.compute
    monkeypatch.setattr(StepGraph, "compute", compute_little)
    with contextlib.nullcontext() if most else pytest.raises(torch.OutOfMemoryError):
        compare(model, **ragged([300, 190], shared=40), **steps(3))


def test_the_estimate_of_a_token_s_activations_covers_wide_attention(monkeypatch):
    sizes, model = [], fresh("llama", head_dim=256, num_attention_heads=16, num_key_value_heads=16)
    monkeypatch.setattr(PagedForward, "finish", lambda forward, fed: sizes.append(forward.sizes))
    run(fd.patch(model), **ragged([3]), **steps(1))
    assert sizes[0].token_bytes >= 4 * 16 * 256 * 4  # queries, keys, values and the result, in float32


ROWS = range(len(LENGTHS))
SETTINGS = {
    "seeds": {"seed": list(ROWS), "num_return_sequences": 2},
    "one seed": {"seed": 5},
    "temperatures": {"temperature": [row % 3 for row in ROWS], "top_k": [5 + row for row in ROWS]},
    "counts": {"frequency_penalty": [row / 4 for row in ROWS], "presence_penalty": 1.0},
    "counts with the prompt": {"frequency_penalty": 2.0, "penalize_prompt": True, "logit_bias": {0: 4.0}},
    "ignored prompts": {"repetition_penalty": 3.0, "prompt_ignore_length": [35 + row for row in ROWS]},
    "sparse biases": {"logit_bias": [{10 + row: 3.0} for row in ROWS], "sequence_bias": [[[10, 11], 5.0]]},
    "dense biases": {"logit_bias": randn(len(LENGTHS), VOCAB, scale=2).cpu()},
    "lengths": {"min_new_tokens": [3 * row for row in ROWS], "max_new_tokens": [40 - 2 * row for row in ROWS]},
    "forced ends": {"max_new_tokens": [9 - row for row in ROWS], "forced_eos_token_id": 2},
    "stop strings": {"stop_strings": ["a", "Bc", "7"], "tokenizer": tokenizer()},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_row_keeps_its_settings_wherever_it_runs(name):
    model, call = small("llama"), JOB | SETTINGS[name] | {"output_logprobs": "processed", "return_cache": False}
    expected = run(fd.patch(model, fast_forward=False), **call)
    with room_for(8):
        assert_alike(run(fd.patch(model), **call), expected)
    assert_fast(model)
    assert queued(model)


@pytest.mark.parametrize(
    "keywords", [ragged([5, 9 * PAGE]), ragged([5, 6]) | steps(9 * PAGE)], ids=["prompt", "output"]
)
def test_a_row_that_cannot_fit_raises_and_leaves_the_model_usable(keywords):
    model = fd.patch(small("llama"))
    with room_for(6), pytest.raises(torch.OutOfMemoryError, match="does not fit in memory even alone"):
        run(model, **keywords)
    compare(model, **JOB)


def test_the_budget_is_a_share_of_the_free_memory(monkeypatch):
    monkeypatch.setattr("hf_fastdecode.engine.scheduler.free_memory", lambda device: 2**20 * 0.56)
    compare(model := small("llama"), **JOB)
    assert "fit in 1 MiB" in fd.last_run(model).reasons[0]


def test_free_pages_are_not_counted_as_room_for_logits(monkeypatch):
    """A long row leaves many pages behind while another runs on, and short rows follow."""
    used, advance = [], KVCache.advance
    monkeypatch.setattr(
        KVCache, "advance", lambda kv, *args: used.append(kv.nbytes / kv.page_bytes + len(kv)) or advance(kv, *args)
    )
    model, inputs = fd.patch(small("llama")), ragged([12 * PAGE, *[2] * 9])
    with room_for(20, row_pages=1):
        run(model, **inputs, max_new_tokens=[2, 20, *[3] * 8], eos_token_id=None)
    assert queued(model) and max(used) <= 20


def test_late_rows_may_take_more_steps_in_all_than_the_model_has_positions():
    with room_for(5):
        compare(model := fresh("gpt2", n_positions=24), **ragged([4] * 6), **steps(20))
    assert queued(model)


PER_PROMPT = {
    "length_penalty": [row / 2 - 1 for row in ROWS],
    "early_stopping": [(True, False, "never")[row % 3] for row in ROWS],
    "repetition_penalty": [1 + row / 8 for row in ROWS],
    "max_new_tokens": [50 - row for row in ROWS],
}
DIVERSE = {"num_beam_groups": 2, "diversity_penalty": [row + 1 for row in ROWS], "min_new_tokens": PAGE + 3}


@pytest.mark.parametrize("settings", [PER_PROMPT, DIVERSE], ids=["per prompt", "restarted"])
def test_searches_run_in_batches(settings, largest):
    call = JOB | {"do_sample": False, "top_k": None, "num_beams": 2, "num_return_sequences": 2} | settings
    model, call = small("llama"), call | {"output_logprobs": True, "return_cache": False}
    expected = run(fd.patch(model, fast_forward=False), **call)
    with room_for(12):
        assert_alike(run(fd.patch(model), **call), expected)
    assert_fast(model)
    assert queued(model) and max(largest) <= 12
    assert settings is PER_PROMPT or fd.last_run(model).prefill_tokens > sum(LENGTHS)


def test_no_row_starts_late_where_a_callback_would_see_it():
    with room_for(1):
        compare(model := small("llama"), **JOB, stopping_criteria=[lambda ids, scores: ids[:, -1] == 9])
    assert not queued(model)


def test_a_row_that_cannot_be_sampled_is_named_by_its_place_in_the_call():
    bias = [{} for _ in ROWS]
    bias[6] = dict.fromkeys(range(VOCAB), -torch.inf)
    with room_for(8), pytest.raises(RuntimeError, match="row 6 at step 0"):
        run(fd.patch(small("llama")), **JOB, logit_bias=bias)


@pytest.mark.gpu
def test_a_process_with_a_cap_on_its_memory():
    model = fresh("llama", head_dim=256, num_attention_heads=16, num_key_value_heads=16, initializer_range=0.05)
    call = ragged([100] * 200) | ending_often(3) | {"do_sample": True, "max_new_tokens": 40}  # of 2 MiB a page
    expected = run(fd.patch(model), **call)
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_allocated(), torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    free = torch.cuda.memory_reserved() + 2**30 - before
    torch.cuda.reset_peak_memory_stats()
    try:
        actual = run(model, **call)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert queued(model) and torch.cuda.max_memory_allocated() - before <= 0.9 * free
    assert torch.equal(actual, expected)


def test_no_row_starts_late_where_stop_strings_pad_no_row():
    """With no end id, stock runs all rows until the last has met its string."""
    strings = {"stop_strings": list("abcdef"), "tokenizer": tokenizer(), "eos_token_id": None}
    with room_for(8):
        compare(model := small("llama"), **JOB | strings)
    assert not queued(model)


PLACES = {"its first tokens": (Tokens, "resized"), "its output": (SamplingCall, "result")}


@pytest.mark.parametrize("ours", [{}, {"speculate": True}], ids=str)
@pytest.mark.parametrize("place", PLACES)
def test_a_call_that_takes_the_prefix_cache_s_memory_draws_stock_s_tokens(monkeypatch, place, ours):
    model, call = fd.patch(fresh("llama")), ragged([270]) | steps(10) | {"do_sample": True}
    expected, state = run_stock(model, **call), random_state()
    for _ in range(3):
        run(model, **call, **ours)
    assert fd.last_run(model).cached_tokens
    own, errors = getattr(*PLACES[place]), [torch.OutOfMemoryError()]

    def allocate(*args):
        if errors:
            raise errors.pop()
        return own(*args)

    monkeypatch.setattr(*PLACES[place], allocate)
    assert torch.equal(run(model, **call, **ours), expected) and torch.equal(random_state(), state)
    assert not errors
    assert_fast(model)


def test_noise_is_not_given_back_once_another_call_has_sampled():
    def draw():
        with memory.using(DEVICE):
            memory.begin_drawing()
            torch.rand(1, device=DEVICE)

    with memory.using(DEVICE):
        rewind = memory.begin_drawing()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(draw).result()
        state = random_state()
        rewind()
    assert torch.equal(random_state(), state)
