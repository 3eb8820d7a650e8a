"""Calls from several threads share steps, and each gets what it would get alone."""

import functools
import gc
import signal
import threading
import time
import types
import weakref

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.cache.pages import PAGE, PagePool
from hf_fastdecode.engine import arrivals, memory, scheduler, sharing
from hf_fastdecode.engine.plan import Plan
from hf_fastdecode.engine.sampling import SamplingCall
from hf_fastdecode.engine.sampling_group import SamplingGroup
from hf_fastdecode.model import guards
from hf_fastdecode.runner import prefill
from hf_fastdecode.runner.model_runner import ModelRunner

from ..forward.helpers import CACHE, DETAILS, assert_alike, fresh, run_stock, small, steps, with_lora
from ..forward.test_calls import count_calls
from ..forward.test_mid_call_fallbacks import built
from ..helpers import DEVICE, random_state
from ..models import VOCAB, Spy, prompts, run, tokenizer
from .helpers import audited, ending_often, ragged, room_for
from .threads import TIMEOUT, Caller, arriving_together, assert_all_have_left, together


def call(index, count=12, rows=1, **more):
    return ragged([4 + 7 * index + row for row in range(rows)], seed=10 * index) | steps(count) | more


def assert_as_stock(model, calls, outcomes):
    for each, (value, used) in zip(calls, outcomes, strict=True):
        assert_alike(value, run_stock(model, **each), each["input_ids"].shape[1])
        assert used.cuda_graph


@pytest.fixture
def draws(monkeypatch):
    """How many calls each draw has served."""
    counts, draw = [], SamplingGroup.draw
    monkeypatch.setattr(SamplingGroup, "draw", lambda *args: counts.append(len(args[0].calls)) or draw(*args))
    return counts


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_calls_share_steps_and_draws(name, draws):
    model = fd.patch(small(name))
    calls = [call(index, 6 + 11 * index, 1 + index % 2, repetition_penalty=1.1 + index / 4) for index in range(4)]
    outcomes = together(model, *calls)
    assert [each.run.most_calls for each in outcomes] == [4] * 4 and max(draws) == 4
    assert "steps with up to 3 other calls" in str(outcomes[0].run)
    assert_as_stock(model, calls, outcomes)


def test_calls_through_peft_and_a_pipeline_share_steps():
    model = fd.patch(with_lora(fresh("llama"), task_type="CAUSAL_LM"), require_graph=True)
    pipeline, text = hf.pipeline("text-generation", model, tokenizer=tokenizer(), device=DEVICE), "a B c"
    calls = [call(0), call(1), functools.partial(pipeline, text, do_sample=False, **steps(9))]
    *outcomes, piped = together(model, *calls)
    assert [each.run.most_calls for each in (*outcomes, piped)] == [3] * 3
    assert_as_stock(model, calls[:2], outcomes)
    fd.unpatch(model)
    assert piped.value == calls[2]()


def test_a_lone_call_shares_nothing():
    run(model := fd.patch(small("llama")), **call(0))
    assert fd.last_run(model).most_calls == 1 and "other calls" not in str(fd.last_run(model))


def test_the_kernels_draw_for_several_calls_at_once(kernels, replayed_on_references, draws):
    """With `top_k=1` the noise decides nothing."""
    model, settings = fd.patch(small("llama", 1)), {"do_sample": True, "top_k": 1, "output_logprobs": True}
    calls = [
        call(i, 3 + i, repetition_penalty=1.5 + i, presence_penalty=0.5, temperature=1.5, **settings) for i in (0, 1)
    ]
    expected = [model.generate(**each) for each in calls]
    assert_alike([each.value.to_tuple() for each in together(model, *calls)], [each.to_tuple() for each in expected])
    assert max(draws) == 2


def test_calls_that_draw_together_get_noise_of_their_own(draws):
    model = fd.patch(small("llama"))
    outputs = together(model, *[call(0, 20, do_sample=True, top_k=0, temperature=9.0)] * 3)
    assert max(draws) == 3 and len({str(each.value.tolist()) for each in outputs}) == 3


