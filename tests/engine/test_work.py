"""What goes through the model, and what does not."""

import contextlib
import gc
import queue

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode import registry
from hf_fastdecode.cache.pages import PAGE
from hf_fastdecode.engine.scheduler import PERIOD
from hf_fastdecode.runner import model_runner, prefill
from hf_fastdecode.runner.model_runner import ModelRunner
from hf_fastdecode.runner.step_graph import StepGraph

from ..forward.helpers import CACHE, assert_alike, assert_fast, compare, fresh, plant, run_stock, small, steps
from ..models import PAD, Spy, in_the_stock_loop, prompts, run, tokenizer
from .helpers import audited, ending_often, ragged

LENGTHS = [5, 40, 17, 3, 9, 70]
ROLLOUT = ragged(LENGTHS) | ending_often(5) | {"do_sample": True, "top_k": 0, "max_new_tokens": 60}
ROLLOUT |= {"suppress_tokens": [PAD]}


def drawn(sequences):
    return int((sequences[:, max(LENGTHS) :] != PAD).sum())


def test_no_padding_is_prefilled():
    compare(model := small("llama"), **ragged(LENGTHS), **steps(3))
    assert (fd.last_run(model).prefill_tokens, fd.last_run(model).decode_tokens) == (sum(LENGTHS), 2 * len(LENGTHS))
    assert "144 prefilled, 12 decoded" in str(fd.last_run(model))


@pytest.mark.parametrize(("keywords", "counts"), [({}, (420, 12)), ({"use_cache": False}, (420, 6 * (71 + 72)))])
def test_the_eager_forward_counts_its_padded_batch(keywords, counts):
    run(model := fd.patch(small("llama"), fast_forward=False), **ragged(LENGTHS), **steps(3), **keywords)
    assert (fd.last_run(model).prefill_tokens, fd.last_run(model).decode_tokens) == counts


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_prefix_is_prefilled_once_whatever_the_padding(name):
    lengths, model = [2 * PAGE + 9, 2 * PAGE + 30, 2 * PAGE + 7, 2 * PAGE], small(name)
    compare(model, **ragged(lengths, shared=2 * PAGE + 5), **steps(4), do_sample=True)
    assert fd.last_run(model).prefill_tokens == lengths[0] + 30 + 7 + PAGE  # the last row needs its last page's logits


def test_equal_rows_are_prefilled_once_wherever_they_stand():
    inputs = {name: value[[0, 0, 1, 0, 1, 1]] for name, value in ragged([7, 40]).items()}
    compare(model := small("llama"), **inputs, **steps(PAGE + 2), do_sample=True)
    assert fd.last_run(model).prefill_tokens == 47


def test_a_prefill_goes_in_chunks(monkeypatch):
    sizes, bind = [], StepGraph.bind

    def noting(step, kv, segments, *args):
        sizes.append(segments[:, 1].sum() * step.shape.geometry.causal)
        bind(step, kv, segments, *args)

    compare(model := small("llama"), **ragged(LENGTHS), **steps(2))
    monkeypatch.setattr(StepGraph, "bind", noting)
    monkeypatch.setattr(prefill, "MOST_TOKENS", 50)
    compare(model, **ragged(LENGTHS), **steps(2))
    assert sizes == [50, 50, 44, 0]


@pytest.mark.parametrize(("wide", "expected"), [(2**17, [1024, 384]), (0, [1024, 320])], ids=["narrow", "wide"])
def test_a_long_prefill_is_replayed_and_a_wide_model_gets_less_padding(wide, expected, monkeypatch):
    monkeypatch.setattr(model_runner, "_WIDE_TOKEN_BYTES", wide)
    compare(model := small("llama"), **ragged([1024 + 300]), **steps(1))
    assert [shape.tokens for shape in registry.graph_cache_of(model).states[0].steps if shape.tokens > 64] == expected


@pytest.mark.parametrize("more", [{}, {"stopping_criteria": [lambda ids, scores: ids[:, -1] == 9]}], ids=range(2))
def test_ended_rows_leave(more):
    tokens = drawn(compare(model := small("llama"), **ROLLOUT, **more))
    assert tokens - len(LENGTHS) <= fd.last_run(model).decode_tokens <= tokens + (PERIOD - 1) * len(LENGTHS)
    assert not any("had ended" in each for each in fd.last_run(model).reasons)


def test_rows_leave_a_prompt_that_the_model_has_prefilled():
    output = compare(model := small("bart"), **ROLLOUT, num_return_sequences=2)
    assert fd.last_run(model).decode_tokens < 0.7 * output[:, 2:].numel()


@pytest.mark.parametrize(
    ("keywords", "because"),
    [
        ({"return_dict_in_generate": True}, "`return_cache=False`"),
        ({"return_dict_in_generate": True, "output_scores": True}, "`output_scores`"),
        ({"return_dict_in_generate": True, "output_logits": True}, "`output_logits`"),
        ({"logits_processor": [Spy()]}, "Spy"),
    ],
    ids=range(4),
)
def test_ended_rows_run_on_where_they_can_be_seen(keywords, because):
    model = small("llama")
    output = compare(model, **ROLLOUT | ragged([4, 6, 6, 5]), **keywords)
    assert fd.last_run(model).decode_tokens >= getattr(output, "sequences", output)[:, 7:].numel()
    assert any("had ended" in each and because in each for each in fd.last_run(model).reasons)


@pytest.mark.parametrize("kind", [True, "processed"])
def test_without_the_cache_rows_leave_and_keep_their_log_probs(kind):
    model, call = fd.patch(small("llama")), ROLLOUT | {"output_logprobs": kind, "temperature": 1.5}
    expected, whole = run(model, **call, return_cache=True), fd.last_run(model).decode_tokens
    actual = run(model, **call, return_cache=False)
    assert list(actual) == ["sequences", "logprobs"] and fd.last_run(model).decode_tokens < 0.7 * whole
    assert_alike(actual.to_tuple(), (expected.sequences, expected.logprobs))


