"""`guidance_scale`, whose unconditional rows run in the same steps as the others."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_fastdecode as fd
from hf_fastdecode.ops.backend import load
from hf_fastdecode.ops.guidance import Mix

from .. import architectures
from ..engine.helpers import ragged
from ..helpers import DEVICE, randint, randn
from ..models import VOCAB, prompts, run
from .helpers import DETAILS, compare, fresh, small, steps

GUIDED = {"guidance_scale": 2.5}


def negatives(*lengths, shared=0):
    inputs = ragged(lengths, shared, seed=5)
    return {"negative_prompt_ids": inputs["input_ids"], "negative_prompt_attention_mask": inputs["attention_mask"]}


def assert_in_the_same_steps(model, rows, tokens):
    used = fd.last_run(model)
    assert "UnbatchedClassifierFreeGuidanceLogitsProcessor" in used.fused and not used.unfused
    assert used.decode_tokens in (2 * rows * (tokens - 1), 2 * rows * tokens)


@pytest.mark.parametrize("negative", [{}, negatives(4, 4), negatives(7, 2)], ids=["none", "even", "padded"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "gemma3"])
def test_stock_s_tokens_scores_and_cache(name, negative):
    model = architectures.build(name)[0] if name == "opt" else small(name)
    call = prompts() | GUIDED | negative | steps(12) | {"do_sample": True, "repetition_penalty": 1.2}
    compare(model, **call, **DETAILS, output_logits=True)
    assert_in_the_same_steps(model, 2, 12)


def test_on_the_kernels(kernels, launches):
    compare(model := small("llama"), **prompts(), **GUIDED, **steps(3), **DETAILS)
    assert {"summarise_blocks", "guide"} <= set(launches)
    assert_in_the_same_steps(model, 2, 3)


def test_equal_negative_prompts_at_other_positions_share_no_pages():
    compare(small("gpt2"), **prompts(3), **GUIDED, **negatives(40, 36, 40, shared=40), **DETAILS)


def test_samples_that_end_at_different_steps():
    call = {"do_sample": True, "num_return_sequences": 3, "eos_token_id": list(range(3, VOCAB, 6))}
    compare(small("llama"), **prompts(), **GUIDED, **call, max_new_tokens=20)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5_text"])
def test_stock_s_processor_takes_over_after_a_fallback(name):
    model = architectures.build(name)[0] if "_" in name else fresh(name)
    mlp = next(each for key, each in model.named_modules() if key.endswith("mlp"))

    def change(ids, scores):
        mlp.act_fn = torch.nn.Tanh() if ids.shape[1] > 14 else own
        return ids[:, 0] < 0

    own, call = mlp.act_fn, prompts() | GUIDED | negatives(4, 4) | steps(14) | DETAILS
    expected = run(model, **call, stopping_criteria=[change])
    mlp.act_fn = own
    actual = run(fd.patch(model), **call, stopping_criteria=[change])
    assert "After 10 tokens" in str(fd.last_run(model)) and torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.scores, expected.scores, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    "call",
    [
        {"num_beams": 2},
        negatives(3, 3) | {"negative_prompt_attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]], device=DEVICE)},
    ],
    ids=["beams", "padded on the right"],
)
def test_otherwise_the_unconditional_rows_run_eagerly_and_say_so(call):
    compare(model := small("llama"), "", **prompts(), **GUIDED, **call)
    assert "Some steps ran eagerly, because `guidance_scale`" in str(fd.last_run(model))
    with pytest.raises(RuntimeError, match=r"require_graph=True.*`guidance_scale`"):
        run(fd.patch(model, require_graph=True), **prompts(), **GUIDED, **call)


@pytest.mark.parametrize("name", ["roberta", "bamba", "mamba"])
def test_models_whose_unconditional_forward_is_unlike_a_prompt_s(name):
    compare(architectures.build(name)[0], "", **prompts(1), **GUIDED, **DETAILS)


def test_explain_and_require_graph():
    model, call = small("llama"), prompts() | GUIDED | {"negative_prompt_ids": randint(VOCAB, 2, 3, low=3)}
    run(fd.patch(model, require_graph=True), **call)
    assert fd.explain(model, **call).cuda_graph and "eagerly" not in str(fd.explain(model, **call))


@given(
    rows=st.integers(1, 3),
    vocab=st.sampled_from([1, 50, 2049, 5000]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    mix=st.builds(Mix, st.sampled_from([0.5, 1.5, 7.0]), st.booleans(), st.booleans()),
)
def test_both_backends_mix_by_the_formula(rows, vocab, dtype, mix):
    logits = randn(2 * rows, vocab + 3, scale=4).to(dtype)[:, :vocab]
    logits[0, 1:2100] = -torch.inf
    actual, (given_, plain) = load("triton").ops.guide(logits, mix), logits.float().chunk(2)
    if mix.normalises:
        given_, plain = given_.log_softmax(1), plain.log_softmax(1).to(dtype if mix.rounds else plain.dtype).float()
    expected = mix.scale * (given_ - plain) + plain
    torch.testing.assert_close(load("torch").ops.guide(logits, mix), expected, rtol=0, atol=0.2)
    is_off = ~torch.isclose(actual, expected, rtol=1e-5, atol=1e-4)
    assert is_off.sum() <= 0.01 * is_off.numel() * (mix.rounds and dtype != torch.float32)  # rounded the other way
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.2)