def test_the_only_call_that_samples_gets_stock_s_noise():
    model, sampled = (
        fd.patch(small("llama")),
        call(1, 30, 3, do_sample=True, top_k=0, min_new_tokens=0) | ending_often(4),
    )
    expected, state = run_stock(model, **sampled), random_state()
    torch.manual_seed(0)
    _, actual = together(model, call(0, 9), sampled)
    assert actual.value.tolist() == expected.tolist() and torch.equal(random_state(), state)
    assert actual.run.most_calls == 2


JOINING = {
    "a seed": {"do_sample": True, "seed": 3, "num_return_sequences": 2},
    "seeds and limits": {"do_sample": True, "seed": [1, 2], "max_new_tokens": [3, 9], "min_new_tokens": 0},
    "scores and the cache": DETAILS,
    "log-probs": {"top_logprobs": 2},
    "stop strings": {"stop_strings": list("abcdefg"), "tokenizer": tokenizer(), "min_new_tokens": 0},
    "a processor": {"logits_processor": [Spy()]},
    "a criterion": {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 7 == 0]},
}


@pytest.mark.parametrize("name", JOINING)
def test_a_call_with_settings_of_its_own_joins(name):
    model, own = fd.patch(small("gemma3")), call(1, rows=2) | JOINING[name]
    expected = model.generate(**own)
    other, actual = together(model, call(0, 30), own)
    assert_alike(actual.value, expected, 12)
    assert actual.run.most_calls == 2
    assert_as_stock(model, [call(0, 30)], [other])


def test_a_call_with_a_quick_callback_is_in_every_step(monkeypatch):
    model, sizes, decode = fd.patch(small("llama")), [], ModelRunner.decode
    model.generate(**call(0))
    monkeypatch.setattr(
        ModelRunner, "decode", lambda *args, **more: sizes.append(len(args[1])) or decode(*args, **more)
    )
    together(model, call(0), call(1, stopping_criteria=[lambda ids, scores: ids[:, -1] < 0]))
    assert sizes == [2] * 11


def test_a_limit_that_turns_into_nonsense_fails_only_its_call(draws, monkeypatch):
    model, limit, prepare = fd.patch(small("llama")), hf.MaxLengthCriteria(99), SamplingGroup.prepare

    def spoiling(group):
        if len(draws) == 3:
            limit.max_length = None
        return prepare(group)

    monkeypatch.setattr(SamplingGroup, "prepare", spoiling)
    other, failed = together(model, call(0), call(1, stopping_criteria=[limit]))
    assert type(failed.value) is TypeError and draws[3] == 2
    assert_as_stock(model, [call(0)], [other])


def test_a_call_that_waits_for_memory_holds_none(monkeypatch):
    model, slabs, held = fd.patch(small("llama")), [], []
    model.generate(**call(0))

    def exhausted(runner, kv, *args, **kwargs):
        slabs.extend(map(weakref.ref, kv.pools[0].slabs))
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(prefill, "run_chunk", exhausted)
    monkeypatch.setattr(memory, "wait", lambda attempt: held.extend(each() for each in slabs))
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        model.generate(**call(0))
    assert held == [None]


def test_beam_searches_share_steps():
    model = fd.patch(small("llama"))
    calls = [
        call(index, 9 + 14 * index, 1 + index, num_beams=3, min_new_tokens=2) | ending_often(2) for index in range(3)
    ]
    outcomes = together(model, *calls)
    assert [each.run.most_calls for each in outcomes] == [3] * 3
    assert_as_stock(model, calls, outcomes)


def in_mode(mode, model, keywords):
    def generate():
        with mode():
            return model.generate(**keywords)

    return generate


