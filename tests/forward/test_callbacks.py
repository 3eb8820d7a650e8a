"""Whatever a callback can reach behaves as in stock: passed criteria and processors, the ids, and a passed cache."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.runner.step_graph import StepGraph

from .. import architectures
from ..helpers import DEVICE, ON_GPU, tensor
from ..models import prompts, run, tokenizer
from ..speculation.helpers import knowing
from .helpers import CACHE, DETAILS, MODES, assert_alike, assert_fast, fresh, run_stock, small, steps

pytestmark = pytest.mark.every_transformers
KINDS = ["processor", "criterion", "streamer", "hook"]


class Streamer:
    def __init__(self, action):
        self.action, self.length = action, 0

    def put(self, tokens):
        self.length += tokens.shape[1] if tokens.ndim == 2 else 1
        if tokens.ndim == 1:
            self.action(self.length)

    def end(self):
        pass


def with_callback(kind, model, action, **call):
    """The call's keywords, with a callback that hands `action` the length of the ids in each step."""

    def processor(ids, scores):
        action(ids.shape[1])
        return scores

    def criterion(ids, scores):
        return processor(ids, torch.zeros(len(ids), dtype=torch.bool, device=DEVICE))

    if kind == "hook":
        lengths = iter(range(5, 999))
        model.lm_head._forward_hooks.clear()
        model.lm_head.register_forward_hook(lambda *args: action(next(lengths)) and None)
        return call
    if kind == "streamer":
        return call | {"streamer": Streamer(action)}
    name, callback = ("logits_processor", processor) if kind == "processor" else ("stopping_criteria", criterion)
    return call | {name: [*call.get(name, ()), callback]}


def assert_change_is_followed(kind, keyword, make, change, **call):
    """A callback changes an object that was passed under this keyword, once the rows have 7 ids."""
    model, outputs = fd.patch(fresh("llama")), []
    for generate, changes in ((run, True), (run_stock, True), (run_stock, False)):
        passed = make()

        def action(length, passed=passed, changes=changes):
            if changes and length == 7:
                change(passed)

        keywords = with_callback(kind, model, action, **{keyword: [passed]})
        outputs.append(generate(model, **prompts(), **keywords, **{"max_new_tokens": 8} | call))
    assert outputs[0].tolist() == outputs[1].tolist() != outputs[2].tolist()
    assert fd.last_run(model).cuda_graph


@pytest.mark.parametrize(("kind", "beams"), [*((kind, 1) for kind in KINDS), ("processor", 2), ("criterion", 2)])
@pytest.mark.parametrize("limit", [0, 9, 12])
def test_a_callback_sets_the_limit_of_a_passed_criterion(kind, beams, limit):
    def change(criterion):
        criterion.max_length = limit

    make = lambda: hf.MaxLengthCriteria(10)  # noqa: E731
    assert_change_is_followed(kind, "stopping_criteria", make, change, num_beams=beams, eos_token_id=None)


def test_a_callback_edits_a_passed_criterion_s_end_ids():
    make = lambda: hf.EosTokenCriteria([2] * 64)  # noqa: E731
    assert_change_is_followed(
        "processor", "stopping_criteria", make, lambda each: each.eos_token_id.copy_(torch.arange(64))
    )


EDITS = {
    "a tensor": (
        lambda: hf.SuppressTokensLogitsProcessor(list(range(32)), device=DEVICE),
        lambda processor: processor.suppress_tokens.data.add_(32),
    ),
    "a table that it has built": (
        lambda: hf.SequenceBiasLogitsProcessor([[[7], 0.1]]),
        lambda processor: processor.length_1_bias[9:10].fill_(99),
    ),
    "a dense bias": (
        lambda: fd.FusedPenaltyLogitsProcessor(logit_bias=torch.zeros(64, device=DEVICE)),
        lambda processor: processor.logit_bias[9:10].fill_(99),
    ),
}


@pytest.mark.parametrize(("kind", "beams"), [*((kind, 1) for kind in KINDS), ("criterion", 2)])
@pytest.mark.parametrize("edit", EDITS)
def test_a_callback_edits_a_passed_processor_in_place(edit, kind, beams):
    assert_change_is_followed(kind, "logits_processor", *EDITS[edit], num_beams=beams)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_callback_replaces_a_passed_processor_s_code(kind):
    class Flipping(hf.RepetitionPenaltyLogitsProcessor):
        def __call__(self, ids, scores):
            return scores.flip(1)

    make = lambda: hf.RepetitionPenaltyLogitsProcessor(2.0)  # noqa: E731
    assert_change_is_followed(kind, "logits_processor", make, lambda each: setattr(each, "__class__", Flipping))


def test_a_time_limit_is_no_callback():
    model, call = fd.patch(small("llama")), prompts() | {"logits_processor": [EDITS["a tensor"][0]()], "max_time": 999}
    assert run(model, **call).tolist() == run_stock(model, **call).tolist()
    assert fd.last_run(model).fused == ("SuppressTokensLogitsProcessor",)


