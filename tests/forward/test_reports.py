"""Warnings, `require_graph`, `explain`, and the first line of a printed `Run`."""

import contextlib
import copy
import dataclasses
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.runner import graphs

from .. import architectures
from ..helpers import DEVICE, ON_GPU, random_state
from ..models import FAMILIES, Spy, in_the_stock_loop, prompts, run, tokenizer
from .helpers import CACHE, DETAILS, assert_alike, assert_fast, compare, fresh, inputs_for, small, steps, with_lora

pytestmark = pytest.mark.every_transformers
STOCK_LOOP = {"prompt_lookup_num_tokens": 2, "max_matching_ngram_size": 1}


@pytest.fixture
def warned(caplog):
    return lambda: [
        each.getMessage() for each in caplog.records if (each.name, each.levelno) == ("hf_fastdecode", logging.WARNING)
    ]


def summary(model):
    return str(fd.last_run(model)).splitlines()[0].removeprefix("fast path:").strip()


def watch(*args):
    pass


def hooked(model):
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(watch, always_call=True)
    return model


def hooking_at(length, model):
    def processor(input_ids, scores):
        if input_ids.shape[1] == length:
            model.lm_head.register_forward_hook(watch)
        return scores

    return {"logits_processor": [processor]}


def test_one_warning_for_each_model_and_reason(warned):
    first, second = fresh("llama"), fresh("llama")
    calls = [(first, {}), (first, {"use_cache": False}), (first, STOCK_LOOP), (second, {"use_cache": False})]
    for count, (model, keywords) in enumerate(calls):
        for _ in range(2):
            with fd.patched(model):
                run(model, **prompts(1), **steps(3), **keywords)
        assert len(warned()) == count
        assert not count or (fd.last_run(model).reasons[0] in warned()[-1] and "LlamaForCausalLM" in warned()[-1])


def test_a_fallback_in_mid_call_warns_once_wherever_it_comes(warned):
    model = fd.patch(fresh("llama"))
    for length in (7, 8):
        run(model, **prompts(), **steps(6), **hooking_at(length, model))
        model.lm_head._forward_hooks.clear()
    assert len(warned()) == 1 and "After 3 tokens" in warned()[0]
    assert summary(model).startswith("in part")


@pytest.mark.parametrize("keywords", [{}, STOCK_LOOP], ids=["fused", "stock"])
def test_no_warning_without_the_fast_forward(warned, keywords):
    run(model := fd.patch(hooked(fresh("llama")), fast_forward=False), **prompts(1), **keywords)
    assert not warned() and summary(model).startswith("no, ")


@pytest.mark.skipif(ON_GPU, reason="needs the CPU")
def test_the_cpu_warns_of_nothing_and_counts_as_replayed_only_when_forced(warned, monkeypatch):
    monkeypatch.setattr(graphs, "can_capture", lambda device: False)
    run(model := fd.patch(fresh("llama"), require_graph=True), **prompts(), **steps(3))
    assert summary(model).startswith("yes") and not fd.last_run(model).cuda_graph
    monkeypatch.delenv("HF_FASTDECODE_BACKEND")
    with pytest.raises(RuntimeError, match="the inputs are on cpu"):
        run(model, **prompts())
    run(fd.patch(model), **prompts())
    assert not warned() and summary(model) == "no, the forward ran eagerly"


@pytest.mark.gpu
@pytest.mark.skipif(CACHE != "cache", reason="this release takes inputs on the model's device only")
def test_inputs_that_were_left_on_the_cpu(warned):
    run(fd.patch(fresh("llama")), **{name: value.cpu() for name, value in prompts().items()})
    assert "move them to `model.device`" in warned()[0]


def test_a_reason_names_every_cause_with_its_author_and_remedy():
    model = fd.patch(hooked(fresh("llama", attention_dropout=0.1)).train())
    model.lm_head.forward = lambda inputs: torch.nn.Linear.forward(model.lm_head, inputs)
    run(model, **prompts(), use_cache=False)
    for part in (
        "`model.layers.0.mlp` (like 1 more) has a hook with `always_call=True` (register it",
        "`model.layers.0.self_attn` (like 1 more) is in training mode",
        "`model.eval()`",
        f"the `forward` of `lm_head` has been replaced with `{__name__}.<lambda>`",
        "(pass `use_cache=True`)",
    ):
        assert part in fd.last_run(model).reasons[0]
    run(in_the_stock_loop(model), **prompts())
    assert "overrides `_has_unfinished_sequences`" in fd.last_run(model).reasons[0]
    assert summary(model) == "no, the stock loop ran"