@pytest.mark.parametrize("kind", ["beams", "a passed cache", "drafts", "inference mode", "autocast"])
def test_a_call_that_cannot_join_runs_by_itself(kind):
    model = fd.patch(small("llama"))

    def own():
        return {
            "beams": call(1, num_beams=2),
            "a passed cache": call(1) | {CACHE: hf.DynamicCache(config=model.config)},
            "drafts": call(1, speculate=True),
            "inference mode": in_mode(torch.inference_mode, model, call(1)),
            "autocast": in_mode(lambda: torch.autocast(DEVICE.type, torch.bfloat16), model, call(1)),
        }[kind]

    expected = Caller(model, own()).outcome().value
    other, actual = together(model, call(0), own())
    assert actual.value.tolist() == expected.tolist() and actual.run.cuda_graph
    assert actual.run.most_calls == other.run.most_calls == 1
    assert_as_stock(model, [call(0)], [other])


@pytest.mark.parametrize("name", ["bart", "kimi_linear"])
def test_calls_that_run_by_themselves_share_their_graphs(name, captures):
    model = fd.patch(built(name)[0])
    calls = [prompts(2, 4 + index) | steps(9) for index in range(4)]
    assert_as_stock(model, calls, together(model, *calls))
    assert len(captures) == 1


def test_calls_with_other_rope_frequencies_share_a_graph(captures):
    """The second prompt is long enough to change them."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32, "factor": 4.0}
    half = small("llama").config.head_dim // 2
    model = fresh("llama", rope_parameters=rope | {"short_factor": [1.0] * half, "long_factor": [9.0] * half})
    calls, has_stepped, may_go_on = (
        [prompts(1, 5) | steps(9), prompts(1, 40) | steps(9)],
        threading.Event(),
        threading.Event(),
    )

    def pause(ids, scores):
        if ids.shape[1] == 8:
            has_stepped.set()
            may_go_on.wait(TIMEOUT)
        return ids[:, -1] < 0

    first = Caller(fd.patch(model), calls[0] | {"stopping_criteria": [pause]} | DETAILS)
    has_stepped.wait(TIMEOUT)
    second = Caller(model, calls[1] | DETAILS).outcome()
    may_go_on.set()
    assert_as_stock(model, [each | DETAILS for each in calls], [first.outcome(), second])
    assert len(captures) == 1


class Listener(hf.TextIteratorStreamer):
    """Notes the threads that it is called on. It is not transformers' own, so it must see each step."""

    def __init__(self):
        super().__init__(tokenizer())
        self.threads = set()

    def put(self, tokens):
        self.threads.add(threading.get_ident())
        super().put(tokens)


def test_callbacks_run_on_their_own_thread_and_streams_are_whole():
    model, threads = fd.patch(small("llama")), [set() for _ in range(4)]
    streamers = [Listener(), Listener(), hf.TextIteratorStreamer(tokenizer()), hf.TextIteratorStreamer(tokenizer())]
    for streamer, seen in zip(streamers, threads, strict=True):
        decode = streamer.tokenizer.decode
        streamer.tokenizer = type("Noting", (), {})()
        streamer.tokenizer.decode = lambda *a, seen=seen, decode=decode, **k: (
            seen.add(threading.get_ident()) or decode(*a, **k)
        )
    with arriving_together(4):
        callers = [Caller(model, call(index, streamer=each)) for index, each in enumerate(streamers)]
        outcomes = [each.outcome() for each in callers]
    assert threads == [{each.ident} for each in callers] and [each.run.most_calls for each in outcomes] == [4] * 4
    for index, streamer in enumerate(streamers):
        run_stock(model, **call(index), streamer=(expected := hf.TextIteratorStreamer(tokenizer())))
        assert list(streamer) == list(expected)


def test_a_stream_is_whole_if_its_call_ends_while_its_thread_is_away(monkeypatch):
    model, deliver, streamers = (
        fd.patch(small("llama")),
        SamplingCall.deliver,
        [hf.TextIteratorStreamer(tokenizer()) for _ in range(2)],
    )

    def deliver_and_linger(own):
        deliver(own)
        while own.request.streamer is not None and own in own.table["owner"]:
            time.sleep(0.01)

    run_stock(model, **call(0, 5), streamer=streamers[0])
    monkeypatch.setattr(SamplingCall, "deliver", deliver_and_linger)
    together(model, call(0, 5, streamer=streamers[1]), call(1, 9))
    assert list(streamers[0]) == list(streamers[1])