def test_without_callbacks_passed_objects_stay_fused_and_drafts_are_made():
    passed = {"logits_processor": [EDITS["a tensor"][0]()], "stopping_criteria": [hf.MaxLengthCriteria(12)]}
    model, streamer = fd.patch(fresh("llama")), hf.TextIteratorStreamer(tokenizer())
    model.lm_head.forward = model.lm_head.forward  # as PEFT and accelerate leave it
    output = run(model, **prompts(1), **passed, speculate=True, speculate_tokens=1, streamer=streamer)
    used = fd.last_run(model)
    assert used.fused == ("SuppressTokensLogitsProcessor",) and used.drafted
    assert output.tolist() == run_stock(model, **prompts(1), **passed).tolist()


@pytest.fixture
def at_step(monkeypatch):
    """Takes an action in the middle of so many decode steps, where the call cannot know of it."""

    def at_step(count, action):
        steps_left = [count]
        for name in ("feed", "feed_for"):

            def feed(*args, own=getattr(StepGraph, name)):  # noqa: B008
                steps_left[0] -= 1
                if steps_left[0] == 0:
                    action()
                return own(*args)

            monkeypatch.setattr(StepGraph, name, feed)

    return at_step


@pytest.mark.parametrize("mode", [*MODES.values(), {"speculate": True}], ids=[*MODES, "drafts"])
def test_another_thread_cancels_through_a_passed_criterion(mode, at_step):
    model, call = fd.patch(small("llama")), prompts() | {"eos_token_id": None, "max_new_tokens": 40}
    run(model, **call | mode)
    criterion = hf.MaxLengthCriteria(45)
    thread = threading.Thread(target=setattr, args=(criterion, "max_length", 0))
    at_step(3, lambda: thread.start() or thread.join())
    output = run(model, **call | mode, stopping_criteria=[criterion])
    assert_fast(model)
    assert 7 < output.shape[1] < 20
    plain = {name: each for name, each in mode.items() if name != "speculate"}
    expected = run_stock(model, **call | plain, stopping_criteria=[hf.MaxLengthCriteria(output.shape[1])])
    assert output.tolist() == expected.tolist()


