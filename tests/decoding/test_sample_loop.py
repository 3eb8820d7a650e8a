import copy

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import hf_fastdecode as fd

from ..helpers import DEVICE, INF, randint, tensor
from ..models import EOS, VOCAB, Spy, assert_as_stock, assert_same_output, build, prompts, run, run_patched, tiny

pytestmark = pytest.mark.every_transformers

DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
ENDS = list(range(EOS, VOCAB, 5))
CHECKPOINT = {
    "no_repeat_ngram_size": 2,
    "bad_words_ids": [[7], [9, 11], [3, 4, 5], *[[token, token] for token in range(12, VOCAB)]],
    "sequence_bias": [[[5], 2.0], [[5, 6], 9.0], [[5, 6, 8], 9.0], [[6, 8], -1.0]],
    "suppress_tokens": [10, 20, 30, 1000],
    "begin_suppress_tokens": list(range(32, VOCAB)),
    "forced_bos_token_id": 5,
    "forced_eos_token_id": [EOS, 3],
    "min_length": 8,
    "repetition_penalty": 1.2,
}
RARER = {
    "encoder_repetition_penalty": 1.5,
    "encoder_no_repeat_ngram_size": 2,
    "exponential_decay_length_penalty": (2, 1.4),
    "remove_invalid_values": True,
    "renormalize_logits": True,
}
GRID = [
    {},
    {"repetition_penalty": 1.8, "min_new_tokens": 3, "eos_token_id": ENDS},
    CHECKPOINT,
    {"do_sample": True},
    {"do_sample": True, "top_k": 0, "temperature": 1.5, "eos_token_id": ENDS, "num_return_sequences": 2},
    {"do_sample": True, "top_k": 12, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3},
    {"do_sample": True, "top_k": 0, "top_p": 0.8, "min_p": 0.1, "use_cache": False},
    {"do_sample": True, "top_k": 20, **CHECKPOINT},
    RARER,
    {"do_sample": True, "top_k": 30, "typical_p": 0.9, "epsilon_cutoff": 0.01, "eta_cutoff": 0.05, **RARER},
]


@pytest.mark.every_triton
@pytest.mark.parametrize("settings", GRID, ids=range(len(GRID)))
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_tokens_are_stock_s(backend, launches, name, settings):
    assert_as_stock(tiny(name), **prompts(), **settings)
    report = fd.last_run(tiny(name))
    assert report.backend == backend and not report.unfused
    assert "write_scores" not in launches


@pytest.mark.parametrize("settings", [GRID[0], GRID[1], GRID[5], GRID[7], GRID[9]], ids=range(5))
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_scores_and_logits_are_stock_s(backend, name, settings):
    assert_as_stock(tiny(name), **prompts(), **settings, **DETAILS)


@given(
    seed=st.integers(0, 2**32),
    settings=st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.floats(0.2, 3),
            "top_k": st.integers(0, 80),
            "top_p": st.floats(0.05, 1),
            "min_p": st.floats(0, 0.9),
            "typical_p": st.floats(0.3, 0.99),
            "epsilon_cutoff": st.floats(1e-4, 0.3),
            "eta_cutoff": st.floats(1e-4, 0.3),
            "repetition_penalty": st.floats(0.5, 2),
            "renormalize_logits": st.booleans(),
        },
    ),
)
def test_any_sampling_settings(backend, seed, settings):
    assert_as_stock(tiny("llama"), global_seed=seed, **prompts(), do_sample=True, max_new_tokens=3, **settings)


def test_a_sequence_bias_as_long_as_the_row_follows_the_installed_release(backend):
    assert_as_stock(tiny("llama"), inputs=tensor([[5]]), sequence_bias=[[[5, 6], 50.0]], max_new_tokens=2)


def test_sequences_outgrow_their_first_buffer():
    model = tiny("llama")
    assert_as_stock(model, **prompts(), do_sample=True, max_new_tokens=300, min_new_tokens=300)
    assert run_patched(model, **prompts(), max_new_tokens=10**12, eos_token_id=list(range(VOCAB))).shape == (2, 6)


def test_an_unknown_processor_sees_what_it_sees_in_stock(backend):
    ours, theirs, settings = Spy(), Spy(), {**GRID[5], "epsilon_cutoff": 0.01}
    assert_as_stock(
        tiny("llama"), {"logits_processor": [ours]}, {"logits_processor": [theirs]}, **prompts(), **settings
    )
    torch.testing.assert_close(ours.seen, theirs.seen, rtol=0, atol=0)
    assert all(ids.is_contiguous() for ids, _ in ours.seen)
    report = fd.last_run(tiny("llama"))
    assert report.unfused == ("Spy",)
    assert report.fused == (
        "RepetitionPenaltyLogitsProcessor",
        "TemperatureLogitsWarper",
        "TopKLogitsWarper",
        "TopPLogitsWarper",
        "EpsilonLogitsWarper",
    )


def test_a_subclass_of_a_known_processor_runs_its_own_code(backend):
    class Contrary(hf.TemperatureLogitsWarper):
        def __call__(self, input_ids, scores):
            return -scores

    assert_as_stock(tiny("llama"), **prompts(), logits_processor=[Contrary(0.5)])


def test_a_processor_that_is_changed_in_mid_call(backend):
    def schedule(warper):
        def heat(input_ids, scores):
            warper.temperature = 0.01 if input_ids.shape[1] < 7 else 50.0
            return scores

        return {"logits_processor": [heat, warper]}

    stock = hf.TemperatureLogitsWarper
    for warper in (stock(1.0), fd.FusedSamplingLogitsWarper()):
        assert_as_stock(tiny("llama"), schedule(warper), schedule(stock(1.0)), **prompts(), do_sample=True)