def blocking(length):
    """A criterion that blocks at this length, an event that it sets then, and one that lets it go on."""
    is_blocked, may_go_on = threading.Event(), threading.Event()

    def criterion(ids, scores):
        if ids.shape[1] == length:
            is_blocked.set()
            assert may_go_on.wait(TIMEOUT)
        return ids[:, -1] < 0

    return {"stopping_criteria": [criterion]}, is_blocked, may_go_on


def test_a_slow_callback_holds_up_only_its_own_call():
    model, (criterion, is_blocked, may_go_on) = fd.patch(small("llama")), blocking(7)
    with arriving_together(2):
        slow, quick = Caller(model, call(0) | criterion), Caller(model, call(1, 30))
        finished = quick.outcome()
    assert is_blocked.is_set() and slow.is_alive() and finished.run.most_calls == 2
    may_go_on.set()
    assert_as_stock(model, [call(0), call(1, 30)], [slow.outcome(), finished])


def test_a_call_returns_when_its_own_rows_end():
    model, limit = fd.patch(small("llama")), hf.MaxLengthCriteria(10**6)
    with arriving_together(2):
        endless = Caller(model, call(0, 10**6, stopping_criteria=[limit]))
        short = Caller(model, call(1, 3)).outcome()
    assert endless.is_alive()
    limit.max_length = 0
    assert endless.outcome().run.most_calls == 2
    assert_as_stock(model, [call(1, 3)], [short])


def raising(error, length):
    def callback(ids, scores):
        if ids.shape[1] == length:
            raise error
        return scores

    return {"logits_processor": [callback]}


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (raising(ValueError, 14), ValueError),
        (raising(KeyboardInterrupt, 11), KeyboardInterrupt),
        ({"do_sample": True, "bad_words_ids": [[each] for each in range(VOCAB)], "eos_token_id": None}, RuntimeError),
    ],
    ids=["an error", "an interrupt", "a failed draw"],
)
def test_an_exception_ends_only_its_own_call(bad, error):
    model = fd.patch(small("llama"))
    first, failed, last = together(model, call(0), call(1) | bad, call(2))
    assert type(failed.value) is error
    assert_as_stock(model, [call(0), call(2)], [first, last])


def test_a_row_that_cannot_be_sampled_spares_the_calls_that_draw_with_it(draws):
    model, settings = fresh("llama", tie_word_embeddings=False), {"do_sample": True, "top_k": 1}
    calls = [call(index, 8, **settings) for index in range(3)]
    outputs = [run_stock(model, **each)[0].tolist() for each in calls]
    step = next(
        step for step in range(1, 7) if outputs[1][11 + step] not in outputs[0] + outputs[2] + outputs[1][: 11 + step]
    )
    model.get_input_embeddings().weight.data[outputs[1][11 + step]] = torch.nan
    first, failed, last = together(fd.patch(model), *calls)
    assert f"Cannot sample row 0 at step {step + 1}" in str(failed.value) and max(draws) == 3
    assert [first.value[0].tolist(), last.value[0].tolist()] == outputs[::2]


def test_a_failure_of_a_shared_step_reaches_only_the_call_that_causes_it(monkeypatch):
    model, decode = fd.patch(small("llama")), ModelRunner.decode

    def fussy(runner, *args, **kwargs):
        if ((runner.kv.origins == 11) & (runner.kv.generated >= 5)).any():
            raise ZeroDivisionError
        return decode(runner, *args, **kwargs)

    monkeypatch.setattr(ModelRunner, "decode", fussy)
    first, failed, last = together(model, call(0), call(1), call(2) | DETAILS)
    assert type(failed.value) is ZeroDivisionError
    assert_as_stock(model, [call(0), call(2) | DETAILS], [first, last])