WRITES = {
    "data": lambda ids: ids.data[:, 3:].fill_(33),
    "detached": lambda ids: ids.detach()[:, 3:].fill_(33),
    **({} if ON_GPU else {"numpy": lambda ids: ids.numpy()[:, 3:].fill(33)}),
}


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("keyword", ["logits_processor", "stopping_criteria"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_ids_through_any_alias_stays(write, keyword, beams):
    def callback(ids, scores):
        if ids.shape[1] == 7:
            WRITES[write](ids)
        return scores if keyword == "logits_processor" else ids[:, 0] < 0

    model, call = fd.patch(small("llama")), steps(6) | {keyword: [callback], "repetition_penalty": 3.0}
    ours, stock = (each(model, **prompts(), **call, num_beams=beams, **DETAILS) for each in (run, run_stock))
    assert_fast(model)
    assert_alike(ours, stock)
    assert (ours.sequences[:, 3:7] == 33).all()


def test_the_kernels_count_ids_that_were_written_through_an_alias(kernels):
    def write(ids, scores):
        ids.data[:, -1] = scores.argmax(1)
        return scores

    processors = lambda: [write, hf.RepetitionPenaltyLogitsProcessor(9.0)]  # noqa: E731
    model = fd.patch(small("llama"), fast_forward=False)
    ours, stock = (each(model, **prompts(1), **steps(3), logits_processor=processors()) for each in (run, run_stock))
    assert ours.tolist() == stock.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_ids_that_a_criterion_has_kept_are_still_the_loop_s(kind):
    model, outputs, kept = fd.patch(fresh("llama")), [], []

    def keep(ids, scores):
        kept.append(ids)
        return ids[:, 0] < 0

    def action(length):
        if length == 7:
            kept[-1][:, 2] = 33

    for generate in (run, run_stock):
        call = with_callback(kind, model, action, stopping_criteria=[keep], repetition_penalty=3.0)
        outputs.append(generate(model, **prompts(), **steps(5), **call, **DETAILS))
    assert_alike(*outputs)
    assert (outputs[0].sequences[:, 2] == 33).all()


def test_a_processor_writes_through_the_caller_s_own_prompts():
    model, outputs = fd.patch(small("llama")), []
    for generate in (run, run_stock):
        inputs = prompts()
        call = with_callback("processor", model, lambda length, ids=inputs["input_ids"]: ids[:, 3].fill_(length))
        outputs.append(generate(model, **inputs, **call, repetition_penalty=3.0))
    assert outputs[0].tolist() == outputs[1].tolist() and (outputs[0][:, 3] == 5).all()


def model_of(name):
    return architectures.build(name)[0] if name == "qwen3_5_text" else small(name)


def cache_for(model):
    if model.config.is_encoder_decoder:
        return hf.EncoderDecoderCache(*(hf.DynamicCache(config=model.config) for _ in range(2)))
    return hf.DynamicCache(config=model.config)


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


USES = {
    "in another thread": lambda cache, layers: in_a_thread(copy.deepcopy, cache),
    "length": lambda cache, layers: cache.get_seq_length(),
    "len": lambda cache, layers: len(cache),
    "copy": lambda cache, layers: copy.deepcopy(cache),
    "a layer that it holds": lambda cache, layers: layers[-1].get_seq_length(),
    "write": lambda cache, layers: setattr(layers[-1], "values", layers[-1].values * 3),
}


def assert_cache_is_stock_s(name, use, kind, length=7, **mode):
    model, results = fd.patch(model_of(name)), []
    for generate in (run, run_stock):
        cache, seen = cache_for(model), []
        layers = list(getattr(cache, "self_attention_cache", cache).layers)

        def action(now, cache=cache, layers=layers, seen=seen):
            if now == length:
                seen.append(USES[use](cache, layers))

        call = with_callback(kind, model, action, **prompts(), **steps(7), **DETAILS, **mode, **{CACHE: cache})
        results.append({"output": generate(model, **call), "seen": seen[0] or 0})
    assert_alike(*results)
    assert "used the cache that was passed in" in str(fd.last_run(model))


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("use", USES)
def test_a_callback_finds_a_passed_cache_as_in_stock(use, kind):
    assert_cache_is_stock_s("gemma3", use, kind)


def test_another_thread_falls_back_in_the_call_s_inference_mode():
    with torch.inference_mode():
        assert_cache_is_stock_s("gemma3", "in another thread", "criterion", **MODES["beams"])


@pytest.mark.parametrize("length", [5, 7])
@pytest.mark.parametrize("mode", ["samples", "beams"])
@pytest.mark.parametrize("name", ["llama", "bart", "qwen3_5_text"])
def test_that_holds_for_every_kind_of_cache_and_call(name, mode, length):
    assert_cache_is_stock_s(name, "copy", "processor" if length == 5 else "criterion", length, **MODES[mode])


def test_callbacks_that_leave_a_passed_cache_alone_keep_the_replay():
    model, cache = fd.patch(small("llama"), require_graph=True), hf.DynamicCache()
    tables = copy.deepcopy(hf.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING)
    run(model, **prompts(), **with_callback("criterion", model, lambda length: None), **steps(4), **{CACHE: cache})
    assert_fast(model)
    assert type(cache) is hf.DynamicCache and {type(each) for each in cache.layers} == {hf.DynamicLayer}
    assert cache.get_seq_length() == 8 and tables == hf.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("length", [6, 8])
@pytest.mark.parametrize(("kind", "mode"), [*((kind, "samples") for kind in KINDS[:3]), ("processor", "beams")])
@pytest.mark.parametrize("name", ["gemma3", "bart", "qwen3_5_text"])
def test_an_interrupted_call_leaves_a_passed_cache_as_stock_does(name, kind, mode, length):
    model, caches = fd.patch(model_of(name), require_graph=True), []
    for generate in (run, run_stock):
        caches.append(cache_for(model))
        call = with_callback(kind, model, lambda now: now == length and interrupt(), **{CACHE: caches[-1]})
        with pytest.raises(KeyboardInterrupt):
            generate(model, **prompts(), **steps(12), **MODES[mode], **call)
    assert_alike(*caches)


@pytest.mark.parametrize("drafts", [{}, {"speculate": True, "speculate_tokens": 3}], ids=["plain", "drafts"])
@pytest.mark.parametrize("where", ["in a step", "in the streamer"])
def test_a_program_goes_on_from_the_cache_after_ctrl_c(where, drafts, at_step):
    model, words, call = fd.patch(small("gemma3")), tokenizer(), steps(20) | {"suppress_tokens": [0, 1, 3]}
    expected, cache = run_stock(model, **prompts(1), **call), hf.DynamicCache(config=model.config)
    streamer, decode = hf.TextIteratorStreamer(words, skip_prompt=True), words.decode
    if where == "in a step":
        at_step(6 if not drafts else 4, interrupt)
    else:
        words.decode = lambda ids, **options: interrupt() if len(ids) == 7 else decode(ids, **options)
    with knowing(expected), pytest.raises(KeyboardInterrupt):
        run(model, **prompts(1), **call, **drafts, streamer=streamer, **{CACHE: cache})
    ids = torch.cat([prompts(1)["input_ids"], tensor([streamer.token_cache])], 1)
    assert 7 < cache.get_seq_length() < ids.shape[1] < 25
    rest = run_stock(model, input_ids=ids, **call | steps(25 - ids.shape[1]), **{CACHE: cache})
    assert rest.tolist() == expected.tolist()
