import copy

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.ops.device_profile import profile_of
from hf_fastdecode.runner import warming

from ..engine.threads import together
from ..helpers import DEVICE, ON_GPU, random_state
from ..models import VOCAB, Spy, in_the_stock_loop, prompts, run
from ..speculation.heads import with_head
from .helpers import assert_fast, compare, fresh, inputs_for, steps, tensors_of, with_lora
from .test_mid_call_fallbacks import built

launch = pytest.importorskip("hf_fastdecode.kernels.launch")

CHAT = {"do_sample": True, "repetition_penalty": 1.1, "top_p": 0.9}


@pytest.fixture(autouse=True)
def fewer_shapes(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(warming.prefill, "MOST_TOKENS", 64)
        monkeypatch.setattr(warming, "SHARING_ROWS", 16)


@pytest.fixture
def variants(replayed_on_references, monkeypatch):
    """Of all kernels that have been launched."""
    found, call = set(), launch.Launch.__call__

    def record(self, *args):
        found.add((self.kernel.__name__, repr([*map(launch._describe, args + self.fixed), self.size])))
        call(self, *args)

    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "triton")
    monkeypatch.setattr(launch.Launch, "__call__", record)
    return found


@pytest.mark.parametrize(
    "mode", [{}, CHAT | {"num_return_sequences": 3}, {"num_beams": 2}], ids=["greedy", "samples", "beams"]
)
@pytest.mark.parametrize("name", ["llama", "bart", "qwen3_5_text"])
def test_later_calls_capture_nothing(captures, name, mode):
    model = fd.patch(built(name)[0] if name == "qwen3_5_text" else fresh(name, 1))
    fd.warm_up(model, **prompts(3), **mode)
    count = len(captures)
    for rows, length in [(1, 3), (2, 20), (3, 9)]:
        compare(model, "", **prompts(rows, length), **mode, **steps(3))
        assert fd.last_run(model).cuda_graph
    run(model, **prompts(3), **mode, max_new_tokens=[1, 5, 9])
    assert len(captures) == count > 0


def test_a_text_model_needs_no_inputs_and_its_threads_then_compile_and_capture_nothing(captures, variants):
    model = fd.patch(fresh("llama", 1))
    fd.warm_up(model, **CHAT)
    count, known = len(captures), set(variants)
    call = CHAT | {"max_new_tokens": 3, "eos_token_id": None}
    for temperatures in ([0.7], [0.7, 0.7], [0.7, 0.5, 0.9]):
        outcomes = together(
            model, *(call | prompts(1, 5 + i) | {"temperature": each} for i, each in enumerate(temperatures))
        )
        assert [each.run.most_calls for each in outcomes] == [len(temperatures)] * len(temperatures)
    assert len(captures) == count and variants == known and {"sample", "lay_out"} <= {name for name, _ in known}


@pytest.mark.parametrize(
    "mode",
    [{"num_beams": 2}, {"do_sample": True, "seed": [1, 2], "output_logprobs": True}, {"logits_processor": [Spy()]}],
    ids=["beams", "seeds", "callback"],
)
def test_later_calls_compile_nothing(variants, mode):
    model = fd.patch(fresh("llama", 1))
    fd.warm_up(model, **prompts(), **mode)
    known = set(variants)
    run(model, **prompts(2, 7), **mode, max_new_tokens=3 if "num_beams" in mode else [1, 4])
    assert variants == known and known


@pytest.mark.parametrize("mode", [{"do_sample": True, "top_k": 0}, {"num_beams": 2}], ids=["sampling", "beams"])
def test_no_smaller_batch_compiles_anything(variants, monkeypatch, mode):
    card = profile_of(DEVICE)._replace(multiprocessors=4, l2_bytes=10 * VOCAB)  # so that 7 rows pass each threshold
    for module in ("ops.scoring.launcher", "ops.beams.launcher"):
        monkeypatch.setattr(f"hf_fastdecode.{module}.profile_of", lambda device: card)
    monkeypatch.setattr("hf_fastdecode.ops.beams.launcher._MANY_CANDIDATES", 4)
    model = fd.patch(fresh("llama", 1))
    fd.warm_up(model, **prompts(7), **mode)
    known = set(variants)
    for rows in range(1, 7):
        run(model, **prompts(rows), **mode, max_new_tokens=2)
    assert variants == known and ("merge_candidates" in dict(known)) == ("num_beams" in mode)


