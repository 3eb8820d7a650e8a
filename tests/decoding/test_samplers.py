"""The keywords that other engines' users expect, in whole calls."""

import math

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_fastdecode as fd

from ..helpers import INF, ON_GPU, assert_same_bits, random_state, tensor
from ..models import EOS, PAD, VOCAB, assert_as_stock, assert_same_output, prompts, rows_of, run, run_patched, tiny
from ..processors.test_rules import slow_dry, slow_xtc
from .test_sample_loop import DETAILS, ENDS

pytestmark = pytest.mark.every_transformers
LOOPS = [{"do_sample": True}, {}, {"num_beams": 2}]
FEW = {"suppress_tokens": [EOS, *range(5, VOCAB)], "max_new_tokens": 7}  # so that the output repeats


def matrix(name, cases):
    """The first case runs on both backends. The others run on the kernels with a GPU, and else on the references."""
    main, other = ("triton", "torch") if ON_GPU else ("torch", "triton")
    pairs = [(other, cases[0]), *((main, case) for case in cases)]
    return pytest.mark.parametrize(("backend", name), pairs, indirect=["backend"], ids=str)


def assert_fused(model):
    assert not fd.last_run(model).unfused and not any("written out" in each for each in fd.last_run(model).reasons)


@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_dry_counts_the_prompt_but_not_its_padding(backend, loop):
    ids = tensor([[3, 4, 3, 4, 3], [PAD, PAD, PAD, 4, PAD]])
    inputs = {"input_ids": ids, "attention_mask": tensor([[1] * 5, [0, 0, 0, 1, 1]])}

    def dry(ids, scores):
        scores = scores.clone()
        for row, own in enumerate(ids.tolist()):
            second = 2 * row >= len(ids)
            for token, cost in slow_dry(own[3 * second :], [0.8, 5.0][second], 1.75, 1).items():
                scores[row, token] -= cost
        return scores

    ours = {"dry_multiplier": [0.8, 5.0], "dry_allowed_length": 1}
    assert_as_stock(tiny("llama"), ours, {"logits_processor": [dry]}, **inputs, **FEW, **loop)
    assert_fused(tiny("llama"))


@matrix("loop", LOOPS)
def test_an_exempt_id_escapes_stock_s_penalties_and_ours(backend, loop):
    inputs = prompts()

    def penalise(ids, scores):
        lowered = hf.RepetitionPenaltyLogitsProcessor(1.9)(ids, scores)
        lowered -= 3.0 * torch.zeros_like(scores).scatter_(1, ids[:, 5:], 1.0)
        lowered[:, [3, PAD]] = scores[:, [3, PAD]]
        return lowered

    ours = {"repetition_penalty": 1.9, "presence_penalty": 3.0, "penalty_exempt_ids": [3, PAD]}
    assert_as_stock(tiny("llama"), ours, {"logits_processor": [penalise]}, **inputs, **FEW, **loop)
    assert_fused(tiny("llama"))


@matrix("beams", [1, 2])
def test_top_n_sigma_comes_before_the_warpers_and_xtc_after(backend, beams):
    def warp(ids, scores):
        scores = scores.masked_fill(scores < scores.amax(1, True) - 3 * scores.std(1, False, True), -INF)
        scores = hf.TopKLogitsWarper(9)(ids, scores / 0.7)
        return torch.stack([slow_xtc(row, 0.15) for row in scores])

    ours = {"top_n_sigma": 3, "temperature": 0.7, "top_k": 9, "xtc_probability": 1, "xtc_threshold": 0.15}
    call = {**prompts(), "do_sample": True, "num_beams": beams, "max_new_tokens": 4}
    assert_as_stock(tiny("llama"), ours, {"logits_processor": [warp], "top_k": 0}, **call)
    assert_fused(tiny("llama"))


@matrix("steps", [3, 12])
def test_xtc_tosses_the_same_coins_by_keyword_by_class_and_on_a_stock_model(backend, steps):
    model, xtc = tiny("llama"), {"xtc_probability": 0.5, "xtc_threshold": 0.02}
    call = {**prompts(), "do_sample": True, "top_k": 0, "eos_token_id": None, "max_new_tokens": steps}
    by_class = call | {"logits_processor": [fd.FusedSamplingLogitsWarper(**xtc)]}
    plain, state = run(model, 3, **call), random_state()
    expected = run(model, 3, **by_class)
    assert torch.equal(random_state(), state) and not torch.equal(expected, plain)
    for ours in (run_patched(model, 3, **call, **xtc), run_patched(model, **by_class, seed=3)):
        assert_same_output(ours, expected)