def test_a_filter_before_the_argmax_splits_ties_as_it_does_alone(backend):
    def level(input_ids, scores):
        return torch.zeros_like(scores)

    processors = [level, fd.FastTopPLogitsWarper(0.3)]
    assert_as_stock(tiny("llama"), **prompts(), logits_processor=processors, max_new_tokens=2)


def test_guidance_and_prefix_constraints(backend):
    inputs = {"inputs": randint(VOCAB, 1, 4, low=3), "guidance_scale": 1.5, "do_sample": True}
    assert_as_stock(tiny("llama"), **inputs, prefix_allowed_tokens_fn=lambda row, ids: [4, 5, 6, int(ids[-1])])


class Recorder(hf.generation.BaseStreamer, hf.StoppingCriteria):
    """Stops row r at length 7 + 2 * r."""

    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value)

    def end(self):
        self.calls.append(None)

    def __call__(self, input_ids, scores):
        self.calls.append((input_ids, scores))
        return input_ids.shape[1] >= 7 + 2 * torch.arange(len(input_ids), device=input_ids.device)


@pytest.mark.parametrize("settings", [{}, {"eos_token_id": None, **DETAILS}], ids=["padded", "no eos"])
def test_streamers_and_criteria_get_stock_s_calls(backend, settings):
    ours, theirs = ({"streamer": each, "stopping_criteria": [each]} for each in (Recorder(), Recorder()))
    assert_as_stock(tiny("llama"), ours, theirs, **prompts(), do_sample=True, **settings)
    for actual, expected in zip(ours["streamer"].calls, theirs["streamer"].calls, strict=True):
        assert repr(actual) == repr(expected)


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_inputs_embeds(backend, name, mode):
    model, inputs = tiny(name), prompts()
    embeds = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_as_stock(model, inputs_embeds=embeds, **inputs, **mode, repetition_penalty=1.5)


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_a_returned_cache_continues(backend, mode):
    model = tiny("llama")
    first = run_patched(model, inputs=randint(VOCAB, 1, 5, low=3), return_dict_in_generate=True, min_new_tokens=6)
    cache = first.past_key_values
    cache.batch_repeat_interleave(mode.get("num_beams", 1))
    ours, theirs = ({"past_key_values": copy.deepcopy(cache)} for _ in range(2))
    second = assert_as_stock(model, ours, theirs, inputs=first.sequences, **mode, return_dict_in_generate=True)
    assert second.past_key_values is ours["past_key_values"]
    assert_same_output(second.sequences, run(model, inputs=first.sequences, **mode))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(backend, dtype):
    model = build("llama").to(dtype)
    assert_as_stock(model, **prompts(), do_sample=True, top_k=9, temperature=0.8, repetition_penalty=1.1)


def test_inference_mode_int32_ids_and_a_static_cache(backend):
    inputs = {name: value.int() for name, value in prompts().items()}
    with torch.inference_mode():
        assert_as_stock(build("llama"), **inputs, do_sample=True, cache_implementation="static", disable_compile=True)


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=["sampling", "beam sampling"])
@pytest.mark.parametrize("value", [torch.nan, INF, -INF])
def test_a_row_that_cannot_be_sampled_is_named_and_the_next_call_works(backend, value, mode):
    def spoil(input_ids, scores):
        rows = torch.arange(len(scores), device=DEVICE) // mode.get("num_beams", 1) == 1
        return scores.masked_fill(rows[:, None] & (input_ids.shape[1] == 7), value)

    inputs = {**prompts(3), "do_sample": True, "min_new_tokens": 4, "max_new_tokens": 4, **mode}
    with pytest.raises(RuntimeError, match="row 1 at step 2"):
        run_patched(tiny("llama"), **inputs, logits_processor=[spoil])
    assert_as_stock(tiny("llama"), **inputs)


def test_greedy_follows_stock_through_nan(backend):
    def spoil(input_ids, scores):
        return scores.index_fill(1, tensor([9, 30]), torch.nan)

    assert assert_as_stock(tiny("llama"), **prompts(), logits_processor=[spoil])[0, -1] == 9


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mode",
    [{}, {"do_sample": True, "top_p": 0.9}, {"do_sample": True, "top_k": 0, "top_p": 0.9}, {"num_beams": 4}],
    ids=str,
)
def test_no_step_allocates_a_vocabulary_of_floats(kernels, mode):
    """The peak is measured from the end of one forward to the start of the next."""
    vocab, growth = 2**17, []
    config = hf.LlamaConfig(
        vocab_size=vocab, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
    )
    model = hf.LlamaForCausalLM(config).eval().to(DEVICE)

    def after(*_):
        torch.cuda.reset_peak_memory_stats()
        growth.append(-torch.cuda.memory_allocated())

    def before(*_):
        if growth:
            growth[-1] += torch.cuda.max_memory_allocated()

    model.register_forward_hook(after), model.register_forward_pre_hook(before)
    extras = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "no_repeat_ngram_size": 3, "output_logprobs": True}
    run_patched(model, **prompts(), **mode, **extras, min_new_tokens=6)
    assert len(growth) == 6 and max(growth[1:-1]) < vocab


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [50257, 50304])
def test_full_size_half_precision_logits_full_of_ties(kernels, vocab):
    """Eager attention, because with the default one stock did not give the same bfloat16 logits twice."""
    config = hf.GPT2Config(vocab_size=vocab, n_layer=1)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().to(DEVICE, torch.bfloat16)
    settings = {"do_sample": True, "repetition_penalty": 1.1, "temperature": 0.7, "top_p": 0.9, "pad_token_id": 0}
    assert_as_stock(model, inputs=randint(vocab, 32, 128, low=1), **settings, min_new_tokens=100, max_new_tokens=100)
