"""What the fused loops do not offer runs in the stock loop, and `last_run` says so."""

import functools
import inspect

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.generation import call

from ..models import EOS, assert_same_output, build, in_the_stock_loop, prompts, run, run_patched, tiny

pytestmark = pytest.mark.every_transformers

STOCK_ONLY = [
    ({"prompt_lookup_num_tokens": 2}, "assisted generation has a loop of its own"),
    ({"custom_generate": lambda model, input_ids, **_: input_ids}, "`custom_generate` was given"),
]


def sequences(output):
    return getattr(output, "sequences", output)


@pytest.mark.parametrize(("settings", "reason"), STOCK_ONLY, ids=range(2))
def test_the_stock_loop_runs_with_a_reason_unless_strict(settings, reason):
    model, inputs = tiny("llama"), {**prompts(1), "do_sample": True, "top_p": 0.9, **settings}
    expected = run(model, **inputs)
    actual = run(fd.patch(model), **inputs)
    assert type(actual) is type(expected) and torch.equal(sequences(actual), sequences(expected))
    assert fd.last_run(model).loop == "stock" and reason in fd.last_run(model).reasons[0]
    with pytest.raises(RuntimeError, match=f"strict=True.*{reason}"):
        run(fd.patch(model, strict=True), **inputs)


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
def test_the_stock_loop_uses_fused_processors_and_honours_penalties(backend, mode):
    model = tiny("llama")
    inputs = {
        **prompts(),
        **mode,
        "do_sample": True,
        "top_k": [20, 30],
        "frequency_penalty": -2.0,
        "repetition_penalty": 1.2,
    }
    expected = run_patched(model, **inputs)
    actual = run(model := fd.patch(in_the_stock_loop(build("llama"))), **inputs)
    assert torch.equal(actual, expected) and fd.last_run(model).loop == "stock"
    assert "TopKLogitsWarper" in fd.last_run(model).fused


def test_an_assisted_call_honours_the_presence_penalty():
    model, inputs = tiny("llama"), {**prompts(1), "presence_penalty": -9.0, "suppress_tokens": [EOS]}
    expected = run_patched(model, **inputs)
    assert not torch.equal(expected, run(model, **prompts(1), suppress_tokens=[EOS]))
    fd.patch()
    assert_same_output(run(model, **inputs, assistant_model=build("llama"), num_assistant_tokens=3), expected)
    assert fd.last_run(model).loop == "stock"


@pytest.mark.parametrize("method", ["_sample", "_has_unfinished_sequences"])
def test_a_model_that_changes_the_loop_keeps_its_change(method):
    def own(self, *args, **kwargs):
        raise LookupError("the override ran")

    model = build("llama")
    model.__class__ = type("Custom", (type(model),), {method: own})
    with pytest.raises(LookupError, match="the override ran"):
        run(fd.patch(model), **prompts())
    assert fd.last_run(model).loop == "stock" and "Custom" in fd.last_run(model).reasons[0]


def test_synced_gpus(tmp_path):
    model = tiny("llama")
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        expected = run(model, **prompts(), do_sample=True, synced_gpus=True)
        assert_same_output(run(fd.patch(model), **prompts(), do_sample=True, synced_gpus=True), expected)
    finally:
        torch.distributed.destroy_process_group()
    assert "`synced_gpus` is on" in fd.last_run(model).reasons[0]


def test_a_loop_with_an_unknown_signature_runs_as_it_is_with_one_warning(monkeypatch):
    model, stock = tiny("llama"), hf.GenerationMixin._sample
    expected = run(model, **prompts())
    monkeypatch.setattr(
        hf.GenerationMixin, "_sample", lambda self, ids, novelty=0, **kwargs: stock(self, ids, **kwargs)
    )
    with fd.patched(model), pytest.warns(UserWarning, match="does not know") as caught:
        for _ in range(2):
            assert_same_output(run(model, **prompts()), expected)
    assert len(caught) == 1 and fd.last_run(model).loop == "stock"


def renamed(name):
    """A release that has given one of its methods' parameters another name."""
    stock = getattr(hf.GenerationMixin, name)
    signature = inspect.signature(stock)
    kept = [
        each for each in signature.parameters.values() if each.name not in ("is_encoder_decoder", "logits_processor")
    ]
    method = functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs))
    method.__signature__ = signature.replace(parameters=[each for each in kept if each.kind != each.VAR_KEYWORD])
    return method


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("name", ["_update_model_kwargs_for_generation", "_get_logits_processor"])
def test_a_release_whose_helpers_no_longer_fit_runs_as_it_is_with_one_warning(monkeypatch, name, mode):
    model = tiny("llama")
    expected = run(model, **prompts(), **mode)
    monkeypatch.setattr(call, "_warned", set())
    monkeypatch.setattr(hf.GenerationMixin, name, renamed(name))
    with fd.patched(model), pytest.warns(UserWarning, match="does not know") as caught:
        for _ in range(2):
            assert_same_output(run(model, **prompts(), **mode), expected)
        with pytest.raises(ValueError, match=r"`output_logprobs`.*does not know"):
            run(model, **prompts(), **mode, output_logprobs=True)
    assert len(caught) == 1 and fd.last_run(model).loop == "stock"


def test_a_release_that_has_renamed_its_loop(monkeypatch):
    model, modes = tiny("llama"), hf.generation.utils.GENERATION_MODES_MAPPING
    expected = run(model, **prompts())
    monkeypatch.setattr(call, "_warned", set())
    monkeypatch.setattr(hf.GenerationMixin, "_decode", hf.GenerationMixin._sample, raising=False)
    monkeypatch.delattr(hf.GenerationMixin, "_sample")
    for mode in [mode for mode, name in modes.items() if name == "_sample"]:
        monkeypatch.setitem(modes, mode, "_decode")
    with fd.patched(model), pytest.warns(UserWarning, match="does not know"):
        assert_same_output(run(model, **prompts()), expected)
        with pytest.raises(ValueError, match="`presence_penalty`"):
            run(model, **prompts(), presence_penalty=1.0)


def test_a_release_before_5_17_says_why_it_is_not_replayed(monkeypatch):
    monkeypatch.setattr("hf_fastdecode.hf.loops.transformers.__version__", "5.16.1")  # which need not be `hf`
    model = tiny("llama")
    expected = run(model, **prompts())
    assert_same_output(run(fd.patch(model), **prompts()), expected)
    assert fd.last_run(model).loop == "fused" and "needs transformers 5.17, not 5.16.1" in fd.last_run(model).reasons[0]


@pytest.mark.parametrize("helper", ["assistant", "lookup"])
@pytest.mark.parametrize(
    "mode", [{}, {"do_sample": True, "top_p": 0.8, "temperature": 0.7}], ids=["greedy", "sampling"]
)
def test_assisted_decoding_is_stock_s(helper, mode):
    model, inputs = tiny("llama"), {**prompts(1), **mode, "repetition_penalty": 1.1, "max_new_tokens": 12}

    def assisted():
        helped = {"assistant_model": build("qwen3")} if helper == "assistant" else {"prompt_lookup_num_tokens": 2}
        return run(model, **inputs, **helped)

    expected = assisted()
    with fd.patched(fast_forward=False):
        assert_same_output(assisted(), expected)
    assert fd.last_run(model).loop == "stock"


def test_a_custom_loop_cannot_lose_a_configured_setting():
    config = hf.GenerationConfig(presence_penalty=1.0, max_new_tokens=2)
    with pytest.raises(ValueError, match="`presence_penalty`"):
        fd.patch(tiny("llama")).generate(**prompts(), generation_config=config, **STOCK_ONLY[1][0])