@pytest.mark.parametrize(
    ("name", "count", "line"),
    [("llama", 3, "yes, the forward was replayed"), ("bart", 1, "yes, with no step to replay")],
)
def test_require_graph_lets_a_fast_call_run(name, count, line, warned):
    with fd.patched(model := small(name), require_graph=True):
        run(model, **prompts(), **steps(count))
    assert summary(model) == line and not warned()


@pytest.mark.parametrize(
    ("make", "keywords", "because"),
    [
        (lambda: hooked(fresh("llama")), lambda model: {}, "has a hook"),
        (lambda: in_the_stock_loop(fresh("llama")), lambda model: {}, "overrides"),
        (
            lambda: fresh("llama"),
            lambda model: {"prompt_lookup_num_tokens": 2, "max_matching_ngram_size": 1},
            "assisted generation",
        ),
        (lambda: architectures.build("bloom")[0], lambda model: {}, "reads `attention_mask` itself"),
        (lambda: fresh("llama"), lambda model: hooking_at(7, model), "changed the model during the call"),
    ],
    ids=["at once", "stock loop", "assisted", "in the proof", "in mid-call"],
)
def test_require_graph_raises_where_the_forward_would_run_eagerly(make, keywords, because):
    model = fd.patch(make(), require_graph=True)
    with pytest.raises(RuntimeError, match=f"require_graph=True.*{because}"):
        run(model, **prompts(1), **steps(6), **keywords(model))
    assert_alike(run(fd.patch(model), **prompts(1)), run(make(), **prompts(1)))


def test_strict_still_allows_an_eager_forward():
    run(model := fd.patch(hooked(fresh("llama")), strict=True), **prompts())
    assert fd.last_run(model).loop == "fused"


@pytest.mark.parametrize(("flags", "error"), [({"fast_forward": False}, ValueError), ({"require_graph": 1}, TypeError)])
def test_require_graph_is_checked(flags, error):
    with pytest.raises(error, match="require_graph"):
        fd.patch(**{"require_graph": True} | flags)
    assert "__wrapped__" not in vars(hf.GenerationMixin._sample)


def on_a_gpu(used):
    reasons = tuple(each for each in used.reasons if "HF_FASTDECODE_BACKEND" not in each)
    return dataclasses.replace(used, backend="triton", reasons=reasons)


def assert_explained(model, inputs, monkeypatch, *, given=True, **keywords):
    with monkeypatch.context() as patch:
        patch.delenv("HF_FASTDECODE_BACKEND", raising=False)
        explained = fd.explain(model, **inputs if given else {}, **keywords)
    fd.patch(model).generate(**inputs, **keywords)
    assert explained == on_a_gpu(fd.last_run(model))
    return explained


@pytest.mark.parametrize("name", FAMILIES)
def test_explain_foretells_every_family(name, monkeypatch):
    model = small(name)
    explained = assert_explained(model, inputs_for(model), monkeypatch, given=name == "whisper", **steps(3))
    assert explained.cuda_graph and not explained.reasons


@pytest.mark.parametrize(
    "keywords",
    [
        {"do_sample": True, "typical_p": 0.5, "presence_penalty": 1.0},
        {"num_beams": 2, "no_repeat_ngram_size": 2},
        {"do_sample": True, "temperature": [1.0]},
        {"stop_strings": "never", "tokenizer": tokenizer()},
        {"use_cache": False},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"custom_generate": lambda model, input_ids, **_: input_ids},
        STOCK_LOOP | {"do_sample": True},
        steps(1),
    ],
    ids=range(9),
)
def test_explain_foretells_a_call(keywords, monkeypatch):
    assert_explained(small("llama"), prompts(1), monkeypatch, given=False, **steps(3) | keywords)


@pytest.mark.parametrize(
    ("make", "because"),
    [
        (lambda: hooked(fresh("llama")), "has a hook"),
        (lambda: fresh("llama", head_dim=520), "up to 512"),
        (lambda: fresh("phi3", original_max_position_embeddings=9), "After 5 tokens"),
        (lambda: with_lora(fresh("llama"), lora_dropout=0.1, task_type="CAUSAL_LM").train(), "`disable_dropout=True`"),
    ],
    ids=range(4),
)
def test_explain_foretells_a_fallback(make, because, monkeypatch):
    assert because in assert_explained(make(), prompts(1), monkeypatch, **steps(8)).reasons[0]