@pytest.mark.parametrize("other_is_busy", [False, True])
def test_ctrl_c_at_any_point_spares_the_other_call(other_is_busy):
    """While the other sits in a callback, the main thread runs the loop itself."""
    model, interrupted = fd.patch(small("llama")), 0
    expected = run_stock(model, **call(1, 6, 2))
    run(model, **call(0, 3))
    total = count_calls(lambda: model.generate(**call(0, 3)))
    for point in range(total // 3, total, total // 40):
        criterion, is_blocked, may_go_on = blocking(15)
        other = Caller(model, call(1, 6, 2) | criterion)
        is_blocked.wait(TIMEOUT)
        if not other_is_busy:
            may_go_on.set()
        try:
            count_calls(lambda: model.generate(**call(0, 3)), point)
        except KeyboardInterrupt:
            interrupted += 1
        may_go_on.set()
        assert other.outcome().value.tolist() == expected.tolist()
        assert_all_have_left()
    assert interrupted


def test_a_signal_interrupts_a_call_that_waits_for_another_thread_s_steps(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores the signal.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, limit, main = fd.patch(small("llama")), hf.MaxLengthCriteria(10**6), threading.get_ident()

    def interrupt(ids, scores):
        if ids.shape[1] == 9:
            signal.pthread_kill(main, signal.SIGINT)
        return ids[:, -1] < 0

    with arriving_together(2):
        other = Caller(model, call(0, 20, stopping_criteria=[interrupt]))
        with pytest.raises(KeyboardInterrupt):
            model.generate(**call(1, 10**6, stopping_criteria=[limit]))
    assert_as_stock(model, [call(0, 20)], [other.outcome()])
    assert other.outcome().run.most_calls == 2
    assert_all_have_left()


def test_a_callback_that_changes_the_model_takes_its_call_out_of_the_batch():
    model, (criterion, is_blocked, may_go_on) = fd.patch(small("gemma3")), blocking(6)
    other = Caller(model, call(0) | criterion)
    is_blocked.wait(TIMEOUT)

    def hook_at_step_3(ids, scores):
        if ids.shape[1] == 15:
            hooks.append(model.lm_head.register_forward_hook(lambda module, args, out: out.flip(-1)))
        return scores

    outputs = []
    for generate in (run, run_stock):
        hooks = []
        outputs.append(generate(model, **call(1, rows=2), logits_processor=[hook_at_step_3], **DETAILS))
        hooks[0].remove()
    assert_alike(*outputs)
    assert "After 4 tokens" in fd.last_run(model).reasons[0]
    may_go_on.set()
    assert_as_stock(model, [call(0)], [other.outcome()])


def editing(ids, scores):
    ids[:, -2] = 9  # which the forward has taken already
    return scores


@pytest.mark.parametrize(
    "settings",
    [{}, {"do_sample": True, "seed": 1}, DETAILS, {"logits_processor": [editing], **DETAILS}, {"num_beams": 2}],
    ids=["greedy", "seeded", "the cache", "edited ids", "beams"],
)
def test_calls_that_together_exceed_the_memory_queue_up(settings):
    model = fd.patch(small("llama"))
    calls = [call(index, 2 * PAGE + 5, **settings) for index in range(3)]
    expected = [model.generate(**each) for each in calls]
    with room_for(7 * settings.get("num_beams", 1)), audited():
        outcomes = together(model, *calls)
    for (value, _), alone in zip(outcomes, expected, strict=True):
        assert_alike(value, alone)
    assert any("for memory" in str(each.run) for each in outcomes) and max(each.run.most_calls for each in outcomes) > 1
    assert sum(each.run.prefill_tokens for each in outcomes) > 4 + 11 + 18, "none was preempted"


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_call_that_is_stuck_in_a_callback_gives_up_its_pages(has_ended, monkeypatch):
    """If it has ended meanwhile, the cache that it returns is computed again."""
    monkeypatch.setattr(sharing, "STALLED", 0.01)
    model, (criterion, is_blocked, may_go_on) = fd.patch(small("llama")), blocking(11 + (12 if has_ended else 5))
    with room_for(3):
        stuck = Caller(model, call(1) | criterion | DETAILS)
        is_blocked.wait(TIMEOUT)
        other = Caller(model, call(5)).outcome()
        may_go_on.set()
        assert_as_stock(model, [call(1) | DETAILS, call(5)], [stuck.outcome(), other])
    assert stuck.outcome().run.prefill_tokens > 11


@pytest.fixture
def one_call_s_pages(monkeypatch):
    """The allocator has room for six pages, whichever KV caches take them."""
    pools, grow = weakref.WeakSet(), PagePool.grow

    def grow_a_little(pool, count):
        if sum(each.size for each in list(pools)) + count > 6:
            raise torch.OutOfMemoryError("no more pages")
        pools.add(pool)
        grow(pool, count)

    return lambda: monkeypatch.setattr(PagePool, "grow", grow_a_little)


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_calls_in_engines_of_their_own_queue_up_too(name, one_call_s_pages):
    model = fd.patch(small(name))
    calls = [prompts(2, 5 + index) | steps(PAGE + 3) | {"speculate": True} for index in range(3)]
    expected = [model.generate(**each).tolist() for each in calls]
    one_call_s_pages()
    assert [each.value.tolist() for each in together(model, *calls)] == expected


def test_a_lone_call_with_drafts_needs_no_pages_ahead(one_call_s_pages):
    model, call = fd.patch(small("bart")), prompts(2) | steps(PAGE + 3)
    expected = model.generate(**call, speculate=True)
    one_call_s_pages()
    assert torch.equal(model.generate(**call, speculate=True), expected) and fd.last_run(model).drafted


def test_a_call_that_never_fits_fails_alone(one_call_s_pages):
    model = fd.patch(small("llama"))
    model.generate(**call(0))
    one_call_s_pages()
    first, failed, last = together(model, call(0, 30), call(0, 9 * PAGE), call(2, 30))
    assert type(failed.value) is torch.OutOfMemoryError and "even alone" in str(failed.value)
    assert_as_stock(model, [call(0, 30), call(2, 30)], [first, last])


def test_an_encoder_that_finds_no_memory_waits_for_the_other_call(monkeypatch):
    model, (criterion, is_blocked, may_go_on) = fd.patch(small("bart")), blocking(4)
    other = Caller(model, prompts() | steps(6) | criterion)
    is_blocked.wait(TIMEOUT)
    encode = type(model.get_encoder()).forward

    @functools.wraps(encode)
    def exhausted(*args, **kwargs):
        if other.is_alive() and not may_go_on.is_set():
            threading.Timer(0.1, may_go_on.set).start()
            raise torch.OutOfMemoryError
        return encode(*args, **kwargs)

    monkeypatch.setattr(type(model.get_encoder()), "forward", exhausted)
    assert_as_stock(model, [prompts() | steps(6)] * 2, [Caller(model, prompts() | steps(6)).outcome(), other.outcome()])


@pytest.mark.parametrize("pages", [99, 1], ids=["all rows", "one row, and then all"])
def test_a_sampler_that_finds_no_memory_waits_for_the_other_call(pages, monkeypatch):
    model, (criterion, is_blocked, may_go_on) = fd.patch(small("llama")), blocking(6)
    own, budget = call(1, rows=3, do_sample=True, seed=2, repetition_penalty=[0.2, 1.0, 5.0]), [pages]
    expected, other = model.generate(**own), Caller(model, call(0, num_beams=2) | criterion)
    is_blocked.wait(TIMEOUT)
    run_plan = Plan.run

    def exhausted(*args, **kwargs):
        monkeypatch.setattr(Plan, "run", run_plan)
        budget[0] = 99
        threading.Timer(0.1, may_go_on.set).start()
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Plan, "run", exhausted)
    monkeypatch.setattr(scheduler, "budget_for", lambda kv: (budget[0] + 1) * kv.page_bytes)
    monkeypatch.setattr(ModelRunner, "working_bytes", lambda *args: 0)
    assert model.generate(**own).tolist() == expected.tolist()
    assert fd.last_run(model).prefill_tokens == 11 + 12 + 13 + (11 if pages == 1 else 36)
    assert_as_stock(model, [call(0, num_beams=2)], [other.outcome()])


def test_a_streamer_that_raises_with_tokens_left_over_spares_the_main_thread(monkeypatch):
    model, streamer, limit = (
        fd.patch(small("llama")),
        hf.TextIteratorStreamer(tokenizer(), skip_prompt=True),
        hf.MaxLengthCriteria(10**6),
    )
    streamer.tokenizer = types.SimpleNamespace(decode=lambda *args, **kwargs: time.sleep(0.5) or 1 / 0)

    def failing():
        try:
            model.generate(**call(0, 10**6, streamer=streamer))
        finally:
            limit.max_length = 0

    with arriving_together(2):
        monkeypatch.setattr(sharing, "GRACE", 0.001)
        other = Caller(model, failing)
        model.generate(**call(1, 10**6, stopping_criteria=[limit]))
    assert type(other.outcome().value) is ZeroDivisionError
    assert_all_have_left()


def test_calls_that_begin_together_look_the_model_over_once_and_share_a_prefill(monkeypatch):
    model, looks, prefills, everyone = fd.patch(small("llama")), [], [], threading.Barrier(4)
    calls = [call(index, 3) for index in range(4)]
    together(model, *calls)
    look, prefill, in_turn = guards.Guards.__init__, ModelRunner.prefill, arrivals.in_turn
    monkeypatch.setattr(guards.Guards, "__init__", lambda *args, **more: looks.append(None) or look(*args, **more))
    monkeypatch.setattr(ModelRunner, "prefill", lambda *args, **more: prefills.append(None) or prefill(*args, **more))
    monkeypatch.setattr(arrivals, "in_turn", lambda: (everyone.wait(TIMEOUT), in_turn())[1])
    monkeypatch.setattr(arrivals, "TURN", 9.0)
    outcomes = together(model, *calls)
    assert (len(looks), len(prefills)) == (1, 1)
    assert_as_stock(model, calls, outcomes)


def test_a_call_that_begins_after_a_change_does_not_use_a_running_call_s_guards():
    model, (criterion, is_blocked, may_go_on) = fd.patch(fresh("llama")), blocking(6)
    running = Caller(model, call(0) | criterion)
    is_blocked.wait(TIMEOUT)
    model.model.layers[0].self_attn.scaling = 5.0
    assert_as_stock(model, [call(1) | DETAILS], [Caller(model, call(1) | DETAILS).outcome()])
    may_go_on.set()
    running.outcome()


def test_calls_share_no_prefix():
    outcomes = together(fd.patch(small("llama")), *[ragged([3 * PAGE]) | steps(3)] * 2)
    assert [each.run.prefill_tokens for each in outcomes] == [3 * PAGE] * 2


def test_a_call_that_runs_alone_repeats_bit_for_bit_after_company():
    model = fd.patch(fresh("llama").bfloat16())
    before = run(model, **call(0, rows=3), **DETAILS).scores
    together(model, *(call(index) for index in range(3)))
    assert all(map(torch.equal, run(model, **call(0, rows=3), **DETAILS).scores, before))


def test_nothing_of_a_model_outlives_its_calls():
    gc.collect()
    gc.disable()
    try:
        model = fd.patch(fresh("llama"))
        with audited() as slabs:
            outputs = [each.value for each in together(model, call(0), call(1), call(2, logits_processor=[Spy()]))]
        weights = [weakref.ref(each) for each in model.parameters()]
        del model
        time.sleep(0.01)
        assert len(outputs) == 3 and slabs and not any(each() is not None for each in slabs + weights)
    finally:
        gc.enable()