def test_with_a_seed_for_each_prompt_a_coin_does_not_depend_on_the_batch():
    call, inputs = {"do_sample": True, "xtc_probability": 0.5, "xtc_threshold": 0.02, "eos_token_id": None}, prompts()
    both = run_patched(tiny("llama"), **inputs, **call, seed=[7, 8])
    alone = run_patched(tiny("llama"), input_ids=rows_of(inputs, 1)["input_ids"][:, 2:], **call, seed=[8])
    assert torch.equal(both[1, 2:], alone[0])


@matrix("ban", [{"min_new_tokens": 2, "remove_invalid_values": True}, {"logit_bias": {EOS: -1e9}}])
def test_top_n_sigma_takes_a_finite_ban_as_an_infinite_one(backend, ban):
    call = {**prompts(), **DETAILS, "do_sample": True, "top_k": 0, "top_n_sigma": 1, "max_new_tokens": 2}
    expected = run_patched(tiny("llama"), **call, suppress_tokens=[EOS])
    assert_same_bits(run_patched(tiny("llama"), **call, **ban).scores, expected.scores)


def assert_top(output, steps, real, count):
    """`steps` are (sequence, step, id) log-probs."""
    expected = steps.topk(count).values * real[..., None]
    torch.testing.assert_close(output.top_logprobs, expected.where(real[..., None], 0.0), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(
        steps.gather(2, output.top_logprob_ids)[real], output.top_logprobs[real], rtol=1e-5, atol=1e-5
    )
    assert (output.top_logprob_ids.sort().values.diff()[real] > 0).all() and not real.all()


@matrix("case", [("processed", 20), ("processed", 1), (None, 20), (None, 1)])
def test_top_logprobs(backend, case):
    kind, count = case
    call = {**prompts(3), "do_sample": True, "top_k": 12, "temperature": 2.0, "eos_token_id": list(range(2, 30))}
    stock = run(tiny("llama"), **call, **DETAILS)
    output = run_patched(tiny("llama"), **call, top_logprobs=count, output_logprobs=kind)
    assert torch.equal(output.sequences, stock.sequences) and (output.logprobs is None) == (kind is None)
    ends = (stock.sequences[:, 5:] >= 2) & (stock.sequences[:, 5:] < 30)
    real = ends.cumsum(1) - ends.long() == 0
    assert_top(output, torch.stack(stock.scores if kind else stock.logits, 1).log_softmax(-1), real, count)
    assert (output.top_logprob_ids[~real] == PAD).all() and output.scores is None


@matrix("case", [(True, 1), ("processed", 1), ("processed", 2)])
def test_top_logprobs_follow_each_hypothesis_s_beams(backend, case):
    kind, groups = case
    call = {**prompts(), "num_beams": 4, "num_return_sequences": 4, "repetition_penalty": 1.5, "max_new_tokens": 4}
    call |= {"eos_token_id": ENDS} | ({"num_beam_groups": 2, "diversity_penalty": 1.0} if groups > 1 else {})
    full = run_patched(tiny("llama"), **call, **DETAILS)
    output = run_patched(tiny("llama"), **call, top_logprobs=3, output_logprobs=kind)
    steps = torch.stack(full.logits).log_softmax(-1) if kind is True else torch.stack(full.scores)
    beams = full.beam_indices.long()
    assert_top(output, steps[torch.arange(beams.shape[1]), beams], beams >= 0, 3)


def slow_search(table, beams, patience, steps):
    """On log-probs that follow from the last token. Token 0 ends a hypothesis."""
    running, finished = [(0.0, [1])], []
    for step in range(1, steps + 1):
        candidates = [
            (total + each, [*ids, token]) for total, ids in running for token, each in enumerate(table[ids[-1]])
        ]
        candidates.sort(reverse=True)
        finished += [(total / step, ids[1:]) for total, ids in candidates[:beams] if ids[-1] == 0 or step == steps]
        running = [each for each in candidates if each[1][-1] != 0][:beams]
        if len(finished) >= round(patience * beams):
            break
    return [ids for _, ids in sorted(finished, reverse=True)[:beams]], step


@settings(max_examples=settings.default.max_examples // (1 if ON_GPU else 2))
@given(st.integers(2, 4), st.sampled_from([1, 1.25, 1.5, 2, 4]), st.integers(0, 999))
def test_patience(backend, beams, patience, seed):
    table = torch.randn(9, 9, generator=torch.Generator().manual_seed(seed)) + 1.5 * (torch.arange(9) == 0)
    search = fd.FusedBeamScorer(beams, patience=patience, early_stopping=True).start(
        1, max_new_tokens=6, eos_token_id=0
    )
    tokens, steps, table = tensor([1] * beams), 0, table.log_softmax(-1)
    while not search.done:
        tokens, steps = search.step(tensor(table.tolist())[tokens])[0], steps + 1
    expected, expected_steps = slow_search(table.tolist(), beams, patience, 6)
    scores = [each.score for each in search.hypotheses()[0]]
    assert steps == expected_steps
    assert scores == pytest.approx([sum(table[[1, *ids[:-1]], ids]).item() / len(ids) for ids in expected], abs=1e-5)


def test_a_patience_of_one_is_early_stopping_and_each_prompt_has_its_own(backend):
    model, call = (
        tiny("llama"),
        {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": ENDS, "length_penalty": 2.0},
    )
    hasty = assert_as_stock(model, {"patience": 1}, {"early_stopping": True}, **prompts(), **call)
    patient = run_patched(model, **prompts(), **call, patience=9)
    mixed = run_patched(model, **prompts(), **call, patience=[1, 9])
    assert_same_bits(mixed[3:], patient[3:, : mixed.shape[1]])
    assert torch.equal(mixed[:3, : hasty.shape[1]], hasty[:3, : mixed.shape[1]]) and not torch.equal(mixed, patient)


@pytest.mark.parametrize(
    "call",
    [
        {"top_logprobs": 21},
        {"top_logprobs": True},
        {"top_logprobs": -1},
        {"patience": 0.5, "num_beams": 2},
        {"patience": 2},
        {"patience": [1, 2, 3], "num_beams": 2},
        {"top_n_sigma": 1.0},
        {"top_n_sigma": math.inf, "do_sample": True},
        {"xtc_probability": 0.5},
        {"xtc_threshold": 2, "xtc_probability": 0.5, "do_sample": True},
        {"dry_multiplier": [1.0]},
        {"dry_sequence_breakers": [VOCAB], "dry_multiplier": 1.0},
        {"penalty_exempt_ids": [VOCAB], "presence_penalty": 1.0},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name_before_the_first_forward(call, monkeypatch):
    monkeypatch.setattr(type(tiny("llama").model), "forward", None)
    with pytest.raises((TypeError, ValueError), match=next(iter(call))):
        run_patched(tiny("llama"), **prompts(), **call)


@pytest.mark.parametrize("call", [{"dry_base": 2}, {"xtc_threshold": 0.2}, {"penalty_exempt_ids": [3]}], ids=str)
def test_a_setting_with_nothing_to_act_on_warns(call):
    with pytest.warns(UserWarning, match=f"`{next(iter(call))}` is unused"):
        run_patched(tiny("llama"), **prompts(), do_sample=True, **call)


@pytest.mark.parametrize("do_sample", [False, True])
def test_a_saved_config_holds_the_keywords(tmp_path, do_sample):
    common = {"dry_multiplier": 0.8, "dry_sequence_breakers": [3], "penalty_exempt_ids": [4], "top_logprobs": 2}
    sampling = {"top_n_sigma": 2.0, "xtc_probability": 0.5, "xtc_threshold": 0.05}
    stock = {"do_sample": do_sample, "max_new_tokens": 6}
    hf.GenerationConfig(**common, **sampling, **stock, patience=2.0).save_pretrained(tmp_path)
    expected = run_patched(tiny("llama"), **prompts(), **common, **stock, **(sampling if do_sample else {}))
    actual = run_patched(tiny("llama"), **prompts(), generation_config=hf.GenerationConfig.from_pretrained(tmp_path))
    assert_same_output(actual, expected)