def test_return_cache_holds_in_the_stock_loop_too():
    model, call = fd.patch(in_the_stock_loop(fresh("llama"))), ragged([4]) | {"return_dict_in_generate": True}
    assert list(run(model, **call, return_cache=False)) == ["sequences"] and fd.last_run(model).loop == "stock"


def test_with_no_end_id_a_row_that_a_criterion_stopped_runs_on():
    call = ROLLOUT | {"eos_token_id": None, "stopping_criteria": [lambda ids, scores: ids[:, -1] < 9]}
    output = compare(model := small("llama"), **call)
    assert fd.last_run(model).decode_tokens == drawn(output) - len(LENGTHS)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_closed_searches_leave(name):
    model = fd.patch(small(name))
    call = ragged(LENGTHS) | ending_often(6) | {"num_beams": 2, "max_new_tokens": 40, "early_stopping": True}
    expected, whole = run(model, **call, return_dict_in_generate=True), fd.last_run(model).decode_tokens
    assert torch.equal(compare(model, **call), expected.sequences)
    assert fd.last_run(model).decode_tokens < 0.9 * whole


def test_a_call_that_shrinks_through_its_buckets_captures_nothing_the_next_time(captures):
    model, inputs, counts = fd.patch(small("llama")), ragged([3] * 40), []
    for _ in range(2):
        run(model, **inputs, max_new_tokens=list(range(1, 41)), eos_token_id=None)
        counts.append(len(captures))
    assert_fast(model)
    assert counts == [1 + len([48, 32, 24, 16, 1])] * 2 and fd.last_run(model).decode_tokens == sum(range(40))


def test_a_fallback_after_rows_have_left():
    model = fresh("phi3", original_max_position_embeddings=max(LENGTHS) + 12)
    compare(model, "", **ROLLOUT)
    assert "After 13 tokens" in fd.last_run(model).reasons[0]


def test_a_window_keeps_a_bounded_number_of_pages():
    with audited() as slabs:
        compare(small("mistral"), **ragged([3]), **steps(6 * PAGE), return_dict_in_generate=True)
    assert 0 < len(set(map(id, slabs))) <= 2 + 3  # the probe has two


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_no_page_outlives_its_call_or_its_returned_cache(name):
    model = fd.patch(small(name))
    gc.disable()
    try:
        with audited() as slabs:
            output = run(model, **ROLLOUT, return_dict_in_generate=True)
            assert slabs[-1]() is not None
            assert len(list(getattr(output[CACHE], "self_attention_cache", output[CACHE]).layers)) == 2
            list(getattr(output[CACHE], "cross_attention_cache", output[CACHE]).layers)
            run(model, **ROLLOUT)
        assert not any(each() is not None for each in slabs)
    finally:
        gc.enable()


def texts_of(streamer):
    with contextlib.suppress(queue.Empty):
        while True:
            yield streamer.text_queue.get_nowait()


def test_transformers_streamers_are_fed_behind_the_next_forward(monkeypatch):
    model, texts, order, replay = fd.patch(small("llama")), [], [], ModelRunner.decode
    put = hf.TextStreamer.put
    monkeypatch.setattr(ModelRunner, "decode", lambda *a, **more: order.append("forward") or replay(*a, **more))
    plant(monkeypatch, hf.TextStreamer, "put", lambda *args: order.append("put") or put(*args))
    for call in (run_stock, run):
        order.clear()
        call(
            model,
            **ragged([5]),
            **steps(20),
            do_sample=True,
            streamer=(streamer := hf.TextIteratorStreamer(tokenizer())),
        )
        texts.append(list(texts_of(streamer)))
    assert_fast(model)
    assert texts[0] == texts[1] and order == ["put", *["forward", "put"] * 19, "put"]


def test_a_streamer_of_one_s_own_sees_padding_for_rows_that_have_left():
    class Listener(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, ours, theirs = fd.patch(small("llama")), Listener(), Listener()
    output = run(model, **ROLLOUT, streamer=ours)
    run_stock(model, **ROLLOUT, streamer=theirs)
    assert ours == theirs and fd.last_run(model).decode_tokens < 0.7 * output[:, max(LENGTHS) :].numel()


@pytest.mark.parametrize("beams", [1, 2])
def test_the_progress_bar_counts_rows_and_tokens(beams, capsys):
    model = fd.patch(small("llama"))
    run(model, **ROLLOUT, num_beams=beams)
    assert not capsys.readouterr().err
    run(model, **ROLLOUT, num_beams=beams, progress_bar=True)
    last = capsys.readouterr().err.splitlines()[-1]
    assert "6/6" in last and "tokens/s" in last


@pytest.mark.parametrize("keyword", [{"output_logprobs": True}, {"top_logprobs": 2}], ids=str)
def test_log_probs_alone_return_no_cache_and_let_ended_rows_leave(keyword):
    model, call = fd.patch(small("llama")), prompts(8) | ending_often(12) | {"max_new_tokens": 30} | keyword
    alone, decoded = run(model, **call), fd.last_run(model).decode_tokens
    assert CACHE not in alone and not any("had ended" in each for each in fd.last_run(model).reasons)
    for asking in ({"return_dict_in_generate": True}, {"return_cache": True}):
        output = run(model, **call, **asking)
        assert output.sequences.equal(alone.sequences) and output[CACHE].get_seq_length()
        assert fd.last_run(model).decode_tokens > decoded
