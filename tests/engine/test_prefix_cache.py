"""Keys and values that outlive their call."""

import contextlib
import gc
import pickle
import threading
import weakref
from unittest import mock

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode import patching, registry
from hf_fastdecode.cache import prefix_cache
from hf_fastdecode.cache.pages import PAGE
from hf_fastdecode.ops.checksum import Checksum
from hf_fastdecode.runner import prefill, route

from .. import architectures
from ..forward.helpers import DETAILS, compare, fresh, run_stock, small, steps, with_lora
from ..helpers import DEVICE, assert_same_bits, randint
from ..models import VOCAB, run
from .helpers import ragged, shortest_prefix
from .threads import together

LONG = 300


def text(length=LONG, seed=0):
    return randint(VOCAB, 1, length, low=3, seed=seed)


def ask(ids, new=2, **more):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **steps(new), **DETAILS} | more


def question(seed, shared=LONG, **more):
    """Behind a system prompt."""
    return ask(torch.cat([text()[:, :shared], text(20, seed + 1)], 1), **more)


def cached(model, **call):
    """Compares the call with stock's."""
    compare(model, "", **call)
    return fd.last_run(model).cached_tokens


def held(model):
    return registry.graph_cache_of(patching.generators(model)[0]).prefixes.nbytes


def primed(model, **more):
    assert [cached(model, **question(seed, **more)) for seed in range(3)] == [0, 0, LONG // PAGE * PAGE]
    return model


def model_of(name):
    return small(name) if name in ("llama", "gemma3", "mistral") else architectures.build(name)[0]


KINDS = ["llama", "gemma3", "mistral", "deepseek_v3", "llama4_text", "qwen3_moe", "qwen3_5_text", "falcon_h1", "mamba2"]


@pytest.fixture
def checksums(monkeypatch):
    calls, own = [], Checksum.__call__
    monkeypatch.setattr(Checksum, "__call__", lambda *args: calls.append(None) or own(*args))
    return calls


@pytest.mark.every_transformers
@pytest.mark.parametrize("name", KINDS)
def test_later_turns_prefill_only_what_is_new(name):
    model, ids, counts = model_of(name), text(40), []
    with shortest_prefix(PAGE):
        for turn in range(4):
            output = compare(model, "", **ask(ids, 30 if turn == 1 else 2))
            counts.append((fd.last_run(model).cached_tokens, fd.last_run(model).prefill_tokens))
            ids = torch.cat([output.sequences, text(5, turn + 1)], 1)
    assert counts == [(0, 40), (0, 47), (64, 18), (64, 25)]  # The third turn has 17 tokens from the second's reply.


@pytest.mark.parametrize(
    "mode", [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}], ids=["samples", "beams"]
)
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5_text"])
def test_a_prefix_that_rows_share_is_kept_at_once(name, mode):
    model, counts = model_of(name), []
    with shortest_prefix(PAGE):
        for seed in range(2):
            inputs = ragged([70, 90, 80], seed=seed + 5)
            for row, length in zip(inputs["input_ids"], [70, 90, 80], strict=True):
                row[90 - length :][:66] = text(66)[0]
            counts.append((cached(model, **inputs, **mode, **steps(3), **DETAILS), fd.last_run(model).prefill_tokens))
    assert counts == [(0, 240 - 2 * 64), (3 * 64, 240 - 3 * 64)]


def test_the_kernels_read_what_was_restored(kernels, launches):
    model = fresh("mistral", 1)
    with shortest_prefix(PAGE):
        assert [cached(model, **question(seed, 66)) for seed in range(3)] == [0, 0, 64]
    assert "checksum" in launches


def test_a_speculating_call_hits_and_leaves_its_reply():
    model = fd.patch(small("llama"))
    first = [
        run(model, **ask(text(), 50, output_scores=False, return_cache=False), speculate=True).sequences
        for _ in range(2)
    ][1]
    call = ask(first, 50, output_scores=False)
    assert run(model, **call, speculate=True).sequences.tolist() == run_stock(model, **call).sequences.tolist()
    assert fd.last_run(model).cached_tokens == 320 and fd.last_run(model).drafted