@pytest.mark.parametrize("drafter", ["n-grams", "model"])
def test_each_number_of_drafts_is_captured(captures, drafter):
    model = fd.patch(fresh("llama", 1))
    call = {"speculate": drafter == "n-grams" or fresh("mistral", 1), "max_new_tokens": 60, "eos_token_id": None}
    fd.warm_up(model, **call)
    count = len(captures)
    for tokens in (None, 1, 3, 7):
        run(model, **prompts(1), **call | {"max_new_tokens": 12}, speculate_tokens=tokens)
    assert len(captures) == count and fd.last_run(model).drafted


@pytest.mark.parametrize("name", ["llama with EAGLE", "qwen3_5_text with MTP", "gemma4_text with an assistant"])
def test_a_head_s_prefills_and_steps_are_captured(captures, monkeypatch, name):
    monkeypatch.setattr("hf_fastdecode.runner.prefill.MOST_TOKENS", 32)
    model, head = with_head(name)
    fd.warm_up(fd.patch(model), **(call := {"speculate": head, "max_new_tokens": 50, "eos_token_id": None}))
    count = len(captures)
    for length, tokens in ((3, None), (40, 2), (64, 7)):
        run(model, **prompts(1, length), **call, speculate_tokens=tokens)
    assert len(captures) == count and fd.last_run(model).drafted


class Refusing:
    def __call__(self, *args, **kwargs):
        raise AssertionError("The caller's code ran.")

    put = end = __call__


@pytest.mark.parametrize("route", ["replayed", "hooked", "stock loop", "exact"])
def test_it_changes_nothing_else(route):
    model, inputs, refusing = fd.patch(fresh("llama", 1), fast_forward=route != "exact"), prompts(1), Refusing()
    cache = hf.DynamicCache(config=model.config)
    with torch.no_grad():
        model(inputs["input_ids"][:, :2], past_key_values=cache)
    if route == "hooked":
        model.lm_head.register_forward_hook(refusing)
    if route == "stock loop":
        in_the_stock_loop(model)
    before, state = copy.deepcopy([tensors_of(cache), inputs]), random_state()
    callbacks = {"logits_processor": [refusing], "stopping_criteria": [refusing], "prefix_allowed_tokens_fn": refusing}
    assert fd.warm_up(model, **inputs, **CHAT, **callbacks, streamer=refusing, past_key_values=cache) is None
    torch.testing.assert_close([tensors_of(cache), inputs], before, rtol=0, atol=0)
    assert torch.equal(random_state(), state) and fd.last_run(model) is None


def test_a_call_gives_the_same_bits_with_a_warm_up_and_without():
    call = prompts() | CHAT | {"return_dict_in_generate": True, "output_logits": True}
    cold, warm = fd.patch(fresh("llama")), fd.patch(fresh("llama"))
    fd.warm_up(warm, **call)
    torch.testing.assert_close(run(warm, **call).logits, run(cold, **call).logits, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["whisper", "lora"])
def test_through_a_wrapper(captures, name):
    model = fd.patch(with_lora(fresh("llama", 1)) if name == "lora" else fresh(name, 1))
    fd.warm_up(model, **inputs_for(model))
    count = len(captures)
    run(model, **inputs_for(model), min_new_tokens=3)
    assert_fast(model)
    assert len(captures) == count


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"Call `patch\(model\)` first"):
        fd.warm_up(fresh("llama", 1))
    with pytest.raises(ValueError, match="`warm_up` needs its `input_features`"):
        fd.warm_up(fd.patch(fresh("whisper", 1)))
    with pytest.raises(ValueError, match="temperatur"):
        fd.warm_up(fd.patch(fresh("llama", 1)), temperatur=0.5)