def test_explain_follows_the_patch_s_options_and_raises_for_none_of_them():
    assert not fd.explain(fd.patch(small("llama"), fast_forward=False)).cuda_graph
    assert fd.explain(fd.patch(small("llama"), strict=True, require_graph=True), **STOCK_LOOP).loop == "stock"


def test_explain_makes_as_many_prompts_as_there_are_settings():
    assert fd.explain(small("llama"), presence_penalty=[1, 2, 3], logit_bias=[{}, {}, {4: 1}]).cuda_graph


def test_explain_changes_nothing(warned, captures):
    model, methods, spy = with_lora(fresh("bart"), task_type="SEQ_2_SEQ_LM"), dict(vars(hf.GenerationMixin)), Spy()
    cache = run(model, **prompts(), **steps(2), **DETAILS)[CACHE]
    streamer = hf.TextIteratorStreamer(tokenizer())
    before, state, cached = pickle.dumps(model.get_base_model().generation_config), random_state(), copy.deepcopy(cache)

    callbacks = {"streamer": streamer, "logits_processor": [spy], "stopping_criteria": [spy]}
    assert fd.explain(model, **prompts(), **{CACHE: cache}, **callbacks, do_sample=True).cuda_graph
    assert "`adapter_names`" in fd.explain(model, **prompts(), adapter_names=["default", "__base__"]).reasons[0]
    assert "training mode" in fd.explain(model.train(), do_sample=True).reasons[0]

    assert_alike(cache, cached)
    assert not (spy.seen or warned() or captures or fd.last_run(model)) and streamer.text_queue.empty()
    assert torch.equal(random_state(), state) and pickle.dumps(model.get_base_model().generation_config) == before
    assert dict(vars(hf.GenerationMixin)) == methods
    run(fd.patch(model.eval()), **prompts(), **steps(3))
    assert_fast(model)


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (lambda: small("whisper"), {}, "needs its `input_features`"),
        (lambda: small("llama"), {"presence_penalty": "high"}, "`presence_penalty` must be"),
        (lambda: small("llama"), {"temprature": 1.0}, "temprature"),
        (lambda: torch.nn.ReLU().to(DEVICE), {}, "got a ReLU"),
    ],
    ids=range(4),
)
def test_explain_names_a_bad_argument(model, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fd.explain(model(), **keywords)


def test_each_thread_reads_its_own_report():
    model, barrier = fd.patch(small("llama")), threading.Barrier(2)

    def prefilled(length):
        run(model, **prompts(1, length))
        barrier.wait()
        return fd.last_run(model).prefill_tokens

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(prefilled, (4, 9))) == [4, 9]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, model, **prompts(1, 7)).result()
    with ThreadPoolExecutor(1) as pool:  # a thread that has made no call
        assert pool.submit(fd.last_run, model).result().prefill_tokens == 7


def test_guidance_of_beams_is_reported_as_partly_eager(warned, monkeypatch):
    model, call = small("llama"), steps(3) | {"guidance_scale": 1.5, "num_beams": 2}
    assert "`guidance_scale`" in assert_explained(model, prompts(1), monkeypatch, **call).reasons[0]
    assert summary(model).startswith("in part") and "`guidance_scale`" in warned()[0]
    with pytest.raises(RuntimeError, match=r"require_graph=True.*`guidance_scale`"):
        run(fd.patch(model, require_graph=True), **prompts(1), **call)


@contextlib.contextmanager
def sharded(tmp_path):
    backend = "nccl" if ON_GPU else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        yield pytest.importorskip("torch.distributed.fsdp").fully_shard(fresh("llama")), {"synced_gpus": False}
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("feature", ["`adapter_names`", "aLoRA", "FSDP"])
def test_a_hook_that_a_library_has_set_is_named_by_its_feature(feature, tmp_path):
    if feature == "FSDP":
        context = sharded(tmp_path)
    else:
        settings = {"alora_invocation_tokens": [9]} if feature == "aLoRA" else {}
        keywords = {} if settings else {"adapter_names": ["default", "__base__"]}
        context = contextlib.nullcontext((with_lora(fresh("llama"), task_type="CAUSAL_LM", **settings), keywords))
    with context as (model, keywords):
        compare(model, feature, **prompts(), **steps(3), **keywords)
    assert "remove it" not in fd.last_run(model).reasons[0]