def test_long_mla_prompts_move_to_the_engine_once_they_repeat(monkeypatch):
    """The very same call stays with the model's own prefill, whose rounding it had."""
    monkeypatch.setattr(route, "LONGEST_MLA_PROMPT", 40)
    model, found = model_of("deepseek_v3"), []
    with shortest_prefix(PAGE):
        for seed, shared in ((0, 66), (0, 66), (1, 66), (1, 66), (2, 66)):
            found.append((cached(model, **question(seed, shared)), "own forward" in str(fd.last_run(model))))
    assert found == [(0, True), (0, True), (0, False), (86, False), (64, False)]


def swap_rows(model):
    weight = model.model.layers[0].self_attn.k_proj.weight.data
    weight[[0, 1]] = weight[[1, 0]]


CHANGES = {
    "a write through .data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data[3, 4].add_(5),
    "two rows swapped": swap_rows,
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(2),
    "another tensor": lambda model: setattr(
        model.model.embed_tokens.weight, "data", -model.model.embed_tokens.weight.data
    ),
    "an attribute": lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_makes_it_miss(change):
    CHANGES[change](model := primed(fresh("llama")))
    assert [cached(model, **question(seed)) for seed in (3, 4)] == [0, 288]


def test_each_adapter_has_prefixes_of_its_own():
    with (model := with_lora(fresh("llama"))).disable_adapter():  # which leaves an attribute behind
        pass
    with primed(model).disable_adapter():
        assert [cached(model, **question(seed)) for seed in (3, 4)] == [0, 288]
    assert cached(model, **question(5)) == 288
    next(each for name, each in model.named_parameters() if "lora_B" in name).data.neg_()
    assert cached(model, **question(6)) == 0


def test_autocast_has_prefixes_of_its_own():
    model = primed(small("llama"))
    with torch.autocast(DEVICE.type, torch.float16):
        run(model, **question(3))
    assert fd.last_run(model).shared_cache and not fd.last_run(model).cached_tokens


def test_a_reply_whose_weights_a_callback_changed_for_a_while_is_not_kept():
    model = fd.patch(fresh("llama"))

    def flip(ids, scores):
        if ids.shape[1] in (LONG + 2, LONG + 9):
            model.model.layers[0].self_attn.v_proj.weight.data.neg_()
        return scores

    replies = [run(model, **ask(text(), 30), logits_processor=[flip]).sequences for _ in range(2)]
    assert cached(model, **ask(replies[1])) == 288


@pytest.mark.parametrize("undone", ["afterwards", "within the call"])
def test_nothing_stays_of_a_call_under_which_another_thread_changed_the_weights(undone):
    model, run_chunk, is_over = fd.patch(fresh("llama")), prefill.run_chunk, threading.Event()
    weight = model.model.layers[0].self_attn.v_proj.weight
    run(model, **question(0))
    (other := threading.Thread(target=is_over.wait, daemon=True)).start()

    def with_other_weights(*args, **kwargs):
        (weight.data if undone == "afterwards" else weight).neg_()
        logits = run_chunk(*args, **kwargs)
        if undone != "afterwards":
            weight.neg_()
        is_over.set()
        other.join()
        return logits

    with mock.patch.object(prefill, "run_chunk", with_other_weights):
        run(model, **question(1))
    if undone == "afterwards":
        weight.data.neg_()
    assert cached(model, **question(2)) == 0


def test_one_prompt_hits_under_adapters_that_alternate():
    model, counts = with_lora(fresh("llama")), []
    for turn in range(6):
        with model.disable_adapter() if turn % 2 else contextlib.nullcontext():
            counts.append(cached(model, **ask(text())))
    assert counts == [0, 0, 0, LONG, LONG, LONG]


def test_a_repeated_call_that_cannot_hit_is_kept_once():
    model, sizes = fd.patch(small("llama")), []
    for _ in range(4):
        run(model, **ragged([LONG, 20]), **steps(2))
        sizes.append(held(model))
    assert 0 == sizes[0] < sizes[1] == sizes[3]


def test_an_assistant_model_s_calls_take_the_salt():
    model, assistant = fd.patch(small("llama")), fd.patch(fresh("llama", 1))
    for seed, salt in enumerate("abc"):
        run(
            model,
            input_ids=question(seed)["input_ids"],
            assistant_model=assistant,
            do_sample=True,
            cache_salt=salt,
            max_new_tokens=2,
        )
        assert fd.last_run(model).loop == "stock" and fd.last_run(assistant).shared_cache and not held(assistant)


def test_a_call_keeps_nothing_more_once_the_model_is_in_training():
    model, run_chunk = fd.patch(fresh("llama")), prefill.run_chunk
    run(model, **question(0))
    with mock.patch.object(prefill, "run_chunk", lambda *args, **kw: (run_chunk(*args, **kw), model.train())[0]):
        run(model, **question(1, new=1))
    assert not held(model)


def test_a_program_that_repeats_nothing_keeps_nothing_and_checks_no_weights(checksums):
    model = small("llama")
    for seed in range(3):
        assert cached(model, **ask(text(seed=seed), do_sample=True, num_return_sequences=2)) == 0
    assert not held(model) and not checksums


@pytest.mark.parametrize(("shared", "expected"), [(255, 0), (256, 256), (287, 256), (288, 288)])
def test_a_hit_is_of_whole_pages_and_at_least_256_tokens(shared, expected):
    model, ids = primed(small("llama")), text()
    ids[0, shared] = 2
    assert cached(model, **ask(ids)) == expected


def test_a_short_prompt_is_never_kept(checksums):
    assert [cached(small("llama"), **ask(text(255))) for _ in range(3)] == [0] * 3 and not checksums


def test_only_calls_with_one_salt_share():
    model = fd.patch(small("llama"))

    def counts(salt):
        return [
            (run(model, **question(seed), cache_salt=salt), fd.last_run(model).cached_tokens)[1] for seed in range(3)
        ]

    for salt in ("ann", "bob", None, "None", "ann ", "\ud800"):
        assert counts(salt) == [0, 0, 288]
    assert all(counts("ann"))


def test_calls_with_other_salts_share_nothing_while_they_run_together():
    model = fd.patch(small("llama"))
    for _ in range(2):
        run(model, **question(0), cache_salt="ann")
    outcomes = together(model, *(question(1, cache_salt=salt, **steps(8)) for salt in ("ann", "bob", "eve")))
    assert [(each.run.cached_tokens, each.run.prefill_tokens) for each in outcomes] == [(288, 32), (0, 320), (0, 320)]
    assert max(each.run.most_calls for each in outcomes) > 1


BATCHES = {
    "one row": lambda: ask(text(70)),
    "a part is cached": lambda: ask(torch.cat([text(66), text(30, 9)], 1)),
    "rows that share": lambda: ragged([70, 90, 80], 66) | steps(2) | DETAILS,
    "a short row among them": lambda: ragged([70, 9, 80], 66) | steps(2) | DETAILS,
    "a new row among them": lambda: ask(torch.cat([text(70), text(70, 8)])),
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("name", "limit"), [("llama", True), ("llama", 70_000), ("gemma3", True), ("qwen3_5_text", True)]
)
def test_the_same_call_again_gives_the_same_bits(name, limit, batch):
    model = fd.patch(model_of(name), prefix_cache=limit)
    with shortest_prefix(PAGE):
        for seed in range(2):
            run(model, **question(seed, 66))
        first, *others = (run(model, **BATCHES[batch](), do_sample=True, output_logits=True) for _ in range(4))
    for each in others:
        assert_same_bits((each.sequences, *each.logits), (first.sequences, *first.logits))
    if limit is True and "short" not in batch:
        assert fd.last_run(model).prefill_tokens == 0


def test_it_stays_within_its_limit_and_evicts_the_least_recently_used():
    model = fd.patch(small("llama"), prefix_cache=400_000)  # for two prompts

    def hit(seed):
        run(model, **ask(text(seed=seed)))
        assert held(model) <= 400_000
        return fd.last_run(model).cached_tokens == LONG

    assert [hit(seed) for seed in (0, 0, 1, 1, 0, 2, 2, 0, 1)] == [0, 0, 0, 0, 1, 0, 0, 1, 0]


def test_as_much_of_a_long_prompt_as_fits_is_kept():
    model = fd.patch(small("llama"), prefix_cache=8 * PAGE * 512 + 100)
    assert [(run(model, **question(seed)), fd.last_run(model).cached_tokens)[1] for seed in range(3)] == [0, 0, 256]


@pytest.mark.parametrize(("total", "free"), [(2_000_000, 10**9), (10**9, 800_000)], ids=["a tenth", "a quarter"])
def test_the_default_limit(monkeypatch, total, free):
    model = fd.patch(small("llama"))
    monkeypatch.setattr(prefix_cache, "total_memory", lambda device: total)
    monkeypatch.setattr(prefix_cache, "free_memory", lambda device: free - held(model))
    for seed in (0, 0, 1, 1, 2, 2):
        run(model, **ask(text(seed=seed)))
    assert 100_000 < held(model) <= 200_000


def test_a_running_call_takes_its_memory_first(monkeypatch):
    model = primed(small("llama"))
    monkeypatch.setattr(prefix_cache, "free_memory", lambda device: 600_000)
    compare(model, **ragged([20] * 4), **steps(2))
    assert held(model)
    compare(model, **ragged([200] * 8), **steps(2))
    assert not held(model)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_call_that_runs_out_of_memory_empties_it_and_goes_on(monkeypatch, name):
    """T5 stands for another model in the same program, whose encoder runs before our loop."""
    holder, model = primed(small("llama")), fd.patch(small(name))
    owner, method = (prefill, "run_chunk") if name == "llama" else (type(model.encoder), "forward")
    own = getattr(owner, method)

    def needing_it_all(*args, **kwargs):
        if held(holder):
            raise torch.OutOfMemoryError("no room")
        return own(*args, **kwargs)

    with mock.patch.object(owner, method, needing_it_all):
        actual = run(model, input_ids=text(9))
    assert actual.tolist() == run_stock(model, input_ids=text(9)).tolist() and not held(holder)


def pages_of(model):
    cache = registry.graph_cache_of(patching.generators(model)[0]).prefixes
    return [weakref.ref(each) for entry in cache._entries for each in entry.tensors()]


@pytest.mark.parametrize("how", ["unpatch", "delete", "train", "switch off", "a lower limit"])
def test_what_frees_it(how):
    model = primed(with_lora(fresh("llama")))
    pages = pages_of(model)
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        if how == "delete":
            del model
            gc.collect()
        elif how in ("unpatch", "train"):
            fd.unpatch(model) if how == "unpatch" else model.train()
        else:
            fd.patch(model, prefix_cache=how == "a lower limit" and 1000)
        assert pages and not any(each() is not None for each in pages)


@pytest.mark.parametrize(("option", "expected"), [(True, 0), (10**6, 288), (1e6, 288), (False, 0), (0, 0)])
def test_in_training_mode_only_a_size_switches_it_on(checksums, option, expected):
    with fd.patched(model := fresh("llama").train(), prefix_cache=option):
        for seed in range(3):
            run(model, **question(seed))
        assert fd.last_run(model).cached_tokens == expected and bool(checksums) == bool(held(model)) == bool(expected)


def test_explain_and_warm_up_leave_no_trace():
    model = fd.patch(small("llama"))
    for _ in range(2):
        fd.explain(model, **question(0))
    fd.warm_up(model, **question(0, max_new_tokens=1, min_new_tokens=1))
    primed(model)


def test_the_report_tells():
    used = fd.last_run(primed(small("llama")))
    assert "288 prompt tokens" in str(used) and pickle.loads(pickle.dumps(used)).cached_tokens == 288


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prefix_cache": "8GB"}, TypeError, "True, False or a number of bytes"),
        ({"prefix_cache": None}, TypeError, "True, False or a number of bytes"),
        ({"prefix_cache": -1}, ValueError, "`prefix_cache` must be a whole number"),
        ({"prefix_cache": 0.1}, ValueError, "`prefix_cache` must be a whole number"),
        ({"prefix_cache": 2**20, "fast_forward": False}, ValueError, "needs `fast_forward=True`"),
    ],
)
def test_a_bad_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        fd.patch(small("llama"), **options)
    assert registry.options_of(small("llama")) is None


@pytest.mark.parametrize(
    ("salt", "error"), [(7, TypeError), (["a", "b"], TypeError), (b"a", TypeError), ("", ValueError)]
)
def test_a_bad_salt_is_refused(salt, error):
    with pytest.raises(error, match="`cache_salt`"):
        run(fd.patch(small("llama")), **ask(text(4)), cache_salt=salt)


def test_a_salt_reaches_it_through_a_pipeline_s_config():
    model, config = primed(small("llama")), hf.GenerationConfig(max_new_tokens=2, cache_salt="ann")
    model.generate(question(3)["input_ids"], generation_config=config)
    assert fd.last_run(model).cached_tokens == 0
